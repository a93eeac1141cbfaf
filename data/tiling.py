"""From a slide file to patches of H&E tissue at a model's scale. Needs numpy and Pillow; scanners' files, OpenSlide.

>>> picture = Image.new("RGB", (1024, 1024), (244, 244, 244))  # glass
>>> picture.paste((220, 140, 190), (256, 256, 768, 512))  # tissue
>>> picture.paste((20, 120, 60), (0, 768, 1024, 1024))  # green pen
>>> picture.save("slide.png")
>>> with Slide("slide.png", size=128, mpp=0.5, fallback_mpp=0.25) as slide:
...     places = slide.tissue()
...     places.tolist(), slide.read(*places[0]).shape
([[256, 256], [512, 256]], (128, 128, 3))
"""

import math
import os
import threading
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageFilter, ImageOps

SLIDE_SUFFIXES = tuple(".svs .tif .tiff .ndpi .vms .vmu .scn .mrxs .svslide .bif .dcm .czi .avs".split())  # noqa: SIM905
PLAUSIBLE_MPP = (0.05, 10.0)  # 300 dpi is 85 microns a pixel
SAME_SCALE = 0.05  # scales this close are not worth a resampling
MIN_TISSUE, MAX_INK = 0.25, 0.2  # shares of a patch
BLOCK, MAX_REGION = 2048, 8192  # the side of one read for the overview, and the most for one patch
INSTALL = 'run pip install ".[slides]" in the clone'
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _blurred(values: np.ndarray, radius: int) -> np.ndarray:
    return np.asarray(Image.fromarray(values.round().astype(np.uint8)).filter(ImageFilter.BoxBlur(radius)), np.float32)


