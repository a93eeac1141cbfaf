"""A frozen backbone's features on disk, in blocks that are whole or absent, so that building it resumes."""

import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os.path import getmtime, getsize
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from .console import Progress, duration, notice
from .devices import World
from .files import digest, write_whole

T = TypeVar("T")
BLOCK = 64  # images a file


class FeatureCache:
    """Its folder is named after all that the features depend on, so other data or weights get another one."""

    def __init__(self, root: Path, backbone: torch.nn.Module, paths: Sequence[str], settings: object) -> None:
        weights = (tensor.cpu().numpy().tobytes() for tensor in backbone.state_dict().values())
        files = ((Path(path).name, getsize(path), getmtime(path)) for path in paths)
        self.folder = root / digest([digest(weights), digest(files), settings])

    def _file(self, block: int) -> Path:
        return self.folder / f"{block:06d}.npy"

    def build(
        self, count: int, read: Callable[[range], T], compute: Callable[[T], torch.Tensor], world: World
    ) -> "FeatureCache":
        """Store compute(read(rows)) for rows 0 to count. Ranks divide the work, then fill in what their disk lacks."""
        self.folder.mkdir(parents=True, exist_ok=True)
        blocks = range(-(-count // BLOCK))
        for share in (blocks[world.rank :: world.size], blocks):
            todo = [block for block in share if not self._file(block).exists()]
            batches = world.ahead(read, (range(block * BLOCK, min(count, (block + 1) * BLOCK)) for block in todo))
            self._fill(todo, batches, compute, world)
            world.gather(None)
        return self

    @torch.no_grad()
    def _fill(self, todo: list[int], batches: Iterable[T], compute: Callable[[T], torch.Tensor], world: World) -> None:
        progress, start = Progress("images", len(todo) * BLOCK), time.monotonic()
        for done, (block, batch) in enumerate(zip(todo, batches, strict=True)):
            with world.autocast():
                features = compute(batch).half().cpu().numpy()
            if done == 0:
                size, seconds = features.nbytes * len(todo) * world.size, (time.monotonic() - start) * len(todo)
                notice(f"caching features in {self.folder}: {size / 1e6:,.0f} MB to write, about {duration(seconds)}")
                if size > shutil.disk_usage(self.folder).free:
                    raise OSError(f"{self.folder}: no room for {size / 1e9:.1f} GB; put --cache on another disk")
            write_whole(self._file(block), partial(np.save, arr=features))
            progress.update((done + 1) * BLOCK, "caching features")

    def read(self, rows: Iterable[int]) -> np.ndarray:
        rows, blocks = list(rows), {}
        for block in {row // BLOCK for row in rows}:
            try:
                blocks[block] = np.load(self._file(block), mmap_mode="r")
            except (ValueError, EOFError) as error:
                raise OSError(f"{self._file(block)}: damaged; delete it and run again") from error
        return np.stack([blocks[row // BLOCK][row % BLOCK] for row in rows])
