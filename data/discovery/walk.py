"""The files in and below a folder, sorted into patches, slides and features, and the rest with why it is left out.

A file's content decides where its name cannot.
"""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import INPUT_ERRORS, InputError
from ..features import FEATURE_SUFFIXES, NoBag, feature_shape, read_features
from ..images import CLUTTER, IS_LFS_POINTER, image_size, is_image, is_lfs_pointer, listing, opened
from ..scans import DICOM_PREAMBLE, has_dicom_mark
from ..tables.cells import Notice, examples
from ..tables.table import CaseTable
from ..tiling import Slide
from .ids import (
    ARRAYS,
    INPUT_SUFFIXES,
    PACKED,
    SCAN_SUFFIXES,
    SIGN,
    TIATOOLBOX_FEATURES,
    TIFF_SUFFIXES,
    UNFINISHED,
    Ids,
    composed,
    slide_name,
    stem,
    why_unread,
)

DEPTH = 4  # levels of folders that are searched, a slide's own folder included
NO_TABLE = CaseTable(Ids())

CONTAINERS = {"patches", "patches_captions", "features", "slides", "images"}  # folders that are not a slide's name
PREVIEW_WORDS = (  # as the last word of a name, with or without an s
    "thumb", "thumbnail", "preview", "overview", "macro", "mask", "contour", "overlay", "heatmap",
    "stitch", "stitche", "visualization", "visualisation",
)  # fmt: skip
LAST_WORD = re.compile(r"[\W_]([a-z]+)$", re.IGNORECASE)
COORDINATE_WORDS = ("coords", "coordinates", "position")  # only a name tells an array [n, 2] from a bag
PROBES = 3  # of a folder's feature files that are named alike, this many are opened

IS_PREVIEW = "previews and masks are not tissue"
IS_NO_BAG = "no patch features [n, width] inside, but coordinates or other data"
IS_TILE_PYRAMID = (
    "a Deep Zoom or Zoomify pyramid, which is not read; give the slide that it was made from, "
    "or one level's folder as patches"
)

INDEX_SUFFIXES = (".vms", ".vmu", ".ndpis", ".afi")  # text that names the files with the pixels
NAMED_FILE = re.compile(r"[=>] *([^=<>\n]+\.[A-Za-z]+)")  # ImageFile=a.jpg, or <Path>a.svs</Path>
HEAD_BYTES = 2**17  # of a text: enough for an index, or for two rows of features
DECIMAL = re.compile(r"[\s\"]*-?\d+\.\d+(e[-+]?\d+)?[\s\"]*", re.IGNORECASE)
FEWEST_FEATURES = 8  # a row with this many decimals may be a patch's features
HEAVY_BYTES = 50 * 2**20  # a file of this weight may be a slide, whatever its suffix

LARGEST_PATCH = 2048  # pixels; a larger image is a slide
LARGEST_PATCH_BYTES = 2**20  # the same for an image whose size cannot be read
LARGEST_TILED_PATCH = 512  # and for a TIFF that is stored in tiles, as scanners store theirs

TILE_WIDTH = 322  # the numbers of two TIFF tags
SUB_IMAGES = 330

SERIES_UID = (0x0020, 0x000E)  # DICOM tags, as group and element
SEQUENCE_END = (0xFFFE, 0xE0DD)
UNDEFINED_LENGTH = 0xFFFFFFFF
LONG_TYPES = b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split()  # their length takes four bytes


class LeftOut(NamedTuple):
    """A file or folder that is not used."""

    path: str
    why: str
    stands_for: str = ""  # if it may be an input, that input's file name: a.svs for a.svs.part
    fails: bool = False  # captioning gives it a result with the status error, and not just a notice


@dataclass
class Folder:
    """The names of the inputs that lie directly in one folder."""

    path: str
    parts: tuple[str, ...] = ()  # the names of the folders on the way from the root, its own last
    table: CaseTable = NO_TABLE  # the one that has a say in it; see slides.prepare
    files: list[str] = field(default_factory=list)  # all that are not hidden, inputs or not
    images: list[str] = field(default_factory=list)
    scans: list[str] = field(default_factory=list)  # in a scanner's own format
    dicom: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # .npy, .pt and .h5 that hold no features
    left_out: list[LeftOut] = field(default_factory=list)
    is_empty: bool = False
    numbers_are_ids: bool = True  # whether 1.jpg and 1_2.jpg may be of the slide 1, and not just numbered patches

    @property
    def name(self) -> str:
        """Its own name, also where it is given as "." or ".."."""
        return self.parts[-1] if self.parts else os.path.basename(os.path.abspath(self.path))

    @property
    def is_container(self) -> bool:
        return self.name.lower() in CONTAINERS

    @cached_property
    def lineage(self) -> tuple[str, ...]:
        """The names of the folders down to this one: from below its table's, or else from the one that was given."""
        path = Path(os.path.abspath(self.path))
        return path.relative_to(self.table.folder).parts if self.table.folder else path.parts[-len(self.parts) - 1 :]

    def paths(self, names: Iterable[str]) -> list[str]:
        start = os.path.join(self.path, "")
        return [start + name for name in names]

    def without(self, names: list[str], dropped: Iterable[str], why: str) -> list[str]:
        """The names that stay once the `dropped` are left out."""
        gone = set(dropped)
        self.left_out += [LeftOut(path, why) for path in self.paths(sorted(gone))]
        return [name for name in names if name not in gone]


