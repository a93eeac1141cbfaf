"""The one walk over a folder of slides: the files that may be tissue, and each other input with why it is left out."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .cells import examples
from .features import FEATURE_SUFFIXES
from .ids import SIGN, Ids, composed, slide_name, stem
from .images import CLUTTER, is_image
from .kinds import SCAN_SUFFIXES, TIFF_SUFFIXES, UNREAD_ARRAYS, is_dicom, is_no_bag, why_unread

CONTAINERS = {"patches", "patches_captions", "features", "slides", "images"}  # folders that are not a slide's name
PREVIEW_WORDS = (  # as the last word of a name, with or without an s
    "thumb", "thumbnail", "preview", "overview", "macro", "mask", "contour", "overlay", "heatmap",
    "stitch", "stitche", "visualization", "visualisation",
)  # fmt: skip
LAST_WORD = re.compile(r"[\W_]([a-z]+)$", re.IGNORECASE)
PROBES = 3  # of a folder's feature files that are named alike, this many are opened

IS_PREVIEW = "previews and masks are not tissue"
IS_NO_BAG = "no patch features [n, width] inside, but coordinates or other data"


class LeftOut(NamedTuple):
    """A file or folder that is not used."""

    path: str
    why: str
    is_lost: bool = False  # it may be a slide or photo, which now gets no caption


@dataclass
class Folder:
    """The names of the inputs that lie directly in one folder."""

    path: str
    parts: tuple[str, ...]  # the names of the folders on the way from the root, its own last
    images: list[str] = field(default_factory=list)
    scans: list[str] = field(default_factory=list)  # in a scanner's own format
    dicom: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # .npy, .pt and .h5 that hold no features
    is_empty: bool = False
    numbers_are_ids: bool = True  # whether 1.jpg and 1_2.jpg may be of the slide 1, and not just numbered patches

    @property
    def name(self) -> str:
        """Its own name, also where it is given as "." or ".."."""
        return self.parts[-1] if self.parts else os.path.basename(os.path.abspath(self.path))

    def paths(self, names: Iterable[str]) -> list[str]:
        start = os.path.join(self.path, "")
        return [start + name for name in names]


def is_preview(name: str) -> bool:
    """Whether a folder's name, or a file's stem, ends as tools name their pictures of a slide."""
    singular = name.lower().removesuffix("s")
    return singular.endswith(PREVIEW_WORDS) and SIGN.split(singular)[-1] in PREVIEW_WORDS


def name_left_out(left_out: Iterable[LeftOut], notice: Callable[[str], None]) -> None:
    """One line for each reason."""
    by_reason = defaultdict(list)
    for one in left_out:
        by_reason[one.why].append(one.path)
    for why, paths in by_reason.items():
        notice(f"left out {len(paths):,} ({examples(paths)}): {why}")


def walk(root: str, ids: Ids, left_out: list[LeftOut], depth: int | None = None) -> list[Folder]:
    """The root and the folders up to `depth` levels below it, each before its subfolders. It adds to `left_out`.

    What is named exactly after one of the `ids` is not taken for a preview by its name. To tell the previews that
    have other names takes all the folders of a job: pass them to `drop_pictures_of_slides`.
    """
    folders: list[Folder] = []

    def visit(folder: Folder, real_paths: list[str]) -> None:
        subfolders = list_folder(folder, left_out)
        folders.append(folder)
        for entry in subfolders:
            # A link to a folder that we are in, or to one above it, would never end.
            real = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_paths[-1], entry.name)
            if any(os.path.join(above, "").startswith(os.path.join(real, "")) for above in real_paths):
                left_out.append(LeftOut(entry.path, "a link back to a folder that holds it"))
            elif len(folder.parts) == depth:
                left_out.append(LeftOut(entry.path, f"over {depth} folders deep; name a nearer folder with --files"))
            else:
                try:
                    visit(Folder(entry.path, (*folder.parts, entry.name)), [*real_paths, real])
                except OSError as error:
                    why = f"the folder cannot be read ({error.strerror}); check its permissions"
                    left_out.append(LeftOut(entry.path, why, is_lost=entry.name != "lost+found"))

    visit(Folder(root, ()), [os.path.realpath(root)])
    for folder in folders:
        _drop_named_previews(folder, ids, left_out)
        _drop_other_arrays(folder, left_out)
    return folders


def list_folder(folder: Folder, left_out: list[LeftOut]) -> list[os.DirEntry]:
    """Put a folder's files into its lists, and return its subfolders, those with the usual names first."""
    with os.scandir(folder.path) as scan:
        entries = {one.name: one for one in scan if not one.name.startswith(".") and one.name.lower() not in CLUTTER}
    folder.is_empty = not entries

    subfolders = []
    for name in sorted(entries):
        entry = entries[name]
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        if not is_folder and is_image(name):
            folder.images.append(name)
            continue
        unread = why_unread(name)
        if unread and (not is_folder or name.lower().endswith(".zarr")):
            left_out.append(LeftOut(entry.path, unread, is_lost=not name.lower().endswith(UNREAD_ARRAYS)))
        elif is_folder:
            # Two formats keep a slide's data in a folder beside its file.
            if f"{name}.mrxs" not in entries and f"{name[1:-1]}.vsi" not in entries:
                subfolders.append(entry)
        elif name.lower().endswith(FEATURE_SUFFIXES):
            folder.features.append(name)
        elif is_dicom(entry.path):
            folder.dicom.append(name)
        elif name.lower().endswith(SCAN_SUFFIXES):
            folder.scans.append(name)
        elif entry.is_symlink() and not os.path.exists(entry):
            left_out.append(LeftOut(entry.path, "a link that leads nowhere; mend or remove it", is_lost=True))
    return sorted(subfolders, key=lambda entry: entry.name not in CONTAINERS)


