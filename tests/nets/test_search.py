from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nets.layers import END, PAD, UNKNOWN, Decoder
from nets.search import SpecialIds, ensemble, favour_words, search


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


def chain(seed, words):
    """A step function whose next token depends on the last two, with its table [before, last, next]."""
    table = (2 * torch.randn(words, words, words, generator=torch.Generator().manual_seed(seed))).log_softmax(-1)
    earlier = []

    def step(tokens, parents):
        before = earlier[-1] if earlier else tokens
        earlier.append(tokens)
        return table[before if parents is None else before[parents], tokens]

    return step, table


def every_caption(table, ids, length, bonus):
    """(score, padded tokens) of each caption that `ids` allow, best first."""
    words = [word for word in range(len(table)) if word not in (ids.pad, ids.start, ids.end, *ids.never)]
    found = []
    for count in range(1, length + 1):
        for caption in product(words, repeat=count):
            row = [ids.start, ids.start, *caption, ids.end][: length + 2]
            score = sum(float(table[tuple(row[i : i + 3])]) for i in range(len(row) - 2)) + bonus * count
            found.append((score, (row[2:] + [ids.pad] * length)[:length]))
    return sorted(found, reverse=True)


# Each of pad, start and end is one of the first three of a shuffled vocabulary, so that they are equal in every way.
@given(st.permutations(range(7)), st.tuples(*[st.integers(0, 2)] * 3), st.integers(0, 2), st.sampled_from([0.0, 1.5]))
def test_any_special_ids_give_what_exhaustive_search_gives(order, roles, banned, bonus):
    ids = SpecialIds(*(order[role] for role in roles), never=order[3 : 3 + banned])
    step, table = chain(order[0], 7)
    expected = every_caption(table, ids, 3, bonus)
    tokens, scores = search(favour_words(step, bonus, ids), 2, len(expected), 3, ids=ids)
    torch.testing.assert_close(scores, torch.tensor([[score for score, _ in expected]] * 2))
    assert tokens[1, :3].tolist() == [row for _, row in expected[:3]]
    assert sorted(tokens[0].tolist()) == sorted(row for _, row in expected)


@given(st.permutations(range(8)), st.integers(1, 4))
def test_a_narrow_beam_finds_the_same_captions_in_a_shuffled_vocabulary(order, beam):
    new_id = torch.tensor(order)
    old_id = new_id.argsort()
    expected_tokens, expected_scores = search(favour_words(chain(beam, 8)[0], 0.5), 2, beam, 6)
    step, _ = chain(beam, 8)
    ids = SpecialIds(pad=order[PAD], start=order[END], end=order[END], never=[order[UNKNOWN]])
    shuffled = favour_words(lambda tokens, parents: step(old_id[tokens], parents)[:, old_id], 0.5, ids)
    tokens, scores = search(shuffled, 2, beam, 6, ids=ids)
    assert torch.equal(tokens, new_id[expected_tokens]) and torch.equal(scores, expected_scores)


@pytest.mark.parametrize("role", ["pad", "start", "end", "never"])
@pytest.mark.parametrize(("bad", "message"), [(6, "6.*outside"), (-100, "-100 is not"), (None, "None is not")])
def test_an_id_outside_the_vocabulary_is_refused(role, bad, message):
    with pytest.raises(ValueError, match=message):
        ids = SpecialIds(**{"pad": 0, "start": 1, "end": 2} | {role: [bad] if role == "never" else bad})
        search(chain(0, 6)[0], 1, 2, 3, ids=ids)


@pytest.mark.parametrize("bonus", [0.0, 1.0])
@pytest.mark.parametrize("result", [torch.zeros(2, 12), torch.zeros(4, 2, 6), torch.zeros(6, 4), (torch.zeros(4, 6),)])
def test_a_step_of_the_wrong_shape_is_refused(result, bonus):
    with pytest.raises(ValueError, match=r"step function returned .*\[4, words\]"):
        search(favour_words(lambda *_: result, bonus), 2, 2, 3)


def test_a_search_that_can_find_nothing_is_refused():
    with pytest.raises(ValueError, match="could end"):
        SpecialIds(0, 1, 2, never=[2])
    with pytest.raises(ValueError, match="every id"):
        search(chain(0, 3)[0], 1, 1, 3)
    with pytest.raises(ValueError, match="beam 0"):
        search(chain(0, 6)[0], 1, 0, 3)
    with pytest.raises(ValueError, match="no members"):
        ensemble([])
