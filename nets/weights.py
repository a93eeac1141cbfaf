"""Pretrained weights by Hugging Face name, "torchvision:NAME", URL, file or folder. Nothing is unpickled as code.

Downloads are cached in torch.hub's folder (set TORCH_HOME to move it). Hugging Face's token, endpoint and offline
variable are honoured as by huggingface_hub, and what that library has cached is used where it lies.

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
import errno
import hashlib
import http.client
import json
import mmap
import os
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# OWNER/MODEL, unless it ends as a weights file does: "weights/swin.pth" is a mistyped path.
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.ckpt)(?<!\.safetensors)", re.ASCII)
INDEX = ".index.json"  # ends the name of a file that says which shard holds each tensor
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin", f"model.safetensors{INDEX}", f"pytorch_model.bin{INDEX}")
SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}$")  # ends a shard's stem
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


class NotInModel(FileNotFoundError):
    """A model's folder or repository lacks a file."""


def read_weights(source: str | Path) -> dict[str, Tensor]:
    """The tensors of `source` by name. Those of a safetensors file are read from disk only when they are used."""
    path = weights_file(source)
    if SHARD.search(path.stem):
        raise WeightsError(f"{source} is one shard of a model; give the folder that holds them all and their index")
    files = [fetch(source, name) for name in shards_in(path)] if path.name.endswith(INDEX) else [path]

    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= read_safetensors(file) if file.suffix == ".safetensors" else read_pytorch(file)
        except ValueError:
            forget_download(file)
            raise
    return tensors


