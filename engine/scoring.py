"""The one scorer, for a run's test split and for score.py: its figures, and their tables as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from plaincap.data.statements import field_names, has_nothing_false, statements_in, values_of, verdicts
from plaincap.data.tables.cells import column_key, fold
from plaincap.data.tables.table import Row
from plaincap.metrics.baselines import (
    MODEL,
    SystemScores,
    distinct_tokens,
    exact_share,
    habits_given,
)
from plaincap.metrics.clinical import (
    CLASS_FIGURES,
    HEADLINE,
    Prediction,
    called_subtypes,
    clinical_scores,
    compare_accuracy,
)
from plaincap.metrics.scores import Scores, compare, evaluate, intervals

from .console import notice, printable
from .infer.results import CANNOT_ASSESS, NO_STATEMENT

SENTENCES = "(sentences)"  # stands in place of a field's name
USUAL_FIELD = 0.1  # a field that is never stated is listed if this share of the texts have it

Figures = dict[str, Any]
UNDEFINED = "-"
NOT_PRINTED = ("BLEU_1", "BLEU_2", "BLEU_3")  # left out of the printed table, to keep it narrow


class Item(NamedTuple):
    """A slide or a photo: what its table says, and what a model said of it."""

    row: Row
    references: Sequence[str]  # none, if the table has only its subtype
    caption: str | None  # None if the input failed
    prediction: Prediction  # its subtype, their probabilities and its status
    unit: str | None  # see unit_of


@dataclass
class Scorecard:
    figures: Figures = field(default_factory=dict)  # laid out as in scores.json
    by_item: dict[str, dict[str, float]] = field(default_factory=dict)  # id -> figure -> score
    with_text: list[Item] = field(default_factory=list)  # the items whose captions were scored,
    text_scores: Scores | None = None  # and the counts behind those scores
    with_subtype: list[Item] = field(default_factory=list)  # those whose diagnoses were


def score(
    items: Sequence[Item],
    are_slides: bool,
    others: Mapping[str, Sequence[str]] | None = None,
    training: Sequence[str] | None = None,
    seed: int = 0,
    with_intervals: bool = True,
) -> Scorecard:
    """An item's caption is scored if it has references, and its diagnosis if the table and the model have subtypes.

    `others` are more systems' captions, such as baselines, for the items with references. Given the `training`
    captions, it counts how often each system copies one.
    """
    card = Scorecard(with_text=[item for item in items if item.references])
    if card.with_text:
        _score_captions(card, others or {}, training, seed, with_intervals)

    labelled = [item for item in items if item.row.subtype]
    all_failed = {item.caption for item in labelled} == {None}  # then nothing shows whether the model has subtypes
    if all_failed or any(item.prediction.subtype for item in labelled):
        card.with_subtype = labelled
        truth = [item.row.subtype or "" for item in labelled]
        predictions = [item.prediction for item in labelled]
        card.figures["clinical"] = clinical_scores(truth, predictions, seed, [item.unit for item in labelled])
        for item, called in zip(labelled, called_subtypes(predictions), strict=True):
            card.by_item.setdefault(item.row.id, {})["head_accuracy"] = float(called == item.row.subtype)

    if are_slides:
        card.figures |= statement_scores([item for item in items if item.row.id in card.by_item])
    return card


def _score_captions(
    card: Scorecard,
    others: Mapping[str, Sequence[str]],
    training: Sequence[str] | None,
    seed: int,
    with_intervals: bool,
) -> None:
    """The model's scores go at the top of the figures, and every system's under "systems"."""
    references = [item.references for item in card.with_text]
    units = [item.unit for item in card.with_text]
    systems = {MODEL: [item.caption or "" for item in card.with_text], **others}
    known = distinct_tokens(training or [])

    board = {}
    scores_of = cache(lambda captions: evaluate(captions, references))  # two baselines often give the same captions
    for name, captions in systems.items():
        scores = scores_of(tuple(captions))
        spans = intervals(scores, seed, units) if with_intervals else {}
        board[name] = {
            "scores": scores.corpus,
            "intervals": {metric: list(span) for metric, span in spans.items()},
            **habits_given(captions, known),
            "exact": exact_share(captions, references),
        }
        if training is None:
            del board[name]["copied_from_training"]

    card.text_scores = own = scores_of(tuple(systems[MODEL]))
    for line in own.notices:
        notice(line)
    card.figures |= {**own.corpus, "systems": board}
    for i, item in enumerate(card.with_text):
        card.by_item[item.row.id] = {metric: float(values[i]) for metric, values in own.items.items()}


def comparison(ours: Scorecard, theirs: Scorecard, seed: int) -> Figures:
    """For each figure that two systems' cards of the same items have: the other's, and their paired difference."""
    compared = {}
    if ours.text_scores and theirs.text_scores:
        units = [item.unit for item in ours.with_text]
        for name, difference in compare(ours.text_scores, theirs.text_scores, seed, units).items():
            span = theirs.figures["systems"][MODEL]["intervals"][name]
            compared[name] = {"other": theirs.text_scores.corpus[name], "other_interval": span, **difference}

    if ours.with_subtype and theirs.with_subtype:
        truth = [item.row.subtype or "" for item in ours.with_subtype]
        first, second = ([item.prediction for item in card.with_subtype] for card in (ours, theirs))
        difference = compare_accuracy(truth, first, second, seed, [item.unit for item in ours.with_subtype])
        clinical = theirs.figures["clinical"]
        span = clinical["intervals"]["head_accuracy"]
        compared["head_accuracy"] = {"other": clinical["head_accuracy"], "other_interval": span, **difference}
    return compared


def unit_of(row: Row) -> str | None:
    """What intervals resample a slide or a reference with: its group, or else its patient, or else its case."""
    for column in ("group", "patient_key", "patient", "case"):
        if cell := getattr(row, column):
            return f"{column} {cell}"
    return None


# How true slides' captions are, by field and by group


class _Outcome(NamedTuple):
    group: str | None
    ok: bool
    right: bool | None  # of its subtype; None where the table or the model has none
    true: bool  # its caption has nothing false


def statement_scores(slides: Sequence[Item]) -> dict[str, Any]:
    """The entries "statements", "nothing_false", "ok_nothing_false" and, if the rows have groups, "by_group"."""
    rows = [slide.row for slide in slides]
    fields = field_names(rows)
    found = []
    outcomes = []
    for row, _, caption, prediction, _ in slides:
        found.append(verdicts("" if caption in (CANNOT_ASSESS, NO_STATEMENT) else caption or "", row, fields))
        right = None
        if row.subtype and (prediction.subtype is not None or caption is None):
            right = fold(prediction.subtype or "") == fold(row.subtype)
        true = has_nothing_false(found[-1]) and right is not False
        outcomes.append(_Outcome(row.group, prediction.status == "ok", right, true))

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

    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.group:
            groups[outcome.group].append(outcome)
    by_group = {}
    for group, members in sorted(groups.items()):
        by_group[group] = {
            "slides": len(members),
            "head_accuracy": _mean([one.right for one in members if one.right is not None]),
            "ok_share": fmean(one.ok for one in members),
            **_truth(members),
        }
    return {"statements": by_field, **_truth(outcomes)} | ({"by_group": by_group} if by_group else {})


def _truth(outcomes: Sequence[_Outcome]) -> dict[str, float | None]:
    return {
        "nothing_false": _mean([one.true for one in outcomes]),
        "ok_nothing_false": _mean([one.true for one in outcomes if one.ok]),
    }


def _base_rates(rows: Sequence[Row]) -> dict[str, float]:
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


# The figures as text


def as_text(result: Figures, metrics: list[str], name: str) -> str:
    """A table of the items if there is one, a line for each of the captions' `metrics`, then the clinical figures.

    `result` is what score.py --json prints, for the predictions called `name`.
    """
    blocks = []
    if "items" in result:
        blocks.append(_items(result, metrics))
    if metrics:
        blocks.append(_figures(result, metrics))
    if "classes" in result:
        defined = [name for name in HEADLINE if result[name] is not None]
        blocks += [_figures(result, defined), _classes(result), _confusion(result)]
    if "statements" in result:
        blocks.append(truth_lines(result))
    if "by_group" in result:
        blocks.append(table_lines("group", result["by_group"]))
    if "comparisons" in result:
        blocks.append(_comparisons(result, name))
    return "\n\n".join("\n".join(lines) for lines in blocks)


def truth_lines(result: Figures) -> list[str]:
    """The shares of captions with nothing false, and the table of `statements`."""
    lines = [f"{name:<16}  {_number(result[name])}" for name in ("nothing_false", "ok_nothing_false")]
    return lines + table_lines("statements", result["statements"])


def table_lines(title: str, rows: dict[str, Figures]) -> list[str]:
    """A line for each name, with the first one's columns."""
    columns = list(next(iter(rows.values()), {}))
    lines = [[title, *columns]]
    for name, row in rows.items():
        cells = [row.get(column) for column in columns]
        lines.append([printable(name), *(str(one) if isinstance(one, int | str) else _number(one) for one in cells)])
    return _aligned(lines)


