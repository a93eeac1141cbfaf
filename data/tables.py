"""Caption tables, in CSV or in JSON: their rows checked and cleaned, and the slide table on top of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .cells import (
    clean_caption,
    clean_label,
    clean_split,
    examples,
    fold,
    read_text,
    with_line_breaks,
)
from .columns import COLUMNS, Schema, Sheet, TableRow, column_key
from .delimited import read_delimited
from .errors import InputError
from .ids import composed
from .json_rows import is_json, read_json_rows
from .statements import Statement, as_field, statements_in

LABELS = ("subtype", "patient", "case", "group")  # the columns whose cells rows share
NAMED = "named "  # begins the key of a column that is asked for by its own name


@dataclass(frozen=True)
class SlideRow:
    """One slide of a caption table. What the table leaves blank is None."""

    id: str
    text: str
    subtype: str | None = None
    patient: str | None = None
    split: str | None = None
    case: str | None = None  # slides of one case share a report, and make one bag
    group: str | None = None  # its cell in the column that --group names, such as its site
    patient_key: str | None = None  # see patients.link_patients
    lines: str | None = field(default=None, compare=False)  # the text with its line breaks, if it has any
    cells: Mapping[str, str] = field(default_factory=dict, hash=False)  # by name: those asked for, unless blank

    @property
    def report(self) -> str:
        """The text as it is laid out."""
        return self.lines or self.text

    def statements(self, fields: Sequence[str] = ()) -> list[Statement]:
        """Those of its text. A cell in one of the columns `fields` adds its value, or takes the place of the text's."""
        cells = {column_key(name): as_field(name, self.cells[name]) for name in fields if name in self.cells}
        statements = []
        for statement in statements_in(self.report):
            cell = cells.get(column_key(statement.field or ""))
            statements.append(statement if cell is None or cell.key == statement.key else cell)
        keys = {statement.key for statement in statements}
        return statements + [cell for cell in cells.values() if cell.key not in keys]


def in_nfc(row: SlideRow) -> SlideRow:
    """With each accented letter as one character. Text that has passed through macOS may have two."""
    subtype = row.subtype and composed(row.subtype)
    cells = {name: composed(cell) for name, cell in row.cells.items()}
    return replace(row, text=composed(row.text), subtype=subtype, lines=row.lines and composed(row.lines), cells=cells)


def named_columns(names: Iterable[str]) -> dict[str, str]:
    """What a schema needs to find the columns of these names, if the table has them."""
    return {NAMED + name: column_key(name) for name in names}


def named_cells(cells: Mapping[str, str]) -> dict[str, str]:
    """A row's cells in the `named_columns`, but for the blank ones."""
    cleaned = {key.removeprefix(NAMED): clean_label(cell) for key, cell in cells.items() if key.startswith(NAMED)}
    return {name: cell for name, cell in cleaned.items() if cell}


def _read_sheet(
    path: Path, notice: Callable[[str], None], group: str | None, text_optional: bool, columns: dict[str, str]
) -> Sheet:
    """The table as its file has it."""
    # The group's column goes by the name given. "patient" also finds patient_id, as it does in any header.
    group_key = column_key(group or "")
    names = columns | {"group": f"{group_key} {COLUMNS.get(group_key, '')}"}

    text = read_text(path)
    read = read_json_rows if is_json(text, path) else read_delimited
    sheet = read(text, path, Schema(names, needs=("text",)), notice)
    if sheet is None and text_optional:
        sheet = read(text, path, Schema(names, needs=("subtype",)), notice)
    if sheet is None:
        opening = text.lstrip()[:60].split("\n")[0].strip()
        raise InputError(
            f"{path}: no header with an id (or image) and a text (or caption) column; it starts {opening!r}. "
            "Name the columns, as in id,subtype,text or image,caption"
        )

    named = {index: repr(cell.strip()) for index, cell in enumerate(sheet.header) if cell.strip()}
    if group is not None and "group" not in sheet.columns:
        raise InputError(f"{path}: no column {group!r} to group by; name one of {', '.join(named.values())}")
    unused = [name for index, name in named.items() if index not in sheet.columns.values()]
    if unused:
        notice(f"{path}: columns not used: {examples(unused)}")
    return sheet


