"""From a slide's bag to its Result, by the model of --preset whole.

chunks of patches -> backbone -> each patch's logits -> the slide's probabilities -> the statements that pass
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.catalogue import Caption, Catalogue, Claim
from plaincap.data.errors import InputError
from plaincap.data.sampling import Stream
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.sgmt import PatchModel
from plaincap.nets.whole import Patches, SlideClassifier, SlideLogits

from ..console import Progress
from ..devices import World
from .regions import Evidence, patch_odds, rival_odds, rivals_of, scored
from .results import CANNOT_ASSESS, NO_STATEMENT, Alternative, Result, Stated
from .uncertainty import NOT_CALIBRATED, Coverage, Uncertainty, overflow, refuse_blank, with_evidence


class Classified(NamedTuple):
    """What the classifiers make of one slide."""

    coverage: Coverage
    scored: SlideLogits  # its patches are in the order of coverage.used
    sample: Tensor  # the features of some random patches


def patches_of(model: PatchModel, stream: Stream, world: World, progress: bool = False) -> Iterator[Patches]:
    """A slide's features, chunk by chunk."""
    meter = Progress("patches", stream.total)
    for chunk in stream:
        features = model.features(world.send(torch.from_numpy(chunk.inputs)))
        yield Patches(features, world.send(torch.from_numpy(chunk.random_keys)))
        if progress:
            meter.update(int(chunk.patches[-1]) + 1, stream.bag.id)
    meter.clear()


def coverage_of(stream: Stream) -> Coverage:
    """Of a stream that has been read to its end."""
    return Coverage(np.array(stream.patches), stream.total, stream.unreadable, stream.blank)


def classify(
    checkpoint: Checkpoint, bag: Bag, world: World, fold: int | None = None, progress: bool = False
) -> Classified:
    """All of a slide's patches through the backbone and the classifiers of one fold, or of their average."""
    model = checkpoint.model
    assert isinstance(model, SlideClassifier)
    stream = Stream(bag, 1, checkpoint.decoding["seed"], mapper=world.ahead)
    held = Patches(model.centre.new_empty(0, model.feature_width), model.centre.new_empty(0))

    def chunks() -> Iterator[Tensor]:
        nonlocal held
        for patches in patches_of(model, stream, world, progress):
            features = torch.cat([held.features, patches.features])
            random_keys = torch.cat([held.random_keys, patches.random_keys])
            held = Patches(features, random_keys).sample(checkpoint.decoding["patches"])
            yield patches.features

    with world.autocast():
        scored = model.score_slide(chunks(), fold)
    if not scored.logits.isfinite().all():
        raise overflow(bag)
    return Classified(coverage_of(stream), scored, held.features.cpu())


def possible(span: slice, allowed: Collection[int]) -> list[int]:
    """A head's classes, without the diagnoses that what is given rules out."""
    return [number for number in range(span.start, span.stop) if span.start > 0 or number in allowed]


def probabilities_of(model: SlideClassifier, logits: Tensor, allowed: Collection[int]) -> list[float]:
    """Of every class, from a slide's logits."""
    ruled_out = [number for number in range(model.config.heads[0]) if number not in allowed]
    return model.probabilities(logits.index_fill(0, torch.tensor(ruled_out, dtype=torch.long), -math.inf)).tolist()


