"""A grown model against the one that it grew from."""

import pytest
import torch
from toys import same

from engine.train.fine_tune import grow
from nets.layers import END
from nets.ptsn import PTSN, PTSNConfig
from nets.sgmt import SGMT, SGMTConfig
from nets.whole import CONFIDENT, Patches
from nets.whole_decoder import WholeConfig, WholeSGMT

SMALL = {"words": 20, "width": 16, "heads": 2, "hidden": 16, "layers": 1, "length": 8}
BAGS = SMALL | {"backbone": "none", "features": 6}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_ptsn_keeps_the_old_words_logits_and_no_new_word_comes_first():
    old = PTSN(PTSNConfig(**SMALL, backbone="tiny", prototypes=(3,))).eval()
    old.set_prototypes([torch.randn(3, 16)])
    new = grow(old, new_words=50)
    photos = torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8)
    rows = torch.randint(END, 20, (4, 9))
    before, after = (model.decoder(rows, model.encode(photos)) for model in (old, new))
    torch.testing.assert_close(after[..., :20], before)
    assert after.size(-1) == 70 and (after[..., 20:].amax(-1) < before[..., END + 1 :].amax(-1)).all()


def test_sgmt_keeps_its_captions_and_a_new_subtype_starts_unlikely():
    old = SGMT(SGMTConfig(**BAGS, subtypes=3)).eval()
    features = 5 + torch.randn(60, 6)
    old.set_feature_scale(features)
    new = grow(old, new_words=9, new_subtypes=2)
    draws = torch.arange(60).view(20, 3)
    (old_memory, old_logits), (memory, logits) = old.encode(features, draws), new.encode(features, draws)
    assert torch.equal(new.search(memory)[0], old.search(old_memory)[0])
    torch.testing.assert_close(logits[:, :3], old_logits)
    assert logits.size(1) == 5 and logits.softmax(1)[:, 3:].max() < 0.01


@pytest.mark.parametrize("own_words", [False, True])
def test_new_diagnoses_go_before_the_terms(own_words):
    old = WholeSGMT(WholeConfig(**BAGS, subtypes=0, diagnoses=2, terms=3, own_words=own_words)).eval()
    old.region_limits.copy_(torch.tensor([[3.0, 4.0], [5.0, 6.0]]))
    if own_words:
        with pytest.raises(ValueError, match="own_words=False"):
            grow(old, new_words=4)
    new = grow(old, new_words=4, new_subtypes=1, own_words=False)
    slides = [Patches(torch.randn(30, 6), torch.rand(30)) for _ in range(2)]

    before, after = (model.score_slide(slides[:1], 8).logits for model in (old, new))
    torch.testing.assert_close(after[:, [0, 1, 3, 4, 5]], before)
    assert after[:, :3].softmax(1)[:, 2].max() < 0.01

    told, terms = torch.tensor([0, 1]), torch.randn(2, 3)
    old_memory, memory = old.encode_patches(slides, told, terms), new.encode_patches(slides, told, terms)
    torch.testing.assert_close(memory.sources, old_memory.sources)
    assert torch.equal(new.write(memory, told)[0], old.write(old_memory, told)[0])
    limits = torch.tensor([[3, 4, CONFIDENT], [5, 6, CONFIDENT], [CONFIDENT] * 3])
    assert torch.equal(new.region_limits, limits)
    assert new.usable.all()


def test_settings_change_no_weight_and_the_old_model_is_left_alone():
    old = SGMT(SGMTConfig(**SMALL, subtypes=2, backbone="tiny", freeze="backbone"))
    new = grow(old, freeze="nothing", window=4)
    assert same(new.state_dict(), old.state_dict()) and new.decoder.window == 4
    assert all(parameter.requires_grad for parameter in new.parameters())
    assert not any(parameter.requires_grad for parameter in old.backbone.parameters())


def test_a_model_without_subtypes_gains_none():
    with pytest.raises(ValueError, match="without subtypes"):
        grow(SGMT(SGMTConfig(**BAGS, subtypes=0)), new_subtypes=1)
