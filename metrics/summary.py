"""What a training run says of its captions: quick scores each epoch, and the content of scores.json at the end."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any, NotRequired, Protocol, TypedDict

from .baselines import (
    SystemScores,
    commonest,
    commonest_by_subtype,
    distinct_tokens,
    scoreboard,
    typical,
    typical_by_subtype,
)
from .bleu import bleu, bleu_counts
from .characters import tokenizer_for
from .cider import cider
from .clinical import FAILED, Prediction, clinical_scores
from .diagnosis import TRUSTED_ACCURACY, Rule, is_trusted, reader_accuracy, scores_of_readings, stated
from .tokenizer import tokenize

# The systems' names in scores.json
MODEL = "model"
COMMONEST = "commonest caption"
COMMONEST_OF_SUBTYPE = "commonest of the true subtype"
TYPICAL = "typical caption"
TYPICAL_OF_SUBTYPE = "typical of the true subtype"
NEAREST = "nearest training slide"

HANDFUL = 5  # of distinct captions

# One slide's result from caption.py. The keys read here are "caption", "subtype", "status" and "agreement".
Result = Mapping[str, Any]


class Row(Protocol):
    """A slide's line in the caption table."""

    @property
    def text(self) -> str: ...
    @property
    def subtype(self) -> str | None: ...


class DoubtScores(TypedDict):
    """The entry "doubt" in scores.json: how often the model is sure, and how often it is then right."""

    ok_share: float  # of the slides, those whose status is "ok"
    ok_accuracy: float | None  # among those slides; None if there are none
    mean_agreement: float  # among a slide's votes
    curve: NotRequired[list]  # the trainer adds it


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
    row: NotRequired[dict[str, Any]]  # more of its line of the table, which the trainer adds


def is_right(rule: Rule | None, caption: str, row: Row) -> bool:
    """Whether the caption states the slide's subtype or, where it has none, is the slide's caption."""
    if rule and row.subtype:
        return stated(rule, caption) == row.subtype
    return tokenize(caption) == tokenize(row.text)


def accuracy(rule: Rule | None, captions: Sequence[str], rows: Sequence[Row]) -> float:
    """The share of the captions that are right."""
    return fmean(is_right(rule, caption, row) for caption, row in zip(captions, rows, strict=True))


def item_scores(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each raw caption's CIDEr-D."""
    if not captions:
        return []
    tokens_of = tokenizer_for(references).tokenize
    caption_tokens = [tokens_of(caption) for caption in captions]
    reference_tokens = [[tokens_of(text) for text in texts] for texts in references]
    return cider(caption_tokens, reference_tokens).tolist()


def quick_scores(rule: Rule | None, captions: Sequence[str], rows: Sequence[Row]) -> dict[str, float]:
    """The scores that are cheap enough for every epoch: BLEU-4, CIDEr-D and, with a rule, the diagnosis accuracy."""
    tokens_of = tokenizer_for([row.text] for row in rows).tokenize
    caption_tokens = [tokens_of(caption) for caption in captions]
    reference_tokens = [[tokens_of(row.text)] for row in rows]
    counts = bleu_counts(caption_tokens, reference_tokens).sum(axis=0)
    scores = {
        "BLEU_4": float(bleu(counts)[-1]),
        "CIDEr_D": float(cider(caption_tokens, reference_tokens).mean()),
    }
    if rule:
        scores["diagnosis"] = accuracy(rule, captions, rows)
    return scores


def headline(board: dict[str, SystemScores]) -> dict[str, Any]:
    """The top of scores.json: the model's scores by metric, and every system's entry under "systems"."""
    return {**board[MODEL]["scores"], "systems": board}


def fixed_captions(training: Sequence[str], count: int) -> dict[str, list[str]]:
    """The baselines that give each of `count` items the same caption."""
    return {TYPICAL: [typical(training)] * count, COMMONEST: [commonest(training)] * count}


def summary(
    systems: dict[str, list[str]],
    references: list[list[str]],
    training: list[str],
    notice: Callable[[str], None],
    groups: Sequence[str | None] | None = None,
) -> dict[str, Any]:
    """The scores of systems["model"], and under "systems" all of them beside the baselines of one fixed caption."""
    if not references:
        return {}
    systems = systems | fixed_captions(training, len(references))
    return headline(scoreboard(systems, references, training, notice, groups=groups))


def blindness(systems: Mapping[str, Any], items: int) -> str | None:
    """The sign, if any, that the model ignores the image. `systems` is a scoreboard over this many items."""
    model = systems[MODEL]
    score = model["scores"]["CIDEr_D"]
    fixed = [systems[name]["scores"]["CIDEr_D"] for name in (COMMONEST, TYPICAL) if name in systems]
    if fixed and score <= max(fixed):
        return f"it does no better than one fixed caption (CIDEr-D {score:.3f} against {max(fixed):.3f})"

    distinct = model["distinct_captions"]
    if distinct == 1 and items > 1:
        return "it gives every item the same caption"

    # A few captions are all that a few diagnoses need, so long as they are mostly the right ones.
    mostly_right = model.get("diagnosis_accuracy", model["exact"]) > 0.5
    if distinct <= min(HANDFUL, items / 2) and not mostly_right:
        return f"it has only {distinct} distinct captions for {items} items"
    return None


def warn_of_poor_reader(rule: Rule, on_references: float, notice: Callable[[str], None]) -> None:
    """Say so if the rule misreads many test references, or many training captions."""
    if on_references >= TRUSTED_ACCURACY and is_trusted(rule):
        return
    figures = f"{on_references:.0%} of the test references"
    if reader_accuracy(rule) is not None:
        figures += f" and {reader_accuracy(rule):.0%} of held-out training captions"
    notice(
        f"the reader of diagnoses finds the table's subtype in {figures}, so the captions' diagnosis accuracy is "
        "unreliable; check that the texts state their subtypes"
    )


def doubt_of(results: Sequence[Result], right: Sequence[bool]) -> DoubtScores:
    """How well the status "ok" picks out the captions that are right."""
    right_when_ok = [is_right for result, is_right in zip(results, right, strict=True) if result["status"] == "ok"]
    return DoubtScores(
        ok_share=len(right_when_ok) / len(results),
        ok_accuracy=fmean(right_when_ok) if right_when_ok else None,
        mean_agreement=fmean(result.get("agreement", 0.0) for result in results),
    )


def unit_of(row: object) -> str | None:
    """What intervals resample a slide or a reference with: its group, or else its patient, or else its case."""
    for column in ("group", "patient_key", "patient", "case"):
        if getattr(row, column, None):
            return f"{column} {getattr(row, column)}"
    return None


def tested_slides(
    rule: Rule | None,
    results: Sequence[Result],
    test: Sequence[Row],
    train: Sequence[Row],
    nearest: Sequence[str] | None = None,
) -> list[Tested]:
    """caption.py's results on the test slides, beside the baselines' captions, with what the rule reads in each."""
    if nearest is not None and len(nearest) != len(test):
        raise ValueError(f"nearest has {len(nearest)} texts for {len(test)} test slides; give one for each")
    if not test:
        return []
    training = [row.text for row in train if row.text]

    systems = {MODEL: [result.get("caption", "") for result in results]}  # a failure has none
    if nearest is not None:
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
            result=dict(result),
            reference=row.text,
            subtype=row.subtype if rule else None,
            reference_states=read(row.text),
            unit=unit_of(row),
            answers={name: answer(captions[i], row) for name, captions in systems.items()},
        )
        tested.append(slide)
    return tested


