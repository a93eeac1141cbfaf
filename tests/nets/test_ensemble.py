"""Ensembles of models that differ, so that leaving one out shows."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from nets.layers import END, PAD
from nets.ptsn import PTSN, Ensemble, PTSNConfig, search_together

WORDS = (3, 4, 5)
ENDED = [[*words, END] + [PAD] * (2 - n) for n in (1, 2) for words in product(WORDS, repeat=n)]
EVERY = torch.tensor(ENDED + [list(words) for words in product(WORDS, repeat=3)])  # caption of at most 3 tokens
PHOTOS = 8


def member(seed, length):
    """A model, and its own features of the photos."""
    torch.manual_seed(seed)
    model = PTSN(PTSNConfig(6, "tiny", width=16, heads=2, hidden=32, layers=1, prototypes=(3,), length=length))
    model.set_prototypes([torch.randn(3, 16) / 4])
    for name, parameter in model.named_parameters():
        if name.endswith(("head.weight", "out.weight")):
            parameter.data *= 6  # so that its captions depend on the photo
    return model.eval(), torch.randn(PHOTOS, 2, 96)


@torch.no_grad()
def exact_scores(members, bonus):
    """[photos, captions], by teacher forcing each member alone and averaging each token's probability."""
    rows = F.pad(EVERY, (1, 0), value=END).repeat(PHOTOS, 1)
    each = [model.decoder.log_probs(rows, model.encode(features)).exp() for model, features in members]
    return (sum(each) / len(each)).log().sum(1).view(PHOTOS, -1) + bonus * (EVERY > END).sum(1)


@pytest.mark.parametrize("bonus", [0.0, 1.5])
def test_an_ensemble_finds_the_caption_that_is_best_by_its_mean_probabilities(bonus):
    members = [member(0, length=2), member(1, length=3)]
    models, inputs = zip(*members, strict=True)
    exact = exact_scores(members, bonus)
    for one in members:
        assert not torch.equal(exact_scores([one], bonus).argmax(1), exact.argmax(1))

    memories = [model.encode(features) for model, features in members]
    _, scores = search_together(models, memories, len(EVERY), bonus)
    torch.testing.assert_close(scores, exact.sort(descending=True).values)
    tokens = Ensemble(models, len(EVERY), bonus).search(inputs).tokens[:, 0]
    assert torch.equal(tokens, EVERY[exact.argmax(1)])


def test_the_maps_are_where_the_first_member_looks_as_it_writes_each_token():
    (first, features), (second, other_features) = member(0, length=3), member(1, length=3)
    found = Ensemble([first, second], 2).search([features, other_features], attention=True)
    tokens, maps = found.tokens[:, 0], found.attention
    attention, calls = first.decoder.layers[-1].cross.attention, []
    attention.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    step = first.decoder.stepper(first.encode(features))
    for last in [torch.full((PHOTOS,), END), *tokens.T[:-1]]:
        step(last, None)
    expected = torch.cat([attention.weights(*arguments) for arguments in calls], dim=1)
    torch.testing.assert_close(maps[:, :2], expected[:, :2])  # a third token may follow an END
