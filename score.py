"""Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D, equal to pycocoevalcap's and without Java.

Where both sides have subtypes, the diagnoses are scored too: accuracy, AUROC, calibration, sensitivity and specificity.

python score.py runs/sgmt/predictions.json datasets/gastric/captions.csv
python score.py results.json captions_val2014.json --json
python score.py new.jsonl datasets/flickr8k --split test --compare old.jsonl
python score.py cohort.jsonl diagnoses.csv --intervals --group site --report cohort.html
"""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from plaincap.data.predictions import SavedResult, read_results
from plaincap.data.references import Reference, read_references
from plaincap.data.statements import statements_in
from plaincap.data.tables import SlideRow
from plaincap.engine.console import guarded, notice
from plaincap.engine.diagnoses import labelled_ids, predictions_of, resampled_by, resampling_notice
from plaincap.engine.files import write_text
from plaincap.engine.markup import refuse_users_page
from plaincap.engine.pairing import by_case, pair_results, some
from plaincap.engine.report import Case, training_report
from plaincap.engine.score_text import as_text
from plaincap.engine.statement_scores import Captioned, statement_scores
from plaincap.metrics.baselines import exact_share, habits
from plaincap.metrics.clinical import HEADLINE, called_subtypes, clinical_scores, compare_accuracy
from plaincap.metrics.scores import compare, evaluate, intervals
from plaincap.metrics.summary import MODEL, unit_of

# The table reader's remarks on what scoring does not need, or names itself when it matters.
NOISE = re.compile(r": (columns not used: |\d+ slides have no (subtype|case) )")
CLASS_FIGURES = ("slides", "sensitivity", "specificity")

Results = Mapping[str, SavedResult]  # by the id of each one's reference


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("predictions", type=Path, help="a run's predictions.json, COCO results, or caption.py's jsonl, csv or text")
    add("references", type=Path, help="a caption file or data folder that training reads, or a table of id and subtype")
    add("--json", action="store_true", help="print one JSON object")
    add("--split", choices=["train", "val", "test"], help="score all of this part of the references, and no other")
    add("--intervals", action="store_true", help="add 95%% bootstrap intervals")
    add("--per-item", action="store_true", help="add each item's scores")
    add("--compare", type=Path, metavar="OTHER", help="add a paired comparison with other predictions for these items")
    add("--group", metavar="COLUMN", help="score slides by this column, such as site, and resample by it")
    add("--seed", type=int, default=0, help="the seed of the bootstrap (default 0)")
    add("--report", type=Path, metavar="FILE.html", help="also write a page like a training run's report")
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        parser.error(f"--report {args.report} must end in .html")
    return args


def load_references(
    path: Path, split: str | None, group: str | None = None, fields: Iterable[str] = ()
) -> dict[str, Reference]:
    """Raises ValueError if no item has a caption or a subtype, or none is in the split."""

    def notice_unless_noise(line: str) -> None:
        if not NOISE.search(line):
            notice(line)

    references = read_references(path, notice_unless_noise, group, fields)
    if not any(reference.captions or reference.subtype for reference in references.values()):
        raise ValueError(f"{path}: no captions in it, and no subtypes; name a file that holds the references")
    if split and not any(reference.split == split for reference in references.values()):
        raise ValueError(f"{path}: no item is marked as {split}; leave out --split")
    return references


def fields_in(predictions: Path) -> list[str]:
    """Those that slides' captions state. A column of that name may hold the true values."""
    captions = {result.lines or "" for result in read_results(predictions).values() if result.is_of_a_slide}
    return sorted({one.field for caption in captions for one in statements_in(caption) if one.field})


@dataclass
class Scorecard:
    """What scoring the captions and scoring the diagnoses each add to."""

    metrics: list[str] = field(default_factory=list)  # the names of the captions' figures
    figures: dict[str, Any] = field(default_factory=dict)  # the top level of --json
    intervals: dict[str, Any] = field(default_factory=dict)
    comparison: dict[str, Any] = field(default_factory=dict)
    items: dict[str, dict[str, float]] = field(default_factory=dict)  # id -> figure -> score
    report: dict[str, Any] = field(default_factory=dict)  # for --report, laid out like a run's scores.json
    cases: list[Case] = field(default_factory=list)  # likewise


def score_captions(
    card: Scorecard, references: dict[str, Reference], ours: Results, theirs: Results | None, args: argparse.Namespace
) -> None:
    """Add BLEU and the rest to the card, for these references, which all have text."""
    texts = [reference.captions for reference in references.values()]
    units = [unit_of(reference) for reference in references.values()]
    captions = [ours[key].caption or "" for key in references]
    scores = evaluate(captions, texts)
    for line in scores.notices:
        notice(line)

    card.metrics = list(scores.corpus)
    card.figures |= scores.corpus
    for i, key in enumerate(references):
        card.items[key] = {name: float(values[i]) for name, values in scores.items.items()}

    # Add what the flags ask for.
    if args.intervals or args.report:
        card.intervals |= intervals(scores, args.seed, units)
    if theirs:
        other = evaluate([theirs[key].caption or "" for key in references], texts)
        for name, comparison in compare(scores, other, args.seed, units).items():
            card.comparison[name] = {"other": other.corpus[name], **comparison}
    if args.report:
        system = {
            "scores": scores.corpus,
            "intervals": card.intervals,
            "exact": exact_share(captions, texts),
            "distinct_captions": habits(captions, [])["distinct_captions"],
        }
        card.report["systems"] = {MODEL: system}
        for key, caption in zip(references, captions, strict=True):
            card.cases.append(Case(key, key, caption, references[key].captions, card.items[key]["CIDEr_D"]))


