"""Which diagnosis a caption states, and how often it is right. N-gram scores barely notice a reversed grade.

The rule that reads a caption is learned from the training captions and their subtypes. It has two steps:

1. If the caption names a subtype outright and does not deny it, that is the answer (mentions.py).
2. Otherwise a linear classifier weighs the caption's words, and answers if they are evidence enough (terms.py).

The head is the model's subtype classifier, which predicts a subtype without writing a caption.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from .examples import Example, examples_of
from .mentions import learn_names, named_subtype
from .negation import Word, parse
from .resampling import Groups
from .scores import mean_interval
from .terms import learn_terms, suggested_subtype
from .wordings import last_wording

FOLDS = 3  # of the cross-validation that measures a rule
TRUSTED_ACCURACY = 0.8  # a rule that reads fewer texts rightly is too poor to judge a caption

# As a checkpoint stores it: {"names": Names, "terms": Terms, "accuracy": float}, or {"wordings": {wording: subtype}}
Rule = dict[str, Any]


class Confusion(TypedDict):
    """counts[i][j] is the number of slides of subtype labels[i] that the head calls labels[j]."""

    labels: list[str]
    counts: list[list[int]]


class SlideScores(TypedDict):
    """The entry "slides" in scores.json."""

    diagnosis_accuracy: float  # how often the caption states the true subtype
    diagnosis_interval: list[float]  # its 95% interval
    rule_accuracy_on_references: float  # how often the reference does, which tests the rule itself

    # Only for a model with a head
    head_accuracy: NotRequired[float]
    head_balanced_accuracy: NotRequired[float]  # the mean recall of the true subtypes
    head_caption_disagreement: NotRequired[float]  # how often the caption does not state the head's subtype
    confusion: NotRequired[Confusion]


def fit_rule(examples: Sequence[Example], subtypes: Sequence[str]) -> Rule:
    """Both steps of a rule. A subtype without examples is known by its name alone."""
    names = learn_names(examples, subtypes)
    return {"names": names, "terms": learn_terms(examples, names)}


def read(rule: Rule, words: list[Word]) -> str | None:
    """`stated`, for a caption that is parsed already."""
    return named_subtype(rule["names"], words) or suggested_subtype(rule["terms"], rule["names"], words)


def cross_validate(examples: Sequence[Example], subtypes: Sequence[str]) -> float:
    """The share of the examples that are read rightly by a rule that has not seen their patient."""
    right = 0
    for fold in range(FOLDS):
        rule = fit_rule([example for example in examples if example.patient % FOLDS != fold], subtypes)
        held_out = [example for example in examples if example.patient % FOLDS == fold]
        right += sum(read(rule, example.words) == example.subtype for example in held_out)
    return right / max(len(examples), 1)


def learn_rule(captions: Sequence[str], subtypes: Sequence[str], patients: Sequence[str | None] | None = None) -> Rule:
    """The rule that reads a caption's subtype, in plain values. The order of the rows does not matter.

    It keeps a word only if several patients' captions use it. A caption without a patient counts as its own.
    """
    examples = examples_of(captions, subtypes, patients)
    known = sorted({example.subtype for example in examples})
    return {**fit_rule(examples, known), "accuracy": cross_validate(examples, known)}


def stated(rule: Rule, caption: str) -> str | None:
    """The subtype that the caption states, or None if it states none."""
    if "wordings" in rule:
        return last_wording(rule["wordings"], caption)
    return read(rule, parse(caption))


def reader_accuracy(rule: Rule) -> float | None:
    """The rule's cross-validated accuracy on its training captions. A table of wordings records none."""
    return rule.get("accuracy")


def is_trusted(rule: Rule) -> bool:
    """Whether the rule reads well enough that its reading of a caption may set a slide's status."""
    accuracy = reader_accuracy(rule)
    return accuracy is None or accuracy >= TRUSTED_ACCURACY


def agreement(predicted: Sequence[str | None], truth: Sequence[str]) -> np.ndarray:
    """For each slide, whether the two subtypes are the same."""
    return np.array([one == other for one, other in zip(predicted, truth, strict=True)])


def balanced_accuracy(predicted: Sequence[str], truth: Sequence[str]) -> float:
    """The mean recall of the subtypes that occur in `truth`."""
    pairs = Counter(zip(truth, predicted, strict=True))
    recalls = [pairs[subtype, subtype] / slides for subtype, slides in sorted(Counter(truth).items())]
    return float(np.mean(recalls))


def confusion_matrix(predicted: Sequence[str], truth: Sequence[str]) -> Confusion:
    """Rows are the true subtypes, and columns the predicted ones."""
    labels = sorted({*truth, *predicted})
    pairs = Counter(zip(truth, predicted, strict=True))
    counts = [[pairs[row, column] for column in labels] for row in labels]
    return Confusion(labels=labels, counts=counts)


def slide_scores(
    rule: Rule, captions: Sequence[str], references: Sequence[str], truth: Sequence[str], head: Sequence[str] | None
) -> SlideScores:
    """Accuracy of the captions' diagnoses and, given its predictions, of the subtype head. Stating none is wrong."""
    in_captions = [stated(rule, caption) for caption in captions]
    in_references = [stated(rule, text) for text in references]
    return scores_of_readings(in_captions, in_references, truth, head)


def scores_of_readings(
    in_captions: Sequence[str | None],
    in_references: Sequence[str | None],
    truth: Sequence[str],
    head: Sequence[str] | None,
    groups: Groups | None = None,
) -> SlideScores:
    """`slide_scores`, given the subtype that each text states. The interval resamples the `groups`."""
    right = agreement(in_captions, truth)
    scores = SlideScores(
        diagnosis_accuracy=float(right.mean()),
        diagnosis_interval=list(mean_interval(right, groups=groups)),
        rule_accuracy_on_references=float(agreement(in_references, truth).mean()),
    )
    if head is None:
        return scores

    disagreement = ~agreement(in_captions, head)
    scores["head_accuracy"] = float(agreement(head, truth).mean())
    scores["head_balanced_accuracy"] = balanced_accuracy(head, truth)
    scores["head_caption_disagreement"] = float(disagreement.mean())
    scores["confusion"] = confusion_matrix(head, truth)
    return scores
