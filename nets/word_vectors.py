"""Word vectors for PTSN's prototypes: from CLIP, BERT, a GloVe text file, or the captions' own co-occurrences."""

import json
import math
import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vit import Block, ViTConfig, renamed
from .weights import WeightsError, fetch, load_strict, read_text, read_weights

CLIP = "openai/clip-vit-base-patch32"
BERT = "google-bert/bert-base-uncased"
CONTEXTS = 1024  # co-occurrences are counted with this many of the commonest words,
REACH = 4  # up to this many places away
EXAMPLES = 8  # of the words that a source lacks, a notice names this many


def word_vectors(
    source: str, words: list[str], captions: Sequence[Sequence[str]], width: int, notice: Callable[[str], None]
) -> Tensor:
    """[len(words), width], centred, with a mean length of 1. A word that the source lacks gets a random vector."""
    vectors = _look_up(source, words, captions)
    known = vectors.any(1)

    # Say what a pretrained source lacks.
    missing = [word for word, found in zip(words, known.tolist(), strict=True) if not found]
    if missing and source != "cooccurrence":
        if len(missing) == len(words):
            raise WeightsError(
                f"{source} has none of the captions' words; use vectors of their language, or cooccurrence"
            )
        examples = ", ".join(missing[:EXAMPLES])
        notice(f"{source} lacks {len(missing)} of {len(words)} words ({examples}); they start at random")

    # Start from random vectors of about unit length, and put the known ones in their place.
    generator = torch.Generator().manual_seed(0)
    result = torch.randn(len(words), width, generator=generator) / math.sqrt(width)
    if known.sum() > 1:
        centred = standardise(resize(vectors[known], width))
        # Without equal lengths, BERT's short vectors fall into one giant cluster and its long ones stay alone.
        result[known] = F.normalize(centred, dim=1)
    return standardise(result)


def _look_up(source: str, words: list[str], captions: Sequence[Sequence[str]]) -> Tensor:
    """The source's own vectors, with zeros for a word that it lacks."""
    kind, _, name = source.partition(":")
    if kind == "clip":
        return clip_vectors(name or CLIP, words)
    if kind == "bert":
        return bert_vectors(name or BERT, words)
    if kind == "glove" and name:
        return glove_vectors(Path(name).expanduser(), words)
    if source == "cooccurrence":
        return cooccurrence_vectors(words, captions)
    raise WeightsError(f"unknown word vectors {source!r}; use clip[:MODEL], bert[:MODEL], glove:FILE or cooccurrence")


def standardise(vectors: Tensor) -> Tensor:
    """Centre the vectors, and scale them to a mean length of 1."""
    centred = vectors - vectors.mean(0)
    mean_length = centred.norm(dim=1).mean()
    return centred / mean_length.clamp_min(1e-12)


def resize(vectors: Tensor, width: int) -> Tensor:
    """Pad with zeros, or keep the principal components."""
    if vectors.shape[1] <= width:
        return F.pad(vectors, (0, width - vectors.shape[1]))

    centred = (vectors - vectors.mean(0)).double()
    _, axes = torch.linalg.eigh(centred.T @ centred)  # the smallest variance first
    axes = axes[:, -width:].flip(1)

    # LAPACK builds differ in their signs, so turn each axis to make its largest entry positive.
    largest = axes.gather(0, axes.abs().argmax(0, keepdim=True))
    axes = axes * largest.sign()
    return (centred @ axes).float()


def bert_vectors(source: str, words: Sequence[str]) -> Tensor:
    """The mean of each word's pieces in the embedding table."""
    pieces = read_text(fetch(source, "vocab.txt")).removesuffix("\n").split("\n")
    tables = [tensor for key, tensor in read_weights(source).items() if key.endswith("word_embeddings.weight")]
    if not tables or len(tables[0]) < len(pieces):
        raise WeightsError(f"{source} has no word embeddings that fit its vocab.txt; give a BERT model such as {BERT}")
    table = tables[0]

    ids = {piece: index for index, piece in enumerate(pieces)}
    vectors = torch.zeros(len(words), table.shape[1])
    for row, word in enumerate(words):
        piece_ids = word_pieces(word, ids)
        if piece_ids:
            vectors[row] = table[piece_ids].float().mean(0)
    return vectors


def word_pieces(word: str, ids: Mapping[str, int]) -> list[int]:
    """The ids of a word's pieces, by uncased WordPiece. A part that it cannot spell, BERT's [UNK], is left out."""
    # In lower case and without accents, with each punctuation mark and Chinese character as a part of its own.
    spaced = ""
    for char in unicodedata.normalize("NFD", word.lower()):
        category = unicodedata.category(char)
        is_punctuation = char in string.punctuation or category.startswith("P")
        is_chinese = unicodedata.name(char, "").startswith("CJK UNIFIED")
        if is_punctuation or is_chinese:
            spaced += f" {char} "
        elif category not in ("Mn", "Cf"):  # accents and invisible marks
            spaced += char
    return [piece for part in spaced.split() for piece in _spell(part, ids)]


