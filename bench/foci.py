"""How often runs on bags with a known focus get the caption right, and whether their top patch lies in the focus.

    python -m bench.foci datasets/foci runs/foci-0 runs/foci-1 runs/foci-2

The data folder holds captions.csv, features/ and foci.json, which lists the rows of each bag that are its focus.
The interval is a 95% bootstrap over test bags, of the mean over the runs.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import plaincap
from plaincap.data.tables.table import read_slide_table
from plaincap.metrics.scores import mean_interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    args = parser.parse_args()
    test = [row for row in read_slide_table(args.data / "captions.csv", lambda _: None) if row.split == "test"]
    foci = json.loads((args.data / "foci.json").read_text())

    right_by_run = []
    for run in args.runs:
        model = plaincap.load(run / "model.pt")
        results = list(model.caption_all((args.data / "features" / f"{row.id}.npy" for row in test), batch=16))
        right = [result.caption == row.text for result, row in zip(results, test, strict=True)]
        right_by_run.append(right)

        with_focus = [(result, good) for result, good in zip(results, right, strict=True) if foci[result.id]]
        found = [result for result, good in with_focus if good]
        pointed = sum(result.top_patches[0]["patch"] in foci[result.id] for result in found)
        ok = [good for result, good in zip(results, right, strict=True) if result.status == "ok"]
        print(
            f"{run}: {np.mean(right):.1%} right; {len(found)} of {len(with_focus)} foci found, "
            f"{pointed} with the top patch in the focus; {len(ok)} of {len(test)} ok, {sum(ok)} of them right"
        )

    low, high = mean_interval(np.mean(right_by_run, axis=0))
    print(f"mean {np.mean(right_by_run):.1%} ({low:.1%} to {high:.1%})")


if __name__ == "__main__":
    main()
