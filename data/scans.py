"""Which reader opens a slide file, and which formats are refused by name.

tiling.py works alone, and opens what OpenSlide or Pillow reads as it is. This adds what they do not know: the scale
in a TIFF's description (descriptions.py), and the levels that OpenSlide misses or blurs (tiffs.py).
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

from .descriptions import describe
from .tiffs import Tags, directories, open_sub_pyramid, size_of, with_own_pixels
from .tiling import INSTALL, SLIDE_SUFFIXES, MissingOpenSlide, Scan, SlideError, find_openslide, is_plausible, open_file

CONVERT = "export it as a tiled RGB TIFF or OME-TIFF, from the scanner's viewer or QuPath"
PLACEHOLDER_MPP = (1.0, 1.0)  # what an exporter may write when it knows no scale
DICOM_MAGIC_AT = 128  # bytes into the file

UNREAD_FORMATS = {  # suffix -> name. Some are TIFFs that hold a preview, which must not pass for the slide.
    ".vsi": "Olympus VSI",
    ".ets": "Olympus VSI",
    ".oir": "Olympus OIR",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBIO",
    ".sdpc": "Sqray SDPC",
    ".mds": "Motic MDS",
    ".mdsx": "Motic MDSX",
    ".tmap": "UNIC TMAP",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
    ".zvi": "Zeiss ZVI",
    ".ims": "Imaris",
    ".zarr": "Zarr",
}


class Format(NamedTuple):
    """A format that only a recent OpenSlide reads, and not in all its variants."""

    name: str
    since: str  # the version of OpenSlide's library


DICOM = Format("DICOM", "4.0.0")
RECENT_FORMATS = {".dcm": DICOM, ".czi": Format("Zeiss CZI", "4.0.1"), ".avs": Format("ARGOS", "4.0.1")}


def open_scan(path: Path | str, fallback_mpp: float | None = None) -> Scan:
    """Open a slide file, for `Slide`. `fallback_mpp` is the scale that the user gave, if any."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in UNREAD_FORMATS:
        raise SlideError(f"{path}: the {UNREAD_FORMATS[suffix]} format ({suffix}) cannot be read; {CONVERT}")
    if suffix == ".mrxs" and path.exists() and not path.with_suffix("").is_dir():
        raise SlideError(f"{path}: a MIRAX slide's pixels are in the folder {path.stem} beside it; copy that too")

    if suffix in RECENT_FORMATS:
        return _open_recent(path, RECENT_FORMATS[suffix])
    if suffix in SLIDE_SUFFIXES and suffix not in (".tif", ".tiff"):  # a scanner's own format, which OpenSlide knows
        return with_own_pixels(open_file(path))
    pages = directories(path)
    if pages:
        return _open_tiff(path, pages, fallback_mpp)
    if _is_dicom(path):
        return _open_recent(path, DICOM)
    return open_file(path)


def _open_tiff(path: Path, pages: list[Tags], fallback_mpp: float | None) -> Scan:
    first, *others = pages
    description = describe(first)
    if description.refusal:
        raise SlideError(f"{path}: {description.refusal}")
    scan = open_sub_pyramid(path, first) or with_own_pixels(open_file(path))
    scan.warnings = description.warnings

    # Levels, labels and previews are smaller than the picture that is read.
    if not scan.warnings and any(math.prod(size_of(page)) >= math.prod(scan.dimensions) for page in others):
        scan.warnings = [f"only the first of the TIFF's {len(pages)} pages was read; export each as a file"]

    # The description's scale comes before the resolution tags', unless it may be a placeholder.
    if description.mpp_xy != PLACEHOLDER_MPP:
        if is_plausible(description.mpp_xy):
            scan.mpp_xy = description.mpp_xy
    elif fallback_mpp is None and not is_plausible(scan.mpp_xy):
        scan.mpp_xy = PLACEHOLDER_MPP
        doubt = "the file's scale of exactly 1 micron per pixel may be a placeholder; if so, give --mpp"
        scan.warnings = [*scan.warnings, doubt]
    return scan


def _is_dicom(path: Path) -> bool:
    """By content, since DICOM files often have no suffix."""
    with open(path, "rb") as file:
        file.seek(DICOM_MAGIC_AT)
        return file.read(4) == b"DICM"


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _open_recent(path: Path, format: Format) -> Scan:
    """Given one file of a DICOM series, OpenSlide finds the other levels in its folder."""
    openslide = find_openslide()
    needs = f"{path}: {format.name} slides need OpenSlide {format.since} or later"
    if openslide is None:
        raise MissingOpenSlide(f"{needs}; {INSTALL}")
    version = openslide.__library_version__
    if _version(version) < _version(format.since):
        raise MissingOpenSlide(f"{needs}, not {version}; run pip install --upgrade openslide-python openslide-bin")

    try:
        return open_file(path)
    except SlideError as error:
        if error.__cause__ is None:  # an empty file
            raise
        cause = f"damaged, or a kind of {format.name} that OpenSlide {version} does not read ({error.__cause__})"
        raise SlideError(f"{path}: {cause}; copy it again, or {CONVERT}") from None
