import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data.tables.table import read_slide_table
from data.vocab import END, PAD, UNKNOWN, Vocab, sentence
from metrics.tokenizer import tokenize


@given(st.text().filter(str.strip))
def test_any_written_caption_comes_back_as_it_was(text):
    vocab = Vocab.build([text], written=True)
    assert vocab.decode(vocab.encode(text)) == " ".join(unicodedata.normalize("NFC", text).split())


def test_real_reports_come_back_as_they_were(shared):
    texts = [row.text for row in read_slide_table(shared / "data/patchgastric/captions.csv", print)]
    vocab = Vocab.build(texts, written=True)
    assert [vocab.decode(vocab.encode(text)) for text in texts] == texts


def test_text_without_spaces_goes_by_character():
    assert len(Vocab.build(["高分化腺癌。"], written=True).encode("高分化腺癌。")) == 6


@pytest.mark.parametrize("text", ["A dog's ball (red) isn't here.", "Two well-fed cats."])
def test_metric_tokens_are_shown_as_a_sentence(text):
    vocab = Vocab.build([tokenize(text)], written=False)
    assert vocab.decode(vocab.encode(tokenize(text))) == text


def test_rare_words_and_packing():
    vocab, rare = Vocab.build(["a a <end> <end> b"], written=False, min_count=2), {}
    a, end = vocab.encode("a <end>")
    assert min(a, end) > END
    assert vocab.encode("b a c b", rare) == [len(vocab), a, len(vocab) + 1, len(vocab)]
    assert vocab.pack([["a", "b"], ["a"]]) == [[END, a, END, UNKNOWN, END], [END, a, END, PAD, PAD]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda vocab: Vocab.build("a dog runs", written=False), "captions is one string"),
        (lambda vocab: Vocab.build([["a dog"], ["a cat"]], written=True), "caption is of type list"),
        (lambda vocab: Vocab.build(["a dog", float("nan")], written=False), "caption is of type float"),
        (lambda vocab: Vocab("a dog runs", written=False), "words is one string"),
        (lambda vocab: sentence("a dog"), "words is one string"),
        (lambda vocab: vocab.encode(["a dog", "a cat"]), "caption is of type list"),
        (lambda vocab: vocab.pack(["a dog", "a cat"]), "an item is one string"),
        (lambda vocab: vocab.pack("a dog"), "an item is one string"),
        (lambda vocab: vocab.decode([[3, 4], [4, 3]]), "one caption at a time"),
        (lambda vocab: vocab.decode(torch.tensor([[3, 4], [4, 3]])), "one caption at a time"),
        (lambda vocab: vocab.decode([3, len(vocab)]), "past this vocabulary's 5 tokens"),
    ],
)
def test_a_callers_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(Vocab.build(["a dog"], written=False))
