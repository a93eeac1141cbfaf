"""What a lab knows of each slide before it is captioned, such as its organ: from --given, or from a table's columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .cases import CASE_SCHEMA
from .cells import clean_label, fold, read_text
from .columns import Schema, column_key
from .delimited import read_delimited
from .errors import InputError
from .ids import Ids, composed
from .json_rows import is_json, read_json_rows
from .tables import named_cells, named_columns


class Given:
    """The values of a model's `columns`. Those `for_all` slides may go by any spelling of a column's name."""

    def __init__(self, columns: Sequence[str], for_all: Mapping[str, str], table: Path | None = None) -> None:
        by_key = {column_key(column): column for column in columns}
        self.for_all = {}
        for name, value in for_all.items():
            if column_key(name) not in by_key:
                raise InputError(f"the model cannot be given {name!r}; it was trained with --given {','.join(columns)}")
            self.for_all[by_key[column_key(name)]] = composed(clean_label(str(value)))

        self.rows: dict[str, list[dict[str, str]]] = defaultdict(list)  # by the id of a slide or a case
        if table and columns:
            text = read_text(table)
            read = read_json_rows if is_json(text, table) else read_delimited
            sheet = read(text, table, Schema(CASE_SCHEMA.names | named_columns(columns), needs=()), lambda _: None)
            for _, cells in sheet.rows if sheet else ():
                self.rows[cells["id"] or cells["case"]].append(named_cells(cells))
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
