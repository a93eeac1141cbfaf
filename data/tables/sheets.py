"""From a file to a `Sheet`: a header and records of cells, in CSV or in JSON. table.py checks what the cells say.

CSV is read as people save and type it. A line that has two readings is an error that names it.
"""

import csv
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..images import is_image
from .cells import COLUMNS, KEYS, PARTS, Columns, Notice, as_meant, clean_split, column_key, examples, fold

MAX_BYTES = 500_000_000  # Karpathy's COCO file has 144 MB
MAX_LINES = 5_000_000
MAX_ROW = 500_000  # characters
MAX_TITLE_LINES = 50  # above the header
MAX_LISTED = 30  # columns in one message

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and the container of .xls
DATA_FRAMES = (".parquet", ".arrow", ".feather")
ARCHIVES = (".zip", ".gz", ".tar", ".tgz", ".bz2", ".xz", ".7z")

SEPARATORS = ",;\t|"
PUNCTUATION = ",;"  # the separators that prose has too
COMMENT_MARKS = ("#", "```")  # the second, around a table pasted from Markdown
DECIMAL = re.compile(r"\d,\d+(?: ?%| [^\W\d_]|x\d|(?:[cmµ]m|[km]?g|ml)\b)")  # a measure such as 1,5 mm, 1,5mm or 1,5x2
# Space at either end of a cell, the invisible kinds too. The look-behind keeps a long run of spaces from being slow.
EDGES = re.compile(r"\A[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b])[\s\ufeff\u200b]+\Z")
FORMULA_ERROR = re.compile(
    r"""
      \#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0_]+[!?]  # REF!, DIV/0! and NAME?, in any of Excel's languages
    | \#(NV|N/D|N/B|Н/Д)                    # N/A in some of them
    | \#{4,}                                # a column too narrow for its value
    | Err:\d{3}                             # LibreOffice's
    | =[A-Z][A-Z.]+\(.*\)                   # a formula that was never run
    """,
    re.VERBOSE,
)

JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')  # a table's title line may begin with a bracket too
TWO_OBJECT_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")

# The csv module's own limit on a cell is lower than ours. It is one setting for the whole process, so never lower it.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
_csv_rows = partial(csv.reader, skipinitialspace=True)


class MissingColumn(InputError):
    """A file lacks a column that is needed, or one that --columns names."""


