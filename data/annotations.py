"""What a caption file says: Karpathy's JSON, COCO's JSON, Flickr's token file, or a table in CSV or JSON.

Nothing here looks at an image; photos.py finds those. For a new format, write a reader that gives `Entry` records, and
call it from `_read_entries`.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .cells import clean_caption, clean_split, examples, read_text
from .columns import COLUMNS, PHOTO_COLUMNS, TableRow
from .errors import InputError
from .images import is_image, listing
from .json_rows import is_json, is_json_lines, json_id, parse_json, table_items
from .tables import SlideRow, as_slide_rows, name_blanks, named_columns, one_row_a_slide, read_table

COCO_PHOTO = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(000000\d{6})\.jpg", re.IGNORECASE)  # 2017's have no prefix
FLICKR_LIST = re.compile(r"flickr.*\.(train|dev|val|test)images\.txt", re.IGNORECASE)
TOKEN_LINE = re.compile(r'"?([^\t#,"]+)#\d+"?(?:[ \t]+(.*))?')  # name.jpg#0, a tab, a caption
QUOTED = re.compile(r'"((?:[^"]|"")*+)"')  # a cell as a spreadsheet saves it, with "" for a quote inside
PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,18}")  # 007 is a name, not a number
FLAGS = ("is_rejected", "is_precanned")  # VizWiz's marks for spam, and for its stock sentence on an unreadable photo


@dataclass
class Entry:
    """What an annotation file says of one picture. `name` is its path as written there."""

    name: str
    captions: list[str] = field(default_factory=list)
    split: str | None = None
    coco_id: int | None = None
    row: SlideRow | None = field(default=None, compare=False)  # its first in a table, which has its labels


def coco_id(name: str) -> int | None:
    """The integer in one of COCO's own file names."""
    match = COCO_PHOTO.fullmatch(name)
    return int(match[1]) if match else None


def _as_integer(key: str) -> int | None:
    return int(key) if PLAIN_INTEGER.fullmatch(key) else None


def _karpathy_entries(data: dict[str, Any], path: Path) -> Iterator[Entry]:
    """From {"images": [{"filename", "sentences", "split", ...}]}."""
    for index, image in enumerate(data["images"]):
        where = f"{path}, images[{index}]"
        name = json_id(image["filename"], where)
        texts = [line["raw"] if "raw" in line else " ".join(line["tokens"]) for line in image["sentences"]]
        number = None
        if image.get("cocoid") is not None:
            number = _as_integer(json_id(image["cocoid"], where))
        split = clean_split(str(image.get("split") or ""), where)
        if image.get("filepath"):
            name = f"{image['filepath'].strip()}/{name}"
        yield Entry(name, [clean_caption(text, where) for text in texts], split, number)


def _coco_entries(data: dict[str, Any], path: Path, notice: Callable[[str], None]) -> Iterator[Entry]:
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
        if key in names and names[key] != name:
            raise InputError(f"{where}: id {key} stands for both {names[key]} and {name}; give each its own")
        names[key] = name
    if not names:  # the ids stand for the file names
        names = {key: key for key in captions}

    strays = [key for key in captions if key not in names]
    if strays:
        raise InputError(
            f'{path}: {len(strays)} image ids are not in "images" ({examples(strays)}); add or remove them'
        )
    for key, name in names.items():
        yield Entry(name, captions.get(key, []), coco_id=_as_integer(key))


def _json_entries(data: Any, path: Path, notice: Callable[[str], None]) -> list[Entry]:
    expected = 'expected COCO\'s captions ("images" and "annotations") or Karpathy\'s ("images" with "sentences")'
    try:
        if "annotations" in data:
            return list(_coco_entries(data, path, notice))
        return list(_karpathy_entries(data, path))
    except KeyError as error:
        raise InputError(f"{path}: the key {error} is missing; {expected}") from None
    except (TypeError, AttributeError):
        raise InputError(f"{path}: JSON of another shape; {expected}") from None


def _token_entries(text: str, path: Path) -> Iterator[Entry]:
    """From Flickr's token file, one for each line."""
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if not line:
            continue
        where = f"{path}, line {number}"
        match = TOKEN_LINE.fullmatch(line)
        if not match:
            raise InputError(f"{where}: expected name.jpg#0, a tab and a caption; mend or remove the line")
        name, caption = match.groups(default="")
        quoted = QUOTED.fullmatch(caption)
        if quoted:
            caption = quoted[1].replace('""', '"')
        yield Entry(name.strip(), [clean_caption(caption, where)])


def _name_in(row: TableRow) -> str:
    """Where a row has both an id and a file name, a photo goes by its file name and a slide by its id."""
    image = row.cells["image"]
    names_a_photo = is_image(image) and not image.lower().endswith((".tif", ".tiff"))
    return row.cells["id"] if row.cells["id"] and not names_a_photo else image


