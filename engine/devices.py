"""Where the work runs: the device, its precision, and the ranks that torchrun starts."""

import math
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.nets.encoders import PatchEncoder
from plaincap.nets.packed import pack_linears
from plaincap.nets.weights import WeightsError

from .console import guarded, is_out_of_memory, say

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


_shared_pool = cache(ThreadPoolExecutor)  # one for each number of threads


@dataclass(frozen=True)
class World:
    """This process's device, and its place among the `size` processes that share the job. Its number is its rank."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    size: int = 1
    auto_precision: bool = False  # the user left the precision to us

    def __str__(self) -> str:
        text = f"{self.device.type} in {self.precision}"
        return text if self.size == 1 else f"{text}, {self.size} ranks"

    @property
    def precision(self) -> str:
        return next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)

    @property
    def plain_cpu(self) -> bool:
        return self.device.type == "cpu" and self.dtype == torch.float32

    @property
    def encoder_dtype(self) -> torch.dtype:
        """Of a foundation encoder. It is nearly twice as fast in bf16 on a CPU that has that, and hardly differs."""
        if self.auto_precision and self.plain_cpu and torch.cpu.get_capabilities().get("avx512_bf16"):
            return torch.bfloat16
        return self.dtype

    def prepare_encoder(self, encoder: torch.nn.Module) -> torch.dtype:
        """Lay a foundation encoder out for inference alone, in place. Returns the precision that it then has."""
        dtype = self.encoder_dtype
        if self.auto_precision and isinstance(encoder, PatchEncoder) and encoder.encoder.config.fp32:
            encoder.in_fp32 = True
            dtype = torch.float32
        if self.plain_cpu:
            pack_linears(encoder, dtype)
        return dtype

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
        raise InputError(f"--precision {precision}: choose auto, {', '.join(PRECISIONS)}")
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@contextmanager
def start_world(device_name: str = "auto", precision: str = "auto") -> Iterator[World]:
    """Pick the device, and join the other ranks if torchrun started several."""
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    world = World(device, pick_dtype(precision, device), rank, size, auto_precision=precision == "auto")
    if size == 1:
        yield world
        return

    # Said before the ranks meet, because with the wrong address they fail obscurely, or wait for each other.
    on_several_nodes = int(os.environ.get("LOCAL_WORLD_SIZE", size)) < size
    if on_several_nodes and not os.environ.get("GLOO_SOCKET_IFNAME") and os.environ.get("LOCAL_RANK") == "0":
        say(
            "gloo listens at the address of this node's hostname; if the nodes do not connect, set GLOO_SOCKET_IFNAME "
            "on each to the interface that they share, such as eth0"
        )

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
    watcher = RankWatcher()

    def body() -> int:
        with start_world(device_name, precision) as world:
            if world.size == 1:
                return job(world) or 0
            watcher.start()
            code = job(world) or 0
            watcher.finish()
            return code

    return watcher.run(lambda: guarded(body, memory_advice, (*INPUT_ERRORS, WeightsError)))


# Which device --device stands for. A GPU that torch cannot use stops the job, with the wheel to install.

OLDER_CUDA = "cu126"  # torch's wheel for older drivers, and for GPUs from Maxwell to Hopper
NEWER_CUDA = "cu130"  # and for those from Turing on


def _torch_wheel(cuda: str) -> str:
    index = f"https://download.pytorch.org/whl/{cuda}"
    return f'run pip install --force-reinstall "torch<2.15" torchvision --index-url {index}, or give --device cpu'


def _has_cuda() -> bool:
    """Whether torch can use an NVIDIA GPU. One that it cannot use raises, as the CPU would take days in its place."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False

    # torch warns of an old driver only once in a process, but counts the GPUs by another way.
    causes = [str(one.message).split(". ")[0] for one in warned if "CUDA" in str(one.message)]
    if causes or torch.cuda.device_count():
        cause = causes[0] if causes else "the NVIDIA driver is too old for it, or broken"
        raise InputError(
            f"torch's CUDA {torch.version.cuda} build cannot use this machine's GPU ({cause}); "
            f"update the driver, or {_torch_wheel(OLDER_CUDA)}"
        )
    is_cpu_build = torch.version.cuda is None and torch.version.hip is None
    if is_cpu_build and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        if listed.stdout.startswith("GPU"):
            raise InputError(f"this machine has an NVIDIA GPU, but torch is a CPU build; {_torch_wheel(OLDER_CUDA)}")
    return False


