"""From a slide file to patches of H&E tissue at a model's scale. Needs numpy and Pillow; scanners' files, OpenSlide.

Scale is in microns per pixel (mpp): about 0.5 at 20x and 0.25 at 40x. A scanner's file is a pyramid: level 0 is the
full picture, and each further level is a copy that is smaller by its `downsample`.

>>> picture = Image.new("RGB", (1024, 1024), (244, 244, 244))  # glass
>>> picture.paste((220, 140, 190), (256, 256, 768, 512))  # tissue
>>> picture.paste((20, 120, 60), (0, 768, 1024, 1024))  # green pen
>>> picture.save("slide.png")
>>> with Slide("slide.png", size=128, mpp=0.5, fallback_mpp=0.25) as slide:  # or Slide(picture, ...)
...     places = slide.tissue()
...     places.tolist(), slide.read(*places[0]).shape
([[256, 256], [512, 256]], (128, 128, 3))
"""

import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

SLIDE_SUFFIXES = tuple(".svs .tif .tiff .ndpi .vms .vmu .scn .mrxs .svslide .bif .dcm .czi .avs".split())  # noqa: SIM905
INSTALL = 'run pip install ".[slides]" in the clone'
EXPORT = "export the slide as a tiled RGB TIFF or OME-TIFF, from the scanner's viewer or QuPath"
UNSUPPORTED = re.compile("not supported|Unsupported (?!or missing)")  # how OpenSlide declines a rare kind of file
EXIF_ORIENTATION = 0x0112  # the tag's number
SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height

# Scale.
MICRONS_PER_INCH = 25400
PLAUSIBLE_MPP = (0.05, 10.0)  # 300 dpi is 85 microns a pixel
SAME_SCALE = 0.05  # scales this close are not worth a resampling
MAX_REGION = 8192  # the most pixels on a side that one patch may need

# The overview, a small picture of the whole slide on which tissue is looked for.
OVERVIEW_SIDES = (1024, 2048)  # its longer side aims at this range
OVERVIEW_PATCH_SIDE = 4  # and, within the range, at this many pixels for a patch's side
OVERVIEW_SLACK = 1.35  # a level this much coarser than the aim will do
BLOCK = 2048  # the side of one read for it
MASK_PATCH_SIDE = 16  # pixels for a patch's side at which colours are judged: finer, and nuclei look like ink
MIN_TISSUE = 0.25  # the least share of tissue in a patch that is kept
MAX_INK = 0.2  # and the largest share of ink
SLIGHT_LOSS = 0.1  # the share of the tissue that may go unread
SLIGHT_MARGIN = 0.025  # and the share of a picture's side that may lie outside the grid

# Colours. Hue is in degrees (blue is 240, red 360), saturation runs to 1, and the other measures to 255.
GLASS_MIN_LEVEL = 170  # glass is this bright in every channel
GLASS_MAX_CHROMA = 20  # and nearly grey
GLASS_MIN_SHARE = 0.3  # with less glass in the picture, the lamp's tint cannot be told
STAIN_HUES = (242, 353)  # from haematoxylin's violet to eosin's pink
SURE_STAIN_HUES = (250, 338)  # the stain that ink is weighed against
STAIN_HUES_NEAR_INK = (258, 338)  # where ink abounds, the hues outside these are a pen's thin edge
STAIN_MIN_CHROMA = 10
STAIN_MIN_PURITY = 0.12  # chroma over darkness; under it lie dust and shadow
STAIN_MIN_BRIGHTNESS = 50
BLUE_PEN_MAX_HUE = 247  # green pens too
BLUE_PEN_MIN_SATURATION = 0.6
RED_PEN_MIN_HUE = 344
RED_PEN_MIN_SATURATION = 0.7
RED_PEN_MIN_BRIGHTNESS = 130
INK_MIN_DARKNESS = 70  # whatever is this dark and not stained is ink
INK_RADIUS = 24  # pixels within which ink is weighed against stain
INK_MIN_DENSITY = 3  # of 255, within that radius
SMEAR_RADIUS = 3  # pixels over which JPEG smears colour
SMEAR_MIN_STAIN = 0.7  # the share of the darkness within that radius that must be stain
SMEAR_MIN_DARKNESS = 0.5  # and how dark the pixel itself must be, against the mean there
OTHER_STAIN_MIN_DARKNESS = 30  # a paler colour may be the mounting medium's

