"""Which slides or photos are one patient's. They stay in one part of a split, and count once towards privacy."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from .tables import SlideRow
from .words import CAPTION_WORDS, length_of

BARCODE = re.compile(r"(?<![a-z0-9])TCGA-[a-z0-9]{2}-[a-z0-9]{4}(?![a-z0-9])", re.IGNORECASE)  # a patient's part of it
SAMPLED_BYTES = 4096
SITE = "site"  # the column that names a slide's hospital, unless --group names another


class Linked(Protocol):
    """A slide or a photo, after `link_patients`."""

    @property
    def id(self) -> str: ...
    @property
    def patient_key(self) -> str | None: ...


def barcode_of(row: SlideRow) -> str | None:
    match = BARCODE.search(f"{row.id} {row.case or ''}")
    return match[0].upper() if match else None


def named_patient(row: SlideRow) -> str | None:
    """By the table's column, or else by a TCGA barcode."""
    return row.patient or barcode_of(row)


def patient_of(row: Linked) -> str:
    return row.patient_key or row.id


def site_of(row: SlideRow) -> str | None:
    return row.group or row.cells.get(SITE)


def connected(ids: Iterable[str], sets: Iterable[Sequence[str]]) -> dict[str, str]:
    """For each id, the least of the ids that a chain of these sets joins it to."""
    # Union-find: each id leads to another of its kind, and the least leads to itself.
    parent = {name: name for name in ids}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]  # shorten the way for the next search
            name = parent[name]
        return name

    for first, *others in sets:
        for other in others:
            least, greater = sorted([root(first), root(other)])
            parent[greater] = least
    return {name: root(name) for name in parent}


def sharing(keys: Mapping[str, Hashable]) -> list[list[str]]:
    """The sets of several ids that have one key. A blank key joins none."""
    by_key = defaultdict(list)
    for name, key in keys.items():
        if key:
            by_key[key].append(name)
    return [names for names in by_key.values() if len(names) > 1]


def link_patients(rows: Sequence[SlideRow], files: Mapping[str, Sequence[Sequence[str]]]) -> list[SlideRow]:
    """The rows with a `patient_key`, which those share that anything shows to be one patient's.

    `files` has, for each id, the files of each of its slides.
    """
    sets = sharing({row.id: named_patient(row) for row in rows})
    sets += sharing({row.id: barcode_of(row) for row in rows})
    sets += sharing({row.id: row.case for row in rows})
    sets += _same_bytes(files)

    # A long report is one patient's, unless the table gives it to several, as it would a template.
    by_id = {row.id: row for row in rows}
    for names in sharing({row.id: row.text for row in rows}):
        patients = {named_patient(by_id[name]) for name in names} - {None}
        if len(patients) <= 1 and length_of(by_id[names[0]].text) > CAPTION_WORDS:
            sets.append(names)

    key_of = connected(by_id, sets)
    return [replace(row, patient_key=key_of[row.id]) for row in rows]


def _same_bytes(files: Mapping[str, Sequence[Sequence[str]]]) -> list[list[str]]:
    """The sets of ids that have a copy of one slide. Only slides that agree so far are given the next, dearer test."""
    slides = [(name, own) for name, all_own in files.items() for own in all_own]
    alike = [slides]
    tests: list[Callable[[str], int | bytes]] = [os.path.getsize, _middle_bytes, _all_bytes]
    for test in tests:
        by_outcome = defaultdict(list)
        for number, group in enumerate(alike):
            for name, own in group:
                try:
                    outcome = sorted(test(file) for file in own)
                except OSError:  # reading the slide says why
                    continue
                if any(outcome):  # empty files are no copies of each other
                    by_outcome[number, tuple(outcome)].append((name, own))
        alike = [group for group in by_outcome.values() if len(group) > 1]
    return [[name for name, _ in group] for group in alike]


def _middle_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hashlib.sha256(file.read(SAMPLED_BYTES)).digest()


def _all_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def copies_in_test(rows: Sequence[Linked], split: Mapping[str, str]) -> dict[str, str]:
    """For each test item whose patient is in another part too, an id from there."""
    seen = {patient_of(row): row.id for row in rows if split[row.id] != "test"}
    return {row.id: seen[patient_of(row)] for row in rows if split[row.id] == "test" and patient_of(row) in seen}
