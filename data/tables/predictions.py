"""Results as caption.py writes them, read back, and the references that they are scored against. No image is needed.

Each format is read as the object that `--format jsonl` would hold: a whole file to score it, or a line to resume it.
"""

import csv
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..discovery.ids import composed
from ..errors import InputError
from .annotations import read_caption_files
from .cells import (
    COLUMNS,
    FORMULA_GUARD,
    PREDICTED,
    PRINTED_LIST,
    Columns,
    Notice,
    clean_label,
    column_key,
    fold,
    one_line,
    quiet,
    with_line_breaks,
)
from .photos import photo_ids
from .sheets import (
    Item,
    MissingColumn,
    Schema,
    as_columns_flag,
    filled_lines,
    is_json,
    json_header,
    json_id,
    json_keys,
    line_items,
    list_items,
    parse_json,
    read_csv,
    read_text,
)
from .table import Request, Row, in_nfc, usual_spellings

STATUSES = ("ok", "uncertain", "error")
CSV_COLUMNS = (
    "id",
    "status",
    "caption",
    "subtype",
    "subtype_probability",
    "agreement",
    "confidence",
    "runner_up",
    "patches_total",
    "patches_used",
    "warnings",
    "error",
)
REMEDY = "name the predictions first, as caption.py writes them with --format coco or jsonl, or"
TEXT_START = re.compile(rf"[^\t]*\t({'|'.join(STATUSES)})(\t|$)")  # an id and a status


@dataclass(frozen=True)
class SavedResult:
    """What a model said of one slide or photo. What its file does not hold is None."""

    caption: str | None  # None if the input failed
    status: str | None = None
    subtype: str | None = None
    probabilities: dict[str, float] | None = None  # by subtype
    cross_validated: bool = False  # a fold held it out, whatever split its table gives it
    lines: str | None = field(default=None, compare=False)  # the caption with its line breaks
    is_of_a_slide: bool = field(default=False, compare=False)  # as far as the file shows


def read_results(path: Path | str, notice: Notice = quiet, columns: Columns | None = None) -> dict[str, SavedResult]:
    """The results in a file of any format, by id. An input that failed and then succeeded counts as a success."""
    predictions: dict[str, SavedResult] = {}
    for where, result, _ in _read_items(Path(path), notice, columns or {}):
        if not isinstance(result, dict) or not ("image_id" in result or "id" in result):
            raise InputError(f'{where}: expected {{"image_id": ..., "caption": ...}}; name the predictions first')
        key = json_id(result.get("image_id", result.get("id")), where)
        prediction = _as_saved_result(result, key, where)

        earlier = predictions.get(key)
        if earlier is None or earlier.caption is None:
            predictions[key] = prediction
        elif prediction.caption not in (None, earlier.caption):
            raise InputError(f"{where}: a second, different caption for {key}; keep one")

    if not predictions:
        raise InputError(f"{path}: no predictions in it; write it with caption.py --format coco or jsonl")
    return predictions


def read_line(line: str, form: str, where: str) -> dict[str, Any]:
    """One line of an output in the format `form`, with all that it takes to write that line again."""
    if form == "text":
        return _from_text(line, where)
    if form == "csv":
        try:
            cells = next(csv.reader([line]), [])
        except csv.Error as error:
            raise InputError(f"{where}: not a row of CSV ({error}); remove the line") from None
        return _from_csv(dict(zip(CSV_COLUMNS, cells, strict=False)), where)

    result = parse_json(line, where)
    key = "image_id" if form == "coco" else "id"
    if not isinstance(result, dict) or key not in result:
        raise InputError(f'{where}: expected {{"{key}": ..., "caption": ...}}; remove the line')
    if form == "coco":  # COCO's own results have no status
        return {"status": "ok", **result, "id": str(result[key])}
    return result


def _read_items(path: Path, notice: Notice, columns: Columns) -> list[Item]:
    """The results in a file. --columns may be for another tool's file, with which one of ours is compared."""
    text = read_text(path)
    try:
        return _items_in(text, path, notice, columns)
    except MissingColumn:
        with suppress(MissingColumn):
            items = _items_in(text, path, notice, {})
            if all("status" in item.value for item in items):
                notice(f"{path}: it lacks what --columns names, and is read as an output of caption.py")
                return items
        raise


def _items_in(text: str, path: Path, notice: Notice, columns: Columns) -> list[Item]:
    """The format is told from the first line."""
    ids = f"id {column_key(columns.get('id', ''))} {COLUMNS['id']} {COLUMNS['image']}"
    names = {"id": ids, "status": "status", "text": "caption", "subtype": "subtype"}
    schema = Schema(names, ("text",), columns, PREDICTED, REMEDY)

    first_line = text.lstrip().partition("\n")[0].strip()
    if TEXT_START.match(first_line):
        if schema.chosen:
            raise MissingColumn(f"{path}: the text format has no columns to name; leave out --columns")
        lines = {f"{path}, line {number}": line for number, line in filled_lines(text)}
        return [Item(where, _from_text(line, where)) for where, line in lines.items()]
    if first_line.startswith("{") and first_line.endswith(("}", "},")):
        return _with_our_keys(line_items(text, path), path, schema)
    if first_line.startswith(("[", "{")) or (is_json(text, path) and not first_line[0].isalpha()):
        data = parse_json(text, path)
        return _with_our_keys(list_items(data if isinstance(data, list) else [data], path), path, schema)

    # A spreadsheet may have saved the CSV again. Its status tells it from a table of true captions.
    sheet = read_csv(text, path, schema, notice)
    if "status" not in sheet.columns and "text" not in schema.chosen:
        flag = as_columns_flag({**columns, f"{PREDICTED}text": sheet.header[sheet.columns["text"]].strip()})
        raise MissingColumn(f"{path}: with no status column, it may hold the true captions; {REMEDY} give {flag}")
    items = []
    for where, cells in sheet.records:
        result = {"id": cells["id"], "caption": cells["text"], "subtype": cells["subtype"]}
        if "status" in sheet.columns:
            result = _from_csv(result | {"status": cells["status"]}, where)
        items.append(Item(where, result))
    return items


