"""What a training run says of its captions: quick scores each epoch, and the content of scores.json at the end."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Protocol

from .baselines import commonest, commonest_by_subtype, scoreboard
from .bleu import bleu, bleu_counts
from .cider import cider
from .diagnosis import slide_scores, stated
from .tokenizer import tokenize


class Row(Protocol):
    """A slide's line in the caption table."""

    @property
    def text(self) -> str: ...
    @property
    def subtype(self) -> str | None: ...


def is_right(rule: dict | None, caption: str, row: Row) -> bool:
    """Whether the caption states the slide's subtype or, where it has none, is the slide's caption."""
    return stated(rule, caption) == row.subtype if rule and row.subtype else tokenize(caption) == tokenize(row.text)


def item_scores(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each raw caption's CIDEr-D."""
    wanted = [list(map(tokenize, texts)) for texts in references]
    return cider(list(map(tokenize, captions)), wanted).tolist() if captions else []


def quick_scores(rule: dict | None, captions: Sequence[str], rows: Sequence[Row]) -> dict[str, float]:
    tokens, wanted = list(map(tokenize, captions)), [[tokenize(row.text)] for row in rows]
    scores = {
        "BLEU_4": float(bleu(bleu_counts(tokens, wanted).sum(0))[3]),
        "CIDEr_D": float(cider(tokens, wanted).mean()),
    }
    if rule:
        scores["diagnosis"] = fmean(is_right(rule, caption, row) for caption, row in zip(captions, rows, strict=True))
    return scores


def summary(
    systems: dict[str, list[str]], references: list[list[str]], training: list[str], notice: Callable[[str], None]
) -> dict[str, Any]:
    """The scores of systems["model"], and under "systems" all of them beside the commonest training caption."""
    if not references:
        return {}
    systems = systems | {"commonest caption": [commonest(training)] * len(references)}
    board = scoreboard(systems, references, training, notice)
    return board["model"]["scores"] | {"systems": board}


def slide_summary(
    rule: dict | None,
    results: Sequence[dict[str, Any]],
    test: Sequence[Row],
    train: Sequence[Row],
    notice: Callable[[str], None],
) -> dict[str, Any]:
    """The same from caption.py's results, with the true subtype's commonest caption and the diagnoses."""
    systems, training = {"model": [result["caption"] for result in results]}, [row.text for row in train]
    labelled = [(result, row) for result, row in zip(results, test, strict=True) if row.subtype]
    if rule and labelled:
        known, truth = ([row.subtype or "" for row in rows] for rows in (train, test))
        systems["commonest of the true subtype"] = commonest_by_subtype(training, known, truth)
    scores = summary(systems, [[row.text] for row in test], training, notice)
    if rule and labelled:
        systems["commonest caption"] = [commonest(training)] * len(test)
        for name, captions in systems.items():
            pairs = zip(captions, test, strict=True)
            scores["systems"][name]["diagnosis_accuracy"] = fmean(
                is_right(rule, c, row) for c, row in pairs if row.subtype
            )
        said, head = ([result[key] for result, _ in labelled] for key in ("caption", "subtype"))
        texts, truth = [row.text for _, row in labelled], [row.subtype or "" for _, row in labelled]
        scores["slides"] = slide_scores(rule, said, texts, truth, head if all(head) else None)
    ok = [is_right(rule, r["caption"], row) for r, row in zip(results, test, strict=True) if r["status"] == "ok"]
    scores["doubt"] = {
        "ok_share": len(ok) / len(test),
        "ok_accuracy": fmean(ok) if ok else None,
        "mean_agreement": fmean(result["agreement"] for result in results),
    }
    return scores
