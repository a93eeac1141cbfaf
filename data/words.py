"""The words of a text, in any script.

>>> words_in("Gleason score 3+4=7"), length_of("胃の腺癌")
(['gleason', 'score', '3+4=7'], 2.0)
"""

import re
from collections.abc import Iterable
from statistics import median

CJK = r"\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese characters, each of which counts as a word
LETTER = rf"[^\s{CJK}\W]|[\u0300-\u036f\u0900-\u0e7f]"  # with the vowel signs of Indic scripts and Thai
WORD = re.compile(rf"(?:{LETTER})+(?:(?:[-'’/+=]|(?<=\d)[.,:](?=\d))(?:{LETTER})+)*|[{CJK}]")
IDENTIFIER = re.compile(r"\d{4}|\d[-/.]\d+[-/.]\d")  # S12-4021, 3/4/21
CAPTION_WORDS = 50  # a longer text is a report. PatchGastricADC22's longest caption has 45


def words_in(text: str) -> list[str]:
    """In lower case. A number such as 2.5 or 3+4=7 is one word."""
    return WORD.findall(text.lower())


def length_of(text: str) -> float:
    """In words, of which a Chinese or Japanese character is half of one."""
    return len(WORD.findall(text)) - len(re.findall(f"[{CJK}]", text)) / 2


def are_reports(texts: Iterable[str]) -> bool:
    """Whether most of these texts are too long to be captions."""
    return median(length_of(text) for text in texts) > CAPTION_WORDS


def looks_like_an_identifier(text: str) -> bool:
    """Whether it has a record number or a date."""
    return IDENTIFIER.search(text) is not None


def as_sentence(text: str) -> str:
    """With a capital and a full stop."""
    if not text:
        return ""
    stop = "。" if re.match(f"[{CJK}]", text[-1]) else "."
    return text[0].upper() + text[1:].removesuffix(stop) + stop


def mentions(text: str, name: str) -> bool:
    """Whether the text has three quarters of a name's words, in any order."""
    wanted = set(words_in(name))
    return bool(wanted) and 4 * len(wanted.intersection(words_in(text))) >= 3 * len(wanted)
