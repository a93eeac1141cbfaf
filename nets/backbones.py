"""The backbones, which turn pixels into vectors: how each is fed and built, and where its weights are published.

SGMT takes one vector a patch, and PTSN a grid of vectors a photo. To add a backbone, add a row to BACKBONES with a
builder for either or both. A builder returns an nn.Module that takes normalised images [N, 3, H, W], and whose
attribute `width` is the length of its vectors.

swin.py and vit.py are imported only when they are used, so that a copy of SGMT does without them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

# Feeding a backbone


class Normalisation(NamedTuple):
    """What a backbone's input is standardised by: red, green and blue, for pixels between 0 and 1."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))
MINUS_ONE_TO_ONE = Normalisation(mean=(0.5, 0.5, 0.5), deviation=(0.5, 0.5, 0.5))
GPU_PIXELS = 2**24  # the most that go through a backbone at once on a GPU, without gradients

# A view is a number from 0 to 7. Its bits say which of these are applied, in this order.
MIRROR = 1  # left to right
FLIP = 2  # top to bottom
TRANSPOSE = 4


def orient(pixels: Tensor, views: Tensor) -> Tensor:
    """Give each square of [N, H, W, 3] one of its 8 flips and right-angle turns; view 0 leaves it as it is."""
    if pixels.is_cpu:
        return _orient_one_by_one(pixels, views)

    # Reading `views` would mean waiting for the GPU, so make each change to all squares and keep it where it is asked.
    views = views.view(-1, 1, 1, 1)
    pixels = torch.where((views & MIRROR) > 0, pixels.flip(2), pixels)
    pixels = torch.where((views & FLIP) > 0, pixels.flip(1), pixels)
    return torch.where((views & TRANSPOSE) > 0, pixels.transpose(1, 2), pixels)


def _orient_one_by_one(pixels: Tensor, views: Tensor) -> Tensor:
    """Quicker on a CPU, where one square stays in cache."""
    turned = torch.empty_like(pixels)
    for square, view, out in zip(pixels, views.tolist(), turned, strict=True):
        axes = []
        if view & MIRROR:
            axes.append(1)
        if view & FLIP:
            axes.append(0)
        square = square.flip(axes)
        if view & TRANSPOSE:
            square = square.transpose(0, 1)
        out.copy_(square)
    return turned


