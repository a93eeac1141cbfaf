"""How true slides' captions are, by field and by group. A run and score.py both score with this."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from plaincap.data.cells import fold
from plaincap.data.columns import column_key
from plaincap.data.statements import statements_in
from plaincap.data.tables import SlideRow
from plaincap.data.truth import field_names, has_nothing_false, values_of, verdicts

from .records import CANNOT_ASSESS, NO_STATEMENT

SENTENCES = "(sentences)"  # stands in place of a field's name
USUAL_FIELD = 0.1  # a field that is never stated is listed if this share of the texts have it


class Captioned(NamedTuple):
    row: SlideRow
    caption: str | None  # None if the slide failed
    status: str | None
    subtype: str | None


def statement_scores(slides: Sequence[Captioned]) -> dict[str, Any]:
    """The entries "statements", "nothing_false", "ok_nothing_false" and, if the rows have groups, "by_group"."""
    rows = [slide.row for slide in slides]
    fields = field_names(rows)
    texts = ["" if slide.caption in (CANNOT_ASSESS, NO_STATEMENT) else slide.caption or "" for slide in slides]
    found = [verdicts(text, row, fields) for text, row in zip(texts, rows, strict=True)]
    is_true = [
        has_nothing_false(own) and _is_right(slide) is not False for own, slide in zip(found, slides, strict=True)
    ]

    # Each field that some caption states, or that many texts have.
    names = Counter(name for row in rows for name in {one.field for one in statements_in(row.report)} if name)
    listed = {column_key(name): name for name, count in sorted(names.items()) if count >= USUAL_FIELD * len(rows)}
    listed = {column_key(one.field or ""): one.field or SENTENCES for own in found for one in own} | listed
    base_rates = _base_rates(rows)
    by_field = {}
    for key, name in sorted(listed.items()):
        made = [[one.is_true for one in own if column_key(one.field or "") == key] for own in found]
        judged = [one for own in made for one in own if one is not None]
        by_field[name] = {"stated": fmean(map(bool, made)), "right": _mean(judged), "base_rate": base_rates.get(key)}

    scores = {"statements": by_field, **_truth(slides, is_true)}
    members = defaultdict(list)
    for number, row in enumerate(rows):
        if row.group:
            members[row.group].append(number)
    if members:
        scores["by_group"] = {
            group: _of_group([slides[i] for i in members[group]], [is_true[i] for i in members[group]])
            for group in sorted(members)
        }
    return scores


def _is_right(slide: Captioned) -> bool | None:
    """Of its subtype. None where the table or the model has none."""
    if not slide.row.subtype or (slide.subtype is None and slide.caption is not None):
        return None
    return fold(slide.subtype or "") == fold(slide.row.subtype)


def _truth(slides: Sequence[Captioned], is_true: Sequence[bool]) -> dict[str, float | None]:
    among_ok = [true for slide, true in zip(slides, is_true, strict=True) if slide.status == "ok"]
    return {"nothing_false": _mean(is_true), "ok_nothing_false": _mean(among_ok)}


def _of_group(slides: Sequence[Captioned], is_true: Sequence[bool]) -> dict[str, Any]:
    return {
        "slides": len(slides),
        "head_accuracy": _mean([right for right in map(_is_right, slides) if right is not None]),
        "ok_share": fmean(slide.status == "ok" for slide in slides),
        **_truth(slides, is_true),
    }


def _base_rates(rows: Sequence[SlideRow]) -> dict[str, float]:
    """For each field, how often the commonest value of a slide's true subtype is right."""
    counts: dict[str, dict[str | None, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for row in rows:
        for name, value in {column_key(one.field or ""): fold(one.value) for one in values_of(row)}.items():
            counts[name][row.subtype][value] += 1
    return {
        name: sum(max(own.values()) for own in by_subtype.values()) / sum(own.total() for own in by_subtype.values())
        for name, by_subtype in counts.items()
    }


def _mean(outcomes: Sequence[bool]) -> float | None:
    return fmean(outcomes) if outcomes else None
