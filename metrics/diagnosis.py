"""The diagnosis classifier: which subtype a caption states. N-gram scores barely notice a reversed grade.

Its `rule` is learnt from the training captions and their subtypes, and has two steps:

1. A mention is a place where a subtype's name stands. One that is not denied is accepted if its score is over 0, and
   the last is the caption's conclusion. The training table changes the scores by the words around a mention, and so
   teaches its own ways to deny a diagnosis or to rank two, in any language.
2. Without a mention, a linear classifier weighs the caption's terms: words, or pairs of words, that tell one subtype
   from the others, such as "ductal" or "renal cell". Only a few are kept for each subtype: with more, it learns each
   hospital's template in place of the diagnosis.
"""

import re
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple, TypedDict

import numpy as np

# A text's words, each marked by whether the text denies it, as in "no evidence of adenocarcinoma". The cues are a
# prior, for where the training table has no denials to learn from. They hold no medical word.

CJK = r"\u3040-\u9fff"  # Japanese and Chinese characters
WORD = re.compile(rf"[^\W_{CJK}]+|[+{CJK}]")  # a plus is a word, so that HER2+ differs from HER2-

SENTENCE_END = re.compile(r"[.;!?](?:\s+|$)|[。；！？]|\n\s*\n")
# A cue that denies what follows it: "negative for A", "no A, B or C is seen".
CUE_BEFORE = (
    r"\b(?:no|not|without|neither|nor|never|cannot|negative for|free (?:of|from)|absence of|rather than|instead of"
    r"|insufficient for|lack of|fail(?:s|ed)? to|against|history of|rules? out|ruling out|excludes?"
    r"|kein\w*|ohne|sans|pas d[e'’]|senza|sin evidencia|sem evidência)\b|n['’]t\b|未见|未見|未发现"
)
TURN = r"\b(?:but|however|although|except|only|just|which|whereas|is|are|was|were)\b"  # a denial ends here,
CLAUSE = rf"(?:(?!{TURN})[^,:()，、：（）])*+"  # or at a comma, a colon or a bracket,
LIST = rf"(?:(?:{CLAUSE}[,、]){{1,8}}?(?=[^,，]*?(?:\bn?or\b|[或及])))?"  # unless the commas are those of "A, B or C"
DENIED_AFTER_CUE = re.compile(rf"(?:{CUE_BEFORE})(?P<denied>{LIST}{CLAUSE})")
DENIED_AFTER_NON = re.compile(r"\bnon[- ](?P<denied>\w+)")  # one word only
# A cue that denies what comes before it, back to the start of the clause: "A is not seen", "A: absent".
CUE_AFTER = re.compile(
    r"\b(?:not|never|cannot|no longer) (?:be |been )?(?:\w+ly )?"
    r"(?:seen|identified|present|found|observed|detected|noted|evident|demonstrated|confirmed|suspected)\b"
    r"|\b(?:absent|excluded|ruled out|unlikely)\b(?! *\w)"
    r"|\b(?:is|are|was|were|been) (?:absent|excluded|ruled out|unlikely)\b"
    r"|(?::| -) *(?:no|none|negative)\b(?! *\w)"
    r"|認め(?:られ)?(?:ない|ず|ません)|見られない|なし"
)
CLAUSE_START = re.compile(r"[,(，、（]|(?::| -)(?= *\w)|\b(?:but|however|although|with|and|which)\b")
LONGEST_CLAUSE = 120  # characters


def majority(counts: Counter[str]) -> str:
    """The commonest key, and the first in the alphabet on ties."""
    return min(counts, key=lambda key: (-counts[key], key))


def words_of(text: str) -> list[str]:
    """The words, without case, hyphens or stops, which a model may omit. Chinese and Japanese go by character."""
    return WORD.findall(text.casefold())


class Word(NamedTuple):
    """One of `words_of(text)`."""

    text: str
    sentence: int  # the number of the sentence that it is in
    denied: bool