# Texture, which tells ink from tissue of the same colour. Roughness runs to 255.
TEXTURE_CELL = 3  # a patch's pixels that count as one: that takes out noise and leaves nuclei
TEXTURE_MIN_SHARE = 0.33  # of a close-up that must be rough; a stroke's sharp edge is less
SMOOTH_RADIUS = 2  # pixels over which roughness is averaged
SMOOTH_MAX_ROUGHNESS = 2.0
SMOOTH_PEN_MAX_GREEN = 78  # a pen is this deep in colour
SMOOTH_PEN_MAX_BRIGHTNESS = 140  # or it is this dull
SMOOTH_RED_MIN_CHROMA = 60  # or it is red, by this much over green
SMOOTH_RED_OVER_BLUE = 4  # and by this many times as much as it is blue: a hue of 345 or more
PEN_HUES = range(240, 360, 20)  # each step is judged as one pen
PEN_HUE_SLACK = 10  # how far outside its step a pen's edge may lie
PEN_RIM = 2 * SMOOTH_RADIUS + 2  # pixels inside a stroke's edge that do not count as smooth
PEN_EDGE_WIDTH = 48  # pixels, at most
CLOSE_UPS = 8  # places at which a pen's texture is checked
LOSS_CLOSE_UPS = 32  # and that of the patches that are left out
CLOSE_UP_SIDES = (24, 64)  # the range of a close-up's side, in a patch's pixels

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class SlideError(ValueError):
    """A slide that cannot be read or cut into patches. The message names it, the cause and the remedy."""


class MissingOpenSlide(SlideError, ImportError):
    """A slide that needs OpenSlide, or a later version of it."""


def _local_mean(values: np.ndarray, radius: int) -> np.ndarray:
    """The mean of values from 0 to 255 over a square around each pixel."""
    image = Image.fromarray(values.round().astype(np.uint8))
    return np.asarray(image.filter(ImageFilter.BoxBlur(radius)), np.float32)


