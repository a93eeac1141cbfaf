"""From a slide's bag to what SGMT made of it: by votes on random draws of its patches, or by reading all of them.

votes        drawn patches -> backbone -> encoder and search for each draw -> the commonest caption
every patch  chunks of patches -> backbone -> scorer -> encoder and search over the patches that it keeps
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.sampling import Plan, Sample, sample
from plaincap.data.streaming import Stream
from plaincap.nets.layers import END
from plaincap.nets.regions import patch_odds, rival_odds, rivals_of
from plaincap.nets.sgmt import SGMT, PatchModel
from plaincap.nets.voting import Ballot, CaptionShare, hold_votes
from plaincap.nets.whole import Patches, Scan, WholeSGMT

from .console import USER_ERRORS, Progress
from .devices import World

SLIDES_A_SEARCH = 16
SLIDES_AHEAD = 8  # the votes on one slide can hold 170 MB of pixels


class Survey(NamedTuple):
    """What the scorer found over all of a slide."""

    odds: Tensor  # [patches, diagnoses]: each patch's log-odds, in the order of Sample.patches
    diagnoses: list[int]  # the slide's, then any rivals; the ballot has a caption for each
    limits: Tensor  # [diagnoses]: the log-odds past which a region is a rival
    scorer_logits: Tensor  # [diagnoses]: the slide's, before the probe has its say
    mean: Tensor  # the probe's input


@dataclass(frozen=True)
class Reading:
    """What the model made of one slide."""

    bag: Bag
    drawn: Sample  # which patches were read
    features: Tensor  # of a random sample of them
    ballot: Ballot
    survey: Survey | None = None  # from a model that reads every patch


class Encoded(NamedTuple):
    bag: Bag
    drawn: Sample  # which patches each vote sees
    features: Tensor  # [patches, width], on the device


class Scanned(NamedTuple):
    stream: Stream
    scan: Scan


def read_slides(
    model: SGMT,
    bags: Iterable[Bag],
    plan: Plan,
    seed: int,
    world: World,
    beam: int = 1,
    batch: int = SLIDES_A_SEARCH,
    attention: bool = False,
    progress: bool = False,
    length: int | None = None,
) -> Iterator[Reading | Exception]:
    """The backbone, slide by slide; then the encoder and the search, `batch` slides at once.

    A slide that cannot be read gives its error, in its place. A `length` cuts the captions short, to save time.
    """
    slides: Iterator[Encoded | Scanned | Exception]
    if isinstance(model, WholeSGMT):
        slides = (scan_slide(model, bag, plan._replace(views=1), [seed], world, progress) for bag in bags)
    else:
        slides = encode_slides(model, bags, plan, seed, world)

    while group := list(islice(slides, batch)):
        with torch.no_grad(), world.autocast():
            if isinstance(model, WholeSGMT):
                scanned = [one for one in group if isinstance(one, Scanned)]
                readings = iter(_describe(model, scanned, plan, beam, length))
            else:
                encoded = [one for one in group if isinstance(one, Encoded)]
                readings = iter(_vote(model, encoded, beam, attention, length))

        for slide in group:
            if isinstance(slide, Exception):
                yield slide
                continue
            reading = next(readings)
            if math.isfinite(reading.ballot.likelihood):
                yield reading
            else:
                yield ValueError(f"{reading.bag.id}: the model overflowed; check the features, or use --precision fp32")


# Votes


def encode_slides(
    model: PatchModel, bags: Iterable[Bag], plan: Plan, seed: int, world: World
) -> Iterator[Encoded | Exception]:
    """Each slide's drawn patches through the backbone."""

    def read(bag: Bag) -> tuple[Bag, Sample | Exception]:
        try:
            return bag, sample(bag, plan, seed, mapper=world.spread)
        except USER_ERRORS as error:
            return bag, error

    for bag, drawn in world.ahead(read, bags, at_most=SLIDES_AHEAD):
        if isinstance(drawn, Exception):
            yield drawn
            continue

        inputs = world.send(torch.from_numpy(drawn.inputs))
        views = world.send(torch.from_numpy(drawn.views))
        with torch.no_grad(), world.autocast():
            features = model.features(inputs, views)

        # A batch of slides would otherwise hold gigabytes of pixels.
        drawn.inputs = drawn.inputs[:0].copy()
        yield Encoded(bag, drawn, features)


