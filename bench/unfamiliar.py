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

import caption
from data.photos import read_photo_set


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--bags", type=int, default=100)
    parser.add_argument("--split", default="test")
    args, rng = parser.parse_args(), random.Random(0)
    paths = [photo.path for photo in read_photo_set(args.photos, 0, lambda _: None) if photo.split == args.split]
    with tempfile.TemporaryDirectory() as scratch:
        bags, output = Path(scratch, "bags"), Path(scratch, "results.jsonl")
        for number in range(args.bags):
            (bags / str(number)).mkdir(parents=True)
            for path in rng.sample(paths, rng.randint(1, 8)):
                shutil.copy(path, bags / str(number))
        caption.main([str(bags), "--checkpoint", args.checkpoint, "--output", str(output)])
        results = [json.loads(line) for line in output.read_text().splitlines()]
    unlike = sum("unlike" in str(result.get("warnings")) for result in results)
    ok = sum(result["status"] == "ok" for result in results)
    print(f"{ok} of {len(results)} bags are ok; {unlike} are unlike the training data")


if __name__ == "__main__":
    main()
