"""Transformer layers (post-norm, ReLU) and a caption decoder with a key-value cache. Imports only torch.

The decoder reserves three token ids: PAD, UNKNOWN and END. A mask is boolean, and True where attention may go.

>>> decoder = Decoder(words=50, width=32, heads=4, hidden=64, layers=2, dropout=0.0)
>>> tokens = EncoderLayer(width=32, heads=4, hidden=64, dropout=0.0)(torch.randn(1, 9, 32))
>>> rows = torch.tensor([[END, 7, 8, END, 9, END, PAD]])  # two captions of one image
>>> decoder.log_probs(rows, decoder.remember(tokens)).shape
torch.Size([1, 6])
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

PAD = 0
UNKNOWN = 1
END = 2  # it also opens a caption, so that captions can be packed end to end
# A long text is scored in pieces; see `caption_log_probs`.
PIECE = 128  # new words in a piece, for each layer
WORDS_AT_ONCE = 1024  # whose activations and logits are held
GPU_WORDS_AT_ONCE = 8192

KeysValues = tuple[Tensor, Tensor]  # each [B, heads, S, width / heads]


class Dropout(nn.Dropout):
    """nn.Dropout, but quicker on a CPU, where torch's masks cost more than the layers they follow."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu):
            return super().forward(input)

        # Cut each 64-bit draw into four 16-bit numbers, which are uniform from -2**15 to 2**15 - 1.
        count = input.numel()
        draws = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        noise = draws.view(torch.int16)[:count].view(input.shape)

        # Drop where the noise is in the lowest share p of that range, and scale up the rest.
        keep = noise >= round(self.p * 2**16) - 2**15
        return input * keep.to(input.dtype).div_(1 - self.p)


class Attention(nn.Module):
    """Multi-head attention, self or cross.

    Queries may have g times the batch of the keys: each g consecutive rows then share one set of keys and values,
    without copying. Beams share their image this way, and a whole batch shares the prototypes.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} cannot be split into {heads} heads; make it a multiple of them")
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def _split_heads(self, x: Tensor) -> Tensor:
        """[B, S, D] -> [B, heads, S, D / heads]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _queries(self, x: Tensor, keys: Tensor) -> Tensor:
        """[B * g, T, D] -> [B, heads, g * T, D / heads]: the rows that share their keys become one long row."""
        batch = keys.size(0)
        if x.size(0) % batch:
            raise ValueError(f"{x.size(0)} rows cannot share {batch} sets of keys; give each set equally many rows")
        return self._split_heads(self.query(x).view(batch, -1, x.size(-1)))

    def project(self, source: Tensor) -> KeysValues:
        """The keys and values of what is attended to, [B, S, D]."""
        if source.ndim != 3:
            raise ValueError(f"cannot attend to a tensor shaped {list(source.shape)}; give [batch, tokens, width]")
        keys, values = self.key_value(source).chunk(2, dim=-1)
        return self._split_heads(keys), self._split_heads(values)

    def forward(self, x: Tensor, source: KeysValues, mask: Tensor | None = None) -> Tensor:
        """x is [B * g, T, D]; `source` is from `project`; mask broadcasts to [B, heads, g * T, S]."""
        _check_source(source)
        keys, values = source
        mixed = F.scaled_dot_product_attention(self._queries(x, keys), keys, values, attn_mask=mask)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))

    def weights(self, x: Tensor, source: KeysValues, mask: Tensor | None = None) -> Tensor:
        """What forward attends to, averaged over heads: [B * g, T, S]."""
        _check_source(source)
        keys, _ = source
        scores = (self._queries(x, keys) @ keys.mT).float() / math.sqrt(keys.size(-1))
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        return scores.softmax(-1).mean(1).view(x.size(0), x.size(1), -1)


def _check_source(source: KeysValues) -> None:
    if isinstance(source, Tensor):
        raise ValueError("attention takes keys and values, not the tokens to attend to; pass attention.project(tokens)")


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
        """x is [B, T, D]. To hide padding, where `present` [B, S] is False, pass mask=present[:, None, None]."""
        if source is None:
            source = self.attention.project(x)
        x = self.attention_norm(x + self.drop(self.attention(x, source, mask)))
        return self.feed_norm(x + self.drop(self.feed(x)))


class DecoderLayer(nn.Module):
    """Self-attention over the words so far, cross-attention to the image, then feed-forward."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.attention_norm = nn.LayerNorm(width)
        self.drop = Dropout(dropout)
        self.cross = EncoderLayer(width, heads, hidden, dropout)  # cross-attention and feed-forward

    def forward(
        self,
        x: Tensor,
        words: KeysValues,
        mask: Tensor | None = None,
        image: KeysValues | None = None,
        image_mask: Tensor | None = None,
    ) -> Tensor:
        """`words` are from self.attention.project, and `image` from self.cross.attention.project.

        Without an image it stops after self-attention, and so gives the input of the cross-attention.
        """
        # Self-attention.
        x = self.attention_norm(x + self.drop(self.attention(x, words, mask)))
        if image is None:
            return x

        # Cross-attention, then feed-forward.
        return self.cross(x, image, image_mask)


class Memory(NamedTuple):
    """The encoder's output as each decoder layer sees it, projected once for all steps, beams and captions."""

    sources: list[KeysValues]  # one for each layer
    mask: Tensor | None  # [B, 1, 1, S]


