"""PTSN: Zeng, Zhu, Song and Gao, "Progressive Tree-Structured Prototype Network", ACM MM 2022.

Copy it with layers.py, search.py, backbones.py, swin.py and data/vocab.py, into one package.
Only other backbones need more: vit.py for vit-b, and for a foundation encoder also encoders.py, encoder_files.py and
weights.py. prototypes.py builds the paper's tree; docs/departures.md lists where we depart from the paper.

A dark photo with one caption, and a light one with two:

>>> try:
...     from .vocab import Vocab  # in your copy
... except ImportError:
...     from plaincap.data.vocab import Vocab
>>> captions = [["a black dog"], ["a white cat", "a white cat sleeps"]]
>>> vocab = Vocab.build([text for texts in captions for text in texts], written=False)
>>> rows = torch.tensor(vocab.pack(captions))
>>> photos = torch.stack([torch.randint(64, (64, 64, 3)), torch.randint(192, 256, (64, 64, 3))]).to(torch.uint8)

The prototypes must be set first. Calling the model then gives the paper's loss:

>>> _ = torch.manual_seed(0)
>>> model = PTSN(PTSNConfig(words=len(vocab), backbone="tiny", width=32, hidden=64, layers=1, prototypes=(4, 8)))
>>> model.set_prototypes([F.normalize(torch.randn(4, 32)), F.normalize(torch.randn(8, 32))])
>>> optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
>>> for step in range(60):
...     loss = model(photos, rows)
...     optimizer.zero_grad()
...     loss.backward()
...     optimizer.step()

The best of three beams, for the first photo:

>>> model = model.eval()
>>> tokens, scores = model.search(model.encode(photos), beam=3)
>>> vocab.decode(tokens[0, 0].tolist())
'A black dog.'
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .backbones import Intake, build_for_photos, find_backbone
from .layers import END, PAD, Decoder, Dropout, EncoderLayer, KeysValues, Memory, check_ids, described
from .search import ensemble, favour_words, search

CPU_PIXELS = 2 * 224**2  # at inference, about this many at once stay in a CPU's cache


@dataclass(frozen=True)
class PTSNConfig:
    """The architecture. The defaults are the paper's."""

    words: int  # the size of the vocabulary
    backbone: str = "swin-b"  # one of backbones.PHOTO_BACKBONES, or "foundation" with an `encoder`
    frozen: bool = False  # the backbone is not trained, so its features can be cached
    width: int = 512
    heads: int = 8
    hidden: int = 2048  # the feed-forward width
    layers: int = 3  # in the decoder
    dropout: float = 0.1  # outside the backbone
    drop_path: float = 0.5  # in the backbone
    prototypes: tuple[int, ...] = (800, 800, 2000)  # one aggregation block each, in this order
    length: int = 21  # the longest caption, with its END
    encoder: dict[str, Any] | None = None  # the fields of an encoders.NamedEncoder, which is always frozen


class Aggregation(EncoderLayer):
    """Equation 2: the grid gives the queries, and one level of frozen prototypes the keys and values."""

    prototypes: Tensor  # [1, count, width]

    def __init__(self, count: int, config: PTSNConfig) -> None:
        super().__init__(config.width, config.heads, config.hidden, config.dropout)
        self.register_buffer("prototypes", torch.zeros(1, count, config.width))


