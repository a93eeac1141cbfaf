"""Pieces of a self-contained HTML page. Any plain string is escaped; only Html passes through."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence

from PIL import Image

from .console import printable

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
.banner { background: #fff6dd; border-left: 4px solid #d9a514; padding: .6em 1em }
.ok, .uncertain, .error { color: white; border-radius: 1em; padding: .1em .7em; font-size: .75em; margin-left: .6em }
.ok { background: #2e7d4f } .uncertain { background: #a85f00 } .error { background: #b3261e }
"""


class Html(str):
    """Markup that we wrote."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    inside = "".join(c if isinstance(c, Html) else html.escape(printable(str(c))) for c in children)
    named = "".join(f' {k.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for k, v in attributes.items())
    return Html(f"<{name}{named}>" if name == "img" else f"<{name}{named}>{inside}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), class_="scroll")


def picture(image: Image.Image, width: int, text: str) -> Html:
    image = image.convert("RGB")
    image.thumbnail((2 * width, 2 * width))
    image.save(data := io.BytesIO(), "JPEG", quality=85)
    source = "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
    return tag("img", src=source, width=round(width * min(1, image.width / image.height)), alt=printable(text))


def chart(title: str, x_name: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> Html:
    """A small line chart, with a legend when it has several lines."""
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)
    (left, right), (low, high) = ((min(v), max(v) if max(v) > min(v) else min(v) + 1) for v in (xs, ys))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(48 + 262 * (x - left) / (right - left), 1), round(170 - 140 * (y - low) / (high - low), 1)

    parts = [tag("text", x_name, x=180, y=202, text_anchor="middle")]
    for share in (0, 0.5, 1):
        value, along = low + share * (high - low), left + share * (right - left)
        x, y = place(along, value)
        parts.append(tag("line", x1=48, x2=310, y1=y, y2=y, stroke="#e3e7ec"))
        parts.append(tag("text", f"{round(value, 3):.3g}", x=42, y=y + 4, text_anchor="end"))
        parts.append(tag("text", f"{round(along, 2):.3g}", x=x, y=186, text_anchor="middle"))
    for i, (name, line) in enumerate(lines.items()):
        points, ink = [place(*point) for point in line], INKS[i % len(INKS)]
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), fill="none", stroke=ink))
        parts += [tag("circle", cx=x, cy=y, r=2, fill=ink) for x, y in points]
        parts += [tag("text", name, x=48 + 110 * i, y=16, style=f"fill:{ink}")] * (len(lines) > 1)
    drawing = tag("svg", *parts, viewBox="0 0 325 208", width=325, role="img", aria_label=title)
    return tag("figure", drawing, tag("figcaption", title))


def provenance(about: Mapping[str, object]) -> str:
    demo = "This is a demo model, which knows nothing of real tissue or photos. " * bool(about["demo"])
    return f"{demo}Trained on {about['items']} from {about['data']}. For research only: not a medical device."


def page(title: str, about: Mapping[str, object], parts: Iterable[Html]) -> str:
    head = tag("head", Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
               tag("title", title), tag("style", Html(STYLE)))  # fmt: skip
    body = tag("body", tag("h1", title), tag("p", provenance(about), class_="banner"), *parts)
    return "<!doctype html>\n" + tag("html", head, body, lang="en")
