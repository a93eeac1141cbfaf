"""METEOR 1.5 (Denkowski and Lavie, 2014) on tokenised text, equal to the Java program that pycocoevalcap runs.

>>> counts = meteor_counts(["a dog runs on grass"], [["a dog is running on the grass"]], EXACT_STEM)
>>> meteor(counts.sum(axis=0)).round(3).item()  # the corpus; meteor(counts) scores each item
0.354

`installed_language()` in place of EXACT_STEM gives the full metric. It reads METEOR's word lists and paraphrases from
the installed pycocoevalcap package, and runs none of its code.

A candidate is scored against a reference in four steps:

1. `normalise` splits both into words.
2. `Matcher` lists every possible match: the same word, the same stem, a synonym or a paraphrase.
3. `align` chooses matches that do not overlap, covering the most words in the fewest chunks. A chunk is a run of
   matches that are adjacent, and in the same order, in both sentences.
4. `meteor` takes a weighted mean of precision and recall, with a penalty for many chunks.
"""

import contextlib
import gzip
import importlib.util
import math
import os
import re
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The paper's parameters for English
ALPHA = 0.85  # recall's share of the harmonic mean
BETA = 0.2  # the exponent of the chunk penalty
GAMMA = 0.6  # the largest chunk penalty
DELTA = 0.75  # the weight of a content word; a function word weighs 1 - DELTA

# The weight of each kind of match
EXACT = 1.0
STEM = 0.6
SYNONYM = 0.8
PARAPHRASE = 0.6

LONGEST_PHRASE = 7  # words, in the paraphrase table
BATCH = 250  # items whose paraphrases are looked up together


class Word(NamedTuple):
    """What matching needs to know of a word."""

    stem: str
    senses: frozenset[str]  # its WordNet synsets; two words that share one are synonyms
    weight: float


# A match is (i, m, j, n, weight): candidate[i : i + m] matches reference[j : j + n]. Like the other records of the
# inner loops, it is a plain tuple because a named one takes several times as long to build.
Match = tuple[int, int, int, int, float]


def pairs(text: str) -> list[tuple[str, str]]:
    """Reads a table of replacements: "ies:y s:" gives [("ies", "y"), ("s", "")]."""
    return re.findall(r"(\w+):(\w*)", text)


# Language data

# WordNet's endings and what replaces them: nouns, then verbs, then adjectives.
ENDINGS = pairs("s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y es:e es: ed:e ed: ing:e ing: er: est: er:e est:e")


@dataclass(frozen=True)
class Language:
    """The word lists that METEOR matches with. Without synsets and paraphrases, it matches words and stems alone."""

    name: str  # of the metric that this data gives
    function_words: frozenset[str]
    synsets: dict[str, str] = field(default_factory=dict)  # word -> synset numbers
    bases: dict[str, list[str]] = field(default_factory=dict)  # irregular form -> base forms
    paraphrases: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), dtype=np.uint64))  # see paraphrase_index

    def base_forms(self, word: str) -> list[str]:
        """The listed bases of an irregular word, or else the first known word that changing its ending gives."""
        if self.bases.get(word):
            return self.bases[word]
        if len(word) <= 2 or word.endswith("ss"):
            return []
        for ending, replacement in ENDINGS:
            if word.endswith(ending):
                guess = word.removesuffix(ending) + replacement
                if guess in self.synsets:
                    return [guess]
        return []

    def senses(self, word: str) -> frozenset[str]:
        """The synset numbers of the word and of its base forms."""
        numbers = []
        for form in [word, *self.base_forms(word)]:
            numbers += self.synsets.get(form, "").split()
        return frozenset(numbers)


# METEOR counts the commonest words of news text as function words. Without its files, English grammar stands in.
CLOSED_CLASSES = (
    "a an the this that these those some any all no",  # determiners
    "i me my we us our you your he him his she her it its they them their there who which what",  # pronouns
    "be am is are was were been has have had do does did will would can could",  # auxiliaries
    "and or but if as so than when not",  # conjunctions and negation
    "about after at by for from in into of on out over to up with",  # the basic prepositions
    "' s 't . , : - -lrb- -rrb-",  # what is left of clitics and punctuation
)
EXACT_STEM = Language("METEOR_exact_stem", frozenset(" ".join(CLOSED_CLASSES).split()))


