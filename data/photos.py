"""Captioned photos: each caption's photo, and its part of the split. caption_files.py finds and reads the captions."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .annotations import Entry, flickr_parts
from .caption_files import COCO_FILE, levels, read_caption_files
from .cells import examples
from .errors import InputError
from .ids import composed
from .images import is_image, listing
from .patients import link_patients
from .split import lot, refuse_divided_patients, split_rows
from .tables import SlideRow

CAPTION_FOLDER = re.compile(r"annotations|.*_text", re.IGNORECASE)  # COCO and Flickr unpack these beside the photos
HELD_OUT = 5000  # the most photos that COCO's val file gives to validation, and to test


@dataclass(frozen=True)
class Photo:
    """A photo on disk, with its captions and its part of the split."""

    id: str
    path: Path
    captions: tuple[str, ...]
    split: str
    coco_id: int | None = None
    patient: str | None = None  # or its case, if the table names either
    patient_key: str | None = None  # see patients.link_patients


def photo_ids(entries: list[Entry]) -> list[str]:
    """File names, with their folders only where two photos share a name."""
    names = [os.path.basename(entry.name) for entry in entries]
    counts = Counter(names)
    return [name if counts[name] == 1 else entry.name for name, entry in zip(names, entries, strict=True)]


def _photo_root(path: Path) -> Path:
    """The folder under which the photos of a data folder or caption file are looked for."""
    folder = path if path.is_dir() else path.parent
    if not CAPTION_FOLDER.fullmatch(folder.resolve().name):
        return folder
    has_photos = any(is_image(name) for name in listing(folder)) or (folder / "images").is_dir()
    return folder if has_photos else folder.resolve().parent


def _loose_name(path: str) -> str:
    """A file's name, whatever its folder, its case and the way its accents are encoded."""
    return unicodedata.normalize("NFC", os.path.basename(path)).casefold()


def _index_by_name(images: list[str]) -> dict[str, list[str]]:
    """Loose name, with and without its suffix -> the paths that have it."""
    index = defaultdict(list)
    for path in images:
        name = _loose_name(path)
        index[name].append(path)
        index[os.path.splitext(name)[0]].append(path)
    return index


def _narrow_by_path(files: list[str], name: str) -> list[str]:
    """Those of some files of one name that end with the path as written. A bare name that none ends with fits all."""
    exact = [file for file in files if file.endswith(f"/{name}")]
    if exact or "/" in name:
        return exact
    return files


def _locate(entries: list[Entry], root: Path, source: Path, notice: Callable[[str], None]) -> dict[str, Path]:
    """Entry name -> its file: the path as written, else the nearest file of that name, with or without a suffix."""
    found = {entry.name: root / entry.name for entry in entries if os.path.isfile(root / entry.name)}
    missing = [entry.name for entry in entries if entry.name not in found]
    if not missing:
        return found

    # Look for the rest by name, one level of folders after another.
    entries_per_name = Counter(os.path.basename(entry.name) for entry in entries)
    first_image = None
    for level in levels(root):
        images = [path for path in level if is_image(path)]
        if images and first_image is None:
            first_image = images[0]
        index = _index_by_name(images)
        for name in missing:
            files = index.get(_loose_name(name), [])
            if len(files) > 1 or entries_per_name[os.path.basename(name)] > 1:  # the name alone does not tell
                files = _narrow_by_path(files, name)
            if len(files) > 1:
                raise InputError(f"{source}: {name} could be {files[0]} or {files[1]}; remove one, or give its folder")
            if files:
                found[name] = Path(files[0])
        missing = [name for name in missing if name not in found]
        if not missing:
            return found

    if not found:
        there = f"which holds files such as {first_image}" if first_image else "which holds no images"
        raise InputError(
            f"{source}: no caption matches a photo: it names {missing[0]!r}, not found under {root}, {there}; "
            "mend the names, or put the photos there"
        )
    notice(f"{source}: {len(missing)} captioned photos are not under {root} and are left out ({examples(missing)})")
    return found


