"""PTSN in training, run over held-out photos by caption.py's own path: their captions, and the limits of `ok`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plaincap.data.patients import patient_of
from plaincap.data.tables.photos import Photo, by_data_set
from plaincap.data.vocab import Vocab
from plaincap.metrics.baselines import typical
from plaincap.metrics.cider import cider
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.ptsn import PTSN, overall

from ..devices import World
from ..infer.photos import PHOTOS_A_SEARCH, PhotoReading, read_photos
from ..infer.uncertainty import Uncertainty
from .evaluate import cautious_threshold, farthest_familiar, patient_shares, require_proof
from .photo_data import Reader

TYPICAL_PHOTOS = 6000  # what the training photos look like is learnt from at most this many


class _Measured(NamedTuple):
    caption: str  # tokenised
    confidence: float
    distance: float  # from the training photos


def describe(
    model: PTSN, vocab: Vocab, read: Reader, photos: Sequence[Photo], beam: int, world: World, bonus: float = 0.0
) -> list[str]:
    """PTSN's caption for each photo, with the ranks sharing them."""

    def work(mine: Sequence[Photo]) -> Iterator[str]:
        for reading in _readings(model, read, mine, beam, world, bonus):
            yield vocab.decode(reading.tokens)

    return world.share(work, photos)


def calibrate(
    checkpoint: Checkpoint, read: Reader, train: Sequence[Photo], val: Sequence[Photo], caution: float, world: World
) -> None:
    """Learn what training photos look like, and set the limits of `ok` on the validation photos.

    The photos' captions must be tokenised. With several data sets, the limits must hold for each.
    """
    model = checkpoint.model
    assert isinstance(model, PTSN)
    vocab = Vocab(**checkpoint.vocabulary)
    decoding = checkpoint.decoding

    # Each set has an equal say in what is familiar, as far as its photos go.
    training = by_data_set(train)
    most = TYPICAL_PHOTOS // len(training)
    sample = [photo for own in training.values() for photo in own[:: math.ceil(len(own) / most)]]
    uncertainty = Uncertainty.of_features(_features(model, read, sample, world))

    def measure(mine: Sequence[Photo]) -> Iterator[_Measured]:
        for reading in _readings(model, read, mine, decoding["beam"], world, decoding["word_bonus"]):
            caption = tokenize(vocab.decode(reading.tokens))
            yield _Measured(caption, reading.confidence, uncertainty.distance(reading.features))

    for name, held_out in by_data_set(val or sample).items():
        measured = world.share(measure, held_out)
        right = are_right([one.caption for one in measured], held_out, training.get(name, train))
        farthest = farthest_familiar([one.distance for one in measured])
        threshold = cautious_threshold([one.confidence for one in measured], right, caution)
        uncertainty.farthest = max(uncertainty.farthest, farthest)
        uncertainty.threshold = max(uncertainty.threshold, threshold)

        # A caption that ignores the photo beats another such half of the time, or more if it is that many photos' own.
        uses = Counter(text for photo in held_out for text in set(photo.captions))
        chance = max(0.5, max(uses.values()) / len(held_out))
        patients = [patient_of(photo) for photo in held_out]
        require_proof(uncertainty, patient_shares(right, patients) if val else [], chance)
    checkpoint.doubt = vars(uncertainty)


def are_right(captions: Sequence[str], photos: Sequence[Photo], train: Sequence[Photo]) -> list[bool]:
    """A caption is right if it is one of its photo's own, or fits them better than the typical training caption."""
    references = [photo.captions for photo in photos]
    blind = typical([text for photo in train for text in photo.captions])
    beats_blind = cider(list(captions), references) > cider([blind] * len(photos), references)
    return [bool(beats) or text in own for beats, text, own in zip(beats_blind, captions, references, strict=True)]


def _readings(
    model: PTSN, read: Reader, photos: Sequence[Photo], beam: int, world: World, bonus: float
) -> Iterator[PhotoReading]:
    for reading in read_photos([model], photos, lambda photo: [read([photo], None)[0].numpy()], world, beam, bonus):
        if isinstance(reading, Exception):
            raise reading
        yield reading


def _features(model: PTSN, read: Reader, photos: Sequence[Photo], world: World) -> Tensor:
    """One vector for each photo, [N, width]."""

    def work(mine: Sequence[Photo]) -> Iterator[Tensor]:
        batches = [mine[start : start + PHOTOS_A_SEARCH] for start in range(0, len(mine), PHOTOS_A_SEARCH)]
        for inputs in world.ahead(lambda batch: read(batch, None), batches):
            with torch.no_grad(), world.autocast():
                vectors = overall(model.features(world.send(inputs))).cpu()
            for vector in vectors:
                yield vector.clone()  # or sending it to another rank would send the whole batch

    return torch.stack(world.share(work, photos))
