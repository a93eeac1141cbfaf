"""Slides and photos that a notebook holds in memory: PIL images, numpy arrays and torch tensors.

They give what the same content gives from files. The caller's object is never changed or closed. A PIL image is
copied; an array may be used where it lies, so leave it as it is until its bag has been read.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from .bags import Bag, PatchBatch, TiledSlide, Tiles, patch_zoom, wrong_kind
from .discovery.walk import largest_lone_patch
from .errors import InputError
from .features import check_features, check_finite, check_width
from .images import as_viewed, crop_photo
from .tiling import Slide

CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
TO_UINT8 = "give uint8 from 0 to 255, not normalised (from 0 to 1: multiply by 255, round, and cast)"


@dataclass
class MemoryPatches(Tiles):
    """One picture for each tile, as `PatchFiles` has one file."""

    pixels: np.ndarray = field(repr=False)  # uint8 [N, H, W, channels]
    size: int
    zoom: float = 1.0

    def dimensions(self) -> list[tuple[int, int] | str]:
        count, height, width, _ = self.pixels.shape
        return [(width, height)] * count

    def picture(self, tile: int) -> Image.Image:
        return as_viewed(_to_image(self.pixels[tile]))


@dataclass
class MemorySlide(TiledSlide):
    """One large picture, cut up as a `SlideFile` is."""

    image: Image.Image = field(repr=False)
    size: int
    mpp: float
    fallback_mpp: float | None = None

    def open(self) -> Slide:
        return Slide(self.image, self.size, self.mpp, self.fallback_mpp, name=self.id)


@dataclass
class MemoryFeatures(Bag):
    """One row of features for each patch, as in a `FeatureFile`."""

    features: np.ndarray = field(repr=False)  # float32 [N, width]
    has_pixels = False

    def __len__(self) -> int:
        return len(self.features)

    def read(self, patches: list[int]) -> PatchBatch:
        return self.features[patches]


def memory_bag(value: object, id: str, size: int, mpp: float, input_mpp: float | None, features: int = 0) -> Bag:
    """The bag of a slide in memory, for a model of patches `size` pixels wide at `mpp`, or of `features`.

    `value` is one picture (a PIL image, or uint8 [H, W, 3], grey or RGBA), uint8 patches [N, H, W, 3], or features
    [N, width] or [1, N, width]. One picture is a patch if it is at most twice `size`, and else is cut up as a slide.

    A value that the model cannot take raises InputError here. A large picture with no scale or no tissue raises it
    when the bag is first used, as a slide file does.
    """
    if features:
        return _feature_bag(value, id, features)

    zoom = patch_zoom(mpp, input_mpp)
    if isinstance(value, Image.Image):
        image = _copy_image(value, id)
    else:
        array = _to_array(value, id)
        is_table = array.ndim == 2 or (array.ndim == 3 and len(array) == 1)
        if is_table and array.dtype.kind == "f":
            given = f"features ({_describe(array)})"
            raise InputError(f"{wrong_kind(id, given, features)}, or if these are pixels, {TO_UINT8}")
        _check_pixels(array, id)
        if array.ndim == 4:
            return MemoryPatches(id, array, size, zoom)
        image = _to_image(array)

    if max(image.size) > largest_lone_patch(size):
        return MemorySlide(id, image, size, mpp, input_mpp)
    patch = np.asarray(_viewed(image, id))
    return MemoryPatches(id, patch[None], size, zoom)


def is_picture(value: object) -> bool:
    """Whether it is a PIL image or uint8 pixels, and so no bag of features."""
    return isinstance(value, Image.Image) or "uint8" in str(getattr(value, "dtype", ""))


def memory_photo(value: object, size: int, crop: str, id: str = "the photo") -> np.ndarray:
    """uint8 [size, size, 3]: what `read_photo` gives for the same picture saved as PNG.

    `value` is a PIL image, or an array or tensor of uint8 [H, W, 3], grey or RGBA. Errors call it `id`.
    """
    if isinstance(value, Image.Image):
        image = _copy_image(value, id)
    else:
        array = _to_array(value, id)
        if array.ndim == 4:
            raise InputError(f"{id}: a batch ({_describe(array)}); give one photo at a time, as uint8 [H, W, 3]")
        _check_pixels(array, id)
        image = _to_image(array)
    return crop_photo(_viewed(image, id), size, crop)


def snapshot(value: Any) -> Any:
    """A copy of an image, an array or a tensor, which the caller may then change. Anything else is returned itself."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, Image.Image):
        with suppress(InputError):  # it fails again in its turn
            copy = _copy_image(value, "")
            vars(copy)["filename"] = getattr(value, "filename", "")  # which gives its result an id
            return copy
    return value


