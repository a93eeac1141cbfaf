"""The training scripts, end to end, in this process."""

import hashlib
import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import texture, write_pyramid
from toys import ROOT, arguments, lines, same, weights, write_table

import caption
import train_ptsn
import train_sgmt

MAIN = {"sgmt": train_sgmt.main, "ptsn": train_ptsn.main}
both = pytest.mark.parametrize("kind", MAIN)


def train(kind, data, out, *more):
    return MAIN[kind](arguments(kind, data, out, *more))


def scores(out):
    return json.loads((out / "scores.json").read_text())


@both
def test_a_run_folder_holds_what_the_manual_says(kind, toy_runs):
    names = {"model.pt", "resume.pt", "split.csv", "log.jsonl", "predictions.json", "scores.json", "report.html"}
    assert names <= {path.name for path in toy_runs[kind].iterdir()}
    assert {"model", "commonest caption"} <= scores(toy_runs[kind])["systems"].keys()
    assert "demo model" in (toy_runs[kind] / "report.html").read_text()


@both
def test_a_finished_run_says_so_and_other_data_or_models_are_refused(kind, toy_data, toy_runs, tmp_path, capsys):
    out, data = shutil.copytree(toy_runs[kind], tmp_path / "run"), shutil.copytree(toy_data[kind], tmp_path / "moved")
    assert train(kind, data, out) == 0 and "is finished" in capsys.readouterr().err
    assert (
        train(kind, data, out, "--width", 32) == 2
        and "--width 16, not 32; use another --out" in capsys.readouterr().err
    )
    assert train(kind, data, out, "--epochs", 1) == 2 and "finished with --epochs 2" in capsys.readouterr().err
    other = "ptsn" if kind == "sgmt" else "sgmt"
    assert train(other, toy_data[other], out) == 2 and "other model" in capsys.readouterr().err
    table = data / "captions.csv"
    table.write_text(table.read_text().replace("Focal", "Wide").replace("large", "big"))
    assert train(kind, data, out) == 2 and "other data; use another --out" in capsys.readouterr().err
    assert (out / "model.pt").read_bytes() == (toy_runs[kind] / "model.pt").read_bytes()


@pytest.mark.parametrize(("kind", "schedule"), [("sgmt", "constant"), ("ptsn", "paper")])
def test_more_epochs_extend_a_run_to_what_a_longer_one_gives(kind, schedule, toy_data, tmp_path):
    for out, epochs in (("extended", 1), ("extended", 2), ("whole", 2)):
        assert train(kind, toy_data[kind], tmp_path / out, "--schedule", schedule, "--epochs", epochs) == 0
    assert same(weights(tmp_path / "extended/model.pt"), weights(tmp_path / "whole/model.pt"))
    assert (tmp_path / "extended/log.jsonl").read_text() == (tmp_path / "whole/log.jsonl").read_text()


def test_sgmt_learns_from_the_pixels(tmp_path):
    from data.demo import draw_slides

    draw_slides(tmp_path / "data", slides=45, patches=(9, 12))
    flags = ["--epochs", 20, "--width", 32, "--train-patches", 8, "--infer-patches", 12, "--lr", 5e-3, "--dropout", 0]
    assert train("sgmt", tmp_path / "data", tmp_path / "run", *flags) == 0
    assert scores(tmp_path / "run")["slides"]["diagnosis_accuracy"] > 0.75  # chance is a third


def test_ptsn_learns_from_the_pixels(tmp_path):
    """Each photo is noise around one of three colours, which sets its caption. A blind model gets a third."""
    rng = np.random.default_rng(0)
    table = [("image", "caption", "split")]
    (tmp_path / "data").mkdir()
    for i in range(72):
        pixels = rng.integers(120, size=(64, 64, 3), dtype=np.uint8)
        pixels[..., i % 3] += 130
        Image.fromarray(pixels).save(tmp_path / f"data/{i}.png")
        part = "train" if i < 48 else "val" if i < 57 else "test"
        table.append((f"{i}.png", ("red brick wall", "green summer grass", "blue open sky")[i % 3], part))
    write_table(tmp_path / "data/captions.csv", table)
    flags = ["--epochs", 20, "--scst-epochs", 1, "--lr", 0.01, "--dropout", 0]
    assert train("ptsn", tmp_path / "data", tmp_path / "run", *flags) == 0
    assert scores(tmp_path / "run")["systems"]["model"]["exact"] > 0.9