def joined(words: Sequence[Word]) -> str:
    """The words as one string."""
    return " ".join([word.text for word in words])


def denied_places(sentence: str) -> set[int]:
    """The places of the characters that the cues deny, in a sentence in lower case."""
    places: set[int] = set()
    for pattern in (DENIED_AFTER_CUE, DENIED_AFTER_NON):
        for match in pattern.finditer(sentence):
            places.update(range(*match.span("denied")))

    for cue in CUE_AFTER.finditer(sentence):
        reach = max(0, cue.start() - LONGEST_CLAUSE)
        starts = [match.end() for match in CLAUSE_START.finditer(sentence, reach, cue.start())]
        places.update(range(max(starts, default=reach), cue.start()))
    return places


def parse(text: str) -> list[Word]:
    """The text's words, in order."""
    words = []
    for number, written in enumerate(SENTENCE_END.split(text.casefold())):
        sentence = " ".join(written.split())
        denied = denied_places(sentence)
        for match in WORD.finditer(sentence):
            word = sys.intern(match[0])  # a table's millions of words then share their strings
            words.append(Word(word, number, match.start() in denied))
    return words


# What both steps learn with

MIN_PATIENTS = 5  # a rule keeps no word or phrase that fewer patients' captions use
STEPS = 200  # of gradient descent
DECIMALS = 3  # of a stored weight


class LabelledText(NamedTuple):
    """A training caption."""

    words: list[Word]
    phrases: frozenset[str]  # phrases_of(words)
    closing: str  # the words of its last sentence
    subtype: str
    patient: int  # patients are numbered from 0


def phrases_of(words: list[Word]) -> frozenset[str]:
    """The words, and the pairs of neighbours in a sentence. A denied word has a minus in front."""
    texts = [f"-{word.text}" if word.denied else word.text for word in words]
    pairs = [f"{texts[i - 1]} {texts[i]}" for i in range(1, len(words)) if words[i - 1].sentence == words[i].sentence]
    return frozenset(sys.intern(phrase) for phrase in texts + pairs)


def labelled_texts(
    captions: Sequence[str], subtypes: Sequence[str], patients: Sequence[str | None] | None
) -> list[LabelledText]:
    """The rows of a table, in an order and with patient numbers that do not depend on the table's order."""
    if patients is None:
        patients = [None] * len(captions)
    if not len(captions) == len(subtypes) == len(patients):
        counts = f"{len(captions)} captions, {len(subtypes)} subtypes and {len(patients)} patients"
        raise ValueError(f"learn_rule got {counts}; give one of each for every row")

    # A caption that repeats is parsed once.
    words = {caption: parse(caption) for caption in set(captions)}
    phrases = {caption: phrases_of(words[caption]) for caption in words}

    # In the order of the subtypes, so that folds by patient number each get their share of a subtype.
    ids = ["" if patient is None else str(patient) for patient in patients]
    numbers: dict[str | int, int] = {}
    examples = []
    for row, (subtype, caption, patient) in enumerate(sorted(zip(subtypes, captions, ids, strict=True))):
        number = numbers.setdefault(patient or row, len(numbers))
        closing = joined([word for word in words[caption] if word.sentence == words[caption][-1].sentence])
        examples.append(LabelledText(words[caption], phrases[caption], closing, str(subtype), number))
    return examples


def may_be_kept(uses: Iterable[tuple[int, Iterable[str]]]) -> set[str]:
    """Given pairs of a patient and phrases, the phrases that enough patients use. A digit may be an identifier's."""
    phrases_by_patient: dict[int, set[str]] = defaultdict(set)
    for patient, phrases in uses:
        phrases_by_patient[patient].update(phrases)

    patients = Counter(chain.from_iterable(phrases_by_patient.values()))
    shared = [phrase for phrase, count in patients.items() if count >= MIN_PATIENTS]
    return {phrase for phrase in shared if not any(map(str.isdigit, phrase))}


