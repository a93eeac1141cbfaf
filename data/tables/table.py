"""What a table says of each slide or photo: its `Row`, its case, and what is given when it is captioned."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..discovery.ids import Ids, composed
from ..errors import InputError
from ..images import is_image
from .cells import (
    COLUMNS,
    Columns,
    Notice,
    clean_caption,
    clean_label,
    clean_split,
    column_key,
    examples,
    fold,
    quiet,
    texts_in,
    with_line_breaks,
)
from .sheets import SEPARATORS, MissingColumn, Record, Schema, Sheet, filled_lines, read_sheet, read_text

LABELS = ("subtype", "patient", "case", "group")  # the columns whose cells rows share
NAMED = "named "  # begins the key of a column that is asked for by its own name
FILE_NAME = re.compile(r"\.(txt|text|caption|md|rtf|pdf|docx?|html?|xml|json|csv|svs|ndpi|h5|npy|pt)$", re.IGNORECASE)

RowT = TypeVar("RowT", bound="Row")


class Request(NamedTuple):
    """What a caller wants of a table."""

    columns: Columns | None = None
    group: str | None = None  # any column, which fills each row's `group`
    named: Iterable[str] = ()  # those that fill its `cells`
    for_scoring: bool = False  # it may be of slides or photos, and subtypes will do without texts
    older_run: bool = False  # see Schema


USUAL = Request()


@dataclass(frozen=True)
class Row:
    """One slide, case or photo, with what its table or annotation file says of it. What that leaves blank is None."""

    id: str
    text: str  # its caption, on one line. Empty in a table of subtypes alone
    subtype: str | None = None
    patient: str | None = None
    split: str | None = None
    case: str | None = None  # slides of one case share a report, and make one bag
    group: str | None = None  # its cell in the column that --group names, such as its site
    patient_key: str | None = None  # see patients.link_patients
    lines: str | None = field(default=None, compare=False)  # the text with its line breaks, if it has any
    cells: Mapping[str, str] = field(default_factory=dict, hash=False)  # by name: those asked for, unless blank
    captions: tuple[str, ...] = ()  # all those of a photo or a reference, which has the first as its `text`
    coco_id: int | None = None
    aliases: tuple[str, ...] = ()  # other ids that a prediction may use for it, such as those of a case's rows

    @property
    def report(self) -> str:
        """The text as it is laid out."""
        return self.lines or self.text


def in_nfc(row: RowT) -> RowT:
    """With each accented letter as one character. Text that has passed through macOS may have two."""
    return replace(
        row,
        text=composed(row.text),
        subtype=row.subtype and composed(row.subtype),
        lines=row.lines and composed(row.lines),
        cells={name: composed(cell) for name, cell in row.cells.items()},
        captions=tuple(map(composed, row.captions)),
    )


def respelled(rows: Sequence[Row], subtypes: Sequence[str]) -> list[Row]:
    """With each subtype as a model has it, where the two differ only in how they are typed."""
    known = {fold(subtype): subtype for subtype in subtypes}
    return [
        row if row.subtype in subtypes else replace(row, subtype=known.get(fold(row.subtype or ""), row.subtype))
        for row in rows
    ]


def read_slide_table(
    path: Path | str,
    notice: Notice,
    group: str | None = None,
    named: Iterable[str] = (),
    columns: Columns | None = None,
    older_run: bool = False,
) -> list[Row]:
    """One row a slide, in the file's order. The last four are as in a Request."""
    table = read_table(path, notice, Request(columns, group, named, older_run=older_run))
    rows = one_row_a_slide(table, path, notice)
    name_blanks(rows, path, notice, group)
    return rows


