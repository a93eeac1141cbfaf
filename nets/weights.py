"""Pretrained weights by Hugging Face name, "torchvision:NAME", URL, file or folder. Nothing is unpickled as code.

Downloads are cached in torch.hub's folder (set TORCH_HOME to move it). HF_ENDPOINT and HF_TOKEN are honoured.

>>> import tempfile
>>> trained, fresh = nn.Linear(4, 2), nn.Linear(4, 2)
>>> with tempfile.TemporaryDirectory() as folder:
...     source = f"{folder}/linear.pth"  # or "timm/resnet18.a1_in1k", or "torchvision:resnet18"
...     torch.save({"model": trained.state_dict()}, source)
...     load_strict(fresh, read_weights(source), source)
>>> torch.equal(fresh.weight, trained.weight)
True
"""

import hashlib
import http.client
import json
import math
import mmap
import os
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.ckpt)(?<!\.safetensors)", re.ASCII)
MAX_HEADER = 100_000_000  # bytes; the safetensors format's own limit
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_weights(source: str) -> dict[str, Tensor]:
    """The tensors of `source` by name. Those of a safetensors file are read from disk only when they are used."""
    if source.startswith("torchvision:"):
        source = torchvision_url(source.removeprefix("torchvision:"))
    if source.startswith(("https://", "http://")):
        name = re.sub(r"[^\w.-]", "_", urllib.parse.urlsplit(source).path.rpartition("/")[2])
        path = cache_folder() / f"{hashlib.sha256(source.encode()).hexdigest()[:12]}-{name}"
        if not path.is_file():
            download(source, path)
    elif not (path := Path(source).expanduser()).is_file():
        path = fetch(source, "model.safetensors", "pytorch_model.bin")
    try:
        return read_safetensors(path) if path.suffix == ".safetensors" else read_pytorch(path)
    except ValueError:
        if path.is_relative_to(cache_folder()):  # a proxy's login page, say: the next run downloads afresh
            path.unlink(missing_ok=True)
        raise


def fetch(source: str, *filenames: str) -> Path:
    """The first of `filenames` that a local folder or a Hugging Face model has. A local file stands for its folder."""
    folder, wanted = Path(source).expanduser(), " or ".join(filenames)
    local = folder.exists()
    if not local and not HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"{source}: no such file or folder; give a path or a Hugging Face name, OWNER/MODEL")
    if not local:
        folder = cache_folder() / source
    elif folder.is_file():
        folder = folder.parent
    for name in filenames:
        if (folder / name).is_file():
            return folder / name
    if local:
        raise FileNotFoundError(f"{folder} holds no {wanted}; give the folder of a whole Hugging Face model")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    for name in filenames:
        try:
            download(f"{endpoint}/{source}/resolve/main/{name}", folder / name, os.environ.get("HF_TOKEN", "").strip())
            return folder / name
        except FileNotFoundError:
            continue
    raise FileNotFoundError(
        f"{source}: {endpoint} has no {wanted} for it; check the name, or give a local path instead"
    )


def read_text(path: Path) -> str:
    """A side file, such as a model's vocabulary."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; download it again") from None


def load_strict(module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Fill every parameter and buffer of `module`, or refuse. Tensors for parts it lacks, such as a head, are left."""
    own = module.state_dict()
    misfit = f"{source} does not fit this {type(module).__name__}"
    remedy = "give the weights of this architecture and size"
    missing = [key for key in own if key not in tensors and not key.endswith("num_batches_tracked")]
    if missing:
        raise ValueError(f"{misfit}: it lacks {len(missing)} of {len(own)} tensors, such as {missing[0]}; {remedy}")
    for key, tensor in own.items():
        if key in tensors and tensors[key].shape != tensor.shape:
            raise ValueError(f"{misfit}: {key} is {list(tensors[key].shape)}, not {list(tensor.shape)}; {remedy}")
    number = re.compile(r"(?<![^.])\d+\.")
    kinds = {number.sub("#.", key) for key in own}
    for key in tensors:
        if key not in own and number.sub("#.", key) in kinds:
            raise ValueError(f"{misfit}: it is a deeper model, with {key}; {remedy}")
    module.load_state_dict({key: tensors.get(key, tensor) for key, tensor in own.items()})


def cache_folder() -> Path:
    return Path(torch.hub.get_dir()) / "plaincap"


def torchvision_url(name: str) -> str:
    from torchvision.models import get_model_weights

    try:
        return get_model_weights(name)["DEFAULT"].url
    except ValueError:
        raise ValueError(f"torchvision has no model named {name!r}; try torchvision:resnet18") from None


def download(url: str, path: Path, token: str = "") -> None:
    """`path` appears whole or not at all, however many processes download it at once."""
    request = urllib.request.Request(url, headers={"User-Agent": "plaincap"})
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")  # large files redirect to other hosts
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        with urllib.request.urlopen(request, timeout=60) as response, part.open("wb") as file:
            shutil.copyfileobj(response, file, 1 << 20)
            expected = int(response.headers.get("Content-Length", file.tell()))
            if file.tell() != expected:
                raise OSError(f"cut off after {file.tell():,} of {expected:,} bytes")
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except (OSError, http.client.HTTPException) as error:
        status = error.code if isinstance(error, urllib.error.HTTPError) else None
        remedy = "check the name (a private model needs HF_TOKEN)" if status in (401, 403) else "try again"
        kind = FileNotFoundError if status == 404 else OSError
        raise kind(f"could not download {url}: {error}; {remedy}, or give a local path instead") from error
    finally:
        part.unlink(missing_ok=True)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is 8 bytes for the header's length, a JSON header, then the tensors' bytes."""
    tensors = {}
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + int.from_bytes(data[:8], "little")
        if start > min(len(data), MAX_HEADER):
            raise ValueError("the header is too long")
        for name, entry in json.loads(data[8:start]).items():
            if name == "__metadata__":
                continue
            dtype, shape, (begin, end) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
            count = math.prod(int(side) for side in shape)
            if not 0 <= begin <= end <= len(data) - start or end - begin != count * dtype.itemsize:
                raise ValueError(f"{name} lies outside the file")
            flat = torch.frombuffer(data, dtype=dtype, count=count, offset=start + begin) if count else torch.empty(0)
            tensors[name] = flat.to(dtype).view(shape)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file; download it again") from error
    return tensors


def read_pytorch(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(
                f"{path} is cut short, is not a PyTorch file, or holds Python objects, which are never loaded; "
                "download it again, or save its state_dict alone"
            ) from error
    for wrapper in ("model", "state_dict"):
        if isinstance(saved, dict) and isinstance(saved.get(wrapper), dict):
            saved = saved[wrapper]
    items = saved.items() if isinstance(saved, dict) else ()
    tensors = {str(key).removeprefix("module."): value for key, value in items if isinstance(value, Tensor)}
    if not tensors:
        raise ValueError(f"{path} holds no named tensors; give a file with a model's state_dict")
    return tensors