def _feature_bag(value: object, id: str, width: int) -> MemoryFeatures:
    if isinstance(value, Image.Image):
        raise InputError(wrong_kind(id, "an image", width))
    array = _to_array(value, id)
    has_channels = array.ndim > 2 and array.shape[-1] in CHANNELS
    if array.ndim > 1 and array.shape[-1] != width and (has_channels or array.dtype == np.uint8):
        raise InputError(wrong_kind(id, f"pixels ({_describe(array)})", width))
    check_features(array, id)
    check_width(array.shape[-1], width, id)

    with np.errstate(over="ignore"):  # what is too large for float32 becomes infinite, and is refused below
        rows = np.asarray(array, np.float32).reshape(-1, width)
    check_finite(rows, np.arange(len(rows)), id)
    return MemoryFeatures(id, rows)


def _check_pixels(array: np.ndarray, id: str) -> None:
    """Refuse an array that is not uint8 [H, W], [H, W, channels] or [N, H, W, channels]."""
    found = _describe(array)
    if array.size == 0:
        raise InputError(f"{id}: an empty array ({found}); give at least one pixel, or leave it out")

    has_channels_last = array.ndim in (3, 4) and array.shape[-1] in CHANNELS
    if array.ndim != 2 and not has_channels_last:
        if array.ndim in (3, 4) and array.shape[-3] in CHANNELS:
            remedy = "move them last, to uint8 [H, W, 3], with torch.movedim(x, -3, -1) or np.moveaxis(x, -3, -1)"
            raise InputError(f"{id}: the channels come first ({found}); {remedy}")
        raise InputError(f"{id}: not the shape of pixels ({found}); give uint8 [H, W, 3], or patches as [N, H, W, 3]")

    if array.dtype != np.uint8:
        raise InputError(f"{id}: pixels that are not uint8 ({found}); {TO_UINT8}")


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _to_array(value: object, id: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not isinstance(value, torch.Tensor):
        remedy = "give a path, a PIL image, a numpy array or a torch tensor"
        if isinstance(value, list | tuple):
            remedy = "give one input, or stack one slide's patches into one array with np.stack or torch.stack"
        raise InputError(f"{id}: cannot read an object of type {type(value).__name__}; {remedy}")
    try:
        tensor = value.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.float()  # numpy has no bfloat16
        return tensor.numpy(force=True)
    except (TypeError, NotImplementedError):  # sparse, quantised, or on the meta device
        raise InputError(f"{id}: the tensor holds no plain array of values; give a dense one") from None


def _to_image(pixels: np.ndarray) -> Image.Image:
    """From uint8 [H, W] or [H, W, channels]."""
    if pixels.ndim == 3 and pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)


def _copy_image(image: Image.Image, id: str) -> Image.Image:
    """A decoded copy with its EXIF and dpi, which threads can share and which outlives the caller's file."""
    try:
        copy = image.copy()
    except MemoryError:
        raise
    except Exception as error:  # Pillow decodes only now, and its decoders raise many kinds
        raise InputError(f"{id}: the image is closed, truncated or damaged ({error!r}); open it again") from None
    if 0 in copy.size:
        raise InputError(f"{id}: an empty image, of {copy.width}x{copy.height} pixels; check how it was cropped")
    return copy


def _viewed(image: Image.Image, id: str) -> Image.Image:
    try:
        return as_viewed(image)
    except ValueError:
        raise InputError(f"{id}: Pillow cannot turn mode {image.mode} into RGB; give an RGB image") from None
