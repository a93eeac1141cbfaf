"""Opening a slide file: which reader takes it, at what scale, and which formats are refused by name.

tiling.py works alone, and opens what OpenSlide or Pillow reads as it is. `open_scan` adds what they do not know of a
TIFF: the scale in its description, and the levels that OpenSlide misses, interpolates or gives in wrong colours.

A TIFF is a chain of directories (IFDs), each with the tags of one picture. A SubIFD hangs off a directory instead.
"""

import io
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff

from .discovery.ids import SLIDES, why_unread
from .images import IS_LFS_POINTER, is_lfs_pointer
from .tiling import (
    EXPORT,
    INSTALL,
    MICRONS_PER_INCH,
    SLIDE_SUFFIXES,
    MissingOpenSlide,
    OpenSlideScan,
    Scan,
    SlideError,
    find_openslide,
    is_plausible,
    open_file,
)

Tags = dict[int, Any]  # a tag's number -> bytes, one number, or an array of several


class Description(NamedTuple):
    """What a TIFF says of its first picture in words."""

    mpp_xy: tuple[float, float] = (0, 0)  # 0 if unknown
    warnings: Sequence[str] = ()
    refusal: str | None = None  # why the picture is no slide, and the remedy


PLACEHOLDER_MPP = (1.0, 1.0)  # what an exporter may write when it knows no scale
DICOM_PREAMBLE = 128  # bytes before the mark DICM

RECENT_OPENSLIDE = "4.0.1"  # 4.0.0 reads DICOM too, but gives some of its JPEG and JPEG 2000 in the wrong colours
RECENT_FORMATS = {".dcm": "DICOM", ".czi": "Zeiss CZI", ".avs": "ARGOS"}

# A TIFF's first four bytes -> the type of its offsets, as numpy names it. Those of eight bytes are BigTIFF's.
POINTERS = {b"II*\0": "<u4", b"MM\0*": ">u4", b"II+\0": "<u8", b"MM\0+": ">u8"}
# A tag's type -> that of its items. Pillow's parser will not do: it skips type 18, which BigTIFFs give SubIFDs.
TYPES = {1: "S1", 2: "S1", 3: "u2", 4: "u4", 5: "u4", 7: "S1", 13: "u4", 16: "u8", 18: "u8"}
RATIONAL = 5  # two items make one number
INCH = 2  # a ResolutionUnit
CENTIMETRE = 3
RESOLUTION_UNITS = {INCH: MICRONS_PER_INCH, CENTIMETRE: 10_000}  # in microns
JPEG = 7  # a Compression
JPEG_2000 = (33003, 33004, 33005, 34712)  # the numbers that writers give this compression
# None, LZW, JPEG, both kinds of deflate, and Aperio's JPEG 2000 in RGB: Pillow gives these in OpenSlide's colours.
PLAIN_COMPRESSIONS = (1, 5, 7, 8, 32946, 33005)
NEXT_DIRECTORY = -1  # not a tag: under this key, a directory has the next one's offset, or 0
MAX_DIRECTORIES = 64  # a damaged chain may go round in a circle
SEPARATE_PLANES = 2  # a PlanarConfiguration: all red tiles, then all green, then all blue
GREY = 1  # four values of PhotometricInterpretation
RGB = 2
PALETTE = 3  # colour in one sample
YCBCR = 6
CODING_TAGS = (tiff.COMPRESSION, tiff.PREDICTOR, tiff.JPEGTABLES)
COLOUR_TAGS = (tiff.PHOTOMETRIC_INTERPRETATION, tiff.SAMPLESPERPIXEL, tiff.YCBCRSUBSAMPLING)
READ_TAGS = {
    *CODING_TAGS,
    *COLOUR_TAGS,
    *(tiff.IMAGEWIDTH, tiff.IMAGELENGTH, tiff.BITSPERSAMPLE, tiff.PLANAR_CONFIGURATION, tiff.SUBIFD),
    *(tiff.TILEWIDTH, tiff.TILELENGTH, tiff.TILEOFFSETS, tiff.TILEBYTECOUNTS, tiff.STRIPOFFSETS),
    *(tiff.IMAGEDESCRIPTION, tiff.X_RESOLUTION, tiff.Y_RESOLUTION, tiff.RESOLUTION_UNIT),
}
ONE_NUMBER_TAGS = (tiff.IMAGEWIDTH, tiff.IMAGELENGTH, tiff.SAMPLESPERPIXEL, tiff.COMPRESSION)
CACHED_TILES = 16  # neighbouring patches share tiles

