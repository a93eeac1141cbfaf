"""A study: cross-validation by site, and a model taken to a second hospital."""

import csv
import itertools
import json
import re
import shutil
from statistics import stdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, roc_auc_score
from toys import same, weights, write_table

import plaincap
import score
import train_sgmt
from engine.train import loop

SMALL = ["--width", 16, "--heads", 2, "--hidden", 32, "--device", "cpu", "--lr", 0.01, "--batch", 8]
FOLDS = ["--preset", "whole", "--epochs", 2, "--folds", 3, "--group", "site"]
KINDS = ["benign", "carcinoma", "lymphoma"]


def bag(kind, seed=0, strength=5.0, stain=0.0):
    features = np.random.default_rng(seed).normal(stain, size=(6, 8)).astype(np.float32)
    features[:, KINDS.index(kind)] += strength
    return features


def write_cohort(folder, kinds, count=48, text="It is {}.", **look):
    rows = [(f"s{i:02}", kinds[i % len(kinds)], f"site {i // 4}") for i in range(count)]
    write_table(folder / "captions.csv", [("id", "subtype", "site", "text"), *((*r, text.format(r[1])) for r in rows)])
    for i, (name, kind, _) in enumerate(rows):
        np.save(folder / f"{name}.npy", bag(kind, i, **look))
    return folder


def main(data, out, *more):
    return train_sgmt.main([str(part) for part in ("--data", data, "--out", out, *more)])


def read(out, name):
    return json.loads((out / name).read_text())


def split_of(out):
    with (out / "split.csv").open() as file:
        return {row["id"]: row["split"] for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), KINDS[:2], strength=0.5)


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("study") / "run"
    assert main(cohort, out, *SMALL, *FOLDS) == 0
    return out


def test_each_slide_is_tested_once_with_its_site_unseen_and_the_pooled_figures_are_scikit_learns(study):
    predictions = read(study, "predictions.json")
    assert [entry["image_id"] for entry in predictions] == [f"s{i:02}" for i in range(48)]
    for i, entry in enumerate(predictions):
        split = split_of(study / f"fold-{entry['fold']}")
        assert {split[f"s{other:02}"] for other in range(i - i % 4, i - i % 4 + 4)} == {"test"}

    scores = read(study, "scores.json")
    truth = KINDS[:2] * 24
    assert scores["clinical"]["head_accuracy"] == accuracy_score(truth, [entry["subtype"] for entry in predictions]) < 1
    auroc = roc_auc_score(truth, [entry["probabilities"]["carcinoma"] for entry in predictions])
    assert scores["clinical"]["auroc"] == pytest.approx(auroc, abs=1e-3)
    assert scores["clinical"]["resampled"] == 12
    by_fold = [read(study / f"fold-{k}", "scores.json")["slides"]["head_accuracy"] for k in (1, 2, 3)]
    assert scores["folds"]["head_accuracy"]["sd"] == stdev(by_fold)


def test_pooled_predictions_are_not_taken_for_training_slides(study, tmp_path, capsys):
    rows = [(f"s{i:02}", KINDS[i % 2], "train") for i in range(48)]
    write_table(tmp_path / "labels.csv", [("id", "subtype", "split"), *rows])
    assert score.main([str(study / "predictions.json"), str(tmp_path / "labels.csv")]) == 0
    assert "training split" not in capsys.readouterr().err


def test_a_slow_pass_over_held_out_slides_shows_the_time_left(cohort, tmp_path, monkeypatch, capsys):
    clock = itertools.count(step=31)
    monkeypatch.setattr("engine.console.time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert main(cohort, tmp_path / "run", *SMALL, "--preset", "whole", "--epochs", 1) == 0
    assert re.search(r"^evaluating \| \d+% \| .* slides/s \| .* left$", capsys.readouterr().err, re.MULTILINE)


def test_a_study_that_dies_in_its_second_fold_resumes_to_the_same_result(cohort, study, tmp_path, monkeypatch):
    out = tmp_path / "run"
    validate = loop._Loop.validate

    def dying(loop):
        if loop.run.folder.name == "fold-2" and loop.at.epoch == 2:
            raise SystemExit(9)
        validate(loop)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop._Loop, "validate", dying)
        main(cohort, out, *SMALL, *FOLDS)
    first = (out / "fold-1/model.pt").stat().st_mtime_ns
    assert main(cohort, out, *SMALL, *FOLDS) == 0
    assert (out / "fold-1/model.pt").stat().st_mtime_ns == first
    assert all(read(out, name) == read(study, name) for name in ("predictions.json", "scores.json"))


def test_a_folder_holds_one_study(cohort, study, tmp_path, capsys):
    assert main(cohort, study, *SMALL, *FOLDS[:4]) != 0
    assert main(cohort, study, *SMALL, *FOLDS, "--folds", 4) != 0
    assert main(cohort, study / "fold-1", *SMALL, *FOLDS) != 0
    moved = shutil.copytree(cohort, tmp_path / "moved")
    (moved / "captions.csv").write_text((cohort / "captions.csv").read_text().replace("site 1,", "site 2,"))
    assert main(moved, study, *SMALL, *FOLDS) != 0
    said = capsys.readouterr().err
    assert all(why in said for why in ("a cross-validation", "--folds 3, not 4", "without --folds", "other data"))


def test_seeds_share_a_split_only_with_a_split_seed(cohort, tmp_path):
    def split(name, *more):
        assert main(cohort, tmp_path / name, *SMALL, "--preset", "whole", "--epochs", 1, *more) == 0
        return split_of(tmp_path / name)

    assert split("a") == split("b", "--seed", 1, "--split-seed", 0) != split("c", "--seed", 1)


@pytest.fixture(scope="module", params=["whole", "fast"])
def first_model(request, tmp_path_factory):
    folder = write_cohort(tmp_path_factory.mktemp("first"), KINDS[:2])
    assert main(folder, folder / "run", *SMALL, "--preset", request.param, "--epochs", 8, "--feature-dropout", 0) == 0
    return folder / "run/model.pt"


def test_with_no_epochs_only_the_doubt_changes_and_the_new_site_is_then_familiar(first_model, tmp_path, capsys):
    data = write_cohort(tmp_path / "second", KINDS[:2], text="Plainly it is {}.", stain=1.5)
    assert main(data, tmp_path / "run", "--init", first_model, "--epochs", 0) == 0
    before, after = weights(first_model), weights(tmp_path / "run/model.pt")
    assert same(before | {"region_limits": torch.ones(1)}, after | {"region_limits": torch.ones(1)})

    def is_unfamiliar(path):
        return any("unlike" in text for text in plaincap.load(path).caption(bag("benign", 99, stain=1.5)).warnings)

    assert is_unfamiliar(first_model) and not is_unfamiliar(tmp_path / "run/model.pt")
    assert main(data, tmp_path / "run", "--init", first_model, "--epochs", 1) != 0
    assert "both a trained and a recalibrated" in capsys.readouterr().err


def test_fine_tuning_learns_a_new_subtype_and_new_words(first_model, tmp_path):
    data = write_cohort(tmp_path / "second", KINDS, count=60, text="Plainly {}.")
    assert main(data, tmp_path / "run", "--init", first_model, "--epochs", 12, "--lr", 0.02, "--batch", 8) == 0
    model = plaincap.load(tmp_path / "run/model.pt")
    assert [model.caption(bag(kind, 99)).caption for kind in KINDS] == [f"Plainly {kind}." for kind in KINDS]
    assert read(tmp_path / "run", "scores.json")["slides"]["diagnosis_accuracy"] == 1
