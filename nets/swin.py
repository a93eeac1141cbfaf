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
    """The architecture. SWIN has the published sizes."""

    size: int = 224  # the side of an image, in pixels
    window: int = 7  # the side of a window, in tokens
    patch: int = 4  # the side of a token, in pixels
    embed: int = 96  # the first stage's width; each later stage doubles it
    depths: tuple[int, ...] = (2, 2, 18, 2)  # the blocks in each stage
    heads: tuple[int, ...] = (3, 6, 12, 24)  # in each stage
    drop_path: float = 0.1  # in the last block; it rises from 0 in the first
    checkpointing: bool = False  # recompute each block in the backward pass, to save memory


SWIN = {
    "swin-t": SwinConfig(depths=(2, 2, 6, 2)),
    "swin-s": SwinConfig(drop_path=0.3),
    "swin-b": SwinConfig(embed=128, heads=(4, 8, 16, 32), drop_path=0.5),
    "swin-l": SwinConfig(embed=192, heads=(6, 12, 24, 48)),
}
SWIN |= {f"{name}-384": replace(config, size=384, window=12) for name, config in SWIN.items()}

HIDDEN = -100.0  # added to the attention score of a token that must not be seen

# Patterns and their replacements, applied in order.
RENAMES = (
    # Hugging Face's names to Microsoft's.
    (r"^(swin\.)?(encoder\.)?", ""),
    (r"^embeddings\.(patch_embeddings\.)?", "patch_embed."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.self", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"attention\.(relative_position_bias\.)?", "attn."),  # this and the next are from transformers 5's state_dict
    (r"o_proj", "proj"),
    # Microsoft's names to ours.
    (r"^patch_embed\.proj(ection)?", "embed"),
    (r"^patch_embed\.norm", "embed_norm"),
    (r"^layers\.(\d+)\.blocks", r"stages.\1"),
    (r"^layers\.(\d+)\.downsample", r"merges.\1"),
    (r"relative_position_bias_table", "position_bias"),
    (r"attn\.|mlp\.", ""),
)
UNUSED = re.compile(r"^(head|classifier)\.|relative_position_index$|attn_mask$")
MERGE = re.compile(r"^merges\.(\d+)")


def into_windows(grid: Tensor, window: int) -> Tensor:
    """[side, side] -> [place in the window, window]."""
    count = len(grid) // window  # windows along a side
    return grid.view(count, window, count, window).permute(1, 3, 0, 2).reshape(window**2, count**2)


def _in_row_order(side: int) -> Tensor:
    """[side, side]: the number of each cell of a grid, counted row by row."""
    return torch.arange(side**2).view(side, side)


def _relative_offsets(window: int) -> Tensor:
    """[area, area]: for each two places in a window, the row of the position bias table for the step between them."""
    # A step has 2 * window - 1 possible lengths along each axis. With that many to a row, one subtraction gives both.
    place = torch.arange(window**2)
    row = place // window
    column = place % window
    code = row * (2 * window - 1) + column
    return code[:, None] - code + code[-1]


def _shift_mask(cells: Tensor, side: int, shift: int) -> Tensor:
    """[windows, 1, area, area]: hides the top and left edges, which the shift wraps round, from their neighbours."""
    from_top = cells // side < shift
    from_left = cells % side < shift
    region = (2 * from_top + from_left).T  # [windows, area]
    apart = region[:, None, :, None] != region[:, None, None, :]
    return HIDDEN * apart


class Block(nn.Module):
    """Attention inside (shifted) windows, then an MLP: equations 3 and 4.

    `where[row, column]` is the index of that token in the input, and `self.where` its index in the output.
    """

    order: Tensor  # for each token of the output, its index in the input
    offsets: Tensor
    mask: Tensor | None

    def __init__(self, width: int, heads: int, window: int, shift: int, drop_path: float, where: Tensor) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"Swin cannot split a width of {width} into {heads} heads; change `embed` or `heads`")
        self.heads = heads
        self.area = window**2
        self.drop_path = drop_path

        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.position_bias = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))

        # Shift the grid and cut it into windows, once, on the cells' numbers.
        side = len(where)
        shifted = _in_row_order(side).roll((-shift, -shift), dims=(0, 1))
        cells = into_windows(shifted, window)  # [area, windows]
        self.where = cells.flatten().argsort().view(side, side)
        self.register_buffer("order", where.flatten()[cells.flatten()], persistent=False)
        self.register_buffer("offsets", _relative_offsets(window), persistent=False)
        self.register_buffer("mask", _shift_mask(cells, side, shift) if shift else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """[B, tokens, width], which comes out in this block's order."""
        x = x.index_select(1, self.order)

        attended = self.attend(self.qkv(self.norm1(x)))
        x = self.add(x, self.proj(attended))

        hidden = F.gelu(self.fc1(self.norm2(x)))
        return self.add(x, self.fc2(hidden))

    def attend(self, qkv: Tensor) -> Tensor:
        """Attention inside each window: [B, tokens, 3 * width] -> [B, tokens, width]."""
        # Each head of each window acts as a head of its own. The fused kernels then get the 4-D inputs that
        # they need without a copy, and one bias serves the whole batch.
        batch, tokens, _ = qkv.shape
        windows = tokens // self.area
        qkv = qkv.view(batch, self.area, windows * self.heads, 3, -1)
        queries, keys, values = (part.transpose(1, 2) for part in qkv.unbind(3))  # [B, windows * heads, area, -1]

        bias = self.position_bias.T[:, self.offsets].contiguous()  # [heads, area, area]
        bias = bias.expand(windows, -1, -1, -1) if self.mask is None else bias + self.mask
        bias = bias.reshape(1, windows * self.heads, self.area, self.area)

        mixed = F.scaled_dot_product_attention(queries, keys, values, bias)
        return mixed.transpose(1, 2).reshape(batch, tokens, -1)

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        """The residual sum. In training, some images skip the branch (drop-path)."""
        if not (self.training and self.drop_path):
            return x + branch
        scale = F.dropout(x.new_ones(len(x), 1, 1), self.drop_path)  # 0 for an image that skips it
        return torch.addcmul(x, branch, scale)


class Merge(nn.Module):
    """Patch merging: each 2 x 2 tokens become one of twice the width, in row order."""

    order: Tensor

    def __init__(self, width: int, where: Tensor) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

        # The published weights take the four tokens column by column.
        top_left, top_right, bottom_left, bottom_right = into_windows(where, 2)
        order = torch.stack([top_left, bottom_left, top_right, bottom_right], dim=1)
        self.register_buffer("order", order.flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """[B, tokens, width] -> [B, tokens / 4, 2 * width]."""
        batch, _, width = x.shape
        fours = x.index_select(1, self.order).view(batch, -1, 4 * width)
        return self.reduction(self.norm(fours))


class Swin(nn.Module):
    """Patch embedding, then stages of blocks with patch merging between them."""

    order: Tensor  # puts the last block's tokens back into rows

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        if not config.depths or len(config.depths) != len(config.heads):
            raise ValueError(f"Swin has depths {config.depths} and heads {config.heads}; give one of each a stage")
        self.config = config
        self.embed = nn.Conv2d(3, config.embed, config.patch, stride=config.patch)
        self.embed_norm = nn.LayerNorm(config.embed)

        self.stages = nn.ModuleList()
        self.merges = nn.ModuleList()
        drop_paths = iter(torch.linspace(0, config.drop_path, sum(config.depths), device="cpu").tolist())
        for stage, (depth, heads) in enumerate(zip(config.depths, config.heads, strict=True)):
            # Each stage doubles the width and halves the grid's side.
            width = config.embed * 2**stage
            side, spare_pixels = divmod(config.size, config.patch * 2**stage)
            window = min(config.window, side)
            if spare_pixels or side % window:
                raise ValueError(f"Swin's windows of {config.window} do not tile {config.size} pixels; use 224 or 384")

            # Every second block shifts its windows, unless one window covers the grid.
            blocks = nn.ModuleList()
            where = _in_row_order(side)
            for index in range(depth):
                shifted = index % 2 == 1 and side > window
                shift = window // 2 if shifted else 0
                block = Block(width, heads, window, shift, next(drop_paths), where)
                blocks.append(block)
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
        size = self.config.size
        if images.shape[1:] != (3, size, size):
            raise ValueError(f"this Swin takes images of side {size}, [B, 3, {size}, {size}], not {list(images.shape)}")
        if not images.is_floating_point():
            raise ValueError(f"this Swin takes normalised floats, not {images.dtype}; use (pixels / 255 - mean) / std")

        x = self.embed(images).flatten(2).transpose(1, 2)  # [B, tokens, width]
        x = self.embed_norm(x)

        recompute = self.config.checkpointing and torch.is_grad_enabled()
        for stage, blocks in enumerate(self.stages):
            if stage > 0:
                x = self.merges[stage - 1](x)
            for block in blocks.children():
                x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return self.norm(x.index_select(1, self.order))

    @staticmethod
    def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Microsoft's original checkpoint, or transformers' or timm's, as our state_dict. Ours passes unchanged."""
        ours = {}
        for name, tensor in tensors.items():
            if UNUSED.search(name):
                continue
            for pattern, replacement in RENAMES:
                name = re.sub(pattern, replacement, name)
            ours[name] = tensor

        was_ours = "embed.weight" in tensors
        if was_ours:
            return ours

        # timm merges patches at the start of the next stage, so its merges are numbered from 1.
        if not any(name.startswith("merges.0.") for name in ours):
            ours = {MERGE.sub(lambda found: f"merges.{int(found[1]) - 1}", name): ours[name] for name in ours}

        blocks = [name.removesuffix("position_bias") for name in ours if name.endswith("position_bias")]
        for block in blocks:
            _regroup_qkv(ours, block, "weight")
            _regroup_qkv(ours, block, "bias")
        return ours


def _regroup_qkv(tensors: dict[str, Tensor], block: str, kind: str) -> None:
    """Lay out the weight or the bias of one block's queries, keys and values as ours, in place."""
    fused = f"{block}qkv.{kind}"

    # Hugging Face keeps three tensors.
    for layers in (("query", "key", "value"), ("q_proj", "k_proj", "v_proj")):
        parts = [f"{block}{layer}.{kind}" for layer in layers]
        if all(part in tensors for part in parts):
            tensors[fused] = torch.cat([tensors.pop(part) for part in parts])

    # Microsoft keeps all queries, then all keys, then all values. We keep each head's three together.
    heads = tensors[f"{block}position_bias"].shape[-1]
    fits = fused in tensors and len(tensors[fused]) % (3 * heads) == 0  # a misfit is refused when it is loaded
    if fits:
        tensors[fused] = tensors[fused].unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)
