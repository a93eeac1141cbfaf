import doctest
import json

import numpy as np
import pytest

from bench.coverage import PATIENTS, Design, coverage
from metrics import clinical
from metrics.clinical import FAILED, Prediction, auroc, clinical_scores, compare_accuracy
from metrics.scores import Student, compare, evaluate, intervals, mean_interval, wilson


def called(subtypes):
    return [Prediction(subtype) for subtype in subtypes]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(8))
def test_figures_equal_scikit_learn(seed):
    oracle = pytest.importorskip("sklearn.metrics")
    from sklearn.calibration import calibration_curve

    # Even seeds have a true subtype that the model lacks, and one that no slide has. Probabilities often tie.
    rng = np.random.default_rng(seed)
    known = list("abcde"[: rng.integers(3, 6)])
    truth = rng.choice(known if seed % 2 else [*known[1:], "z"], 60)
    votes = rng.integers(1, 5, (60, len(known))) + 2 * (truth[:, None] == np.array(known))
    probabilities = votes / votes.sum(axis=1, keepdims=True)
    head = np.array(known)[probabilities.argmax(axis=1)]
    ok = rng.random(60) < 0.6
    statuses = np.where(ok, "ok", "uncertain")
    predictions = [Prediction(head[i], dict(zip(known, probabilities[i], strict=True)), statuses[i]) for i in range(60)]
    scores = clinical_scores(truth, predictions, groups=rng.integers(20, size=60))

    columns = dict(zip(known, probabilities.T, strict=True)) | {"z": np.zeros(60)}
    areas = [oracle.roc_auc_score(truth == name, columns[name]) for name in set(truth)]
    assert scores["auroc"] == pytest.approx(np.mean(areas))
    assert scores["head_accuracy"] == pytest.approx(oracle.accuracy_score(truth, head))
    assert scores["head_balanced_accuracy"] == pytest.approx(oracle.balanced_accuracy_score(truth, head))
    assert scores["ok_share"] == ok.mean()
    assert scores["ok_accuracy"] == pytest.approx(oracle.accuracy_score(truth[ok], head[ok]))
    assert scores["confusion"]["counts"] == oracle.confusion_matrix(truth, head).tolist()
    for name, figures in scores["classes"].items():
        sensitivity = oracle.recall_score(truth == name, head == name) if name in truth else None
        assert figures["sensitivity"] == pytest.approx(sensitivity)
        assert figures["specificity"] == pytest.approx(oracle.recall_score(truth != name, head != name))
        ppv = oracle.precision_score(truth == name, head == name) if name in head else None
        assert figures["ppv"] == pytest.approx(ppv)
        assert figures["f1"] == pytest.approx(oracle.f1_score(truth == name, head == name))
        assert figures["f1_interval"][0] <= figures["f1"] <= figures["f1_interval"][1]
        if name not in truth:
            assert figures["auroc"] is None and figures["ok_share"] is None
            continue
        assert figures["auroc"] == pytest.approx(oracle.roc_auc_score(truth == name, columns[name]))
        assert figures["ok_share"] == pytest.approx(ok[truth == name].mean())
        false_rates, true_rates, _ = oracle.roc_curve(truth == name, columns[name], drop_intermediate=False)
        assert np.allclose(clinical.roc_curve(name, truth, predictions), np.c_[false_rates, true_rates])

    confidence = probabilities.max(axis=1)
    accuracies, confidences = calibration_curve(head == truth, confidence, n_bins=10)
    _, sizes = np.unique(np.digitize(confidence, np.linspace(0, 1, 11), right=True), return_counts=True)
    assert scores["calibration_error"] == pytest.approx(np.average(abs(accuracies - confidences), weights=sizes))

    assert all(low <= scores[name] <= high for name, (low, high) in scores["intervals"].items())
    assert ("'z'" in " ".join(scores["notices"])) == (seed % 2 == 0)
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


def test_auroc_of_a_draw_equals_scikit_learn_with_weights():
    oracle = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    scores = rng.integers(6, size=40)
    positive = rng.random(40) < 0.4
    times = rng.integers(4, size=(5, 40))
    expected = [oracle.roc_auc_score(positive, scores, sample_weight=row) for row in times]
    assert auroc(scores, positive).formula(times) == pytest.approx(expected)


@pytest.mark.parametrize("failure", [Prediction(None), Prediction("a", {"a": 1.0}, "error")])
def test_a_failure_is_as_bad_as_the_worst_mistake(failure):
    others = [Prediction(name, {name: 0.8, other: 0.2}, "ok") for name, other in ("ab", "ba", "ba")]
    scores = clinical_scores(list("aabb"), [failure, *others])
    mistaken = clinical_scores(list("aabb"), [Prediction("b", {"b": 1.0}, "uncertain"), *others])
    for key in ("head_accuracy", "head_balanced_accuracy", "auroc", "ok_share", "ok_accuracy", "classes"):
        assert scores[key] == mistaken[key]
    assert scores["confusion"] == {"labels": [FAILED, "a", "b"], "counts": [[0, 0, 0], [1, 1, 0], [0, 0, 2]]}
    assert scores["failed"] == 1 and scores["calibration_error"] == pytest.approx(0.2)


@pytest.mark.filterwarnings("error")
def test_what_is_undefined_is_none():
    alone = clinical_scores(["a"], [Prediction("a", {"a": 0.6, "b": 0.4}, "uncertain")])
    assert alone["auroc"] is alone["ok_accuracy"] is alone["classes"]["a"]["specificity"] is None
    assert alone["ok_share"] == 0 and "one subtype" in alone["notices"][0]
    failed = clinical_scores(["a", "b"], called([None, None]), groups=["site", "site"])
    assert failed["head_accuracy"] == 0 and failed["ok_share"] is failed["calibration_error"] is None
    assert failed["resampled"] == 2 and "one group" in failed["notices"][-1]
    assert "NaN" not in json.dumps([alone, failed])
    assert doctest.testmod(clinical) == (0, 3)


