"""A training table's rows and their files: one bag for each slide, or for each case."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from plaincap.data.cases import case_row, cases_of
from plaincap.data.format1 import match_exactly
from plaincap.data.slides import match_table
from plaincap.data.sources import KINDS, Case, Source, slides_of
from plaincap.data.tables import SlideRow

from .console import notice
from .files import read_json
from .fingerprint import Fingerprint


class Matched(NamedTuple):
    rows: list[SlideRow]  # one for each bag, by id
    sources: dict[str, Source]


def match_rows(table: Path, rows: list[SlideRow], files: Path | None, largest_patch: int, run: Path | None) -> Matched:
    """The rows that have files. The `run` folder, if it began under format 1's reading of them, goes on with that."""
    said: list[str] = []
    try:
        matched = _by_case(table, rows, files, largest_patch, said.append)
    except ValueError:
        earlier = _as_format_1(table, rows, run, None)
        if earlier is None:
            raise
    else:
        earlier = _as_format_1(table, rows, run, matched)
    if earlier:
        notice(f"{run} goes on with the files that it began with, one row a bag; a new run would read them otherwise")
        return earlier
    for line in said:
        notice(line)
    return matched


def _by_case(
    table: Path, rows: list[SlideRow], files: Path | None, largest_patch: int, notice: Callable[[str], None]
) -> Matched:
    sources = match_table(table, [row.id for row in rows], notice, files, largest_patch)
    bag_of = cases_of(rows, notice)
    members = defaultdict(list)
    missing = defaultdict(list)
    for row in rows:
        if row.id in sources:
            members[bag_of.get(row.id, row.id)].append(row)
        else:
            missing[bag_of.get(row.id, row.id)].append(row.id)

    matched = Matched([], {})
    for name in sorted(members):
        own = members[name]
        matched.rows.append(case_row(name, own))
        if own[0].id in bag_of:
            slides = [slide for row in own for slide in slides_of(sources[row.id])]
            matched.sources[name] = Case.of(name, sorted(slides, key=lambda slide: slide.id), missing[name])
        else:
            matched.sources[name] = sources[name]
    return matched


def _as_format_1(table: Path, rows: list[SlideRow], run: Path | None, matched: Matched | None) -> Matched | None:
    """Format 1's reading, if the run has trained on that and not on what is `matched` now."""
    if run is None or not (any(run.glob("resume*.pt")) or (run / "model.pt").exists()):
        return None
    with suppress(ValueError, OSError, KeyError, TypeError):  # opening the run says what is wrong with it
        began_with = read_json(run / "run.json")["fixed"]["data"]
        if matched and Fingerprint.of_slides(*matched, older_run=True).whole == began_with:
            return None
        sources = match_exactly(table, [row.id for row in rows])
        earlier = Matched([row for row in rows if row.id in sources], sources)
        if Fingerprint.of_slides(*earlier, older_run=True).whole == began_with:
            return earlier
    return None


def understood(table: Path, sources: dict[str, Source], mpp: float, slide_mpp: float | None) -> list[str]:
    """For the start of training: how many slides and cases there are, in which files, and at what scale."""
    first = next(iter(sources.values()))
    slides = sum(len(slides_of(source)) for source in sources.values())
    files = sum(len(source.files) for source in sources.values())
    has_cases = any(isinstance(source, Case) for source in sources.values())
    count = f"{len(sources):,} cases of {slides:,} slides" if has_cases else f"{slides:,} slides"

    if first.kind == "features":
        scale = "features are used as they are, at the scale at which they were made"
    elif first.kind == "patches":
        scale = f"the patches are taken to be at {mpp:g} microns per pixel (--mpp)"
    else:
        scale = f"the slides are read at {mpp:g} microns per pixel (--mpp), from the scale that each records"
        scale += f" or else {slide_mpp:g}" if slide_mpp else ""
    what = "patches" if first.kind == "patches" else KINDS[first.kind]
    return [f"{table}: {count}, in {files:,} {what} such as {first.files[0]}", scale]
