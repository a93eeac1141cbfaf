"""Reading a slide's patches, wherever they are: in image files, a slide file, a feature file or the feature cache.

A bag is a slide's patches as an unordered set. They are numbered from 0, and only those asked for are read.
sampling.py chooses which. For a new input format, subclass `Bag` and return it from `open_bag`.
"""

import os
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, groupby
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageDraw

from .discovery.slides import KINDS, Source
from .errors import INPUT_ERRORS, InputError
from .features import (
    UNKNOWN_ENCODING,
    Encoding,
    Header,
    check_width,
    feature_shape,
    read_coords,
    read_features,
    read_header,
    usual_step,
)
from .images import fit_patch, image_size, open_image, patch_boxes
from .scans import open_scan
from .tiling import SAME_SCALE, SLIDE_SUFFIXES, Slide

Patch = np.ndarray | str  # pixels [S, S, 3], features [width] or [views, width], or why it cannot be read
PatchBatch = list[Patch] | np.ndarray  # features that are all readable may come as one array
Reader = Callable[[list[int]], PatchBatch]
T = TypeVar("T")

DEFAULT_SIZE = 300  # pixels; PatchGastricADC22's patches
PICTURE_SIDE = 224  # pixels of a patch that is only shown
CHECKED_ROWS = 4096  # of a feature file, at a time
MAP_SIDE = 1000  # pixels on the longer side of a feature file's overview
OVERVIEW_SIDE = 600  # pixels, for each slide in a case's overview
OVERVIEW_MARGIN = 30  # beside each, and above it for its name


def _lazy(compute: Callable[[Any], T]) -> cached_property[T]:
    """A cached_property without Python 3.11's one lock for all instances, for which threads would queue."""
    attribute = cached_property(compute)
    attribute.lock = nullcontext()  # type: ignore[attr-defined]
    return attribute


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

    def read(self, patches: list[int]) -> PatchBatch:
        """The patches with these numbers, which come in ascending order."""
        raise NotImplementedError

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        """`read`, for many calls in a row: a bag may keep its file open meanwhile."""
        yield self.read

    def pictures(self, patches: list[int]) -> PatchBatch:
        """`read`, but where it can, a bag of features gives the pixels that they were made from."""
        return self.read(patches)

    def file_of(self, patch: int) -> str | None:
        """The name of the file that holds this patch."""
        return None

    def assumed_mpp(self) -> float | None:
        """The microns per pixel that the user gave, if the file needs them for lack of its own."""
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


def open_bag(
    source: Source,
    size: int,
    mpp: float,
    input_mpp: float | None,
    features: int = 0,
    encoding: Encoding = UNKNOWN_ENCODING,
) -> Bag:
    """A slide's or a case's bag, for a model of patches `size` pixels wide at `mpp`, or of features `features` wide.

    `input_mpp` is the scale of the files, where they record none. `encoding` is how the model's features are made.
    A model that knows its encoder's very weights takes both pixels and features.
    """
    has_features = source.kind == "features"
    if has_features != bool(features) and not encoding.sha256:
        return Refused(source.id, wrong_kind(source.id, KINDS[source.kind], features))
    if source.slides:
        slides = [open_bag(slide, size, mpp, input_mpp, features, encoding) for slide in source.slides]
        return CaseBag(source.id, slides, source.missing)
    if source.kind != "patches" and os.path.islink(source.files[0]) and not os.path.exists(source.files[0]):
        return Refused(source.id, f"{source.files[0]}: a link that leads nowhere; mend or remove it")
    if has_features:
        return FeatureFile(source.id, source.files[0], features, encoding, input_mpp)
    if source.kind == "slide":
        return SlideFile(source.id, source.files[0], size, mpp, input_mpp)
    return PatchFiles(source.id, source.files, size, patch_zoom(mpp, input_mpp))


def usual_size(sources: Collection[Source]) -> int:
    """The commonest side of the slides' first patches, or width of their features. A tie goes to the larger."""
    counts: Counter[int] = Counter()
    for source in sources:
        try:
            if source.kind == "features":
                _, size = feature_shape(source.files[0])
            else:
                size = min(image_size(source.files[0]))
        except INPUT_ERRORS:
            continue  # reading the slide reports it
        counts[size] += 1
    return max(counts, key=lambda size: (counts[size], size), default=DEFAULT_SIZE)


