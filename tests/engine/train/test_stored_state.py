"""A run folder is the truth about its run: resuming, mended files, the cache, and flags that must not be ignored."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from pyramids import texture, write_pyramid
from toys import ROOT, arguments, lines, same, weights, write_bags, write_table

import caption
import data.bags
import train_ptsn
import train_sgmt
from data.tiling import Slide
from engine.train import photo_setup

MAIN = {"sgmt": train_sgmt.main, "ptsn": train_ptsn.main}
both = pytest.mark.parametrize("kind", MAIN)


def train(kind, data, out, *more):
    return MAIN[kind](arguments(kind, data, out, *more))


def record(out):
    return json.loads((out / "run.json").read_text())


def scored_ids(out):
    return [entry["image_id"] for entry in json.loads((out / "predictions.json").read_text())]


def spoil(path, rows=slice(None)):
    """Puts infinity into a bag, and returns a function that mends it."""
    sound = np.load(path)
    spoilt = sound.copy()
    spoilt[rows, 0] = np.inf
    np.save(path, spoilt)
    return lambda: np.save(path, sound)


@pytest.mark.parametrize("mending", ["header", "whole file"])
def test_mending_a_left_out_bag_does_not_renumber_the_words(mending, tmp_path, capsys):
    """Without s00, "carcinoma" is commoner than "benign", and gets the lower id. With it, they swap."""
    bags, out = write_bags(tmp_path / "data"), tmp_path / "run"
    path = bags / "features/s00.npy"
    sound = path.read_bytes()
    path.write_bytes(b"broken" + sound[6:] if mending == "header" else sound[:100])
    flags = ["--epochs", 12, "--lr", 0.02]
    assert train("sgmt", bags, out, *flags) == 0
    before = torch.load(out / "model.pt", weights_only=True)
    split = (out / "split.csv").read_text()

    path.write_bytes(sound)
    assert train("sgmt", bags, out, *flags, "--votes", 1) == 0
    assert weights(out / "model.pt", "vocabulary") == before["vocabulary"]
    assert same(weights(out / "model.pt"), before["weights"]) and (out / "split.csv").read_text() == split
    assert json.loads((out / "scores.json").read_text())["slides"]["diagnosis_accuracy"] == 1
    assert "another --out can take them in: s00" in capsys.readouterr().err


def test_mending_a_left_out_photo_keeps_the_vocabulary(toy_data, tmp_path):
    photos, out = shutil.copytree(toy_data["ptsn"], tmp_path / "data"), tmp_path / "run"
    with (photos / "captions.csv").open("a") as table:
        table.write("scene-0002.png,A zebra.,train\n")
    sound = (photos / "images/scene-0002.png").read_bytes()
    (photos / "images/scene-0002.png").write_bytes(b"")
    assert train("ptsn", photos, out) == 0
    (photos / "images/scene-0002.png").write_bytes(sound)
    assert train("ptsn", photos, out, "--scst-epochs", 3) == 0
    assert "zebra" not in weights(out / "model.pt", "vocabulary")["words"]


def test_a_resumed_photo_run_needs_neither_its_word_vectors_nor_its_tree_again(toy_data, tmp_path, monkeypatch):
    out = tmp_path / "run"
    assert train("ptsn", toy_data["ptsn"], out, "--scst-epochs", 0) == 0
    prototypes = weights(out / "model.pt")["blocks.1.prototypes"]
    monkeypatch.setattr(train_ptsn, "word_vectors", None)
    for name in ("build_tree", "readable"):
        monkeypatch.setattr(photo_setup, name, None)
    assert train("ptsn", toy_data["ptsn"], out) == 0
    assert prototypes.any() and torch.equal(weights(out / "model.pt")["blocks.1.prototypes"], prototypes)


def test_a_resumed_slide_run_does_not_search_for_tissue_again(tmp_path, monkeypatch):
    write_table(tmp_path / "data/captions.csv", [("id", "text"), *((f"s{i}", "Tissue.") for i in range(4))])
    for i in range(4):
        write_pyramid(tmp_path / f"data/s{i}.tif", 2560, tissue=texture(seed=i))
    flags = ["--patch-size", 48, "--mpp", 1, "--schedule", "constant"]
    assert train("sgmt", tmp_path / "data", tmp_path / "whole", *flags) == 0
    assert train("sgmt", tmp_path / "data", tmp_path / "run", *flags, "--epochs", 1) == 0
    monkeypatch.setattr(Slide, "tissue", None)
    assert train("sgmt", tmp_path / "data", tmp_path / "run", *flags) == 0
    assert same(weights(tmp_path / "run/model.pt"), weights(tmp_path / "whole/model.pt"))


@pytest.mark.parametrize("name", ["s03", "s13", "s17"], ids=["train", "val", "test"])
def test_an_infinite_value_is_named_the_run_finishes_and_the_file_can_be_mended(name, tmp_path, capsys):
    bags, out = write_bags(tmp_path / "data"), tmp_path / "run"
    mend = spoil(bags / f"features/{name}.npy", rows=200)
    flags = ["--votes", 40, "--infer-patches", 64, "--train-patches", 399]
    assert train("sgmt", bags, out, *flags) == 0
    assert f"{name}.npy: row 200" in capsys.readouterr().err
    assert (name in json.loads((out / "scores.json").read_text()).get("unscored", [])) == (name == "s17")
    trained = weights(out / "model.pt")

    mend()
    assert train("sgmt", bags, out, *flags) == 0
    assert "row 200" not in capsys.readouterr().err
    assert same(weights(out / "model.pt"), trained) and scored_ids(out) == ["s16", "s17", "s18", "s19"]
    assert train("sgmt", bags, out, *flags) == 0 and "is finished" in capsys.readouterr().err


def test_an_unreadable_bag_may_be_deleted_but_no_other_file_may_change(tmp_path, capsys):
    bags, out = write_bags(tmp_path / "data"), tmp_path / "run"
    spoil(bags / "features/s13.npy")
    assert train("sgmt", bags, out) == 0
    (bags / "features/s13.npy").unlink()
    assert train("sgmt", bags, out, "--votes", 1) == 0
    np.save(bags / "features/s02.npy", np.ones((400, 8), np.float32))
    capsys.readouterr()
    assert train("sgmt", bags, out, "--votes", 2) == 2
    assert "other data" in (line := capsys.readouterr().err.splitlines()[-1]) and "(s02)" in line


def test_an_unreadable_bag_cannot_come_back_with_another_caption(tmp_path):
    bags, out = write_bags(tmp_path / "data"), tmp_path / "run"
    mend = spoil(bags / "features/s13.npy")
    assert train("sgmt", bags, out) == 0
    mend()
    table = bags / "captions.csv"
    table.write_text(table.read_text().replace("s13,carcinoma", "s13,benign"))
    assert train("sgmt", bags, out) == 2


def test_weights_outlive_a_failure_after_training(toy_data, toy_runs, tmp_path, monkeypatch, capsys):
    def fail(*args, **keywords):
        raise OSError("the disk has gone")

    out = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(train_sgmt, "calibrate_decoder", fail)
        assert train("sgmt", toy_data["sgmt"], out) == 2
    assert same(weights(out / "model.pt"), weights(toy_runs["sgmt"] / "model.pt"))

    capsys.readouterr()
    flags = [str(toy_data["sgmt"] / "slide-000"), "--checkpoint", str(out / "model.pt"), "--format", "jsonl"]
    assert caption.main(flags) == 0
    (result,) = lines(capsys.readouterr().out)
    assert result["status"] == "uncertain" and "not calibrated" in result["warnings"][0]
    assert train("sgmt", toy_data["sgmt"], out) == 0 and weights(out / "model.pt", "doubt")


def test_a_patch_that_was_unreadable_once_gets_into_the_cache_later(toy_data, tmp_path, monkeypatch):
    open_image = data.bags.open_image

    def flaky(path, *args):
        if path.endswith("slide-004/001.jpg"):
            raise OSError(f"{path}: the network share is down")
        return open_image(path, *args)

    def gaps():
        return sum(np.isnan(np.load(block)[:, 0, 0]).sum() for block in (tmp_path / "cache").glob("*/*.npy"))

    with monkeypatch.context() as patch:
        patch.setattr(data.bags, "open_image", flaky)
        assert train("sgmt", toy_data["sgmt"], tmp_path / "first", "--freeze", "backbone") == 0
        written = {block: block.stat().st_mtime_ns for block in (tmp_path / "cache").glob("*/*.npy")}
        assert train("sgmt", toy_data["sgmt"], tmp_path / "second", "--freeze", "backbone") == 0
        assert gaps() == 1 and all(block.stat().st_mtime_ns == time for block, time in written.items())
    assert train("sgmt", toy_data["sgmt"], tmp_path / "third", "--freeze", "backbone") == 0
    assert gaps() == 0


@pytest.mark.parametrize(("kind", "frozen"), [("sgmt", ["--freeze", "backbone"]), ("ptsn", ["--frozen"])])
def test_features_cached_in_one_precision_do_not_serve_another(kind, frozen, toy_data, tmp_path):
    quick = [*frozen, "--epochs", 1, *(["--scst-epochs", 0] if kind == "ptsn" else [])]
    assert train(kind, toy_data[kind], tmp_path / "shared/bf16", *quick, "--precision", "bf16") == 0
    assert train(kind, toy_data[kind], tmp_path / "shared/fp32", *quick) == 0
    assert train(kind, toy_data[kind], tmp_path / "alone/fp32", *quick) == 0
    assert same(weights(tmp_path / "shared/fp32/model.pt"), weights(tmp_path / "alone/fp32/model.pt"))


@both
def test_a_new_weight_decay_takes_effect_on_resuming(kind, toy_data, toy_runs, tmp_path):
    sizes = []
    for decay in (0, 50):
        out = shutil.copytree(toy_runs[kind], tmp_path / str(decay))
        assert train(kind, toy_data[kind], out, "--epochs", 4, "--weight-decay", decay) == 0
        sizes.append(weights(out / "resume.pt", "model")["decoder.head.weight"].norm())
    assert sizes[1] < 0.9 * sizes[0]


def test_a_finished_run_does_not_record_a_learning_rate_that_it_never_used(toy_data, toy_runs, tmp_path, capsys):
    out = shutil.copytree(toy_runs["sgmt"], tmp_path / "run")
    assert train("sgmt", toy_data["sgmt"], out, "--votes", 1, "--lr", 0.5) == 0
    assert "not used: --lr" in capsys.readouterr().err
    assert record(out)["free"]["lr"] == record(toy_runs["sgmt"])["free"]["lr"]


def test_weights_for_feature_bags_are_named_and_not_recorded(tmp_path, capsys):
    assert train("sgmt", write_bags(tmp_path / "data"), tmp_path / "run", "--weights", "MahmoodLab/UNI") == 0
    assert "not used: --weights" in capsys.readouterr().err
    assert record(tmp_path / "run")["fixed"]["weights"] == "unused"


def test_architecture_flags_beside_init_are_named_and_the_file_is_needed_only_once(
    toy_data, toy_runs, tmp_path, capsys
):
    start = shutil.copy(toy_runs["ptsn"] / "model.pt", tmp_path / "start.pt")
    flags = ["--init", start, "--width", 32, "--prototypes", "none", "--scst-epochs", 0]
    assert train("ptsn", toy_data["ptsn"], tmp_path / "run", *flags) == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "not used" in line and "--init" in line]
    assert "--width" in line and "--prototypes" in line
    assert record(tmp_path / "run")["fixed"]["width"] == "unused"
    start.unlink()
    assert train("ptsn", toy_data["ptsn"], tmp_path / "run", *flags, "--epochs", 3) == 0


@both
def test_running_out_of_memory_on_a_cpu_is_one_line(kind, toy_data, tmp_path, capsys):
    assert train(kind, toy_data[kind], tmp_path / "run", "--hidden", 2**44) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: out of memory. Lower --batch")


@pytest.mark.parametrize("kind", ["sgmt", "ptsn"])
def test_a_finished_runs_model_that_is_cut_off_is_made_again_or_named(kind, toy_data, toy_runs, tmp_path, capsys):
    run = shutil.copytree(toy_runs[kind], tmp_path / "run")
    main = {"sgmt": train_sgmt.main, "ptsn": train_ptsn.main}[kind]
    whole = (run / "model.pt").read_bytes()
    (run / "model.pt").write_bytes(whole[: len(whole) // 2])
    assert main(arguments(kind, toy_data[kind], run)) == 0
    assert "model.pt is cut off" in capsys.readouterr().err
    assert same(weights(run / "model.pt"), weights(toy_runs[kind] / "model.pt"))

    (run / "model.pt").write_bytes(b"")
    for path in run.glob("resume*.pt"):
        path.unlink()
    assert main(arguments(kind, toy_data[kind], run)) == 2
    assert "model.pt: cut off" in capsys.readouterr().err


@pytest.fixture(scope="module")
def loud_encoder(tmp_path_factory):
    """One whose hidden values are past fp16's range, though its features are not."""
    folder = shutil.copytree(ROOT / "tests/format2/encoder", tmp_path_factory.mktemp("loud") / "encoder")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in tensors:
        if re.search(r"(fc1|intermediate.dense).bias", name):
            tensors[name] = torch.full_like(tensors[name], 1e5)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("model", ["whole", "whole with a decoder", "ptsn"])
