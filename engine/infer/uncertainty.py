"""Whether a caption is `ok`: only if nothing speaks against it. Here is all that can, for slides and for photos.

Training sets the limits, in train/evaluate.py and train/whole_checks.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.errors import InputError
from plaincap.data.statements import looks_like_an_identifier
from plaincap.data.tiling import SLIGHT_LOSS
from plaincap.metrics.diagnosis import Rule, is_trusted, stated, words_of
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.layers import END
from plaincap.nets.sgmt import SGMT

from .regions import Evidence, rival_warning, top_patches
from .results import REPORTS, Alternative, Result, Rival

COMPONENTS = 256  # the most principal directions with a variance of their own; the others share one
PATCHES_PER_COMPONENT = 10  # with fewer, a direction's variance is too noisy to keep
VARIANCE_FLOOR = 1e-2  # added to every variance, so that no direction counts without limit
UNPROVEN = "validation did not show that the model can be trusted: it was wrong too often, or had too few cases to tell"

NAMED_UNREADABLE = 5  # a result names this many unreadable files, and counts the rest
NOT_CALIBRATED = "the model's uncertainty is not calibrated; repeat its training command to finish the run"
INVENTED_DETAILS = "this model imitates full reports: sizes, counts, sides and other details are not read off the slide"
IDENTIFIER = "the caption has a date or a record number, which can only be another patient's"

# What `loops` looks for
SHORT_PHRASE = 2  # words. One this short must come three times in a row, and a longer one twice
LONGEST_PHRASE = 60
RUN = 4  # words
REPEATED_RUNS = 0.25  # a caption also loops if this share of its runs came earlier in it, however far back


@dataclass
class Uncertainty:
    """A Gaussian of the training patches' features (probabilistic PCA), and the limits that calibration sets."""

    centre: Tensor  # [width]
    spread: Tensor  # [width]
    directions: Tensor  # [width, k], orthonormal
    variances: Tensor  # [k + 1]: along each direction, then along any other
    farthest: float = 0.0  # the largest distance that still counts as familiar
    temperature: float = 1.0  # divides the subtype logits
    threshold: float = 0.0  # the least confidence that is ok; in a classifier, the diagnosis's probability

    @classmethod
    def of_features(cls, features: Tensor) -> "Uncertainty":
        """Fit the Gaussian to training patches' features, [N, width]."""
        features = features.cpu().double()  # Apple's GPU has no float64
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

    def confidence(self, logits: Tensor | None, likelihood: float, agreement: float) -> float:
        """A decoder's: the votes' agreement times the subtype's probability or, with no subtype head, the caption's."""
        return agreement * (likelihood if logits is None else float(self.probabilities(logits).max()))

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


class Coverage(NamedTuple):
    """How much of a bag a model has read."""

    used: np.ndarray  # the numbers of those patches
    total: int
    unreadable: list[str]  # why, for each patch that failed
    blank: bool  # all that were read are


@dataclass(frozen=True)
class Decoded:
    """What a model with a decoder made of one slide."""

    bag: Bag
    coverage: Coverage
    features: Tensor  # of a random sample of its patches
    tokens: tuple[int, ...]
    caption: str
    likelihood: float  # the caption's probability
    logits: Tensor | None  # of the subtypes
    evidence: list[Evidence]  # for the caption, and then for any rivals
    alternatives: list[Alternative]  # best first, beginning with the caption
    runner_up: str | None
    agreement: float = 1.0  # where draws vote, the share of them that gave the caption
    reasons: Sequence[str] = ()  # against the caption, that only its model knows


def judge(checkpoint: Checkpoint, slide: Decoded) -> Result:
    """A decoder's caption, with its evidence and every reason against it."""
    assert isinstance(checkpoint.model, SGMT)
    try:
        refuse_blank(slide.bag, slide.coverage)
    except InputError as error:
        return Result.failure(slide.bag.id, error)

    # A run saves its weights before it calibrates, so a model may have no thresholds yet.
    uncertainty = Uncertainty(**checkpoint.doubt) if checkpoint.doubt else Uncertainty.of_features(slide.features)
    confidence = uncertainty.confidence(slide.logits, slide.likelihood, slide.agreement)

    # The subtype head's answer.
    subtype = None
    probabilities = None
    if slide.logits is not None and checkpoint.subtypes:
        subtype = checkpoint.subtypes[int(slide.logits.argmax())]
        shares = uncertainty.probabilities(slide.logits).tolist()
        probabilities = {name: round(share, 4) for name, share in zip(checkpoint.subtypes, shares, strict=True)}

    # The caption is uncertain if it rests on unfamiliar patches, contradicts the head, or has low confidence,
    reasons = [NOT_CALIBRATED]
    if checkpoint.doubt:
        reasons = uncertainty.unfamiliar(uncertainty.distance(slide.features))
        reasons += contradiction(checkpoint, slide.caption, subtype)
        reasons += uncertainty.too_low(confidence)

    # or if it is broken, or has details that no slide shows.
    reasons += faults_of(slide.caption, slide.tokens, checkpoint.model.config.length)
    if checkpoint.about.get("text") == REPORTS:
        reasons.append(INVENTED_DETAILS)
    if looks_like_an_identifier(slide.caption):
        reasons.append(IDENTIFIER)
    reasons += slide.reasons

    result = Result(
        id=slide.bag.id,
        status="uncertain",
        caption=slide.caption,
        subtype=subtype,
        agreement=round(slide.agreement, 4),
        confidence=round(confidence, 4),
        runner_up=slide.runner_up,
        probabilities=probabilities,
        n_best=slide.alternatives[: checkpoint.decoding.get("n_best", 0)],
        assessable=True,
    )
    return with_evidence(result, reasons, slide.bag, slide.coverage, slide.evidence)


