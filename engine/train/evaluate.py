"""A model in training, run over held-out slides by caption.py's own path: validation, and the calibration of `ok`."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.data.patients import patient_of
from plaincap.data.sampling import Plan, Stream
from plaincap.data.statements import field_names, has_nothing_false, verdicts
from plaincap.data.tables.table import Row
from plaincap.metrics.bleu import bleu, bleu_counts
from plaincap.metrics.characters import tokenizer_for
from plaincap.metrics.cider import cider
from plaincap.metrics.diagnosis import Rule, stated
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.checkpoint import Checkpoint, SlideModel
from plaincap.nets.sgmt import SGMT
from plaincap.nets.whole import Patches
from plaincap.nets.whole_decoder import WholeSGMT

from ..console import Progress, notice
from ..devices import World
from ..infer.results import CAPTIONS, REPORTS, attempt
from ..infer.uncertainty import Decoded, Uncertainty, trusted_rule
from ..infer.voting import encode_slides, vote_on_slides
from ..infer.whole import patches_of
from ..infer.whole_decoder import decode_slides
from .slide_data import EMPTY_BATCH, TRAINING_DRAW, Note, TrainingSlide, UnreadableBatch, subtype_id

T = TypeVar("T")
R = TypeVar("R")

# What the training patches look like is learnt from about this many of them, and from at most this many slides.
TYPICAL_PATCHES = 20_000
TYPICAL_SLIDES = 5_000
MEAN_PATCHES = 32  # give a slide's mean feature
TRUE_WHEN_OK = 0.8  # the least share of a decoder's ok captions that have nothing false, whatever --caution is

FAMILIAR_SHARE = 0.95
MARGIN = 1.1  # a slide may lie this much further out than that share of the validation slides do
NOTHING_IS_OK = 1.01  # a threshold above any confidence
THRESHOLDS_TRIED = 1000  # at most
SIGNIFICANCE = 0.01  # stricter than is usual, since the validation data has also picked the best epoch
NEVER_OK = "every caption will be uncertain"
TOO_FEW_TRUE = f"{NEVER_OK}: too few held-out ones are true, however sure the model is of them"


class UnreadablePart(InputError):
    """No slide of a part of the split can be read."""


@dataclass
class Evaluator:
    """Runs a model over slides, with the ranks sharing them. A slide that fails is noted and left out."""

    checkpoint: Checkpoint
    world: World
    note: Note

    @property
    def model(self) -> SlideModel:
        assert isinstance(self.checkpoint.model, SlideModel)
        return self.checkpoint.model

    @property
    def views(self) -> int:
        return self.checkpoint.preprocessing["views"]

    @property
    def seed(self) -> int:
        return self.checkpoint.decoding["seed"]

    def read(
        self, slides: Sequence[TrainingSlide], keep: Callable[[Decoded], T], length: int | None = None, **changes: int
    ) -> list[tuple[TrainingSlide, T]]:
        """Each slide that can be read, with what `keep` takes from what a decoder makes of it.

        A `length` cuts the captions short, and `changes` are to the checkpoint's decoding.
        """
        checkpoint = replace(self.checkpoint, decoding=self.checkpoint.decoding | changes)
        decode: Callable = decode_slides if isinstance(self.model, WholeSGMT) else vote_on_slides
        return self._share(lambda bags: decode(checkpoint, bags, self.world, length=length), keep, slides)

    def one_by_one(self, work: Callable[[Bag], T], slides: Sequence[TrainingSlide]) -> list[tuple[TrainingSlide, T]]:
        """Each slide for which `work` raises no user's error, with what it gives."""
        return self._share(lambda bags: (attempt(work, bag) for bag in bags), lambda outcome: outcome, slides)

    def stream_batch(
        self, slides: Sequence[TrainingSlide], keep: Callable[[Iterator[Patches]], T], epoch: int
    ) -> list[tuple[TrainingSlide, T]]:
        """A batch for a model that reads every patch: each slide, with what `keep` takes from its features' chunks."""
        kept = []
        for slide in slides:
            try:
                stream = Stream(slide.bag, self.views, self.seed, epoch, TRAINING_DRAW, mapper=self.world.ahead)
                kept.append((slide, keep(patches_of(self.model, stream, self.world))))
            except INPUT_ERRORS as error:
                self.note(slide.row.id, str(error))
                continue
            for why in stream.unreadable:
                self.note(slide.row.id, why)
        if not kept:
            raise UnreadableBatch(EMPTY_BATCH)
        return kept

    def nearest(self, slides: Sequence[TrainingSlide], train: Sequence[TrainingSlide]) -> dict[str, str]:
        """By id, the text of the training slide whose mean feature is most like the slide's."""
        plan = Plan(MEAN_PATCHES, 1, self.views)
        known = self._encode(train, plan, lambda features: features.mean(0))
        asked = self._encode(slides, plan, lambda features: features.mean(0))
        theirs = torch.stack([mean for _, mean in known])

        def direction(features: Tensor) -> Tensor:
            return F.normalize((features - theirs.mean(0)) / (theirs.std(0, correction=0) + 1e-6), dim=-1)

        likeness = direction(torch.stack([mean for _, mean in asked])) @ direction(theirs).T
        texts = [known[best][0].row.text for best in likeness.argmax(1).tolist()]
        return {slide.row.id: text for (slide, _), text in zip(asked, texts, strict=True)}

    def features(self, slides: Sequence[TrainingSlide]) -> Tensor:
        """The backbone's features of a sample of patches, as many from each slide."""
        return torch.cat([features for _, features in self.samples(slides)])

    def samples(self, slides: Sequence[TrainingSlide]) -> list[tuple[TrainingSlide, Tensor]]:
        """The same, slide by slide."""
        slides = slides[:: len(slides) // TYPICAL_SLIDES + 1]
        patches = min(64, TYPICAL_PATCHES // len(slides))

        # Small bags are drawn several times, in other orientations.
        total = sum(len(slide.bag) for slide in slides)
        draws = max(1, min(8, patches * len(slides) // total))
        return self._encode(slides, Plan(patches, draws, self.views), lambda features: features)

    def _encode(
        self, slides: Sequence[TrainingSlide], plan: Plan, keep: Callable[[Tensor], Tensor]
    ) -> list[tuple[TrainingSlide, Tensor]]:
        encode = partial(encode_slides, self.model.eval(), plan=plan, seed=self.seed, world=self.world)
        return self._share(encode, lambda slide: keep(slide.features).cpu(), slides)

    def quick_scores(self, slides: Sequence[TrainingSlide], **changes: int) -> dict[str, float]:
        """Those that are cheap enough for every epoch, with one vote. Whole reports take too long to write."""
        writes_reports = isinstance(self.model, SGMT) and self.model.config.window
        length = 1 if writes_reports else None
        read = self.read(slides, lambda decoded: (decoded.caption, decoded.logits), length, votes=1, **changes)

        scores = {}
        if not writes_reports:
            tokens_of = tokenizer_for([slide.row.text] for slide, _ in read).tokenize
            captions = [tokens_of(caption) for _, (caption, _) in read]
            references = [[tokens_of(slide.row.text)] for slide, _ in read]
            scores["BLEU_4"] = float(bleu(bleu_counts(captions, references).sum(axis=0))[-1])
            scores["CIDEr_D"] = float(cider(captions, references).mean())
            if rule := self.checkpoint.rule:
                scores["diagnosis"] = fmean(is_right(rule, caption, slide.row) for slide, (caption, _) in read)

        if head_logits := [logits for _, (_, logits) in read if logits is not None]:
            truth = torch.tensor([self.truth(slide) for slide, _ in read])
            logits = torch.stack(head_logits)
            true_probability = logits.softmax(1)[range(len(read)), truth] * (truth >= 0)
            scores["subtype"] = float((logits.argmax(1) == truth).float().mean())
            scores["subtype_probability"] = float(true_probability.mean())
        return scores

    def mean_losses(
        self,
        slides: Sequence[TrainingSlide],
        load: Callable[[list[TrainingSlide], int], Sequence[Any]],
        loss: Callable[..., dict[str, Tensor]],
        batch: int,
    ) -> dict[str, float]:
        """What a training stage's `loss` logs, as means over these slides."""

        def work(groups: Sequence[list[TrainingSlide]]) -> Iterator[dict[str, float]]:
            for group in groups:
                values = {}
                with suppress(UnreadableBatch), torch.no_grad(), self.world.autocast():
                    values = loss(*[self.world.send(part) for part in load(group, 0)])
                yield {name: float(value) for name, value in values.items()}

        groups = [list(slides[start : start + batch]) for start in range(0, len(slides), batch)]
        measured = self.world.share(work, groups)
        sizes = [len(group) for group, values in zip(groups, measured, strict=True) if values]
        measured = [values for values in measured if values]
        if not measured:
            raise UnreadableBatch(EMPTY_BATCH)
        return {name: fmean([values[name] for values in measured], sizes) for name in measured[0]}

    def truth(self, slide: TrainingSlide) -> int:
        """The class that the head should give."""
        return slide.label.diagnosis if slide.label else subtype_id(self.checkpoint.subtypes, slide.row)

    def _share(
        self,
        work: Callable[[Sequence[Bag]], Iterable[R | Exception]],
        keep: Callable[[R], T],
        slides: Sequence[TrainingSlide],
    ) -> list[tuple[TrainingSlide, T]]:
        """Only what `keep` takes is held, and sent to the other ranks."""

        def work_and_keep(bags: Sequence[Bag]) -> Iterator[T | Exception]:
            progress = Progress("slides", len(bags))
            for done, (bag, outcome) in enumerate(zip(bags, work(bags), strict=True), 1):
                progress.update(done, "evaluating")
                if isinstance(outcome, Exception):
                    self.note(bag.id, str(outcome))
                    yield InputError(str(outcome))
                else:
                    yield keep(outcome)
            progress.clear()

        outcomes = self.world.share(work_and_keep, [slide.bag for slide in slides])
        pairs = zip(slides, outcomes, strict=True)
        kept = [(slide, outcome) for slide, outcome in pairs if not isinstance(outcome, Exception)]
        if slides and not kept:
            raise UnreadablePart(f"{outcomes[0]}. No other slide of its part can be read; mend them, and run again")
        return kept


# Calibration


class _Measured(NamedTuple):
    """What is kept of a Decoded."""

    caption: str
    logits: Tensor | None
    likelihood: float
    agreement: float
    distance: float  # from the training patches


def calibrate_decoder(
    evaluator: Evaluator, train: Sequence[TrainingSlide], val: Sequence[TrainingSlide], caution: float, unseen: bool
) -> Uncertainty:
    """Learn what training patches look like, and set the limits of `ok` on the validation slides.

    If the training slides are `unseen` by the model too, their captions count as well.
    """
    checkpoint = evaluator.checkpoint
    uncertainty = Uncertainty.of_features(evaluator.features(train))

    def measure(decoded: Decoded) -> _Measured:
        distance = uncertainty.distance(decoded.features)
        return _Measured(decoded.caption, decoded.logits, decoded.likelihood, decoded.agreement, distance)

    # Whole reports take long to write. None is ever ok, so the head alone is calibrated.
    head_alone = checkpoint.about.get("text") == REPORTS and bool(checkpoint.subtypes)
    measured = evaluator.read([*train, *val] if unseen or not val else val, measure, length=1 if head_alone else None)

    # The slides that the distance was fitted to would make its limit too tight.
    fitted = {slide.row.id for slide in train} if val else set()
    uncertainty.farthest = farthest_familiar([one.distance for slide, one in measured if slide.row.id not in fitted])

    # The temperature, from the slides whose subtype is known.
    labels = torch.tensor([evaluator.truth(slide) for slide, _ in measured])
    logits = [one.logits for _, one in measured if one.logits is not None]  # of every slide, or of none
    if logits and (known := labels >= 0).any():
        uncertainty.temperature = fit_temperature(torch.stack(logits)[known], labels[known])

    # A caption is judged by its diagnosis, or word for word. Where neither is possible, the head stands in.
    is_free_text = checkpoint.about.get("text", CAPTIONS) != CAPTIONS
    can_judge = trusted_rule(checkpoint) is not None if checkpoint.rule else not is_free_text
    fields = field_names(slide.original for slide in [*train, *val])
    right = []
    true = []  # whether the slide's own row also bears out all that the caption says
    answers: list[str | int] = []  # slides that have the same answer are all got right by one guess
    for (slide, one), label in zip(measured, labels.tolist(), strict=True):
        by_head = label >= 0 and (head_alone or not can_judge)
        if by_head and one.logits is not None:
            right.append(int(one.logits.argmax()) == label)
        else:
            right.append(is_right(checkpoint.rule, one.caption, slide.row))

        nothing_false = has_nothing_false(verdicts(one.caption, slide.original, fields))
        true.append(right[-1] if head_alone else (right[-1] or not slide.row.subtype) and nothing_false)

        if checkpoint.rule and slide.row.subtype:
            answers.append(slide.row.subtype)
        else:
            answers.append(label if by_head else tokenize(slide.row.text))

    confidences = [uncertainty.confidence(one.logits, one.likelihood, one.agreement) for _, one in measured]
    for_caution = cautious_threshold(confidences, true, caution)
    uncertainty.threshold = max(for_caution, least_confidence(confidences, true, TRUE_WHEN_OK))

    # Nothing is ok unless slides that the model has not trained on show that it beats the commonest answer.
    patients = [patient_of(slide.row) for slide, _ in measured]
    commonest = max(fmean(patient_shares([one == answer for one in answers], patients)) for answer in set(answers))
    require_proof(uncertainty, patient_shares(right, patients) if val or unseen else [], commonest)
    return uncertainty


def cautious_threshold(confidences: Sequence[float], right: Sequence[bool], caution: float) -> float:
    """The confidence that sets aside the least confident cases, `caution` of them for each that is wrong.

    Seeking a given accuracy instead is unsteady on a few dozen cases, where one confident mistake can halve what is
    kept.
    """
    set_aside = round(caution * (len(right) - sum(right)))
    return sorted(confidences)[set_aside] if set_aside < len(confidences) else NOTHING_IS_OK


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


def is_proven(right: Sequence[float], chance: float, otherwise: str) -> bool:
    """Whether these held-out patients are right more often than a blind guess, with its `chance`. It says if not."""
    if beats_guessing(right, chance):
        return True
    shown = f"{sum(right):.0f} of {len(right)} held-out cases are right, where a blind guess gets {chance:.0%}"
    notice(f"{otherwise}: {shown if right else 'no case is held out'}, which proves too little")
    return False


def require_proof(uncertainty: Uncertainty, right: Sequence[float], chance: float) -> None:
    """Let nothing be ok unless the model `is_proven`."""
    if not is_proven(right, chance, NEVER_OK):
        uncertainty.threshold = NOTHING_IS_OK
    elif uncertainty.threshold > 1:
        notice(TOO_FEW_TRUE)


def is_right(rule: Rule | None, caption: str, row: Row) -> bool:
    """Whether the caption states the slide's subtype or, where it has none, is the slide's caption."""
    if rule and row.subtype:
        return stated(rule, caption) == row.subtype
    return tokenize(caption) == tokenize(row.text)
