"""How well a model names each slide's subtype: the figures of a diagnostic study, with 95% intervals.

>>> predictions = [Prediction("polyp"), Prediction("polyp"), Prediction("cancer"), Prediction(None)]
>>> scores = clinical_scores(["polyp", "cancer", "cancer", "cancer"], predictions)
>>> scores["head_accuracy"], scores["classes"]["polyp"]["sensitivity"], scores["auroc"]
(0.5, 1.0, None)

- A failed prediction is wrong for every class: it is a false negative of its own and a false positive of the others,
  and ranks worst in AUROC. It has no confidence, so the calibration error leaves it out.
- A true subtype that the model lacks has a probability of 0. So its sensitivity is 0 and its AUROC one half.
- A subtype that no slide truly has has no sensitivity or AUROC, and is no part of the means over classes.
- A figure that is undefined is None, as are AUROC and specificity where all slides have one subtype.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .scores import (
    LEVEL,
    RESAMPLES,
    Comparison,
    Groups,
    Statistic,
    count_groups,
    group_numbers,
    mean_interval,
    resampled,
    share_interval,
    student_for,
    times_drawn,
)

# The formulas. Each scores many bootstrap draws at once: `times` is [draws, slides], how often each slide is in each
# draw, and a row of ones is the cohort itself. A figure is NaN on a draw that lacks the slides which it needs.

BINS = 10  # of confidence, of equal width, for the calibration error


class Figure(NamedTuple):
    """A figure from 0 to 1."""

    formula: Callable[[np.ndarray], np.ndarray]  # times -> [draws]
    weights: np.ndarray  # [slides]: how much each counts in it


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where the denominator is 0."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def share(hits: np.ndarray, among: np.ndarray) -> Figure:
    """The share of hits among some of the slides. Both are [slides] masks."""
    counts = np.column_stack([hits & among, among]).astype(float)
    return Figure(lambda times: ratio(*(times @ counts).T), counts[:, 1])


def f1(is_called: np.ndarray, is_true: np.ndarray) -> Figure:
    """The harmonic mean of sensitivity and positive predictive value. Both are [slides] masks."""
    twice_the_hits = 2.0 * (is_called & is_true)
    sizes = is_called.astype(float) + is_true
    return Figure(lambda times: ratio(times @ twice_the_hits, times @ sizes), (is_called | is_true).astype(float))


def auroc(scores: np.ndarray, positive: np.ndarray) -> Figure:
    """The chance that a positive slide has a higher score than a negative one. A tie counts half."""
    positives = np.flatnonzero(positive)
    negatives = np.flatnonzero(~positive)

    # Sort the negatives once, and find where each positive falls among them.
    negatives = negatives[scores[negatives].argsort()]
    below = np.searchsorted(scores[negatives], scores[positives], side="left")
    below_or_tied = np.searchsorted(scores[negatives], scores[positives], side="right")

    def formula(times: np.ndarray) -> np.ndarray:
        # lowest[:, k] is how many slides a draw has of the k lowest negatives.
        lowest = np.zeros((len(times), len(negatives) + 1))
        np.cumsum(times.take(negatives, axis=1), axis=1, out=lowest[:, 1:])
        beaten = (lowest[:, below] + lowest[:, below_or_tied]) / 2
        drawn = times[:, positives]
        return ratio((drawn * beaten).sum(axis=1), drawn.sum(axis=1) * lowest[:, -1])

    # Each side carries half of the figure, however few slides it has.
    weights = np.where(positive, len(negatives), len(positives)).astype(float)
    return Figure(formula, weights)


def macro(figures: list[Figure]) -> Figure:
    """The mean of the figures, of one class each. A draw's mean is over the classes that it holds."""

    def formula(times: np.ndarray) -> np.ndarray:
        values = np.array([figure.formula(times) for figure in figures])
        return ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))

    weights = np.zeros(len(figures[0].weights))
    for figure in figures:
        if figure.weights.any():
            weights += figure.weights / figure.weights.sum()
    return Figure(formula, weights)


# The figures of a study

FAILED = "(failed)"  # the confusion matrix's label for a failed prediction
ROUNDING = 1e-4  # how far above 1 a probability may be
HEADLINE = ("head_accuracy", "head_balanced_accuracy", "auroc", "calibration_error", "ok_share", "ok_accuracy")

