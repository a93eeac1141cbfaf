"""Where in a slide the evidence lies: for what its caption states, and for rivals, which are other diagnoses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.bags import Bag, CaseBag, Grid
from plaincap.data.errors import INPUT_ERRORS
from plaincap.nets.whole import CONFIDENT

from .results import Rival, TopPatch

# A region is a diagnosis's strongest patches: this share of the slide's, and at most so many.
REGION_SHARE = 0.01
REGION_PATCHES = 5
USUAL_SHARE = 0.95  # nor is one that this share of the caption's own training slides come near,
USUAL_MARGIN = 1.0  # to within these log-odds
FALSE_ALARMS = 0.03  # the share of held-out slides that may have a rival
MAX_RIVALS = 3

TOP_PATCHES = 8
STATED_COLOUR = (255, 200, 0)
RIVAL_COLOUR = (0, 200, 255)  # neither is near the pink and violet of tissue


def patch_odds(logits: Tensor) -> Tensor:
    """The diagnoses' logits [patches, diagnoses] -> the log-odds of each against all the others, patch by patch."""
    odds = []
    for diagnosis in range(logits.size(1)):
        others = torch.cat([logits[:, :diagnosis], logits[:, diagnosis + 1 :]], dim=1)
        odds.append(logits[:, diagnosis] - others.logsumexp(1))
    return torch.stack(odds, dim=1).nan_to_num(posinf=100.0)  # a lone diagnosis is certain


def rival_odds(odds: Tensor, stated: int) -> Tensor:
    """`patch_odds`, but a patch whose likeliest diagnosis is not the slide's has that one's log-odds against it alone.

    A patch that is torn between two cancers is sure of neither, yet it is sure that a benign slide's caption is wrong.
    """
    log_probs = F.logsigmoid(odds)
    against_stated = log_probs - log_probs[:, stated, None]
    is_likeliest = odds == odds.amax(1, keepdim=True)
    is_likeliest[:, stated] = False
    return torch.where(is_likeliest, against_stated, odds)


def region_odds(odds: Tensor) -> Tensor:
    """From `rival_odds`, the mean of each diagnosis's strongest patches: [diagnoses]."""
    size = max(1, min(REGION_PATCHES, round(REGION_SHARE * len(odds))))
    return odds.topk(size, dim=0).values.mean(0)


def usual_limits(regions: Tensor, margin: float = USUAL_MARGIN) -> Tensor:
    """From the `region_odds` [slides, diagnoses] of one diagnosis's slides: how strong each other's region may be.

    Most cancer slides hold benign tissue, which is no cause for alarm; cancer in a benign slide is. The model has
    no list of which is the graver, so it learns what is usual. NaN stands for a diagnosis that can be no rival.
    """
    usual = regions.nanquantile(USUAL_SHARE, dim=0) + margin
    return usual.nan_to_num(0).clamp(min=CONFIDENT)


def joint_limits(by_diagnosis: Sequence[Tensor]) -> list[Tensor]:
    """`usual_limits` for each diagnosis. Many rivals raise many false alarms, so the margin grows to curb them."""
    if not by_diagnosis:
        return []
    excess = [(own - own.nanquantile(USUAL_SHARE, dim=0)).nan_to_num(0).amax(1) for own in by_diagnosis]
    margin = max(USUAL_MARGIN, float(torch.cat(excess).quantile(1 - FALSE_ALARMS)))
    return [usual_limits(own, margin) for own in by_diagnosis]


def rivals_of(odds: Tensor, stated: int, limits: Tensor) -> list[int]:
    """From `rival_odds`: the other diagnoses whose region is past its limit, strongest first."""
    strength = region_odds(odds)
    strongest_first = strength.argsort(descending=True, stable=True).tolist()
    return [other for other in strongest_first if other != stated and strength[other] > limits[other]][:MAX_RIVALS]


@dataclass(frozen=True)
class Evidence:
    """The patches that speak for a diagnosis or a statement."""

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


def scored(name: str, patches: np.ndarray, odds: Tensor, rival_limit: float | None = None) -> Evidence:
    """From the log-odds of each of `patches`. Its regions are those that favour it or are past a rival's limit."""
    ranked, order = odds.sort(descending=True, stable=True)  # many patches may have a probability that rounds to 1
    return Evidence(
        name=name,
        patches=patches[order.numpy()],
        scores=ranked.sigmoid().numpy(),
        marked=max(1, int((ranked > (rival_limit or 0.0)).sum())),
        is_rival=rival_limit is not None,
        support=float(region_odds(odds[:, None]).sigmoid()),
    )


def by_slide(evidence: Sequence[Evidence], bag: Bag) -> list[tuple[Bag, list[Evidence]]]:
    """Each slide of a case with its share of the evidence, in its own numbers."""
    if not isinstance(bag, CaseBag):
        return [(bag, list(evidence))]
    shares: list[list[Evidence]] = [[] for _ in bag.readable]
    for one in evidence:
        slides, numbers = bag.locate(one.patches)
        for index, share in enumerate(shares):
            own = slides == index
            marked = int(own[: one.marked].sum())
            share.append(replace(one, patches=numbers[own], scores=one.scores[own], marked=marked))
    return list(zip(bag.readable, shares, strict=True))


def top_patches(evidence: Evidence, bag: Bag) -> list[TopPatch]:
    grids: dict[str, Grid | None] = {}  # by slide
    top = []
    for patch, score in zip(evidence.patches[:TOP_PATCHES].tolist(), evidence.scores.tolist(), strict=False):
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
    except INPUT_ERRORS:  # damaged coordinates cost the places, not the caption
        return None


def rivals_among(evidence: Sequence[Evidence], bag: Bag) -> tuple[list[Rival], list[str]]:
    """The rivals as a result lists them, and a warning for each."""
    rivals = []
    warnings = []
    for one in evidence:
        if one.is_rival:
            top = top_patches(one, bag)
            rivals.append(Rival(finding=one.name, score=round(one.support, 4), top_patches=top))
            warnings.append(rival_warning(one, top))
    return rivals, warnings


def rival_warning(rival: Evidence, top: Sequence[TopPatch]) -> str:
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