def _spell(part: str, ids: Mapping[str, int]) -> list[int]:
    """Take the longest known piece again and again. Empty if some of the part is left that no piece begins."""
    found: list[int] = []
    while part:
        prefix = "##" if found else ""  # marks a piece that continues a word
        known = [end for end in range(1, len(part) + 1) if prefix + part[:end] in ids]
        if not known:
            return []
        found.append(ids[prefix + part[: known[-1]]])
        part = part[known[-1] :]
    return found


def glove_vectors(path: Path, words: Sequence[str]) -> Tensor:
    """Each line is a word and its numbers, separated by spaces. Only the lines that are needed are kept."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file; give an unzipped GloVe text file, such as glove.6B.300d.txt")

    wanted = set(words)
    found = {}
    width = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                # The first line is always read, as it gives the width and shows whether this is a GloVe file at all.
                if number == 1:
                    width = len(line.split()[1:])
                elif line.partition(" ")[0] not in wanted:
                    continue

                word, *values = line.rstrip().rsplit(" ", width)  # a few of GloVe's "words" hold spaces
                found[word] = torch.tensor([float(value) for value in values])
                if len(values) != width or width < 2 or not found[word].isfinite().all():
                    raise ValueError
    except UnicodeDecodeError:
        raise WeightsError(f"{path} is not UTF-8 text; give an unzipped GloVe text file") from None
    except ValueError:
        raise WeightsError(f"{path}, line {number}: not a word and its vector; give a whole GloVe text file") from None
    return torch.stack([found.get(word, torch.zeros(width)) for word in words])


def cooccurrence_vectors(words: Sequence[str], captions: Sequence[Sequence[str]]) -> Tensor:
    """Each word's positive pointwise mutual information with the common words near it."""
    # All captions as one stream of ids. One more id stands for other words, and keeps the captions out of reach.
    ids = {word: row for row, word in enumerate(words)}
    other = len(words)
    joined = []
    for caption in captions:
        joined += [ids.get(word, other) for word in caption] + [other] * REACH
    stream = np.array(joined, dtype=np.int64)

    # Each of the commonest words gets a column. All the others share one more.
    frequencies = np.bincount(stream, minlength=other)[:other]
    commonest = np.argsort(-frequencies, kind="stable")[:CONTEXTS]
    column = np.full(other + 1, len(commonest))
    column[commonest] = np.arange(len(commonest))

    # Count each pair both ways round, weighted by 1 / distance. np.add.at is quicker with flat indices.
    table = np.zeros((other + 1, len(commonest) + 1))
    for distance in range(1, REACH + 1):
        earlier = stream[:-distance]
        later = stream[distance:]
        for rows, contexts in ((later, earlier), (earlier, later)):
            np.add.at(table.ravel(), rows * table.shape[1] + column[contexts], 1 / distance)
    counts = torch.from_numpy(table[:-1, :-1]).float()  # without the row and the column for the others

    by_chance = counts.sum(1, keepdim=True) * counts.sum(0)
    ratio = counts * counts.sum() / by_chance.clamp_min(1e-12)
    return F.normalize(ratio.clamp_min(1).log(), dim=1)


# CLIP's text tower and byte-pair encoding (Radford and others, 2021, arXiv:2103.00020), to embed bare words

BATCH = 256  # words embedded at once
NORM_EPS = 1e-5
WORD_END = "</w>"  # marks the last token of a word


def quick_gelu(x: Tensor) -> Tensor:
    """The sigmoid approximation of GELU, with which OpenAI trained CLIP."""
    return x * (1.702 * x).sigmoid()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"quick_gelu": quick_gelu, "gelu": F.gelu}

# Hugging Face's names to ours, applied in order.
RENAMES = (
    (r"^text_model\.embeddings\.", ""),
    (r"^text_model\.encoder\.layers", "blocks"),
    (r"^text_model\.final_layer_norm", "norm"),
    (r"self_attn\.q_proj", "query"),
    (r"self_attn\.k_proj", "key"),
    (r"self_attn\.v_proj", "value"),
    (r"self_attn\.out_proj", "proj"),
    (r"layer_norm", "norm"),
    (r"mlp\.", ""),
)

# Every byte is written as one visible character: itself where it is one, else the next from U+0100 on.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
SYMBOLS = {byte: chr(byte) for byte in VISIBLE}
SYMBOLS |= {byte: chr(256 + place) for place, byte in enumerate(INVISIBLE)}

