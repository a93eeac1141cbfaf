from dataclasses import MISSING, fields

import pytest
import torch
from toys import ROOT, same

from nets.checkpoint import Checkpoint, build_model, load_checkpoint, read_checkpoint

KINDS = pytest.mark.parametrize("kind", ["sgmt", "ptsn"])
SGMT_FILE = ROOT / "tests/format1/sgmt.pt"


@KINDS
def test_a_released_file_named_by_a_string_is_saved_again_as_it_was(kind):
    path = str(ROOT / f"tests/format1/{kind}.pt")
    saved = read_checkpoint(path)
    checkpoint = load_checkpoint(path)
    again = checkpoint.to_dict()
    assert checkpoint.kind == kind and not checkpoint.model.training
    assert same(again.pop("weights"), saved.pop("weights"))
    assert repr({key: again[key] for key in saved}) == repr(saved)
    assert list(again)[: len(saved)] == list(saved)


def test_every_field_is_saved_and_those_with_a_default_may_be_absent(tmp_path):
    path = tmp_path / "model.pt"
    saved = load_checkpoint(SGMT_FILE).to_dict()
    for item in fields(Checkpoint)[1:]:
        assert item.name in saved
        torch.save({key: value for key, value in saved.items() if key != item.name}, path)
        default = item.default if item.default_factory is MISSING else item.default_factory()
        if default is MISSING:
            with pytest.raises(ValueError, match=f"model.pt: it lacks its {item.name}"):
                load_checkpoint(path)
        else:
            assert getattr(load_checkpoint(path), item.name) == default


@KINDS
def test_loading_leaves_the_callers_random_state(kind):
    before = torch.get_rng_state()
    load_checkpoint(ROOT / f"tests/format1/{kind}.pt")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("where", ["torch.load", "nets.checkpoint.build_model"])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("unable to mmap 8 bytes from file <model.pt>: Cannot allocate memory (12)"),
    ],
)
def test_running_out_of_memory_is_not_blamed_on_the_file(where, error, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(where, fail)
    with pytest.raises(type(error)) as caught:
        load_checkpoint(SGMT_FILE)
    assert caught.value is error


def test_a_model_too_large_for_any_machine_gives_torchs_own_error(tmp_path):
    saved = read_checkpoint(SGMT_FILE)
    saved["config"]["words"] = 2**50
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="memory"):
        load_checkpoint(tmp_path / "model.pt")


def test_an_unknown_kind_or_backbone_is_named(tmp_path):
    saved = read_checkpoint(SGMT_FILE)
    with pytest.raises(ValueError, match="'blip'.*sgmt or ptsn"):
        build_model("blip", saved["config"])
    saved["config"]["backbone"] = "resnet50"
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="model.pt: .*'resnet50'.*upgrade"):
        load_checkpoint(tmp_path / "model.pt")
