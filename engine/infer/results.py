"""The one result of captioning a slide or a photo, and its line in each of caption.py's formats.

Every format has one line an input, so that a rerun can read them back.
"""

import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from plaincap.data.errors import InputError
from plaincap.data.statements import in_one_line
from plaincap.data.tables.annotations import coco_id
from plaincap.data.tables.predictions import CSV_COLUMNS
from plaincap.data.tables.sheets import DATA_FRAMES, WORKBOOKS

from ..console import printable, spreadsheet_text

# The captions of a slide that is declined, and of one for which no statement passes.
CANNOT_ASSESS = "Cannot assess: this slide is unlike those that the model was trained on."
NO_STATEMENT = "The model can make no checked statement about this slide."

# What a model's texts are, as its checkpoint says.
CAPTIONS = "the table's captions"
FINDINGS = "the findings kept of each text, as in findings.csv"
REPORTS = "the full reports"


class TopPatch(TypedDict):
    patch: int  # its number in the bag
    score: float
    slide: NotRequired[str]  # in a case
    file: NotRequired[str]
    x: NotRequired[int]  # of its top left corner, in level-0 pixels
    y: NotRequired[int]


class Rival(TypedDict):
    """Another diagnosis than the caption's, for which a region or several votes speak."""

    finding: str  # a subtype or, for a model that has none, a caption
    score: float  # the region's, or the share of the votes
    top_patches: list[TopPatch]


class Stated(TypedDict):
    """A statement that the model has shown it can read, in slides of this diagnosis."""

    field: str | None  # in lower case; None for a sentence
    value: str
    probability: float
    stated: bool  # whether the caption has it


class Alternative(TypedDict):
    """One of the --n-best captions."""

    caption: str
    score: float  # a photo's: its log-probability with the word bonus. A slide's: its share of votes or of probability


@dataclass(frozen=True)
class Result:
    """One input's caption, with the fields of caption.py --format jsonl. Those that do not apply are None."""

    id: str
    status: str  # "ok", "uncertain" or "error"
    caption: str | None = None

    # For slides
    subtype: str | None = None  # the answer of the subtype head, a classifier beside the caption's decoder
    subtype_probability: float | None = None
    agreement: float | None = None  # the share of the votes that gave this caption
    confidence: float | None = None  # for photos too
    runner_up: str | None = None  # the caption with the next most votes
    patches_total: int | None = None
    patches_used: int | None = None
    warnings: list[str] = field(default_factory=list)  # first the reasons for "uncertain"
    probabilities: dict[str, float] | None = None  # of each subtype
    top_patches: list[TopPatch] = field(default_factory=list)  # the evidence for the caption, strongest first
    rivals: list[Rival] = field(default_factory=list)

    error: str | None = None  # why there is no caption
    n_best: list[Alternative] = field(default_factory=list)  # if they were asked for; the first is `caption`
    statements: list[Stated] = field(default_factory=list)  # from --preset whole
    assessable: bool | None = None  # False if the model declines the slide

    @classmethod
    def failure(cls, name: str, error: object) -> "Result":
        return cls(name, "error", error=str(error))

    def to_dict(self) -> dict[str, Any]:
        """The line of --format jsonl, which leaves out what does not apply."""
        if self.status == "error":
            return {"id": self.id, "status": self.status, "error": self.error}
        line = {name: value for name, value in vars(self).items() if name != "error"}
        if not self.n_best:
            del line["n_best"]
        is_photo = self.patches_total is None
        if is_photo:
            return {name: value for name, value in line.items() if value not in (None, [])}
        return line


def trained_on(about: Mapping[str, object]) -> str:
    text = f"Trained on {about['items']} from {about['data']}. For research only: not a medical device."
    if about["demo"]:
        return f"This is a demo model, which knows nothing of real tissue or photos. {text}"
    return text


# The formats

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


class TextWriter(Writer):
    def key(self, name: str) -> str:
        return printable(name)

    def write(self, fields: Fields) -> str:
        text = in_one_line(fields.get("caption") or "") or fields.get("error", "")
        cells = [fields["id"], fields["status"], text, "; ".join(fields.get("warnings", []))]
        cells += [in_one_line(alternative["caption"]) for alternative in fields.get("n_best", [])[1:]]
        return "\t".join(printable(cell) for cell in cells).rstrip("\t")


class JsonlWriter(Writer):
    def write(self, fields: Fields) -> str:
        return json.dumps({name: value for name, value in fields.items() if name != "image_id"})


class CsvWriter(Writer):
    opening = ",".join(CSV_COLUMNS) + "\n"
    holds_n_best = False

    def key(self, name: str) -> str:
        return self._cell(name)

    def write(self, fields: Fields) -> str:
        flat = {**fields, "warnings": "; ".join(fields.get("warnings", []))}
        flat |= {name: in_one_line(flat[name]) for name in ("caption", "runner_up") if flat.get(name)}
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(self._cell(flat.get(column)) for column in CSV_COLUMNS)
        return line.getvalue()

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

    def _image_id(self, name: str) -> int | str:
        number = coco_id(name)
        return name if number is None else number


WRITERS: dict[str, Writer] = {"text": TextWriter(), "jsonl": JsonlWriter(), "csv": CsvWriter(), "coco": CocoWriter()}
SUFFIXES = {".jsonl": "jsonl", ".csv": "csv", ".json": "coco"} | dict.fromkeys(["", ".txt", ".log", ".out"], "text")


def output_format(output: Path | None, asked: str | None) -> str:
    """The format that --format asks for, or else that of --output's suffix. A file's name must not promise another."""
    suffix = output.suffix.lower() if output else ""
    if suffix in WORKBOOKS + DATA_FRAMES:
        raise InputError(f"--output {output}: {suffix} files are not written; end it in .csv, which spreadsheets open")
    if asked:
        return asked
    if suffix not in SUFFIXES:
        raise InputError(
            f"--output {output}: {suffix} is not written; end it in .txt, .jsonl, .csv or .json, or give --format"
        )
    return SUFFIXES[suffix]
