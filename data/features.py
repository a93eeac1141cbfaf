"""A slide as a file of patch features: .npy, or .pt and .h5 as extract.py, CLAM, TRIDENT and STAMP write them.

CLAM's .pt is one tensor [n, width]. An .h5 holds the datasets `features` [n, width] and `coords` [n, 2], with
attributes that say how they were made. STAMP calls the features `feats`, and has its coords in microns.
"""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import multimode
from typing import IO, Any, NamedTuple

import numpy as np

from .errors import InputError, MissingExtra
from .images import IS_LFS_POINTER, is_lfs_pointer
from .tiling import SAME_SCALE

FEATURE_SUFFIXES = (".npy", ".pt", ".h5")
NUMBER_TYPES = ("float", "int", ">f")  # parts of a dtype's name in numpy, torch and h5py; ">f" is big-endian
LONE_PATCH_SPAN = 256  # pixels; the usual tile
MPP_AT_1X = 10  # by TRIDENT's convention, in which 20x is 0.5 microns per pixel
ROWS_A_WRITE = 1024


class NoBag(InputError):
    """A sound file or array that is something else than a slide's patch features."""


class Encoding(NamedTuple):
    """How features were made, as far as their file says. A checkpoint stores these fields by name."""

    encoder: str | None = None  # its name
    sha256: str | None = None  # of its weights
    mpp: float | None = None  # of the patches
    size: int | None = None  # their side, in pixels
    config: dict[str, Any] | None = None  # with `sha256`, it makes a nets.encoders.NamedEncoder

    @property
    def crops(self) -> bool:
        """Whether the encoder is fed a patch's centre alone."""
        return bool(self.config and self.config.get("crop"))

    def __str__(self) -> str:
        text = self.encoder or "an unnamed encoder"
        text += f" ({self.sha256[:12]})" if self.sha256 else ""
        text += f" on patches of {self.size} pixels" if self.size else ""
        text += ", cropped," if self.crops else ""
        return text + (f" at {self.mpp:.3g} microns per pixel" if self.mpp else "")

    def differs_from(self, other: "Encoding") -> bool:
        """In anything that both record. Digests settle it before names do, as one encoder may lie in two folders."""
        if self.sha256 and other.sha256:
            encoders_differ = (self.sha256, self.crops) != (other.sha256, other.crops)
        else:
            encoders_differ = bool(self.encoder and other.encoder) and self.encoder != other.encoder
        sizes_differ = bool(self.size and other.size) and self.size != other.size
        scales_differ = bool(self.mpp and other.mpp and abs(self.mpp / other.mpp - 1) > SAME_SCALE)
        return encoders_differ or sizes_differ or scales_differ


UNKNOWN_ENCODING = Encoding()


class Header(NamedTuple):
    """What a feature file says of itself. Most of it only an .h5 can."""

    patches: int
    width: int
    encoding: Encoding = UNKNOWN_ENCODING

    # Where the patches lie
    in_microns: bool = False  # the unit of the coords and of `span`, which is otherwise the level-0 pixel
    span: float | None = None  # a patch's side
    corner: tuple[int, int] | None = None  # of the area that was scanned
    slide_size: tuple[int, int] | None = None  # in level-0 pixels
    slide_mpp: float | None = None  # of level 0; it is written for other tools, and not read back

    # Only in a file of extract.py
    warnings: Sequence[str] = ()  # see Bag
    notes: Sequence[str] = ()
    origin: dict[str, Any] | None = None  # the slide's files: the fields of the engine's Origin


class _Arrays(NamedTuple):
    """What a feature file holds, as numpy, torch or h5py arrays that stay on disk until they are indexed."""

    features: Any  # [n, width] or [1, n, width]
    coords: Any | None
    content: Any  # the file as a whole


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
    return open_files.enter_context(import_h5py(path).File(path, "r", locking=False))