def walk(root: str, ids: Ids, depth: int = DEPTH) -> list[Folder]:
    """The root and the folders up to `depth` levels below it, each before its subfolders.

    What is named exactly after one of the `ids` is not taken for a preview by its name. To tell the previews that
    have other names takes all the folders of a job: pass them to `drop_pictures_of_slides`.
    """
    folders = list(folders_below(root, depth))
    for folder in folders:
        _drop_named_previews(folder, ids)
        _drop_other_arrays(folder)
    return folders


def files_below(path: Path | str) -> Iterator[str]:
    """A file itself, or a folder's files at any depth. A folder is listed only when its turn comes."""
    if not os.path.isdir(path) or is_store(path):
        yield str(path)
        return
    for folder in folders_below(str(path)):
        yield from folder.paths(folder.files)


def folders_below(root: str, depth: int | None = None) -> Iterator[Folder]:
    """The root and the folders below it, each before its subfolders. Its `left_out` is whole only at the end."""
    waiting: list[tuple[Folder, Folder | None, list[str]]] = [(Folder(root), None, [os.path.realpath(root)])]
    while waiting:
        folder, parent, real_paths = waiting.pop()  # the real paths are those of the folders on the way to it
        try:
            subfolders = _list_folder(folder)
        except OSError as error:
            if parent is None:
                raise
            why = f"the folder cannot be read ({error.strerror}); check its permissions"
            parent.left_out.append(
                LeftOut(folder.path, why) if folder.name == "lost+found" else _lost(folder.path, why)
            )
            continue

        below = []
        for entry in subfolders:
            # A link to a folder that we are in, or to one above it, would never end.
            real = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_paths[-1], entry.name)
            if any(os.path.join(above, "").startswith(os.path.join(real, "")) for above in real_paths):
                folder.left_out.append(LeftOut(entry.path, "a link back to a folder that holds it"))
            elif len(folder.parts) == depth:
                why = f"over {depth} folders deep; name a nearer folder (in training, with --files)"
                folder.left_out.append(_lost(entry.path, why))
            else:
                below.append((Folder(entry.path, (*folder.parts, entry.name)), folder, [*real_paths, real]))
        waiting += reversed(below)
        yield folder


def _list_folder(folder: Folder) -> list[os.DirEntry]:
    """Put a folder's files into its lists, and return its subfolders, those with the usual names first."""
    with os.scandir(folder.path) as scan:
        entries = {one.name: one for one in scan if not one.name.startswith(".") and one.name.lower() not in CLUTTER}
    folder.is_empty = not entries
    parts = {part for entry in entries.values() for part in parts_of(entry.path)}

    subfolders = []
    for name in sorted(entries):
        entry = entries[name]
        is_folder = (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) and not is_store(name)
        if not is_folder:
            folder.files.append(name)
        if composed(name) in parts:
            if name.endswith(".position.npy"):
                folder.left_out.append(LeftOut(entry.path, "TIAToolbox's positions do not record their scale"))
            continue
        if is_folder:
            subfolders.append(entry)
        elif is_image(name):
            folder.images.append(name)
        elif name.lower().endswith(FEATURE_SUFFIXES):
            folder.features.append(name)
        elif is_dicom(entry.path):
            folder.dicom.append(name)
        elif name.lower().endswith(SCAN_SUFFIXES):
            folder.scans.append(name)
        elif name.endswith(".dzi") and f"{name.removesuffix('.dzi')}_files" in entries:
            continue  # that folder speaks for both
        elif left_out := unread(entry.path):
            folder.left_out.append(left_out)

    # Each level of these pyramids is a folder of tiles, which would pass for a slide.
    if "TileGroup0" in entries or _is_deep_zoom(folder, subfolders):
        name = folder.name.removesuffix("_files")
        folder.left_out.append(LeftOut(folder.path, IS_TILE_PYRAMID, f"{name}.dzi", fails=True))
        return []
    return sorted(subfolders, key=lambda entry: entry.name not in CONTAINERS)


