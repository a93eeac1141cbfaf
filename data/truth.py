r"""Whether a caption is true of a slide, by the slide's own row of the table. It is what the status `ok` promises.

>>> row = SlideRow("a", "", lines="Carcinoma.\nGrade: 2")
>>> [verdict.is_true for verdict in verdicts("Carcinoma. Necrosis.\nGrade: 3\nSide: left", row, {"grade", "side"})]
[True, False, False, None]
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .cells import fold
from .columns import column_key
from .statements import Statement, as_field, statements_in
from .tables import SlideRow


class Verdict(NamedTuple):
    field: str | None
    is_true: bool | None  # None if the row leaves the field blank


def values_of(row: SlideRow) -> list[Statement]:
    """Its fields, in its text and in its cells."""
    return [one for one in row.statements() if one.field] + [as_field(*cell) for cell in row.cells.items()]


def field_names(rows: Iterable[SlideRow]) -> set[str]:
    """As `verdicts` takes them."""
    return {column_key(one.field or "") for row in rows for one in values_of(row)}


def verdicts(caption: str, row: SlideRow, fields: Collection[str]) -> list[Verdict]:
    """One for each statement. A line counts as a sentence unless it has one of the table's `fields`."""
    values = {(column_key(one.field or ""), fold(one.value)) for one in values_of(row)}
    known = {name for name, _ in values}
    clauses = _clauses(row.subtype or "") | _clauses(row.text)
    for statement in row.statements():
        clauses |= _clauses(statement.text)

    found = []
    for statement in statements_in(caption):
        name = column_key(statement.field or "")
        if name in fields:
            found.append(Verdict(statement.field, (name, fold(statement.value)) in values if name in known else None))
        else:
            found.append(Verdict(None, _clauses(statement.text) <= clauses))
    return found


def has_nothing_false(found: Collection[Verdict]) -> bool:
    """A caption with no statement does not count."""
    return bool(found) and all(verdict.is_true is not False for verdict in found)


def _clauses(text: str) -> set[str]:
    """A caption that is written in one line has a semicolon where the report may have a line break."""
    return {fold(clause).rstrip(",") for clause in re.split("[;；]", text)} - {""}
