"""The page of a run, or of score.py: scores beside the baselines, diagnoses, folds, curves and some examples."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from plaincap.data.statements import in_one_line
from plaincap.data.tables.cells import examples
from plaincap.metrics.baselines import (
    COMMONEST,
    COMMONEST_OF_SUBTYPE,
    MODEL,
    NEAREST,
    TYPICAL,
    TYPICAL_OF_SUBTYPE,
    blindness,
)
from plaincap.metrics.clinical import ClinicalScores, Confusion, roc_curve

from ..files import write_text
from ..scoring import Figures, Item, Scorecard
from .html import Html, banner, chart, folded, note, page, picture, row_of, table, tag

METRICS = ("BLEU_4", "METEOR", "METEOR_exact_stem", "ROUGE_L", "CIDEr_D")
SHARES = {"diagnosis_accuracy": "diagnosis right", "exact": "exact", "copied_from_training": "copied from training"}
SLIDE_FIGURES = {
    "diagnosis_accuracy": "The caption states the right diagnosis",
    "rule_accuracy_on_references": "The diagnosis classifier is right on the references",
    "head_caption_disagreement": "Head and caption disagree",
}
CLINICAL_FIGURES = {
    "head_accuracy": "Subtype head, accuracy",
    "head_balanced_accuracy": "Subtype head, balanced accuracy",
    "auroc": "AUROC, each subtype against the rest",
    "calibration_error": "Calibration error",
    "ok_share": "Slides whose status is ok",
    "ok_accuracy": "Subtype head, accuracy on those",
}
CLASS_TITLES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "f1": "F1",
    "auroc": "AUROC",
    "ok_share": "marked ok",
}
FORMS = {"auroc": ".3f", "f1": ".3f", "calibration_error": ".3f"}  # the other clinical figures are percentages
BASELINE_NOTES = {
    COMMONEST: "The commonest caption is the training text that occurs most often, and sees no image.",
    TYPICAL: "The typical caption is the training text that shares most words with the others, and sees no image.",
    COMMONEST_OF_SUBTYPE: "Those of the true subtype are told the diagnosis.",
    TYPICAL_OF_SUBTYPE: "Those of the true subtype are told the diagnosis.",
    NEAREST: "The nearest training slide lends its text to the test slide that looks most like it.",
}
UNDEFINED = "–"
SHOWN_CASES = 5  # of the best, of the worst, and in the terminal
SHOWN_CHECKS = 200
SHOWN_REFERENCES = 5  # of one case
SHOWN_CHARACTERS = 300  # of a long caption or reference

Show = Callable[[str], Image.Image | None]  # an item's picture by id, if it has one

LogRow = dict[str, Any]  # a line of log.jsonl: the stage, the epoch, and whatever the loss and the validation gave
RELOAD = Html('<meta http-equiv="refresh" content="10">')  # seconds
LIVE_PART = re.compile(r'<aside id="live">.*?</aside>', re.DOTALL)


def training_report(
    title: str,
    about: dict[str, Any] | None,
    card: Scorecard,
    log: Sequence[LogRow] = (),
    show: Show = lambda _: None,
) -> str:
    """The page, with a section for each kind of figure that the card has."""
    scores = card.figures
    cases = [(item, card.by_item[item.row.id]["CIDEr_D"]) for item in card.with_text]
    parts = [_what_was_scored(scores, len(cases)), *map(banner, caveats(scores))]
    if cases:
        parts += _scoreboard(scores, len(cases))
    if "slides" in scores or "clinical" in scores:
        parts += [*_diagnosis(scores), *_roc_curves(card)]
    if "statements" in scores:
        parts += _statements(scores)
    if scores.get("checks"):
        parts += _checks(scores["checks"])
    if "by_group" in scores:
        parts += [tag("h2", "By group"), _shares_table(scores["by_group"])]
    if scores.get("comparisons"):
        parts += _comparisons(scores["comparisons"])
    if scores.get("folds"):
        parts += _folds(scores["folds"])
    if log:
        parts += [tag("h2", "Learning curves"), curves(log)]
    if "doubt" in scores:
        parts.append(row_of(_uncertainty(scores["doubt"]), _patch_limits(scores.get("patch_limits", []))))

    # With few cases, none is shown as both best and worst.
    ranked = sorted(cases, key=lambda case: -case[1])
    count = min(SHOWN_CASES, (len(cases) + 1) // 2)
    rest = ranked[count:]
    parts += _cases("Best cases", ranked[:count], show)
    parts += _cases("Worst cases", rest[::-1][:count], show)
    return page(title, about, parts)


def caveats(scores: Figures) -> list[str]:
    """The test items that lower or raise the scores through no doing of the model's."""
    lines = []
    if failed := scores.get("unscored"):
        lines.append(f"{len(failed)} test items cannot be read, and count as wrong ({examples(failed)}); mend them")
    if copies := scores.get("copies"):
        pairs = examples([f"{name} and {other}" for name, other in copies.items()])
        lines.append(
            f"{len(copies)} test items have a copy in another part of the split, or the same long report or patient, "
            f"which flatters the scores ({pairs})"
        )
    return lines


