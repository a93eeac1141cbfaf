"""A text as statements: what is kept of it, and whether a caption is true of it."""

import csv
import json
import re

import pytest
from hospitals import ENGLISH, GERMAN, hospital, surname
from hypothesis import given, settings
from hypothesis import strategies as st

from data.patients import SharedStatements, SharedWords, enough_patients, link_patients
from data.statements import (
    field_names,
    has_nothing_false,
    in_one_line,
    keeping,
    looks_like_an_identifier,
    statements_in,
    statements_of,
    verdicts,
    written,
)
from data.tables.cells import with_line_breaks
from data.tables.table import Row
from data.vocab import Vocab
from engine.infer.results import CAPTIONS
from engine.train.slide_setup import shared_findings, taught_texts, without_rare_words
from engine.train.whole_decoder import label_slides


def rows_of(texts, subtype=None):
    return [Row(str(i), " ".join(text.split()), subtype, lines=text) for i, text in enumerate(texts)]


def findings(texts):
    rows = rows_of(texts)
    return list(shared_findings(rows, SharedStatements(rows, 5), []).values())


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("No granulomas, dysplasia or carcinoma. Benign.", ["No granulomas, dysplasia or carcinoma.", "Benign."]),
        ("Tumour of 2.5 cm, grade 2. H. pylori is seen.", ["Tumour of 2.5 cm, grade 2.", "H. pylori is seen."]),
        ("Keine Dysplasie bzw. Karzinom. V. a. Colitis.", ["Keine Dysplasie bzw. Karzinom.", "V. a. Colitis."]),
        ("胃体部より2個採取された。悪性所見なし。", ["胃体部より2個採取された。", "悪性所見なし。"]),
        ("Ureter;\n 1. Carcinoma, high grade\n 2. Dysplasia", ["Ureter;", "Carcinoma, high grade", "Dysplasia"]),
        ("There is no evidence of\ncarcinoma. Benign.", ["There is no evidence of carcinoma.", "Benign."]),
        ("Gleason score 3+4=7\nSeen at 10:30", ["Gleason score 3+4=7", "Seen at 10:30"]),
        ("Carcinoma, grade I (Tubules: 2, Mitoses: 1)", ["Carcinoma, grade I (Tubules: 2, Mitoses: 1)"]),
    ],
)
def test_a_sentence_or_line_is_one_statement(text, wanted):
    assert [(one.field, one.text) for one in statements_in(text)] == [(None, sentence) for sentence in wanted]


@pytest.mark.parametrize("separator", [": ", ":", " : ", "：", " = ", "=", "\t", " - ", " – "])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\n - ", "; ", " | ", ". "])
def test_a_form_is_read_with_any_separators(separator, between):
    pairs = [("Grade", "G3"), ("HER2 status", "3+"), ("Margin", "N/A"), ("浸潤", "なし")]
    text = with_line_breaks(between.join(name + separator + value for name, value in pairs))
    wanted = [("grade", "G3"), ("her2 status", "3+"), ("浸潤", "なし")]
    assert [(one.field, one.value) for one in statements_in(text)] == wanted


@pytest.mark.parametrize(
    ("text", "parent"),
    [
        ("Negative for:\n- dysplasia\n- carcinoma", "Negative for:"),
        ("No evidence of. carcinoma.", "No evidence of."),
        ("Gastritis without\n carcinoma", "Gastritis without"),
        ("ER:\n Status: positive", "ER:"),
        ("Grade:\nSide: left", ""),
        ("Negative for:\n- dysplasia\n\nCarcinoma", ""),
    ],
)
def test_a_line_that_means_nothing_alone_keeps_its_parent(text, parent):
    last = statements_in(text)[-1]
    assert last.parent == parent
    assert statements_in(written(statements_in(text)))[-1].text == last.text
    assert keeping(text, lambda one: one.text != parent).endswith(last.text) == (not parent)


PARTS = ["ab", "No", "d.", "e,", "(f)", "G:", "2", "3.5", "1.", "-", "癌", "。", ";", "=", "\n", "\n", "\t", " ", " "]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=16).map("".join).map(with_line_breaks)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TEXTS)
def test_nothing_is_edited_and_every_text_is_true_of_itself(text):
    flat = " ".join(text.split())
    assert keeping(text, lambda _: True) == text
    assert all(" ".join(one.text.split()) in flat for one in statements_in(text))
    assert re.sub("[;.]", "", in_one_line(text)) == re.sub("[;.]", "", flat)

    (row,) = rows_of([text])
    assert all(verdict.is_true for verdict in verdicts(text, row, field_names([row])))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(TEXTS, min_size=1, max_size=8), st.integers(1, 3))
def test_every_word_and_statement_that_is_kept_is_one_that_enough_patients_have(texts, least):
    def words(text):
        tokens = Vocab.build([text, "."], written=True).words[3:]
        return {token.strip().lower() for token in tokens if token[-1].isalnum()}

    rows = rows_of(texts)
    for text in texts:
        for one in statements_in(text):
            if SharedWords(rows, least).has(one):
                assert all(sum(word in words(other) for other in texts) >= least for word in words(one.text))
            sharing = sum(one.key in {theirs.key for theirs in statements_in(other)} for other in texts)
            is_shared = least == 1 or (sharing >= least and not looks_like_an_identifier(one.parent + one.text))
            assert SharedStatements(rows, least).has(one) == is_shared