@dataclass(frozen=True)
class Schema:
    """The columns to look for. A header must have one of KEYS, one of any `needs`, and all that --columns names."""

    names: dict[str, str]  # as in COLUMNS
    needs: tuple[str, ...]
    columns: Columns
    prefix: str = ""  # of this file's keys in `columns`
    remedy: str = "name them in the header, or"  # what an error offers before the flag
    older_run: bool = False  # a run of format 1 or 2 knows its data by a digest of the cells as they were typed

    @cached_property
    def chosen(self) -> dict[str, str]:
        """What --columns says of this file."""
        return {column: self.columns[key] for column in COLUMNS if (key := self.prefix + column) in self.columns}

    def find(self, header: list[str], where: Path | str) -> dict[str, int]:
        """Column -> its index. Empty if these cells are no header."""
        found = self._present(header)
        if self._missing(found):
            return {}

        keys = [column_key(cell) for cell in header]
        for column, index in found.items():
            name = self.chosen.get(column, "")
            is_told_apart = name.isdecimal() or (name and header.count(name) == 1)
            if keys.count(keys[index]) > 1 and not is_told_apart:
                raise InputError(f"{where}: two columns are named {keys[index]!r}; rename one")
        return found

    def _present(self, header: list[str]) -> dict[str, int]:
        """Those that --columns gives, and the others under the best of their usual names."""
        keys = [column_key(cell) for cell in header]
        given = {}
        for column, name in self.chosen.items():
            if name.isdecimal():
                if int(name) <= len(header):
                    given[column] = int(name) - 1
            elif name and name in header:
                given[column] = header.index(name)
            elif column_key(name) and column_key(name) in keys:
                given[column] = keys.index(column_key(name))

        found = dict(given)
        has_its_key = "id" in given or "image" in given
        for column, names in self.names.items():
            if column in self.chosen or (has_its_key and column in ("id", "image")):
                continue
            taken = [keys[index] for other, index in given.items() if not _may_share(other, column)]
            present = [name for name in names.split() if name in keys and name not in taken]
            if present:
                found[column] = keys.index(present[0])
        return found

    def _missing(self, found: dict[str, int]) -> list[str]:
        needed = [] if found.keys() & self.needs else list(self.needs[:1])
        needed += [column for column, name in self.chosen.items() if name]
        if {*found, *needed}.isdisjoint(KEYS):
            needed.insert(0, "id")
        return [column for column in dict.fromkeys(needed) if column not in found]

    def refusal(self, path: Path, rows: list[list[str]]) -> MissingColumn:
        """For a file that begins with these rows, none of which is a header: what it has and lacks, and the flag."""
        rows = [row for row in rows if any(row[1:])] or rows or [[]]  # without titles
        header = max(rows, key=lambda row: len(self._present(row)))
        body = rows[rows.index(header) + 1 :]
        width = min(len(row) for row in (header, *body))
        found = self._present(header)
        missing = self._missing(found)

        # The guesses are only shown. The text is looked for first, since any column could hold ids.
        guesses: dict[str, int] = {}
        for column in sorted(missing, key=lambda column: column != "text"):
            taken = [index for other, index in (found | guesses).items() if not _may_share(column, other)]
            free = [index for index in range(width) if index not in taken]
            index = _likeliest(column, self.chosen.get(column, ""), free, header, body)
            if index is not None:
                guesses[column] = index

        is_a_row = not found and any(_is_a_value(header[index], column) for column, index in guesses.items())
        flag = dict(self.columns)
        for column in missing:
            flag[self.prefix + column] = "NAME"
            if column in guesses:
                name = header[guesses[column]]
                is_named = column_key(name) and not name.isdecimal() and not is_a_row
                flag[self.prefix + column] = name if is_named else str(guesses[column] + 1)

        lacking = " nor ".join(
            f"{self.chosen[one]!r} for the {one}" if self.chosen.get(one) else f"for the {one}" for one in missing
        )
        listed = examples([repr(cell[:60]) for cell in header], MAX_LISTED)
        if is_a_row:
            listed += ", which seem to be no header"
        return MissingColumn(f"{path}: no column {lacking} among {listed}; {self.remedy} give {as_columns_flag(flag)}")


def _may_share(given: str, other: str) -> bool:
    """Whether a column that is given for one thing may serve for another too, as case_id does for the patient."""
    return other not in COLUMNS or (given in ("id", "case", "patient") and other in ("case", "patient"))


def _likeliest(column: str, typed: str, free: list[int], header: list[str], body: list[list[str]]) -> int | None:
    """Of the `free` columns: one named nearly as was `typed`, the longest for a text, or the most varied for an id."""

    def as_an_id(index: int) -> tuple[bool, bool, int]:
        cells = {row[index] for row in body}
        return any(map(is_image, cells)), bool(header[index]), len(cells)

    close = get_close_matches(typed, [header[index] for index in free], n=1) if typed else []
    if close:
        return header.index(close[0])
    if column == "text":
        return max(reversed(free), key=lambda index: sum(len(row[index].split()) for row in body), default=None)
    return max(free, key=as_an_id, default=None) if column in ("id", "image") else None


def _is_a_value(cell: str, column: str) -> bool:
    """Whether it is more like a caption, or an id, than like that column's name."""
    if column == "text":
        return len(cell.split()) > 4
    return is_image(cell) or any(map(str.isdigit, cell))


def as_columns_flag(columns: Columns) -> str:
    """As it is typed in a shell."""
    return "--columns " + shlex.quote(",".join(f"{column}={name}" for column, name in columns.items()))


class Record(NamedTuple):
    """One row as its file has it."""

    where: str  # "file, line 3"
    cells: dict[str, str]  # under the schema's columns; a blank or absent cell is ""


class Sheet(NamedTuple):
    """A table as its file has it, before its cells are checked."""

    header: list[str]
    columns: dict[str, int]  # the schema's column -> its index in the header
    records: list[Record]


def read_sheet(text: str, path: Path, schema: Schema, notice: Notice) -> Sheet:
    """The table in the text of the file at `path`. Raises MissingColumn if it has no header of this schema."""
    read = _read_json if is_json(text, path) else read_csv
    return read(text, path, schema, notice)


