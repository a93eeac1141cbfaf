"""The checks of `whole`: which statements it tries, the folds that test them, and when a caption is ok.

Every figure here is from slides that their classifier did not train on: each is read by the fold that held it out.
"""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist, fmean
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.catalogue import MIN_CASES, NEVER, UNKNOWN, Catalogue, Example, Head, examples_of, learn_catalogue
from plaincap.data.errors import InputError
from plaincap.data.patients import SharedStatements, enough_patients, patient_of, site_of
from plaincap.data.split import Part, balanced, rows_of, shuffled_groups
from plaincap.data.statements import COLONS, Key, Statement, mentions
from plaincap.data.tables.cells import column_key
from plaincap.data.tables.table import Row
from plaincap.metrics.diagnosis import parse
from plaincap.nets.whole import SlideClassifier, SlideLogits

from ..console import notice
from ..infer.regions import joint_limits, region_odds
from ..infer.uncertainty import Uncertainty
from ..infer.whole import classify, odds_against, possible, probabilities_of
from .evaluate import (
    NEVER_OK,
    SIGNIFICANCE,
    TOO_FEW_TRUE,
    Evaluator,
    beats_guessing,
    farthest_familiar,
    fit_temperature,
    is_proven,
    least_confidence,
    patient_shares,
)
from .slide_data import TrainingSlide

FOLDS = 5
LEAST_Z = 3.0  # and more where many statements are tried
PRECISION = 0.75  # of a statement, which must also halve the error of always making it
LIKELY = 0.5  # no statement's threshold is lower,
LIKELY_DIAGNOSIS = 0.75  # nor that of an ok diagnosis, however good the average would stay
# The shares of ok captions that may have a wrong diagnosis, or anything false. --caution divides both.
WRONG_DIAGNOSES = 0.12
FALSE_CAPTIONS = 0.18
LEAST_DETAILS = (0.8, 0.9, 0.95, 0.99)  # how likely a caption's details must be together; these are tried in turn
REPORTED_SHARE = 0.95  # of the slides that report a field are taken to be of its kind
TOO_FEW = "too few patients have it, or lack it"


# Before training


def held_out_folds(rows: Sequence[Row], seed: int, group: str | None) -> dict[str, int]:
    """id -> the fold that holds it out. Sites stay whole if there are several, and patients always do."""
    groups = shuffled_groups([replace(row, group=site_of(row)) for row in rows], seed)
    unit = "patients"
    if len(groups) < 2:
        groups = shuffled_groups([replace(row, group=None) for row in rows], seed)
    elif any(site_of(row) for row in rows):
        unit = f"values of the column {group or 'site'!r}" + ("" if group else ", which is taken to be the hospital")
    if len(groups) < 2:
        raise InputError("statements are checked on held-out patients, and the table has one to train on; add more")

    count = min(FOLDS, len(groups))
    notice(f"{count} folds over the training and validation slides hold out {unit}")
    folds = balanced(groups, [Part(share=1)] * count)
    return {row.id: fold for fold, members in enumerate(folds) for row in rows_of(members)}


def catalogue_for(
    rows: Sequence[Row], subtypes: Sequence[str], shared: SharedStatements, args: argparse.Namespace
) -> Catalogue:
    examples = examples_of(rows, subtypes, args.fields or [])
    return learn_catalogue(examples, subtypes, shared, args.fields or [], args.given or [], states)


def states(text: str, name: str) -> bool:
    """Whether a text has a subtype's name, and does not only deny it."""
    if not mentions(text, name):
        return False
    words = parse(text)
    denied = {word.text for word in words if word.denied} - {word.text for word in words if not word.denied}
    return not any(word.text in denied for word in parse(name) if not word.denied)


# After training


@dataclass
class HeldOut:
    """What a classifier that never trained on a slide makes of it."""

    example: Example
    targets: list[int]  # its true class in each head
    allowed: set[int]  # the classes that its given values leave
    fold: int
    parts: Tensor  # [classes, 3]
    mean: Tensor
    regions: dict[int, Tensor]  # by true class: the `region_odds` in its head, NaN for what can be no rival
    distance: float
    probabilities: list[float] = field(default_factory=list)  # of every class, once the model is finished


