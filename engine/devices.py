"""Where the work runs: device, precision, the ranks that torchrun starts, and threads that read ahead."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .console import guarded
from .gpus import pick_device
from .lifeline import Lifeline

T = TypeVar("T")
R = TypeVar("R")
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's, as "QUOTA PERIOD" in microseconds, or "max PERIOD"


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On an H100 or later, torch may give attention to cuDNN, which takes a moment to plan for each new shape.

    A search has new shapes at every word, and training at most batches. The other fused kernels need no plan.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class _Autocast(torch.autocast):
    """Every model runs inside autocast, so it also chooses attention's kernels, and a caller's code keeps its own."""

    kernels: AbstractContextManager[None]

    def __enter__(self) -> Any:
        self.kernels = without_cudnn_attention()
        self.kernels.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        self.kernels.__exit__(None, None, None)
        return super().__exit__(*error)


def usable_cores() -> int:
    """The cores that a scheduler or a container lets this process use, which may be few of the machine's."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # there is no quota
        quota, period = CPU_QUOTA.read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@cache
def _shared_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


@dataclass(frozen=True)
class World:
    """This process's device, and its place among the `size` processes that share the job. Its number is its rank."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    size: int = 1
    encoder_dtype: torch.dtype = torch.float32  # of a foundation encoder's matrix products, on a plain CPU

    def __str__(self) -> str:
        text = f"{self.device.type} in {self.precision}"
        return text if self.size == 1 else f"{text}, {self.size} ranks"

    @property
    def precision(self) -> str:
        return next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)

    @property
    def plain_cpu(self) -> bool:
        return self.device.type == "cpu" and self.dtype == torch.float32

    def autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return _Autocast(self.device.type, enabled=False)
        return _Autocast(self.device.type, self.dtype)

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
        mine = items[self.rank :: self.size]
        by_rank = self.gather(list(work(mine)))
        return [by_rank[i % self.size][i // self.size] for i in range(len(items))]

    def share_stream(self, work: Callable[[Sequence[T]], Iterator[R]], items: Sequence[T]) -> Iterator[R]:
        """As `share`, but the results come as they are made."""
        mine = work(items[self.rank :: self.size])
        for _ in range(0, len(items), self.size):
            # Each rank adds one result a round. In the last round, some may have none left.
            for result in self.gather(next(mine, None)):
                if result is not None:
                    yield result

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
        if self.size == 1:
            return
        saved = model.state_dict()  # the other buffers are constants
        for name, buffer in model.named_buffers():
            if name in saved:
                dist.broadcast(buffer, 0)

    @property
    def readers(self) -> int:
        """How many threads decode files: this rank's share of the cores, less the one that drives the GPU."""
        if self.device.type == "cpu":  # the model needs the cores
            return 1
        cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, cores - 1)

    def ahead(self, read: Callable[[T], R], items: Iterable[T], at_most: int | None = None) -> Iterator[R]:
        """map(read, items), with each reader an item ahead. Pillow and OpenSlide decode outside Python's lock.

        `at_most` bounds how many items are held, where they are large.
        """
        threads = self.readers if at_most is None else min(self.readers, at_most)
        with ThreadPoolExecutor(threads) as pool:
            queue: deque[Future[R]] = deque()
            for item in items:
                queue.append(pool.submit(read, item))
                if len(queue) > threads:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()

    def spread(self, read: Callable[[T], R], parts: Iterable[T]) -> list[R]:
        """map(read, parts) on all the readers at once, for the parts of one large item. Callers share the threads."""
        threads = self.readers
        if threads == 1:
            return [read(part) for part in parts]
        futures = [_shared_pool(threads).submit(read, part) for part in parts]
        wait(futures)  # even if one fails, since the caller may then close the file that the others are reading
        return [future.result() for future in futures]


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision in PRECISIONS:
        return PRECISIONS[precision]
    if precision != "auto":
        raise ValueError(f"--precision {precision}: choose auto, {', '.join(PRECISIONS)}")
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def pick_encoder_dtype(precision: str) -> torch.dtype:
    """A frozen ViT is nearly twice as fast in bf16 on a CPU that has it natively, and its features hardly move."""
    if precision == "auto" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


@contextmanager
def start_world(device_name: str = "auto", precision: str = "auto") -> Iterator[World]:
    """Pick the device, and join the other ranks if torchrun started several."""
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    world = World(device, pick_dtype(precision, device), rank, size, pick_encoder_dtype(precision))
    if size == 1:
        yield world
        return

    # A dead rank breaks its connections at once, so the time-out can allow for a slow one.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(days=2))
    yield world

    # This is skipped after an error: under NCCL it would wait for ranks that are waiting for this one.
    dist.destroy_process_group()


def run_in_world(job: Callable[[World], int | None], device_name: str, precision: str, memory_advice: str) -> int:
    """A script's body on its device and ranks. Returns the exit code; see console.guarded.

    One of several ranks does not return from a failure. It says why and ends its process, and the others follow.
    """
    lifeline = Lifeline()

    def body() -> int:
        with start_world(device_name, precision) as world:
            if world.size == 1:
                return job(world) or 0
            lifeline.hold()
            code = job(world) or 0
            lifeline.release()
            return code

    return lifeline.run(lambda: guarded(body, memory_advice))
