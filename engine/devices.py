"""Where the work runs: device, precision, the ranks that torchrun starts, and threads that read ahead."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .console import guarded

T = TypeVar("T")
R = TypeVar("R")
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class World:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    size: int = 1

    def __str__(self) -> str:
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        return f"{self.device.type} in {precision}" + f", {self.size} ranks" * (self.size > 1)

    @property
    def plain_cpu(self) -> bool:
        return self.device.type == "cpu" and self.dtype == torch.float32

    def autocast(self) -> torch.autocast:
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    def send(self, value: Any) -> Any:
        """A tensor goes to the device, without waiting for a GPU; anything else stays as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        if self.device.type == "cuda":
            return value.pin_memory().to(self.device, non_blocking=True)
        return value.to(self.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share(self, work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R]:
        """One result an item, in order and on every rank, with each item worked on by one rank alone."""
        parts = self.gather(list(work(items[self.rank :: self.size])))
        return [parts[i % self.size][i // self.size] for i in range(len(items))]

    def from_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        box: list[Any] = [work() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def any(self, flag: bool) -> bool:
        """Whether any rank raises the flag. It travels between CPUs, so no GPU waits."""
        count = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(count)
        return bool(count)

    def copy_buffers(self, model: torch.nn.Module) -> None:
        """Give all ranks rank 0's BatchNorm statistics and prototypes."""
        saved = model.state_dict() if self.size > 1 else {}  # the other buffers are constants
        for name, buffer in model.named_buffers():
            if name in saved:
                dist.broadcast(buffer, 0)

    def ahead(self, read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """map(read, items), with threads a few items ahead. Pillow and OpenSlide decode outside Python's lock."""
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        threads = 1 if self.device.type == "cpu" else max(1, min(8, cores - 1))
        with ThreadPoolExecutor(threads) as pool:
            queue: deque[Future[R]] = deque()
            for item in items:
                queue.append(pool.submit(read, item))
                if len(queue) > threads:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()


def pick_device(name: str) -> torch.device:
    ranks, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() and ranks == 1 else "cpu"
    kind, _, number = name.partition(":")
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available())}
    if kind not in found or (number and not number.isdecimal()):
        raise ValueError(f"--device {name}: choose auto, cpu, cuda, cuda:N or mps")
    index = int(number or (local_rank if kind == "cuda" else 0))
    if index >= found[kind]:
        raise ValueError(f"--device {name}: torch finds {found[kind]} such devices; use --device cpu or fewer ranks")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


@contextmanager
def start_world(device_name: str = "auto", precision: str = "auto") -> Iterator[World]:
    device, size = pick_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if precision == "auto":
            precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if size > 1:  # a dead rank breaks its connections at once, so the time-out can allow for a slow one
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(days=2))
    try:
        yield World(device, PRECISIONS.get(precision, torch.float32), int(os.environ.get("RANK", 0)), size)
    finally:
        if size > 1:
            dist.destroy_process_group()


def run_in_world(job: Callable[[World], int | None], device_name: str, precision: str, memory_advice: str) -> int:
    """A script's body on its device and ranks. Returns the exit code; see console.guarded."""

    def body() -> int:
        with start_world(device_name, precision) as world:
            return job(world) or 0

    return guarded(body, memory_advice)
