"""What the whole-slide scorer learns to find, taken from the table: each slide's diagnosis, and the terms it has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.tables import SlideRow
from plaincap.metrics.wordings import words_of
from plaincap.nets.kmeans import kmeans

MAX_WORDS = 2000  # the commonest; rarer ones neither group captions nor become terms
MAX_GROUPS = 16
SLIDES_A_GROUP = 10  # on average, at least
MAX_TERMS = 32
MIN_VARIANCE = 2.0  # a term needs some four slides with it and four without, among those of the same diagnoses


class Label(NamedTuple):
    diagnosis: int  # -1 if it is unknown
    terms: list[bool]


@dataclass(frozen=True)
class Labels:
    diagnoses: int
    terms: int
    by_id: dict[str, Label]
    term_words: tuple[str, ...] = ()


def subtype_id(names: list[str], row: SlideRow) -> int:
    """-1 stands for a subtype that is blank, or that the model does not know."""
    return names.index(row.subtype) if row.subtype in names else -1


def label_slides(
    rows: Sequence[SlideRow],
    training: Sequence[SlideRow],
    subtypes: list[str],
    seed: int,
    term_words: tuple[str, ...] | None = None,
) -> Labels:
    """For all `rows`, by what the `training` rows among them teach. Without subtypes, similar captions form groups.

    A model that has been trained before brings its own `term_words`.
    """
    counts = Counter(word for row in training for word in sorted(set(words_of(row.text))))
    words = [word for word, _ in counts.most_common(MAX_WORDS)]
    uses = _uses(rows, words)
    training_ids = {row.id for row in training}
    trains = torch.tensor([row.id in training_ids for row in rows])

    if subtypes:
        count = len(subtypes)
        diagnoses = torch.tensor([subtype_id(subtypes, row) for row in rows])
    else:
        has_words = uses.any(1)  # an empty text is of no group
        diagnoses = _groups(uses, trains & has_words, seed).masked_fill(~has_words, -1)
        count = max(1, int(diagnoses.max()) + 1)

    if term_words is None:
        term_words = tuple(words[column] for column in _varying(uses[trains], diagnoses[trains]))
    terms = _uses(rows, list(term_words)).bool()
    pairs = zip(rows, diagnoses.tolist(), terms.tolist(), strict=True)
    return Labels(count, terms.size(1), {row.id: Label(diagnosis, has) for row, diagnosis, has in pairs}, term_words)


def _uses(rows: Sequence[SlideRow], words: list[str]) -> Tensor:
    """[rows, words]: 1 where the caption has the word."""
    column_of = {word: column for column, word in enumerate(words)}
    uses = torch.zeros(len(rows), len(words))
    for i, row in enumerate(rows):
        uses[i, [column_of[word] for word in set(words_of(row.text)) if word in column_of]] = 1
    return uses


def _groups(uses: Tensor, trains: Tensor, seed: int) -> Tensor:
    """Cluster the training captions by their words, weighted by rarity, and give each caption its nearest cluster."""
    rarity = -uses[trains].mean(0).log()
    vectors = F.normalize(uses * rarity, dim=1)
    distinct = len({tuple(vector) for vector in vectors[trains].tolist()})
    count = min(distinct, MAX_GROUPS, max(2, int(trains.sum()) // SLIDES_A_GROUP))
    if count <= 1:
        return torch.zeros(len(uses), dtype=torch.long)
    centres, _ = kmeans(vectors[trains], count, seed)
    return torch.cdist(vectors, centres).argmin(1)


def _varying(uses: Tensor, diagnoses: Tensor) -> list[int]:
    """The words that the diagnosis says least about. Of words that always come together, one stands for all."""
    variance = torch.zeros(uses.size(1))
    for diagnosis in diagnoses.unique():
        own = uses[diagnoses == diagnosis]
        variance += own.var(0, correction=0) * len(own)

    chosen: dict[tuple[float, ...], int] = {}
    for column in variance.argsort(descending=True, stable=True).tolist():
        if variance[column] < MIN_VARIANCE or len(chosen) == MAX_TERMS:
            break
        chosen.setdefault(tuple(uses[:, column].tolist()), column)
    return list(chosen.values())
