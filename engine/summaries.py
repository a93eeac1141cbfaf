"""The end of a run: the test split's predictions, and their scores beside baselines that never see the image."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from plaincap.data.bags import Bag, Cached, pixels_of
from plaincap.data.images import open_image
from plaincap.data.patients import Linked, copies_in_test, site_of
from plaincap.data.photos import Photo
from plaincap.data.split import split_hash
from plaincap.data.tables import SlideRow
from plaincap.metrics.baselines import format_scoreboard
from plaincap.metrics.summary import (
    MODEL,
    Tested,
    blindness,
    item_scores,
    summarise,
    summary,
    tested_slides,
    warn_of_poor_reader,
)
from plaincap.nets.classifier import SlideClassifier
from plaincap.nets.doubt import coverage_curve
from plaincap.nets.whole import WholeSGMT

from .checks import Check
from .classify import Describer
from .cohort import Slide
from .console import USER_ERRORS, notice
from .curves import LogRow
from .evaluate import Examiner, UnreadablePart
from .evidence import mosaic
from .records import Result
from .report import Case, Scores, caveats, publish
from .run import Run
from .score_text import truth_lines
from .slides import judge
from .statement_scores import Captioned, statement_scores
from .texts import CAPTIONS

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


def report_slides(
    run: Run, examiner: Examiner, parts: dict[str, list[Slide]], log: list[LogRow], checks: Sequence[Check] = ()
) -> None:
    """All ranks must call this together."""
    # Scores and baselines go by the table's own texts, whatever was learnt of them.
    parts = {part: [replace(slide, row=slide.original) for slide in slides] for part, slides in parts.items()}
    train = parts["train"]
    test = parts["test"]

    checkpoint = examiner.checkpoint
    judged = _results(examiner, test)
    readable = [slide for slide in test if slide.row.id in judged and judged[slide.row.id].status != "error"]
    sweep = _patch_limits(examiner, readable)
    nearest = examiner.nearest(readable, train) if readable else {}
    run.faults.share()
    if run.world.rank > 0:
        return

    # A slide that cannot be read counts as wrong.
    rows = [slide.row for slide in test]
    for name in {row.id for row in rows} - judged.keys():
        judged[name] = Result.failure(name, run.faults.known[name]["why"])
    results = [judged[row.id].to_dict() for row in rows]

    # Say which split and which texts these are.
    split = {slide.row.id: part for part, slides in parts.items() for slide in slides}
    scores: Scores = {"references": CAPTIONS}
    failed = [row.id for row in rows if judged[row.id].status == "error"]
    scores |= _about_the_split([slide.row for slides in parts.values() for slide in slides], split, failed)

    # Score the model beside the baselines.
    training = [slide.row for slide in train]
    tested = tested_slides(checkpoint.rule, results, rows, training, [nearest.get(row.id, "") for row in rows])
    for slide, row in zip(tested, rows, strict=True):
        slide["row"] = {"subtype": row.subtype, "lines": row.lines, "cells": row.cells, "group": site_of(row)}
    if checks:
        scores["checks"] = checks
    if run.record.get("fixed", {}).get("folds"):
        run.write_json(TESTED_FILE, tested)
    if tested:
        scores |= slide_scores(tested) | {"patch_limits": sweep}
    if checkpoint.rule and "slides" in scores:
        warn_of_poor_reader(checkpoint.rule, scores["slides"]["rule_accuracy_on_references"], notice)

    bags = {slide.row.id: slide.bag for slide in test}
    publish(run, checkpoint.about, scores, log, slide_cases(tested), lambda name: _some_patches(bags[name]))
    if tested:
        print_scores(scores)
        warn_if_blind(scores, len(tested), SLIDES_REMEDY)


def _results(examiner: Examiner, test: Sequence[Slide]) -> dict[str, Result]:
    """By id, for the slides that can be read. Each of the others has been named."""
    checkpoint = examiner.checkpoint
    results = {}
    with suppress(UnreadablePart):
        if not isinstance(examiner.model, SlideClassifier):
            return {slide.row.id: result for slide, result in examiner.read(test, partial(judge, checkpoint))}

        # A slide whose given values the model does not know fails, though nothing is wrong with its files.
        describe = Describer(checkpoint, examiner.world)
        known = {slide.bag.id: slide.row.cells for slide in test}
        for name, cells in known.items():
            try:
                describe.catalogue.check_given(cells)
            except ValueError as error:
                notice(f"{name}: {error}")
                results[name] = Result.failure(name, error)
        usable = [slide for slide in test if slide.bag.id not in results]
        for slide, result in examiner.one_by_one(lambda bag: describe(bag, known[bag.id]).result, usable):
            results[slide.row.id] = result
    return results


def slide_scores(tested: Sequence[Tested]) -> Scores:
    """`summarise`, with the curve of accuracy against coverage, and how true the statements are."""
    scores = summarise(tested, notice)
    confidences = [slide["result"].get("confidence", 0.0) for slide in tested]
    curve = coverage_curve(confidences, [slide["answers"][MODEL]["right"] for slide in tested])
    scores["doubt"]["curve"] = [(coverage, accuracy) for _, coverage, accuracy in curve]

    captioned = []
    for slide in tested:
        result = slide["result"]
        row = SlideRow(result["id"], slide["reference"], **slide.get("row", {"subtype": slide["subtype"]}))
        captioned.append(Captioned(row, result.get("caption"), result["status"], result.get("subtype")))
    return scores | statement_scores(captioned)


def slide_cases(tested: Sequence[Tested]) -> list[Case]:
    results = [slide["result"] for slide in tested]
    ids = [result["id"] for result in results]
    cases = _cases(
        ids, ids, [result.get("caption", "") for result in results], [[slide["reference"]] for slide in tested]
    )
    extras = [{name: result[name] for name in KEPT_FIELDS if name in result} for result in results]
    return [case._replace(extra=extra) for case, extra in zip(cases, extras, strict=True)]


def print_scores(scores: Scores) -> None:
    print(f"The references are {scores['references']}.")
    print(format_scoreboard(scores["systems"]))
    print("\n".join(truth_lines(scores)))


def report_photos(
    run: Run, about: dict[str, Any], photos: list[Photo], systems: dict[str, dict[str, str]], log: list[LogRow]
) -> None:
    """`systems` has captions by id for the test photos that can be read. Those of "model" are the run's predictions."""
    test = {photo.id: photo for photo in photos if photo.split == "test"}
    failed = [name for name in test if name not in systems[MODEL]]
    captions = {system: [by_id.get(name, "") for name in test] for system, by_id in systems.items()}
    references = [list(photo.captions) for photo in test.values()]
    training = [text for photo in photos if photo.split == "train" for text in photo.captions]
    scores: Scores = dict(summary(captions, references, training, notice, [photo.patient for photo in test.values()]))
    scores |= _about_the_split(photos, {photo.id: photo.split for photo in photos}, failed)

    image_ids = [photo.id if photo.coco_id is None else photo.coco_id for photo in test.values()]
    cases = _cases(list(test), image_ids, captions[MODEL], references)
    cases = [case._replace(extra={"status": "error"}) if case.id in failed else case for case in cases]
    publish(run, about, scores, log, cases, lambda name: None if name in failed else open_image(test[name].path))
    if test:
        print(format_scoreboard(scores["systems"]))
        warn_if_blind(scores, len(test), "train on more photos or for more --epochs, or begin with --init starter")


