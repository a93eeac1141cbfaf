"""JSON with errors that name their place, and the JSON files that are tables: one object for each row."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .cells import PARTS, clean_split, examples, fold
from .columns import COLUMNS, KEYS, Schema, Sheet, TableRow, column_key
from .errors import InputError

JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')  # a table's title line may begin with a bracket too
TWO_OBJECT_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


class Item(NamedTuple):
    """One value of a JSON list, or one line of JSON Lines."""

    where: str  # its file and place, for errors
    value: Any
    split: str | None = None  # the part whose list it is in


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """One JSON object as a dict. Python's own parser would silently keep the last value of a repeated key."""
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise InputError(f"the key {key[:40]!r} has two values in one object")
    if "raw" in result:
        result.pop("tokens", None)  # not needed, and most of the memory that Karpathy's file takes
    return result


def parse_json(text: str, path: Path | str, first_line: int = 1) -> Any:
    """JSON that starts on line `first_line` of the file at `path`, which errors name."""
    try:
        return json.loads(text, object_pairs_hook=_json_object, strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{where}: not valid JSON ({error.msg}); mend it there, or copy the file again") from None
    except RecursionError:
        raise InputError(f"{path}: JSON nested too deeply, where captions need five levels; check the file") from None
    except ValueError as error:  # a repeated key, or a number of thousands of digits
        raise InputError(f"{path}: {error}; mend the file") from None


def json_id(value: object, where: str) -> str:
    """An id as a string. Tools that went through floats write 42.0 for 42."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    if isinstance(value, bool) or not isinstance(value, str | int) or not text:
        raise InputError(f"{where}: the id or file name is {str(value)[:40]!r}; write a string or a whole number")
    return text


def is_json(text: str, path: Path) -> bool:
    """Whether a file is meant as JSON or JSON Lines, by its name or its start."""
    return path.suffix.lower() in (".json", ".jsonl") or bool(JSON_START.match(text))


def is_json_lines(text: str, path: Path) -> bool:
    """Whether the text has one object a line. For a file of one line, only its name can tell."""
    if TWO_OBJECT_LINES.match(text):
        return True
    return path.suffix.lower() == ".jsonl" and text.lstrip().startswith("{")


def line_items(text: str, path: Path) -> list[Item]:
    """The values of JSON Lines."""
    items = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            items.append(Item(f"{path}, line {number}", parse_json(line, path, number)))
    return items


def list_items(values: list[Any], path: Path) -> list[Item]:
    """The values of a file that is one JSON list."""
    return [Item(f"{path}, item {number}", value) for number, value in enumerate(values, 1)]


def table_items(data: Any, path: Path) -> list[Item]:
    """The rows of parsed JSON, or none if it is no table.

    A table is a list, as BLIP's; a list under "data", as TextCaps'; or a list for each part, as R2Gen's and HistGen's.
    """
    if isinstance(data, list):
        first = data[0] if data else None
        if isinstance(first, dict) and {"image_id", "caption"} <= first.keys() and not _names_a_file(first):
            raise InputError(f"{path}: JSON of another shape, that of COCO results; name the file of true captions")
        return list_items(data, path)
    if not isinstance(data, dict) or "images" in data or "annotations" in data:
        return []

    lists = {key: value for key, value in data.items() if isinstance(value, list)}
    if "data" in lists:
        return list_items(lists["data"], path)
    items = []
    if any(fold(key) in PARTS for key in lists):
        for key, values in lists.items():
            split = clean_split(key, str(path))
            items += [Item(f"{path}, {key}[{index}]", value, split) for index, value in enumerate(values)]
    return items


def _names_a_file(value: dict[str, Any]) -> bool:
    return any(column_key(key) in COLUMNS["image"].split() for key in value)


def _cell(value: Any, column: str, where: str) -> str:
    """A JSON value as a table would hold it. A list of several names or labels is no one name or label."""
    if isinstance(value, list):
        value = value[0] if len(value) == 1 else None
    if value is None or value == "":
        return ""
    if column in KEYS:
        return json_id(value, where)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


def _rows_of(item: Item, keys: dict[str, str], schema: Schema) -> list[TableRow]:
    """One row for each of an object's captions. `keys` has the object's key for each column."""
    cells = dict.fromkeys(schema.names, "")
    for column, key in keys.items():
        if column != "text":
            cells[column] = _cell(item.value.get(key), column, item.where)
    if item.split:
        if clean_split(cells["split"], item.where) not in (None, item.split):
            raise InputError(f"{item.where}: its split is {cells['split']!r}, unlike its list's; move it, or mend that")
        cells["split"] = item.split

    texts = item.value.get(keys.get("text"))
    if not isinstance(texts, list) or not texts:
        texts = [texts]
    return [TableRow(item.where, cells | {"text": text if isinstance(text, str) else ""}) for text in texts]


def read_json_rows(text: str, path: Path, schema: Schema, notice: Callable[[str], None]) -> Sheet | None:
    """The table in the JSON or JSON Lines of the file at `path`. None if its keys do not fit the schema."""
    items = line_items(text, path) if is_json_lines(text, path) else table_items(parse_json(text, path), path)
    if not items:
        raise InputError(
            f'{path}: no list of rows in it; write {{"train": [{{"id": ..., "report": ...}}]}}, or a CSV table. '
            "COCO's and Karpathy's files are for photos"
        )

    # The keys of all objects together are the header.
    all_keys: dict[str, None] = {}
    for item in items:
        if not isinstance(item.value, dict):
            raise InputError(f"{item.where}: JSON of another shape; each row must be an object with an id and a text")
        all_keys.update(dict.fromkeys(item.value))
    header = list(all_keys)
    columns = schema.find(header, str(path))
    if columns is None:
        if "conversations" in header:
            raise InputError(f'{path}: LLaVA\'s conversations are not read; give each entry a "caption"')
        return None
    keys = {column: header[index] for column, index in columns.items()}

    rows = []
    with_lists = []
    for item in items:
        rows += _rows_of(item, keys, schema)
        values = [item.value.get(key) for column, key in keys.items() if column != "text"]
        if any(isinstance(value, list) and len(value) > 1 for value in values):
            with_lists.append(item.where.removeprefix(f"{path}, "))
    if with_lists:
        notice(f"{path}: {len(with_lists)} rows list several files or labels, read as blank ({examples(with_lists)})")
    return Sheet(header, columns, rows)
