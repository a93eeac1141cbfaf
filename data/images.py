"""Image files as a viewer shows them: any Pillow mode, upright, and never half decoded. Needs numpy and Pillow.

>>> Image.new("LA", (64, 48), (0, 0)).save("clear.png")  # transparent, so white
>>> patch = read_patch("clear.png", 32)
>>> patch.shape, int(patch.min())
((32, 32, 3), 255)
>>> read_photo("clear.png", 24, "random", np.random.default_rng(0)).shape
(24, 24, 3)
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
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
MAX_PIXELS = 178_956_970  # where Pillow refuses; it only warns from half of that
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
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def listing(folder: Path) -> list[str]:
    """The names in a folder, sorted, without hidden files and what file managers leave behind."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in CLUTTER)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@contextmanager
def _opened(path: Path | str) -> Iterator[Image.Image]:
    """Open an image, and turn whatever a decoder raises inside the block into one line about the file."""
    with open(path, "rb") as file:
        try:
            image = Image.open(file)
            if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
                raise UnidentifiedImageError
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except Image.DecompressionBombError:
            raise ValueError(
                f"{path}: over the limit of {MAX_PIXELS:,} pixels; scale it down, or save a slide as a tiled TIFF "
                "(vips tiffsave IN OUT.tif --tile --pyramid)"
            ) from None
        except UnidentifiedImageError:
            cause = "not an image that Pillow reads" if os.path.getsize(path) else "the file is empty"
            raise ValueError(f"{path}: {cause}; copy it again, or save it as JPEG or PNG") from None
        except MemoryError:
            raise
        except Exception as error:  # decoders raise OSError, SyntaxError, EOFError, struct.error and more
            raise ValueError(f"{path}: truncated or damaged image ({error}); copy it again or remove it") from None


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a picture whose EXIF block is broken
        return int(image.getexif().get(0x0112, 1))
    return 1


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion clips deep greys at 255
        grey = np.nan_to_num(np.asarray(image, np.float32))
        top = grey.max()
        white = 65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
        image = Image.fromarray((grey * (255 / max(white, top))).clip(0, 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):
            inks, screen = (
                ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"])),
                ImageCms.createProfile("sRGB"),
            )
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def open_image(path: Path | str, at_least: int | None = None) -> Image.Image:
    """The whole picture in RGB. With `at_least`, a JPEG may decode smaller, but no side under that."""
    with _opened(path) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        turn = UPRIGHT.get(_orientation(image))  # Pillow has turned a TIFF by now, and dropped its tag
        return _rgb(image) if turn is None else _rgb(image).transpose(turn)


def image_size(path: Path | str) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _opened(path) as image:
        sideways = "exif" in image.info and _orientation(image) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def read_patch(path: Path | str, size: int, zoom: float = 1.0) -> np.ndarray:
    """uint8 [size, size, 3], magnified by `zoom` and nothing else: a larger patch is cropped, a smaller mirrored."""
    image = open_image(path)
    if zoom != 1 or image.size != (size, size):
        full = [max(1, round(side * zoom)) for side in image.size]
        w, h = (min(side, size) for side in full)
        left, top = (full[0] - w) // 2, (full[1] - h) // 2
        x0, x1 = (x * image.width / full[0] for x in (left, left + w))
        y0, y1 = (y * image.height / full[1] for y in (top, top + h))
        pixels = np.asarray(image.resize((w, h), Image.Resampling.BICUBIC, (x0, y0, x1, y1)))
        margins = [((size - side) // 2, (size - side + 1) // 2) for side in (h, w)]
        return np.pad(pixels, [*margins, (0, 0)], "symmetric")
    return np.array(image)


def read_photo(path: Path | str, size: int, crop: str = "centre", rng: np.random.Generator | None = None) -> np.ndarray:
    """uint8 [size, size, 3]. `crop` is "centre" (ImageNet's 224 of 256), "whole" (squeezed) or "random"."""
    image = open_image(path, at_least=size * 3 // 2)
    width, height = image.size
    x, y, flip = 0.5, 0.5, False  # where the crop lies, as a share of the room around it
    w: float
    h: float
    if crop == "whole":
        w, h = width, height
    elif crop == "centre":
        w = h = min(width, height) * 224 / 256
    elif crop == "random" and rng is not None:  # half to all of the area: less would lose what the captions name
        area, ratio = width * height * rng.uniform(0.5, 1), math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
        w, h = min(width, math.sqrt(area * ratio)), min(height, math.sqrt(area / ratio))
        x, y, flip = rng.random(), rng.random(), rng.random() < 0.5
    else:
        raise ValueError(f'crop is "centre", "whole", or "random" with an rng, not {crop!r}')
    left, top = x * (width - w), y * (height - h)
    box = left, top, min(left + w, width), min(top + h, height)
    image = image.resize((size, size), Image.Resampling.BICUBIC, box)
    return np.array(image.transpose(TURN.FLIP_LEFT_RIGHT) if flip else image)
