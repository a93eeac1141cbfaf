"""Regions of a slide that speak for another diagnosis than the caption's: its rivals. Imports only torch."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# A region is a diagnosis's strongest patches: this share of the slide's, and at most so many.
REGION_SHARE = 0.01
REGION_PATCHES = 5
CONFIDENT = math.log(0.9 / 0.1)  # log-odds under which no region is a rival to the caption
USUAL_SHARE = 0.95  # nor is one that this share of the caption's own training slides come near,
USUAL_MARGIN = 1.0  # to within these log-odds
FALSE_ALARMS = 0.03  # the share of held-out slides that may have a rival
MAX_RIVALS = 3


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

    Most cancer slides hold benign tissue, which is no reason for doubt; cancer in a benign slide is. The model has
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
