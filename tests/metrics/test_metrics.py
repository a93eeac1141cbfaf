import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import ROOT, scoreboard

from engine.scoring import format_scoreboard
from metrics import scores as scores_module
from metrics.baselines import commonest, commonest_by_subtype, habits
from metrics.bleu import bleu, bleu_counts
from metrics.cider import cider
from metrics.meteor import EXACT_STEM
from metrics.rouge import rouge_l
from metrics.scores import compare, evaluate, intervals, mean_interval

NAMES = ["BLEU_1", "BLEU_2", "BLEU_3", "BLEU_4", "METEOR", "ROUGE_L", "CIDEr_D"]
sentence = st.lists(st.sampled_from(["a", "b", "c", "d", "1\xa01/2"]), max_size=9).map(" ".join)


def golden(shared, name):
    pytest.importorskip("pycocoevalcap")
    return json.loads((shared / f"golden/{name}.json").read_bytes())


def drawn(count, seed, keep):
    """Candidates that share each word with their reference with probability `keep`."""
    rng = np.random.default_rng(seed)
    words = np.array([a + b for a in "bcdfg" for b in "aeiou"])
    references = np.random.default_rng(0).choice(words, (count, 8))
    candidates = np.where(rng.random(references.shape) < keep, references, "zz")
    return [" ".join(row) for row in candidates], [[" ".join(row)] for row in references]


@pytest.mark.parametrize("name", ["coco_human", "coco_system", "gastric"])
def test_golden_corpus_and_item_scores(shared, name):
    data = golden(shared, name)
    scores = evaluate([item["candidate"] for item in data["items"]], [item["references"] for item in data["items"]])
    assert list(scores.corpus) == NAMES and scores.notices == []
    for metric in NAMES:
        assert scores.corpus[metric] == pytest.approx(data["corpus"][metric], abs=1e-9)
        assert scores.items[metric] == pytest.approx([item["scores"][metric] for item in data["items"]], abs=1e-9)


def test_golden_edge_cases(shared):
    for case in golden(shared, "edge_cases")["items"]:
        if None in case["corpus"].values():
            with pytest.raises(ValueError, match="no reference holds a word"):
                evaluate(case["candidates"], case["references"])
            continue
        scores = evaluate(case["candidates"], case["references"])
        for metric in NAMES:
            assert scores.corpus[metric] == pytest.approx(case["corpus"][metric], abs=1e-9), case["name"]
            assert scores.items[metric] == pytest.approx(case["per_item"][metric], abs=1e-9), case["name"]
        assert any("one item" in line for line in scores.notices) == (len(case["candidates"]) == 1)


@given(st.lists(st.tuples(sentence, st.lists(sentence, min_size=1, max_size=3)), max_size=5))
def test_random_corpora_against_pycocoevalcap(items):
    pytest.importorskip("pycocoevalcap")
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    candidates, references = zip(("a b", ["a c"]), *items, strict=True)
    oracle = dict(enumerate(references)), {i: [text] for i, text in enumerate(candidates)}
    corpus, each = Bleu(4).compute_score(*oracle, verbose=0)
    counts = bleu_counts(candidates, references)
    assert bleu(counts.sum(axis=0)) == pytest.approx(corpus, abs=1e-9)
    assert bleu(counts) == pytest.approx(np.transpose(each), abs=1e-9)
    assert rouge_l(candidates, references) == pytest.approx(Rouge().compute_score(*oracle)[1], abs=1e-9)
    assert cider(candidates, references) == pytest.approx(Cider().compute_score(*oracle)[1], abs=1e-9)


def test_cider_of_a_part_with_the_whole_set_as_documents():
    candidates, references = drawn(12, 1, 0.7)
    assert cider(candidates[:1], references[:1], references) == pytest.approx(cider(candidates, references)[:1])


@pytest.mark.parametrize("arguments", [([], []), (["a"], [["a"], ["b"]]), (["a"], [[]]), (["a"], ["a dog"])])
def test_misshapen_input_is_refused(arguments):
    with pytest.raises(ValueError, match="reference"):
        evaluate(*arguments)


