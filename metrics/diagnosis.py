"""Which diagnosis a caption states, and how often it is right. N-gram scores barely notice a reversed grade.

The rule is a table from wordings to subtypes, learned from the training captions. A caption states the subtype of the
known wording that ends last in it. The description of the tissue has no say, however well it predicts the subtype.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from .scores import mean_interval


def words_of(text: str) -> list[str]:
    """Without case, hyphens or stops, which a generated caption may lack. Chinese and Japanese go by character."""
    return re.findall(r"[^\W_\u3040-\u9fff]+|[+\u3040-\u9fff]", text.casefold())


def majority(counts: Counter[str]) -> str:
    return min(counts, key=lambda key: (-counts[key], key))


def wording(caption: str, names: list[set[str]]) -> str:
    """The stretch that names diagnoses: from the first to the last run of name words that holds most of some name."""
    words, vocabulary = words_of(caption), set().union(*names)
    runs = [list(run) for _, run in groupby(range(len(words)), key=lambda i: words[i] in vocabulary)]
    named = [run for run in runs if any(2 * len(name & {words[i] for i in run}) > len(name) for name in names)]
    return " ".join(words[named[0][0] : named[-1][-1] + 1]) if named else ""


def name_in(captions: list[str], subtype: str) -> str:
    """What a subtype's captions call it: its label, or their commonest last sentence if the label is only a code."""
    if 2 * sum(bool(wording(caption, [set(words_of(subtype))])) for caption in captions) >= len(captions):
        return " ".join(words_of(subtype))
    return majority(Counter(" ".join(words_of(re.split(r"[.;]\s+|。", c.strip(" .。"))[-1])) for c in captions))


def learn_rule(captions: Sequence[str], subtypes: Sequence[str]) -> dict:
    """{"wordings": {wording: subtype}}. A name means its own subtype; another wording, the one it most often has."""
    groups = defaultdict(list)
    for caption, subtype in zip(captions, subtypes, strict=True):
        groups[subtype].append(caption)
    rarest_first = sorted(
        groups, key=lambda subtype: (len(groups[subtype]), subtype)
    )  # the commoner gets a shared name
    names = {name_in(groups[subtype], subtype): subtype for subtype in rarest_first}
    name_words = [set(name.split()) for name in names]
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for (caption, subtype), count in Counter(zip(captions, subtypes, strict=True)).items():
        votes[wording(caption, name_words)][subtype] += count
    wordings = {text: majority(counts) for text, counts in votes.items()} | names
    return {"wordings": {text: wordings[text] for text in sorted(wordings) if text}}


def stated(rule: dict, caption: str) -> str | None:
    """The subtype of the wording that ends last in the caption (the longest of those), or None if it holds none."""
    text = f" {' '.join(words_of(caption))} "
    found = [(at + len(w), len(w), w) for w in rule["wordings"] if (at := text.rfind(f" {w} ")) >= 0]
    return rule["wordings"][max(found)[2]] if found else None


def slide_scores(
    rule: dict, captions: Sequence[str], references: Sequence[str], truth: Sequence[str], head: Sequence[str] | None
) -> dict:
    """Accuracy of the captions' diagnoses and, given its predictions, of the subtype head. Stating none is wrong."""

    def agree(a: Sequence[str | None], b: Sequence[str]) -> np.ndarray:
        return np.array([x == y for x, y in zip(a, b, strict=True)])

    said = [stated(rule, caption) for caption in captions]
    scores: dict = {
        "diagnosis_accuracy": float(agree(said, truth).mean()),
        "diagnosis_interval": list(mean_interval(agree(said, truth))),
        "rule_accuracy_on_references": float(agree([stated(rule, text) for text in references], truth).mean()),
    }
    if head is not None:
        labels, pairs = sorted({*truth, *head}), Counter(zip(truth, head, strict=True))
        scores |= {
            "head_accuracy": float(agree(head, truth).mean()),
            "head_balanced_accuracy": float(np.mean([pairs[t, t] / n for t, n in sorted(Counter(truth).items())])),
            "head_caption_disagreement": float((~agree(said, head)).mean()),
            "confusion": {"labels": labels, "counts": [[pairs[row, column] for column in labels] for row in labels]},
        }
    return scores
