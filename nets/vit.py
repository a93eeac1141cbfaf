"""Vision Transformer (Dosovitskiy and others, 2021, arXiv:2010.11929) as a grid-feature backbone."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class ViTConfig:
    size: int = 224  # the side of an image, in pixels
    patch: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    drop_path: float = 0.1  # in the last block; it rises from 0 in the first
    checkpointing: bool = False  # recompute each block in the backward pass, to save memory


VIT = {"vit-b": ViTConfig()}

# Hugging Face's names to ours, applied in order.
RENAMES = (
    (r"^(vit\.)?(embeddings\.|encoder\.)?", ""),
    (r"^patch_embeddings\.projection", "embed"),
    (r"^position_embeddings", "positions"),
    (r"^layernorm\.", "norm."),
    (r"^layer\.", "blocks."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention\.", ""),
    (r"attention\.output\.dense", "proj"),
    (r"intermediate\.dense", "fc1"),
    (r"output\.dense", "fc2"),
)


def renamed(tensors: Mapping[str, Tensor], renames: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor
    return ours


class Block(nn.Module):
    """A pre-norm transformer block, shared with CLIP's text tower."""

    def __init__(
        self, width: int, heads: int, eps: float, activation: Callable[[Tensor], Tensor], drop_path: float = 0.0
    ) -> None:
        super().__init__()
        self.heads, self.activation, self.drop_path = heads, activation, drop_path
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.query, self.key, self.value, self.proj = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, causal: bool = False) -> Tensor:  # [B, tokens, width]
        normed = self.norm1(x)
        q, k, v = (f(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = self.add(x, self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)))
        return self.add(x, self.fc2(self.activation(self.fc1(self.norm2(x)))))

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        """The residual sum. In training, some images skip the branch (drop-path)."""
        if not (self.training and self.drop_path):
            return x + branch
        return torch.addcmul(x, branch, F.dropout(x.new_ones(len(x), 1, 1), self.drop_path))


class ViT(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, self.width = config, config.width
        self.embed = nn.Conv2d(3, self.width, config.patch, stride=config.patch)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, self.width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + (config.size // config.patch) ** 2, self.width))
        rates = torch.linspace(0, config.drop_path, config.depth, device="cpu").tolist()
        self.blocks = nn.ModuleList(Block(self.width, config.heads, 1e-12, F.gelu, rate) for rate in rates)
        self.norm = nn.LayerNorm(self.width, 1e-12)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images [B, 3, size, size] -> grid features [B, grid, width], without the class token."""
        if images.shape[2:] != (self.config.size, self.config.size):
            raise ValueError(f"this ViT takes images of side {self.config.size}, not {list(images.shape[2:])}")
        x = self.embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1) + self.positions
        recompute = self.config.checkpointing and torch.is_grad_enabled()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return self.norm(x[:, 1:])

    @staticmethod
    def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A Hugging Face checkpoint under our names. Ours passes unchanged."""
        return renamed(tensors, RENAMES)
