"""From uint8 pixels on the device to a backbone's features: orientation, augmentation, scaling and chunking."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Normalisation(NamedTuple):
    """What a backbone's input is standardised by: red, green and blue, for pixels between 0 and 1."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))
GPU_PIXELS = 2**24  # the most that go through a backbone at once on a GPU, without gradients

# A view is a number from 0 to 7. Its bits say which of these are applied, in this order.
MIRROR = 1  # left to right
FLIP = 2  # top to bottom
TRANSPOSE = 4

# RandAugment as PTSN's authors set it, which timm calls rand-m9-mstd0.5-inc1.
MOVES = ("rotate", "shear x", "shear y", "shift x", "shift y")
RECOLOURINGS = (
    "autocontrast", "equalise", "invert", "posterise", "solarise", "lift shadows",
    "saturation", "contrast", "brightness", "sharpness",
)  # fmt: skip
ROUNDS = 2
ROUND_CHANCE = 0.5  # that a round changes the photo
STRENGTH = 0.9  # 9 of 10
STRENGTH_DEVIATION = 0.05

# The changes at full strength.
MOST_DEGREES = 30
MOST_SHEAR = 0.3
MOST_SHIFT = 0.45  # of the photo's side
MOST_LIFT = 110  # grey levels
MOST_BLEND = 0.9  # saturation and the three after it are multiplied by 1 plus or minus this

ERASE_CHANCE = 0.25
ERASED_AREAS = (0.02, 1 / 3)  # shares of the photo
ERASED_ASPECTS = (0.3, 1 / 0.3)
ERASE_TRIES = 10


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


def augment(pixels: Tensor) -> Tensor:
    """RandAugment and random erasing of [N, H, W, 3], drawn afresh for each photo.

    The choices are drawn on the CPU and the pixels stay on their device, so a GPU is never waited for.
    """
    changes = MOVES + RECOLOURINGS
    augmented = pixels.clone()
    for photo in augmented.permute(0, 3, 1, 2):
        for _ in range(ROUNDS):
            if torch.rand(()) < ROUND_CHANCE:
                change = changes[int(torch.randint(len(changes), ()))]
                strength = float(torch.normal(STRENGTH, STRENGTH_DEVIATION, ()).clamp(0, 1))
                sign = 1 if torch.rand(()) < 0.5 else -1
                photo.copy_(distort(photo, change, sign * strength))
        if torch.rand(()) < ERASE_CHANCE:
            _erase(photo)
    return augmented


def distort(photo: Tensor, change: str, strength: float) -> Tensor:
    """One of RandAugment's changes to uint8 [3, H, W]. `strength` is from -1 to 1; some changes ignore its sign."""
    from torchvision.transforms.v2 import functional as vision  # slow to import, and only training needs it

    if change in MOVES:
        return _move(photo, change, strength)

    factor = 1 + MOST_BLEND * strength
    match change:
        case "autocontrast":
            return _autocontrast(photo)
        case "equalise":
            return vision.equalize(photo)
        case "invert":
            return vision.invert(photo)
        case "posterise":
            return vision.posterize(photo, bits=4 - int(4 * abs(strength)))
        case "solarise":
            highest_kept = 255 - int(256 * abs(strength))
            return torch.where(photo.float() > highest_kept, 255 - photo, photo)
        case "lift shadows":
            return torch.where(photo < 128, photo + int(MOST_LIFT * abs(strength)), photo)
        case "saturation":
            return vision.adjust_saturation(photo, factor)
        case "contrast":
            return vision.adjust_contrast(photo, factor)
        case "brightness":
            return vision.adjust_brightness(photo, factor)
        case "sharpness":
            return _sharpen(photo, factor)
    raise ValueError(f"unknown change {change!r}; use one of {', '.join(MOVES + RECOLOURINGS)}")


# torchvision has the next four too. Its versions wait for a GPU, and under autocast they misplace pixels.


def _move(photo: Tensor, change: str, strength: float) -> Tensor:
    """Turn, shear or shift the photo. What comes into view has ImageNet's mean colour."""
    _, height, width = photo.shape
    rows = torch.arange(height, device=photo.device) + 0.5
    columns = torch.arange(width, device=photo.device) + 0.5
    y, x = torch.meshgrid(rows, columns, indexing="ij")

    # Find where each pixel comes from. There is no matrix product here, since autocast would round it.
    match change:
        case "rotate":
            angle = math.radians(MOST_DEGREES * strength)
            across = x - width / 2
            down = y - height / 2
            x = width / 2 + across * math.cos(angle) - down * math.sin(angle)
            y = height / 2 + across * math.sin(angle) + down * math.cos(angle)
        case "shear x":
            x = x + MOST_SHEAR * strength * y
        case "shear y":
            y = y + MOST_SHEAR * strength * x
        case "shift x":
            x = x + MOST_SHIFT * strength * width
        case "shift y":
            y = y + MOST_SHIFT * strength * height
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)

    # Sample there. The grid runs from -1 to 1, and stops at the outer pixels' centres, so that no black blends in.
    grid = torch.stack([x.clamp(0.5, width - 0.5) / width, y.clamp(0.5, height - 0.5) / height], dim=-1) * 2 - 1
    moved = F.grid_sample(photo[None].float(), grid[None], align_corners=False)[0]
    return _to_bytes(torch.where(inside, moved, _colour(IMAGENET.mean, photo.device)))


def _autocontrast(photo: Tensor) -> Tensor:
    """Stretch each channel from 0 to 255, unless it is flat."""
    values = photo.float()
    darkest = values.amin((1, 2), keepdim=True)
    extent = values.amax((1, 2), keepdim=True) - darkest
    return _to_bytes(torch.where(extent > 0, (values - darkest) * 255 / extent, values))


def _sharpen(photo: Tensor, factor: float) -> Tensor:
    """Move away from a blurred copy, or with a factor under 1 towards it. The outermost pixels stay."""
    values = photo.float()
    inner = values[:, 1:-1, 1:-1]
    blurred = (9 * F.avg_pool2d(values, 3, stride=1) + 4 * inner) / 13  # a pixel counts 5, and its 8 neighbours 1 each
    inner.copy_(blurred.lerp(inner, factor))
    return _to_bytes(values)


def _erase(photo: Tensor) -> None:
    """Fill a random rectangle, in place, with noise that is standard normal once the photo is normalised."""
    _, height, width = photo.shape
    for _ in range(ERASE_TRIES):
        area = height * width * float(torch.empty(()).uniform_(*ERASED_AREAS))
        aspect = math.exp(torch.empty(()).uniform_(*map(math.log, ERASED_ASPECTS)))
        rows = round(math.sqrt(area * aspect))
        columns = round(math.sqrt(area / aspect))
        if rows < height and columns < width:
            break
    else:  # no rectangle fits
        return

    top = int(torch.randint(height - rows + 1, ()))
    left = int(torch.randint(width - columns + 1, ()))
    noise = torch.randn(3, rows, columns, device=photo.device)
    colours = _colour(IMAGENET.mean, photo.device) + _colour(IMAGENET.deviation, photo.device) * noise
    photo[:, top : top + rows, left : left + columns] = _to_bytes(colours)


def _colour(shares: tuple[float, ...], device: torch.device) -> Tensor:
    """Red, green and blue from 0 to 1, as [3, 1, 1] from 0 to 255. It is filled on the device, as a copy would wait."""
    return torch.stack([torch.full((1, 1), 255 * share, device=device) for share in shares])


def _to_bytes(values: Tensor) -> Tensor:
    return values.round().clamp(0, 255).to(torch.uint8)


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