class Intake(nn.Module):
    """Feeds a backbone: uint8 [N, H, W, 3] becomes normalised, channels-last [N, 3, H, W], with no transposing copy.

    Without gradients it goes in chunks: on a CPU few enough pixels to stay in cache, on a GPU to bound memory.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: tuple[float, ...], deviation: tuple[float, ...], cpu_pixels: int) -> None:
        super().__init__()
        self.cpu_pixels = cpu_pixels
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("deviation", 255 * torch.tensor(deviation))

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [N, H, W, 3] -> float [N, 3, H, W]."""
        # Work on whole rows of W * 3 values: broadcasting over 3 channels does not vectorise.
        columns = pixels.size(2)
        rows = pixels.flatten(2).float()
        rows.sub_(self.mean.repeat(columns))
        rows.div_(self.deviation.repeat(columns))
        return rows.unflatten(2, (columns, 3)).permute(0, 3, 1, 2)

    def chunks(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """uint8 [N, H, W, 3], split into as many images as the backbone takes at once without gradients."""
        pixels_at_once = self.cpu_pixels if pixels.is_cpu else GPU_PIXELS
        images_at_once = max(1, pixels_at_once // (pixels.size(1) * pixels.size(2)))
        return pixels.split(images_at_once)

    def forward(self, backbone: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return backbone(self.normalise(pixels))

        return torch.cat([backbone(self.normalise(chunk)) for chunk in self.chunks(pixels)])


# The convolutional networks

STAGE_WIDTHS = {1: 64, 2: 128, 3: 256, 4: 512}  # ResNet-18's channels after each stage


class ResNet18(nn.Module):
    """[N, 3, H, W] -> [N, width]: the global average after each of `stages`, side by side. Later ones are left out."""

    def __init__(self, stages: tuple[int, ...] = (4,)) -> None:
        from torchvision.models import resnet18  # slow to import, and other backbones do without

        super().__init__()
        if not stages or any(stage not in STAGE_WIDTHS for stage in stages):
            raise ValueError(f"cannot pool stages {stages} of ResNet-18; give one or more of 1, 2, 3 and 4")
        self.stages = stages
        self.width = sum(STAGE_WIDTHS[stage] for stage in stages)

        # The parts keep torchvision's names, so that its weights load as they are.
        whole = resnet18()
        self.conv1 = whole.conv1
        self.bn1 = whole.bn1
        self.pool = whole.maxpool
        for stage in range(1, max(stages) + 1):
            self.add_module(f"layer{stage}", whole.get_submodule(f"layer{stage}"))

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(self.bn1(self.conv1(x))).relu_()  # the same as ReLU first, on a quarter of the values
        maps = {}
        for stage in range(1, max(self.stages) + 1):
            x = getattr(self, f"layer{stage}")(x)
            maps[stage] = x
        return torch.cat([maps[stage].mean((2, 3)) for stage in self.stages], dim=1)


class TinyNet(nn.Module):
    """[N, 3, H, W] -> [N, cells, width], halving the picture once for each of `widths`; pooled, [N, width]."""

    def __init__(self, widths: tuple[int, ...], pooled: bool) -> None:
        super().__init__()
        self.width = widths[-1]
        self.pooled = pooled
        self.layers = nn.Sequential()
        for before, after in pairwise((3, *widths)):
            self.layers.append(nn.Conv2d(before, after, kernel_size=3, stride=2, padding=1, bias=False))
            self.layers.append(nn.BatchNorm2d(after))
            self.layers.append(nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        grid = self.layers(x).flatten(2).mT
        return grid.mean(1) if self.pooled else grid


def fold_batch_norm(net: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it, in place. The network can then only infer."""
    net.eval()
    for parent in list(net.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


# The table

Network = Any  # an nn.Module with a `width`, which no type can say


@dataclass(frozen=True)
class Backbone:
    """One row of the table. A builder is None where the backbone does not serve that model."""

    weights: str | None  # the published ones, for weights.read_weights; "random" if it always trains from scratch
    for_slides: Callable[[tuple[int, ...]], Network] | None = None  # (stages) -> a network that gives [N, width]
    for_photos: Callable[[float], Network] | None = None  # (drop_path) -> a network that gives [N, cells, width]
    size: int = 224  # the side that photos are resized to, in pixels; a slide's patches keep their own
    normalisation: Normalisation = IMAGENET
    rename: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] = dict  # a checkpoint's tensors under our names


def swin_row(name: str, size: int, weights: str | None) -> Backbone:
    """The row for one of the sizes in swin.SWIN."""

    def build(drop_path: float) -> Network:
        from .swin import SWIN, Swin

        return Swin(replace(SWIN[name], drop_path=drop_path))

    def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from .swin import Swin

        return Swin.rename(tensors)

    return Backbone(weights, for_photos=build, size=size, rename=rename)


def vit_row(name: str, size: int, weights: str | None) -> Backbone:
    """The row for one of the sizes in vit.VIT."""

    def build(drop_path: float) -> Network:
        from .vit import VIT, ViT

        return ViT(replace(VIT[name], drop_path=drop_path))

    def rename(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from .vit import ViT

        return ViT.rename(tensors)

    return Backbone(weights, for_photos=build, size=size, normalisation=MINUS_ONE_TO_ONE, rename=rename)


BACKBONES: dict[str, Backbone] = {
    "resnet18": Backbone("torchvision:resnet18", for_slides=ResNet18),
    "swin-t": swin_row("swin-t", 224, "microsoft/swin-tiny-patch4-window7-224"),
    "swin-s": swin_row("swin-s", 224, "microsoft/swin-small-patch4-window7-224"),
    "swin-b": swin_row("swin-b", 224, "microsoft/swin-base-patch4-window7-224-in22k"),
    "swin-l": swin_row("swin-l", 224, "microsoft/swin-large-patch4-window7-224-in22k"),
    "swin-t-384": swin_row("swin-t-384", 384, weights=None),
    "swin-s-384": swin_row("swin-s-384", 384, weights=None),
    "swin-b-384": swin_row("swin-b-384", 384, "microsoft/swin-base-patch4-window12-384-in22k"),
    "swin-l-384": swin_row("swin-l-384", 384, "microsoft/swin-large-patch4-window12-384-in22k"),
    "vit-b": vit_row("vit-b", 224, "google/vit-base-patch16-224"),
    "tiny": Backbone(
        "random",
        for_slides=lambda stages: TinyNet((16, 32, 64), pooled=True),
        for_photos=lambda drop_path: TinyNet((16, 32, 64, 96), pooled=False),
        size=64,
    ),
}
SLIDE_BACKBONES = tuple(name for name, backbone in BACKBONES.items() if backbone.for_slides)
PHOTO_BACKBONES = tuple(name for name, backbone in BACKBONES.items() if backbone.for_photos)


def find_backbone(name: str) -> Backbone:
    """The row of that name."""
    if name not in BACKBONES:
        raise ValueError(f"unknown backbone {name!r}; use {_one_of(list(BACKBONES))}")
    return BACKBONES[name]


def build_for_slides(name: str, stages: tuple[int, ...] = (4,)) -> Network:
    """A network with random weights that gives one vector a patch. `stages` says which of a ResNet's are pooled."""
    build = BACKBONES[name].for_slides if name in BACKBONES else None
    if build is None:
        raise ValueError(f"unknown backbone {name!r} for slides; use {_one_of(SLIDE_BACKBONES)}")
    return build(stages)


def build_for_photos(name: str, drop_path: float = 0.0) -> Network:
    """A network with random weights that gives a grid of vectors a photo."""
    build = BACKBONES[name].for_photos if name in BACKBONES else None
    if build is None:
        raise ValueError(f"unknown backbone {name!r} for photos; use {_one_of(PHOTO_BACKBONES)}")
    return build(drop_path)


def rename_weights(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A published checkpoint of that backbone, as a state_dict for ours."""
    return find_backbone(name).rename(tensors)


def _one_of(names: Sequence[str]) -> str:
    return "one of " + ", ".join(names)
