"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015) on tokenised text, equal to pycocoevalcap's.

>>> references = [["a dog runs on the grass"], ["two cats sleep on a bed"]]
>>> cider(["a dog runs on the grass", "some birds"], references).round(3).tolist()
[10.0, 0.0]

An n-gram weighs less the more items' references hold it, so a score depends on the set that it was computed in, and
one item alone always scores 0.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

ORDERS = 4  # n-grams have 1 to 4 words
SIGMA = 6.0  # the width of the Gaussian length penalty, in words
SCALE = 10  # the score of a perfect caption

Gram = tuple[str, ...]


def ngrams(words: list[str], n: int) -> Iterator[Gram]:
    """Every run of n words, in order."""
    shifted = [words[i:] for i in range(n)]
    return zip(*shifted, strict=False)


def idf_table(documents: Sequence[Sequence[str]], n: int) -> dict[Gram, float]:
    """The inverse document frequency of each n-gram that two or more documents hold."""
    frequency: Counter[Gram] = Counter()
    for texts in documents:
        grams: set[Gram] = set()
        for text in texts:
            grams.update(ngrams(text.split(), n))
        frequency.update(grams)

    # An n-gram of one document weighs the same as an unseen one, so it needs no entry.
    log_documents = math.log(len(documents))
    return {gram: log_documents - math.log(count) for gram, count in frequency.items() if count > 1}


def tf_idf(words: list[str], n: int, idf: dict[Gram, float], rarest: float) -> dict[Gram, float]:
    """Each n-gram's count times its weight, which is `rarest` for an n-gram that `idf` lacks."""
    vector: dict[Gram, float] = {}
    for gram in ngrams(words, n):
        vector[gram] = vector.get(gram, 0.0) + idf.get(gram, rarest)
    return vector


def clipped_cosine(ours: dict[Gram, float], theirs: dict[Gram, float]) -> float:
    """The cosine of two tf-idf vectors. Ours is clipped to the reference's, so repeating a word earns nothing."""
    dot = sum([min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs])
    if not dot:
        return 0.0
    return dot / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))


def cider(
    candidates: Sequence[str], references: Sequence[Sequence[str]], documents: Sequence[Sequence[str]] | None = None
) -> np.ndarray:
    """Each item's score; the mean is the corpus score.

    Document frequencies come from `documents`, one set of references each, and by default from `references`.
    """
    candidates, references = check_inputs(candidates, references)
    documents = references if documents is None else _reference_lists(documents, "documents")
    if not any("".join(texts).strip() for texts in documents):
        raise ValueError("no reference holds a word, so CIDEr-D is undefined; check the references")

    # An item's score is the mean, over the orders and over its references, of the cosine times the length penalty.
    rarest = math.log(len(documents))
    scores = [0.0] * len(candidates)
    for n in range(1, ORDERS + 1):
        idf = idf_table(documents, n)
        for item, candidate in enumerate(candidates):
            words = candidate.split()
            ours = tf_idf(words, n, idf, rarest)
            for text in references[item]:
                reference = text.split()
                if ours.keys().isdisjoint(ngrams(reference, n)):  # a cosine of 0, found without building the vector
                    continue
                cosine = clipped_cosine(ours, tf_idf(reference, n, idf, rarest))
                penalty = math.exp(-((len(words) - len(reference)) ** 2) / (2 * SIGMA**2))
                scores[item] += cosine * penalty / len(references[item])
    return SCALE * np.array(scores) / ORDERS


# Input checks. bleu.py, cider.py, meteor.py and rouge.py hold the same copy, so that each file stands alone.

RIGHT_FORM = 'the form is candidates=["a dog", "two cats"], references=[["a dog runs", "a puppy"], ["some cats"]]'


def check_inputs(candidates: Iterable[str], references: Iterable[Iterable[str]]) -> tuple[list[str], list[list[str]]]:
    """Both as plain lists. Raises ValueError unless each item has one string and a list of reference strings."""
    if isinstance(candidates, (set, frozenset)):
        raise ValueError(f"candidates must be in order, which a set is not; {RIGHT_FORM}")
    captions = _strings(candidates, "candidates", depth=1)
    groups = _reference_lists(references, "references")
    if len(captions) != len(groups):
        raise ValueError(
            f"cannot score {len(captions)} captions against {len(groups)} sets of references; {RIGHT_FORM}"
        )
    return captions, groups


def _reference_lists(value: Iterable, name: str) -> list[list[str]]:
    groups = _strings(value, name, depth=2)
    if [] in groups:
        raise ValueError(
            f"{name}[{groups.index([])}] is empty, but every caption needs at least one reference; {RIGHT_FORM}"
        )
    return groups


def _strings(value: Any, name: str, depth: int) -> Any:
    """Strings in plain lists that are nested this deep."""
    if depth == 0 and isinstance(value, str):
        return value
    # A loop over a string or a dict would score its letters or its keys.
    if depth > 0 and np.iterable(value) and not isinstance(value, str | bytes | dict):
        return [_strings(item, f"{name}[{i}]", depth - 1) for i, item in enumerate(value)]

    is_missing = value is None or isinstance(value, float)  # such as pandas' NaN
    found = value if is_missing else type(value).__name__
    raise ValueError(f"{name} must be a {'list' if depth else 'string'}, not {found}; {RIGHT_FORM}")
