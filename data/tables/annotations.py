"""The captions of a photo set: which files hold them, and a Row for each photo, whose id is its path as written there.

The formats are Karpathy's JSON, COCO's JSON, Flickr's token file, a text file beside each photo, and any table. Nothing
here opens an image. For a new format, write a reader that gives rows, and call it from `_read_other_format`.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import INPUT_ERRORS, InputError, MissingFile
from ..images import is_image, listing
from ..patients import named_patient
from .cells import COLUMNS, PARTS, PHOTO_COLUMNS, Notice, clean_caption, clean_split, examples, quiet
from .sheets import (
    DATA_FRAMES,
    WORKBOOKS,
    MissingColumn,
    Record,
    filled_lines,
    is_json,
    is_json_lines,
    json_id,
    parse_json,
    read_text,
    table_items,
)
from .table import USUAL, Request, Row, as_rows, name_blanks, one_row_a_slide, read_table

ANNOTATION_NAMES = (  # what a data folder is searched for, best first
    r"dataset_(?!(info|infos|dict)\.)\w+\.json",  # Karpathy's, but not Hugging Face's notes on a data set
    r"captions_(train|val)\d*\.json",  # COCO's
    r"(?!.*lemma).*\.token(\.txt)?",  # Flickr's, but not its lemmatised copy
    r"captions\.(csv|tsv|txt|json)",
)
ANY_TABLE = r".*\.(csv|tsv|json)"
COCO_FILE = re.compile(r"captions_(train|val)(\d*)\.json", re.IGNORECASE)
METADATA = r"metadata\.(csv|jsonl)"  # Hugging Face's imagefolder has one in each part's folder
LAST_RESORTS = (  # read, or refused by their name
    r".*\.jsonl",
    rf"(?!~\$).*({'|'.join(re.escape(suffix) for suffix in WORKBOOKS + DATA_FRAMES)})",  # ~$ is Excel's lock file
)
SIDECARS = (".caption", ".txt")  # a photo's caption in a file of the same name, best first
FOLDER_PARTS = PARTS | {"eval": "test", "evaluation": "test"}  # as Hugging Face reads a folder's name
DEPTH = 3  # levels of folders that are searched for caption files, and by a run of format 1 or 2 for photos

COCO_PHOTO = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(000000\d{6})\.jpg", re.IGNORECASE)  # 2017's have no prefix
FLICKR_LIST = re.compile(r"flickr.*\.(train|dev|val|test)images\.txt", re.IGNORECASE)
TOKEN_LINE = re.compile(r'"?([^\t#,"]+)#\d+"?(?:[ \t]+(.*))?')  # name.jpg#0, a tab, a caption
QUOTED = re.compile(r'"((?:[^"]|"")*+)"')  # a cell as a spreadsheet saves it, with "" for a quote inside
PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,18}")  # 007 is a name, not a number
FLAGS = ("is_rejected", "is_precanned")  # VizWiz's marks for spam, and for its stock sentence on an unreadable photo


def read_caption_files(path: Path, notice: Notice, request: Request = USUAL) -> dict[Path, list[Row]]:
    """The rows of each caption file that a path stands for."""
    files = find_annotations(path, request)
    has_sidecars = files[0].is_dir()
    if has_sidecars:
        _refuse_columns(path, request)
        by_file = {path: _sidecar_rows(path, notice, request)}
    else:
        by_file = {file: read_annotations(file, notice, request) for file in files}

    # An imagefolder's files name their photos from their own folders. One metadata.csv is a table like any other.
    is_imagefolder = bool(_named(files, METADATA)) and (len(files) > 1 or files[0].suffix.lower() == ".jsonl")
    part_of = _file_parts(files, path)
    if (is_imagefolder and path.is_dir()) or len({file.parent for file in part_of}) > 1:
        for file, rows in by_file.items():
            folder = file.parent.relative_to(path)
            by_file[file] = [replace(row, id=(folder / row.id).as_posix()) for row in rows]

    # Folders may give a split that no column gives. A train/ folder alone is only where the photos are.
    all_rows = [row for rows in by_file.values() for row in rows]
    if any(row.split for row in all_rows):
        return by_file
    if part_of and not is_imagefolder:
        notice(f"{path}: the split goes by the files' names ({examples([file.name for file in files])})")
        by_file = {file: [replace(row, split=part_of[file]) for row in rows] for file, rows in by_file.items()}
        _one_row_each([row for rows in by_file.values() for row in rows], path)  # it refuses a photo in two parts
        return by_file
    parts = {_folder_part(row.id) for row in all_rows}
    if "train" not in parts or parts.isdisjoint({"val", "test"}):
        return by_file
    if is_imagefolder or has_sidecars:
        return {file: [replace(row, split=_folder_part(row.id)) for row in rows] for file, rows in by_file.items()}
    if len(files) == 1:
        notice(f"{files[0]}: its photos' folders are named like a split, which is not used; add a split column for it")
    return by_file


def _folder_part(name: str) -> str | None:
    return _part_in(os.path.dirname(name))


def _part_in(path: str) -> str | None:
    """The one part that a path's words name, as in images/val2017 or shore_train.jsonl."""
    parts = {FOLDER_PARTS[word] for word in re.findall("[a-z]+", path.lower()) if word in FOLDER_PARTS}
    return parts.pop() if len(parts) == 1 else None