def _is_deep_zoom(folder: Folder, subfolders: list[os.DirEntry]) -> bool:
    """a_files/ has a numbered folder for each level. Numbered slides have no a.dzi, and more than the tile 0_0."""
    names = [entry.name for entry in subfolders]
    if not folder.name.endswith("_files") or len(names) < 2 or not all(name.isdecimal() for name in names):
        return False
    if os.path.exists(os.path.abspath(folder.path).removesuffix("_files") + ".dzi"):
        return True
    coarsest = os.path.join(folder.path, min(names, key=int))
    return [stem(name) for name in listing(coarsest)] == ["0_0"]


def parts_of(path: Path | str) -> list[str]:
    """The names of the files and folders beside this file that belong to it, and are no inputs of their own."""
    name = composed(os.path.basename(path))
    own, suffix = os.path.splitext(name)
    if suffix.lower() in INDEX_SUFFIXES:
        return [file for file in NAMED_FILE.findall(composed(_head(path))) if file != name]
    if suffix.lower() in (".mrxs", ".aria2"):  # aria2 gives a file its final name at once
        return [own]
    if suffix.lower() == ".vsi":
        return [f"_{own}_"]
    features = TIATOOLBOX_FEATURES.fullmatch(name)
    return [f"{features[1]}.position.npy"] if features else []


def refuse_lfs_pointers(files: Collection[Path | str]) -> None:
    """One error for them all, if none of these files was fetched. It opens no more than one that was."""
    if files and all(is_lfs_pointer(file) for file in files):
        others = f", which holds {len(files) - 1:,} more" if len(files) > 1 else ""
        raise InputError(f"{next(iter(files))}: {IS_LFS_POINTER}{others}")


def is_store(path: Path | str) -> bool:
    """Whether a folder of this name is one file to its users: a Zarr store, or what Safari is downloading."""
    return os.fspath(path).lower().endswith((".zarr", ".download"))


def unread(path: str) -> LeftOut | None:
    """For a file that no reader takes: what it is, and the remedy. None if nothing says that it may be an input."""
    name = os.path.basename(path)
    suffix = os.path.splitext(name)[1].lower()
    if suffix == ".zarr" and os.path.isdir(f"{path}/tables") and not os.path.isdir(f"{path}/0"):  # 0 would be pixels
        return LeftOut(path, "LazySlide's stores are not read; save each one's feature table as .npy or .h5")
    if suffix in (".csv", ".tsv") and _has_rows_of_decimals(path):
        return LeftOut(path, f"tables of numbers are not read; {ARRAYS.remedy}")

    if why := why_unread(name):
        if suffix in INPUT_SUFFIXES:
            return _lost(path, why)
        inner = stem(name).removesuffix("_")  # gsutil writes a.svs_.gstmp
        holds_input = suffix in (*PACKED.suffixes, *UNFINISHED.suffixes) and inner.lower().endswith(INPUT_SUFFIXES)
        return LeftOut(path, why, inner if holds_input else "")
    if not os.path.exists(path):
        return _lost(path, "a link that leads nowhere; mend or remove it")
    if _bytes_in(path) > HEAVY_BYTES:
        return LeftOut(path, "large files of no format that is read; see docs/data.md")
    return None


def _lost(path: str, why: str) -> LeftOut:
    return LeftOut(path, why, os.path.basename(path), fails=True)


