"""A report as sentences of clauses, without the sizes, counts, dates and identifiers that no slide shows.

Nothing here knows a language. What may end a clause, and which numbers are grades, is learnt from the table's texts.

>>> reports = ["Ductal carcinoma, grade 2. Size: 2.5 cm.", "Ductal carcinoma measuring 3 cm, grade 3."] * 3
>>> usage = Usage(reports)
>>> [written(usage.blanked(sentence)) for sentence in usage.sentences(reports[1])]
['Ductal carcinoma, grade 3.']
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

CJK = r"\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese characters, each of which counts as a word
LETTER = rf"[^\s{CJK}\W]|[\u0300-\u036f\u0900-\u0e7f]"  # with the vowel signs of Indic scripts and Thai
WORD = re.compile(rf"(?:{LETTER})+(?:(?:[-'’/+=]|(?<=\d)[.,:](?=\d))(?:{LETTER})+)*|[{CJK}]")
MARK = r"[.,:](?!\d)|(?<!\d)[.,:]|[;!?()\[\]。、，；：（）]|(?<!\S)[-–—]+"  # not the point of 2.5, nor a hyphen
CLAUSE_END = re.compile(rf"( ?(?:(?:{MARK}) ?)+)")
BRACKET = re.compile(r"[()\[\]（）]")
FULL_STOPS = set(".;!?。；")
COLONS = set(":：")

GRADE = re.compile(r"(?:\d|10)(?:[+=](?:\d|10))*")  # 2, or 3+4=7
NAME_WITH_A_NUMBER = re.compile(r"[^\W\d]+-?\d\d?[^\W\d]?")  # HER2, Ki-67, CD20
IDENTIFIER = re.compile(r"\d{4}|\d[-/.]\d+[-/.]\d")  # S12-4021, 3/4/21

CAPTION_WORDS = 50  # a longer text is a report. PatchGastricADC22's longest caption has 45
ENDS_A_CLAUSE = 0.15  # a word can, if it does so in this share of its uses. A scan's line breaks alone give some 0.1
SET_PHRASE = 0.2  # two words are one, if the second follows in this share of the first's uses
GLUE_WORDS = 16
ENOUGH_USES = 3  # to say anything of a word or of a pair of words


class Clause(NamedTuple):
    text: str
    end: str  # the punctuation after it, with its spaces


Sentence = list[Clause]


def words_in(text: str) -> list[str]:
    """In lower case. A number such as 2.5 or 3+4=7 is one word."""
    return WORD.findall(text.lower())


def length_of(text: str) -> float:
    """In words, of which a Chinese or Japanese character is half of one."""
    return len(WORD.findall(text)) - len(re.findall(f"[{CJK}]", text)) / 2


def is_cjk(character: str) -> bool:
    return re.match(f"[{CJK}]", character) is not None


def looks_like_an_identifier(word: str) -> bool:
    """A record number or a date."""
    return IDENTIFIER.search(word) is not None


def clauses_of(text: str) -> list[Clause]:
    """Joined, their texts and ends give the text back."""
    parts = [*CLAUSE_END.split(text), ""]
    return [Clause(parts[i], parts[i + 1]) for i in range(0, len(parts), 2) if parts[i] or parts[i + 1]]


def written(clauses: Sequence[Clause]) -> str:
    return "".join(clause.text + clause.end for clause in clauses).strip()


def ends_a_sentence(clause: Clause) -> bool:
    return not FULL_STOPS.isdisjoint(clause.end)


def is_a_heading(clause: Clause) -> bool:
    return not COLONS.isdisjoint(clause.end)


class Usage:
    """How a table's texts use their words."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.uses: Counter[str] = Counter()
        self.last: Counter[str] = Counter()  # as a clause's last word
        self.joined: Counter[tuple[str, str]] = Counter()  # pairs of neighbours inside a clause
        self.parted: Counter[tuple[str, str]] = Counter()  # and with a full stop between them
        self.before_a_number: Counter[str] = Counter()
        self.before_a_grade: Counter[str] = Counter()  # a small number that ends its clause
        self.spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for text in texts:
            self._count(clauses_of(text))

        # The words that join phrases, such as "of" and "with".
        unfinished = (word for word, _ in self.uses.most_common() if not self.can_end(word) and word.isalpha())
        self.glue = set(islice(unfinished, GLUE_WORDS))

    def _count(self, clauses: list[Clause]) -> None:
        before_stop = ""
        for clause in clauses:
            words = words_in(clause.text)
            if not words:
                continue
            self.uses.update(words)
            self.last[words[-1]] += 1
            self.joined.update(zip(words, words[1:], strict=False))
            self.parted[before_stop, words[0]] += 1
            before_stop = words[-1] if clause.end.strip() == "." else ""

            # A size has its unit after it, and a count its noun, but a grade has nothing.
            for word, following in zip(words, words[1:], strict=False):
                self.before_a_number[word] += following[0].isdigit()
            if len(words) > 1 and GRADE.fullmatch(words[-1]):
                self.before_a_grade[words[-2]] += 1

            # A word's own capitals show only where it follows a word that has none.
            spelt = WORD.findall(clause.text)
            for previous, word in zip(spelt, spelt[1:], strict=False):
                if previous.islower():
                    self.spellings[word.lower()][word] += 1

    def can_end(self, word: str) -> bool:
        """False for words such as "with" and "measuring"."""
        return self.last[word] >= ENDS_A_CLAUSE * self.uses[word]

    def can_part(self, word: str, following: Sequence[str]) -> bool:
        """Whether a phrase can end between them: not inside "clear cell"."""
        is_a_set_phrase = bool(following) and self.joined[word, following[0]] > SET_PHRASE * self.uses[word]
        return self.can_end(word) and not is_a_set_phrase

    def sentences(self, text: str) -> Iterator[Sentence]:
        """Scanned reports often have a full stop at each line's end. Those in mid-phrase are taken out."""
        sentence: Sentence = []
        for clause in clauses_of(text):
            if sentence and self._runs_on(sentence[-1], clause):
                sentence[-1] = Clause(f"{sentence[-1].text} {clause.text}", clause.end)
                continue
            if sentence and ends_a_sentence(sentence[-1]):
                yield sentence
                sentence = []
            sentence.append(clause)
        if sentence:
            yield sentence

    def _runs_on(self, first: Clause, second: Clause) -> bool:
        before = words_in(first.text)
        after = words_in(second.text)
        if first.end != ". " or not before or not after:
            return False
        pair = (before[-1], after[0])
        is_a_usual_pair = self.joined[pair] >= max(ENOUGH_USES, self.parted[pair])
        return is_a_usual_pair or not self.can_end(before[-1])

    def blanked(self, sentence: Sentence) -> Sentence:
        """Each clause up to its first size, count, date or identifier, if it still stands as a clause."""
        texts = [self._before_any_number(clause.text) for clause in sentence]
        return without_gaps(sentence, texts)

    def _before_any_number(self, text: str) -> str:
        matches = list(WORD.finditer(text))
        words = [match[0].lower() for match in matches]
        for place, word in enumerate(words):
            if self._can_be_shown(word, words[place - 1] if place else ""):
                continue

            # Take back the words that led up to the number. If none is known to end a clause, one will do.
            last = max((i for i in range(place) if self.can_end(words[i])), default=place - 2)
            return text[: matches[last].end()] if last >= 0 else ""
        return text

    def _can_be_shown(self, word: str, previous: str) -> bool:
        if not any(character.isdigit() for character in word) or NAME_WITH_A_NUMBER.fullmatch(word):
            return True
        names_a_scale = 2 * self.before_a_grade[previous] >= self.before_a_number[previous] > 0
        return names_a_scale and GRADE.fullmatch(word) is not None

    def in_usual_case(self, text: str) -> str:
        """Each word as the table mostly spells it in mid-sentence: "GLEASON SCORE" becomes "Gleason score"."""

        def usual(match: re.Match[str]) -> str:
            word = match[0].lower()
            spellings = self.spellings.get(word)
            return max(sorted(spellings), key=spellings.__getitem__) if spellings else word

        return WORD.sub(usual, text)


def without_gaps(sentence: Sentence, texts: Sequence[str]) -> Sentence:
    """The sentence with new texts for its clauses. An emptied clause goes, and so does a heading that led to it."""
    if all(text == clause.text for clause, text in zip(sentence, texts, strict=True)):
        return sentence

    kept: Sentence = []
    for clause, text in zip(sentence, texts, strict=True):
        if text:
            kept.append(Clause(text, clause.end))
        elif kept and is_a_heading(kept[-1]):
            kept.pop()
    return closed(kept, sentence[-1].end)


def closed(clauses: Sentence, end: str) -> Sentence:
    """Some of a sentence's clauses as a sentence again. Brackets might no longer pair up, so they become commas."""
    if not clauses:
        return []
    inner = [Clause(clause.text, ", " if BRACKET.search(clause.end) else clause.end) for clause in clauses[:-1]]
    return [*inner, Clause(clauses[-1].text, BRACKET.sub("", end))]