class PTSN(nn.Module):
    """Photo -> backbone -> blocks that mix prototypes into the grid, coarse to fine -> a caption decoder."""

    def __init__(self, config: PTSNConfig) -> None:
        super().__init__()
        self.config = config

        # From pixels to a grid of features.
        self.feature_width = self._name_encoder(config.encoder) if config.encoder else self._build_backbone()

        # From the grid to words.
        self.project = nn.Sequential(
            nn.Linear(self.feature_width, config.width), Dropout(config.dropout), nn.LayerNorm(config.width)
        )
        self.blocks = nn.ModuleList(Aggregation(count, config) for count in config.prototypes)
        self.prototypes_checked = False
        self.decoder = Decoder(config.words, config.width, config.heads, config.hidden, config.layers, config.dropout)

    def _build_backbone(self) -> int:
        """One from the table, whose weights are part of the model. Returns the width of its features."""
        config = self.config
        self.backbone = build_for_photos(config.backbone, config.drop_path)
        self.backbone.requires_grad_(not config.frozen)
        row = find_backbone(config.backbone)
        self.size = row.size
        self.intake = Intake(*row.normalisation, CPU_PIXELS)
        return self.backbone.width

    def _name_encoder(self, fields: dict[str, Any]) -> int:
        """A foundation encoder is no part of the state, and joins in `load_encoder`. Returns its features' width."""
        from .encoders import NamedEncoder  # here, so that a copy with Swin does without it

        encoder = NamedEncoder(**fields)
        self.backbone = nn.Module()
        self.size = encoder.size
        encoder.make_room_in(self)
        return encoder.grid_width

    def load_encoder(self, weights: str | Path | None = None) -> None:
        """Fetch the foundation encoder that the configuration names, or take the same one from `weights`."""
        from .encoders import NamedEncoder

        assert self.config.encoder is not None
        self.backbone = NamedEncoder(**self.config.encoder).load_grid(weights).to(self.intake.mean.device)

    def _blocks(self) -> list[Aggregation]:
        """self.blocks, with the type that nn.ModuleList hides."""
        return cast(list[Aggregation], list(self.blocks))

    def train(self, mode: bool = True) -> "PTSN":
        """As nn.Module's, but a frozen backbone stays in eval mode."""
        super().train(mode)
        self.backbone.train(mode and not self.config.frozen)
        return self

    def set_checkpointing(self, on: bool) -> None:
        """Recompute the backbone's activations in the backward pass, to save memory, if its config offers that."""
        config = getattr(self.backbone, "config", None)
        if hasattr(config, "checkpointing"):
            self.backbone.config = replace(self.backbone.config, checkpointing=on)

    @torch.no_grad()
    def set_prototypes(self, levels: Sequence[Tensor]) -> None:
        """One [count, width] for each block, clustered from word vectors of about unit length."""
        expected = [[count, self.config.width] for count in self.config.prototypes]
        given = [list(level.shape) for level in levels]
        if given != expected:
            raise ValueError(f"expected prototypes shaped {expected}, one tensor for each block, not {given}")

        scale = self.config.width**0.5  # the length of a vector after LayerNorm
        for block, level in zip(self._blocks(), levels, strict=True):
            block.prototypes.copy_(level * scale)
        self.prototypes_checked = True

    @torch.no_grad()
    def set_word_vectors(self, vectors: Tensor) -> None:
        """Start the embedding and the output layer from vectors of about unit length, one for each id past END."""
        first_word = END + 1
        self.decoder.embedding.weight[first_word:] = vectors * self.config.width**0.5
        self.decoder.head.weight[first_word:] = vectors

    def features(self, inputs: Tensor) -> Tensor:
        """G of equation 1, from uint8 photos [B, H, W, 3]. Cached features pass through."""
        if inputs.is_floating_point() and inputs.shape[2:] == (self.feature_width,):
            return inputs
        if inputs.dtype != torch.uint8 or inputs.shape[3:] != (3,):
            raise ValueError(
                f"expected uint8 photos [B, {self.size}, {self.size}, 3] or float features "
                f"[B, cells, {self.feature_width}], not {described(inputs)}"
            )

        grid = self.intake(self.backbone, inputs)
        if self.config.frozen:
            return grid.half()  # rounded as the cache is, so both give one result
        return grid

    def project_prototypes(self) -> list[KeysValues]:
        """Each block's keys and values. They serve every photo: once a batch in training, once in all at inference."""
        # They begin as zeros, on which the model would train without a sign. Looking waits for a GPU, so look once.
        if not self.prototypes_checked and not all(block.prototypes.any() for block in self._blocks()):
            raise ValueError("the prototypes are unset; call set_prototypes first, or build with prototypes=()")
        self.prototypes_checked = True

        return [block.attention.project(block.prototypes) for block in self._blocks()]

    def encode(self, inputs: Tensor, prototypes: list[KeysValues] | None = None) -> Memory:
        """Equation 3: progressive aggregation, coarse to fine. `prototypes` are from `project_prototypes`."""
        grid = self.project(self.features(inputs).float())  # [B, cells, width]
        if not prototypes:
            prototypes = self.project_prototypes()
        for block, level in zip(self.blocks, prototypes, strict=True):
            grid = block(grid, level)
        return self.decoder.remember(grid)

    def search(self, memory: Memory, beam: int, bonus: float = 0.0) -> tuple[Tensor, Tensor]:
        """Tokens [B, beam, T] and scores [B, beam], best first. Each word adds `bonus` to its caption's score."""
        return search_together([self], [memory], beam, bonus)

    def forward(
        self,
        photos: Tensor,
        rows: Tensor | None = None,
        smoothing: float = 0.0,
        reward: Callable[[Tensor], Tensor] | None = None,
        beam: int = 5,
    ) -> Tensor:
        """The paper's loss: `cross_entropy` for `rows` from Vocab.pack or, in the second stage, `self_critical`."""
        if rows is not None and reward is None:
            return self.cross_entropy(photos, rows, smoothing)
        if reward is not None and rows is None:
            loss, _ = self.self_critical(photos, reward, beam)
            return loss
        raise ValueError("expected either the captions' rows or, for self-critical training, a reward")

    def cross_entropy(self, inputs: Tensor, rows: Tensor, smoothing: float = 0.0) -> Tensor:
        """Equation 4, averaged over each photo's captions, which are packed in its row and share one backbone pass."""
        return self.photo_losses(inputs, rows, smoothing).mean()

    def photo_losses(self, inputs: Tensor, rows: Tensor, smoothing: float = 0.0) -> Tensor:
        """`cross_entropy` for each photo, [B]."""
        check_ids("rows", rows, (len(inputs), "tokens"), lowest=0, count=self.config.words)
        with attention_for_training():
            log_probs = self.decoder.log_probs(rows, self.encode(inputs), smoothing)
        captions_per_photo = (rows[:, 1:] == END).sum(1)
        return -log_probs.sum(1) / captions_per_photo

    def self_critical(self, inputs: Tensor, reward: Callable[[Tensor], Tensor], beam: int) -> tuple[Tensor, Tensor]:
        """Equation 6: the loss and the mean reward. `reward` takes tokens [B, beam, T] on the CPU to [B, beam]."""
        with attention_for_training():
            memory = self.encode(inputs)

        # Find the beams, without gradients or dropout.
        self.decoder.eval()
        tokens, _ = self.search(memory, beam)
        self.decoder.train(self.training)
        torch.clear_autocast_cache()  # weights cast during the search carry no gradient

        # Score them in one teacher-forced pass. They are copied first, so a GPU does this while the CPU rewards them.
        samples = tokens.cpu()
        rows = F.pad(tokens.flatten(0, 1), (1, 0), value=END)
        with attention_for_training():
            log_probs = self.decoder.log_probs(rows, memory)
        rewards = reward(samples).to(tokens.device, non_blocking=tokens.is_cuda)

        # Favour the beams that beat their photo's mean reward.
        advantage = rewards - rewards.mean(1, keepdim=True)
        caption_log_probs = log_probs.sum(1).view_as(advantage)
        loss = -(advantage * caption_log_probs).mean()
        return loss, rewards.mean()