def wrong_kind(id: str, given: str, features: int) -> str:
    """What to tell someone who gave pixels to a model of `features`, or features to a model of pixels."""
    takes = f"features {features} wide" if features else "patches or slide files"
    return f"{id}: this model takes {takes}, not {given}; use another model"


def patch_zoom(mpp: float, input_mpp: float | None) -> float:
    """The zoom that brings patches to the model's microns per pixel. Patches of unknown scale stay as they are."""
    return (input_mpp or mpp) / mpp


def pixels_of(bag: Bag, patches: list[int]) -> dict[int, np.ndarray]:
    """Number -> pixels, for those of the patches that can be shown: not features, and not unreadable."""
    shown = {}
    for number, patch in zip(patches, bag.pictures(patches), strict=True):
        if isinstance(patch, np.ndarray) and patch.ndim == 3:
            shown[number] = patch
    return shown


def _attempt(read: Callable[..., T], *arguments: object) -> T | str:
    """What `read(*arguments)` gives, or why it cannot be read."""
    try:
        return read(*arguments)
    except INPUT_ERRORS as error:
        return str(error)


@dataclass
class Refused(Bag):
    """Input that the model does not take. Like any bad slide, it fails when its turn comes."""

    reason: str

    def __len__(self) -> int:
        raise InputError(self.reason)


# One slide


class TilePart(NamedTuple):
    """One patch, as one of a tile's `patch_boxes`."""

    tile: int
    box: int


class Tiles(Bag):
    """A slide that comes as pictures of its parts. One that is larger than the model's patches is cut into several."""

    size: int  # the side of the model's patches, in pixels
    zoom: float  # the tiles' microns per pixel over the model's

    def dimensions(self) -> list[tuple[int, int] | str]:
        """Each tile's width and height, or why it cannot be read."""
        raise NotImplementedError

    def picture(self, tile: int) -> Image.Image:
        raise NotImplementedError

    @_lazy
    def parts(self) -> list[TilePart]:
        """One for each patch."""
        dimensions = self.dimensions()
        readable = [one for one in dimensions if not isinstance(one, str)]
        boxes: dict[object, int] = {one: len(patch_boxes(one, self.size, self.zoom)) for one in set(readable)}

        # A tile that cannot be read is a loss of as many patches as the usual one has.
        usual = len(patch_boxes(mode(readable or [(1, 1)]), self.size, self.zoom))
        return [TilePart(tile, box) for tile, own in enumerate(dimensions) for box in range(boxes.get(own, usual))]

    def __len__(self) -> int:
        return len(self.parts)

    def read(self, patches: list[int]) -> PatchBatch:
        picture = lru_cache(1)(self.picture)  # a tile's patches come in a row

        def cut(part: TilePart) -> np.ndarray:
            tile = picture(part.tile)
            boxes = patch_boxes(tile.size, self.size, self.zoom)
            box = boxes[part.box % len(boxes)]  # a tile that was mended since it was measured may have fewer
            return fit_patch(tile.crop(box), self.size, self.zoom)

        return [_attempt(cut, self.parts[i]) for i in patches]


@dataclass
class PatchFiles(Tiles):
    """One image file for each tile."""

    paths: list[str]
    size: int
    zoom: float = 1.0

    def dimensions(self) -> list[tuple[int, int] | str]:
        return [_attempt(image_size, path) for path in self.paths]

    def picture(self, tile: int) -> Image.Image:
        return open_image(self.paths[tile])

    @_lazy
    def _folder(self) -> str:
        return os.path.commonpath([os.path.abspath(os.path.dirname(path)) for path in self.paths])

    def path_of(self, patch: int) -> str:
        return self.paths[self.parts[patch].tile]

    def file_of(self, patch: int) -> str:
        return os.path.relpath(self.path_of(patch), self._folder)