def score_diagnoses(
    card: Scorecard, references: dict[str, Reference], ours: Results, theirs: Results | None, args: argparse.Namespace
) -> None:
    """Add the clinical figures to the card, for these references, which all have a subtype."""
    truth = [reference.subtype or "" for reference in references.values()]
    units = [unit_of(reference) for reference in references.values()]
    predictions = predictions_of([ours[key] for key in references], truth, args.predictions)
    scores: dict[str, Any] = dict(clinical_scores(truth, predictions, args.seed, units))
    for line in scores["notices"]:
        notice(line)
    if not any(prediction.probabilities for prediction in predictions):
        notice(f"{args.predictions}: no probabilities in it, so no AUROC or calibration; caption.py's jsonl has them")

    card.figures |= {name: scores[name] for name in (*HEADLINE, "classes", "confusion", "failed")}
    if not args.intervals:
        classes = scores["classes"].items()
        card.figures["classes"] = {subtype: {name: own[name] for name in CLASS_FIGURES} for subtype, own in classes}
    card.intervals |= scores["intervals"]
    card.report["clinical"] = scores
    for key, called in zip(references, called_subtypes(predictions), strict=True):
        card.items.setdefault(key, {})["head_accuracy"] = float(called == references[key].subtype)

    # The other system's accuracy, if it has one.
    if not theirs:
        return
    if not any(theirs[key].subtype for key in references):
        notice(f"{args.compare}: no subtypes in it, so accuracy is not compared")
        return
    other = predictions_of([theirs[key] for key in references], truth, args.compare)
    comparison = compare_accuracy(truth, predictions, other, args.seed, units)
    right = sum(called == true for called, true in zip(called_subtypes(other), truth, strict=True))
    card.comparison["head_accuracy"] = {"other": right / len(truth), **comparison}


def score_statements(card: Scorecard, references: dict[str, Reference], ours: Results) -> None:
    """Add how true these slides' captions are, by field and by group."""
    slides = []
    for key, reference in references.items():
        row = replace(reference.row or SlideRow(key, " ".join(reference.captions)), subtype=reference.subtype)
        slides.append(Captioned(row, ours[key].lines, ours[key].status, ours[key].subtype))
    scores = statement_scores(slides)
    card.figures |= scores
    card.report |= scores


def write_report(card: Scorecard, columns: str | None, args: argparse.Namespace) -> None:
    """`columns` are those that the bootstrap resampled by."""
    scores = card.report | {"references": args.references.resolve().name, "test_items": len(card.items)}
    scores["resampled_by"] = columns
    if card.comparison:
        scores["comparison"] = {"other": str(args.compare), "figures": card.comparison}
    text = training_report(f"Scores: {args.predictions}", None, scores, log=[], cases=card.cases, show=lambda _: None)
    args.report.parent.mkdir(parents=True, exist_ok=True)
    write_text(args.report, text)
    notice(f"wrote {args.report}")


def run(args: argparse.Namespace) -> int:
    """Score and print. Returns the exit code."""
    if args.report:
        refuse_users_page(args.report)

    # Pair up all the files first, so that a mistake shows before the slow part.
    fields = fields_in(args.predictions)
    references = by_case(load_references(args.references, args.split, args.group, fields), args.predictions)
    ours, amiss = pair_results(args.predictions, references, args.split)
    theirs = None
    if args.compare:
        theirs, also_amiss = pair_results(args.compare, references, args.split)
        amiss = amiss or also_amiss
        unshared = sorted(ours.keys() ^ theirs.keys())
        if unshared:
            raise ValueError(
                f"{args.compare}: a paired comparison needs the items of {args.predictions}, but {some(unshared)} are "
                "in only one of the two; caption the same inputs with both"
            )

    # An item's caption is scored if it has a text, and its diagnosis if it has a subtype.
    with_text = {key: references[key] for key in ours if references[key].captions}
    with_subtype = {key: references[key] for key in labelled_ids(ours, references, args.predictions)}
    if not with_text and not with_subtype:
        raise ValueError(
            f"{args.references}: these items have no captions, and none has a subtype both there and in "
            f"{args.predictions}; name a table with text, or a slide model's results as jsonl or csv"
        )
    scored = list((with_text | with_subtype).values())
    notice(f"scored {len(scored)} of the {len(references)} items in {args.references}")
    if with_text and len(with_text) < len(scored):
        notice(f"{len(scored) - len(with_text)} of them have no text, and are scored on their diagnoses alone")

    are_slides = any(result.is_of_a_slide for result in ours.values())
    are_slides |= any(one.subtype and (args.group or (one.row and one.row.lines)) for one in scored)

    # Say what the bootstrap draws.
    resamples = args.intervals or args.compare or args.report
    columns = resampled_by(scored, args.group)
    if resamples:
        notice(resampling_notice(scored, args.group))
    elif args.group and not are_slides:
        notice("not used: --group, because for photos it is for --intervals, --compare and --report")

    card = Scorecard()
    if with_text:
        score_captions(card, with_text, ours, theirs, args)
    if with_subtype:
        score_diagnoses(card, with_subtype, ours, theirs, args)
    if are_slides:
        score_statements(card, with_text | with_subtype, ours)

    # Print what the flags ask for.
    result = dict(card.figures)
    if args.intervals:
        result["intervals"] = card.intervals
    if args.compare:
        result["comparison"] = card.comparison
    if resamples and columns:
        result["resampled_by"] = columns
    if args.per_item:
        result["items"] = card.items
    print(json.dumps(result) if args.json else as_text(result, card.metrics))
    if args.report:
        write_report(card, columns, args)
    return 1 if amiss else 0


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    return guarded(lambda: run(args))


if __name__ == "__main__":
    sys.exit(main())