def _file_parts(files: list[Path], folder: Path) -> dict[Path, str | None]:
    """Each file's part, if there is one file for each of several parts. COCO's val file is more than that part."""
    if len(files) < 2 or COCO_FILE.fullmatch(files[0].name):
        return {}
    parts = {file: _part_in(str(file.relative_to(folder))) for file in files}
    return parts if len(set(parts.values()) - {None}) == len(files) else {}


# Which files hold the captions


def find_annotations(path: Path | str, request: Request = USUAL) -> list[Path]:
    """The annotation file that a path stands for, one file for each part, or an imagefolder's metadata files.

    A folder whose photos each have a caption file of their own stands for itself.
    """
    path = Path(path)
    if not path.exists():
        raise MissingFile(f"{path}: no such file or folder; name a data folder or its caption file")
    if not path.is_dir():
        return [path]

    # The nearest file with a known name wins.
    by_level = []
    for level in levels(path, shallow=True):
        files = [Path(file) for file in level if not is_image(file)]
        by_level.append(files)
        for pattern in ANNOTATION_NAMES:
            if found := _named(files, pattern):
                return _one_data_set(found, path)

    # Then any other table. Beside metadata or sidecar files, it may be a downloader's log: its content must tell.
    tables = _nearest(by_level, ANY_TABLE)
    others = [table for table in tables if not _named([table], METADATA)]
    metadata = _nearest(by_level, METADATA)
    has_sidecars = any(_sidecars(path, request).values())
    if others and (not (metadata or has_sidecars) or any(_holds_captions(table, request) for table in others)):
        return _one_data_set(tables, path)

    if len({file.parent for file in metadata}) < len(metadata):
        raise _several(metadata, path)
    if metadata:
        return metadata
    if has_sidecars:
        return [path]
    for pattern in LAST_RESORTS:
        if found := _nearest(by_level, pattern):
            return _one_data_set(found, path)
    raise InputError(f"{path}: no caption file in it; add captions.csv, or COCO's, Karpathy's or Flickr's file")


def levels(root: Path, shallow: bool = False) -> Iterator[list[str]]:
    """The paths directly in a folder, then those one folder down, and so on: to the end or, if `shallow`, to DEPTH."""
    folders = [str(root)]
    seen: set[str] = set()  # a link may lead back up
    for depth in count():
        seen.update(map(os.path.realpath, folders))
        paths = []
        for folder in folders:
            if os.access(folder, os.R_OK):
                paths += [f"{folder}/{name}" for name in listing(folder)]
        yield paths
        folders = [path for path in paths if not is_image(path) and os.path.isdir(path)]  # no disk access for images
        folders = [folder for folder in folders if os.path.realpath(folder) not in seen]
        if not folders or (shallow and depth == DEPTH):
            return


