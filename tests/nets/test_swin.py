import re
from dataclasses import replace

import pytest
import torch
from pretrained import downloaded
from torch.nn.attention import SDPBackend, sdpa_kernel

from nets.swin import SWIN, Swin, SwinConfig
from nets.weights import load_strict, read_weights

TINY = SwinConfig(size=64, window=4, embed=16, depths=(2, 3, 2), heads=(2, 4, 4), drop_path=0.0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scrambled(model):
    """Large random weights, so that a misplaced bias or mask shows."""
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * parameter.shape[-1] ** -0.5
    return model.eval()


def loaded(config, source):
    load_strict(model := Swin(config).eval(), Swin.rename(read_weights(str(source))), str(source))
    return model


@torch.no_grad()
def test_real_swin_t_matches_transformers():
    from transformers import SwinModel

    folder, images = downloaded("microsoft/swin-tiny-patch4-window7-224"), torch.randn(1, 3, 224, 224)
    expected = SwinModel.from_pretrained(folder).eval()(images).last_hidden_state
    torch.testing.assert_close(loaded(SWIN["swin-t"], folder)(images), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_384_with_window_12_matches_transformers(tmp_path):
    import transformers

    sizes = {"image_size": 384, "window_size": 12, "embed_dim": 8, "depths": [2] * 4, "num_heads": [1, 2, 4, 8]}
    theirs, images = scrambled(transformers.SwinModel(transformers.SwinConfig(**sizes))), torch.randn(2, 3, 384, 384)
    theirs.save_pretrained(tmp_path)
    ours = loaded(replace(SWIN["swin-l-384"], embed=8, depths=(2,) * 4, heads=(1, 2, 4, 8)), tmp_path)
    features = ours(images.contiguous(memory_format=torch.channels_last))
    assert features.shape == (2, 144, ours.width)
    torch.testing.assert_close(features, theirs(images).last_hidden_state, atol=1e-4, rtol=0)


def test_microsofts_names_load_and_gradients_match_timm(tmp_path):
    from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn

    theirs = scrambled(SwinTransformer(64, window_size=4, embed_dim=16, depths=TINY.depths, num_heads=TINY.heads))

    def original(tensors):
        """Microsoft merges patches at the end of a stage, and timm at the start of the next."""
        merge = re.compile(r"(\d)(?=\.downsample)")
        return {merge.sub(lambda m: str(int(m[1]) - 1), k).replace("head.fc", "head"): v for k, v in tensors}

    saved = original(theirs.state_dict().items())
    saved["layers.0.blocks.1.attn_mask"] = saved["layers.0.blocks.1.attn.relative_position_index"] = torch.zeros(1)
    theirs.load_state_dict(checkpoint_filter_fn(saved, theirs))  # timm's own reader of Microsoft's files agrees
    torch.save({"model": saved}, tmp_path / "swin.pth")
    ours, images = loaded(TINY, tmp_path / "swin.pth"), torch.randn(2, 3, 64, 64)
    features, expected = ours(images), theirs.forward_features(images).flatten(1, 2)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)
    (features.sin().mean() + expected.sin().mean()).backward()
    gradients = Swin.rename(original((name, p.grad) for name, p in theirs.named_parameters()))
    torch.testing.assert_close({name: p.grad for name, p in ours.named_parameters()}, gradients)


@pytest.mark.parametrize("library", ["timm", "transformers"])
@torch.no_grad()
def test_a_librarys_state_dict_loads(library, tmp_path):
    import transformers
    from timm.models.swin_transformer import SwinTransformer

    sizes = {"window_size": 4, "embed_dim": 16, "depths": TINY.depths, "num_heads": TINY.heads}
    images = torch.randn(2, 3, 64, 64)
    if library == "timm":
        theirs = scrambled(SwinTransformer(64, **sizes))
        expected = theirs.forward_features(images).flatten(1, 2)
    else:
        theirs = scrambled(transformers.SwinForImageClassification(transformers.SwinConfig(image_size=64, **sizes)))
        expected = theirs.swin(images).last_hidden_state
    torch.save(theirs.state_dict(), tmp_path / "swin.pth")
    torch.testing.assert_close(loaded(TINY, tmp_path / "swin.pth")(images), expected, atol=1e-4, rtol=0)


def test_our_own_names_pass_unchanged_and_a_deeper_model_is_refused():
    saved = dict(Swin(TINY).state_dict())
    torch.testing.assert_close(Swin.rename(saved), saved)
    with pytest.raises(ValueError, match="deeper"):
        load_strict(Swin(replace(TINY, depths=(2, 2, 2))), saved, "file")


def test_weights_that_cannot_be_split_into_heads_are_refused():
    saved = {"layers.0.blocks.0.attn.relative_position_bias_table": torch.zeros(49, 5)}
    saved["layers.0.blocks.0.attn.qkv.bias"] = torch.zeros(48)
    with pytest.raises(ValueError, match="does not fit"):
        load_strict(Swin(TINY), Swin.rename(saved), "file")


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("swin-b", "swin_base_patch4_window7_224"),
        ("swin-l-384", "swin_large_patch4_window12_384"),
    ],
)
def test_named_sizes_have_timms_shapes(name, theirs):
    import timm

    with torch.device("meta"):
        models = Swin(SWIN[name]), timm.create_model(theirs, num_classes=0)
    ours, expected = (sorted(p.shape for p in model.parameters()) for model in models)
    assert ours == expected


def test_checkpointing_gives_the_same_gradients_under_drop_path():
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = Swin(replace(TINY, drop_path=0.5, checkpointing=checkpointing))
        model(torch.randn(4, 3, 64, 64)).sin().sum().backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_drop_path_drops_whole_images_and_keeps_the_mean():
    block, branch = Swin(replace(TINY, drop_path=0.25)).stages[-1][-1], torch.ones(4000, 2, 2)
    out = block.add(0 * branch, branch).flatten(1)
    assert (out == out[:, :1]).all()
    assert (out == 0).float().mean() == pytest.approx(0.25, abs=0.03) and out.mean() == pytest.approx(1, abs=0.04)


@torch.no_grad()
def test_inference_is_fused_and_compiles_to_one_graph():
    model, images = Swin(TINY).eval(), torch.randn(2, 3, 64, 64)
    with sdpa_kernel(SDPBackend.MATH):
        expected = model(images)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(images), expected)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(images).float(), expected, atol=0.1, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_trains_with_fused_attention():
    model, images = Swin(replace(SWIN["swin-t"], drop_path=0.0)), torch.randn(2, 3, 224, 224)
    expected = model(images).detach()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), torch.autocast("cuda", torch.float16):
        features = model.cuda()(images.cuda())
    features.float().sin().mean().backward()
    torch.testing.assert_close(features.float().cpu(), expected, atol=0.05, rtol=0)
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_wrong_sizes_are_refused():
    with pytest.raises(ValueError, match="do not tile 256"):
        Swin(SwinConfig(size=256))
    with pytest.raises(ValueError, match="side 64"):
        Swin(TINY)(torch.zeros(1, 3, 128, 128))


def test_raw_pixels_and_impossible_configs_are_refused():
    with pytest.raises(ValueError, match="normalised floats"):
        Swin(TINY)(torch.zeros(1, 3, 64, 64, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"\[B, 3, 64, 64\], not \[1, 1, 64, 64\]"):
        Swin(TINY)(torch.zeros(1, 1, 64, 64))
    with pytest.raises(ValueError, match="16 into 3 heads"):
        Swin(replace(TINY, heads=(3, 4, 4)))
    with pytest.raises(ValueError, match="one of each a stage"):
        Swin(replace(TINY, heads=(2, 4)))
