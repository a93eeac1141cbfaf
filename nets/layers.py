"""Transformer layers (post-norm, ReLU) and a caption decoder with a key-value cache. Imports only torch.

>>> decoder = Decoder(words=50, width=32, heads=4, hidden=64, layers=2, dropout=0.0)
>>> tokens = EncoderLayer(width=32, heads=4, hidden=64, dropout=0.0)(torch.randn(1, 9, 32))
>>> rows = torch.tensor([[END, 7, 8, END, 9, END, PAD]])  # two captions of one image
>>> decoder.log_probs(rows, decoder.remember(tokens)).shape
torch.Size([1, 6])
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PAD, UNKNOWN, END = 0, 1, 2  # END also opens a caption, so that captions can be packed end to end
KeysValues = tuple[Tensor, Tensor]  # each [B, heads, S, width / heads]


class Dropout(nn.Dropout):
    """On a CPU, torch's masks cost more than the layers they follow. This cuts four out of each 64-bit draw."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        bits = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        noise = bits.view(torch.int16)[: input.numel()].view(input.shape)
        return input * (noise >= round(self.p * 2**16) - 2**15).to(input.dtype).div_(1 - self.p)


class Attention(nn.Module):
    """Multi-head attention, self or cross.

    Queries may have g times the batch of the keys: each g consecutive rows then share one set of keys and values,
    without copying. Beams share their image this way, and a whole batch shares the prototypes.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [B, S, D] -> [B, heads, S, D / heads]

    def _queries(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._split(self.query(x).view(len(keys), -1, x.size(-1)))

    def project(self, source: Tensor) -> KeysValues:
        keys, values = self.key_value(source).chunk(2, dim=-1)
        return self._split(keys), self._split(values)

    def forward(self, x: Tensor, source: KeysValues, mask: Tensor | None = None) -> Tensor:
        """x is [B * g, T, D]; mask broadcasts to [B, heads, g * T, S] and is True where attention may go."""
        mixed = F.scaled_dot_product_attention(self._queries(x, source[0]), *source, attn_mask=mask)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))

    def weights(self, x: Tensor, source: KeysValues, mask: Tensor | None = None) -> Tensor:
        """What forward attends to, averaged over heads: [B * g, T, S]."""
        keys = source[0]
        scores = (self._queries(x, keys) @ keys.mT).float() / math.sqrt(keys.size(-1))
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        return scores.softmax(-1).mean(1).view(*x.shape[:2], -1)


class EncoderLayer(nn.Module):
    """Attention, then feed-forward. It attends to its own input unless it is given other keys and values."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.attention_norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), Dropout(dropout), nn.Linear(hidden, width))
        self.feed_norm = nn.LayerNorm(width)
        self.drop = Dropout(dropout)

    def forward(self, x: Tensor, source: KeysValues | None = None, mask: Tensor | None = None) -> Tensor:
        x = self.attention_norm(x + self.drop(self.attention(x, source or self.attention.project(x), mask)))
        return self.feed_norm(x + self.drop(self.feed(x)))


class DecoderLayer(nn.Module):
    """Attention over the words so far, followed by an encoder layer that attends to the image."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.attention_norm = nn.LayerNorm(width)
        self.drop = Dropout(dropout)
        self.cross = EncoderLayer(width, heads, hidden, dropout)

    def forward(self, x: Tensor, words: KeysValues, mask: Tensor | None = None) -> Tensor:
        """The first half alone; Decoder applies `cross` to its result."""
        return self.attention_norm(x + self.drop(self.attention(x, words, mask)))


class Memory(NamedTuple):
    """The encoder's output as each decoder layer sees it, projected once for all steps, beams and captions."""

    sources: list[KeysValues]
    mask: Tensor | None  # [B, 1, 1, S]


