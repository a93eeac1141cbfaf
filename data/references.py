"""What scoring reads: references in any format that training reads, and predictions. Neither needs the images."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .annotations import Entry
from .caption_files import read_caption_files
from .errors import InputError
from .ids import composed
from .patients import named_patient
from .photos import photo_ids
from .tables import SlideRow, in_nfc


@dataclass(frozen=True)
class Reference:
    """The true captions of one slide or photo, and the labels that its table gives it. `==` leaves the labels aside."""

    captions: list[str]  # empty in a table of subtypes alone
    split: str | None = None
    aliases: tuple[str, ...] = ()  # other ids that a prediction may use for it
    subtype: str | None = field(default=None, compare=False)
    patient: str | None = field(default=None, compare=False)
    group: str | None = field(default=None, compare=False)
    case: str | None = field(default=None, compare=False)
    row: SlideRow | None = field(default=None, compare=False)  # its line, if the file is a table


def _as_reference(entry: Entry, aliases: tuple[str, ...]) -> Reference:
    reference = Reference([composed(text) for text in entry.captions], entry.split, aliases)
    row = entry.row
    if row is None:
        return reference
    return replace(
        reference, subtype=row.subtype, patient=named_patient(row), group=row.group, case=row.case, row=in_nfc(row)
    )


def read_references(
    path: Path | str,
    notice: Callable[[str], None] = lambda _: None,
    group: str | None = None,
    named: Iterable[str] = (),
) -> dict[str, Reference]:
    """By id: a slide's own, a photo's file name, or COCO's integer as a string, with the file name as its alias.

    `notice` hears what is left out. `group` names the column of a table that fills each reference's `group`.
    The columns that are `named` fill its row's `cells`, if the table has them.
    """
    entries = []
    for file_entries in read_caption_files(Path(path), notice, group, text_optional=True, named=named).values():
        entries += file_entries

    references: dict[str, Reference] = {}
    for entry, name in zip(entries, photo_ids(entries), strict=True):
        key = name if entry.coco_id is None else str(entry.coco_id)
        if key not in references:
            names = [name] if name == entry.name else [name, entry.name]
            aliases = tuple(alias for alias in names if alias != key)
            references[key] = _as_reference(entry, aliases)
        elif references[key].captions != _as_reference(entry, ()).captions:
            raise InputError(f"{path}: two entries have the id {key} ({os.path.basename(entry.name)}); keep one")
    return references