def _vote(model: SGMT, slides: Sequence[Encoded], beam: int, attention: bool, length: int | None) -> list[Reading]:
    if not slides:
        return []
    features = [slide.features for slide in slides]
    draws = [torch.from_numpy(slide.drawn.draws) for slide in slides]
    ballots = hold_votes(model, features, draws, beam, attention, length)
    return [Reading(*slide, ballot) for slide, ballot in zip(slides, ballots, strict=True)]


# Every patch


def patches_of(model: PatchModel, stream: Stream, world: World, progress: bool = False) -> Iterator[Patches]:
    """A slide's features, chunk by chunk."""
    meter = Progress("patches", stream.total)
    for chunk in stream:
        features = model.features(world.send(torch.from_numpy(chunk.inputs)))
        yield Patches(features, world.send(torch.from_numpy(chunk.lots)))
        if progress:
            meter.update(int(chunk.patches[-1]) + 1, stream.bag.id)
    meter.clear()


def scan_slide(
    model: WholeSGMT,
    bag: Bag,
    plan: Plan,
    seed: Sequence[int],
    world: World,
    progress: bool = False,
    blur: bool = False,
) -> Scanned | Exception:
    """All of a slide's patches through the backbone and the scorer, once. Training does this too, with `blur`."""
    try:
        stream = Stream(bag, plan.views, *seed, mapper=world.ahead)
        chunks = (patches.blurred() if blur else patches for patches in patches_of(model, stream, world, progress))
        with world.autocast():
            return Scanned(stream, model.scan(chunks, plan.patches))
    except USER_ERRORS as error:
        return error


def _describe(model: WholeSGMT, slides: Sequence[Scanned], plan: Plan, beam: int, length: int | None) -> list[Reading]:
    if not slides:
        return []
    logits = torch.stack([model.slide_logits(slide.scan.logits) for slide in slides])
    scorer_logits = logits[:, : model.config.diagnoses]
    diagnosis_logits = model.diagnose(scorer_logits, torch.stack([slide.scan.mean for slide in slides])).cpu()
    surveys = []
    for slide, own_logits, stated in zip(slides, scorer_logits.cpu(), diagnosis_logits.argmax(1).tolist(), strict=True):
        surveys.append(_survey(model, slide.scan, own_logits, stated))

    # One search writes each slide's caption, and the one that it would have with each rival diagnosis.
    owners = [i for i, survey in enumerate(surveys) for _ in survey.diagnoses]
    told = torch.tensor([diagnosis for survey in surveys for diagnosis in survey.diagnoses], device=logits.device)
    memory = model.remember([slides[i].scan.kept for i in owners], told, logits[owners, model.config.diagnoses :])
    tokens, scores = model.write(memory, told, beam, length)
    written = [tuple(token for token in row if token > END) for row in tokens.tolist()]
    likelihoods = scores.exp().tolist()

    # There is one vote, which goes to the first of a slide's captions.
    readings = []
    for i, (stream, scan) in enumerate(slides):
        first, *rivals = [row for row, owner in enumerate(owners) if owner == i]
        captions = [CaptionShare(written[first], 1.0), *(CaptionShare(written[row], 0.0) for row in rivals)]
        ballot = Ballot(captions, likelihoods[first], diagnosis_logits[i], attention=None)
        readings.append(Reading(stream.bag, as_sample(stream), scan.kept.sample(plan.patches), ballot, surveys[i]))
    return readings


def _survey(model: WholeSGMT, scan: Scan, scorer_logits: Tensor, stated: int) -> Survey:
    """A rival is another diagnosis whose strongest region is both confident and unusual in a slide of this one."""
    odds = patch_odds(scan.logits[:, : model.config.diagnoses]).cpu()
    limits = model.region_limits[stated].cpu()
    rivals = rivals_of(rival_odds(odds, stated), stated, limits)
    return Survey(odds, [stated, *rivals], limits, scorer_logits, scan.mean.cpu())


def as_sample(stream: Stream) -> Sample:
    """One draw that holds every readable patch."""
    patches = np.array(stream.patches)
    return Sample(
        inputs=np.empty(0),
        views=np.zeros_like(patches),
        patches=patches,
        draws=np.arange(len(patches))[None],
        total=stream.total,
        unreadable=stream.unreadable,
        blank=stream.blank,
    )