def hold_out(
    evaluator: Evaluator, catalogue: Catalogue, slides: Sequence[TrainingSlide], examples: list[Example], unseen: bool
) -> tuple[Uncertainty, list[HeldOut]]:
    """Finish the evaluator's model. If the slides are `unseen` by all its folds, it is only recalibrated."""
    model = evaluator.model
    assert isinstance(model, SlideClassifier)
    example_of = {example.row.id: example for example in examples}
    fold_of = {slide.row.id: slide.fold for slide in slides}

    # What all the patches look like, and those that each fold trained on.
    samples = evaluator.samples(slides)
    uncertainty = Uncertainty.of_features(torch.cat([features for _, features in samples]))
    by_fold = {}
    for fold in set(fold_of.values()):
        others = [features for slide, features in samples if slide.fold != fold]
        by_fold[fold] = Uncertainty.of_features(torch.cat(others)) if others else uncertainty

    def read(bag: Bag) -> HeldOut:
        example = example_of[bag.id]
        fold = fold_of[bag.id]
        targets = catalogue.targets(example.diagnosis, example.report)
        allowed = catalogue.allowed(example.row.cells)
        read_by = None if unseen else fold
        _, scored, sample = classify(evaluator.checkpoint, bag, evaluator.world, read_by)
        regions = _regions(model, scored, targets[:1] if evaluator.checkpoint.subtypes else targets, allowed)
        parts = model.parts(scored, read_by)
        return HeldOut(example, targets, allowed, fold, parts, scored.mean, regions, by_fold[fold].distance(sample))

    readings = [one for _, one in evaluator.one_by_one(read, slides)]
    uncertainty.farthest = farthest_familiar([one.distance for one in readings])
    readings = [one for one in readings if one.example.diagnosis != UNKNOWN]
    if not readings:
        raise InputError("no slide has a subtype that the model knows; check the table, or train for some --epochs")

    sharpness = model.sharpness
    if not unseen:
        _fit_probes_and_mix(model, readings, taught={slide.row.id for slide in slides if slide.row.text})
    _set_region_limits(model, readings, sharpened=model.sharpness / sharpness)

    logits = model.mixed(torch.stack([one.parts for one in readings]))
    if unseen and len(catalogue.wordings) > 1:
        diagnoses = torch.tensor([one.example.diagnosis for one in readings])
        uncertainty.temperature = fit_temperature(logits[:, model.spans[0]], diagnoses)
    for one, own in zip(readings, logits / uncertainty.temperature, strict=True):
        one.probabilities = probabilities_of(model, own, one.allowed)
    return uncertainty, readings


def _regions(
    model: SlideClassifier, scored: SlideLogits, targets: Sequence[int], allowed: set[int]
) -> dict[int, Tensor]:
    regions = {}
    for span, target in zip(model.spans, targets, strict=False):
        classes = possible(span, allowed)
        if target != UNKNOWN and span.start + target in classes:
            strength = torch.full((span.stop,), math.nan)
            strength[classes] = region_odds(odds_against(model, scored, classes, span.start + target))
            strength[span.start + target] = math.nan
            regions[span.start + target] = strength[span]
    return regions


def _set_region_limits(model: SlideClassifier, readings: Sequence[HeldOut], sharpened: Tensor) -> None:
    """The log-odds of each class have been `sharpened` by this much since the slides were read."""
    for span in model.spans:
        by_class = {}
        for number in range(span.start, span.stop):
            if regions := [one.regions[number] for one in readings if number in one.regions]:
                by_class[number] = torch.stack(regions) * sharpened[span]
        for number, limits in zip(by_class, joint_limits(list(by_class.values())), strict=True):
            model.region_limits[number, span] = limits.to(model.centre.device)


def _fit_probes_and_mix(model: SlideClassifier, readings: Sequence[HeldOut], taught: set[str]) -> None:
    """From the slides whose ids are `taught`. Every slide's `parts` gain the probe's."""
    learners = [one for one in readings if one.example.row.id in taught]
    targets = torch.tensor([one.targets for one in learners])
    folds = torch.tensor([one.fold for one in learners])
    model.fit_probes(torch.stack([one.mean for one in learners]), targets, folds)
    for one in readings:
        one.parts[:, 2] = model.probe(one.mean, one.fold)

    # A fold that trained on more slides counts for more.
    sizes = torch.tensor([(folds != fold).sum() for fold in range(model.config.folds)]) + 1e-6
    model.fold_shares.copy_(sizes / sizes.sum())

    for head, span in enumerate(model.spans):
        own = [one for one in learners if one.targets[head] != UNKNOWN]
        if own:
            classes = range(span.start, span.stop)
            allowed = torch.tensor([[head > 0 or number in one.allowed for number in classes] for one in own])
            true = torch.tensor([one.targets[head] for one in own])
            model.fit_mix(head, torch.stack([one.parts[span] for one in own]), true, allowed)


