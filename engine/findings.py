"""Where in a slide the evidence lies: for what its caption states, and for any rival diagnosis."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag, Grid
from plaincap.data.cases import CaseBag
from plaincap.data.sampling import Sample
from plaincap.data.vocab import Vocab
from plaincap.metrics.diagnosis import stated
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.regions import region_odds, rival_odds

from .console import USER_ERRORS
from .readings import Reading
from .records import Result, Rival, TopPatch
from .wording import trusted_rule

TOP_PATCHES = 8
RIVAL_VOTES = 2  # a diagnosis is a rival with at least this many votes,
RIVAL_SHARE = 0.2  # and this share of them
STATED_COLOUR = (255, 200, 0)
RIVAL_COLOUR = (0, 200, 255)  # neither is near the pink and violet of tissue


@dataclass(frozen=True)
class Finding:
    name: str  # a subtype, a statement or, for a decoder without subtypes, the caption
    patches: np.ndarray  # numbers in the bag, strongest first
    scores: np.ndarray  # of those: each one's own probability or, from votes, attention, where 1 is an even share
    marked: int  # how many of the first make up its regions
    is_rival: bool = False
    support: float = 0.0  # a rival's: its strongest region's probability, or its share of the votes
    from_votes: bool = False

    @property
    def colour(self) -> tuple[int, int, int]:
        return RIVAL_COLOUR if self.is_rival else STATED_COLOUR


def findings_of(checkpoint: Checkpoint, reading: Reading) -> list[Finding]:
    """The caption's own first, then its rivals."""
    vocab = Vocab(**checkpoint.vocabulary)
    captions = [vocab.decode(tokens) for tokens, _ in reading.ballot.captions]
    if reading.survey is None:
        return _from_votes(checkpoint, reading, captions)

    diagnoses = reading.survey.diagnoses
    odds = rival_odds(reading.survey.odds, diagnoses[0])
    findings = []
    for diagnosis, caption in zip(diagnoses, captions, strict=True):
        name = checkpoint.subtypes[diagnosis] if checkpoint.subtypes else caption
        limit = None if diagnosis == diagnoses[0] else float(reading.survey.limits[diagnosis])
        findings.append(scored(name, reading.drawn, odds[:, diagnosis], limit))
    return findings


def scored(name: str, drawn: Sample, odds: Tensor, rival_limit: float | None = None) -> Finding:
    """From each patch's log-odds. Its regions are the patches that favour it or are past a rival's limit."""
    ranked, order = odds.sort(descending=True, stable=True)  # many patches may have a probability that rounds to 1
    return Finding(
        name=name,
        patches=drawn.patches[order.numpy()],
        scores=ranked.sigmoid().numpy(),
        marked=max(1, int((ranked > (rival_limit or 0.0)).sum())),
        is_rival=rival_limit is not None,
        support=float(region_odds(odds[:, None]).sigmoid()),
    )


def _from_votes(checkpoint: Checkpoint, reading: Reading, captions: Sequence[str]) -> list[Finding]:
    # Several wordings may state one diagnosis, and split its votes among them.
    rule = trusted_rule(checkpoint)
    wordings = defaultdict(list)
    for i, caption in enumerate(captions):
        wordings[stated(rule, caption) if rule else None].append(i)
    winner, *others = wordings
    findings = [attended(winner or captions[0], reading, [0])]

    votes = len(reading.drawn.draws)
    for diagnosis in others:
        count = round(votes * sum(reading.ballot.captions[i].share for i in wordings[diagnosis]))
        if diagnosis is not None and count >= RIVAL_VOTES and count / votes >= RIVAL_SHARE:
            findings.append(attended(diagnosis, reading, wordings[diagnosis], rival_share=count / votes))
    return findings


def attended(name: str, reading: Reading, captions: Sequence[int], rival_share: float = 0.0) -> Finding:
    """The patches that the decoder attended to in the votes for these captions, if attention was asked for."""
    by_patch = {}
    if reading.ballot.attention_by_caption:
        weights: Tensor = torch.stack([reading.ballot.attention_by_caption[i] for i in captions]).nanmean(0)

        # A patch may have been drawn in several orientations, and only some of them by these votes.
        for patch in reading.drawn.used:
            by_patch[patch] = round(float(weights[reading.drawn.patches == patch].nanmean().nan_to_num()), 3)

    ranked = sorted(by_patch, key=lambda patch: -by_patch[patch])
    return Finding(
        name=name,
        patches=np.array(ranked, dtype=int),
        scores=np.array([by_patch[patch] for patch in ranked]),
        marked=min(TOP_PATCHES, len(ranked)),
        is_rival=rival_share > 0,
        support=rival_share,
        from_votes=True,
    )


def by_slide(findings: Sequence[Finding], bag: Bag) -> list[tuple[Bag, list[Finding]]]:
    """Each slide of a case with its share of the findings, in its own numbers."""
    if not isinstance(bag, CaseBag):
        return [(bag, list(findings))]
    shares: list[list[Finding]] = [[] for _ in bag.readable]
    for finding in findings:
        slides, numbers = bag.locate(finding.patches)
        for index, share in enumerate(shares):
            own = slides == index
            marked = int(own[: finding.marked].sum())
            share.append(replace(finding, patches=numbers[own], scores=finding.scores[own], marked=marked))
    return list(zip(bag.readable, shares, strict=True))


def top_patches(finding: Finding, bag: Bag) -> list[TopPatch]:
    grids: dict[str, Grid | None] = {}  # by slide
    top = []
    for patch, score in zip(finding.patches[:TOP_PATCHES].tolist(), finding.scores.tolist(), strict=False):
        entry = TopPatch(patch=patch, score=round(score, 4))
        slide, number = bag, patch
        if isinstance(bag, CaseBag):
            slide, number = bag.slide_of(patch)
            entry["slide"] = slide.id
        file = bag.file_of(patch)
        if file is not None:
            entry["file"] = file

        if slide.id not in grids:
            grids[slide.id] = _grid_of(slide)
        grid = grids[slide.id]
        if grid is not None:
            entry["x"], entry["y"] = grid.places[number].tolist()
        top.append(entry)
    return top


def _grid_of(slide: Bag) -> Grid | None:
    try:
        return slide.grid()
    except USER_ERRORS:  # damaged coordinates cost the places, not the caption
        return None


def with_rivals(result: Result, findings: Sequence[Finding], bag: Bag) -> tuple[Result, list[str]]:
    """The result with the rivals among these findings, and a warning for each."""
    rivals = []
    warnings = []
    for finding in findings:
        if finding.is_rival:
            top = top_patches(finding, bag)
            rivals.append(Rival(finding=finding.name, score=round(finding.support, 4), top_patches=top))
            warnings.append(rival_warning(finding, top))
    return replace(result, rivals=rivals), warnings


def rival_warning(rival: Finding, top: Sequence[TopPatch]) -> str:
    """Which diagnosis, and where."""
    if rival.from_votes:
        text = f"{rival.support:.0%} of the votes say {rival.name}"
    else:
        text = f"a region looks like {rival.name} (score {rival.support:.2f})"
    if not top:
        return text
    if "x" in top[0]:
        slide = f" of {top[0]['slide']}" if "slide" in top[0] else ""
        return f"{text}, most at x={top[0]['x']}, y={top[0]['y']}{slide}"
    if "file" in top[0]:
        return f"{text}, most in patch {top[0]['patch']} ({top[0]['file']})"
    return f"{text}, most in patch {top[0]['patch']}"
