"""Captioners that repeat a training caption, and the signs that a model does no better."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

from .diagnosis import majority, words_of
from .tokenizer import tokenize

HANGING = {"a", "an", "the", "of", "with", "and"}  # a caption that ends on one of these is unfinished
TYPICAL_SAMPLE = 20_000  # of more captions than this, an even sample shows what is typical

# The systems' names in scores.json
MODEL = "model"
COMMONEST = "commonest caption"
COMMONEST_OF_SUBTYPE = "commonest of the true subtype"
TYPICAL = "typical caption"
TYPICAL_OF_SUBTYPE = "typical of the true subtype"
NEAREST = "nearest training slide"
HANDFUL = 5  # of distinct captions


# One captioner's entry under "systems" in scores.json: its `habits`, its "exact" share, by metric its "scores" and
# their "intervals", and for slides with subtypes its "diagnosis_accuracy".
SystemScores = dict[str, Any]


def commonest(captions: Sequence[str]) -> str:
    """The commonest spelling of the commonest token sequence. Ties go by the alphabet, so order does not matter."""
    if not captions:
        raise ValueError("there are no training captions to take a baseline from")
    tokens = {caption: tokenize(caption) for caption in set(captions)}
    winner = majority(Counter(tokens[caption] for caption in captions))
    spellings = Counter(caption for caption in captions if tokens[caption] == winner)
    return majority(spellings)


def words_and_pairs(caption: str) -> set[str]:
    """The caption's distinct words and pairs of neighbouring words."""
    words = words_of(caption)
    return set(words) | {f"{first} {second}" for first, second in pairwise(words)}


def typical(captions: Sequence[str]) -> str:
    """The caption that shares most words and word pairs with the others. Ties go by the alphabet."""
    if not captions:
        raise ValueError("there are no training captions to take a baseline from")
    sample = sorted(captions)[:: math.ceil(len(captions) / TYPICAL_SAMPLE)]
    phrases = {caption: words_and_pairs(caption) for caption in set(sample)}
    users: Counter[str] = Counter()
    for caption in sample:
        users.update(phrases[caption])

    # As in a cosine, the root of the size keeps a caption from winning by its length alone.
    def likeness(caption: str) -> float:
        shared = sum(users[phrase] - 1 for phrase in phrases[caption])
        return shared / math.sqrt(max(len(phrases[caption]), 1))

    return max(sample, key=likeness)


def choose_by_subtype(
    choose: Callable[[Sequence[str]], str],
    train_captions: Sequence[str],
    train_subtypes: Sequence[str],
    test_subtypes: Sequence[str],
) -> list[str]:
    """For each test slide, a choice among the training captions of its true subtype, or all if training lacks that."""
    captions_of = defaultdict(list)
    for caption, subtype in zip(train_captions, train_subtypes, strict=True):
        captions_of[subtype].append(caption)
    best = {subtype: choose(captions_of.get(subtype, train_captions)) for subtype in set(test_subtypes)}
    return [best[subtype] for subtype in test_subtypes]


commonest_by_subtype = partial(choose_by_subtype, commonest)
typical_by_subtype = partial(choose_by_subtype, typical)


def distinct_tokens(captions: Sequence[str]) -> set[str]:
    """The tokenised form of each distinct caption."""
    return {tokenize(caption) for caption in set(captions)}


def habits_given(candidates: Sequence[str], training: set[str]) -> dict[str, Any]:
    """`habits`, for training captions that are tokenised already."""
    tokenised = [tokenize(candidate) for candidate in candidates]
    return {
        "distinct_captions": len(set(tokenised)),
        "copied_from_training": fmean(text in training for text in tokenised),
        "hanging_endings": fmean(text.split(" ")[-1] in HANGING for text in tokenised),
    }


def habits(candidates: Sequence[str], train_captions: Sequence[str]) -> dict[str, Any]:
    """Signs of a model that ignores the image or games the reward: few captions, copies, endings like "with a"."""
    return habits_given(candidates, distinct_tokens(train_captions))


def exact_share(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The share of the candidates that equal one of their references, token for token."""
    return fmean(tokenize(text) in map(tokenize, own) for text, own in zip(candidates, references, strict=True))


def fixed_captions(training: Sequence[str], count: int) -> dict[str, list[str]]:
    """The baselines that give each of `count` items the same caption."""
    return {TYPICAL: [typical(training)] * count, COMMONEST: [commonest(training)] * count}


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