def test_an_encoder_that_overflows_fp16_names_the_precision(model, loud_encoder, toy_data, tmp_path, capsys):
    if model == "ptsn":
        main = train_ptsn.main
        flags = arguments("ptsn", toy_data["ptsn"], tmp_path / "run", "--backbone", "foundation", "--frozen")
        flags += ["--scst-epochs", 0]
        one = toy_data["ptsn"] / "images/scene-0000.png"
    else:
        main = train_sgmt.main
        flags = ["--preset", "whole", "--data", toy_data["sgmt"], "--out", tmp_path / "run", "--cache", tmp_path]
        flags += ["--views", 1, *(["--text", "full", "--width", 16, "--heads", 2] if "decoder" in model else [])]
        one = toy_data["sgmt"] / "slide-000"

    def call(main, *flags):
        code = main([str(part) for part in (*flags, "--device", "cpu")])
        return code, capsys.readouterr().err

    flags += ["--weights", loud_encoder, "--epochs", 1]
    code, said = call(main, *flags, "--precision", "fp16")
    assert code == 2 and "overflowed in fp16; use --precision fp32" in said and "unreadable" not in said
    assert call(main, *flags, "--precision", "fp32")[0] == 0

    code, said = call(caption.main, one, "--checkpoint", tmp_path / "run/model.pt", "--precision", "fp16")
    assert code == 1 and re.search(f"{one.name}: the model overflowed.*--precision fp32", said)
