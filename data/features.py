"""A slide as patch features computed elsewhere: .npy, or .pt and .h5 as CLAM, TRIDENT and STAMP write them.

CLAM's .pt is one tensor [n, width]. Both tools' .h5 hold the datasets `features` [n, width] and `coords` [n, 2].
STAMP's .h5 calls the features `feats`.
"""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import InputError, MissingExtra

FEATURE_SUFFIXES = (".npy", ".pt", ".h5")
NUMBER_TYPES = ("float", "int", ">f")  # parts of a dtype's name in numpy, torch and h5py; ">f" is big-endian
LONE_PATCH_SPAN = 256  # pixels; the usual tile


class NoBag(InputError):
    """A sound file or array that is something else than a slide's patch features."""


class _Arrays(NamedTuple):
    """What a feature file holds, as numpy, torch or h5py arrays that stay on disk until they are indexed."""

    features: Any  # [n, width] or [1, n, width]
    coords: Any | None


def check_features(features: Any, name: Path | str) -> None:
    """Refuse an array that is not numbers of shape [n, width] or [1, n, width]. `name` is its file or its id."""
    shape = list(features.shape)
    is_table = len(shape) == 2 or (len(shape) == 3 and shape[0] == 1)
    if not is_table:
        raise NoBag(f"{name}: features of shape {shape}; save one row for each patch, [n, width]")
    if 0 in shape:
        raise InputError(f"{name}: an empty bag, of shape {shape}; extract it again, or leave the slide out")
    if not any(kind in str(features.dtype) for kind in NUMBER_TYPES):
        raise InputError(f"{name}: features of type {features.dtype}; save them as float32 or float16")


def check_width(width: int, model_width: int, name: Path | str) -> None:
    """Refuse features of another encoder than the model's."""
    if width != model_width:
        raise InputError(f"{name}: features {width} wide, but the model's are {model_width}; use one encoder")


def check_finite(features: np.ndarray, rows: np.ndarray, name: Path | str) -> None:
    """Refuse NaN and infinity in features [len(rows), width]. `rows` are their numbers in the bag."""
    finite = np.isfinite(features).all(axis=1)
    if not finite.all():
        first_bad = rows[finite.argmin()]
        raise InputError(f"{name}: row {first_bad} holds NaN or infinity; extract it again, in float32")


def _load(path: Path, open_files: ExitStack) -> Any:
    """An array, or arrays by name."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.lib.format.open_memmap(path, mode="r")  # refuses pickled objects
    if suffix == ".pt":
        import torch

        can_map = zipfile.is_zipfile(path)  # torch's older format must be read whole
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    try:
        import h5py
    except ImportError:
        raise MissingExtra(f'{path}: .h5 files need h5py; run pip install ".[slides]" in the clone') from None
    return open_files.enter_context(h5py.File(path, "r", locking=False))


@contextmanager
def _plain_errors(path: Path) -> Iterator[None]:
    """Turn whatever numpy, torch or h5py raises inside the block into one line about the file."""
    try:
        yield
    except (MissingExtra, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each library has its own, and torch's message advises loading unsafely
        if isinstance(error, pickle.UnpicklingError) or "Python objects" in str(error):
            raise InputError(f"{path}: holds pickled objects, or is damaged; save one plain [n, width] array") from None
        raise InputError(f"{path}: truncated, damaged or not a {path.suffix} file; copy or extract it again") from None


@contextmanager
def _opened(path: Path) -> Iterator[_Arrays]:
    """Open a feature file and check the shape and type of its features."""
    with ExitStack() as open_files:
        with _plain_errors(path):
            content = _load(path, open_files)
            arrays = content if isinstance(content, Mapping) else {"features": content}
            features = arrays.get("features", arrays.get("feats"))
            coords = arrays.get("coords")
            keys = [str(key) for key in arrays]

        if getattr(features, "shape", None) is None:
            found = ", ".join(keys[:5]) if features is None else type(features).__name__
            raise NoBag(f"{path}: no array named 'features' (found: {found}); extract the patch features first")
        check_features(features, path)
        yield _Arrays(features, coords)


def feature_shape(path: Path | str) -> tuple[int, int]:
    """The number of patches and the width of their features."""
    with _opened(Path(path)) as arrays:
        count, width = arrays.features.shape[-2:]
        return int(count), int(width)


def read_features(path: Path | str, rows: np.ndarray) -> np.ndarray:
    """float32 [len(rows), width]. `rows` is sorted and unique, and only those are read."""
    path = Path(path)
    with _opened(path) as arrays, _plain_errors(path):
        features = arrays.features
        in_one_run = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows)  # h5py is slow with a long list
        index = slice(rows[0], rows[-1] + 1) if in_one_run else rows
        taken = features[0, index] if len(features.shape) == 3 else features[index]
        if not isinstance(taken, np.ndarray):  # a tensor, perhaps in bfloat16, which numpy lacks
            taken = taken.detach().float().numpy()
        with np.errstate(over="ignore"):  # what is too large for float32 becomes infinite, and is refused below
            taken = np.array(taken, np.float32)
    check_finite(taken, rows, path)
    return taken


def read_coords(path: Path | str) -> np.ndarray | None:
    """int64 [n, 2], each patch's x and y on the slide, where the file has them."""
    path = Path(path)
    with _opened(path) as arrays:
        if arrays.coords is None:
            return None
        count = arrays.features.shape[-2]
        with _plain_errors(path):
            places = np.asarray(arrays.coords).astype(np.int64)
    if places.shape not in ((count, 2), (1, count, 2)):
        raise InputError(f"{path}: coords of shape {list(places.shape)} beside {count} patches; extract it again")
    return places.reshape(count, 2)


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
