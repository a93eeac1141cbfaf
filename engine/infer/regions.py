"""Where in a slide the evidence lies: for what its caption states, and for rivals, which are other diagnoses.

A result lists the strongest patches, and caption.py's --geojson outlines their regions.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.bags import Bag, CaseBag, Grid
from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.data.tables.cells import examples
from plaincap.nets.whole import CONFIDENT

from ..files import refuse_unwritable
from .results import TopPatch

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
        if file := bag.file_of(patch):
            entry["file"] = file

        if slide.id not in grids:
            grids[slide.id] = None
            with suppress(*INPUT_ERRORS):  # damaged coordinates cost the places, not the caption
                grids[slide.id] = slide.grid()
        if grid := grids[slide.id]:
            entry["x"], entry["y"] = grid.places[number].tolist()
        top.append(entry)
    return top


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


# --geojson: the regions as annotations that QuPath imports, in level-0 pixels


def geojson_file(slide: str) -> str:
    """The name of a slide's file. A table's id may have folders in it."""
    return re.sub(r"[/\\]", "_", slide) + ".geojson"


def refuse_users_annotations(folder: Path, slides: Iterable[str]) -> None:
    """--geojson replaces the files that we wrote. One that was saved again, as by QuPath, may hold a user's work."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --geojson takes a folder")
    refuse_unwritable(folder / geojson_file("slide"), "--geojson")
    paths = [folder / geojson_file(slide) for slide in slides]
    theirs = [str(path) for path in paths if path.exists() and not _is_ours(path)]
    if theirs:
        raise InputError(
            f"--geojson would replace {len(theirs)} files that are not ours ({examples(theirs)}); name another folder"
        )


def _is_ours(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
        features = json.loads(text)["features"]
        properties = [feature["properties"] for feature in features]
        is_evidence = all(one["name"] in ("stated", "rival") and "patches" in one["measurements"] for one in properties)
        return is_evidence and text == _collection(features)
    except (ValueError, KeyError, TypeError):
        return False


def _collection(features: list[dict[str, Any]]) -> str:
    return json.dumps({"type": "FeatureCollection", "features": features})


def annotations_by_slide(evidence: Sequence[Evidence], bag: Bag) -> dict[str, str]:
    """`annotations` for a slide, or for each slide of a case, where the patches' places are known."""
    return {slide.id: annotations(own, grid) for slide, own in by_slide(evidence, bag) if (grid := slide.grid())}


def annotations(evidence: Sequence[Evidence], grid: Grid) -> str:
    """A FeatureCollection with one polygon for each region of each piece of evidence, strongest first."""
    features: list[dict[str, Any]] = []
    for one in evidence:
        # QuPath counts from the corner of the scanned area, which some formats set inside a larger canvas.
        places = grid.places[one.patches[: one.marked]] - grid.origin
        score_at = {(x, y): score for (x, y), score in zip(places.tolist(), one.scores.tolist(), strict=False)}
        for region in regions(score_at, grid.span):
            properties = {
                "objectType": "annotation",
                "name": "rival" if one.is_rival else "stated",
                "color": one.colour,  # a class keeps the first colour that QuPath saw for it, perhaps on another slide
                "classification": {"name": one.name, "color": one.colour},
                "measurements": {"score": round(max(score_at[corner] for corner in region), 4), "patches": len(region)},
            }
            geometry = {"type": "Polygon", "coordinates": outline(region, grid.span)}
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return _collection(features)


# The outlines of touching square patches, as GeoJSON allows them: simple rings, the outer one first

Point = tuple[int, int]
Ring = list[Point]  # closed: it ends on its first point


def regions(corners: Iterable[Point], span: int) -> list[list[Point]]:
    """Patches, by their top left corners, in groups that are joined edge to edge. The first patch's group is first."""
    unseen = dict.fromkeys(corners)
    groups = []
    for start in list(unseen):
        if start not in unseen:
            continue
        del unseen[start]
        group = [start]
        for x, y in group:  # it grows as we go
            for neighbour in ((x + span, y), (x - span, y), (x, y + span), (x, y - span)):
                if neighbour in unseen:
                    del unseen[neighbour]
                    group.append(neighbour)
        groups.append(group)
    return groups


def outline(region: Iterable[Point], span: int) -> list[Ring]:
    """One region's outer ring, then a ring for each hole."""
    # Go round every patch. An edge between two patches is walked both ways, and is no part of the outline.
    edges: set[tuple[Point, Point]] = set()
    for x, y in region:
        square = [(x, y), (x + span, y), (x + span, y + span), (x, y + span)]
        edges.update(zip(square, square[1:] + square[:1], strict=True))
    onward = defaultdict(list)
    for start, end in sorted(edges):
        if (end, start) not in edges:
            onward[start].append(end)

    # Follow the edges. Whenever the path meets itself, the loop that it has made is a ring.
    rings = []
    for start in list(onward):
        path = [start]
        place_of = {start: 0}
        while onward[path[-1]]:
            point = onward[path[-1]].pop()
            if point not in place_of:
                place_of[point] = len(path)
                path.append(point)
                continue
            loop = path[place_of[point] :]
            rings.append(_corners(loop))
            for passed in loop[1:]:
                del place_of[passed]
            del path[place_of[point] + 1 :]

    # Holes are walked the other way round, so their areas are negative.
    return sorted(rings, key=_twice_the_area, reverse=True)


def _corners(loop: list[Point]) -> Ring:
    """Without the points along straight sides."""
    corners = []
    for before, point, after in zip(loop[-1:] + loop[:-1], loop, loop[1:] + loop[:1], strict=True):
        if before[0] != after[0] and before[1] != after[1]:
            corners.append(point)
    return [*corners, corners[0]]


def _twice_the_area(ring: Ring) -> int:
    return sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in zip(ring, ring[1:], strict=False))
