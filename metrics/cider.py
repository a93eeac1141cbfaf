"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015) on tokenised text, equal to pycocoevalcap's.

>>> references = [["a dog runs on the grass"], ["two cats sleep on a bed"]]
>>> cider(["a dog runs on the grass", "some birds"], references).round(3).tolist()
[10.0, 0.0]

An n-gram weighs less the more items' references hold it, so a score depends on the set that it was computed in, and
one item alone always scores 0.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

ORDERS = 4
SIGMA = 6.0

Gram = tuple[str, ...]


def ngrams(words: list[str], n: int) -> Iterator[Gram]:
    return zip(*[words[i:] for i in range(n)], strict=False)


def tf_idf(words: list[str], n: int, idf: dict[Gram, float], rarest: float) -> dict[Gram, float]:
    vector: dict[Gram, float] = {}
    for gram in ngrams(words, n):
        vector[gram] = vector.get(gram, 0.0) + idf.get(gram, rarest)
    return vector


def cider(
    candidates: Sequence[str], references: Sequence[Sequence[str]], documents: Sequence[Sequence[str]] | None = None
) -> np.ndarray:
    """Each item's score; the mean is the corpus score.

    Document frequencies come from `documents`, one set of references each, and by default from `references`.
    """
    documents = references if documents is None else documents
    if not any(text.strip() for texts in documents for text in texts):
        raise ValueError("no reference holds a word, so CIDEr-D is undefined; check the references")
    rarest = math.log(len(documents))
    scores = np.zeros(len(candidates))
    for n in range(1, ORDERS + 1):
        frequency: Counter[Gram] = Counter()
        for texts in documents:
            frequency.update(set().union(*[ngrams(text.split(), n) for text in texts]))
        idf = {gram: rarest - math.log(count) for gram, count in frequency.items() if count > 1}
        for item, (candidate, texts) in enumerate(zip(candidates, references, strict=True)):
            words = candidate.split()
            ours = tf_idf(words, n, idf, rarest)
            for other in map(str.split, texts):
                if ours.keys().isdisjoint(ngrams(other, n)):
                    continue
                theirs = tf_idf(other, n, idf, rarest)
                clipped = sum(min(weight, theirs[g]) * theirs[g] for g, weight in ours.items() if g in theirs)
                if clipped:
                    cosine = clipped / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))
                    scores[item] += cosine * math.exp(-((len(words) - len(other)) ** 2) / (2 * SIGMA**2)) / len(texts)
    return 10 * scores / ORDERS