def read_text(path: Path | str) -> str:
    """A UTF-8 file within the size limits, with every line end as a newline."""
    path = Path(path)
    too_large = f"{path}: over the limit of {MAX_BYTES // 10**6} MB or {MAX_LINES:,} lines; use a part of it"
    if path.stat().st_size > MAX_BYTES:
        _refuse_other_format(path, b"")
        raise InputError(too_large)

    remedy = 'save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        _refuse_other_format(path, error.object)
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; {remedy}") from None
    if "\0" in text:
        _refuse_other_format(path, text.encode())
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL byte, as in UTF-16 or a binary file; remove it, or {remedy}")

    if text.count("\n") > MAX_LINES:
        raise InputError(too_large)
    if not text or text.isspace():
        raise InputError(f"{path}: the file is empty; write or copy it again")
    return text


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, after its number."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _refuse_other_format(path: Path, content: bytes) -> None:
    """Name the format of a file that is not text, if it is one that tables come in."""
    suffix = path.suffix.lower()
    if suffix in ARCHIVES:
        raise InputError(f"{path}: an archive; unpack it, and name the caption file in it") from None
    if suffix in DATA_FRAMES:
        raise InputError(f"{path}: {suffix} files are not read; save it as CSV, with images as files") from None
    if suffix in WORKBOOKS or content.startswith(WORKBOOK_STARTS):
        raise InputError(f'{path}: a spreadsheet workbook; save it as CSV ("CSV UTF-8")') from None


# CSV


@dataclass(frozen=True)
class _Header:
    """The header of delimited text."""

    line: int  # 0 in a table that has none
    separator: str
    cells: list[str]
    columns: dict[str, int]  # the schema's column -> the index of its cell

    @cached_property
    def key(self) -> int:
        """The index of the cell that names a row."""
        return next(self.columns[column] for column in KEYS if column in self.columns)

    @cached_property
    def width(self) -> int:
        """The cells up to the last that has a name."""
        return 1 + max(index for index, cell in enumerate(self.cells) if cell.strip() or index in self.columns.values())


class _Line(NamedTuple):
    """A row as the csv module splits it. With a line break in quotes, it spans several lines."""

    number: int  # of the first
    raw: str
    cells: list[str]


def read_csv(text: str, path: Path, schema: Schema, notice: Notice) -> Sheet:
    """`read_sheet` for text with any of the SEPARATORS, whose header may stand below some title lines."""
    # The two newlines end the last line, and make a quote that is left open in it span lines, so that it is noticed.
    texts = (match[0] for match in re.finditer(r".*\n", text + "\n\n"))
    opening = list(islice(texts, MAX_TITLE_LINES + 1))
    header = _read_header(path, opening, schema, notice)

    records = []
    remarks: dict[str, list[str]] = defaultdict(list)  # what to say -> of which lines
    for line in _read_lines(path, chain(opening[header.line :], texts), header):
        if _is_blank_or_comment(line) or _repeats_header(line, header):
            continue
        where = f"{path}, line {line.number}"
        cells, remark = _true_cells(line, header, where)
        records.append(Record(where, _by_column(cells, header, schema, where)))
        if remark:
            remarks[remark].append(str(line.number))

    for remark, numbers in remarks.items():
        notice(f"{path}: {len(numbers)} rows {remark} (lines {examples(numbers)})")
    return Sheet(header.cells, header.columns, records)


def _read_header(path: Path, opening: list[str], schema: Schema, notice: Notice) -> _Header:
    """The first of these lines that, with some separator, fits the schema."""
    likeliest, rows = _opening_rows(opening)

    # Where --columns gives numbers for all that is needed, any line fits. Only a usual name shows a header then.
    width = min((len(row) for row in rows if schema.find([""] * len(row), path)), default=0)
    usual = " ".join(COLUMNS.values()).split()
    if width and not any(column_key(cell) in usual for cell in rows[0]):
        notice(f"{path}: read as a table with no header, since --columns gives numbers")
        cells = [f"column {number}" for number in range(1, width + 1)]
        return _Header(0, likeliest, cells, schema.find(cells, path))

    for line, text in enumerate(opening, 1):
        for separator in likeliest if width else SEPARATORS:
            cells = next(_csv_rows([text[:MAX_ROW]], delimiter=separator), [])
            if columns := schema.find(cells, f"{path}, line {line}"):
                return _Header(line, separator, cells, columns)
    raise schema.refusal(path, rows)


