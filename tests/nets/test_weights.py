import contextlib
import errno
import hashlib
import json
import os
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from pretrained import downloaded
from torch import nn

from nets import weights
from nets.weights import DTYPES, fetch, fetch_optional, load_strict, read_weights

TENSORS = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
BODY = safetensors.torch.save(TENSORS)
ROUTE = "/owner/model/resolve/main/"
COMMIT = "c0" * 20
HUB_VARIABLES = ("HF_", "HUGGING", "TRANSFORMERS_OFFLINE", "XDG_CACHE_HOME")


class Handler(BaseHTTPRequestHandler):
    """A route is a body, a status code, or (status, headers, body)."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        reply = self.server.routes.get(self.path, 404)
        if isinstance(reply, int):
            reply = (reply, {}, b"")
        status, headers, body = (200, {}, reply) if isinstance(reply, bytes) else reply
        self.send_response(status)
        for name, value in (headers or {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        """huggingface_hub asks for a file's commit, hash and size before it downloads it."""
        body = self.server.routes.get(self.path)
        headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(404 if body is None else 200)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body or b"")}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    servers = []

    def start():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.routes, server.requests, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def hub(serve, tmp_path, monkeypatch):
    """A Hub of our own, for a user with no token and no cache."""
    server = serve()
    for name in [name for name in os.environ if name.startswith(HUB_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib.request._opener", None)
    return server


def cached():
    return [path.name for path in weights.cache_folder().rglob("*") if path.is_file()]


def pickled(tmp_path, thing):
    torch.save(thing, tmp_path / "saved.pth")
    return tmp_path / "saved.pth"


@given(st.lists(st.tuples(st.sampled_from(list(DTYPES.values())), st.lists(st.integers(0, 4), max_size=3)), max_size=5))
def test_safetensors_reader_equals_the_library(tmp_path_factory, kinds):
    torch.manual_seed(0)
    tensors = {f"é.{i}": (9 * torch.rand(shape)).to(dtype) for i, (dtype, shape) in enumerate(kinds)}
    path = tmp_path_factory.mktemp("read") / "model.safetensors"
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    torch.testing.assert_close(read_weights(str(path)), tensors, rtol=0, atol=0)


def test_a_path_serves_as_a_str_does_but_is_never_downloaded(hub, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(BODY)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        torch.testing.assert_close(read_weights(source), TENSORS)
        assert fetch(source, "absent.txt", "model.safetensors") == tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        read_weights(Path("owner/model"))
    assert not hub.requests


def test_changing_a_tensor_leaves_its_file_alone(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(BODY)
    read_weights(str(tmp_path))["bias"].zero_()
    assert (tmp_path / "model.safetensors").read_bytes() == BODY


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth"])
def test_a_truncated_file_is_named_and_kept(tmp_path, name):
    whole = pickled(tmp_path, TENSORS).read_bytes() if name == "a.pth" else BODY
    for length in range(0, len(whole), len(whole) // 20):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{name} is cut short"):
            read_weights(str(tmp_path / name))
        assert (tmp_path / name).exists()


@pytest.mark.parametrize(
    "change",
    [{"dtype": "F7"}, {"shape": [10**30]}, {"shape": "2"}, {"shape": [-1, -2]}, {"data_offsets": [-8, 0]}, None],
)
def test_a_foreign_safetensors_header_is_refused(tmp_path, change):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"x": entry | change}).encode() if change else b"[" * 100_000
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(ValueError, match="not a safetensors file"):
        read_weights(str(tmp_path))


@pytest.mark.parametrize(
    "saved",
    [TENSORS, {"model": TENSORS, "epoch": 3}, {"state_dict": {f"module.{k}": v for k, v in TENSORS.items()}}],
)
def test_pytorch_files_are_unwrapped(tmp_path, saved):
    torch.testing.assert_close(read_weights(str(pickled(tmp_path, saved))), TENSORS)


def test_nothing_is_unpickled_as_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match="Python objects"):
        read_weights(str(pickled(tmp_path, {"model": MakesAFolder()})))
    assert not (tmp_path / "made").exists()


def test_wrong_sources_are_named_without_a_request(hub, tmp_path):
    with pytest.raises(ValueError, match="no named tensors"):
        read_weights(str(pickled(tmp_path, [1, 2])))
    with pytest.raises(FileNotFoundError, match="holds no model.safetensors"):
        read_weights(str(tmp_path))
    for typo in ("weights/swin.pth", "../absent", "/absent/model", "a/b/c", "resnet18"):
        with pytest.raises(FileNotFoundError, match="no such file or folder"):
            read_weights(typo)
    with pytest.raises(ValueError, match="no model named 'resnet19'"):
        read_weights("torchvision:resnet19")
    assert not hub.requests


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_hub_model_is_downloaded_once(hub, tmp_path, name):
    hub.routes[ROUTE + name] = BODY if name == "model.safetensors" else pickled(tmp_path, TENSORS).read_bytes()
    torch.testing.assert_close(read_weights("owner/model"), TENSORS)
    hub.requests.clear()
    torch.testing.assert_close(read_weights("owner/model"), TENSORS)
    assert not hub.requests


def test_urls_and_torchvision_names(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert weights.torchvision_url("resnet18") == torchvision.models.ResNet18_Weights.IMAGENET1K_V1.url
    monkeypatch.setattr(weights, "torchvision_url", lambda name: f"{hub.url}/{name}.pth")
    hub.routes = {"/resnet18.pth": pickled(tmp_path, TENSORS).read_bytes(), "/a.safetensors?download=1": BODY}
    for source in ("torchvision:resnet18", f"{hub.url}/a.safetensors?download=1"):
        torch.testing.assert_close(read_weights(source), TENSORS)
    assert [token for _, token in hub.requests] == [None, None]


def test_the_token_stays_with_the_hub(hub, serve, monkeypatch):
    storage = serve()
    storage.routes["/blob"] = b"[PAD]"
    hub.routes[ROUTE + "vocab.txt"] = (302, {"Location": "/renamed"}, b"")
    hub.routes["/renamed"] = (302, {"Location": f"{storage.url}/blob"}, b"")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert fetch("owner/model", "vocab.txt").read_bytes() == b"[PAD]"
    assert hub.requests[0] == (ROUTE + "vocab.txt", "Bearer made-up")
    assert storage.requests == [("/blob", None)]


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_the_token_follows_redirects_within_the_hub(hub, monkeypatch, status):
    hub.routes[ROUTE + "vocab.txt"] = (status, {"Location": "/renamed"}, b"")
    hub.routes["/renamed"] = (status, {"Location": f"{hub.url}/blob"}, b"")
    hub.routes["/blob"] = b"[PAD]"
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert fetch("owner/model", "vocab.txt").read_bytes() == b"[PAD]"
    assert [token for _, token in hub.requests] == ["Bearer made-up"] * 3


def test_the_token_does_not_come_back_after_leaving_the_hub(hub, serve, monkeypatch):
    storage = serve()
    hub.routes[ROUTE + "vocab.txt"] = (302, {"Location": f"{storage.url}/first"}, b"")
    storage.routes["/first"] = (302, {"Location": "/second"}, b"")
    storage.routes["/second"] = (302, {"Location": f"{hub.url}/back"}, b"")
    hub.routes["/back"] = (302, {"Location": "/blob"}, b"")
    hub.routes["/blob"] = b"[PAD]"
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert fetch("owner/model", "vocab.txt").read_bytes() == b"[PAD]"
    assert [token for _, token in hub.requests] == ["Bearer made-up", None, None]
    assert [token for _, token in storage.requests] == [None, None]


@pytest.mark.parametrize(
    ("target", "kept"),
    [
        ("https://HUB.test:443/b", True),
        ("http://hub.test/b", False),
        ("http://hub.test:443/b", False),
        ("https://hub.test:8443/b", False),
        ("https://cdn.hub.test/b", False),
        ("https://hub.test@other.test/b", False),
    ],
)
def test_the_token_needs_the_same_scheme_host_and_port(target, kept):
    """The redirected request is only built, never sent."""
    request = urllib.request.Request("https://hub.test/a")
    request.add_unredirected_header("Authorization", "Bearer made-up")
    redirected = weights.KeepTokenOnHost().redirect_request(request, None, 302, "Found", {}, target)
    assert redirected.has_header("Authorization") == kept


def test_the_hub_is_asked_once_for_an_optional_file_that_it_lacks(hub, tmp_path):
    hub.routes[ROUTE + "extra.json"] = 503
    with pytest.raises(OSError, match="503"):  # a failure is not an absence
        fetch_optional("owner/model", "extra.json")
    hub.routes = {ROUTE + "vocab.txt": b"[PAD]"}
    hub.requests.clear()
    for _ in range(2):
        assert fetch_optional("owner/model", "extra.json") is None
        assert fetch_optional("owner/model", "vocab.txt").read_bytes() == b"[PAD]"
    assert len(hub.requests) == 2
    assert fetch_optional(tmp_path, "extra.json") is None and not list(tmp_path.glob("extra*"))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, {"Content-Length": len(BODY)}, BODY[:50]), "cut off.*local path"),
        ((200, {"Transfer-Encoding": "chunked"}, b"ff\r\n" + BODY[:50]), "local path"),
        ((200, {"Connection": "close"}, BODY[:-4]), "cut short"),
        (b"<html>Please sign in</html>", "not a safetensors file"),
        (401, "gated.*accept its terms.*HF_TOKEN.*local path"),
        (403, "gated.*accept its terms.*HF_TOKEN.*local path"),
        (404, "has no model.safetensors or .* for it; give a local path"),
        ((404, {"X-Error-Code": "RepoNotFound", "Content-Length": 0}, b""), "check the name.*local path"),
        (503, "503.*local path"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_retried(hub, reply, message):
    hub.routes[ROUTE + "model.safetensors"] = reply
    with pytest.raises((OSError, ValueError), match=message) as failure:
        read_weights("owner/model")
    assert "\n" not in str(failure.value) and cached() == []
    hub.routes[ROUTE + "model.safetensors"] = BODY
    torch.testing.assert_close(read_weights("owner/model"), TENSORS)


def test_a_full_disk_names_the_file_and_the_way_to_another(hub, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.routes[ROUTE + "model.safetensors"] = BODY
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="cache/hub/plaincap/owner/model/model.safetensors: .*No space.*TORCH_HOME"):
        read_weights("owner/model")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("body", [BODY[:-4], b"<html>Please sign in</html>"], ids=["cut", "page"])
def test_a_bad_download_is_not_mapped_when_it_is_deleted(hub, monkeypatch, body):
    """Windows would refuse."""
    mapped = []
    monkeypatch.setattr(weights, "forget_download", lambda path: mapped.append(str(path) in maps.read_text()))
    maps = Path("/proc/self/maps")
    hub.routes[ROUTE + "model.safetensors"] = body
    with pytest.raises(ValueError, match="cut short"):
        read_weights("owner/model")
    assert mapped == [False]


# What huggingface_hub does is the measure of these.

ORACLE = """
import importlib, json, os, sys
import huggingface_hub.constants as constants
from huggingface_hub.utils import build_hf_headers
for variables in json.loads(sys.argv[1]):
    os.environ.update(variables)
    importlib.reload(constants)
    print(json.dumps([build_hf_headers().get("authorization"), constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE]))
    for name in variables:
        del os.environ[name]
"""


def test_token_cache_and_offline_follow_huggingface_hub(hub, tmp_path, monkeypatch):
    for file in (".cache/huggingface/token", "home/token", "xdg/huggingface/token", "elsewhere"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"made-up-{file}\r\n")
    settings = [
        {},
        {"HF_TOKEN": " made-up\n", "HUGGING_FACE_HUB_TOKEN": "older"},
        {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "older"},
        {"HF_TOKEN": " "},
        {"HF_HOME": "~/home", "XDG_CACHE_HOME": f"{tmp_path}/xdg"},
        {"HF_HOME": "$HOME/empty"},
        {"XDG_CACHE_HOME": f"{tmp_path}/xdg"},
        {
            "HF_HOME": "~/home",
            "HF_TOKEN_PATH": "~/elsewhere",
            "HF_HUB_CACHE": "~/new",
            "HUGGINGFACE_HUB_CACHE": "~/old",
        },
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
        *({"HF_HUB_OFFLINE": value} for value in ("1", "true", "On", "0", "no", "")),
        {"TRANSFORMERS_OFFLINE": "1"},
    ]
    said = subprocess.run([sys.executable, "-c", ORACLE, json.dumps(settings)], capture_output=True, check=True).stdout

    for number, (variables, line) in enumerate(zip(settings, said.splitlines(), strict=True)):
        authorization, cache, offline = json.loads(line)
        repository = Path(cache, f"models--owner--model{number}")
        for file, text in (("refs/main", COMMIT), (f"snapshots/{COMMIT}/cached.txt", "cached")):
            (repository / file).parent.mkdir(parents=True)
            (repository / file).write_text(text)
        route = f"/owner/model{number}/resolve/main/new.txt"
        hub.routes[route] = b"new"
        hub.requests.clear()

        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            assert fetch(f"owner/model{number}", "cached.txt").is_relative_to(cache), variables
            with pytest.raises(OSError, match="not cached.*HF_HUB_OFFLINE") if offline else contextlib.nullcontext():
                fetch(f"owner/model{number}", "new.txt")
        assert hub.requests == ([] if offline else [(route, authorization)]), variables


def test_what_huggingface_hub_has_downloaded_serves_offline_and_is_never_deleted(hub, tmp_path, monkeypatch):
    hub.routes[ROUTE + "model.safetensors"] = hub.routes[f"/owner/model/resolve/{COMMIT}/model.safetensors"] = BODY
    program = """
import contextlib, huggingface_hub as hub
print(hub.hf_hub_download("owner/model", "model.safetensors"))
with contextlib.suppress(hub.errors.EntryNotFoundError):
    hub.hf_hub_download("owner/model", "extra.json")
"""
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=quiet, capture_output=True, text=True, check=True)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch.testing.assert_close(read_weights("owner/model"), TENSORS)
    assert fetch_optional("owner/model", "extra.json") is None
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):  # nothing says that the model lacks this one
        fetch_optional("owner/model", "other.json")

    theirs = Path(done.stdout.strip())
    theirs.write_bytes(BODY[:-4])
    with pytest.raises(ValueError, match="cut short"):
        read_weights("owner/model")
    assert theirs.exists() and not hub.requests and cached() == []


