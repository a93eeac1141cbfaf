"""Every metric on raw text, with bootstrap intervals and a paired comparison of two systems.

Each metric is a formula applied to counts summed over the items. So the bootstrap resamples rows of counts, and
reads no text again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .bleu import bleu, bleu_counts
from .cider import cider
from .meteor import EXACT_STEM, installed_language, meteor, meteor_counts
from .rouge import rouge_l
from .tokenizer import tokenize

RESAMPLES = 1000


@dataclass(frozen=True)
class Statistic:
    counts: np.ndarray  # [items, C]
    formula: Callable[[np.ndarray], np.ndarray]  # [..., C] -> [...]

    @staticmethod
    def mean(values: Sequence[float] | np.ndarray) -> "Statistic":
        return Statistic(np.stack([values, np.ones(len(values))], axis=1), lambda sums: sums[..., 0] / sums[..., 1])


@dataclass(frozen=True)
class Scores:
    corpus: dict[str, float]
    items: dict[str, np.ndarray]
    notices: list[str]
    statistics: dict[str, Statistic]


def evaluate(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Score raw captions, each against its own raw references, on pycocoevalcap's scale."""
    if not candidates or len(candidates) != len(references):
        raise ValueError(f"cannot score {len(candidates)} captions against {len(references)} sets of references")
    if not all(texts and not isinstance(texts, str) for texts in references):
        raise ValueError("every caption needs a list of at least one reference")
    tokens = {text: tokenize(text) for text in set(candidates).union(*references)}
    candidates = [tokens[text] for text in candidates]
    references = [[tokens[text] for text in texts] for texts in references]

    counts = bleu_counts(candidates, references)

    def bleu_up_to(n: int) -> Statistic:
        return Statistic(counts, lambda sums: bleu(sums)[..., n - 1])

    statistics = {f"BLEU_{n}": bleu_up_to(n) for n in (1, 2, 3, 4)}
    language = installed_language()
    statistics[language.name] = Statistic(meteor_counts(candidates, references, language), meteor)
    statistics["ROUGE_L"] = Statistic.mean(rouge_l(candidates, references))
    statistics["CIDEr_D"] = Statistic.mean(cider(candidates, references))

    notices = []
    if language is EXACT_STEM:
        notices.append(
            f"{language.name} lacks synonyms and paraphrases, so it does not compare with published METEOR; "
            "for the full metric: pip install pycocoevalcap==1.2 (the meteor extra; no Java needed)"
        )
    if len(candidates) == 1:
        notices.append("CIDEr-D weighs words by their rarity among the items scored, so one item alone scores 0")
    corpus = {name: float(s.formula(s.counts.sum(axis=0))) for name, s in statistics.items()}
    return Scores(corpus, {name: s.formula(s.counts) for name, s in statistics.items()}, notices, statistics)


def resampled(statistics: dict[str, Statistic], seed: int) -> dict[str, np.ndarray]:
    """Each statistic on RESAMPLES draws of the items with replacement. A seed gives every system the same draws."""
    counts = np.concatenate([s.counts for s in statistics.values()], axis=1)
    rng, n = np.random.default_rng(seed), len(counts)
    sums = np.array([np.bincount(rng.integers(n, size=n), minlength=n) @ counts for _ in range(RESAMPLES)])
    parts = np.split(sums, np.cumsum([s.counts.shape[1] for s in statistics.values()])[:-1], axis=1)
    return {name: s.formula(part) for (name, s), part in zip(statistics.items(), parts, strict=True)}


def central(draws: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(low), float(high)


def intervals(scores: Scores, seed: int = 0) -> dict[str, tuple[float, float]]:
    """The 95% percentile bootstrap interval of each corpus score. CIDEr-D keeps the whole set's word weights."""
    return {name: central(draws) for name, draws in resampled(scores.statistics, seed).items()}


def mean_interval(values: Sequence[float] | np.ndarray, seed: int = 0) -> tuple[float, float]:
    """The 95% bootstrap interval of a mean, such as an accuracy."""
    return central(resampled({"mean": Statistic.mean(values)}, seed)["mean"])


def compare(a: Scores, b: Scores, seed: int = 0) -> dict[str, dict]:
    """For two systems scored on the same items in the same order: a - b, its 95% interval and a two-sided p-value."""
    if a.corpus.keys() != b.corpus.keys() or len(a.items["CIDEr_D"]) != len(b.items["CIDEr_D"]):
        raise ValueError("a paired comparison needs both systems scored on the same items with the same metrics")
    ours, theirs = resampled(a.statistics, seed), resampled(b.statistics, seed)
    result = {}
    for name in a.corpus:
        gaps = ours[name] - theirs[name]
        tail = (min(int((gaps <= 0).sum()), int((gaps >= 0).sum())) + 1) / (RESAMPLES + 1)
        result[name] = {"difference": a.corpus[name] - b.corpus[name], "interval": central(gaps), "p": min(2 * tail, 1)}
    return result