def test_a_table_without_subtypes_trains_without_the_token_and_a_blind_model_is_shown_up(toy_data, tmp_path):
    data = shutil.copytree(toy_data["sgmt"], tmp_path / "data")
    write_table(
        data / "captions.csv", [("id", "text"), *((f"slide-{i:03d}", "Épithélium <b>&</b> 腺癌.") for i in range(30))]
    )
    assert train("sgmt", data, tmp_path / "run", "--epochs", 8, "--lr", 0.02) == 0
    assert "subtype_token" not in weights(tmp_path / "run/model.pt")
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "may ignore the image" in page and "Épithélium &lt;b&gt;&amp;&lt;/b&gt; 腺癌." in page


@pytest.mark.parametrize(("kind", "frozen"), [("sgmt", ["--freeze", "backbone"]), ("sgmt", []), ("ptsn", ["--frozen"])])
def test_broken_files_are_named_and_the_checkpoint_gives_the_reported_captions(
    kind, frozen, toy_data, tmp_path, capsys
):
    data = shutil.copytree(toy_data[kind], tmp_path / "data")
    broken = sorted(data.glob("*/001.jpg" if kind == "sgmt" else "images/*5.png"))
    for path in broken:
        path.write_bytes(path.read_bytes()[:150])
    assert train(kind, data, tmp_path / "run", *frozen) == 0
    said = capsys.readouterr().err
    assert any(str(path) in said for path in broken)
    reported = {p["image_id"]: p["caption"] for p in json.loads((tmp_path / "run/predictions.json").read_text())}
    paths = [str(data / ("images" if kind == "ptsn" else "") / name) for name in reversed(reported)]
    assert caption.main([*paths, "--checkpoint", str(tmp_path / "run/model.pt"), "--format", "jsonl"]) == 0
    assert {result["id"]: result["caption"] for result in lines(capsys.readouterr().out)} == reported


def test_feature_bags_train_and_another_width_is_refused(tmp_path, capsys):
    rng = np.random.default_rng(0)
    write_table(
        tmp_path / "data/captions.csv",
        [("id", "subtype", "text"), *((f"{i:03d}", "AB"[i % 2], f"Type {'AB'[i % 2]}.") for i in range(30))],
    )
    (tmp_path / "data/features").mkdir()
    for i in range(30):
        np.save(tmp_path / f"data/features/{i:03d}.npy", 100 * rng.normal(2 * (i % 2), size=(9, 7)))
    assert train("sgmt", tmp_path / "data", tmp_path / "run", "--epochs", 12, "--lr", 0.01) == 0
    assert scores(tmp_path / "run")["slides"]["diagnosis_accuracy"] == 1
    np.save(tmp_path / "wide.npy", np.ones((4, 9)))
    capsys.readouterr()
    assert caption.main([str(tmp_path / "wide.npy"), "--checkpoint", str(tmp_path / "run/model.pt")]) == 1
    assert "9 wide, but the model's are 7" in capsys.readouterr().out
    torch.save({"features": torch.randn(3, 7), "coords": torch.tensor([[0, 0], [256, 0], [0, 512]])}, tmp_path / "a.pt")
    flags = [tmp_path / "a.pt", "--checkpoint", tmp_path / "run/model.pt", "--report", tmp_path / "a.html"]
    assert caption.main(list(map(str, flags))) == 0 and 'alt="overview"' in (tmp_path / "a.html").read_text()


def test_slide_files_train_with_one_search_for_tissue_each(tmp_path, monkeypatch):
    from data.tiling import Slide

    searched, tissue = [], Slide.tissue
    monkeypatch.setattr(Slide, "tissue", lambda self: searched.append(1) or tissue(self))
    write_table(tmp_path / "data/captions.csv", [("id", "text"), *((f"s{i}", "Tissue.") for i in range(4))])
    for i in range(4):
        write_pyramid(tmp_path / f"data/s{i}.tif", 2560, tissue=texture(seed=i))
    assert train("sgmt", tmp_path / "data", tmp_path / "run", "--patch-size", 48, "--mpp", 1) == 0
    assert len(searched) == 4
    assert weights(tmp_path / "run/model.pt", "preprocessing") == {"size": 48, "mpp": 1, "views": 8}


def test_weights_that_cannot_be_had_are_an_error_that_leaves_the_folder_usable(toy_data, tmp_path, capsys):
    assert train("sgmt", toy_data["sgmt"], tmp_path / "run", "--weights", tmp_path / "none.pth") == 2
    assert "none.pth" in capsys.readouterr().err.splitlines()[-1]
    assert train("sgmt", toy_data["sgmt"], tmp_path / "run", "--no-subtype-token", "--votes", 1) == 0