def test_a_saved_token_stays_with_the_hub(hub, serve, tmp_path, monkeypatch):
    storage = serve()
    storage.routes["/blob"] = BODY
    hub.routes[ROUTE + "model.safetensors"] = (302, {"Location": f"{storage.url}/blob"}, b"")
    (tmp_path / "token").write_text("made-up")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for source in ("owner/model", f"{storage.url}/blob"):
        weights.weights_file(source)
    assert [token for _, token in hub.requests + storage.requests] == ["Bearer made-up", None, None]


@pytest.mark.parametrize("safe", [True, False])
def test_shards_load_from_a_folder_or_the_hub_and_one_alone_is_named(hub, tmp_path, safe):
    from huggingface_hub import save_torch_state_dict

    folder = tmp_path / "sharded"
    folder.mkdir()
    save_torch_state_dict(TENSORS, folder, max_shard_size=25, safe_serialization=safe)
    hub.routes = {ROUTE + file.name: file.read_bytes() for file in folder.iterdir()}
    (index,) = folder.glob("*.json")
    first, second = sorted(folder.glob("*-of-*"))
    for source in (folder, index, "owner/model"):
        torch.testing.assert_close(read_weights(source), TENSORS)

    with pytest.raises(ValueError, match="one shard.*folder"):
        read_weights(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"holds no {second.name}"):
        read_weights(folder)
    index.write_text(json.dumps({"weight_map": {"bias": f"../sharded/{first.name}"}}))
    with pytest.raises(ValueError, match="no weight_map of files beside it"):
        read_weights(folder)