def _number(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None:
        return UNDEFINED
    if interval is None:
        return f"{value:.4f}"
    low, high = interval
    return f"{value:.4f}  [{low:.4f}, {high:.4f}]"


def _items(result: Figures, metrics: list[str]) -> list[str]:
    columns = [*metrics, "head_accuracy"] if "classes" in result else metrics
    lines = ["\t".join(["id", *columns])]
    for key, scores in result["items"].items():
        cells = [_number(scores.get(name)) for name in columns]
        lines.append("\t".join([printable(key), *cells]))
    return lines


def _figures(result: Figures, names: list[str]) -> list[str]:
    intervals = result.get("intervals", {})
    width = max(len(name) for name in names)
    return [f"{name:<{width}}  {_number(result[name], intervals.get(name))}" for name in names]


def _comparisons(result: Figures, ours: str) -> list[str]:
    """Each figure, with a line for each system that has it."""
    comparisons = result["comparisons"]
    rows = [["", "score and 95% interval", "the first minus this", "p"]]
    for name in dict.fromkeys(name for figures in comparisons.values() for name in figures):
        rows.append([name, "", "", ""])
        rows.append([f"  {printable(ours)}", _number(result[name], result["intervals"][name]), "", ""])
        for other, figures in comparisons.items():
            if figure := figures.get(name):
                low, high = figure["interval"]
                difference = f"{figure['difference']:+.4f}  [{low:+.4f}, {high:+.4f}]"
                theirs = _number(figure["other"], figure["other_interval"])
                rows.append([f"  {printable(other)}", theirs, difference, f"{figure['p']:.3f}"])
    return [line.rstrip() for line in _aligned(rows)]


def _classes(result: Figures) -> list[str]:
    classes = result["classes"]
    names = [name for name in CLASS_FIGURES if any(scores[name] is not None for scores in classes.values())]
    rows = [["subtype", "slides", *names]]
    for subtype, scores in classes.items():
        cells = [_number(scores[name], scores.get(f"{name}_interval")) for name in names]
        rows.append([printable(subtype), str(scores["slides"]), *cells])
    return _aligned(rows)


def _confusion(result: Figures) -> list[str]:
    """Columns go by number, since subtypes have long names."""
    labels = result["confusion"]["labels"]
    rows = [["true \\ predicted", *(str(i + 1) for i in range(len(labels)))]]
    for i, counts in enumerate(result["confusion"]["counts"]):
        rows.append([f"{i + 1}. {printable(labels[i])}", *(str(count) for count in counts)])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    """Names on the left, and figures on the right."""
    widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
    lines = []
    for name, *cells in rows:
        figures = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *figures]))
    return lines


def format_scoreboard(board: dict[str, SystemScores]) -> str:
    """One line a system, with ± half the width of the 95% interval."""
    cells: dict[str, Figures] = {}
    for name, system in board.items():
        own = cells[name] = {}
        for metric, (low, high) in system["intervals"].items():
            if metric not in NOT_PRINTED:
                own[metric] = f"{system['scores'][metric]:.3f} ±{(high - low) / 2:.3f}"
        own["exact"] = f"{system['exact']:.0%}"
        own["distinct"] = system["distinct_captions"]
        own["copied"] = f"{system['copied_from_training']:.0%}"
        if "diagnosis_accuracy" in system:
            own["diagnosis"] = f"{system['diagnosis_accuracy']:.1%}"
    return "\n".join(table_lines("", cells))
