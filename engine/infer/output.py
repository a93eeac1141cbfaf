"""caption.py's output, written as it comes. A rerun into the same file does only what is missing or out of date.

Every format has one line an input, so that a rerun can read them back.

Three hidden files lie beside an output: a lock, a digest of the model and the flags, and each input's origin, which is
what its result was made from. The origins are written first, so an input that has one and no row shows that the output
is unfinished.
"""

import csv
import io
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from plaincap.data.bags import lacks
from plaincap.data.discovery.slides import Source, slides_of
from plaincap.data.errors import InputError
from plaincap.data.statements import in_one_line
from plaincap.data.tables.annotations import coco_id
from plaincap.data.tables.cells import examples
from plaincap.data.tables.predictions import CSV_COLUMNS, STATUSES, read_line
from plaincap.data.tables.sheets import DATA_FRAMES, WORKBOOKS

from ..console import emit, notice, printable, spreadsheet_text
from ..files import content_digest, digest, file_digest, locked, read_json, refuse_unwritable, size_of, write_text
from ..migrate import is_ok_in_spite_of_warnings

HASHED_WHOLE = 2**20  # bytes. A larger input is known by a sample of its bytes, and by when it was last changed

Fields = Mapping[str, Any]  # what Result.to_dict gives


class Writer(NamedTuple):
    """A format."""

    write: Callable[[Fields], str]  # one result as a line
    key: Callable[[str], str]  # an id as the format spells it
    holds_n_best: bool = False
    opening: str = ""  # of the file
    separator: str = ""  # opens every line but the first
    closing: str = ""


def _text_line(fields: Fields) -> str:
    text = in_one_line(fields.get("caption") or "") or fields.get("error", "")
    cells = [fields["id"], fields["status"], text, "; ".join(fields.get("warnings", []))]
    cells += [in_one_line(alternative["caption"]) for alternative in fields.get("n_best", [])[1:]]
    return "\t".join(map(printable, cells)).rstrip("\t")


def _jsonl_line(fields: Fields) -> str:
    return json.dumps({name: value for name, value in fields.items() if name != "image_id"})


def _csv_line(fields: Fields) -> str:
    flat = {**fields, "warnings": "; ".join(fields.get("warnings", []))}
    flat |= {name: in_one_line(flat[name]) for name in ("caption", "runner_up") if flat.get(name)}
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(_csv_cell(flat.get(column)) for column in CSV_COLUMNS)
    return line.getvalue()


def _csv_cell(value: object) -> str:
    return "" if value is None else spreadsheet_text(printable(str(value)))


def _coco_line(fields: Fields) -> str:
    """An entry of the JSON list that COCO's test server takes. A failure scores as an empty caption."""
    entry = {"image_id": fields.get("image_id", _image_id(fields["id"])), "caption": fields.get("caption", "")}
    return json.dumps(entry | {name: fields[name] for name in ("status", "warnings", "error") if name in fields})


def _image_id(name: str) -> int | str:
    """COCO's own file names become their integer ids."""
    number = coco_id(name)
    return name if number is None else number


WRITERS = {
    "text": Writer(_text_line, printable, holds_n_best=True),
    "jsonl": Writer(_jsonl_line, str, holds_n_best=True),
    "csv": Writer(_csv_line, _csv_cell, opening=",".join(CSV_COLUMNS) + "\n"),
    "coco": Writer(_coco_line, lambda name: str(_image_id(name)), opening="[\n", separator=",", closing="]\n"),
}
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


@dataclass(frozen=True)
class Origin:
    folder: str
    content: str  # a digest of its files' names, sizes and bytes
    changed: str  # a digest of their times, where `content` covers only a sample
    mpp: float | None  # the scale that it was taken to have, where its files do not say
    slides: dict[str, str] = field(default_factory=dict)  # each one's name -> a file of it; empty in format 2
    missing: list[str] = field(default_factory=list)  # the slides of its case that it lacked
    given: dict[str, str] = field(default_factory=dict)  # what the model was told of it

    @classmethod
    def of(cls, source: Source, mpp: float | None, given: dict[str, str]) -> "Origin | None":
        """None for an input that has no files."""
        files = source.files
        if not files:
            return None
        try:
            if sum(size_of(file) for file in files) <= HASHED_WHOLE:
                content = digest((os.path.basename(file), file_digest(file)) for file in files)
                changed = ""
            else:
                content = content_digest(files)
                changed = digest(os.stat(file).st_mtime_ns for file in files)
        except OSError:  # some cannot be read, so their sizes must do, and mending them counts as a change
            content = content_digest(files)
            changed = "unreadable"
        slides = {slide.id: os.path.abspath(slide.files[0]) for slide in slides_of(source) if slide.files}
        return cls(_folder_of(files[0]), content, changed, mpp, slides, list(source.missing), given)

    def lacks_slides_of(self, earlier: "Origin") -> bool:
        """Whether a result made now would leave out a slide that `earlier` had, as in another part of one case."""
        if self.content == earlier.content:
            return False
        return bool(earlier.slides.keys() - self.slides.keys() if earlier.slides else self.missing)

    def is_another_input(self, earlier: "Origin") -> bool:
        """Other content in another folder, such as a second hospital's slide of the same name."""
        return self.content != earlier.content and earlier.folder not in map(_folder_of, self.slides.values())

    @property
    def is_gone(self) -> bool:
        return bool(self.slides) and not any(os.path.lexists(file) for file in self.slides.values())

    def outdates(self, earlier: "Origin") -> bool:
        """Whether a result made from `earlier` must be made again. Moving or copying the files is no reason."""
        if self.content != earlier.content or self.missing != earlier.missing or self.given != earlier.given:
            return True
        if self.folder == earlier.folder and self.changed != earlier.changed:
            return True
        # A slide file that was given its scale last time, and none now, could only fail.
        return self.mpp is not None and self.mpp != earlier.mpp