def _what_was_scored(scores: Figures, cases: int) -> Html:
    text = f"{scores.get('test_items', cases)} test items"
    if "split_hash" in scores:
        text += f"; split {scores['split_hash']}"
    if scores.get("references"):
        text += f". The references are {scores['references']}"
    return note(f"{text}.")


def _estimate(value: float | None, interval: Sequence[float] | None = None, form: str = ".3f") -> Html:
    """A figure above its interval, both in the format `form`."""
    if value is None:
        return tag("div", UNDEFINED)
    if interval is None:
        return tag("div", f"{value:{form}}")
    low, high = interval
    return tag("div", tag("div", f"{value:{form}}"), tag("small", f"{low:{form}} to {high:{form}}"))


def _scoreboard(scores: Figures, items: int) -> list[Html]:
    systems = scores["systems"]
    model = systems[MODEL]
    metrics = [metric for metric in METRICS if metric in model["scores"]]
    shares = [share for share in SHARES if share in model]

    rows = []
    for name, system in systems.items():
        cells: list[object] = [name]
        cells += [_estimate(system["scores"][metric], system["intervals"][metric]) for metric in metrics]
        cells += [f"{system[share]:.1%}" if share in system else "" for share in shares]
        rows.append([*cells, system["distinct_captions"]])

    resampling = f", resampled by {scores['resampled_by']}" if scores.get("resampled_by") else ""
    baselines = dict.fromkeys(text for name, text in BASELINE_NOTES.items() if name in systems)
    remark = " ".join([f"With 95% bootstrap intervals{resampling}.", *baselines])
    header = ["", *metrics, *(SHARES[share] for share in shares), "distinct captions"]
    parts = [tag("h2", "Scores"), table(header, rows), note(remark)]
    if sign := blindness(systems, items):
        parts.append(banner(f"The model may ignore the image: {sign}."))
    return parts


def _diagnosis(scores: Figures) -> list[Html]:
    """The figures under "slides" and under "clinical". What both have is shown once, with its interval."""
    slides = scores.get("slides", {})
    clinical = scores.get("clinical", {})

    rows = []
    for key, text in SLIDE_FIGURES.items():
        if key in slides:
            interval = slides.get("diagnosis_interval") if key == "diagnosis_accuracy" else None
            rows.append((text, _estimate(slides[key], interval, ".1%")))
    for key, text in CLINICAL_FIGURES.items():
        if clinical.get(key) is not None:
            rows.append((text, _estimate(clinical[key], clinical["intervals"][key], FORMS.get(key, ".1%"))))

    parts = [tag("h2", "Diagnosis"), table(["", "test slides"], rows)]
    if clinical:
        parts += [_clinical_note(clinical, scores.get("resampled_by")), *_classes(clinical)]
        parts += _confusion(clinical["confusion"])
    return parts


def _clinical_note(clinical: ClinicalScores, columns: str | None) -> Html:
    """What the intervals resampled, and what limits the figures."""
    slides = sum(scores["slides"] for scores in clinical["classes"].values())
    text = f"The 95% intervals resample the {slides} slides"
    if clinical["resampled"] < slides:
        text += f" by {columns or 'group, patient or case'}, in {clinical['resampled']} groups"
    remarks = [tag("li", line) for line in clinical["notices"]]
    return tag("div", tag("p", f"{text}."), tag("ul", *remarks), class_="note")


