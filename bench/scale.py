"""How time and memory grow with the data. It needs the test requirements, and Linux.

    python -m bench.scale runs/sgmt/model.pt

It indexes as many patch names as PatchGastricADC22 has, starts both trainers on made-up sets of two sizes, and captions
generated slides of two sizes with the given model.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from data.slides import match_table

ROOT = Path(__file__).resolve().parents[1]
# The trainer's own main, left at the moment that it would take its first step.
START = "import os, sys, {0} as script; script.fit = lambda *_: os._exit(0); sys.exit(script.main() or 1)"
PYRAMID = "import sys, pathlib, pyramids; pyramids.write_pyramid(pathlib.Path(sys.argv[1]), int(sys.argv[2]))"


def timed(title: str, *command: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    print(f"| {title} | {time.perf_counter() - start:.1f} s | {usage.ru_maxrss / 1e3:.0f} MB |", flush=True)


def made_up(folder: Path, names: list[str], header: str, keys: list[str]) -> Path:
    """Links to a few small pictures, and a table of random sentences."""
    (folder / "images").mkdir(parents=True)
    for i, name in enumerate(names):
        if i % 50_000 == 0:  # file systems limit the links to one file
            Image.effect_noise((64, 64), 40).save(picture := folder / f".{i}.jpg")
        os.link(picture, folder / "images" / name)
    rng, words = random.Random(0), [f"word{i}" for i in range(300)]
    rows = [f"{key},{' '.join(rng.choices(words, k=12))}\n" for key in keys]
    (folder / "captions.csv").write_text(header + "\n" + "".join(rows))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for slides, patches in ((99, 26_278), (991, 262_777)):
            ids = [f"{i:032x}" for i in range(slides)]
            data = made_up(
                root / f"s{slides}", [f"{ids[i % slides]}_{i:06x}.jpg" for i in range(patches)], "id,text", ids
            )
            start = time.perf_counter()
            match_table(data / "captions.csv", ids, print)
            print(f"| Indexing {patches:,} patch names | {time.perf_counter() - start:.1f} s | |")
            flags = "--preset", "demo", "--data", data, "--out", data / "run"
            timed(f"train_sgmt.py to its first step, {patches:,} patches", "-c", START.format("train_sgmt"), *flags)
        for photos in (2_000, 20_000):
            names = [f"{i}.jpg" for i in range(photos)]
            data = made_up(root / f"p{photos}", names, "image,caption", names * 5)
            flags = "--preset", "demo", "--data", data, "--out", data / "run"
            timed(f"train_ptsn.py to its first step, {5 * photos:,} captions", "-c", START.format("train_ptsn"), *flags)
        for side in (5_000, 50_000):
            slide = root / f"{side}.tif"
            subprocess.run([sys.executable, "-c", PYRAMID, slide, str(side)], cwd=ROOT / "tests", check=True)
            timed(f"caption.py, a slide of {side:,} x {side:,}", "caption.py", slide, "--checkpoint", checkpoint)


if __name__ == "__main__":
    main()
