"""Ours, the baselines and the floor, side by side at the papers' sizes. It needs the test requirements, and Linux.

    python -m bench.speed [--device auto] [--repeats 3] [--models sgmt ptsn whole] [--output speed.json]

Weights are random and pictures are drawn, which changes no arithmetic; every caption runs to its full length. The floor
is the backbone alone, its input on the device: the fastest of ours and the library's, and over chunk sizes on a CPU.
Contenders take turns, and each row first checks that ours gives stock's results. On a GPU each model begins with a cold
row, which is as cold as a user's first caption only for the first model of a run.
"""

import argparse
import json
import platform
import re
import tempfile
from pathlib import Path

import torch

from plaincap.engine.devices import World, start_world

from .speed_ptsn import ptsn_rows
from .speed_sgmt import sgmt_rows
from .speed_whole import whole_rows
from .timing import Result, measure

MODELS = {"sgmt": sgmt_rows, "ptsn": ptsn_rows, "whole": whole_rows}
COLUMNS = ["Work", "Contender", "Median", "Range", "Our rate over it", "Peak MB added"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="as the trainers' flag; on a GPU, for the floor too")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="rows whose title holds one of these")
    parser.add_argument("--output", type=Path, help="also write the results here as JSON")
    return parser.parse_args()


def device_name(world: World) -> str:
    """The model of the GPU or the CPU."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_name()
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def table_line(result: Result) -> str:
    """One contender's line in the Markdown table."""
    slowest, fastest = result["range"]
    cells = [
        result["work"],
        result["contender"],
        f"{result['median']:.3g} {result['unit']}",
        f"{slowest:.3g} to {fastest:.3g}",
        f"{result['ours_over_this']:.3g}",
        f"{result['peak_mb']:.0f}",
    ]
    return " | " + " | ".join(cells) + " | "


def main() -> None:
    args = parse()
    results = []
    with start_world(args.device) as world, tempfile.TemporaryDirectory() as folder:
        hardware = f"{device_name(world)}, {torch.get_num_threads()} threads, torch {torch.__version__}, {world}"
        print(hardware + "\n")
        print("| " + " | ".join(COLUMNS) + " |")
        print("|---" * len(COLUMNS) + "|")

        # Every row of a model is built and checked, but only those that --only names are timed.
        for model in args.models:
            torch.manual_seed(0)
            for row in MODELS[model](Path(folder), world, args.compile):
                if not any(word in row.title for word in args.only):
                    continue
                for result in measure(row, args.repeats, world):
                    results.append(result)
                    print(table_line(result), flush=True)

    if args.output:
        report = {"hardware": hardware, "repeats": args.repeats, "results": results}
        args.output.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
