"""Vision Transformer (Dosovitskiy and others, 2021, arXiv:2010.11929) as a grid-feature backbone.

Its options are what DINOv2 and the pathology encoders add: LayerScale, a SwiGLU MLP and register tokens.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

MLP_RATIO = 4  # the MLP's hidden width over the model's
INIT_STD = 0.02  # of the class token, the registers and the positions, at the start


@dataclass(frozen=True)
class ViTConfig:
    """The defaults are ViT-B/16's."""

    size: int = 224  # the side of an image, in pixels
    patch: int = 16  # the side of the square that becomes one token
    width: int = 768
    depth: int = 12
    heads: int = 12
    drop_path: float = 0.1  # in the last block; it rises from 0 in the first
    checkpointing: bool = False  # recompute each block in the backward pass, to save memory
    eps: float = 1e-12  # of the layer norms
    mlp_width: int | None = None  # the MLP's hidden width, if it is not MLP_RATIO * width
    swiglu: bool = False  # a gated MLP with SiLU, in place of the plain one with GELU
    layer_scale: bool = False  # a learnt factor for each channel of each residual branch
    registers: int = 0  # more learnt tokens between the class token and the patches
    prefix_positions: int = 1  # tokens before the patches that have a position: 0, 1 (the class token) or all


VIT = {"vit-b": ViTConfig()}

