"""Convolutional backbones: torchvision's ResNet-18, and a tiny network that the demos train from scratch."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class ResNet18(nn.Module):
    """[N, 3, H, W] -> [N, width]: the global average after each of `stages`, side by side. Later ones are left out."""

    def __init__(self, stages: tuple[int, ...] = (4,)) -> None:
        from torchvision.models import resnet18  # slow to import, and other backbones do without

        super().__init__()
        net = resnet18()
        self.conv1, self.bn1, self.pool = net.conv1, net.bn1, net.maxpool
        for stage in range(1, max(stages) + 1):
            self.add_module(f"layer{stage}", net.get_submodule(f"layer{stage}"))
        self.stages, self.width = stages, sum(32 << stage for stage in stages)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.pool(self.bn1(self.conv1(x))).relu_()]  # the same as ReLU first, on a quarter of the values
        for stage in range(1, max(self.stages) + 1):
            maps.append(getattr(self, f"layer{stage}")(maps[-1]))
        return torch.cat([maps[stage].mean((2, 3)) for stage in self.stages], dim=1)


class TinyNet(nn.Module):
    """[N, 3, H, W] -> [N, cells, width], halving the picture once for each of `widths`; pooled, [N, width]."""

    def __init__(self, widths: tuple[int, ...], pooled: bool) -> None:
        super().__init__()
        self.layers, self.width, self.pooled = nn.Sequential(), widths[-1], pooled
        for before, after in zip((3, *widths), widths, strict=False):
            self.layers.extend([nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        grid = self.layers(x).flatten(2).mT
        return grid.mean(1) if self.pooled else grid


def fold_batch_norm(net: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it, in place. The network can then only infer."""
    for parent in list(net.eval().modules()):
        children = list(parent.named_children())
        for (name, conv), (next_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, next_name, nn.Identity())
