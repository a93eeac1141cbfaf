"""Reports cut to what a slide shows, and words kept to those that many patients share."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.clauses import Usage, clauses_of, written
from data.findings import findings
from data.patients import link_patients
from data.privacy import SharedWords, enough_patients, sentences
from data.tables import SlideRow, read_slide_table
from data.vocab import Vocab
from engine.labels import label_slides
from engine.texts import CAPTIONS, FINDINGS, REPORTS, choose_texts

ENGLISH = {
    "form": (
        "Accession S{n}-{m}. Patient: {name}. Received 0{d}/1{d}/2021. Clinical history: {extra}. "
        "Gross description: the specimen is received in formalin in a container that is labelled with the name, and "
        "consists of {d} fragments of soft tan tissue measuring {d}.{d} x 0.{d} cm, all submitted in one cassette. "
        "Microscopy: {seen}. Diagnosis: {diagnosis} measuring {d} mm. {more}Signed out by the attending pathologist."
    ),
    "extra": ["bleeding", "screening", "weight loss"],
    "kinds": {
        "Polyp": ("the crypts are long and keep their outline", "hyperplastic polyp", "No evidence of carcinoma. "),
        "Carcinoma": ("fused glands invade a fibrous stroma", "invasive carcinoma", ""),
        "Adenoma": ("crowded tubules have pencil shaped nuclei", "tubular adenoma", "Negative for carcinoma. "),
    },
}
GERMAN = {
    "form": (
        "Eingangsnummer E{n}/{m}. Patient: {name}. Eingang am 0{d}.1{d}.2021. Klinische Angaben: {extra}. "
        "Makroskopie: das Material wurde in Formalin in einem mit dem Namen beschrifteten Gefäß übersandt und besteht "
        "aus {d} weichen braunen Gewebestücken von {d},{d} x 0,{d} cm, die vollständig in einer Kapsel eingebettet "
        "wurden. Mikroskopie: {seen}. Diagnose: {diagnosis} von {d} mm. {more}Freigegeben durch den Facharzt."
    ),
    "extra": ["Blutung", "Vorsorge", "Gewichtsverlust"],
    "kinds": {
        "Polyp": ("die Krypten sind lang und regelmäßig", "hyperplastischer Polyp", "Kein Anhalt für ein Karzinom. "),
        "Karzinom": ("verschmolzene Drüsen infiltrieren das Stroma", "invasives Adenokarzinom", ""),
        "Adenom": ("dichte Schläuche mit stiftförmigen Kernen", "tubuläres Adenom", "Kein Karzinom. "),
    },
}


def surname(number):
    return "Mc" + "".join("bcdfghklmn"[int(digit)] + "a" for digit in str(number))


def hospital(language, count=90):
    """Made-up reports on one form, each with a name and a record number of its own."""
    rng = random.Random(0)
    rows = []
    for i in range(count):
        subtype = list(language["kinds"])[i % 3]
        seen, diagnosis, more = language["kinds"][subtype]
        fields = {"n": 20 + i % 3, "m": 40000 + i, "d": rng.randint(1, 2), "name": surname(i)}
        text = language["form"].format(
            seen=seen, diagnosis=diagnosis, more=more, extra=rng.choice(language["extra"]), **fields
        )
        rows.append(SlideRow(f"s{i:02}", text, subtype))
    return rows


def kept_of(rows, **options):
    options = {"cut": True, "least": None, "seed": 0} | options
    rows = link_patients(rows, files={})
    texts = choose_texts(rows, rows, **options)
    return [row.text for row in texts.applied(rows)], texts.kind


@pytest.mark.parametrize("language", [ENGLISH, GERMAN])
def test_a_report_is_cut_to_its_diagnosis_in_any_language(language):
    rows = hospital(language)
    kept, kind = kept_of(rows)
    assert kind == FINDINGS
    for row, text in zip(rows, kept, strict=True):
        _, diagnosis, _ = language["kinds"][row.subtype]
        assert text.lower() == diagnosis.lower() + "."


@pytest.mark.parametrize("language", [ENGLISH, GERMAN])
@pytest.mark.parametrize("label", [None, "code"])
def test_without_names_the_kinds_are_still_told_apart_and_no_negation_is_lost(language, label):
    rows = hospital(language)
    codes = {subtype: label and f"C{i}" for i, subtype in enumerate(language["kinds"])}
    kept, _ = kept_of([SlideRow(row.id, row.text, codes[row.subtype]) for row in rows])
    for row, text in zip(rows, kept, strict=True):
        seen, diagnosis, more = language["kinds"][row.subtype]
        assert seen in text or diagnosis in text
        assert len(text.split()) < 20 and not re.search(r"\d|Mc", text)
        if more and re.search("carcinoma|Karzinom", text):
            assert more.strip() in text


def test_a_scans_stops_in_mid_phrase_are_mended_and_true_ones_stay():
    usage = Usage(["Squamous cell carcinoma with necrosis. Margins free."] * 12 + ["Squamous cell. carcinoma."])
    mended = usage.sentences("Squamous cell. carcinoma with. necrosis. Margins free.")
    assert [written(one) for one in mended] == ["Squamous cell carcinoma with necrosis.", "Margins free."]


def test_a_caption_loses_its_sizes_and_identifiers_but_not_its_grade():
    rows = []
    for i in range(12):
        text = f"Case {70000 + i}. Carcinoma measuring {i + 1} mm, grade {i % 3 + 1}, HER2 positive. Size: {i}.5 cm."
        rows.append(SlideRow(str(i), text))
    kept = findings(rows, rows, dict)
    assert [kept[row.id] for row in rows] == [f"Carcinoma, grade {i % 3 + 1}, HER2 positive." for i in range(12)]


def test_chinese_reports_are_cut_too():
    form = "病理号{}。" + "送检组织经甲醛固定后全部取材制片，灰白色质地较软，" * 5 + "大小{}厘米。诊断：{}。"
    kinds = {"腺癌": "中分化腺癌", "息肉": "增生性息肉"}
    rows = [SlideRow(str(i), form.format(50000 + i, i, kinds[name]), name) for i, name in enumerate([*kinds] * 20)]
    assert kept_of(rows)[0] == [kinds[row.subtype] + "。" for row in rows]


@pytest.mark.parametrize("table", ["colon_biopsies", "patchgastric"])
def test_short_captions_pass_unchanged(shared, table):
    rows = read_slide_table(shared / "data" / table / "captions.csv", lambda _: None)
    assert kept_of(rows, least=1) == ([row.text for row in rows], CAPTIONS)


def test_full_reports_stay_whole_but_for_what_few_patients_have():
    rows = hospital(ENGLISH)
    assert kept_of(rows, cut=False, least=1) == ([row.text for row in rows], REPORTS)
    for text in kept_of(rows, cut=False)[0]:
        assert "all submitted in one cassette" in text and not re.search(r"Mc|\d{4}|Patient", text)


def test_one_patients_many_slides_do_not_make_a_word_common():
    others = [SlideRow(f"o{i}", "Polyp.", patient=f"p{i}") for i in range(40)]
    named = [SlideRow(f"a{i}", "Seen with Okafor. Polyp.", patient="a") for i in range(9)]
    unnamed = [SlideRow(f"b{i}", "Polyp. Seen with Lindqvist" + " and again" * 30) for i in range(9)]
    kept, _ = kept_of(others + named + unnamed, cut=False)
    assert enough_patients(others) == 5 and set(kept) == {"Polyp."}


def test_a_table_with_nothing_left_says_what_to_do():
    rows = [SlideRow(str(i), surname(i)) for i in range(9)]
    with pytest.raises(ValueError, match="--min-patients 1"):
        kept_of(rows)
    assert kept_of(rows, least=1)[0] == [row.text for row in rows]


PARTS = ["ab", "c", "d.", "e,", "(f)", "g:", "2", "3.5", "h-i", "J", "癌", "。", "-", "+", " ", " "]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=14).map("".join)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(TEXTS, min_size=1, max_size=8), st.integers(1, 3))
def test_every_word_that_is_kept_is_one_that_enough_patients_use(texts, least):
    assert all("".join(one.text + one.end for one in clauses_of(text)) == text for text in texts)

    def words(text):
        tokens = Vocab.build([text, "."], written=True).words[3:]
        return {token.strip().lower() for token in tokens if token[-1].isalnum()}

    rows = [SlideRow(str(i), text) for i, text in enumerate(texts)]
    for text in texts:
        kept = SharedWords(rows, least).sentences_of(text)
        assert "".join(sentences(text)) == text
        assert {one.strip() for one in sentences(kept) if kept} <= {one.strip() for one in sentences(text)}
        assert all(sum(word in words(text) for text in texts) >= least for word in words(kept))


def test_a_text_of_which_nothing_is_kept_joins_no_group():
    rows = [SlideRow(str(i), text) for i, text in enumerate(["Polyp.", "Carcinoma.", ""] * 9)]
    labels = label_slides(rows, rows, [], seed=0)
    assert labels.diagnoses == 2 and sorted(labels.by_id[name].diagnosis for name in "012") == [-1, 0, 1]
    assert labels.by_id["2"].diagnosis == -1