def indicators(rows: Sequence[Iterable[str]], columns: Sequence[str]) -> np.ndarray:
    """[rows, columns]: 1 where the row has the column's feature."""
    column_of = {feature: i for i, feature in enumerate(columns)}
    matrix = np.zeros((len(rows), len(columns)))
    for i, features in enumerate(rows):
        matrix[i, [column_of[feature] for feature in column_of.keys() & features]] = 1
    return matrix


def fit_margins(x: np.ndarray, signs: np.ndarray, prior: np.ndarray | float, costs: np.ndarray) -> np.ndarray:
    """The weights of a linear support vector machine for each column of `signs`, whose scores are prior + x @ weights.

    They minimise sum(costs * max(0, 1 - signs * scores)²) + sum(weights²), so they stay 0 where the prior is right.
    `x` is [rows, features], `signs` is [rows, outputs] of ±1, and `costs` is [rows].
    """
    # No curvature exceeds the largest row sum of the Hessian, since x has no negative entry.
    curvature = 1 + (x.T @ (costs * x.sum(axis=1))).max(initial=0)
    momentum = (curvature**0.5 - 1) / (curvature**0.5 + 1)

    # Nesterov's accelerated gradient descent
    weights = np.zeros((x.shape[1], signs.shape[1]))
    ahead = weights
    for _ in range(STEPS):
        shortfall = np.maximum(0, 1 - signs * (prior + x @ ahead))
        gradient = ahead - x.T @ (costs[:, None] * signs * shortfall)
        previous = weights
        weights = ahead - gradient / curvature
        ahead = weights + momentum * (weights - previous)
    return weights.round(DECIMALS)


# Step 1: mentions of a subtype's name

LONGEST_CODE = 2  # characters. A label such as "A" or "1" is a name only if its captions use it.
LONGEST_ALIAS = 3  # words
CHECKSUMS = 2**20  # so few that countless sentences share each one

# In "A arising in B", B is only A's setting.
SETTING_CUES = {"in", "within", "from", "on", "arising", "background", "adjacent", "beside", "near", "overlying"}
CONCLUSION_SCORE = 1.0  # of the last mention that is not a setting
ASIDE_SCORE = 0.5  # of the others

WINDOW = 5  # the words on each side of a mention that count
MAX_CONTEXT_WORDS = 500  # the commonest
MENTION_COST = 0.3  # of a misread mention, against the size of the weights


class Names(TypedDict):
    """This step's part of a rule."""

    phrases: dict[str, str]  # a name's words, joined by spaces -> its subtype
    checksums: dict[str, str]  # of a sentence that serves as a name, but may not be kept -> its subtype
    weights: dict[str, float]  # a feature of a mention -> what it adds to the score


class Mention(NamedTuple):
    """words[start:stop] name the subtype."""

    start: int
    stop: int
    subtype: str


class Candidate(NamedTuple):
    """A mention, with what its score depends on."""

    mention: Mention
    prior: float
    context: set[str]  # features that hold a word of the caption
    standing: set[str]  # features that hold none: its subtype, its place, the other subtypes named

    def score(self, weights: dict[str, float]) -> float:
        """The features are sorted so that the sum rounds alike in every process."""
        return self.prior + sum(weights.get(feature, 0) for feature in sorted(self.context | self.standing))


def checksum(sentence: str) -> str:
    """A number by which to know the sentence again, and from which it cannot be rebuilt."""
    return str(zlib.crc32(sentence.encode()) % CHECKSUMS)


def find_names(names: Names, words: list[Word]) -> list[Mention]:
    """Every place where a name stands, denied or not."""
    found = []
    text = f" {joined(words)} "  # with a space on each side, only whole words match
    for phrase, subtype in names["phrases"].items():
        at = text.find(f" {phrase} ")
        while at >= 0:
            start = text.count(" ", 0, at)
            found.append(Mention(start, start + len(phrase.split()), subtype))
            at = text.find(f" {phrase} ", at + 1)

    if names["checksums"]:
        start = 0
        for _, group in groupby(words, key=lambda word: word.sentence):
            sentence = list(group)
            key = checksum(joined(sentence))
            if key in names["checksums"]:
                found.append(Mention(start, start + len(sentence), names["checksums"][key]))
            start += len(sentence)
    return found


def is_denied(mention: Mention, words: list[Word]) -> bool:
    """Whether a cue outside the name denies it. One inside is part of the name, as in "No tumour"."""
    name = words[mention.start : mention.stop]
    if not any(word.denied for word in name):
        return False
    spellings = (mention.subtype, joined(name))
    denied_by_itself = max(sum(word.denied for word in parse(spelling)) for spelling in spellings)
    return sum(word.denied for word in name) > denied_by_itself


def find_mentions(names: Names, words: list[Word]) -> list[Mention]:
    """The mentions that are neither denied nor part of a longer name, in order."""
    mentions = []
    covered = 0
    for mention in sorted(find_names(names, words), key=lambda mention: (mention.start, -mention.stop)):
        if mention.stop > covered and not is_denied(mention, words):
            mentions.append(mention)
        covered = max(covered, mention.stop)
    return mentions


def conclusion(mentions: list[Mention], words: list[Word]) -> Mention:
    """The last mention that is not the setting of an earlier one in its sentence."""
    last = mentions[0]
    for mention in mentions[1:]:
        same_sentence = words[last.start].sentence == words[mention.start].sentence
        between = {word.text for word in words[last.stop : mention.start]}
        if not (same_sentence and between & SETTING_CUES):
            last = mention
    return last


def candidates_of(names: Names, words: list[Word]) -> list[Candidate]:
    """The caption's mentions, ready to be scored."""
    mentions = find_mentions(names, words)
    if not mentions:
        return []
    concluding = conclusion(mentions, words)
    named = {mention.subtype for mention in mentions}

    candidates = []
    for mention in mentions:
        # Its context is the words near it in its sentence, marked by their side.
        start, stop, subtype = mention
        before = words[max(0, start - WINDOW) : start]
        after = words[stop : stop + WINDOW]
        context = {f"before:{word.text}" for word in before if word.sentence == words[start].sentence}
        context |= {f"after:{word.text}" for word in after if word.sentence == words[stop - 1].sentence}

        rivals = named - {subtype}
        standing = {f"subtype:{subtype}|rival:{rival}" for rival in rivals}

        # A name may be an everyday word, such as "normal". That does not count where it is a whole sentence.
        if context:
            standing.add(f"subtype:{subtype}")
        if rivals and mention == mentions[0]:
            standing.add("place:first")
        if rivals and mention == mentions[-1]:
            standing.add("place:last")
        prior = CONCLUSION_SCORE if mention == concluding else ASIDE_SCORE
        candidates.append(Candidate(mention, prior, context, standing))
    return candidates


def named_subtype(names: Names, words: list[Word]) -> str | None:
    """The subtype of the conclusion if that is accepted, or else of the last mention that is."""
    accepted = [candidate for candidate in candidates_of(names, words) if candidate.score(names["weights"]) > 0]
    if not accepted:
        return None
    best = max(accepted, key=lambda candidate: (candidate.prior, candidate.mention.start))
    return best.mention.subtype