# Of one subtype against the rest. "ppv" is the positive predictive value, and "ok_share" is of the slides that have it.
CLASS_FIGURES = ("sensitivity", "specificity", "ppv", "f1", "auroc", "ok_share")

# What is returned is ready for JSON, and docs/metrics.md explains its keys.
ClinicalScores = dict[str, Any]
Interval = list[float] | None  # the low and high ends
Confusion = dict[str, list]  # counts[i][j] is the number of slides of subtype labels[i] that the head calls labels[j]


class Estimate(NamedTuple):
    """A figure on the cohort, and its interval. Both are None if it is undefined."""

    value: float | None = None
    interval: Interval = None


@dataclass(frozen=True)
class Prediction:
    """What a model says of one slide. It has failed if it has no subtype, or the status "error"."""

    subtype: str | None
    probabilities: Mapping[str, float] | None = None
    status: str | None = None

    @property
    def failed(self) -> bool:
        return not self.subtype or self.status == "error"

    def probability(self, subtype: str | None) -> float:
        """0 for a subtype that it does not list."""
        return self.probabilities.get(subtype, 0.0) if self.probabilities and subtype is not None else 0.0


def check_slides(truth: Sequence[str], predictions: Sequence[Prediction]) -> None:
    """Raises ValueError unless each slide has a true subtype and a well-formed prediction."""
    if isinstance(truth, str) or len(truth) != len(predictions) or len(truth) == 0:
        raise ValueError(
            f"cannot score {len(predictions)} predictions against {len(truth)} true subtypes; "
            "give two lists with one entry a slide"
        )
    for i, (subtype, prediction) in enumerate(zip(truth, predictions, strict=True)):
        if not isinstance(subtype, str) or not subtype:
            raise ValueError(f"truth[{i}] is {subtype!r}, not a subtype's name; leave out the slides that have none")
        if not isinstance(prediction, Prediction) or not isinstance(prediction.subtype, str | None):
            raise ValueError(f"predictions[{i}] is {prediction!r:.60}; give a Prediction of a subtype's name or None")
        if prediction.probabilities is not None and not are_probabilities(prediction.probabilities):
            raise ValueError(
                f"predictions[{i}] has the probabilities {prediction.probabilities!r:.60}; "
                "give {subtype: a number from 0 to 1}"
            )


def are_probabilities(values: object) -> bool:
    if not isinstance(values, Mapping):
        return False
    return all(isinstance(value, Real) and 0 <= float(value) <= 1 + ROUNDING for value in values.values())


def called_subtypes(predictions: Sequence[Prediction]) -> list[str]:
    """Each slide's predicted subtype, or FAILED."""
    return [FAILED if prediction.failed else str(prediction.subtype) for prediction in predictions]


def has_probabilities(predictions: Sequence[Prediction]) -> np.ndarray:
    """[slides]: whether each prediction has any. A failed one's do not count."""
    return np.array([bool(prediction.probabilities) and not prediction.failed for prediction in predictions])


def ranking(subtype: str, positive: np.ndarray, predictions: Sequence[Prediction]) -> np.ndarray:
    """Each slide's score for a subtype. One without probabilities ranks last for its own, and first for every other."""
    scores = np.array([prediction.probability(subtype) for prediction in predictions])
    return np.where(has_probabilities(predictions), scores, np.where(positive, -np.inf, np.inf))


def roc_curve(subtype: str, truth: Sequence[str], predictions: Sequence[Prediction]) -> list[tuple[float, float]]:
    """The false and true positive rates at each threshold, from the highest. Some slides must have it, and some not."""
    positive = np.array(truth, dtype=str) == subtype
    _, rank = np.unique(-ranking(subtype, positive, predictions), return_inverse=True)
    false_rates = np.bincount(rank, ~positive).cumsum() / (~positive).sum()
    true_rates = np.bincount(rank, positive).cumsum() / positive.sum()
    return [(0.0, 0.0), *zip(false_rates.tolist(), true_rates.tolist(), strict=True)]


