"""How often a slide model says `ok` to bags of ordinary photos, which it never should.

    python -m bench.unfamiliar runs/sgmt/model.pt datasets/flickr8k [--bags 100] [--split test]

Each bag holds 1 to 8 photos, and goes through caption.py as a folder of patches.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

from plaincap.caption import main as caption
from plaincap.data.tables.photos import read_photo_set

LARGEST_BAG = 8  # photos


def write_bags(folder: Path, photos: list[Path], count: int) -> None:
    """Make `count` numbered folders, each with a few of the photos."""
    rng = random.Random(0)
    for number in range(count):
        bag = folder / str(number)
        bag.mkdir(parents=True)
        size = rng.randint(1, LARGEST_BAG)
        for photo in rng.sample(photos, size):
            shutil.copy(photo, bag)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--bags", type=int, default=100)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()

    # Caption bags of the photos as if they were slides.
    photos = read_photo_set(args.photos, 0, lambda _: None)
    paths = [photo.path for photo in photos if photo.split == args.split]
    with tempfile.TemporaryDirectory() as scratch:
        bags = Path(scratch, "bags")
        output = Path(scratch, "results.jsonl")
        write_bags(bags, paths, args.bags)
        caption([str(bags), "--checkpoint", args.checkpoint, "--output", str(output)])
        results = [json.loads(line) for line in output.read_text().splitlines()]

    ok = sum(result["status"] == "ok" for result in results)
    unlike = sum("unlike" in str(result.get("warnings")) for result in results)
    print(f"{ok} of {len(results)} bags are ok; {unlike} are unlike the training data")


if __name__ == "__main__":
    main()
