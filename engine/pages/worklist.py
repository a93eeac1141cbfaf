"""caption.py's --report: a worklist of the results, failed and uncertain first, whose rows lead to their evidence.

A slide's evidence is some hundred kB of pictures. So a large cohort's is neither held in memory nor put in one file:
each input gets a page in a folder beside the report, as its result comes.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from plaincap.data.statements import in_one_line

from ..files import digest, write_text
from ..infer.results import Result
from .evidence import section
from .html import Html, page, shortened, tag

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


@dataclass(frozen=True)
class _Entry:
    """What the worklist keeps of a result."""

    id: str
    link: str  # to its evidence
    status: str
    subtype: str
    confidence: float | None
    caption: str
    reason: str

    @property
    def confidence_key(self) -> float:
        """A result without a confidence comes before all that have one."""
        return -1.0 if self.confidence is None else self.confidence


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
        row = _Entry(
            id=result.id,
            link=link,
            status=result.status,
            subtype="cannot assess" if result.assessable is False else result.subtype or "",
            confidence=result.confidence,
            caption=shortened(in_one_line(result.caption or ""), CELL_CHARACTERS),
            reason=shortened(_reason(result), CELL_CHARACTERS),
        )
        self.rows.append(row)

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
        note = f"{counts['error']:,} failed, {counts['uncertain']:,} uncertain and {counts['ok']:,} ok."
        note += " Click a heading to sort, and an id for its evidence."
        if not self.is_one_file:
            note += f" The evidence is in the folder {self.folder.name}, which must stay beside this page."

        # Photos and some slide models have no subtype, and older photo models no confidence.
        widths = dict(COLUMN_WIDTHS)
        if not any(row.subtype for row in self.rows):
            del widths["subtype"]
        if all(row.confidence is None for row in self.rows):
            del widths["confidence"]

        lines = []
        for row in sorted(self.rows, key=lambda row: (URGENCY[row.status], row.confidence_key)):
            cells = self._cells(row)
            lines.append(tag("tr", *(cells[column] for column in widths)))

        headings = [tag("th", tag("button", column)) for column in widths]
        head = tag("thead", tag("tr", *headings), onclick=SORT)
        columns = " ".join(f"minmax(0, {width}fr)" for width in widths.values())
        table = tag("table", head, tag("tbody", *lines), id="worklist", style=f"--columns: {columns}")
        return [tag("style", Html(STYLE)), tag("p", note, class_="note"), table]

    def _cells(self, row: _Entry) -> dict[str, Html]:
        target = "_self" if self.is_one_file else "evidence"  # in a tab of its own, so the worklist keeps its order
        confidence = "" if row.confidence is None else f"{row.confidence:.3f}"
        return {
            "id": tag("td", tag("a", row.id, href=row.link, target=target)),
            "status": tag("td", tag("span", row.status, class_=row.status), data_key=URGENCY[row.status]),
            "subtype": tag("td", row.subtype),
            "confidence": tag("td", confidence, data_key=row.confidence_key),
            "caption": tag("td", row.caption),
            "reason": tag("td", row.reason, class_="note"),
        }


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
