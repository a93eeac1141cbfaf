"""Try plaincap on this machine's GPU, in about 8 minutes. It needs Linux and torch, and no network or data.

    python -m bench.gpu_check

It trains and captions with both paper presets in bf16 and fp16, compares with fp32 on the CPU, runs extract.py if h5py
is installed, and times them beside the backbone. In the time that is left it runs both demos and, where the test
requirements are installed, the CUDA tests and bench.speed. A step that fails keeps its log, and the next one goes on.
Any other flag goes on to the trials' training.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from .gpu_trials import Figure, Scale, extract_trial, model_trial

ROOT = Path(__file__).resolve().parents[1]
LOGS = ROOT / "runs/gpu-check"
SECONDS = 460  # for all steps, which leaves time to start and to stop
PASSED = "passed"
FAILED = "FAILED"
LATE = "out of time"
HOW_TO_READ = (
    "The aims, under 'Our rate over it': 0.91 or more beside the floor, and 0.85 or more beside 'ours, from memory'.\n"
    "--graphs wins where that figure is under 1, and --compile where its step's rate is above the plain one's."
)


class Step(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    seconds: float  # the most that it may take
    folder: Path = ROOT  # to run in


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    log: Path


def trials(scratch: Path, scale: Scale) -> dict[str, Callable[[], list[Figure]]]:
    """By title. They run in this process."""
    precisions = ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]
    todo: dict[str, Callable[[], list[Figure]]] = {}
    for precision in precisions:
        for kind in ("sgmt", "ptsn"):
            todo[f"{kind.upper()} in {precision}"] = partial(model_trial, kind, precision, scratch, scale)
        if find_spec("h5py"):
            todo[f"extract.py in {precision}"] = partial(extract_trial, precision, scratch, scale)
    if not find_spec("h5py"):
        print("extract.py is not tried, as h5py is not installed")
    return todo


def try_all(todo: dict[str, Callable[[], list[Figure]]], logs: Path) -> int:
    """Print the trials' figures as they come. Returns 1 if any failed."""
    logs.mkdir(parents=True, exist_ok=True)
    print("\n| Trial | Figure | On the GPU | Beside |\n|---|---|---|---|", flush=True)
    failed = False
    for title, trial in todo.items():
        log = logs / f"{title.replace(' ', '-')}.log"
        with log.open("w") as file, redirect_stdout(file), redirect_stderr(file):
            try:
                figures = trial()
            except (Exception, SystemExit) as error:  # whatever a GPU does, the other trials may still tell something
                traceback.print_exc()
                figures = [Figure(FAILED, repr(error)[:200], os.path.relpath(log))]
                failed = True
        for figure in figures:
            print(f"| {title} | {' | '.join(figure)} |", flush=True)
    return int(failed)


def steps(scratch: Path) -> list[Step]:
    """The most telling come first. Each has a process of its own, so its first row is truly cold."""
    todo = [
        Step("The slide demo", [str(ROOT / "train_sgmt.py"), "--device", "cuda"], 90, scratch),
        Step("The photo demo", [str(ROOT / "train_ptsn.py"), "--device", "cuda"], 90, scratch),
    ]
    if find_spec("pytest") and find_spec("hypothesis"):
        todo.insert(0, Step("CUDA tests", ["-m", "pytest", "-q", "tests/engine/test_cuda.py"], 120))
    if find_spec("timm") and find_spec("transformers"):
        speed = ["-m", "bench.speed", "--device", "cuda", "--models"]
        todo += [
            Step("SGMT's speed", [*speed, "sgmt"], 90),
            Step("PTSN's speed", [*speed, "ptsn"], 120),
            Step("A whole slide's speed", [*speed, "whole"], 60),
            Step("SGMT's speed with --compile", [*speed, "sgmt", "--compile", "--only", "training"], SECONDS),
        ]
    return todo


def run(step: Step, seconds: float, log: Path) -> Outcome:
    start = time.monotonic()
    with log.open("w") as file:
        command = [sys.executable, *step.arguments]
        process = subprocess.Popen(command, cwd=step.folder, stdout=file, stderr=file, start_new_session=True)
    try:
        verdict = FAILED if process.wait(seconds) else PASSED
    except subprocess.TimeoutExpired:
        verdict = LATE
    finally:
        with suppress(ProcessLookupError):  # it has ended, and so have any workers of its own
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return Outcome(verdict, time.monotonic() - start, log)


def check(todo: Sequence[Step], seconds: float, logs: Path) -> int:
    """Run the steps within so many seconds in all, and print the tables. Returns 1 if any step failed."""
    logs.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    outcomes = []
    for number, step in enumerate(todo, 1):
        print(f"\n{step.title}", flush=True)
        left = max(0, deadline - time.monotonic())
        outcome = run(step, min(step.seconds, left), logs / f"{number}.log")
        outcomes.append(outcome)

        # Show the step's table or, if it has none or has failed, its last line.
        lines = outcome.log.read_text(errors="replace").splitlines()
        table = [line.strip() for line in lines if line.lstrip().startswith("|")]
        last = lines[-1:] if outcome.verdict == FAILED or not table else []
        print("\n".join(table + last), flush=True)

    print(f"\n{HOW_TO_READ}\n")
    print("| Step | Outcome | Seconds | Log |\n|---|---|---|---|")
    for step, outcome in zip(todo, outcomes, strict=True):
        print(f"| {step.title} | {outcome.verdict} | {outcome.seconds:.0f} | {os.path.relpath(outcome.log)} |")
    return int(any(outcome.verdict == FAILED for outcome in outcomes))


def main(argv: list[str] | None = None) -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("--items", type=int, default=48, help="slides and photos in the trials, at least 12 (48)")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing (3)")
    parser.add_argument("--trials-only", action="store_true", help="leave out the demos, the tests and bench.speed")
    parser.add_argument("--logs", type=Path, default=LOGS, help="(runs/gpu-check)")
    args, flags = parser.parse_known_args(argv)
    if not torch.cuda.is_available():
        print("error: torch finds no CUDA GPU; check the driver, and that torch is a CUDA build", file=sys.stderr)
        return 2

    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    deadline = time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        code = try_all(trials(Path(scratch), Scale(args.items, args.repeats, flags)), args.logs)
        if args.trials_only:
            return code
        torch.cuda.empty_cache()
        return check(steps(Path(scratch)), deadline - time.monotonic(), args.logs) or code


if __name__ == "__main__":
    sys.exit(main())
