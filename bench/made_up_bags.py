"""Made-up feature bags for a real caption table, to test SGMT's language side where no images are at hand.

    python -m bench.made_up_bags gastric/captions.csv datasets/made-up
    python train_sgmt.py --data datasets/made-up --preset fast --out runs/made-up

A bag has 20 to 300 rows of unit Gaussian noise, 128 wide. Half of the rows also carry a vector for the subtype and, if
the caption occurs ten times or more, a vector for the caption, each with half the noise's deviation. Scores on these
bags say nothing about the data set that the captions come from.
"""

import argparse
import shutil
from collections import Counter
from pathlib import Path

import numpy as np

from data.tables import read_slide_table

WIDTH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("folder", type=Path)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    rows = read_slide_table(args.table, print)
    common = [text for text, count in Counter(row.text for row in rows).items() if count >= 10]
    signs = {name: rng.normal(0, 0.5, WIDTH) for name in dict.fromkeys([*(row.subtype for row in rows), *common])}
    (args.folder / "features").mkdir(parents=True)
    shutil.copyfile(args.table, args.folder / "captions.csv")
    for row in rows:
        bag = rng.normal(size=(rng.integers(20, 301), WIDTH))
        bag[rng.permutation(len(bag))[: len(bag) // 2]] += signs[row.subtype] + signs.get(row.text, 0)
        np.save(args.folder / "features" / f"{row.id}.npy", bag.astype(np.float32))


if __name__ == "__main__":
    main()
