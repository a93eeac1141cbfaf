"""Which of a slide's patches a model gets: random draws (SGMT, sections II-C and II-D), or a stream of them all.

A bag is a slide's patches as an unordered set; bags.py reads them. A draw is a random subset of a bag. A view is one of
a patch's eight orientations. A vote is the caption of one draw: a slide gets the caption that most votes agree on.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .bags import Bag, PatchBatch
from .errors import InputError

ORIENTATIONS = 8  # four quarter turns, each mirrored or not
PATCHES_A_READ = 8  # that one thread decodes in a row
PIXELS_A_CHUNK = 64  # patches that a stream gives at a time
FEATURES_A_CHUNK = 4096
BLANK_STD = 4  # in grey levels; a patch that varies less in every channel is one even colour
BLANK_STRIDE = 3  # every third pixel is enough to tell


class Plan(NamedTuple):
    """How to draw from a bag."""

    patches: int  # the most in one draw
    votes: int = 1  # the number of draws
    views: int = ORIENTATIONS  # orientations to choose from
    pool: int = 0  # the votes draw from this many oriented patches; with 0 each draws afresh, as in the paper


@dataclass
class Sample:
    """The U distinct (patch, view) pairs that some draws need, each read and encoded once."""

    inputs: np.ndarray  # uint8 [U, S, S, 3], not yet oriented, or features [U, width]
    views: np.ndarray  # [U]
    patches: np.ndarray  # [U], numbers in the bag
    draws: np.ndarray  # [votes, patches in a draw], indices into U
    total: int  # patches in the bag
    unreadable: list[str]  # why, for each patch that was drawn and left out
    blank: bool  # no patch shows anything but one even colour

    @property
    def used(self) -> list[int]:
        """The numbers of the patches that some draw holds."""
        return sorted(set(self.patches.tolist()))


def draw(count: int, plan: Plan, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sections II-C and II-D: patches and their views, each [votes, min(plan.patches, count)]."""
    # The pool is the patches that any vote may draw. A small one bounds the backbone's work.
    pool = rng.permutation(count)
    if plan.pool:
        pool = pool[: max(plan.pool, plan.patches)]

    # Each vote draws from the pool, without repeats.
    per_vote = min(plan.patches, count)
    picks = np.stack([rng.choice(len(pool), per_vote, replace=False) for _ in range(plan.votes)])

    # Each patch gets a view for every vote, or as many views as plan.pool has room for. The votes take them in turn.
    views_per_patch = max(1, plan.pool // len(pool)) if plan.pool else plan.votes
    views = rng.integers(plan.views, size=(views_per_patch, len(pool)))
    turn_of_vote = np.arange(plan.votes) % views_per_patch
    return pool[picks], views[turn_of_vote[:, None], picks]


def sample(bag: Bag, plan: Plan, *seed: int, mapper: Callable[..., Iterable] = map) -> Sample:
    """Draws that depend on the seed and the slide's id alone. Unreadable patches are named and drawn around.

    `mapper` is `map`, or one that reads with several threads.
    """
    total = len(bag)
    usable = np.arange(total)
    loaded: dict[int, np.ndarray] = {}
    unreadable: list[str] = []

    while len(usable):
        picks, views = draw(len(usable), plan, _rng_for(bag, *seed))
        patches = usable[picks]

        # Read the drawn patches that an earlier round has not.
        wanted = sorted(set(patches.ravel().tolist()) - loaded.keys())
        results = _read(bag, wanted, mapper) if wanted else []
        broken = []
        for number, result in zip(wanted, results, strict=True):
            if isinstance(result, str):
                broken.append(number)
                unreadable.append(result)
            else:
                loaded[number] = result
        if not broken:
            return _collect(patches, views, loaded, total, unreadable)

        # Draw again without the broken patches, so that every draw is full.
        usable = np.setdiff1d(usable, broken)

    raise _nothing_to_read(bag, unreadable)


def _read(bag: Bag, patches: list[int], mapper: Callable[..., Iterable]) -> PatchBatch:
    if not bag.has_pixels or len(patches) <= PATCHES_A_READ:  # there is no decoding to share out
        return bag.read(patches)
    groups = [patches[start : start + PATCHES_A_READ] for start in range(0, len(patches), PATCHES_A_READ)]
    with bag.reader() as read:
        return [patch for group in mapper(read, groups) for patch in group]


def _collect(
    patches: np.ndarray, views: np.ndarray, loaded: dict[int, np.ndarray], total: int, unreadable: list[str]
) -> Sample:
    """Keep each (patch, view) pair of the draws once, and point the draws at those."""
    # Number the pairs, for np.unique to find the distinct ones.
    pairs, draws = np.unique(patches * ORIENTATIONS + views, return_inverse=True)
    numbers, views = np.divmod(pairs, ORIENTATIONS)
    rows = [_in_view(loaded[number], view) for number, view in zip(numbers.tolist(), views.tolist(), strict=True)]
    inputs = np.stack(rows)

    blank = _are_blank(inputs)
    return Sample(inputs, views, numbers, draws.reshape(patches.shape), total, unreadable, blank)


class Chunk(NamedTuple):
    """Some of a stream's patches."""

    patches: np.ndarray  # [n], numbers in the bag
    inputs: np.ndarray  # uint8 [n, S, S, 3], or features [n, width]
    random_keys: np.ndarray  # [n], from 0 to 1: the patches with the extreme keys are a random sample of the slide


class Stream:
    """Every patch of a bag, a chunk at a time, for a model that reads the whole slide.

    Iterate over it once. It then knows which patches were read, and what was wrong with the others.
    Cached features hold several `views` of a patch, of which one is drawn. `mapper` is `map`, or one that reads ahead.
    """

    def __init__(self, bag: Bag, views: int, *seed: int, mapper: Callable[..., Iterable] = map) -> None:
        self.bag = bag
        self.total = len(bag)
        self.mapper = mapper
        rng = _rng_for(bag, *seed)
        self.random_keys = rng.random(self.total, np.float32)
        self.views = rng.integers(views, size=self.total)
        self.patches: list[int] = []
        self.unreadable: list[str] = []
        self.blank = True  # no patch so far shows anything but one even colour

    def __iter__(self) -> Iterator[Chunk]:
        size = PIXELS_A_CHUNK if self.bag.has_pixels else FEATURES_A_CHUNK
        groups = [list(range(start, min(start + size, self.total))) for start in range(0, self.total, size)]
        mapper = self.mapper if len(groups) > 1 else map  # one chunk has nothing to read ahead of
        with self.bag.reader() as read:
            for group, patches in zip(groups, mapper(read, groups), strict=True):
                numbers, inputs = self._readable(group, patches)
                if not numbers:
                    continue
                self.patches += numbers
                self.blank = self.blank and _are_blank(inputs)
                yield Chunk(np.array(numbers), inputs, self.random_keys[numbers])

        if not self.patches:
            raise _nothing_to_read(self.bag, self.unreadable)

    def _readable(self, group: list[int], patches: PatchBatch) -> tuple[list[int], np.ndarray]:
        """The numbers of those that could be read, and their pixels or features as one array."""
        if isinstance(patches, np.ndarray):
            return group, patches
        numbers = []
        rows = []
        for number, patch in zip(group, patches, strict=True):
            if isinstance(patch, str):
                self.unreadable.append(patch)
                continue
            numbers.append(number)
            rows.append(_in_view(patch, self.views[number]))
        return numbers, np.array(rows)


def _rng_for(bag: Bag, *seed: int) -> np.random.Generator:
    """A generator that depends on the seed and the slide's id alone."""
    id_seed = zlib.crc32(ascii(bag.id).encode())  # Python's hash() differs between processes
    return np.random.default_rng([id_seed, *seed])


def _in_view(patch: np.ndarray, view: int) -> np.ndarray:
    """Cached features have a row for each view. Pixels are turned later, on the device."""
    has_row_per_view = patch.ndim == 2
    return patch[view] if has_row_per_view else patch


def _are_blank(inputs: np.ndarray) -> bool:
    """Whether they are pixels, and each patch is one even colour."""
    if inputs.ndim != 4:
        return False
    return all(patch.std(axis=(0, 1)).max() < BLANK_STD for patch in inputs[:, ::BLANK_STRIDE, ::BLANK_STRIDE])


def _nothing_to_read(bag: Bag, unreadable: list[str]) -> InputError:
    """The error for a bag that gave no patch at all."""
    if unreadable:
        return InputError(f"no readable patch. {unreadable[0]}")
    return InputError(f"{bag.id}: no patches; check the folder")