class Check(TypedDict):
    """An entry of "checks" in scores.json."""

    subtype: str | None
    statement: str
    patients: int  # that have it
    why_never: str | None  # None if it may be stated
    threshold: float | None


class _Known(NamedTuple):
    """A held-out slide whose text settles a head."""

    slide: HeldOut
    target: int
    shares: list[float]  # the probability of each of the head's statements
    reported: float  # and of its field's being reported


def check_statements(
    evaluator: Evaluator, slides: Sequence[TrainingSlide], caution: float, unseen: bool
) -> list[Check]:
    """Finish the evaluator's model, and set its thresholds. `unseen` says that no fold trained on the slides."""
    checkpoint = evaluator.checkpoint
    assert checkpoint.catalogue
    catalogue = Catalogue.of(checkpoint.catalogue)
    examples = examples_of([slide.original for slide in slides], checkpoint.subtypes, catalogue.fields)
    uncertainty, held_out = hold_out(evaluator, catalogue, slides, examples, unseen)

    # Each statement is checked on the slides of its diagnosis. The more are tried, the more each must show.
    tried = sum(len(head.statements) for head in catalogue.heads)
    least_z = max(LEAST_Z, NormalDist().inv_cdf(1 - SIGNIFICANCE / max(tried, 1)))
    checks = []
    for number, (first, head) in enumerate(catalogue.numbered(), 1):
        known = []
        for one in held_out:
            target = one.targets[number]
            if 0 <= target <= len(head.statements):
                known.append(_Known(one, target, *head.shares(one.probabilities[first : first + head.size])))
        subtype = checkpoint.subtypes[head.diagnosis] if checkpoint.subtypes else None
        checks += _check_head(head, known, least_z, subtype)
    checks += _unchecked(catalogue, examples)

    _set_thresholds(catalogue, uncertainty, held_out, caution)
    for check in checks:
        if not catalogue.proven and not check["why_never"]:
            check["why_never"] = "the diagnosis is no better than a guess"
            check["threshold"] = None
    notice(f"{sum(not check['why_never'] for check in checks)} of {tried} statements pass their check; see the report")
    checkpoint.catalogue = catalogue.to_dict()
    checkpoint.doubt = vars(uncertainty)
    return checks


def _check_head(head: Head, known: Sequence[_Known], least_z: float, subtype: str | None) -> list[Check]:
    """Set the head's thresholds."""
    if head.least_reported is not None and known:
        head.least_reported = float(np.quantile([case.reported for case in known], 1 - REPORTED_SHARE))

    checks = []
    for place, statement in enumerate(head.statements):
        # A patient counts once, by the mean of their slides that have it, or that do not.
        by_patient = defaultdict(list)
        for case in known:
            row = case.slide.example.row
            stratum = (site_of(row), case.slide.fold)
            by_patient[patient_of(row), stratum, case.target == place].append(case.shares[place])
        strata = [stratum for _, stratum, _ in by_patient]
        has = [is_true for _, _, is_true in by_patient]
        scores = [fmean(own) for own in by_patient.values()]

        why = None
        threshold = NEVER
        if min(sum(has), len(has) - sum(has)) < MIN_CASES:
            why = TOO_FEW
        elif (z := stratified_z(scores, has, strata)) < least_z:
            why = f"the slide does not predict it: z is {z:.1f}, where {least_z:.1f} is needed"
        else:
            precision = max(PRECISION, (1 + fmean(has)) / 2)
            threshold = max(LIKELY, least_confidence(scores, has, precision))
            uses = [is_true for score, is_true in zip(scores, has, strict=True) if score >= threshold]
            if not beats_guessing(uses, chance=fmean(has)):
                why = f"at no threshold is it shown to be right in {precision:.0%} of its uses"
        head.thresholds[place] = NEVER if why else threshold
        checks.append(
            Check(
                subtype=subtype,
                statement=statement.text,
                patients=sum(has),
                why_never=why,
                threshold=None if why else threshold,
            )
        )
    return checks


def _unchecked(catalogue: Catalogue, examples: Sequence[Example]) -> list[Check]:
    """The statements that several patients share, and that no diagnosis may state or has a head for."""
    listed = {one.key for wording in catalogue.wordings for one in wording.order}
    patients = defaultdict(set)
    by_key: dict[Key, Statement] = {}
    for example in examples:
        for statement in example.report:
            patients[statement.key].add(patient_of(example.row))
            by_key.setdefault(statement.key, statement)

    least = enough_patients([example.row for example in examples])
    given = {column_key(column) for column in catalogue.given}
    checks = []
    for key, statement in by_key.items():
        if key not in listed and len(patients[key]) >= least and not statement.text.endswith(COLONS):
            why = "it is given" if column_key(statement.field or "") in given else f"{TOO_FEW} in any one diagnosis"
            checks.append(
                Check(
                    subtype=None, statement=statement.text, patients=len(patients[key]), why_never=why, threshold=None
                )
            )
    return checks


