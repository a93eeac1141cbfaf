"""From a slide's bag to its Result, by the model of --preset whole.

chunks of patches -> backbone -> each patch's logits -> the slide's probabilities -> the statements that pass
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.catalogue import Caption, Catalogue, Claim
from plaincap.data.sampling import Sample
from plaincap.data.streaming import Stream
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.classifier import Scan, SlideClassifier
from plaincap.nets.doubt import Doubt
from plaincap.nets.regions import patch_odds, rival_odds, rivals_of
from plaincap.nets.whole import Patches

from .devices import World
from .findings import Finding, scored, top_patches, with_rivals
from .readings import as_sample, patches_of
from .records import CANNOT_ASSESS, NO_STATEMENT, Alternative, Result, Stated
from .status import NOT_CALIBRATED, refuse_blank, unread_tissue, unreadable_files, with_status


class Scanned(NamedTuple):
    bag: Bag
    drawn: Sample  # which patches were read
    scan: Scan
    sample: Tensor  # the features of some random patches


class Described(NamedTuple):
    result: Result
    findings: list[Finding]  # where the caption's diagnosis and statements lie, and then any rivals


def scan_bag(
    checkpoint: Checkpoint, bag: Bag, world: World, fold: int | None = None, progress: bool = False
) -> Scanned:
    """All of a slide's patches through the backbone and the classifiers of one fold, or of their average."""
    model = checkpoint.model
    assert isinstance(model, SlideClassifier)
    stream = Stream(bag, 1, checkpoint.decoding["seed"], mapper=world.ahead)
    held = Patches(model.centre.new_empty(0, model.feature_width), model.centre.new_empty(0))

    def chunks() -> Iterator[Tensor]:
        nonlocal held
        for patches in patches_of(model, stream, world, progress):
            features = torch.cat([held.features, patches.features])
            lots = torch.cat([held.lots, patches.lots])
            highest = lots.topk(min(checkpoint.decoding["patches"], len(lots))).indices
            held = Patches(features[highest], lots[highest])
            yield patches.features

    with world.autocast():
        scan = model.scan(chunks(), fold)
    if not scan.logits.isfinite().all():
        raise ValueError(f"{bag.id}: the model overflowed; check the features, or use --precision fp32")
    return Scanned(bag, as_sample(stream), scan, held.features.cpu())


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
        self.doubt = Doubt(**checkpoint.doubt) if checkpoint.doubt else None  # a run saves its weights first

        # What each class is called: a subtype, or a statement. "None of them" has no name.
        self.names = dict(enumerate(checkpoint.subtypes))
        for first, head in self.catalogue.numbered():
            self.names |= {number: statement.text for number, statement in enumerate(head.statements, first)}

    def __call__(self, bag: Bag, known: Mapping[str, str], n_best: int = 0, progress: bool = False) -> Described:
        """`known` has the slide's values in the columns of --given. A slide that cannot be captioned raises."""
        try:
            self.catalogue.check_given(known)
        except ValueError as error:
            raise ValueError(f"{bag.id}: {error}") from None
        allowed = self.catalogue.allowed(known)
        scanned = scan_bag(self.checkpoint, bag, self.world, progress=progress)
        refuse_blank(bag, scanned.drawn)

        # The diagnoses, likeliest first. Each has a caption of its own.
        logits = self.model.mixed(self.model.parts(scanned.scan)) / (self.doubt.temperature if self.doubt else 1)
        probabilities = probabilities_of(self.model, logits, allowed)
        diagnoses = sorted(possible(self.model.spans[0], allowed), key=lambda number: -probabilities[number])
        best = diagnoses[0]
        caption = self.catalogue.caption(best, probabilities, allowed)

        by_subtype = {name: round(probabilities[number], 4) for number, name in enumerate(self.checkpoint.subtypes)}
        subtype = self.names.get(best)
        result = Result(
            id=bag.id,
            status="uncertain",
            caption=caption.text or NO_STATEMENT,
            subtype=subtype,
            subtype_probability=by_subtype[subtype] if subtype else None,
            agreement=1.0,
            confidence=round(caption.confidence, 4),
            patches_total=scanned.drawn.total,
            patches_used=len(scanned.drawn.used),
            probabilities=by_subtype or None,
            assessable=True,
        )
        unread = [*unread_tissue(scanned.drawn), *bag.warnings()]
        notes = [*unreadable_files(scanned.drawn), *bag.notes()]

        # A slide that is unlike the training data is declined: no word of its result's text names a diagnosis.
        unfamiliar = self.doubt.unfamiliar(self.doubt.distance(scanned.sample)) if self.doubt else []
        if unfamiliar:
            listed = [Alternative(caption=CANNOT_ASSESS, score=0.0)] if n_best else []
            declined = replace(result, caption=CANNOT_ASSESS, confidence=0.0, assessable=False, n_best=listed)
            return Described(with_status(declined, [*unfamiliar, *unread], notes), [])

        findings = self._findings(scanned, best, caption, allowed)
        result, rival_warnings = with_rivals(result, findings, bag)

        # The captions that the other diagnoses would have. The runner-up is the strongest rival's.
        listed = [Alternative(caption=caption.text or NO_STATEMENT, score=round(probabilities[best], 4))]
        runner_up = None
        for other in diagnoses[1:]:
            if text := self.catalogue.caption(other, probabilities, allowed).text:
                listed.append(Alternative(caption=text, score=round(probabilities[other], 4)))
                if result.rivals and result.rivals[0]["finding"] == self.names[other]:
                    runner_up = text

        result = replace(
            result,
            statements=[_as_stated(claim) for claim in caption.claims],
            runner_up=runner_up,
            top_patches=top_patches(findings[0], bag) if findings else [],
            n_best=listed[:n_best],
        )
        reasons = [*self._reasons(caption, probabilities[best]), *unread, *rival_warnings]
        return Described(with_status(result, reasons, notes), findings)

    def _reasons(self, caption: Caption, diagnosis_probability: float) -> list[str]:
        """Why the caption may not be true as a whole."""
        if self.doubt is None:
            return [NOT_CALIBRATED]
        reasons = self.doubt.too_low(diagnosis_probability, "the diagnosis's probability")

        # Where there was no diagnosis to choose, the slide has had no say in a caption without details.
        if not caption.text or (len(self.catalogue.wordings) == 1 and not caption.details):
            reasons.append("no checked statement is likely enough")
        return reasons

    def _findings(self, scanned: Scanned, diagnosis: int, caption: Caption, allowed: Collection[int]) -> list[Finding]:
        """The diagnosis may have rivals or, without subtypes, each statement may."""
        has_diagnosis = bool(self.checkpoint.subtypes)
        stated = [diagnosis] if has_diagnosis and caption.text else []
        stated += [claim.number for claim in caption.details if claim.number is not None]

        findings = []
        rivals = []
        for number in stated:
            span = next(span for span in self.model.spans if number < span.stop)
            classes = possible(span, allowed)
            odds = odds_against(self.model, scanned.scan, classes, number)
            findings.append(scored(self.names[number], scanned.drawn, odds[:, classes.index(number)]))
            if has_diagnosis and number != diagnosis:
                continue
            limits = self.model.region_limits[number, classes].cpu()
            for place in rivals_of(odds, classes.index(number), limits):
                if name := self.names.get(classes[place]):
                    rivals.append(scored(name, scanned.drawn, odds[:, place], float(limits[place])))
        return findings + rivals


def _as_stated(claim: Claim) -> Stated:
    statement = claim.statement
    return Stated(
        field=statement.field, value=statement.value, probability=round(claim.probability, 4), stated=claim.stated
    )


def odds_against(model: SlideClassifier, scan: Scan, classes: Sequence[int], stated: int) -> Tensor:
    """[patches, classes]: the `rival_odds` of one head's classes, of which one is stated."""
    logits = scan.logits[:, list(classes)] * model.sharpness[list(classes)]
    return rival_odds(patch_odds(logits), classes.index(stated))