MICRONS = {  # in each unit, as OME and ImageJ spell it, in lower case
    "pm": 1e-6,
    "å": 1e-4,
    "nm": 1e-3,
    "µm": 1,  # the micro sign
    "μm": 1,  # Greek mu
    "\\u00b5m": 1,  # ImageJ's escape
    "um": 1,
    "micron": 1,
    "microns": 1,
    "micrometer": 1,
    "mm": 1e3,
    "cm": 1e4,
    "in": 25400,
    "inch": 25400,
    "m": 1e6,
}
OME_DEFAULT_UNIT = "µm"


def open_scan(path: Path | str, fallback_mpp: float | None = None) -> Scan:
    """Open a slide file, for `tiling.Slide`. `fallback_mpp` is the scale that the user gave, if any."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in SLIDES.suffixes:
        raise SlideError(f"{path}: {why_unread(path)}")
    if is_lfs_pointer(path):
        raise SlideError(f"{path}: {IS_LFS_POINTER}")
    if suffix == ".mrxs" and path.exists() and not path.with_suffix("").is_dir():
        raise SlideError(f"{path}: a MIRAX slide's pixels are in the folder {path.stem} beside it; copy that too")

    if suffix in RECENT_FORMATS:
        return _open_recent(path, RECENT_FORMATS[suffix])
    if suffix in SLIDE_SUFFIXES and suffix not in (".tif", ".tiff"):  # a scanner's own format, which OpenSlide knows
        return _with_own_pixels(open_file(path))
    pages = _directories(path)
    if pages:
        return _open_tiff(path, pages, fallback_mpp)
    if has_dicom_mark(path):
        return _open_recent(path, "DICOM")
    return open_file(path)


def _open_tiff(path: Path, pages: list[Tags], fallback_mpp: float | None) -> Scan:
    first, *others = pages
    description = _describe(first)
    if description.refusal:
        raise SlideError(f"{path}: {description.refusal}")
    scan = _open_tiled(path, first) or _with_own_pixels(open_file(path))
    scan.warnings = description.warnings

    # Levels, labels and previews are smaller than the picture that is read.
    if not scan.warnings and any(math.prod(_size_of(page)) >= math.prod(scan.dimensions) for page in others):
        scan.warnings = [f"only the first of the TIFF's {len(pages)} pages was read; export each as a file"]

    # The description's scale comes before the resolution tags', unless it may be a placeholder.
    if description.mpp_xy != PLACEHOLDER_MPP:
        if is_plausible(description.mpp_xy):
            scan.mpp_xy = description.mpp_xy
    elif fallback_mpp is None and not is_plausible(scan.mpp_xy):
        scan.mpp_xy = PLACEHOLDER_MPP
        warning = (
            "the file's scale of exactly 1 micron per pixel may be a placeholder; if so, give --mpp to caption.py, "
            "or --slide-mpp to training and extract.py"
        )
        scan.warnings = [*scan.warnings, warning]
    return scan


def has_dicom_mark(path: Path | str) -> bool:
    """Whether a file is DICOM by its content, since such files often have no suffix."""
    with open(path, "rb") as file:
        file.seek(DICOM_PREAMBLE)
        return file.read(4) == b"DICM"


def _open_recent(path: Path, format: str) -> Scan:
    """Given one file of a DICOM series, OpenSlide finds the other levels in its folder."""
    openslide = find_openslide()
    needs = f"{path}: {format} slides need OpenSlide {RECENT_OPENSLIDE} or later"
    if openslide is None:
        raise MissingOpenSlide(f"{needs}; {INSTALL}")
    version = openslide.__library_version__
    if _version(version) < _version(RECENT_OPENSLIDE):
        raise MissingOpenSlide(f"{needs}, not {version}; run pip install --upgrade openslide-python openslide-bin")
    return open_file(path, format)


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


# A TIFF's directories


def _directories(path: Path) -> list[Tags]:
    """The chain, as far as it is sound. A file that is no TIFF has none, and opening it then says what is wrong."""
    chain: list[Tags] = []
    with open(path, "rb") as file, suppress(KeyError, ValueError):
        chain.append(_directory(file))
        while chain[-1][NEXT_DIRECTORY] and len(chain) < MAX_DIRECTORIES:
            chain.append(_directory(file, chain[-1][NEXT_DIRECTORY]))
    return chain


def _directory(file: BinaryIO, offset: int | None = None) -> Tags:
    """The tags at an offset, or else the first directory's."""
    file.seek(0)
    pointer = np.dtype(POINTERS[file.read(4)])
    short = pointer.byteorder + "u2"
    if offset is None:  # the header's second half points to it
        offset = _read(file, pointer.itemsize, pointer).item()

    entries = _read(file, offset, pointer if pointer.itemsize == 8 else short)
    entry = np.dtype([("tag", short), ("kind", short), ("count", pointer), ("field", f"V{pointer.itemsize}")])
    fields = _read(file, file.tell(), entry, entries.item()).tolist()
    tags = {NEXT_DIRECTORY: _read(file, file.tell(), pointer).item()}
    for tag, kind, count, field in fields:
        if tag in READ_TAGS and kind in TYPES:
            tags[tag] = _value(file, pointer, kind, count, field)
    if not all(isinstance(tags.get(tag, 0), int) for tag in ONE_NUMBER_TAGS):
        raise SlideError("its size or format is not one whole number")
    return tags