class Describer:
    """A classifier with its catalogue and thresholds."""

    def __init__(self, checkpoint: Checkpoint, world: World) -> None:
        assert isinstance(checkpoint.model, SlideClassifier) and checkpoint.catalogue
        self.checkpoint = checkpoint
        self.world = world
        self.model = checkpoint.model
        self.catalogue = Catalogue.of(checkpoint.catalogue)
        # A run saves its weights before it calibrates.
        self.uncertainty = Uncertainty(**checkpoint.doubt) if checkpoint.doubt else None

        # What each class is called: a subtype, or a statement. "None of them" has no name.
        self.names = dict(enumerate(checkpoint.subtypes))
        for first, head in self.catalogue.numbered():
            self.names |= {number: statement.text for number, statement in enumerate(head.statements, first)}

    def __call__(self, bag: Bag, known: Mapping[str, str], progress: bool = False) -> tuple[Result, list[Evidence]]:
        """The result, with the evidence for its diagnosis and statements and then for any rivals.

        `known` has the slide's values in the columns of --given. A slide that cannot be captioned raises.
        """
        try:
            self.catalogue.check_given(known)
        except InputError as error:
            raise InputError(f"{bag.id}: {error}") from None
        allowed = self.catalogue.allowed(known)
        slide = classify(self.checkpoint, bag, self.world, progress=progress)
        refuse_blank(bag, slide.coverage)

        # The diagnoses, likeliest first. Each has a caption of its own.
        temperature = self.uncertainty.temperature if self.uncertainty else 1
        logits = self.model.mixed(self.model.parts(slide.scored)) / temperature
        probabilities = probabilities_of(self.model, logits, allowed)
        diagnoses = sorted(possible(self.model.spans[0], allowed), key=lambda number: -probabilities[number])
        best = diagnoses[0]
        caption = self.catalogue.caption(best, probabilities, allowed)

        by_subtype = {name: round(probabilities[number], 4) for number, name in enumerate(self.checkpoint.subtypes)}
        result = Result(
            bag.id, "uncertain", subtype=self.names.get(best), agreement=1.0, probabilities=by_subtype or None
        )
        n_best = self.checkpoint.decoding.get("n_best", 0)

        # A slide that is unlike the training data is declined: no word of its result's text names a diagnosis.
        if self.uncertainty and (unfamiliar := self.uncertainty.unfamiliar(self.uncertainty.distance(slide.sample))):
            listed = [Alternative(caption=CANNOT_ASSESS, score=0.0)]
            result = replace(result, caption=CANNOT_ASSESS, confidence=0.0, assessable=False, n_best=listed[:n_best])
            return with_evidence(result, unfamiliar, bag, slide.coverage, []), []

        evidence = self._evidence(slide, best, caption, allowed)
        rivals = [one.name for one in evidence if one.is_rival]

        # The captions that the other diagnoses would have. The runner-up is the strongest rival's.
        listed = [Alternative(caption=caption.text or NO_STATEMENT, score=round(probabilities[best], 4))]
        runner_up = None
        for other in diagnoses[1:]:
            if text := self.catalogue.caption(other, probabilities, allowed).text:
                listed.append(Alternative(caption=text, score=round(probabilities[other], 4)))
                if rivals and rivals[0] == self.names[other]:
                    runner_up = text

        result = replace(
            result,
            caption=caption.text or NO_STATEMENT,
            confidence=round(caption.confidence, 4),
            assessable=True,
            statements=[_as_stated(claim) for claim in caption.claims],
            runner_up=runner_up,
            n_best=listed[:n_best],
        )
        reasons = self._reasons(caption, probabilities[best])
        return with_evidence(result, reasons, bag, slide.coverage, evidence), evidence

    def _reasons(self, caption: Caption, diagnosis_probability: float) -> list[str]:
        """Why the caption may not be true as a whole."""
        if self.uncertainty is None:
            return [NOT_CALIBRATED]
        reasons = self.uncertainty.too_low(diagnosis_probability, "the diagnosis's probability")

        # Where there was no diagnosis to choose, the slide has had no say in a caption without details.
        if not caption.text or (len(self.catalogue.wordings) == 1 and not caption.details):
            reasons.append("no checked statement is likely enough")
        return reasons

    def _evidence(
        self, slide: Classified, diagnosis: int, caption: Caption, allowed: Collection[int]
    ) -> list[Evidence]:
        """The diagnosis may have rivals or, without subtypes, each statement may."""
        has_diagnosis = bool(self.checkpoint.subtypes)
        stated = [diagnosis] if has_diagnosis and caption.text else []
        stated += [claim.number for claim in caption.details if claim.number is not None]

        evidence = []
        rivals = []
        for number in stated:
            span = next(span for span in self.model.spans if number < span.stop)
            classes = possible(span, allowed)
            odds = odds_against(self.model, slide.scored, classes, number)
            evidence.append(scored(self.names[number], slide.coverage.used, odds[:, classes.index(number)]))
            if has_diagnosis and number != diagnosis:
                continue
            limits = self.model.region_limits[number, classes].cpu()
            for place in rivals_of(odds, classes.index(number), limits):
                if name := self.names.get(classes[place]):
                    rivals.append(scored(name, slide.coverage.used, odds[:, place], float(limits[place])))
        return evidence + rivals


def _as_stated(claim: Claim) -> Stated:
    statement = claim.statement
    return Stated(
        field=statement.field, value=statement.value, probability=round(claim.probability, 4), stated=claim.stated
    )


def odds_against(model: SlideClassifier, slide: SlideLogits, classes: list[int], stated: int) -> Tensor:
    """[patches, classes]: the `rival_odds` of one head's classes, of which one is stated."""
    logits = slide.logits[:, classes] * model.sharpness[classes]
    return rival_odds(patch_odds(logits), classes.index(stated))