def tissue_and_ink(picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Two boolean masks [h, w] of an RGB overview.

    Haematoxylin and eosin lie between violet and pink. Thinning a dye with glass keeps its hue, so pale tissue
    passes and a pen's faint edge does not. Pens near those hues are purer in colour than tissue.
    """
    sample = np.asarray(picture)[::4, ::4].reshape(-1, 3)
    clear = sample[(sample.min(1) >= 170) & (np.ptp(sample, axis=1) <= 20)]
    if len(clear) >= 0.3 * len(sample):  # take the lamp's tint out
        gains = 255 / np.median(clear, axis=0)
        picture = picture.point([min(255, round(value * gain)) for gain in gains for value in range(256)])
    hue, saturation, bright = (np.array(band, np.float32) for band in picture.convert("HSV").split())
    hue *= 360 / 255
    saturation /= 255
    colour = saturation * bright  # the strongest channel less the weakest
    dark = 255 - bright + colour  # how far the weakest lies under glass
    stained = (hue >= 242) & (hue <= 353) & (colour >= 10) & (colour >= 0.12 * dark) & (bright >= 50)
    pen = ((hue < 247) & (saturation > 0.6)) | ((hue > 344) & (saturation > 0.7) & (bright > 130))
    ink = pen | (~stained & (dark > 70))
    inky = _blurred(255 * ink, 24) > np.maximum(3, _blurred(255 * (stained & (hue >= 250) & (hue <= 338)), 24))
    stained &= ~pen & ~(inky & ((hue < 258) | (hue > 338)))  # where ink abounds, the outer hues are a pen's thin edge
    # JPEG smears colour over a few pixels and shifts its hue, so a pixel counts only where stain prevails around it.
    stain, around = _blurred(dark * stained, 3), _blurred(dark, 3)
    return stained & (stain >= 0.7 * around) & (dark >= 0.5 * around), ink


def _on_white(region: Image.Image) -> Image.Image:
    if region.mode[0] == "I":  # 16-bit grey
        region = Image.fromarray((np.asarray(region) // 257).astype(np.uint8))
    region, white = region.convert("RGBA"), Image.new("RGB", region.size, "white")
    white.paste(region, mask=region)
    return white


class _Scan:
    """A file that OpenSlide reads."""

    def __init__(self, path: Path, slide: Any) -> None:
        self.path, self.slide = path, slide
        self.dimensions, self.downsamples = slide.dimensions, slide.level_downsamples
        self.scale = [slide.properties.get(f"openslide.mpp-{axis}", 0) for axis in "xy"]

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        import openslide

        try:
            return _on_white(self.slide.read_region((x, y), level, size))
        except openslide.OpenSlideError:  # one bad tile, here or in another thread, spoils a handle for good
            fresh = openslide.OpenSlide(self.path)
            region = fresh.read_region((x, y), level, size)
            self.slide = fresh
            return _on_white(region)

    def close(self) -> None:
        self.slide.close()


class _Picture:
    """An ordinary image, decoded when it is first read."""

    downsamples = (1.0,)

    def __init__(self, path: Path) -> None:
        self.image, self.lock, self.loaded = Image.open(path), threading.Lock(), False
        sideways = "exif" in self.image.info and self.image.getexif().get(0x0112) in (5, 6, 7, 8)
        self.dimensions = self.image.size[::-1] if sideways else self.image.size
        self.scale = [25400 / float(dpi) if dpi else 0 for dpi in self.image.info.get("dpi", (0, 0))]

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        with self.lock:
            if not self.loaded:
                ImageOps.exif_transpose(self.image, in_place=True)
                self.loaded = True
            inside = self.image.crop((x, y, min(x + size[0], self.image.width), min(y + size[1], self.image.height)))
        region = Image.new("RGB", size, "white")
        region.paste(_on_white(inside))
        return region

    def close(self) -> None:
        self.image.close()


def _open(path: Path) -> _Scan | _Picture:
    if not os.path.getsize(path):
        raise ValueError(f"{path}: the file is empty; copy it again")
    suffix, installed = path.suffix.lower(), True
    ordinary = suffix not in SLIDE_SUFFIXES or suffix in (".tif", ".tiff")
    try:
        import openslide
    except ImportError:
        installed = False
    try:
        if installed and (not ordinary or openslide.OpenSlide.detect_format(path)):
            return _Scan(path, openslide.OpenSlide(path))
        if ordinary:
            return _Picture(path)
    except Image.DecompressionBombError:
        raise ValueError(
            f"{path}: over the limit of {2 * int(Image.MAX_IMAGE_PIXELS or 0):,} pixels for an ordinary image; save it "
            f"as a tiled TIFF (vips tiffsave IN OUT.tif --tile --pyramid){'' if installed else ' and ' + INSTALL}"
        ) from None
    except Exception as error:
        if installed or suffix not in SLIDE_SUFFIXES:
            raise ValueError(f"{path}: damaged, or not a slide or image ({error}); copy or export it again") from None
    raise ImportError(f"{path}: slide files need OpenSlide; {INSTALL}")


def _plausible(scale: list[Any]) -> float | None:
    x, y = map(float, scale)
    return x if PLAUSIBLE_MPP[0] <= x <= PLAUSIBLE_MPP[1] and abs(x - y) <= SAME_SCALE * x else None


class Slide:
    """A slide as a model sees it, in patches of `size` pixels at `mpp` microns a pixel.

    `fallback_mpp` is the file's scale where it records none that is plausible. Places, `dimensions` and `span`
    (a patch's side) are in level-0 pixels. Opening reads the header alone, and threads may share a slide.
    """

    def __init__(self, path: Path | str, size: int, mpp: float, fallback_mpp: float | None = None) -> None:
        self.path, self.size = Path(path), size
        self._source = _open(self.path)
        self._overview: Image.Image | None = None
        self._shrink = 1.0  # level-0 pixels in one of the overview's
        self.dimensions: tuple[int, int] = self._source.dimensions
        self.file_mpp = _plausible(self._source.scale)
        self.mpp: float = self.file_mpp or fallback_mpp or 0.0
        if not 0 < self.mpp < math.inf:
            self.close()
            raise ValueError(f"{path}: records no plausible microns per pixel; give --mpp (0.5 for 20x, 0.25 for 40x)")
        ratio = mpp / self.mpp
        self._level = self._coarsest(ratio * (1 + SAME_SCALE))
        downsample = self._source.downsamples[self._level]
        self._side = size if abs(ratio / downsample - 1) <= SAME_SCALE else max(1, round(size * ratio / downsample))
        self.span: int = round(self._side * downsample)
        if self._side > MAX_REGION:
            self.close()
            raise ValueError(f"{path}: at {self.mpp:g} microns per pixel, a patch is {self.span:,} wide; check --mpp")

    def _coarsest(self, limit: float) -> int:
        return max((level for level, down in enumerate(self._source.downsamples) if down <= limit), default=0)

    def _region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        try:
            return self._source.region(x, y, level, size)
        except MemoryError:
            raise
        except Exception as error:  # OpenSlide's, or whatever one of Pillow's decoders raises
            raise ValueError(f"{self.path}: damaged near x={x}, y={y} ({error}); copy or scan it again") from None

    def _survey(self) -> Image.Image:
        """The slide at 1,000 to 2,000 pixels, read block by block: one with no pyramid costs time, but no memory."""
        if self._overview is None:
            longest = max(self.dimensions)
            wanted = max(longest / 2048, min(longest / 1024, self.span / 4))
            level = self._coarsest(wanted * 1.35)
            downsample = self._source.downsamples[level]
            factor = max(1, round(wanted / downsample))
            step = max(1, BLOCK // factor) * factor
            width, height = (max(1, round(side / downsample)) for side in self.dimensions)
            overview = Image.new("RGB", (-(-width // factor), -(-height // factor)))
            for y in range(0, height, step):
                for x in range(0, width, step):
                    size = min(step, width - x), min(step, height - y)
                    block = self._region(round(x * downsample), round(y * downsample), level, size)
                    overview.paste(block.reduce(factor), (x // factor, y // factor))
            self._shrink, self._overview = downsample * factor, overview
        return self._overview

    def thumbnail(self, side: int = 1024) -> Image.Image:
        """The whole slide in RGB, `side` pixels on its longer side unless it is smaller than that."""
        zoom = min(1, side / max(self.dimensions))
        width, height = (max(1, round(length * zoom)) for length in self.dimensions)
        return self._survey().resize((width, height), Image.Resampling.BICUBIC)

    def tissue(self) -> np.ndarray:
        """int64 [n, 2]: x and y of the grid's patches that hold tissue, row by row."""
        overview = self._survey()
        factor = max(1, int(self.span / self._shrink / 16))  # about 16 pixels a patch: finer, and nuclei look like ink
        columns, rows = (max(1, side // self.span) for side in self.dimensions)
        overview, cell = overview.reduce(factor), self.span / self._shrink / factor
        box = 0, 0, min(columns * cell, overview.width), min(rows * cell, overview.height)
        tissue, ink = (
            np.asarray(Image.fromarray(mask * np.uint8(255)).resize((columns, rows), Image.Resampling.BOX, box))
            for mask in tissue_and_ink(overview)
        )
        found = np.argwhere((tissue >= 255 * MIN_TISSUE) & (ink <= 255 * MAX_INK))
        if not len(found):
            raise ValueError(
                f"{self.path}: no H&E-stained tissue found, only glass or ink; check the scan and its scale"
            )
        return found[:, ::-1] * self.span

    def read(self, x: int, y: int) -> np.ndarray:
        """uint8 [size, size, 3], from the top left corner x, y. What was not scanned is white."""
        region = self._region(int(x), int(y), self._level, (self._side, self._side))
        return np.array(region.resize((self.size, self.size), Image.Resampling.BICUBIC))

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
