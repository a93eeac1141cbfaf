"""The scripts on a table with its own names and spellings, and on the tables that a run writes."""

import json
import shutil

import pytest
from toys import arguments, lines, weights, write_bags, write_table

import caption
import plaincap
import score
import train_ptsn
import train_sgmt
from data.errors import InputError
from engine.train.slide_data import Cohort

WHOLE = ["--preset", "whole", "--device", "cpu"]


def train(data, out, *more):
    return train_sgmt.main([str(part) for part in ("--data", data, "--out", out, "--epochs", 1, *more)])


def edit(table, *pairs):
    text = table.read_text()
    for old, new in pairs:
        text = text.replace(old, new)
    table.write_text(text)


def test_columns_in_training_captioning_and_scoring(tmp_path, capsys):
    data = write_bags(tmp_path / "data", rows=8)
    edit(data / "captions.csv", ("id,subtype,split,text", "Block,Dx,split,Micro"))
    out = tmp_path / "run"
    flag = ["--columns", "id=Block,text=Micro,subtype=Dx"]
    assert train(data, out, *WHOLE, *flag) == 0
    assert json.loads((out / "run.json").read_text())["fixed"]["columns"]["text"] == "Micro"
    assert weights(out / "model.pt", "subtypes") == ["benign", "carcinoma"]
    assert train(data, out, *WHOLE, "--columns", "subtype=dx,text=Micro,id=Block") == 2
    assert "holds a run with --columns" in capsys.readouterr().err
    assert score.main([str(out / "predictions.json"), str(data), *flag, "--json"]) == 0
    assert {"head_accuracy", "BLEU_4"} <= json.loads(capsys.readouterr().out).keys()

    write_table(tmp_path / "cases.csv", [("Scan", "MRN"), ("s00", "P1"), ("s02", "P1")])
    paths = [str(data / f"features/{name}.npy") for name in ("s00", "s02")]
    given = [*paths, "--checkpoint", str(out / "model.pt"), "--format", "jsonl", "--columns", "id=Scan,case=MRN"]
    assert caption.main(given) == 2 and "--cases" in capsys.readouterr().err
    assert caption.main([*given, "--cases", str(tmp_path / "cases.csv")]) == 0
    assert [result["id"] for result in lines(capsys.readouterr().out)] == ["P1"]

    model = plaincap.load(out / "model.pt", "cpu")
    results = model.caption_all(paths, cases=tmp_path / "cases.csv", columns={"id": "Scan", "case": 2})
    assert [result.id for result in results] == ["P1"]
    with pytest.raises(InputError, match="columns: write it as"):
        model.caption(paths[0], columns={"slide": "Scan"})


def test_columns_of_photos(toy_data, tmp_path):
    data = shutil.copytree(toy_data["ptsn"], tmp_path / "data")
    edit(data / "captions.csv", ("caption", "alt"))
    flags = arguments("ptsn", data, tmp_path / "run", "--epochs", 0, "--scst-epochs", 0, "--beam", 1)
    assert train_ptsn.main(flags) == 2
    assert train_ptsn.main([*flags, "--columns", "text=alt"]) == 0


@pytest.mark.parametrize("flags", [WHOLE, ["--preset", "demo", "--device", "cpu", "--votes", 1]])
def test_init_takes_a_subtype_however_it_is_typed(flags, tmp_path, capsys):
    data = write_bags(tmp_path / "data", rows=8)
    assert train(data, tmp_path / "first", *flags) == 0
    init = [*flags, "--init", tmp_path / "first/model.pt"]
    assert train(data, tmp_path / "same", *init) == 0
    edit(data / "captions.csv", (",benign,", ",Benign.,"))
    assert train(data, tmp_path / "other", *init) == 0
    assert "'Benign.' as 'benign'" in capsys.readouterr().err
    assert weights(tmp_path / "other/model.pt", "subtypes") == ["benign", "carcinoma"]
    same, other = (json.loads((tmp_path / run / "scores.json").read_text()) for run in ("same", "other"))
    assert same["clinical"] == other["clinical"]


def test_findings_csv_gives_the_cases_and_cells_that_it_was_made_of(tmp_path, capsys):
    data = write_bags(tmp_path / "data", rows=8)
    rows = [(f"s{n:02}", f"case{n // 2}", "+ve" if n % 4 < 2 else "-ve", "A stain.", "Skin") for n in range(18)]
    rows.append(("s18", "", "", "Seen by Okafor.", "Skin"))  # nothing is kept of it
    write_table(data / "captions.csv", [("id", "accession", "subtype", "text", "organ"), *rows])
    assert train(data, tmp_path / "run", *WHOLE, "--given", "organ") == 0

    *began, emptied = (cohort := Cohort.find(data, named=["organ"])).rows
    again = Cohort.find(tmp_path / "run/findings.csv", files=data, named=["organ"])
    assert [(row.id, row.subtype, row.cells) for row in again.rows] == [(r.id, r.subtype, r.cells) for r in began]
    assert all(source == cohort.sources[name] and len(source.files) == 2 for name, source in again.sources.items())
    assert f"keep nothing of their original text, and are left out ({emptied.id})" in capsys.readouterr().err
