"""Try plaincap on this machine's GPU, in 8 minutes at most. It needs the test requirements and Linux, but no downloads.

    python -m bench.gpu_check

It runs the CUDA tests, bench.speed for each model from a cold start, and both demos. It prints the rates, and a table
of what passed. A step that fails or runs out of time keeps the rows that it printed, and the next one goes on.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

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


def steps(scratch: Path) -> list[Step]:
    """The most telling come first. Each has a process of its own, so its first row is truly cold."""
    speed = ["-m", "bench.speed", "--device", "cuda", "--models"]
    return [
        Step("CUDA tests", ["-m", "pytest", "-q", "tests/engine/test_cuda.py"], 120),
        Step("SGMT's speed", [*speed, "sgmt"], 90),
        Step("PTSN's speed", [*speed, "ptsn"], 120),
        Step("A whole slide's speed", [*speed, "whole"], 60),
        Step("The slide demo", [str(ROOT / "train_sgmt.py"), "--device", "cuda"], 90, scratch),
        Step("The photo demo", [str(ROOT / "train_ptsn.py"), "--device", "cuda"], 90, scratch),
        Step("SGMT's speed with --compile", [*speed, "sgmt", "--compile", "--only", "training"], SECONDS),
    ]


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


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if not torch.cuda.is_available():
        print("error: torch finds no CUDA GPU; check the driver, and that torch is a CUDA build", file=sys.stderr)
        return 2

    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        return check(steps(Path(scratch)), SECONDS, LOGS)


if __name__ == "__main__":
    sys.exit(main())