def read_table(
    path: Path | str, notice: Notice, request: Request = USUAL, names: dict[str, str] = COLUMNS
) -> list[Record]:
    """The records of a caption table, checked and cleaned, in the file's order: one for each caption."""
    sheet = _caption_sheet(Path(path), notice, request, names)
    keyed_by_case = "id" not in sheet.columns and "image" not in sheet.columns

    records = []
    emptied = []
    for where, cells in sheet.records:
        if keyed_by_case:
            cells["id"] = cells["case"]
        if not cells["id"] and not cells["image"]:
            raise InputError(f"{where}: the id or image name is empty; fill it in, or remove the row")
        cells["split"] = clean_split(cells["split"], where) or ""
        for column in LABELS:
            cells[column] = clean_label(cells[column])

        if "text" not in sheet.columns:
            records.append(Record(where, cells))
        elif cells["original"] and not cells["text"]:
            emptied.append(cells["id"])
        else:
            for typed in [cells["text"]] if request.older_run else texts_in(cells["text"], where):
                own = cells | {"text": clean_caption(typed, where)}
                if not typed.isprintable():  # it has a line break or a tab
                    own["lines"] = with_line_breaks(typed)
                records.append(Record(where, own))

    if not records:
        raise InputError(f"{path}: no rows under the header; add one for each caption")
    if emptied:
        notice(
            f"{path}: {len(emptied)} rows keep nothing of their original text, and are left out ({examples(emptied)})"
        )
    if not request.older_run:
        _refuse_file_names([record.cells["text"] for record in records], path, notice)
    return records


def _refuse_file_names(texts: list[str], path: Path | str, notice: Notice) -> None:
    """A few may be true captions, as on the web."""
    names = [text[-80:] for text in texts if FILE_NAME.search(text[-10:]) or is_image(text)]
    what = f"{path}: {len(names)} of {len(texts)} texts are file names ({examples(names)}), whose files are not read"
    if 2 * len(names) > len(texts):
        raise InputError(f"{what}; put the texts themselves in the table, or name their column with --columns")
    if names:
        notice(what)


def _caption_sheet(path: Path, notice: Notice, request: Request, names: dict[str, str]) -> Sheet:
    """The sheet of a caption table. It names the columns that are not used."""
    # The group's column goes by the name given. "patient" also finds patient_id, as it does in any header.
    columns = request.columns or {}
    group = column_key(request.group or "")
    names = names | _named_columns(request.named)
    names["group"] = f"{group} {column_key(columns.get(group, ''))} {COLUMNS.get(group, '')}"
    names["original"] = "original"  # in a run's findings.csv

    needs = ("text", "subtype") if request.for_scoring else ("text",)
    schema = Schema(names, needs, columns, older_run=request.older_run)
    sheet = read_sheet(read_text(path), path, schema, notice)

    named = {index: repr(cell.strip()) for index, cell in enumerate(sheet.header) if cell.strip()}
    if request.group is not None and "group" not in sheet.columns:
        raise InputError(f"{path}: no column {request.group!r} to group by; name one of {', '.join(named.values())}")
    used = [index for column, index in sheet.columns.items() if column != "original"]
    unused = [name for index, name in named.items() if index not in used]
    if unused and "text" not in sheet.columns and "text" not in columns:
        notice(f"{path}: only its subtypes are read; if {examples(unused)} has the texts, give --columns text=NAME")
    elif unused:
        notice(f"{path}: columns not used: {examples(unused)}")
    return sheet


def subtype_column(path: Path, columns: Columns | None = None) -> str | None:
    """The name that the table's header has for it."""
    sheet = _caption_sheet(path, quiet, Request(columns), COLUMNS)
    return sheet.header[sheet.columns["subtype"]].strip() if "subtype" in sheet.columns else None


def _named_columns(names: Iterable[str]) -> dict[str, str]:
    """What a schema needs to find the columns of these names, if the table has them."""
    return {NAMED + name: column_key(name) for name in names}


def _named_cells(cells: Mapping[str, str]) -> dict[str, str]:
    """A row's cells in the `_named_columns`, but for the blank ones."""
    cleaned = {key.removeprefix(NAMED): clean_label(cell) for key, cell in cells.items() if key.startswith(NAMED)}
    return {name: cell for name, cell in cleaned.items() if cell}


def as_rows(table: list[Record]) -> list[Row]:
    """A Row for each record of a table, with each label spelled one way."""
    usual = {column: usual_spellings([row.cells[column] for row in table]) for column in LABELS}
    rows = []
    for _, cells in table:
        labels: dict[str, Any] = {column: usual[column][cells[column]] for column in LABELS}
        row = Row(
            id=cells["id"] or cells["image"],
            text=cells["text"],
            split=cells["split"] or None,
            lines=cells.get("lines"),
            cells=_named_cells(cells),
            **labels,
        )
        rows.append(row)
    return rows


