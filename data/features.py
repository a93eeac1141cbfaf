"""A slide as patch features computed elsewhere: .npy, or .pt and .h5 as CLAM and TRIDENT write them.

CLAM's .pt is one tensor [n, width]. Both tools' .h5 hold the datasets `features` [n, width] and `coords` [n, 2].
"""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

FEATURE_SUFFIXES = (".npy", ".pt", ".h5")


def _load(path: Path, stack: ExitStack) -> Any:
    """An array, or arrays by name, left on disk until they are indexed."""
    if path.suffix.lower() == ".npy":
        return np.lib.format.open_memmap(path, mode="r")  # refuses pickled objects
    if path.suffix.lower() == ".pt":
        import torch

        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    try:
        import h5py
    except ImportError:
        raise ImportError(f'{path}: .h5 files need h5py; run pip install ".[slides]" in the clone') from None
    return stack.enter_context(h5py.File(path, "r", locking=False))


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each library has its own, and torch's message advises loading unsafely
        if isinstance(error, pickle.UnpicklingError) or "Python objects" in str(error):
            raise ValueError(f"{path}: holds pickled objects, or is damaged; save one plain [n, width] array") from None
        raise ValueError(f"{path}: truncated, damaged or not a {path.suffix} file; copy or extract it again") from None


@contextmanager
def _bag(path: Path) -> Iterator[tuple[Any, Any]]:
    """The features, [n, width] or [1, n, width], and the coordinates or None."""
    with ExitStack() as stack:
        with _readable(path):
            content = _load(path, stack)
            named = content if isinstance(content, Mapping) else {"features": content}
            features, coords, keys = named.get("features"), named.get("coords"), [str(key) for key in named]
        if features is None or getattr(features, "shape", None) is None:
            found = ", ".join(keys[:5]) if features is None else type(features).__name__
            raise ValueError(f"{path}: no array named 'features' (found: {found}); extract the patch features first")
        shape = list(features.shape)
        if len(shape) < 2 or shape[:-2] not in ([], [1]):
            raise ValueError(f"{path}: features of shape {shape}; save one row for each patch, [n, width]")
        if 0 in shape:
            raise ValueError(f"{path}: an empty bag, of shape {shape}; extract it again, or leave the slide out")
        if not any(kind in str(features.dtype) for kind in ("float", "int", ">f")):
            raise ValueError(f"{path}: features of type {features.dtype}; save them as float32 or float16")
        yield features, coords


def feature_shape(path: Path) -> tuple[int, int]:
    with _bag(path) as (features, _):
        return int(features.shape[-2]), int(features.shape[-1])


def read_features(path: Path, rows: np.ndarray) -> np.ndarray:
    """float32 [len(rows), width]. `rows` is sorted and unique, and only those are read."""
    with _bag(path) as (features, _), _readable(path), np.errstate(over="ignore"):
        taken = features[0, rows] if len(features.shape) == 3 else features[rows]
        taken = np.array(taken if isinstance(taken, np.ndarray) else taken.detach().float().numpy(), np.float32)
    if not (finite := np.isfinite(taken).all(1)).all():
        raise ValueError(f"{path}: row {rows[finite.argmin()]} holds NaN or infinity; extract it again, in float32")
    return taken


def read_coords(path: Path) -> np.ndarray | None:
    """int64 [n, 2], each patch's x and y on the slide, where the file has them."""
    with _bag(path) as (features, coords):
        if coords is None:
            return None
        with _readable(path):
            places = np.asarray(coords).astype(np.int64)
        if places.shape[-2:] != (features.shape[-2], 2) or places.shape[:-2] not in ((), (1,)):
            raise ValueError(
                f"{path}: coords of shape {list(places.shape)} beside {features.shape[-2]} patches; extract it again"
            )
        return places.reshape(-1, 2)
