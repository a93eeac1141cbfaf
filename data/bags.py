"""Where a slide's patches are stored: in image files, a slide file, a feature file or the feature cache.

A bag is a slide's patches as an unordered set. They are numbered from 0, and only those asked for are read.
sampling.py chooses which. For a new input format, subclass `Bag` and return it from `open_bag` in slides.py.
"""

import os
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from .errors import INPUT_ERRORS, InputError
from .features import check_width, feature_shape, read_coords, read_features
from .images import fit_patch, image_size, open_image, patch_boxes
from .scans import open_scan
from .tiling import SAME_SCALE, Slide

Patch = np.ndarray | str  # pixels [S, S, 3], features [width] or [views, width], or why it cannot be read
Reader = Callable[[list[int]], list[Patch] | np.ndarray]  # features that are all readable may come as one array

LONE_PATCH_SPAN = 256  # pixels; the usual tile
MAP_SIDE = 1000  # pixels on the longer side of a feature file's overview


class Grid(NamedTuple):
    """Where a bag's patches lie on the slide, in level-0 pixels."""

    places: np.ndarray  # [n, 2]: x and y of each patch's top left corner
    span: int  # a patch's side
    origin: tuple[int, int] = (0, 0)  # the corner of the area that was scanned, from which QuPath counts


@dataclass
class Bag:
    """One slide's patches. Making a bag reads nothing, so a bad slide fails only when its turn comes."""

    id: str
    has_pixels = True  # or else features

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, patches: list[int]) -> list[Patch]:
        """The patches with these numbers, which come in ascending order."""
        raise NotImplementedError

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        """`read`, for many calls in a row: a bag may keep its file open meanwhile."""
        yield self.read

    def file_of(self, patch: int) -> str | None:
        """The name of the file that holds this patch."""
        return None

    def grid(self) -> Grid | None:
        """None if the patches' places are unknown."""
        return None

    def warnings(self) -> list[str]:
        """Why the patches may not show the slide as it is. Each makes its caption uncertain."""
        return []

    def notes(self) -> list[str]:
        """What to know about how the slide was read that does not speak against its caption."""
        return []

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """A picture of the slide, and these patches' boxes on it as x0, y0, x1, y1, if their places are known."""
        return None


def attempt(read: Callable[..., np.ndarray], *arguments: object) -> Patch:
    """The patch that `read(*arguments)` gives, or why it cannot be read."""
    try:
        return read(*arguments)
    except INPUT_ERRORS as error:
        return str(error)


class TilePart(NamedTuple):
    """One patch, as one of a tile's `patch_boxes`."""

    tile: int
    box: int


class Tiles(Bag):
    """A slide that comes as pictures of its parts. One that is larger than the model's patches is cut into several."""

    size: int  # the side of the model's patches, in pixels
    zoom: float  # the tiles' microns per pixel over the model's
    _parts: list[TilePart] | None = None

    def dimensions(self) -> list[tuple[int, int] | None]:
        """Each tile's width and height, or None if it cannot be read."""
        raise NotImplementedError

    def picture(self, tile: int) -> Image.Image:
        raise NotImplementedError

    @property
    def parts(self) -> list[TilePart]:
        """One for each patch. The tiles are measured once."""
        if self._parts is None:
            dimensions = self.dimensions()
            counts = Counter(one for one in dimensions if one)

            # A tile that cannot be read is a loss of as many patches as the usual one has.
            usual = max(counts, key=counts.__getitem__, default=(1, 1))
            boxes = {one: len(patch_boxes(one, self.size, self.zoom)) for one in {*counts, usual}}
            parts = []
            for tile, own in enumerate(dimensions):
                parts += [TilePart(tile, box) for box in range(boxes[own or usual])]
            self._parts = parts
        return self._parts

    def __len__(self) -> int:
        return len(self.parts)

    def read(self, patches: list[int]) -> list[Patch]:
        picture = lru_cache(1)(self.picture)  # a tile's patches come in a row

        def cut(part: TilePart) -> np.ndarray:
            tile = picture(part.tile)
            boxes = patch_boxes(tile.size, self.size, self.zoom)
            box = boxes[part.box % len(boxes)]  # a tile that was mended since it was measured may have fewer
            return fit_patch(tile.crop(box), self.size, self.zoom)

        return [attempt(cut, self.parts[i]) for i in patches]


