"""The papers' tables by one command, on toy data."""

import json
import re

import pytest
import toys
from scipy import stats

from bench import ablations
from nets.checkpoint import read_checkpoint


def test_an_interval_over_seeds_is_scipys():
    values = [0.31, 0.38, 0.33, 0.40]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert ablations.estimate(values) == f"{(low + high) / 2:.3f} ± {(high - low) / 2:.3f}"


def test_sgmts_rows_are_runs_of_their_own_and_a_rerun_trains_nothing(tmp_path, capsys):
    data = toys.write_bags(tmp_path / "data", rows=8)
    command = ["sgmt", str(data), "--out", str(tmp_path / "out"), "--seeds", "1", *toys.SGMT, "--train-patches", "2"]
    assert ablations.main(command) == 0
    table = capsys.readouterr().out

    records = {path.parts[-3]: json.loads(path.read_text()) for path in tmp_path.glob("out/*/seed-0/run.json")}
    settings = {name: (one["fixed"]["train_patches"], one["goal"]["votes"]) for name, one in records.items()}
    assert settings == {"train-1": (1, 3), "train-2": (2, 3), "train-4": (4, 3), "one-vote": (2, 1), "no-token": (2, 1)}
    assert not records["no-token"]["fixed"]["subtype_token"]
    scores = json.loads((tmp_path / "out/no-token/seed-0/scores.json").read_text())
    assert f"| Neither | {scores['BLEU_4']:.3f} |" in table and "0.488" in table and "ommonest" in table

    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*/*/*.pt")}
    assert ablations.main(command) == 0 and capsys.readouterr().out == table
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_ptsns_rows_are_scaled_and_one_that_fails_stops_no_other(toy_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ablations, "PAPER_BLOCKS", {(1000, 2000): (0.4, 1.3), (): (0.3, 1.2)})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    flags = ["--out", str(tmp_path), "--seeds", "1", *toys.PTSN, "--epochs", "1", "--scst-epochs", "0"]
    assert ablations.main(["ptsn", str(toy_data["ptsn"]), *flags]) == 1
    table = capsys.readouterr().out
    assert read_checkpoint(tmp_path / "prototypes-2-4/seed-0/model.pt")["config"]["prototypes"] == (2, 4)
    assert "| Word vectors of clip | failed |" in table and re.search(r"\| Random prototypes, a control \| \d", table)


def test_a_seed_of_ones_own_is_refused():
    with pytest.raises(SystemExit):
        ablations.main(["sgmt", "data", "--seed=4"])