def _named(files: list[Path], pattern: str) -> list[Path]:
    return [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]


def _nearest(by_level: list[list[Path]], pattern: str) -> list[Path]:
    """The files of this name on the highest level that has any."""
    for files in by_level:
        if found := _named(files, pattern):
            return found
    return []


def _one_data_set(files: list[Path], folder: Path) -> list[Path]:
    """The one caption file, one for each part, or COCO's two of one year. Any other choice is the user's to make."""
    coco_by_year = defaultdict(list)
    for file in files:
        if match := COCO_FILE.fullmatch(file.name):
            coco_by_year[match[2]].append(file)

    if coco_by_year:  # the latest year whose photos are there, or else the latest
        with_photos = [year for year in coco_by_year if (folder / f"train{year}").is_dir()]
        year = max(with_photos or coco_by_year)
        files = sorted(coco_by_year[year], key=lambda file: file.name)
        ambiguous = len({file.name for file in files}) < len(files)
    else:
        ambiguous = len(files) > 1 and not _file_parts(files, folder)
    if ambiguous:
        raise _several(files, folder)
    return files


def _several(files: list[Path], folder: Path) -> InputError:
    return InputError(f"{folder}: several caption files ({examples([str(file) for file in files])}); name one of them")


def _holds_captions(file: Path, request: Request) -> bool:
    try:
        return bool(read_annotations(file, quiet, Request(request.columns)))
    except INPUT_ERRORS:
        return False


def _sidecars(folder: Path, request: Request) -> dict[str, Path | None]:
    """Each photo's path within a folder -> its caption's file, if it has one."""
    sidecars: dict[str, Path | None] = {}
    for level in levels(folder, shallow=request.older_run):
        texts = {path.lower(): Path(path) for path in level if path.lower().endswith(SIDECARS)}
        for path in filter(is_image, level):
            photo = path.lower()
            starts = (photo, os.path.splitext(photo)[0])  # a.jpg.txt comes before a.txt
            names = [start + suffix for suffix in SIDECARS for start in starts if start + suffix in texts]
            sidecars[path.removeprefix(f"{folder}/")] = texts[names[0]] if names else None
    return sidecars


# What one file says


def read_annotations(path: Path | str, notice: Notice, request: Request = USUAL) -> list[Row]:
    """One row for each captioned picture of an annotation file, whose format is told from its content."""
    path = Path(path)
    rows = _read_other_format(path, notice)
    if rows is None:
        rows = _one_row_each(_table_rows(path, notice, request), path)
    else:
        _refuse_columns(path, request)
        rows = _captioned(_one_row_each(rows, path), path, notice)

    # Flickr keeps its split in lists beside the captions.
    if not any(row.split for row in rows) and (parts := flickr_parts(path.parent)):
        return [replace(row, split=parts.get(row.id)) for row in rows]
    return rows


def _refuse_columns(path: Path, request: Request) -> None:
    """For captions that are in no table."""
    if request.group is not None:
        raise InputError(f"{path}: no column {request.group!r} to group by, as it is no table; name one that has it")
    if COLUMNS.keys() & (request.columns or {}):
        raise MissingColumn(f"{path}: it is no table, so it has no columns to name; leave out --columns")


def _read_other_format(path: Path, notice: Notice) -> list[Row] | None:
    """Tell a file's format from its start, and read it. A picture may have several rows. None for a table."""
    text = read_text(path)
    first_line = text.lstrip()[:1000].split("\n")[0].strip()
    if is_json_lines(text, path):
        return None
    if is_json(text, path):
        data = parse_json(text, path)
        return None if table_items(data, path) else _json_rows(data, path, notice)

    # A table's title such as "Batch#2 of May" has a token line's form, but neither its tab nor an image's name.
    if TOKEN_LINE.fullmatch(first_line) and ("\t" in first_line or is_image(first_line.split("#")[0])):
        return list(_token_rows(text, path))
    return None