def notices_on(truth: Sequence[str], predictions: Sequence[Prediction], groups: Groups | None) -> list[str]:
    """The cases that lower or limit the figures, each in a line."""
    notices = []
    failed = sum(prediction.failed for prediction in predictions)
    if failed:
        notices.append(f"{failed} of the {len(truth)} slides have no predicted subtype, and count as wrong")

    scored = int(has_probabilities(predictions).sum())
    unscored = len(truth) - failed - scored
    if scored and unscored:
        notices.append(f"{unscored} predictions have no probabilities, and rank worst in AUROC")

    # The subtypes that the model knows are those that it names or gives a probability.
    known = set(called_subtypes(predictions))
    for prediction in predictions:
        known.update(prediction.probabilities or ())
    lacking = ", ".join(repr(str(subtype)) for subtype in sorted(set(truth) - known))
    if lacking:
        notices.append(f"no prediction names these true subtypes, so all their slides count as wrong: {lacking}")

    if len(set(truth)) == 1:
        notices.append("all the slides have one subtype, so AUROC and its specificity are undefined")
    if groups is not None and len(set(groups)) == 1 and set(groups).isdisjoint([None, ""]):
        notices.append("all the slides are of one group, so the intervals resample slides and hold for it alone")
    return notices


def estimates(figures: dict[str, Figure], numbers: np.ndarray, seed: int) -> dict[str, Estimate]:
    """Every figure on the cohort itself, with its interval, from the same draws of the groups."""
    batches = defaultdict(list)
    for batch in times_drawn(numbers, RESAMPLES, seed):
        times = batch.astype(float)
        for name, figure in figures.items():
            batches[name].append(figure.formula(times))

    found: dict[str, Estimate] = defaultdict(Estimate)
    for name, figure in figures.items():
        value = figure.formula(np.ones((1, len(numbers)))).item()
        draws = np.concatenate(batches[name])
        if not math.isnan(value):
            interval = share_interval(value, draws[np.isfinite(draws)], numbers, figure.weights)
            found[name] = Estimate(value, list(interval))
    return found


def calibration_error(predictions: Sequence[Prediction], right: np.ndarray, numbers: np.ndarray, seed: int) -> Estimate:
    """The gap between confidence and accuracy, averaged over bins of confidence, where there are probabilities."""
    scored = has_probabilities(predictions).astype(float)
    if not scored.any():
        return Estimate()
    confidence = np.array([prediction.probability(prediction.subtype) for prediction in predictions], dtype=float)
    inner_edges = np.linspace(0, 1, BINS + 1)[1:-1]
    bins = np.searchsorted(inner_edges, confidence)  # a bin holds its upper edge
    slide_gaps = np.eye(BINS)[bins] * ((right - confidence) * scored)[:, None]  # [slides, BINS]

    def gaps(times: np.ndarray) -> np.ndarray:
        """[draws, BINS]: each bin's accuracy minus its confidence, times its share of the slides."""
        return ratio(times @ slide_gaps, (times @ scored)[:, None])

    cohort = gaps(np.ones((1, len(scored))))
    error = float(abs(cohort).sum())
    draws = np.concatenate([gaps(times) for times in times_drawn(numbers, RESAMPLES, seed)])
    draws = draws[np.isfinite(draws).all(axis=1)]
    student = student_for(numbers, scored)
    _, high = student.interval(error, student.standard_error(abs(draws).sum(axis=1)))

    # Chance gives even a calibrated model some gap in every bin, so the figure errs upwards. The lower end allows for
    # all the gaps that chance could have made.
    by_chance = float(np.quantile(abs(draws - cohort).sum(axis=1), LEVEL))
    return Estimate(error, [max(error - by_chance, 0.0), min(high, 1.0)])