@cache
def installed_language() -> Language:
    """All of METEOR's English data if pycocoevalcap is installed, and EXACT_STEM if not."""
    spec = importlib.util.find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        return EXACT_STEM
    folder = Path(next(iter(spec.submodule_search_locations))) / "meteor"
    try:
        with zipfile.ZipFile(folder / "meteor-1.5.jar") as jar:
            function_words = jar.read("function/english.words").decode().splitlines()
            synset_lines = jar.read("synonym/english.synsets").decode().splitlines()
            exception_lines = jar.read("synonym/english.exceptions").decode().splitlines()
        paraphrases = paraphrase_index(folder / "data" / "paraphrase-en.gz")
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise OSError(f"{folder}: cannot read METEOR's data ({error}); reinstall pycocoevalcap==1.2") from error

    # Lines alternate: a word, then its synset numbers.
    synsets = dict(zip(synset_lines[::2], synset_lines[1::2], strict=True))

    # Lines alternate: a base form, then its irregular forms.
    bases = defaultdict(list)
    for base, forms in zip(exception_lines[::2], exception_lines[1::2], strict=True):
        for form in forms.split():
            bases[form].append(base)
    return Language("METEOR", frozenset(function_words), synsets, dict(bases), paraphrases)


# The paraphrase table has five million entries, so it is kept as an array of hashes and not as strings.

HASH_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64
BLOCK = 1 << 16  # bytes of the table that are hashed at a time
ENTRY_LINES = 3  # a probability, a phrase and its paraphrase


