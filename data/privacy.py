"""What a model may learn of patients' texts: the statements that several patients share, or whose every word they do.

>>> rows = [SlideRow("a", "Seen by Okafor. A polyp."), SlideRow("b", "A polyp. Seen in May.")]
>>> shared = SharedWords(rows, least=2)
>>> [shared.sentences_of(row.text) for row in rows]
['A polyp.', 'A polyp.']
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from .patients import named_patient, patient_of
from .statements import Key, Statement, keeping
from .tables import SlideRow
from .vocab import pieces
from .words import CJK, looks_like_an_identifier, words_in

MIN_PATIENTS = 5  # who must share a word. A table too small for that asks for an eighth of its own, and at least 2
CJK_PAIR = re.compile(f"(?=([{CJK}]{{2}}))")


def words_of(text: str) -> set[str]:
    """In lower case: each word, each token of a vocabulary, and in Chinese or Japanese each pair of characters."""
    tokens = {piece.strip().lower() for piece in pieces(text, written=True) if piece[-1].isalnum()}
    return tokens.union(words_in(text), CJK_PAIR.findall(text))


def patients_counted(rows: Sequence[SlideRow]) -> list[str | None]:
    """Each row's patient. Where most rows name theirs, the others may all be one patient's, and count as one."""
    named = {patient_of(row) for row in rows if named_patient(row)}
    unnamed = sum(patient_of(row) not in named for row in rows)
    return [patient_of(row) if patient_of(row) in named or 2 * unnamed > len(rows) else None for row in rows]


def enough_patients(rows: Sequence[SlideRow]) -> int:
    """How many of a table's patients must share a word."""
    return max(2, min(MIN_PATIENTS, len(set(patients_counted(rows))) // 8))


class SharedWords:
    """The words that at least `least` of these rows' patients use, and the subtypes' names, which are no secret."""

    def __init__(self, rows: Sequence[SlideRow], least: int) -> None:
        users = defaultdict(set)
        for row, patient in zip(rows, patients_counted(rows), strict=True):
            for word in words_of(row.text):
                users[word].add(patient)
        self.least = least
        self.words = {word for word, patients in users.items() if len(patients) >= least}
        self.words.update(*(words_of(subtype) for subtype in {row.subtype for row in rows} if subtype))

    def has(self, statement: Statement) -> bool:
        """Whether it has no rarer word, and no identifier."""
        is_shared = words_of(statement.text) <= self.words and not looks_like_an_identifier(statement.text)
        return is_shared or self.least == 1

    def sentences_of(self, text: str) -> str:
        """Each is kept or dropped whole, as part of one may say something else."""
        return keeping(text, self.has)


class SharedStatements:
    """The statements that at least `least` of these rows' patients share, in their texts or in the columns `fields`."""

    def __init__(self, rows: Sequence[SlideRow], least: int, fields: Sequence[str] = ()) -> None:
        users = defaultdict(set)
        spellings: dict[Key, Counter[Statement]] = defaultdict(Counter)
        for row, patient in zip(rows, patients_counted(rows), strict=True):
            for statement in row.statements(fields):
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