# Hugging Face's names to ours, applied in order.
RENAMES = (
    (r"^(vit\.)?(embeddings\.|encoder\.)?", ""),
    (r"^patch_embeddings\.projection", "embed"),
    (r"^position_embeddings", "positions"),
    (r"^layernorm\.", "norm."),
    (r"^layers?\.", "blocks."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention\.", ""),
    (r"attention\.output\.dense", "proj"),
    (r"intermediate\.dense", "fc1"),
    (r"output\.dense", "fc2"),
    # Those of transformers 5's state_dict, which its files do not use.
    (r"attention\.q_proj", "query"),
    (r"attention\.k_proj", "key"),
    (r"attention\.v_proj", "value"),
    (r"attention\.o_proj", "proj"),
    (r"mlp\.(fc[12])\.", r"\1."),
)


def renamed(tensors: Mapping[str, Tensor], renames: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    """The same tensors, with each (pattern, replacement) applied to their names in turn."""
    ours = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor
    return ours


class Block(nn.Module):
    """A pre-norm transformer block, shared with CLIP's text tower."""

    def __init__(self, config: ViTConfig, activation: Callable[[Tensor], Tensor], drop_path: float = 0.0) -> None:
        super().__init__()
        self.heads = config.heads
        self.activation = activation
        self.drop_path = drop_path
        self.gated = config.swiglu
        width = config.width
        self.norm1 = nn.LayerNorm(width, config.eps)
        self.norm2 = nn.LayerNorm(width, config.eps)

        # Self-attention.
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.proj = nn.Linear(width, width)

        # The MLP. When it is gated, fc1 gives the gates and then the values.
        hidden = config.mlp_width or MLP_RATIO * width
        self.fc1 = nn.Linear(width, 2 * hidden if self.gated else hidden)
        self.fc2 = nn.Linear(hidden, width)

        # LayerScale, for the attention and for the MLP.
        self.scale1 = nn.Parameter(torch.ones(width)) if config.layer_scale else None
        self.scale2 = nn.Parameter(torch.ones(width)) if config.layer_scale else None

    def forward(self, x: Tensor, causal: bool = False, first_only: bool = False) -> Tensor:
        """[B, tokens, width] -> the same. With `causal`, a token sees only itself and those before it.

        With `first_only`, just the first token's output [B, 1, width] is computed, which spares most of the work.
        """
        context = self.norm1(x)
        queries = context
        if first_only:
            x = x[:, :1]
            queries = context[:, :1]
        x = self.add(x, self.attention(queries, context, causal), self.scale1)
        return self.add(x, self.mlp(self.norm2(x)), self.scale2)

    def attention(self, queries: Tensor, context: Tensor, causal: bool) -> Tensor:
        q = self.split_heads(self.query(queries))
        k = self.split_heads(self.key(context))
        v = self.split_heads(self.value(context))
        if q.is_cpu and q.dtype == torch.bfloat16 and not (causal or q.requires_grad):
            # Plain products reach the CPU's bf16 units. On AMD's, the fused kernel takes 2.5 times as long.
            scores = (q * q.size(-1) ** -0.5) @ k.transpose(2, 3)
            mixed = scores.softmax(dim=-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, tokens, width] -> [B, heads, tokens, width / heads]."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def mlp(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self.fc2(self.activation(self.fc1(x)))
        gates, values = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(self.activation(gates) * values)

    def add(self, x: Tensor, branch: Tensor, scale: Tensor | None = None) -> Tensor:
        """The residual sum, x + scale * branch. In training, some images skip the branch (drop-path)."""
        factor = scale
        if self.training and self.drop_path > 0:
            kept = F.dropout(x.new_ones(len(x), 1, 1), self.drop_path)  # for each image, 0 or 1 / (1 - drop_path)
            factor = kept if scale is None else kept * scale
        if factor is None:
            return x + branch
        return torch.addcmul(x, branch, factor)  # one pass over memory, so the factor costs nothing


def learnt_tokens(count: int, width: int) -> nn.Parameter:
    """[1, count, width], small and random at the start."""
    tokens = torch.empty(1, count, width)
    if not tokens.is_meta:  # there it has no values, and drawing them makes torch spend seconds on imports
        tokens.normal_().mul_(INIT_STD)
    return nn.Parameter(tokens)


class ViT(nn.Module):
    """Cuts an image into patches, puts a class token before them, and passes all through the blocks."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.width = config.width

        # From pixels to tokens.
        patches = (config.size // config.patch) ** 2
        self.embed = nn.Conv2d(3, self.width, config.patch, stride=config.patch)
        self.cls_token = learnt_tokens(1, self.width)
        self.positions = learnt_tokens(config.prefix_positions + patches, self.width)
        self.registers = learnt_tokens(config.registers, self.width) if config.registers else None

        # The rates are made on the CPU so that they can be read when the model is built on the meta device.
        drop_rates = torch.linspace(0, config.drop_path, config.depth, device="cpu").tolist()
        activation = F.silu if config.swiglu else F.gelu
        self.blocks = nn.ModuleList(Block(config, activation, rate) for rate in drop_rates)
        self.norm = nn.LayerNorm(self.width, config.eps)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images [B, 3, size, size] -> grid features [B, grid, width]: the patches' tokens alone."""
        return self.norm(self.encode(images)[:, 1 + self.config.registers :])

    def encode(self, images: Tensor) -> Tensor:
        """The last block's output, for all of `tokens`."""
        x = self.tokens(images)
        recompute = self.config.checkpointing and torch.is_grad_enabled()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return x

    def tokens(self, images: Tensor) -> Tensor:
        """The first block's input [B, tokens, width]: the class token, the registers, then the patches row by row."""
        if images.shape[2:] != (self.config.size, self.config.size):
            raise ValueError(f"this ViT takes images of side {self.config.size}, not {list(images.shape[2:])}")
        patches = self.embed(images).flatten(2).transpose(1, 2)

        prefix: Tensor = self.cls_token
        if self.registers is not None:
            prefix = torch.cat([prefix, self.registers], dim=1)
        x = torch.cat([prefix.expand(len(images), -1, -1), patches], dim=1)
        return x + self.token_positions()

    def token_positions(self) -> Tensor:
        """[1, tokens, width], with zeros for those tokens before the patches that have no position."""
        placed = self.config.prefix_positions
        unplaced = 1 + self.config.registers - placed
        if unplaced == 0:
            return self.positions
        zeros = self.positions.new_zeros(1, unplaced, self.width)
        return torch.cat([self.positions[:, :placed], zeros, self.positions[:, placed:]], dim=1)

    @staticmethod
    def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A Hugging Face checkpoint under our names. Ours passes unchanged."""
        return renamed(tensors, RENAMES)
