"""The end of a run: the test split's predictions, and their scores beside baselines that never see the image."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NotRequired, TypedDict

from PIL import Image

from plaincap.data.bags import pixels_of
from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.data.images import open_image
from plaincap.data.patients import copies_in_test, site_of
from plaincap.data.split import split_hash
from plaincap.data.statements import in_one_line
from plaincap.data.tables.photos import Photo, by_data_set
from plaincap.data.tables.table import Row
from plaincap.metrics.baselines import (
    COMMONEST_OF_SUBTYPE,
    MODEL,
    NEAREST,
    TYPICAL_OF_SUBTYPE,
    blindness,
    commonest_by_subtype,
    distinct_tokens,
    fixed_captions,
    typical_by_subtype,
)
from plaincap.metrics.clinical import FAILED, Prediction, stated_scores
from plaincap.metrics.diagnosis import TRUSTED_ACCURACY, Rule, is_trusted, reader_accuracy, stated
from plaincap.metrics.scores import evaluate
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.checkpoint import read_checkpoint
from plaincap.nets.whole import SlideClassifier
from plaincap.nets.whole_decoder import WholeSGMT

from ..console import notice, printable
from ..devices import World
from ..files import write_json, write_text
from ..infer.results import CAPTIONS, Result, provenance
from ..infer.uncertainty import judge
from ..infer.whole import Describer
from ..pages.html import mosaic, shortened
from ..pages.report import SHOWN_CASES, SHOWN_CHARACTERS, LogRow, Show, caveats, training_report
from ..scoring import Figures, Item, Scorecard, format_scoreboard, score, table_lines, truth_lines, unit_of
from .evaluate import Evaluator, UnreadablePart, is_right
from .run_folder import Run
from .slide_data import TrainingSlide
from .whole_checks import Check

PATCH_LIMITS = (1, 2, 4, 8, 16, 32, 64, 128)  # the SGMT paper's Figure 2b
# The fields of a result that predictions.json has
KEPT_FIELDS = (
    "status",
    "subtype",
    "probabilities",
    "confidence",
    "warnings",
    "error",
    "fold",
    "statements",
    "assessable",
)
TESTED_FILE = "tested.json"  # a fold's test slides, for pooling
SLIDES_REMEDY = "train on more slides or for more --epochs, and check that the texts describe what the slides show"


class Answer(TypedDict):
    """One system's caption for one slide."""

    caption: str
    stated: str | None  # the subtype that the rule reads in it
    right: bool  # see is_right
    copied: bool  # it is a training text


class Tested(TypedDict):
    """All that scoring needs to know of a test slide, in plain values, so that the folds of a study can be pooled."""

    result: dict[str, Any]
    reference: str
    subtype: str | None
    reference_states: str | None
    unit: str | None  # see unit_of
    answers: dict[str, Answer]  # by system
    row: NotRequired[dict[str, Any]]  # more of its line of the table; not in format 2


def publish(
    folder: Path,
    title: str,
    about: dict[str, Any],
    card: Scorecard,
    predictions: list[dict[str, Any]],
    log: Sequence[LogRow] = (),
    show: Show = lambda _: None,
) -> None:
    """Write the test split's three files."""
    models = sorted(folder.glob("model.pt")) or sorted(folder.glob("fold-*/model.pt"))
    about = about | {"provenance": provenance(about, models)}
    write_json(folder / "predictions.json", predictions)
    write_json(folder / "scores.json", card.figures | {"test_items": len(predictions)})
    write_text(folder / "report.html", training_report(f"{title}: {folder.name}", about, card, log, show))


