"""The words of a text, each marked by whether the text denies it, as in "no evidence of adenocarcinoma".

The cues are a prior: they serve where the training table has no denials to learn from. They hold no medical word.
"""

import re
import sys
from typing import NamedTuple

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


def words_of(text: str) -> list[str]:
    """The words, without case, hyphens or stops, which a model may omit. Chinese and Japanese go by character."""
    return WORD.findall(text.casefold())


class Word(NamedTuple):
    """One of `words_of(text)`."""

    text: str
    sentence: int  # the number of the sentence that it is in
    denied: bool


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