class Decoder(nn.Module):
    """Predicts each word from the words before it and a Memory. With a `window`, a layer looks only that far back."""

    frequencies: Tensor  # of the sines and cosines that encode a position

    def __init__(
        self, words: int, width: int, heads: int, hidden: int, layers: int, dropout: float, window: int = 0
    ) -> None:
        super().__init__()
        self.window = window
        if width % 2:
            raise ValueError(f"a width of {width} cannot hold pairs of sines and cosines; make it even")
        self.embedding = nn.Embedding(words, width)
        self.drop = Dropout(dropout)
        self.layers = nn.ModuleList(DecoderLayer(width, heads, hidden, dropout) for _ in range(layers))
        self.head = nn.Linear(width, words, bias=False)
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, width, 2) / width), persistent=False)

    def _layers(self) -> list[DecoderLayer]:
        """self.layers, with the type that nn.ModuleList hides."""
        return cast(list[DecoderLayer], list(self.layers))

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None] * self.frequencies
        return self.drop(self.embedding(tokens) + torch.cat([angles.sin(), angles.cos()], dim=-1))

    def _embed_rows(self, tokens: Tensor, first: Tensor | int = 0) -> tuple[Tensor, Tensor]:
        """The first layer's input [N, T, D] and the self-attention mask [N, 1, T, T], for rows of packed captions."""
        # A token's caption starts at the latest END, and its position is counted from there.
        index = torch.arange(tokens.size(1), device=tokens.device)
        start = torch.where(tokens == END, index, 0).cummax(1).values  # [N, T]
        x = self._embed(tokens, index - start + first)

        # It sees from that start up to itself.
        if self.window:
            start = start.maximum(index - self.window)
        not_before_start = start[..., None] <= index  # [N, T, T]
        not_ahead = index <= index[:, None]  # [T, T]
        return x, (not_before_start & not_ahead)[:, None]

    def hidden_states(self, tokens: Tensor, memory: Memory, first: Tensor | int = 0) -> Tensor:
        """The last layer's output, [N, T, D]. Rows from the middle of a caption begin at position `first`, [N, 1]."""
        x, mask = self._embed_rows(tokens, first)
        for layer, image in zip(self._layers(), memory.sources, strict=True):
            x = layer(x, layer.attention.project(x), mask, image, memory.mask)
        return x

    def remember(self, encoded: Tensor, present: Tensor | None = None) -> Memory:
        """encoded is [B, S, D]; present, [B, S], is False at padding."""
        sources = [layer.cross.attention.project(encoded) for layer in self._layers()]
        if present is None:
            return Memory(sources, None)

        # Attention would add a mask of ones and zeros to its scores, and so hide nothing.
        if present.dtype != torch.bool or present.ndim != 2:
            raise ValueError(
                f"present is {present.dtype} {list(present.shape)}; give booleans [batch, tokens], False at padding"
            )
        return Memory(sources, present[:, None, None])

    def forward(self, tokens: Tensor, memory: Memory) -> Tensor:
        """Logits of each next word: [B * g, T] -> [B * g, T, words]."""
        return self.head(self.hidden_states(tokens, memory))

    def log_probs(self, rows: Tensor, memory: Memory, smoothing: float = 0.0) -> Tensor:
        """Teacher forcing: the log-probability of each of rows[:, 1:].

        A row is END, then captions that each close with END, then PAD, which scores 0.
        """
        # Reading a value would stall a GPU, so only a CPU checks.
        if rows.is_cpu and (rows[:, 0] != END).any():
            raise ValueError(f"a row does not open with END, as every search does; put the id {END} before its words")
        hidden = self.hidden_states(rows[:, :-1], memory).flatten(0, 1)
        targets = rows[:, 1:].flatten()

        # The output layer is the costliest, so a CPU skips the padding. Counting it would stall a GPU.
        kept = (targets != PAD).nonzero()[:, 0] if rows.is_cpu else torch.arange(len(targets), device=rows.device)
        logits = self.head(hidden.index_select(0, kept)).float()
        losses = F.cross_entropy(logits, targets[kept], ignore_index=PAD, reduction="none", label_smoothing=smoothing)

        # Put each loss back in its place.
        losses = losses.new_zeros(len(targets)).index_copy(0, kept, losses)
        return -losses.view(len(rows), -1)

    def attention_maps(self, rows: Tensor, memory: Memory) -> Tensor:
        """Where the last layer looks as it writes each of rows[:, 1:]: [N, T, S]."""
        *earlier, last = self._layers()
        x, mask = self._embed_rows(rows[:, :-1])
        for layer, image in zip(earlier, memory.sources[:-1], strict=True):
            x = layer(x, layer.attention.project(x), mask, image, memory.mask)

        # Of the last layer, run only what comes before its cross-attention.
        x = last(x, last.attention.project(x), mask)
        return last.cross.attention.weights(x, memory.sources[-1], memory.mask)

    def stepper(self, memory: Memory) -> Callable[[Tensor, Tensor | None], Tensor]:
        """A step function for search.py, good for one search: it keeps the keys and values of the words so far."""
        layers = self._layers()
        cache: list[KeysValues | None] = [None] * len(layers)
        position = 0

        def step(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal position
            x = self._embed(tokens, torch.full_like(tokens, position))[:, None]  # [N, 1, D]
            for i, (layer, image) in enumerate(zip(layers, memory.sources, strict=True)):
                cache[i] = _extend(cache[i], layer.attention.project(x), parents, self.window)
                x = layer(x, cache[i], None, image, memory.mask)
            position += 1
            return self.head(x[:, 0]).float().log_softmax(-1)

        return step


def _extend(past: KeysValues | None, new: KeysValues, parents: Tensor | None, window: int) -> KeysValues:
    """Append one word's keys and values to those of the row that it continues."""
    if past is None:
        return new

    past_keys, past_values = past
    if window:
        past_keys = past_keys[:, :, -window:]
        past_values = past_values[:, :, -window:]
    if parents is not None:
        past_keys = past_keys.index_select(0, parents)
        past_values = past_values.index_select(0, parents)
    new_keys, new_values = new
    return torch.cat([past_keys, new_keys], dim=2), torch.cat([past_values, new_values], dim=2)


def caption_log_probs(decoder: Decoder, rows: Tensor, memory: Memory) -> Tensor:
    """The log-probability of each row's one caption, [B].

    With a window, the cost grows only in step with the words, as whole reports need. The text is cut into pieces that
    overlap by what the decoder can see, and together they give exactly the loss of the whole.
    """
    if not decoder.window:
        return decoder.log_probs(rows, memory).sum(1)

    # Cut each row into pieces. All but the first open with words that are read, but not scored again.
    overlap = decoder.window * len(decoder.layers)
    stride = PIECE * len(decoder.layers)
    size = overlap + stride + 1
    pieces = F.pad(rows, (0, size), value=PAD).unfold(1, size, stride)  # [B, pieces, size]
    targets = pieces[..., 1:].clone()
    targets[:, 1:, :overlap] = PAD

    # A CPU drops the pieces of padding, so that a short report costs nothing for being beside a long one.
    # Counting them would stall a GPU, which scores them all.
    if rows.is_cpu:
        owners, numbers = (targets != PAD).any(-1).nonzero().unbind(1)
    else:
        pieces_a_row = pieces.size(1)
        every_piece = torch.arange(len(rows) * pieces_a_row, device=rows.device)
        owners = every_piece // pieces_a_row
        numbers = every_piece % pieces_a_row

    def score(owner: Tensor, number: Tensor) -> Tensor:
        sources = [(keys[owner], values[owner]) for keys, values in memory.sources]
        theirs = Memory(sources, None if memory.mask is None else memory.mask[owner])
        hidden = decoder.hidden_states(pieces[owner, number, :-1], theirs, first=stride * number[:, None])
        wanted = targets[owner, number]
        if not rows.is_cpu:
            logits = decoder.head(hidden).float().flatten(0, 1)
            losses = F.cross_entropy(logits, wanted.flatten(), ignore_index=PAD, reduction="none")
            return -losses.view_as(wanted).sum(1)

        # A CPU skips the padding in the output layer too.
        scored = wanted != PAD
        losses = F.cross_entropy(decoder.head(hidden[scored]).float(), wanted[scored], reduction="none")
        return -losses.new_zeros(wanted.shape).masked_scatter(scored, losses).sum(1)

    # A few pieces at a time. The backward pass works each group out again, so that nothing of it is held.
    words_at_once = WORDS_AT_ONCE if rows.is_cpu else GPU_WORDS_AT_ONCE
    count = max(1, words_at_once // stride)
    groups = zip(owners.split(count), numbers.split(count), strict=True)
    scores = torch.cat([checkpoint(score, *group, use_reentrant=False) for group in groups])
    return scores.new_zeros(len(rows)).index_add(0, owners, scores)


def described(value: object) -> str:
    """For an error: what was given in place of the expected tensor."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


def check_ids(name: str, ids: Tensor, shape: tuple[int | str, ...], lowest: int, count: int) -> None:
    """Refuse all but int64 values from `lowest` to `count` - 1, in this shape, where a word stands for any size."""
    fits = isinstance(ids, Tensor) and ids.dtype == torch.int64 and ids.ndim == len(shape)
    if not fits or any(isinstance(size, int) and size != own for size, own in zip(shape, ids.shape, strict=True)):
        raise ValueError(f"expected {name} as int64 [{', '.join(map(str, shape))}], not {described(ids)}")

    # Reading a value would stall a GPU, so only a CPU checks them.
    if ids.is_cpu and ((ids < lowest) | (ids >= count)).any():
        raise ValueError(f"expected {name} from {lowest} to {count - 1}, not from {int(ids.min())} to {int(ids.max())}")
