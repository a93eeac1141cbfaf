"""A study's defaults: no patient's text is in the model, and no score is flattered."""

import csv
import json
import shutil
import unicodedata
from collections import defaultdict

import numpy as np
import pytest
from toys import arguments, weights, write_bags, write_table

import plaincap
import score
import train_ptsn
import train_sgmt

MAIN = {"sgmt": train_sgmt.main, "ptsn": train_ptsn.main}
QUICK = {"sgmt": ["--epochs", 1], "ptsn": ["--epochs", 1, "--scst-epochs", 0, "--frozen", "--prototypes", "none"]}
NAMES = [first + last for first in ("Ombr", "Tess", "Vold", "Yarr", "Zell") for last in ("ack", "ing", "ows", "ury")]
FINDINGS = [("Polyp", "Long crypts."), ("Adenoma", "Crowded nuclei.")]


def train(kind, data, *more):
    return MAIN[kind](arguments(kind, data, data.parent / "run", *QUICK[kind], *more))


def cohort(folder, header, rows):
    """A table, and a bag of its own for each row."""
    write_table(folder / "captions.csv", [header, *rows])
    for seed, row in enumerate(rows):
        np.save(folder / f"{row[0]}.npy", np.random.default_rng(seed).normal(size=(4, 8)))
    return folder


def photos(toy_data, folder, header, cells):
    """The drawn scenes, under another table."""
    shutil.copytree(toy_data["ptsn"], folder)
    write_table(folder / "captions.csv", [("image", *header), *((f"scene-{i:04}.png", *cells(i)) for i in range(36))])
    return folder


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def is_undivided(run, patient_of):
    parts = defaultdict(set)
    for row in table(run / "split.csv"):
        parts[patient_of(row["id"])].add(row["split"])
    return all(len(own) == 1 for own in parts.values()) and len(set().union(*parts.values())) == 3


# Patients' text


@pytest.mark.parametrize("preset", ["paper", "fast", "demo", "whole"])
def test_no_name_or_number_reaches_the_model_and_the_references_keep_theirs(tmp_path, preset):
    rows = []
    for i, name in enumerate(NAMES):
        subtype, finding = FINDINGS[i % 2]
        rows.append((f"s{i}", subtype, f"{finding} Sent for {name}, born 03.04.{1940 + i}, by H. Abara."))
    assert train("sgmt", cohort(tmp_path / "data", ("id", "subtype", "text"), rows), "--preset", preset) == 0
    stored = (tmp_path / "run/model.pt").read_bytes().lower()
    assert b"crypts" in stored and not any(word.lower().encode() in stored for word in [*NAMES, "Abara", "born"])
    if preset != "whole":
        tested = [row for row in table(tmp_path / "run/findings.csv") if row["split"] != "train"]
        assert tested and all(row["text"] == row["original"] for row in tested)


def test_the_baselines_keep_the_sentences_that_the_model_may_not_learn(tmp_path):
    rows = [(f"s{i}", "Polyp", "Long crypts. Seen in 2019 by us.") for i in range(12)]
    assert train("sgmt", cohort(tmp_path / "data", ("id", "subtype", "text"), rows)) == 0
    systems = read(tmp_path / "run/scores.json")["systems"]
    assert [name for name, system in systems.items() if system["exact"] < 1] == ["model"]


def test_min_patients_1_learns_every_word_and_a_text_with_nothing_left_teaches_its_subtype(tmp_path):
    rows = [(f"s{i}", FINDINGS[i % 2][0], f"Crypts of {name} in 2019.") for i, name in enumerate(NAMES)]
    data = cohort(tmp_path / "data", ("id", "subtype", "text"), rows)
    assert train("sgmt", data) == 0
    assert set(weights(tmp_path / "run/model.pt", "vocabulary")["words"][3:]) == {" Polyp", " Adenoma", "."}
    assert train("sgmt", data, "--min-patients", 1, "--out", tmp_path / "exact") == 0
    assert len(weights(tmp_path / "exact/model.pt", "vocabulary")["words"]) == 3 + 14 + 5


@pytest.mark.parametrize("case", ["K1", ""], ids=["one case", "no case"])
def test_rows_with_a_blank_patient_do_not_make_a_name_common(tmp_path, case):
    rows = [(f"s{i}", f"P{i}", f"C{i}", "train" if i > 3 else "val", "Long crypts.") for i in range(44)]
    rows += [(f"k{i}", "", case, "train", "Long crypts. " * i + "Ombrack.") for i in range(1, 7)]
    data = cohort(tmp_path / "data", ("id", "patient", "accession", "split", "text"), rows)
    assert train("sgmt", data, "--preset", "whole") == 0
    assert b"Ombrack" not in (tmp_path / "run/model.pt").read_bytes()


