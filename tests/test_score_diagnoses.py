"""score.py on a cohort with subtypes: the clinical figures, their intervals, and the page."""

import json

import numpy as np
import pytest
from sklearn import metrics
from toys import write_table

import score

KINDS = ["Benign <b>", "Carcinoma", "Lymphoma"]
TRUTH = [KINDS[i // 4 % 3] for i in range(60)]


def results(seed, skill):
    """A patient's four slides share their luck."""
    rng = np.random.default_rng(seed)
    luck = rng.normal(size=(15, 3)).repeat(4, axis=0)
    logits = luck + 0.1 * rng.normal(size=(60, 3)) + skill * np.eye(3)[[KINDS.index(kind) for kind in TRUTH]]
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return [
        {
            "id": f"s{i}",
            "status": "ok" if row.max() > 0.6 else "uncertain",
            "caption": f"It is {KINDS[row.argmax()]}.",
            "subtype": KINDS[row.argmax()],
            "probabilities": dict(zip(KINDS, row.tolist(), strict=True)),
        }
        for i, row in enumerate(shares)
    ]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Against an external cohort's table, which has no text and spells the subtypes its own way."""
    monkeypatch.chdir(tmp_path)
    rows = [(f"s{i}", kind.upper(), f"p{i // 4}", f"site {i // 12}") for i, kind in enumerate(TRUTH)]
    write_table(tmp_path / "patients.csv", [("id", "subtype", "patient", "site"), *rows])
    write_table(tmp_path / "slides.csv", [("id", "subtype"), *(row[:2] for row in rows)])
    (tmp_path / "other.json").write_text(json.dumps(results(1, 0)))

    def call(entries, *flags, table="patients.csv"):
        (tmp_path / "p.json").write_text(json.dumps(entries))
        code = score.main(["p.json", table, "--json", *flags])
        return code, json.loads(capsys.readouterr().out)

    return call


def test_an_external_cohort_gets_scikit_learns_figures(run):
    entries = results(0, 1.5)
    code, figures = run(entries)
    called = [entry["subtype"] for entry in entries]
    shares = [list(entry["probabilities"].values()) for entry in entries]
    ok = [entry["subtype"] == true for entry, true in zip(entries, TRUTH, strict=True) if entry["status"] == "ok"]
    assert code == 0 and "BLEU_4" not in figures
    assert figures["head_accuracy"] == pytest.approx(metrics.accuracy_score(TRUTH, called))
    assert figures["head_balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(TRUTH, called))
    assert figures["auroc"] == pytest.approx(metrics.roc_auc_score(TRUTH, shares, multi_class="ovr"))
    assert figures["confusion"]["counts"] == metrics.confusion_matrix(TRUTH, called).tolist()
    assert [figures["ok_share"], figures["ok_accuracy"]] == pytest.approx([len(ok) / 60, np.mean(ok)])


def test_a_failed_slide_is_wrong(run):
    entries = results(0, 99)
    entries[0] = {"id": "s0", "status": "error"}
    code, figures = run(entries)
    assert code == 1 and figures["head_accuracy"] == pytest.approx(59 / 60)


def test_intervals_resample_patients_or_the_named_column(run):
    def width(*flags, **table):
        figures = run(results(0, 1.5), "--intervals", *flags, **table)[1]
        low, high = figures["intervals"]["head_accuracy"]
        return high - low, figures.get("resampled_by")

    by_slide, by_patient, by_site = width(table="slides.csv"), width(), width("--group", "site")
    assert [by_slide[1], by_patient[1], by_site[1]] == [None, "patient", "site"]
    assert by_patient[0] > 1.5 * by_slide[0] and by_site[0] != by_patient[0]


def test_accuracy_is_compared_and_the_page_keeps_a_subtype_as_text(run, tmp_path):
    figures = run(results(0, 99), "--compare", "other.json", "--report", "pages/scores.html")[1]
    other = metrics.accuracy_score(TRUTH, [entry["subtype"] for entry in results(1, 0)])
    comparison = figures["comparison"]["head_accuracy"]
    assert comparison["difference"] == pytest.approx(1 - other) and comparison["p"] < 0.01
    page = (tmp_path / "pages/scores.html").read_text(encoding="utf-8")
    assert "BENIGN &lt;B&gt;" in page and "<B>" not in page and "in 15 groups" in page and "Compared with" in page


def test_several_systems_compare_as_each_does_alone(run, tmp_path):
    (tmp_path / "third.json").write_text(json.dumps(results(2, 4)))
    _, together = run(results(0, 1.5), "--compare", "other.json", "--compare", "third.json", "--report", "page.html")
    for name, entries in [("other.json", results(1, 0)), ("third.json", results(2, 4))]:
        compared = together["comparisons"][name]
        assert compared == run(results(0, 1.5), "--compare", name)[1]["comparison"]
        _, alone = run(entries, "--intervals")
        assert compared["head_accuracy"]["other"] == alone["head_accuracy"]
        assert compared["head_accuracy"]["other_interval"] == alone["intervals"]["head_accuracy"]
    assert "Compared with other.json, third.json" in (tmp_path / "page.html").read_text()


def test_the_page_has_roc_curves_and_names_a_diagnosis_that_is_never_ok(run, tmp_path):
    entries = results(0, 3)
    for entry, true in zip(entries, TRUTH, strict=True):
        entry["status"] = "uncertain" if true == "Lymphoma" else "ok"
    _, figures = run(entries, "--report", "page.html")
    assert sorted(scores["ok_share"] for scores in figures["classes"].values()) == [0, 1, 1]
    page = (tmp_path / "page.html").read_text().lower()
    assert page.count("<svg") == 3 and "no slide of these subtypes is ok: lymphoma." in page


def test_a_cases_field_may_stand_in_any_of_its_rows(run, tmp_path):
    rows = [("a", "C1", "Carcinoma", ""), ("b", "C1", "Carcinoma", "G2"), ("c", "C2", "Carcinoma", "G3")]
    write_table(tmp_path / "cases.csv", [("id", "case", "subtype", "grade"), *rows])
    entries = [{"id": case, "caption": "Carcinoma\nGrade: G3", "subtype": "Carcinoma"} for case in ("C1", "C2")]
    _, figures = run([entry | {"patches_total": 9} for entry in entries], table="cases.csv")
    assert figures["statements"]["grade"]["right"] == 0.5
