import json

import pytest

import score
from metrics.scores import evaluate

TEXTS = {"007": "A dog runs on the grass.", "b": "Two cats sleep on a bed.", "c": "A man rides a red bike."}
GUESSES = {"007": "a dog is running", "b": "cats sleep on a sofa", "c": "a man on a bike"}
SPLITS = {"007": "test", "b": "test", "c": "train"}


def expected(guesses):
    return evaluate(list(guesses.values()), [[TEXTS[key]] for key in guesses])


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Score {id: caption, or None for a failed input} against the table. Gives the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{key},x,{text},{SPLITS[key]}\n" for key, text in TEXTS.items())
    (tmp_path / "captions.csv").write_text("id,subtype,text,split\n" + rows)

    def call(guesses, *flags, references="captions.csv"):
        lines = [{"id": key, "status": "error" if c is None else "ok", "caption": c} for key, c in guesses.items()]
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return score.main(["p.jsonl", references, *flags]), *capsys.readouterr()

    return call


def test_json_holds_the_metrics_and_nothing_else(run):
    code, out, _ = run(dict(reversed(GUESSES.items())), "--json")
    assert code == 0 and json.loads(out) == expected(GUESSES).corpus


def test_a_test_split_against_the_whole_table_is_no_failure(run):
    guesses = {key: GUESSES[key] for key in ("007", "b")}
    code, out, err = run(guesses, "--json")
    assert code == 0 and json.loads(out) == expected(guesses).corpus
    assert "references with no prediction, left out: 1 (c)" in err and "scored 2 of the 3" in err


def test_training_items_are_pointed_out_and_split_leaves_them_out(run):
    assert "in the training split: 1 (c)" in run(GUESSES)[2]
    code, out, err = run(GUESSES, "--split", "test", "--json", "--per-item")
    assert code == 0 and list(json.loads(out)["items"]) == ["007", "b"] and "outside the test split" in err


@pytest.mark.parametrize("guesses, flags", [({"007": "a dog", "b": None}, []), ({"007": "a dog"}, ["--split", "test"])])
def test_a_failure_or_a_gap_in_the_split_counts_as_an_empty_caption(run, guesses, flags):
    code, out, err = run(guesses, "--json", *flags)
    assert (
        code == 1 and json.loads(out) == expected({"007": "a dog", "b": ""}).corpus and "empty captions: 1 (b)" in err
    )


def test_a_prediction_without_a_reference_is_named(run):
    code, out, err = run(GUESSES | {"7\x1b[2J": "a dog"}, "--json")
    assert code == 1 and json.loads(out) == expected(GUESSES).corpus
    assert "no reference, left out: 1 (7\\x1b[2J)" in err


@pytest.mark.parametrize(
    "guesses, flags, message",
    [
        ({"7": "a dog"}, [], "look like '7' and theirs like '007'"),
        (GUESSES, ["--split", "val"], "no item is marked as val"),
        ({"c": "a man"}, ["--split", "test"], "no id is among the test references"),
        ({"007": "a", "b": "b"}, ["--compare", "absent.json"], "absent.json"),
    ],
)
def test_a_wrong_call_gets_one_line(run, guesses, flags, message):
    code, out, err = run(guesses, *flags)
    assert (code, out) == (2, "") and message in err.splitlines()[-1] and "Traceback" not in err


def test_coco_photos_pair_by_number_or_file_name(run, tmp_path):
    images = [{"id": i, "file_name": f"{key}.jpg"} for i, key in enumerate(TEXTS)]
    annotations = [{"image_id": i, "caption": text} for i, text in enumerate(TEXTS.values())]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    guesses = dict(zip([0, "b.jpg", "2"], GUESSES.values(), strict=True))
    code, out, _ = run(guesses, "--json", references="coco.json")
    assert code == 0 and json.loads(out) == expected(GUESSES).corpus
    code, _, err = run(guesses | {"c.jpg": "another"}, references="coco.json")
    assert code == 2 and "second, different prediction" in err


def test_items_intervals_and_comparison(run, tmp_path):
    (tmp_path / "other.json").write_text(
        json.dumps([{"image_id": key, "caption": TEXTS[key]} for key in reversed(TEXTS)])
    )
    flags = "--per-item", "--intervals", "--compare", "other.json"
    result, scores = json.loads(run(GUESSES, "--json", *flags)[1]), expected(GUESSES)
    for name, value in scores.corpus.items():
        assert [item[name] for item in result["items"].values()] == scores.items[name].tolist()
        assert result["intervals"][name][0] <= value <= result["intervals"][name][1]
        assert result["comparison"][name]["difference"] == value - expected(TEXTS).corpus[name]
    lines = run(GUESSES, *flags)[1].splitlines()
    assert lines[0].split("\t") == ["id", *scores.corpus] and lines[1].startswith("007\t")
    assert lines[-3] == "CIDEr_D" and lines[-2].split()[1] == f"{scores.corpus['CIDEr_D']:.4f}"
    assert lines[-1].split()[:2] == ["other.json", "10.0000"]
    code, _, err = run({"b": "cats"}, *flags)
    assert code == 2 and "2 (007, c) are in only one" in err
