"""What release 0.2 wrote still opens, resumes and captions. format2/README.md says what is pinned."""

import json
import shutil

import pytest
from toys import ROOT, lines, weights

import caption
import score
import train_ptsn
import train_sgmt

PINNED = ROOT / "tests/format2"
SMALL = "--width 8 --heads 2 --hidden 16 --layers 1 --device cpu --batch 4 --lr 0.02 --epochs 30"
FAST = "--backbone tiny --weights random --votes 3 --feature-dropout 0"
RUNS = {
    "fast": (train_sgmt, "patches", f"--preset fast {SMALL} {FAST}"),
    "whole": (train_sgmt, "bags", f"--preset whole {SMALL}"),
    "folds": (train_sgmt, "bags", f"--preset whole {SMALL} --folds 3"),
    "ptsn": (train_ptsn, "photos", f"--preset demo {SMALL} --scst-epochs 1 --scst-batch 4 --beam 3 --frozen"),
}
WHOLE = PINNED / "runs/whole-finished/model.pt"
each_run = pytest.mark.parametrize("name", RUNS)
each_format = pytest.mark.parametrize("file", ["out.txt", "out.jsonl", "out.csv", "out.json"])


def go_on(name, state, folder, *more):
    """The pinned run's own command, on a copy of it. Returns the folders of its runs."""
    script, data, flags = RUNS[name]
    run = shutil.copytree(PINNED / f"runs/{name}-{state}", folder / "run")
    places = ["--data", PINNED / "data" / data, "--out", run, "--cache", folder / "cache"]
    assert script.main([*flags.split(), *map(str, [*places, *more])]) == 0
    return runs_in(run)


def runs_in(folder):
    return sorted(folder.glob("fold-*")) or [folder]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def captions(file):
    return {entry["image_id"]: entry["caption"] for entry in json.loads(file.read_text(encoding="utf-8"))}


@each_run
def test_a_finished_run_is_left_as_it_is(name, tmp_path):
    pinned = PINNED / f"runs/{name}-finished"
    for ours, theirs in zip(go_on(name, "finished", tmp_path), runs_in(pinned), strict=True):
        assert contents(ours) == contents(theirs)
    assert captions(tmp_path / "run/predictions.json") == captions(pinned / "predictions.json")


@each_run
def test_a_half_trained_run_keeps_its_split_and_texts_and_ends_where_the_release_ended(name, tmp_path):
    pinned = runs_in(PINNED / f"runs/{name}-finished")
    for ours, theirs in zip(go_on(name, "half", tmp_path), pinned, strict=True):
        assert (ours / "split.csv").read_bytes() == (theirs / "split.csv").read_bytes()
        if ours.name == "fold-3":  # it had not begun, so only its split was settled
            continue
        assert weights(ours / "model.pt", "vocabulary") == weights(theirs / "model.pt", "vocabulary")
        assert captions(ours / "predictions.json").keys() == captions(theirs / "predictions.json").keys()

        # Another kind of CPU rounds otherwise, so the losses are compared rather than the bits.
        logs = [lines((run / "log.jsonl").read_text()) for run in (ours, theirs)]
        for row, pinned_row in zip(*logs, strict=True):
            assert row.get("loss") == pytest.approx(pinned_row.get("loss"), abs=0.05)


@each_run
def test_a_finished_run_can_be_extended(name, tmp_path):
    pinned = runs_in(PINNED / f"runs/{name}-finished")
    for ours, theirs in zip(go_on(name, "finished", tmp_path, "--epochs", 31), pinned, strict=True):
        before, after = (lines((run / "log.jsonl").read_text()) for run in (theirs, ours))
        assert after[:30] == before[:30] and after[30]["epoch"] == 31
        assert (ours / "split.csv").read_bytes() == (theirs / "split.csv").read_bytes()


@pytest.mark.parametrize("name", ["fast", "whole", "ptsn"])
def test_a_model_gives_its_captions(name, capsys):
    flags = [PINNED / "data" / RUNS[name][1], "--checkpoint", PINNED / f"runs/{name}-finished/model.pt"]
    assert caption.main([*map(str, flags), "--format", "jsonl", "--device", "cpu"]) == 0
    pinned = lines((PINNED / f"runs/{name}.jsonl").read_text())
    for ours, theirs in zip(lines(capsys.readouterr().out), pinned, strict=True):
        assert (ours["id"], ours["caption"]) == (theirs["id"], theirs["caption"])
        assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=1e-3)


@each_format
def test_an_output_goes_on_and_is_scored(file, tmp_path, capsys):
    output = shutil.copytree(PINNED / "outputs", tmp_path / "outputs") / file
    flags = [str(PINNED / "data/new"), "--checkpoint", str(WHOLE), "--device", "cpu", "--output", str(output)]
    assert caption.main([*flags, "--beam", "2"]) == 2

    assert caption.main(flags) == 0
    assert "2 of 4" in capsys.readouterr().err
    finished = [line for line in (PINNED / "outputs" / file).read_text().splitlines() if "C3" not in line]
    assert set(finished) <= set(output.read_text().splitlines())
    assert score.main([str(output), str(PINNED / "data/new/captions.csv")]) == 0
    assert "scored 4 of the 4" in capsys.readouterr().err


def test_a_page_and_regions_are_replaced(tmp_path):
    folder = shutil.copytree(PINNED / "outputs", tmp_path / "outputs")
    files = [folder / "page.html", folder / "placed.geojson"]
    before = [file.stat().st_ino for file in files]
    flags = [PINNED / "data/placed.pt", "--checkpoint", WHOLE, "--report", files[0], "--geojson", folder]
    assert caption.main(list(map(str, flags))) == 0
    assert all(file.stat().st_ino != inode for file, inode in zip(files, before, strict=True))