def stratified_z(scores: Sequence[float], has: Sequence[bool], strata: Sequence[Hashable]) -> float:
    """Van Elteren's test that those who have a finding score higher, where only cases of one stratum are compared."""
    members = defaultdict(list)
    for score, is_true, stratum in zip(scores, has, strata, strict=True):
        members[stratum].append((score, is_true))

    excess = 0.0
    variance = 0.0
    for cases in members.values():
        own, positive = map(np.array, zip(*cases, strict=True))
        if positive.all() or not positive.any():
            continue
        # Ranks, with ties at their middle, scaled to lie around 0 between -1/2 and 1/2.
        ordered = np.sort(own)
        ranks = (ordered.searchsorted(own, "left") + ordered.searchsorted(own, "right") + 1) / 2 / (len(own) + 1) - 0.5
        excess += ranks[positive].sum()
        variance += positive.sum() * (~positive).sum() / (len(own) - 1) * ranks.var()
    return float(excess / math.sqrt(variance)) if variance > 1e-12 else 0.0


def _set_thresholds(
    catalogue: Catalogue, uncertainty: Uncertainty, held_out: Sequence[HeldOut], caution: float
) -> None:
    """How likely an ok caption's diagnosis must be, and then its details."""
    probabilities = [one.probabilities for one in held_out]
    called = [int(np.argmax(own[: len(catalogue.wordings)])) for own in probabilities]
    right = [diagnosis == one.example.diagnosis for diagnosis, one in zip(called, held_out, strict=True)]
    catalogue.proven = len(catalogue.wordings) == 1 or _beats_guessing(catalogue, held_out, right)
    if not catalogue.proven:
        uncertainty.threshold = NEVER
        return

    caution = max(caution, 1e-6)
    sureness = [own[diagnosis] for own, diagnosis in zip(probabilities, called, strict=True)]
    for_diagnosis = max(LIKELY_DIAGNOSIS, least_confidence(sureness, right, accuracy=1 - WRONG_DIAGNOSES / caution))
    sure = [case for case, probability in enumerate(sureness) if probability >= for_diagnosis]

    # Whole captions must be true too, from site to site, which may take a surer diagnosis. If that leaves under half
    # of them ok, more is asked of the details instead.
    for least in LEAST_DETAILS:
        catalogue.least_details = least
        captions = {case: catalogue.caption(called[case], probabilities[case], held_out[case].allowed) for case in sure}
        cases = [case for case in sure if captions[case].text]
        examples = [held_out[case].example for case in cases]
        true = [right[case] and captions[case].holds_for(one.report) for case, one in zip(cases, examples, strict=True)]
        sites = [site_of(one.row) or patient_of(one.row) for one in examples]
        for_caption = least_confidence([sureness[case] for case in cases], true, 1 - FALSE_CAPTIONS / caution, sites)
        uncertainty.threshold = max(for_diagnosis, for_caption)
        if 2 * sum(sureness[case] >= uncertainty.threshold for case in cases) > len(cases):
            return
    if uncertainty.threshold > 1:
        catalogue.least_details = LEAST_DETAILS[0]
        notice(TOO_FEW_TRUE)


def _beats_guessing(catalogue: Catalogue, held_out: Sequence[HeldOut], right: Sequence[bool]) -> bool:
    """A guess knows what is given. A site that has one diagnosis counts once, as its stain may give that away."""
    at_site = defaultdict(set)
    with_given: dict[frozenset[int], Counter[int]] = defaultdict(Counter)
    for one in held_out:
        at_site[site_of(one.example.row)].add(one.example.diagnosis)
        with_given[frozenset(one.allowed)][one.example.diagnosis] += 1

    units: list[Hashable] = []
    for one in held_out:
        site = site_of(one.example.row)
        units.append(("site", site) if site and len(at_site[site]) == 1 else patient_of(one.example.row))
    guessed = [with_given[frozenset(one.allowed)].most_common(1)[0][0] == one.example.diagnosis for one in held_out]
    if all(guessed) and catalogue.given:  # what is given settles the diagnosis
        return True
    return is_proven(
        patient_shares(right, units), fmean(patient_shares(guessed, units)), f"{NEVER_OK}, and state nothing"
    )
