"""A slide model in training, run over held-out slides by caption.py's own path: validation and calibration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.patients import patient_of
from plaincap.data.sampling import Plan
from plaincap.data.truth import field_names, has_nothing_false, verdicts
from plaincap.metrics.summary import is_right, quick_scores
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.checkpoint import Checkpoint, SlideModel
from plaincap.nets.doubt import Doubt, least_confidence, patient_shares
from plaincap.nets.regions import region_odds, rival_odds
from plaincap.nets.sgmt import SGMT
from plaincap.nets.voting import Ballot
from plaincap.nets.whole import SMALL_BAG, WholeSGMT

from .cohort import EMPTY_BATCH, Note, Slide, UnreadableBatch
from .console import USER_ERRORS, Progress
from .devices import World
from .fingerprint import name_fault
from .labels import subtype_id
from .readings import Reading, encode_slides, read_slides
from .status import require_proof
from .texts import CAPTIONS, REPORTS
from .wording import slide_caption, trusted_rule

T = TypeVar("T")
R = TypeVar("R")

# What the training patches look like is learnt from about this many of them, and from at most this many slides.
TYPICAL_PATCHES = 20_000
TYPICAL_SLIDES = 5_000
MEAN_PATCHES = 32  # give a slide's mean feature
TRUE_WHEN_OK = 0.8  # the least share of a decoder's ok captions that have nothing false, whatever --caution is


class UnreadablePart(ValueError):
    """No slide of a part of the split can be read."""


class _Measured(NamedTuple):
    ballot: Ballot
    distance: float  # from the training patches


class _Surveyed(NamedTuple):
    regions: Tensor
    scorer_logits: Tensor
    mean: Tensor
    patches: int

    @classmethod
    def of(cls, reading: Reading, diagnosis: int) -> "_Surveyed":
        survey = reading.survey
        assert survey is not None
        regions = region_odds(rival_odds(survey.odds, diagnosis))
        return cls(regions, survey.scorer_logits, survey.mean, patches=len(survey.odds))


@dataclass
class Examiner:
    """Runs a model over slides, with the ranks sharing them. A slide that fails is noted and left out."""

    checkpoint: Checkpoint
    model: SlideModel
    plan: Plan
    world: World
    note: Note = name_fault

    @property
    def decoder(self) -> SGMT:
        """The model, for what only one that writes its captions can do."""
        assert isinstance(self.model, SGMT)
        return self.model

    def read(
        self, slides: Sequence[Slide], keep: Callable[[Reading], T], length: int | None = None, **changes: int
    ) -> list[tuple[Slide, T]]:
        """Each slide that can be read, with what `keep` takes from its reading.

        A `length` cuts the captions short, and `changes` are to the plan.
        """
        plan = self.plan._replace(**changes)
        decoding = self.checkpoint.decoding

        def work(bags: Sequence[Bag]) -> Iterator[Reading | Exception]:
            return read_slides(self.decoder, bags, plan, decoding["seed"], self.world, decoding["beam"], length=length)

        return self._share(work, keep, slides)

    def one_by_one(self, work: Callable[[Bag], T], slides: Sequence[Slide]) -> list[tuple[Slide, T]]:
        """Each slide for which `work` raises no user's error, with what it gives."""

        def attempt(bag: Bag) -> T | Exception:
            try:
                return work(bag)
            except USER_ERRORS as error:
                return error

        return self._share(lambda bags: map(attempt, bags), lambda outcome: outcome, slides)

    def means(self, slides: Sequence[Slide]) -> dict[str, Tensor]:
        """By id, the mean feature of a sample of the slide's patches."""
        self.model.eval()
        plan = Plan(MEAN_PATCHES, 1, self.plan.views)
        encoded = self._share(
            lambda bags: encode_slides(self.model, bags, plan, self.checkpoint.decoding["seed"], self.world),
            lambda slide: slide.features.mean(0).cpu(),
            slides,
        )
        return {slide.row.id: mean for slide, mean in encoded}

    def nearest(self, slides: Sequence[Slide], train: Sequence[Slide]) -> dict[str, str]:
        """By id, the text of the training slide whose mean feature is most like the slide's."""
        known = self.means(train)
        means = self.means(slides)
        texts = [slide.row.text for slide in train if slide.row.id in known]
        theirs = torch.stack(list(known.values()))

        def direction(features: Tensor) -> Tensor:
            return F.normalize((features - theirs.mean(0)) / (theirs.std(0, correction=0) + 1e-6), dim=-1)

        likeness = direction(torch.stack(list(means.values()))) @ direction(theirs).T
        return {name: texts[best] for name, best in zip(means, likeness.argmax(1).tolist(), strict=True)}

    def features(self, slides: Sequence[Slide]) -> Tensor:
        """The backbone's features of a sample of patches, as many from each slide."""
        return torch.cat([features for _, features in self.samples(slides)])

    def samples(self, slides: Sequence[Slide]) -> list[tuple[Slide, Tensor]]:
        """The same, slide by slide."""
        slides = slides[:: len(slides) // TYPICAL_SLIDES + 1]
        patches = min(64, TYPICAL_PATCHES // len(slides))

        # Small bags are drawn several times, in other orientations.
        total = sum(len(slide.bag) for slide in slides)
        draws = max(1, min(8, patches * len(slides) // total))
        plan = Plan(patches, draws, self.plan.views)

        self.model.eval()
        seed = self.checkpoint.decoding["seed"]
        return self._share(
            lambda bags: encode_slides(self.model, bags, plan, seed, self.world),
            lambda slide: slide.features.cpu(),
            slides,
        )

    def quick_scores(self, slides: Sequence[Slide], **changes: int) -> dict[str, float]:
        """With one vote: the captions' scores and, if there is one, the subtype head's. Whole reports take too long."""
        writes_reports = bool(self.decoder.config.window)
        length = 1 if writes_reports else None
        ballots = self.read(slides, lambda reading: reading.ballot, length, votes=1, **changes)
        rows = [slide.row for slide, _ in ballots]
        captions = [slide_caption(self.checkpoint, ballot) for _, ballot in ballots]
        scores = {} if writes_reports else quick_scores(self.checkpoint.rule, captions, rows)
        head_logits = [ballot.logits for _, ballot in ballots if ballot.logits is not None]
        if not head_logits:
            return scores

        truth = torch.tensor([self._truth(slide) for slide, _ in ballots])
        logits = torch.stack(head_logits)
        true_probability = logits.softmax(1)[range(len(rows)), truth] * (truth >= 0)
        scores["subtype"] = float((logits.argmax(1) == truth).float().mean())
        scores["subtype_probability"] = float(true_probability.mean())
        return scores

    def mean_losses(
        self,
        slides: Sequence[Slide],
        load: Callable[[list[Slide], int], Sequence[Any]],
        loss: Callable[..., dict[str, Tensor]],
        batch: int,
    ) -> dict[str, float]:
        """What a training stage's `loss` logs, as means over these slides."""

        def work(groups: Sequence[list[Slide]]) -> Iterator[dict[str, float]]:
            for group in groups:
                values = {}
                with suppress(UnreadableBatch), torch.no_grad(), self.world.autocast():
                    values = loss(*[self.world.send(part) for part in load(group, 0)])
                yield {name: float(value) for name, value in values.items()}

        groups = [list(slides[start : start + batch]) for start in range(0, len(slides), batch)]
        measured = []
        sizes = []
        for group, values in zip(groups, self.world.share(work, groups), strict=True):
            if values:
                measured.append(values)
                sizes.append(len(group))
        if not measured:
            raise UnreadableBatch(EMPTY_BATCH)
        return {name: fmean([values[name] for values in measured], sizes) for name in measured[0]}

    def calibrate(self, train: Sequence[Slide], val: Sequence[Slide], caution: float, unseen: bool = False) -> None:
        """Learn what training patches look like, and set the thresholds of doubt on the validation slides.

        If the training slides are `unseen` by the model too, their captions count as well.
        """
        if isinstance(self.model, WholeSGMT):
            self._finish_scorer(self.model, train, val, fit_probe=not unseen)
        doubt = Doubt.of_features(self.features(train))
        held_out = [*train, *val] if unseen or not val else val

        def measure(reading: Reading) -> _Measured:
            return _Measured(reading.ballot, doubt.distance(reading.features))

        measured = self.read(held_out, measure, length=1 if self._head_speaks_for_reports else None)

        # A caption is true if its diagnosis is right, and the slide's own row bears out all that it says.
        fields = field_names(slide.original for slide in [*train, *val])
        right = [self._is_right(slide, one.ballot) for slide, one in measured]
        true = []
        for (slide, one), diagnosed in zip(measured, right, strict=True):
            found = verdicts(slide_caption(self.checkpoint, one.ballot), slide.original, fields)
            true.append(
                diagnosed
                if self._head_speaks_for_reports
                else (diagnosed or not slide.row.subtype) and has_nothing_false(found)
            )

        # The slides that the distance was fitted to would make its limit too tight.
        fitted = {slide.row.id for slide in train} if val else set()
        doubt.calibrate(
            ballots=[one.ballot for _, one in measured],
            distances=[one.distance for slide, one in measured if slide.row.id not in fitted],
            subtypes=[self._truth(slide) for slide, _ in measured],
            right=true,
            caution=caution,
        )
        confidences = [doubt.confidence(one.ballot) for _, one in measured]
        doubt.threshold = max(doubt.threshold, least_confidence(confidences, true, TRUE_WHEN_OK))

        # Nothing is ok unless slides that the model has not trained on show that it beats the commonest answer.
        patients = [patient_of(slide.row) for slide, _ in measured]
        answers = [self._answer(slide) for slide, _ in measured]
        commonest = max(fmean(patient_shares([one == answer for one in answers], patients)) for answer in set(answers))
        require_proof(doubt, patient_shares(right, patients) if val or unseen else [], commonest)
        self.checkpoint.doubt = vars(doubt)

    def _finish_scorer(self, model: WholeSGMT, train: Sequence[Slide], val: Sequence[Slide], fit_probe: bool) -> None:
        """What a model that reads every patch learns after training, from the slides whose diagnosis is known."""
        known = [slide for slide in [*train, *val] if self._truth(slide) >= 0]
        truth = {slide.bag.id: self._truth(slide) for slide in known}
        surveyed = self.read(known, lambda reading: _Surveyed.of(reading, truth[reading.bag.id]), length=1)
        if not surveyed:
            return
        diagnoses = torch.tensor([self._truth(slide) for slide, _ in surveyed])

        # How strong a region of each other diagnosis is usual in a slide of each.
        model.set_region_limits(torch.stack([one.regions for _, one in surveyed]), diagnoses)

        # The probe learns from the training slides, and the others decide how much say it has.
        val_ids = {slide.row.id for slide in val}
        in_val = torch.tensor([slide.row.id in val_ids for slide, _ in surveyed])
        if fit_probe and model.probe is not None and in_val.any() and not in_val.all():
            means = torch.stack([one.mean for _, one in surveyed])
            scorer_logits = torch.stack([one.scorer_logits for _, one in surveyed])
            model.probe.fit(means[~in_val], diagnoses[~in_val])
            small = median(one.patches for _, one in surveyed) <= SMALL_BAG
            model.set_probe_share(scorer_logits[in_val], means[in_val], diagnoses[in_val], small)

    @property
    def _head_speaks_for_reports(self) -> bool:
        """Whole reports take long to write. None is ever ok, so the head alone is calibrated."""
        checkpoint = self.checkpoint
        return checkpoint.about.get("text") == REPORTS and bool(checkpoint.subtypes)

    def _is_right(self, slide: Slide, ballot: Ballot) -> bool:
        if ballot.logits is not None and self._judges_the_head(slide):
            return int(ballot.logits.argmax()) == self._truth(slide)
        return is_right(self.checkpoint.rule, slide_caption(self.checkpoint, ballot), slide.row)

    def _answer(self, slide: Slide) -> str | int:
        """What `_is_right` asks of the model. Slides that have the same answer are all got right by one guess."""
        if self.checkpoint.rule and slide.row.subtype:
            return slide.row.subtype
        return self._truth(slide) if self._judges_the_head(slide) else tokenize(slide.row.text)

    def _judges_the_head(self, slide: Slide) -> bool:
        """A caption is judged by its diagnosis, or word for word. Where neither is possible, the head stands in."""
        checkpoint = self.checkpoint
        is_free_text = checkpoint.about.get("text", CAPTIONS) != CAPTIONS
        can_judge = trusted_rule(checkpoint) is not None if checkpoint.rule else not is_free_text
        return self._truth(slide) >= 0 and (self._head_speaks_for_reports or not can_judge)

    def _truth(self, slide: Slide) -> int:
        """The class that the head should give."""
        return slide.label.diagnosis if slide.label else subtype_id(self.checkpoint.subtypes, slide.row)

    def _share(
        self, work: Callable[[Sequence[Bag]], Iterable[R | Exception]], keep: Callable[[R], T], slides: Sequence[Slide]
    ) -> list[tuple[Slide, T]]:
        """Only what `keep` takes is held, and sent to the other ranks."""

        def work_and_keep(bags: Sequence[Bag]) -> Iterator[T | Exception]:
            progress = Progress("slides", len(bags))
            for done, (bag, outcome) in enumerate(zip(bags, work(bags), strict=True), 1):
                progress.update(done, "evaluating")
                if isinstance(outcome, Exception):
                    self.note(bag.id, str(outcome))
                    yield ValueError(str(outcome))
                else:
                    yield keep(outcome)
            progress.clear()

        outcomes = self.world.share(work_and_keep, [slide.bag for slide in slides])
        pairs = zip(slides, outcomes, strict=True)
        kept = [(slide, outcome) for slide, outcome in pairs if not isinstance(outcome, Exception)]
        if slides and not kept:
            raise UnreadablePart(f"{outcomes[0]}. No other slide of its part can be read; mend them, and run again")
        return kept


def raising(outcomes: Iterable[T | Exception]) -> Iterator[T]:
    """The outcomes, up to the first that is an error."""
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome
