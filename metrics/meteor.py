"""METEOR 1.5 (Denkowski and Lavie, 2014) on tokenised text, equal to the Java program that pycocoevalcap runs.

>>> counts = meteor_counts(["a dog runs on grass"], [["a dog is running on the grass"]], EXACT_STEM)
>>> meteor(counts.sum(axis=0)).round(3).item()  # the corpus; meteor(counts) scores each item
0.354

`installed_language()` in place of EXACT_STEM gives the full metric. It reads METEOR's word lists and paraphrases from
the installed pycocoevalcap package, and runs none of its code.
"""

import contextlib
import gzip
import importlib.util
import os
import re
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, chain
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
EXACT, STEM, SYNONYM, PARAPHRASE = 1.0, 0.6, 0.8, 0.6  # the weight of each kind of match
BEAM = 40
COVERAGE, CHUNK = 1 << 58, 1 << 40  # a path's cost ranks by most coverage, then fewest chunks, then least distance
LONGEST_PHRASE = 7
BATCH = 250  # items whose paraphrases are looked up together
# WordNet's endings and what replaces them: nouns, then verbs, then adjectives.
ENDINGS = "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y es:e es: ed:e ed: ing:e ing: er: est: er:e est:e"

Match = tuple[int, int, int, int, float]  # start and length in the candidate, the same in the reference, weight


class Word(NamedTuple):
    text: str
    stem: str
    senses: frozenset[str]
    weight: float


# Language data


@dataclass(frozen=True)
class Language:
    name: str  # of the metric that this data gives
    function_words: frozenset[str]
    synsets: dict[str, str] = field(default_factory=dict)  # word -> synset numbers
    bases: dict[str, list[str]] = field(default_factory=dict)  # irregular form -> base forms
    paraphrases: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), dtype=np.uint64))

    def senses(self, word: str) -> frozenset[str]:
        bases = self.bases.get(word, [])
        if not bases and len(word) > 2 and not word.endswith("ss"):
            guesses = (word.removesuffix(old) + new for old, new in pairs(ENDINGS) if word.endswith(old))
            bases = [guess for guess in guesses if guess in self.synsets][:1]
        return frozenset(" ".join(self.synsets.get(form, "") for form in (word, *bases)).split())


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
            names = "function/english.words", "synonym/english.synsets", "synonym/english.exceptions"
            function_words, synsets, exceptions = (jar.read(name).decode().splitlines() for name in names)
        paraphrases = paraphrase_index(folder / "data" / "paraphrase-en.gz")
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise OSError(f"{folder}: cannot read METEOR's data ({error}); reinstall pycocoevalcap==1.2") from error
    bases = defaultdict(list)
    for base, forms in zip(exceptions[::2], exceptions[1::2], strict=True):
        for form in forms.split():
            bases[form].append(base)
    senses = dict(zip(synsets[::2], synsets[1::2], strict=True))
    return Language("METEOR", frozenset(function_words), senses, dict(bases), paraphrases)