@pytest.mark.parametrize(("column", "is_private"), [("patient_id", True), ("subject", False)])
def test_photos_of_patients_lose_their_names_too(toy_data, tmp_path, column, is_private):
    data = photos(
        toy_data, tmp_path / "data", (column, "caption"), lambda i: (i // 2, f"A rash. It is {NAMES[i // 2]}.")
    )
    assert train("ptsn", data) == 0
    assert train("ptsn", data, "--epochs", 2, "--scst-epochs", 1) == 0
    stored = (tmp_path / "run/model.pt").read_bytes()
    assert b"rash" in stored and any(name.lower().encode() in stored for name in NAMES) != is_private
    assert is_undivided(tmp_path / "run", lambda name: int(name[6:10]) // 2) == is_private


def test_the_papers_data_loses_few_sentences(shared):
    from data.patients import SharedWords
    from data.statements import statements_in as sentences
    from data.tables.table import read_slide_table

    rows = read_slide_table(shared / "data/patchgastric/captions.csv", print)
    words = SharedWords(rows, 5)
    kept = [words.sentences_of(row.text) for row in rows]
    share = sum(len(sentences(text)) for text in kept if text) / sum(len(sentences(row.text)) for row in rows)
    assert 0.90 < share < 0.92 and 0 < kept.count("") < 40


# One patient, one part


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("link", ["barcode", "bytes", "report"])
def test_what_shows_one_patient_keeps_their_slides_in_one_part(tmp_path, link, folds):
    rows = []
    for i in range(48):
        patient = i // 3
        name = f"tcga-Q1-{patient:04}-01A-0{i % 3}-TS1" if link == "barcode" else f"s{i}"
        report = f"{NAMES[patient]}. " + "The margins are free. " * 15 if link == "report" else ""
        rows.append((name, FINDINGS[patient % 2][0], report + FINDINGS[patient % 2][1]))
    data = cohort(tmp_path / "data", ("id", "subtype", "text"), rows)
    for i in range(48 if link == "bytes" else 0):
        np.save(data / f"s{i}.npy", np.random.default_rng(i // 3).normal(size=(4, 8)))
    assert train("sgmt", data, *(["--folds", 2] if folds else [])) == 0
    patient_of = {row[0]: i // 3 for i, row in enumerate(rows)}
    assert is_undivided(tmp_path / ("run/fold-2" if folds else "run"), patient_of.get)


def test_a_long_template_does_not_join_named_patients(tmp_path):
    rows = [(f"s{i}", f"P{i}", "The margins are free. " * 15) for i in range(12)]
    assert train("sgmt", cohort(tmp_path / "data", ("id", "patient", "text"), rows)) == 0
    assert is_undivided(tmp_path / "run", str)


@pytest.mark.parametrize("named_by", ["patient", "barcode", "photos"])
def test_a_given_split_that_divides_a_patient_is_refused_with_both_remedies(toy_data, tmp_path, capsys, named_by):
    def cells(i):
        return "" if named_by == "barcode" else f"P{i // 2}", "train" if i < 7 else "val", "Long crypts."

    header = ("patient", "split", "text")
    if named_by == "photos":
        assert train("ptsn", photos(toy_data, tmp_path / "data", header, cells)) == 2
    else:
        rows = [(f"TCGA-Q1-{i // 2:04}-DX{i}", *cells(i)) for i in range(12)]
        assert train("sgmt", cohort(tmp_path / "data", ("id", *header), rows)) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert ("TCGA-Q1-0003" if named_by == "barcode" else "P3") in error
    assert "remove the split column" in error and "patient column" in error


@pytest.mark.parametrize("kind", MAIN)
def test_a_given_splits_copies_are_counted_in_the_report(toy_data, tmp_path, capsys, kind):
    if kind == "sgmt":
        data = write_bags(tmp_path / "data", rows=5)
        pair = data / "features/s17.npy", data / "features/s03.npy"
    else:
        data = shutil.copytree(toy_data[kind], tmp_path / "data")
        pair = data / "images/scene-0012.png", data / "images/scene-0005.png"
    shutil.copy(pair[1], pair[0])
    assert train(kind, data) == 0
    names = [path.stem if kind == "sgmt" else path.name for path in pair]
    assert read(tmp_path / "run/scores.json")["copies"] == dict([names])
    for text in capsys.readouterr().err, (tmp_path / "run/report.html").read_text():
        assert "1 test items have a copy" in text and " and ".join(names) in text


# Failures


@pytest.mark.parametrize("flags", [[], ["--preset", "whole"], ["--folds", 2]], ids=["votes", "whole", "folds"])
def test_an_unreadable_test_slide_counts_as_wrong_in_the_run_and_in_score_py(tmp_path, capsys, flags):
    data = write_bags(tmp_path / "data", rows=8)
    sound = (data / "features/s17.npy").read_bytes()
    (data / "features/s17.npy").write_bytes(sound[:50])
    flags = [*flags, "--epochs", 15, "--lr", 0.02]
    assert train("sgmt", data, *flags) == 0
    scores = read(tmp_path / "run/scores.json")
    items = 20 if "--folds" in flags else 4
    assert scores["test_items"] == items and scores["unscored"] == ["s17"]
    assert scores["clinical"]["head_accuracy"] == scores["slides"]["diagnosis_accuracy"] == pytest.approx(1 - 1 / items)

    capsys.readouterr()
    assert score.main([str(tmp_path / "run/predictions.json"), str(data), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["BLEU_1"] == scores["BLEU_1"] < 1

    (data / "features/s17.npy").write_bytes(sound)
    assert train("sgmt", data, *flags) == 0
    assert read(tmp_path / "run/scores.json")["clinical"]["head_accuracy"] == 1


def test_a_run_whose_only_test_slide_is_unreadable_scores_nothing(tmp_path):
    data = write_bags(tmp_path / "data", ["train"] * 6 + ["val"] * 2 + ["test"], rows=8)
    (data / "features/s08.npy").write_bytes(b"")
    assert train("sgmt", data) == 0
    scores = read(tmp_path / "run/scores.json")
    assert (scores["test_items"], scores["ROUGE_L"], scores["clinical"]["head_accuracy"]) == (1, 0, 0)


@pytest.mark.parametrize(("kind", "frozen"), [("ptsn", []), ("sgmt", ["--freeze", "backbone"])])
def test_an_unreadable_test_picture_counts_as_wrong(toy_data, toy_runs, tmp_path, kind, frozen):
    data = shutil.copytree(toy_data[kind], tmp_path / "data")
    name = read(toy_runs[kind] / "predictions.json")[0]["image_id"]
    for path in [data / "images" / name] if kind == "ptsn" else (data / name).iterdir():
        path.write_bytes(b"")
    assert train(kind, data, *frozen) == 0
    predictions = read(tmp_path / "run/predictions.json")
    assert len(predictions) == len(read(toy_runs[kind] / "predictions.json"))
    assert (predictions[0]["image_id"], predictions[0]["caption"], predictions[0]["status"]) == (name, "", "error")


# Accents

FRENCH = [
    "Lésion bénigne à côté du côlon.",
    "Épithélium très épais et irrégulier.",
    "Nécrose étendue déjà décrite ici.",
]


@pytest.mark.parametrize("decomposed", ["predictions", "references"])
def test_decomposed_accents_score_as_composed_ones(tmp_path, capsys, decomposed):
    texts = dict.fromkeys(["predictions", "references"], FRENCH)
    texts[decomposed] = [unicodedata.normalize("NFD", text) for text in FRENCH]
    results = [{"image_id": f"s{i}", "caption": text} for i, text in enumerate(texts["predictions"])]
    (tmp_path / "results.json").write_text(json.dumps(results))
    write_table(
        tmp_path / "true.csv", [("id", "text"), *((f"s{i}", text) for i, text in enumerate(texts["references"]))]
    )
    assert score.main([str(tmp_path / "results.json"), str(tmp_path / "true.csv"), "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out) == plaincap.evaluate(*texts.values()) == plaincap.evaluate(FRENCH, FRENCH)
    )


def test_a_photo_model_learns_one_spelling_of_an_accented_word(toy_data, tmp_path):
    data = photos(
        toy_data,
        tmp_path / "data",
        ["caption"],
        lambda i: [unicodedata.normalize("NFD" if i % 2 else "NFC", "Un carré")],
    )
    assert train("ptsn", data) == 0
    assert set(weights(tmp_path / "run/model.pt", "vocabulary")["words"][3:]) == {"un", "carré"}