def usual_spellings(values: list[str]) -> dict[str, str | None]:
    """Map the ways that a value is typed to the commonest of them, and a blank to None."""
    counts = Counter(values)
    by_keyword: dict[str, str] = {}
    spellings = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        spellings[value] = by_keyword.setdefault(fold(value), value) or None
    return spellings


def one_row_a_slide(table: list[Record], path: Path | str, notice: Notice) -> list[Row]:
    """The slides of the table read from `path`. An id may come twice only if its rows agree."""
    slides: dict[str, Row] = {}
    first_seen: dict[str, str] = {}
    for (where, _), slide in zip(table, as_rows(table), strict=True):
        first = first_seen.setdefault(slide.id, where)
        if slides.setdefault(slide.id, slide) == slide:
            continue
        if where == first:
            raise InputError(f"{where}: it holds a list of texts, and a slide has one; join them, or keep one")
        raise InputError(f"{where}: id {slide.id!r} is also on {first.split(', ')[-1]}, and the rows differ; keep one")

    if len(slides) < len(table):
        notice(f"{path}: {len(table) - len(slides)} repeated rows are read once")
    return list(slides.values())


def name_blanks(rows: list[Row], path: Path | str, notice: Notice, group: str | None) -> None:
    """Say which rows lack a label that others have, or the group that was asked for."""
    for column in ("subtype", "patient", "case"):
        blank = [row.id for row in rows if getattr(row, column) is None]
        if 0 < len(blank) < len(rows):
            notice(f"{path}: {len(blank)} slides have no {column} ({examples(blank)})")

    ungrouped = [row.id for row in rows if row.group is None]
    if group is not None and ungrouped:
        notice(f"{path}: {len(ungrouped)} rows have no {group} to group by ({examples(ungrouped)})")


# Cases: the slides that share a report


@dataclass(frozen=True, eq=False)
class CaseTable:
    """What the search for slides uses of a table."""

    ids: Ids
    bag_of: dict[str, str] = field(default_factory=dict)  # see cases_of
    folder: Path | None = None  # below which its slides lie, if that is known

    @cached_property
    def ids_of(self) -> dict[str, list[str]]:
        """The reverse of `bag_of`: a case -> the ids of its rows."""
        ids = defaultdict(list)
        for id, case in self.bag_of.items():
            ids[case].append(id)
        return dict(ids)


def cases_of(rows: Sequence[Row], notice: Notice) -> dict[str, str]:
    """A row's id -> the id of its bag, for the rows that go by their case. Empty if no two rows make one bag.

    Rows make one bag if they share a case and a text, and do not disagree on the subtype or the split.
    """
    sharing = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.id):
        if row.case:
            sharing[row.case, row.text].append(row)
    disagreeing = [case for (case, _), group in sharing.items() if _disagree(group)]
    if disagreeing:
        names = examples(disagreeing)
        notice(f"the slides of {len(disagreeing)} cases differ in subtype or split, and stay apart: {names}")
    groups = [(case, group) for (case, _), group in sharing.items() if not _disagree(group)]
    if all(len(group) == 1 for _, group in groups):
        return {}

    # A bag has its case's name, unless that could mean something else.
    reports = Counter(case for case, _ in sharing)
    row_ids = {row.id for row in rows}
    bag_of = {}
    for case, group in groups:
        ids = [row.id for row in group]
        if reports[case] > 1:
            name = f"{case} with {ids[0]}" if len(ids) > 1 else ids[0]
        elif case in row_ids and case not in ids:
            name = f"case {case}"
        else:
            name = case
        bag_of.update(dict.fromkeys(ids, name))
    return bag_of


def _disagree(rows: list[Row]) -> bool:
    subtypes = {row.subtype for row in rows if row.subtype}
    splits = {row.split for row in rows if row.split}
    return len(subtypes) > 1 or len(splits) > 1