class TiledSlide(Bag):
    """A whole slide, cut into a grid of patches of which those with tissue count. A subclass says how to open it."""

    fallback_mpp: float | None  # the slide's microns per pixel, where it records none
    _warnings: list[str] | None = None  # known once the overview has been read
    _notes: Sequence[str] = ()

    def open(self) -> Slide:
        raise NotImplementedError

    @_lazy
    def places(self) -> np.ndarray:
        """[n, 2]: level-0 x and y of each patch of tissue. Setting it spares the search."""
        with self.open() as slide:
            places = slide.tissue()
            self._check(slide)
        return places

    def __len__(self) -> int:
        return len(self.places)

    def read(self, patches: list[int]) -> PatchBatch:
        with self.reader() as read:
            return read(patches)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with self.open() as slide:
            yield lambda patches: [_attempt(slide.read, x, y) for x, y in self.places[patches].tolist()]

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

    def assumed_mpp(self) -> float | None:
        if self.fallback_mpp is None:
            return None
        with suppress(*INPUT_ERRORS), self.open() as slide:  # reading it says why
            if slide.file_mpp:
                return None
        return self.fallback_mpp


class _ScanAtHand(NamedTuple):
    path: str
    mpp: float | None  # of level 0, if it records that
    corner: tuple[int, int]  # see Grid.origin


@dataclass
class FeatureFile(Bag):
    """One row of features for each patch. Its slide file, if that is at hand, gives the pictures."""

    path: str
    width: int  # of the model's features; 0 for a model of pixels, which goes by `encoding` alone
    encoding: Encoding = UNKNOWN_ENCODING  # the model's
    fallback_mpp: float | None = None  # the slide's, for coords in microns
    has_pixels = False

    def __len__(self) -> int:
        header = read_header(self.path)
        if header.encoding.differs_from(self.encoding) or not (self.width or header.encoding.sha256):
            raise InputError(
                f"{self.path}: features by {header.encoding}, but the model's are by {self.encoding}; "
                f"extract them again in the model's way{' with extract.py' if self.encoding.sha256 else ''}"
            )
        check_width(header.width, self.width or header.width, self.path)
        return header.patches

    def read(self, patches: list[int]) -> PatchBatch:
        return read_features(self.path, np.array(patches))

    def check(self) -> None:
        """Raise if any row cannot be read."""
        rows = list(range(len(self)))
        for start in rows[::CHECKED_ROWS]:
            self.read(rows[start : start + CHECKED_ROWS])

    def file_of(self, patch: int) -> str:
        return os.path.basename(self.path)

    @_lazy
    def header(self) -> Header:
        return read_header(self.path)

    def assumed_mpp(self) -> float | None:
        with suppress(*INPUT_ERRORS):  # reading it says why
            if self.fallback_mpp and self.header.in_microns:
                return self.fallback_mpp
        return None

    def warnings(self) -> list[str]:
        return list(self.header.warnings)

    def notes(self) -> list[str]:
        if self.header.in_microns and not self._level0_mpp:
            return ["its coords are in microns, so it has no places in pixels; give the slide's --mpp"]
        return list(self.header.notes)

    @_lazy
    def _scan(self) -> _ScanAtHand | None:
        """The slide file that extract.py read, or one of this file's name beside it, if it is the same size."""
        header = self.header
        stem = os.path.splitext(self.path)[0]
        recorded = list(header.origin["slides"].values()) if header.origin and header.slide_size else []
        beside = [os.path.join(os.path.dirname(self.path), os.path.basename(path)) for path in recorded]
        for path in filter(os.path.isfile, [*recorded, *beside, *(stem + suffix for suffix in SLIDE_SUFFIXES)]):
            with suppress(*INPUT_ERRORS), SlideFile(self.id, path, PICTURE_SIDE, 1.0, 1.0).open() as slide:
                if header.slide_size in (None, tuple(slide.dimensions)):
                    return _ScanAtHand(path, slide.file_mpp, slide.origin)
        return None

    @property
    def _level0_mpp(self) -> float | None:
        return (self._scan.mpp if self._scan else None) or self.fallback_mpp

    def grid(self) -> Grid | None:
        places = read_coords(self.path)
        header = self.header
        unit = self._level0_mpp if header.in_microns else 1.0  # a pixel, in the unit of the coords
        if places is None or unit is None:
            return None
        places = (places / unit).round().astype(np.int64)
        span = round(header.span / unit) if header.span else usual_step(places)

        # Only our own files record the corner of the scanned area. For others, the slide file knows it.
        scan = None if header.corner else self._scan
        return Grid(places, span, header.corner or (scan.corner if scan else (0, 0)))

    def _slide(self) -> SlideFile | None:
        """The slide file, cut at this file's places."""
        scan = self._scan
        grid = self.grid() if scan else None
        if scan is None or grid is None:
            return None
        mpp = scan.mpp or 1.0  # only the ratio of the two scales counts
        slide = SlideFile(self.id, scan.path, PICTURE_SIDE, mpp * grid.span / PICTURE_SIDE, mpp)
        slide.places = grid.places
        return slide

    def pictures(self, patches: list[int]) -> PatchBatch:
        return (self._slide() or self).read(patches)

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """The slide or, without it, the file's `coords` as grey squares."""
        if slide := self._slide():
            return slide.overview(patches)
        coords = read_coords(self.path)
        if coords is None:
            return None
        places = coords - coords.min(axis=0)
        span = self.header.span or usual_step(places)
        boxes = np.hstack([places, places + span]) * MAP_SIDE / (places.max() + span)

        right, bottom = boxes[:, 2:].max(axis=0)
        picture = Image.new("RGB", (int(right) + 1, int(bottom) + 1), "white")
        pen = ImageDraw.Draw(picture)
        for box in boxes.tolist():
            pen.rectangle(box, fill="lightgrey")
        return picture, boxes[list(patches)]


