"""caption.py's --report: a worklist, failed and uncertain first, whose rows lead to what the model looked at.

A slide's evidence is some hundred kB of pictures. So a large cohort's is neither held in memory nor put in one file:
each input gets a page in a folder beside the report, as its result comes.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageDraw

from plaincap.data.bags import Bag, CaseBag, pixels_of
from plaincap.data.statements import in_one_line

from ..files import digest, write_text
from ..infer.regions import TOP_PATCHES, Evidence
from ..infer.results import Alternative, Result
from .html import Html, figure, mosaic, note, page, picture, row_of, shortened, table, tag

OUTLINE = (20, 70, 140, 220)
MOST_OPAQUE = 150  # of 255, so that the tissue shows through
MOSAIC_PATCHES = 400  # of a bag without places, the page shows at most this many


def shaded(overview: Image.Image, boxes: np.ndarray, scores: np.ndarray, evidence: Evidence) -> Image.Image:
    """The slide with each box in the evidence's colour, the more the higher its score. Those of votes are outlined."""
    overview = overview.convert("RGB")
    pen = ImageDraw.Draw(overview, "RGBA")
    if evidence.from_votes:
        scores = scores / max(scores.max(), 1e-9)
    else:  # neighbours must not overlap
        boxes = boxes.round()
        boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:] - 1)
    for box, score in zip(boxes.tolist(), scores.tolist(), strict=True):
        fill = (*evidence.colour, round(MOST_OPAQUE * score**2))
        pen.rectangle(box, fill, outline=OUTLINE if evidence.from_votes else None)
    return overview


def section(result: Result, *parts: Html) -> Html:
    """One input's id, status, caption and warnings, above `parts`."""
    heading = tag("h2", result.id, tag("span", result.status, class_=result.status))
    text = tag("p", in_one_line(result.caption or "") or result.error or "", class_="caption")
    warnings = tag("ul", *(tag("li", warning) for warning in result.warnings))
    return tag("section", heading, text, warnings, *parts)


def slide_evidence(result: Result, bag: Bag, evidence: Sequence[Evidence], votes: Sequence[Alternative]) -> Html:
    """A slide's part of the page: its figures, and the evidence's maps. `votes` are captions with their shares."""
    if not evidence:
        return section(result, _figures(result, votes))

    # All maps share one picture of the slide or, where the patches' places are unknown, of the patches in rows.
    shown = sorted(evidence[0].patches.tolist())
    overview = bag.overview(shown)
    if overview is None and bag.has_pixels:
        shown, overview = _in_rows(bag, evidence)

    strongest = sorted({patch for one in evidence for patch in one.patches[:TOP_PATCHES].tolist()})
    pixels = pixels_of(bag, strongest)
    slides = {patch: bag.slide_of(patch)[0].id for patch in strongest} if isinstance(bag, CaseBag) else {}
    panels = [_panel(one, pixels, shown, overview, slides) for one in evidence]
    return section(result, *panels, _figures(result, votes))


def _in_rows(bag: Bag, evidence: Sequence[Evidence]) -> tuple[list[int], tuple[Image.Image, np.ndarray]]:
    """The patches to show, with their mosaic. Of a large bag, they are the strongest of each map."""
    each = MOSAIC_PATCHES // len(evidence)
    everything_fits = len(evidence[0].patches) <= MOSAIC_PATCHES
    chosen = evidence[0].patches if everything_fits else np.concatenate([one.patches[:each] for one in evidence])
    pixels = pixels_of(bag, np.unique(chosen).tolist())
    return list(pixels), mosaic(list(pixels.values()))


def _panel(
    evidence: Evidence,
    pixels: dict[int, np.ndarray],
    shown: list[int],
    overview: tuple[Image.Image, np.ndarray] | None,
    slides: dict[int, str],
) -> Html:
    """One piece of evidence: its map on the left, its strongest patches on the right.

    `overview` has boxes for those `shown`. In a case, `slides` names the slide of each of the strongest.
    """
    figures = []
    for patch, score in zip(evidence.patches[:TOP_PATCHES].tolist(), evidence.scores.tolist(), strict=False):
        image = picture(Image.fromarray(pixels[patch]), 112, f"patch {patch}") if patch in pixels else Html()
        name = f"no. {patch} in {slides[patch]}" if slides else f"no. {patch}"
        figures.append(figure(image, f"{name}: {score:.1f}×" if evidence.from_votes else f"{name}: {score:.2f}"))
    unit = "attention, in times an even share" if evidence.from_votes else "probability from that patch alone"
    columns = [tag("div", note(f"Strongest patches ({unit})"), row_of(*figures))]

    if overview is not None:
        sheet, boxes = overview
        box_of = {patch: i for i, patch in enumerate(shown)}
        is_shown = np.isin(evidence.patches, shown)
        own_boxes = boxes[[box_of[patch] for patch in evidence.patches[is_shown].tolist()]]
        heat_map = shaded(sheet, own_boxes, evidence.scores[is_shown], evidence)
        colour = "bluer" if evidence.is_rival else "yellower"
        legend = f"The {colour}, the stronger."
        if len(shown) < len(evidence.patches):
            legend += f" These are the {len(shown)} strongest of {len(evidence.patches)} patches."
        image = picture(heat_map, 500, "rival" if evidence.is_rival else "overview")
        columns.insert(0, tag("div", figure(image, legend)))

    return tag("div", tag("h3", _heading(evidence)), row_of(*columns))