def _without(names: list[str], dropped: Iterable[str], folder: Folder, why: str, left_out: list[LeftOut]) -> list[str]:
    """The names that stay once the `dropped` are left out."""
    gone = set(dropped)
    left_out += [LeftOut(path, why) for path in folder.paths(sorted(gone))]
    return [name for name in names if name not in gone]


def _drop_named_previews(folder: Folder, ids: Ids, left_out: list[LeftOut]) -> None:
    """Leave out thumbnails/s1.jpg, s1_mask.tif and masks/s1.npy."""

    def says_preview(name: str) -> bool:
        return is_preview(name) and name not in ids

    is_folder_of_previews = any(says_preview(part) for part in folder.parts)
    previews = [name for name in folder.images if is_folder_of_previews or says_preview(name.rpartition(".")[0])]
    folder.images = _without(folder.images, previews, folder, IS_PREVIEW, left_out)

    # A mask as an array has the shape of a bag. But features_with_mask/ may hold features.
    is_only_previews = is_folder_of_previews and not LAST_WORD.search(folder.name) and is_preview(folder.name)
    masks = [name for name in folder.features if is_only_previews or says_preview(stem(name))]
    folder.features = _without(folder.features, masks, folder, IS_PREVIEW, left_out)


def _drop_other_arrays(folder: Folder, left_out: list[LeftOut]) -> None:
    """Leave out coordinates, checkpoints and the like. A few files speak for all that end in the same word."""
    alike = defaultdict(list)
    for name in folder.features:
        word = LAST_WORD.search(stem(name))
        alike[word[1].lower() if word else "", os.path.splitext(name)[1]].append(name)

    for (last_word, suffix), names in alike.items():
        probes = folder.paths(names[:: len(names) // PROBES + 1])
        are_coordinates = suffix == ".npy" and last_word in ("coords", "coordinates")  # [n, 2] would pass for a bag
        if are_coordinates or all(is_no_bag(path) for path in probes):
            folder.others += names
    folder.features = _without(folder.features, folder.others, folder, IS_NO_BAG, left_out)


def drop_pictures_of_slides(folders: list[Folder], has_id: Callable[[Folder], bool], left_out: list[LeftOut]) -> None:
    """Leave out s1.jpg where s1 is also a scan, a file of features or coordinates, or a folder of patches beside it."""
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
        holds_tissue = folder.name in CONTAINERS or composed(folder.name) in anywhere or has_id(folder)
        far = set() if holds_tissue else anywhere
        pictures = [name for name in folder.images if not name.lower().endswith(TIFF_SUFFIXES)]  # a TIFF may be a scan
        previews = [name for name in pictures if stem(name) in near or stem(name) in far]

        # A tool draws a picture also of the slides on which it then fails.
        if 2 * len(previews) > len(pictures):
            previews = pictures
        folder.images = _without(folder.images, previews, folder, IS_PREVIEW, left_out)
