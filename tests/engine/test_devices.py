"""What a GPU's world does that a CPU can show: its readers, its scaler and its choice of kernels."""

import os
import threading

import numpy as np
import pytest
import torch
from pyramids import write_pyramid
from test_models import sgmt
from torch.utils._python_dispatch import TorchDispatchMode

from plaincap.data import tiling
from plaincap.data.bags import CaseBag, SlideFile
from plaincap.data.sampling import Plan, Stream, sample
from plaincap.engine import console, devices
from plaincap.engine.devices import World
from plaincap.engine.infer.uncertainty import Uncertainty
from plaincap.engine.infer.voting import encode_slides
from plaincap.engine.train import loop
from plaincap.nets import checkpoint
from plaincap.nets.kmeans import gaussian_mixture

CPU = World(torch.device("cpu"))
GPU = World(torch.device("cuda"))  # its readers never touch the device


@pytest.fixture
def allot(monkeypatch, tmp_path):
    """Stands in for a scheduler on a machine of 256 cores."""

    def allot(cores, quota="max 100000", ranks=1):
        monkeypatch.setattr(os, "cpu_count", lambda: 256)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        monkeypatch.setattr(devices, "CPU_QUOTA", tmp_path / "cpu.max")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        if quota:
            devices.CPU_QUOTA.write_text(quota)

    return allot


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return str(write_pyramid(tmp_path_factory.mktemp("scan") / "a.svs", 1024))


def meeting(threads, function):
    """The function, whose first calls go on only once that many are under way together. It needs no free cores."""
    barrier = threading.Barrier(threads, action=lambda: met.set())
    met = threading.Event()

    def waiting(*arguments):
        if not met.is_set():
            barrier.wait(timeout=20)
        return function(*arguments)

    return waiting


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "readers"),
    [
        (64, None, 1, 63),
        (4, "max 100000", 1, 3),
        (64, "max 100000", 4, 15),
        (64, "550000 100000", 1, 5),
        (2, None, 4, 1),
    ],
)
def test_the_readers_are_a_ranks_share_of_the_allotted_cores(allot, cores, quota, ranks, readers):
    allot(cores, quota, ranks)
    assert GPU.readers == readers and CPU.readers == 1


def test_many_items_are_read_on_every_core_in_order_and_not_far_ahead(allot):
    allot(25)
    assert list(GPU.ahead(meeting(24, str), range(100))) == [str(i) for i in range(100)]
    items = iter(range(100))
    next(GPU.ahead(str, items, at_most=3))
    assert next(items) == 4


def test_the_votes_on_one_slide_are_read_on_every_core(allot, scan, monkeypatch):
    allot(13)
    bag = SlideFile("a", scan, 32, 0.5)
    plan = Plan(64, votes=3)
    alone = sample(bag, plan, 0)

    monkeypatch.setattr(tiling.Slide, "read", meeting(12, tiling.Slide.read))
    monkeypatch.setattr(World, "readers", GPU.readers)
    model = sgmt().eval()
    (encoded,) = encode_slides(model, [bag], plan, 0, CPU)
    assert np.array_equal(encoded.drawn.patches, alone.patches)
    assert torch.equal(encoded.features, model.features(torch.from_numpy(alone.inputs), torch.from_numpy(alone.views)))


def test_every_patch_of_one_slide_is_read_on_every_core(allot, scan, monkeypatch):
    allot(13)
    bag = SlideFile("a", scan, 20, 0.5)
    alone = np.concatenate([chunk.inputs for chunk in Stream(bag, 1, 0)])
    monkeypatch.setattr(tiling.Slide, "read", meeting(12, tiling.Slide.read))
    assert np.array_equal(np.concatenate([chunk.inputs for chunk in Stream(bag, 1, 0, mapper=GPU.ahead)]), alone)


def test_several_slides_and_cases_are_searched_for_tissue_at_once(allot, scan, monkeypatch):
    allot(5)
    monkeypatch.setattr(tiling, "_tissue_and_ink", meeting(4, tiling._tissue_and_ink))
    slides = [SlideFile(str(i), scan, 256, 0.5) for i in range(4)]
    counts = list(GPU.ahead(len, [*slides[:2], CaseBag("c", slides[2:3]), CaseBag("d", slides[3:])]))
    assert counts == [counts[0]] * 4 and counts[0] > 0


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 2.0**16 / 8)])
def test_bad_steps_are_skipped_and_lower_the_scale_only_in_fp16(dtype, scale, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, **k | {"enabled": True}))  # as on a GPU
    model = torch.nn.Linear(1, 1)
    start = model.weight.clone()
    groups = [{"params": list(model.parameters()), "lr": 0.1}]
    step = loop.Updater(model, lambda x: {"loss": model(x).float().sum()}, groups, 1.0, World(CPU.device, dtype))
    for _ in range(3):
        step([([torch.tensor([torch.nan])], 1.0)], 1.0)
    assert torch.equal(model.weight, start) and step.failures == 3
    step([([torch.ones(1)], 1.0)], 1.0)
    assert model.weight < start and step.failures == 0 and step.scaler.get_scale() == scale


def test_attention_avoids_cudnn_in_our_forward_and_backward_passes_alone():
    model = torch.nn.Linear(1, 1)
    enabled = []
    model.register_forward_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model.weight.register_hook(lambda _: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    groups = [{"params": list(model.parameters()), "lr": 0.1}]
    loop.Updater(model, lambda x: {"loss": model(x).sum()}, groups, 1.0, CPU)([([torch.ones(1)], 1.0)], 1.0)
    model(torch.ones(1))
    assert enabled == [False, False, True]


def test_clustering_uses_nothing_that_apples_gpu_lacks():
    class AsOnApple(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
            assert torch.float64 not in dtypes
            assert "scatter_reduce" not in str(op) or args[0].is_floating_point()
            return op(*args, **kwargs or {})

    points = torch.tensor([[0.0], [0.0], [0.0], [5.0]])  # so that a cluster is left empty
    with AsOnApple():
        _, labels = gaussian_mixture(points, 3)
    assert sorted(set(labels.tolist())) == [0, 1, 2]


@pytest.mark.parametrize("phrase", console.NO_MEMORY)
def test_the_scripts_and_the_checkpoint_reader_know_the_same_lack_of_memory(phrase):
    message = f"mmap: {phrase.capitalize()} (12)"
    assert console.is_out_of_memory(RuntimeError(message)) and checkpoint.NO_MEMORY.search(message)
    assert not console.is_out_of_memory(RuntimeError("invalid header"))


def test_features_leave_the_device_before_they_become_float64():
    """Apple's GPU has no such type."""

    class OnMps(torch.Tensor):
        def double(self):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    features = torch.randn(50, 4).as_subclass(OnMps)
    assert 0 < Uncertainty.of_features(features).distance(features) < 2


@pytest.mark.parametrize(("on_this_node", "interface", "said"), [(1, "", True), (1, "eth0", False), (2, "", False)])
def test_several_nodes_are_told_of_gloos_interface_before_they_meet(on_this_node, interface, said, monkeypatch, capsys):
    def meet(*args, **kwargs):
        raise RuntimeError("Gloo connectFullMesh failed")

    variables = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": on_this_node, "LOCAL_RANK": 0, "GLOO_SOCKET_IFNAME": interface}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(devices.dist, "init_process_group", meet)
    with pytest.raises(RuntimeError, match="Gloo"), devices.start_world("cpu"):
        pass
    assert ("GLOO_SOCKET_IFNAME" in capsys.readouterr().err) == said
