"""PTSN's tree-structured prototypes (section 3.2): pick the concept words, then cluster them level by level."""

import io
import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from textwrap import indent
from typing import Any, NamedTuple

from torch import Tensor

from .kmeans import gaussian_mixture, kmeans

METHODS = {"kmeans": kmeans, "gmm": gaussian_mixture}
TAGGER = "averaged_perceptron_tagger_eng"
CONCEPT_TAGS = ("NN", "JJ", "VB")  # how the Penn Treebank's tags for nouns, adjectives and verbs begin
SIGHTINGS = 3  # a caption is tagged only while one of its words has been tagged less often than this
CONCEPTS_PER_PROTOTYPE = 4  # about as many as the paper has at its finest level
FEWEST_CONCEPTS_PER_PROTOTYPE = 3  # below this, the counts are scaled down
NAMES_IN_HEADING = 4  # of an outline's branch


def concept_words(words: Sequence[str], captions: Sequence[Sequence[str]]) -> list[int]:
    """Indices of the words that the tokenised captions mostly use as nouns, adjectives or verbs."""
    tagger = load_tagger()
    undecided = set(words)
    seen: Counter[str] = Counter()
    seen_as_concept: Counter[str] = Counter()
    for caption in captions:
        # Tagging is slow, so skip a caption that would tell nothing new.
        if undecided.isdisjoint(caption):
            continue
        for word, tag in tagger.tag(list(caption)):
            seen[word] += 1
            if tag.startswith(CONCEPT_TAGS) and any(char.isalpha() for char in word):
                seen_as_concept[word] += 1
            if seen[word] == SIGHTINGS:
                undecided.discard(word)
    return [index for index, word in enumerate(words) if seen_as_concept[word] > seen[word] / 2]


def load_tagger() -> Any:
    """NLTK's part-of-speech tagger, downloaded on first use."""
    import nltk

    # NLTK says why it refuses a folder only in a warning.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with suppress(LookupError, OSError, ValueError):  # absent, refused, or left half-written
            return nltk.PerceptronTagger()
        try:
            nltk.download(TAGGER, quiet=True, raise_on_error=True, print_error_to=io.StringIO())
            return nltk.PerceptronTagger()
        except (LookupError, OSError, ValueError, SyntaxError) as error:
            refusals = [str(one.message) for one in warned if str(one.message).startswith("NLTK will not")]
            raise OSError(f"{_why_no_tagger(error, refusals)}, or pass --concepts all") from error


def _why_no_tagger(error: Exception, refusals: Sequence[str]) -> str:
    """The cause and the remedy, on one line."""
    if refusals:
        return f"{refusals[0]} Do that for all that is in it, or set NLTK_DATA to a private folder with the tagger"

    cause = " ".join(str(error).split())
    if isinstance(error, SyntaxError):
        cause = "a web page came in place of NLTK's index, perhaps from a proxy"
    elif isinstance(error, LookupError):  # its own text is a page long
        cause = "it was saved in a folder where NLTK does not look"
    elif "NLTK_ALLOW_PROXIED_URLOPEN" in cause:
        return "NLTK will not download its tagger through a proxy; if you trust yours, set NLTK_ALLOW_PROXIED_URLOPEN=1"

    folder = os.environ.get("NLTK_DATA")
    step = f"copy its taggers/ into your NLTK_DATA, {folder}" if folder else "set NLTK_DATA to a copy of FOLDER"
    return (
        f"could not download NLTK's tagger ({cause}); run `python -m nltk.downloader -d FOLDER {TAGGER}` on a machine "
        f"with internet, and {step}"
    )


class Branch(NamedTuple):
    """A word or a cluster in an outline."""

    name: str  # its first word
    text: str  # the lines for it and all below it


@dataclass(frozen=True)
class Tree:
    """The prototypes, and which words and finer prototypes each one stands for."""

    blocks: list[Tensor]  # the prototypes of each aggregation block, [count, width]
    parents: list[list[int]]  # from the words up: parents[level][node] is that node's cluster in the next level

    def outline(self, words: Sequence[str]) -> str:
        """The tree as indented text. `words` are the concepts; a cluster is headed by its children's first words."""
        # From the words up, gather the branches of each level into those of the next.
        branches = [Branch(word, "") for word in words]
        for level, parents in enumerate(self.parents):
            families: list[list[Branch]] = [[] for _ in range(max(parents) + 1)]
            for branch, parent in zip(branches, parents, strict=True):
                families[parent].append(branch)
            branches = [_join(family, level) for family in families]
        return "".join(branch.text for branch in branches)


def _join(family: Sequence[Branch], level: int) -> Branch:
    """One cluster: its words at level 0, and above that a heading over its children."""
    names = [branch.name for branch in family]
    if level == 0:
        return Branch(names[0], ", ".join(names) + "\n")
    heading = " / ".join(names[:NAMES_IN_HEADING])
    return Branch(names[0], f"[{heading}]\n" + indent("".join(branch.text for branch in family), "  "))


def build_tree(vectors: Tensor, counts: Sequence[int], method: str, seed: int, notice: Callable[[str], None]) -> Tree:
    """Algorithm 1, on the concepts' vectors. `counts` has one entry per aggregation block, as in (800, 800, 2000)."""
    if method not in METHODS:
        raise ValueError(f"unknown clustering method {method!r}; use {' or '.join(METHODS)}")
    if not counts:
        return Tree([], [])
    if min(counts) < 1:
        raise ValueError(f"cannot build {_dashed(counts)} prototypes; every count must be at least 1")
    concepts = len(vectors)
    if concepts == 0:
        raise ValueError("the captions hold no concept words to build prototypes from; pass --concepts all")

    # With a small vocabulary, shrink all levels in proportion.
    if concepts < FEWEST_CONCEPTS_PER_PROTOTYPE * max(counts):
        concepts_needed = CONCEPTS_PER_PROTOTYPE * max(counts)
        fewer = [max(1, round(count * concepts / concepts_needed)) for count in counts]
        notice(f"{concepts} concept words are too few for {_dashed(counts)} prototypes; using {_dashed(fewer)}")
        counts = fewer

    # Cluster the words into the finest level, then each level's centres into the next. Equal counts share a level.
    cluster = METHODS[method]
    levels = {}
    parents = []
    for count in sorted(set(counts), reverse=True):
        vectors, labels = cluster(vectors, count, seed)
        levels[count] = vectors
        parents.append(labels.tolist())
    return Tree(blocks=[levels[count] for count in counts], parents=parents)


def _dashed(counts: Sequence[int]) -> str:
    return "-".join(str(count) for count in counts)
