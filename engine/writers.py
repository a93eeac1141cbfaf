"""One small writer for each of caption.py's formats. All have one line an input, so that a rerun can read them back."""

import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plaincap.data.annotations import coco_id
from plaincap.data.cells import DATA_FRAMES, WORKBOOKS
from plaincap.data.statements import in_one_line

from .console import printable, spreadsheet_text

COLUMNS = (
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
Fields = Mapping[str, Any]  # what Result.to_dict gives


class Writer(ABC):
    opening = ""  # of the file
    closing = ""
    separator = ""  # opens every line but the first
    holds_n_best = True

    def key(self, name: str) -> str:
        """An id as this format spells it."""
        return name

    @abstractmethod
    def write(self, fields: Fields) -> str:
        """One result as a line."""

    @abstractmethod
    def read(self, line: str) -> Fields:
        """The reverse, as far as writing it again needs. Its id is a `key`. A line of another format raises."""


def _listed(warnings: str) -> list[str]:
    return [warnings] if warnings else []


class TextWriter(Writer):
    def key(self, name: str) -> str:
        return printable(name)

    def write(self, fields: Fields) -> str:
        text = in_one_line(fields.get("caption") or "") or fields.get("error", "")
        cells = [fields["id"], fields["status"], text, "; ".join(fields.get("warnings", []))]
        cells += [in_one_line(alternative["caption"]) for alternative in fields.get("n_best", [])[1:]]
        return "\t".join(printable(cell) for cell in cells).rstrip("\t")

    def read(self, line: str) -> Fields:
        name, status, *cells = line.split("\t")
        caption, warnings, *others = cells + [""] * (2 - len(cells))
        n_best = [{"caption": text} for text in (caption, *others)]
        return {"id": name, "status": status, "caption": caption, "warnings": _listed(warnings), "n_best": n_best}


class JsonlWriter(Writer):
    def write(self, fields: Fields) -> str:
        return json.dumps({name: value for name, value in fields.items() if name != "image_id"})

    def read(self, line: str) -> Fields:
        return json.loads(line)


class CsvWriter(Writer):
    opening = ",".join(COLUMNS) + "\n"
    holds_n_best = False

    def key(self, name: str) -> str:
        return self._cell(name)

    def write(self, fields: Fields) -> str:
        flat = {**fields, "warnings": "; ".join(fields.get("warnings", []))}
        flat |= {name: in_one_line(flat[name]) for name in ("caption", "runner_up") if flat.get(name)}
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(self._cell(flat.get(column)) for column in COLUMNS)
        return line.getvalue()

    def read(self, line: str) -> Fields:
        fields = dict(zip(COLUMNS, next(csv.reader([line])), strict=False))
        return {**fields, "warnings": _listed(fields.get("warnings", ""))}

    def _cell(self, value: object) -> str:
        return "" if value is None else spreadsheet_text(printable(str(value)))


class CocoWriter(Writer):
    """A JSON list for COCO's test server, where COCO's own file names become their integer ids."""

    opening = "[\n"
    closing = "]\n"
    separator = ","
    holds_n_best = False

    def key(self, name: str) -> str:
        return str(self._image_id(name))

    def write(self, fields: Fields) -> str:
        image_id = fields.get("image_id", self._image_id(fields["id"]))
        entry = {"image_id": image_id, "caption": fields.get("caption", "")}  # a failure scores as an empty caption
        return json.dumps(entry | {name: fields[name] for name in ("status", "warnings", "error") if name in fields})

    def read(self, line: str) -> Fields:
        entry = json.loads(line)
        return {"status": "ok", **entry, "id": str(entry["image_id"])}  # formats 1 and 2 have no status

    def _image_id(self, name: str) -> int | str:
        number = coco_id(name)
        return name if number is None else number


WRITERS: dict[str, Writer] = {"text": TextWriter(), "jsonl": JsonlWriter(), "csv": CsvWriter(), "coco": CocoWriter()}
SUFFIXES = {".jsonl": "jsonl", ".csv": "csv", ".json": "coco"} | dict.fromkeys(["", ".txt", ".log", ".out"], "text")


def output_format(output: Path | None, asked: str | None) -> str:
    """The format that --format asks for, or else that of --output's suffix. A file's name must not promise another."""
    suffix = output.suffix.lower() if output else ""
    if suffix in WORKBOOKS + DATA_FRAMES:
        raise ValueError(f"--output {output}: {suffix} files are not written; end it in .csv, which spreadsheets open")
    if asked:
        return asked
    if suffix not in SUFFIXES:
        raise ValueError(
            f"--output {output}: {suffix} is not written; end it in .txt, .jsonl, .csv or .json, or give --format"
        )
    return SUFFIXES[suffix]
