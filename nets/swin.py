"""Swin Transformer (Liu and others, 2021, arXiv:2103.14030) as a grid-feature backbone.

Only attention cares where a token is, so tokens are never put back into rows between blocks: each block
reorders them once, straight from the previous block's windows into its own. That one gather is the paper's
cyclic shift, window partition and their inverses.

>>> model = Swin(SwinConfig(size=64, window=4, embed=16, depths=(2, 2), heads=(2, 4)))  # or Swin(SWIN["swin-t"])
>>> model(torch.randn(2, 3, 64, 64)).shape  # normalised images -> [B, grid, model.width]
torch.Size([2, 64, 32])

For pretrained weights: `model.load_state_dict(Swin.rename(tensors))`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class SwinConfig:
    size: int = 224  # the side of an image, in pixels
    window: int = 7  # the side of a window, in tokens
    patch: int = 4
    embed: int = 96  # the first stage's width; each later stage doubles it
    depths: tuple[int, ...] = (2, 2, 18, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    drop_path: float = 0.1  # in the last block; it rises from 0 in the first
    checkpointing: bool = False  # recompute each block in the backward pass, to save memory


SWIN = {
    "swin-t": SwinConfig(depths=(2, 2, 6, 2)),
    "swin-s": SwinConfig(drop_path=0.3),
    "swin-b": SwinConfig(embed=128, heads=(4, 8, 16, 32), drop_path=0.5),
    "swin-l": SwinConfig(embed=192, heads=(6, 12, 24, 48)),
}
SWIN |= {f"{name}-384": replace(config, size=384, window=12) for name, config in SWIN.items()}

# Applied in order: Hugging Face's names to Microsoft's, then Microsoft's to ours.
RENAMES = (
    (r"^(swin\.)?(encoder\.)?", ""),
    (r"^embeddings\.(patch_embeddings\.)?", "patch_embed."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.self", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^patch_embed\.proj(ection)?", "embed"),
    (r"^patch_embed\.norm", "embed_norm"),
    (r"^layers\.(\d+)\.blocks", r"stages.\1"),
    (r"^layers\.(\d+)\.downsample", r"merges.\1"),
    (r"relative_position_bias_table", "position_bias"),
    (r"attn\.|mlp\.", ""),
)
UNUSED = re.compile(r"^(head|classifier)\.|relative_position_index$|attn_mask$")


def into_windows(grid: Tensor, window: int) -> Tensor:
    """[side, side] -> [place in the window, window]."""
    count = len(grid) // window
    return grid.view(count, window, count, window).permute(1, 3, 0, 2).reshape(window**2, count**2)


class Block(nn.Module):
    """Attention inside (shifted) windows, then an MLP: equations 3 and 4.

    `where[row, column]` is the index of that token in the input, and `self.where` its index in the output.
    """

    order: Tensor
    offsets: Tensor
    mask: Tensor | None

    def __init__(self, width: int, heads: int, window: int, shift: int, drop_path: float, where: Tensor) -> None:
        super().__init__()
        self.heads, self.area, self.drop_path = heads, window**2, drop_path
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.position_bias = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))

        side = len(where)
        cells = into_windows(torch.arange(side**2).view(side, side).roll((-shift, -shift), (0, 1)), window)
        self.where = cells.flatten().argsort().view(side, side)
        self.register_buffer("order", where.flatten()[cells.flatten()], persistent=False)

        place = torch.arange(self.area)
        code = place // window * (2 * window - 1) + place % window
        self.register_buffer("offsets", code[:, None] - code + code[-1], persistent=False)  # [area, area]

        # The shift wraps the top and left edges round; those tokens must not see their new neighbours.
        region = (2 * (cells // side < shift) + (cells % side < shift)).T  # [windows, area]
        mask = -100.0 * (region[:, None, :, None] != region[:, None, None, :])  # [windows, 1, area, area]
        self.register_buffer("mask", mask if shift else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:  # [B, tokens, width]
        x = x.index_select(1, self.order)
        x = self.add(x, self.proj(self.attend(self.qkv(self.norm1(x)))))
        return self.add(x, self.fc2(F.gelu(self.fc1(self.norm2(x)))))

    def attend(self, qkv: Tensor) -> Tensor:
        # Each head of each window acts as a head of its own. The fused kernels then get the 4-D inputs that
        # they need without a copy, and one bias serves the whole batch.
        batch, tokens, _ = qkv.shape
        windows = tokens // self.area
        q, k, v = (t.transpose(1, 2) for t in qkv.view(batch, self.area, windows * self.heads, 3, -1).unbind(3))
        bias = self.position_bias.T[:, self.offsets].contiguous()  # [heads, area, area]
        bias = bias.expand(windows, -1, -1, -1) if self.mask is None else bias + self.mask
        out = F.scaled_dot_product_attention(q, k, v, bias.reshape(1, -1, self.area, self.area))
        return out.transpose(1, 2).reshape(batch, tokens, -1)

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        """The residual sum. In training, some images skip the branch (drop-path)."""
        if not (self.training and self.drop_path):
            return x + branch
        return torch.addcmul(x, branch, F.dropout(x.new_ones(len(x), 1, 1), self.drop_path))


class Merge(nn.Module):
    """Patch merging: each 2 x 2 tokens become one of twice the width, in row order."""

    order: Tensor

    def __init__(self, width: int, where: Tensor) -> None:
        super().__init__()
        self.norm, self.reduction = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False)
        self.register_buffer("order", into_windows(where, 2)[[0, 2, 1, 3]].T.flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:  # [B, tokens, width] -> [B, tokens / 4, 2 * width]
        return self.reduction(self.norm(x.index_select(1, self.order).view(len(x), -1, 4 * x.shape[2])))


class Swin(nn.Module):
    order: Tensor

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Conv2d(3, config.embed, config.patch, stride=config.patch)
        self.embed_norm = nn.LayerNorm(config.embed)
        self.stages, self.merges = nn.ModuleList(), nn.ModuleList()
        rates = iter(torch.linspace(0, config.drop_path, sum(config.depths), device="cpu").tolist())
        for stage, (depth, heads) in enumerate(zip(config.depths, config.heads, strict=True)):
            width, (side, rest) = config.embed << stage, divmod(config.size, config.patch << stage)
            window = min(config.window, side)
            if rest or side % window:
                raise ValueError(f"Swin's windows of {config.window} do not tile {config.size} pixels; use 224 or 384")
            where, blocks = torch.arange(side**2).view(side, side), nn.ModuleList()
            for index in range(depth):
                shift = window // 2 if index % 2 and side > window else 0
                blocks.append(block := Block(width, heads, window, shift, next(rates), where))
                where = block.where
            self.stages.append(blocks)
            if stage < len(config.depths) - 1:
                self.merges.append(Merge(width, where))
        self.width = width
        self.norm = nn.LayerNorm(width)
        self.register_buffer("order", where.flatten(), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images [B, 3, size, size] -> grid features [B, grid, width], row by row."""
        if images.shape[2:] != (self.config.size, self.config.size):
            raise ValueError(f"this Swin takes images of side {self.config.size}, not {list(images.shape[2:])}")
        x = self.embed_norm(self.embed(images).flatten(2).transpose(1, 2))
        recompute = self.config.checkpointing and torch.is_grad_enabled()
        for stage, blocks in enumerate(self.stages):
            if stage:
                x = self.merges[stage - 1](x)
            for block in blocks.children():
                x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return self.norm(x.index_select(1, self.order))

    @staticmethod
    def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Microsoft's original checkpoint, or its Hugging Face copy, as our state_dict. Ours passes unchanged."""
        ours = {}
        for name, tensor in tensors.items():
            if not UNUSED.search(name):
                for pattern, replacement in RENAMES:
                    name = re.sub(pattern, replacement, name)
                ours[name] = tensor
        if "embed.weight" in tensors:
            return ours
        # They keep all queries, then all keys, then all values. We keep each head's three together.
        for block in [name.removesuffix("position_bias") for name in ours if name.endswith("position_bias")]:
            heads = ours[block + "position_bias"].shape[-1]
            for kind in ("weight", "bias"):
                fused, parts = f"{block}qkv.{kind}", [f"{block}{part}.{kind}" for part in ("query", "key", "value")]
                if all(part in ours for part in parts):
                    ours[fused] = torch.cat([ours.pop(part) for part in parts])
                if fused in ours and len(ours[fused]) % (3 * heads) == 0:  # a misfit is refused when it is loaded
                    ours[fused] = ours[fused].unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)
        return ours
