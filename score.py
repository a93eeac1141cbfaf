"""Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D, equal to pycocoevalcap's and without Java.

Where both sides have subtypes, the diagnoses are scored too: accuracy, AUROC, calibration, sensitivity and specificity.

python score.py runs/sgmt/predictions.json datasets/gastric/captions.csv
python score.py results.json captions_val2014.json --json
python score.py new.jsonl datasets/flickr8k --split test --compare old.jsonl --compare peer.json
python score.py cohort.jsonl diagnoses.csv --intervals --group site --report cohort.html
"""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from plaincap.data.errors import InputError
from plaincap.data.statements import statements_in
from plaincap.data.tables.predictions import read_references, read_results
from plaincap.data.tables.table import Row
from plaincap.engine.console import emit, guarded, notice
from plaincap.engine.files import write_text
from plaincap.engine.flags import COLUMNS_HELP, chosen_columns
from plaincap.engine.pages.html import refuse_users_page
from plaincap.engine.pages.report import training_report
from plaincap.engine.pairing import (
    by_case,
    items_of,
    labelled_ids,
    pair_results,
    resampled_by,
    resampling_notice,
    some,
)
from plaincap.engine.scoring import Scorecard, as_text, comparison, score
from plaincap.metrics.baselines import MODEL
from plaincap.metrics.clinical import CLASS_FIGURES, HEADLINE

