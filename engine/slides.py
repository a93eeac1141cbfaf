"""The one inference path for slides, which validation, caption.py and the Python API all take.

files -> a bag of patches -> what a decoder made of it (readings.py) -> a Result, with its doubt (judge)
                          -> or the checked statements of --preset whole (classify.py)
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from plaincap.data.bags import Bag, Refused, SlideFile
from plaincap.data.cases import bags_in
from plaincap.data.finder import NO_CASES, SlideFinder
from plaincap.data.given import Given
from plaincap.data.ids import slide_name
from plaincap.data.memory import memory_bag
from plaincap.data.sampling import Plan
from plaincap.data.slides import open_bag
from plaincap.data.sources import Source, slides_of
from plaincap.data.vocab import Vocab
from plaincap.metrics.diagnosis import stated
from plaincap.nets.checkpoint import Checkpoint, SlideModel
from plaincap.nets.classifier import SlideClassifier
from plaincap.nets.doubt import Doubt
from plaincap.nets.sgmt import SGMT
from plaincap.nets.whole import WholeSGMT

from .alternatives import alternatives
from .captioner import Captioner, Finder, with_ids
from .classify import Described, Describer
from .console import USER_ERRORS
from .evidence import slide_evidence
from .findings import Finding, findings_of, top_patches, with_rivals
from .geojson import annotations_by_slide
from .readings import SLIDES_A_SEARCH, Reading, read_slides
from .records import InMemory, Input, Options, Outcome, Result, Unfound
from .status import (
    NOT_CALIBRATED,
    faults_of,
    refuse_blank,
    unread_tissue,
    unreadable_files,
    unseen_details,
    with_status,
)
from .wording import caption_of, follows_its_head, head_subtype, name_in_front, slide_caption, trusted_rule


def judge(checkpoint: Checkpoint, reading: Reading, findings: Sequence[Finding] = ()) -> Result:
    """The caption, with its evidence and every reason to doubt it. Pass the reading's `findings` if you have them."""
    try:
        refuse_blank(reading.bag, reading.drawn)
    except ValueError as error:
        return Result.failure(reading.bag.id, error)

    ballot = reading.ballot
    assert isinstance(checkpoint.model, SGMT)
    winner, agreement = ballot.captions[0]
    caption = slide_caption(checkpoint, ballot)
    runner_up = None
    if len(ballot.captions) > 1:
        told = checkpoint.subtypes[reading.survey.diagnoses[1]] if reading.survey and checkpoint.subtypes else None
        runner_up = caption_of(checkpoint, ballot.captions[1].tokens, told)

    # A run saves its weights before it calibrates, so a model may have no thresholds yet.
    doubt = Doubt(**checkpoint.doubt) if checkpoint.doubt else Doubt.of_features(reading.features)

    # The subtype head's answer.
    subtype = head_subtype(checkpoint, ballot)
    probabilities = None
    if ballot.logits is not None and subtype is not None:
        shares = doubt.probabilities(ballot.logits).tolist()
        probabilities = {name: round(share, 4) for name, share in zip(checkpoint.subtypes, shares, strict=True)}

    # The caption is uncertain if it has low confidence, contradicts the head, or rests on unfamiliar patches,
    reasons = [NOT_CALIBRATED]
    if checkpoint.doubt:
        rule = trusted_rule(checkpoint)
        diagnosis = stated(rule, caption) if rule and not follows_its_head(checkpoint) else subtype
        reasons = doubt.reasons(ballot, doubt.distance(reading.features), diagnosis, subtype)

    # if it is broken, or has details that no slide shows,
    reasons += faults_of(caption, winner, checkpoint.model.config.length)
    reasons += unseen_details(checkpoint, caption)
    reasons += name_in_front(checkpoint, ballot)

    # or if part of the slide or its case was not read, or not as it is.
    reasons += unread_tissue(reading.drawn)
    reasons += reading.bag.warnings()

    findings = findings or findings_of(checkpoint, reading)
    result = Result(
        id=reading.bag.id,
        status="uncertain",
        caption=caption,
        subtype=subtype,
        subtype_probability=max(probabilities.values()) if probabilities else None,
        agreement=round(agreement, 4),
        confidence=round(doubt.confidence(ballot), 4),
        runner_up=runner_up,
        patches_total=reading.drawn.total,
        patches_used=len(reading.drawn.used),
        probabilities=probabilities,
        top_patches=top_patches(findings[0], reading.bag),
        assessable=True,
    )

    # So it is if a region or several votes speak for another diagnosis.
    result, rival_warnings = with_rivals(result, findings, reading.bag)
    reasons += rival_warnings
    return with_status(result, reasons, notes=[*unreadable_files(reading.drawn), *reading.bag.notes()])


def _records_its_scale(scan: SlideFile) -> bool:
    try:
        with scan.open() as slide:
            return bool(slide.file_mpp)
    except USER_ERRORS:  # captioning it says why
        return False


