"""A photo set for training: each photo's file, and its part of the split. annotations.py reads the captions."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from ..discovery.ids import composed
from ..errors import InputError
from ..images import is_image, listing
from ..patients import link_patients
from ..split import name_unused_splits, random_key, refuse_divided_patients, split_rows
from .annotations import COCO_FILE, flickr_parts, levels, read_caption_files
from .cells import Columns, Notice, examples, quiet
from .sheets import ARCHIVES, MissingColumn
from .table import USUAL, Request, Row, in_nfc

CAPTION_FOLDER = re.compile(r"annotations|.*_text", re.IGNORECASE)  # COCO and Flickr unpack these beside the photos
HELD_OUT = 5000  # the most photos that COCO's val file gives to validation, and to test


@dataclass(frozen=True, kw_only=True)
class Photo(Row):
    """A row whose photo is on disk."""

    path: Path
    split: str  # empty until it is chosen
    data_set: str = ""  # its name, where a run has several


def read_photo_set(
    path: Path | str,
    seed: int,
    notice: Notice,
    images: Path | str | None = None,
    columns: Columns | None = None,
) -> list[Photo]:
    """The captioned photos of a data folder or annotation file, sorted by id, each with its part of the split.

    `images` is the folder of the photos, if they are not near the captions.
    """
    photos = locate_photos(path, seed, notice, images, Request(columns))

    # Keep the parts that are given, and choose the others, with each patient's photos and each photo's copies in one.
    refuse_divided_patients(photos)
    split = split_rows(photos, seed, notice)
    return [in_nfc(replace(photo, split=split[photo.id], patient=photo.patient or photo.case)) for photo in photos]


def read_photo_sets(paths: Sequence[Path], seed: int, notice: Notice, columns: Columns | None = None) -> list[Photo]:
    """Several data sets as one. Each keeps the split that it has alone, and its ids begin with its folder's name."""
    by_name: dict[str, Path] = {}
    for path in paths:
        name = _photo_root(path).resolve().name
        if name in by_name:
            raise InputError(f"{by_name[name]} and {path} both lie in a folder called {name}; rename or drop one")
        by_name[name] = path

    photos = []
    lacking = _lacking_columns(paths, columns, notice) if columns else []
    for name, path in by_name.items():
        own = read_photo_set(path, seed, notice, columns=None if path in lacking else columns)
        photos += [replace(one, id=f"{name}/{one.id}", data_set=name) for one in own]

    # Sets overlap, as Flickr30k holds Flickr8k. What one set holds out, no other may teach.
    photos = link_patients(photos, {photo.id: [[str(photo.path)]] for photo in photos})
    held_out_by = defaultdict(set)
    for photo in photos:
        if photo.split != "train":
            held_out_by[photo.patient_key].add(photo.data_set)
    leaks = {one.id for one in photos if one.split == "train" and held_out_by[one.patient_key] - {one.data_set}}
    if leaks:
        notice(f"{len(leaks)} training photos are left out, as another set holds them out ({examples(sorted(leaks))})")
    return [photo for photo in photos if photo.id not in leaks]


def by_data_set(photos: Sequence[Photo]) -> dict[str, list[Photo]]:
    """In the order of the photos."""
    sets = defaultdict(list)
    for photo in photos:
        sets[photo.data_set].append(photo)
    return dict(sets)


def _lacking_columns(paths: Sequence[Path], columns: Columns, notice: Notice) -> list[Path]:
    """The data sets that --columns is not for, as they lack some of what it names. One must have it all."""
    lacking = {}
    for path in paths:
        try:
            read_caption_files(path, quiet, Request(columns))
        except MissingColumn as error:
            lacking[path] = error
    if len(lacking) == len(paths):
        raise lacking[paths[-1]]
    for path in lacking:
        notice(f"{path}: it lacks what --columns names, and is read without that")
    return list(lacking)


