"""From a hospital's export to a model, end to end: what its captions say, and what its checkpoint holds."""

import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hospitals import ENGLISH, hospital, surname
from sklearn.linear_model import LogisticRegression
from toys import ROOT, write_table

import plaincap
import train_sgmt
from engine.infer.uncertainty import faults_of
from engine.migrate import stating
from engine.train.whole_decoder import probe_share
from metrics.diagnosis import learn_rule
from nets import probe
from nets.checkpoint import load_checkpoint
from nets.whole import Patches
from nets.whole_decoder import WholeConfig, WholeSGMT

SMALL = ["--width", 16, "--heads", 2, "--hidden", 32, "--device", "cpu", "--lr", 0.01, "--batch", 8]
KINDS = list(ENGLISH["kinds"])


def bag(subtype, seed=0):
    features = np.random.default_rng(seed).normal(size=(6, 8)).astype(np.float32)
    features[:, KINDS.index(subtype)] += 5
    return features


def write_export(folder, rows):
    write_table(folder / "captions.csv", [("id", "subtype", "text"), *((r.id, r.subtype, r.text) for r in rows)])
    for i, row in enumerate(rows):
        np.save(folder / f"{row.id}.npy", bag(row.subtype, i))
    return folder


def train(data, out, *more):
    assert train_sgmt.main([str(part) for part in ("--data", data, "--out", out, *SMALL, *more)]) == 0
    return out