def _folder_of(file: str) -> str:
    return os.path.realpath(os.path.dirname(file))


def settings_digest(checkpoints: Sequence[Path], decoding: dict[str, Any], layout: str) -> str:
    """Of what all results of one output share."""
    return digest([*(file_digest(path) for path in checkpoints), sorted(decoding.items()), layout])


class OutputLine(NamedTuple):
    line: str
    fields: Fields  # what `read_line` finds in it


def read_rows(path: Path, form: str) -> dict[str, OutputLine]:
    """Earlier results by id, as the format spells it, without a last line that was cut off."""
    writer = WRITERS[form]
    rows = {}
    try:
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        *lines, cut_off = text.removeprefix(writer.opening).split("\n")
        if text and text == cut_off and not _beside(path, "settings").exists():  # nothing shows this line to be ours
            raise ValueError(text)
        for line in lines:
            if line and line + "\n" != writer.closing:
                line = line.removeprefix(writer.separator)
                fields = read_line(line, form, str(path))
                if fields["status"] not in STATUSES or not ("caption" in fields or "error" in fields):
                    raise ValueError(line)
                rows[writer.key(fields["id"])] = OutputLine(line, fields)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} exists and is not our {form} output; delete it or use another --output") from error
    return rows


class Output:
    """An output: a file, or stdout. `confirm` each input that is `unrecorded`, then `begin`, then `write` results."""

    def __init__(self, path: Path | None, form: str, settings: str) -> None:
        self.path = path
        self.form = form
        self.writer = WRITERS[form]
        self.settings = settings  # a digest of the model and the flags, so that two models' results never mix
        self.file: TextIO = sys.stdout
        self.rows: dict[str, OutputLine] = {}  # of earlier runs, that still hold
        self.origins: dict[str, Origin] = {}
        self.unrecorded: set[str] = set()  # the inputs that have a row, of which nothing says what it was made from
        self.refused: dict[str, str] = {}  # id -> why, for inputs that must not replace their row
        self.count = 0  # of the lines in the file

    def reopen(self, inputs: Mapping[str, Origin | None], older_settings: str | None) -> None:
        """Read what earlier runs wrote, and take out the rows that this one will make again. Nothing is written yet."""
        assert self.path is not None
        self.rows = read_rows(self.path, self.form)
        if any(row.fields["status"] != "error" for row in self.rows.values()):
            settings = _beside(self.path, "settings")
            if settings.exists() and settings.read_text() not in (self.settings, older_settings):
                raise InputError(f"{self.path} holds results of another model or other flags; use another --output")
            self.origins = {key: Origin(**fields) for key, fields in read_json(_beside(self.path, "inputs")).items()}

        outdated = sum(self._take_in(name, origin) for name, origin in inputs.items())
        if outdated:
            notice(
                f"{outdated} inputs or their --mpp have changed since {self.path} was written, and are captioned again"
            )

        # An input that a stopped run never reached, and that has been deleted since, has failed.
        for key in sorted(self.origins.keys() - self.rows.keys() - {self.writer.key(name) for name in inputs}):
            if self.origins[key].is_gone:
                failure = {"id": key, "status": "error", "error": f"{key}: deleted before it was captioned"}
                self.rows[key] = self._row_of(failure)

    def _take_in(self, name: str, now: Origin | None) -> bool:
        """Settle what becomes of one input's row. True if it is out of date."""
        key = self.writer.key(name)
        if key in self.rows and self.rows[key].fields["status"] == "error":
            del self.rows[key]
        if now is None:  # an input that has been deleted keeps its result
            return False

        earlier = self.origins.get(key) if key in self.rows else None
        if earlier is None:
            self.origins[key] = now
            if key in self.rows:
                self.unrecorded.add(name)
            return False

        fields = self.rows[key].fields
        if now.lacks_slides_of(earlier):
            # Part of a case never replaces a result from other slides. If it brings new ones, that result is uncertain.
            if new_slides := sorted(now.slides.keys() - earlier.slides.keys()):
                self.refused[name] = (
                    f"{name}: {self.path} has a result from other slides of this case, which stays, and it lacks "
                    f"{examples(new_slides)}; give all of the case's slides in one call"
                )
                if fields["status"] == "ok":
                    warnings = [lacks(new_slides), *fields.get("warnings", [])]
                    self.rows[key] = self._row_of({**fields, "status": "uncertain", "warnings": warnings})
            return False
        if now.is_another_input(earlier):
            raise InputError(
                f"{self.path} has a result for {name!r} from {earlier.folder}, and the {name!r} in {now.folder} "
                "differs; rename one, or use another --output"
            )

        is_of_format_2 = not earlier.slides
        if now.outdates(earlier) or (is_of_format_2 and is_ok_in_spite_of_warnings(fields)):
            del self.rows[key]
            self.origins[key] = now
            return True
        self.origins[key] = replace(now, mpp=earlier.mpp)  # the row stays, at the scale that it was made with
        return False

    def confirm(self, result: Fields) -> None:
        """Hold an unrecorded row against its input's result. Another caption shows that the row is not this input's."""
        key = self.writer.key(result["id"])
        if result["status"] == "error":
            self.refused[result["id"]] = result["error"]
            del self.origins[key]
            return
        earlier = self.rows[key].fields
        now = self._row_of(result)
        if earlier["caption"] != now.fields["caption"]:
            raise InputError(
                f"{self.path} has another caption for {result['id']!r}, and no record of what it was made from; "
                "it may be another slide's or model's, so use another --output"
            )
        if earlier["status"] == "ok" and result["status"] != "ok":
            self.rows[key] = now

    def _row_of(self, fields: Fields) -> OutputLine:
        line = self.writer.write(fields)
        return OutputLine(line, read_line(line, self.form, str(self.path)))

    def begin(self) -> None:
        if self.path is None:
            emit(self.writer.opening)
            return
        # The stale rows go first, so that a kill never leaves one beside its input's new origin.
        lines = [row.line + "\n" for row in self.rows.values()]
        write_text(self.path, self.writer.opening + self.writer.separator.join(lines))
        write_text(_beside(self.path, "settings"), self.settings)
        write_text(_beside(self.path, "inputs"), json.dumps({key: vars(one) for key, one in self.origins.items()}))
        self.file = self.path.open("a", encoding="utf-8")
        self.count = len(lines)

    def has(self, name: str) -> bool:
        """Whether an earlier run has done this input."""
        return self.writer.key(name) in self.rows

    def write(self, result: Fields) -> None:
        if self.has(result["id"]):
            return
        separator = self.writer.separator if self.count else ""
        emit(separator + self.writer.write(result) + "\n", self.file)
        self.count += 1


