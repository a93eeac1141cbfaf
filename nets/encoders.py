"""Frozen foundation encoders (DINOv2, UNI, Virchow and others) through our own ViT, alone or as a model's backbone.

    config = read_encoder_config("facebook/dinov2-small")
    encoder, digest = load_encoder("facebook/dinov2-small", config, size=224)
    vectors = encoder(images)  # normalised by config.mean and config.deviation

A checkpoint names its encoder rather than holds it, as such weights run to gigabytes, and their licences often forbid
passing them on.
"""

import hashlib
import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbones import Intake
from .encoder_files import EncoderConfig, read_encoder_config, read_trunk
from .vit import ViT
from .weights import WeightsError, misfit

FOUNDATION = "foundation"  # the backbone's name
CPU_PIXELS = 8 * 224**2  # the quickest chunk for a ViT on a CPU
GRID = 7  # cells along each side of a photo, as many as Swin gives


class Encoder(nn.Module):
    """A frozen ViT and its pooling, for images of one size. It has random weights; `load_encoder` gives real ones."""

    def __init__(self, config: EncoderConfig, size: int) -> None:
        super().__init__()
        patch = config.vit.patch
        if size < patch or size % patch:  # a strip of every image would go unread
            nearest = max(1, round(size / patch)) * patch
            raise WeightsError(
                f"this encoder takes images whose side is a multiple of {patch}, not {size}; use {nearest}"
            )
        self.config = config
        self.size = size
        self.width = config.width
        self.vit = ViT(replace(config.vit, size=size))
        self.requires_grad_(False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images [N, 3, size, size] -> [N, width]."""
        *blocks, last_block = self.vit.blocks
        x = self.vit.tokens(images)
        for block in blocks:
            x = block(x)

        # The class token needs only the other tokens' keys and values from the last block.
        if self.config.pooling == "class":
            return self.vit.norm(last_block(x, first_only=True)[:, 0])

        # The mean is over the patches, without the registers.
        x = self.vit.norm(last_block(x))
        patches = x[:, 1 + self.config.vit.registers :]
        return torch.cat([x[:, 0], patches.mean(dim=1)], dim=1)


def load_encoder(
    source: str | Path, config: EncoderConfig | None = None, size: int | None = None
) -> tuple[Encoder, str]:
    """The encoder with its weights, and their SHA-256, which depends neither on the file's format nor on `size`.

    With `config`, `source` may be a bare weights file. `size` is by default the one that the authors use.
    """
    if config is None:
        config = read_encoder_config(source)
    if size is None:
        size = config.size

    # On the meta device a model has shapes but no values, so it takes no memory and draws no random numbers.
    with torch.device("meta"):
        encoder = Encoder(config, size)
        published = ViT(config.vit).state_dict()

    # Every tensor must have its place, because one left over is a part of the model that we would not compute.
    trunk = read_trunk(source)
    spare = [name for name in trunk if name not in published]
    reason = f"there is no place for its {spare[0]}" if spare else misfit(published, trunk)
    if reason:
        raise WeightsError(f"{source} does not fit this encoder: {reason}; give the weights of this architecture")

    # One tensor at a time, so that weights stored in half precision are not all held twice.
    for name in trunk:
        trunk[name] = trunk[name].float().contiguous()
    digest = hash_tensors(trunk)

    # The tensors that were read become the parameters, without a copy.
    trunk["positions"] = resize_positions(trunk["positions"], config, size)
    encoder.vit.load_state_dict(trunk, assign=True)
    return encoder, digest


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of each tensor's name, shape and bytes, in order of name. Checkpoints store it, so it must not change."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name} {list(tensors[name].shape)}\n".encode())
        digest.update(tensors[name].detach().numpy().data)
    return digest.hexdigest()


def resize_positions(positions: Tensor, config: EncoderConfig, size: int) -> Tensor:
    """The published positions [1, tokens, width], with the patches' grid resized for images of side `size`."""
    old_side = config.vit.size // config.vit.patch
    new_side = size // config.vit.patch
    if new_side == old_side:
        return positions

    prefix = positions[:, : config.vit.prefix_positions]
    patches = positions[:, config.vit.prefix_positions :]
    grid = patches.unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=(new_side, new_side), mode="bicubic", antialias=config.antialias)
    return torch.cat([prefix, grid.flatten(2).transpose(1, 2)], dim=1)


