"""How time and memory grow with the data. It needs the test requirements, and Linux.

    python -m bench.scale runs/sgmt/model.pt

It indexes as many patch names as PatchGastricADC22 has, starts both trainers on made-up sets of two sizes, and captions
generated slides of two sizes with the given model. With --photos, that model captions libraries of two sizes.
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

from plaincap.data.discovery.slides import match_table

ROOT = Path(__file__).resolve().parents[1]
# The trainer's own main, left at the moment that it would take its first step.
START = "import os, sys, {0} as script; script.fit = lambda *_: os._exit(0); sys.exit(script.main() or 1)"
PYRAMID = "import sys, pathlib, pyramids; pyramids.write_pyramid(pathlib.Path(sys.argv[1]), int(sys.argv[2]))"

PATCHES_BY_SLIDES = {99: 26_278, 991: 262_777}  # a tenth of PatchGastricADC22, and all of it
PHOTO_COUNTS = (2_000, 20_000)
CAPTIONS_PER_PHOTO = 5
SLIDE_SIDES = (5_000, 50_000)  # in pixels
LIBRARIES = (1_000, 10_000)  # photos
ALBUM = 100
LINKS_PER_FILE = 50_000  # file systems limit the links to one file


def timed(title: str, *command: object) -> None:
    """Run Python with these arguments, and print its time and peak memory as a line of a table."""
    arguments = [str(part) for part in command]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    seconds = time.perf_counter() - start
    print(f"| {title} | {seconds:.1f} s | {usage.ru_maxrss / 1e3:.0f} MB |", flush=True)


def made_up(folder: Path, names: list[str], header: str, keys: list[str]) -> Path:
    """Write a data set: images with these names, and a table with a random sentence for each key."""
    # The images are links to a few small pictures.
    for i, name in enumerate(names):
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        if i % LINKS_PER_FILE == 0:
            picture = folder / f".{i}.jpg"
            Image.effect_noise((64, 64), sigma=40).save(picture)
        os.link(picture, folder / "images" / name)

    rng = random.Random(0)
    words = [f"word{i}" for i in range(300)]
    lines = [header]
    for key in keys:
        sentence = " ".join(rng.choices(words, k=12))
        lines.append(f"{key},{sentence}")
    (folder / "captions.csv").write_text("\n".join(lines) + "\n")
    return folder


def time_start(script: str, data: Path, size: str) -> None:
    """Time a trainer from its launch to its first step."""
    flags = ["--preset", "demo", "--data", data, "--out", data / "run"]
    timed(f"{script}.py to its first step, {size}", "-c", START.format(script), *flags)


def time_slide_set(folder: Path, slides: int, patches: int) -> None:
    """Time matching the patch files to their slides, and then the start of SGMT's training."""
    ids = [f"{i:032x}" for i in range(slides)]
    names = [f"{ids[i % slides]}_{i:06x}.jpg" for i in range(patches)]
    made_up(folder, names, "id,text", ids)

    start = time.perf_counter()
    match_table(folder / "captions.csv", ids, print)
    print(f"| Indexing {patches:,} patch names | {time.perf_counter() - start:.1f} s | |")
    time_start("train_sgmt", folder, f"{patches:,} patches")


def time_photo_set(folder: Path, photos: int) -> None:
    """Time the start of PTSN's training."""
    names = [f"{i}.jpg" for i in range(photos)]
    made_up(folder, names, "image,caption", names * CAPTIONS_PER_PHOTO)
    time_start("train_ptsn", folder, f"{CAPTIONS_PER_PHOTO * photos:,} captions")


def time_slide_file(slide: Path, side: int, checkpoint: Path) -> None:
    """Generate a square slide file, and time caption.py on it."""
    subprocess.run([sys.executable, "-c", PYRAMID, slide, str(side)], cwd=ROOT / "tests", check=True)
    timed(f"caption.py, a slide of {side:,} x {side:,}", "caption.py", slide, "--checkpoint", checkpoint)


def time_library(folder: Path, photos: int, checkpoint: Path) -> None:
    """Time caption.py --sidecars on albums whose photos have the same names."""
    names = [f"album-{i // ALBUM}/IMG_{i % ALBUM:04}.jpg" for i in range(photos)]
    library = made_up(folder, names, "image,caption", []) / "images"
    timed(f"caption.py --sidecars, {photos:,} photos", "caption.py", library, "--sidecars", "--checkpoint", checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--photos", type=Path, metavar="MODEL", help="a photo model, such as the demo's")
    args = parser.parse_args()
    checkpoint = args.checkpoint.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for photos in LIBRARIES if args.photos else ():
            time_library(root / f"library-{photos}", photos, args.photos.resolve())
        for slides, patches in PATCHES_BY_SLIDES.items():
            time_slide_set(root / f"s{slides}", slides, patches)
        for photos in PHOTO_COUNTS:
            time_photo_set(root / f"p{photos}", photos)
        for side in SLIDE_SIDES:
            time_slide_file(root / f"{side}.tif", side, checkpoint)


if __name__ == "__main__":
    main()
