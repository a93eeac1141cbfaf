"""Which caption table, if any, has a say in how a folder is read for captioning.

It is the nearest in or above the folder, if it is about that folder. Another study's table can have ids that happen to
begin these files' names, and would then merge or split patients.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .cases import CaseTable, read_captioned_cases
from .errors import INPUT_ERRORS, InputError
from .ids import Closeness, Ids
from .images import listing
from .slides import DEPTH, TABLE_NAMES, folders_below
from .sources import Found, slides_in
from .tiles import are_numbers
from .walk import CONTAINERS

MOST = 0.75  # of a table's ids must have files,
LONG_ID = 8  # unless the ids have this many characters, and cannot match by chance


@dataclass(frozen=True, eq=False)
class Table:
    """What captioning uses of one."""

    ids: Ids
    bag_of: dict[str, str]  # see cases_of
    rows_of: dict[str, list[str]]  # the reverse: a case -> the ids of its rows
    path: Path | None  # where it lies, if it was found there and not named

    @classmethod
    def of(cls, cases: CaseTable, path: Path | None = None) -> "Table":
        rows_of = defaultdict(list)
        for row, case in cases.bag_of.items():
            rows_of[case].append(row)
        return cls(Ids(cases.ids), cases.bag_of, dict(rows_of), path)


NO_TABLE = Table.of(CaseTable([], {}))


class _Below(NamedTuple):
    """All the slides that training on a table would look at."""

    by_branch: dict[tuple[str, ...], list[Found]]  # see _branch
    by_id: dict[str, list[Found]]  # those that have one


class NearbyTables:
    """Reads each table once, and judges each folder once."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self.notice = notice
        self.table_for = cache(self._table_for)
        self.table_in = cache(self._table_in)
        self.is_about = cache(self._is_about)
        self.slides_below = cache(_slides_below)

    def _table_for(self, name: str) -> Table:
        folder = Path(os.path.abspath(name))
        homes = [folder, *folder.parents][: DEPTH + 1]  # from which training would look into this folder
        table = next(filter(None, map(self.table_in, homes)), None)
        if table is None or table.path is None:
            return NO_TABLE

        # A table is about its own folder, about features/ and the like, and about the folders of its ids.
        parts = folder.relative_to(table.path.parent).parts
        branch = _branch(parts)
        if not branch or has_id(branch[-1], table.ids):
            return table

        # Any other folder must show it. Where no name has an id, the table would change nothing.
        names = [*parts, *(listing(folder) if os.access(folder, os.R_OK) else ())]
        if any(has_id(name, table.ids) for name in names) and self.is_about(table, branch):
            return table
        return NO_TABLE

    def _table_in(self, folder: Path) -> Table | None:
        for path in (folder / name for name in TABLE_NAMES):
            try:
                if os.path.isfile(path):
                    return Table.of(read_captioned_cases(path), path)
            except INPUT_ERRORS as error:
                self.notice(f"slides go by their own names, as the table near them cannot be read: {error}")
        return None

    def _is_about(self, table: Table, branch: tuple[str, ...]) -> bool:
        """Whether the slides in the folder `branch`, below the table's, are the table's own."""
        assert table.path is not None
        folder = table.path.parent.joinpath(*branch)
        below = self.slides_below(table)
        inside = set(below.by_branch.get(branch, ()))
        matched = [one for one in inside if one.match]
        if not matched:
            return False

        # They are not if the table has other files for these ids,
        doubled = []
        for one in matched:
            assert one.match
            if any(other not in inside and _doubles(other, one) for other in below.by_id[one.match.id]):
                doubled.append(one)

        # or if the names may match by chance: only some of the ids do, or only some of the files named like 1_0.jpg.
        some_ids = len(below.by_id) < MOST * len(table.ids)
        are_numbered = are_numbers([os.path.basename(one.path) for one in matched])
        some_files = are_numbered and len(matched) < MOST * len(inside)
        are_long = all(one.match and len(one.match.id) >= LONG_ID for one in matched)
        if 2 * len(doubled) < len(matched) and (are_long or not (some_ids or some_files)):
            return True
        self.notice(f"{table.path} seems to be about other slides than those in {folder}; --cases would apply it")
        return False


def has_id(name: str, ids: Ids, path: str = "") -> bool:
    with suppress(InputError):  # it has two, which is said in its turn
        return ids.match(name, path) is not None
    return True


def _branch(parts: tuple[str, ...]) -> tuple[str, ...]:
    """A path below a table, up to its first name that is not features/ or the like. Empty if it has no such name."""
    for depth, part in enumerate(parts, 1):
        if part.lower() not in CONTAINERS:
            return parts[:depth]
    return ()


def _slides_below(table: Table) -> _Below:
    assert table.path is not None
    below = _Below(defaultdict(list), defaultdict(list))
    for folder in folders_below(str(table.path.parent), table.ids, left_out=[]):
        with suppress(*INPUT_ERRORS):  # if this folder is captioned, that says what is wrong
            for slide in slides_in(folder, table.ids, "listed"):
                below.by_branch[_branch(folder.parts)].append(slide)
                if slide.match:
                    below.by_id[slide.match.id].append(slide)
    return below


def _doubles(other: Found, slide: Found) -> bool:
    """Of two slides with one id: whether the `other` would do as well. Two slides of one case are both needed."""
    if other.source.kind != slide.source.kind or other.closeness > slide.closeness:
        return False
    return other.closeness != Closeness.PART or other.source.id == slide.source.id