def _table_rows(path: Path, notice: Notice, request: Request) -> list[Row]:
    """From a table of photos, one for each caption, or from a table of slides, one for each slide."""
    table = read_table(path, notice, request, COLUMNS if request.for_scoring else PHOTO_COLUMNS)
    has_slides = any(one.cells["id"] and one.cells["subtype"] and not is_image(_name_in(one)) for one in table)
    is_strict = has_slides or not table[0].cells["text"]  # a slide has one caption and one subtype

    if is_strict:
        rows = one_row_a_slide(table, path, notice)
    else:
        rows = [replace(row, id=_name_in(record)) for record, row in zip(table, as_rows(table), strict=True)]
    if is_strict or request.group is not None:
        name_blanks(rows, path, notice, request.group)
    if request.for_scoring:
        rows = [replace(row, patient=named_patient(row)) for row in rows]
    return [replace(row, captions=(row.text,)) if row.text else row for row in rows]


def _name_in(record: Record) -> str:
    """Where a row has both an id and a file name, a photo goes by its file name and a slide by its id."""
    image = record.cells["image"]
    names_a_photo = is_image(image) and not image.lower().endswith((".tif", ".tiff"))
    return record.cells["id"] if record.cells["id"] and not names_a_photo else image


def _json_rows(data: Any, path: Path, notice: Notice) -> list[Row]:
    expected = 'expected COCO\'s captions ("images" and "annotations") or Karpathy\'s ("images" with "sentences")'
    if isinstance(data, dict) and data and data.keys().isdisjoint({"images", "annotations"}):
        first = json.dumps(next(iter(data))[:60])
        raise InputError(
            f"{path}: one object with keys such as {first}, and JSON that is keyed by photo is not read; "
            f'write a list of rows, as in [{{"image": {first}, "caption": "..."}}]'
        )
    try:
        if "annotations" in data:
            return list(_coco_rows(data, path, notice))
        return list(_karpathy_rows(data, path))
    except KeyError as error:
        raise InputError(f"{path}: the key {error} is missing; {expected}") from None
    except (TypeError, AttributeError):
        raise InputError(f"{path}: JSON of another shape; {expected}") from None


def _karpathy_rows(data: dict[str, Any], path: Path) -> Iterator[Row]:
    """From {"images": [{"filename", "sentences", "split", ...}]}."""
    for index, image in enumerate(data["images"]):
        where = f"{path}, images[{index}]"
        name = json_id(image["filename"], where)
        texts = [line["raw"] if "raw" in line else " ".join(line["tokens"]) for line in image["sentences"]]
        key = "" if image.get("cocoid") is None else json_id(image["cocoid"], where)
        split = clean_split(str(image.get("split") or ""), where)
        if image.get("filepath"):
            name = f"{image['filepath'].strip()}/{name}"
        yield _row(name, [clean_caption(text, where) for text in texts], key, split)


def _coco_rows(data: dict[str, Any], path: Path, notice: Notice) -> Iterator[Row]:
    """From {"annotations": [{"image_id", "caption"}], "images": [{"id", "file_name"}]}, where "images" is optional."""
    captions: dict[str, list[str]] = {}
    flagged = 0
    for index, annotation in enumerate(data["annotations"]):
        where = f"{path}, annotations[{index}]"
        key = json_id(annotation["image_id"], where)
        texts = captions.setdefault(key, [])
        if any(annotation.get(flag) in (True, "true", "True") for flag in FLAGS):
            flagged += 1
        else:
            texts.append(clean_caption(annotation.get("caption"), where))
    if flagged:
        notice(f"{path}: {flagged} captions are flagged {' or '.join(FLAGS)}, and are left out")

    names: dict[str, str] = {}
    for index, image in enumerate(data.get("images") or []):
        where = f"{path}, images[{index}]"
        key = json_id(image["id"], where)
        name = json_id(image.get("file_name", key), where)
        if names.setdefault(key, name) != name:
            raise InputError(f"{where}: id {key} stands for both {names[key]} and {name}; give each its own")
    if not names:  # the ids stand for the file names
        names = {key: key for key in captions}

    strays = [key for key in captions if key not in names]
    if strays:
        raise InputError(
            f'{path}: {len(strays)} image ids are not in "images" ({examples(strays)}); add or remove them'
        )
    for key, name in names.items():
        yield _row(name, captions.get(key, []), key)