def summarise(tested: Sequence[Tested], notice: Callable[[str], None]) -> dict[str, Any]:
    """`summary`, with "doubt" and, given subtypes, "slides" and "clinical". The slides may be of several folds."""
    names = [name for name in tested[0]["answers"] if all(name in slide["answers"] for slide in tested)]
    systems = {name: [slide["answers"][name]["caption"] for slide in tested] for name in names}
    references = [[slide["reference"]] for slide in tested]
    board = scoreboard(systems, references, [], notice, groups=[slide["unit"] for slide in tested])
    for name in names:
        board[name]["copied_from_training"] = fmean(slide["answers"][name]["copied"] for slide in tested)
    scores = headline(board)

    labelled = [slide for slide in tested if slide["subtype"]]
    if labelled:
        for name in names:
            board[name]["diagnosis_accuracy"] = fmean(slide["answers"][name]["right"] for slide in labelled)
        scores |= diagnoses_of(labelled)

    results = [slide["result"] for slide in tested]
    scores["doubt"] = doubt_of(results, [slide["answers"][MODEL]["right"] for slide in tested])
    return scores


def diagnoses_of(labelled: Sequence[Tested]) -> dict[str, Any]:
    """The entry "slides" and, for a model with a head, "clinical"."""
    truth = [slide["subtype"] or "" for slide in labelled]
    units = [slide["unit"] for slide in labelled]
    results = [slide["result"] for slide in labelled]
    head = [FAILED if result.get("status") == "error" else result["subtype"] for result in results]
    in_captions = [slide["answers"][MODEL]["stated"] for slide in labelled]
    in_references = [slide["reference_states"] for slide in labelled]
    if not all(head):
        return {"slides": scores_of_readings(in_captions, in_references, truth, None, units)}

    predictions = [
        Prediction(result.get("subtype"), result.get("probabilities"), result["status"]) for result in results
    ]
    return {
        "slides": scores_of_readings(in_captions, in_references, truth, head, units),
        "clinical": clinical_scores(truth, predictions, groups=units),
    }


def slide_summary(
    rule: Rule | None,
    results: Sequence[Result],
    test: Sequence[Row],
    train: Sequence[Row],
    notice: Callable[[str], None],
    nearest: Sequence[str] | None = None,
) -> dict[str, Any]:
    """`summarise` for caption.py's results on the test slides.

    `nearest` is one more baseline: for each test slide, the text of the training slide that looks most like it.
    """
    scores = summarise(tested_slides(rule, results, test, train, nearest), notice)
    if rule and "slides" in scores:
        warn_of_poor_reader(rule, scores["slides"]["rule_accuracy_on_references"], notice)
    return scores
