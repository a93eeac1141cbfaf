"""One optimiser step: mixed precision, DDP, accumulation and clipping."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .devices import World


class _Loss(nn.Module):
    """DDP sees only what goes through a module's forward."""

    def __init__(self, model: nn.Module, loss: Callable[..., dict[str, Tensor]]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Any) -> dict[str, Tensor]:
        return self.loss(*batch)


class Updater:
    """It never waits for a GPU, and skips non-finite gradients."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., dict[str, Tensor]],
        groups: list[dict[str, Any]],
        clip: float,
        world: World,
    ) -> None:
        self.groups, self.clip, self.world = groups, clip or math.inf, world
        self.optimizer = torch.optim.AdamW([dict(group) for group in groups], fused=True)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        # On a GPU the scaler also serves bf16 and fp32, at a scale that never grows, as it can skip a step in place.
        half = world.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(
            world.device.type,
            init_scale=2.0**16 if half else 1.0,
            growth_interval=2000 if half else 2**30,
            enabled=half or world.device.type == "cuda",
        )
        self.net: nn.Module = _Loss(model, loss)
        if world.size > 1:
            self.net = DistributedDataParallel(self.net, broadcast_buffers=False, gradient_as_bucket_view=True)
        self.failures = torch.zeros((), device=world.device)  # non-finite updates in a row

    def __call__(self, batches: list[tuple[Sequence[Any], float]], rate: float) -> dict[str, Tensor]:
        """Each batch comes with its weight in this rank's gradient. Returns the last one's logged values."""
        for group, peak in zip(self.optimizer.param_groups, self.groups, strict=True):
            group["lr"] = peak["lr"] * rate
        for i, (batch, weight) in enumerate(batches, 1):
            net = self.net
            with net.no_sync() if isinstance(net, DistributedDataParallel) and i < len(batches) else nullcontext():
                with self.world.autocast():
                    values = net(*map(self.world.send, batch))
                self.scaler.scale(values["loss"] * weight).backward()
        self.scaler.unscale_(self.optimizer)
        finite = nn.utils.clip_grad_norm_(self.parameters, self.clip).isfinite()
        if self.scaler.is_enabled() or finite:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.failures = (self.failures + 1) * ~finite
        return {name: value.detach().float().nan_to_num(0, 0, 0) for name, value in values.items()}
