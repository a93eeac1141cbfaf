"""What a file holds: a patch, a slide, features, or something else. Its content decides where its name cannot."""

import os
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np

from .errors import INPUT_ERRORS
from .features import FEATURE_SUFFIXES, NoBag, feature_shape, read_features
from .images import IMAGE_SUFFIXES, image_size, is_image, opened
from .scans import UNREAD_FORMATS
from .tiling import SLIDE_SUFFIXES, Slide

LARGEST_PATCH = 2048  # pixels; a larger image is a slide
LARGEST_PATCH_BYTES = 2**20  # the same for an image whose size cannot be read
LARGEST_TILED_PATCH = 512  # and for a TIFF that is stored in tiles, as scanners store theirs

TIFF_SUFFIXES = (".tif", ".tiff")
SCAN_SUFFIXES = (*SLIDE_SUFFIXES, ".btf", ".tf2", ".tf8", ".qptiff")  # the last four are TIFF under other names
UNREAD_PICTURES = (".heic", ".heif", ".jxl", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
UNREAD_SLIDES = tuple(UNREAD_FORMATS)
UNREAD_ARRAYS = (".npz", ".hdf5", ".pth", ".pkl", ".safetensors", ".tfrecords")
UNREAD_SUFFIXES = (*UNREAD_PICTURES, *UNREAD_SLIDES, *UNREAD_ARRAYS)
KNOWN_SUFFIXES = (*IMAGE_SUFFIXES, *SCAN_SUFFIXES, *FEATURE_SUFFIXES, *UNREAD_SUFFIXES)

TILE_WIDTH = 322  # the numbers of two TIFF tags
SUB_IMAGES = 330

DICOM_PREAMBLE = 128  # bytes before the mark DICM
SERIES_UID = (0x0020, 0x000E)  # DICOM tags, as group and element
SEQUENCE_END = (0xFFFE, 0xE0DD)
UNDEFINED_LENGTH = 0xFFFFFFFF
LONG_TYPES = b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split()  # their length takes four bytes


def largest_lone_patch(size: int) -> int:
    """The longest side of an image given alone that still counts as one patch. A larger one is cut up as a slide."""
    return 2 * size


def file_kind(path: Path | str, largest_patch: int = LARGEST_PATCH) -> str | None:
    """One of features, slide and patches, by the suffix and an image's header. None for any other file."""
    name = os.fspath(path).lower()
    if name.endswith(FEATURE_SUFFIXES):
        return "features"
    if not is_image(name):
        return "slide" if name.endswith(SCAN_SUFFIXES) or is_dicom(path) else None
    try:
        is_slide = max(image_size(path)) > largest_patch or (name.endswith(TIFF_SUFFIXES) and _is_scanners_tiff(path))
    except INPUT_ERRORS:  # damaged, or too large for Pillow; reading it says which
        is_slide = _bytes_in(path) > LARGEST_PATCH_BYTES or name.endswith(SCAN_SUFFIXES)
    return "slide" if is_slide else "patches"


def _is_scanners_tiff(path: Path | str) -> bool:
    """Whether a TIFF is stored in tiles, and either is larger than the usual patch or has a pyramid."""
    with opened(path) as image:
        tags = getattr(image, "tag_v2", {})
        if TILE_WIDTH not in tags:
            return False
        return max(image.size) > LARGEST_TILED_PATCH or SUB_IMAGES in tags or getattr(image, "is_animated", False)


def _bytes_in(path: Path | str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def scans_among(folder: str, images: list[str], largest_patch: int) -> set[str]:
    """Those of a folder's images that are whole slides. Where the heaviest of a format is a patch, all of it are."""
    by_suffix = defaultdict(list)
    for name in images:
        by_suffix[name.rpartition(".")[2]].append(name)

    scans: set[str] = set()
    for names in by_suffix.values():
        heaviest = max(names, key=lambda name: _bytes_in(f"{folder}/{name}"))
        if file_kind(f"{folder}/{heaviest}", largest_patch) == "slide":
            scans.update(name for name in names if file_kind(f"{folder}/{name}", largest_patch) == "slide")
    return scans


def why_unread(name: str) -> str | None:
    """For a picture, slide or array in a format that nothing here reads: which format, and the remedy."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix in UNREAD_PICTURES:
        return f"{suffix} pictures are not read; save them as JPEG or PNG"
    if suffix in UNREAD_SLIDES:
        return f"{suffix} slides are not read; export them as tiled TIFF"
    if suffix in UNREAD_ARRAYS:
        return f"{suffix} files are not read; if they hold features, save them as .npy, .pt or .h5"
    return None


def is_no_bag(path: str) -> bool:
    """Whether a sound .npy, .pt or .h5 holds something else than patch features, such as coordinates alone."""
    try:
        feature_shape(path)
    except NoBag:
        return True
    except INPUT_ERRORS:  # it may be a bag, and reading it says what is wrong
        pass
    return False


def hold_the_same(kind: str, first: str, second: str) -> bool:
    """Whether two files of one name hold one slide: a link, a copy of its features, or its scan in another format."""
    try:
        if os.path.samefile(first, second):
            return True
        if kind == "features" and feature_shape(first) == feature_shape(second):
            rows = [read_features(path, np.array([0])) for path in (first, second)]
            return np.allclose(rows[0], rows[1], rtol=1e-2, atol=1e-4)  # one may be in half precision
        if kind == "slide" and Path(first).suffix != Path(second).suffix:
            return _dimensions(first) == _dimensions(second)
    except INPUT_ERRORS:
        pass
    return False


def _dimensions(path: str) -> tuple[int, int]:
    with Slide(path, size=1, mpp=1, fallback_mpp=1) as slide:
        return slide.dimensions


def is_dicom(path: Path | str) -> bool:
    """By the suffix .dcm or, as archives name such files by a number or a UID alone, by the mark inside."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".dcm":
        return True
    if (suffix and not suffix[1:].isdecimal()) or os.path.basename(path) == "DICOMDIR" or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(DICOM_PREAMBLE + 4).endswith(b"DICM")
    except OSError:
        return False


def dicom_series(path: str) -> bytes | None:
    """The Series Instance UID, which the files of one slide share. None if the header does not give it."""
    depth = 0  # of open sequences, inside which the tag refers to other series
    try:
        with open(path, "rb") as file:
            file.seek(DICOM_PREAMBLE + 4)
            while True:
                # An element is a tag, a type, a length and a value. The marks around a sequence's items have no type.
                tag = struct.unpack("<HH", file.read(4))
                is_mark = tag[0] == SEQUENCE_END[0]
                if is_mark:
                    (length,) = struct.unpack("<I", file.read(4))
                else:
                    value_type, length = struct.unpack("<2sH", file.read(4))
                    if not value_type.isalpha():
                        return None
                    if value_type in LONG_TYPES:
                        (length,) = struct.unpack("<I", file.read(4))

                if tag == SERIES_UID and depth == 0:
                    return file.read(length)
                if tag == SEQUENCE_END:
                    depth -= 1
                elif length != UNDEFINED_LENGTH:
                    file.seek(length, os.SEEK_CUR)
                elif not is_mark:
                    depth += 1
    except (OSError, struct.error):
        return None


def dicom_slides(paths: list[str]) -> list[list[str]]:
    """The DICOM files of one folder, slide by slide. Each begins with its heaviest file, which is a level."""
    by_series = defaultdict(list)
    for path in paths:
        by_series[dicom_series(path) or path].append(path)
    return [sorted(files, key=_bytes_in, reverse=True) for files in by_series.values()]
