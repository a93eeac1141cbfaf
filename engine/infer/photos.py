"""The one inference path for photos, which validation, caption.py and the Python API all take.

files -> uint8 pixels -> backbone, aggregation and search (read_photos) -> a Result, with its status (photo_result)
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from plaincap.data.vocab import END, Vocab
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.ptsn import PTSN, Ensemble, Searched

from ..devices import World
from .results import Alternative, Result, around_failures, attempt
from .uncertainty import Uncertainty, faults_of, with_status

T = TypeVar("T")
PHOTOS_A_SEARCH = 50

WARM_UP = 2  # plain calls with a shape before it is recorded, so that a short job or a last batch pays nothing


class Beam(NamedTuple):
    tokens: list[int]
    score: float  # its log-probability, with the bonus for each word


@dataclass(frozen=True)
class PhotoReading:
    """What the models made of one photo."""

    beams: list[Beam]  # best first
    confidence: float  # the probability of the best caption's average token, so that length does not count against it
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
            yield PhotoReading(beams, _confidence(beams[0], word_bonus), features[i : i + 1], photo[0], maps)

    remaining = iter(photos)
    groups = iter(lambda: list(islice(remaining, batch)), [])
    for group in world.ahead(lambda chosen: [attempt(read, photo) for photo in chosen], groups):
        yield from around_failures(search, group)


def _joined(found: Searched) -> Tensor:
    """A replayed graph gives one tensor, so its results lie side by side. float32 holds any token's id exactly."""
    return torch.cat([found.scores, found.features, found.tokens.flatten(1).float()], dim=1)


def _parted(joined: Tensor, beam: int, width: int) -> Searched:
    """The reverse of `_joined`."""
    scores, features, tokens = joined.tensor_split([beam, beam + width], dim=1)
    return Searched(tokens.long().unflatten(1, (beam, -1)), scores, features)


def _confidence(best: Beam, word_bonus: float) -> float:
    words = sum(token > END for token in best.tokens)
    log_probability = best.score - word_bonus * words
    return math.exp(log_probability / (words + 1))  # with the end token


def photo_result(
    checkpoints: Sequence[Checkpoint], name: str, reading: PhotoReading, n_best: int | None = None
) -> Result:
    """The caption, with every reason against it. An ensemble goes by its first model's limits."""
    if math.isnan(reading.confidence) or not reading.features.isfinite().all():
        return Result.failure(name, f"{name}: the model overflowed; use --precision fp32")
    first = checkpoints[0]
    vocab = Vocab(**first.vocabulary)
    caption = vocab.decode(reading.tokens)

    # The caption is uncertain if the photo is unfamiliar or its confidence low, which older models cannot tell,
    reasons = []
    confidence = None
    if first.doubt:
        uncertainty = Uncertainty(**first.doubt)
        reasons = uncertainty.unfamiliar(uncertainty.distance(reading.features), subject="the photo is")
        reasons += uncertainty.too_low(reading.confidence)
        confidence = round(reading.confidence, 4)

    # or if it loops or was cut off.
    length = max(one.model.config.length for one in checkpoints if isinstance(one.model, PTSN))
    reasons += faults_of(caption, reading.tokens, length)

    alternatives = []
    for beam in reading.beams[: n_best or 0]:
        if beam.score > -math.inf:  # a tiny vocabulary may leave some beams empty
            alternatives.append(Alternative(caption=vocab.decode(beam.tokens), score=round(beam.score, 4)))
    return with_status(Result(name, "uncertain", caption, confidence=confidence, n_best=alternatives), reasons)


# CUDA graphs: a search's thousands of small kernel launches, recorded once and replayed as one


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    slots: list[Tensor]  # a replay reads its inputs from these,
    output: Tensor  # and writes here


class Replayed:
    """Stands in for an inference function that never waits for the GPU and whose kernels depend on shapes alone."""

    def __init__(self, function: Callable[[Sequence[Tensor]], Tensor]) -> None:
        self.function = function
        self.calls: Counter[object] = Counter()
        self.graphs: dict[object, _Recording] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        self.calls[shapes] += 1
        if not inputs[0].is_cuda or self.calls[shapes] <= WARM_UP:
            return self.function(inputs)

        if shapes not in self.graphs:
            self.graphs[shapes] = self._record(inputs)
        graph, slots, output = self.graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return output.clone()  # the next replay overwrites it

    def _record(self, inputs: Sequence[Tensor]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        slots = [tensor.clone() for tensor in inputs]
        torch.clear_autocast_cache()  # the graph must own its cast weights, and nothing else may use them
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = self.function(slots)
        torch.clear_autocast_cache()
        return _Recording(graph, slots, output)
