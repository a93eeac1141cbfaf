"""Which device --device stands for. A GPU that torch cannot use stops the job, with the wheel to install."""

import os
import shutil
import subprocess
import warnings

import torch

from .console import is_out_of_memory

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
        raise ValueError(
            f"torch's CUDA {torch.version.cuda} build cannot use this machine's GPU ({cause}); "
            f"update the driver, or {_torch_wheel(OLDER_CUDA)}"
        )
    is_cpu_build = torch.version.cuda is None and torch.version.hip is None
    if is_cpu_build and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        if listed.stdout.startswith("GPU"):
            raise ValueError(f"this machine has an NVIDIA GPU, but torch is a CPU build; {_torch_wheel(OLDER_CUDA)}")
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
        raise ValueError(
            f"torch's CUDA {torch.version.cuda} build cannot run on this GPU ({cause}); {_torch_wheel(other_build)}"
        ) from None


def _best_device() -> str:
    if _has_cuda():
        return "cuda"
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1  # ranks cannot share Apple's GPU
    if torch.mps.is_available() and alone:
        return "mps"
    return "cpu"


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = _best_device()
    kind, _, number = name.partition(":")
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available())}
    if kind not in found or (number and not number.isdecimal()):
        raise ValueError(f"--device {name}: choose auto, cpu, cuda, cuda:N or mps")

    if kind == "cuda" and not _has_cuda():
        found[kind] = 0

    # Unless a GPU is named, each of a machine's ranks takes its own.
    default_index = int(os.environ.get("LOCAL_RANK", 0)) if kind == "cuda" else 0
    index = int(number or default_index)
    if index >= found[kind]:
        raise ValueError(f"--device {name}: torch finds {found[kind]} such devices; use --device cpu or fewer ranks")
    if kind != "cuda":
        return torch.device(kind)
    _check_kernels(torch.device(kind, index))
    return torch.device(kind, index)
