"""A run's calibration and reported figures, against what caption.py's path gives for the saved model."""

import csv
import json

import pytest
import torch
from toys import arguments, lines, weights, write_bags

import plaincap
import train_ptsn
import train_sgmt
from data.split import split_hash
from engine.train.loop import fit
from engine.train.photo_evaluate import describe
from metrics.cider import cider
from metrics.tokenizer import tokenize


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def ids_of(run, part):
    return [row["id"] for row in table(run / "split.csv") if row["split"] == part]


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    """Two validation slides are labelled wrongly, and a test slide has a word and a subtype of its own."""
    parts = ["train"] * 12 + ["val"] * 8 + ["test"] * 5 + ["val"] * 16
    folder = write_bags(tmp_path_factory.mktemp("bags"), parts, rows=30)
    text = (folder / "captions.csv").read_text()
    for name in ("s12", "s14"):
        text = text.replace(f"{name},benign,val,It is benign", f"{name},carcinoma,val,It is carcinoma")
    (folder / "captions.csv").write_text(text.replace("s23,carcinoma,test,It is carcinoma", "s23,odd,test,It is odd"))
    flags = ["--epochs", 10, "--lr", 0.02, "--caution", 2, "--seed", 3, "--keep", "last"]
    assert train_sgmt.main(arguments("sgmt", folder, folder / ".run", *flags)) == 0
    return folder


def test_the_model_learns_words_subtypes_and_scale_from_the_training_slides_alone(bags):
    saved = torch.load(bags / ".run/model.pt", weights_only=True)
    assert " odd" not in saved["vocabulary"]["words"] and saved["subtypes"] == ["benign", "carcinoma"]
    assert saved["weights"]["centre"].tolist() == pytest.approx([1.5] * 8, abs=0.3)
    assert saved["decoding"] == {"patches": 6, "votes": 3, "pool": 0, "beam": 1, "seed": 3}


def test_doubt_sets_aside_caution_validation_slides_for_each_wrong_one(bags):
    model = plaincap.load(bags / ".run/model.pt")
    results = model.caption_all(bags / f"features/{name}.npy" for name in ids_of(bags / ".run", "val"))
    confidences = sorted(result.confidence for result in results)
    assert weights(bags / ".run/model.pt", "doubt")["threshold"] == pytest.approx(confidences[2 * 2], abs=1e-4)
    assert lines((bags / ".run/log.jsonl").read_text())[-1]["val_subtype"] == pytest.approx(22 / 24)


def test_the_reported_figures_are_those_of_the_saved_model(bags):
    run = bags / ".run"
    results = list(plaincap.load(run / "model.pt").caption_all(bags / f"features/{n}.npy" for n in ids_of(run, "test")))
    scores = json.loads((run / "scores.json").read_text())
    assert scores["slides"]["head_accuracy"] == 4 / 5
    assert scores["doubt"]["ok_share"] == sum(result.status == "ok" for result in results) / 5
    assert scores["split_hash"] == split_hash({row["id"]: row["split"] for row in table(bags / "captions.csv")})
    assert [row["patches"] for row in scores["patch_limits"]] == [1, 2, 4, 8, 16, 32]
    assert len({row["subtype_probability"] for row in scores["patch_limits"]}) > 3


def test_ptsn_reports_each_stages_own_captions_and_validates_on_the_validation_photos(toy_data, tmp_path):
    run = tmp_path / "run"
    flags = ["--epochs", 6, "--lr", 0.02, "--scst-epochs", 1, "--scst-lr", 0.02, "--word-bonus", 1]
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], run, *flags)) == 0
    rows = table(toy_data["ptsn"] / "captions.csv")

    def cider_of(file, part):
        names = ids_of(run, part)
        results = plaincap.load(run / file).caption_all(toy_data["ptsn"] / "images" / name for name in names)
        references = [[tokenize(row["caption"]) for row in rows if row["image"] == name] for name in names]
        return cider([tokenize(result.caption) for result in results], references).mean()

    systems = json.loads((run / "scores.json").read_text())["systems"]
    assert systems["model"]["scores"]["CIDEr_D"] == pytest.approx(cider_of("model.pt", "test"))
    first_stage = systems["before self-critical training"]["scores"]["CIDEr_D"]
    assert first_stage == pytest.approx(cider_of("model-xe.pt", "test"))
    best = max(row["val_CIDEr_D"] for row in lines((run / "log.jsonl").read_text()))
    assert 0 < best == pytest.approx(cider_of("model.pt", "val"))


def test_ptsn_decodes_with_its_flags_and_tests_each_stages_weights(toy_data, tmp_path, monkeypatch):
    """Each stage ends by marking the weights, so that it shows whose they are."""
    calls = []

    def marking_fit(model, stage, run, log):
        log = fit(model, stage, run, log)
        model.decoder.head.weight.data[0] = {"cross-entropy": 1, "self-critical": 2}[stage.name]
        return log

    def watched_describe(model, vocab, read, photos, beam, world, bonus=0.0):
        calls.append((photos[0].split, beam, bonus, model.decoder.head.weight[0, 0].item()))
        return describe(model, vocab, read, photos, beam, world, bonus)

    monkeypatch.setattr(train_ptsn, "fit", marking_fit)
    monkeypatch.setattr(train_ptsn, "describe", watched_describe)
    flags = ["--epochs", 1, "--scst-epochs", 1, "--word-bonus", 0.7]
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], tmp_path / "run", *flags)) == 0
    assert [call[:3] for call in calls] == [("val", 3, 0.7)] * 3 + [("test", 3, 0.7)] * 2
    assert [mark for *_, mark in calls[-2:]] == [2, 1]