def _between(values: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    low, high = limits
    return (values >= low) & (values <= high)


def _glass_colour(picture: Image.Image) -> np.ndarray:
    """Its red, green and blue, or white if there is too little glass to tell. What is transparent has no say."""
    pixels = np.asarray(picture.convert("RGBA"))[::4, ::4].reshape(-1, 4)  # a sample is enough
    pixels = pixels[pixels[:, 3] == 255, :3]
    is_glass = (pixels.min(axis=1) >= GLASS_MIN_LEVEL) & (np.ptp(pixels, axis=1) <= GLASS_MAX_CHROMA)
    if is_glass.sum() <= GLASS_MIN_SHARE * len(pixels):
        return np.full(3, 255)
    return np.median(pixels[is_glass], axis=0)


class _Colours(NamedTuple):
    """Measures of each pixel of a picture, as float32 [h, w]."""

    hue: np.ndarray
    saturation: np.ndarray
    brightness: np.ndarray
    darkness: np.ndarray  # how far the weakest channel lies under white
    coloured: np.ndarray  # bool: not grey


def _colours(picture: Image.Image) -> _Colours:
    # Take the lamp's tint out, by scaling each channel so that the glass is white.
    lookup = []  # 256 entries for red, then for green, then for blue
    for gain in 255 / _glass_colour(picture):
        lookup += [min(255, round(value * gain)) for value in range(256)]

    bands = picture.point(lookup).convert("HSV").split()
    hue, saturation, brightness = (np.array(band, np.float32) for band in bands)
    hue *= 360 / 255
    saturation /= 255
    chroma = saturation * brightness  # the strongest channel less the weakest
    darkness = 255 - brightness + chroma
    coloured = (chroma >= STAIN_MIN_CHROMA) & (chroma >= STAIN_MIN_PURITY * darkness)
    return _Colours(hue, saturation, brightness, darkness, coloured)


def tissue_and_ink(picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Two boolean masks [h, w] of an RGB overview, by colour alone.

    Haematoxylin and eosin lie between violet and pink. Thinning a dye with glass keeps its hue, so pale tissue
    passes and a pen's faint edge does not. Pens near those hues are purer in colour than tissue.
    """
    if not isinstance(picture, Image.Image) or picture.mode != "RGB":
        raise ValueError('picture is not a Pillow image in RGB; use Image.fromarray(pixels) or picture.convert("RGB")')
    return _tissue_and_ink(_colours(picture))


def _tissue_and_ink(colours: _Colours) -> tuple[np.ndarray, np.ndarray]:
    hue, saturation, brightness, darkness, coloured = colours

    # Stain has the dyes' hues, and is neither grey nor black.
    stained = _between(hue, STAIN_HUES) & coloured & (brightness >= STAIN_MIN_BRIGHTNESS)

    # Ink is a pen's pure colour, or anything else that is dark.
    blue_pen = (hue < BLUE_PEN_MAX_HUE) & (saturation > BLUE_PEN_MIN_SATURATION)
    red_pen = (hue > RED_PEN_MIN_HUE) & (saturation > RED_PEN_MIN_SATURATION) & (brightness > RED_PEN_MIN_BRIGHTNESS)
    pen = blue_pen | red_pen
    ink = pen | (~stained & (darkness > INK_MIN_DARKNESS))

    # Where there is more ink than stain, the outermost of the stain's hues are a pen's thin edge.
    ink_density = _local_mean(255 * ink, INK_RADIUS)
    stain_density = _local_mean(255 * (stained & _between(hue, SURE_STAIN_HUES)), INK_RADIUS)
    ink_abounds = ink_density > np.maximum(INK_MIN_DENSITY, stain_density)
    pen_edge = ink_abounds & ~_between(hue, STAIN_HUES_NEAR_INK)
    stained &= ~pen & ~pen_edge

    # JPEG smears colour over a few pixels and shifts its hue, so a pixel counts only where stain prevails around it.
    darkness_around = _local_mean(darkness, SMEAR_RADIUS)
    stain_around = _local_mean(darkness * stained, SMEAR_RADIUS)
    stain_prevails = stain_around >= SMEAR_MIN_STAIN * darkness_around
    dark_enough = darkness >= SMEAR_MIN_DARKNESS * darkness_around
    return stained & stain_prevails & dark_enough, ink


def _roughness(picture: Image.Image) -> np.ndarray:
    """How far each pixel is from its neighbours' mean, in any channel. A blurred edge is as smooth as a flat."""
    red, green, blue = ImageChops.difference(picture, picture.filter(ImageFilter.BoxBlur(1))).split()
    return np.maximum.reduce([np.asarray(red), np.asarray(green), np.asarray(blue)])


def _spread(items: np.ndarray, count: int = CLOSE_UPS) -> np.ndarray:
    """Up to `count` of the items, evenly spaced."""
    count = min(len(items), count)
    return items[(2 * np.arange(count) + 1) * len(items) // (2 * count)]


def _with_fading_edge(core: np.ndarray, darkness: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Grow a mask through allowed pixels for as long as they get paler. The ups and downs of tissue stop it."""
    # With a border that is not allowed, every pixel has four neighbours in the flattened picture.
    grown = np.pad(core, 1)
    width = grown.shape[1]
    free = np.pad(allowed & ~core, 1).ravel()
    darkness = np.pad(darkness, 1).ravel()

    front = np.flatnonzero(grown)
    for _ in range(PEN_EDGE_WIDTH):
        neighbours = front[:, None] + [-1, 1, -width, width]
        fading = free[neighbours] & (darkness[neighbours] < darkness[front, None])
        front = np.unique(neighbours[fading])
        free[front] = False
        grown.flat[front] = True
    return grown[1:-1, 1:-1]


def _is_pen_like(picture: Image.Image) -> np.ndarray:
    """A mask of the colours that only ink is smooth in. Smooth pink or lilac may be mucus or colloid."""
    red, green, blue = (np.asarray(band, np.int16) for band in picture.split())
    is_deep = green <= SMOOTH_PEN_MAX_GREEN
    is_dull = np.maximum(red, blue) <= SMOOTH_PEN_MAX_BRIGHTNESS
    is_red = red - green >= np.maximum(SMOOTH_RED_MIN_CHROMA, SMOOTH_RED_OVER_BLUE * (blue - green))
    return is_deep | is_dull | is_red


def _smooth_ink(picture: Image.Image, has_texture: Callable[[float, float], bool]) -> np.ndarray:
    """A mask of the pens that have the stain's own hues, from violet to red. Unlike tissue, they are smooth.

    From afar a sheet of lymphocytes is so too, so `has_texture(x, y)` takes a close look at some of their pixels.
    """
    ink = np.zeros((picture.height, picture.width), bool)
    pen_like = _is_pen_like(picture)
    if not pen_like.any():
        return ink
    smooth = _local_mean(_roughness(picture), SMOOTH_RADIUS) <= SMOOTH_MAX_ROUGHNESS
    solid = _local_mean(255 * (pen_like & smooth), SMOOTH_RADIUS) == 255  # tissue is smooth only in specks
    if not solid.any():
        return ink

    colours = _colours(picture)
    for low in PEN_HUES:
        high = low + PEN_HUES.step
        middle = solid & colours.coloured & _between(colours.hue, (low, high))
        if not middle.any() or any(has_texture(x, y) for y, x in _spread(np.argwhere(middle))):
            continue

        # From a stroke's middle out to its rim, and on down its blurred edge.
        same_hue = colours.coloured & _between(colours.hue, (low - PEN_HUE_SLACK, high + PEN_HUE_SLACK))
        stroke = pen_like & same_hue & (_local_mean(255 * middle, PEN_RIM) > 0)
        ink |= _with_fading_edge(stroke, colours.darkness, same_hue)
    return ink


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of 16 or 32 bits, as images.py does. Only the 16-bit modes say which value is white."""
    grey = np.nan_to_num(np.asarray(image, np.float32))
    brightest = grey.max()
    white = 255
    if image.mode.startswith("I;16") or brightest > 255:
        white = max(65535, brightest)
    elif image.mode == "F" and brightest <= 1:
        white = 1
    scaled = grey * (255 / white)
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def _opaque(region: Image.Image, colour: tuple[int, ...] = (255, 255, 255)) -> Image.Image:
    """In RGB, with this colour for what is transparent."""
    region = region.convert("RGBA")
    ground = Image.new("RGB", region.size, colour)
    ground.paste(region, mask=region)
    return ground


class Scan:
    """An open slide's pixels, and what it records of them. For another format, subclass it and give it to `Slide`."""

    path: Path | None = None
    dimensions: tuple[int, int]  # of level 0
    downsamples: Sequence[float] = (1.0,)  # of each level
    mpp_xy: Sequence[float] = (0, 0)  # a pixel's width and height in microns, plausible or not; 0 if unknown
    origin = (0, 0)  # the level-0 corner of the area that was scanned
    warnings: Sequence[str] = ()  # why the patches may not show the slide as it is
    interpolated: Sequence[int] = ()  # the levels that `region` blurs, which serve for the overview alone

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        """`size` pixels of a level, from the level-0 corner x, y. What was not scanned is transparent."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class OpenSlideScan(Scan):
    """A file that OpenSlide reads."""

    path: Path

    def __init__(self, path: Path, slide: Any) -> None:
        self.path = path
        self.slide = slide
        self.vendor = slide.properties.get("openslide.vendor")
        self.dimensions = slide.dimensions
        self.downsamples = slide.level_downsamples
        self.mpp_xy = [float(slide.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy"]
        left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin = (left, top)

        # OpenSlide takes a corner in level-0 pixels, and interpolates where that falls between the level's own.
        self.interpolated = [level for level, downsample in enumerate(self.downsamples) if downsample % 1]

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        import openslide

        try:
            return self.slide.read_region((x, y), level, size)
        except openslide.OpenSlideError:  # one bad tile, here or in another thread, spoils a handle for good
            fresh = openslide.OpenSlide(self.path)
            region = fresh.read_region((x, y), level, size)
            self.slide = fresh
            return region

    def close(self) -> None:
        self.slide.close()


class _Picture(Scan):
    """An ordinary image, decoded when it is first read. It turns and closes the image that it is given."""

    def __init__(self, image: Image.Image, path: Path | None = None) -> None:
        self.path = path
        self.image = image
        self.lock = threading.Lock()
        self.loaded = False
        sideways = "exif" in image.info and image.getexif().get(EXIF_ORIENTATION) in SIDEWAYS
        self.dimensions = (image.height, image.width) if sideways else image.size
        self.mpp_xy = [MICRONS_PER_INCH / float(dpi) if dpi else 0 for dpi in image.info.get("dpi", (0, 0))]

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        width, height = size
        with self.lock:
            if not self.loaded:
                ImageOps.exif_transpose(self.image, in_place=True)
                if self.image.mode.startswith(("I", "F")):
                    with self.image as deep:
                        self.image = _grey_to_8_bits(deep)
                self.loaded = True
            inside = self.image.crop((x, y, min(x + width, self.image.width), min(y + height, self.image.height)))
        region = Image.new("RGBA", size)
        region.paste(inside.convert("RGBA"))
        return region

    def close(self) -> None:
        self.image.close()


def find_openslide() -> ModuleType | None:
    """The OpenSlide package, if it is installed."""
    try:
        import openslide
    except ImportError:
        return None
    return openslide


def open_file(path: Path, format: str = "") -> Scan:
    """Open a file with OpenSlide if it is a scanner's or a tiled TIFF, else with Pillow. Errors name its `format`."""
    if not os.path.getsize(path):
        raise SlideError(f"{path}: the file is empty; copy it again")
    openslide = find_openslide()
    suffix = path.suffix.lower()
    scanner_only = suffix in SLIDE_SUFFIXES and suffix not in (".tif", ".tiff")
    needs_openslide = MissingOpenSlide(f"{path}: slide files need OpenSlide; {INSTALL}")
    if scanner_only and openslide is None:
        raise needs_openslide

    vendor = openslide.OpenSlide.detect_format(path) if openslide else None
    try:
        if openslide is not None and (scanner_only or vendor):
            return OpenSlideScan(path, openslide.OpenSlide(path))
        return _Picture(Image.open(path), path)
    except Image.DecompressionBombError:
        limit = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
        remedy = "save it as a tiled TIFF (vips tiffsave IN OUT.tif --tile --pyramid)"
        if openslide is None:
            remedy += f" and {INSTALL}"
        raise SlideError(f"{path}: over the limit of {limit:,} pixels for an ordinary image; {remedy}") from None
    except Exception as error:
        if openslide is None and suffix in SLIDE_SUFFIXES:  # a TIFF that OpenSlide may read, though Pillow cannot
            raise needs_openslide from None
        kind = f"kind of {format or (vendor or '').title() or suffix} file"
        if vendor and UNSUPPORTED.search(str(error)):
            remedy = "export each region as a tiled TIFF, from the scanner's viewer or QuPath"
            raise SlideError(f"{path}: OpenSlide does not read this {kind} ({error}); {remedy}") from None
        cause = f"damaged, or a {kind} that is not read ({error})"
        raise SlideError(f"{path}: {cause}; copy it again, or {EXPORT}") from None


def _open_image(image: Image.Image, name: str) -> _Picture:
    """Work on an upright copy, so that the caller's image stays as it is."""
    if 0 in image.size:
        raise SlideError(f"{name}: an empty image, of {image.width}x{image.height} pixels; check how it was cropped")
    try:
        return _Picture(ImageOps.exif_transpose(image))
    except MemoryError:
        raise
    except Exception as error:  # Pillow decodes only now, and its decoders raise many kinds
        raise SlideError(f"{name}: the image is closed, truncated or damaged ({error!r}); open it again") from None


def _squashed(mpp_xy: Sequence[float]) -> bool:
    """Whether a file records pixels that are not square."""
    x, y = mpp_xy
    return x > 0 and y > 0 and abs(x - y) > SAME_SCALE * x


def is_plausible(mpp_xy: Sequence[float]) -> bool:
    """Whether a microscope could have pixels of this width and height, in microns."""
    x, y = mpp_xy
    finest, coarsest = PLAUSIBLE_MPP
    return finest <= x <= coarsest and y > 0


class _Survey(NamedTuple):
    """What the overview shows in each patch of the grid, as [rows, columns]."""

    corners: np.ndarray  # its level-0 x and y, in a last axis
    kept: np.ndarray  # bool: it holds H&E tissue
    tissue: np.ndarray  # its share of that
    covered: np.ndarray  # its share of any stain or ink
    joined: np.ndarray  # its share of such as runs on from the tissue, with no glass between


def _averaging(starts: np.ndarray, span: float, pixels: int) -> np.ndarray:
    """[patches, pixels]: weights that average a row of pixels over each patch, by how much of a pixel it covers."""
    edges = np.arange(pixels + 1).clip(starts[:, None], starts[:, None] + span)
    overlaps = np.diff(edges).astype(np.float32)
    return overlaps / overlaps.sum(axis=1, keepdims=True)


def _reached_from(starts: np.ndarray, through: np.ndarray) -> np.ndarray:
    """The pixels of the mask `through` that an unbroken run of them joins to one of `starts`, along a row or column."""
    reached = np.zeros_like(through)
    for turns in range(4):
        start, passable, found = (np.rot90(mask, turns) for mask in (starts, through, reached))  # these are views
        running = np.zeros(start.shape[1], bool)
        for row in range(1, len(start)):
            running = (running | start[row - 1]) & passable[row]
            found[row] |= running
    return reached


class Slide:
    """A slide as a model sees it, in patches of `size` pixels at `mpp` microns a pixel.

    `path` is a file, a Pillow image, which is copied, or an open `Scan`. `fallback_mpp` is the slide's scale where it
    records none that is plausible. Errors call the slide `name`, or else by its path. Places, `dimensions`, `span` (a
    patch's side) and `origin` (the scanned area's corner) are in level-0 pixels. Opening a file reads its header
    alone, and threads may share a slide.
    """

    def __init__(
        self,
        path: Path | str | Image.Image | Scan,
        size: int,
        mpp: float,
        fallback_mpp: float | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"size is {size!r}; give a patch's side as one whole number of pixels, such as 224")
        if mpp is None or not 0 < mpp < math.inf:
            raise ValueError(f"mpp is {mpp!r}; give the patches' microns per pixel (0.5 for 20x, 0.25 for 40x)")
        self.size = size

        self._source: Scan
        if isinstance(path, Scan):
            self._source = path
        elif isinstance(path, Image.Image):
            self._source = _open_image(path, name or "the image")
        elif isinstance(path, str | os.PathLike):
            self._source = open_file(Path(path))
        else:
            raise ValueError(f"path is of type {type(path).__name__}; give one file's path or a Pillow image")
        self.path = self._source.path
        self.name = name or str(self.path or "the image")
        self.dimensions = self._source.dimensions
        self.origin = self._source.origin
        self._surveyed: _Survey | None = None
        self._overview: Image.Image | None = None
        self._overview_downsample = 1.0  # level-0 pixels in one of the overview's

        # The slide's own scale comes before the caller's.
        mpp_xy = self._source.mpp_xy
        self.file_mpp = mpp_xy[0] if is_plausible(mpp_xy) and not _squashed(mpp_xy) else None
        self.mpp: float = self.file_mpp or fallback_mpp or 0.0
        if not 0 < self.mpp < math.inf:
            self.close()
            if is_plausible(mpp_xy) and _squashed(mpp_xy):
                raise SlideError(
                    f"{self.name}: its pixels are not square ({mpp_xy[0]:.3g} by {mpp_xy[1]:.3g} microns); "
                    "resize it to square pixels, or give --mpp to read it squashed"
                )
            raise SlideError(
                f"{self.name}: records no plausible microns per pixel; give --mpp (0.5 for 20x, 0.25 for 40x)"
            )

        # Patches come from the coarsest level that is fine enough, resampled unless it nearly has the model's scale.
        wanted_downsample = mpp / self.mpp
        self._level = self._coarsest_level(wanted_downsample * (1 + SAME_SCALE), but=self._source.interpolated)
        downsample = self._source.downsamples[self._level]
        if abs(wanted_downsample / downsample - 1) <= SAME_SCALE:
            self._side_at_level = size
        else:
            self._side_at_level = max(1, round(size * wanted_downsample / downsample))
        self.span: int = round(self._side_at_level * downsample)
        if self._side_at_level > MAX_REGION:
            self.close()
            raise SlideError(
                f"{self.name}: at {self.mpp:g} microns per pixel, a patch is {self.span:,} wide; check --mpp"
            )

    def _coarsest_level(self, max_downsample: float, but: Sequence[int] = ()) -> int:
        levels = {level for level, downsample in enumerate(self._source.downsamples) if downsample <= max_downsample}
        return max(levels.difference(but), default=0)

    def _region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        """`size` pixels of a level, from the level-0 corner x, y."""
        try:
            return self._source.region(x, y, level, size)
        except MemoryError:
            raise
        except Exception as error:  # OpenSlide's, or whatever one of Pillow's decoders raises
            raise SlideError(f"{self.name}: damaged near x={x}, y={y} ({error}); copy or scan it again") from None

    def _read_overview(self) -> Image.Image:
        """The whole slide at 1,000 to 2,000 pixels, where what was not scanned looks like glass. It is read once."""
        if self._overview is not None:
            return self._overview

        # Choose a level, and a whole factor to shrink it by.
        longest = max(self.dimensions)
        smallest, largest = OVERVIEW_SIDES
        wanted_downsample = max(longest / largest, min(longest / smallest, self.span / OVERVIEW_PATCH_SIDE))
        level = self._coarsest_level(wanted_downsample * OVERVIEW_SLACK)
        downsample = self._source.downsamples[level]
        factor = max(1, round(wanted_downsample / downsample))

        # Read it block by block, so that a slide with no pyramid costs time but no memory.
        step = max(1, BLOCK // factor) * factor
        width, height = (max(1, round(side / downsample)) for side in self.dimensions)
        overview = Image.new("RGBA", (math.ceil(width / factor), math.ceil(height / factor)))
        for y in range(0, height, step):
            for x in range(0, width, step):
                block_size = (min(step, width - x), min(step, height - y))
                block = self._region(round(x * downsample), round(y * downsample), level, block_size)
                overview.paste(block.reduce(factor), (x // factor, y // factor))

        self._overview_downsample = downsample * factor
        self._overview = _opaque(overview, tuple(_glass_colour(overview).round().astype(int).tolist()))
        return self._overview

    def thumbnail(self, side: int = 1024) -> Image.Image:
        """The whole slide in RGB, `side` pixels on its longer side unless it is smaller than that."""
        zoom = min(1, side / max(self.dimensions))
        width, height = (max(1, round(length * zoom)) for length in self.dimensions)
        return self._read_overview().resize((width, height), Image.Resampling.BICUBIC)

    def _has_texture(self, x: float, y: float, extent: float) -> bool:
        """Whether cells show at the model's scale, in a square about `extent` wide around x, y (all at level 0)."""
        pixel = self.span / self.size  # a patch's pixel, at level 0
        extent = np.clip(extent / pixel, *CLOSE_UP_SIDES) * pixel
        width, height = self.dimensions
        left = max(0, min(x - extent / 2, width - extent))
        top = max(0, min(y - extent / 2, height - extent))
        side = math.ceil(extent / self._source.downsamples[self._level])
        try:
            close_up = _opaque(self._region(int(left), int(top), self._level, (side, side)))
        except SlideError:  # a damaged tile is named when its patch is read
            return True
        cells = round(extent / pixel / TEXTURE_CELL)
        roughness = _roughness(close_up.resize((cells, cells), Image.Resampling.BOX))
        inner = roughness[1:-1, 1:-1]  # the border lacks neighbours
        return bool(np.mean(inner > SMOOTH_MAX_ROUGHNESS) >= TEXTURE_MIN_SHARE)

    def _find_smooth_ink(self, size: tuple[int, int]) -> np.ndarray:
        """`_smooth_ink` of the whole slide, as a mask of this width and height."""
        overview = self._read_overview()
        factor = max(1, round(TEXTURE_CELL * self.span / self.size / self._overview_downsample))
        downsample = self._overview_downsample * factor

        def has_texture(x: float, y: float) -> bool:
            extent = 4 * SMOOTH_RADIUS * downsample  # as far as the overview is smooth
            return self._has_texture((x + 0.5) * downsample, (y + 0.5) * downsample, extent)

        ink = Image.fromarray(_smooth_ink(overview.reduce(factor), has_texture))
        return np.asarray(ink.resize(size, Image.Resampling.NEAREST))

    def _survey(self) -> _Survey:
        """It is made once. Python 3.11's cached_property would let only one slide at a time be surveyed."""
        if self._surveyed is not None:
            return self._surveyed

        # Shrink the overview to about MASK_PATCH_SIDE pixels a patch.
        overview = self._read_overview()
        factor = max(1, int(self.span / self._overview_downsample / MASK_PATCH_SIDE))
        overview = overview.reduce(factor)
        downsample = self._overview_downsample * factor

        # Mark tissue and ink, first by colour and then by texture.
        colours = _colours(overview)
        tissue_mask, ink_mask = _tissue_and_ink(colours)
        smooth_ink = self._find_smooth_ink(overview.size)
        tissue_mask &= ~smooth_ink
        ink_mask |= smooth_ink & (colours.darkness > INK_MIN_DARKNESS)

        # Mark all that is not glass, and the part of it that hangs together with solid tissue.
        covered_mask = tissue_mask | ink_mask | (colours.coloured & (colours.darkness >= OTHER_STAIN_MIN_DARKNESS))
        solid_tissue = tissue_mask & (_local_mean(255 * tissue_mask, SMEAR_RADIUS) > 255 / 2)
        joined_mask = _reached_from(solid_tissue, through=covered_mask)

        # Average each mask over each patch of the grid.
        across, down = (self._grid_lines(side) for side in self.dimensions)
        columns = _averaging(across / downsample, self.span / downsample, overview.width)
        rows = _averaging(down / downsample, self.span / downsample, overview.height)
        masks = (tissue_mask, ink_mask, covered_mask, joined_mask)
        tissue, ink, covered, joined = (rows @ mask @ columns.T for mask in masks)

        kept = (tissue >= MIN_TISSUE) & (ink <= MAX_INK)
        self._surveyed = _Survey(np.stack(np.meshgrid(across, down), axis=-1), kept, tissue, covered, joined)
        return self._surveyed

    def _grid_lines(self, side: int) -> np.ndarray:
        """Where the patches start along one side. In a small picture the last overlaps, so as to reach the edge."""
        starts = np.arange(max(1, side // self.span)) * self.span
        if side - starts[-1] - self.span > SLIGHT_MARGIN * side:
            pixel = round(self._source.downsamples[self._level])
            starts = np.append(starts, (side - self.span) // pixel * pixel)
        return starts

    def tissue(self) -> np.ndarray:
        """int64 [n, 2]: x and y of the grid's patches that hold tissue, row by row."""
        survey = self._survey()
        places = survey.corners[survey.kept]
        if not len(places):
            raise SlideError(
                f"{self.name}: no H&E-stained tissue found, only glass, ink or another stain; "
                "check the scan and its scale"
            )
        return places

    def left_out(self) -> float:
        """An estimate of the share of the tissue that is not kept: under ink, in another stain, or in specks."""
        corners, kept, tissue, covered, joined = self._survey()
        dropped = ~kept & (covered >= MIN_TISSUE)

        # Ink that reaches into the tissue may hide more of it, however opaque it is.
        on_tissue = dropped & (joined > covered / 2)
        lost = covered[on_tissue].sum() + tissue[~kept & ~dropped].sum()

        # Ink on bare glass is no loss. Look for cells in the fuller patches, since a stroke's edge looks rough too.
        apart = dropped & ~on_tissue
        if apart.any():
            fuller = apart & (covered >= np.median(covered[apart]))
            centres = _spread(corners[fuller], LOSS_CLOSE_UPS) + self.span / 2
            lost += np.mean([self._has_texture(x, y, self.span / 2) for x, y in centres]) * covered[apart].sum()
        return float(lost / (lost + covered[kept].sum())) if lost else 0.0

    def warnings(self) -> list[str]:
        """Why the patches may not show the slide as it is. It reads the overview, unless `tissue` has."""
        found = list(self._source.warnings)
        if _squashed(self._source.mpp_xy):
            x, y = self._source.mpp_xy
            found.append(
                f"the file's pixels are not square (width over height is {x / y:.3g}), so the patches are squashed; "
                "resize it to square pixels"
            )
        left_out = self.left_out()
        if left_out > SLIGHT_LOSS:
            cause = "it is not H&E, lies under ink, or is too sparse to fill a patch"
            found.append(f"about {left_out:.0%} of the stained area was left out: {cause}")
        return found

    def read(self, x: int, y: int) -> np.ndarray:
        """uint8 [size, size, 3], from the top left corner x, y. What was not scanned is white."""
        region = _opaque(self._region(int(x), int(y), self._level, (self._side_at_level, self._side_at_level)))
        return np.array(region.resize((self.size, self.size), Image.Resampling.BICUBIC))

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