def _classes(clinical: ClinicalScores) -> list[Html]:
    classes = clinical["classes"]
    names = [name for name in CLASS_TITLES if any(scores[name] is not None for scores in classes.values())]
    rows = []
    for subtype, scores in classes.items():
        cells = [_estimate(scores[name], scores[f"{name}_interval"], FORMS.get(name, ".1%")) for name in names]
        rows.append([subtype, scores["slides"], *cells])
    header = ["", "slides", *(CLASS_TITLES[name] for name in names)]
    parts = [tag("h3", "Each subtype against the rest"), table(header, rows)]

    # A high accuracy among the ok slides may rest on the easy diagnoses alone.
    never_ok = [subtype for subtype, scores in classes.items() if scores["ok_share"] == 0]
    if never_ok and clinical["ok_share"]:
        parts.append(banner(f"No slide of these subtypes is ok: {', '.join(never_ok)}."))
    return parts


def _roc_curves(card: Scorecard) -> list[Html]:
    truth = [item.row.subtype or "" for item in card.with_subtype]
    predictions = [item.prediction for item in card.with_subtype]
    charts = []
    for subtype, scores in card.figures.get("clinical", {}).get("classes", {}).items():
        if scores["auroc"] is not None:
            # The chart can show no finer steps than these, however many the slides.
            points = dict.fromkeys((round(x, 2), round(y, 2)) for x, y in roc_curve(subtype, truth, predictions))
            charts.append(chart(f"{subtype}: sensitivity", "1 − specificity", {"": list(points)}))
    return [tag("h3", "ROC curves"), row_of(*charts)] if charts else []


def _confusion(confusion: Confusion) -> list[Html]:
    """Columns go by number, since subtypes have long names. The diagonal is bold."""
    labels = confusion["labels"]
    matrix = []
    for i, counts in enumerate(confusion["counts"]):
        cells = [tag("b" if i == j else "span", count or "·") for j, count in enumerate(counts)]
        matrix.append([f"{i + 1}. {labels[i]}", *cells])
    header = ["true subtype \\ head's", *range(1, len(labels) + 1)]
    return [tag("h3", "Confusion matrix"), table(header, matrix)]


def _shares_table(rows: dict[str, dict[str, Any]]) -> Html:
    header = [name.replace("_", " ") for name in next(iter(rows.values()), {})]
    lines = []
    for name, row in rows.items():
        lines.append([name, *(cell if isinstance(cell, int) else _estimate(cell, form=".1%") for cell in row.values())])
    return table(["", *header], lines)


def _statements(scores: Figures) -> list[Html]:
    text = f"{scores['nothing_false']:.1%} of the captions have the right diagnosis and nothing false"
    if scores["ok_nothing_false"] is not None:
        text += f", and {scores['ok_nothing_false']:.1%} of those that are ok"
    remark = "The base rate is how often the commonest value of a slide's true subtype is right."
    return [
        tag("h2", "Statements"),
        tag("p", f"{text}."),
        _shares_table(scores["statements"]),
        note(remark),
    ]


def _checks(checks: Sequence[Mapping[str, Any]]) -> list[Html]:
    """What the folds over the training and validation slides found, commonest first."""
    made = []
    never = []
    for check in sorted(checks, key=lambda check: -check["patients"]):
        cells = [check["subtype"] or "", check["statement"], check["patients"]]
        if check["why_never"]:
            never.append([*cells, check["why_never"]])
        else:
            made.append([*cells, f"{check['threshold']:.2f}"])

    header = ["subtype", "statement", "patients"]
    parts = [tag("h3", "Statements that may be made"), table([*header, "above the probability"], made)]
    parts += [tag("h3", "Statements that are never made"), table([*header, "why"], never[:SHOWN_CHECKS])]
    if len(never) > SHOWN_CHECKS:
        parts.append(note(f"scores.json lists {len(never) - SHOWN_CHECKS:,} more."))
    return parts


def _comparisons(comparisons: dict[str, Figures]) -> list[Html]:
    """score.py's --compare, by the other predictions' files."""
    rows = []
    for name in (*METRICS, *CLINICAL_FIGURES):
        for other, figures in comparisons.items():
            if figure := figures.get(name):
                theirs = _estimate(figure["other"], figure["other_interval"])
                difference = _estimate(figure["difference"], figure["interval"], "+.3f")
                rows.append([CLINICAL_FIGURES.get(name, name), other, theirs, difference, f"{figure['p']:.3f}"])
    header = ["", "the other", "its score", "this minus the other", "p"]
    return [tag("h2", f"Compared with {', '.join(comparisons)}"), table(header, rows)]