def read_table(
    path: Path | str,
    notice: Callable[[str], None],
    group: str | None = None,
    text_optional: bool = False,
    columns: dict[str, str] = COLUMNS,
) -> list[TableRow]:
    """The rows of a caption table, checked and cleaned, in the file's order.

    `group` names any column, whose cells come under "group". With `text_optional`, a table of subtypes alone will do.
    """
    sheet = _read_sheet(Path(path), notice, group, text_optional, columns)
    if not sheet.rows:
        raise InputError(f"{path}: no rows under the header; add one for each caption")

    keyed_by_case = "id" not in sheet.columns and "image" not in sheet.columns
    for where, cells in sheet.rows:
        if keyed_by_case:
            cells["id"] = cells["case"]
        if not cells["id"] and not cells["image"]:
            raise InputError(f"{where}: the id or image name is empty; fill it in, or remove the row")
        if "text" in sheet.columns:
            typed = cells["text"]
            cells["text"] = clean_caption(typed, where)
            if not typed.isprintable():  # it has a line break or a tab
                cells["lines"] = with_line_breaks(typed)
        cells["split"] = clean_split(cells["split"], where) or ""
        for column in LABELS:
            cells[column] = clean_label(cells[column])
    return sheet.rows


def subtype_column(path: Path) -> str | None:
    """The name that the table's header has for it."""
    sheet = _read_sheet(path, lambda _: None, None, False, COLUMNS)
    return sheet.header[sheet.columns["subtype"]].strip() if "subtype" in sheet.columns else None


def _usual_spellings(values: list[str]) -> dict[str, str | None]:
    """Map the ways that a value is typed to the commonest of them, and a blank to None."""
    counts = Counter(values)
    commonest_first = sorted(counts, key=lambda value: (-counts[value], value))
    by_keyword: dict[str, str] = {}
    spellings = {}
    for value in commonest_first:
        usual = by_keyword.setdefault(fold(value), value)
        spellings[value] = usual or None
    return spellings


def as_slide_rows(table: list[TableRow]) -> list[SlideRow]:
    """A record for each row of a table, with each label spelled one way."""
    usual = {column: _usual_spellings([row.cells[column] for row in table]) for column in LABELS}
    rows = []
    for _, cells in table:
        row = SlideRow(
            id=cells["id"] or cells["image"],
            text=cells["text"],
            subtype=usual["subtype"][cells["subtype"]],
            patient=usual["patient"][cells["patient"]],
            split=cells["split"] or None,
            case=usual["case"][cells["case"]],
            group=usual["group"][cells["group"]],
            lines=cells.get("lines"),
            cells=named_cells(cells),
        )
        rows.append(row)
    return rows


def one_row_a_slide(table: list[TableRow], path: Path | str, notice: Callable[[str], None]) -> list[SlideRow]:
    """The slides of the table read from `path`. An id may come twice only if its rows agree."""
    slides: dict[str, SlideRow] = {}
    first_seen: dict[str, str] = {}
    for (where, _), slide in zip(table, as_slide_rows(table), strict=True):
        if slide.id not in slides:
            slides[slide.id] = slide
            first_seen[slide.id] = where.rpartition(", ")[2]
        elif slide != slides[slide.id]:
            raise InputError(
                f"{where}: id {slide.id!r} is also on {first_seen[slide.id]}, and the rows differ; keep one"
            )

    if len(slides) < len(table):
        notice(f"{path}: {len(table) - len(slides)} repeated rows are read once")
    return list(slides.values())


def name_blanks(rows: list[SlideRow], path: Path | str, notice: Callable[[str], None], group: str | None) -> None:
    """Say which rows lack a label that others have, or the group that was asked for."""
    for column in ("subtype", "patient", "case"):
        blank = [row.id for row in rows if getattr(row, column) is None]
        if 0 < len(blank) < len(rows):
            notice(f"{path}: {len(blank)} slides have no {column} ({examples(blank)})")

    ungrouped = [row.id for row in rows if row.group is None]
    if group is not None and ungrouped:
        notice(f"{path}: {len(ungrouped)} rows have no {group} to group by ({examples(ungrouped)})")


def read_slide_table(
    path: Path | str, notice: Callable[[str], None], group: str | None = None, named: Iterable[str] = ()
) -> list[SlideRow]:
    """One row a slide, in the file's order. The column `group` fills its `group`, and those `named` its `cells`."""
    table = read_table(path, notice, group, columns=COLUMNS | named_columns(named))
    rows = one_row_a_slide(table, path, notice)
    name_blanks(rows, path, notice, group)
    return rows
