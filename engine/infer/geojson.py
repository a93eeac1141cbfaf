"""caption.py's --geojson: the outlines of a slide's evidence, as annotations that QuPath imports, in level-0 pixels."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from plaincap.data.bags import Bag, Grid
from plaincap.data.errors import InputError
from plaincap.data.tables.cells import examples

from .regions import Evidence, by_slide


def geojson_file(slide: str) -> str:
    """The name of a slide's file. A table's id may have folders in it."""
    return re.sub(r"[/\\]", "_", slide) + ".geojson"


def refuse_users_annotations(folder: Path, slides: Iterable[str]) -> None:
    """--geojson replaces the files that we wrote. One that was saved again, as by QuPath, may hold a user's work."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --geojson takes a folder")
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
    by_name = {}
    for slide, own in by_slide(evidence, bag):
        grid = slide.grid()
        if grid:
            by_name[slide.id] = annotations(own, grid)
    return by_name


def annotations(evidence: Sequence[Evidence], grid: Grid) -> str:
    """A FeatureCollection with one polygon for each region of each piece of evidence, strongest first."""
    features: list[dict[str, Any]] = []
    for one in evidence:
        # QuPath counts from the corner of the scanned area, which some formats set inside a larger canvas.
        places = grid.places[one.patches[: one.marked]] - grid.origin
        corners = [(x, y) for x, y in places.tolist()]
        score_at = dict(zip(corners, one.scores[: one.marked].tolist(), strict=True))
        for region in regions(corners, grid.span):
            properties = {
                "objectType": "annotation",
                "name": "rival" if one.is_rival else "stated",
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
