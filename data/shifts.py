"""Rows of delimited text that are not what their author meant: a separator inside a cell, or a stray quote.

A row is mended where it has one reading, refused where a slip is likely, and named where one is only possible.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from .cells import examples
from .columns import Header, Record
from .errors import InputError

PUNCTUATION = ",;"  # the separators that prose has too
SENTENCE_ENDS = (".", "!", "?", "。")
DECIMAL = re.compile(r"\d,\d+ ?(?:%|[^\W\d_])")  # a measure with a decimal comma, as in 1,5 mm
LOWER_CASE_WORD = re.compile(r" [a-zß-ÿа-я-]+(?![\w-])")


def _spills(cells: list[str], header: Header) -> bool:
    """Whether there is text to the right of the last named column."""
    return len(cells) > header.width and any(cell.strip() for cell in cells[header.width :])


def _split_as_prose(raw: str, separator: str) -> list[str]:
    """The cells of a row typed without quotes: a comma that a space follows is prose, not a separator."""
    cells: list[list[str]] = []  # each in its pieces
    for piece in next(csv.reader([raw], delimiter=separator)):
        if cells and piece.startswith(" ") and piece.strip():
            cells[-1].append(piece)
        else:
            cells.append([piece])
    return [separator.join(pieces) for pieces in cells]


def _mend(record: Record, header: Header, where: str) -> list[str] | None:
    """The true cells of a row that an unquoted separator has cut into too many. None for any other row."""
    spills = _spills(record.cells, header)
    too_many = len(record.cells) > len(header.cells)
    if not spills and not too_many:
        return None

    # Read as prose, the row must fill the columns and keep its id.
    prose = _split_as_prose(record.raw, header.separator)
    fits = header.width <= len(prose) < len(record.cells) and not _spills(prose, header)
    if fits and prose[header.key].strip() == record.cells[header.key].strip():
        return prose
    if not spills:  # only empty cells at the end
        return None

    # With only an id and then a text, all that follows the first separator is the text.
    if len(header.cells) == 2 and header.columns.get("text") == 1 and '"' not in record.raw:
        return record.raw.split(header.separator, 1)
    if too_many:
        raise InputError(
            f"{where}: {len(record.cells)} cells under {header.width} columns; "
            f"put cells that hold {header.separator!r} in quotes"
        )
    return None  # under a column that has no name


def _cuts_a_decimal(left: str, right: str, separator: str) -> bool:
    return bool(DECIMAL.match(left[-1:] + separator + right))


def _id_style(cell: str) -> tuple[bool, bool, bool]:
    """Whether it has letters, digits and inner spaces. One table's ids are alike in that, and unlike prose."""
    name = cell.strip(' "')
    return any(char.isalpha() for char in name), any(char.isdigit() for char in name), " " in name


def _swallows_rows(record: Record, header: Header) -> bool:
    """Whether each line of a record would be a full row by itself, so that two stray quotes have paired up."""
    lines = [line.split(header.separator) for line in record.raw.split("\n") if line.strip()]
    if len(lines) < 2 or any(len(cells) < header.width for cells in lines):
        return False

    # In a true line break, the first comma of the next line is that of a sentence or a number.
    if header.separator in PUNCTUATION:
        for left, right, *_ in lines[1:]:
            is_spaced = right.startswith(" ") and not lines[0][1].startswith(" ")
            if is_spaced or (left.isdigit() and _cuts_a_decimal(left, right, header.separator)):
                return False
    own_style = _id_style(lines[0][header.key])
    return all(_id_style(cells[header.key]) == own_style for cells in lines[1:])


def _typed_cells(record: Record, header: Header) -> list[str]:
    """The cells with their spaces, if prose could have been cut into them. Who quotes a cell knows when to."""
    if header.separator not in PUNCTUATION:
        return []
    cells = record.raw.rstrip("\n").split(header.separator)
    return [] if any(cell.lstrip().startswith('"') for cell in cells) else cells


