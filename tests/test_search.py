from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nets.layers import END, PAD, Decoder
from nets.search import ensemble, favour_words, search


def small_model(seed, images=2, words=6):
    torch.manual_seed(seed)
    decoder = Decoder(words, 8, 2, 16, 1, 0.0).eval()
    decoder.head.weight.data *= 4
    return decoder, torch.randn(images, 3, 8)


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_equals_exhaustive_search(seed):
    decoder, encoded = small_model(seed)
    ended = [[*words, END] + [PAD] * (3 - n) for n in (1, 2, 3) for words in product((3, 4, 5), repeat=n)]
    every = torch.tensor(ended + [list(words) for words in product((3, 4, 5), repeat=4)])
    tokens, scores = search(decoder.stepper(decoder.remember(encoded)), 2, len(every), 4)
    for i in range(2):
        rows = torch.cat([torch.full((len(every), 1), END), every], dim=1)
        exact = decoder.log_probs(rows, decoder.remember(encoded[i : i + 1])).sum(1).sort(descending=True)
        torch.testing.assert_close(scores[i], exact.values)
        assert tokens[i, :5].tolist() == every[exact.indices[:5]].tolist()


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 7))
def test_beams_are_distinct_sorted_words_that_score_as_teacher_forcing_does(seed, beam, length):
    decoder, encoded = small_model(seed)
    memory = decoder.remember(encoded)
    tokens, scores = search(decoder.stepper(memory), 2, beam, length)
    rows = torch.nn.functional.pad(tokens.flatten(0, 1), (1, 0), value=END)
    torch.testing.assert_close(decoder.log_probs(rows, memory).sum(1), scores.flatten())
    assert (scores.diff() <= 0).all()
    for beams in tokens.tolist():
        assert len(set(map(tuple, beams))) == beam
        for row in beams:
            words = [token for token in row if token > END]
            assert words and row == [*words, END, *[PAD] * length][: len(row)]
    alone, _ = search(decoder.stepper(decoder.remember(encoded[1:])), 1, beam, length)
    assert torch.equal(alone[0], tokens[1, :, : alone.size(2)])


def test_unknown_is_never_generated_and_search_stops_when_all_have_ended():
    calls = []

    def step(tokens, parents):
        calls.append(tokens)
        return torch.tensor([[0.2, 0.5, 0.2, 0.1]]).log()

    assert search(step, 1, 1, 50)[0].tolist() == [[[3, END]]]
    assert len(calls) == 2


def test_an_ensemble_averages_probabilities():
    a, b = torch.tensor([[0.9, 0.1]]), torch.tensor([[0.2, 0.8]])
    mixed = ensemble([lambda *_: a.log(), lambda *_: b.log()])(torch.tensor([END]), None)
    torch.testing.assert_close(mixed.exp(), (a + b) / 2)


@pytest.mark.parametrize("bonus", [0.0, 0.7, 3.0])
def test_a_word_bonus_ranks_every_caption_by_log_probability_plus_its_words(bonus):
    decoder, encoded = small_model(0, images=1)
    memory = decoder.remember(encoded)
    ended = [[*words, END] + [PAD] * (2 - n) for n in (1, 2) for words in product((3, 4, 5), repeat=n)]
    every = torch.tensor(ended + [list(words) for words in product((3, 4, 5), repeat=3)])
    exact = decoder.log_probs(torch.nn.functional.pad(every, (1, 0), value=END), memory).sum(1)
    exact = (exact + bonus * (every > END).sum(1)).sort(descending=True)
    tokens, scores = search(favour_words(decoder.stepper(memory), bonus), 1, len(every), 3)
    torch.testing.assert_close(scores[0], exact.values)
    assert tokens[0, :5].tolist() == every[exact.indices[:5]].tolist()
