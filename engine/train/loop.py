"""The one training loop: epochs, validation, early stopping and exact resume.

Every random draw is seeded from the run's seed and the position in training. That position, the weights and the
optimiser are therefore the whole state, and a run can go on with another batch size or number of ranks.
"""

import inspect
import json
import math
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..console import COLUMNS, Progress, notice
from ..devices import World, without_cudnn_attention
from ..pages.report import LogRow, show_progress
from .run_folder import Run

PATIENCE_WITH_NAN = 30  # updates in a row; a scaler takes up to 16 to find its scale
GPU_LOOKS_EVERY = 25  # updates between looks at the loss, since reading a value waits for the GPU
UNSAVED_AT_VALIDATION = 60  # seconds of training that may be unsaved when a validation, which can be long, begins


@dataclass(frozen=True)
class Stage:
    """What `fit` needs to know about one stage of training."""

    name: str
    unit: str  # what the items are called
    items: int
    load: Callable[[list[int], int], Sequence[Any]]  # items, epoch -> batch. Runs in a thread: no global randomness
    loss: Callable[..., dict[str, Tensor]]  # *batch -> "loss", a mean over items, and whatever else to log
    validate: Callable[[], dict[str, float]] | None  # its first value picks the best epoch; higher is better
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
    """How far a stage has come. Its fields are stored in resume.pt by name."""

    before: list[LogRow]  # the log of earlier stages
    log: list[LogRow] = field(default_factory=list)
    epoch: int = 0  # whole epochs done
    seen: int = 0  # items done in this epoch
    sums: dict[str, Any] = field(default_factory=dict)  # of this rank's logged values, over this epoch
    best_score: float = -math.inf
    best_epoch: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)


def warm_cosine(done: float, epochs: int) -> float:
    """Up in a line over the first twentieth, and down to 0 along a cosine."""
    share = min(1.0, done / epochs)
    warm_up = min(1.0, 0.01 + 20 * share)
    return warm_up * (1 + math.cos(math.pi * share)) / 2


def constant(done: float) -> float:
    """The schedule that stays at the peak rate."""
    return 1.0


def fit(model: nn.Module, stage: Stage, run: Run, before: Sequence[LogRow] = ()) -> list[LogRow]:
    """Train, or go on training, and leave the chosen weights in the model. Returns the log, `before` included."""
    loop = _Loop(model, stage, run, before)
    at = loop.at
    if stage.validate_first and not at.log:
        loop.validate()
        loop.save()

    with _held_signals() as signals:
        while at.epoch < stage.epochs:
            epochs_without_gain = at.epoch - at.best_epoch
            if at.best and 0 < stage.patience <= epochs_without_gain:
                break
            loop.train_epoch(signals)
            loop.validate()
            loop.save()
            loop.write_log()
            if run.world.rank == 0:
                show_progress(run.folder, at.before + at.log, stage.epochs)
            loop.stop_if_asked(signals)

    loop.write_log()
    model.load_state_dict(at.best, strict=False)  # empty, when the last epoch's weights are the ones to keep
    model.eval()
    return at.before + at.log


