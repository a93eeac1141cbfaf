import csv
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import write_pyramid
from toys import ROOT, lines

import caption

PINNED = ROOT / "tests/format1"


@pytest.fixture
def run(toy_runs, capsys):
    def call(kind, *args):
        capsys.readouterr()
        named = ["--checkpoint", toy_runs[kind] / "model.pt"] if kind else []
        code = caption.main([str(part) for part in (*args, *named, "--device", "cpu")])
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def cohort(toy_data, tmp_path):
    for name in ("slide-000", "slide-001", "slide-002"):
        shutil.copytree(toy_data["sgmt"] / name, tmp_path / "cohort" / name)
    return tmp_path / "cohort"


def test_a_result_depends_on_the_id_and_seed_not_on_place_order_or_batch(run, cohort, toy_data):
    code, out, err = run("sgmt", cohort, "--format", "jsonl", "--batch", 3)
    assert code == 0 and "as 3 slides" in err and "demo model" in err
    contract = {
        "id",
        "status",
        "caption",
        "subtype",
        "subtype_probability",
        "agreement",
        "patches_total",
        "patches_used",
        "warnings",
    }
    assert contract <= lines(out)[0].keys()
    assert lines(run("sgmt", toy_data["sgmt"] / "slide-002", "--format", "jsonl")[1]) == lines(out)[2:]
    assert lines(run("sgmt", cohort, "--format", "jsonl", "--seed", 5)[1]) != lines(out)


def test_bad_slides_do_not_stop_a_cohort(run, cohort):
    (cohort / "slide-000/000.jpg").write_bytes(b"")
    for path in (cohort / "slide-001").iterdir():
        path.write_bytes(b"x")
    (cohort / "blank").mkdir()
    (cohort / "empty").mkdir()
    Image.new("RGB", (32, 32), "white").save(cohort / "blank/a.png")
    np.save(cohort / "features.npy", np.ones((3, 4)))
    code, out, _ = run("sgmt", cohort, cohort / "missing", "--format", "jsonl", "--infer-patches", 99)
    results = {result["id"]: result for result in lines(out)}
    failed = {name for name, result in results.items() if result["status"] == "error"}
    assert code == 1 and failed == {"slide-001", "blank", "empty", "features", "missing"} and len(results) == 7
    assert all("caption" not in results[name] and results[name]["error"] for name in failed)
    assert any("000.jpg" in warning for warning in results["slide-000"]["warnings"])


def test_noise_is_unlike_the_training_data_and_a_larger_tile_is_cut_up(run, tmp_path):
    for i, side in enumerate((40, 20, 32)):
        Image.fromarray(np.random.default_rng(i).integers(256, size=(side, side, 3), dtype=np.uint8)).save(
            tmp_path / f"{i}.png"
        )
    (result,) = lines(run("sgmt", tmp_path, "--format", "jsonl")[1])
    assert result["status"] == "uncertain" and "unlike" in result["warnings"][0]
    assert result["patches_total"] == 4 + 1 + 1


@pytest.mark.parametrize("name", ["out.txt", "out.jsonl", "out.csv", "out.json"])
def test_a_rerun_skips_what_is_finished_and_mends_a_cut_off_file(run, cohort, tmp_path, name):
    output = tmp_path / name
    assert run("sgmt", cohort, "--output", output)[0] == 0
    whole = output.read_text()
    output.write_text(whole[: whole.index("slide-002") + 4])
    shutil.rmtree(cohort / "slide-000")
    (cohort / "slide-000").mkdir()  # it would fail if it were read again
    code, _, err = run("sgmt", cohort, "--output", output)
    assert code == 0 and "2 of 3" in err and output.read_text() == whole
    assert run("sgmt", cohort, "--output", output, "--votes", 1)[0] == 2 and output.read_text() == whole
    if name.endswith(".json"):
        assert len(json.loads(whole)) == 3


@pytest.mark.parametrize("text", ["my notes\n", "no line end", '[{"image_id": 1, "caption": "theirs"}]'])
@pytest.mark.parametrize("form", ["text", "jsonl", "csv", "coco"])
def test_someone_elses_file_is_not_overwritten(run, cohort, tmp_path, text, form):
    (tmp_path / "out").write_text(text)
    assert run("sgmt", cohort, "--output", tmp_path / "out", "--format", form)[0] == 2
    assert (tmp_path / "out").read_text() == text


def test_names_stay_text_in_html_csv_and_the_terminal(run, cohort, tmp_path):
    name = '=1+1<script>"\x1b[2J'
    (cohort / "slide-000").rename(cohort / name)
    _, out, err = run("sgmt", cohort, "--format", "csv", "--report", tmp_path / "page.html")
    assert next(csv.DictReader(io.StringIO(out)))["id"].startswith("'=1+1")
    assert "\x1b" not in out + err + run("sgmt", cohort)[1]
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "not a medical device" in page
    assert page.count('src="data:image/jpeg') == page.count("<img") > 3
    assert lines(run("sgmt", cohort, "--format", "jsonl")[1])[0]["id"] == name


