"""PTSN: Zeng, Zhu, Song and Gao, "Progressive Tree-Structured Prototype Network", ACM MM 2022.

Copy it with layers.py, search.py, pixels.py, convnet.py, swin.py and vit.py, into one package. prototypes.py
builds the tree; docs/departures.md lists where we depart from the paper.

>>> model = PTSN(PTSNConfig(words=40, backbone="tiny", width=32, hidden=64, prototypes=(4, 8))).eval()
>>> model.set_prototypes([torch.randn(4, 32), torch.randn(8, 32)])
>>> photos = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
>>> tokens, scores = model.search(model.encode(photos), beam=3)
>>> scores.shape
torch.Size([2, 3])
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convnet import TinyNet
from .layers import END, Decoder, Dropout, EncoderLayer, KeysValues, Memory
from .pixels import IMAGENET, Intake
from .search import ensemble, favour_words, search
from .swin import SWIN, Swin
from .vit import VIT, ViT

BACKBONES = (*SWIN, *VIT, "tiny")


@dataclass(frozen=True)
class PTSNConfig:
    words: int
    backbone: str = "swin-b"
    frozen: bool = False  # the backbone is not trained, so its features can be cached
    width: int = 512
    heads: int = 8
    hidden: int = 2048
    layers: int = 3
    dropout: float = 0.1
    drop_path: float = 0.5
    prototypes: tuple[int, ...] = (800, 800, 2000)  # one aggregation block each, in this order
    length: int = 21  # the longest caption, with its END


def build_backbone(name: str, drop_path: float = 0.0) -> tuple[Swin | ViT | TinyNet, int]:
    """A backbone that gives grid features, and the side of the pictures that it takes."""
    if name in SWIN:
        return Swin(replace(SWIN[name], drop_path=drop_path)), SWIN[name].size
    if name in VIT:
        return ViT(replace(VIT[name], drop_path=drop_path)), VIT[name].size
    return TinyNet((16, 32, 64, 96), pooled=False), 64


class Aggregation(EncoderLayer):
    """Equation 2: the grid asks, and one level of frozen prototypes answers."""

    def __init__(self, count: int, config: PTSNConfig) -> None:
        super().__init__(config.width, config.heads, config.hidden, config.dropout)
        self.prototypes: Tensor
        self.register_buffer("prototypes", torch.zeros(1, count, config.width))


class PTSN(nn.Module):
    def __init__(self, config: PTSNConfig) -> None:
        super().__init__()
        self.config = c = config
        self.backbone, self.size = build_backbone(c.backbone, c.drop_path)
        self.backbone.requires_grad_(not c.frozen)
        self.intake = Intake(*(((0.5,) * 3,) * 2 if c.backbone in VIT else IMAGENET), cpu_pixels=2 * 224**2)
        self.project = nn.Sequential(nn.Linear(self.backbone.width, c.width), Dropout(c.dropout), nn.LayerNorm(c.width))
        self.blocks = nn.ModuleList(Aggregation(count, c) for count in c.prototypes)
        self.decoder = Decoder(c.words, c.width, c.heads, c.hidden, c.layers, c.dropout)

    def _blocks(self) -> list[Aggregation]:
        return [block for block in self.blocks if isinstance(block, Aggregation)]

    def train(self, mode: bool = True) -> "PTSN":
        super().train(mode)
        self.backbone.train(mode and not self.config.frozen)
        return self

    def set_checkpointing(self, on: bool) -> None:
        """Recompute the backbone's activations in the backward pass, to save memory."""
        backbone: Any = self.backbone
        if isinstance(self.backbone, Swin | ViT):
            backbone.config = replace(backbone.config, checkpointing=on)

    @torch.no_grad()
    def set_prototypes(self, levels: Sequence[Tensor]) -> None:
        """One [count, width] for each block, clustered from word vectors of about unit length."""
        for block, level in zip(self._blocks(), levels, strict=True):
            block.prototypes.copy_(level * self.config.width**0.5)

    @torch.no_grad()
    def set_word_vectors(self, vectors: Tensor) -> None:
        """Start the embedding and the output layer from vectors of about unit length, one for each id past END."""
        self.decoder.embedding.weight[END + 1 :] = vectors * self.config.width**0.5
        self.decoder.head.weight[END + 1 :] = vectors

    def features(self, inputs: Tensor) -> Tensor:
        """G of equation 1, from uint8 photos [B, H, W, 3]. Cached features pass through."""
        if inputs.dtype != torch.uint8:
            return inputs
        grid = self.intake(self.backbone, inputs)
        return grid.half() if self.config.frozen else grid  # rounded as the cache is, so both give one result

    def project_prototypes(self) -> list[KeysValues]:
        """The same for every photo: once a batch in training, once in all at inference."""
        return [block.attention.project(block.prototypes) for block in self._blocks()]

    def encode(self, inputs: Tensor, prototypes: list[KeysValues] | None = None) -> Memory:
        """Equation 3: progressive aggregation, coarse to fine."""
        grid = self.project(self.features(inputs).float())  # [B, cells, width]
        for block, level in zip(self._blocks(), prototypes or self.project_prototypes(), strict=True):
            grid = block(grid, level)
        return self.decoder.remember(grid)

    def search(self, memory: Memory, beam: int, bonus: float = 0.0) -> tuple[Tensor, Tensor]:
        return search_together([self], [memory], beam, bonus)

    def cross_entropy(self, inputs: Tensor, rows: Tensor, smoothing: float = 0.0) -> Tensor:
        """Equation 4, averaged over each photo's captions, which are packed in its row and share one backbone pass."""
        log_probs = self.decoder.log_probs(rows, self.encode(inputs), smoothing)
        return -(log_probs.sum(1) / (rows[:, 1:] == END).sum(1)).mean()

    def self_critical(self, inputs: Tensor, reward: Callable[[Tensor], Tensor], beam: int) -> tuple[Tensor, Tensor]:
        """Equation 6: the loss and the mean reward. `reward` takes tokens [B, beam, T] on the CPU to [B, beam].

        The beams are found without gradients or dropout, and then scored in one teacher-forced pass.
        """
        memory = self.encode(inputs)
        self.decoder.eval()
        tokens, _ = self.search(memory, beam)
        self.decoder.train(self.training)
        torch.clear_autocast_cache()  # weights cast during the search carry no gradient
        samples = tokens.cpu()
        log_probs = self.decoder.log_probs(F.pad(tokens.flatten(0, 1), (1, 0), value=END), memory)
        rewards = reward(samples).to(tokens.device, non_blocking=tokens.is_cuda)  # a GPU is busy scoring meanwhile
        advantage = rewards - rewards.mean(1, keepdim=True)
        return -(advantage * log_probs.sum(1).view_as(advantage)).mean(), rewards.mean()


def search_together(
    models: Sequence[PTSN], memories: Sequence[Memory], beam: int, bonus: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Beam search by one model or an ensemble: tokens [B, beam, T] and scores [B, beam], best first."""
    step = ensemble([model.decoder.stepper(memory) for model, memory in zip(models, memories, strict=True)])
    keys, length = memories[0].sources[0][0], max(model.config.length for model in models)
    return search(favour_words(step, bonus), len(keys), beam, length, keys.device)
