"""Foundation encoders against timm and transformers, from folders laid out as the published ones are."""

import hashlib
import json
import shutil
import struct
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from pretrained import downloaded
from pyramids import texture, write_slide
from test_weights import ROUTE, hub, serve  # noqa: F401
from torchvision import transforms
from toys import write_table

import plaincap
import train_sgmt
from engine.devices import World
from nets.encoder_files import EncoderConfig, read_encoder_config
from nets.encoders import Encoder, NamedEncoder, load_encoder
from nets.packed import pack_linears
from nets.vit import ViTConfig

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
OPTIMUS = {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)}
SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
VIRCHOW = {"img_size": 224, "init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True}
GIANT = {"img_size": 224, "embed_dim": 1536, "num_heads": 24, "init_values": 1e-5, "mlp_ratio": 5.33334}


class Timm(NamedTuple):
    """A model in timm's layout."""

    architecture: str
    model_args: dict  # in its config.json
    card: dict  # only in its model card
    width: int
    filename: str = "pytorch_model.bin"
    normalisation: dict = IMAGENET


# At their real widths, since the number of heads follows from those.
PUBLISHED = {
    "UNI": Timm("vit_large_patch16_224", {}, {"init_values": 1e-5}, 1024),
    "UNI2-h": Timm("vit_giant_patch14_224", {}, GIANT | SWIGLU | {"no_embed_class": True, "reg_tokens": 8}, 1536),
    "Virchow": Timm("vit_huge_patch14_224", VIRCHOW, SWIGLU, 2560, "model.safetensors"),
    "Virchow2": Timm("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, SWIGLU, 2560, "model.safetensors"),
    "H-optimus": Timm("vit_giant_patch14_reg4_dinov2", {}, {"img_size": 224}, 1536, normalisation=OPTIMUS),
    "GigaPath": Timm("vit_giant_patch14_dinov2", GIANT | {"in_chans": 3, "patch_size": 16}, {}, 1536),
}
SMALL = {"embed_dim": 32, "num_heads": 4, "init_values": 1e-5, "reg_tokens": 2}
TOY = Timm("vit_small_patch16_224", SMALL, {}, 32, "model.safetensors")


def randomise(model):
    """Fresh models have zero biases, equal LayerScales and nearly flat attention, all of which would hide mistakes."""
    for name, parameter in model.named_parameters():
        if parameter.ndim in (2, 4):
            parameter.data = torch.empty(parameter.shape).uniform_(-2, 2) / parameter[0].numel() ** 0.5
        else:
            parameter.data = torch.empty(parameter.shape).uniform_(-0.5, 0.5) + ("norm" in name)
    return model.eval().requires_grad_(False)


def publish_timm(folder, spec, depth=2):
    import timm

    arguments = {"num_classes": 0} | spec.model_args | spec.card | {"depth": depth, "dynamic_img_size": True}
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    torch.manual_seed(0)
    model = randomise(timm.create_model(spec.architecture, weight_init="skip", **arguments))

    save = torch.save if spec.filename.endswith(".bin") else safetensors.torch.save_file
    save(model.state_dict(), folder / spec.filename)
    config = {"architecture": spec.architecture, "pretrained_cfg": {"input_size": [3, 224, 224], **spec.normalisation}}
    config |= {"model_args": spec.model_args} if spec.model_args else {"global_pool": "token"}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def publish_transformers(folder, name, **options):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 224, "patch_size": 16}
    torch.manual_seed(0)
    model = randomise(kind(kind.config_class(**sizes | options)))
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=IMAGENET["mean"], image_std=IMAGENET["std"]).save_pretrained(folder)
    return model.base_model


def images_of(size, count=2):
    """Channels last, as the product feeds them."""
    return torch.randn(count, size, size, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)


