"""The one inference path for photos, which validation, caption.py and the Python API all take.

files -> uint8 pixels -> backbone, aggregation and search (read_photos) -> a Result, with its doubt (judge)
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from plaincap.data.holdings import Holding
from plaincap.data.images import read_photo
from plaincap.data.inputs import photos_at
from plaincap.data.memory import memory_photo
from plaincap.data.vocab import END, Vocab
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.doubt import Doubt
from plaincap.nets.ensemble import Ensemble, Found
from plaincap.nets.ptsn import PTSN
from plaincap.nets.voting import Ballot, CaptionShare

from .captioner import Captioner, Finder, with_ids
from .console import USER_ERRORS
from .devices import World
from .evidence import photo_section
from .graphs import Replayed
from .records import Alternative, InMemory, Input, Options, Outcome, Result, Unfound
from .status import faults_of, with_status

T = TypeVar("T")
PHOTOS_A_SEARCH = 50


class Framing(NamedTuple):
    """How a model wants its photos cut; see data.images.read_photo."""

    size: int
    crop: str


class Beam(NamedTuple):
    tokens: list[int]
    score: float  # its log-probability, with the bonus for each word


@dataclass(frozen=True)
class PhotoReading:
    """What the models made of one photo."""

    beams: list[Beam]  # best first
    ballot: Ballot  # the best caption as doubt takes it
    features: Tensor  # [1, width], for its distance from the training photos
    pixels: np.ndarray  # what the first model was given
    attention: np.ndarray | None  # [words, cells]: where it looked for each word

    @property
    def tokens(self) -> list[int]:
        return self.beams[0].tokens


def read_photos(
    models: Sequence[PTSN],
    photos: Iterable[T],
    read: Callable[[T], list[np.ndarray]],
    world: World,
    beam: int,
    word_bonus: float = 0.0,
    batch: int = PHOTOS_A_SEARCH,
    attention: bool = False,
    graphs: bool = False,
) -> Iterator[PhotoReading | Exception]:
    """Caption `batch` photos at once. `read` gives a photo's pixels, or its cached features, for each model."""
    with world.autocast():
        ensemble = Ensemble(models, beam, word_bonus)
    replayed = Replayed(lambda inputs: _joined(ensemble.search(inputs)))

    def read_group(chosen: list[T]) -> list[list[np.ndarray] | Exception]:
        group: list[list[np.ndarray] | Exception] = []
        for photo in chosen:
            try:
                group.append(read(photo))
            except USER_ERRORS as error:
                group.append(error)
        return group

    def search(readable: list[list[np.ndarray]]) -> Iterator[PhotoReading]:
        stacks = [np.stack([photo[model] for photo in readable]) for model in range(len(models))]
        inputs = [world.send(torch.from_numpy(stack)) for stack in stacks]
        with world.autocast():
            if graphs and not attention:
                found = _parted(replayed(inputs), beam, models[0].feature_width)
            else:
                found = ensemble.search(inputs, attention)

        # Fetch each result from the device once, for all photos.
        tokens = found.tokens.tolist()
        scores = found.scores.tolist()
        features = found.features.cpu()
        for i, photo in enumerate(readable):
            beams = [Beam(*pair) for pair in zip(tokens[i], scores[i], strict=True)]
            maps = None if found.attention is None else found.attention[i].numpy()
            yield PhotoReading(beams, _as_ballot(beams[0], word_bonus), features[i : i + 1], photo[0], maps)

    # Hand the photos back in their order, the failed ones among them.
    remaining = iter(photos)
    for group in world.ahead(read_group, iter(lambda: list(islice(remaining, batch)), [])):
        readings = search([photo for photo in group if not isinstance(photo, Exception)])
        for photo in group:
            yield photo if isinstance(photo, Exception) else next(readings)


def _joined(found: Found) -> Tensor:
    """A replayed graph gives one tensor, so its results lie side by side. float32 holds any token's id exactly."""
    return torch.cat([found.scores, found.features, found.tokens.flatten(1).float()], dim=1)


def _parted(joined: Tensor, beam: int, width: int) -> Found:
    """The reverse of `_joined`."""
    scores, features, tokens = joined.tensor_split([beam, beam + width], dim=1)
    return Found(tokens.long().unflatten(1, (beam, -1)), scores, features)


