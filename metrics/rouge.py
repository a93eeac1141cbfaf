"""ROUGE-L (Lin, 2004) on tokenised text, equal to pycocoevalcap's.

>>> rouge_l(["a dog runs on grass"], [["a dog runs on the grass", "a brown dog is running"]]).round(3).tolist()
[0.894]
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

BETA = 1.2  # how much more recall counts than precision


def word_places(words: Sequence[str]) -> dict[str, int]:
    """For each word, an integer whose bit i is set if words[i] is that word."""
    places: dict[str, int] = {}
    for i, word in enumerate(words):
        places[word] = places.get(word, 0) | (1 << i)
    return places


def common_length(a: Sequence[str], b: Sequence[str], places: dict[str, int]) -> int:
    """The length of the longest common subsequence. `places` is word_places(a)."""
    # One integer holds a row of the usual dynamic-programming table: bit i is 0 where the row steps up at a[i].
    all_ones = (1 << len(a)) - 1
    row = all_ones
    for word in b:
        hits = row & places.get(word, 0)
        row = ((row + hits) | (row - hits)) & all_ones
    return len(a) - row.bit_count()


def f_score(precision: float, recall: float) -> float:
    """The harmonic mean of the two, weighted by BETA."""
    if not precision:
        return 0.0
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def rouge_l(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Each item's score, from its best precision and its best recall. The mean is the corpus score."""
    candidates, references = check_inputs(candidates, references)
    scores = []
    for candidate, texts in zip(candidates, references, strict=True):
        # Only plain spaces separate words: a token such as "1 1/2" holds a no-break space.
        words = candidate.split(" ")
        places = word_places(words)

        # The best precision and the best recall may come from different references.
        precisions = []
        recalls = []
        for text in texts:
            reference = text.split(" ")
            common = common_length(words, reference, places)
            precisions.append(common / len(words))
            recalls.append(common / len(reference))
        scores.append(f_score(max(precisions), max(recalls)))
    return np.array(scores)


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
