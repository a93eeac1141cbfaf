import csv
import json
import re

import numpy as np
import pytest

from metrics.baselines import commonest, commonest_by_subtype
from metrics.bleu import bleu, bleu_counts
from metrics.clinical import stated_scores
from metrics.diagnosis import learn_rule, stated
from metrics.scores import evaluate
from metrics.tokenizer import tokenize

TABLE = [
    ("Round glands are crowded. Necrosis is present. Tubular adenocarcinoma.", "Tubular adenocarcinoma"),
    ("Fronds are seen. Papillary adenocarcinoma.", "Papillary adenocarcinoma"),
    ("Cells lie in sheets. Adenocarcinoma.", "Adenocarcinoma"),
    ("Nuclei are long. Low-grade dysplasia.", "Low-grade dysplasia"),
    ("Nuclei are piled up. High-grade dysplasia.", "High-grade dysplasia"),
]


def table(shared, name):
    with open(shared / "data" / name / "captions.csv", encoding="utf-8") as file:
        return [(row["text"], row["subtype"]) for row in csv.DictReader(file)]


def gastric_splits(shared):
    """Ten random 7:1:2 splits, as training captions and subtypes, then test captions and subtypes."""
    rows = np.array(table(shared, "patchgastric"))
    for seed in range(10):
        shuffled = np.random.default_rng(seed).permutation(rows)
        yield *shuffled[:694].T.tolist(), *shuffled[793:].T.tolist()


def reverse_grade(text):
    return re.sub(r"(?i)\b(well|moderately|poorly)\b", lambda m: "well" if m[0].lower() == "poorly" else "poorly", text)


@pytest.mark.parametrize(
    "caption, subtype",
    [
        ("Round glands are crowded. Necrosis is present. Papillary adenocarcinoma.", "Papillary adenocarcinoma"),
        ("fronds are seen tubular adenocarcinoma", "Tubular adenocarcinoma"),
        ("Papillary fronds are seen. Adenocarcinoma", "Adenocarcinoma"),
        ("Nuclei are long. HIGH GRADE dysplasia", "High-grade dysplasia"),
        ("Low-grade dysplasia lies beside it. Tubular adenocarcinoma.", "Tubular adenocarcinoma"),
        ("Round glands are crowded. Necrosis is present.", None),
        ("Nuclei are long. Dysplasia.", None),
        ("", None),
    ],
)
def test_the_wording_decides_and_the_prose_does_not(caption, subtype):
    rule = learn_rule(*zip(*TABLE, strict=True))
    assert stated(json.loads(json.dumps(rule)), caption) == subtype


@pytest.mark.parametrize(
    "rows",
    [
        [(text, f"c{i}") for i, (text, _) in enumerate(TABLE)],
        [("Glands fuse. Adenocarcinoma.", "1"), ("Glands are even. Negative for adenocarcinoma.", "0")],
        [("腺管を形成する。高分化腺癌。", "高分化腺癌"), ("充実性に増殖する低分化腺癌。", "低分化腺癌")],
        [("Strong stain. HER2+.", "HER2+"), ("No stain. HER2-.", "HER2-")],
    ],
)
def test_coded_and_foreign_labels(rows):
    rule = learn_rule(*zip(*rows, strict=True))
    assert [stated(rule, text) for text, _ in rows] == [subtype for _, subtype in rows]


def test_colon_biopsies(shared):
    rows = table(shared, "colon_biopsies")
    rule = learn_rule(*zip(*rows, strict=True))
    for text, _ in set(rows):
        for _, subtype in set(rows):
            assert stated(rule, f"{text.split('. ')[0]}. {subtype}.") == subtype


def test_the_rule_is_right_on_gastric_references_and_ignores_row_order(shared):
    accuracies = []
    for captions, subtypes, references, truth in gastric_splits(shared):
        rule = learn_rule(captions, subtypes)
        assert rule == learn_rule(captions[::-1], subtypes[::-1])
        accuracies.append(slide_scores(rule, references, references, truth, None)["rule_accuracy_on_references"])
    assert np.mean(accuracies) > 0.95


def test_a_reversed_grade_keeps_its_bleu_and_loses_its_diagnosis(shared):
    captions, subtypes, references, truth = next(gastric_splits(shared))
    flipped = [reverse_grade(text) for text in references]
    ungraded = np.mean([a == b for a, b in zip(flipped, references, strict=True)])
    assert evaluate(flipped, [[text] for text in references]).corpus["BLEU_4"] > 0.85
    accuracy = slide_scores(learn_rule(captions, subtypes), flipped, references, truth, None)["diagnosis_accuracy"]
    assert accuracy <= ungraded + 0.02 < 0.25


def test_gastric_baselines_land_near_independent_measurements(shared):
    tokens, found = {text: tokenize(text) for text, _ in table(shared, "patchgastric")}, []
    for captions, subtypes, references, truth in gastric_splits(shared):
        for system in ([commonest(captions)] * len(truth), commonest_by_subtype(captions, subtypes, truth)):
            counts = bleu_counts([tokens[text] for text in system], [[tokens[text]] for text in references])
            found.append(bleu(counts.sum(axis=0))[3])
    assert np.reshape(found, (10, 2)).mean(axis=0) == pytest.approx([0.323, 0.651], abs=0.026)


def slide_scores(rule, captions, references, truth, head):
    return stated_scores(
        [stated(rule, text) for text in captions], [stated(rule, text) for text in references], truth, head
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_head_scores_equal_scikit_learn():
    oracle = pytest.importorskip("sklearn.metrics")
    texts, names = zip(*TABLE, strict=True)
    rng = np.random.default_rng(0)
    truth, head = rng.choice([*names[1:], "unseen"], 60).tolist(), rng.choice(names, 60).tolist()
    said = rng.choice([*names, "nothing"], 60)
    scores = slide_scores(learn_rule(texts, names), said.tolist(), truth, truth, head)
    assert json.loads(json.dumps(scores)) == scores
    assert scores["diagnosis_interval"][0] < scores["diagnosis_accuracy"] == oracle.accuracy_score(truth, said)
    assert scores["rule_accuracy_on_references"] == pytest.approx(1 - truth.count("unseen") / 60)
    assert scores["head_accuracy"] == oracle.accuracy_score(truth, head)
    assert scores["head_balanced_accuracy"] == pytest.approx(oracle.balanced_accuracy_score(truth, head))
    assert scores["head_caption_disagreement"] == np.mean(said != head)
    confusion = scores["confusion"]
    assert confusion["counts"] == oracle.confusion_matrix(truth, head, labels=confusion["labels"]).tolist()