def shards_in(index: Path) -> list[str]:
    """The names of the files that an index lists. They lie beside it, and no name may lead elsewhere."""
    weight_map = read_json(index).get("weight_map")
    names = sorted({str(name) for name in weight_map.values()}) if isinstance(weight_map, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*", name, re.ASCII) for name in names):
        forget_download(index)
        raise WeightsError(f"{index} has no weight_map of files beside it; give the model's files as published")
    return names


def weights_file(source: str | Path) -> Path:
    """The local file that holds the weights of `source`, downloaded if need be."""
    if isinstance(source, str) and source.startswith("torchvision:"):
        return fetch_url(torchvision_url(source.removeprefix("torchvision:")))
    if isinstance(source, str) and source.startswith(("https://", "http://")):
        return fetch_url(source)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    return fetch(source, *WEIGHTS_FILES)


def fetch(source: str | Path, *filenames: str) -> Path:
    """The first of `filenames` that a local folder or a Hugging Face model has. A local file stands for its folder."""
    if is_hub_name(source):
        return fetch_from_hub(str(source), *filenames)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{source}: no such file or folder; give a path or a Hugging Face name, OWNER/MODEL")
    folder = path.parent if path.is_file() else path
    if found := first_file([folder], filenames):
        return found
    raise NotInModel(f"{folder} holds no {' or '.join(filenames)}; give the folder of a whole Hugging Face model")


def fetch_optional(source: str | Path, filename: str) -> Path | None:
    """A file that a model may lack, or None. The cache remembers that the Hub lacks it, so that it is asked once."""
    absent = cache_folder() / source / f"{filename}.absent" if is_hub_name(source) else None
    if absent and (absent.exists() or first_file(in_hub_cache(str(source), ".no_exist"), [filename])):
        return None
    try:
        return fetch(source, filename)
    except NotInModel:
        if absent:
            absent.touch()
        return None


def is_hub_name(source: str | Path) -> bool:
    """A Path is always local. A str is a Hugging Face name if it looks like one and no such path exists."""
    return isinstance(source, str) and bool(HUB_NAME.fullmatch(source)) and not Path(source).exists()


def first_file(folders: Iterable[Path], filenames: Sequence[str]) -> Path | None:
    paths = (folder / name for folder in folders for name in filenames)
    return next((path for path in paths if path.is_file()), None)


def fetch_from_hub(model: str, *filenames: str) -> Path:
    # Any of the files in either cache will do, so that a cached model needs no network.
    folder = cache_folder() / model
    if found := first_file([folder, *in_hub_cache(model, "snapshots")], filenames):
        return found

    wanted = " or ".join(filenames)
    if is_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        raise OSError(
            f"{model}: its {wanted} is not cached, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download; "
            "run once without that, or give a local path instead"
        )

    # Otherwise download the first that the Hub has.
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    for name in filenames:
        with contextlib.suppress(FileNotFoundError):
            download(f"{endpoint}/{model}/resolve/main/{name}", folder / name, hub_token())
            return folder / name
    raise NotInModel(f"{model}: {endpoint} has no {wanted} for it; give a local path, or a URL for a file of weights")


def first_variable(*names: str) -> str:
    """The first of these environment variables that has a value. huggingface_hub's older names come last."""
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def is_set(*names: str) -> bool:
    return first_variable(*names).upper() in ("1", "ON", "YES", "TRUE")


def hub_path(in_home: str, *variables: str) -> Path:
    """Where huggingface_hub keeps something: where one of `variables` says, or under this name in its home."""
    home = first_variable("HF_HOME") or os.path.join(first_variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = first_variable(*variables) or os.path.join(home, in_home)
    return Path(os.path.expandvars(os.path.expanduser(path)))


def hub_token() -> str:
    """From the environment, or as `hf auth login` saved it. Empty if there is none."""
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    token = first_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").strip()
    file = hub_path("token", "HF_TOKEN_PATH")
    return token or (file.read_text().strip() if file.is_file() else "")


def in_hub_cache(model: str, part: str) -> list[Path]:
    """huggingface_hub's folder for the model's main branch, if it has one. It is only ever read.

    The `part` "snapshots" has the files, and ".no_exist" an empty one for each that the Hub lacks.
    """
    repository = hub_path("hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") / f"models--{model.replace('/', '--')}"
    commit = repository / "refs" / "main"
    return [repository / part / commit.read_text().strip()] if os.path.isfile(commit) else []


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


def read_json(path: Path) -> dict[str, Any]:
    """A side file that holds one object, such as a model's config."""
    try:
        settings = json.loads(read_text(path))
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        forget_download(path)
        raise WeightsError(f"{path} is not a JSON object; download it again")
    return settings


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
    opener = urllib.request.build_opener(KeepTokenOnHost)
    try:
        with opener.open(request, timeout=TIMEOUT) as response, part.open("wb") as file:
            shutil.copyfileobj(response, file, COPY_BYTES)
            received = file.tell()
            expected = int(response.headers.get("Content-Length", received))
            if received != expected:
                raise OSError(f"cut off after {received:,} of {expected:,} bytes")
            file.flush()
            os.fsync(file.fileno())
        if not path.exists():  # another process may have it mapped by now, and Windows could not replace it then
            part.replace(path)
    except (OSError, http.client.HTTPException) as error:
        raise download_error(url, path, error) from error
    finally:
        part.unlink(missing_ok=True)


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


def download_error(url: str, path: Path, error: Exception) -> OSError:
    """One line with the remedy. A file that the server lacks is a FileNotFoundError."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OSError(f"{path}: not saved ({error.strerror}); make room, or set TORCH_HOME to another disk")

    failure = f"could not download {url}: {error}"
    if isinstance(error, urllib.error.HTTPError):
        # The Hub answers alike for a model that does not exist and for one that the token may not see.
        if error.code in (401, 403) or error.headers.get("X-Error-Code") == "RepoNotFound":
            return OSError(
                f"{failure}; check the name. For a gated or private model, accept its terms on its page and run "
                "`hf auth login` or set HF_TOKEN, or give a local path instead"
            )
        if error.code == 404:
            return FileNotFoundError(f"{failure}; check the address, or give a local path instead")
    return OSError(f"{failure}; try again, or give a local path instead")


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is 8 bytes for the header's length, a JSON header, then the tensors' bytes."""
    # The file is mapped only once it is known to be sound, because Windows cannot delete a mapped file.
    with path.open("rb") as file:
        try:
            size = os.fstat(file.fileno()).st_size
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header_end = LENGTH_BYTES + length
            if header_end > min(size, MAX_HEADER):
                raise ValueError("the header is too long")
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            stored = []
            for name, entry in header.items():
                layout = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta")  # it has no values
                begin, end = (header_end + int(offset) for offset in entry["data_offsets"])
                if not header_end <= begin <= end <= size or end - begin != layout.nbytes:
                    raise ValueError("a tensor lies outside the file")
                stored.append((name, layout, begin))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
            raise WeightsError(f"{path} is cut short or is not a safetensors file; download it again") from error
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # changing a tensor leaves the file alone

    tensors = {}
    for name, layout, begin in stored:
        if layout.numel():
            flat = torch.frombuffer(data, dtype=layout.dtype, count=layout.numel(), offset=begin)
            tensors[name] = flat.view(layout.shape)
        else:  # frombuffer refuses an empty tensor
            tensors[name] = torch.empty_like(layout, device="cpu")
    return tensors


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

    # A training checkpoint keeps the weights under one of these keys.
    state = saved if isinstance(saved, dict) else {}
    for wrapper in ("model", "state_dict"):
        if isinstance(state.get(wrapper), dict):
            state = state[wrapper]

    # DistributedDataParallel puts "module." before every name.
    tensors = {str(key).removeprefix("module."): value for key, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise WeightsError(f"{path} holds no named tensors; give a file with a model's state_dict")
    return tensors
