"""From uint8 pixels on the device to a backbone's features: orientation, augmentation, scaling and chunking."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def orient(pixels: Tensor, views: Tensor) -> Tensor:
    """Give each square of [N, H, W, 3] one of its 8 flips and right-angle turns; view 0 leaves it as it is."""
    if pixels.is_cpu:  # one at a time stays in cache; a GPU would have to be waited for to read `views`
        turned = torch.empty_like(pixels)
        for square, view, out in zip(pixels, views.tolist(), turned, strict=True):
            flipped = square.flip([axis for axis, bit in ((1, 1), (0, 2)) if view & bit])
            out.copy_(flipped.transpose(0, 1) if view & 4 else flipped)
        return turned
    bits = views.view(-1, 1, 1, 1)
    pixels = torch.where(bits & 1 > 0, pixels.flip(2), pixels)
    pixels = torch.where(bits & 2 > 0, pixels.flip(1), pixels)
    return torch.where(bits & 4 > 0, pixels.transpose(1, 2), pixels)


def augment(pixels: Tensor) -> Tensor:
    """RandAugment and random erasing of [N, H, W, 3], drawn afresh for each photo."""
    from torchvision.transforms import InterpolationMode, v2  # slow to import, and only training needs it

    change = v2.Compose([v2.RandAugment(2, 9, interpolation=InterpolationMode.BILINEAR), v2.RandomErasing(0.25)])
    return torch.stack([change(photo.permute(2, 0, 1)).permute(1, 2, 0) for photo in pixels])


class Intake(nn.Module):
    """Feeds a backbone: uint8 [N, H, W, 3] becomes normalised, channels-last [N, 3, H, W], with no transposing copy.

    Without gradients it goes in chunks: on a CPU few enough pixels to stay in cache, on a GPU to bound memory.
    """

    def __init__(self, mean: tuple[float, ...], deviation: tuple[float, ...], cpu_pixels: int) -> None:
        super().__init__()
        self.cpu_pixels = cpu_pixels
        self.mean: Tensor
        self.deviation: Tensor
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("deviation", 255 * torch.tensor(deviation))

    def normalise(self, pixels: Tensor) -> Tensor:
        side = pixels.size(2)  # whole rows at a time: broadcasting over 3 channels does not vectorise
        rows = pixels.flatten(2).float().sub_(self.mean.repeat(side)).div_(self.deviation.repeat(side))
        return rows.unflatten(2, (side, 3)).permute(0, 3, 1, 2)

    def forward(self, backbone: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return backbone(self.normalise(pixels))
        chunk = max(1, (self.cpu_pixels if pixels.is_cpu else 2**24) // (pixels.size(1) * pixels.size(2)))
        return torch.cat([backbone(self.normalise(part)) for part in pixels.split(chunk)])
