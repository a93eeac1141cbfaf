"""How the readers that feed a GPU scale with their threads. It needs the test requirements and idle cores, but no GPU.

    python -m bench.readers [--threads 1 2 4 8] [--repeats 3]

The files are generated, and come from the system's cache, so this times decoding and not a disk.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from plaincap.data.bags import SlideFile
from plaincap.data.images import read_photo
from plaincap.data.sampling import Plan, Stream, sample
from plaincap.engine.devices import World, usable_cores

from .whole_scale import PATCH, write_slide

PHOTO_SIZE = (640, 480)  # as in COCO
BATCH = 10  # photos
VOTES = Plan(64, votes=10)
ITEMS_A_THREAD = 200  # photos or patches, for the most threads

Job = Callable[[World], int]  # it returns how many photos or patches it read


@dataclass(frozen=True)
class WithThreads(World):
    threads: int = 1

    @property
    def readers(self) -> int:
        return self.threads


def jobs(folder: Path, items: int) -> dict[str, Job]:
    """Each way in which training and captioning read pixels."""
    photo = folder / "photo.jpg"
    noise = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(PHOTO_SIZE).save(photo, quality=90)
    slide = SlideFile("slide", str(write_slide(folder / "slide.svs", items)), PATCH, mpp=0.5)
    len(slide)  # the search for tissue is not timed

    def read_batch(_: int) -> np.ndarray:
        return np.stack([read_photo(photo, PATCH, "centre") for _ in range(BATCH)])

    def photos(world: World) -> int:
        return sum(len(batch) for batch in world.ahead(read_batch, range(items // BATCH)))

    def every_patch(world: World) -> int:
        return sum(len(chunk.patches) for chunk in Stream(slide, 1, 0, mapper=world.ahead))

    def votes(world: World) -> int:
        return len(sample(slide, VOTES, 0, mapper=world.spread).used)

    return {"Photos": photos, "Every patch of one slide": every_patch, "Ten votes on one slide": votes}


def rate(job: Job, threads: int, repeats: int) -> float:
    """Items a second: the median of the runs."""
    world = WithThreads(torch.device("cpu"), threads=threads)
    rates = []
    for _ in range(repeats):
        start = time.perf_counter()
        items = job(world)
        rates.append(items / (time.perf_counter() - start))
    return statistics.median(rates)


def main() -> None:
    cores = usable_cores()
    doubling = [2**power for power in range(cores.bit_length())]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=doubling, help="[1, 2, 4 and so on, up to the cores]")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print(f"{cores} cores\n")
    print("| Work | Threads | A second | Over the first |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for title, job in jobs(Path(folder), ITEMS_A_THREAD * max(args.threads)).items():
            rates = {threads: rate(job, threads, args.repeats) for threads in args.threads}
            for threads, value in rates.items():
                print(f"| {title} | {threads} | {value:.0f} | {value / rates[args.threads[0]]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
