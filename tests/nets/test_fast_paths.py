"""Each device's fast path against the plain one. The GPU's branches run here on stand-in tensors."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_models import pixels, ptsn, sgmt
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.infer.photos import Replayed
from nets.backbones import orient
from nets.layers import END, PAD
from nets.packed import pack_linears
from nets.ptsn import Ensemble
from nets.search import SpecialIds, favour_words, search
from nets.swin import Swin, SwinConfig


class NotOnTheCPU(torch.Tensor):
    is_cpu = False


def packed(net):
    pack_linears(net := copy.deepcopy(net))
    return net


@given(st.lists(st.integers(1, 9), max_size=3), st.integers(1, 40), st.integers(1, 70), st.booleans(), st.booleans())
def test_a_packed_layer_gives_the_plain_layers_result(rows, before, after, bias, strided):
    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Linear(before, after, bias)), torch.randn(*rows, 2, before)
    x = x.mT.contiguous().mT if strided else x
    torch.testing.assert_close(packed(net)(x), net(x))


@torch.no_grad()
def test_packed_models_give_the_same_captions_and_attention():
    model, photos = ptsn().eval(), pixels(3, 64)
    torch.testing.assert_close(*(Ensemble([one], 3).search([photos], attention=True) for one in (model, packed(model))))
    model, features, draws = sgmt().eval(), torch.randn(4, 64), torch.tensor([[0, 1, 2], [3, -1, -1]])
    torch.testing.assert_close(*(one.search(one.encode(features, draws)[0]) for one in (model, packed(model))))
    swin = Swin(SwinConfig(size=64, window=4, embed=16, depths=(2, 2), heads=(2, 4))).eval()
    torch.testing.assert_close(packed(swin)(images := torch.randn(2, 3, 64, 64)), swin(images))


def test_the_gpus_way_to_orient_and_to_score_is_the_cpus():
    patches, views = pixels(8, 5), torch.arange(8)
    assert torch.equal(orient(patches.as_subclass(NotOnTheCPU), views), orient(patches, views))
    model, rows = ptsn().eval(), torch.tensor([[END, 5, 6, END, 7, END], [END, 8, END, PAD, PAD, PAD]])
    memory = model.encode(pixels(2, 64))
    theirs, ours = (model.decoder.log_probs(one, memory, 0.1) for one in (rows.as_subclass(NotOnTheCPU), rows))
    assert torch.allclose(theirs, ours, atol=1e-6) and not ours[1, 2:].any()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch that was built for CUDA")
def test_captioning_can_be_recorded_as_it_never_reads_a_value_or_mixes_devices(monkeypatch):
    """A fake tensor has a device and a shape but no values, and raises when asked for one."""
    model = ptsn().eval().requires_grad_(False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with FakeTensorMode():
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                store |= {
                    k: torch.empty(t.shape, dtype=t.dtype, device="cuda") for k, t in store.items() if t is not None
                }
        tokens = Ensemble([model], 3).search([torch.empty(2, 64, 64, 3, dtype=torch.uint8, device="cuda")]).tokens
    assert tokens.is_cuda and tokens.shape == (2, 3, model.config.length)


def test_a_shape_is_recorded_once_it_recurs_and_replays_take_new_inputs(monkeypatch):
    class OnAGPU(torch.Tensor):
        is_cuda = True

    class Graph:
        def __init__(self, inputs):
            self.slots, self.output = [inputs[0].clone()], torch.empty(inputs[0].shape)

        def replay(self):
            self.output.copy_(2 * self.slots[0])

    monkeypatch.setattr(Replayed, "_record", lambda _, inputs: (graph := Graph(inputs), graph.slots, graph.output))
    replayed, inputs = Replayed(lambda x: 2 * x[0]), [torch.randn(size) for size in (3, 3, 3, 2, 3, 3)]
    outputs = [replayed([x.as_subclass(OnAGPU)]) for x in inputs]
    assert all(torch.equal(out, 2 * x) for out, x in zip(outputs, inputs, strict=True)) and len(replayed.graphs) == 1


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch that was built for CUDA")
def test_a_search_with_other_ids_reads_no_value_and_copies_nothing_to_the_gpu(monkeypatch):
    class OnlyTheGPU(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for tensor in filter(torch.is_tensor, tree_leaves((args, result))):
                assert tensor.ndim == 0 or (tensor.is_cuda and "lift_fresh" not in str(func)), func  # made from a list
            return result

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    ids, device = SpecialIds(pad=9, start=4, end=9, never=(0, 5, 7)), torch.device("cuda")
    with FakeTensorMode(), OnlyTheGPU():
        step = favour_words(lambda tokens, _: torch.empty(len(tokens), 10, device=device), 0.5, ids)
        tokens, _ = search(step, 2, 3, 5, device, ids)
    assert tokens.is_cuda and tokens.shape == (2, 3, 5)


@torch.no_grad()
def test_packing_leaves_layers_that_compute_something_else_or_whose_weights_are_read():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.manual_seed(0)
    net = torch.nn.Sequential(Doubled(8, 8), torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    x = torch.randn(2, 3, 8)
    torch.testing.assert_close(packed(net)(x), net(x))


def test_a_packed_network_refuses_to_be_saved_or_trained():
    net = packed(torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)))
    if isinstance(net[1], torch.nn.Linear):
        pytest.skip("needs oneDNN for x86")
    with pytest.raises(ValueError, match="would lack its linear layers"):
        net.state_dict()
    with pytest.raises(ValueError, match="no gradient"):
        net(torch.ones(2, 4)).sum().backward()
