"""Image files as a viewer shows them: any Pillow mode, upright, and never half decoded. Needs numpy and Pillow.

>>> Image.new("LA", (64, 48), (0, 0)).save("clear.png")  # transparent, so white
>>> patch = read_patch("clear.png", 32)
>>> patch.shape, int(patch.min())
((32, 32, 3), 255)
>>> read_photo("clear.png", 24, "random", np.random.default_rng(0)).shape
(24, 24, 3)

For an image that is already open, `as_viewed`, `fit_patch` and `crop_photo` take the same steps:

>>> fit_patch(as_viewed(Image.new("L", (64, 48))), 32).shape
(32, 32, 3)
"""

import io
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError

IMAGE_SUFFIXES = tuple(".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .webp .gif .jp2 .avif .ppm .pgm".split())  # noqa: SIM905
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}  # what file managers leave behind
LFS_MARK = b"version https://git-lfs"  # how the text begins that git leaves for a file it has not fetched
IS_LFS_POINTER = "a Git LFS pointer, not the file itself; run `git lfs pull` in its clone"
MAX_PIXELS = 178_956_970  # where Pillow refuses; it only warns from half of that

EXIF_ORIENTATION = 0x0112  # the tag's number
TURN = Image.Transpose
UPRIGHT = {  # EXIF orientation -> what undoes it
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_270,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height

SLIGHT_MARGIN = 0.025  # of a tile's side: cropping this much is not worth another row of patches
CENTRE_SHARE = 224 / 256  # of the shorter side, as ImageNet models are tested
MIN_CROP_AREA = 0.5  # a random crop keeps this share of the photo or more: less would lose what the captions name
MAX_CROP_RATIO = 4 / 3  # of a random crop's longer side to its shorter

Box = tuple[float, float, float, float]  # left, top, right, bottom

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageError(ValueError):
    """A file that cannot be read as an image. The message names it, the cause and the remedy."""


def listing(folder: Path | str) -> list[str]:
    """The names in a folder, sorted, without hidden files and what file managers leave behind."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in CLUTTER)


def is_image(name: Path | str) -> bool:
    """Whether a file's name ends like an image's."""
    return os.fspath(name).lower().endswith(IMAGE_SUFFIXES)


def is_lfs_pointer(path: Path | str) -> bool:
    """False too for a file that cannot be opened."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(LFS_MARK)) == LFS_MARK
    return False


@contextmanager
def opened(path: Path | str) -> Iterator[Image.Image]:
    """Open an image, and turn whatever a decoder raises inside the block into one line about the file."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValueError(
            f"path is of type {type(path).__name__}; give one file's path, "
            "or pass an open image through as_viewed to fit_patch or crop_photo"
        )
    if not os.path.exists(path) and os.path.islink(path):
        raise ImageError(f"{path}: a link that leads nowhere; mend or remove it")
    with open(path, "rb") as file:
        try:
            image = Image.open(file)
            if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
                raise UnidentifiedImageError
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except Image.DecompressionBombError:
            raise ImageError(
                f"{path}: over the limit of {MAX_PIXELS:,} pixels; scale it down, or save a slide as a tiled TIFF "
                "(vips tiffsave IN OUT.tif --tile --pyramid)"
            ) from None
        except UnidentifiedImageError:
            if is_lfs_pointer(path):
                raise ImageError(f"{path}: {IS_LFS_POINTER}") from None
            cause = "not an image that this Pillow reads" if os.path.getsize(path) else "the file is empty"
            raise ImageError(f"{path}: {cause}; copy it again, or save it as JPEG or PNG") from None
        except MemoryError:
            raise
        except Exception as error:  # decoders raise OSError, SyntaxError, EOFError, struct.error and more
            raise ImageError(f"{path}: truncated or damaged image ({error}); copy it again or remove it") from None


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, where 1 is upright."""
    try:
        return int(image.getexif().get(EXIF_ORIENTATION, 1))
    except Exception:  # viewers show a picture whose EXIF block is broken
        return 1


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of 16 or 32 bits. Pillow would clip it at 255. Only the 16-bit modes say what is white."""
    grey = np.nan_to_num(np.asarray(image, np.float32))
    brightest = grey.max()
    white = 255
    if image.mode.startswith("I;16") or brightest > 255:
        white = max(65535, brightest)
    elif image.mode == "F" and brightest <= 1:
        white = 1
    scaled = grey * (255 / white)
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _grey_to_8_bits(image)
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):  # a broken colour profile is ignored
            inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
            image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def as_viewed(image: Image.Image) -> Image.Image:
    """An image in RGB and upright, with transparency on white. One that is all that already is returned itself."""
    image.load()
    turn = UPRIGHT.get(_orientation(image))  # Pillow has turned a TIFF by now, and dropped its tag
    image = _rgb(image)
    return image if turn is None else image.transpose(turn)


def open_image(path: Path | str, at_least: int | None = None) -> Image.Image:
    """The whole picture in RGB. With `at_least`, a JPEG may decode smaller, but no side under that."""
    with opened(path) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        return as_viewed(image)


def image_size(path: Path | str) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with opened(path) as image:
        if "exif" in image.info and _orientation(image) in SIDEWAYS:
            return image.height, image.width
        return image.size


def _check_size(size: int) -> None:
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"size is {size!r}; give the side of a square as one whole number of pixels, such as 224")


def _check_rgb(image: Image.Image) -> None:
    if not isinstance(image, Image.Image) or image.mode != "RGB":
        raise ValueError("image is not a Pillow image in RGB; pass a Pillow image through as_viewed first")


def fit_patch(image: Image.Image, size: int, zoom: float = 1.0) -> np.ndarray:
    """uint8 [size, size, 3], magnified by `zoom` and nothing else: a larger patch is cropped, a smaller mirrored."""
    _check_rgb(image)
    _check_size(size)
    if not 0 < zoom < math.inf:
        raise ValueError(f"zoom is {zoom}; give the image's microns per pixel over the model's, a number above 0")
    if zoom == 1 and image.size == (size, size):
        return np.array(image)

    # The middle of the zoomed image, as much of it as fits.
    zoomed_width = max(1, round(image.width * zoom))
    zoomed_height = max(1, round(image.height * zoom))
    width = min(zoomed_width, size)
    height = min(zoomed_height, size)
    left = (zoomed_width - width) // 2
    top = (zoomed_height - height) // 2

    # Resample that part alone, from its box in the image's own pixels.
    box = (
        left * image.width / zoomed_width,
        top * image.height / zoomed_height,
        (left + width) * image.width / zoomed_width,
        (top + height) * image.height / zoomed_height,
    )
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, box))

    # Mirror it at its edges to fill the square.
    above = (size - height) // 2
    before = (size - width) // 2
    margins = [(above, size - height - above), (before, size - width - before), (0, 0)]
    return np.pad(pixels, margins, "symmetric")


def patch_boxes(dimensions: tuple[int, int], size: int, zoom: float = 1.0) -> list[tuple[int, int, int, int]]:
    """The parts of an image this wide and high that cover it, each for `fit_patch`. Neighbours may overlap."""

    def spans(side: int) -> list[tuple[int, int]]:
        span = max(1, round(size / zoom))
        count = math.ceil(side * (1 - SLIGHT_MARGIN) / span)
        if count == 1:
            return [(0, side)]
        starts = [round(i * (side - span) / (count - 1)) for i in range(count)]
        return [(start, start + span) for start in starts]

    width, height = dimensions
    return [(left, top, right, bottom) for top, bottom in spans(height) for left, right in spans(width)]


def read_patch(path: Path | str, size: int, zoom: float = 1.0) -> np.ndarray:
    """uint8 [size, size, 3]: `fit_patch` of an image file."""
    return fit_patch(open_image(path), size, zoom)


def _place(image: Image.Image, width: float, height: float, across: float, down: float) -> Box:
    """A box of this size in the image. `across` and `down` run from 0 to 1, and 0.5 centres it."""
    left = across * (image.width - width)
    top = down * (image.height - height)
    return left, top, min(left + width, image.width), min(top + height, image.height)


def _random_box(image: Image.Image, rng: np.random.Generator) -> Box:
    area = image.width * image.height * rng.uniform(MIN_CROP_AREA, 1)
    ratio = math.exp(rng.uniform(-1, 1) * math.log(MAX_CROP_RATIO))  # as often tall as wide
    width = min(image.width, math.sqrt(area * ratio))
    height = min(image.height, math.sqrt(area / ratio))
    return _place(image, width, height, across=rng.random(), down=rng.random())


def crop_photo(
    image: Image.Image, size: int, crop: str = "centre", rng: np.random.Generator | None = None
) -> np.ndarray:
    """uint8 [size, size, 3]. `crop` is "centre" (ImageNet's 224 of 256), "whole" (squeezed) or "random"."""
    _check_rgb(image)
    _check_size(size)
    box: Box
    flip = False
    if crop == "whole":
        box = (0, 0, image.width, image.height)
    elif crop == "centre":
        side = min(image.size) * CENTRE_SHARE
        box = _place(image, side, side, across=0.5, down=0.5)
    elif crop == "random" and rng is not None:
        box = _random_box(image, rng)
        flip = rng.random() < 0.5
    else:
        raise ValueError(f'crop is "centre", "whole", or "random" with an rng, not {crop!r}')

    image = image.resize((size, size), Image.Resampling.BICUBIC, box)
    if flip:
        image = image.transpose(TURN.FLIP_LEFT_RIGHT)
    return np.array(image)


def read_photo(path: Path | str, size: int, crop: str = "centre", rng: np.random.Generator | None = None) -> np.ndarray:
    """uint8 [size, size, 3]: `crop_photo` of an image file."""
    _check_size(size)
    # A large JPEG decodes faster at a smaller size. Half as much again as `size` leaves room for the crop.
    image = open_image(path, at_least=size * 3 // 2)
    return crop_photo(image, size, crop, rng)
