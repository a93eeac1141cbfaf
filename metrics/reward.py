"""The self-critical reward: the CIDEr-D of cider.py, on token ids and for a whole batch at once."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from .cider import ORDERS, SIGMA

END = 2  # in samples; 0 is padding
MIX = np.uint64(0x9E3779B97F4A7C15)


def ngram_keys(tokens: np.ndarray) -> np.ndarray:
    """[..., T] ids -> [..., ORDERS, T]: a 64-bit hash of the n-gram that starts at each place, or 0 if none does."""
    keys = np.zeros((*tokens.shape[:-1], ORDERS, tokens.shape[-1]), dtype=np.uint64)
    key = np.zeros(tokens.shape, dtype=np.uint64)
    for n in range(ORDERS):
        last = tokens[..., n:].astype(np.uint64)
        key = (key[..., : last.shape[-1]] + last) * MIX
        key ^= key >> np.uint64(32)
        keys[..., n, : last.shape[-1]] = key * (last > 0)
    return keys


class Reward:
    """`references[image]` holds that training image's captions as ids above 0, with no end token.

    `end` is appended to each, so that a caption is rewarded for ending where the references end. With None, the end
    token counts on neither side. Each image is one document.
    """

    def __init__(self, references: Sequence[Sequence[Sequence[int]]], end: int | None) -> None:
        captions = list(chain.from_iterable(references))
        self.end = end or 0
        self.counts = np.array([len(texts) for texts in references])
        if not captions or not self.counts.all():
            raise ValueError("the reward needs at least one reference for every training image")
        self.first_caption = self.counts.cumsum() - self.counts
        self.lengths = np.array([len(caption) for caption in captions])
        self.first_token = self.lengths.cumsum() - self.lengths
        self.tokens = np.fromiter(chain(*captions, [0]), dtype=np.int32)

        documents = []
        for images in np.array_split(np.arange(len(references)), len(references) // 256 + 1):
            keys = np.sort(ngram_keys(self.padded(images)).reshape(len(images), -1))
            documents.append(keys[np.diff(keys, prepend=np.uint64(0)) > 0])  # once per image, and no padding
        keys = np.concatenate(documents)
        del documents
        keys.sort()
        # An n-gram of one image weighs the same as an unseen one, so only repeats are kept. Key 0 stands for the rest.
        self.keys, repeats = np.unique(np.append(keys[1:][keys[1:] == keys[:-1]], np.uint64(0)), return_counts=True)
        repeats[0] = 0
        self.idf = np.log(len(references) / (repeats + 1))

    def padded(self, images: np.ndarray) -> np.ndarray:
        """The references of [B] images as [B, R, T] ids, with the end token and padded with 0."""
        slots = np.arange(self.counts[images].max())
        present = slots < self.counts[images, None]  # [B, R]
        captions = (self.first_caption[images, None] + slots) * present
        lengths = np.where(present, self.lengths[captions], -1)[..., None]
        places = np.arange(lengths.max() + 1)
        words = self.tokens.take(self.first_token[captions][..., None] + places, mode="clip")
        return np.where(places < lengths, words, self.end * (places == lengths))

    def __call__(self, images: Sequence[int], samples: np.ndarray) -> np.ndarray:
        """[B] images and [B, K, T] samples (words, then the end token, then padding) -> [B, K] rewards."""
        indices = np.asarray(images)
        references = self.padded(indices)
        (B, K, T), R = samples.shape, references.shape[1]
        tokens = np.zeros((B, K + R, max(T, references.shape[2])), dtype=np.int64)
        tokens[:, :K, :T] = np.where(samples == END, self.end, samples)
        tokens[:, K:, : references.shape[2]] = references

        # One column for each of the U distinct (image, n-gram) pairs, and one tf-idf row for each of K + R captions.
        keys = ngram_keys(tokens)
        image, caption, order, _ = where = keys.nonzero()
        keys = keys[where]
        _, first, column = np.unique(keys + image.astype(np.uint64), return_index=True, return_inverse=True)
        U, keys, group = len(first), keys[first], image[first] * ORDERS + order[first]
        place = np.searchsorted(self.keys, keys, side="right") - 1
        idf = self.idf[place * (self.keys[place] == keys)]
        vectors = np.bincount(caption * U + column, minlength=(K + R) * U).reshape(K + R, U) * idf

        def total(rows: np.ndarray) -> np.ndarray:  # [N, U] -> [N, B, ORDERS]
            return np.array([np.bincount(group, row, B * ORDERS) for row in rows]).reshape(-1, B, ORDERS)

        clipped = np.minimum(vectors[:K, None], vectors[K:]) * vectors[K:]  # [K, R, U]
        norms = np.sqrt(total(vectors**2))
        norms[norms == 0] = 1
        cosine = total(clipped.reshape(K * R, U)).reshape(K, R, B, ORDERS) / (norms[:K, None] * norms[K:])
        lengths = (tokens > 0).sum(axis=-1).T  # [K + R, B]
        penalty = np.exp(-((lengths[:K, None] - lengths[K:]) ** 2) / (2 * SIGMA**2))  # [K, R, B]
        return (10 * (cosine.mean(axis=-1) * penalty).sum(axis=1) / self.counts[indices]).T.astype(np.float32)