# A contraction, a run of letters, one numeral, or a run of other marks. It is matched against a text's `shape`.
CHUNK = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[a-z]+|0|[^a-z0\s]+")


def shape(char: str) -> str:
    """`re` has no Unicode categories, so a letter outside ASCII stands in as "a" and any numeral as "0"."""
    category = unicodedata.category(char)
    if category.startswith("N"):
        return "0"
    if category.startswith("L") and not char.isascii():
        return "a"
    return char


class BytePairs:
    """The tokenizer. Its ids are the bytes, the bytes that end a word, the merges, then the start and the end."""

    def __init__(self, merges: Sequence[tuple[str, ...]]) -> None:
        self.ranks = {pair: rank for rank, pair in enumerate(merges)}

        tokens = list(SYMBOLS.values())
        tokens += [symbol + WORD_END for symbol in SYMBOLS.values()]
        tokens += ["".join(pair) for pair in merges]
        self.ids = {token: index for index, token in enumerate(tokens)}
        self.start = len(tokens)
        self.end = len(tokens) + 1

    def encode(self, text: str) -> list[int]:
        """The ids of a text, between the start and the end."""
        text = unicodedata.normalize("NFC", text).lower()
        text_shape = "".join(shape(char) for char in text)

        ids = [self.start]
        for match in CHUNK.finditer(text_shape):
            chunk = text[match.start() : match.end()]
            ids += [self.ids[token] for token in self.merge(chunk)]
        ids.append(self.end)
        return ids

    def merge(self, chunk: str) -> list[str]:
        """Start from the chunk's bytes, and join the neighbours of the lowest rank until no pair has a rank."""
        tokens = [SYMBOLS[byte] for byte in chunk.encode()]
        tokens[-1] += WORD_END
        while known := [(self.ranks[pair], at) for at, pair in enumerate(pairwise(tokens)) if pair in self.ranks]:
            _, at = min(known)
            tokens[at : at + 2] = [tokens[at] + tokens[at + 1]]
        return tokens


class TextTower(nn.Module):
    """A causal transformer over `tokens` ids, untrained, in the sizes of a checkpoint's settings and tensors."""

    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], tokens: int) -> None:
        super().__init__()
        length, width = tensors["position_embedding.weight"].shape
        self.token_embedding = nn.Embedding(tokens, width)
        self.position_embedding = nn.Embedding(length, width)

        # A setting that config.json leaves out has ViT-B/32's value.
        config = ViTConfig(width=width, heads=settings.get("num_attention_heads", 8), eps=NORM_EPS)
        activation = ACTIVATIONS[settings.get("hidden_act", "quick_gelu")]
        self.blocks = nn.ModuleList(Block(config, activation) for _ in range(settings.get("num_hidden_layers", 12)))
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.text_projection = nn.Linear(width, len(tensors["text_projection.weight"]), bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        """Texts of one length [B, length] -> their features [B, out], read at the end token."""
        length = ids.shape[1]
        x = self.token_embedding(ids) + self.position_embedding.weight[:length]
        for block in self.blocks:
            x = block(x, causal=True)
        return self.text_projection(self.norm(x[:, -1]))


def load_clip(source: str | Path) -> tuple[BytePairs, TextTower]:
    """From a Hugging Face name or folder with config.json, merges.txt and the weights."""
    config_text = read_text(fetch(source, "config.json"))
    merges = read_text(fetch(source, "merges.txt")).splitlines()  # one pair of tokens a line, in order of rank
    pairs = BytePairs([tuple(line.split()) for line in merges if line and not line.startswith("#version")])
    tensors = renamed(read_weights(source), RENAMES)
    try:
        config = json.loads(config_text)
        tower = TextTower(config.get("text_config") or config, tensors, tokens=pairs.end + 1)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{source} is not a CLIP model ({error!r}); give one like {CLIP}") from None
    load_strict(tower, tensors, source)
    return pairs, tower.eval()


@torch.no_grad()
def clip_vectors(source: str | Path, words: Sequence[str]) -> Tensor:
    """The text features of each bare word. One too long for CLIP's context gets zeros."""
    with torch.random.fork_rng(devices=[]):  # building the tower draws random numbers
        pairs, tower = load_clip(source)
    ids = [pairs.encode(word) for word in words]

    # Batches of one length need no padding.
    vectors = torch.zeros(len(words), tower.text_projection.out_features)
    context = tower.position_embedding.num_embeddings
    for length in range(context + 1):
        rows = [row for row, word_ids in enumerate(ids) if len(word_ids) == length]
        for first in range(0, len(rows), BATCH):
            batch = rows[first : first + BATCH]
            vectors[batch] = tower(torch.tensor([ids[row] for row in batch]))
    return vectors