def _about_the_split(items: Sequence[Linked], split: dict[str, str], failed: list[str]) -> Scores:
    """Which split it is, which test items failed, and which the model may know from training."""
    scores: Scores = {"split_hash": split_hash(split)}
    if failed:
        scores["unscored"] = failed
    if copies := copies_in_test(items, split):
        scores["copies"] = copies
    for line in caveats(scores):
        notice(line)
    return scores


def warn_if_blind(scores: Scores, items: int, remedy: str) -> None:
    """The last line of a run that has learnt next to nothing."""
    sign = blindness(scores["systems"], items)
    if sign:
        sys.stdout.flush()  # so that it follows the scores in a log too
        notice(f"warning: the model may ignore the image, as {sign}; {remedy}")


def _patch_limits(examiner: Examiner, test: Sequence[Slide]) -> list[dict[str, float]]:
    """The scores with ever more patches, up to the first limit that holds the largest bag."""
    if isinstance(examiner.model, WholeSGMT | SlideClassifier):  # it has no limit
        return []
    largest = max((len(slide.bag) for slide in test), default=0)
    limits = [limit for limit in PATCH_LIMITS if limit < 2 * largest]
    return [{"patches": limit} | examiner.quick_scores(test, patches=limit) for limit in limits]


def _cases(
    ids: Sequence[str], image_ids: Sequence[str | int], captions: Sequence[str], references: Sequence[Sequence[str]]
) -> list[Case]:
    columns = zip(ids, image_ids, captions, references, item_scores(captions, references), strict=True)
    return [Case(*cells) for cells in columns]


def _some_patches(bag: Bag) -> Image.Image | None:
    """Up to nine, evenly spaced, as one picture. Features have none."""
    if isinstance(bag, Cached):
        bag = bag.pixels
    try:
        pixels = pixels_of(bag, list(range(0, len(bag), len(bag) // 9 + 1)))
    except USER_ERRORS:  # a picture is not worth the report
        return None
    if not pixels:
        return None
    sheet, _ = mosaic(list(pixels.values()))
    return sheet