def timm_vectors(model, images):
    out = model(images)
    if out.ndim == 2:
        return out
    return torch.cat([out[:, 0], out[:, model.num_prefix_tokens :].mean(1)], dim=-1)  # as Virchow is pooled


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def edit_json(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.mark.parametrize(
    ("name", "mean"), [("facebook/dinov2-small", IMAGENET["mean"]), ("google/vit-base-patch16-224", (0.5, 0.5, 0.5))]
)
@torch.no_grad()
def test_real_weights_match_transformers(name, mean):
    from transformers import AutoModel

    folder = downloaded(name, "preprocessor_config.json")
    encoder, _ = load_encoder(name)
    assert (encoder.size, encoder.config.mean) == (224, mean)
    images = images_of(224)
    expected = AutoModel.from_pretrained(folder).eval()(images).last_hidden_state
    assert_close(encoder(images), expected[:, 0])
    pack_linears(encoder)
    assert_close(encoder(images), expected[:, 0])


def test_real_weights_in_bf16_stay_close_to_fp32():
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this CPU has no native bf16")
    downloaded("facebook/dinov2-small", "preprocessor_config.json")
    encoder, _ = load_encoder("facebook/dinov2-small")
    images = images_of(224)
    exact = encoder(images)
    pack_linears(encoder, torch.bfloat16)
    assert torch.cosine_similarity(encoder(images), exact).min() > 0.999


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_timm_models_match_timm(tmp_path, name):
    spec = PUBLISHED[name]
    model = publish_timm(tmp_path, spec, depth=1)
    encoder, _ = load_encoder(tmp_path)
    assert (encoder.width, encoder.size) == (spec.width, 224)
    assert {"mean": encoder.config.mean, "std": encoder.config.deviation} == spec.normalisation
    images = images_of(224, count=1)
    assert_close(encoder(images), timm_vectors(model, images))
    (tmp_path / spec.filename).unlink()  # over 100 MB


@pytest.mark.parametrize("size", [96, 224, 256])
@pytest.mark.parametrize(
    ("model_args", "card"),
    [
        ({}, {}),
        ({"no_embed_class": True}, SWIGLU),
        ({"global_pool": "", "mlp_ratio": 2.5}, SWIGLU | {"mlp_layer": "SwiGLU"}),
        ({"reg_tokens": 0, "init_values": None}, {}),
    ],
)
def test_timm_options_match_timm_at_any_size(tmp_path, model_args, card, size):
    model = publish_timm(tmp_path, TOY._replace(model_args=SMALL | model_args, card=card))
    encoder, _ = load_encoder(tmp_path, size=size)
    images = images_of(size)
    assert_close(encoder(images), timm_vectors(model, images))
    assert_close(encoder.vit(images), model.forward_features(images)[:, model.num_prefix_tokens :])


@pytest.mark.parametrize("size", [96, 224, 256])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("ViTModel", {"intermediate_size": 48, "layer_norm_eps": 0.01}, id="Phikon"),
        pytest.param("Dinov2Model", {}, id="Phikon-v2"),
        ("Dinov2ForImageClassification", {"use_swiglu_ffn": True}),
        ("Dinov2WithRegistersForImageClassification", {"num_register_tokens": 3}),
    ],
)
def test_transformers_models_match_transformers_at_any_size(tmp_path, name, options, size):
    model = publish_transformers(tmp_path, name, **options)
    encoder, _ = load_encoder(tmp_path, size=size)
    assert (encoder.config.mean, encoder.config.deviation) == (IMAGENET["mean"], IMAGENET["std"])
    images = images_of(size)
    resize = {"interpolate_pos_encoding": True} if name == "ViTModel" else {}
    assert_close(encoder(images), model(images, **resize).last_hidden_state[:, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pool", ["token", ""])
def test_autocast_and_packing_keep_the_vectors(tmp_path, pool, dtype):
    publish_timm(tmp_path, TOY._replace(model_args=SMALL | {"global_pool": pool}, card=SWIGLU))
    encoder, _ = load_encoder(tmp_path, size=64)
    images = images_of(64)
    exact = encoder(images)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(encoder(images), exact, atol=0.05, rtol=0)
    pack_linears(encoder)
    assert_close(encoder(images), exact)


def test_loading_gives_a_frozen_encoder_and_draws_no_random_numbers(tmp_path):
    publish_timm(tmp_path, TOY)
    state = torch.get_rng_state()
    encoder, _ = load_encoder(tmp_path)
    images = images_of(224)
    vectors = encoder(images)
    assert not vectors.requires_grad
    assert torch.equal(encoder.train()(images), vectors)
    assert torch.equal(state, torch.get_rng_state())


def test_a_stored_config_and_a_bare_file_give_the_same_encoder_and_digest(tmp_path):
    tensors = publish_timm(tmp_path, TOY).state_dict()
    encoder, digest = load_encoder(tmp_path / "model.safetensors")
    bare = tmp_path / "bare"
    bare.mkdir()
    torch.save(encoder.config.to_dict(), bare / "stored.pt")
    config = EncoderConfig.from_dict(torch.load(bare / "stored.pt", weights_only=True))
    assert config == encoder.config == EncoderConfig.from_dict(json.loads(json.dumps(config.to_dict())))

    # Another format, another order and a head change nothing.
    torch.save(dict(reversed(tensors.items())) | {"head.bias": torch.ones(2)}, bare / "same.bin")
    again, same_digest = load_encoder(bare / "same.bin", config, 224)
    assert_close(again(images_of(224)), encoder(images_of(224)))
    assert digest == same_digest == load_encoder(bare / "same.bin", config, 96)[1]

    # One value of any tensor changes the digest.
    for name in tensors:
        changed = tensors[name].clone()
        changed.view(-1)[-1] += 1e-3
        torch.save(tensors | {name: changed}, bare / "other.bin")
        assert load_encoder(bare / "other.bin", config, 224)[1] != digest, name


def test_the_stored_forms_are_pinned(tmp_path):
    """Checkpoints hold the config's dict and the digest, so a change to either would strand them."""
    vit = {"size": 4, "patch": 2, "width": 2, "depth": 1, "heads": 1, "drop_path": 0.0, "checkpointing": False}
    vit |= {"eps": 1e-6, "mlp_width": 3, "swiglu": True, "layer_scale": True, "registers": 1, "prefix_positions": 0}
    stored = {"vit": vit, "size": 4, "mean": (0.5,) * 3, "deviation": (0.2,) * 3, "pooling": "class", "antialias": True}
    config = EncoderConfig.from_dict(stored)
    assert config.to_dict() == stored

    shapes = {"cls_token": [1, 1, 2], "registers": [1, 1, 2], "positions": [1, 4, 2]}
    shapes |= {"blocks.0.scale1": [2], "blocks.0.scale2": [2]}
    layers = {"embed": [2, 3, 2, 2], "norm": [2], "blocks.0.norm1": [2], "blocks.0.norm2": [2]}
    layers |= {f"blocks.0.{name}": [2, 2] for name in ("query", "key", "value", "proj")}
    layers |= {"blocks.0.fc1": [6, 2], "blocks.0.fc2": [2, 3]}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    torch.save({name: torch.ones(shape).half() for name, shape in shapes.items()}, tmp_path / "ones.bin")

    expected = hashlib.sha256()
    for name, shape in sorted(shapes.items()):
        expected.update(f"{name} {shape}\n".encode() + struct.pack("<f", 1) * torch.Size(shape).numel())
    assert load_encoder(tmp_path / "ones.bin", config, 4)[1] == expected.hexdigest()


def test_a_hub_model_loads_again_without_a_request(hub, tmp_path):  # noqa: F811
    folder = tmp_path / "published"
    publish_transformers(folder, "Dinov2Model")
    digest = load_encoder(folder)[1]
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    hub.routes[ROUTE + "pytorch_model.bin"] = (folder / "pytorch_model.bin").read_bytes()

    # A bad download is not kept.
    hub.routes[ROUTE + "config.json"] = b"<html>Please sign in</html>"
    with pytest.raises(ValueError, match="config.json is not a JSON object"):
        load_encoder("owner/model")
    hub.routes[ROUTE + "config.json"] = (folder / "config.json").read_bytes()

    for _ in range(2):
        hub.requests.clear()
        with pytest.warns(UserWarning, match="no preprocessor_config.json.*0.485"):
            assert load_encoder("owner/model")[1] == digest
    assert not hub.requests


@pytest.mark.parametrize(
    ("change", "size", "mean"),
    [
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 96, "width": 96}}, 96, IMAGENET["mean"]),
        ({"size": 128, "crop_size": 96, "do_center_crop": False, "image_mean": 0.25}, 128, (0.25,) * 3),
        ({"do_normalize": False}, 224, (0.0,) * 3),
    ],
)
def test_the_preprocessor_gives_size_and_mean(tmp_path, change, size, mean):
    publish_transformers(tmp_path, "Dinov2Model")
    edit_json(tmp_path / "preprocessor_config.json", change)
    config = read_encoder_config(tmp_path)
    assert (config.size, config.mean) == (size, mean)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "swin"}, "model_type='swin' is not supported"),
        ("config.json", {"hidden_act": "gelu_new"}, "hidden_act='gelu_new' is not supported"),
        ("config.json", {"qkv_bias": False}, "qkv_bias=False is not supported"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ("config.json", {"num_attention_heads": 5}, "5 heads"),
        ("config.json", {"num_attention_heads": "four"}, "malformed"),
        ("config.json", {"hidden_size": 64}, "hidden_size=64, but the weights have 32"),
        ("preprocessor_config.json", {"do_rescale": False}, "do_rescale=False is not supported"),
        ("preprocessor_config.json", {"size": {"height": 224, "width": 96}}, "not square"),
    ],
)
def test_other_transformers_options_are_refused_by_name(tmp_path, file, change, message):
    publish_transformers(tmp_path, "Dinov2Model")
    edit_json(tmp_path / file, change)
    with pytest.raises(ValueError, match=message) as failure:
        read_encoder_config(tmp_path)
    assert str(tmp_path) in str(failure.value) and "\n" not in str(failure.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "resnet18"}, "architecture='resnet18' is not supported"),
        ({"architecture": "vit_base_patch16_clip_224"}, "clip_224' is not supported"),
        ({"global_pool": "avg"}, "global_pool='avg' is not supported"),
        ({"model_args": SMALL | {"qk_norm": True}}, "qk_norm=True is not supported"),
        ({"model_args": SMALL | {"norm_layer": "rmsnorm"}}, "norm_layer='rmsnorm' is not supported"),
        ({"model_args": SMALL | {"act_layer": "relu"}}, "act_layer='relu' is not supported"),
        ({"model_args": SMALL | {"img_size": 96}}, "199 positions for 96 pixels"),
        ({"model_args": SMALL | {"depth": 3}}, "depth=3, but the weights have 2"),
        ({"model_args": {}}, "no num_heads"),
        ({"pretrained_cfg": {"input_size": [3, 224, 224]}}, "missing.*'mean'"),
    ],
)
def test_other_timm_options_are_refused_by_name(tmp_path, change, message):
    publish_timm(tmp_path, TOY)
    edit_json(tmp_path / "config.json", change)
    with pytest.raises(ValueError, match=message):
        read_encoder_config(tmp_path)


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ({"qk_norm": True}, "no place for its blocks.0.attn.[qk]_norm"),
        ({"pre_norm": True}, "no place for its norm_pre"),
        ({"global_pool": "avg"}, "no place for its fc_norm"),
        ({"qkv_bias": False}, "lacks.*query.bias"),
    ],
)
def test_parts_that_only_the_tensors_show_are_refused(tmp_path, card, message):
    publish_timm(tmp_path, TOY._replace(card=card))
    with pytest.raises(ValueError, match=message):
        load_encoder(tmp_path)


