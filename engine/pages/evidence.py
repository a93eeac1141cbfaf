"""caption.py's --report: for each input, what the model looked at and why it is uncertain."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from plaincap.data.bags import Bag, pixels_of
from plaincap.data.cases import CaseBag
from plaincap.data.statements import in_one_line

from ..infer.regions import STATED_COLOUR, TOP_PATCHES, Evidence
from ..infer.results import Result
from .html import Html, figure, mosaic, picture, table, tag

HEAT = STATED_COLOUR
OUTLINE = (20, 70, 140, 220)
MOST_OPAQUE = 150  # of 255, so that the tissue shows through
MOSAIC_PATCHES = 400  # of a bag without places, the page shows at most this many


def marked(
    overview: Image.Image, boxes: np.ndarray, attention: np.ndarray, colour: tuple[int, int, int] = HEAT
) -> Image.Image:
    """Each patch's box, filled the more the decoder attended to it."""
    overview = overview.convert("RGB")
    pen = ImageDraw.Draw(overview, "RGBA")
    shares = attention / max(attention.max(), 1e-9)
    for box, share in zip(boxes.tolist(), shares, strict=True):
        opacity = round(MOST_OPAQUE * share**2)
        pen.rectangle(box, fill=(*colour, opacity), outline=OUTLINE)
    return overview


def shaded(overview: Image.Image, boxes: np.ndarray, evidence: Evidence) -> Image.Image:
    """The slide with each patch in the evidence's colour, the more the higher its score. `boxes` are in its order."""
    if evidence.from_votes:
        return marked(overview, boxes, evidence.scores, evidence.colour)
    overview = overview.convert("RGB")
    pen = ImageDraw.Draw(overview, "RGBA")
    for (left, top, right, bottom), score in zip(boxes.round().tolist(), evidence.scores.tolist(), strict=False):
        box = (left, top, max(left, right - 1), max(top, bottom - 1))  # so that neighbours do not overlap
        pen.rectangle(box, fill=(*evidence.colour, round(MOST_OPAQUE * score**2)))
    return overview


def section(result: Result, *parts: Html) -> Html:
    """One input's id, status, caption and warnings, above `parts`."""
    heading = tag("h2", result.id, tag("span", result.status, class_=result.status))
    text = tag("p", in_one_line(result.caption or "") or result.error or "", class_="caption")
    warnings = tag("ul", *(tag("li", warning) for warning in result.warnings))
    return tag("section", heading, text, warnings, *parts)


def slide_evidence(
    result: Result, bag: Bag, evidence: Sequence[Evidence], votes: Sequence[tuple[str, float]] = ()
) -> Html:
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
    columns = [tag("div", tag("p", f"Strongest patches ({unit})", class_="note"), tag("div", *figures, class_="row"))]

    if overview is not None:
        sheet, boxes = overview
        box_of = {patch: i for i, patch in enumerate(shown)}
        is_shown = np.isin(evidence.patches, shown)
        visible = replace(evidence, patches=evidence.patches[is_shown], scores=evidence.scores[is_shown])
        heat_map = shaded(sheet, boxes[[box_of[patch] for patch in visible.patches.tolist()]], visible)
        colour = "bluer" if evidence.is_rival else "yellower"
        legend = f"The {colour}, the stronger."
        if len(shown) < len(evidence.patches):
            legend += f" These are the {len(shown)} strongest of {len(evidence.patches)} patches."
        columns.insert(
            0, tag("div", figure(picture(heat_map, 500, "rival" if evidence.is_rival else "overview"), legend))
        )

    return tag("div", tag("h3", _heading(evidence)), tag("div", *columns, class_="row"))


def _heading(evidence: Evidence) -> str:
    if evidence.is_rival:
        return f"A rival: {evidence.name}"
    if evidence.from_votes:  # attention is summed over all the words, and not only those of the diagnosis
        return "Where the decoder looked"
    return f"Evidence for: {evidence.name}"


def _figures(result: Result, votes: Sequence[tuple[str, float]]) -> Html:
    facts = [("Patches used", f"{result.patches_used} of {result.patches_total}")]
    facts.append(("Confidence", f"{result.confidence:.3f}"))
    columns = [tag("div", tag("h3", "Figures"), table([], facts))]

    probabilities = result.probabilities or {}
    if result.subtype and not probabilities:
        probabilities = {result.subtype: result.subtype_probability or 0.0}
    if probabilities and result.assessable is not False:
        likeliest = sorted(probabilities.items(), key=lambda item: -item[1])[:6]
        columns.append(tag("div", tag("h3", "Subtypes"), table([], [(f"{p:.1%}", name) for name, p in likeliest])))
    if result.statements:
        rows = []
        for one in result.statements:
            text = f"{one['field']}: {one['value']}" if one["field"] else one["value"]
            rows.append((f"{one['probability']:.1%}", text, "stated" if one["stated"] else "not stated"))
        columns.append(tag("div", tag("h3", "Statements"), table([], rows)))
    if votes:
        columns.append(tag("div", tag("h3", "Votes"), table([], [(f"{share:.0%}", text) for text, share in votes])))
    return tag("div", *columns, class_="row")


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
    return section(result, tag("div", *figures, class_="row"))
