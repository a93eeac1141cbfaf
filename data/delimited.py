"""Delimited text as people save and type it: the header among title lines, and the rows below it."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .cells import EDGES, FORMULA_ERROR
from .columns import KEYS, Header, Record, Schema, Sheet, TableRow, column_key
from .errors import InputError
from .shifts import true_records

MAX_ROW = 500_000  # characters
MAX_TITLE_LINES = 50  # above the header
SEPARATORS = ",;\t|"
COMMENT_MARKS = ("#", "```")  # the second, around a table pasted from Markdown

# The csv module's own limit on a cell is lower than ours. It is one setting for the whole process, so never lower it.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))


def _read_header(path: Path, lines: Iterator[str], schema: Schema) -> Header | None:
    """Consume the title lines and the header: the first line that, with some separator, fits the schema."""
    for line, text in enumerate(lines, 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([text[:MAX_ROW]], delimiter=separator, skipinitialspace=True), [])
            columns = schema.find(cells, f"{path}, line {line}")
            if columns:
                key = next(columns[column] for column in KEYS if column in columns)
                last_named = max(index for index, cell in enumerate(cells) if cell.strip())
                return Header(line, separator, cells, columns, key, width=last_named + 1)
        if line > MAX_TITLE_LINES:
            break
    return None


def _check_quotes(raw: str, separator: str) -> None:
    """Raise csv.Error if a record's quotes do not pair up. Spaces after a closing quote are forgiven."""
    tight = re.sub(rf'" +(?=[{separator}\n])', '"', raw)
    next(csv.reader([tight], delimiter=separator, skipinitialspace=True, strict=True))


def _read_records(path: Path, lines: Iterator[str], header: Header) -> Iterator[Record]:
    """The records in the lines after the header."""
    line = header.line + 1
    record_lines: list[str] = []  # what the csv module has taken since the last record

    def noting_lines() -> Iterator[str]:
        for text in lines:
            if len(text) > MAX_ROW:
                raise csv.Error
            record_lines.append(text)
            yield text

    try:
        for cells in csv.reader(noting_lines(), delimiter=header.separator, skipinitialspace=True):
            raw = "".join(record_lines)
            if len(record_lines) > 1:  # a line break in quotes, or a stray quote that has swallowed the next rows
                _check_quotes(raw, header.separator)
            yield Record(line, raw, cells)
            line += len(record_lines)
            record_lines.clear()
    except csv.Error:
        raise InputError(
            f"{path}, line {line}: a quote is never closed, or the row is over the limit of {MAX_ROW:,} characters; "
            'close the quote, and write "" for one inside a cell'
        ) from None


def _is_blank_or_comment(record: Record) -> bool:
    filled = [cell.strip() for cell in record.cells if cell.strip()]
    if len(filled) == 1:
        return record.raw.startswith(COMMENT_MARKS) and not FORMULA_ERROR.fullmatch(filled[0])
    return not filled


def _repeats_header(record: Record, header: Header) -> bool:
    """As where two tables were joined."""
    if len(record.cells) <= max(header.columns.values()):
        return False
    return all(column_key(record.cells[index]) == column_key(header.cells[index]) for index in header.columns.values())


def _by_column(cells: list[str], header: Header, schema: Schema, where: str) -> dict[str, str]:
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
    return row


def read_delimited(text: str, path: Path, schema: Schema, notice: Callable[[str], None]) -> Sheet | None:
    """The table in the text of the file at `path`. None if no line near its top is a header of this schema."""
    # The two newlines end the last line, and make a quote that is left open in it span lines, so that it is noticed.
    lines = (match[0] for match in re.finditer(r".*\n", text + "\n\n"))
    header = _read_header(path, lines, schema)
    if header is None:
        return None

    records = []
    for record in _read_records(path, lines, header):
        if not _is_blank_or_comment(record) and not _repeats_header(record, header):
            records.append(record)

    rows = []
    for record in true_records(records, header, path, notice):
        where = f"{path}, line {record.line}"
        rows.append(TableRow(where, _by_column(record.cells, header, schema, where)))
    return Sheet(header.cells, header.columns, rows)
