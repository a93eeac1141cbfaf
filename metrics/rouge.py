"""ROUGE-L (Lin, 2004) on tokenised text, equal to pycocoevalcap's.

>>> rouge_l(["a dog runs on grass"], [["a dog runs on the grass", "a brown dog is running"]]).round(3).tolist()
[0.894]
"""

from collections.abc import Sequence

import numpy as np

BETA = 1.2


def common_length(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of the longest common subsequence, with a row of the usual table held in one integer's bits."""
    places: dict[str, int] = {}
    for i, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << i
    row = full = (1 << len(a)) - 1  # bit i is 0 where the row steps up at a[i]
    for word in b:
        hits = row & places.get(word, 0)
        row = ((row + hits) | (row - hits)) & full
    return len(a) - row.bit_count()


def rouge_l(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Each item's score, from its best precision and its best recall. The mean is the corpus score."""
    scores = []
    for candidate, texts in zip(candidates, references, strict=True):
        words, others = candidate.split(" "), [text.split(" ") for text in texts]  # a no-break space joins
        common = [common_length(words, other) for other in others]
        precision = max(common) / len(words)
        recall = max(length / len(other) for length, other in zip(common, others, strict=True))
        scores.append((1 + BETA**2) * precision * recall / (recall + BETA**2 * precision) if precision else 0.0)
    return np.array(scores)
