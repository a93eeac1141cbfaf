"""A trained classifier's slides, each read by the fold that held it out, and all that is fitted on those readings."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.catalogue import UNKNOWN, Catalogue
from plaincap.data.learning import Example
from plaincap.nets.classifier import Scan, SlideClassifier
from plaincap.nets.doubt import Doubt, farthest_familiar, fit_temperature
from plaincap.nets.regions import joint_limits, region_odds

from .classify import odds_against, possible, probabilities_of, scan_bag
from .cohort import Slide
from .evaluate import Examiner


class HeldOut(NamedTuple):
    """What a classifier that never trained on a slide makes of it."""

    example: Example
    targets: list[int]  # its true class in each head
    allowed: set[int]  # the classes that its given values leave
    fold: int
    probabilities: list[float]  # of every class


class _Read(NamedTuple):
    example: Example
    targets: list[int]
    allowed: set[int]
    fold: int
    parts: Tensor  # [classes, 3]
    mean: Tensor
    regions: dict[int, Tensor]  # by true class: the `region_odds` in its head, NaN for what can be no rival
    distance: float


def hold_out(
    examiner: Examiner,
    catalogue: Catalogue,
    slides: Sequence[Slide],
    examples: Mapping[str, Example],
    folds: Mapping[str, int],
    unseen: bool,
) -> tuple[Doubt, list[HeldOut]]:
    """Finish the examiner's model. If the slides are `unseen` by all its folds, it is only recalibrated."""
    model = examiner.model
    assert isinstance(model, SlideClassifier)
    doubt, readings = _read(examiner, catalogue, slides, examples, folds, unseen)
    doubt.farthest = farthest_familiar([one.distance for one in readings])
    readings = [one for one in readings if one.example.diagnosis != UNKNOWN]
    if not readings:
        raise ValueError("no slide has a subtype that the model knows; check the table, or train for some --epochs")

    sharpness = model.sharpness
    if not unseen:
        _fit_probes_and_mix(model, readings, taught={slide.row.id for slide in slides if slide.row.text})
    _set_region_limits(model, readings, sharpened=model.sharpness / sharpness)

    logits = model.mixed(torch.stack([one.parts for one in readings]))
    if unseen and len(catalogue.wordings) > 1:
        diagnoses = torch.tensor([one.example.diagnosis for one in readings])
        doubt.temperature = fit_temperature(logits[:, model.spans[0]], diagnoses)

    predicted = []
    for one, own in zip(readings, logits / doubt.temperature, strict=True):
        predicted.append(
            HeldOut(one.example, one.targets, one.allowed, one.fold, probabilities_of(model, own, one.allowed))
        )
    return doubt, predicted


def _read(
    examiner: Examiner,
    catalogue: Catalogue,
    slides: Sequence[Slide],
    examples: Mapping[str, Example],
    folds: Mapping[str, int],
    unseen: bool,
) -> tuple[Doubt, list[_Read]]:
    """What all the patches look like, and each slide as the fold that held it out sees it."""
    model = examiner.checkpoint.model
    assert isinstance(model, SlideClassifier)
    samples = examiner.samples(slides)
    by_fold = {}
    for fold in set(folds.values()):
        others = [features for slide, features in samples if folds[slide.row.id] != fold]
        by_fold[fold] = Doubt.of_features(torch.cat(others or [features for _, features in samples]))

    def read(bag: Bag) -> _Read:
        example = examples[bag.id]
        targets = catalogue.targets(example.diagnosis, example.report)
        allowed = catalogue.allowed(example.row.cells)
        reader = None if unseen else folds[bag.id]
        _, _, scan, sample = scan_bag(examiner.checkpoint, bag, examiner.world, reader)
        rivalled = targets[:1] if examiner.checkpoint.subtypes else targets
        regions = _regions(model, scan, rivalled, allowed)
        distance = by_fold[folds[bag.id]].distance(sample)
        return _Read(example, targets, allowed, folds[bag.id], model.parts(scan, reader), scan.mean, regions, distance)

    doubt = Doubt.of_features(torch.cat([features for _, features in samples]))
    return doubt, [one for _, one in examiner.one_by_one(read, slides)]


def _regions(model: SlideClassifier, scan: Scan, targets: Sequence[int], allowed: set[int]) -> dict[int, Tensor]:
    regions = {}
    for span, target in zip(model.spans, targets, strict=False):
        classes = possible(span, allowed)
        if target != UNKNOWN and span.start + target in classes:
            strength = torch.full((span.stop,), math.nan)
            strength[classes] = region_odds(odds_against(model, scan, classes, span.start + target))
            strength[span.start + target] = math.nan
            regions[span.start + target] = strength[span]
    return regions


def _set_region_limits(model: SlideClassifier, readings: Sequence[_Read], sharpened: Tensor) -> None:
    """The log-odds of each class have been `sharpened` by this much since the slides were read."""
    for span in model.spans:
        by_class = {}
        for number in range(span.start, span.stop):
            if regions := [one.regions[number] for one in readings if number in one.regions]:
                by_class[number] = torch.stack(regions) * sharpened[span]
        for number, limits in zip(by_class, joint_limits(list(by_class.values())), strict=True):
            model.region_limits[number, span] = limits.to(model.centre.device)


def _fit_probes_and_mix(model: SlideClassifier, readings: Sequence[_Read], taught: set[str]) -> None:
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
