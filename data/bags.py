"""A slide as a bag of patches, and the draws from it that training and voting use. Only drawn patches are read."""

import zlib
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from .features import feature_shape, read_coords, read_features
from .images import image_size, read_patch
from .tiling import Slide

Patch = np.ndarray | str  # pixels [S, S, 3], features [width] or [views, width], or why it cannot be read


@dataclass
class Bag:
    """Making one reads nothing, so a bad slide fails only when its turn comes."""

    id: str

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, patches: list[int]) -> list[Patch]:
        """The patches with these numbers, which rise."""
        raise NotImplementedError

    def warnings(self) -> list[str]:
        return []

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """A picture of the slide, and these patches' boxes on it as x0, y0, x1, y1, if their places are known."""
        return None


def attempt(read: Callable[..., np.ndarray], *arguments: object) -> Patch:
    try:
        return read(*arguments)
    except (ValueError, OSError) as error:
        return str(error)


@dataclass
class PatchFiles(Bag):
    paths: list[str]
    size: int
    zoom: float = 1.0  # the files' microns per pixel over the model's

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, patches: list[int]) -> list[Patch]:
        return [attempt(read_patch, self.paths[i], self.size, self.zoom) for i in patches]

    def warnings(self) -> list[str]:
        try:
            width, height = (round(side * self.zoom) for side in image_size(self.paths[0]))
        except (ValueError, OSError):
            return []  # sample() names it, if it is drawn
        if width == height == self.size:
            return []
        return [f"patches of {width}x{height} pixels are cropped or mirrored to the model's {self.size}, at one scale"]


@dataclass
class SlideFile(Bag):
    path: str
    size: int
    mpp: float
    fallback_mpp: float | None = None

    def open(self) -> Slide:
        return Slide(Path(self.path), self.size, self.mpp, self.fallback_mpp)

    @cached_property
    def places(self) -> np.ndarray:
        """Level-0 x and y of each patch of tissue. It is searched for once."""
        with self.open() as slide:
            return slide.tissue()

    def __len__(self) -> int:
        return len(self.places)

    def read(self, patches: list[int]) -> list[Patch]:
        with self.open() as slide:
            return [attempt(slide.read, *self.places[i].tolist()) for i in patches]

    def warnings(self) -> list[str]:
        if self.fallback_mpp is not None:
            with self.open() as slide:
                if abs(slide.mpp / self.fallback_mpp - 1) > 0.05:
                    return [f"the file's own {slide.mpp:.3g} microns per pixel were used, not {self.fallback_mpp}"]
        return []

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray]:
        with self.open() as slide:
            thumbnail, corners = slide.thumbnail(), self.places[list(patches)]
            return thumbnail, np.hstack([corners, corners + slide.span]) * thumbnail.width / slide.dimensions[0]


@dataclass
class FeatureFile(Bag):
    path: str
    width: int

    def __len__(self) -> int:
        count, width = feature_shape(Path(self.path))
        if width != self.width:
            raise ValueError(f"{self.path}: features {width} wide, but the model's are {self.width}; use one encoder")
        return count

    def read(self, patches: list[int]) -> list[Patch]:
        return list(read_features(Path(self.path), np.array(patches)))

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """The file's `coords` as grey squares."""
        if (places := read_coords(Path(self.path))) is None:
            return None
        places = places - places.min(0)
        span = min((step for axis in places.T for step in np.diff(np.unique(axis))), default=1)
        boxes = np.hstack([places, places + span]) * 1000 / (places.max() + span)
        pen = ImageDraw.Draw(picture := Image.new("RGB", [int(end) + 1 for end in boxes.max(0)[2:]], "white"))
        for box in boxes.tolist():
            pen.rectangle(box, fill="lightgrey")
        return picture, boxes[list(patches)]


@dataclass
class Refused(Bag):
    """Input of a kind that the model does not take."""

    reason: str

    def __len__(self) -> int:
        raise ValueError(self.reason)


@dataclass
class Cached(Bag):
    """Another bag's patches as rows of a feature cache, where an unreadable patch is NaN."""

    pixels: Bag
    first_row: int
    rows: Callable[[list[int]], np.ndarray]

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, patches: list[int]) -> list[Patch]:
        rows = self.rows([self.first_row + i for i in patches])
        broken = np.isnan(rows[:, 0, 0])
        return [self._why(i) if bad else row for i, row, bad in zip(patches, rows, broken, strict=True)]

    def _why(self, patch: int) -> str:
        reason = self.pixels.read([patch])[0]
        return reason if isinstance(reason, str) else f"{self.id}: patch {patch} was cached as unreadable"

    def warnings(self) -> list[str]:
        return self.pixels.warnings()


