"""When a slide's caption should not be trusted: calibrated confidence, and distance from the training patches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .voting import Ballot

COMPONENTS = 256  # principal directions with a variance of their own; the others share one
MARGIN = 1.1  # a slide may lie this much further out than 95% of the validation slides do


@dataclass
class Doubt:
    """A Gaussian of the training patches' features (probabilistic PCA), and what validation data set."""

    centre: Tensor  # [width]
    spread: Tensor  # [width]
    directions: Tensor  # [width, k], orthonormal
    variances: Tensor  # [k + 1]: along each direction, then along any other
    farthest: float = 0.0  # the largest distance that still counts as familiar
    temperature: float = 1.0
    threshold: float = 0.0  # the least confidence that is ok

    @classmethod
    def of_features(cls, features: Tensor) -> "Doubt":
        features = features.double().cpu()
        centre, spread = features.mean(0), features.std(0, correction=0)
        spread = spread + 0.1 * spread.mean() + 1e-12
        standard = (features - centre) / spread
        variances, directions = torch.linalg.eigh(standard.T @ standard / len(standard))  # smallest first
        rest = max(1, len(variances) - min(COMPONENTS, len(features) // 10))
        variances = torch.cat([variances[rest:], variances[:rest].mean(0, keepdim=True)]) + 1e-2
        return cls(centre.float(), spread.float(), directions[:, rest:].float().contiguous(), variances.float())

    def distance(self, features: Tensor) -> float:
        """The median patch's squared Mahalanobis distance per dimension: about 1 for the average training patch."""
        standard = (features.cpu().double() - self.centre) / self.spread
        along = (standard @ self.directions.double()) ** 2
        squares = torch.cat([along, standard.square().sum(1, keepdim=True) - along.sum(1, keepdim=True)], dim=1)
        return float((squares / self.variances).sum(1).median()) / len(self.centre)

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(-1)

    def confidence(self, ballot: Ballot) -> float:
        """Vote agreement times the subtype's probability or, with no subtype head, the caption's."""
        sure = ballot.likelihood if ballot.logits is None else float(self.probabilities(ballot.logits).max())
        return ballot.captions[0][1] * sure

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
        self.farthest = max(1.0, MARGIN * float(torch.tensor(distances).quantile(0.95)))
        known = [
            (b.logits, subtype)
            for b, subtype in zip(ballots, subtypes, strict=True)
            if b.logits is not None and subtype >= 0
        ]
        if known:
            self.temperature = fit_temperature(torch.stack([k[0] for k in known]), torch.tensor([k[1] for k in known]))
        confidences = [*sorted(map(self.confidence, ballots)), 1.01]
        self.threshold = confidences[min(len(ballots), round(caution * (len(right) - sum(right))))]

    def reasons(self, ballot: Ballot, distance: float, stated: str | None, predicted: str | None) -> list[str]:
        """Why the result is uncertain; empty if it is ok. `stated` is the caption's subtype, `predicted` the head's."""
        found, confidence = [], self.confidence(ballot)
        if not distance <= self.farthest:
            found.append(
                f"the patches are unlike the training data (distance {distance:.2f}, limit {self.farthest:.2f})"
            )
        if predicted is not None and stated != predicted:
            found.append(f"the caption states {stated or 'no known diagnosis'}, but the subtype head says {predicted}")
        if confidence < self.threshold:
            found.append(f"confidence {confidence:.3f} is under the threshold {self.threshold:.3f}")
        return found


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The best on a grid. Labels are softened by 1 / (n + 2), so that a few easy slides do not claim certainty."""
    grid, soften = torch.logspace(-1, 1.3, 93), 1 / (len(labels) + 2)
    losses = [torch.nn.functional.cross_entropy(logits / t, labels, label_smoothing=soften) for t in grid]
    return float(grid[torch.stack(losses).argmin()])


def coverage_curve(confidences: Sequence[float], right: Sequence[bool]) -> list[tuple[float, float, float]]:
    """For each threshold, highest first: itself, the share of slides that reach it, and their accuracy."""
    points, correct = {}, 0
    for count, (confidence, good) in enumerate(sorted(zip(confidences, right, strict=True), reverse=True), 1):
        correct += good
        points[confidence] = confidence, count / len(right), correct / count
    return list(points.values())