class Decoder(nn.Module):
    """Predicts each word from the words before it and a Memory."""

    def __init__(self, words: int, width: int, heads: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.drop = Dropout(dropout)
        self.layers = nn.ModuleList(DecoderLayer(width, heads, hidden, dropout) for _ in range(layers))
        self.head = nn.Linear(width, words, bias=False)
        self.frequencies: Tensor
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, width, 2) / width), persistent=False)

    def _stack(self) -> list[DecoderLayer]:
        return [layer for layer in self.layers if isinstance(layer, DecoderLayer)]

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None] * self.frequencies
        return self.drop(self.embedding(tokens) + torch.cat([angles.sin(), angles.cos()], dim=-1))

    def remember(self, encoded: Tensor, present: Tensor | None = None) -> Memory:
        """encoded is [B, S, D]; present, [B, S], is False at padding."""
        sources = [layer.cross.attention.project(encoded) for layer in self._stack()]
        return Memory(sources, None if present is None else present[:, None, None])

    def _read(self, tokens: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """The last layer's output and its cross-attention's input. A word sees back to the END before it."""
        index = torch.arange(tokens.size(1), device=tokens.device)
        start = torch.where(tokens == END, index, 0).cummax(1).values  # [N, T]
        mask = ((start[..., None] <= index) & (index <= index[:, None]))[:, None]  # [N, 1, T, T]
        x = asked = self._embed(tokens, index - start)
        for layer, source in zip(self._stack(), memory.sources, strict=True):
            asked = layer(x, layer.attention.project(x), mask)
            x = layer.cross(asked, source, memory.mask)
        return x, asked

    def forward(self, tokens: Tensor, memory: Memory) -> Tensor:
        """Logits of each next word: [B * g, T] -> [B * g, T, words]."""
        return self.head(self._read(tokens, memory)[0])

    def log_probs(self, rows: Tensor, memory: Memory, smoothing: float = 0.0) -> Tensor:
        """Teacher forcing. A row is END, then captions that each close with END, then PAD, which scores 0."""
        x, targets = self._read(rows[:, :-1], memory)[0].flatten(0, 1), rows[:, 1:].flatten()
        # The output layer is the costliest, so a CPU skips the padding. Counting it would stall a GPU.
        kept = (targets != PAD).nonzero()[:, 0] if rows.is_cpu else torch.arange(len(targets), device=rows.device)
        logits = self.head(x.index_select(0, kept)).float()
        loss = F.cross_entropy(logits, targets[kept], ignore_index=PAD, reduction="none", label_smoothing=smoothing)
        return -loss.new_zeros(len(targets)).index_copy(0, kept, loss).view(len(rows), -1)

    def attention_maps(self, rows: Tensor, memory: Memory) -> Tensor:
        """Where the last layer looks as it writes each of rows[:, 1:]: [N, T, S]."""
        asked = self._read(rows[:, :-1], memory)[1]
        return self._stack()[-1].cross.attention.weights(asked, memory.sources[-1], memory.mask)

    def stepper(self, memory: Memory) -> Callable[[Tensor, Tensor | None], Tensor]:
        """A function for search.py that takes one word a row and keeps the keys and values of those before."""
        past: list[KeysValues] = []

        def step(tokens: Tensor, parents: Tensor | None) -> Tensor:
            position = past[0][0].size(2) if past else 0
            x = self._embed(tokens, torch.full_like(tokens, position))[:, None]  # [N, 1, D]
            for i, (layer, source) in enumerate(zip(self._stack(), memory.sources, strict=True)):
                keys, values = layer.attention.project(x)
                if position:
                    old = past[i] if parents is None else [part.index_select(0, parents) for part in past[i]]
                    keys, values = torch.cat([old[0], keys], dim=2), torch.cat([old[1], values], dim=2)
                past[i : i + 1] = [(keys, values)]
                x = layer.cross(layer(x, (keys, values)), source, memory.mask)
            return self.head(x[:, 0]).float().log_softmax(-1)

        return step
