"""In a model that votes, a diagnosis that several votes state is never outvoted in silence."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from toys import ROOT

from data.bags import PatchFiles
from data.vocab import Vocab
from engine.devices import World
from engine.infer.uncertainty import judge
from engine.infer.voting import CaptionShare, hold_votes, vote_on_slides
from nets.checkpoint import load_checkpoint

PINNED = ROOT / "tests/format1"
TUBULAR = "Tubular adenocarcinoma."
PAPILLARY = "Papillary adenocarcinoma."
NECROSIS = "Focal necrosis is seen. "


def judged(votes):
    """A tubular slide, with these ten votes in place of its own. Those for caption i attend most to patch i."""
    checkpoint = load_checkpoint(PINNED / "sgmt.pt")
    checkpoint.doubt["threshold"] = 0.0
    bag = PatchFiles("slide", [str(path) for path in sorted((PINNED / "sgmt/slide-000").iterdir())], 32)
    checkpoint.decoding |= {"patches": 5, "votes": 10}
    checkpoint.preprocessing["views"] = 1
    vocab = Vocab(**checkpoint.vocabulary)
    captions = [CaptionShare(tuple(vocab.encode(text)), count / 10) for text, count in votes.items()]

    def rigged(*args):
        (ballot,) = hold_votes(*args)
        return [replace(ballot, captions=captions, attention=list(torch.eye(5)[: len(votes)]))]

    with mock.patch("engine.infer.voting.hold_votes", rigged):
        (decoded,) = vote_on_slides(checkpoint, [bag], World(torch.device("cpu")))
    return judge(checkpoint, decoded)


def test_votes_for_another_diagnosis_count_together_whatever_their_wording():
    result = judged({TUBULAR: 8, PAPILLARY: 1, NECROSIS + PAPILLARY: 1})
    assert (result.status, result.caption) == ("uncertain", TUBULAR)
    assert result.warnings == ["20% of the votes say Papillary adenocarcinoma, most in patch 1 (001.jpg)"]
    assert [patch["patch"] for patch in result.rivals[0]["top_patches"][:2]] == [1, 2]
    assert result.top_patches[0] == {"patch": 0, "score": 1.0, "file": "000.jpg"}


@pytest.mark.parametrize("votes", [{TUBULAR: 9, PAPILLARY: 1}, {TUBULAR: 6, NECROSIS + TUBULAR: 4}])
def test_one_stray_vote_or_another_wording_is_no_rival(votes):
    result = judged(votes)
    assert (result.status, result.rivals) == ("ok", [])


def test_a_caption_that_contradicts_the_head_is_uncertain():
    (warning,) = judged({PAPILLARY: 10}).warnings
    assert "states Papillary adenocarcinoma, but the subtype head says Tubular" in warning