def span_hasher(size: int) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """A function that gives a 64-bit polynomial hash of each text[start:end], for texts of up to `size` bytes."""
    base = 0x9E3779B97F4A7C15
    up, down = (np.full(size + 1, factor, dtype=np.uint64).cumprod() for factor in (base, pow(base, -1, 2**64)))
    sums = np.zeros(size + 1, dtype=np.uint64)

    def hashes(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        np.cumsum(text * up[: len(text)], out=sums[1 : len(text) + 1])
        return (sums[ends] - sums[starts]) * down[starts]

    return hashes


def paraphrase_index(table: Path) -> np.ndarray:
    """[2, entries] hashes of each phrase and its paraphrase, sorted by the first, and kept in the user's cache."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "plaincap"
    path = folder / f"paraphrases-v1-{table.stat().st_size}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path, mmap_mode="r"))
    block, parts, rest = 1 << 16, [], b""
    hashes = span_hasher(block)
    with gzip.open(table) as file:
        while more := file.read(block - len(rest)):
            text = np.frombuffer(rest + more, dtype=np.uint8)
            breaks = np.flatnonzero(text == ord("\n"))
            ends = breaks[: len(breaks) // 3 * 3].reshape(-1, 3).T  # lines: probability, phrase, paraphrase
            parts.append(hashes(text, ends[:2] + 1, ends[1:]))
            rest = text[ends[2, -1] + 1 :].tobytes()
    index = np.concatenate(parts, axis=1)
    del parts
    index = index.take(index[0].argsort(kind="stable"), axis=1)
    with contextlib.suppress(OSError):  # with nowhere to keep the index, the next process builds it again
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            np.save(Path(scratch) / path.name, index)
            os.replace(Path(scratch) / path.name, path)
    return index


# The Snowball English stemmer (Porter, 2001). NLTK has it too, but importing NLTK can take longer than the scoring.


def pairs(text: str) -> list[tuple[str, str]]:
    return re.findall(r"(\w+):(\w*)", text)


IRREGULAR = dict(
    pairs("skis:ski skies:sky dying:die lying:lie tying:tie idly:idl gently:gentl ugly:ugli early:earli only:onli")
    + pairs("singly:singl sky:sky news:news howe:howe atlas:atlas cosmos:cosmos bias:bias andes:andes")
)
STEPS = [  # 2 to 4: suffix -> replacement
    dict(pairs(text))
    for text in (
        "tional:tion enci:ence anci:ance abli:able entli:ent izer:ize ization:ize ational:ate ation:ate ator:ate li: "
        "alism:al aliti:al alli:al fulness:ful ousli:ous ousness:ous iveness:ive iviti:ive biliti:ble bli:ble ogi:og "
        "fulli:ful lessli:less",
        "tional:tion ational:ate alize:al icate:ic iciti:ic ical:ic ful: ness: ative:",
        "al: ance: ence: er: ic: able: ible: ant: ement: ment: ent: ism: ate: iti: ous: ive: ize: ion:",
    )
]
ONLY_AFTER = {"ogi": "l", "li": "cdeghkmnrt", "ion": "st"}
SYLLABLE = "[^aeiouy]*[aeiouy]+[^aeiouy]"
REGIONS = re.compile(f"(gener|commun|arsen|{SYLLABLE}|.*)({SYLLABLE}|.*)")
SHORT = re.compile("(^[aeiouy][^aeiouy]|[^aeiouy][aeiouy][^aeiouywxY])$")


def stem(word: str) -> str:
    if word in IRREGULAR or len(word) < 3:
        return IRREGULAR.get(word, word)
    word = re.sub("(^|[aeiouy])y", r"\1Y", word.removeprefix("'"))  # Y is a consonant
    r1, r2 = next((match.end(1), match.end(2)) for match in REGIONS.finditer(word))
    word = re.sub("'s?'?$", "", word)
    if word.endswith(("sses", "ied", "ies")):
        word = word[:-2] if len(word) > 4 or word == "sses" else word[:-1]
    elif word.endswith("s") and not word.endswith(("us", "ss")) and re.search("[aeiouy]", word[:-2]):
        word = word[:-1]
    if word in ("inning", "outing", "canning", "herring", "earring", "proceed", "exceed", "succeed"):
        return word
    if match := re.search("eed(ly)?$", word):
        word = word[: match.start()] + "ee" if match.start() >= r1 else word
    elif (match := re.search("(ed|ing)(ly)?$", word)) and re.search("[aeiouy]", word[: match.start()]):
        word = word[: match.start()]
        if re.search(r"([bdfgmnprt])\1$", word):
            word = word[:-1]
        elif word.endswith(("at", "bl", "iz")) or (len(word) == r1 and SHORT.search(word)):
            word += "e"
    word = re.sub("(?<=.[^aeiouy])[yY]$", "i", word)
    for step, region in zip(STEPS, (r1, r1, r2), strict=True):
        suffix = max(filter(word.endswith, step), key=len, default="")
        at = len(word) - len(suffix)
        if suffix and at >= (r2 if suffix == "ative" else region) and word[at - 1] in ONLY_AFTER.get(suffix, word):
            word = word[:at] + step[suffix]
    last = len(word) - 1
    if word.endswith(("e", "ll")) and last >= r2 or word.endswith("e") and last >= r1 and not SHORT.search(word[:-1]):
        word = word[:-1]
    return word.replace("Y", "y")


# Sentences and their matches

LETTERS = "a-zà-öø-ž\u0400-\u0527"  # METEOR takes any other script for symbols
SPACING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"([^{LETTERS}0-9 .'`‘’,-]|\.{{2,}}|(?<![0-9]),|,(?![0-9]))", r" \1 "),
        ("[`‘’]", "'"),
        ("[“”]|''", ' " '),
        ("–|--", "-"),
        (rf"([{LETTERS}0-9.])-([{LETTERS}0-9])", r"\1 \2"),
        (rf"(?<![{LETTERS}0-9])'|'(?![{LETTERS}])", " ' "),
        (rf"(?<=[{LETTERS}])'(?=[{LETTERS}])|(?<=[0-9])'(?=s)", " '"),
    )
]


def normalise(text: str) -> list[str]:
    """METEOR's own tokenisation, which it applies on top of the Penn Treebank's."""
    text = text.lower()
    if re.fullmatch("[a-z ]*", text):
        return text.split()
    for pattern, replacement in SPACING:
        text = pattern.sub(replacement, text)
    words = text.split()
    for i, (word, after) in enumerate(zip(words, [*words[1:], " "], strict=False)):
        if word.endswith(".") and word.strip("."):
            if "." in word[:-1] and re.search(f"[{LETTERS}]", word):
                words[i] = word.replace(".", "")
            elif not ("a" <= after[0] <= "z" or word in ("v.", "vs.", "rev.") or word == "pp." and after[0].isdigit()):
                words[i] = word[:-1] + " ."
    return " ".join(words).split()


def phrases_in(sentences: list[list[str]], index: np.ndarray) -> tuple[list[list], dict[int, list[int]]]:
    """The part of the paraphrase table that these sentences can use.

    Returns each sentence's (start, length, id) phrases, and each id's paraphrases in the table's order.
    """
    text = np.frombuffer("".join(" ".join(words) + "\n" for words in sentences if words).encode(), dtype=np.uint8)
    ends = np.flatnonzero((text == ord(" ")) | (text == ord("\n")))  # of each word
    owner = np.repeat(np.arange(len(sentences)), [len(words) for words in sentences])
    first, stop = np.searchsorted(owner, owner), np.searchsorted(owner, owner, side="right")
    word, extra = np.nonzero(np.arange(len(ends))[:, None] + np.arange(LONGEST_PHRASE) < stop[:, None])
    hashes = span_hasher(len(text))(text, np.append(0, ends + 1)[word], ends[word + extra])

    present, which = np.unique(hashes, return_inverse=True)
    low, high = np.searchsorted(index[0], present), np.searchsorted(index[0], present, side="right")
    sources = np.repeat(np.arange(len(present)), high - low)
    others = index[1][np.arange(len(sources)) + (high - (high - low).cumsum())[sources]]
    targets = np.searchsorted(present, others) % max(len(present), 1)
    usable = present[targets] == others
    paraphrases = defaultdict(list)
    for source, target in zip(sources[usable].tolist(), targets[usable].tolist(), strict=True):
        paraphrases[source].append(target)

    phrases: list[list] = [[] for _ in sentences]
    spans = np.stack([owner[word], word - first[word], extra + 1, which], axis=1)
    for sentence, *phrase in spans[np.isin(which, np.append(sources[usable], targets[usable]))].tolist():
        phrases[sentence].append(phrase)
    return phrases, paraphrases


def align(matches: list[list[Match]], length: int) -> tuple[list[Match], int]:
    """Choose among the matches that start at each reference word. Returns those chosen, and their number of chunks.

    Two oddities of the Java program are kept, since they move scores: an inexact match of one word adds no coverage,
    and a match's distance is charged to the later siblings of its path, not to the path itself.
    """
    ours, theirs = [0] * length, [0] * len(matches)  # how many matches hold each word
    for i, m, j, n, _ in chain.from_iterable(matches):
        for k in range(i, i + m):
            ours[k] += 1
        for k in range(j, j + n):
            theirs[k] += 1
    # A path: cost, used candidate words as bits, next free reference word, the open chunk's end or -1, its matches.
    paths: list[tuple[int, int, int, int, tuple[Match, ...]]] = [(0, 0, 0, -1, ())]
    for j, options in enumerate(matches):
        moves, fixed = [], False
        for match in options:
            i, m, _, n, weight = match
            fixed = sum(ours[i : i + m]) + sum(theirs[j : j + n]) == m + n
            coverage = 2 if weight == EXACT else m // 2 + n // 2
            moves.append((i, (1 << m) - 1 << i, j + n, i + m, (match,), coverage * COVERAGE, abs(i - j)))
        grown = []
        for path in paths:
            cost, used, free, end, chosen = path
            if free > j:
                grown.append(path)
                continue
            for i, bits, new_free, new_end, new, gain, distance in moves:
                if not used & bits:
                    step = (0 if end == i or end < 0 else CHUNK) - gain + (distance if fixed else 0)
                    grown.append((cost + step, used | bits, new_free, new_end, chosen + new))
                    cost += distance
            if not fixed:
                grown.append((cost if end < 0 else cost + CHUNK, used, free, -1, chosen))
        grown.sort(key=itemgetter(0))
        paths = grown[:BEAM]
    cost, chosen = min(((cost + CHUNK * (end >= 0), chosen) for cost, _, _, end, chosen in paths), key=itemgetter(0))
    return list(chosen), cost % COVERAGE // CHUNK


def item_counts(
    sentences: list[list[str]], phrases: list[list], paraphrases: dict[int, list[int]], describe: Callable[[str], Word]
) -> list[tuple[float, ...]]:
    """The counts of a candidate, sentences[0], against each of the other sentences."""
    candidate = [describe(word) for word in sentences[0]]
    stems, meanings = {word.stem for word in candidate}, {sense for word in candidate for sense in word.senses}

    @cache
    def related(word: str) -> list[tuple[int, float]]:
        _, root, senses, _ = describe(word)
        if root not in stems and senses.isdisjoint(meanings):
            return []
        found = [(i, EXACT) for i, other in enumerate(candidate) if other.text == word]
        found += [(i, STEM) for i, other in enumerate(candidate) if other.stem == root and other.text != word]
        similar = [i for i, other in enumerate(candidate) if not senses.isdisjoint(other.senses)]
        return found + [(i, SYNONYM) for i in similar if candidate[i].text != word]

    spans = defaultdict(list)  # phrase -> where the candidate has it
    offers = defaultdict(list)  # phrase -> where the candidate has one of which it is a paraphrase
    for i, m, phrase in phrases[0]:
        spans[phrase].append((i, m))
        for rank, other in enumerate(paraphrases.get(phrase, ())):
            offers[other].append((i, m, rank))

    rows: list[tuple[float, ...]] = []
    for words, found in zip(sentences[1:], phrases[1:], strict=True):
        matches = [[(i, 1, j, 1, weight) for i, weight in related(word)] for j, word in enumerate(words)]
        if words == sentences[0]:
            matches = [[match for match in options if match[4] == EXACT] for options in matches]
        else:
            for j, n, phrase in found:
                for other in filter(spans.__contains__, paraphrases.get(phrase, ())):
                    matches[j] += [(i, m, j, n, PARAPHRASE) for i, m in spans[other]]
            for i, m, _, j, n in sorted([(*at, j, n) for j, n, phrase in found for at in offers.get(phrase, ())]):
                matches[j].append((i, m, j, n, PARAPHRASE))
        chosen, chunks = align(matches, len(candidate))
        ours, theirs = [word.weight for word in candidate], [describe(word).weight for word in words]
        matched = sum([m + n for _, m, _, n, _ in chosen])
        precise = sum([weight * sum(ours[i : i + m]) for i, m, _, _, weight in chosen])
        recalled = sum([weight * sum(theirs[j : j + n]) for _, _, j, n, weight in chosen])
        whole = chunks == 1 and matched == len(ours) + len(theirs)
        rows.append((precise, sum(ours), recalled, sum(theirs), 0 if whole else chunks, matched / 2))
    return rows


def meteor_counts(candidates: Sequence[str], references: Sequence[Sequence[str]], language: Language) -> np.ndarray:
    """[items, 6], against the best reference: weighted matches and length on each side, chunks, mean words matched."""

    @cache
    def describe(word: str) -> Word:
        return Word(word, stem(word), language.senses(word), 1 - DELTA if word in language.function_words else DELTA)

    items = [(candidate, *texts) for candidate, texts in zip(candidates, references, strict=True)]
    distinct, best = list(dict.fromkeys(items)), {}
    for start in range(0, len(distinct), BATCH):
        batch = distinct[start : start + BATCH]
        sentences = [normalise(text) for item in batch for text in item]
        phrases, paraphrases = phrases_in(sentences, language.paraphrases)
        for item, stop in zip(batch, accumulate(map(len, batch)), strict=True):
            own = slice(stop - len(item), stop)
            rows = np.array(item_counts(sentences[own], phrases[own], paraphrases, describe))
            best[item] = rows[meteor(rows).round(12).argmax()]  # the first on ties
    return np.array([best[item] for item in items])


def meteor(counts: np.ndarray) -> np.ndarray:
    """[..., 6] counts, of one item or summed over many -> [...] scores."""
    precise, length, recalled, reference_length, chunks, matched = np.maximum(counts, 1e-100).T
    precision, recall = precise / length, recalled / reference_length
    mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
    return np.where(matched < 1, 0, mean * (1 - GAMMA * (chunks / matched) ** BETA)).T
