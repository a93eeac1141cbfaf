"""What both models' rows in bench/speed.py are built from: the floor, the training steps and made-up captions."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from plaincap.engine.devices import World
from plaincap.engine.train.loop import Updater
from plaincap.nets.backbones import fold_batch_norm
from plaincap.nets.layers import END
from plaincap.nets.packed import pack_linears

from .timing import Contender, Work, clock

LR = 1e-7  # so low that the timed steps hardly change the model
CLIP = 1.0  # the largest gradient norm
CPU_CHUNKS = (2, 4, 8)  # how many inputs the floor tries at a time

Net = TypeVar("Net", bound=nn.Module)
StockWork = Callable[[AbstractContextManager], object]  # its argument sets the precision


def for_inference(model: Net, world: World) -> Net:
    """A copy, prepared as caption.py prepares a checkpoint."""
    model = copy.deepcopy(model)
    fold_batch_norm(model)
    if world.plain_cpu:
        pack_linears(model)
    return model


def fastest_form(backbone: Any, world: World, backward: bool, compiled: bool = True) -> Any:
    """A copy of the backbone with every speed-up that applies."""
    net = copy.deepcopy(backbone).to(memory_format=torch.channels_last).train(backward)
    if not backward:
        net = for_inference(net, world)
    if compiled and world.device.type != "cpu":
        net = torch.compile(net, mode="reduce-overhead")
    return net


def floor(nets: list[nn.Module], inputs: Tensor, world: World, backward: bool = False, compiled: bool = True) -> Work:
    """The fastest way found to put the inputs through any of the backbones. On a GPU, compiling takes minutes."""
    cpu = world.device.type == "cpu"
    inputs = inputs.to(world.device, memory_format=torch.channels_last)

    def run(net: Any, chunk: int, x: Tensor) -> None:
        for part in x.split(chunk):
            with torch.set_grad_enabled(backward), world.autocast():
                out = net(part)
            if backward:
                out.float().sum().backward()
        net.zero_grad()

    # The options are each backbone with each chunk size. Only inference on a CPU is cut into chunks.
    chunks = CPU_CHUNKS if cpu and not backward else (len(inputs),)
    options = []
    for backbone in nets:
        net = fastest_form(backbone, world, backward, compiled)
        options += [(net, chunk) for chunk in chunks]

    # Try each. A CPU is slow, so it gets fewer inputs and fewer tries.
    trial = inputs
    tries = 5
    if cpu:
        trial = inputs[:2] if backward else inputs[: max(CPU_CHUNKS)]
        tries = 2

    def best_time(option: tuple[Any, int]) -> float:
        net, chunk = option
        return min(clock(lambda: run(net, chunk, trial), world).seconds for _ in range(tries))

    best_net, best_chunk = min(options, key=best_time)
    return lambda: run(best_net, best_chunk, inputs)


def stocks(work: StockWork, count: int, world: World) -> dict[str, Contender]:
    """The stock contenders: in fp32 and, where we use autocast, with it too."""
    contenders = {"stock": Contender(lambda: work(nullcontext()), count)}
    if world.dtype != torch.float32:
        contenders["stock, autocast"] = Contender(lambda: work(world.autocast()), count)
    return contenders


def stock_trainer(model: nn.Module, loss: Callable[[], Tensor], world: World) -> StockWork:
    """A function that takes one training step, as PyTorch's tutorials write it."""
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    def step(precision: AbstractContextManager) -> None:
        with precision:
            value = loss()
        scaler.scale(value).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def trainer(model: nn.Module, loss: Callable[..., Tensor], world: World) -> Callable[..., object]:
    """A function that takes one training step on a batch's tensors, as our trainers do."""

    def losses(*batch: Tensor) -> dict[str, Tensor]:
        return {"loss": loss(*batch)}

    groups = [{"params": list(model.parameters()), "lr": LR}]
    update = Updater(model, losses, groups, CLIP, world)

    def step(*batch: Tensor) -> object:
        return update([(batch, 1.0)], 1.0)  # the whole batch in one part, at the full learning rate

    return step


def agree(ours: Tensor, stock: Tensor, world: World) -> None:
    """Raise unless the two results are the same, up to the rounding of the device and precision."""
    tolerance = 1e-4 if world.plain_cpu else 3e-2
    torch.testing.assert_close(ours.float().cpu(), stock.float().cpu(), rtol=tolerance, atol=tolerance)


def captions(count: int, words: int, lengths: tuple[int, int]) -> list[list[int]]:
    """Random captions as ids below `words`, with lengths in range(*lengths)."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        length = rng.integers(*lengths)
        rows.append(rng.integers(END + 1, words, length).tolist())
    return rows


def padded(rows: list[list[int]]) -> Tensor:
    """[captions, T] ids, each between two END tokens and then padded."""
    tensors = [torch.tensor([END, *row, END]) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True)