def _with_our_keys(items: list[Item], path: Path, schema: Schema) -> list[Item]:
    """Another tool's JSON objects, with the keys that ours have."""
    if not items or not all(isinstance(item.value, dict) for item in items):
        return items
    header = set(json_header(items))
    needs_no_other_text = "caption" in header or all(item.value.get("status") == "error" for item in items)
    if header & {"id", "image_id"} and needs_no_other_text and not schema.chosen:
        return items

    # The text may be named as in the references, but not beside another: it may then be the true one.
    if len(header) == 2:
        names = f"{column_key(schema.columns.get('text', ''))} {COLUMNS['text']}"
        schema = replace(schema, names=schema.names | {"text": names})
    keys = json_keys(items, path, schema)
    if "image_id" in header and "id" not in schema.chosen:  # COCO's "id" numbers the captions
        keys["id"] = "image_id"
    ours = {"image_id": keys["id"], "caption": keys["text"], "subtype": keys.get("subtype")}
    return [Item(where, value | {key: value.get(theirs) for key, theirs in ours.items()}) for where, value, _ in items]


def _from_text(line: str, where: str) -> dict[str, Any]:
    """An id, a status, a caption, the warnings and the other --n-best captions, between tabs."""
    if not TEXT_START.match(line):
        raise InputError(f"{where}: expected an id, a status and a caption between tabs; remove the line")
    name, status, *cells = line.split("\t")
    caption, warnings, *others = cells + [""] * (2 - len(cells))
    n_best = [{"caption": text} for text in (caption, *others)]
    return {"id": name, "status": status, "caption": caption, "warnings": _listed(warnings), "n_best": n_best}


def _from_csv(cells: dict[str, str], where: str) -> dict[str, Any]:
    cells = {column: FORMULA_GUARD.sub("", cell) for column, cell in cells.items()}
    status = cells.get("status", "")
    if fold(status) not in STATUSES:
        raise InputError(f"{where}: unknown status {status[:40]!r}; write one of {', '.join(STATUSES)}")
    return {**cells, "status": fold(status), "warnings": _listed(cells.get("warnings", ""))}


def _listed(warnings: str) -> list[str]:
    """Text and CSV hold all of a result's warnings in one cell."""
    return [warnings] if warnings else []


def _as_saved_result(result: dict[str, Any], key: str, where: str) -> SavedResult:
    status = result.get("status")
    if status == "error":
        return SavedResult(None, status)

    caption = result.get("caption")
    if not isinstance(caption, str):
        raise InputError(f'{where}: "caption" is missing or not a string; give {key} one caption')
    if caption.startswith("[") and PRINTED_LIST.fullmatch(caption):
        raise InputError(f"{where}: the caption is a printed list; give {key} one caption, as plain text")
    subtype = "" if result.get("subtype") is None else clean_label(str(result["subtype"]))
    return SavedResult(
        caption=composed(one_line(caption, where)),  # unlike a reference, it may be empty: a model can say nothing
        status=status if isinstance(status, str) else None,
        subtype=subtype or None,
        probabilities=_probabilities(result.get("probabilities"), where),
        cross_validated="fold" in result,
        lines=composed(with_line_breaks(caption)),
        is_of_a_slide="assessable" in result or bool(subtype),
    )


def _probabilities(value: Any, where: str) -> dict[str, float] | None:
    if not isinstance(value, dict):  # other tools keep other things under that key
        return None
    for subtype, probability in value.items():
        if not isinstance(probability, int | float) or not 0 <= probability <= 1:
            raise InputError(f"{where}: the probability of {subtype!r} is {str(probability)[:40]}; write 0 to 1")
    return {subtype: float(probability) for subtype, probability in value.items()}


def read_references(
    path: Path | str,
    notice: Notice = quiet,
    group: str | None = None,
    named: Iterable[str] = (),
    columns: Columns | None = None,
) -> dict[str, Row]:
    """The true captions and labels, from any format that training reads.

    The key is a slide's id, a photo's file name, or COCO's integer as a string, with the file name as its alias.
    The last three are as in a Request.
    """
    by_file = read_caption_files(Path(path), notice, Request(columns, group, named, for_scoring=True))
    rows = [in_nfc(row) for own in by_file.values() for row in own]
    subtypes = usual_spellings([row.subtype or "" for row in rows])  # each part's file may have its own

    references: dict[str, Row] = {}
    for row, name in zip(rows, photo_ids(rows), strict=True):
        key = name if row.coco_id is None else str(row.coco_id)
        if key not in references:
            aliases = tuple(alias for alias in dict.fromkeys([name, row.id]) if alias != key)
            references[key] = replace(row, id=key, aliases=aliases, subtype=subtypes[row.subtype or ""])
        elif references[key].captions != row.captions:
            raise InputError(f"{path}: two entries have the id {key} ({os.path.basename(row.id)}); keep one")
    return references
