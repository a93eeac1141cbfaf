import doctest

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metrics import characters
from metrics.characters import character_tokens, tokenizer_for
from metrics.scores import evaluate
from metrics.tokenizer import tokenize


@pytest.mark.parametrize(
    "captions, references",
    [
        (["胃窦高分化腺癌，侵及肌层。", "慢性胃炎。"], ["胃窦中分化腺癌，侵及浆膜层。", "慢性萎缩性胃炎、肠化。"]),
        (["犬が芝生を走る。", "「ネコ」が寝ている"], ["犬が芝生の上を走っている。", "二匹のネコが寝ている。"]),
        (["𠮷野家の看板", "แมวนอน"], ["𠮷野家の大きな看板", "แมวสองตวนอน"]),
    ],
)
def test_scores_equal_those_of_english_with_a_word_for_each_character(captions, references):
    def as_english(text):
        return " ".join(f"w{ord(character)}" for character in text if character.isalpha())

    scores = evaluate(captions, [[text] for text in references])
    expected = evaluate([as_english(text) for text in captions], [[as_english(text)] for text in references])
    assert scores.corpus == pytest.approx(expected.corpus) and scores.corpus["BLEU_2"] > 0.2
    assert "scored by character" in scores.notices[0] and scores.notices[1:] == expected.notices


def test_latin_words_and_numbers_stay_whole_at_any_width():
    assert character_tokens("ＨＥＲ２陽性、径3.5cm！ｶﾞﾝ") == "her2 陽 性 径 3.5 cm ガ ン"
    assert doctest.testmod(characters) == (0, 1)


@given(st.text(st.characters(max_codepoint=0xDFF)))
def test_other_scripts_do_not_move(text):
    assert character_tokens(text) == tokenize(text)
    assert tokenizer_for([[text]]) == (tokenize, None)


def test_a_quoted_sign_is_english_but_one_chinese_report_among_english_ones_is_not():
    assert tokenizer_for([["A red sign that says 出口 above a door."]]) == (tokenize, None)
    assert tokenizer_for([["A red sign."], ["门上有一个红色的牌子。"]]).tokenize is character_tokens


def test_references_that_are_cut_into_words_are_scored_by_word():
    scores = evaluate(["一只 狗 在 草地 上", "两只 猫"], [["一只 猫 在 草原 上"], ["两只 狗"]])
    assert scores.corpus["BLEU_1"] == pytest.approx(4 / 7) and "scored by word" in scores.notices[0]
    assert tokenizer_for([["胃窦高分化腺癌 侵及肌层 切缘未见癌"]]).tokenize is character_tokens


def test_the_tokens_of_stored_vocabularies_stay_whole_clauses():
    assert tokenize("一只狗在草地上") == "一只狗在草地上"