def clinical_scores(
    truth: Sequence[str], predictions: Sequence[Prediction], seed: int = 0, groups: Groups | None = None
) -> ClinicalScores:
    """Score each slide's prediction against its true subtype. The intervals resample `groups`, or else the slides."""
    check_slides(truth, predictions)
    numbers = group_numbers(groups, len(truth))
    true = np.array(truth, dtype=str)
    called = np.array(called_subtypes(predictions))
    right = called == true
    failed = called == FAILED
    everyone = np.ones(len(true), dtype=bool)
    ok = np.array([prediction.status == "ok" for prediction in predictions])
    has_statuses = any(prediction.status not in (None, "error") for prediction in predictions)
    is_ranked = has_probabilities(predictions).any()

    # Each subtype against the rest, as far as the predictions allow.
    subtypes = sorted({*true.tolist(), *called[~failed].tolist()})
    figures = {}
    for subtype in subtypes:
        positive = true == subtype
        is_called = (called == subtype) | (failed & ~positive)
        figures[f"sensitivity {subtype}"] = share(right, among=positive)
        figures[f"specificity {subtype}"] = share(~is_called, among=~positive)
        figures[f"ppv {subtype}"] = share(right, among=is_called)
        figures[f"f1 {subtype}"] = f1(is_called, positive)
        if is_ranked:
            figures[f"auroc {subtype}"] = auroc(ranking(subtype, positive, predictions), positive)
        if has_statuses:
            figures[f"ok_share {subtype}"] = share(ok, among=positive)

    # The whole cohort.
    figures["head_accuracy"] = share(right, among=everyone)
    figures["head_balanced_accuracy"] = macro([figures[f"sensitivity {subtype}"] for subtype in subtypes])
    if is_ranked:
        figures["auroc"] = macro([figures[f"auroc {subtype}"] for subtype in sorted(set(true.tolist()))])
    if has_statuses:
        figures["ok_share"] = share(ok, among=everyone)
        figures["ok_accuracy"] = share(right, among=ok)

    found = estimates(figures, numbers, seed)
    found["calibration_error"] = calibration_error(predictions, right, numbers, seed)

    classes: dict[str, dict[str, Any]] = {subtype: {"slides": int((true == subtype).sum())} for subtype in subtypes}
    for subtype, own in classes.items():
        for name in CLASS_FIGURES:
            own[name], own[f"{name}_interval"] = found[f"{name} {subtype}"]
    return {
        **{name: found[name].value for name in HEADLINE},
        "intervals": {name: found[name].interval for name in HEADLINE},
        "classes": classes,
        "confusion": confusion_matrix(called.tolist(), true.tolist()),
        "failed": int(failed.sum()),
        "resampled": count_groups(numbers),  # the groups, or slides, that the intervals rest on
        "notices": notices_on(truth, predictions, groups),
    }


def compare_accuracy(
    truth: Sequence[str], a: Sequence[Prediction], b: Sequence[Prediction], seed: int = 0, groups: Groups | None = None
) -> Comparison:
    """For two systems on the same slides in the same order: a's accuracy minus b's, its 95% interval and p."""
    check_slides(truth, a)
    check_slides(truth, b)
    true = np.array(truth, dtype=str)
    a_right = true == called_subtypes(a)
    b_right = true == called_subtypes(b)
    gains = a_right.astype(float) - b_right
    difference = float(gains.mean())

    student = student_for(group_numbers(groups, len(truth)))
    draws = resampled({"gain": Statistic.mean(gains)}, seed, groups)["gain"]

    # Two good systems differ on few slides, and the draws then vary too little. So the variance counts one more slide
    # that a alone gets right, and one more that b does.
    error = math.sqrt(student.standard_error(draws) ** 2 + 2 / len(truth) ** 2)
    low, high = student.interval(difference, error)
    interval = (max(low, -1.0), min(high, 1.0))
    return Comparison(difference=difference, interval=interval, p=student.p_value(difference, error))


def confusion_matrix(predicted: Sequence[str], truth: Sequence[str]) -> Confusion:
    """Rows are the true subtypes, and columns the predicted ones."""
    labels = sorted({*truth, *predicted})
    pairs = Counter(zip(truth, predicted, strict=True))
    return {"labels": labels, "counts": [[pairs[row, column] for column in labels] for row in labels]}


def stated_scores(
    in_captions: Sequence[str | None],
    in_references: Sequence[str | None],
    truth: Sequence[str],
    head: Sequence[str] | None,
    groups: Groups | None = None,
) -> dict[str, Any]:
    """Accuracy of the subtypes that captions state and, given its predictions, of the head. Stating none is wrong."""
    true = np.array(truth, dtype=object)
    right = true == in_captions
    scores: dict[str, Any] = {
        "diagnosis_accuracy": float(right.mean()),
        "diagnosis_interval": list(mean_interval(right, groups=groups)),
        "rule_accuracy_on_references": float(np.mean(true == in_references)),  # it tests the rule itself
    }
    if head is None:
        return scores

    called = np.array(head, dtype=object)
    recalls = [np.mean(called[true == subtype] == subtype) for subtype in sorted(set(truth))]
    return scores | {
        "head_accuracy": float(np.mean(called == true)),
        "head_balanced_accuracy": float(np.mean(recalls)),
        "head_caption_disagreement": float(np.mean(called != in_captions)),
        "confusion": confusion_matrix(head, truth),
    }