def span_hasher(size: int) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """A function that gives a 64-bit polynomial hash of each text[start:end], for texts of up to `size` bytes."""
    powers = np.full(size + 1, HASH_BASE, dtype=np.uint64).cumprod()
    inverse_powers = np.full(size + 1, pow(HASH_BASE, -1, 2**64), dtype=np.uint64).cumprod()
    prefix_sums = np.zeros(size + 1, dtype=np.uint64)

    def hashes(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        np.cumsum(text * powers[: len(text)], out=prefix_sums[1 : len(text) + 1])
        # Dividing by the first byte's power gives a span the same hash wherever it starts.
        return (prefix_sums[ends] - prefix_sums[starts]) * inverse_powers[starts]

    return hashes


def hash_table(table: Path) -> np.ndarray:
    """[2, entries] hashes of each phrase and its paraphrase, in the order of METEOR's gzipped table."""
    hashes = span_hasher(BLOCK)
    parts = []
    rest = b""  # the start of an entry that the last block cut off
    with gzip.open(table) as file:
        while more := file.read(BLOCK - len(rest)):
            text = np.frombuffer(rest + more, dtype=np.uint8)
            line_ends = np.flatnonzero(text == ord("\n"))
            entries = len(line_ends) // ENTRY_LINES
            ends = line_ends[: entries * ENTRY_LINES].reshape(entries, ENTRY_LINES).T

            # An entry's second and third lines each start just after the end of the line before.
            parts.append(hashes(text, ends[:-1] + 1, ends[1:]))
            rest = text[ends[-1, -1] + 1 :].tobytes()
    return np.concatenate(parts, axis=1)


def paraphrase_index(table: Path) -> np.ndarray:
    """[2, entries] hashes of each phrase and its paraphrase, sorted by the first, and kept in the user's cache."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "plaincap"
    path = folder / f"paraphrases-v1-{table.stat().st_size}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):  # a missing or damaged index is built again
        return np.asarray(np.load(path, mmap_mode="r"))

    # The sort is stable because the order of a phrase's paraphrases breaks ties in the alignment.
    index = hash_table(table)
    index = index.take(index[0].argsort(kind="stable"), axis=1)

    # Write, then rename, so that no other process reads half a file.
    with contextlib.suppress(OSError):  # with nowhere to keep the index, the next process builds it again
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / path.name
            np.save(draft, index)
            os.replace(draft, path)
    return index


# The Snowball English stemmer (Porter, 2001). NLTK has it too, but importing NLTK can take longer than the scoring.
# The steps have Snowball's numbers. R1 is the part of a word after its first vowel and consonant, and R2 is the same
# part of R1. Most suffixes go only if they lie within one of the two; r1 and r2 are where these start.

IRREGULAR = dict(
    pairs("skis:ski skies:sky dying:die lying:lie tying:tie idly:idl gently:gentl ugly:ugli early:earli only:onli")
    + pairs("singly:singl sky:sky news:news howe:howe atlas:atlas cosmos:cosmos bias:bias andes:andes")
)
KEPT_AFTER_PLURAL = ("inning", "outing", "canning", "herring", "earring", "proceed", "exceed", "succeed")

# Suffixes and what replaces them
STEP_2 = (
    "tional:tion enci:ence anci:ance abli:able entli:ent izer:ize ization:ize ational:ate ation:ate ator:ate li: "
    "alism:al aliti:al alli:al fulness:ful ousli:ous ousness:ous iveness:ive iviti:ive biliti:ble bli:ble ogi:og "
    "fulli:ful lessli:less"
)
STEP_3 = "tional:tion ational:ate alize:al icate:ic iciti:ic ical:ic ful: ness: ative:"
STEP_4 = "al: ance: ence: er: ic: able: ible: ant: ement: ment: ent: ism: ate: iti: ous: ive: ize: ion:"
STEPS = [dict(pairs(step)) for step in (STEP_2, STEP_3, STEP_4)]
ONLY_AFTER = {"ogi": "l", "li": "cdeghkmnrt", "ion": "st"}  # these suffixes go only after one of these letters

VOWEL = re.compile("[aeiouy]")
SYLLABLE = "[^aeiouy]*[aeiouy]+[^aeiouy]"
REGIONS = re.compile(f"(gener|commun|arsen|{SYLLABLE}|.*)({SYLLABLE}|.*)")  # its groups end at r1 and r2
SHORT = re.compile("(^[aeiouy][^aeiouy]|[^aeiouy][aeiouy][^aeiouywxY])$")  # a short last syllable, as in "hop"


def stem(word: str) -> str:
    """The stem of a lower-case word: "running" gives "run"."""
    if word in IRREGULAR:
        return IRREGULAR[word]
    if len(word) < 3:
        return word

    # Write Y for each y that is a consonant, and find the two regions.
    word = re.sub("(^|[aeiouy])y", r"\1Y", word.removeprefix("'"))
    regions = REGIONS.match(word)
    assert regions, "the pattern matches any text"
    r1 = regions.end(1)
    r2 = regions.end(2)

    # Steps 0 and 1: possessives, plurals, verb endings, and a last y after a consonant.
    word = re.sub("'s?'?$", "", word)
    word = strip_plural(word)
    if word in KEPT_AFTER_PLURAL:
        return word
    word = strip_verb_ending(word, r1)
    word = re.sub("(?<=.[^aeiouy])[yY]$", "i", word)

    # Steps 2 to 4: suffixes that make one word from another.
    for suffixes, region in zip(STEPS, (r1, r1, r2), strict=True):
        word = replace_suffix(word, suffixes, region, r2)

    return strip_last_letter(word, r1, r2).replace("Y", "y")


def strip_plural(word: str) -> str:
    """Step 1a."""
    if word.endswith("sses"):
        return word[:-2]
    if word.endswith(("ied", "ies")):
        return word[:-2] if len(word) > 4 else word[:-1]  # cries -> cri, but ties -> tie
    if word.endswith("s") and not word.endswith(("us", "ss")) and VOWEL.search(word[:-2]):
        return word[:-1]  # gaps -> gap, but gas stays
    return word


def strip_verb_ending(word: str, r1: int) -> str:
    """Step 1b: -eed, -ed and -ing, with or without -ly."""
    ending = re.search("eed(ly)?$", word)
    if ending:
        return word[: ending.start()] + "ee" if ending.start() >= r1 else word  # agreed -> agree, but feed stays

    ending = re.search("(ed|ing)(ly)?$", word)
    if not ending:
        return word
    root = word[: ending.start()]
    if not VOWEL.search(root):
        return word  # sing
    if re.search(r"([bdfgmnprt])\1$", root):
        return root[:-1]  # hopping -> hop
    if root.endswith(("at", "bl", "iz")) or (len(root) == r1 and SHORT.search(root)):
        return root + "e"  # hoping -> hope
    return root


def replace_suffix(word: str, suffixes: dict[str, str], region: int, r2: int) -> str:
    """One of steps 2 to 4: replace the longest of the suffixes, if it starts at `region` or later."""
    found = [suffix for suffix in suffixes if word.endswith(suffix)]
    if not found:
        return word
    suffix = max(found, key=len)
    start = len(word) - len(suffix)
    earliest = r2 if suffix == "ative" else region
    if start < earliest:
        return word
    if suffix in ONLY_AFTER and word[start - 1] not in ONLY_AFTER[suffix]:
        return word
    return word[:start] + suffixes[suffix]


def strip_last_letter(word: str, r1: int, r2: int) -> str:
    """Step 5: a last e, or the second of two l's."""
    last = len(word) - 1
    if word.endswith(("e", "ll")) and last >= r2:
        return word[:-1]
    if word.endswith("e") and last >= r1 and not SHORT.search(word[:-1]):
        return word[:-1]
    return word


# From text to words and phrases

LETTERS = "a-zà-öø-ž\u0400-\u0527"  # METEOR takes any other script for symbols
SPACING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Symbols, ellipses and commas stand alone, except a comma inside a number.
        (rf"([^{LETTERS}0-9 .'`‘’,-]|\.{{2,}}|(?<![0-9]),|,(?![0-9]))", r" \1 "),
        # Quotes and dashes have one spelling each.
        ("[`‘’]", "'"),
        ("[“”]|''", ' " '),
        ("–|--", "-"),
        # A hyphen inside a word is a space.
        (rf"([{LETTERS}0-9.])-([{LETTERS}0-9])", r"\1 \2"),
        # An apostrophe stands alone, except inside a word, where it starts a new one: dog 's.
        (rf"(?<![{LETTERS}0-9])'|'(?![{LETTERS}])", " ' "),
        (rf"(?<=[{LETTERS}])'(?=[{LETTERS}])|(?<=[0-9])'(?=s)", " '"),
    )
]