def _heading(evidence: Evidence) -> str:
    if evidence.is_rival:
        return f"A rival: {evidence.name}"
    if evidence.from_votes:  # attention is summed over all the words, and not only those of the diagnosis
        return "Where the decoder looked"
    return f"Evidence for: {evidence.name}"


def _figures(result: Result, votes: Sequence[Alternative]) -> Html:
    tables: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    tables["Figures"].append(("Patches used", f"{result.patches_used} of {result.patches_total}"))
    tables["Figures"].append(("Confidence", f"{result.confidence:.3f}"))
    if result.probabilities and result.assessable:
        for name, probability in Counter(result.probabilities).most_common(6):
            tables["Subtypes"].append((f"{probability:.1%}", name))
    for one in result.statements:
        text = f"{one['field']}: {one['value']}" if one["field"] else one["value"]
        tables["Statements"].append((f"{one['probability']:.1%}", text, "stated" if one["stated"] else "not stated"))
    for vote in votes:
        tables["Votes"].append((f"{vote['score']:.0%}", vote["caption"]))
    return row_of(*(tag("div", tag("h3", title), table([], rows)) for title, rows in tables.items()))


def photo_section(result: Result, pixels: np.ndarray, words: Sequence[str], maps: np.ndarray) -> Html:
    """Figure 3 of the PTSN paper: the photo, lit where the decoder looked for each word. maps is [words, cells]."""
    photo = Image.fromarray(pixels).resize((160, 160))
    black = Image.new("RGB", photo.size)
    side = math.isqrt(maps.shape[1])
    dimmest = 40  # of 255, so that the rest of the photo can still be made out

    figures = [figure(picture(photo, 136, result.id), "as the model saw it")]
    for word, weights in zip(words, maps, strict=False):
        brightness = dimmest + (255 - dimmest) * weights / weights.max()
        light = Image.fromarray(brightness.astype(np.uint8).reshape(side, side))
        lit = Image.composite(photo, black, light.resize(photo.size, Image.Resampling.BICUBIC))
        figures.append(figure(picture(lit, 136, word), word))
    return section(result, row_of(*figures))


# The worklist

TITLE = "Captions and their evidence"
ONE_FILE_INPUTS = 100  # up to this many, the report holds the evidence itself
PAGE_NAME = re.compile(r"\d+-[0-9a-f]{16}\.html")  # in the folder: an input's place, and a digest of its id
CELL_CHARACTERS = 200  # the evidence has the whole text
URGENCY = {"error": 0, "uncertain": 1, "ok": 2}
COLUMN_WIDTHS = {"id": 5, "status": 3, "subtype": 5, "confidence": 3.4, "caption": 8, "reason": 8}  # relative

# Each row is a grid of its own, so that the browser lays out only those on the screen.
STYLE = """
#worklist, #worklist thead, #worklist tbody { display: block; min-width: 760px; font-size: 14px }
#worklist thead { position: sticky; top: 0; z-index: 1; background: white }
#worklist tr { display: grid; grid-template-columns: var(--columns) }
#worklist tbody tr { content-visibility: auto; contain-intrinsic-size: auto 4em }
#worklist td { overflow-wrap: anywhere } #worklist td span { margin: 0; font-size: .85em; white-space: nowrap }
#worklist button { font: inherit; color: inherit; border: 0; background: none; padding: 0; cursor: pointer }
#worklist th { cursor: pointer; white-space: nowrap } #worklist th::after { content: " ↕"; color: #566070 }
#worklist [aria-sort=ascending]::after { content: " ↑" } #worklist [aria-sort=descending]::after { content: " ↓" }
"""

# What a click on the table's head runs. A cell sorts by its data-key, a number, or else by its text.
SORT = """
const heading = event.target.closest('th');
if (!heading) return;
const sign = heading.getAttribute('aria-sort') === 'ascending' ? -1 : 1;
for (const other of heading.parentNode.cells) other.removeAttribute('aria-sort');
heading.setAttribute('aria-sort', sign > 0 ? 'ascending' : 'descending');

const collator = new Intl.Collator(undefined, {numeric: true});
const body = this.parentNode.tBodies[0];
const entries = Array.from(body.rows, row => {
  const cell = row.cells[heading.cellIndex];
  return {row, key: cell.dataset.key, text: cell.textContent};
});
entries.sort((a, b) => sign * (a.key ? a.key - b.key : collator.compare(a.text, b.text)));

body.replaceChildren();
for (const entry of entries) body.append(entry.row);
"""