def _table_entries(
    path: Path, notice: Callable[[str], None], group: str | None, text_optional: bool, named: Iterable[str]
) -> list[Entry]:
    """From a table of photos, one for each row, or from a table of slides, one for each slide."""
    may_be_of_slides = text_optional  # as references are
    columns = (COLUMNS if may_be_of_slides else PHOTO_COLUMNS) | named_columns(named)
    table = read_table(path, notice, group, text_optional, columns)
    has_text = bool(table[0].cells["text"])
    has_slides = any(row.cells["id"] and row.cells["subtype"] and not is_image(_name_in(row)) for row in table)
    one_row_each = has_slides or not has_text  # a slide has one caption and one subtype, so its rules are stricter

    if one_row_each:
        rows = one_row_a_slide(table, path, notice)
    else:
        rows = [replace(slide, id=_name_in(row)) for row, slide in zip(table, as_slide_rows(table), strict=True)]
    if one_row_each or group is not None:
        name_blanks(rows, path, notice, group)
    return [Entry(row.id, [row.text] if has_text else [], row.split, row=row) for row in rows]


def _read_entries(path: Path, notice: Callable[[str], None]) -> list[Entry] | None:
    """Tell a file's format from its start, and read it. A picture may have several entries. None for a table."""
    text = read_text(path)
    first_line = text.lstrip()[:1000].split("\n")[0].strip()
    if is_json_lines(text, path):
        return None
    if is_json(text, path):
        data = parse_json(text, path)
        return None if table_items(data, path) else _json_entries(data, path, notice)

    # A table's title such as "Batch#2 of May" has a token line's form, but neither its tab nor an image's name.
    if TOKEN_LINE.fullmatch(first_line) and ("\t" in first_line or is_image(first_line.split("#")[0])):
        return list(_token_entries(text, path))
    return None


def _merge(entries: list[Entry], path: Path) -> list[Entry]:
    """Join the entries of each picture into one."""
    merged: dict[str, Entry] = {}
    for entry in entries:
        name = entry.name.replace("\\", "/").removeprefix("./")
        if name not in merged:
            number = coco_id(os.path.basename(name)) if entry.coco_id is None else entry.coco_id
            merged[name] = replace(entry, name=name, captions=[], coco_id=number)
        known = merged[name]
        if known.split and entry.split and known.split != entry.split:
            raise InputError(f"{path}: {name} is in both {known.split} and {entry.split}; keep it in one part")
        known.split = known.split or entry.split
        known.captions += entry.captions
    return list(merged.values())


def flickr_parts(folder: Path | str) -> dict[str, str | None]:
    """Photo name -> train, val or test, from Flickr's lists in a folder. Empty if it has none."""
    parts: dict[str, str | None] = {}
    for name in listing(folder):
        match = FLICKR_LIST.fullmatch(name)
        if not match:
            continue
        path = Path(folder, name)
        part = clean_split(match[1], name)
        for line in read_text(path).split("\n"):
            photo = line.strip()
            if photo in parts and parts[photo] != part:
                raise InputError(f"{path}: {photo} is in the {parts[photo]} list too; keep it in one")
            if photo:
                parts[photo] = part
    return parts


def captioned(entries: list[Entry], path: Path, notice: Callable[[str], None]) -> list[Entry]:
    """The entries that have captions. The others are counted."""
    uncaptioned = [entry.name for entry in entries if not entry.captions]
    if len(uncaptioned) == len(entries):
        raise InputError(f"{path}: no captions in it; name the file that has them")
    if uncaptioned:
        notice(f"{path}: {len(uncaptioned)} photos have no caption and are left out ({examples(uncaptioned)})")
    return [entry for entry in entries if entry.captions]


def read_annotations(
    path: Path | str,
    notice: Callable[[str], None],
    group: str | None = None,
    text_optional: bool = False,
    named: Iterable[str] = (),
) -> list[Entry]:
    """One entry for each captioned picture of an annotation file, whose format is told from its content.

    `group` and `text_optional` are for tables, as in `read_table`. The columns `named` fill each row's `cells`.
    """
    path = Path(path)
    entries = _read_entries(path, notice)
    if entries is None:
        entries = _merge(_table_entries(path, notice, group, text_optional, named), path)
    elif group is not None:
        raise InputError(f"{path}: no column {group!r} to group by, as it is not a table; name a table that has one")
    else:
        entries = captioned(_merge(entries, path), path, notice)

    # Flickr keeps its split in lists beside the captions.
    if not any(entry.split for entry in entries):
        parts = flickr_parts(path.parent)
        for entry in entries:
            entry.split = parts.get(entry.name)
    return entries