@dataclass
class Sample:
    """The U distinct (patch, orientation) pairs that some draws need, each read and encoded once."""

    inputs: np.ndarray  # uint8 [U, S, S, 3], not yet oriented, or features [U, width]
    views: np.ndarray  # [U]
    patches: np.ndarray  # [U], numbers in the bag
    draws: np.ndarray  # [votes, m], indices into U
    total: int
    unreadable: list[str]  # why, for each patch that was drawn and left out
    blank: bool  # no patch shows anything but one even colour

    @property
    def used(self) -> list[int]:
        return sorted(set(self.patches.tolist()))

    def warnings(self) -> list[str]:
        found = [f"left out {why}" for why in self.unreadable[:5]]
        if len(self.unreadable) > 5:
            found.append(f"left out {len(self.unreadable) - 5} more unreadable patches")
        if 4 * len(self.used) < self.total:
            found.append(f"the votes saw {len(self.used)} of {self.total} patches and can miss a small lesion")
        return found


class Plan(NamedTuple):
    patches: int  # the most in one draw
    votes: int = 1
    views: int = 8  # orientations to choose from
    pool: int = 0  # the votes draw from this many oriented patches; with 0 each draws afresh, as in the paper


def draw(count: int, plan: Plan, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sections II-C and II-D: patches and their orientations, each [votes, min(plan.patches, count)]."""
    pool = rng.permutation(count)[: max(plan.pool, plan.patches) if plan.pool else count]
    picks = np.stack([rng.choice(len(pool), min(plan.patches, count), replace=False) for _ in range(plan.votes)])
    turns = max(1, plan.pool // len(pool)) if plan.pool else plan.votes  # orientations drawn for each patch
    views = rng.integers(plan.views, size=(turns, len(pool)))
    return pool[picks], views[np.arange(plan.votes)[:, None] % turns, picks]


def sample(bag: Bag, plan: Plan, *seed: int) -> Sample:
    """Draws that depend on the seed and the slide's id alone. Unreadable patches are named and drawn around."""
    usable, unreadable = np.arange(len(bag)), []
    total, read = len(usable), dict[int, np.ndarray]()
    while len(usable):
        rng = np.random.default_rng([zlib.crc32(ascii(bag.id).encode()), *seed])
        picks, views = draw(len(usable), plan, rng)
        wanted = sorted(set(usable[picks].ravel().tolist()) - read.keys())
        for i, patch in zip(wanted, bag.read(wanted) if wanted else [], strict=True):
            if isinstance(patch, str):
                unreadable.append(patch)
            else:
                read[i] = patch
        if broken := [i for i in wanted if i not in read]:
            usable = np.setdiff1d(usable, broken)
            continue
        pairs, draws = np.unique(usable[picks] * 8 + views, return_inverse=True)
        inputs = np.stack(
            [read[i][view] if read[i].ndim == 2 else read[i] for i, view in (divmod(p, 8) for p in pairs)]
        )
        blank = inputs.ndim == 4 and all(patch[::3, ::3].std((0, 1)).max() < 4 for patch in inputs)
        return Sample(inputs, pairs % 8, pairs // 8, draws.reshape(picks.shape), total, unreadable, blank)
    raise ValueError(f"no readable patch. {unreadable[0]}" if unreadable else f"{bag.id}: no patches; check the folder")


def pixels_of(bag: Bag, patches: list[int]) -> dict[int, np.ndarray]:
    """Those of the patches that can be shown."""
    pairs = zip(patches, bag.read(patches), strict=True)
    return {i: patch for i, patch in pairs if isinstance(patch, np.ndarray) and patch.ndim == 3}


def read_rows(bags: Sequence[Bag], firsts: Sequence[int], size: int, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """Pixels of some patches of all bags laid end to end, where bag i starts at firsts[i], and which are unreadable."""
    patches: list[Patch] = []
    for i in range(bisect(firsts, rows[0]) - 1, bisect(firsts, rows[-1])):
        patches += bags[i].read([row - firsts[i] for row in rows if firsts[i] <= row < firsts[i + 1]])
    pixels = [np.zeros((size, size, 3), np.uint8) if isinstance(patch, str) else patch for patch in patches]
    return np.stack(pixels), np.array([isinstance(patch, str) for patch in patches])