def test_weights_that_do_not_fit_the_stored_config_are_refused(tmp_path):
    publish_timm(tmp_path, TOY)
    config = read_encoder_config(tmp_path)
    (tmp_path / "bare").mkdir()
    bare = shutil.copy(tmp_path / "model.safetensors", tmp_path / "bare")
    with pytest.raises(FileNotFoundError, match="has no config.json"):
        load_encoder(bare)
    for change in ({"depth": 1}, {"depth": 3}, {"layer_scale": False}, {"size": 96}, {"swiglu": True}):
        with pytest.raises(ValueError, match="does not fit this encoder"):
            load_encoder(bare, replace(config, vit=replace(config.vit, **change)), 224)


@pytest.mark.parametrize(("size", "nearest"), [(256, 252), (5, 14), (0, 14)])
def test_a_size_that_is_no_multiple_of_the_patch_is_refused(size, nearest):
    config = EncoderConfig(ViTConfig(patch=14), 224, IMAGENET["mean"], IMAGENET["std"])
    with pytest.raises(ValueError, match=f"multiple of 14, not {size}; use {nearest}"):
        Encoder(config, size)


def test_a_repository_without_a_config_is_named_as_such(hub, tmp_path):  # noqa: F811
    publish_timm(tmp_path, TOY)
    hub.routes[ROUTE + "model.safetensors"] = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(OSError, match="owner/model has no config.json.*give a folder") as failure:
        load_encoder("owner/model")
    assert "check the name" not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "options"), [("ViTModel", {}), ("Dinov2WithRegistersModel", {"use_swiglu_ffn": True})]
)
def test_shards_and_a_state_dict_give_the_encoder_that_the_published_file_does(tmp_path, name, options):
    model = publish_transformers(tmp_path, name, **options)
    encoder, digest = load_encoder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1 and load_encoder(tmp_path)[1] == digest
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert load_encoder(tmp_path / "state.pt", encoder.config)[1] == digest