class PatchEncoder(nn.Module):
    """An encoder that takes patches of any size, and brings them to its own as its makers do."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.in_fp32 = False  # even inside autocast

    def forward(self, images: Tensor) -> Tensor:
        config = self.encoder.config
        size = self.encoder.size
        side = config.patch_size if config.crop and config.patch_size else size
        if images.shape[2:] != (side, side):
            images = F.interpolate(images, (side, side), mode="bicubic" if config.crop else "bilinear", antialias=True)
        margin = (side - size) // 2
        images = images[:, :, margin : margin + size, margin : margin + size]

        with torch.autocast(images.device.type, enabled=False) if self.in_fp32 else nullcontext():
            return self.encoder(images)


class PhotoEncoder(nn.Module):
    """An encoder for photos. Each cell is the mean of its patches' tokens, joined to the whole photo's class token."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.vit = encoder.vit

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images [N, 3, size, size] -> [N, GRID * GRID, twice the ViT's width]."""
        config = self.vit.config
        x = self.vit.norm(self.vit.encode(images))

        # Fewer cells make a smaller cache and a quicker decoder.
        side = config.size // config.patch
        patches = x[:, 1 + config.registers :].unflatten(1, (side, side))
        cells = _pooled(_pooled(patches, dim=1), dim=2).flatten(1, 2)
        return torch.cat([cells, x[:, :1].expand_as(cells)], dim=2)


def _pooled(x: Tensor, dim: int) -> Tensor:
    """Adaptive average pooling to GRID along one axis. Apple's GPU has it only for sizes that divide evenly."""
    side = x.size(dim)
    means = []
    for cell in range(GRID):
        start = cell * side // GRID
        end = math.ceil((cell + 1) * side / GRID)
        means.append(x.narrow(dim, start, end - start).mean(dim))
    return torch.stack(means, dim)


def from_anywhere(source: str) -> str:
    """An encoder's name as a checkpoint stores it. A local copy must be found from any folder."""
    local = Path(source).expanduser()
    return os.path.abspath(local) if local.exists() else source


@dataclass(frozen=True)
class NamedEncoder:
    """What a checkpoint stores in place of the weights."""

    source: str  # a Hugging Face name, or a path
    sha256: str  # of its tensors
    config: dict[str, Any]  # an EncoderConfig's fields, so that a bare weights file is enough

    @classmethod
    def find(cls, source: str) -> "NamedEncoder":
        encoder, sha256 = load_encoder(source)
        return cls(from_anywhere(source), sha256, encoder.config.to_dict())

    @property
    def settings(self) -> EncoderConfig:
        return EncoderConfig.from_dict(self.config)

    @property
    def width(self) -> int:
        return self.settings.width

    @property
    def grid_width(self) -> int:
        return 2 * self.settings.vit.width

    @property
    def size(self) -> int:
        """The side of the images that reach the network."""
        return self.settings.size

    @property
    def patch_size(self) -> int:
        """The side at which to cut a slide for it."""
        return self.settings.patch_size or self.size

    def intake(self) -> Intake:
        return Intake(self.settings.mean, self.settings.deviation, CPU_PIXELS)

    def make_room_in(self, model: nn.Module) -> None:
        """Feed the model's backbone as this encoder is fed. Its state_dict then lacks the backbone, and loads so."""

        def drop(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
            for name in [name for name in state if name.startswith(f"{prefix}backbone.")]:
                del state[name]

        def excuse(module: nn.Module, keys: Any) -> None:
            keys.missing_keys[:] = [name for name in keys.missing_keys if not name.startswith("backbone.")]

        model.intake = self.intake()
        model.register_state_dict_post_hook(drop)
        model.register_load_state_dict_post_hook(excuse)

    def load(self, weights: str | Path | None = None) -> nn.Module:
        """For slides: the very encoder that was named, from its own source or from `weights`."""
        return PatchEncoder(self._verified(weights)).eval()

    def load_grid(self, weights: str | Path | None = None) -> nn.Module:
        """The same for photos."""
        return PhotoEncoder(self._verified(weights)).eval()

    def _verified(self, weights: str | Path | None) -> Encoder:
        source = self.source if weights is None else weights
        remedy = f"give a copy of the {self.source} that the model was trained with as --weights FILE"
        try:
            encoder, sha256 = load_encoder(source, self.settings)
        except OSError as error:
            raise OSError(f"the model's encoder cannot be had ({error}); {remedy}") from error
        except WeightsError as error:
            raise WeightsError(f"{error}. The model's encoder is {self.source}") from error
        if sha256 != self.sha256:
            found = f"SHA-256 {sha256[:12]}, not {self.sha256[:12]}"
            raise WeightsError(f"{source} holds other weights than the model's encoder ({found}); {remedy}")
        return encoder