def _check_kernels(device: torch.device) -> None:
    """A build has kernels for some generations of GPU. On another, the first operation fails: "no kernel image"."""
    try:
        torch.ones(1, device=device).add(1).cpu()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        other_build = NEWER_CUDA if str(torch.version.cuda).startswith("12") else OLDER_CUDA
        raise InputError(
            f"torch's CUDA {torch.version.cuda} build cannot run on this GPU ({cause}); {_torch_wheel(other_build)}"
        ) from None


def pick_device(name: str) -> torch.device:
    if name == "auto":
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1  # ranks cannot share Apple's GPU
        name = "mps" if torch.mps.is_available() and alone else "cpu"
        if _has_cuda():
            name = "cuda"
    kind, _, number = name.partition(":")
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available())}
    if kind not in found or (number and not number.isdecimal()):
        raise InputError(f"--device {name}: choose auto, cpu, cuda, cuda:N or mps")

    if kind == "cuda" and not _has_cuda():
        found[kind] = 0

    # Unless a GPU is named, each of a machine's ranks takes its own.
    default_index = int(os.environ.get("LOCAL_RANK", 0)) if kind == "cuda" else 0
    index = int(number or default_index)
    if index >= found[kind]:
        raise InputError(f"--device {name}: torch finds {found[kind]} such devices; use --device cpu or fewer ranks")
    if kind != "cuda":
        return torch.device(kind)
    _check_kernels(torch.device(kind, index))
    return torch.device(kind, index)


# Ending a job in which one rank has failed

LONGEST_JOB = timedelta(days=365)
GRACE = 5  # seconds for a rank to close its files, or to print an error of its own, once another is gone
BLAME_WAIT = 1  # seconds to learn that an exception is only the echo of another rank's end
ANOTHER_RANK = "error: another rank has failed or was killed, so this one stops; the same command resumes"


class RankWatcher:
    """When one rank fails, the whole job ends at once.

    Under NCCL a rank can wait on its GPU for a dead one until the time-out, and torchrun stops only the ranks of its
    own machine. So threads wait for a last message: rank 0's from each of the others, and theirs from rank 0. It
    travels between CPUs, and the wait fails as soon as the other process is gone.
    """

    def __init__(self) -> None:
        self.watching = False
        self.broken = threading.Event()
        self.watchers: dict[int, threading.Thread] = {}  # by the rank that each watches

    def start(self) -> None:
        """All ranks call this together, once they have met."""
        self.group: Any = dist.new_group(backend="gloo", timeout=LONGEST_JOB)
        watched = range(1, dist.get_world_size()) if dist.get_rank() == 0 else [0]
        for rank in watched:
            self.watchers[rank] = threading.Thread(target=self._watch, args=(rank,), daemon=True)
            self.watchers[rank].start()
        self.watching = True

    def finish(self) -> None:
        """This rank has finished. It waits until those that it watches have too."""
        for rank in self.watchers:
            dist.send(torch.zeros(1), rank, group=self.group)
        for watcher in self.watchers.values():
            watcher.join()
        self.watching = False

    def run(self, job: Callable[[], int]) -> int:
        """The job's exit code. If the job ends before `finish`, it has failed, and the process ends here."""
        try:
            code = job()
        except BaseException as error:
            if not self.watching:
                raise
            code = self._report(error)
        if self.watching:
            _leave(code)
        return code

    def _report(self, error: BaseException) -> int:
        """Say what Python would say of an uncaught exception, and return the exit code."""
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            return error.code
        from_a_connection = isinstance(error, RuntimeError) and re.search("gloo|nccl", str(error), re.IGNORECASE)
        is_echo = from_a_connection and self.broken.wait(BLAME_WAIT)
        if is_echo and not os.environ.get("PLAINCAP_DEBUG"):
            say(ANOTHER_RANK)
        else:
            traceback.print_exception(error)
        return 1

    def _watch(self, rank: int) -> None:
        try:
            dist.recv(torch.zeros(1), rank, group=self.group)
        except RuntimeError:
            if self.broken.is_set():  # another watcher is already ending the process
                return
            self.broken.set()
            time.sleep(GRACE)
            say(ANOTHER_RANK)
            _leave(1)


def _leave(code: int) -> NoReturn:
    """End the process without Python's clean-up, in which NCCL may wait for the other ranks."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