def _token_rows(text: str, path: Path) -> Iterator[Row]:
    """From Flickr's token file, one for each line."""
    for number, line in filled_lines(text):
        where = f"{path}, line {number}"
        match = TOKEN_LINE.fullmatch(line.strip())
        if not match:
            raise InputError(f"{where}: expected name.jpg#0, a tab and a caption; mend or remove the line")
        name, caption = match.groups(default="")
        if quoted := QUOTED.fullmatch(caption):
            caption = quoted[1].replace('""', '"')
        yield _row(name.strip(), [clean_caption(caption, where)])


def _sidecar_rows(folder: Path, notice: Notice, request: Request) -> list[Row]:
    rows = [_row(name, _sidecar_captions(file)) for name, file in _sidecars(folder, request).items()]
    notice(f"{folder}: each photo's captions are read from the text file of its name")
    several = [row.id for row in rows if len(row.captions) > 1]
    if several:
        notice(f"{folder}: {len(several)} photos have several lines, each read as a caption ({examples(several)})")
    return _captioned(rows, folder, notice)


def _sidecar_captions(file: Path | None) -> list[str]:
    """One for each line."""
    if file is None or not file.read_bytes().strip():
        return []
    captions = []
    for number, line in filled_lines(read_text(file)):
        where = f"{file}, line {number}"
        if not any(map(str.isalpha, line)):
            raise InputError(f"{where}: no words in it, as in YOLO's boxes; write a caption, or add captions.csv")
        captions.append(clean_caption(line, where))
    return captions


def _row(name: str, captions: list[str], key: str = "", split: str | None = None) -> Row:
    """`key` is the photo's id in COCO."""
    number = int(key) if PLAIN_INTEGER.fullmatch(key) else None
    return Row(name, captions[0] if captions else "", split=split, captions=tuple(captions), coco_id=number)


def _one_row_each(rows: list[Row], path: Path) -> list[Row]:
    """Join the rows of each picture. Its labels are those of its first."""
    by_name = defaultdict(list)
    for row in rows:
        by_name[row.id.replace("\\", "/").removeprefix("./")].append(row)

    joined = []
    for name, own in by_name.items():
        split, *other_parts = dict.fromkeys(row.split for row in own if row.split) or [None]
        if other_parts:
            raise InputError(f"{path}: {name} is in both {split} and {other_parts[0]}; keep it in one part")
        captions = tuple(caption for row in own for caption in row.captions)
        text = captions[0] if captions else ""
        number = coco_id(os.path.basename(name)) if own[0].coco_id is None else own[0].coco_id
        joined.append(replace(own[0], id=name, text=text, captions=captions, split=split, coco_id=number))
    return joined


def _captioned(rows: list[Row], path: Path, notice: Notice) -> list[Row]:
    """The rows that have captions. The others are counted."""
    uncaptioned = [row.id for row in rows if not row.text]
    if len(uncaptioned) == len(rows):
        raise InputError(f"{path}: no captions in it; name the file that has them")
    if uncaptioned:
        notice(f"{path}: {len(uncaptioned)} photos have no caption and are left out ({examples(uncaptioned)})")
    return [row for row in rows if row.text]


def flickr_parts(folder: Path) -> dict[str, str]:
    """Photo name -> train, val or test, from Flickr's lists in a folder. Empty if it has none."""
    parts: dict[str, str] = {}
    for match in filter(None, map(FLICKR_LIST.fullmatch, listing(folder))):
        path = folder / match.string
        part = PARTS[match[1].casefold()]
        for _, line in filled_lines(read_text(path)):
            photo = line.strip()
            if parts.setdefault(photo, part) != part:
                raise InputError(f"{path}: {photo} is in the {parts[photo]} list too; keep it in one")
    return parts


def coco_id(name: str) -> int | None:
    """The integer in one of COCO's own file names."""
    match = COCO_PHOTO.fullmatch(name)
    return int(match[1]) if match else None