# Slides' patches, as TRIDENT feeds each model

RESIZED = [transforms.Resize(224)]
CROPPED = [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]


def narrow(spec):
    sizes = {"embed_dim": 48, "num_heads": 4}
    return spec._replace(model_args=spec.model_args | sizes, card=spec.card | sizes)


@pytest.mark.parametrize(
    ("spec", "patch_size", "steps"),
    [
        pytest.param(PUBLISHED["UNI"], 256, RESIZED, id="UNI"),
        pytest.param(PUBLISHED["UNI2-h"], 256, RESIZED, id="UNI2-h"),
        pytest.param(PUBLISHED["GigaPath"], 256, CROPPED, id="GigaPath"),
        pytest.param(PUBLISHED["Virchow2"], 224, RESIZED, id="Virchow2"),
        pytest.param(PUBLISHED["H-optimus"], 224, RESIZED, id="H-optimus"),
        pytest.param(Timm("vit_large_patch16_224", {}, {}, 1024), 224, RESIZED, id="ViT-L"),
    ],
)
@torch.no_grad()
def test_a_patch_is_cut_and_framed_as_the_makers_do(tmp_path, spec, patch_size, steps):
    model = publish_timm(tmp_path, narrow(spec), depth=1)
    named = NamedEncoder.find(str(tmp_path))
    assert (named.size, named.patch_size) == (224, patch_size)

    theirs = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(**spec.normalisation)])
    for side in (224, 256, 300):
        pixels = np.random.default_rng(0).integers(40, 216, (side, side, 3), dtype=np.uint8)
        ours = named.intake()(named.load(), torch.from_numpy(pixels)[None])
        expected = timm_vectors(model, theirs(Image.fromarray(pixels))[None])
        torch.testing.assert_close(ours, expected, atol=0.02, rtol=0)  # Pillow rounds what it resamples


