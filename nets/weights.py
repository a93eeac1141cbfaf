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

import contextlib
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
from typing import Any

import torch
from torch import Tensor, nn

# OWNER/MODEL, unless it ends as a weights file does: "weights/swin.pth" is a mistyped path.
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.ckpt)(?<!\.safetensors)", re.ASCII)
LAYER_NUMBER = re.compile(r"(?<![^.])\d+\.")  # the "3." of "blocks.3.norm.weight"
TIMEOUT = 60  # seconds of silence before a download fails
COPY_BYTES = 2**20  # a download is written in pieces of this size
DEFAULT_PORTS = {"http": ":80", "https": ":443"}
LENGTH_BYTES = 8  # a safetensors file opens with its header's length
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


class WeightsError(ValueError):
    """A file of weights, or the name given for one, cannot be used. The message has the cause and the remedy."""


def read_weights(source: str | Path) -> dict[str, Tensor]:
    """The tensors of `source` by name. Those of a safetensors file are read from disk only when they are used."""
    path = weights_file(source)
    try:
        if path.suffix == ".safetensors":
            return read_safetensors(path)
        return read_pytorch(path)
    except ValueError:
        forget_download(path)
        raise


def weights_file(source: str | Path) -> Path:
    """The local file that holds the weights of `source`, downloaded if need be."""
    if isinstance(source, str) and source.startswith("torchvision:"):
        return fetch_url(torchvision_url(source.removeprefix("torchvision:")))
    if isinstance(source, str) and source.startswith(("https://", "http://")):
        return fetch_url(source)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    return fetch(source, "model.safetensors", "pytorch_model.bin")


def fetch(source: str | Path, *filenames: str) -> Path:
    """The first of `filenames` that a local folder or a Hugging Face model has. A local file stands for its folder."""
    if is_hub_name(source):
        return fetch_from_hub(str(source), *filenames)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{source}: no such file or folder; give a path or a Hugging Face name, OWNER/MODEL")
    folder = path.parent if path.is_file() else path
    return find_in_folder(folder, *filenames)


def fetch_optional(source: str | Path, filename: str) -> Path | None:
    """A file that a model may lack, or None. The cache remembers that the Hub lacks it, so that it is asked once."""
    absent = cache_folder() / source / f"{filename}.absent" if is_hub_name(source) else None
    if absent and absent.exists():
        return None
    try:
        return fetch(source, filename)
    except FileNotFoundError:
        if absent:
            absent.touch()
        return None


def is_hub_name(source: str | Path) -> bool:
    """A Path is always local. A str is a Hugging Face name if it looks like one and no such path exists."""
    return isinstance(source, str) and bool(HUB_NAME.fullmatch(source)) and not Path(source).exists()


def find_in_folder(folder: Path, *filenames: str) -> Path:
    for name in filenames:
        if (folder / name).is_file():
            return folder / name
    wanted = " or ".join(filenames)
    raise FileNotFoundError(f"{folder} holds no {wanted}; give the folder of a whole Hugging Face model")


def fetch_from_hub(model: str, *filenames: str) -> Path:
    # Any of the files in the cache will do, so that a cached model needs no network.
    folder = cache_folder() / model
    with contextlib.suppress(FileNotFoundError):
        return find_in_folder(folder, *filenames)

    # Otherwise download the first that the Hub has.
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = os.environ.get("HF_TOKEN", "").strip()
    for name in filenames:
        with contextlib.suppress(FileNotFoundError):
            download(f"{endpoint}/{model}/resolve/main/{name}", folder / name, token)
            return folder / name

    wanted = " or ".join(filenames)
    raise FileNotFoundError(f"{model}: {endpoint} has no {wanted} for it; check the name, or give a local path instead")


def fetch_url(url: str) -> Path:
    """The cached copy of a URL. Its name starts with a hash of the URL, since many URLs end alike."""
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:12]
    filename = urllib.parse.urlsplit(url).path.split("/")[-1]
    safe_name = re.sub(r"[^\w.-]", "_", filename)
    path = cache_folder() / f"{url_hash}-{safe_name}"
    if not path.is_file():
        download(url, path)
    return path