def test_slide_files_real_and_generated(run, shared, tmp_path):
    write_pyramid(tmp_path / "made.tif", 20_000)  # past Pillow's limit, in under a megabyte
    code, out, _ = run("sgmt", shared / "data/slides", tmp_path / "made.tif", "--format", "jsonl")
    cmu, tcga, made = lines(out)
    assert code == 1 and "--mpp" in tcga["error"] and cmu["caption"] and made["caption"]
    assert any("miss a lesion" in warning and "--preset whole" in warning for warning in cmu["warnings"])
    code, out, _ = run("sgmt", shared / "data/slides", "--mpp", 0.25, "--report", tmp_path / "page.html")
    assert code == 0 and "file's own 0.499" in out and (tmp_path / "page.html").read_text().count('alt="overview"') == 2


def test_photos_with_coco_ids_a_broken_one_and_a_map_for_each_word(run, toy_data, tmp_path):
    for name in ("000000000042.jpg", "007.png"):
        Image.open(toy_data["ptsn"] / "images/scene-0000.png").save(tmp_path / name)
    (tmp_path / "003.png").touch()
    code, out, err = run("ptsn", tmp_path, "--format", "coco", "--report", tmp_path / "page.html")
    results = json.loads(out)
    assert code == 1 and "003.png" in err and [result["image_id"] for result in results] == [42, "003.png", "007.png"]
    failure = results.pop(1)
    assert (failure["status"], failure["caption"]) == ("error", "")
    assert (tmp_path / "page.html").read_text().count("<img") == sum(1 + len(r["caption"].split()) for r in results)


def test_an_ensemble_averages_the_word_probabilities_of_all_its_members(run, tmp_path):
    """The second member has the first one's words for two colours swapped, so the majority wins."""
    photo = PINNED / "ptsn/scene-0000.png"
    saved = torch.load(PINNED / "ptsn.pt", weights_only=True)
    red, blue = (saved["vocabulary"]["words"].index(word) for word in ("red", "blue"))
    head = saved["weights"]["decoder.head.weight"]
    head[[red, blue]] = head[[blue, red]]
    torch.save(saved, tmp_path / "blue.pt")
    reds = ["--checkpoint", PINNED / "ptsn.pt"]
    blues = ["--checkpoint", tmp_path / "blue.pt"]
    assert " red " in run(None, photo, *reds)[1]
    assert " blue " in run(None, photo, *reds, *blues, *blues)[1]
    assert " red " in run(None, photo, *blues, *reds, *reds, *reds)[1]


def test_an_ensemble_of_twins_equals_one_and_other_vocabularies_are_refused(run, toy_data, toy_runs, tmp_path):
    photos, model = toy_data["ptsn"] / "images", toy_runs["ptsn"] / "model.pt"
    assert run("ptsn", photos, "--checkpoint", model)[1] == run("ptsn", photos, "--batch", 7)[1]
    saved = torch.load(model, weights_only=True)
    saved["vocabulary"]["words"][-1] = "zebra"
    torch.save(saved, tmp_path / "other.pt")
    code, _, err = run("ptsn", photos, "--checkpoint", tmp_path / "other.pt")
    assert code == 2 and str(model) in err and "other.pt" in err


def test_which_checkpoint_is_taken_when_none_is_named(run, toy_runs, toy_data, cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = toy_data["ptsn"] / "images/scene-0000.png"
    assert run(None, cohort)[0] == 2
    shutil.copytree(toy_runs["ptsn"], tmp_path / "runs/ptsn-demo")
    assert run(None, cohort / "slide-000")[0] == 2
    for name, path, taken in [
        ("sgmt-demo", cohort, "sgmt-demo"),
        ("sgmt", cohort, "sgmt"),
        ("sgmt", photo, "ptsn-demo"),
    ]:
        shutil.copytree(toy_runs[name[:4]], tmp_path / "runs" / name, dirs_exist_ok=True)
        assert f"using runs/{taken}/model.pt" in run(None, path)[2]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_truncated_foreign_newer_and_hostile_checkpoints(run, toy_runs, cohort, tmp_path):
    model, path = toy_runs["sgmt"] / "model.pt", tmp_path / "model.pt"
    saved = torch.load(model, weights_only=True)
    for cause, write in [
        ("cut off", lambda: path.write_bytes(model.read_bytes()[:5000])),
        ("not a checkpoint", lambda: path.write_bytes(pickle.dumps(Trap(tmp_path / "ran")))),
        ("not a checkpoint", lambda: torch.save(Trap(tmp_path / "ran"), path)),
        ("not a plaincap model", lambda: torch.save({"weight": torch.ones(1)}, path)),
        ("not a plaincap model", lambda: shutil.copy(toy_runs["sgmt"] / "resume.pt", path)),
        ("upgrade", lambda: torch.save(saved | {"plaincap_format": 2}, path)),
        ("newer", lambda: torch.save(saved | {"plaincap_format": 99}, path)),
        ("do not fit", lambda: torch.save(saved | {"weights": {}}, path)),
    ]:
        write()
        code, _, err = run(None, cohort, "--checkpoint", path)
        (line,) = err.splitlines()
        assert code == 2 and cause in line and str(path) in line
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["sgmt", "ptsn"])
def test_format_1_checkpoints_keep_their_captions(run, kind):
    """The files in format1/ were written by the first release. Never regenerate them: migrate in the loader."""
    code, out, _ = run(None, PINNED / kind, "--checkpoint", PINNED / f"{kind}.pt", "--format", "jsonl")
    assert code == 0
    for result, pinned in zip(lines(out), lines((PINNED / f"{kind}.jsonl").read_text()), strict=True):
        for key in pinned.keys() - {"warnings"}:
            assert result[key] == pytest.approx(pinned[key], abs=2e-3)