def test_ranks_download_at_once(hub):
    tensors = {"big": torch.arange(1e6)}
    hub.routes[ROUTE + "model.safetensors"] = safetensors.torch.save(tensors)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(read_weights, ["owner/model"] * 4):
            torch.testing.assert_close(result, tensors)
    assert cached() == ["model.safetensors"]


def test_load_strict():
    def stack(depth, width=3):
        return nn.Sequential(*(nn.BatchNorm1d(width) for _ in range(depth)))

    saved = {key: tensor + 2 for key, tensor in stack(2).state_dict().items() if "num_batches" not in key}
    load_strict(model := stack(2), saved | {"head.weight": torch.ones(1)}, "file")
    assert all(torch.equal(model.state_dict()[key], tensor) for key, tensor in saved.items())
    for other, message in ((stack(3), "lacks 4 of 15"), (stack(2, 4), r"is \[3\], not \[4\]"), (stack(1), "deeper")):
        with pytest.raises(ValueError, match=f"^file does not fit.*{message}"):
            load_strict(other, saved, "file")


def test_real_resnet18_loads_into_torchvision():
    folder = downloaded("timm/resnet18.a1_in1k")
    load_strict(model := torchvision.models.resnet18(), read_weights("timm/resnet18.a1_in1k"), "resnet18")
    torch.testing.assert_close(dict(model.state_dict()), safetensors.torch.load_file(folder / "model.safetensors"))