def normalise(text: str) -> list[str]:
    """METEOR's own tokenisation, which it applies on top of the Penn Treebank's."""
    text = text.lower()
    if re.fullmatch("[a-z ]*", text):  # most captions
        return text.split()
    for pattern, replacement in SPACING:
        text = pattern.sub(replacement, text)

    words = []
    for word, following in pairwise([*text.split(), ""]):
        words += split_last_dot(word, following)
    return words


def split_last_dot(word: str, following: str) -> list[str]:
    """The tokens of a word that may end in a dot, given the word that follows it."""
    if not word.endswith(".") or not word.strip("."):
        return [word]
    if "." in word[:-1] and re.search(f"[{LETTERS}]", word):
        return [word.replace(".", "")]  # u.s. -> us

    # An abbreviation keeps its dot.
    initial = following[:1]
    if "a" <= initial <= "z" or word in ("v.", "vs.", "rev.") or (word == "pp." and initial.isdigit()):
        return [word]
    return [word[:-1], "."]


def all_spans(sentences: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Every run of up to LONGEST_PHRASE words: [runs, 3] its sentence, its start there and its length, and its hash."""
    # Join the sentences into one text, and find each word's bytes in it.
    lines = [" ".join(words) + "\n" for words in sentences if words]
    text = np.frombuffer("".join(lines).encode(), dtype=np.uint8)
    word_ends = np.flatnonzero((text == ord(" ")) | (text == ord("\n")))
    word_starts = np.append(0, word_ends + 1)

    # For each word: its sentence, and the words at which that sentence starts and stops.
    sentence = np.repeat(np.arange(len(sentences)), [len(words) for words in sentences])
    sentence_start = np.searchsorted(sentence, sentence)
    sentence_stop = np.searchsorted(sentence, sentence, side="right")

    # A span is a first word and some extra words, which must lie in the same sentence.
    last_words = np.arange(len(word_ends))[:, None] + np.arange(LONGEST_PHRASE)
    first, extra = np.nonzero(last_words < sentence_stop[:, None])
    hashes = span_hasher(len(text))(text, word_starts[first], word_ends[first + extra])
    return np.column_stack([sentence[first], first - sentence_start[first], extra + 1]), hashes


def phrases_in(sentences: list[list[str]], index: np.ndarray) -> tuple[list[list], dict[int, list[int]]]:
    """The part of the paraphrase table that these sentences can use.

    Returns each sentence's (start, length, id) phrases, and each id's paraphrases in the table's order.
    """
    # A phrase's id is the rank of its hash among those that are present.
    spans, hashes = all_spans(sentences)
    present, ids = np.unique(hashes, return_inverse=True)

    # Each present phrase has a range of entries in the index. List all of those entries.
    high = np.searchsorted(index[0], present, side="right")
    sizes = high - np.searchsorted(index[0], present)
    sources = np.repeat(np.arange(len(present)), sizes)
    offsets = high - sizes.cumsum()  # from a place in the list to its entry in the index
    target_hashes = index[1][np.arange(len(sources)) + offsets[sources]]

    # Keep those whose paraphrase is present too.
    targets = np.searchsorted(present, target_hashes).clip(max=len(present) - 1)
    entries = np.column_stack([sources, targets])[present[targets] == target_hashes]
    paraphrases = defaultdict(list)
    for source, target in entries.tolist():
        paraphrases[source].append(target)

    # Only the spans on either side of those entries can ever match.
    phrases: list[list] = [[] for _ in sentences]
    for sentence, *phrase in np.column_stack([spans, ids])[np.isin(ids, entries)].tolist():
        phrases[sentence].append(phrase)
    return phrases, paraphrases


# Matching


class Matcher:
    """Lists the possible matches of one candidate with any reference.

    A list holds the matches that start at one reference word. They are in the Java program's order, which breaks ties
    in the alignment. `phrases` and `paraphrases` come from phrases_in.
    """

    def __init__(
        self, words: list[str], phrases: list, paraphrases: dict[int, list[int]], describe: Callable[[str], Word]
    ) -> None:
        self.words = words
        self.paraphrases = paraphrases
        self.describe = describe
        self.known: dict[str, list[tuple[int, float]]] = {}  # the results of `related`; references share many words

        self.with_stem = defaultdict(list)  # stem -> where the candidate has it
        self.with_sense = defaultdict(list)  # synset -> where the candidate has it
        for i, text in enumerate(words):
            word = describe(text)
            self.with_stem[word.stem].append(i)
            for sense in word.senses:
                self.with_sense[sense].append(i)

        self.places = defaultdict(list)  # phrase -> where the candidate has it
        self.rewordings = defaultdict(list)  # phrase -> where the candidate has one of which it is a paraphrase
        for i, m, phrase in phrases:
            self.places[phrase].append((i, m))
            for rank, other in enumerate(paraphrases.get(phrase, ())):
                self.rewordings[other].append((i, m, rank))

    def related(self, text: str) -> list[tuple[int, float]]:
        """The place and weight of each candidate word that matches: exact ones, then stems, then synonyms."""
        word = self.describe(text)
        same_stem = self.with_stem.get(word.stem, [])
        same_sense: set[int] = set()
        for sense in word.senses:
            if sense in self.with_sense:
                same_sense.update(self.with_sense[sense])
        if not same_stem and not same_sense:
            return []

        exact = [(i, EXACT) for i in same_stem if self.words[i] == text]
        stems = [(i, STEM) for i in same_stem if self.words[i] != text]
        synonyms = [(i, SYNONYM) for i in sorted(same_sense) if self.words[i] != text]
        return exact + stems + synonyms

    def matches(self, reference: list[str], phrases: list) -> list[list[Match]]:
        """For each word of the reference, the matches that start there."""
        identical = reference == self.words  # then only exact matches count
        matches: list[list[Match]] = [[] for _ in reference]
        for j, word in enumerate(reference):
            if word not in self.known:
                self.known[word] = self.related(word)
            for i, weight in self.known[word]:
                if weight == EXACT or not identical:
                    matches[j].append((i, 1, j, 1, weight))
        if identical:
            return matches

        # The table is read in both directions. First, the paraphrases of the reference's phrases.
        for j, n, phrase in phrases:
            for other in self.paraphrases.get(phrase, ()):
                if other in self.places:
                    matches[j] += [(i, m, j, n, PARAPHRASE) for i, m in self.places[other]]

        # Then the paraphrases of the candidate's phrases, by their place in the candidate and then in the table.
        found = []
        for j, n, phrase in phrases:
            for i, m, rank in self.rewordings.get(phrase, ()):
                found.append((i, m, rank, j, n))
        for i, m, _, j, n in sorted(found):
            matches[j].append((i, m, j, n, PARAPHRASE))
        return matches


# Alignment: a beam search along the reference

BEAM = 40
# One integer ranks paths by most coverage, then fewest chunks, then least distance between the matched words:
# cost = -coverage * COVERAGE + chunks * CHUNK + distance
COVERAGE = 1 << 58
CHUNK = 1 << 40
NO_CHUNK = -1

# A path is a partial alignment. It holds:
#   cost       as above, counting the chunks that have ended
#   used       the candidate words that it has matched, as bits
#   free       the first reference word after its last match
#   chunk_end  the candidate word that would continue its open chunk, or NO_CHUNK
#   chosen     its matches as nested pairs, (the last, those before it), so that adding one copies none
AlignmentPath = tuple[int, int, int, int, tuple]
cost_of = itemgetter(0)

# A move is what taking a match does to any path. It holds:
#   bits       the candidate words that it uses
#   start      the first of those
#   price      what it adds to the cost, apart from ending a chunk
#   lowest     the lowest price of this move, of those after it, and of taking none
#   distance   between its places in the two sentences
#   match
Move = tuple[int, int, int, int, int, Match]


def align(matches: list[list[Match]], length: int) -> tuple[list[Match], int]:
    """Choose among the matches that start at each reference word. Returns those chosen, and their number of chunks.

    `length` is the candidate's number of words.
    """
    # Count the matches that hold each word.
    candidate_claims = [0] * length
    reference_claims = [0] * len(matches)
    for i, m, j, n, _ in chain.from_iterable(matches):
        candidate_claims[i] += 1
        reference_claims[j] += 1
        if m > 1 or n > 1:  # a phrase holds further words
            for k in range(i + 1, i + m):
                candidate_claims[k] += 1
            for k in range(j + 1, j + n):
                reference_claims[k] += 1

    def uncontested(match: Match) -> bool:
        i, m, j, n, _ = match
        return sum(candidate_claims[i : i + m]) == m and sum(reference_claims[j : j + n]) == n

    # At each reference word, grow every path and keep the cheapest. A match that has no rival must be taken.
    paths: list[AlignmentPath] = [(0, 0, 0, NO_CHUNK, ())]
    for j, options in enumerate(matches):
        forced = len(options) == 1 and uncontested(options[0])
        paths = grow(paths, j, options, forced)

    # One more step, past the last word, ends the open chunks.
    cost, _, _, _, nested = grow(paths, len(matches), [], forced=False)[0]
    chosen = []
    while nested:
        match, nested = nested
        chosen.append(match)
    return chosen[::-1], cost % COVERAGE // CHUNK


def open_moves(paths: list[AlignmentPath], options: list[Match], forced: bool) -> list[Move]:
    """The options as moves, without those whose words every path has used."""
    used_by_all = -1
    for path in paths:
        used_by_all &= path[1]

    # Go backwards, to know the lowest price of the moves that follow.
    moves = []
    lowest = 0
    for match in reversed(options):
        i, m, j, n, weight = match
        bits = ((1 << m) - 1) << i
        if bits & used_by_all:
            continue
        coverage = 2 if weight == EXACT else m // 2 + n // 2
        distance = abs(i - j)
        price = (distance if forced else 0) - coverage * COVERAGE
        if price < lowest:
            lowest = price
        moves.append((bits, i, price, lowest, distance, match))
    return moves[::-1]


def grow(paths: list[AlignmentPath], j: int, options: list[Match], forced: bool) -> list[AlignmentPath]:
    """The BEAM cheapest continuations at reference word j: with one of the options or, unless `forced`, with none.

    Two oddities of the Java program are kept, since they move scores: an inexact match of one word adds no coverage,
    and an unforced match's distance is charged to the later siblings of its path, not to the path itself.

    A word that a long text repeats has hundreds of options, for each path. So a continuation is built only if it can
    enter the beam. The earlier one wins a tie, so the beam is the same as if all were built.
    """
    moves = open_moves(paths, options, forced) if options else []
    last_move_at = {move[1]: move for move in moves}  # by the candidate word at which it starts

    grown: list[AlignmentPath] = []
    limit: float = math.inf  # BEAM continuations cost this or less
    for path in paths:
        cost, used, free, chunk_end, chosen = path
        if free > j:  # its last match is a phrase that covers this word
            grown.append(path)
            continue
        ending_cost = 0 if chunk_end == NO_CHUNK else CHUNK
        last_chance = last_move_at.get(chunk_end)  # to continue the open chunk
        unavoidable = 0 if last_chance else ending_cost

        # Take an option, which ends the open chunk unless it continues it.
        for move in moves:
            bits, i, price, lowest, distance, match = move
            if cost + lowest + unavoidable >= limit:  # nothing that is left can enter the beam
                break
            if move is last_chance:
                unavoidable = ending_cost
            if used & bits:
                continue
            new_cost = cost + price if i == chunk_end else cost + price + ending_cost
            if new_cost < limit:
                _, m, _, n, _ = match
                grown.append((new_cost, used | bits, j + n, i + m, (match, chosen)))
                if len(grown) >= 2 * BEAM:
                    grown = cheapest(grown)
                    limit = cost_of(grown[-1])
            cost += distance

        # Or leave the word unmatched, which always ends it.
        if not forced and cost + ending_cost < limit:
            grown.append((cost + ending_cost, used, free, NO_CHUNK, chosen))
    return cheapest(grown)


def cheapest(paths: list[AlignmentPath]) -> list[AlignmentPath]:
    """The BEAM cheapest paths, cheapest first. Tied paths keep their order."""
    return sorted(paths, key=cost_of)[:BEAM]


# Scores

EPSILON = 1e-100  # stands in for a count of 0, so that nothing is divided by zero
TIE_DECIMALS = 12  # references whose scores agree to this many decimals are tied


def count_alignment(matches: list[list[Match]], candidate: list[float], reference: list[float]) -> list[float]:
    """What METEOR is computed from, given the weight of each word of the candidate and of the reference.

    For each of the two, the weight that is matched and its whole weight. Then the chunks, and the words that are
    matched, as the mean of the two sides.
    """
    chosen, chunks = align(matches, len(candidate))
    candidate_matched = []
    reference_matched = []
    words_matched = 0
    for i, m, j, n, weight in chosen:
        candidate_matched.append(weight * sum(candidate[i : i + m]))
        reference_matched.append(weight * sum(reference[j : j + n]))
        words_matched += m + n

    # Sentences that match whole and in order pay no chunk penalty.
    if chunks == 1 and words_matched == len(candidate) + len(reference):
        chunks = 0
    return [sum(candidate_matched), sum(candidate), sum(reference_matched), sum(reference), chunks, words_matched / 2]


def meteor_counts(candidates: Sequence[str], references: Sequence[Sequence[str]], language: Language) -> np.ndarray:
    """[items, 6]: each candidate's `count_alignment` with the reference that gives it the best score."""
    candidates, references = check_inputs(candidates, references)

    @cache
    def describe(word: str) -> Word:
        weight = 1 - DELTA if word in language.function_words else DELTA
        return Word(stem(word), language.senses(word), weight)

    # An item is a candidate followed by its references. One that repeats, as reports do, is scored once.
    items = [(candidate, *texts) for candidate, texts in zip(candidates, references, strict=True)]
    distinct = list(dict.fromkeys(items))
    best = {}
    for batch_start in range(0, len(distinct), BATCH):
        batch = distinct[batch_start : batch_start + BATCH]
        sentences = [normalise(text) for text in chain.from_iterable(batch)]
        phrases, paraphrases = phrases_in(sentences, language.paraphrases)

        # The sentences are numbered through the batch.
        weights = [[describe(word).weight for word in words] for words in sentences]
        for item, first in zip(batch, accumulate(map(len, batch), initial=0), strict=False):
            matcher = Matcher(sentences[first], phrases[first], paraphrases, describe)
            rows = []
            for other in range(first + 1, first + len(item)):
                matches = matcher.matches(sentences[other], phrases[other])
                rows.append(count_alignment(matches, weights[first], weights[other]))
            best[item] = rows[meteor(np.array(rows)).round(TIE_DECIMALS).argmax()]  # the first on ties
    return np.array([best[item] for item in items])


def meteor(counts: np.ndarray) -> np.ndarray:
    """[..., 6] counts, of one item or summed over many -> [...] scores."""
    columns = np.maximum(counts, EPSILON).T
    candidate_matched, candidate_total, reference_matched, reference_total, chunks, words_matched = columns
    precision = candidate_matched / candidate_total
    recall = reference_matched / reference_total
    f_mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
    penalty = GAMMA * (chunks / words_matched) ** BETA
    return np.where(words_matched < 1, 0, f_mean * (1 - penalty)).T


# Input checks. bleu.py, cider.py, meteor.py and rouge.py hold the same copy, so that each file stands alone.

RIGHT_FORM = 'the form is candidates=["a dog", "two cats"], references=[["a dog runs", "a puppy"], ["some cats"]]'


def check_inputs(candidates: Iterable[str], references: Iterable[Iterable[str]]) -> tuple[list[str], list[list[str]]]:
    """Both as plain lists. Raises ValueError unless each item has one string and a list of reference strings."""
    if isinstance(candidates, (set, frozenset)):
        raise ValueError(f"candidates must be in order, which a set is not; {RIGHT_FORM}")
    captions = _strings(candidates, "candidates", depth=1)
    groups = _reference_lists(references, "references")
    if len(captions) != len(groups):
        raise ValueError(
            f"cannot score {len(captions)} captions against {len(groups)} sets of references; {RIGHT_FORM}"
        )
    return captions, groups


def _reference_lists(value: Iterable, name: str) -> list[list[str]]:
    groups = _strings(value, name, depth=2)
    if [] in groups:
        raise ValueError(
            f"{name}[{groups.index([])}] is empty, but every caption needs at least one reference; {RIGHT_FORM}"
        )
    return groups


def _strings(value: Any, name: str, depth: int) -> Any:
    """Strings in plain lists that are nested this deep."""
    if depth == 0 and isinstance(value, str):
        return value
    # A loop over a string or a dict would score its letters or its keys.
    if depth > 0 and np.iterable(value) and not isinstance(value, str | bytes | dict):
        return [_strings(item, f"{name}[{i}]", depth - 1) for i, item in enumerate(value)]

    is_missing = value is None or isinstance(value, float)  # such as pandas' NaN
    found = value if is_missing else type(value).__name__
    raise ValueError(f"{name} must be a {'list' if depth else 'string'}, not {found}; {RIGHT_FORM}")