class _Loop:
    """The steps of `fit`, and the state that they share."""

    def __init__(self, model: nn.Module, stage: Stage, run: Run, before: Sequence[LogRow]) -> None:
        self.model = model
        self.stage = stage
        self.run = run
        self.world = run.world
        self.update = Updater(model, stage.loss, stage.groups, stage.clip, run.world)
        self.at = self._resume(list(before))
        self.world.copy_buffers(model)
        self.last_save = time.monotonic()
        self.progress = Progress(stage.unit, stage.epochs * stage.items, self._items_done())

    def _resume(self, before: list[LogRow]) -> Position:
        saved = self.run.load(self.stage.file)
        # If an earlier stage has been extended since, this one starts over from its new result.
        if saved is None or saved["position"]["before"] != before:
            return Position(before)

        at = Position(**saved["position"])
        self.model.load_state_dict(saved["model"])
        self.update.restore(saved["optimizer"])
        if self.update.scales_loss and saved["scaler"] and saved["precision"] == str(self.world.dtype):
            self.update.scaler.load_state_dict(saved["scaler"])
        notice(f"{self.stage.name}: resuming after {at.epoch + at.seen / self.stage.items:.2f} epochs")
        return at

    def train_epoch(self, signals: list[int]) -> None:
        """The rest of the current epoch."""
        at = self.at
        stage = self.stage
        self.model.train()
        steps = 0
        shown_loss = math.nan
        for step in _steps(stage, self.world, at.epoch, at.seen):
            # Dropout and augmentation depend on the position alone, so a resumed run draws the same.
            place = (stage.seed, stage.name, at.epoch, at.seen, self.world.rank)
            torch.manual_seed(zlib.crc32(repr(place).encode()))
            rate = stage.schedule(at.epoch + at.seen / stage.items)
            values = self.update(step.batches, rate)

            at.seen = step.seen
            self._add_to_sums(values | {"lr": stage.groups[0]["lr"] * rate})

            if self.world.device.type != "cuda" or steps % GPU_LOOKS_EVERY == 0:
                shown_loss = self._means()["loss"]
                failures = int(self.update.failures)
                if failures >= PATIENCE_WITH_NAN:
                    self._diverged()
            steps += 1
            heading = f"{stage.name} {at.epoch + 1}/{stage.epochs} | loss {shown_loss:.4g}"
            self.progress.update(self._items_done(), heading)
            self.stop_if_asked(signals)

            allowed = min(stage.save_every, UNSAVED_AT_VALIDATION) if at.seen == stage.items else stage.save_every
            if time.monotonic() - self.last_save > allowed:
                self.save()

        # In fp16 a short epoch may be skipped whole while the scaler finds its scale.
        failures = int(self.update.failures)
        whole_epoch_failed = 0 < steps <= failures and not self.update.scales_loss
        if whole_epoch_failed or failures >= PATIENCE_WITH_NAN:
            self._diverged()
        at.epoch += 1
        at.seen = 0

    def validate(self) -> None:
        """Score the weights, keep them if they are the best so far, and log the epoch."""
        at = self.at
        self.world.copy_buffers(self.model)
        self.model.eval()
        scores = self.stage.validate() if self.stage.validate else {}
        self.run.unreadable.share()

        # A tie goes to the later weights, but is no gain. Without validation data every epoch counts as one.
        score = next(iter(scores.values()), -math.inf)
        if score > at.best_score or not scores:
            at.best_epoch = at.epoch
        if score >= at.best_score:
            at.best_score = score
            if self.stage.keep_best:
                at.best = _trained_tensors(self.model)

        values = self._means() | {f"val_{name}": value for name, value in scores.items()}
        at.log.append({"stage": self.stage.name, "epoch": at.epoch} | values)
        at.sums = {}

        # Show the loss, the validation's scores and then the rest, as far as they fit. log.jsonl has them all.
        line = f"{self.stage.name} {at.epoch}/{self.stage.epochs}"
        for name in sorted(values, key=lambda name: name != "loss" and not name.startswith("val_")):
            figure = f" | {name} {values[name]:.4g}"
            if len(line + figure) <= COLUMNS:
                line += figure
        notice(line)

    def save(self) -> None:
        weights = self.model.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            self._diverged()  # rather than replace the last good state
        self.at.sums = {name: float(value) for name, value in self.at.sums.items()}
        state = {
            "model": weights,
            "optimizer": self.update.optimizer.state_dict(),
            "position": vars(self.at),
            "scaler": self.update.scaler.state_dict(),
            "precision": str(self.world.dtype),
        }
        self.run.save(self.stage.file, state)
        self.last_save = time.monotonic()

    def write_log(self) -> None:
        rows = self.at.before + self.at.log
        self.run.write("log.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def stop_if_asked(self, signals: list[int]) -> None:
        """All ranks stop together, whichever of them got the signal."""
        if not self.world.any(bool(signals)):
            return
        self.save()
        notice(f"stopped and saved in {self.run.folder}; the same command resumes")
        self.world.gather(None)  # the first rank to leave ends the job, so all wait for the save
        number = signals[0] if signals else signal.SIGTERM
        raise SystemExit(128 + number)  # the shell's code for death by a signal

    def _items_done(self) -> int:
        return self.at.epoch * self.stage.items + self.at.seen

    def _add_to_sums(self, values: dict[str, Any]) -> None:
        sums = self.at.sums
        updates = sums.get("updates", 0)
        for name, value in values.items():
            # A run may resume inside an epoch with code that logs one more value.
            sums[name] = (sums[name] if name in sums else value * updates) + value
        sums["updates"] = updates + 1

    def _means(self) -> dict[str, float]:
        """Of the learning rate and the values that the loss has logged, in this epoch."""
        sums = self.at.sums
        return {name: float(total) / sums["updates"] for name, total in sums.items() if name != "updates"}

    def _diverged(self) -> NoReturn:
        raise FloatingPointError(
            f"the loss stays non-finite in epoch {self.at.epoch + 1}; the last good state in {self.run.folder} is "
            "kept. Run again with a lower learning rate or --precision fp32"
        )


def _trained_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A copy of all that training can change: a frozen backbone's weights need none."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items() if name not in frozen}


class _Step(NamedTuple):
    seen: int  # the items done in this epoch once the step is taken
    batches: list[tuple[Sequence[Any], float]]  # this rank's, each with its weight in the gradient


def _steps(stage: Stage, world: World, epoch: int, seen: int) -> Iterator[_Step]:
    """The updates of an epoch from item `seen` on, loaded ahead of their turn."""
    rng = np.random.default_rng([stage.seed, epoch, zlib.crc32(stage.name.encode())])
    order = rng.permutation(stage.items)
    size = stage.batch * stage.accumulate * world.size

    def load(start: int) -> _Step:
        everyone = order[start : start + size].tolist()
        mine = everyone[world.rank :: world.size]

        # The weights make the gradient a mean over all items, however unevenly they fall on ranks and batches.
        batches = []
        for first in range(0, len(mine), stage.batch):
            chosen = mine[first : first + stage.batch]
            batches.append((stage.load(chosen, epoch), len(chosen) * world.size / len(everyone)))
        if not batches:  # a rank with nothing to do must still join the exchange of gradients
            batches.append((stage.load(everyone[:1], epoch), 0.0))
        return _Step(start + len(everyone), batches)

    return world.ahead(load, range(seen, stage.items, size))


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Note the first Ctrl-C and any SIGTERM instead of dying. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    old_handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


# One optimiser step: mixed precision, DDP, accumulation and clipping


class _Loss(nn.Module):
    """DDP sees only what goes through a module's forward."""

    def __init__(self, model: nn.Module, loss: Callable[..., dict[str, Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(self, *batch: Any) -> dict[str, Tensor]:
        return self.loss(*batch)


def _distributed(net: nn.Module) -> DistributedDataParallel:
    """Ranks exchange gradients, but not buffers: `fit` copies those before each validation."""
    accepted = inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers"  # in older torch
    no_buffers: dict[str, Any] = {option: False}
    return DistributedDataParallel(net, gradient_as_bucket_view=True, **no_buffers)


class Updater:
    """Takes AdamW steps. It never waits for a GPU, and skips an update whose gradients are not finite."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., dict[str, Tensor]],
        groups: list[dict[str, Any]],
        clip: float,
        world: World,
    ) -> None:
        self.groups = groups
        self.clip = clip or math.inf
        self.world = world
        self.optimizer = torch.optim.AdamW([dict(group) for group in groups], fused=True)
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.scales_loss = world.dtype == torch.float16
        if self.scales_loss:
            self.scaler = torch.amp.GradScaler(world.device.type)
        else:  # bf16 and fp32 need no scaling. On a GPU a scaler still serves, to skip a bad step without waiting
            self.scaler = torch.amp.GradScaler(world.device.type, init_scale=1.0, enabled=world.device.type == "cuda")
        self.net: Any = _Loss(model, loss)
        if world.size > 1:
            self.net = _distributed(self.net)
        self.failures = torch.zeros((), device=world.device)  # non-finite updates in a row

    def restore(self, optimizer_state: dict[str, Any]) -> None:
        """Take a saved optimiser's moments, but not its settings, such as weight decay: those are this run's flags."""
        settings = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": optimizer_state["state"], "param_groups": settings})

    def __call__(self, batches: list[tuple[Sequence[Any], float]], rate: float) -> dict[str, Tensor]:
        """Each batch comes with its weight in this rank's gradient. Returns the last one's logged values."""
        for group, peak in zip(self.optimizer.param_groups, self.groups, strict=True):
            group["lr"] = peak["lr"] * rate

        # Sum the batches' gradients. Ranks exchange theirs after the last one only.
        for number, (batch, weight) in enumerate(batches, 1):
            with self.net.no_sync() if self.world.size > 1 and number < len(batches) else nullcontext():
                with self.world.autocast():
                    values = self.net(*[self.world.send(part) for part in batch])
                with without_cudnn_attention():  # checkpointing repeats some of the forward pass, by the same kernels
                    self.scaler.scale(values["loss"] * weight).backward()

        # Clip, then step. An enabled scaler skips a non-finite step itself, so `finite` is read only on a CPU.
        self.scaler.unscale_(self.optimizer)
        finite = nn.utils.clip_grad_norm_(self.parameters, self.clip).isfinite()
        if self.scaler.is_enabled() or finite:
            self.scaler.step(self.optimizer)
        self.scaler.update(None if self.scales_loss else 1.0)  # or each bad step would halve the scale for good
        self.optimizer.zero_grad()

        self.failures = torch.where(finite, 0, self.failures + 1)
        return {name: value.detach().float().nan_to_num(0, 0, 0) for name, value in values.items()}