def attention_for_training() -> AbstractContextManager:
    """On a CPU in bf16, the fused attention's backward pass is slower than the plain formula's."""
    return sdpa_kernel(SDPBackend.MATH) if torch.is_autocast_enabled("cpu") else nullcontext()


def caption_lengths(rows: Tensor) -> Tensor:
    """The mean number of tokens in the captions of each packed row, their END included: [B]."""
    targets = rows[:, 1:]
    return (targets != PAD).sum(1) / (targets == END).sum(1)


def search_together(
    models: Sequence[PTSN], memories: Sequence[Memory], beam: int, bonus: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Beam search by one model or an ensemble: tokens [B, beam, T] and scores [B, beam], best first."""
    steps = [model.decoder.stepper(memory) for model, memory in zip(models, memories, strict=True)]
    step = favour_words(ensemble(steps), bonus)
    length = max(model.config.length for model in models)
    keys, _ = memories[0].sources[0]
    return search(step, batch=len(keys), beam=beam, length=length, device=keys.device)


# Inference, by one model or several


class Searched(NamedTuple):
    """What a search gives for a batch of photos."""

    tokens: Tensor  # [B, beam, T], best first
    scores: Tensor  # [B, beam]: log-probabilities, with the bonus for each word
    features: Tensor  # [B, width]: how the first model's backbone sees each photo; see `overall`
    attention: Tensor | None = None  # [B, T, cells]: where the first model looks as it writes the best caption


def overall(grid: Tensor) -> Tensor:
    """One vector for each photo, to measure its distance from the training photos: [B, cells, width] -> [B, width]."""
    return grid.mean(1, dtype=torch.float32)


class Ensemble:
    """Captions photos by the mean word probabilities of `models`, which share a vocabulary and are in eval mode.

    Their prototypes are projected once, for all batches.
    """

    @torch.no_grad()
    def __init__(self, models: Sequence[PTSN], beam: int, bonus: float = 0.0) -> None:
        self.models = models
        self.beam = beam
        self.bonus = bonus
        self.prototypes = [model.project_prototypes() for model in models]

    @torch.no_grad()
    def search(self, inputs: Sequence[Tensor], attention: bool = False) -> Searched:
        """From each model's photos or features."""
        grids = [model.features(photos) for model, photos in zip(self.models, inputs, strict=True)]
        memories = []
        for model, grid, prototypes in zip(self.models, grids, self.prototypes, strict=True):
            memories.append(model.encode(grid, prototypes))
        tokens, scores = search_together(self.models, memories, self.beam, self.bonus)

        maps = None
        if attention:
            rows = F.pad(tokens[:, 0], (1, 0), value=END)
            maps = self.models[0].decoder.attention_maps(rows, memories[0]).cpu()
        return Searched(tokens, scores, overall(grids[0]), maps)
