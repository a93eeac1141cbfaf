"""Word vectors for PTSN's prototypes: from CLIP, BERT, a GloVe text file, or the captions' own co-occurrences."""

import math
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .clip import clip_vectors
from .weights import fetch, read_text, read_weights

CLIP, BERT = "openai/clip-vit-base-patch32", "google-bert/bert-base-uncased"
CONTEXTS = 1024  # co-occurrences are counted with this many of the commonest words,
REACH = 4  # up to this many places away


def word_vectors(
    source: str, words: list[str], captions: Sequence[Sequence[str]], width: int, notice: Callable[[str], None]
) -> Tensor:
    """[len(words), width], centred, with a mean length of 1. A word that the source lacks gets a random vector."""
    kind, _, name = source.partition(":")
    if kind == "clip":
        vectors = clip_vectors(name or CLIP, words)
    elif kind == "bert":
        vectors = bert_vectors(name or BERT, words)
    elif kind == "glove" and name:
        vectors = glove_vectors(Path(name).expanduser(), words)
    elif source == "cooccurrence":
        vectors = cooccurrence_vectors(words, captions)
    else:
        raise ValueError(f"unknown word vectors {source!r}; use clip[:MODEL], bert[:MODEL], glove:FILE or cooccurrence")
    known = vectors.any(1)
    if source != "cooccurrence" and not known.all():
        missing = [word for word, found in zip(words, known.tolist(), strict=True) if not found]
        if len(missing) == len(words):
            raise ValueError(
                f"{source} has none of the captions' words; use vectors of their language, or cooccurrence"
            )
        notice(f"{source} lacks {len(missing)} of {len(words)} words ({', '.join(missing[:8])}); they start at random")
    result = torch.randn(len(words), width, generator=torch.Generator().manual_seed(0)) / math.sqrt(width)
    if known.sum() > 1:
        # Without equal lengths, BERT's short vectors fall into one giant cluster and its long ones stay alone.
        result[known] = F.normalize(standardise(resize(vectors[known], width)), dim=1)
    return standardise(result)


def standardise(vectors: Tensor) -> Tensor:
    vectors = vectors - vectors.mean(0)
    return vectors / vectors.norm(dim=1).mean().clamp_min(1e-12)


def resize(vectors: Tensor, width: int) -> Tensor:
    """Pad with zeros, or keep the principal components."""
    if vectors.shape[1] <= width:
        return F.pad(vectors, (0, width - vectors.shape[1]))
    centred = (vectors - vectors.mean(0)).double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -width:].flip(1)
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # LAPACK builds differ in their signs
    return (centred @ axes).float()


def bert_vectors(source: str, words: Sequence[str]) -> Tensor:
    """The mean of each word's pieces in the embedding table."""
    pieces = read_text(fetch(source, "vocab.txt")).removesuffix("\n").split("\n")
    tables = [tensor for key, tensor in read_weights(source).items() if key.endswith("word_embeddings.weight")]
    if not tables or len(tables[0]) < len(pieces):
        raise ValueError(f"{source} has no word embeddings that fit its vocab.txt; give a BERT model such as {BERT}")
    ids = {piece: index for index, piece in enumerate(pieces)}
    vectors = torch.zeros(len(words), tables[0].shape[1])
    for row, word in enumerate(words):
        if found := word_pieces(word, ids):
            vectors[row] = tables[0][found].float().mean(0)
    return vectors


def word_pieces(word: str, ids: Mapping[str, int]) -> list[int]:
    """Uncased WordPiece: the longest known piece first. A part that it cannot spell, BERT's [UNK], is left out."""
    spaced = ""
    for char in unicodedata.normalize("NFD", word.lower()):
        category = unicodedata.category(char)
        if char in string.punctuation or category[0] == "P" or unicodedata.name(char, "").startswith("CJK UNIFIED"):
            spaced += f" {char} "
        elif category not in ("Mn", "Cf"):  # accents and invisible marks
            spaced += char
    found = []
    for rest in spaced.split():
        part: list[int] = []
        while rest:
            prefix = "##" if part else ""
            end = next((end for end in range(len(rest), 0, -1) if prefix + rest[:end] in ids), 0)
            part, rest = ([*part, ids[prefix + rest[:end]]], rest[end:]) if end else ([], "")
        found += part
    return found


def glove_vectors(path: Path, words: Sequence[str]) -> Tensor:
    """Each line is a word and its numbers, separated by spaces. Only the lines that are needed are kept."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file; give an unzipped GloVe text file, such as glove.6B.300d.txt")
    wanted, width, found = set(words), 0, {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                width = width or len(line.split()[1:])
                if number > 1 and line.partition(" ")[0] not in wanted:
                    continue
                word, *values = line.rstrip().rsplit(" ", width)  # a few of GloVe's "words" hold spaces
                try:
                    vector = torch.tensor([float(value) for value in values])
                except ValueError:
                    vector = torch.empty(0)
                if width < 2 or len(vector) != width or not vector.isfinite().all():
                    raise ValueError(f"{path}, line {number}: not a word and its vector; give a whole GloVe text file")
                found[word] = vector
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; give an unzipped GloVe text file") from None
    return torch.stack([found.get(word, torch.zeros(width)) for word in words])


def cooccurrence_vectors(words: Sequence[str], captions: Sequence[Sequence[str]]) -> Tensor:
    """Each word's positive pointwise mutual information with the common words near it."""
    index, size = {word: row for row, word in enumerate(words)}, len(words)
    gap = [None] * REACH  # between captions; it shares the id `size` with the words outside the vocabulary
    stream = np.fromiter((index.get(word or "", size) for caption in captions for word in (*caption, *gap)), np.int64)
    commonest = np.argsort(-np.bincount(stream, minlength=size)[:size], kind="stable")[:CONTEXTS]
    column = np.full(size + 1, len(commonest))
    column[commonest] = np.arange(len(commonest))
    table = np.zeros((size + 1, len(commonest) + 1))
    for step in range(1, REACH + 1):
        for word, context in (stream[step:], stream[:-step]), (stream[:-step], stream[step:]):
            np.add.at(table.reshape(-1), word * table.shape[1] + column[context], 1 / step)
    counts = torch.from_numpy(table[:-1, :-1]).float()
    ratio = counts * counts.sum() / (counts.sum(1, keepdim=True) * counts.sum(0)).clamp_min(1e-12)
    return F.normalize(ratio.clamp_min(1).log(), dim=1)
