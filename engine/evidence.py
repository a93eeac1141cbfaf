"""caption.py's --report: for each input, what the model looked at and why it doubts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from .markup import Html, picture, table, tag

HEAT = (255, 200, 0)


def mosaic(patches: Sequence[np.ndarray], side: int = 64) -> tuple[Image.Image, np.ndarray]:
    """Patches with no known place, in rows, and their boxes as x0, y0, x1, y1."""
    columns = math.ceil(math.sqrt(len(patches)))
    corners = np.array([(i % columns, i // columns) for i in range(len(patches))]) * (side + 2)
    sheet = Image.new("RGB", tuple((corners.max(0) + side).tolist()), "white")
    for patch, (x, y) in zip(patches, corners.tolist(), strict=True):
        sheet.paste(Image.fromarray(patch).resize((side, side)), (x, y))
    return sheet, np.hstack([corners, corners + side - 1])


def marked(overview: Image.Image, boxes: np.ndarray, attention: np.ndarray) -> Image.Image:
    """Each patch's box, filled the more the decoder attended to it."""
    pen = ImageDraw.Draw(overview := overview.convert("RGB"), "RGBA")
    for box, share in zip(boxes.tolist(), attention / max(attention.max(), 1e-9), strict=True):
        pen.rectangle(box, fill=(*HEAT, round(150 * share**2)), outline=(20, 70, 140, 220))
    return overview


def section(result: dict[str, Any], *parts: Html) -> Html:
    heading = tag("h2", result["id"], tag("span", result["status"], class_=result["status"]))
    text = tag("p", result.get("caption") or result.get("error", ""), class_="caption")
    return tag("section", heading, text, tag("ul", *(tag("li", w) for w in result.get("warnings", []))), *parts)


def slide_section(
    result: dict[str, Any],
    votes: Sequence[tuple[str, float]],
    attention: dict[int, float],
    pixels: dict[int, np.ndarray],
    overview: tuple[Image.Image, np.ndarray] | None,
) -> Html:
    """`attention` and `pixels` go by patch number, and `overview` has a box for each key of `attention`."""
    facts = [("Patches used", f"{result['patches_used']} of {result['patches_total']}")]
    facts += [("Vote agreement", f"{result['agreement']:.0%}"), ("Confidence", f"{result['confidence']:.3f}")]
    if result["subtype"] is not None:
        facts.insert(0, ("Subtype", f"{result['subtype']} ({result['subtype_probability']:.1%})"))
    figures = [
        tag("figure", *([picture(Image.fromarray(pixels[i]), 112, f"patch {i}")] if pixels else []),
            tag("figcaption", f"no. {i}: {attention[i]:.1f}×"))
        for i in sorted(attention, key=lambda i: -attention[i])[:8]
    ]  # fmt: skip
    details = tag(
        "div",
        table([], facts),
        tag("h3", "Most attended patches ", tag("small", "(times an even share)")),
        tag("div", *figures, class_="row"),
        tag("h3", "Votes"),
        table([], ((f"{share:.0%}", caption) for caption, share in votes)),
    )
    if not pixels and not overview:
        return section(result, details)
    image = marked(*(overview or mosaic([pixels[i] for i in attention])), np.array(list(attention.values())))
    legend = tag("figcaption", "Boxes are the patches used; the yellower, the more attention.")
    return section(
        result, tag("div", tag("div", tag("figure", picture(image, 500, "overview"), legend)), details, class_="row")
    )


def photo_section(result: dict[str, Any], pixels: np.ndarray, words: Sequence[str], maps: np.ndarray) -> Html:
    """Figure 3 of the PTSN paper: the photo, lit where the decoder looked for each word. maps is [words, cells]."""
    photo, side = Image.fromarray(pixels).resize((160, 160)), math.isqrt(maps.shape[1])
    figures = [tag("figure", picture(photo, 136, result["id"]), tag("figcaption", "as the model saw it"))]
    for word, weights in zip(words, maps, strict=False):
        light = Image.fromarray((40 + 215 * weights / weights.max()).astype(np.uint8).reshape(side, side))
        lit = Image.composite(photo, Image.new("RGB", photo.size), light.resize(photo.size, Image.Resampling.BICUBIC))
        figures.append(tag("figure", picture(lit, 136, word), tag("figcaption", word)))
    return section(result, tag("div", *figures, class_="row"))
