"""Linear layers for inference on a CPU, with their weights laid out once in the order that oneDNN reads them.

The plain layer rearranges its weights at every call, which costs as much as the product when a search has few rows.

>>> net, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(5, 8)
>>> plain = net(x)
>>> pack_linears(net)
>>> torch.allclose(net(x), plain, atol=1e-6)
True
"""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """These are the operators that torch.compile itself emits for frozen weights."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach(), None)
        self.bias = None if plain.bias is None else plain.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def pack_linears(net: nn.Module) -> None:
    """In place, where torch has oneDNN for x86. The network can then only infer, on the CPU and in fp32."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return
    for name, child in net.named_children():
        if isinstance(child, nn.Linear):
            setattr(net, name, PackedLinear(child))
        else:
            pack_linears(child)