@pytest.mark.parametrize("table", ["reg2025", "patchgastric"])
def test_real_reports_are_mostly_kept_and_letter_for_letter(shared, table):
    if table == "reg2025":
        texts = [row["report"] for row in json.loads((shared / "data/reg2025/train.json").read_text())]
    else:
        with (shared / "data/patchgastric/captions.csv").open(encoding="utf-8") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
    lines = {line.strip() for text in texts for line in text.splitlines()}
    lines |= {re.sub(r"^(\d[.)]|-) ", "", line) for line in lines}
    whole = lines | {sentence for line in lines for sentence in re.split(r"(?<=\.) +", line)}

    rows = rows_of(map(with_line_breaks, texts))
    statements = SharedStatements(rows, 5)
    assert {one.text for one in statements.usual.values()} <= whole
    kept_whole = sum(all(map(statements.has, statements_of(row))) for row in rows) / len(rows)
    assert kept_whole > {"reg2025": 0.94, "patchgastric": 0.74}[table]


def test_a_rare_sentence_or_line_goes_whole():
    rare = [f"Normal skin. No {surname(i)}, atypia or melanoma." for i in range(6)]
    forms = [f"Melanoma\nLevel: Level 4\nDepth: {i} mm\nUlceration: Not seen" for i in range(6)]
    kept = findings([*rare, *forms, *["Melanoma in 0 of 3 nodes."] * 5])
    assert set(kept) == {"Normal skin.", "Melanoma\nLevel: Level 4\nUlceration: Not seen", "Melanoma in 0 of 3 nodes."}


@pytest.mark.parametrize("heading", ["Skin, punch;\n ", "Skin, punch\n", "Diagnosis:\n", "Haut, Stanze. "])
def test_a_text_that_loses_its_diagnosis_is_left_out_and_named(heading, capsys):
    texts = [heading + diagnosis for diagnosis in ["Naevus", "Keratosis"] * 6 + ["Merkel cell carcinoma"]]
    rows = rows_of(texts)
    assert findings(texts) == [*texts[:-1], ""] == list(without_rare_words(rows, 5).values())
    assert taught_texts(rows, without_rare_words(rows, 5), CAPTIONS).changed["12"] == ""
    assert "left out: 12" in capsys.readouterr().err


def test_a_decoder_is_taught_a_lists_items_apart():
    rows = rows_of(["Bladder;\n 1. Carcinoma, low grade\n 2. Cystitis"] * 5)
    (taught, *_) = taught_texts(rows, without_rare_words(rows, 5), CAPTIONS).applied(rows)
    assert taught.text == "Bladder; 1. Carcinoma, low grade; 2. Cystitis"
    assert has_nothing_false(verdicts(taught.text, rows[0], set()))


@pytest.mark.parametrize("language", [ENGLISH, GERMAN])
def test_no_name_or_number_of_a_patient_is_kept(language):
    rows = hospital(language)
    for kept in (shared_findings(rows, SharedStatements(rows, 5), []), without_rare_words(rows, 5)):
        for row in rows:
            seen, _, denial = language["kinds"][row.subtype]
            assert seen in kept[row.id] and denial in kept[row.id] and not re.search(r"Mc|\d{4}", kept[row.id])
    assert without_rare_words(rows, 1) == {row.id: row.text for row in rows}


def test_one_patients_many_slides_do_not_make_a_statement_common():
    others = [Row(f"o{i}", "Polyp.", patient=f"p{i}") for i in range(40)]
    named = [Row(f"a{i}", "Seen with Okafor. Polyp.", patient="a") for i in range(9)]
    unnamed = [Row(f"b{i}", "Polyp. Seen with Lindqvist" + " and again" * 30) for i in range(9)]
    rows = link_patients(others + named + unnamed, files={})
    assert enough_patients(others) == 5 and set(without_rare_words(rows, 5).values()) == {"Polyp."}
    assert [one.text for one in SharedStatements(rows, 5).usual.values()] == ["Polyp."]


def test_a_table_with_nothing_left_says_what_to_do():
    rows = rows_of([surname(i) for i in range(9)])
    with pytest.raises(ValueError, match="--min-patients 1"):
        taught_texts(rows, without_rare_words(rows, 2), CAPTIONS)


def test_a_text_of_which_nothing_is_kept_joins_no_group():
    rows = rows_of(["Polyp.", "Carcinoma.", ""] * 9)
    labels = label_slides(rows, rows, [], seed=0)
    assert labels.diagnoses == 2 and sorted(labels.by_id[name].diagnosis for name in "012") == [-1, 0, 1]


@pytest.mark.parametrize(
    ("caption", "is_true"),
    [
        ("Ductal carcinoma\nGrade: 2", True),
        ("ductal carcinoma; GRADE = 2.", True),
        ("Breast cancer.\nER: positive\nSide: left", True),  # its subtype, a column, and a field that it leaves blank
        ("Ductal carcinoma\nGrade: 3", False),
        ("Ductal carcinoma\nER: negative", False),
        ("Ductal carcinoma\nNecrosis.", False),
        ("Ductal carcinoma Grade: 3 Side: left", False),  # as a decoder of version 0.2 writes
        ("", False),
    ],
)
def test_a_caption_is_false_by_another_value_or_a_sentence_that_the_text_lacks(caption, is_true):
    row = Row("a", "", "Breast cancer", lines="Ductal carcinoma\nGrade: 2\nNo necrosis.", cells={"er": "positive"})
    assert has_nothing_false(verdicts(caption, row, {"grade", "er", "side"})) == is_true
