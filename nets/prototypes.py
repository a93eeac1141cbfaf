"""PTSN's tree-structured prototypes (section 3.2): pick the concept words, then cluster them level by level."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .kmeans import gaussian_mixture, kmeans

METHODS = {"kmeans": kmeans, "gmm": gaussian_mixture}
TAGGER = "averaged_perceptron_tagger_eng"
SIGHTINGS = 3  # a caption is tagged only while one of its words has been tagged less often than this


def concept_words(words: Sequence[str], captions: Sequence[Sequence[str]]) -> list[int]:
    """Indices of the words that the tokenised captions mostly use as nouns, adjectives or verbs."""
    tagger, wanted = load_tagger(), set(words)
    seen: Counter[str] = Counter()
    as_concept: Counter[str] = Counter()
    for caption in captions:
        if not wanted.isdisjoint(caption):
            for word, tag in tagger.tag(list(caption)):
                seen[word] += 1
                as_concept[word] += tag.startswith(("NN", "JJ", "VB")) and any(map(str.isalpha, word))
                if seen[word] == SIGHTINGS:
                    wanted.discard(word)
    return [index for index, word in enumerate(words) if 2 * as_concept[word] > seen[word]]


def load_tagger() -> Any:
    import nltk

    try:
        return nltk.PerceptronTagger()
    except (LookupError, OSError, ValueError):  # absent, or left half-written
        pass
    try:
        nltk.download(TAGGER, quiet=True, raise_on_error=True, print_error_to=io.StringIO())
        return nltk.PerceptronTagger()
    except (LookupError, OSError, ValueError, SyntaxError) as error:  # SyntaxError: a proxy's page is not XML
        raise OSError(
            f"could not download NLTK's tagger; set NLTK_DATA to a folder that holds taggers/{TAGGER} "
            f"(from `python -m nltk.downloader -d FOLDER {TAGGER}`), or pass --concepts all"
        ) from error


@dataclass(frozen=True)
class Tree:
    blocks: list[Tensor]  # the prototypes of each aggregation block, [count, width]
    parents: list[list[int]]  # from the words up: parents[level][node] is that node's cluster in the next level

    def outline(self, words: Sequence[str]) -> str:
        """The tree as indented text. `words` are the concepts; a branch is named by its twigs' first words."""
        if not self.parents:
            return ""
        nodes = [(word, [word]) for _, word in zip(self.parents[0], words, strict=True)]  # (name, lines)
        for level, parents in enumerate(self.parents):
            families: list[list[tuple[str, list[str]]]] = [[] for _ in range(max(parents) + 1)]
            for node, parent in zip(nodes, parents, strict=True):
                families[parent].append(node)
            nodes = [(family[0][0], list(describe(family, level))) for family in families]
        return "".join(f"{line}\n" for _, lines in nodes for line in lines)


def describe(family: list[tuple[str, list[str]]], level: int) -> Iterator[str]:
    names = [name for name, _ in family]
    if level == 0:
        yield ", ".join(names)
    else:
        yield f"[{' / '.join(names[:4])}]"
        yield from (f"  {line}" for _, lines in family for line in lines)


def build_tree(vectors: Tensor, counts: Sequence[int], method: str, seed: int, notice: Callable[[str], None]) -> Tree:
    """Algorithm 1, on the concepts' vectors. `counts` has one entry per aggregation block, as in (800, 800, 2000)."""
    if method not in METHODS:
        raise ValueError(f"unknown clustering method {method!r}; use {' or '.join(METHODS)}")
    if not counts:
        return Tree([], [])
    asked = "-".join(map(str, counts))
    if min(counts) < 1:
        raise ValueError(f"cannot build {asked} prototypes; every count must be at least 1")
    if not len(vectors):
        raise ValueError("the captions hold no concept words to build prototypes from; pass --concepts all")
    if 3 * max(counts) > len(vectors):  # the paper has about four concepts to each of its finest prototypes
        counts = [max(1, round(count * len(vectors) / (4 * max(counts)))) for count in counts]
        notice(f"{len(vectors)} concept words are too few for {asked} prototypes; using {'-'.join(map(str, counts))}")
    levels, parents = {}, []
    for count in sorted(set(counts), reverse=True):
        vectors, labels = METHODS[method](vectors, count, seed)
        levels[count] = vectors
        parents.append(labels.tolist())
    return Tree([levels[count] for count in counts], parents)
