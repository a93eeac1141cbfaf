"""The shape of a table: what its columns may be called, its header and its rows."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .errors import InputError

COLUMNS = {  # each column's accepted names, best first, in lower case and without spaces or punctuation
    "id": "id slideid slide slidename wsi wsiid sampleid imageid name",
    "image": "image imagename imagefile imagepath filename file filepath path img photo",
    "text": "text caption captions report reporttext description sentence comment captionstr",
    "subtype": "subtype label class diagnosis category",
    "patient": "patient patientid caseid case subject subjectid",
    "case": "caseid case casenumber caseno accession accessionnumber accessionno accessionid",
    "split": "split set subset partition",
}
# A photo's `subject` is what it shows.
PHOTO_COLUMNS = COLUMNS | {"patient": "patient patientid caseid case subjectid"}
KEYS = ("id", "image", "case")  # the columns that can name a row, best first
NOT_ALPHANUMERIC = re.compile(r"[\W_]")


def column_key(name: str) -> str:
    """A column's name as COLUMNS spells it."""
    return NOT_ALPHANUMERIC.sub("", name.casefold())


@dataclass(frozen=True)
class Schema:
    """The columns to look for. A header must have one of KEYS, and all of `needs`."""

    names: dict[str, str]  # as in COLUMNS
    needs: tuple[str, ...]

    def find(self, header: list[str], where: str) -> dict[str, int] | None:
        """Column -> its index under the best of its names, or None if these cells are no header."""
        keys = [column_key(cell) for cell in header]
        best = {}
        for column, names in self.names.items():
            present = [name for name in names.split() if name in keys]
            if present:
                best[column] = present[0]
        if best.keys().isdisjoint(KEYS) or not all(column in best for column in self.needs):
            return None

        for name in best.values():
            if keys.count(name) > 1:
                raise InputError(f"{where}: two columns are named {name!r}; rename one")
        return {column: keys.index(name) for column, name in best.items()}


class TableRow(NamedTuple):
    """One row of any caption table."""

    where: str  # "file, line 3"
    cells: dict[str, str]  # under the schema's columns; a blank or absent cell is ""


@dataclass(frozen=True)
class Sheet:
    """A table as its file has it, in CSV or in JSON, before its cells are checked."""

    header: list[str]
    columns: dict[str, int]  # the schema's column -> its index in the header
    rows: list[TableRow]


@dataclass(frozen=True)
class Header:
    """The header of delimited text."""

    line: int
    separator: str
    cells: list[str]
    columns: dict[str, int]  # the schema's column -> the index of its cell
    key: int  # the index of the cell that names a row
    width: int  # the cells up to the last that has a name


class Record(NamedTuple):
    """A row as the csv module splits it. With a line break in quotes, it spans several lines."""

    line: int  # the first
    raw: str
    cells: list[str]
