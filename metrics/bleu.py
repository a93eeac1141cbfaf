"""BLEU-1 to BLEU-4 (Papineni and others, 2002) on tokenised text, equal to pycocoevalcap's.

>>> counts = bleu_counts(["a dog runs on grass"], [["a dog runs on the grass", "a brown dog is running"]])
>>> bleu(counts.sum(axis=0)).round(3).tolist()  # the corpus; bleu(counts) scores each item
[1.0, 0.866, 0.794, 0.707]
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

ORDERS = 4


def ngrams(words: list[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*[words[i:] for i in range(n)], strict=False))


def bleu_counts(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """[items, 10]: clipped matches and n-grams for each order, the length, and the closest reference's length."""
    rows = []
    for candidate, texts in zip(candidates, references, strict=True):
        words, others = candidate.split(), [text.split() for text in texts]
        matches = [0] * ORDERS
        for n in range(ORDERS):
            allowed = [ngrams(other, n + 1) for other in others]
            counts = Counter(ngrams(words, n + 1))
            for gram in counts.keys() & set().union(*allowed):
                matches[n] += 1 if counts[gram] == 1 else min(counts[gram], max(a.count(gram) for a in allowed))
        closest = min((abs(len(other) - len(words)), len(other)) for other in others)[1]
        rows.append([*matches, *(max(len(words) - n, 0) for n in range(ORDERS)), len(words), closest])
    return np.array(rows, dtype=float).reshape(-1, 2 * ORDERS + 2)


def bleu(counts: np.ndarray) -> np.ndarray:
    """[..., 10] counts, of one item or summed over many -> [..., 4] scores."""
    matches, totals, length, closest = np.split(counts, [ORDERS, 2 * ORDERS, 2 * ORDERS + 1], axis=-1)
    precision = (matches + 1e-15) / (totals + 1e-9)
    brevity = np.exp(np.minimum(1 - (closest + 1e-9) / (length + 1e-15), 0))
    return brevity * precision.cumprod(axis=-1) ** (1 / np.arange(1, ORDERS + 1))