def case_row(id: str, rows: Sequence[Row]) -> Row:
    """The one row of a case. A cell that its first slide leaves blank comes from the others."""
    merged = replace(rows[0], id=id)
    for row in rows[1:]:
        blanks = {name: value for name, value in vars(row).items() if getattr(merged, name) is None}
        merged = replace(merged, cells={**row.cells, **merged.cells}, **blanks)
    return merged


def read_captioned_cases(path: Path | str, columns: Columns | None = None) -> CaseTable:
    """The ids and cases of a table that training reads."""
    rows = [in_nfc(row) for row in read_slide_table(path, quiet, columns=columns)]
    return CaseTable(Ids(row.id for row in rows), cases_of(rows, quiet))


def _case_sheet(text: str, path: Path, columns: Columns | None, named: Iterable[str] = ()) -> Sheet:
    """Of a table that may have no captions. A file's name serves there as the id, and a patient as the case."""
    names = {"text": COLUMNS["text"]} | _named_columns(named)
    chosen = dict(columns or {})
    for column, other in (("id", "image"), ("case", "patient")):
        names[column] = f"{COLUMNS[column]} {'' if other in chosen else COLUMNS[other]}"
        if chosen.get(other) and column not in chosen:
            chosen[column] = chosen.pop(other)
    schema = Schema(names, (), chosen, remedy="name them id and case in the header or, adding any case=NAME,")
    return read_sheet(text, path, schema, quiet)


def read_cases(path: Path | str, columns: Columns | None = None) -> CaseTable:
    """For --cases: a table that training reads, a list of ids, or a table of slides and their cases."""
    text = read_text(path)
    try:
        sheet = _case_sheet(text, Path(path), columns)
    except MissingColumn:
        if columns or any(separator in text for separator in SEPARATORS):
            raise
        return CaseTable(Ids(line.strip() for _, line in filled_lines(text)))  # a list with no header
    if any(row.cells["text"] for row in sheet.records):
        return read_captioned_cases(path, columns)

    # With one of the two columns, it is a list of ids.
    key = "id" if "id" in sheet.columns else "case"
    named = [row for row in sheet.records if row.cells[key]]
    if not named:
        raise InputError(f"{path}: no ids under {sheet.header[sheet.columns[key]]!r}; list the slides or cases there")

    bag_of: dict[str, str] = {}
    for where, cells in named:
        slide, case = cells["id"], cells["case"]
        if slide and case and bag_of.setdefault(slide, case) != case:
            raise InputError(f"{where}: {slide!r} is in the cases {bag_of[slide]!r} and {case!r}; keep it in one")
    return CaseTable(Ids(row.cells[key] for row in named), bag_of)


class Given:
    """What a lab knows of each slide before it is captioned, such as its organ: the values of a model's `names`.

    They come from `for_all`, which is --given and takes any spelling of a column's name, and from the `table`.
    """

    def __init__(
        self,
        names: Sequence[str],
        for_all: Mapping[str, str],
        table: Path | None = None,
        columns: Columns | None = None,
    ) -> None:
        by_key = {column_key(name): name for name in names}
        self.for_all = {}
        for name, value in for_all.items():
            if column_key(name) not in by_key:
                raise InputError(f"the model cannot be given {name!r}; it was trained with --given {','.join(names)}")
            self.for_all[by_key[column_key(name)]] = composed(clean_label(str(value)))

        self.rows: dict[str, list[dict[str, str]]] = defaultdict(list)  # by the id of a slide or a case
        if table and names:
            with suppress(MissingColumn):  # a list of ids
                for _, cells in _case_sheet(read_text(table), table, columns, names).records:
                    self.rows[cells["id"] or cells["case"]].append(_named_cells(cells))
        self.ids = Ids(self.rows)

    def of(self, name: str, slides: Sequence[str]) -> dict[str, str]:
        """For the input `name`, which is made of these slides."""
        known = dict(self.for_all)
        for match in filter(None, map(self.ids.match, slides)):
            for cells in self.rows[match.id]:
                for column, value in cells.items():
                    if fold(known.setdefault(column, composed(value))) != fold(value):
                        raise InputError(f"{name}: its {column} is given as {known[column]!r} and {value!r}; keep one")
        return known