def with_evidence(
    result: Result, reasons: list[str], bag: Bag, coverage: Coverage, evidence: Sequence[Evidence]
) -> Result:
    """Finish the result of any slide model, which has its own `reasons` against the caption."""
    # The caption is also uncertain if part of the slide or its case was not read, or not as it is,
    reasons = [*reasons, *unread_tissue(coverage), *bag.warnings()]

    # or if a region or several votes speak for another diagnosis.
    rivals = []
    for one in evidence:
        if one.is_rival:
            top = top_patches(one, bag)
            rivals.append(Rival(finding=one.name, score=round(one.support, 4), top_patches=top))
            reasons.append(rival_warning(one, top))

    result = replace(
        result,
        subtype_probability=max(result.probabilities.values()) if result.probabilities else None,
        patches_total=coverage.total,
        patches_used=len(coverage.used),
        top_patches=top_patches(evidence[0], bag) if evidence else [],
        rivals=rivals,
    )
    return with_status(result, reasons, notes=[*unreadable_files(coverage), *bag.notes()])


def with_status(result: Result, reasons: Sequence[str], notes: Sequence[str] = ()) -> Result:
    """The one place where a caption gets its status. `notes` name files and flags, and say nothing against it."""
    return replace(result, status="uncertain" if reasons else "ok", warnings=[*reasons, *notes])


def contradiction(checkpoint: Checkpoint, caption: str, subtype: str | None) -> list[str]:
    """The reason, if the caption does not state the subtype that the head chose."""
    rule = trusted_rule(checkpoint)
    is_corrected = getattr(checkpoint.model.config, "own_words", False)  # see migrate.corrected_captions
    if subtype is None or rule is None or is_corrected:
        return []
    diagnosis = stated(rule, caption)
    if diagnosis == subtype:
        return []
    return [f"the caption states {diagnosis or 'no known diagnosis'}, but the subtype head says {subtype}"]


def overflow(bag: Bag) -> InputError:
    return InputError(f"{bag.id}: the model overflowed; check the features, or use --precision fp32")


def refuse_blank(bag: Bag, coverage: Coverage) -> None:
    if coverage.blank:
        where = bag.file_of(0) or "its first patch"
        raise InputError(f"{bag.id}: {where} and every other patch drawn is blank; give tissue")


def faults_of(caption: str, tokens: Sequence[int], length: int) -> list[str]:
    """Reasons against a caption whatever the image. `length` is the search's limit, which includes the end token."""
    faults = []
    if not any(character.isalnum() for character in caption):
        faults.append("the caption has no words")
    if loops(caption):
        faults.append("the caption repeats itself")
    if sum(token > END for token in tokens) >= length:
        faults.append("the caption was cut off at the length limit")
    return faults


def unread_tissue(coverage: Coverage) -> list[str]:
    """The reason, if the model saw too little of a bag to rule out a lesion in the rest."""
    seen = len(coverage.used)
    if coverage.total - seen <= SLIGHT_LOSS * coverage.total:
        return []
    if len(coverage.unreadable) > SLIGHT_LOSS * coverage.total or seen + len(coverage.unreadable) == coverage.total:
        return [f"only {seen} of {coverage.total} patches were read, as {len(coverage.unreadable)} are unreadable"]
    return [
        f"the votes saw {seen} of {coverage.total} patches and can miss a lesion; "
        "give more --votes, or train with --preset whole, which reads them all"
    ]


def unreadable_files(coverage: Coverage) -> list[str]:
    """Notes that name them."""
    causes = list(dict.fromkeys(coverage.unreadable))  # a tile that is cut up fails once for each of its patches
    notes = [f"left out {why}" for why in causes[:NAMED_UNREADABLE]]
    if len(causes) > NAMED_UNREADABLE:
        notes.append(f"left out {len(causes) - NAMED_UNREADABLE} more unreadable patches")
    return notes


def loops(caption: str) -> bool:
    """Whether a caption goes round in circles, as a decoder's does when it has lost its way."""
    words = words_of(caption)

    # A phrase of n words comes again at once if the next n words each equal the word n places back.
    for period in range(1, min(LONGEST_PHRASE, len(words) // 2) + 1):
        needed = 2 * period if period <= SHORT_PHRASE else period
        streak = 0
        for earlier, word in zip(words, words[period:], strict=False):
            streak = streak + 1 if word == earlier else 0
            if streak >= needed:
                return True

    runs = [tuple(words[start : start + RUN]) for start in range(len(words) - RUN + 1)]
    return len(runs) - len(set(runs)) > REPEATED_RUNS * len(runs)


def trusted_rule(checkpoint: Checkpoint) -> Rule | None:
    """The diagnosis classifier, if it is good enough to have a say in a slide's status."""
    return checkpoint.rule if checkpoint.rule and is_trusted(checkpoint.rule) else None