def _hold_out(names: list[str], seed: int) -> dict[str, str]:
    """Name -> test or val, in turn, for up to HELD_OUT photos each."""
    shuffled = sorted(names, key=lambda name: lot(seed, name))
    return {name: "val" if i % 2 else "test" for i, name in enumerate(shuffled[: 2 * HELD_OUT])}


def _drop_unlisted(entries: list[Entry], source: Path, notice: Callable[[str], None]) -> list[Entry]:
    """The entries that one of Flickr's lists has given a part."""
    unlisted = [entry.name for entry in entries if not entry.split]
    if unlisted:
        notice(f"{source}: {len(unlisted)} photos are in none of the lists and are left out ({examples(unlisted)})")
    return [entry for entry in entries if entry.split]


def _refuse_doubles(entries: list[Entry], paths: dict[str, Path], source: Path) -> None:
    """One photo under two names could land in two parts of the split."""
    first_name: dict[Path, str] = {}
    for entry in entries:
        other = first_name.setdefault(paths[entry.name], entry.name)
        if other != entry.name:
            raise InputError(f"{source}: {other} and {entry.name} are the same photo; spell its name one way")


def read_photo_set(
    path: Path | str,
    seed: int,
    notice: Callable[[str], None],
    images: Path | str | None = None,
    older_run: bool = False,
) -> list[Photo]:
    """The captioned photos of a data folder or annotation file, sorted by id, each with its part of the split.

    `images` is the folder of the photos, if they are not near the captions. An `older_run`, of format 1 or 2, knows
    its data by a digest of the captions as they are spelled and of a split that takes each photo by itself.
    """
    # Read the captions: one file, or one for each part.
    path = Path(path)
    by_file = read_caption_files(path, notice)
    files = list(by_file)
    by_name: dict[str, Entry] = {}
    for file_entries in by_file.values():
        by_name.update({entry.name: entry for entry in file_entries})
    entries = list(by_name.values())

    # Find the photos. An id is the file's name as it is on disk, unless it needs its folder.
    root = Path(images) if images else _photo_root(path)
    paths = _locate(entries, root, files[0], notice)
    ids = {}
    for entry, photo_id in zip(entries, photo_ids(entries), strict=True):
        if entry.name in paths:
            ids[entry.name] = photo_id if "/" in photo_id else paths[entry.name].name
    entries = [entry for entry in entries if entry.name in paths]

    # COCO's two files and Flickr's lists each give a split of their own.
    found_per_file = [[entry.name for entry in each if entry.name in paths] for each in by_file.values()]
    if len(files) == 2 and COCO_FILE.fullmatch(files[0].name) and all(found_per_file):
        held_out = _hold_out(found_per_file[1], seed)
        notice(f"{files[1]}: COCO publishes no test captions, so {len(held_out)} of these are halved into val and test")
        for entry in entries:
            entry.split = held_out.get(entry.name, "train")
    elif any(entry.split for entry in entries) and flickr_parts(files[0].parent):
        entries = _drop_unlisted(entries, files[0], notice)
    _refuse_doubles(entries, paths, files[0])

    # Keep the parts that are given, and choose the others, with each patient's photos and each photo's copies in one.
    rows = []
    for entry in entries:
        row = SlideRow(ids[entry.name], entry.captions[0], split=entry.split)
        rows.append(replace(row, patient=entry.row.patient, case=entry.row.case) if entry.row else row)
    rows = link_patients(rows, {ids[entry.name]: [[str(paths[entry.name])]] for entry in entries})
    if older_run:
        split = split_rows([SlideRow(row.id, "", split=row.split) for row in rows], seed, notice)
    else:
        refuse_divided_patients(rows)
        split = split_rows(rows, seed, notice)

    photos = []
    for entry, row in zip(entries, rows, strict=True):
        captions = tuple(text if older_run else composed(text) for text in entry.captions)
        patient = row.patient or row.case
        photos.append(
            Photo(row.id, paths[entry.name], captions, split[row.id], entry.coco_id, patient, row.patient_key)
        )
    return sorted(photos, key=lambda photo: photo.id)
