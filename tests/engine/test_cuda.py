"""These run wherever there is a GPU."""

import json
from contextlib import contextmanager

import pytest
import torch
from test_models import pixels, ptsn, sgmt
from test_training import MAIN
from toys import arguments, launch, lines, write_bags

import caption
import plaincap
from engine.devices import World, pick_dtype
from engine.train.augment import MOVES, RECOLOURINGS, augment, distort
from engine.train.loop import Updater
from nets.layers import END, Decoder, caption_log_probs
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


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_search_never_waits_for_the_gpu():
    model, features, draws = sgmt().cuda().eval(), torch.randn(4, 64).cuda(), torch.tensor([[0, 1], [2, 3]]).cuda()
    with no_waiting():
        tokens, _ = model.search(model.encode(features, draws)[0], beam=3)
    assert len(tokens) == 2


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_training_step_never_waits_for_the_gpu(precision):
    device = torch.device("cuda")
    model = ptsn().cuda()
    reports = Decoder(words=9, width=16, heads=2, hidden=16, layers=1, dropout=0.1, window=4).cuda()

    def loss(photos, rows):
        memory = reports.remember(torch.ones(len(rows), 3, 16, device=device))
        return {"loss": model.cross_entropy(augment(photos), rows) - caption_log_probs(reports, rows, memory).mean()}

    both = torch.nn.ModuleList([model, reports])
    groups = [{"params": list(both.parameters()), "lr": 1e-3}]
    update = Updater(both, loss, groups, 1.0, World(device, pick_dtype(precision, device)))
    batches = [((pixels(16, 64), torch.tensor([[END, 3, 4, END]] * 16)), 1.0)]
    first = update(batches, 1.0)
    with no_waiting():
        later = [update(batches, 1.0) for _ in range(20)]
    assert later[-1]["loss"] < first["loss"]


@pytest.mark.parametrize("change", MOVES + RECOLOURINGS)
def test_the_gpu_augments_as_the_cpu_does(change):
    photo = pixels(1, 224)[0].permute(2, 0, 1)
    on_gpu = photo.cuda()
    with no_waiting(), torch.autocast("cuda"):
        found = distort(on_gpu, change, 0.87)
    error = (found.cpu().int() - distort(photo, change, 0.87)).abs()
    assert (error > 1).float().mean() < 1e-3


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_whole_learns_and_the_api_takes_its_model(precision, tmp_path):
    bags = write_bags(tmp_path / "bags", rows=40)
    flags = ["--preset", "whole", "--data", bags, "--out", tmp_path / "run", "--epochs", 15, "--batch", 4]
    assert MAIN["sgmt"]([*map(str, flags), "--device", "cuda", "--precision", precision]) == 0
    model = plaincap.load(tmp_path / "run/model.pt", device="cuda", precision=precision)
    results = model.caption_all([bags / "features/s18.npy", bags / "features/s19.npy"])
    assert [result.subtype for result in results] == ["benign", "carcinoma"]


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