def _opening_rows(opening: list[str]) -> tuple[str, list[list[str]]]:
    """With no header to go by: the likeliest separator, and the rows that it gives."""
    start = "".join(opening)[:MAX_ROW].splitlines(keepends=True)

    def split_by(separator: str) -> list[list[str]]:
        rows = _csv_rows(start, delimiter=separator)
        return [[cell.strip() for cell in row] for row in rows if any(row) and not row[0].startswith(COMMENT_MARKS)]

    def fit(separator: str) -> tuple[float, bool, int]:
        """It parts the most rows. In a tie it is one that prose lacks, or else the first in its line."""
        rows = split_by(separator) or [[""]]
        return sum(len(row) > 1 for row in rows) / len(rows), separator not in PUNCTUATION, -len(rows[-1][0])

    separator = max(SEPARATORS, key=fit)
    return separator, split_by(separator)


def _read_lines(path: Path, texts: Iterator[str], header: _Header) -> Iterator[_Line]:
    """The rows below the header."""
    number = header.line + 1
    taken: list[str] = []  # by the csv module, since the last row

    def noting_texts() -> Iterator[str]:
        for text in texts:
            if len(text) > MAX_ROW:
                raise csv.Error
            taken.append(text)
            yield text

    try:
        for cells in _csv_rows(noting_texts(), delimiter=header.separator):
            raw = "".join(taken)

            # A row of several lines has a line break in quotes, or a stray quote. Then the quotes must pair up.
            if len(taken) > 1:
                tight = re.sub(rf'" +(?=[{header.separator}\n])', '"', raw)  # spaces after a quote are forgiven
                next(_csv_rows([tight], delimiter=header.separator, strict=True))
            yield _Line(number, raw, cells)
            number += len(taken)
            taken.clear()
    except csv.Error:
        raise InputError(
            f"{path}, line {number}: a quote is never closed, or the row is over the limit of {MAX_ROW:,} characters; "
            'close the quote, and write "" for one inside a cell'
        ) from None


def _is_blank_or_comment(line: _Line) -> bool:
    filled = [cell.strip() for cell in line.cells if cell.strip()]
    if len(filled) == 1:
        return line.raw.startswith(COMMENT_MARKS) and not FORMULA_ERROR.fullmatch(filled[0])
    return not filled


def _repeats_header(line: _Line, header: _Header) -> bool:
    """Whether a row is the header again, as where two tables were joined."""
    return all(
        index < len(line.cells) and column_key(line.cells[index]) == column_key(header.cells[index])
        for index in header.columns.values()
    )


def _by_column(cells: list[str], header: _Header, schema: Schema, where: str) -> dict[str, str]:
    """A row's cells under the schema's columns, without the space around them."""
    row = dict.fromkeys(schema.names, "")
    for column, index in header.columns.items():
        if index < len(cells):
            row[column] = EDGES.sub("", cells[index])
        if FORMULA_ERROR.fullmatch(row[column]):
            raise InputError(
                f"{where}: {header.cells[index].strip()!r} holds {row[column][:40]!r}, from a formula that failed; "
                "mend that cell in the spreadsheet, and save it again"
            )
        if not schema.older_run:
            row[column] = as_meant(row[column], column)
    return row


def _true_cells(line: _Line, header: _Header, where: str) -> tuple[list[str], str | None]:
    """A row's cells under the right columns, and what to remark on it. A row that has two readings is refused."""
    separator = header.separator
    if _swallows_rows(line, header):
        last_line = line.number + line.raw.count("\n") - 1
        raise InputError(
            f"{where}: a quote opens here and takes in the rows down to line {last_line}; "
            "remove it, or put the cell on one line"
        )

    # The cells with their spaces, if the row may be prose that was typed without quotes.
    typed = line.raw.rstrip("\n").split(separator)
    if separator not in PUNCTUATION or any(cell.lstrip().startswith('"') for cell in typed):
        typed = []

    # A row with too many cells has an unquoted separator in one of them.
    spills = _spills(line.cells, header)
    too_many = len(line.cells) > len(header.cells)
    rejoined = _rejoined(line, header) if spills or too_many else None
    if rejoined:
        _refuse_cut_prose(rejoined if typed else [], header, where)
        return rejoined, f"have an unquoted {separator!r}, read as text"
    if spills and too_many:
        raise InputError(
            f"{where}: {len(line.cells)} cells under {header.width} columns; "
            f"put cells that hold {separator!r} in quotes"
        )

    # So may a row that has room for all its cells, if it was typed without quotes.
    if spills and typed and len(typed) < len(header.cells) and "text" in header.columns and typed[header.width].strip():
        raise InputError(  # a spreadsheet would have saved a note there with all of the row's cells
            f"{where}: {typed[header.width][:40]!r} is under a column with no name; "
            f"put cells that hold {separator!r} in quotes, or name the column"
        )
    _refuse_cut_prose(typed, header, where)

    if spills:
        return line.cells, "have cells under a column with no name, which are not read"
    if len(line.cells) < header.width:
        return line.cells, "have too few cells, so their last columns are read as blank"
    return line.cells, None


