"""A frozen backbone's features on disk, in blocks that are whole or absent, so that building it resumes."""

import copy
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Cached, Refused, read_rows
from plaincap.data.discovery.slides import Source
from plaincap.data.errors import InputError
from plaincap.nets.backbones import fold_batch_norm
from plaincap.nets.checkpoint import SlideModel
from plaincap.nets.whole import SlideClassifier
from plaincap.nets.whole_decoder import WholeSGMT

from ..console import Progress, duration, notice
from ..devices import World
from ..files import digest, write_whole
from .slide_data import TrainingSlide

T = TypeVar("T")
BLOCK = 64  # images a file


def _stamp(path: str) -> tuple[str, int, float]:
    """A file's name, size and time of change."""
    try:
        return Path(path).name, os.path.getsize(path), os.path.getmtime(path)
    except OSError:  # reading the file says why
        return Path(path).name, -1, 0.0


class FeatureCache:
    """One row for each image, NaN where it could not be read.

    Its folder is named after all that the features depend on, so other data, weights or precision get another one.
    """

    def __init__(self, root: Path, backbone: torch.nn.Module, paths: Sequence[str], settings: object) -> None:
        weights = digest(tensor.cpu().numpy().tobytes() for tensor in backbone.state_dict().values())
        files = digest(_stamp(path) for path in paths)
        self.folder = Path(root, digest([weights, files, settings]))

    def build(
        self,
        count: int,
        read: Callable[[range], T],
        compute: Callable[[T], Tensor],
        world: World,
        readable: Callable[[int], bool] | None = None,
    ) -> "FeatureCache":
        """Store compute(read(rows)) for rows 0 to count. A NaN row is computed again once it is `readable`."""
        if world.dtype != torch.float32:
            self.folder = Path(f"{self.folder}-{world.precision}")
        self.folder.mkdir(parents=True, exist_ok=True)

        # The ranks divide the blocks. Each then fills in what its own disk lacks, as machines may not share one.
        blocks = [range(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK)]
        shares = [blocks] if world.size == 1 else [blocks[world.rank :: world.size], blocks]
        for share in shares:
            todo = [rows for rows in share if not self._is_done(rows, readable)]
            self._fill(todo, world.ahead(read, todo), compute, world)
            world.gather(None)  # wait for the others
        return self

    def read(self, rows: Iterable[int]) -> np.ndarray:
        rows = list(rows)
        blocks = {block: self._open(block) for block in {row // BLOCK for row in rows}}
        return np.stack([blocks[row // BLOCK][row % BLOCK] for row in rows])

    def _file(self, block: int) -> Path:
        return self.folder / f"{block:06d}.npy"

    def _open(self, block: int) -> np.ndarray:
        try:
            return np.load(self._file(block), mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise OSError(f"{self._file(block)}: damaged; delete it and run again") from error

    def _is_done(self, rows: range, readable: Callable[[int], bool] | None) -> bool:
        block = rows.start // BLOCK
        if not self._file(block).exists():
            return False
        if readable is None:
            return True
        first_values = self._open(block).reshape(len(rows), -1)[:, 0]
        gaps = np.flatnonzero(np.isnan(first_values)).tolist()
        return not any(readable(rows[gap]) for gap in gaps)

    @torch.no_grad()
    def _fill(self, todo: list[range], batches: Iterable[T], compute: Callable[[T], Tensor], world: World) -> None:
        progress = Progress("images", len(todo) * BLOCK)
        start = time.monotonic()
        for done, (rows, batch) in enumerate(zip(todo, batches, strict=True), 1):
            with world.autocast():
                features = compute(batch).half().cpu().numpy()
            if done == 1:  # the first block shows what the rest will take
                size = features.nbytes * len(todo) * world.size
                wait = duration((time.monotonic() - start) * len(todo))
                notice(f"caching features in {self.folder}: {size / 1e6:,.0f} MB to write, about {wait}")
                if size > shutil.disk_usage(self.folder).free:
                    raise OSError(f"{self.folder}: no room for {size / 1e9:.1f} GB; put --cache on another disk")
            write_whole(self._file(rows.start // BLOCK), partial(np.save, arr=features))
            progress.update(done * BLOCK, "caching features")


def refuse_overflow(features: Tensor, world: World) -> Tensor:
    """The features of images that were read, if they can be stored. In a cache, NaN would pass for an unread image."""
    if features.half().isfinite().all():
        return features
    if world.dtype == torch.float16:
        raise InputError("the backbone overflowed in fp16; use --precision fp32, or bf16 on a GPU that has it")
    raise InputError(f"the backbone gives NaN or huge features with --precision {world.precision}; check --weights")


def cached(
    model: SlideModel,
    slides: list[TrainingSlide],
    sources: dict[str, Source],
    pre: dict[str, Any],
    root: Path,
    world: World,
) -> list[TrainingSlide]:
    """The slides with a frozen backbone's features, in every orientation, in place of their pixels."""
    # The cache has one row a patch, with the bags laid end to end.
    bags = [slide.bag for slide in slides if not isinstance(slide.bag, Refused)]
    first_rows = list(accumulate((len(bag) for bag in bags), initial=0))
    files = [file for bag in bags for file in sources[bag.id].files]
    framing = {"size": pre["size"], "mpp": pre["mpp"], "views": pre["views"]}  # hashed, so in a fixed order
    settings: tuple[object, ...] = (framing, model.config.stages, first_rows)
    if any(sources[bag.id].kind == "slide" for bag in bags):
        settings += ("own pixels",)  # version 0.2 cached the features of interpolated ones

    # The backbone runs as it does in caption.py. That changes a network, so it is done to a copy.
    quick: SlideModel
    if isinstance(model, WholeSGMT | SlideClassifier) and model.config.encoder:
        shared_weights = {id(weight): weight for weight in model.parameters()}  # they are large
        quick = copy.deepcopy(model, memo=shared_weights).eval()
        dtype = world.prepare_encoder(quick.backbone)
        if world.plain_cpu or dtype != world.dtype:
            settings += (str(dtype),)
        if "crop" in model.config.encoder["config"]:
            settings += ("cropped",)
    else:
        quick = copy.deepcopy(model).eval()
        fold_batch_norm(quick.backbone)
    cache = FeatureCache(root, model.backbone, files, settings)

    def read(rows: range) -> tuple[np.ndarray, np.ndarray]:
        return read_rows(bags, first_rows, pre["size"], rows)

    def readable(row: int) -> bool:
        _, unreadable = read(range(row, row + 1))
        return not unreadable[0]

    def compute(block: tuple[np.ndarray, np.ndarray]) -> Tensor:
        pixels, unreadable = (world.send(torch.from_numpy(part)) for part in block)
        by_view = []
        for view in range(pre["views"]):
            by_view.append(quick.features(pixels, torch.full((len(pixels),), view, device=world.device)))
        features = torch.stack(by_view, dim=1)  # [patches, views, width]
        refuse_overflow(features[~unreadable], world)
        return features.masked_fill(unreadable[:, None, None], torch.nan)

    cache.build(first_rows[-1], read, compute, world, readable)
    by_id = {bag.id: Cached(bag.id, bag, first, cache.read) for bag, first in zip(bags, first_rows, strict=False)}
    return [replace(slide, bag=by_id.get(slide.bag.id, slide.bag)) for slide in slides]
