"""When a caption should not be trusted: calibrated confidence, and distance from the training patches.

A photo counts as a slide of one patch, with one vote and no subtype head.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .voting import Ballot

COMPONENTS = 256  # the most principal directions with a variance of their own; the others share one
PATCHES_PER_COMPONENT = 10  # with fewer, a direction's variance is too noisy to keep
VARIANCE_FLOOR = 1e-2  # added to every variance, so that no direction counts without limit
FAMILIAR_SHARE = 0.95
MARGIN = 1.1  # a slide may lie this much further out than that share of the validation slides do
NOTHING_IS_OK = 1.01  # a threshold above any confidence
THRESHOLDS_TRIED = 1000  # at most
SIGNIFICANCE = 0.01  # stricter than is usual, since the validation data has also picked the best epoch
UNPROVEN = "validation did not show that the model can be trusted: it was wrong too often, or had too few cases to tell"


@dataclass
class Doubt:
    """A Gaussian of the training patches' features (probabilistic PCA), and the limits that `calibrate` sets."""

    centre: Tensor  # [width]
    spread: Tensor  # [width]
    directions: Tensor  # [width, k], orthonormal
    variances: Tensor  # [k + 1]: along each direction, then along any other
    farthest: float = 0.0  # the largest distance that still counts as familiar
    temperature: float = 1.0  # divides the subtype logits
    threshold: float = 0.0  # the least confidence that is ok; in a classifier, the diagnosis's probability

    @classmethod
    def of_features(cls, features: Tensor) -> "Doubt":
        """Fit the Gaussian to training patches' features, [N, width]."""
        features = features.double().cpu()
        count, width = features.shape

        # Standardise each feature, without blowing up one that is nearly constant.
        centre = features.mean(0)
        spread = features.std(0, correction=0)
        spread = spread + 0.1 * spread.mean() + 1e-12
        standard = (features - centre) / spread

        # Find the principal directions, which come with the smallest variance first.
        variances, directions = torch.linalg.eigh(standard.T @ standard / count)

        # Keep the largest. The others, of which there is at least one, share their mean variance.
        kept = min(COMPONENTS, count // PATCHES_PER_COMPONENT)
        others = max(1, width - kept)
        shared_variance = variances[:others].mean(0, keepdim=True)
        variances = torch.cat([variances[others:], shared_variance]) + VARIANCE_FLOOR
        return cls(
            centre=centre.float(),
            spread=spread.float(),
            directions=directions[:, others:].float().contiguous(),
            variances=variances.float(),
        )

    def distance(self, features: Tensor) -> float:
        """The median patch's squared Mahalanobis distance per dimension: about 1 for the average training patch."""
        standard = (features.cpu().double() - self.centre) / self.spread

        # Split each patch's squared length into the part along each direction, and what is left.
        along = (standard @ self.directions.double()) ** 2
        left = standard.square().sum(1, keepdim=True) - along.sum(1, keepdim=True)
        distances = (torch.cat([along, left], dim=1) / self.variances).sum(1)
        return float(distances.median()) / len(self.centre)

    def probabilities(self, logits: Tensor) -> Tensor:
        """The subtypes' calibrated probabilities."""
        return (logits / self.temperature).softmax(-1)

    def confidence(self, ballot: Ballot) -> float:
        """Vote agreement times the subtype's probability or, with no subtype head, the caption's."""
        _, agreement = ballot.captions[0]
        if ballot.logits is None:
            return agreement * ballot.likelihood
        return agreement * float(self.probabilities(ballot.logits).max())

    def calibrate(
        self,
        ballots: Sequence[Ballot],
        distances: Sequence[float],
        subtypes: Sequence[int],
        right: Sequence[bool],
        caution: float,
    ) -> None:
        """From validation slides: their true subtypes (-1 if unknown), and whether each caption was right.

        The threshold sets aside the least confident slides, `caution` of them for each that is wrong. Seeking a given
        accuracy instead is unsteady on a few dozen slides, where one confident mistake can halve what is kept.
        """
        self.farthest = farthest_familiar(distances)

        # The temperature, from the slides whose subtype is known.
        logits = []
        labels = []
        for ballot, subtype in zip(ballots, subtypes, strict=True):
            if ballot.logits is not None and subtype >= 0:
                logits.append(ballot.logits)
                labels.append(subtype)
        if labels:
            self.temperature = fit_temperature(torch.stack(logits), torch.tensor(labels))

        # The threshold is the lowest confidence that is not set aside.
        confidences = sorted(self.confidence(ballot) for ballot in ballots)
        wrong = len(right) - sum(right)
        set_aside = round(caution * wrong)
        self.threshold = confidences[set_aside] if set_aside < len(confidences) else NOTHING_IS_OK

    def reasons(
        self,
        ballot: Ballot,
        distance: float,
        stated: str | None = None,
        predicted: str | None = None,
        subject: str = "the patches are",
    ) -> list[str]:
        """Why the result is uncertain; empty if it is ok. `stated` is the caption's subtype, `predicted` the head's."""
        found = self.unfamiliar(distance, subject)
        if predicted is not None and stated != predicted:
            found.append(f"the caption states {stated or 'no known diagnosis'}, but the subtype head says {predicted}")
        return found + self.too_low(self.confidence(ballot))

    def unfamiliar(self, distance: float, subject: str = "the patches are") -> list[str]:
        """The reason, if the distance is past the limit or NaN."""
        if distance <= self.farthest:
            return []
        return [f"{subject} unlike the training data (distance {distance:.2f}, limit {self.farthest:.2f})"]

    def too_low(self, confidence: float, name: str = "confidence") -> list[str]:
        """The reason, if the confidence is under the threshold."""
        if self.threshold > 1:
            return [UNPROVEN]
        if confidence < self.threshold:
            return [f"{name} {confidence:.3f} is under the threshold {self.threshold:.3f}"]
        return []


def farthest_familiar(distances: Sequence[float]) -> float:
    """How far out a slide may lie, from held-out slides' distances. The average training patch, at 1, is familiar."""
    return max(1.0, MARGIN * float(torch.tensor(distances).quantile(FAMILIAR_SHARE)))


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The best on a grid. Labels are softened by 1 / (n + 2), so that a few easy slides do not claim certainty."""
    temperatures = torch.logspace(-1, 1.3, steps=93)  # 0.1 to 20, each 6% above the last
    smoothing = 1 / (len(labels) + 2)
    losses = [F.cross_entropy(logits / temperature, labels, label_smoothing=smoothing) for temperature in temperatures]
    return float(temperatures[torch.stack(losses).argmin()])


def patient_shares(outcomes: Sequence[bool], patients: Sequence[Hashable]) -> list[float]:
    """For each patient, the share of the outcomes that are true. One patient's slides are right or wrong together."""
    by_patient = defaultdict(list)
    for outcome, patient in zip(outcomes, patients, strict=True):
        by_patient[patient].append(outcome)
    return [fmean(own) for own in by_patient.values()]


def beats_guessing(right: Sequence[float], chance: float) -> bool:
    """A one-sided binomial test: whether these patients are right more often than a guess that has this `chance`."""
    if chance >= 1:
        return False
    count = len(right)
    tail = 0.0
    for hits in range(math.floor(math.fsum(right)), count + 1):
        log_ways = math.lgamma(count + 1) - math.lgamma(hits + 1) - math.lgamma(count - hits + 1)
        tail += math.exp(log_ways + hits * math.log(chance) + (count - hits) * math.log1p(-chance))
    return tail < SIGNIFICANCE


class CoveragePoint(NamedTuple):
    """What one threshold of confidence would keep."""

    threshold: float
    coverage: float  # the share of slides that reach it
    accuracy: float  # of those slides


def coverage_curve(confidences: Sequence[float], right: Sequence[bool]) -> list[CoveragePoint]:
    """A point for each distinct confidence, highest first."""
    surest_first = sorted(zip(confidences, right, strict=True), reverse=True)
    points = {}
    correct = 0
    for kept, (confidence, is_right) in enumerate(surest_first, start=1):
        correct += is_right
        # A slide of the same confidence replaces this point, so that equals are kept or dropped together.
        points[confidence] = CoveragePoint(confidence, coverage=kept / len(right), accuracy=correct / kept)
    return list(points.values())


def least_confidence(
    confidences: Sequence[float], right: Sequence[bool], accuracy: float, groups: Sequence[Hashable] | None = None
) -> float:
    """The lowest threshold above which the cases have this accuracy, at the lower end of its one-sided 95% interval.

    It is 0 if all of them together have it. The cases of a group, such as a site, may be right or wrong together.
    """
    numbers: dict[Hashable, int] = {}
    group_of = torch.tensor([numbers.setdefault(group, len(numbers)) for group in groups or range(len(right))])
    hits = torch.tensor(right, dtype=torch.float64)
    sureness = torch.tensor(confidences, dtype=torch.float64)

    levels = sorted(set(confidences))
    for threshold in levels[:: len(levels) // THRESHOLDS_TRIED + 1]:
        kept = sureness >= threshold
        share = hits[kept].mean()
        residuals = hits[kept] - share
        by_group = torch.bincount(group_of[kept], residuals)
        error = max(residuals.norm(), by_group.norm()) / kept.sum()
        if share - 1.645 * error >= accuracy:
            return 0.0 if kept.all() else threshold
    return NOTHING_IS_OK
