"""The reader of diagnoses on text as pathologists write it, what it keeps of that text, and the typical baselines."""

import io
import json
import math
import random

import pytest
import torch
from toys import scoreboard

from data.tables.table import Row
from engine.scoring import format_scoreboard
from engine.train.final_scores import records_of_test, score_tested, warn_of_poor_rule
from metrics.baselines import fixed_captions, typical, typical_by_subtype
from metrics.diagnosis import MIN_PATIENTS, is_trusted, learn_rule, reader_accuracy, stated

CANCER = "Adenocarcinoma"
POLYP = "Polyp"
CLEAN = [
    ("Fused glands infiltrate the stroma. Adenocarcinoma.", CANCER),
    ("Crypts are enlarged and keep their outline. Polyp.", POLYP),
    ("Crypts are even. Normal mucosa.", "Normal mucosa"),
]
MIXED = [("Polyp. No evidence of adenocarcinoma.", POLYP), ("Adenocarcinoma arising in a polyp.", CANCER)]

# No report uses its subtype's name.
SITES = {
    "Breast carcinoma": (["Mastectomy", "Axillary tail", "Nipple"], ["ductal carcinoma", "lobular carcinoma"]),
    "Kidney carcinoma": (["Nephrectomy", "Renal pole", "Ureter"], ["clear cell carcinoma", "chromophobe carcinoma"]),
    "Glioma": (["Craniotomy", "Frontal lobe", "Cortex"], ["astrocytoma", "oligodendroglioma"]),
}


def learn(rows, patients=None):
    return learn_rule([text for text, _ in rows], [subtype for _, subtype in rows], patients)


def reports(count):
    rng = random.Random(0)
    rows = []
    for i in range(count):
        subtype = rng.choice(list(SITES))
        places, findings = SITES[subtype]
        finding = f"{rng.choice(places)}: {rng.choice(findings)}"
        rows.append((f"Case S{i}. The specimen is received fresh. {finding}. Margins are free of tumour.", subtype))
    return rows


@pytest.fixture(scope="module", params=[CLEAN, CLEAN * 20, (CLEAN + MIXED) * 20], ids=["tiny", "clean", "mixed"])
def colon_rule(request):
    return learn(request.param)


@pytest.mark.parametrize(
    "caption, subtype",
    [
        *MIXED,
        ("Polyp, negative for adenocarcinoma.", POLYP),
        ("Polyp; no adenocarcinoma is seen.", POLYP),
        ("Polyp. There is no dysplasia, atypia or invasive adenocarcinoma.", POLYP),
        ("Polyp. Adenocarcinoma is not identified.", POLYP),
        ("Polyp. Adenocarcinoma: absent.", POLYP),
        ("Polyp. Adenocarcinoma has been ruled out.", POLYP),
        ("Polyp without adenocarcinoma", POLYP),
        ("polyp no evidence of adenocarcinoma", POLYP),
        ("No adenocarcinoma. Polyp.", POLYP),
        ("Fused glands infiltrate the stroma. Polyp.", POLYP),
        ("Adenocarcinoma in a background of normal mucosa.", CANCER),
        ("Polyp with a focus of adenocarcinoma.", CANCER),
        ("Not a polyp but adenocarcinoma.", CANCER),
        ("No necrosis, adenocarcinoma.", CANCER),
        ("Adenocarcinoma, not otherwise specified.", CANCER),
        ("Adenocarcinoma: vascular invasion not identified.", CANCER),
        ("Adenocarcinoma with no residual polyp.", CANCER),
        ("No evidence of adenocarcinoma.", None),
        ("Fused glands infiltrate the stroma.", None),
    ],
)
def test_denials_and_settings_are_read_with_or_without_examples(colon_rule, caption, subtype):
    assert stated(colon_rule, caption) == subtype


@pytest.mark.parametrize(
    "polyp, cancer, denial, both",
    [
        ("Polyyppi", "Karsinooma", "Karsinooma ei ole todettavissa", "Karsinooma ja sen alla polyyppi"),
        ("息肉", "腺癌", "不支持腺癌", "腺癌起源于息肉"),
    ],
)
def test_the_table_teaches_its_own_language(polyp, cancer, denial, both):
    rows = [(polyp, polyp), (cancer, cancer), (f"{polyp}。{denial}。", polyp), (both, cancer)]
    rule = learn(rows * 10)
    assert [stated(rule, text) for text, _ in rows] == [subtype for _, subtype in rows]
    assert stated(rule, f"{denial}。{polyp}。") == polyp
    assert stated(rule, denial) is None


@pytest.mark.parametrize("label", ["No tumour", "Dysplasia absent", "HER2 - negative", "Non-small cell carcinoma"])
def test_a_name_may_hold_a_denial(label):
    rule = learn([(label, label), ("Small cell carcinoma", "Small cell carcinoma")])
    assert stated(rule, f"Cells are seen. {label}.") == label