def _folds(figures: dict[str, Any]) -> list[Html]:
    """Each figure of a cross-validation, fold by fold."""
    rows = []
    for name, figure in figures.items():
        rows.append([name, *map(_estimate, [figure["mean"], figure["sd"], *figure["values"]])])
    count = max(len(figure["values"]) for figure in figures.values())
    header = ["", "mean", "standard deviation", *(f"fold {number}" for number in range(1, count + 1))]
    remark = "Each fold is scored on its own test slides here. The other sections pool the slides of all the folds."
    return [tag("h2", "Folds"), table(header, rows), note(remark)]


def _uncertainty(figures: Figures) -> Html:
    text = f"{figures['ok_share']:.1%} of test slides are ok"
    if figures["ok_share"]:
        text += (
            f", and {figures['ok_accuracy']:.1%} of those have the right diagnosis or, without subtypes, the very text"
        )
    curve = chart("Accuracy against coverage", "share of slides kept, most confident first", {"": figures["curve"]})
    return tag("div", tag("h2", "Uncertainty"), tag("p", f"{text}."), curve)


def _patch_limits(limits: list[dict[str, float]]) -> Html:
    if not limits:
        return Html()
    columns = [name for name in limits[0] if name not in ("patches", "subtype_probability")]
    rows = [[row["patches"], *(f"{row[name]:.3f}" for name in columns)] for row in limits]
    return tag("div", tag("h2", "Patch limits at inference, one vote"), table(["patches", *columns], rows))


def _cases(heading: str, cases: Sequence[tuple[Item, float]], show: Show) -> list[Html]:
    if not cases:
        return []
    rows = []
    for item, cider in cases:
        image = show(item.row.id)
        shown = picture(image, 128, item.row.id) if image else ""
        caption = tag(
            "div", tag("div", item.row.id, class_="note"), folded(in_one_line(item.caption or ""), SHOWN_CHARACTERS)
        )
        references = [folded(text, SHOWN_CHARACTERS) for text in item.references[:SHOWN_REFERENCES]]
        rows.append([shown, caption, tag("div", *references, class_="note"), f"{cider:.2f}"])
    return [tag("h2", heading), tag("div", table(["", "caption", "references", "CIDEr_D"], rows), class_="cases")]


def curves(log: Sequence[LogRow]) -> Html:
    """A chart for each value that each stage logged. One measured in training and in validation has both lines."""
    charts = []
    for stage in dict.fromkeys(row["stage"] for row in log):
        rows = [row for row in log if row["stage"] == stage]
        logged = [name for name in rows[-1] if name not in ("stage", "epoch")]
        for name in logged:
            if name.startswith("val_") and name.removeprefix("val_") in logged:
                continue  # it is in the chart of its training value
            lines = {}
            for label, key in (("training", name), ("validation", f"val_{name}")):
                if points := [(row["epoch"], row[key]) for row in rows if math.isfinite(row.get(key, math.nan))]:
                    lines[label] = points
            if lines:
                charts.append(chart(f"{stage}: {name}", "epoch", lines))
    return row_of(*charts)


def show_progress(folder: Path, log: Sequence[LogRow], epochs: int) -> None:
    """Put the curves so far at the top of report.html, which reloads itself until the final report replaces it.

    `epochs` is the length of the latest stage. The report of a run that was finished and reopened stays, further down.
    """
    # Start from the page that is there, without its last curves.
    path = folder / "report.html"
    text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    if "</h1>" not in text:
        text = page(f"Training report: {folder.name}", None, [])
    top, rest = LIVE_PART.sub("", text).split("</h1>", 1)

    latest = log[-1]
    status = (
        f"Not finished: {latest['stage']}, epoch {latest['epoch']} of {epochs}, at {time.strftime('%H:%M on %d %b')}. "
        "This page reloads itself."
    )
    parts = [RELOAD, banner(status), curves(log)]
    if not rest.startswith("</body>"):
        parts.append(tag("h2", "The report from before this training began"))
    live = tag("aside", *parts, id="live")
    write_text(path, f"{top}</h1>{live}{rest}")
