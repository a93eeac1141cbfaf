"""Ballots against a count by hand, of draws that are each captioned alone."""

from collections import Counter, defaultdict
from statistics import fmean

import pytest
import torch
from test_models import sgmt

from engine.infer.voting import hold_votes
from nets.layers import END


@torch.no_grad()
def vote_alone(model, features, draw):
    memory, logits = model.encode(features, draw[None])
    tokens, scores = model.search(memory)
    attention = model.patch_attention(memory, tokens)[0]
    return {
        "caption": tuple(tokens[tokens > END].tolist()),
        "probability": float(scores.exp()),
        "logits": logits[0],
        "attention": dict(zip(draw.tolist(), (attention / attention.mean()).tolist(), strict=True)),
    }


def test_each_slides_ballot_is_the_count_of_its_own_votes():
    model = sgmt().eval()
    for layer in model.decoder.layers:
        layer.cross.attention.out.weight.data *= 10  # so that its captions depend on the patches
    features = [5 * torch.randn(7, 64), 5 * torch.randn(9, 64)]
    draws = [
        torch.tensor([[0, 1], [2, 3], [1, 0], [4, 5], [0, 1]]),
        torch.tensor([[3, 4, 5], [0, 1, 2], [2, 1, 0], [6, 7, 8]]),
    ]
    ballots = hold_votes(model, features, draws, attention=True)

    for ballot, slide_features, slide_draws in zip(ballots, features, draws, strict=True):
        votes = [vote_alone(model, slide_features, draw) for draw in slide_draws]
        counts = Counter(one["caption"] for one in votes)
        assert 1 < len(counts) < len(votes)
        assert dict(ballot.captions) == {caption: count / len(votes) for caption, count in counts.items()}
        torch.testing.assert_close(ballot.logits, sum(one["logits"] for one in votes) / len(votes))

        winners = [one for one in votes if one["caption"] == counts.most_common(1)[0][0]]
        assert ballot.captions[0].tokens == winners[0]["caption"]
        assert ballot.likelihood == pytest.approx(fmean(one["probability"] for one in winners), rel=1e-4)
        seen = defaultdict(list)
        for one in winners:
            for patch, share in one["attention"].items():
                seen[patch].append(share)
        expected = [fmean(seen[patch]) if patch in seen else torch.nan for patch in range(len(slide_features))]
        assert ballot.attention[0].tolist() == pytest.approx(expected, rel=1e-4, nan_ok=True)