@contextmanager
def open_results(
    path: Path | None,
    form: str,
    settings: str,
    inputs: Mapping[str, Origin | None] | None = None,
    older_settings: str | None = None,
) -> Iterator[Output]:
    """Results to a file, or to stdout. `inputs` are this run's, by id. An output of `older_settings` passes too."""
    results = Output(path, form, settings)
    with ExitStack() as stack:
        if path is not None:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a file; name one, or leave out --output to write to stdout")
            refuse_unwritable(path, "--output")
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(_beside(path, "lock"), f"{path} is in use; use another --output"))
            results.reopen(inputs or {}, older_settings)
        try:
            yield results
            emit(results.writer.closing, results.file)  # a stopped run's JSON stays open
        finally:
            if results.file is not sys.stdout:
                results.file.close()


def missing_sidecars(photos: Sequence[Source]) -> dict[str, Path]:
    """By id, the caption file to write beside each photo that has none: a.txt for a.jpg.

    Where a.jpg lies beside a.png, they get a.jpg.txt and a.png.txt. Training reads both forms.
    """
    files = {photo.id: Path(photo.files[0]) for photo in photos}
    namesakes = Counter(str(file.with_suffix("")).casefold() for file in files.values())
    missing = {}
    for name, file in files.items():
        short = file.with_suffix(".txt")
        long = file.with_name(f"{file.name}.txt")
        if not (os.path.lexists(short) or os.path.lexists(long)):
            missing[name] = short if namesakes[str(file.with_suffix("")).casefold()] == 1 else long
    return missing


def refuse_unfinished(path: Path, ids: Collection[str]) -> None:
    """`ids` are those of the output's rows. Its hardest inputs may be the very ones that stopped the run."""
    recorded = read_json(_beside(path, "inputs"))
    spelled = {writer.key(name) for writer in WRITERS.values() for name in ids} if recorded else set()
    lacking = sorted(recorded.keys() - spelled)
    if lacking:
        raise InputError(
            f"{path} is unfinished: {len(lacking)} of its inputs have no result ({examples(lacking)}); "
            "repeat the caption.py command that began it"
        )


def _beside(path: Path, suffix: str) -> Path:
    """A hidden file beside the real output, wherever a link to it may be."""
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name}.{suffix}")