def forget_download(path: Path) -> None:
    """Drop a bad download (a proxy's login page, say), so that the next run tries afresh. A user's own file stays."""
    if path.is_relative_to(cache_folder()):
        path.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    """A side file, such as a model's vocabulary."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise WeightsError(f"{path} is not UTF-8 text; download it again") from None


def load_strict(module: nn.Module, tensors: Mapping[str, Tensor], source: str | Path) -> None:
    """Fill every parameter and buffer of `module`, or refuse. Tensors for parts it lacks, such as a head, are left."""
    own = module.state_dict()
    reason = misfit(own, tensors)
    if reason:
        raise WeightsError(
            f"{source} does not fit this {type(module).__name__}: {reason}; "
            "give the weights of this architecture and size"
        )
    module.load_state_dict({key: tensors.get(key, tensor) for key, tensor in own.items()})


def misfit(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str | None:
    """Why `tensors` cannot fill the state_dict `own`, or None if they can."""
    # Many checkpoints leave out batch norm's count of steps, which does no harm.
    missing = [key for key in own if key not in tensors and not key.endswith("num_batches_tracked")]
    if missing:
        return f"it lacks {len(missing)} of {len(own)} tensors, such as {missing[0]}"

    for key, tensor in own.items():
        if key in tensors and tensors[key].shape != tensor.shape:
            return f"{key} is {list(tensors[key].shape)}, not {list(tensor.shape)}"

    # A spare tensor that differs from one of ours only in its layer's number belongs to a layer that we lack.
    kinds = {LAYER_NUMBER.sub("#.", key) for key in own}
    for key in tensors:
        if key not in own and LAYER_NUMBER.sub("#.", key) in kinds:
            return f"it is a deeper model, with {key}"
    return None


def cache_folder() -> Path:
    """Where downloads are kept."""
    return Path(torch.hub.get_dir()) / "plaincap"


def torchvision_url(name: str) -> str:
    """Where torchvision keeps its default weights for a model, such as "resnet18"."""
    from torchvision.models import get_model_weights  # slow to import

    try:
        return get_model_weights(name)["DEFAULT"].url
    except ValueError:
        raise WeightsError(f"torchvision has no model named {name!r}; try torchvision:resnet18") from None


def download(url: str, path: Path, token: str = "") -> None:
    """`path` appears whole or not at all, however many processes download it at once."""
    request = urllib.request.Request(url, headers={"User-Agent": "plaincap"})
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")  # KeepTokenOnHost says where it may go

    # Each process writes a file of its own, and renames it once it is whole.
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        save_response(request, part)
        part.replace(path)
    except (OSError, http.client.HTTPException) as error:
        raise download_error(url, error) from error
    finally:
        part.unlink(missing_ok=True)


def save_response(request: urllib.request.Request, path: Path) -> None:
    opener = urllib.request.build_opener(KeepTokenOnHost)
    with opener.open(request, timeout=TIMEOUT) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file, COPY_BYTES)
        received = file.tell()
        expected = int(response.headers.get("Content-Length", received))
        if received != expected:
            raise OSError(f"cut off after {received:,} of {expected:,} bytes")
        file.flush()
        os.fsync(file.fileno())


class KeepTokenOnHost(urllib.request.HTTPRedirectHandler):
    """The Hub redirects small files within itself, which needs the token, and large ones to hosts that must not see it.

    Each request can only inherit the token from the one before, so once it is dropped it never comes back.
    """

    def redirect_request(self, request: urllib.request.Request, *args: Any) -> urllib.request.Request | None:
        redirected = super().redirect_request(request, *args)
        token = request.get_header("Authorization")
        if token and redirected and origin(redirected.full_url) == origin(request.full_url):
            redirected.add_unredirected_header("Authorization", token)
        return redirected


def origin(url: str) -> str:
    """The scheme, host and port of a URL."""
    parts = urllib.parse.urlsplit(url)
    host = parts.netloc.lower().removesuffix(DEFAULT_PORTS.get(parts.scheme, ""))
    return f"{parts.scheme}://{host}"


def download_error(url: str, error: Exception) -> OSError:
    """One line with the remedy. A file that the server lacks is a FileNotFoundError."""
    status = error.code if isinstance(error, urllib.error.HTTPError) else None
    remedy = "try again"
    if status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
        remedy = "check the name; for a gated or private model, accept its terms on its page and set HF_TOKEN"
    message = f"could not download {url}: {error}; {remedy}, or give a local path instead"
    if status == http.HTTPStatus.NOT_FOUND:
        return FileNotFoundError(message)
    return OSError(message)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is 8 bytes for the header's length, a JSON header, then the tensors' bytes."""
    try:
        # Copy on write: changing a tensor leaves the file alone.
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

        header_end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
        if header_end > min(len(data), MAX_HEADER):
            raise ValueError("the header is too long")
        header = json.loads(data[LENGTH_BYTES:header_end])
        header.pop("__metadata__", None)

        return {name: mapped_tensor(data, header_end, entry) for name, entry in header.items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        raise WeightsError(f"{path} is cut short or is not a safetensors file; download it again") from error


def mapped_tensor(data: mmap.mmap, header_end: int, entry: Mapping[str, Any]) -> Tensor:
    """The tensor that one entry of a safetensors header describes, as a view of the file."""
    dtype = DTYPES[entry["dtype"]]
    shape = entry["shape"]
    count = math.prod(int(side) for side in shape)

    begin, end = entry["data_offsets"]  # counted from the header's end
    inside = 0 <= begin <= end <= len(data) - header_end
    if not inside or end - begin != count * dtype.itemsize:
        raise ValueError("a tensor lies outside the file")

    if count == 0:  # frombuffer refuses an empty tensor
        return torch.empty(0, dtype=dtype).view(shape)
    return torch.frombuffer(data, dtype=dtype, count=count, offset=header_end + begin).view(shape)


def read_pytorch(path: Path) -> dict[str, Tensor]:
    """The tensors of a file written by torch.save: a state_dict, alone or inside a training checkpoint."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise WeightsError(
                f"{path} is cut short, is not a PyTorch file, or holds Python objects, which are never loaded; "
                "download it again, or save its state_dict alone"
            ) from error

    tensors = named_tensors(saved)
    if not tensors:
        raise WeightsError(f"{path} holds no named tensors; give a file with a model's state_dict")
    return tensors


def named_tensors(saved: object) -> dict[str, Tensor]:
    if not isinstance(saved, dict):
        return {}

    # A training checkpoint keeps the weights under one of these keys.
    state = saved
    for wrapper in ("model", "state_dict"):
        if isinstance(state.get(wrapper), dict):
            state = state[wrapper]

    # DistributedDataParallel puts "module." before every name.
    return {str(key).removeprefix("module."): value for key, value in state.items() if isinstance(value, Tensor)}
