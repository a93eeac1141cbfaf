"""Pieces of a self-contained HTML page. Any plain string is escaped; only Html passes through."""

import base64
import hashlib
import html
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plaincap.data.errors import InputError

from ..console import printable
from ..files import refuse_unwritable
from ..infer.results import code_in_words, trained_on

INKS = ("#2563a8", "#c2571a", "#2e7d4f", "#8a4fa8")
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2530; max-width: 1040px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.6em } h3 { font-size: 1em; margin: 1em 0 .4em }
h1, h2, p, li, td, figcaption { overflow-wrap: anywhere } section { border-top: 1px solid #d5dae1; margin-top: 1.6em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } .scroll { overflow-x: auto }
th, td { padding: .3em .7em; border-bottom: 1px solid #e3e7ec; text-align: left; vertical-align: top }
td { overflow-wrap: break-word } small, figcaption, .note { color: #566070 } small { white-space: nowrap }
.row { display: flex; flex-wrap: wrap; gap: .8em; align-items: flex-start } .row > div { flex: 1 1 380px; min-width: 0 }
figure { margin: 0; width: fit-content } figcaption { text-align: center; font-size: .9em } img, svg { max-width: 100% }
td img { max-width: none } svg text { font-size: 11px; fill: #566070 } .caption { font-size: 1.2em }
summary { cursor: pointer } details[open] .opening { display: none } .cases td { width: 45% }
.cases td:first-child, .cases td:last-child { width: 0 }
.banner { background: #fff6dd; border-left: 4px solid #d9a514; padding: .6em 1em }
.ok, .uncertain, .error { color: white; border-radius: 1em; padding: .1em .7em; font-size: .75em; margin-left: .6em }
.ok { background: #2e7d4f } .uncertain { background: #a85f00 } .error { background: #b3261e }
"""

OUR_MARK = "color: #1d2530; max-width: 1040px"  # is in the STYLE of every release

# A page fetches nothing and runs no script, whatever text gets into it.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"


class Html(str):
    """Markup that we wrote."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. In an attribute's name, class_ stands for class and text_anchor for text-anchor."""
    opening = name
    for key, value in attributes.items():
        attribute = key.rstrip("_").replace("_", "-")
        opening += f' {attribute}="{html.escape(str(value))}"'
    if name == "img":  # it has no closing tag
        return Html(f"<{opening}>")
    inside = "".join(_escaped(child) for child in children)
    return Html(f"<{opening}>{inside}</{name}>")


def _escaped(child: object) -> str:
    return child if isinstance(child, Html) else html.escape(printable(str(child)))


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def banner(text: str) -> Html:
    return tag("p", text, class_="banner")


def row_of(*parts: Html) -> Html:
    """Side by side, as far as they fit."""
    return tag("div", *parts, class_="row")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    lines = [tag("tr", *(tag("th", cell) for cell in header))]
    for row in rows:
        lines.append(tag("tr", *(tag("td", cell) for cell in row)))
    return tag("div", tag("table", *lines), class_="scroll")


def shortened(text: str, limit: int) -> str:
    """The text's first `limit` characters, with a mark if there are more."""
    return text if len(text) <= limit else text[:limit].rstrip() + "…"


def folded(text: str, limit: int) -> Html:
    """A text that, if it is over `limit` characters, shows its opening until it is clicked."""
    if len(text) <= limit:
        return tag("div", text)
    return tag("details", tag("summary", tag("span", shortened(text, limit), class_="opening")), text)


def picture(image: Image.Image, width: int, text: str) -> Html:
    """The picture inside the page, in a square of `width`, with twice the pixels for a sharp screen."""
    image = image.convert("RGB")
    image.thumbnail((2 * width, 2 * width))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    source = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    shown_width = round(width * min(1, image.width / image.height))
    return tag("img", src=source, width=shown_width, alt=printable(text))


def figure(content: Html, legend: str) -> Html:
    return tag("figure", content, tag("figcaption", legend))


class _Axis:
    """Takes values from the lowest to the highest to the drawing's coordinates from `start` to `end`."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        low = min(values)
        high = max(values)
        if math.isclose(low, high):  # a flat line, but for rounding
            high = low + (abs(low) or 1)
        self.ticks = (low, (low + high) / 2, high)
        self.start = start
        self.end = end

    def place(self, value: float) -> float:
        low, _, high = self.ticks
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)


def _tick_text(value: float) -> str:
    """Short enough for the margin, also for a learning rate."""
    value = round(value, 12)
    if 0 < abs(value) < 0.01:
        return f"{value:.1e}"
    return f"{value:.3g}"


def chart(title: str, x_name: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> Html:
    """A small line chart, with a legend when it has several lines."""
    points = [point for line in lines.values() for point in line]
    across = _Axis([x for x, _ in points], start=48, end=310)
    up = _Axis([y for _, y in points], start=170, end=30)

    # The axes, with three ticks each.
    parts = [tag("text", x_name, x=180, y=202, text_anchor="middle")]
    for value in up.ticks:
        height = up.place(value)
        parts.append(tag("line", x1=across.start, x2=across.end, y1=height, y2=height, stroke="#e3e7ec"))
        parts.append(tag("text", _tick_text(value), x=42, y=height + 4, text_anchor="end"))
    for value in across.ticks:
        parts.append(tag("text", f"{round(value, 2):.3g}", x=across.place(value), y=186, text_anchor="middle"))

    # The lines, with a dot at each point.
    for i, (name, line) in enumerate(lines.items()):
        ink = INKS[i % len(INKS)]
        placed = [(across.place(x), up.place(y)) for x, y in line]
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in placed), fill="none", stroke=ink))
        parts += [tag("circle", cx=x, cy=y, r=2, fill=ink) for x, y in placed]
        if len(lines) > 1:
            parts.append(tag("text", name, x=across.start + 110 * i, y=16, style=f"fill:{ink}"))

    return figure(tag("svg", *parts, viewBox="0 0 325 208", width=325, role="img", aria_label=title), title)


def _policy(handler: str) -> Html:
    policy = POLICY
    if handler:
        checksum = base64.b64encode(hashlib.sha256(handler.encode()).digest()).decode()
        policy += f"; script-src 'unsafe-hashes' 'sha256-{checksum}'"
    return Html(f'<meta http-equiv="Content-Security-Policy" content="{policy}">')


def refuse_users_page(path: Path) -> None:
    """--report replaces a page that any release of ours wrote, and no other file."""
    refuse_unwritable(path, "--report")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give --report the name of a file")
    if not path.exists():
        return
    with path.open("rb") as file:
        start = file.read(4096).decode(errors="replace")
    if start and not (start.startswith("<!doctype html>\n<html lang=") and OUR_MARK in start):
        raise InputError(f"{path} exists and is not a page of ours; delete it, or give --report another name")


def _made_by(provenance: Mapping[str, Any]) -> Html:
    text = f"Made on {provenance['date']} by {code_in_words(provenance)}."
    if provenance["preset"]:  # a model from before version 0.3 does not record it
        text += f" The model has the preset {provenance['preset']} and the seed {provenance['seed']}."
    return note(f"{text} Checkpoint SHA-256: {provenance['checkpoint']}.")


def page(title: str, about: Mapping[str, Any] | None, parts: Iterable[Html], handler: str = "") -> str:
    """With `about`, it opens by saying what the model was trained on, and ends with its provenance.

    `handler` is the only JavaScript that the page may run, as the value of an attribute such as onclick.
    """
    meta = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = tag("head", meta, _policy(handler), tag("title", title), tag("style", Html(STYLE)))
    opening = banner(trained_on(about)) if about else Html()
    footer = _made_by(about["provenance"]) if about and "provenance" in about else Html()
    body = tag("body", tag("h1", title), opening, *parts, footer)
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def mosaic(patches: Sequence[np.ndarray], side: int = 64) -> tuple[Image.Image, np.ndarray]:
    """Patches with no known place, in rows, and their boxes as x0, y0, x1, y1."""
    gap = 2
    columns = math.ceil(math.sqrt(len(patches)))
    cells = np.array([(i % columns, i // columns) for i in range(len(patches))])
    corners = cells * (side + gap)

    width, height = (corners.max(0) + side).tolist()
    sheet = Image.new("RGB", (width, height), "white")
    for patch, (x, y) in zip(patches, corners.tolist(), strict=True):
        sheet.paste(Image.fromarray(patch).resize((side, side)), (x, y))
    return sheet, np.hstack([corners, corners + side - 1])
