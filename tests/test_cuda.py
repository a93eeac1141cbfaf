"""These run wherever there is a GPU."""

import json

import pytest
import torch
from test_models import pixels, ptsn, sgmt
from test_training import MAIN
from toys import arguments, launch, lines

import caption
from nets.swin import Swin, SwinConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("kind", MAIN)
def test_training_resumes_and_its_checkpoint_captions_on_either_device(kind, precision, toy_data, tmp_path, capsys):
    for epochs in (4, 8):
        flags = arguments(kind, toy_data[kind], tmp_path / "run", "--device", "cuda", "--precision", precision)
        assert MAIN[kind]([*flags, "--epochs", str(epochs)]) == 0
    losses = [row["loss"] for row in lines((tmp_path / "run/log.jsonl").read_text())[:8]]
    assert losses[-1] < losses[0]
    inputs = toy_data[kind] / ("images" if kind == "ptsn" else "slide-000")
    for device in ("cuda", "cpu"):
        flags = [inputs, "--checkpoint", tmp_path / "run/model.pt", "--device", device, "--report", tmp_path / "a.html"]
        assert caption.main(list(map(str, flags))) == 0


@pytest.mark.parametrize(
    ("kind", "more"), [("sgmt", ["--freeze", "backbone"]), ("ptsn", ["--frozen"]), ("ptsn", ["--augment"])]
)
def test_caches_and_augmentation(kind, more, toy_data, tmp_path):
    assert MAIN[kind](arguments(kind, toy_data[kind], tmp_path / "run", "--device", "cuda", *more)) == 0


def test_the_gpu_gives_the_cpus_results():
    model, photos = ptsn().eval(), pixels(4, 64)
    swin, images = (
        Swin(SwinConfig(size=64, window=4, embed=16, depths=(2, 2), heads=(2, 4))).eval(),
        torch.randn(2, 3, 64, 64),
    )
    wanted = model.search(model.encode(photos), 3)[1], swin(images)
    found = model.cuda().search(model.encode(photos.cuda()), 3)[1], swin.cuda()(images.cuda())
    torch.testing.assert_close(found, wanted, atol=2e-2, rtol=2e-2, check_device=False)


def test_a_search_never_waits_for_the_gpu():
    model, features, draws = sgmt().cuda().eval(), torch.randn(4, 64).cuda(), torch.tensor([[0, 1], [2, 3]]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens, _ = model.search(model.encode(features, draws)[0], beam=3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(tokens) == 2


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_cuda_graph_gives_the_plain_captions(precision, toy_data, toy_runs, capsys):
    flags = [toy_data["ptsn"] / "images", "--checkpoint", toy_runs["ptsn"] / "model.pt", "--batch", 5]
    outputs = []
    for more in ([], ["--graphs"]):
        capsys.readouterr()
        assert caption.main([*map(str, flags), "--device", "cuda", "--precision", precision, *more]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != ""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("kind", MAIN)
def test_two_gpus(kind, toy_data, tmp_path):
    launch(f"train_{kind}.py", *arguments(kind, toy_data[kind], tmp_path / "run", "--device", "cuda"), ranks=2)
    assert json.loads((tmp_path / "run/run.json").read_text())["finished"]
