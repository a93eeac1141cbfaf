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

from plaincap.data.tables.table import read_slide_table

WIDTH = 128
FEWEST_ROWS = 20
MOST_ROWS = 300
COMMON = 10  # a caption that occurs this often gets its own vector
SIGNAL = 0.5  # the standard deviation of those vectors; the noise's is 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    rows = read_slide_table(args.table, print)

    # Draw a vector for each subtype and each common caption.
    subtypes = [row.subtype for row in rows]
    caption_counts = Counter(row.text for row in rows)
    common = [text for text, count in caption_counts.items() if count >= COMMON]
    signals = {name: rng.normal(0, SIGNAL, WIDTH) for name in dict.fromkeys([*subtypes, *common])}

    features = args.folder / "features"
    features.mkdir(parents=True)
    shutil.copyfile(args.table, args.folder / "captions.csv")

    # Each bag is noise, with its slide's vectors added to a random half of the rows.
    for row in rows:
        size = rng.integers(FEWEST_ROWS, MOST_ROWS + 1)
        bag = rng.normal(size=(size, WIDTH))
        half = rng.permutation(size)[: size // 2]
        bag[half] += signals[row.subtype] + signals.get(row.text, 0)
        np.save(features / f"{row.id}.npy", bag.astype(np.float32))


if __name__ == "__main__":
    main()