class SlideCaptioner(Captioner):
    SUBJECT = "slides"
    OPTIONS = (*Captioner.OPTIONS, "votes", "infer_patches", "pool", "seed", "mpp", "layout", "cases", "given")

    @property
    def model(self) -> SlideModel:
        assert isinstance(self.checkpoint.model, SlideModel)
        return self.checkpoint.model

    def finder(self, options: Options, notice: Callable[[str], None]) -> Finder:
        size = self.checkpoint.preprocessing["size"]
        cases = os.path.expanduser(options.cases) if options.cases else None
        return SlideFinder(options.layout, size, bool(self.model.config.features), cases, notice).find

    def name_of(self, file: str) -> str:
        return slide_name(file)

    def unused(self, options: Options) -> list[str]:
        names = super().unused(options)
        if self.model.config.features and options.mpp is not None:  # features have no scale
            names.append("mpp")
        if isinstance(self.model, WholeSGMT):
            names += [name for name in options.changed() if name in ("votes", "pool")]
        if isinstance(self.model, SlideClassifier):
            names += [name for name in options.changed() if name in ("votes", "pool", "beam", "infer_patches")]
        if options.given and not self._given_columns:
            names.append("given")
        return names

    @property
    def _given_columns(self) -> list[str]:
        return list(self.checkpoint.catalogue["given"]) if self.checkpoint.catalogue else []

    def given_of(self, options: Options) -> Callable[[Input], dict[str, str]]:
        if not self._given_columns:
            return super().given_of(options)
        table = Path(options.cases).expanduser() if options.cases and options.cases != NO_CASES else None
        given = Given(self._given_columns, options.given or {}, table)
        return lambda one: given.of(one.id, [own.id for own in slides_of(one)] if isinstance(one, Source) else [one.id])

    def decoding(self, options: Options) -> dict[str, Any]:
        given = {
            "patches": options.infer_patches,
            "votes": options.votes,
            "pool": options.pool,
            "beam": options.beam,
            "seed": options.seed,
            "n_best": options.n_best,
        }
        return self.checkpoint.decoding | {name: value for name, value in given.items() if value is not None}

    def scale_of(self, source: Source, options: Options) -> float | None:
        if source.kind == "patches":
            return options.mpp or self.checkpoint.preprocessing["mpp"]
        if options.mpp is None:
            return None
        scans = [bag for bag in bags_in(self._bag(source, options)) if isinstance(bag, SlideFile)]
        return None if all(_records_its_scale(scan) for scan in scans) else options.mpp

    def outcomes(
        self, inputs: Iterable[Input], options: Options, evidence: bool = False, geojson: bool = False
    ) -> Iterator[Outcome]:
        model = self.model
        if isinstance(model, SlideClassifier):
            yield from self._classified(inputs, options, evidence, geojson)
            return

        decoding = self.decoding(options)
        plan = Plan(decoding["patches"], decoding["votes"], self.checkpoint.preprocessing["views"], decoding["pool"])
        # A CPU gains little from a batch, and without one each result comes as soon as it is made.
        batch = options.batch or (SLIDES_A_SEARCH if self.world.device.type == "cuda" else 1)

        def read(inputs: Iterator[Input]) -> Iterator[Reading | Exception]:
            return read_slides(
                model,
                (self._bag(one, options) for one in inputs),
                plan,
                decoding["seed"],
                self.world,
                beam=decoding["beam"],
                batch=batch,
                attention=True,
                progress=options.progress,
            )

        for name, reading in with_ids(read, inputs):
            if isinstance(reading, Exception):
                yield Outcome(Result.failure(name, reading))
            else:
                yield self._decoded(reading, evidence, geojson, options.n_best)

    def _classified(
        self, inputs: Iterable[Input], options: Options, evidence: bool, geojson: bool
    ) -> Iterator[Outcome]:
        describe = Describer(replace(self.checkpoint, decoding=self.decoding(options)), self.world)
        given_of = self.given_of(options)
        for one in inputs:
            try:
                if isinstance(one, Unfound):
                    raise ValueError(one.why)
                bag = self._bag(one, options)
                described = describe(bag, given_of(one), options.n_best or 0, options.progress)
            except USER_ERRORS as error:
                yield Outcome(Result.failure(one.id, error))
            else:
                yield _with_evidence(described, bag, evidence, geojson)

    def _bag(self, one: Input, options: Options) -> Bag:
        size = self.checkpoint.preprocessing["size"]
        mpp = self.checkpoint.preprocessing["mpp"]
        features = self.model.config.features
        if isinstance(one, Unfound):
            return Refused(one.id, one.why)
        if not isinstance(one, InMemory):
            return open_bag(one, size, mpp, options.mpp, features)
        try:
            return memory_bag(one.value, one.id, size, mpp, options.mpp, features)
        except ValueError as error:
            return Refused(one.id, str(error))

    def _decoded(self, reading: Reading, evidence: bool, geojson: bool, n_best: int | None) -> Outcome:
        findings = findings_of(self.checkpoint, reading)
        result = judge(self.checkpoint, reading, findings)
        if result.status == "error":
            return Outcome(result)
        if n_best:
            result = replace(result, n_best=alternatives(self.checkpoint, reading)[:n_best])
        vocab = Vocab(**self.checkpoint.vocabulary)
        votes = [] if reading.survey else [(vocab.decode(tokens), share) for tokens, share in reading.ballot.captions]
        return _with_evidence(Described(result, findings), reading.bag, evidence, geojson, votes)


def _with_evidence(
    described: Described, bag: Bag, evidence: bool, geojson: bool, votes: Sequence[tuple[str, float]] = ()
) -> Outcome:
    result, findings = described
    try:
        section = slide_evidence(result, bag, findings, votes) if evidence else None
        regions = annotations_by_slide(findings, bag) if geojson else None
    except USER_ERRORS as error:  # the caption stands without its picture
        return Outcome(replace(result, warnings=[*result.warnings, f"no evidence to show: {error}"]))
    return Outcome(result, section, regions)
