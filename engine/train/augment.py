"""RandAugment and random erasing, on photos that are on the device already."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.nets.backbones import IMAGENET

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