def _doubtful_cut(record: Record, header: Header) -> int | None:
    """The index of a cell that may be the rest of the one before it, in a row that has room for both readings."""
    cells = _typed_cells(record, header)
    filled = [cell for cell in cells[1:] if cell.strip()]
    text = header.columns.get("text")
    for index in range(1, len(cells)):
        left = cells[index - 1]
        right = cells[index]
        if index - 1 == header.key or index - 1 > max(header.columns.values()) or not left or not right.strip():
            continue
        if index - 1 == text and _cuts_a_decimal(left, right, header.separator):
            return index

        # A space after the separator is a sign of prose, unless it pads the cell, or the whole row is typed so.
        is_padding = left.endswith(" ") or right.endswith(" ") or all(cell.startswith(" ") for cell in filled)
        leaves_no_text = text is not None and index <= text and not any(cell.strip() for cell in cells[text + 1 :])
        if right.startswith(" ") and not is_padding and not leaves_no_text and not left.endswith(SENTENCE_ENDS):
            return index
    return None


def _reads_on(record: Record, cut: int, header: Header) -> bool:
    """Whether the cell at a doubtful cut is more like the rest of a sentence than like a value of its own."""
    right = _typed_cells(record, header)[cut]
    starts_in_lower_case = bool(LOWER_CASE_WORD.match(right))
    if cut - 1 == header.columns.get("text"):
        return starts_in_lower_case or " " in right.strip()
    return starts_in_lower_case and cut - 1 == header.columns.get("subtype")


def _shifted_lines(records: list[Record], header: Header, path: Path) -> list[int]:
    """The lines whose cells may have shifted right without spilling. Raises InputError if one probably has."""
    cuts = {}  # by line
    for record in records:
        cut = _doubtful_cut(record, header)
        if cut is not None:
            cuts[record.line] = cut
    if not cuts:
        return []

    # What each column holds in the rows that are beyond doubt.
    known = defaultdict(set)
    for record in records:
        if record.line not in cuts:
            for index, cell in enumerate(record.cells[: header.width]):
                known[index].add(cell.strip())

    # The same space in every row is more likely how the table was written.
    is_habit = len(records) > 1 and len(cuts) == len(records) and len(set(cuts.values())) == 1
    doubtful = [record for record in records if record.line in cuts]

    lines = []
    for record in doubtful:
        cut = cuts[record.line]
        later_cells = enumerate(record.cells[cut:], cut)
        if any(cell.strip() and cell.strip() in known[index] for index, cell in later_cells):  # so it is in its place
            continue
        if _reads_on(record, cut, header) and not is_habit:
            raise InputError(
                f"{path}, line {record.line}: {record.cells[cut][:40]!r} may be a cell, or the rest of "
                f"{record.cells[cut - 1][-40:]!r}; put quotes around the whole of that cell"
            )
        lines.append(record.line)
    return lines


def _refuse_cut_text(record: Record, header: Header, where: str) -> None:
    """Of a row that spills into columns without a name. A spreadsheet's note there comes with all of its cells."""
    cells = _typed_cells(record, header)
    if not cells or "text" not in header.columns or not cells[header.width].strip():
        return
    if len(cells) < len(header.cells) and not cells[header.columns["text"]].rstrip().endswith(SENTENCE_ENDS):
        raise InputError(
            f"{where}: {cells[header.width][:40]!r} is under a column with no name; "
            f"put cells that hold {header.separator!r} in quotes, or name the column"
        )


def true_records(records: list[Record], header: Header, path: Path, notice: Callable[[str], None]) -> list[Record]:
    """The records with their cells under the right columns."""
    result = []
    untouched = []
    mended_lines = []
    for record in records:
        where = f"{path}, line {record.line}"
        if _swallows_rows(record, header):
            last_line = record.line + record.raw.count("\n") - 1
            raise InputError(
                f"{where}: a quote opens here and takes in the rows down to line {last_line}; "
                "remove it, or put the cell on one line"
            )

        mended = _mend(record, header, where)
        if mended:
            mended_lines.append(record.line)
            result.append(record._replace(cells=mended))
            continue
        if _spills(record.cells, header):
            _refuse_cut_text(record, header, where)
        untouched.append(record)
        result.append(record)

    def report(what: str, lines: list[int]) -> None:
        if lines:
            notice(f"{path}: {len(lines)} rows {what} (lines {examples([str(line) for line in lines])})")

    shifted_lines = _shifted_lines(untouched, header, path)
    spilling_lines = [record.line for record in untouched if _spills(record.cells, header)]
    short_lines = [record.line for record in untouched if len(record.cells) < header.width]
    report(f"have an unquoted {header.separator!r}, read as text", mended_lines)
    report(f"have a {header.separator!r} that ends a cell but may be meant as text; quote it if so", shifted_lines)
    report("have cells under a column with no name, which are not read", spilling_lines)
    report("have too few cells, so their last columns are read as blank", short_lines)
    return result