def test_a_run_cuts_slides_for_its_encoder_and_its_model_crops_as_the_cache_did(tmp_path):
    publish_timm(tmp_path, narrow(PUBLISHED["GigaPath"]), depth=1)
    write_table(
        tmp_path / "data/captions.csv", [("id", "subtype", "text"), *((i, i % 2, f"Type {i % 2}") for i in range(8))]
    )
    for i in range(8):
        write_slide(tmp_path / f"data/{i}.svs", texture((512, 512), seed=i))
    flags = ["--preset", "whole", "--text", "full", "--width", 16, "--heads", 2, "--epochs", 1, "--views", 1]
    flags += ["--data", tmp_path / "data", "--weights", tmp_path, "--out", tmp_path / "run", "--cache", tmp_path]
    assert train_sgmt.main([*map(str, flags), "--device", "cpu"]) == 0

    saved = torch.load(tmp_path / "run/model.pt")
    assert (saved["preprocessing"]["size"], saved["plaincap_format"]) == (256, 3)  # a reader of format 2 would resize
    reported = json.loads((tmp_path / "run/predictions.json").read_text())[0]
    result = plaincap.load(tmp_path / "run/model.pt", "cpu").caption(tmp_path / f"data/{reported['image_id']}.svs")
    assert result.probabilities == pytest.approx(reported["probabilities"], abs=2e-4)


def test_a_checkpoint_from_before_the_crop_still_resizes(tmp_path):
    model = publish_timm(tmp_path, narrow(PUBLISHED["GigaPath"]), depth=1)
    named = NamedEncoder.find(str(tmp_path))
    keys = ("vit", "size", "mean", "deviation", "pooling", "antialias")
    stored = replace(named, config={key: named.config[key] for key in keys})
    images = images_of(256)
    assert stored.patch_size == 224
    assert_close(stored.load()(images), model(transforms.Resize(224)(images)))


@pytest.mark.parametrize(
    ("name", "options", "is_phikon"),
    [("ViTModel", {}, True), ("Dinov2Model", {}, True), ("Dinov2Model", {"patch_size": 14}, False)],
)
def test_the_phikons_run_in_fp32_unless_a_precision_is_asked_for(tmp_path, name, options, is_phikon):
    publish_transformers(tmp_path, name, **options)
    named = NamedEncoder.find(str(tmp_path))
    images = images_of(224)
    exact = named.load()(images)
    for auto in (True, False):
        world = World(torch.device("cpu"), torch.bfloat16, auto_precision=auto)  # as a GPU's is
        encoder = named.load()
        in_fp32 = world.prepare_encoder(encoder) == torch.float32
        with world.autocast():
            assert torch.equal(encoder(images), exact) == in_fp32 == (is_phikon and auto)