def import_h5py(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise MissingExtra(f'{path}: .h5 files need h5py; run pip install ".[slides]" in the clone') from None
    return h5py


@contextmanager
def _plain_errors(path: Path) -> Iterator[None]:
    """Turn whatever numpy, torch or h5py raises inside the block into one line about the file."""
    try:
        yield
    except (MissingExtra, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each library has its own, and torch's message advises loading unsafely
        if is_lfs_pointer(path):
            raise InputError(f"{path}: {IS_LFS_POINTER}") from None
        if isinstance(error, pickle.UnpicklingError) or "Python objects" in str(error):
            raise InputError(f"{path}: holds pickled objects, or is damaged; save one plain [n, width] array") from None
        raise InputError(f"{path}: truncated, damaged or not a {path.suffix} file; copy or extract it again") from None


@contextmanager
def _opened(path: Path | str) -> Iterator[_Arrays]:
    """Open a feature file and check the shape and type of its features. The block has `_plain_errors`."""
    path = Path(path)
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
        with _plain_errors(path):
            yield _Arrays(features, coords, content)


def feature_shape(path: Path | str) -> tuple[int, int]:
    """The number of patches and the width of their features."""
    with _opened(path) as arrays:
        return tuple(arrays.features.shape[-2:])


def read_header(path: Path | str) -> Header:
    with _opened(path) as arrays:
        count, width = arrays.features.shape[-2:]
        # STAMP's attributes are the file's, and TRIDENT's are its datasets'.
        said: dict[str, Any] = {}
        for part in (arrays.content, arrays.coords, arrays.features):
            for key, value in getattr(part, "attrs", {}).items():
                said[key] = value.decode(errors="replace") if isinstance(value, bytes) else value

    def number(*names: str) -> float | None:
        """The first that is a positive number. TRIDENT writes "None" for what it lacks."""
        values = [said.get(name) for name in names]
        return next((float(one) for one in values if isinstance(one, np.number) and one > 0), None)

    in_microns = said.get("unit") == "um"
    span = number("tile_size_um", "tile_size") if in_microns else number("patch_size_level0")
    size = number("tile_size_px" if in_microns else "patch_size")
    mpp = number("mpp")
    if in_microns and span and size:
        mpp = span / size
    elif magnification := number("target_magnification"):
        mpp = mpp or MPP_AT_1X / magnification
    slide_width, slide_height = number("level0_width"), number("level0_height")

    ours = json.loads(said.get("plaincap", "{}"))
    name = said.get("encoder", said.get("extractor"))
    encoding = Encoding(
        encoder=str(name) if isinstance(name, str) and name != "None" else None,
        sha256=str(said["encoder_sha256"]) if ours else None,
        mpp=mpp,
        size=int(size) if size else None,
        config=ours.get("encoder_config"),
    )
    return Header(
        count,
        width,
        encoding,
        in_microns,
        span,
        corner=tuple(ours["corner"]) if ours.get("corner") else None,
        slide_size=(int(slide_width), int(slide_height)) if slide_width and slide_height else None,
        warnings=ours.get("warnings", ()),
        notes=ours.get("notes", ()),
        origin=ours.get("origin"),
    )


def write_features(file: IO[bytes], name: str, header: Header, rows: IO[bytes], coords: np.ndarray | None) -> None:
    """An .h5 with TRIDENT's datasets and attributes, and ours. `rows` holds the features as float32, end to end."""
    encoding = header.encoding
    with import_h5py(Path(name)).File(file, "w") as h5:
        features = h5.create_dataset("features", (header.patches, header.width), np.float32, track_times=False)
        rows.seek(0)
        for start in range(0, header.patches, ROWS_A_WRITE):
            block = np.frombuffer(rows.read(ROWS_A_WRITE * header.width * 4), np.float32)
            features[start : start + ROWS_A_WRITE] = block.reshape(-1, header.width)

        ours = {
            "encoder_config": encoding.config,
            "corner": header.corner,
            "warnings": header.warnings,
            "notes": header.notes,
            "origin": header.origin,
        }
        features.attrs.update(name=name, encoder=encoding.encoder, encoder_sha256=encoding.sha256)
        features.attrs.update(mpp=encoding.mpp, patch_size=encoding.size, plaincap=json.dumps(ours))
        if coords is None:
            return

        # TRIDENT takes a patch's side on the slide from the two magnifications, so they are in the true ratio.
        assert header.span and header.slide_size and header.slide_mpp and encoding.size
        level0_magnification = MPP_AT_1X / header.slide_mpp
        h5.create_dataset("coords", data=coords.astype(np.int64), track_times=False).attrs.update(
            name=name,
            patch_size=encoding.size,
            patch_size_level0=header.span,
            level0_magnification=level0_magnification,
            target_magnification=level0_magnification * encoding.size / header.span,
            level0_width=header.slide_size[0],
            level0_height=header.slide_size[1],
            overlap=0,
        )


def read_features(path: Path | str, rows: np.ndarray) -> np.ndarray:
    """float32 [len(rows), width]. `rows` is sorted and unique, and only those are read."""
    with _opened(path) as arrays:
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
    """[n, 2], each patch's x and y on the slide in the file's own unit, where the file has them."""
    with _opened(path) as arrays:
        if arrays.coords is None:
            return None
        count = arrays.features.shape[-2]
        places = np.asarray(arrays.coords).astype(np.float64)
    if places.shape not in ((count, 2), (1, count, 2)):
        raise InputError(f"{path}: coords of shape {list(places.shape)} beside {count} patches; extract it again")
    return places.reshape(count, 2)


def usual_step(places: np.ndarray) -> int:
    """A patch's side, where its file does not record it: the commonest step between neighbours in a row or column.

    The smallest step would not do, since tilers start each piece of tissue on a grid of its own.
    """
    steps = []
    for along, across in ((0, 1), (1, 0)):
        in_lines = places[np.lexsort((places[:, along], places[:, across]))]
        moves = np.diff(in_lines, axis=0)
        steps += moves[(moves[:, across] == 0) & (moves[:, along] > 0), along].tolist()
    return int(min(multimode(steps), default=LONE_PATCH_SPAN))  # there are none if no two patches are in line