def _spills(cells: list[str], header: _Header) -> bool:
    """Whether there is text to the right of the last named column."""
    return len(cells) > header.width and any(cell.strip() for cell in cells[header.width :])


def _rejoined(line: _Line, header: _Header) -> list[str] | None:
    """The cells of a row that was cut into too many, if there is one way to make it fit."""
    separator = header.separator

    # A separator that a space follows is prose. Read so, the row must fill the columns and keep its id.
    cells: list[str] = []
    with suppress(csv.Error):  # a line break in quotes that a space comes before
        for piece in next(csv.reader([line.raw], delimiter=separator)):
            if cells and piece.startswith(" ") and piece.strip():
                cells[-1] += separator + piece
            else:
                cells.append(piece)
    fits = header.width <= len(cells) < len(line.cells) and not _spills(cells, header)
    if fits and cells[header.key].strip() == line.cells[header.key].strip():
        return cells

    # With only an id and then a text, all that follows the first separator is the text.
    is_id_and_text = len(header.cells) == 2 and header.columns.get("text") == 1
    if is_id_and_text and _spills(line.cells, header) and '"' not in line.raw:
        return line.raw.split(separator, 1)
    return None


def _refuse_cut_prose(cells: list[str], header: _Header, where: str) -> None:
    """Refuse a row without quotes in which a cell may be the rest of the one before it."""
    text = header.columns.get("text")
    has_spaces_throughout = all(cell.startswith(" ") for cell in cells[1:] if cell.strip())
    for index, (left, right) in enumerate(pairwise(cells)):
        # An id and a split are no prose, and a cut after the last column that is used moves nothing.
        if index in (header.key, header.columns.get("split")) or index > max(header.columns.values()):
            continue
        if not left or not right.strip():
            continue

        # Prose has a space after the separator. Spaces that only line up the columns stand elsewhere too.
        is_padding = has_spaces_throughout or left.endswith(" ") or right.endswith(" ")
        leaves_no_text = text is not None and index < text and not any(cell.strip() for cell in cells[text + 1 :])
        is_prose = right.startswith(" ") and not is_padding and not leaves_no_text
        if is_prose or (index == text and DECIMAL.match(left[-1:] + header.separator + right)):
            raise InputError(
                f"{where}: {right.strip()[:40]!r} may be a cell, or the rest of {left.strip()[-40:]!r}; "
                "put quotes around the whole of that cell"
            )


def _swallows_rows(line: _Line, header: _Header) -> bool:
    """Whether each line in quotes is a full row with an id like the first's: two stray quotes have paired up."""
    rows = [text.split(header.separator) for text in line.raw.split("\n") if text.strip()]
    if len(rows) < 2 or any(len(cells) < max(header.width, 2) for cells in rows):
        return False

    # After a true line break, the next comma is that of a sentence or a number.
    if header.separator in PUNCTUATION:
        for left, right, *_ in rows[1:]:
            is_spaced = right.startswith(" ") and not rows[0][1].startswith(" ")
            if is_spaced or (left.isdigit() and DECIMAL.match(left[-1:] + header.separator + right)):
                return False
    own_style = _id_style(rows[0][header.key])
    return all(_id_style(cells[header.key]) == own_style for cells in rows[1:])


def _id_style(cell: str) -> tuple[bool, bool, bool]:
    """Whether it has letters, digits and inner spaces. One table's ids are alike in that, and unlike prose."""
    name = cell.strip(' "')
    return any(map(str.isalpha, name)), any(map(str.isdigit, name)), " " in name


# JSON


class Item(NamedTuple):
    """One value of a JSON list, or one line of JSON Lines."""

    where: str  # its file and place, for errors
    value: Any
    split: str | None = None  # the part whose list it is in