def report_slides(
    run: Run, evaluator: Evaluator, parts: dict[str, list[TrainingSlide]], log: list[LogRow], checks: list[Check]
) -> None:
    """All ranks must call this together."""
    # Scores and baselines go by the table's own texts, whatever was learnt of them.
    parts = {part: [replace(slide, row=slide.original) for slide in slides] for part, slides in parts.items()}
    test = {slide.row.id: slide for slide in parts["test"]}
    checkpoint = evaluator.checkpoint

    judged = _results(evaluator, parts["test"])
    readable = [test[name] for name, result in judged.items() if result.status != "error"]
    sweep = _patch_limits(evaluator, readable)
    nearest = evaluator.nearest(readable, parts["train"]) if readable else {}
    run.unreadable.share()
    if run.world.rank > 0:
        return

    # A slide that cannot be read counts as wrong.
    results = [judged.get(name) or Result.failure(name, run.unreadable.known[name]["why"]) for name in test]
    failed = [result.id for result in results if result.status == "error"]

    # Say which split and which texts these are.
    rows = {part: [slide.row for slide in slides] for part, slides in parts.items()}
    split = {row.id: part for part in rows for row in rows[part]}
    scores = {"references": CAPTIONS, **_about_the_split(list(chain(*rows.values())), split, failed)}
    if checks:
        scores["checks"] = checks

    # Score the model beside the baselines.
    lines = [result.to_dict() for result in results]
    borrowed = [nearest.get(name, "") for name in test]
    tested = records_of_test(checkpoint.rule, lines, rows["test"], rows["train"], borrowed)
    if run.record["fixed"]["folds"]:
        run.write_json(TESTED_FILE, tested)
    card = Scorecard()
    if tested:
        card = score_tested(tested)
        card.figures["patch_limits"] = sweep
    scores = card.figures = scores | card.figures
    if checkpoint.rule and "slides" in scores:
        warn_of_poor_rule(checkpoint.rule, scores["slides"]["rule_accuracy_on_references"], notice)

    def show(name: str) -> Image.Image | None:
        """Up to nine patches, evenly spaced. Features have none, unless their slide file is at hand."""
        bag = test[name].bag
        try:
            pixels = pixels_of(bag, list(range(0, len(bag), len(bag) // 9 + 1)))
        except INPUT_ERRORS:  # a picture is not worth the report
            return None
        return mosaic(list(pixels.values()))[0] if pixels else None

    publish(run.folder, "Training report", checkpoint.about, card, predictions_in(tested), log, show)
    finish(run, card, SLIDES_REMEDY)


def _results(evaluator: Evaluator, test: Sequence[TrainingSlide]) -> dict[str, Result]:
    """By id, for the slides that can be read. Each of the others has been named."""
    checkpoint = evaluator.checkpoint
    results = {}
    with suppress(UnreadablePart):
        if not isinstance(evaluator.model, SlideClassifier):
            return {slide.row.id: result for slide, result in evaluator.read(test, partial(judge, checkpoint))}

        # A slide whose given values the model does not know fails, though nothing is wrong with its files.
        describe = Describer(checkpoint, evaluator.world)
        known = {slide.bag.id: slide.row.cells for slide in test}
        for name, cells in known.items():
            try:
                describe.catalogue.check_given(cells)
            except InputError as error:
                notice(f"{name}: {error}")
                results[name] = Result.failure(name, error)
        usable = [slide for slide in test if slide.bag.id not in results]
        for slide, result in evaluator.one_by_one(lambda bag: describe(bag, known[bag.id])[0], usable):
            results[slide.row.id] = result
    return results


def score_tested(tested: Sequence[Tested]) -> Scorecard:
    """What score.py would give, with the baselines, the subtypes that the captions state, and the worth of `ok`.

    The slides may be of several folds.
    """
    items = []
    for slide in tested:
        result = slide["result"]
        row = Row(result["id"], slide["reference"], **slide.get("row", {"subtype": slide["subtype"]}))
        prediction = Prediction(result.get("subtype"), result.get("probabilities"), result["status"])
        items.append(Item(row, [slide["reference"]], result.get("caption"), prediction, slide["unit"]))

    names = [name for name in tested[0]["answers"] if all(name in slide["answers"] for slide in tested)]
    baselines = {name: [slide["answers"][name]["caption"] for slide in tested] for name in names if name != MODEL}
    card = score(items, are_slides=True, others=baselines)

    # Each fold had its own training texts and its own diagnosis classifier, so it has judged its own answers.
    labelled = [slide for slide in tested if slide["subtype"]]
    for name, system in card.figures["systems"].items():
        system["copied_from_training"] = fmean(slide["answers"][name]["copied"] for slide in tested)
        if labelled:
            system["diagnosis_accuracy"] = fmean(slide["answers"][name]["right"] for slide in labelled)
    if labelled:
        head = [slide["result"].get("subtype") or FAILED for slide in labelled]
        card.figures["slides"] = stated_scores(
            in_captions=[slide["answers"][MODEL]["stated"] for slide in labelled],
            in_references=[slide["reference_states"] for slide in labelled],
            truth=[slide["subtype"] or "" for slide in labelled],
            head=head if card.with_subtype else None,
            groups=[slide["unit"] for slide in labelled],
        )

    # How well the status "ok" picks out the captions that are right.
    right = [slide["answers"][MODEL]["right"] for slide in tested]
    right_when_ok = [slide["answers"][MODEL]["right"] for slide in tested if slide["result"]["status"] == "ok"]
    curve = coverage_curve([slide["result"].get("confidence", 0.0) for slide in tested], right)
    card.figures["doubt"] = {
        "ok_share": len(right_when_ok) / len(tested),
        "ok_accuracy": fmean(right_when_ok) if right_when_ok else None,
        "mean_agreement": fmean(slide["result"].get("agreement", 0.0) for slide in tested),
        "curve": [(coverage, accuracy) for _, coverage, accuracy in curve],
    }
    return card


def predictions_in(tested: Sequence[Tested]) -> list[dict[str, Any]]:
    """The entries of predictions.json."""
    predictions = []
    for slide in tested:
        result = slide["result"]
        kept = {name: result[name] for name in KEPT_FIELDS if name in result}
        predictions.append({"image_id": result["id"], "caption": result.get("caption", ""), **kept})
    return predictions


def print_scores(scores: Figures) -> None:
    """A table for each kind of figure that there is."""
    if "references" in scores:
        print(f"The references are {scores['references']}.")
    print(format_scoreboard(scores["systems"]))
    if "statements" in scores:
        print(*truth_lines(scores), sep="\n")
    if "by_set" in scores:
        print(*table_lines("data set", scores["by_set"]), sep="\n")
    for name, spread in scores.get("folds", {}).items():
        print(f"{name} by fold: mean {spread['mean']:.3f}, standard deviation {spread['sd']:.3f}")


def finish(run: Run, card: Scorecard, remedy: str) -> None:
    """Close the run, and print some captions and the scores. `remedy` is for a model that ignores the image."""
    run.finish()
    items = card.with_text
    if not items:
        return
    for item in items[:: len(items) // SHOWN_CASES + 1]:
        print(printable(item.row.id))
        print(printable(f"  caption:   {shortened(in_one_line(item.caption or ''), SHOWN_CHARACTERS)}"))
        print(printable(f"  reference: {shortened(item.references[0], SHOWN_CHARACTERS)}"))
    print_scores(card.figures)
    if sign := blindness(card.figures["systems"], len(items)):
        sys.stdout.flush()  # so that it follows the scores in a log too
        notice(f"warning: the model may ignore the image, as {sign}; {remedy}")


def report_photos(
    run: Run, about: dict[str, Any], photos: list[Photo], systems: dict[str, dict[str, str]], log: list[LogRow]
) -> None:
    """`systems` has captions by id for the test photos that can be read. Those of "model" are the run's predictions."""
    test = {photo.id: photo for photo in photos if photo.split == "test"}
    failed = [name for name in test if name not in systems[MODEL]]

    items = []
    predictions = []
    for name, photo in test.items():
        caption = systems[MODEL].get(name)
        items.append(Item(photo, photo.captions, caption, Prediction(None), photo.patient))
        has_coco_id = photo.coco_id is not None and not photo.data_set  # two sets may use one number
        entry = {"image_id": photo.coco_id if has_coco_id else name, "caption": caption or ""}
        predictions.append(entry | {"status": "error"} if name in failed else entry)

    card = Scorecard()
    if test:
        training = [text for photo in photos if photo.split == "train" for text in photo.captions]
        others = {
            system: [by_id.get(name, "") for name in test] for system, by_id in systems.items() if system != MODEL
        }
        card = score(items, are_slides=False, others=others | fixed_captions(training, len(test)), training=training)
    card.figures |= _about_the_split(photos, {photo.id: photo.split for photo in photos}, failed)

    # Only a set's own scores compare with published ones.
    for data_set, own in by_data_set(list(test.values())).items():
        if data_set:
            captions = [systems[MODEL].get(photo.id, "") for photo in own]
            scores = evaluate(captions, [photo.captions for photo in own])
            card.figures.setdefault("by_set", {})[data_set] = {"photos": len(own), **scores.corpus}

    def show(name: str) -> Image.Image | None:
        return None if name in failed else open_image(test[name].path)

    publish(run.folder, "Training report", about, card, predictions, log, show)
    finish(run, card, "train on more photos or for more --epochs, or begin with --init starter")


def _about_the_split(items: Sequence[Row], split: dict[str, str], failed: list[str]) -> Figures:
    """Which split it is, which test items failed, and which the model may know from training."""
    scores: Figures = {"split_hash": split_hash(split)}
    if failed:
        scores["unscored"] = failed
    if copies := copies_in_test(items, split):
        scores["copies"] = copies
    for line in caveats(scores):
        notice(line)
    return scores


def _patch_limits(evaluator: Evaluator, test: Sequence[TrainingSlide]) -> list[dict[str, float]]:
    """The scores with ever more patches, up to the first limit that holds the largest bag."""
    if isinstance(evaluator.model, WholeSGMT | SlideClassifier):  # it has no limit
        return []
    largest = max((len(slide.bag) for slide in test), default=0)
    limits = [limit for limit in PATCH_LIMITS if limit < 2 * largest]
    return [{"patches": limit} | evaluator.quick_scores(test, patches=limit) for limit in limits]


def coverage_curve(confidences: Sequence[float], right: Sequence[bool]) -> list[tuple[float, float, float]]:
    """Each distinct confidence, highest first, with the share of the slides that reach it, and their accuracy."""
    surest_first = sorted(zip(confidences, right, strict=True), reverse=True)
    points = {}
    correct = 0
    for kept, (confidence, hit) in enumerate(surest_first, start=1):
        correct += hit
        # A slide of the same confidence replaces this point, so that equals are kept or dropped together.
        points[confidence] = (confidence, kept / len(right), correct / kept)
    return list(points.values())


def warn_of_poor_rule(rule: Rule, on_references: float, notice: Callable[[str], None]) -> None:
    """Say so if the rule misreads many test references, or many training captions."""
    if on_references >= TRUSTED_ACCURACY and is_trusted(rule):
        return
    figures = f"{on_references:.0%} of the test references"
    if reader_accuracy(rule) is not None:
        figures += f" and {reader_accuracy(rule):.0%} of held-out training captions"
    notice(
        f"the diagnosis classifier finds the table's subtype in {figures}, so the captions' diagnosis accuracy is "
        "unreliable; check that the texts state their subtypes"
    )


def records_of_test(
    rule: Rule | None,
    results: Sequence[dict[str, Any]],
    test: Sequence[Row],
    train: Sequence[Row],
    nearest: Sequence[str] = (),
) -> list[Tested]:
    """caption.py's results on the test slides, beside the baselines' captions, with what the rule reads in each."""
    if not test:
        return []
    training = [row.text for row in train if row.text]

    systems = {MODEL: [result.get("caption", "") for result in results]}  # a failure has none
    if nearest:
        systems[NEAREST] = list(nearest)
    if rule and any(row.subtype for row in test):
        train_subtypes = [row.subtype or "" for row in train if row.text]
        test_subtypes = [row.subtype or "" for row in test]
        systems[TYPICAL_OF_SUBTYPE] = typical_by_subtype(training, train_subtypes, test_subtypes)
        systems[COMMONEST_OF_SUBTYPE] = commonest_by_subtype(training, train_subtypes, test_subtypes)
    systems |= fixed_captions(training, len(test))

    known = distinct_tokens(training)
    read = cache(lambda text: stated(rule, text) if rule else None)  # baselines repeat their texts

    def answer(caption: str, row: Row) -> Answer:
        right = read(caption) == row.subtype if rule and row.subtype else is_right(None, caption, row)
        return Answer(caption=caption, stated=read(caption), right=right, copied=tokenize(caption) in known)

    tested = []
    for i, (result, row) in enumerate(zip(results, test, strict=True)):
        slide = Tested(
            result=result,
            reference=row.text,
            subtype=row.subtype if rule else None,
            reference_states=read(row.text),
            unit=unit_of(row),
            answers={name: answer(captions[i], row) for name, captions in systems.items()},
            row={"subtype": row.subtype, "lines": row.lines, "cells": row.cells, "group": site_of(row)},
        )
        tested.append(slide)
    return tested


# Cross-validation: one report of all folds' test slides together

SPREAD = {  # the figures whose spread over the folds is given, under their entry in scores.json
    None: ("BLEU_4", "ROUGE_L", "CIDEr_D"),
    "slides": ("diagnosis_accuracy",),
    "clinical": ("head_accuracy", "head_balanced_accuracy", "auroc"),
    "doubt": ("ok_share", "ok_accuracy"),
}


def report_folds(out: Path, folders: Sequence[Path], world: World) -> None:
    """Write predictions.json, scores.json and report.html into `out`, from the finished folds' own files."""
    if world.rank > 0:
        return
    by_fold = [_read_fold(folder / "scores.json") for folder in folders]
    tested: list[Tested] = []
    for number, folder in enumerate(folders, 1):
        for slide in _read_fold(folder / TESTED_FILE):
            slide["result"]["fold"] = number
            tested.append(slide)
    tested.sort(key=lambda slide: slide["result"]["id"])

    card = score_tested(tested)
    scores = card.figures
    scores["split_hash"] = split_hash({slide["result"]["id"]: str(slide["result"]["fold"]) for slide in tested})
    scores["references"] = by_fold[0]["references"]
    scores["folds"] = _spread(by_fold)
    if unscored := sorted(name for fold in by_fold for name in fold.get("unscored", [])):
        scores["unscored"] = unscored
    if copies := {name: other for fold in by_fold for name, other in fold.get("copies", {}).items()}:
        scores["copies"] = copies

    about = read_checkpoint(folders[0] / "model.pt")["about"]
    about["items"] += f" in the first of {len(folders)} folds"
    publish(out, "Cross-validation", about, card, predictions_in(tested))

    print(f"All {len(folders)} folds together, {len(tested):,} test items.")
    print_scores(scores)
    notice(f"open {out / 'report.html'} for the pooled results")


def _read_fold(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: missing or damaged; restore it, or remove {path.parent} to run it again") from error


def _spread(by_fold: Sequence[Figures]) -> dict[str, dict[str, Any]]:
    spread = {}
    for entry, names in SPREAD.items():
        for name in names:
            values = [(scores.get(entry, {}) if entry else scores).get(name) for scores in by_fold]
            known = [value for value in values if value is not None]
            if len(known) > 1:
                spread[name] = {"values": values, "mean": fmean(known), "sd": stdev(known)}
    return spread