def _value(file: BinaryIO, pointer: np.dtype, kind: int, count: int, field: bytes) -> Any:
    """A tag's value, which is in its field if it fits. Otherwise the field says where it is."""
    dtype = np.dtype(pointer.byteorder + TYPES[kind])
    if kind == RATIONAL:
        count *= 2
    if count * dtype.itemsize <= len(field):
        items = np.frombuffer(field, dtype, count)
    else:
        items = _read(file, np.frombuffer(field, pointer).item(), dtype, count)

    if dtype.kind == "S":
        return items.tobytes()
    if kind == RATIONAL:
        numerator, denominator = items[:2].tolist()
        return numerator / denominator if denominator else 0
    return items.item() if count == 1 else items


def _read(file: BinaryIO, offset: int, dtype: np.dtype | str, count: int = 1) -> np.ndarray:
    length = np.dtype(dtype).itemsize * count
    if offset + length > os.fstat(file.fileno()).st_size:
        raise SlideError("it points past its end")
    file.seek(offset)
    return np.frombuffer(file.read(length), dtype)


def _size_of(tags: Tags) -> tuple[int, int]:
    return tags.get(tiff.IMAGEWIDTH, 0), tags.get(tiff.IMAGELENGTH, 0)


def _is_tiled_rgb(tags: Tags) -> bool:
    is_rgb = tags.get(tiff.SAMPLESPERPIXEL) == 3 and bool(np.all(tags.get(tiff.BITSPERSAMPLE) == 8))
    return is_rgb and tiff.TILEOFFSETS in tags


# Levels that are read tile by tile