def is_json(text: str, path: Path) -> bool:
    """Whether a file is meant as JSON or JSON Lines, by its name or its start."""
    return path.suffix.lower() in (".json", ".jsonl") or bool(JSON_START.match(text))


def is_json_lines(text: str, path: Path) -> bool:
    """Whether the text has one object a line. For a file of one line, only its name can tell."""
    return bool(TWO_OBJECT_LINES.match(text)) or (path.suffix.lower() == ".jsonl" and text.lstrip().startswith("{"))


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


def json_id(value: object, where: str) -> str:
    """An id as a string. Tools that went through floats write 42.0 for 42."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    if isinstance(value, bool) or not isinstance(value, str | int) or not text:
        raise InputError(f"{where}: the id or file name is {str(value)[:40]!r}; write a string or a whole number")
    return text


def line_items(text: str, path: Path) -> list[Item]:
    """The values of JSON Lines."""
    return [Item(f"{path}, line {number}", parse_json(line, path, number)) for number, line in filled_lines(text)]


def list_items(values: list[Any], path: Path) -> list[Item]:
    """The values of a file that is one JSON list."""
    return [Item(f"{path}, item {number}", value) for number, value in enumerate(values, 1)]


def table_items(data: Any, path: Path) -> list[Item]:
    """The rows of parsed JSON, or none if it is no table.

    A table is a list, as BLIP's; a list under "data", as TextCaps'; or a list for each part, as R2Gen's and HistGen's.
    """
    if isinstance(data, list):
        keys = set(data[0]) if data and isinstance(data[0], dict) else set()
        names_a_file = any(column_key(key) in COLUMNS["image"].split() for key in keys)
        if {"image_id", "caption"} <= keys and not names_a_file:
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


def _read_json(text: str, path: Path, schema: Schema, notice: Notice) -> Sheet:
    """`read_sheet` for JSON or JSON Lines, with one object for each row."""
    items = line_items(text, path) if is_json_lines(text, path) else table_items(parse_json(text, path), path)
    if not items:
        raise InputError(
            f'{path}: no list of rows in it; write {{"train": [{{"id": ..., "report": ...}}]}}, or a CSV table. '
            "COCO's and Karpathy's files are for photos"
        )

    for item in items:
        if not isinstance(item.value, dict):
            raise InputError(f"{item.where}: JSON of another shape; each row must be an object with an id and a text")
    header = json_header(items)
    if "conversations" in header and not schema.find(header, path):
        raise InputError(f'{path}: LLaVA\'s conversations are not read; give each entry a "caption"')
    keys = json_keys(items, path, schema)
    columns = {column: header.index(key) for column, key in keys.items()}
    text_key = keys.pop("text", None)

    records = []
    with_lists = []
    for where, row, split in items:
        cells = dict.fromkeys(schema.names, "")
        for column, key in keys.items():
            cell = _cell(row.get(key), column, where)
            cells[column] = cell if schema.older_run else as_meant(cell, column)
        if any(isinstance(value, list) and len(value) > 1 for value in map(row.get, keys.values())):
            with_lists.append(where.removeprefix(f"{path}, "))
        if split:
            if clean_split(cells["split"], where) not in (None, split):
                raise InputError(f"{where}: its split is {cells['split']!r}, unlike its list's; move it, or mend that")
            cells["split"] = split

        # One record for each of its captions.
        texts = row.get(text_key)
        for caption in texts if isinstance(texts, list) and texts else [texts]:
            records.append(Record(where, cells | {"text": caption if isinstance(caption, str) else ""}))

    if with_lists:
        notice(f"{path}: {len(with_lists)} rows list several files or labels, read as blank ({examples(with_lists)})")
    return Sheet(header, columns, records)


def json_header(items: list[Item]) -> list[str]:
    """The keys of all these objects together."""
    return list(dict.fromkeys(key for item in items for key in item.value))


def json_keys(items: list[Item], path: Path, schema: Schema) -> dict[str, str]:
    """The schema's column -> the key that these objects have for it."""
    header = json_header(items)
    columns = schema.find(header, path)
    if not columns:
        rows = [[str(item.value.get(key, "")) for key in header] for item in items[:MAX_TITLE_LINES]]
        raise schema.refusal(path, [header, *rows])
    return {column: header[index] for column, index in columns.items()}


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