def learn_weights(names: Names, examples: Sequence[LabelledText]) -> dict[str, float]:
    """The weights that lift the mentions of a caption's own subtype over 0, and sink the others."""
    candidates = []
    patients = []
    signs = []
    for example in examples:
        for candidate in candidates_of(names, example.words):
            candidates.append(candidate)
            patients.append(example.patient)
            signs.append(1 if candidate.mention.subtype == example.subtype else -1)
    if not candidates:
        return {}

    # The features are the commonest context words that may be kept, and all that hold no word.
    contexts = [candidate.context for candidate in candidates]
    kept = may_be_kept(zip(patients, contexts, strict=True))
    counts = Counter(feature for context in contexts for feature in context & kept)
    columns = sorted(counts, key=lambda feature: (-counts[feature], feature))[:MAX_CONTEXT_WORDS]
    columns += sorted({feature for candidate in candidates for feature in candidate.standing})

    x = indicators([candidate.context | candidate.standing for candidate in candidates], columns)
    priors = np.array([[candidate.prior] for candidate in candidates])
    weights = fit_margins(x, np.array(signs)[:, None], priors, costs=np.full(len(signs), MENTION_COST))
    return {feature: weight for feature, weight in zip(columns, weights[:, 0].tolist(), strict=True) if weight}


def learn_names(examples: Sequence[LabelledText], subtypes: Sequence[str]) -> Names:
    """What the captions call each subtype, and when a mention counts."""
    labels = {subtype: " ".join(words_of(subtype)) for subtype in subtypes}
    names = Names(phrases={}, checksums={}, weights={})
    sizes = Counter(example.subtype for example in examples)

    # Find the subtypes whose label is in fewer than half of their captions, as a code is.
    using = Counter(one.subtype for one in examples if f" {labels[one.subtype]} " in f" {joined(one.words)} ")
    unused = [subtype for subtype, size in sizes.items() if using[subtype] < size / 2]

    # For those, a sentence that ends at least half of their captions, and few of the others', is a name too.
    # It is kept as text only if it is short and many patients share it.
    kept = may_be_kept((example.patient, [example.closing]) for example in examples)
    everywhere = Counter(example.closing for example in examples)
    for subtype in unused:
        closings = Counter(example.closing for example in examples if example.subtype == subtype)
        alias = majority(closings)
        if not alias or closings[alias] < sizes[subtype] / 2 or closings[alias] <= everywhere[alias] / 2:
            continue
        if alias in kept and len(alias.split()) <= LONGEST_ALIAS:
            names["phrases"][alias] = subtype
        else:
            names["checksums"][checksum(alias)] = subtype

    # A label is a name. If two have the same words, the commoner subtype comes later and so keeps them.
    for subtype in sorted(subtypes, key=lambda subtype: (sizes[subtype], subtype)):
        is_code = subtype in unused and subtype.isascii() and len(subtype) <= LONGEST_CODE
        if labels[subtype] and not is_code:
            names["phrases"][labels[subtype]] = subtype

    names["weights"] = learn_weights(names, examples)
    return names


# Step 2: telling terms

TERMS_A_SUBTYPE = 15
SMOOTHING = 0.002  # added to the share of captions that use a term, which may be 0
NAMING_SHARE = 0.85  # of the captions. A table in which so many name their subtype has no terms but the names' words.
NAME_COST = 10.0  # of misreading a name, where a caption costs 1 on average
TERM_COST = 0.15  # of misreading a term on its own

PRIOR_SCORE = -1.0  # of every subtype, before any term is seen. Training aims at 1 for the right one.
MIN_SCORE = -0.6  # of the subtype that a caption states
MIN_LEAD = 0.02  # over the next subtype

KEY_SHARE = 0.95  # of a subtype's captions hold each of its keys
SHORTEST_KEY = 3  # letters


class Terms(TypedDict):
    """This step's part of a rule."""

    subtypes: list[str]
    weights: dict[str, list[float]]  # a term -> what it adds to each subtype's score
    keys: dict[str, list[str]]  # a subtype -> what a caption must affirm to state it, such as "carcinoma"


class TermRow(NamedTuple):
    """What the classifier is trained on."""

    phrases: frozenset[str]
    subtype: str
    cost: float  # of misreading it


def affirmed(words: list[Word]) -> str:
    """The text without its denied words."""
    return joined([word for word in words if not word.denied])