class _Entry(NamedTuple):
    """What the worklist keeps of a result."""

    status: str
    confidence: float  # -1 if it has none, so that it comes first
    has_subtype: bool
    cells: dict[str, Html]  # by column


class EvidenceReport:
    """The report at `path` on this many `inputs`. `add` each result, and then `finish`."""

    def __init__(self, path: Path, about: Mapping[str, object], inputs: int) -> None:
        self.path = path
        self.about = about
        self.folder = path.with_name(f"{path.stem}_files")
        self.is_one_file = inputs <= ONE_FILE_INPUTS
        self.has_worklist = inputs > 1
        self.rows: list[_Entry] = []
        self.sections: list[Html] = []  # of a report that is one file
        self.pages: set[str] = set()  # of one that is not

    def add(self, result: Result, evidence: Html | None) -> None:
        """Take one result, with its part of the page if it has one."""
        evidence = evidence or section(result)
        link = self._keep(evidence) if self.is_one_file else self._write_page(result.id, evidence)
        target = "_self" if self.is_one_file else "evidence"  # in a tab of its own, so the worklist keeps its order
        subtype = "cannot assess" if result.assessable is False else result.subtype or ""
        confidence = -1.0 if result.confidence is None else result.confidence
        cells = {
            "id": tag("td", tag("a", result.id, href=link, target=target)),
            "status": tag("td", tag("span", result.status, class_=result.status), data_key=URGENCY[result.status]),
            "subtype": tag("td", subtype),
            "confidence": tag("td", "" if confidence < 0 else f"{confidence:.3f}", data_key=confidence),
            "caption": tag("td", shortened(in_one_line(result.caption or ""), CELL_CHARACTERS)),
            "reason": tag("td", shortened(_reason(result), CELL_CHARACTERS), class_="note"),
        }
        self.rows.append(_Entry(result.status, confidence, bool(subtype), cells))

    def finish(self) -> None:
        """Write the report, and remove the pages that are left from an earlier one of its name."""
        parts = self._worklist() if self.has_worklist else []
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.path, page(TITLE, self.about, [*parts, *self.sections], handler=SORT))

        for file in list(self.folder.glob("*.html")):
            if PAGE_NAME.fullmatch(file.name) and file.name not in self.pages:
                file.unlink()

    def _keep(self, evidence: Html) -> str:
        """Hold the evidence for the report itself. Returns the link to it."""
        anchor = f"input-{len(self.rows) + 1}"
        back = _back_link("#worklist") if self.has_worklist else Html()
        self.sections.append(tag("div", evidence, back, id=anchor))
        return f"#{anchor}"

    def _write_page(self, name: str, evidence: Html) -> str:
        """Give the evidence a page in the folder. Returns the link to it."""
        # With the digest, an older worklist never leads to another slide's page, even if a rerun is killed.
        file = f"{len(self.rows) + 1}-{digest([name])}.html"
        back = _back_link(f"../{_url(self.path)}")
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / file, page(f"Evidence: {name}", self.about, [evidence, back]))
        self.pages.add(file)
        return f"{_url(self.folder)}/{file}"

    def _worklist(self) -> list[Html]:
        counts = Counter(row.status for row in self.rows)
        remark = f"{counts['error']:,} failed, {counts['uncertain']:,} uncertain and {counts['ok']:,} ok."
        remark += " Click a heading to sort, and an id for its evidence."
        if not self.is_one_file:
            remark += f" The evidence is in the folder {self.folder.name}, which must stay beside this page."

        # Photos and some slide models have no subtype, and older photo models no confidence.
        widths = dict(COLUMN_WIDTHS)
        if not any(row.has_subtype for row in self.rows):
            del widths["subtype"]
        if all(row.confidence < 0 for row in self.rows):
            del widths["confidence"]

        rows = sorted(self.rows, key=lambda row: (URGENCY[row.status], row.confidence))
        lines = [tag("tr", *(row.cells[column] for column in widths)) for row in rows]
        headings = [tag("th", tag("button", column)) for column in widths]
        head = tag("thead", tag("tr", *headings), onclick=SORT)
        columns = " ".join(f"minmax(0, {width}fr)" for width in widths.values())
        table = tag("table", head, tag("tbody", *lines), id="worklist", style=f"--columns: {columns}")
        return [tag("style", Html(STYLE)), note(remark), table]


def _reason(result: Result) -> str:
    if result.status == "error":
        return result.error or ""
    if result.status == "uncertain":
        return "; ".join(result.warnings)
    return "none, but see its warnings" if result.warnings else ""


def _url(path: Path) -> str:
    """The last name of a path, as part of a link."""
    return quote(os.fsencode(path.name))


def _back_link(link: str) -> Html:
    return tag("p", tag("a", "Back to the worklist", href=link))