def locate_photos(
    path: Path | str,
    seed: int,
    notice: Notice,
    images: Path | str | None = None,
    request: Request = USUAL,
) -> list[Photo]:
    """`read_photo_set` with the captions as they are spelled, and only the parts of the split that the data gives."""
    path = Path(path)
    root = Path(images) if images else _photo_root(path)
    if path.is_dir():
        _refuse_packed_photos(root)

    # Read the captions: one file, or one for each part.
    by_file = read_caption_files(path, notice, request)
    files = list(by_file)
    source = files[0]
    rows = list({row.id: row for own in by_file.values() for row in own}.values())

    # Find the photos.
    ids = dict(zip((row.id for row in rows), photo_ids(rows), strict=True))
    paths = _locate(list(ids), root, source, notice, shallow=request.older_run)
    rows = [row for row in rows if row.id in paths]

    # COCO's two files and Flickr's lists each give a split of their own.
    found_per_file = [[row.id for row in own if row.id in paths] for own in by_file.values()]
    if len(files) == 2 and COCO_FILE.fullmatch(source.name) and all(found_per_file):
        held_out = sorted(found_per_file[1], key=lambda name: random_key(seed, name))[: 2 * HELD_OUT]
        notice(f"{files[1]}: COCO publishes no test captions, so {len(held_out)} of these are halved into val and test")
        part_of = dict(zip(held_out, cycle(["test", "val"])))
        rows = [replace(row, split=part_of.get(row.id, "train")) for row in rows]
    elif not any(row.split for row in rows):
        if source.is_file():
            name_unused_splits(source, notice)
    elif flickr_parts(source.parent):
        if unlisted := [row.id for row in rows if not row.split]:
            notice(f"{source}: {len(unlisted)} photos are in none of the lists and are left out ({examples(unlisted)})")
        rows = [row for row in rows if row.split]

    photos = []
    first_name: dict[Path, str] = {}
    for row in rows:
        # One photo under two names could land in two parts of the split.
        file = paths[row.id]
        if first_name.setdefault(file, row.id) != row.id:
            raise InputError(f"{source}: {first_name[file]} and {row.id} are the same photo; spell its name one way")

        # An id is the file's name as it is on disk, unless it needs its folder. A photo has no subtype to split by.
        photo = Photo(
            id=ids[row.id] if "/" in ids[row.id] else file.name,
            path=file,
            text=row.text,
            captions=row.captions,
            split=row.split or "",
            patient=row.patient,
            case=row.case,
            coco_id=row.coco_id,
        )
        photos.append(photo)
    photos = link_patients(photos, {photo.id: [[str(photo.path)]] for photo in photos})
    return sorted(photos, key=lambda photo: photo.id)


def photo_ids(rows: list[Row]) -> list[str]:
    """File names, with their folders only where two photos share a name."""
    names = [os.path.basename(row.id) for row in rows]
    counts = Counter(names)
    return [name if counts[name] == 1 else row.id for name, row in zip(names, rows, strict=True)]


def _photo_root(path: Path) -> Path:
    """The folder under which the photos of a data folder or caption file are looked for."""
    folder = path if path.is_dir() else path.parent
    if not CAPTION_FOLDER.fullmatch(folder.resolve().name):
        return folder
    has_photos = any(map(is_image, listing(folder))) or (folder / "images").is_dir()
    return folder if has_photos else folder.resolve().parent


def _refuse_packed_photos(root: Path) -> None:
    """Such as WebDataset's shards, whose logs would be taken for caption files."""
    archives = []
    for level in levels(root):
        if any(map(is_image, level)):
            return
        archives += [os.path.basename(path) for path in level if path.lower().endswith(ARCHIVES)]
    if archives:
        raise InputError(f"{root}: it holds no photos, and archives are not read ({examples(archives)}); unpack them")


def _locate(names: list[str], root: Path, source: Path, notice: Notice, shallow: bool) -> dict[str, Path]:
    """Name -> its file: the path as written, else the nearest file of that name, with or without a suffix."""
    found = {name: root / name for name in names if os.path.isfile(root / name)}
    missing = [name for name in names if name not in found]
    if not missing:
        return found

    # Look for the rest by name, one level of folders after another.
    namesakes = Counter(map(os.path.basename, names))
    first_image = ""
    for level in levels(root, shallow):
        index = defaultdict(list)  # a loose name, with and without its suffix -> the paths that have it
        for path in filter(is_image, level):
            first_image = first_image or path
            loose = _loose_name(path)
            index[loose].append(path)
            index[os.path.splitext(loose)[0]].append(path)

        for name in missing:
            # Where the name alone does not tell, the path as written does. A bare name that none ends with fits all.
            files = index.get(_loose_name(name), [])
            if len(files) > 1 or namesakes[os.path.basename(name)] > 1:
                exact = [file for file in files if file.endswith(f"/{name}")]
                files = exact if exact or "/" in name else files
            if len(files) > 1:
                raise InputError(f"{source}: {name} could be {files[0]} or {files[1]}; remove one, or give its folder")
            if files:
                found[name] = Path(files[0])
        missing = [name for name in missing if name not in found]
        if not missing:
            return found

    if not found:
        _refuse_packed_photos(root)
        there = f"which holds files such as {first_image}" if first_image else "which holds no images"
        raise InputError(
            f"{source}: no caption matches a photo: it names {missing[0]!r}, not found under {root}, {there}; "
            "mend the names, or give the photos' folder with --images"
        )
    notice(f"{source}: {len(missing)} captioned photos are not under {root} and are left out ({examples(missing)})")
    return found


def _loose_name(path: str) -> str:
    """A file's name, whatever its folder, its case and the way its accents are encoded."""
    return composed(os.path.basename(path)).casefold()
