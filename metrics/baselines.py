"""Captioners that never see the image, and the table that sets a model beside them."""

from collections import Counter
from collections.abc import Callable, Sequence

from .diagnosis import majority
from .scores import evaluate, intervals
from .tokenizer import tokenize

HANGING = {"a", "an", "the", "of", "with", "and"}


def commonest(captions: Sequence[str]) -> str:
    """The commonest spelling of the commonest token sequence. Ties go by the alphabet, so order does not matter."""
    if not captions:
        raise ValueError("there are no training captions to take a baseline from")
    tokens = {caption: tokenize(caption) for caption in set(captions)}
    winner = majority(Counter(tokens[caption] for caption in captions))
    return majority(Counter(caption for caption in captions if tokens[caption] == winner))


def commonest_by_subtype(
    train_captions: Sequence[str], train_subtypes: Sequence[str], test_subtypes: Sequence[str]
) -> list[str]:
    """For each test slide, the commonest training caption of its true subtype, or of all if training lacks that."""
    pairs = list(zip(train_captions, train_subtypes, strict=True))
    best = {name: commonest([c for c, s in pairs if s == name] or train_captions) for name in set(test_subtypes)}
    return [best[name] for name in test_subtypes]


def habits_given(candidates: Sequence[str], training: set[str]) -> dict:
    tokens = [tokenize(candidate) for candidate in candidates]
    return {
        "distinct_captions": len(set(tokens)),
        "copied_from_training": sum(text in training for text in tokens) / len(tokens),
        "hanging_endings": sum(text.rpartition(" ")[2] in HANGING for text in tokens) / len(tokens),
    }


def habits(candidates: Sequence[str], train_captions: Sequence[str]) -> dict:
    """Signs of a model that ignores the image or games the reward: few captions, copies, endings like "with a"."""
    return habits_given(candidates, set(map(tokenize, set(train_captions))))


def scoreboard(
    systems: dict[str, list[str]], references: list[list[str]], train_captions: list[str], notice: Callable[[str], None]
) -> dict[str, dict]:
    """For each system's raw captions: its scores, their 95% intervals and its habits, ready for JSON."""
    training = set(map(tokenize, set(train_captions)))
    board = {}
    for name, candidates in systems.items():
        scores = evaluate(candidates, references)
        spans = {metric: list(span) for metric, span in intervals(scores).items()}
        board[name] = {"scores": scores.corpus, "intervals": spans, **habits_given(candidates, training)}
        pairs = zip(candidates, references, strict=True)
        board[name]["exact"] = sum(tokenize(one) in map(tokenize, texts) for one, texts in pairs) / len(candidates)
    for text in scores.notices:
        notice(text)
    return board


def format_scoreboard(board: dict[str, dict]) -> str:
    """One line a system, with ± half the width of the 95% interval."""
    rows = {}
    for name, row in board.items():
        cells = {
            metric: f"{row['scores'][metric]:.3f} ±{(high - low) / 2:.3f}"
            for metric, (low, high) in row["intervals"].items()
            if metric not in ("BLEU_1", "BLEU_2", "BLEU_3")
        }
        cells |= {"exact": f"{row['exact']:.0%}", "distinct": str(row["distinct_captions"])}
        cells |= {"copied": f"{row['copied_from_training']:.0%}"}
        if "diagnosis_accuracy" in row:
            cells["diagnosis"] = f"{row['diagnosis_accuracy']:.1%}"
        rows[name] = cells
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    table = [["", *columns]] + [[name, *(cells.get(column, "-") for column in columns)] for name, cells in rows.items()]
    first, *widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table)
