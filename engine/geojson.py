"""caption.py's --geojson: a slide's findings as annotations that QuPath imports, in level-0 pixels."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from plaincap.data.bags import Bag, Grid
from plaincap.data.cells import examples
from plaincap.data.outlines import outline, regions

from .findings import Finding, by_slide


def geojson_file(slide: str) -> str:
    """The name of a slide's file. A table's id may have folders in it."""
    return re.sub(r"[/\\]", "_", slide) + ".geojson"


def refuse_users_annotations(folder: Path, slides: Iterable[str]) -> None:
    """--geojson replaces the files that we wrote. One that was saved again, as by QuPath, may hold a user's work."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; --geojson takes a folder")
    paths = [folder / geojson_file(slide) for slide in slides]
    theirs = [str(path) for path in paths if path.exists() and not _is_ours(path)]
    if theirs:
        raise ValueError(
            f"--geojson would replace {len(theirs)} files that are not ours ({examples(theirs)}); name another folder"
        )


def _is_ours(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
        features = json.loads(text)["features"]
        properties = [feature["properties"] for feature in features]
        are_findings = all(
            one["name"] in ("stated", "rival") and "patches" in one["measurements"] for one in properties
        )
        return are_findings and text == _collection(features)
    except (ValueError, KeyError, TypeError):
        return False


def _collection(features: list[dict[str, Any]]) -> str:
    return json.dumps({"type": "FeatureCollection", "features": features})


def annotations_by_slide(findings: Sequence[Finding], bag: Bag) -> dict[str, str]:
    """`annotations` for a slide, or for each slide of a case, where the patches' places are known."""
    by_name = {}
    for slide, own in by_slide(findings, bag):
        grid = slide.grid()
        if grid:
            by_name[slide.id] = annotations(own, grid)
    return by_name


def annotations(findings: Sequence[Finding], grid: Grid) -> str:
    """A FeatureCollection with one polygon for each region of each finding, strongest first."""
    features: list[dict[str, Any]] = []
    for finding in findings:
        # QuPath counts from the corner of the scanned area, which some formats set inside a larger canvas.
        places = grid.places[finding.patches[: finding.marked]] - grid.origin
        corners = [(x, y) for x, y in places.tolist()]
        score_at = dict(zip(corners, finding.scores[: finding.marked].tolist(), strict=True))
        for region in regions(corners, grid.span):
            properties = {
                "objectType": "annotation",
                "name": "rival" if finding.is_rival else "stated",
                "classification": {"name": finding.name, "color": finding.colour},
                "measurements": {"score": round(max(score_at[corner] for corner in region), 4), "patches": len(region)},
            }
            geometry = {"type": "Polygon", "coordinates": outline(region, grid.span)}
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return _collection(features)
