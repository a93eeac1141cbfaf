"""The one training loop: epochs, validation, early stopping and exact resume.

Every random draw is seeded from the run's seed and the position in training. That position, the weights and the
optimiser are therefore the whole state, and a run can go on with another batch size or number of ranks.
"""

import json
import math
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .console import Progress, notice
from .devices import World
from .run import Run
from .update import Updater

PATIENCE_WITH_NAN = 30  # updates in a row; a scaler takes up to 16 to find its scale


@dataclass(frozen=True)
class Stage:
    name: str
    unit: str  # what the items are called
    items: int
    load: Callable[[list[int], int], Sequence[Any]]  # items, epoch -> batch. Runs in a thread: no global randomness
    loss: Callable[..., dict[str, Tensor]]  # *batch -> "loss", a mean over items, and whatever else to log
    validate: Callable[[], dict[str, float]]  # its first value picks the best epoch; higher is better
    groups: list[dict[str, Any]]  # AdamW's parameter groups, each with its peak "lr"
    schedule: Callable[[float], float]  # epochs done -> share of the peak rate
    epochs: int
    batch: int  # items a rank and forward pass
    accumulate: int = 1
    clip: float = 1.0
    seed: int = 0
    keep_best: bool = True  # else the last epoch's weights
    patience: int = 0  # stop after this many epochs without gain; 0 never does
    validate_first: bool = False  # the starting weights compete for best
    file: str = "resume.pt"
    save_every: float = 600  # seconds


@dataclass
class Position:
    before: list[dict[str, Any]]  # the log of earlier stages
    log: list[dict[str, Any]] = field(default_factory=list)
    epoch: int = 0  # whole epochs done
    seen: int = 0  # items done in this epoch
    sums: dict[str, Any] = field(default_factory=dict)  # of this rank's logged values, over this epoch
    best_score: float = -math.inf
    best_epoch: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)


def warm_cosine(done: float, epochs: int) -> float:
    """Up in a line over the first twentieth, and down to 0 along a cosine."""
    share = min(1.0, done / epochs)
    return min(1.0, 0.01 + 20 * share) * (1 + math.cos(math.pi * share)) / 2


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Note the first Ctrl-C and any SIGTERM instead of dying. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    old = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in old.items():
            signal.signal(number, handler)


def _updates(stage: Stage, world: World, epoch: int, seen: int) -> Iterator[tuple[int, list[Any]]]:
    """The rest of an epoch: for each update, the items done after it and this rank's weighted batches."""
    order = np.random.default_rng([stage.seed, epoch, zlib.crc32(stage.name.encode())]).permutation(stage.items)
    size = stage.batch * stage.accumulate * world.size

    def load(start: int) -> tuple[int, list[Any]]:
        everyone = order[start : start + size].tolist()
        mine = everyone[world.rank :: world.size]
        parts = [mine[i : i + stage.batch] for i in range(0, len(mine), stage.batch)]
        batches = [(stage.load(part, epoch), len(part) * world.size / len(everyone)) for part in parts]
        return start + len(everyone), batches or [(stage.load(everyone[:1], epoch), 0.0)]  # an idle rank joins in

    return world.ahead(load, range(seen, stage.items, size))