def _open_tiled(path: Path, first: Tags) -> Scan | None:
    """A picture in tiles of 8-bit RGB, if OpenSlide would miss the pyramid under it, or not decode it rightly."""
    text = first.get(tiff.IMAGEDESCRIPTION)
    is_exported = isinstance(text, bytes) and (text.startswith(b"ImageJ=") or b"OME>" in text)  # and not a scanner's
    with _naming_damage(path), open(path, "rb") as file:
        is_mistagged = is_exported and _is_mistagged_jpeg(file, first)
        is_jpeg_2000 = is_exported and first.get(tiff.COMPRESSION) in JPEG_2000
        offsets = np.atleast_1d(first.get(tiff.SUBIFD, [])).tolist() if _is_tiled_rgb(first) else []
        below = [_directory(file, offset) for offset in offsets]
        smaller = [tags for tags in below if _is_tiled_rgb(tags)]
        smaller.sort(key=lambda tags: tags[tiff.IMAGEWIDTH], reverse=True)
        if smaller and smaller[0][tiff.IMAGEWIDTH] > first[tiff.IMAGEWIDTH]:
            raise SlideError("a level is larger than the full picture")

        levels = [first, *smaller]
        if is_mistagged:
            levels = [tags | {tiff.PHOTOMETRIC_INTERPRETATION: YCBCR} for tags in levels]
        if smaller or ((is_mistagged or is_jpeg_2000) and _is_tiled_rgb(first)):
            return TiledTiff(path, levels)
    if is_mistagged:
        raise SlideError(f"{path}: JPEG strips in YCbCr that are tagged RGB, as by Bio-Formats 6; {EXPORT}")
    return None


def _is_mistagged_jpeg(file: BinaryIO, tags: Tags) -> bool:
    """Bio-Formats 6 stores whole JFIF streams, which are YCbCr by definition, and tags them RGB."""
    is_tagged_rgb = tags.get(tiff.COMPRESSION) == JPEG and tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == RGB
    if not is_tagged_rgb or tags.get(tiff.PLANAR_CONFIGURATION) == SEPARATE_PLANES:
        return False
    offsets = tags[tiff.TILEOFFSETS if tiff.TILEOFFSETS in tags else tiff.STRIPOFFSETS]
    file.seek(np.max(offsets))  # a tile that was not scanned has 0
    return file.read(10)[6:] == b"JFIF"


def _with_own_pixels(scan: Scan) -> Scan:
    """The same slide, with no level interpolated that is simply one of a TIFF's directories."""
    if not isinstance(scan, OpenSlideScan) or not scan.interpolated or scan.vendor not in ("aperio", "generic-tiff"):
        return scan
    own: dict[int, Tags] = {}
    for tags in _directories(scan.path):
        if not _is_tiled_rgb(tags) or tags.get(tiff.COMPRESSION) not in PLAIN_COMPRESSIONS:
            continue
        own |= {level: tags for level in scan.interpolated if scan.slide.level_dimensions[level] == _size_of(tags)}
    with _naming_damage(scan.path):
        return OwnPixels(scan, own)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    """Turn what a missing or senseless tag raises inside the block into one line about the file."""
    try:
        yield
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        raise SlideError(f"{path}: a damaged TIFF pyramid ({error!r}); copy or export it again") from None