def test_the_reduced_meteor_has_another_name_and_says_so(monkeypatch):
    monkeypatch.setattr(scores_module, "installed_language", lambda: EXACT_STEM)
    scores = evaluate(*drawn(3, 0, 0.5))
    assert "METEOR_exact_stem" in scores.corpus and "METEOR" not in scores.corpus
    assert len(scores.notices) == 1 and "pip install" in scores.notices[0]


def test_importing_loads_no_table_and_no_large_library():
    code = (
        "import sys, score, metrics.baselines, metrics.reward, metrics.meteor as m;"
        "print(m.installed_language.cache_info().currsize, {'torch', 'nltk'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split() == [
        b"0",
        b"set()",
    ]


def test_intervals_equal_rescoring_the_resampled_text(monkeypatch):
    monkeypatch.setattr(scores_module, "RESAMPLES", 20)
    candidates, references = drawn(15, 1, 0.7)
    rng = np.random.default_rng(5)
    draws = [rng.integers(15, size=15) for _ in range(20)]
    again = [evaluate([candidates[i] for i in draw], [references[i] for i in draw]).corpus for draw in draws]
    for metric, span in intervals(evaluate(candidates, references), seed=5).items():
        if metric != "CIDEr_D":  # whose word weights are those of the whole set
            assert span == pytest.approx(np.percentile([corpus[metric] for corpus in again], [2.5, 97.5]))


def test_the_interval_of_a_mean_is_near_the_normal_one():
    values = np.random.default_rng(0).normal(3, 2, 400)
    error = 1.96 * values.std() / 20
    assert mean_interval(values) == pytest.approx((values.mean() - error, values.mean() + error), abs=0.15 * error)
    assert mean_interval([True, True]) == (1, 1)


def test_pairing_finds_a_small_steady_gain_that_separate_intervals_miss():
    candidates, references = drawn(60, 1, 0.6)
    better = [texts[0] if i < 6 else text for i, (text, texts) in enumerate(zip(candidates, references, strict=True))]
    a, b = evaluate(better, references), evaluate(candidates, references)
    assert intervals(a)["ROUGE_L"][0] < intervals(b)["ROUGE_L"][1]
    gain, loss = compare(a, b)["ROUGE_L"], compare(b, a)["ROUGE_L"]
    assert 0 < gain["interval"][0] < gain["difference"] < gain["interval"][1] and gain["p"] < 0.05
    assert (loss["difference"], loss["p"]) == (-gain["difference"], gain["p"])
    assert all(same == {"difference": 0, "interval": (0, 0), "p": 1} for same in compare(a, a).values())
    with pytest.raises(ValueError, match="same items"):
        compare(a, evaluate(candidates[:5], references[:5]))


@given(st.permutations(["A dog.", "a dog", "a  dog!", "A cat.", "A cat.", "A pig.", "a pig", "A pig."]))
def test_commonest_counts_tokens_whatever_the_order(captions):
    assert commonest(captions) == "A dog."


def test_commonest_by_subtype_falls_back_on_the_whole_table():
    assert commonest_by_subtype(["x", "x", "y"], ["A", "A", "B"], ["B", "new", "A"]) == ["y", "x", "x"]


def test_habits():
    found = habits(["A dog.", "a dog", "a cat with a", ""], ["A DOG!"])
    assert found == {"distinct_captions": 3, "copied_from_training": 0.5, "hanging_endings": 0.25}


def test_scoreboard_survives_json_and_prints_as_a_table():
    candidates, references = drawn(10, 1, 0.8)
    board = scoreboard({"model": candidates, "constant": [candidates[0]] * 10}, references, candidates[:1])
    assert json.loads(json.dumps(board)) == board
    assert board["model"]["scores"] == evaluate(candidates, references).corpus
    assert (board["constant"]["distinct_captions"], board["constant"]["copied_from_training"]) == (1, 1)
    assert "diagnosis" not in format_scoreboard(board)
    board["model"]["diagnosis_accuracy"] = 0.5
    header, model, constant = format_scoreboard(board).splitlines()
    assert header.endswith("diagnosis") and model.endswith("50.0%") and constant.endswith("-")
    assert len(header) == len(model) == len(constant)
