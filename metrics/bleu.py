"""BLEU-1 to BLEU-4 (Papineni and others, 2002) on tokenised text, equal to pycocoevalcap's.

>>> counts = bleu_counts(["a dog runs on grass"], [["a dog runs on the grass", "a brown dog is running"]])
>>> bleu(counts.sum(axis=0)).round(3).tolist()  # the corpus; bleu(counts) scores each item
[1.0, 0.866, 0.794, 0.707]
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

ORDERS = 4  # n-grams have 1 to 4 words
# pycocoevalcap adds these to each fraction's numerator and denominator, so that nothing is divided by zero.
TINY = 1e-15
SMALL = 1e-9


def ngrams(words: list[str], n: int) -> list[tuple[str, ...]]:
    """Every run of n words, in order."""
    shifted = [words[i:] for i in range(n)]
    return list(zip(*shifted, strict=False))


def clipped_matches(words: list[str], references: list[list[str]], n: int) -> int:
    """How many of the candidate's n-grams match. Each counts at most as often as a single reference has it."""
    counts = Counter(ngrams(words, n))
    reference_grams = [ngrams(reference, n) for reference in references]
    shared = counts.keys() & set().union(*reference_grams)

    matches = 0
    for gram in shared:
        if counts[gram] == 1:  # the usual case, with nothing to clip
            matches += 1
        else:
            limit = max(grams.count(gram) for grams in reference_grams)
            matches += min(counts[gram], limit)
    return matches


def closest_length(length: int, references: list[list[str]]) -> int:
    """The reference length that is nearest to `length`, and the shorter one on ties."""
    lengths = sorted(len(reference) for reference in references)
    return min(lengths, key=lambda other: abs(other - length))


def bleu_counts(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """[items, 10]: clipped matches and n-grams for each order, the length, and the closest reference's length."""
    candidates, references = check_inputs(candidates, references)
    orders = range(1, ORDERS + 1)
    rows = []
    for candidate, texts in zip(candidates, references, strict=True):
        words = candidate.split()
        reference_words = [text.split() for text in texts]
        matches = [clipped_matches(words, reference_words, n) for n in orders]
        totals = [max(len(words) - n + 1, 0) for n in orders]
        rows.append([*matches, *totals, len(words), closest_length(len(words), reference_words)])
    return np.array(rows, dtype=float).reshape(-1, 2 * ORDERS + 2)


def bleu(counts: np.ndarray) -> np.ndarray:
    """[..., 10] counts, of one item or summed over many -> [..., 4] scores."""
    matches, totals, length, closest = np.split(counts, [ORDERS, 2 * ORDERS, 2 * ORDERS + 1], axis=-1)

    # BLEU-n takes the geometric mean of the precisions of orders 1 to n.
    precision = (matches + TINY) / (totals + SMALL)
    mean_precision = precision.cumprod(axis=-1) ** (1 / np.arange(1, ORDERS + 1))

    # A candidate that is shorter than its reference pays the brevity penalty.
    brevity = np.exp(np.minimum(1 - (closest + SMALL) / (length + TINY), 0))
    return brevity * mean_precision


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
