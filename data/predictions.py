"""A model's results, read back for scoring: COCO's list, or any format that caption.py writes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .cells import clean_label, fold, one_line, read_text, with_line_breaks
from .columns import Schema
from .delimited import read_delimited
from .errors import InputError
from .ids import composed
from .json_rows import Item, json_id, line_items, list_items, parse_json

STATUSES = ("ok", "uncertain", "error")
CSV_SCHEMA = Schema(  # the status tells results from a table of true captions
    names={"id": "id", "status": "status", "text": "caption", "subtype": "subtype"}, needs=("status", "text")
)
# An id, a status and a caption, and then any warnings and the other --n-best captions.
TEXT_LINE = re.compile(rf"([^\t]+)\t({'|'.join(STATUSES)})(?:\t([^\t]*)(?:\t.*)?)?")
FORMULA_GUARD = re.compile(r"^'(?=\s*[=+@-])")  # the apostrophe that keeps a spreadsheet from running a cell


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


def _text_items(lines: dict[int, str], path: Path) -> list[Item]:
    """From --format text."""
    items = []
    for number, line in lines.items():
        where = f"{path}, line {number}"
        match = TEXT_LINE.fullmatch(line)
        if not match:
            raise InputError(f"{where}: expected an id, a status and a caption between tabs; remove the line")
        name, status, caption = match.groups(default="")
        items.append(Item(where, {"id": name, "status": status, "caption": caption}))
    return items


def _csv_items(text: str, path: Path, notice: Callable[[str], None]) -> list[Item]:
    """From --format csv, also after a spreadsheet has saved it again."""
    sheet = read_delimited(text, path, CSV_SCHEMA, notice)
    if sheet is None:
        raise InputError(
            f"{path}: not JSON, nor a table with id, status and caption; name the predictions first, "
            "as caption.py writes them, such as with --format coco or jsonl"
        )

    items = []
    for where, row in sheet.rows:
        cells = {column: FORMULA_GUARD.sub("", cell) for column, cell in row.items()}
        status = fold(cells["status"])
        if status not in STATUSES:
            raise InputError(f"{where}: unknown status {cells['status'][:40]!r}; write one of {', '.join(STATUSES)}")
        items.append(Item(where, cells | {"status": status, "caption": cells["text"]}))
    return items


def _read_items(path: Path, notice: Callable[[str], None]) -> list[Item]:
    """Tell the file's format from its first line, and read each result as the object that jsonl would hold."""
    text = read_text(path)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    first_line = lines[min(lines)].strip()
    if TEXT_LINE.fullmatch(first_line):
        return _text_items(lines, path)
    if first_line.startswith("["):
        return list_items(parse_json(text, path), path)
    if first_line.startswith("{") and first_line.endswith(("}", "},")):
        return line_items(text, path)
    return _csv_items(text, path, notice)


def _probabilities(value: Any, where: str) -> dict[str, float] | None:
    if not isinstance(value, dict):  # other tools keep other things under that key
        return None
    for subtype, probability in value.items():
        if not isinstance(probability, int | float) or not 0 <= probability <= 1:
            raise InputError(f"{where}: the probability of {subtype!r} is {str(probability)[:40]}; write 0 to 1")
    return {subtype: float(probability) for subtype, probability in value.items()}


def _as_saved_result(result: dict[str, Any], key: str, where: str) -> SavedResult:
    status = result.get("status")
    if status == "error":
        return SavedResult(None, status)

    caption = result.get("caption")
    if not isinstance(caption, str):
        raise InputError(f'{where}: "caption" is missing or not a string; give {key} one caption')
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


def read_results(path: Path | str, notice: Callable[[str], None] = lambda _: None) -> dict[str, SavedResult]:
    """By id. An input that failed and then succeeded counts as a success."""
    predictions: dict[str, SavedResult] = {}
    for where, result, _ in _read_items(Path(path), notice):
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


def read_predictions(path: Path | str) -> dict[str, str | None]:
    """id -> caption. An input that failed, and never succeeded, has None."""
    return {key: prediction.caption for key, prediction in read_results(path).items()}
