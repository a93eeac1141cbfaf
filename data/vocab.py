"""Captions to token ids and back. Imports only the standard library.

A `written` vocabulary keeps capitals, punctuation and spacing, so decoding gives back the very text:

>>> vocab = Vocab.build(["Tumor cells (signet ring) infiltrate."], written=True)
>>> vocab.decode(vocab.encode("Tumor cells infiltrate."))
'Tumor cells infiltrate.'

Otherwise it takes the metrics' lower-case tokens, and decoding makes a sentence of them:

>>> vocab = Vocab.build(["a dog 's ball -lrb- red -rrb-"], written=False)
>>> vocab.decode(vocab.encode("a dog 's ball -lrb- red -rrb-"))
"A dog's ball (red)."
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

PAD = 0
UNKNOWN = 1
END = 2  # it also opens a caption
SPECIAL = ["<pad>", "<unk>", "<end>"]

# A word or any other single character, with the space before it. Scripts that use no spaces go by character.
LETTER = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"  # not Thai, Lao, Japanese or Chinese
PIECE = re.compile(rf" ?(?:{LETTER}+(?:[-'’/]{LETTER}+)*|\S)")

# What the metrics' tokenizer does, for `sentence` to undo: it names brackets, and puts a space before "n't" and "'s".
BRACKETS = {"-lrb- ": "(", " -rrb-": ")", "-lsb- ": "[", " -rsb-": "]", "-lcb- ": "{", " -rcb-": "}"}
CLITIC = re.compile(r" (?=(?:n't|'s|'re|'ve|'ll|'d|'m)(?: |$))")


class VocabError(ValueError):
    """Captions from which no vocabulary can be made."""


def _refuse_string(value: object, argument: str, expected: str) -> None:
    """A string where a list is meant would be read letter by letter, with no error."""
    if isinstance(value, str):
        raise ValueError(f"{argument} is one string ({value[:40]!r}); give {expected}")


def pieces(text: str, written: bool) -> list[str]:
    """A caption's tokens. Written ones include the space before them, so that joining them gives the text back."""
    if not isinstance(text, str):
        raise ValueError(f"a caption is of type {type(text).__name__} ({text!r:.40}); give each caption as one string")
    if not written:
        return text.split()
    words = unicodedata.normalize("NFC", text).split()
    return PIECE.findall(" " + " ".join(words))


def sentence(words: Sequence[str]) -> str:
    """Metric tokens as a person would write them."""
    _refuse_string(words, "words", "a list of tokens, such as text.split()")
    text = CLITIC.sub("", " ".join(words))
    for token, bracket in BRACKETS.items():
        text = text.replace(token, bracket)  # with the space on its inner side
        text = text.replace(token.strip(), bracket)  # at an end of the text, where it has none
    text = text[:1].upper() + text[1:]
    return text if text.endswith(".") else text + "."


class Vocab:
    """Tokens and their ids. `words` lists them by id, starting with the three of SPECIAL."""

    def __init__(self, words: Sequence[str], written: bool) -> None:
        _refuse_string(words, "words", "a list of tokens, or call Vocab.build with a list of captions")
        self.words = list(words)
        self.written = written
        self.ids = {word: i for i, word in enumerate(self.words) if i > END}  # "<end>" in a caption is only a word

    @classmethod
    def build(cls, captions: Iterable[str], written: bool, min_count: int = 1) -> "Vocab":
        """The tokens that occur at least `min_count` times in the captions, commonest first."""
        _refuse_string(captions, "captions", "a list of captions, such as [caption]")
        counts: Counter[str] = Counter()
        for caption in captions:
            counts.update(pieces(caption, written))
        kept = [word for word, count in counts.items() if count >= min_count]
        if not kept:
            raise VocabError(f"no word occurs {min_count} times in the training captions; lower --min-count")
        kept.sort(key=lambda word: (-counts[word], word))
        return cls(SPECIAL + kept, written)

    def __len__(self) -> int:
        return len(self.words)

    def to_dict(self) -> dict[str, object]:
        """What to store. `Vocab(**stored)` restores it."""
        return {"words": self.words, "written": self.written}

    def encode(self, text: str, rare: dict[str, int] | None = None) -> list[int]:
        """Ids without END. Other words are UNKNOWN or, given `rare`, get ids past the vocabulary, noted in it."""
        words = pieces(text, self.written)
        if rare is None:
            return [self.ids.get(word, UNKNOWN) for word in words]
        for word in words:
            if word not in self.ids and word not in rare:
                rare[word] = len(self) + len(rare)
        return [self.ids.get(word) or rare[word] for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        """One caption's text. PAD, UNKNOWN and END are skipped."""
        try:
            words = [self.words[i] for i in ids if i > END]
        except IndexError:
            raise ValueError(f"ids go past this vocabulary's {len(self)} tokens; use the one that made them") from None
        except (TypeError, ValueError, RuntimeError):  # what rows of a list, an array and a tensor raise
            raise ValueError("ids is not one flat list of whole numbers; decode one caption at a time") from None
        if self.written:
            return "".join(words).strip()
        return sentence(words)

    def pack(self, items: Sequence[Sequence[str]]) -> list[list[int]]:
        """One row for each item: END, then each of its captions with an END, then PAD up to the longest row."""
        rows = []
        for captions in items:
            _refuse_string(captions, "an item", "a list of captions for each item, such as [[caption], [caption]]")
            row = [END]
            for caption in captions:
                row += self.encode(caption)
                row.append(END)
            rows.append(row)
        longest = max(len(row) for row in rows)
        return [row + [PAD] * (longest - len(row)) for row in rows]
