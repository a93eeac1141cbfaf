"""The photos that PTSN trains on: which can be read, their pixels or cached features, and the loss on held-out ones."""

import argparse
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from plaincap.data.discovery.walk import refuse_lfs_pointers
from plaincap.data.errors import INPUT_ERRORS
from plaincap.data.images import open_image, read_photo
from plaincap.data.tables.photos import Photo
from plaincap.data.vocab import Vocab
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.packed import pack_linears
from plaincap.nets.ptsn import PTSN, caption_lengths

from ..devices import World
from ..files import digest
from .cache import FeatureCache, refuse_overflow
from .run_folder import Run

Reader = Callable[[Sequence[Photo], int | None], Tensor]  # photos, and the epoch when training -> the model's input
LOSS_PHOTOS = 500  # the validation loss is measured on at most this many


def readable(photos: Sequence[Photo], run: Run) -> list[Photo]:
    """Those that decode. One bad file should be named now, not stop the run in a day."""
    refuse_lfs_pointers([photo.path for photo in photos])

    def check(photo: Photo) -> bool:
        try:
            open_image(photo.path, at_least=1)
            return True
        except INPUT_ERRORS as error:
            run.unreadable.note(photo.id, str(error))
            return False

    decodes = run.world.share(lambda mine: run.world.ahead(check, mine), photos)
    return [photo for photo, good in zip(photos, decodes, strict=True) if good]


def photo_reader(model: PTSN, crop: str, photos: Sequence[Photo], args: argparse.Namespace, world: World) -> Reader:
    """Pixels from the files or, for a frozen backbone, cached features. It uses --augment, --views, --seed, --cache."""
    row_of = {photo.path: row for row, photo in enumerate(photos)}

    def read_one(photo: Photo, epoch: int | None) -> np.ndarray:
        if epoch is None or not args.augment:
            return read_photo(photo.path, model.size, crop)
        # The captions are in the seed, so that with --one-caption each of them gets its own crop.
        rng = np.random.default_rng([args.seed, epoch, row_of[photo.path], int(digest(photo.captions), 16)])
        return read_photo(photo.path, model.size, "random", rng)

    def read_pixels(batch: Sequence[Photo], epoch: int | None) -> Tensor:
        return torch.from_numpy(np.stack([read_one(photo, epoch) for photo in batch]))

    if not model.config.frozen:
        return read_pixels

    # A frozen backbone sees each photo once, and with --views 2 each training photo's mirror image too.
    quick = copy.deepcopy(model).eval()
    framing: tuple[object, ...] = (model.size, crop)
    if world.plain_cpu and model.config.encoder:  # it runs as it does in caption.py
        pack_linears(quick.backbone, world.encoder_dtype)
        framing += (str(world.encoder_dtype),)
    elif world.plain_cpu:
        pack_linears(quick.backbone)

    def cached(chosen: Sequence[Photo], mirrored: bool) -> FeatureCache:
        def compute(pixels: Tensor) -> Tensor:
            return refuse_overflow(quick.features(world.send(pixels.flip(2) if mirrored else pixels)), world)

        settings = (*framing, "mirrored") if mirrored else framing
        cache = FeatureCache(args.cache, model.backbone, [str(photo.path) for photo in chosen], settings)
        return cache.build(len(chosen), lambda rows: read_pixels(chosen[rows.start : rows.stop], None), compute, world)

    plain = cached(photos, mirrored=False)
    training = [photo for photo in photos if photo.split == "train"] if args.views == 2 else []
    mirror = cached(training, mirrored=True) if training else None
    mirror_row_of = {photo.path: row for row, photo in enumerate(training)}

    def read_features(batch: Sequence[Photo], epoch: int | None) -> Tensor:
        features = plain.read(row_of[photo.path] for photo in batch)
        if mirror and epoch is not None:
            # Each photo is mirrored in every other epoch, and half of the photos in each.
            for i, photo in enumerate(batch):
                row = mirror_row_of[photo.path]
                if (row + epoch) % 2:
                    features[i] = mirror.read([row])[0]
        return torch.from_numpy(features)

    return read_features


def tokenised(photos: list[Photo], part: str) -> list[Photo]:
    """The photos of one part of the split, with their captions as the metrics' tokens."""
    chosen = [photo for photo in photos if photo.split == part]
    return [replace(photo, captions=tuple(tokenize(text) for text in photo.captions)) for photo in chosen]


@torch.no_grad()
def held_out_loss(
    model: PTSN, vocab: Vocab, read: Reader, photos: Sequence[Photo], args: argparse.Namespace, world: World
) -> dict[str, float]:
    """The training loss on evenly spaced photos, whose captions are tokenised. It uses --batch and --smoothing."""

    def measure(mine: Sequence[Photo]) -> Iterator[list[float]]:
        for start in range(0, len(mine), args.batch):
            batch = mine[start : start + args.batch]
            rows = world.send(torch.tensor(vocab.pack([photo.captions for photo in batch])))
            with world.autocast():
                losses = model.photo_losses(world.send(read(batch, None)), rows, args.smoothing)
            yield from torch.stack([losses, caption_lengths(rows)], dim=1).tolist()

    sample = photos[:: math.ceil(len(photos) / LOSS_PHOTOS)]
    loss, length = np.mean(world.share(measure, sample), axis=0).tolist()
    return {"loss": loss, "loss_per_token": loss / length}
