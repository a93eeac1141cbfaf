"""Which slides or photos are one patient's, and what enough patients share for a model to learn it.

A patient stays in one part of a split. A model may learn the statements that several patients share, or whose every
word they do:

>>> rows = [Row("a", "Seen by Okafor. A polyp."), Row("b", "A polyp. Seen in May.")]
>>> shared = SharedWords(rows, least=2)
>>> [shared.sentences_of(row.text) for row in rows]
['A polyp.', 'A polyp.']
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from .statements import (
    CAPTION_WORDS,
    CJK,
    Key,
    Statement,
    keeping,
    length_of,
    looks_like_an_identifier,
    statements_of,
    words_in,
)
from .tables.table import Row, RowT
from .vocab import pieces

BARCODE = re.compile(r"(?<![a-z0-9])TCGA-[a-z0-9]{2}-[a-z0-9]{4}(?![a-z0-9])", re.IGNORECASE)  # a patient's part of it
SAMPLED_BYTES = 4096  # of a file, which are compared before all of it is
SITE = "site"  # the column that names a slide's hospital, unless --group names another

MIN_PATIENTS = 5  # who must share a word. A table too small for that asks for an eighth of its own, and at least 2
CJK_PAIR = re.compile(f"(?=([{CJK}]{{2}}))")


def link_patients(rows: Sequence[RowT], files: Mapping[str, Sequence[Sequence[str]]]) -> list[RowT]:
    """The rows with a `patient_key`, which those share that anything shows to be one patient's.

    `files` has, for each id, the files of each of its slides.
    """
    sets = sharing({row.id: named_patient(row) for row in rows})
    sets += sharing({row.id: _barcode_of(row) for row in rows})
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


def patient_of(row: Row) -> str:
    """What the rows of one patient share, after `link_patients`."""
    return row.patient_key or row.id


def named_patient(row: Row) -> str | None:
    """A row's patient by the table's column, or else by a TCGA barcode."""
    return row.patient or _barcode_of(row)


def _barcode_of(row: Row) -> str | None:
    match = BARCODE.search(f"{row.id} {row.case or ''}")
    return match[0].upper() if match else None


def site_of(row: Row) -> str | None:
    return row.group or row.cells.get(SITE)


def copies_in_test(rows: Sequence[Row], split: Mapping[str, str]) -> dict[str, str]:
    """For each test item whose patient is in another part too, an id from there."""
    seen = {patient_of(row): row.id for row in rows if split[row.id] != "test"}
    return {row.id: seen[patient_of(row)] for row in rows if split[row.id] == "test" and patient_of(row) in seen}


def sharing(keys: Mapping[str, Hashable]) -> list[list[str]]:
    """The sets of several ids that have one key. A blank key joins none."""
    by_key = defaultdict(list)
    for name, key in keys.items():
        if key:
            by_key[key].append(name)
    return [names for names in by_key.values() if len(names) > 1]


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


# What several patients share


def enough_patients(rows: Sequence[Row]) -> int:
    """How many of a table's patients must share a word."""
    return max(2, min(MIN_PATIENTS, len(set(_patients_counted(rows))) // 8))


def _patients_counted(rows: Sequence[Row]) -> list[str | None]:
    """Each row's patient. Where most rows name theirs, the others may all be one patient's, and count as one."""
    named = {patient_of(row) for row in rows if named_patient(row)}
    unnamed = sum(patient_of(row) not in named for row in rows)
    return [patient_of(row) if patient_of(row) in named or 2 * unnamed > len(rows) else None for row in rows]


class SharedWords:
    """The words that at least `least` of these rows' patients use, and the subtypes' names, which are no secret."""

    def __init__(self, rows: Sequence[Row], least: int) -> None:
        users = defaultdict(set)
        for row, patient in zip(rows, _patients_counted(rows), strict=True):
            for word in _words_of(row.text):
                users[word].add(patient)
        self.least = least
        self.words = {word for word, patients in users.items() if len(patients) >= least}
        self.words.update(*(_words_of(subtype) for subtype in {row.subtype for row in rows} if subtype))

    def has(self, statement: Statement) -> bool:
        """Whether it has no rarer word, and no identifier."""
        is_shared = _words_of(statement.text) <= self.words and not looks_like_an_identifier(statement.text)
        return is_shared or self.least == 1

    def sentences_of(self, text: str) -> str:
        """Each is kept or dropped whole, as part of one may say something else."""
        return keeping(text, self.has)


class SharedStatements:
    """The statements that at least `least` of these rows' patients share, in their texts or in the columns `fields`."""

    def __init__(self, rows: Sequence[Row], least: int, fields: Sequence[str] = ()) -> None:
        users = defaultdict(set)
        spellings: dict[Key, Counter[Statement]] = defaultdict(Counter)
        for row, patient in zip(rows, _patients_counted(rows), strict=True):
            for statement in statements_of(row, fields):
                users[statement.key].add(patient)
                spellings[statement.key][statement] += 1

        self.least = least
        self.usual: dict[Key, Statement] = {}  # by key, in its commonest spelling
        for key, patients in users.items():
            statement = spellings[key].most_common(1)[0][0]
            if least == 1 or (
                len(patients) >= least and not looks_like_an_identifier(statement.parent + statement.text)
            ):
                self.usual[key] = statement

    def has(self, statement: Statement) -> bool:
        return statement.key in self.usual


def _words_of(text: str) -> set[str]:
    """In lower case: each word, each token of a vocabulary, and in Chinese or Japanese each pair of characters."""
    tokens = {piece.strip().lower() for piece in pieces(text, written=True) if piece[-1].isalnum()}
    return tokens.union(words_in(text), CJK_PAIR.findall(text))
