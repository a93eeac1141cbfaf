"""A run's report.html: scores beside the baselines, learning curves, confusion, doubt, and best and worst cases."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from PIL import Image

from .console import printable
from .markup import Html, chart, page, picture, table, tag
from .run import Run

METRICS = ("BLEU_4", "METEOR", "METEOR_exact_stem", "ROUGE_L", "CIDEr_D")
SHARES = {"diagnosis_accuracy": "diagnosis right", "exact": "exact", "copied_from_training": "copied from training"}
SLIDE_FIGURES = {
    "diagnosis_accuracy": "The caption states the right diagnosis",
    "rule_accuracy_on_references": "The rule that reads diagnoses is right on the references",
    "head_accuracy": "Subtype head, accuracy",
    "head_balanced_accuracy": "Subtype head, balanced accuracy",
    "head_caption_disagreement": "Head and caption disagree",
}


class Case(NamedTuple):
    id: str
    image_id: str | int  # in predictions.json
    caption: str
    references: Sequence[str]
    score: float


def _scoreboard(systems: dict[str, Any]) -> list[Html]:
    model = systems["model"]
    metrics, shares = [m for m in METRICS if m in model["scores"]], [key for key in SHARES if key in model]
    rows = []
    for name, row in systems.items():
        spans = [tag("small", "{:.3f} to {:.3f}".format(*row["intervals"][m])) for m in metrics]
        cells = [
            tag("div", tag("div", f"{row['scores'][m]:.3f}"), span) for m, span in zip(metrics, spans, strict=True)
        ]
        rows.append(
            [name, *cells, *(f"{row[key]:.1%}" if key in row else "" for key in shares), row["distinct_captions"]]
        )
    parts = [table(["", *metrics, *(SHARES[key] for key in shares), "distinct captions"], rows)]
    note = "With 95% bootstrap intervals. The commonest captions come from the training split, and see no image."
    parts.append(tag("p", note, class_="note"))
    if (
        model["distinct_captions"] == 1
        or model["scores"]["CIDEr_D"] <= systems["commonest caption"]["scores"]["CIDEr_D"]
    ):
        parts.append(
            tag("p", "The model may ignore the image: it does no better than one fixed caption.", class_="banner")
        )
    return parts


def _curves(log: Sequence[dict[str, Any]]) -> list[Html]:
    charts = []
    for stage in dict.fromkeys(row["stage"] for row in log):
        rows = [row for row in log if row["stage"] == stage]
        for key in [key for key in rows[-1] if key not in ("stage", "epoch")]:
            if line := [(row["epoch"], row[key]) for row in rows if math.isfinite(row.get(key, math.nan))]:
                charts.append(chart(f"{stage}: {key}", "epoch", {key: line}))
    return [tag("h2", "Learning curves"), tag("div", *charts, class_="row")]


def _slides(scores: dict[str, Any]) -> list[Html]:
    parts, figures = [], scores.get("slides", {})
    if figures:
        rows = [(text, f"{figures[key]:.1%}") for key, text in SLIDE_FIGURES.items() if key in figures]
        parts += [tag("h2", "Diagnosis"), table(["", "test slides"], rows)]
    if "confusion" in figures:
        labels, counts = figures["confusion"]["labels"], figures["confusion"]["counts"]
        matrix = [
            [f"{i + 1}. {label}", *(tag("b" if i == j else "span", n or "·") for j, n in enumerate(counts[i]))]
            for i, label in enumerate(labels)
        ]
        parts += [tag("h3", "Confusion matrix"), table(["true subtype \\ head's", *range(1, len(labels) + 1)], matrix)]
    if "doubt" in scores:
        doubt, limits = scores["doubt"], scores["patch_limits"]
        right = f", and {doubt['ok_accuracy']:.1%} of those are right" if doubt["ok_share"] else ""
        curve = chart("Accuracy against coverage", "share of slides kept, most confident first", {"": doubt["curve"]})
        columns = [key for key in limits[0] if key not in ("patches", "subtype_probability")]
        sweep = table(["patches", *columns], ([row["patches"], *(f"{row[c]:.3f}" for c in columns)] for row in limits))
        left = tag("div", tag("h2", "Doubt"), tag("p", f"{doubt['ok_share']:.1%} of test slides are ok{right}."), curve)
        parts.append(
            tag("div", left, tag("div", tag("h2", "Patch limits at inference, one vote"), sweep), class_="row")
        )
    return parts


def training_report(
    title: str,
    about: dict[str, Any],
    scores: dict[str, Any],
    log: Sequence[dict[str, Any]],
    cases: Sequence[Case],
    show: Callable[[str], Image.Image | None],
) -> str:
    """`scores` is what scores.json holds, and `show` gives an item's picture, if it has one."""
    parts = [tag("p", f"{len(cases)} test items; split {scores['split_hash']}.", class_="note")]
    if cases:
        parts += [tag("h2", "Scores"), *_scoreboard(scores["systems"])]
    parts += [*_curves(log), *_slides(scores)]
    ranked, count = sorted(cases, key=lambda case: -case.score), min(5, (len(cases) + 1) // 2)
    for heading, chosen in (("Best cases", ranked[:count]), ("Worst cases", ranked[count:][::-1][:count])):
        rows = [
            [
                picture(image, 128, case.id) if (image := show(case.id)) else "",
                tag("div", tag("div", case.id, class_="note"), case.caption),
                tag("div", *(tag("div", text) for text in case.references[:5]), class_="note"),
                f"{case.score:.2f}",
            ]
            for case in chosen
        ]
        parts += [tag("h2", heading), table(["", "caption", "references", "CIDEr_D"], rows)] * bool(rows)
    return page(title, about, parts)


def publish(
    run: Run,
    about: dict[str, Any],
    scores: dict[str, Any],
    log: Sequence[dict[str, Any]],
    cases: Sequence[Case],
    show: Callable[[str], Image.Image | None],
) -> None:
    """Write the test split's results into the run folder, and print a few beside their references."""
    run.write_json("predictions.json", [{"image_id": case.image_id, "caption": case.caption} for case in cases])
    run.write_json("scores.json", scores | {"test_items": len(cases)})
    run.write("report.html", training_report(f"Training report: {run.folder.name}", about, scores, log, cases, show))
    run.finish()
    for case in cases[:: len(cases) // 5 + 1]:
        print(
            *map(printable, (case.id, f"  caption:   {case.caption}", f"  reference: {case.references[0]}")), sep="\n"
        )
