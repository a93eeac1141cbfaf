"""Every metric on raw text, with bootstrap intervals and a paired comparison of two systems.

Each metric is a formula applied to counts summed over the items. So the bootstrap resamples rows of counts, and
reads no text again. `groups`, where a function takes it, gives each item's patient or site, and the bootstrap then
draws whole groups, as a patient's slides tend to be right or wrong together. Percentiles of such draws are too narrow
when the groups are few or uneven, so the draws give only a standard error, and Student's t gives the width.
bench/coverage.py measures how often the intervals hold the truth.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypedDict
from unicodedata import normalize

import numpy as np

from .bleu import ORDERS, RIGHT_FORM, bleu, bleu_counts, check_inputs
from .characters import tokenizer_for
from .cider import SCALE, cider
from .meteor import EXACT_STEM, installed_language, meteor, meteor_counts
from .rouge import rouge_l

RESAMPLES = 1000
BATCH = 50  # draws that are held in memory together
LEVEL = 0.95
SMALLEST_P = 2 / (RESAMPLES + 1)
T_STEPS = 4001  # of the integral that gives Student's distribution
# What decoders put around a caption: <start>, </s>, [SEP], <|endoftext|>, endseq and the like.
MARK = re.compile(
    r"<\|\w+\|>|</?s>|[<\[](?:start|end|stop|[sbe]os|pad|cls|sep)(?:_\w+)?[>\]]|\b(?:start|end)_?seq\b", re.IGNORECASE
)

Groups = Sequence[Hashable] | np.ndarray  # each item's patient or site; None or "" for an item that stands alone


def group_numbers(groups: Groups | None, items: int) -> np.ndarray:
    """[items]: each item's group, numbered from 0. One group alone cannot be resampled, so its items stand alone."""
    if groups is None:
        return np.arange(items)
    if isinstance(groups, (str, dict, set)) or len(groups) != items:
        raise ValueError(f"groups must be a list with one entry for each of the {items} items, in their order")

    number_of: dict[Hashable, int] = {}
    numbers = []
    for item, group in enumerate(groups):
        is_blank = group is None or group == "" or group != group  # the last is pandas' NaN
        name = ("item", item) if is_blank else ("group", group)
        numbers.append(number_of.setdefault(name, len(number_of)))
    if len(number_of) == 1:
        return np.arange(items)
    return np.array(numbers)


def count_groups(numbers: np.ndarray) -> int:
    return int(numbers.max(initial=-1)) + 1