@dataclass
class PatchFiles(Tiles):
    """One image file for each tile."""

    paths: list[str]
    size: int
    zoom: float = 1.0

    def dimensions(self) -> list[tuple[int, int] | None]:
        found: list[tuple[int, int] | None] = []
        for path in self.paths:
            try:
                found.append(image_size(path))
            except INPUT_ERRORS:  # reading it says why
                found.append(None)
        return found

    def picture(self, tile: int) -> Image.Image:
        return open_image(self.paths[tile])

    @cached_property
    def _folder(self) -> str:
        return os.path.commonpath([os.path.abspath(os.path.dirname(path)) for path in self.paths])

    def path_of(self, patch: int) -> str:
        return self.paths[self.parts[patch].tile]

    def file_of(self, patch: int) -> str:
        return os.path.relpath(self.path_of(patch), self._folder)


class TiledSlide(Bag):
    """A whole slide, cut into a grid of patches of which those with tissue count. A subclass says how to open it."""

    fallback_mpp: float | None  # the slide's microns per pixel, where it records none
    _places: np.ndarray | None = None
    _warnings: list[str] | None = None  # known once the overview has been read
    _notes: Sequence[str] = ()

    def open(self) -> Slide:
        raise NotImplementedError

    # Python 3.11's cached_property has one lock for all instances, so threads would search their slides in turn.
    @property
    def places(self) -> np.ndarray:
        """[n, 2]: level-0 x and y of each patch of tissue. It is searched for once."""
        if self._places is None:
            with self.open() as slide:
                places = slide.tissue()
                self._check(slide)
            self._places = places
        return self._places

    @places.setter
    def places(self, places: np.ndarray) -> None:
        self._places = places

    def __len__(self) -> int:
        return len(self.places)

    def read(self, patches: list[int]) -> list[Patch]:
        with self.reader() as read:
            return list(read(patches))

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with self.open() as slide:
            yield lambda patches: [attempt(slide.read, x, y) for x, y in self.places[patches].tolist()]

    def grid(self) -> Grid:
        with self.open() as slide:
            return Grid(self.places, slide.span, slide.origin)

    def warnings(self) -> list[str]:
        if self._warnings is None:  # `places` was not searched for here, as when training restores it
            try:
                with self.open() as slide:
                    self._check(slide)
            except INPUT_ERRORS as error:
                return [f"not checked for tissue that was left out: {error}"]
        return list(self._warnings or ())

    def notes(self) -> list[str]:
        return list(self._notes)

    def _check(self, slide: Slide) -> None:
        self._warnings = slide.warnings()
        if self.fallback_mpp and abs(slide.mpp / self.fallback_mpp - 1) > SAME_SCALE:
            self._notes = [f"the file's own {slide.mpp:.3g} microns per pixel were used, not {self.fallback_mpp}"]

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray]:
        corners = self.places[list(patches)]
        with self.open() as slide:
            thumbnail = slide.thumbnail()
            boxes = np.hstack([corners, corners + slide.span])
            return thumbnail, boxes * thumbnail.width / slide.dimensions[0]


@dataclass
class SlideFile(TiledSlide):
    """A scanner's file, any one file of a DICOM series, or one large image."""

    path: str
    size: int  # the side of the model's patches, in pixels
    mpp: float  # the model's microns per pixel
    fallback_mpp: float | None = None

    def open(self) -> Slide:
        return Slide(open_scan(self.path, self.fallback_mpp), self.size, self.mpp, self.fallback_mpp)

    def file_of(self, patch: int) -> str:
        return os.path.basename(self.path)