class TiledTiff(Scan):
    """Reads tile by tile, so memory does not grow with the slide."""

    def __init__(self, path: Path, levels: list[Tags]) -> None:
        self.path = path
        self.levels = levels
        base = levels[0]
        self.dimensions = (base[tiff.IMAGEWIDTH], base[tiff.IMAGELENGTH])
        self.downsamples = [base[tiff.IMAGEWIDTH] / level[tiff.IMAGEWIDTH] for level in levels]

        unit = RESOLUTION_UNITS.get(base.get(tiff.RESOLUTION_UNIT, INCH), 0)
        resolutions = [float(base.get(tag, 0)) for tag in (tiff.X_RESOLUTION, tiff.Y_RESOLUTION)]
        self.mpp_xy = [unit / resolution if resolution else 0 for resolution in resolutions]

        self.tile = lru_cache(CACHED_TILES)(self._read_tile)
        self.lock = threading.Lock()  # for the file's position
        self.file = open(path, "rb")  # noqa: SIM115

    def _read_tile(self, level: int, number: int) -> Image.Image | None:
        """None if it was not scanned."""
        tags = self.levels[level]
        planes = 3 if tags.get(tiff.PLANAR_CONFIGURATION) == SEPARATE_PLANES else 1
        offsets = np.reshape(tags[tiff.TILEOFFSETS], (planes, -1))[:, number].tolist()
        lengths = np.reshape(tags[tiff.TILEBYTECOUNTS], (planes, -1))[:, number].tolist()
        if 0 in lengths:
            return None

        parts = []
        for offset, length in zip(offsets, lengths, strict=True):
            with self.lock:
                data = _read(self.file, offset, "u1", length).tobytes()
            parts.append(_decode(data, tags))
        return Image.merge("RGB", parts) if planes == 3 else parts[0].convert("RGB")

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        tags = self.levels[level]
        tile_width = tags[tiff.TILEWIDTH]
        tile_height = tags[tiff.TILELENGTH]
        tiles_across = math.ceil(tags[tiff.IMAGEWIDTH] / tile_width)

        # The part of the region that lies inside the level, whose last tiles are padded.
        left = round(x / self.downsamples[level])
        top = round(y / self.downsamples[level])
        right = min(left + size[0], tags[tiff.IMAGEWIDTH])
        bottom = min(top + size[1], tags[tiff.IMAGELENGTH])
        inside = Image.new("RGBA", (max(0, right - left), max(0, bottom - top)))

        for row in range(max(0, top // tile_height), math.ceil(bottom / tile_height)):
            for column in range(max(0, left // tile_width), math.ceil(right / tile_width)):
                tile = self.tile(level, row * tiles_across + column)
                if tile is not None:
                    inside.paste(tile, (column * tile_width - left, row * tile_height - top))

        region = Image.new("RGBA", size)
        region.paste(inside)
        return region

    def close(self) -> None:
        self.tile.cache_clear()
        self.file.close()


def _decode(data: bytes, level: Tags) -> Image.Image:
    """One tile, or one plane of it. It is coded as a strip is, so Pillow gets it as a TIFF of one strip."""
    if level.get(tiff.COMPRESSION) in JPEG_2000:
        return Image.open(io.BytesIO(data), formats=["JPEG2000"])

    tags = tiff.ImageFileDirectory_v2()
    for tag in CODING_TAGS + COLOUR_TAGS:
        if tag in level:
            value = level[tag]
            tags[tag] = tuple(value.tolist()) if isinstance(value, np.ndarray) else value
    if level.get(tiff.PLANAR_CONFIGURATION) == SEPARATE_PLANES:
        tags[tiff.PHOTOMETRIC_INTERPRETATION] = GREY
        tags[tiff.SAMPLESPERPIXEL] = 1
    tags[tiff.BITSPERSAMPLE] = (8,) * tags[tiff.SAMPLESPERPIXEL]
    tags[tiff.IMAGEWIDTH] = level[tiff.TILEWIDTH]
    tags[tiff.IMAGELENGTH] = level[tiff.TILELENGTH]
    tags[tiff.ROWSPERSTRIP] = level[tiff.TILELENGTH]
    tags[tiff.STRIPOFFSETS] = 0  # Pillow counts it from the directory's end
    tags[tiff.STRIPBYTECOUNTS] = len(data)

    file = io.BytesIO()
    tags.save(file)
    file.write(data)
    return Image.open(file, formats=["TIFF"])


class OwnPixels(Scan):
    """A TIFF that OpenSlide reads, but for the levels that it would interpolate: `own` has their directories."""

    def __init__(self, scan: OpenSlideScan, own: dict[int, Tags]) -> None:
        self.scan = scan
        self.path = scan.path
        self.dimensions = scan.dimensions
        self.downsamples = scan.downsamples
        self.mpp_xy = scan.mpp_xy
        self.interpolated = [level for level in scan.interpolated if level not in own]
        self.levels = {level: TiledTiff(scan.path, [tags]) for level, tags in own.items()}

    def region(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        # OpenSlide reads it too: it refuses a damaged JPEG that Pillow would decode, and may fill an empty tile.
        region = self.scan.region(x, y, level, size)
        if level in self.levels:
            downsample = self.downsamples[level]
            own = self.levels[level].region(round(x / downsample), round(y / downsample), 0, size)
            region.paste(own, mask=own)
        return region

    def close(self) -> None:
        for scan in (self.scan, *self.levels.values()):
            scan.close()


# What a description in OME-XML or in ImageJ's lines says of the first picture


def _describe(tags: Tags) -> Description:
    """From a TIFF's first directory. A description of another kind, or a broken one, says nothing."""
    with suppress(ElementTree.ParseError, ValueError, LookupError, AttributeError, TypeError, ZeroDivisionError):
        text = tags.get(tiff.IMAGEDESCRIPTION, b"").rstrip(b"\0")
        if text.startswith(b"ImageJ="):
            return _imagej(text.decode(errors="replace"), tags)
        if b"OME>" in text:
            return _ome(ElementTree.fromstring(text), tags)
    return Description()


def _imagej(text: str, tags: Tags) -> Description:
    """ImageJ names a unit, and puts the pixels per unit in the resolution tags."""
    fields = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    unit = fields.get("unit", "pixel")
    width = _microns(1 / float(tags.get(tiff.X_RESOLUTION, 1)), unit)
    height = _microns(1 / float(tags.get(tiff.Y_RESOLUTION, 1)), fields.get("yunit", unit))

    planes = int(fields.get("images", 1))
    warnings = [f"only the first of the ImageJ stack's {planes} planes was read"] if planes > 1 else []
    return Description((width, height), warnings)


def _ome(root: ElementTree.Element, tags: Tags) -> Description:
    """An OME file may hold several images: scenes, a label, a preview. Only the one that comes first is read."""
    images = root.findall("{*}Image/{*}Pixels")
    size = (tags[tiff.IMAGEWIDTH], tags[tiff.IMAGELENGTH])
    first = next((pixels for pixels in images if _ome_size(pixels) == size), None)
    if first is None:  # the picture was resized or cropped after it was described
        return Description()

    # Scenes share their scale. A larger image at another scale means that the first is its preview.
    width = _ome_mpp(first, "X")
    scenes = [pixels for pixels in images if width and _ome_mpp(pixels, "X") == width]
    areas = [math.prod(_ome_size(pixels)) for pixels in images]
    largest = areas.index(max(areas))
    if areas[largest] > math.prod(size) and images[largest] not in scenes:
        remedy = f"export series {largest} (counted from 0) alone"
        return Description(refusal=f"the first of this OME-TIFF's {len(images)} images is a label or preview; {remedy}")

    warnings = []
    if len(scenes) > 1:
        warnings.append(f"only the first of the OME-TIFF's {len(scenes)} scenes was read; export each as a file")
    height = _ome_mpp(first, "Y") or width
    return Description((width, height), warnings, _ome_refusal(first, tags))


def _ome_refusal(pixels: ElementTree.Element, tags: Tags) -> str | None:
    """Why an OME image is not one plane of brightfield colour."""
    samples = tags.get(tiff.SAMPLESPERPIXEL, 1)
    channels = int(pixels.get("SizeC", 1))
    is_colour = samples in (3, 4) or tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == PALETTE
    is_fluorescence = pixels.find("{*}Channel[@ContrastMethod='Fluorescence']") is not None
    if is_fluorescence or not is_colour or channels > samples:
        return (
            f"a fluorescence or grey OME-TIFF, with separate channels (SizeC={channels}); only brightfield H&E is "
            "read, so if that is what it holds, export it as RGB"
        )

    planes = int(pixels.get("SizeZ", 1)) * int(pixels.get("SizeT", 1))
    if planes > 1:
        return f"a multi-plane OME-TIFF, with {planes} focal planes or time points; export one plane as RGB"
    return None


def _ome_size(pixels: ElementTree.Element) -> tuple[int, int]:
    return int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])


def _ome_mpp(pixels: ElementTree.Element, axis: str) -> float:
    length = float(pixels.get(f"PhysicalSize{axis}", 0))
    return _microns(length, pixels.get(f"PhysicalSize{axis}Unit", OME_DEFAULT_UNIT))


def _microns(length: float, unit: str) -> float:
    """0 for a unit that is no length, such as "pixel"."""
    return length * MICRONS.get(unit.strip().lower(), 0)
