"""What the first release wrote and offered still works. format1/README.md says what is pinned."""

import csv
import importlib
import json
import os
import re
import shutil

import pytest
from toys import ROOT, lines, weights

import caption
import train_ptsn
import train_sgmt
from metrics.diagnosis import stated

PINNED = ROOT / "tests/format1"
MAIN = {"sgmt": train_sgmt.main, "ptsn": train_ptsn.main}
SMALL = "--preset demo --width 8 --heads 2 --hidden 16 --layers 1 --device cpu --dropout 0.1 --batch 4 --lr 0.02"
FLAGS = {
    "sgmt": f"{SMALL} --epochs 4 --votes 3 --train-patches 2 --freeze backbone",
    "ptsn": f"{SMALL} --epochs 4 --scst-epochs 2 --scst-batch 4 --beam 3 --frozen",
}
both = pytest.mark.parametrize("kind", MAIN)


def go_on(kind, state, folder, *more):
    """The pinned run's own command, on a copy of it."""
    if not (folder / "run").exists():
        shutil.copytree(PINNED / f"runs/{kind}-{state}", folder / "run")
    if not (folder / "data").exists():
        shutil.copytree(PINNED / "data" / kind, folder / "data")
    places = ["--data", folder / "data", "--out", folder / "run", "--cache", folder / "cache"]
    return MAIN[kind]([*FLAGS[kind].split(), *map(str, [*places, *more])])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@both
def test_a_finished_run_says_so_and_is_left_as_it_is(kind, tmp_path, capsys):
    assert go_on(kind, "finished", tmp_path) == 0
    assert "is finished" in capsys.readouterr().err
    assert contents(tmp_path / "run") == contents(PINNED / f"runs/{kind}-finished")


@both
def test_a_half_trained_run_ends_where_the_release_ended(kind, tmp_path, capsys):
    assert go_on(kind, "half", tmp_path) == 0
    assert "resuming after" in capsys.readouterr().err
    ours, theirs = tmp_path / "run", PINNED / f"runs/{kind}-finished"
    for key in ("vocabulary", "subtypes", "config", "preprocessing", "decoding"):
        assert weights(ours / "model.pt", key) == weights(theirs / "model.pt", key)
    rules = [weights(run / "model.pt", "rule") for run in (ours, theirs)]
    if kind == "sgmt":
        with open(PINNED / "data/sgmt/captions.csv", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                assert stated(rules[0], row["text"]) == stated(rules[1], row["text"]) == row["subtype"]
    else:
        assert rules == [None, None]
    assert (ours / "split.csv").read_text() == (theirs / "split.csv").read_text()
    scores = [json.loads((run / "scores.json").read_text()) for run in (ours, theirs)]
    assert scores[0]["split_hash"] == scores[1]["split_hash"]

    # Another kind of CPU rounds otherwise, so the losses are compared rather than the bits.
    logs = [lines((run / "log.jsonl").read_text()) for run in (ours, theirs)]
    for row, pinned in zip(*logs, strict=True):
        assert row.keys() >= pinned.keys()
        assert row.get("loss") == pytest.approx(pinned.get("loss"), abs=0.05)


@both
def test_a_finished_run_can_be_extended(kind, tmp_path):
    assert go_on(kind, "finished", tmp_path, "--epochs", 5) == 0
    before = lines((PINNED / f"runs/{kind}-finished/log.jsonl").read_text())
    after = lines((tmp_path / "run/log.jsonl").read_text())
    assert after[:4] == before[:4] and after[4]["epoch"] == 5


@both
def test_other_data_is_still_refused(kind, tmp_path, capsys):
    table = shutil.copytree(PINNED / "data" / kind, tmp_path / "data") / "captions.csv"
    table.write_text(table.read_text().replace("Focal", "Wide").replace("large", "big"))
    assert go_on(kind, "half", tmp_path) == 2
    assert "other data" in capsys.readouterr().err


def test_a_slide_that_the_release_left_out_stays_out(tmp_path):
    split = shutil.copytree(PINNED / "runs/sgmt-half", tmp_path / "run") / "split.csv"
    *kept, _ = split.read_text().splitlines(keepends=True)
    held_out = next(line for line in kept if line.endswith("test\n"))
    split.write_text(split.read_text().replace(held_out, ""))
    assert go_on("sgmt", "half", tmp_path) == 0
    assert held_out.split(",")[0] not in (tmp_path / "run/predictions.json").read_text()


@pytest.mark.parametrize(("kind", "key"), [("sgmt", "0b6ac99a47fb414e"), ("ptsn", "d6eb0911fd5ee98d")])
def test_the_feature_cache_keeps_the_name_that_the_release_gave_it(kind, key, tmp_path):
    """From setup.pt on, the backbone's weights are the pinned ones, and not what this CPU draws from the seed."""
    for path in shutil.copytree(PINNED / "data" / kind, tmp_path / "data").rglob("*.*"):
        os.utime(path, (1e9, 1e9))
    assert go_on(kind, "half", tmp_path) == 0
    assert go_on(kind, "half", tmp_path, "--beam", 2) == 0
    assert (tmp_path / "cache" / key).is_dir()


@pytest.mark.parametrize("name", ["out.txt", "out.jsonl", "out.csv", "out.json", "photos.jsonl"])
def test_a_half_written_output_goes_on(name, tmp_path, capsys):
    kind = "ptsn" if name.startswith("photos") else "sgmt"
    output = shutil.copytree(PINNED / "outputs", tmp_path / "outputs") / name
    flags = [str(PINNED / kind), "--checkpoint", str(PINNED / f"{kind}.pt"), "--device", "cpu", "--output"]
    assert caption.main([*flags, str(output), "--beam", "2"]) == 2

    assert caption.main([*flags, str(output)]) == 0
    assert "2 of 3" in capsys.readouterr().err
    assert output.read_text().startswith((PINNED / "outputs" / name).read_text())
    assert caption.main([*flags, str(tmp_path / name)]) == 0
    assert len(output.read_text().splitlines()) == len((tmp_path / name).read_text().splitlines())
    assert output.read_text().splitlines()[-1] == (tmp_path / name).read_text().splitlines()[-1]


def test_every_flag_is_still_there(capsys):
    for line in (PINNED / "flags.txt").read_text().splitlines():
        script, *flags = line.split()
        with pytest.raises(SystemExit):
            importlib.import_module(script).main(["--help"])
        assert set(flags) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