@pytest.mark.parametrize(
    "truth, predictions, groups, message",
    [
        ([], [], None, "0 predictions"),
        (["a", "b"], called("a"), None, "1 predictions against 2"),
        ([None], called("a"), None, r"truth\[0\]"),
        (["a"], ["a"], None, "give a Prediction"),
        (["a"], [Prediction("a", {"a": float("nan")})], None, "from 0 to 1"),
        (["a"], [Prediction("a", [0.5, 0.5])], None, "from 0 to 1"),
        (["a"], called("a"), ["P", "Q"], "one entry for each of the 1 items"),
    ],
)
def test_bad_input_is_refused(truth, predictions, groups, message):
    with pytest.raises(ValueError, match=message):
        clinical_scores(truth, predictions, groups=groups)


def test_student_and_wilson_equal_scipy():
    stats = pytest.importorskip("scipy.stats")
    for groups in (2, 3.5, 10, 5000):
        assert Student(groups).critical == pytest.approx(stats.t.ppf(0.975, groups - 1), rel=1e-3)
    assert Student(12.5).p_value(-0.2, 0.1) == pytest.approx(2 * stats.t.sf(2, 11.5), rel=1e-3)
    for right in (0, 31, 40):
        expected = stats.binomtest(right, 40).proportion_ci(method="wilson")
        assert wilson(right / 40, 40, stats.norm.ppf(0.975)) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("a_alone, b_alone", [(0, 0), (4, 0), (6, 0), (15, 5), (10, 14)])
def test_a_comparison_of_single_slides_is_near_mcnemars_exact_test(a_alone, b_alone):
    stats = pytest.importorskip("scipy.stats")
    a = ("x" * a_alone + "y" * b_alone).ljust(100, "x")
    b = ("y" * a_alone + "x" * b_alone).ljust(100, "x")
    result = compare_accuracy(["x"] * 100, called(a), called(b))
    exact = stats.binomtest(a_alone, a_alone + b_alone).pvalue if a_alone else 1
    assert result["difference"] == pytest.approx((a_alone - b_alone) / 100)
    assert result["p"] == pytest.approx(exact, rel=0.35)
    assert (result["interval"][0] > 0) == (exact < 0.05)


def test_intervals_cover_correlated_slides_where_resampling_slides_does_not():
    patients = Design(groups=30, slides=8, unevenness=0.5, skill=2.2, spread=PATIENTS)
    shares = coverage(patients, trials=40, population=10_000)
    assert shares["Percentiles of slides"] < 0.8
    assert all(shares[name] >= 0.9 for name in ("Accuracy", "Balanced", "AUROC", "Difference"))


def test_all_right_still_leaves_doubt_by_the_number_of_patients():
    low, high = mean_interval([True] * 200, groups=np.arange(200) // 4)
    assert high == 1 and low == pytest.approx(0.025 ** (1 / 50), abs=0.01)  # Clopper and Pearson's, for 50 of 50


def test_copies_of_an_item_add_no_certainty_within_a_group():
    rng = np.random.default_rng(0)
    references = [[" ".join(rng.choice(list("bcdfghjk"), 8))] for _ in range(40)]
    systems = [[texts[0][: rng.integers(5, 16)] for texts in references] for _ in range(2)]
    once = [evaluate(captions, references) for captions in systems]
    copied = [evaluate(captions * 9, references * 9) for captions in systems]
    groups = list(range(40)) * 9

    width = np.ptp(intervals(once[0])["ROUGE_L"])
    assert np.ptp(intervals(copied[0], groups=groups)["ROUGE_L"]) == pytest.approx(width, rel=0.15)
    assert np.ptp(mean_interval(copied[0].items["ROUGE_L"], groups=groups)) == pytest.approx(width, rel=0.15)
    assert np.ptp(intervals(copied[0])["ROUGE_L"]) == pytest.approx(width / 3, rel=0.15)
    expected = compare(*once)["ROUGE_L"]
    found = compare(*copied, groups=groups)["ROUGE_L"]
    assert found["interval"] == pytest.approx(expected["interval"], abs=0.02)
    assert found["p"] == pytest.approx(expected["p"], abs=0.08)
    assert intervals(once[0], groups=[None, ""] * 20) == intervals(once[0], groups=range(40)) == intervals(once[0])


@pytest.mark.parametrize("groups", [None, np.arange(30) // 2])
def test_systems_that_both_score_zero_do_not_differ(groups):
    references = [[f"a dog number {i} runs on grass"] for i in range(30)]
    tie = {"difference": 0, "interval": (0, 0), "p": 1}
    nothing = [evaluate([caption] * 30, references) for caption in ("zz", "zz qz qy zq qw zx zv zk")]
    assert all(result == tie for result in compare(*nothing, groups=groups).values())

    # These match words but no pair of words, so only BLEU-1 is above zero.
    scattered = [evaluate([caption] * 30, references) for caption in ("grass runs dog a", "grass zz yy xx")]
    results = compare(*scattered, groups=groups)
    assert results["BLEU_1"]["p"] < 0.01 and results["BLEU_2"] == results["BLEU_4"] == tie


def test_two_perfect_systems_do_not_differ():
    references = [[f"dog {i} runs fast", f"a brown dog {i} runs on the grass"] for i in range(5)]
    short, long = (evaluate([texts[which] for texts in references], references) for which in (0, 1))
    assert compare(short, long)["BLEU_4"]["p"] == 1