@dataclass
class FeatureFile(Bag):
    """One row of features for each patch, computed elsewhere."""

    path: str
    width: int  # of the model's features
    has_pixels = False

    def __len__(self) -> int:
        count, width = feature_shape(self.path)
        check_width(width, self.width, self.path)
        return count

    def read(self, patches: list[int]) -> list[Patch]:
        return list(read_features(self.path, np.array(patches)))

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        yield lambda patches: read_features(self.path, np.array(patches))

    def file_of(self, patch: int) -> str:
        return os.path.basename(self.path)

    def grid(self) -> Grid | None:
        places = read_coords(self.path)
        return None if places is None else Grid(places, usual_step(places))

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """The file's `coords` as grey squares."""
        grid = self.grid()
        if grid is None:
            return None
        places = grid.places - grid.places.min(axis=0)
        span = grid.span
        boxes = np.hstack([places, places + span]) * MAP_SIDE / (places.max() + span)

        right, bottom = boxes[:, 2:].max(axis=0)
        picture = Image.new("RGB", (int(right) + 1, int(bottom) + 1), "white")
        pen = ImageDraw.Draw(picture)
        for box in boxes.tolist():
            pen.rectangle(box, fill="lightgrey")
        return picture, boxes[list(patches)]


def usual_step(places: np.ndarray) -> int:
    """A patch's side, which feature files do not record: the commonest step between neighbours in a row or column.

    The smallest step would not do, since tilers start each piece of tissue on a grid of its own.
    """
    steps = []
    for along, across in ((0, 1), (1, 0)):
        in_lines = places[np.lexsort((places[:, along], places[:, across]))]
        moves = np.diff(in_lines, axis=0)
        steps += moves[(moves[:, across] == 0) & (moves[:, along] > 0), along].tolist()
    if not steps:  # no two patches are in line
        return LONE_PATCH_SPAN
    sizes, counts = np.unique(steps, return_counts=True)
    return int(sizes[counts.argmax()])


@dataclass
class Refused(Bag):
    """Input that the model does not take. Like any bad slide, it fails when its turn comes."""

    reason: str

    def __len__(self) -> int:
        raise InputError(self.reason)


@dataclass
class Cached(Bag):
    """Another bag's patches as rows of a feature cache, where an unreadable patch is NaN."""

    pixels: Bag
    first_row: int  # the row of this bag's patch 0
    rows: Callable[[list[int]], np.ndarray]  # reads rows of the cache, as [n, views, width]
    has_pixels = False

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, patches: list[int]) -> list[Patch]:
        rows = self.rows([self.first_row + i for i in patches])
        broken = np.isnan(rows[:, 0, 0])
        return [self._why_unreadable(i) if bad else row for i, row, bad in zip(patches, rows, broken, strict=True)]

    def _why_unreadable(self, patch: int) -> str:
        """The cache keeps no reasons, so ask the pixels again."""
        result = self.pixels.read([patch])[0]
        if isinstance(result, str):
            return result
        return f"{self.id}: patch {patch} was cached as unreadable"

    def warnings(self) -> list[str]:
        return self.pixels.warnings()

    def notes(self) -> list[str]:
        return self.pixels.notes()


def pixels_of(bag: Bag, patches: list[int]) -> dict[int, np.ndarray]:
    """Number -> pixels, for those of the patches that can be shown: not features, and not unreadable."""
    shown = {}
    for number, patch in zip(patches, bag.read(patches), strict=True):
        if isinstance(patch, np.ndarray) and patch.ndim == 3:
            shown[number] = patch
    return shown


def read_rows(bags: Sequence[Bag], firsts: Sequence[int], size: int, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """Some patches of all bags laid end to end, where bag i starts at row firsts[i] and firsts[-1] is the total.

    Returns their pixels [len(rows), size, size, 3], and a mask of the unreadable ones, which are black.
    """
    first_bag = bisect(firsts, rows[0]) - 1
    last_bag = bisect(firsts, rows[-1]) - 1
    patches: list[Patch] = []
    for i in range(first_bag, last_bag + 1):
        numbers = [row - firsts[i] for row in rows if firsts[i] <= row < firsts[i + 1]]
        patches += bags[i].read(numbers)

    black = np.zeros((size, size, 3), np.uint8)
    pixels = np.stack([black if isinstance(patch, str) else patch for patch in patches])
    unreadable = np.array([isinstance(patch, str) for patch in patches])
    return pixels, unreadable