def read(out, name):
    return json.loads((out / name).read_text())


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Half of the carcinomas are "solid" and half "papillary", which no feature shows."""
    rows = []
    for i, row in enumerate(hospital(ENGLISH, 150)):
        pattern = ("solid", "papillary")[i // 3 % 2]
        rows.append(replace(row, text=row.text.replace("invasive carcinoma", f"{pattern} carcinoma")))
    return write_export(tmp_path_factory.mktemp("export"), rows)


@pytest.fixture(scope="module")
def run(export, tmp_path_factory):
    return train(export, tmp_path_factory.mktemp("reports") / "run", "--preset", "whole", "--epochs", 6)


def test_captions_give_the_details_that_the_reports_bear_out_and_no_others(run):
    by_subtype = {entry["subtype"]: entry["caption"] for entry in read(run, "predictions.json") if entry["assessable"]}
    assert by_subtype["Polyp"].split("\n") == [
        "Microscopy: the crypts are long and keep their outline.",
        "No evidence of carcinoma.",
    ]
    assert by_subtype["Carcinoma"] == "Microscopy: fused glands invade a fibrous stroma."
    never = {check["statement"]: check["why_never"] for check in read(run, "scores.json")["checks"]}
    assert "does not predict" in never["Clinical history: bleeding."]


def test_no_name_or_record_number_is_in_the_checkpoint(run, export, tmp_path):
    full = train(export, tmp_path / "full", "--preset", "whole", "--epochs", 1, "--text", "full")
    for out in (run, full):
        saved = torch.load(out / "model.pt")
        held = repr([saved[part] for part in ("vocabulary", "rule", "config", "about", "catalogue")]).lower()
        assert "polyp" in held and not re.search(r"\b40[01]\d\d|2021\b", held)
        assert not any(surname(i).lower() in held for i in range(150))

    # Full reports are not vouched for.
    assert any(
        "not read off the slide" in text for text in plaincap.load(full / "model.pt").caption(bag("Polyp")).warnings
    )
    assert not plaincap.load(run / "model.pt").caption(bag("Polyp")).warnings


def test_doubt_is_calibrated_without_writing_whole_reports(tmp_path, monkeypatch):
    written = []
    write = WholeSGMT.write

    def counted(model, memory, diagnoses, beam=1, length=None):
        written.extend([length] * len(diagnoses))
        return write(model, memory, diagnoses, beam, length)

    monkeypatch.setattr(WholeSGMT, "write", counted)
    rows = [replace(row, text=row.text * 8) for row in hospital(ENGLISH, 30)]
    out = train(write_export(tmp_path, rows), tmp_path / "run", "--preset", "whole", "--epochs", 1, "--text", "full")
    assert written.count(None) == len(read(out, "predictions.json")) > 0


def test_the_run_shows_each_report_beside_its_findings_and_can_train_on_that_table(run, export, tmp_path):
    def table(path):
        with path.open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    kept = table(run / "findings.csv")
    assert {r["id"]: r["original"] for r in kept} == {r["id"]: r["text"] for r in table(export / "captions.csv")}
    again = train(run / "findings.csv", tmp_path / "again", "--files", export, "--preset", "whole", "--epochs", 1)
    assert [row["text"] for row in table(again / "findings.csv")] == [row["text"] for row in kept]


def test_the_nearest_training_slide_has_the_test_slides_subtype(run):
    assert read(run, "scores.json")["systems"]["nearest training slide"]["diagnosis_accuracy"] == 1


def test_another_preset_gives_long_reports_a_window(tmp_path):
    rows = [replace(row, text=f"{row.text} " * 5) for row in hospital(ENGLISH, 15)]
    out = train(write_export(tmp_path, rows), tmp_path / "run", "--preset", "fast", "--epochs", 1, "--votes", 1)
    saved = torch.load(out / "model.pt")
    assert saved["config"]["window"] > 0 and saved["plaincap_format"] == 2


def test_a_model_of_version_0_2_writes_a_diagnosis_in_its_own_words_whatever_the_patches_show():
    checkpoint = load_checkpoint(ROOT / "tests/format2/runs/whole-finished/model.pt")
    model = checkpoint.model
    torch.nn.init.normal_(model.decoder.head.weight)  # a decoder that says anything
    kept = [Patches(torch.randn(6, model.feature_width), torch.rand(6))]
    told = torch.tensor([0])
    tokens, _ = model.write(model.encode_patches(kept, told, torch.zeros(1, model.config.terms)), told, beam=2)
    assert model.usable[0, tokens[0]].all() and not model.usable[0].all()


def test_a_caption_is_made_to_state_its_subtype():
    rule = learn_rule(["Polyp.", "Carcinoma."], ["Polyp", "Carcinoma"])
    assert stating("Polyp", "A polyp. No carcinoma.", rule) == "A polyp. No carcinoma."
    assert stating("Polyp", "Carcinoma arising in a polyp.", rule) == "Polyp."
    assert stating("Polyp", "Long crypts.", rule) == stating("Polyp", "Long crypts.", None) == "Polyp. Long crypts."
    assert stating("Polyp", "A small polyp.", None) == "A small polyp."


def test_a_caption_that_loops_or_is_cut_off_is_never_ok(toy_runs, toy_data):
    assert faults_of("A b c.", [5, 6, 7, 2], length=4) == []
    for kind, given in (("sgmt", np.zeros((2, 32, 32, 3), np.uint8)), ("ptsn", np.zeros((32, 32, 3), np.uint8))):
        model = plaincap.load(toy_runs[kind] / "model.pt")
        word = next(
            i for i, word in enumerate(model.checkpoint.vocabulary["words"]) if i > 2 and word.strip().isalpha()
        )
        model.checkpoint.model.decoder.head.register_forward_hook(
            lambda _, inputs, logits, word=word: logits.index_fill(-1, torch.tensor(word), 99.0)
        )
        result = model.caption(np.random.default_rng(0).integers(256, size=given.shape, dtype=np.uint8))
        assert result.status == "uncertain"
        assert {"the caption repeats itself", "the caption was cut off at the length limit"} <= set(
            result.to_dict()["warnings"]
        )


def test_a_poor_reader_does_not_set_the_status(toy_runs):
    model = plaincap.load(toy_runs["sgmt"] / "model.pt")
    pixels = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    unrelated = learn_rule(["Zebra.", "Yak."], ["Zebra", "Yak"])
    for accuracy, contradicts in ((0.9, True), (0.5, False)):
        model.checkpoint.rule = unrelated | {"accuracy": accuracy}
        assert any("subtype head says" in text for text in model.caption(pixels).warnings) == contradicts


# The probe


def test_the_probe_is_scikit_learns_logistic_regression_where_it_does_not_whiten(monkeypatch):
    monkeypatch.setattr(probe, "SHRINKAGE", 1.0)
    torch.manual_seed(0)
    diagnoses = torch.arange(90) % 3
    means = 4 + torch.randn(90, 5) + torch.eye(5)[diagnoses]
    ours = probe.Probe(5, 3)
    ours.fit(means, diagnoses)

    centres = torch.stack([means[diagnoses == i].mean(0) for i in range(3)])
    scaled = (means / (means - centres[diagnoses]).square().mean().sqrt()).numpy()
    theirs = LogisticRegression(C=1 / (2 * probe.PENALTY * 90), tol=1e-8).fit(scaled, diagnoses)
    assert ours(means).softmax(1).numpy() == pytest.approx(theirs.predict_proba(scaled), abs=0.01)


def test_the_probe_has_no_opinion_after_slides_that_are_all_alike():
    """Their covariance is rounding error alone. With this seed, LAPACK may find no eigenvectors for it."""
    torch.manual_seed(22)
    means = torch.randn(1536).expand(7, -1)
    ours = probe.Probe(1536, 2)
    ours.fit(means, torch.tensor([0, 1, 0, 1, 0, 0, 1]))
    assert ours(means).softmax(1).numpy() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("informed", ["scorer", "probe"])
def test_validation_gives_the_say_to_whichever_knows_the_diagnosis(informed):
    torch.manual_seed(0)
    model = WholeSGMT(WholeConfig(9, 0, "none", 3, width=8, heads=2, hidden=8, layers=1, diagnoses=3, probe=True))
    model.probe.weight.copy_(torch.eye(3))
    diagnoses = torch.arange(300) % 3
    knows = torch.eye(3)[diagnoses] + 0.5 * torch.randn(300, 3)
    guesses = 5 * torch.randn(300, 3)
    logits, means = (knows, guesses) if informed == "scorer" else (guesses, knows)
    model.probe.share.fill_(probe_share(logits, model.probe(means), diagnoses))
    torch.testing.assert_close(model.diagnose(logits, means), knows)


@pytest.mark.parametrize(("small", "share"), [(False, 0), (True, 0.5)])
def test_a_probe_that_is_better_only_by_chance_gets_no_say_or_half_in_small_bags(small, share):
    model = WholeSGMT(WholeConfig(9, 0, "none", 2, width=8, heads=2, hidden=8, layers=1, diagnoses=2, probe=True))
    model.probe.weight.copy_(torch.eye(2))
    logits = torch.tensor([[2.0, 0.0]] * 16 + [[0.0, 2.0]] * 4)
    means = logits + torch.tensor([[0.6, 0.0], [-0.5, 0.0]] * 10)
    model.probe.share.fill_(probe_share(logits, model.probe(means), torch.zeros(20, dtype=torch.long), small))
    assert model.probe.share == share
