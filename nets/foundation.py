"""A foundation encoder as a model's backbone, which a checkpoint names rather than holds.

Such weights run to gigabytes, and their licences often forbid passing them on.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .encoder_files import EncoderConfig
from .encoders import Encoder, load_encoder
from .pixels import Intake

FOUNDATION = "foundation"  # the backbone's name
CPU_PIXELS = 8 * 224**2  # the quickest chunk for a ViT on a CPU
GRID = 7  # cells along each side of a photo, as many as Swin gives


class Resized(nn.Module):
    """An encoder that takes patches of any size, by resampling them to the one that it was trained on."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        size = self.encoder.size
        if images.shape[2:] != (size, size):
            images = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        return self.encoder(images)


class Grid(nn.Module):
    """An encoder for photos. Each cell is the mean of its patches' tokens, joined to the whole photo's class token."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.vit = encoder.vit

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images [N, 3, size, size] -> [N, GRID * GRID, twice the ViT's width]."""
        config = self.vit.config
        x = self.vit.tokens(images)
        for block in self.vit.blocks:
            x = block(x)
        x = self.vit.norm(x)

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


@dataclass(frozen=True)
class NamedEncoder:
    """What a checkpoint stores in place of the weights."""

    source: str  # a Hugging Face name, or a path
    sha256: str  # of its tensors
    config: dict[str, Any]  # an EncoderConfig's fields, so that a bare weights file is enough

    @classmethod
    def find(cls, source: str) -> "NamedEncoder":
        encoder, sha256 = load_encoder(source)
        local = Path(source).expanduser()
        name = os.path.abspath(local) if local.exists() else source  # so that it is found from any folder
        return cls(name, sha256, encoder.config.to_dict())

    @property
    def width(self) -> int:
        return EncoderConfig.from_dict(self.config).width

    @property
    def grid_width(self) -> int:
        return 2 * EncoderConfig.from_dict(self.config).vit.width

    @property
    def size(self) -> int:
        return EncoderConfig.from_dict(self.config).size

    def intake(self) -> Intake:
        config = EncoderConfig.from_dict(self.config)
        return Intake(config.mean, config.deviation, CPU_PIXELS)

    def load(self, weights: str | Path | None = None) -> nn.Module:
        """For slides: the very encoder that was named, from its own source or from `weights`."""
        return Resized(self._verified(weights)).eval()

    def load_grid(self, weights: str | Path | None = None) -> nn.Module:
        """The same for photos."""
        return Grid(self._verified(weights)).eval()

    def _verified(self, weights: str | Path | None) -> Encoder:
        source = self.source if weights is None else weights
        remedy = f"give a copy of the {self.source} that the model was trained with as --weights FILE"
        try:
            encoder, sha256 = load_encoder(source, EncoderConfig.from_dict(self.config))
        except OSError as error:
            raise OSError(f"the model's encoder cannot be had ({error}); {remedy}") from error
        if sha256 != self.sha256:
            found = f"SHA-256 {sha256[:12]}, not {self.sha256[:12]}"
            raise ValueError(f"{source} holds other weights than the model's encoder ({found}); {remedy}")
        return encoder


def leave_out_of_state(model: nn.Module, child: str) -> None:
    """From now on the model's state_dict lacks this child's tensors, and loads without them."""

    def drop(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        for name in [name for name in state if name.startswith(f"{prefix}{child}.")]:
            del state[name]

    def excuse(module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if not name.startswith(f"{child}.")]

    model.register_state_dict_post_hook(drop)
    model.register_load_state_dict_post_hook(excuse)
