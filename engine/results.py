"""caption.py's output. Every format has one line an input, written as it comes, so a rerun can skip what is done."""

import csv
import io
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from .console import printable, spreadsheet_text
from .files import locked, write_text

FORMATS = ("text", "jsonl", "csv", "coco")
COLUMNS = (
    *("id", "status", "caption", "subtype", "subtype_probability", "agreement", "confidence", "runner_up"),
    *("patches_total", "patches_used", "warnings", "error"),
)
OPENING = {"csv": ",".join(COLUMNS) + "\n", "coco": "[\n"}


def render(result: dict[str, Any], form: str) -> str:
    if form == "jsonl":
        return json.dumps({key: value for key, value in result.items() if key != "image_id"})
    if form == "coco":
        return json.dumps({"image_id": result.get("image_id", result["id"]), "caption": result["caption"]})
    cells = result | {"warnings": "; ".join(result.get("warnings", []))}
    if form == "csv":
        texts = ("" if cells.get(name) is None else str(cells[name]) for name in COLUMNS)
        csv.writer(line := io.StringIO(), lineterminator="").writerow(spreadsheet_text(printable(t)) for t in texts)
        return line.getvalue()
    words = [cells["id"], cells["status"], cells.get("caption") or cells.get("error", ""), cells["warnings"]]
    return "\t".join(printable(word) for word in words if word)


def identify(line: str, form: str) -> tuple[str, str]:
    """The id, as this format spells it, and the status in a line that `render` wrote."""
    if form in ("jsonl", "coco"):
        entry = json.loads(line)
        return (entry["id"], entry["status"]) if form == "jsonl" else (str(entry["image_id"]), "ok")
    name, status, *_ = next(csv.reader([line])) if form == "csv" else line.split("\t")
    if status not in ("ok", "uncertain", "error"):
        raise ValueError(status)
    return name, status


def finished_lines(path: Path, form: str) -> dict[str, str]:
    """Earlier results by id, without failures and without a last line that was cut off."""
    try:
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        *lines, rest = text.removeprefix(OPENING.get(form, "")).split("\n")
        if form == "coco":
            lines = [line.removeprefix(",") for line in lines if line != "]"]
        if rest and not lines and text == rest and not rest.startswith('{"id"'):
            raise ValueError(rest)
        named = [(*identify(line, form), line) for line in lines if line]
    except (ValueError, KeyError, TypeError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path} exists and is not our {form} output; delete it or use another --output") from error
    return {name: line for name, status, line in named if status != "error"}


class Results:
    def __init__(self, file: TextIO, form: str, done: dict[str, str]) -> None:
        self.file, self.form, self.done, self.count = file, form, done, len(done)

    def has(self, item: dict[str, Any]) -> bool:
        """Whether an earlier run finished the input with this `id` (and `image_id`)."""
        return identify(render(item | {"status": "ok", "caption": "-"}, self.form), self.form)[0] in self.done

    def write(self, result: dict[str, Any]) -> None:
        if self.has(result) or (self.form == "coco" and result["status"] == "error"):
            return
        print("," * (self.form == "coco" and self.count > 0) + render(result, self.form), file=self.file, flush=True)
        self.count += 1


@contextmanager
def open_results(path: Path | None, form: str, settings: str) -> Iterator[Results]:
    """Results to a file or stdout. A hidden file beside it holds `settings`, so that two models' never mix."""
    with ExitStack() as stack:
        done: dict[str, str] = {}
        file = sys.stdout
        if path is None:
            print(OPENING.get(form, ""), end="")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_name(f".{path.name}.lock"), f"{path} is in use; use another --output"))
            done, note = finished_lines(path, form), path.with_name(f".{path.name}.settings")
            if done and note.exists() and note.read_text() != settings:
                raise ValueError(f"{path} holds results of another model or other flags; use another --output")
            lines = ("," * (form == "coco" and i > 0) + line + "\n" for i, line in enumerate(done.values()))
            write_text(note, settings)
            write_text(path, OPENING.get(form, "") + "".join(lines))
            file = stack.enter_context(path.open("a", encoding="utf-8"))
        try:
            yield Results(file, form, done)
        finally:
            print("]\n" * (form == "coco"), end="", file=file, flush=True)