def test_reports_are_read_by_their_terms():
    rule = learn(reports(90))
    assert reader_accuracy(rule) == 1 and is_trusted(rule)
    assert stated(rule, "Left mastectomy: invasive ductal carcinoma, grade 2") == "Breast carcinoma"
    assert stated(rule, "Astrocytoma") == "Glioma"
    assert stated(rule, "Mastectomy, nipple and axillary tail. Kidney carcinoma.") == "Kidney carcinoma"
    for nothing in ("The specimen is received fresh.", "Mastectomy:", "Nipple: no ductal carcinoma.", "Carcinoma."):
        assert stated(rule, nothing) is None


def test_a_rule_is_plain_and_ignores_row_order():
    rows = reports(60) + MIXED * 6
    patients = [f"p{i // 2}" for i in range(len(rows))]
    rule = learn(rows, patients)
    assert json.dumps(rule) == json.dumps(learn(rows[::-1], patients[::-1]))

    file = io.BytesIO()
    torch.save(rule, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == json.loads(json.dumps(rule)) == rule


@pytest.mark.parametrize("people, kept", [(MIN_PATIENTS - 1, False), (MIN_PATIENTS, True)])
def test_a_word_is_kept_only_if_enough_patients_share_it(people, kept):
    rows = [("Sarcoma of Quillfeather MRN77, no 4711. Quillfeather.", "Soft tissue tumour")] * 20 + reports(60)
    patients = [f"p{i % people}" for i in range(20)] + [None] * 60
    stored = json.dumps(learn(rows, patients)).lower()
    assert ("quillfeather" in stored) == kept
    assert "mrn77" not in stored and "no 4711" not in stored


def test_no_stretch_of_a_report_is_kept_even_if_all_share_it():
    closing = "these glands are lined by tall atypical cells"
    rule = learn([(f"Seen. {closing}.", "tub1"), ("Polyp that lies next to an old scar and polyp.", POLYP)] * 10)
    assert stated(rule, f"Other words. {closing}") == "tub1"
    for words in (closing.split(), ["lies", "next", "to", "an", "old", "scar"]):
        for i in range(len(words) - 2):
            assert " ".join(words[i : i + 3]) not in json.dumps(rule)


def test_a_released_rule_reads_as_it_did_and_is_trusted():
    rule = {"wordings": {"adenocarcinoma": CANCER, "polyp": POLYP}}
    assert [stated(rule, text) for text, _ in MIXED] == [CANCER, POLYP]
    assert reader_accuracy(rule) is None and is_trusted(rule)


def test_lists_of_other_lengths_are_refused():
    with pytest.raises(ValueError, match="3 captions, 3 subtypes and 1 patients"):
        learn(CLEAN, ["p"])


def summarise(rows, **more):
    table = [Row(str(i), text, subtype) for i, (text, subtype) in enumerate(rows)]
    results = [{"id": row.id, "caption": row.text, "subtype": None, "status": "ok", "agreement": 1} for row in table]
    scores = score_tested(records_of_test(learn(rows), results, table, table, **more)).figures
    notices = []
    warn_of_poor_rule(learn(rows), scores["slides"]["rule_accuracy_on_references"], notices.append)
    return scores, notices


def test_a_reader_that_cannot_read_the_table_says_so():
    rng = random.Random(0)
    shuffled = [(text, rng.choice(list(SITES))) for text, _ in reports(45)]
    assert reader_accuracy(learn(shuffled)) < 0.6 and not is_trusted(learn(shuffled))
    assert len(summarise(shuffled)[1]) == 1
    assert summarise(CLEAN)[1] == []


def test_the_typical_caption_shares_most_with_the_others():
    def phrases(text):
        words = text.split()
        return {*words, *zip(words, words[1:], strict=False)}

    rng = random.Random(0)
    for _ in range(20):
        texts = [" ".join(rng.choices("abcdefgh", k=rng.randint(1, 12))) for _ in range(15)]
        shared = [sum(len(phrases(text) & phrases(other)) for other in texts) - len(phrases(text)) for text in texts]
        likeness = {text: count / math.sqrt(len(phrases(text))) for text, count in zip(texts, shared, strict=True)}
        assert likeness[typical(texts)] == max(likeness.values())
        assert typical(texts) == typical(texts[::-1])


def test_the_new_baselines_stand_beside_the_released_ones():
    texts = ["a red dog", "a red cat", "one red cat", "blue sky"]
    assert typical_by_subtype(texts, ["A", "A", "A", "B"], ["B", "A", "new"]) == ["blue sky", *["a red cat"] * 2]
    photos = scoreboard({"model": ["a dog", "sky"]} | fixed_captions(texts, 2), [["a red cat"], ["blue sky"]], texts)
    assert (photos["typical caption"]["exact"], photos["commonest caption"]["exact"]) == (0.5, 0.5)

    systems = summarise(CLEAN, nearest=[CLEAN[0][0], CLEAN[1][0], CLEAN[1][0]])[0]["systems"]
    assert systems["nearest training slide"]["diagnosis_accuracy"] == pytest.approx(2 / 3)
    assert systems["typical of the true subtype"]["exact"] == 1
    lines = format_scoreboard(systems).splitlines()
    released = {name: systems[name] for name in ("model", "commonest of the true subtype", "commonest caption")}
    assert len(lines) == 7 and {len(line) for line in lines} == {len(format_scoreboard(released).splitlines()[0])}