def _head(path: Path | str) -> str:
    """How a text begins. It is empty for a file that cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(HEAD_BYTES).decode(errors="surrogateescape")
    return ""


def _has_rows_of_decimals(path: str) -> bool:
    second_line = _head(path).partition("\n")[2].partition("\n")[0]  # the first may be a header
    return sum(bool(DECIMAL.fullmatch(cell)) for cell in re.split("[,;\t]", second_line)) >= FEWEST_FEATURES


def name_left_out(left_out: Iterable[LeftOut], notice: Notice) -> None:
    """One line for each reason."""
    by_reason = defaultdict(list)
    for one in left_out:
        by_reason[one.why].append(one.path)
    for why, paths in by_reason.items():
        notice(f"left out {len(paths):,} ({examples(paths)}): {why}")


# Previews, masks and coordinates


def is_preview(name: str) -> bool:
    """Whether a folder's name, or a file's stem, ends as tools name their pictures of a slide."""
    singular = name.lower().removesuffix("s")
    return singular.endswith(PREVIEW_WORDS) and SIGN.split(singular)[-1] in PREVIEW_WORDS


def _drop_named_previews(folder: Folder, ids: Ids) -> None:
    """Leave out thumbnails/s1.jpg, s1_mask.tif and masks/s1.npy."""

    def says_preview(name: str) -> bool:
        return is_preview(name) and name not in ids

    is_folder_of_previews = any(map(says_preview, folder.parts))
    previews = [name for name in folder.images if is_folder_of_previews or says_preview(name.rpartition(".")[0])]
    folder.images = folder.without(folder.images, previews, IS_PREVIEW)

    # A mask as an array has the shape of a bag. But features_with_mask/ may hold features.
    is_only_previews = is_folder_of_previews and not LAST_WORD.search(folder.name) and is_preview(folder.name)
    masks = [name for name in folder.features if is_only_previews or says_preview(stem(name))]
    folder.features = folder.without(folder.features, masks, IS_PREVIEW)


def _drop_other_arrays(folder: Folder) -> None:
    """Leave out coordinates, checkpoints and the like. A few files speak for all that end in the same word."""
    alike = defaultdict(list)
    for name in folder.features:
        word = LAST_WORD.search(stem(name))
        alike[word[1].lower() if word else "", os.path.splitext(name)[1]].append(name)

    for (last_word, suffix), names in alike.items():
        probes = folder.paths(names[:: len(names) // PROBES + 1])
        are_coordinates = suffix == ".npy" and last_word in COORDINATE_WORDS
        if are_coordinates or all(map(_is_no_bag, probes)):
            folder.others += names
    folder.features = folder.without(folder.features, folder.others, IS_NO_BAG)


def drop_pictures_of_slides(folders: list[Folder], with_id: Collection[str]) -> None:
    """Leave out s1.jpg where s1 is also a scan, a file of features or coordinates, or a folder of patches beside it.

    `with_id` has the paths of the folders that belong to an id of a table.
    """
    beside: dict[str, set[str]] = defaultdict(set)  # a folder -> the names of the slides in it
    anywhere = set()
    for folder in folders:
        names = {slide_name(name) for name in (*folder.scans, *folder.features)}
        names.update(stem(name).removesuffix("_patches") for name in folder.others)
        anywhere |= names
        beside[folder.path] |= names
        if folder.parts and (folder.images or folder.dicom):
            beside[os.path.dirname(folder.path)].add(composed(folder.name))

    for folder in folders:
        near = beside[folder.path]
        if not folder.images or not (near or anywhere):
            continue

        # A slide's patches may be numbered as the slides are, so a slide elsewhere says nothing of them.
        holds_tissue = folder.name in CONTAINERS or composed(folder.name) in anywhere or folder.path in with_id
        far = set() if holds_tissue else anywhere
        pictures = [name for name in folder.images if not name.lower().endswith(TIFF_SUFFIXES)]  # a TIFF may be a scan
        previews = [name for name in pictures if stem(name) in near or stem(name) in far]

        # A tool draws a picture also of the slides on which it then fails.
        if 2 * len(previews) > len(pictures):
            previews = pictures
        folder.images = folder.without(folder.images, previews, IS_PREVIEW)


# What one file holds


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


def largest_lone_patch(size: int) -> int:
    """The longest side of an image given alone that still counts as one patch. A larger one is cut up as a slide."""
    return 2 * size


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


def _is_no_bag(path: str) -> bool:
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
    with suppress(*INPUT_ERRORS):
        if os.path.samefile(first, second):
            return True
        if kind == "features" and feature_shape(first) == feature_shape(second):
            rows = [read_features(path, np.array([0])) for path in (first, second)]
            return np.allclose(rows[0], rows[1], rtol=1e-2, atol=1e-4)  # one may be in half precision
        if kind == "slide" and Path(first).suffix != Path(second).suffix:
            return _dimensions(first) == _dimensions(second)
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
        return has_dicom_mark(path)
    except OSError:
        return False


def dicom_series(path: str) -> bytes | str:
    """What the files of one slide share: the Series Instance UID or, if the header does not give it, the path."""
    depth = 0  # of open sequences, inside which the tag refers to other series
    with suppress(OSError, struct.error), open(path, "rb") as file:
        file.seek(DICOM_PREAMBLE + 4)
        while True:
            # An element is a tag, a type, a length and a value. The marks around a sequence's items have no type.
            tag = struct.unpack("<HH", file.read(4))
            is_mark = tag[0] == SEQUENCE_END[0]
            if not is_mark:
                value_type, length = struct.unpack("<2sH", file.read(4))
                if not value_type.isalpha():
                    break
            if is_mark or value_type in LONG_TYPES:
                (length,) = struct.unpack("<I", file.read(4))

            if tag == SERIES_UID and depth == 0:
                return file.read(length) or path
            if tag == SEQUENCE_END:
                depth -= 1
            elif length != UNDEFINED_LENGTH:
                file.seek(length, os.SEEK_CUR)
            elif not is_mark:
                depth += 1
    return path


def dicom_slides(paths: list[str]) -> list[list[str]]:
    """The DICOM files of one folder, slide by slide. Each begins with its heaviest file, which is a level."""
    by_series = defaultdict(list)
    for path in paths:
        by_series[dicom_series(path)].append(path)
    return [sorted(files, key=_bytes_in, reverse=True) for files in by_series.values()]