def times_drawn(numbers: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Batches of [draws, items]: how often each item is in each draw of the groups with replacement."""
    groups = count_groups(numbers)
    rng = np.random.default_rng(seed)
    for done in range(0, resamples, BATCH):
        draws = rng.integers(groups, size=(min(BATCH, resamples - done), groups))
        times = np.array([np.bincount(draw, minlength=groups) for draw in draws])
        yield times.take(numbers, axis=1)


def effective_count(weights: np.ndarray) -> float:
    """How many equal parts would give as steady a mean as parts of these weights do (Kish's formula)."""
    return float(weights.sum() ** 2 / (weights**2).sum())


class Student:
    """Student's t for a mean over this many groups, which need not be a whole number."""

    def __init__(self, groups: float) -> None:
        self.degrees = max(groups - 1, 1)

        # With t = sqrt(degrees) * tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).
        self.angles = np.linspace(0, math.pi / 2, T_STEPS)
        midpoints = (self.angles[1:] + self.angles[:-1]) / 2
        mass = np.append(0, np.cumsum(np.cos(midpoints) ** (self.degrees - 1)))
        self.within = mass / mass[-1]  # the chance of a smaller angle

        # LEVEL of the distribution lies between -critical and critical.
        self.critical = math.sqrt(self.degrees) * math.tan(np.interp(LEVEL, self.within, self.angles))

    def standard_error(self, draws: np.ndarray) -> float:
        """From a figure's bootstrap draws, whose variance is too small by a factor (groups - 1) / groups."""
        return math.sqrt(draws.var() * (self.degrees + 1) / self.degrees)

    def interval(self, estimate: float, error: float) -> tuple[float, float]:
        return estimate - self.critical * error, estimate + self.critical * error

    def p_value(self, difference: float, error: float) -> float:
        """Two-sided, for the hypothesis that the true difference is 0."""
        angle = math.atan2(abs(difference), error * math.sqrt(self.degrees))
        p = 1 - float(np.interp(angle, self.angles, self.within))

        # However steady a lead, every group falls on the same side this often by chance.
        unanimous = 0.5**self.degrees
        return max(p, unanimous, SMALLEST_P)


def student_for(numbers: np.ndarray, weights: np.ndarray | None = None) -> Student:
    """For a figure in which the items have these weights, or equal ones. A few large groups count as few groups."""
    return Student(effective_count(np.bincount(numbers, weights)))


def share_interval(share: float, draws: np.ndarray, numbers: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a figure from 0 to 1, such as an accuracy, in which the items have these weights.

    It is Wilson's interval for as many independent items as would vary like the draws. Unlike percentiles, it keeps a
    width when every item is right.
    """
    items = effective_count(weights)
    groups = effective_count(np.bincount(numbers, weights))
    student = Student(groups)

    # The design effect is the variance as a multiple of that of independent items. Few errors cannot show whether
    # errors come in groups, so the worst case, that each group is right or wrong as one, counts as one more error.
    errors = items * share * (1 - share)  # about the number of the rarer outcome
    worst_effect = items / groups
    design_effect = ((items * student.standard_error(draws)) ** 2 + worst_effect) / (errors + 1)
    return wilson(share, items / design_effect, student.critical)


def wilson(share: float, items: float, critical: float) -> tuple[float, float]:
    """Wilson's interval: the true shares from which this one is at most `critical` standard errors away."""
    pull = critical**2 / items  # towards one half
    centre = (share + pull / 2) / (1 + pull)
    half_width = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)

    # Rounding must not put an end past 0, 1 or the share itself.
    return float(np.clip(centre - half_width, 0, share)), float(np.clip(centre + half_width, share, 1))


PERCENTILES = (2.5, 97.5)  # the ends of a 95% interval
TIE = 1e-8  # scores this close differ only by rounding, or by BLEU's guards against dividing by zero


@dataclass(frozen=True)
class Statistic:
    """One metric on a set of items. The formula scores one row of counts, or the sum of any rows."""

    counts: np.ndarray  # [items, C]
    formula: Callable[[np.ndarray], np.ndarray]  # [..., C] -> [...]
    zero_without: tuple[int, ...] = ()  # columns of which a 0 makes the score 0, but for the formula's smoothing

    @staticmethod
    def mean(values: Sequence[float] | np.ndarray) -> "Statistic":
        """A metric that is the mean of the items' values. An item's counts are its value and 1."""
        counts = np.stack([values, np.ones(len(values))], axis=1)
        return Statistic(counts, lambda sums: sums[..., 0] / sums[..., 1])


@dataclass(frozen=True)
class Scores:
    """What `evaluate` returns. Each dict is keyed by the metric's name, such as "BLEU_4"."""

    corpus: dict[str, float]  # the figures to report
    items: dict[str, np.ndarray]  # one score a caption
    notices: list[str]  # what the reader should know of these scores, for the caller to show
    statistics: dict[str, Statistic]  # for `intervals` and `compare`

    @property
    def count(self) -> int:
        """How many items were scored."""
        return len(next(iter(self.items.values())))


class Comparison(TypedDict):
    """How far one system is ahead of another on one metric."""

    difference: float
    interval: tuple[float, float]  # 95%, of the difference
    p: float  # two-sided


def bleu_statistic(counts: np.ndarray, n: int) -> Statistic:
    """BLEU-n, from the result of bleu_counts."""
    return Statistic(counts, lambda sums: bleu(sums)[..., n - 1], zero_without=tuple(range(n)))


def marks_in(texts: Sequence[str], what: str) -> list[str]:
    """A notice, if any of them has a decoder's marks."""
    marked = [marks for marks in map(MARK.findall, texts) if marks]
    if not marked:
        return []
    names = " ".join(list(dict.fromkeys(mark for marks in marked for mark in marks))[:5])
    return [
        f"{len(marked)} of {len(texts)} {what} hold the marks {names}, which count as words, as in pycocoevalcap; "
        "remove them to score the words alone"
    ]


def evaluate(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Score raw captions, each against its own raw references, on pycocoevalcap's scale.

    `references[i]` is the list of references for `candidates[i]`. Tuples and arrays of strings do as well as lists.
    """
    candidates, references = check_inputs(candidates, references)
    if not candidates:
        raise ValueError(f"cannot score 0 captions against 0 sets of references; {RIGHT_FORM}")

    notices = marks_in(candidates, "captions") + marks_in([text for own in references for text in own], "references")

    # Tokenise each distinct text once, with each accented letter as one character.
    tokenizer = tokenizer_for(references)
    tokens = {text: tokenizer.tokenize(normalize("NFC", text)) for text in set(candidates).union(*references)}
    candidates = [tokens[text] for text in candidates]
    references = [[tokens[text] for text in texts] for texts in references]

    # Gather each metric's counts.
    counts = bleu_counts(candidates, references)
    statistics = {f"BLEU_{n}": bleu_statistic(counts, n) for n in range(1, ORDERS + 1)}
    language = installed_language()
    statistics[language.name] = Statistic(meteor_counts(candidates, references, language), meteor)
    statistics["ROUGE_L"] = Statistic.mean(rouge_l(candidates, references))
    statistics["CIDEr_D"] = Statistic.mean(cider(candidates, references))

    # Apply its formula to their sum, and to each item's own.
    corpus = {}
    items = {}
    for name, statistic in statistics.items():
        corpus[name] = float(statistic.formula(statistic.counts.sum(axis=0)))
        items[name] = statistic.formula(statistic.counts)

    if tokenizer.notice:
        notices.append(tokenizer.notice)
    if language is EXACT_STEM:
        notices.append(
            f"{language.name} lacks synonyms and paraphrases, so it does not compare with published METEOR; "
            "for the full metric: pip install pycocoevalcap==1.2 (the meteor extra; no Java needed)"
        )
    if len(candidates) == 1:
        notices.append("CIDEr-D weighs words by their rarity among the items scored, so one item alone scores 0")
    return Scores(corpus, items, notices, statistics)


def resampled_sums(statistics: dict[str, Statistic], seed: int, groups: Groups | None) -> dict[str, np.ndarray]:
    """Each statistic's counts, summed over each of RESAMPLES draws. A seed gives every system the same draws."""
    # With all the counts side by side, one matrix product sums a draw for every metric.
    counts = np.concatenate([statistic.counts for statistic in statistics.values()], axis=1)
    batches = times_drawn(group_numbers(groups, len(counts)), RESAMPLES, seed)
    sums = np.array([times @ counts for times in chain.from_iterable(batches)])

    # Each statistic takes its own columns.
    ends = np.cumsum([statistic.counts.shape[1] for statistic in statistics.values()])
    return dict(zip(statistics, np.hsplit(sums, ends[:-1]), strict=True))


def resampled(statistics: dict[str, Statistic], seed: int, groups: Groups | None = None) -> dict[str, np.ndarray]:
    """Each statistic on RESAMPLES draws, with replacement, of the items or of their groups."""
    sums = resampled_sums(statistics, seed, groups)
    return {name: statistic.formula(sums[name]) for name, statistic in statistics.items()}


def central(draws: np.ndarray) -> tuple[float, float]:
    """The interval that holds the middle 95% of the draws."""
    low, high = np.percentile(draws, PERCENTILES)
    return float(low), float(high)


def stand_alone(numbers: np.ndarray) -> bool:
    """Whether no two items share a group."""
    return count_groups(numbers) == len(numbers)


def interval_of(estimate: float, draws: np.ndarray, numbers: np.ndarray) -> tuple[float, float]:
    """A 95% interval: the draws' percentiles for items that stand alone, and by Student's t for groups."""
    if stand_alone(numbers):
        return central(draws)
    student = student_for(numbers)
    return student.interval(estimate, student.standard_error(draws))


def intervals(scores: Scores, seed: int = 0, groups: Groups | None = None) -> dict[str, tuple[float, float]]:
    """The 95% bootstrap interval of each corpus score. CIDEr-D keeps the whole set's word weights."""
    numbers = group_numbers(groups, scores.count)
    result = {}
    for name, draws in resampled(scores.statistics, seed, groups).items():
        low, high = interval_of(scores.corpus[name], draws, numbers)
        if not stand_alone(numbers):  # Student's interval can reach past the metric's range
            perfect = float(SCALE) if name == "CIDEr_D" else 1.0
            low = max(low, 0.0)
            high = min(high, perfect)
        result[name] = (low, high)
    return result


def mean_interval(
    values: Sequence[float] | np.ndarray, seed: int = 0, groups: Groups | None = None
) -> tuple[float, float]:
    """The 95% bootstrap interval of a mean, such as an accuracy."""
    numbers = group_numbers(groups, len(values))
    draws = resampled({"mean": Statistic.mean(values)}, seed, groups)["mean"]
    mean = float(np.mean(values))
    is_share = np.isin(values, (0, 1)).all()
    if is_share and not stand_alone(numbers):
        return share_interval(mean, draws, numbers, np.ones(len(values)))
    return interval_of(mean, draws, numbers)


def p_value(differences: np.ndarray) -> float:
    """Twice the share of the resampled differences that lie on the rarer side of 0."""
    rarer = int(min((differences <= 0).sum(), (differences >= 0).sum()))
    tail = (rarer + 1) / (len(differences) + 1)  # the 1s keep a finite sample from giving 0
    return min(2 * tail, 1)


def lead(statistic: Statistic, a_sums: np.ndarray, b_sums: np.ndarray) -> np.ndarray:
    """Two systems' [..., C] counts -> [...] a's score minus b's, which is exactly 0 where they are tied."""
    difference = statistic.formula(a_sums) - statistic.formula(b_sums)

    # Smoothing gives a BLEU of 0 a trace of a score, which is steadily larger for one of the systems.
    a_is_zero = (a_sums[..., statistic.zero_without] == 0).any(axis=-1)
    b_is_zero = (b_sums[..., statistic.zero_without] == 0).any(axis=-1)
    tied = (a_is_zero & b_is_zero) | (abs(difference) < TIE)
    return np.where(tied, 0.0, difference)


def compare(a: Scores, b: Scores, seed: int = 0, groups: Groups | None = None) -> dict[str, Comparison]:
    """For two systems scored on the same items in the same order: a - b, its 95% interval and a two-sided p-value."""
    if a.corpus.keys() != b.corpus.keys() or a.count != b.count:
        raise ValueError("a paired comparison needs both systems scored on the same items with the same metrics")
    numbers = group_numbers(groups, a.count)
    student = student_for(numbers)

    # The same seed draws the same items for both, which is what makes the comparison paired.
    a_sums = resampled_sums(a.statistics, seed, groups)
    b_sums = resampled_sums(b.statistics, seed, groups)
    result = {}
    for name, statistic in a.statistics.items():
        difference = float(lead(statistic, statistic.counts.sum(axis=0), b.statistics[name].counts.sum(axis=0)))
        draws = lead(statistic, a_sums[name], b_sums[name])
        p = p_value(draws) if stand_alone(numbers) else student.p_value(difference, student.standard_error(draws))
        result[name] = Comparison(difference=difference, interval=interval_of(difference, draws, numbers), p=p)
    return result
