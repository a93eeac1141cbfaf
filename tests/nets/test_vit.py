from dataclasses import replace

import pytest
import torch
from pretrained import downloaded

from nets.vit import VIT, ViT, ViTConfig
from nets.weights import load_strict, read_weights

TINY = ViTConfig(size=32, patch=8, width=16, depth=3, heads=2, drop_path=0.5)


@torch.no_grad()
def assert_matches_transformers(config, folder):
    from transformers import ViTModel

    torch.manual_seed(0)
    images = torch.randn(1, 3, config.size, config.size)
    load_strict(ours := ViT(config).eval(), ViT.rename(read_weights(str(folder))), str(folder))
    expected = ViTModel.from_pretrained(folder).eval()(images).last_hidden_state[:, 1:]
    torch.testing.assert_close(ours(images), expected, atol=1e-4, rtol=0)


def test_real_vit_b_matches_transformers():
    assert_matches_transformers(VIT["vit-b"], downloaded("google/vit-base-patch16-224"))


def test_a_checkpoint_without_a_classifier_matches_transformers(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.3, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    assert_matches_transformers(TINY, tmp_path)
    with pytest.raises(ValueError, match="deeper"):
        assert_matches_transformers(replace(TINY, depth=2), tmp_path)


def test_checkpointing_gives_the_same_gradients_under_drop_path():
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = ViT(replace(TINY, checkpointing=checkpointing))
        model(torch.randn(4, 3, 32, 32)).sin().sum().backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_our_own_names_pass_unchanged_and_a_wrong_size_is_refused():
    model = ViT(TINY)
    assert list(ViT.rename(model.state_dict())) == list(model.state_dict())
    with pytest.raises(ValueError, match="side 32"):
        model(torch.zeros(1, 3, 64, 64))
