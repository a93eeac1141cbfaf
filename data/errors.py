"""A user's mistake, as opposed to a bug. Its message is one line that names the file, the cause and the remedy.

The scripts print that line for each of INPUT_ERRORS. Any other exception keeps its traceback.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .images import IS_LFS_POINTER, ImageError, is_lfs_pointer
from .tiling import EXPORT, SlideError
from .vocab import VocabError


class InputError(ValueError):
    """A file, a table or a flag that cannot be used as it is."""


class MissingFile(InputError, FileNotFoundError):
    """A path at which there is nothing to read."""


class MissingExtra(InputError, ImportError):
    """A file that needs an optional package. As an ImportError it can be told from a fault of that one file."""


# The files that can be copied alone import no sibling, so each has a class of its own.
INPUT_ERRORS = (InputError, ImageError, SlideError, VocabError, OSError)


class Unread(NamedTuple):
    """Formats that we know and do not read."""

    files: str  # what to call them
    remedy: str
    names: dict[str, str]  # each format's name -> its suffixes

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(" ".join(self.names.values()).split())


PICTURES = Unread(
    "pictures",
    "save them as JPEG or PNG, from a photo viewer or with `magick IN OUT.jpg`",
    {
        "HEIF": ".heic .heif .hif",
        "JPEG XL": ".jxl",
        "JPEG XR": ".jxr",
        "OpenEXR": ".exr",
        "Photoshop": ".psd",
        "camera raw": ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .raf .rw2 .rwl .pef .srw .x3f .3fr .iiq",
    },
)
SLIDES = Unread(  # some are TIFFs that hold a preview, which must not pass for the slide
    "slides",
    EXPORT,
    {
        "Olympus VSI": ".vsi .ets",
        "Olympus OIR": ".oir",
        "Philips iSyntax": ".isyntax .i2syntax",
        "KFBIO": ".kfb",
        "Sqray": ".sdpc",
        "Motic": ".mds .mdsx",
        "UNIC": ".tmap",
        "Nikon": ".nd2",
        "Leica": ".lif",
        "Zeiss": ".zvi",
        "Imaris": ".ims",
        "Zarr": ".zarr",
        "Deep Zoom": ".dzi .szi",
        "a file for each channel": ".ndpis .afi",
    },
)
ARRAYS = Unread(
    "files",
    "if they hold features, save each slide's as one array [n, width] in .npy, .pt or .h5",
    {
        "arrays": ".npz .hdf5 .hdf .pth .safetensors .mat",
        "pickles": ".pkl .pickle .joblib",
        "tables": ".h5ad .parquet .feather .arrow .tfrecord .tfrecords",
    },
)
PACKED = Unread("files", "unpack them", {"archives": ".zip .tar .tgz .gz .bz2 .xz .zst .7z .rar"})
UNFINISHED = Unread(
    "files",
    "finish or repeat the download",
    {"unfinished downloads": ".partial .part .crdownload .download .opdownload .filepart .incomplete .gstmp .aria2"},
)
WHY_UNREAD = {  # by suffix
    suffix: f"{suffix} {unread.files} ({name}) are not read; {unread.remedy}"
    for unread in (PICTURES, SLIDES, ARRAYS, PACKED, UNFINISHED)
    for name, suffixes in unread.names.items()
    for suffix in suffixes.split()
}


def why_unread(path: Path | str) -> str | None:
    """For a file whose suffix is of such a format: which it is, and the remedy."""
    return WHY_UNREAD.get(os.path.splitext(path)[1].lower())


def refuse_lfs_pointers(files: Collection[Path | str]) -> None:
    """One error for them all, if none of these files was fetched. It opens no more than one that was."""
    if files and all(is_lfs_pointer(file) for file in files):
        others = f", which holds {len(files) - 1:,} more" if len(files) > 1 else ""
        raise InputError(f"{next(iter(files))}: {IS_LFS_POINTER}{others}")
