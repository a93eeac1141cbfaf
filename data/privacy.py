"""What a model may learn of patients' texts: the sentences whose every word several patients share.

>>> rows = [SlideRow("a", "Seen by Okafor. A polyp."), SlideRow("b", "A polyp. Seen in May.")]
>>> shared = SharedWords(rows, least=2)
>>> [shared.sentences_of(row.text) for row in rows]
['A polyp.', 'A polyp.']
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from .clauses import CJK, looks_like_an_identifier, words_in
from .patients import named_patient, patient_of
from .tables import SlideRow
from .vocab import pieces

MIN_PATIENTS = 5  # who must share a word. A table too small for that asks for an eighth of its own, and at least 2
# The stop of an initial, as in "H. pylori" or "e.g.", ends no sentence.
SENTENCE_END = re.compile(r"""(?<!\b[^\W\d])[.!?]+["'”’)\]]*\s+|[。！？।]+\s*""")
CJK_PAIR = re.compile(f"(?=([{CJK}]{{2}}))")


def sentences(text: str) -> list[str]:
    """Joined, they give the text back."""
    ends = [match.end() for match in SENTENCE_END.finditer(text) if match.end() < len(text)]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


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

    def cover(self, text: str) -> bool:
        return words_of(text) <= self.words

    def sentences_of(self, text: str) -> str:
        """Without each sentence that has a rarer word or an identifier. Part of a sentence may say something else."""
        if self.least == 1:
            return text
        return "".join(one for one in sentences(text) if self.cover(one) and not looks_like_an_identifier(one)).strip()