def best_subtype(terms: Terms, names: Names, words: list[Word]) -> str | None:
    """The subtype with the best score, if that is high enough and clear of the next."""
    found = sorted(terms["weights"].keys() & phrases_of(words))
    if not found:
        return None

    # A lone word that several names have, such as "carcinoma", does not choose between them.
    if len(found) == 1 and sum(found[0] in phrase.split() for phrase in names["phrases"]) > 1:
        return None

    scores = PRIOR_SCORE + np.sum([terms["weights"][term] for term in found], axis=0) / len(found) ** 0.5
    best = int(scores.argmax())
    runner_up = np.delete(scores, best).max(initial=PRIOR_SCORE)
    if scores[best] < MIN_SCORE or scores[best] - runner_up < MIN_LEAD:
        return None
    return terms["subtypes"][best]


def suggested_subtype(terms: Terms, names: Names, words: list[Word]) -> str | None:
    """The classifier's answer for a caption in which the first step accepts no mention."""
    subtype = best_subtype(terms, names, words)
    if subtype is None:
        return None
    text = affirmed(words)
    if not all(key in text for key in terms["keys"].get(subtype, [])):
        return None

    # The answer must not rest on the very mentions that the first step has rejected.
    rejected = [mention for mention in find_mentions(names, words) if mention.subtype == subtype]
    places = {i for mention in rejected for i in range(mention.start, mention.stop)}
    rest = [word for i, word in enumerate(words) if i not in places]
    if rejected and best_subtype(terms, names, rest) != subtype:
        return None
    return subtype


def telling_terms(examples: Sequence[LabelledText]) -> list[tuple[str, str]]:
    """Pairs of a term and its subtype: the phrases whose use differs most between its captions and the others'."""
    phrases = sorted(may_be_kept((example.patient, example.phrases) for example in examples))
    sizes = Counter(example.subtype for example in examples)
    if not phrases or len(sizes) < 2:
        return []

    # [subtypes, phrases]: the share of a subtype's captions that use a phrase, and the mean of the other subtypes'
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        counts[example.subtype].update(example.phrases)
    inside = np.array([[counts[subtype][phrase] / sizes[subtype] for phrase in phrases] for subtype in sizes])
    outside = (inside.sum(axis=0) - inside) / (len(sizes) - 1)

    # A term is both common in the subtype and rare outside it.
    merit = np.maximum(inside - outside, 0) * np.log((inside + SMOOTHING) / (outside + SMOOTHING))
    terms = []
    for subtype, row in zip(sizes, merit, strict=True):
        best = np.argsort(-row, kind="stable")[:TERMS_A_SUBTYPE]
        terms += [(phrases[i], subtype) for i in best if row[i] > 0]
    return terms


def usual_ending(word: str, texts: Sequence[str]) -> str | None:
    """The longest ending of the word that nearly all the texts hold, such as the "oma" of "glioma"."""
    for start in range(max(len(word) - SHORTEST_KEY, 0) + 1):
        if sum(word[start:] in text for text in texts) >= KEY_SHARE * len(texts):
            return word[start:]
    return None


def learn_keys(examples: Sequence[LabelledText], names: Names, names_only: bool) -> dict[str, list[str]]:
    """The parts of each subtype's name without which a caption is only a site or a description."""
    texts_of = defaultdict(list)
    for example in examples:
        texts_of[example.subtype].append(affirmed(example.words))

    keys = {}
    for phrase, subtype in names["phrases"].items():
        endings = [usual_ending(word, texts_of[subtype]) for word in phrase.split()]
        usual = [ending for ending in endings if ending]
        if not usual:
            continue

        # The ending that most names share is the diagnosis and not the organ: "carcinoma". On ties it is the last.
        shared_by = {ending: sum(ending in other for other in names["phrases"]) for ending in usual}
        keys[subtype] = [max(reversed(usual), key=lambda ending: shared_by[ending])]

        # The one that fewest share sets the subtype apart: "poorly". Free text has other words for it.
        if names_only:
            keys[subtype].append(min(usual, key=lambda ending: shared_by[ending]))
    return keys