def test_the_paper_preset_moves_the_backbone_on_real_patches(shared, tmp_path):
    flags = [
        "--data",
        shared / "data/patchgastric",
        "--out",
        tmp_path,
        "--epochs",
        1,
        "--weights",
        "random",
        "--layers",
        1,
    ]
    assert train_sgmt.main([*map(str, flags), "--train-patches", "2", "--infer-patches", "2", "--votes", "1"]) == 0
    saved = torch.load(tmp_path / "resume.pt", weights_only=True)
    assert (
        saved["optimizer"]["state"][1]["exp_avg"].shape == (64, 3, 7, 7)
        and saved["optimizer"]["state"][1]["exp_avg"].any()
    )
    assert weights(tmp_path / "model.pt", "preprocessing")["size"] == 300


def test_a_word_bonus_lengthens_captions_from_the_same_weights_and_stays_with_the_model(toy_data, tmp_path, capsys):
    out, flags = tmp_path / "run", ("--epochs", 8, "--scst-epochs", 0, "--lr", 0.02)  # enough to learn to stop
    assert train("ptsn", toy_data["ptsn"], out, *flags) == 0

    def reported():
        return {p["image_id"]: p["caption"] for p in json.loads((out / "predictions.json").read_text())}

    def captioned(*more):
        capsys.readouterr()
        paths = [str(toy_data["ptsn"] / "images" / name) for name in plain]
        assert caption.main([*paths, "--checkpoint", str(out / "model.pt"), "--format", "jsonl", *more]) == 0
        return {result["id"]: result["caption"] for result in lines(capsys.readouterr().out)}

    plain, before = reported(), weights(out / "model.pt")
    assert train("ptsn", toy_data["ptsn"], out, *flags, "--word-bonus", 9) == 0
    assert same(weights(out / "model.pt"), before)
    assert len(" ".join(reported().values()).split()) > len(" ".join(plain.values()).split())
    assert captioned() == reported() and captioned("--word-bonus", "0") == plain


def test_a_run_starts_from_another_runs_model(toy_data, toy_runs, tmp_path):
    start = toy_runs["ptsn"] / "model.pt"
    assert train("ptsn", toy_data["ptsn"], tmp_path / "run", "--init", start, "--epochs", 0, "--scst-epochs", 1) == 0
    assert same(weights(tmp_path / "run/model-xe.pt"), weights(start))


def test_the_schedule_is_equation_7():
    rates = [train_ptsn.equation_7(epoch + 0.5) for epoch in range(14)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, *[1] * 7, 0.2, 0.2, 0.04, 0.04])


@both
@pytest.mark.parametrize("wrong", [["--epochs", "-1"], ["--lr", "nan"], ["--preset", "fast"], ["--width", "30"]])
def test_a_wrong_call_is_one_line_and_exit_2(kind, wrong, capsys):
    with pytest.raises(SystemExit) as stop:
        MAIN[kind](wrong)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and wrong[0] in line


def test_a_run_names_its_code_and_model_and_says_when_it_meets_other_code(toy_runs, toy_data, tmp_path, capsys):
    run = shutil.copytree(toy_runs["sgmt"], tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    made_by = record["provenance"]
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert made_by["checkpoint"] == hashlib.sha256((run / "model.pt").read_bytes()).hexdigest()
    assert (made_by["commit"] or "", made_by["preset"], made_by["seed"]) == (head, "demo", 0)

    flags = ["--checkpoint", str(run / "model.pt"), "--report", str(tmp_path / "worklist.html")]
    assert caption.main([str(toy_data["sgmt"] / "slide-000"), *flags]) == 0
    for page in (run / "report.html", tmp_path / "worklist.html"):
        facts = [made_by["version"], head[:12], made_by["checkpoint"], "preset demo and the seed 0", "Made on 2"]
        assert all(fact in page.read_text() for fact in facts)

    for code, is_said in [(made_by["code"], False), ("0123456789abcdef", True)]:
        (run / "run.json").write_text(json.dumps(record | {"provenance": made_by | {"code": code}}))
        assert train_sgmt.main(arguments("sgmt", toy_data["sgmt"], run)) == 0
        assert ("was written by other code" in capsys.readouterr().err) == is_said