def _as_ballot(best: Beam, word_bonus: float) -> Ballot:
    """One vote. Its likelihood is a token's, on average, so that a long caption is not doubted for its length."""
    words = tuple(token for token in best.tokens if token > END)
    log_probability = best.score - word_bonus * len(words)
    likelihood = math.exp(log_probability / (len(words) + 1))  # with the end token
    return Ballot([CaptionShare(words, 1.0)], likelihood, logits=None, attention=None)


def judge(checkpoints: Sequence[Checkpoint], name: str, reading: PhotoReading, n_best: int | None = None) -> Result:
    """The caption, with every reason to doubt it. An ensemble goes by its first model's limits."""
    first = checkpoints[0]
    vocab = Vocab(**first.vocabulary)
    caption = vocab.decode(reading.tokens)

    # The caption is uncertain if the photo is unfamiliar or its confidence low, which older models cannot tell,
    reasons = []
    confidence = None
    if first.doubt:
        doubt = Doubt(**first.doubt)
        reasons = doubt.reasons(reading.ballot, doubt.distance(reading.features), subject="the photo is")
        confidence = round(doubt.confidence(reading.ballot), 4)

    # or if it loops or was cut off.
    length = max(one.model.config.length for one in checkpoints if isinstance(one.model, PTSN))
    reasons += faults_of(caption, reading.tokens, length)

    alternatives = []
    for beam in reading.beams[: n_best or 0]:
        if beam.score > -math.inf:  # a tiny vocabulary may leave some beams empty
            alternatives.append(Alternative(caption=vocab.decode(beam.tokens), score=round(beam.score, 4)))
    return with_status(Result(name, "uncertain", caption, confidence=confidence, n_best=alternatives), reasons)


class PhotoCaptioner(Captioner):
    SUBJECT = "photos"
    OPTIONS = (*Captioner.OPTIONS, "word_bonus", "graphs")

    def finder(self, options: Options, notice: Callable[[str], None]) -> Finder:
        def holding(path: Path) -> Holding:
            try:
                return photos_at(path)
            except USER_ERRORS as error:
                return Holding(error=error)

        return lambda paths: [holding(path) for path in paths]

    def name_of(self, file: str) -> str:
        return file

    def unused(self, options: Options) -> list[str]:
        names = super().unused(options)
        if options.graphs and self.world.device.type != "cuda":
            names.append("graphs")
        return names

    def decoding(self, options: Options) -> dict[str, Any]:
        given = {"beam": options.beam, "word_bonus": options.word_bonus, "n_best": options.n_best}
        decoding = self.checkpoint.decoding | {name: value for name, value in given.items() if value is not None}

        # The search must keep at least as many captions as are asked for.
        if options.n_best and options.n_best > decoding["beam"]:
            if options.beam:
                raise ValueError(
                    f"--beam {options.beam} keeps too few captions for --n-best {options.n_best}; raise it"
                )
            decoding["beam"] = options.n_best
        return decoding

    def outcomes(
        self, inputs: Iterable[Input], options: Options, evidence: bool = False, geojson: bool = False
    ) -> Iterator[Outcome]:
        vocab = Vocab(**self.checkpoint.vocabulary)
        decoding = self.decoding(options)
        read = partial(
            read_photos,
            [checkpoint.model for checkpoint in self.checkpoints if isinstance(checkpoint.model, PTSN)],
            read=self._pixels,
            world=self.world,
            beam=decoding["beam"],
            word_bonus=decoding.get("word_bonus", 0.0),
            batch=options.batch or PHOTOS_A_SEARCH,
            attention=evidence,
            graphs=options.graphs,
        )
        for name, reading in with_ids(read, inputs):
            if isinstance(reading, Exception):
                yield Outcome(Result.failure(name, reading))
                continue
            result = judge(self.checkpoints, name, reading, options.n_best)
            if reading.attention is None:
                yield Outcome(result)
                continue
            words = [vocab.decode([token]).rstrip(".").lower() for token in reading.tokens if token > END]
            yield Outcome(result, photo_section(result, reading.pixels, words, reading.attention))

    def _pixels(self, one: Input) -> list[np.ndarray]:
        """For each model. Those that frame a photo alike share one decoding of it."""
        if isinstance(one, Unfound):
            raise ValueError(one.why)
        framings = [Framing(c.preprocessing["size"], c.preprocessing["crop"]) for c in self.checkpoints]
        pixels = {}
        for framing in set(framings):
            if isinstance(one, InMemory):
                pixels[framing] = memory_photo(one.value, framing.size, framing.crop, one.id)
            else:
                pixels[framing] = read_photo(one.files[0], framing.size, framing.crop)
        return [pixels[framing] for framing in framings]