def learn_terms(examples: Sequence[LabelledText], names: Names) -> Terms:
    """The classifier, learned from the captions and from the names themselves."""
    rows = [TermRow(phrases_of(parse(phrase)), subtype, NAME_COST) for phrase, subtype in names["phrases"].items()]

    # In a table whose captions name their subtypes, the rest of a caption is description, and must not count.
    # In any other, each term is a row too: it must point to its subtype without the terms that it usually comes with.
    naming = 0
    for example in examples:
        naming += any(mention.subtype == example.subtype for mention in find_mentions(names, example.words))
    names_only = naming >= NAMING_SHARE * len(examples)
    if not names_only:
        rows += [TermRow(frozenset([term]), subtype, TERM_COST) for term, subtype in telling_terms(examples)]
    columns = sorted({phrase for row in rows for phrase in row.phrases})

    # Each subtype's captions weigh the same in all, however many they are.
    sizes = Counter(example.subtype for example in examples)
    for example in examples:
        rows.append(TermRow(example.phrases, example.subtype, len(examples) / len(sizes) / sizes[example.subtype]))

    # Rows have unit length, so that a line and a page score alike.
    x = indicators([row.phrases for row in rows], columns)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1)

    # Each subtype is told from all the others.
    subtypes = sorted({row.subtype for row in rows})
    signs = 2 * indicators([[row.subtype] for row in rows], subtypes) - 1
    weights = fit_margins(x, signs, PRIOR_SCORE, np.array([row.cost for row in rows]))
    return Terms(
        subtypes=subtypes,
        weights=dict(zip(columns, weights.tolist(), strict=True)),
        keys=learn_keys(examples, names, names_only),
    )


# The classifier as a whole

FOLDS = 3  # of the cross-validation that measures a rule
TRUSTED_ACCURACY = 0.8  # a rule that reads fewer texts rightly is too poor to judge a caption

# As a checkpoint stores it:
# {"names": Names, "terms": Terms, "accuracy": float}, or in format 1 {"wordings": {phrase: subtype}}
Rule = dict[str, Any]


def fit_rule(examples: Sequence[LabelledText], subtypes: Sequence[str]) -> Rule:
    """Both steps of a rule. A subtype without examples is known by its name alone."""
    names = learn_names(examples, subtypes)
    return {"names": names, "terms": learn_terms(examples, names)}


def read(rule: Rule, words: list[Word]) -> str | None:
    """`stated`, for a caption that is parsed already."""
    return named_subtype(rule["names"], words) or suggested_subtype(rule["terms"], rule["names"], words)


def learn_rule(captions: Sequence[str], subtypes: Sequence[str], patients: Sequence[str | None] | None = None) -> Rule:
    """The rule that reads a caption's subtype, in plain values. The order of the rows does not matter.

    It keeps a word only if several patients' captions use it. A caption without a patient counts as its own.
    """
    examples = labelled_texts(captions, subtypes, patients)
    known = sorted({example.subtype for example in examples})

    # Its accuracy is that of rules that have not seen the patient.
    right = 0
    for fold in range(FOLDS):
        rule = fit_rule([example for example in examples if example.patient % FOLDS != fold], known)
        held_out = [example for example in examples if example.patient % FOLDS == fold]
        right += sum(read(rule, example.words) == example.subtype for example in held_out)
    return {**fit_rule(examples, known), "accuracy": right / max(len(examples), 1)}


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


def last_wording(wordings: dict[str, str], caption: str) -> str | None:
    """Format 1: the subtype of the wording that ends last in the caption (the longest of those), if any."""
    # With a space on each side, only whole words match.
    text = f" {' '.join(words_of(caption))} "
    found = [phrase for phrase in wordings if f" {phrase} " in text]
    if not found:
        return None
    last = max(found, key=lambda phrase: (text.rfind(f" {phrase} ") + len(phrase), len(phrase)))
    return wordings[last]