def fit(model: nn.Module, stage: Stage, run: Run, before: Sequence[dict[str, Any]] = ()) -> list[dict[str, Any]]:
    """Train, or go on training, and leave the chosen weights in the model. Returns the log, `before` included."""
    world, at = run.world, Position(list(before))
    update = Updater(model, stage.loss, stage.groups, stage.clip, world)
    saved = run.load(stage.file)
    if saved and saved["position"]["before"] == at.before:  # else an earlier stage was extended: start over from it
        at = Position(**saved["position"])
        model.load_state_dict(saved["model"])
        update.optimizer.load_state_dict(saved["optimizer"])
        if saved["scaler"] and saved["precision"] == str(world.dtype):
            update.scaler.load_state_dict(saved["scaler"])
        notice(f"{stage.name}: resuming after {at.epoch + at.seen / stage.items:.2f} epochs")
    del saved
    world.copy_buffers(model)
    last_save = time.monotonic()

    def save() -> None:
        nonlocal last_save
        if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
            diverged()
        at.sums = {name: float(value) for name, value in at.sums.items()}
        state = {"model": model.state_dict(), "optimizer": update.optimizer.state_dict(), "position": vars(at)}
        run.save(stage.file, state | {"scaler": update.scaler.state_dict(), "precision": str(world.dtype)})
        last_save = time.monotonic()

    def diverged() -> None:
        raise FloatingPointError(
            f"the loss stays non-finite in epoch {at.epoch + 1}; the last good state in {run.folder} is kept. "
            "Run again with a lower learning rate or --precision fp32"
        )

    def means() -> dict[str, float]:
        return {name: float(total) / at.sums["updates"] for name, total in at.sums.items() if name != "updates"}

    def validate() -> None:
        world.copy_buffers(model)
        model.eval()
        scores = stage.validate()
        score = next(iter(scores.values()), -math.inf)
        if score >= at.best_score:  # a tie goes to the later weights, but is no gain
            at.best_epoch = at.epoch if score > at.best_score or not scores else at.best_epoch
            at.best_score = score
            if stage.keep_best:
                frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
                at.best = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items() if name not in frozen}
        values = means() | {f"val_{name}": value for name, value in scores.items()}
        at.log.append({"stage": stage.name, "epoch": at.epoch} | values)
        at.sums = {}
        notice(f"{stage.name} {at.epoch}/{stage.epochs} | " + " | ".join(f"{k} {v:.4g}" for k, v in values.items()))

    def stop_if_asked(caught: list[int]) -> None:
        if world.any(bool(caught)):
            save()
            notice(f"stopped and saved in {run.folder}; the same command resumes")
            raise SystemExit(128 + (caught or [signal.SIGTERM])[0])

    def write_log() -> None:
        run.write("log.jsonl", "".join(json.dumps(row) + "\n" for row in at.before + at.log))

    if stage.validate_first and not at.log:
        validate()
        save()
    progress = Progress(stage.unit, stage.epochs * stage.items, at.epoch * stage.items + at.seen)
    with _held_signals() as caught:
        while at.epoch < stage.epochs and not (at.best and 0 < stage.patience <= at.epoch - at.best_epoch):
            model.train()
            shown, step = math.nan, 0
            for step, (seen, batches) in enumerate(_updates(stage, world, at.epoch, at.seen), 1):
                torch.manual_seed(zlib.crc32(repr((stage.seed, stage.name, at.epoch, at.seen, world.rank)).encode()))
                values = update(batches, stage.schedule(at.epoch + at.seen / stage.items))
                at.seen = seen
                at.sums = {name: at.sums.get(name, 0) + value for name, value in (values | {"updates": 1}).items()}
                if world.device.type != "cuda" or step % 25 == 1:  # reading a value waits for the GPU
                    shown = means()["loss"]
                    if update.failures >= PATIENCE_WITH_NAN:
                        diverged()
                heading = f"{stage.name} {at.epoch + 1}/{stage.epochs} | loss {shown:.4g}"
                progress.update(at.epoch * stage.items + seen, heading)
                stop_if_asked(caught)
                wait = stage.save_every if seen < stage.items else min(60, stage.save_every)  # validation may be long
                if time.monotonic() - last_save > wait:
                    save()
            if update.failures >= PATIENCE_WITH_NAN or (0 < step <= update.failures and world.dtype != torch.float16):
                diverged()
            at.epoch, at.seen = at.epoch + 1, 0
            validate()
            save()
            write_log()
            stop_if_asked(caught)
    write_log()
    model.load_state_dict(at.best, strict=False)
    model.eval()
    return at.before + at.log