# The table reader's remarks on what scoring does not need, or names itself when it matters.
NOISE = re.compile(r": (columns not used: |\d+ slides have no (subtype|case) )")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("predictions", type=Path, help="a run's predictions.json, COCO results, or caption.py's jsonl, csv or text")
    add("references", type=Path, help="a caption file or data folder that training reads, or a table of id and subtype")
    add(
        "--columns",
        type=partial(chosen_columns, predictions=True),
        metavar="id=NAME,text=NAME",
        help=f"{COLUMNS_HELP}; predicted_id, predicted_text and predicted_subtype are the predictions'",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--split", choices=["train", "val", "test"], help="score all of this part of the references, and no other")
    add("--intervals", action="store_true", help="add 95%% bootstrap intervals")
    add("--per-item", action="store_true", help="add each item's scores")
    add(
        "--compare",
        type=Path,
        action="append",
        default=[],
        metavar="OTHER",
        help="other predictions for these items, to compare in pairs; repeat it for more",
    )
    add("--group", metavar="COLUMN", help="score slides by this column, such as site, and resample by it")
    add("--seed", type=int, default=0, help="the seed of the bootstrap (default 0)")
    add("--report", type=Path, metavar="FILE.html", help="also write a page like a training run's report")
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        parser.error(f"--report {args.report} must end in .html")
    return args


def load_references(args: argparse.Namespace) -> dict[str, Row]:
    """It refuses a file in which no item has a caption or a subtype, or none is in the split."""
    path = args.references
    split = args.split

    # A column that is named like a field of the slides' captions may hold its true values.
    results = read_results(args.predictions, columns=args.columns)
    captions = {result.lines or "" for result in results.values() if result.is_of_a_slide}
    fields = sorted({one.field for caption in captions for one in statements_in(caption) if one.field})

    def notice_unless_noise(line: str) -> None:
        if not NOISE.search(line):
            notice(line)

    references = read_references(path, notice_unless_noise, args.group, fields, args.columns)
    if not any(reference.captions or reference.subtype for reference in references.values()):
        raise InputError(f"{path}: no captions in it, and no subtypes; name a file that holds the references")
    if split and not any(reference.split == split for reference in references.values()):
        raise InputError(f"{path}: no item is marked as {split}; leave out --split")
    return references


def flat(card: Scorecard, with_intervals: bool) -> dict[str, Any]:
    """A card's figures, as --json has them."""
    result = {name: value for name, value in card.figures.items() if name not in ("systems", "clinical")}
    spans = card.figures["systems"][MODEL]["intervals"] if card.with_text else {}

    if clinical := card.figures.get("clinical"):
        result |= {name: clinical[name] for name in (*HEADLINE, "classes", "confusion", "failed")}
        spans = spans | clinical["intervals"]
        if not with_intervals:
            kept = ("slides", *CLASS_FIGURES)
            classes = clinical["classes"].items()
            result["classes"] = {subtype: {name: own[name] for name in kept} for subtype, own in classes}
    if with_intervals:
        result["intervals"] = spans
    return result


def run(args: argparse.Namespace) -> int:
    """Score and print. Returns the exit code."""
    if args.report:
        refuse_users_page(args.report)

    # Pair up all the files first, so that a mistake shows before the slow part.
    references = by_case(load_references(args), args.predictions, args.columns)
    ours, amiss = pair_results(args.predictions, references, args.split, args.columns)
    others = {}
    for path in args.compare:
        others[path], also_amiss = pair_results(path, references, args.split, args.columns)
        amiss = amiss or also_amiss
        unshared = sorted(ours.keys() ^ others[path].keys())
        if unshared:
            raise InputError(
                f"{path}: a paired comparison needs the items of {args.predictions}, but {some(unshared)} are "
                "in only one of the two; caption the same inputs with both"
            )

    # An item's caption is scored if it has a text, and its diagnosis if it has a subtype.
    with_text = {key: references[key] for key in ours if references[key].captions}
    with_subtype = {key: references[key] for key in labelled_ids(ours, references, args.predictions)}
    if not with_text and not with_subtype:
        raise InputError(
            f"{args.references}: these items have no captions, and none has a subtype both there and in "
            f"{args.predictions}; name a table with text, or a slide model's results as jsonl or csv"
        )
    chosen = with_text | with_subtype
    scored = list(chosen.values())
    notice(f"scored {len(scored)} of the {len(references)} items in {args.references}")
    if with_text and len(with_text) < len(scored):
        notice(f"{len(scored) - len(with_text)} of them have no text, and are scored on their diagnoses alone")

    are_slides = any(result.is_of_a_slide for result in ours.values())
    are_slides |= any(one.subtype and (args.group or one.lines) for one in scored)

    # Say what the bootstrap draws.
    resamples = bool(args.intervals or args.compare or args.report)
    columns = resampled_by(scored, args.group)
    if resamples:
        notice(resampling_notice(scored, args.group))
    elif args.group and not are_slides:
        notice("not used: --group, because for photos it is for --intervals, --compare and --report")

    items = items_of(ours, chosen, args.predictions)
    card = score(items, are_slides, seed=args.seed, with_intervals=resamples)
    if card.with_subtype:
        for line in card.figures["clinical"]["notices"]:
            notice(line)
        if not any(item.prediction.probabilities for item in card.with_subtype):
            notice(
                f"{args.predictions}: no probabilities in it, so no AUROC or calibration; caption.py's jsonl has them"
            )

    # Add what the flags ask for.
    result = flat(card, with_intervals=args.intervals or bool(others))
    compared = {}
    for path, theirs in others.items():
        other = score(items_of(theirs, chosen, path), are_slides=False, seed=args.seed)
        compared[str(path)] = comparison(card, other, args.seed)
        if card.with_subtype and not other.with_subtype:
            notice(f"{path}: no subtypes in it, so accuracy is not compared")
    if compared:
        result["comparisons"] = compared
    if len(compared) == 1:
        result["comparison"] = compared[str(args.compare[0])]
    if resamples and columns:
        result["resampled_by"] = columns
    if args.per_item:
        result["items"] = card.by_item

    metrics = list(card.text_scores.corpus) if card.text_scores else []
    if args.report:
        card.figures |= {"references": args.references.resolve().name, "test_items": len(card.by_item)}
        card.figures |= {"resampled_by": columns, "comparisons": compared}
        args.report.parent.mkdir(parents=True, exist_ok=True)
        write_text(args.report, training_report(f"Scores: {args.predictions}", None, card))
        notice(f"wrote {args.report}")
    emit((json.dumps(result) if args.json else as_text(result, metrics, str(args.predictions))) + "\n")
    return 1 if amiss else 0


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    return guarded(lambda: run(args))


if __name__ == "__main__":
    sys.exit(main())