# The slides of a case


def _read_through(readers: Sequence[Reader], firsts: Sequence[int], patches: Iterable[int]) -> PatchBatch:
    """Some patches of bags that are laid end to end, where the bag of readers[i] starts at the number firsts[i]."""
    pieces: list[Any] = []
    for following, own in groupby(patches, partial(bisect, firsts)):
        first = firsts[following - 1]
        pieces.append(readers[following - 1]([patch - first for patch in own]))
    if pieces and all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)
    return list(chain(*pieces))


@dataclass
class CaseBag(Bag):
    """The patches of a case's slides, numbered through. A slide that it lacks or cannot read is a warning."""

    slides: list[Bag]
    missing: Sequence[str] = ()  # the names of its other slides

    def __post_init__(self) -> None:
        self.has_pixels = self.slides[0].has_pixels

    @_lazy
    def _counts(self) -> list[int | str]:
        """Each slide's number of patches, or why it cannot be read."""
        counts: list[int | str] = []
        for slide in self.slides:
            try:
                if isinstance(slide, FeatureFile) and len(self.slides) > 1:
                    slide.check()  # NaN that was met later would fail the whole case
                counts.append(len(slide))
            except ImportError:  # a missing package is no fault of this one slide
                raise
            except INPUT_ERRORS as error:
                counts.append(f"slide {slide.id}: {error}")
        if all(isinstance(count, str) for count in counts):
            raise InputError(counts[0])
        return counts

    @_lazy
    def readable(self) -> list[Bag]:
        return [slide for slide, count in zip(self.slides, self._counts, strict=True) if isinstance(count, int)]

    @_lazy
    def _firsts(self) -> list[int]:
        """The number of each readable slide's first patch, and then the total."""
        return list(accumulate((count for count in self._counts if isinstance(count, int)), initial=0))

    @property
    def left_out(self) -> list[str]:
        return [why for why in self._counts if isinstance(why, str)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def locate(self, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of these patches: the index of its slide in `readable`, and its number in that slide."""
        firsts = np.array(self._firsts)
        slides = np.searchsorted(firsts, patches, side="right") - 1
        return slides, patches - firsts[slides]

    def slide_of(self, patch: int) -> tuple[Bag, int]:
        """A patch's slide, and its number there."""
        index = bisect(self._firsts, patch) - 1
        return self.readable[index], int(patch) - self._firsts[index]

    def read(self, patches: list[int]) -> PatchBatch:
        return _read_through([slide.read for slide in self.readable], self._firsts, patches)

    def pictures(self, patches: list[int]) -> PatchBatch:
        return _read_through([slide.pictures for slide in self.readable], self._firsts, patches)

    def assumed_mpp(self) -> float | None:
        return next(filter(None, (slide.assumed_mpp() for slide in self.slides)), None)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with ExitStack() as open_slides:
            readers = [open_slides.enter_context(slide.reader()) for slide in self.readable]
            yield partial(_read_through, readers, self._firsts)

    def file_of(self, patch: int) -> str | None:
        slide, number = self.slide_of(patch)
        file = slide.file_of(number)
        if isinstance(slide, PatchFiles) and file and not file.startswith(slide.id):  # each slide may have a 0.jpg
            return f"{Path(slide.path_of(number)).parent.name}/{file}"
        return file

    def warnings(self) -> list[str]:
        found = [f"left out {why}" for why in self.left_out]
        if self.missing:
            found.append(lacks(self.missing))
        for slide in self.readable:
            found += [f"{slide.id}: {warning}" for warning in slide.warnings()]
        return found

    def notes(self) -> list[str]:
        return [f"{slide.id}: {note}" for slide in self.readable for note in slide.notes()]

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """The slides side by side, each under its name."""
        slides, numbers = self.locate(np.array(patches, dtype=int))
        boxes = np.zeros((len(patches), 4))
        placed = []
        left = 0
        for index, slide in enumerate(self.readable):
            own = slides == index
            overview = slide.overview(numbers[own].tolist())
            if overview is None:
                return None
            picture, own_boxes = overview
            zoom = OVERVIEW_SIDE / max(picture.size)
            picture = picture.resize((max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))))
            boxes[own] = own_boxes * zoom + [left, OVERVIEW_MARGIN, left, OVERVIEW_MARGIN]
            placed.append((slide.id, picture, left))
            left += OVERVIEW_SIDE + OVERVIEW_MARGIN

        height = max(picture.height for _, picture, _ in placed) + OVERVIEW_MARGIN
        sheet = Image.new("RGB", (left - OVERVIEW_MARGIN, height), "white")
        for name, picture, x in placed:
            sheet.paste(picture, (x, OVERVIEW_MARGIN))
            ImageDraw.Draw(sheet).text((x, 0), name, fill="black", font_size=OVERVIEW_MARGIN // 2)
        return sheet, boxes


def lacks(slides: Sequence[str]) -> str:
    """The warning of a result that was made without these slides of its case."""
    return f"only part of the case was read: it lacks {', '.join(slides)}"


def bags_in(bag: Bag) -> list[Bag]:
    """The bags of a case's slides, or the one slide's."""
    return bag.slides if isinstance(bag, CaseBag) else [bag]


# The feature cache


@dataclass
class Cached(Bag):
    """Another bag's patches as rows of a feature cache, where an unreadable patch is NaN."""

    pixels: Bag
    first_row: int  # the row of this bag's patch 0
    rows: Callable[[list[int]], np.ndarray]  # reads rows of the cache, as [n, views, width]
    has_pixels = False

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, patches: list[int]) -> PatchBatch:
        rows = self.rows([self.first_row + i for i in patches])
        broken = np.isnan(rows[:, 0, 0])
        return [self._why_unreadable(i) if bad else row for i, row, bad in zip(patches, rows, broken, strict=True)]

    def pictures(self, patches: list[int]) -> PatchBatch:
        return self.pixels.read(patches)

    def grid(self) -> Grid | None:
        return self.pixels.grid()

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


def read_rows(bags: Sequence[Bag], firsts: Sequence[int], size: int, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """Some patches of all bags laid end to end, where bag i starts at row firsts[i] and firsts[-1] is the total.

    Returns their pixels [len(rows), size, size, 3], and a mask of the unreadable ones, which are black.
    """
    patches = _read_through([bag.read for bag in bags], firsts, rows)
    black = np.zeros((size, size, 3), np.uint8)
    pixels = np.stack([black if isinstance(patch, str) else patch for patch in patches])
    unreadable = np.array([isinstance(patch, str) for patch in patches])
    return pixels, unreadable
