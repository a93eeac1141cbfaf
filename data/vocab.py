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

PAD, UNKNOWN, END = 0, 1, 2  # END also opens a caption
SPECIAL = ["<pad>", "<unk>", "<end>"]

# A word or any other single character, with the space before it. Scripts that use no spaces go by character.
LETTER = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
PIECE = re.compile(rf" ?(?:{LETTER}+(?:[-'’/]{LETTER}+)*|\S)")
BRACKETS = {"-lrb- ": "(", " -rrb-": ")", "-lsb- ": "[", " -rsb-": "]", "-lcb- ": "{", " -rcb-": "}"}
CLITIC = re.compile(r" (?=(?:n't|'s|'re|'ve|'ll|'d|'m)(?: |$))")


def pieces(text: str, written: bool) -> list[str]:
    if written:
        return PIECE.findall(" " + " ".join(unicodedata.normalize("NFC", text).split()))
    return text.split()


def sentence(words: Sequence[str]) -> str:
    """Metric tokens as a person would write them."""
    text = CLITIC.sub("", " ".join(words))
    for token, bracket in BRACKETS.items():
        text = text.replace(token, bracket).replace(token.strip(), bracket)
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")


class Vocab:
    def __init__(self, words: Sequence[str], written: bool) -> None:
        self.words, self.written = list(words), written
        self.ids = {word: i for i, word in enumerate(self.words) if i > END}

    @classmethod
    def build(cls, captions: Iterable[str], written: bool, min_count: int = 1) -> "Vocab":
        counts = Counter(piece for caption in captions for piece in pieces(caption, written))
        kept = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
        if not kept:
            raise ValueError(f"no word occurs {min_count} times in the training captions; lower --min-count")
        return cls(SPECIAL + kept, written)

    def __len__(self) -> int:
        return len(self.words)

    def to_dict(self) -> dict[str, object]:
        return {"words": self.words, "written": self.written}

    def encode(self, text: str, rare: dict[str, int] | None = None) -> list[int]:
        """Ids without END. Other words are UNKNOWN or, given `rare`, get ids past the vocabulary, noted in it."""
        words = pieces(text, self.written)
        if rare is None:
            return [self.ids.get(word, UNKNOWN) for word in words]
        return [self.ids.get(word) or rare.setdefault(word, len(self) + len(rare)) for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        words = [self.words[i] for i in ids if i > END]
        return "".join(words).strip() if self.written else sentence(words)

    def pack(self, items: Sequence[Sequence[str]]) -> list[list[int]]:
        """One row for each item: END, then each of its captions with an END, then PAD up to the longest row."""
        rows = [[END, *(i for caption in captions for i in (*self.encode(caption), END))] for captions in items]
        longest = max(map(len, rows))
        return [row + [PAD] * (longest - len(row)) for row in rows]
