"""PTSN on a foundation encoder, which its checkpoint names, and mirror images in the feature cache."""

import argparse
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from toys import ROOT, arguments, same, weights

import plaincap
import train_ptsn
from data.tables.photos import read_photo_set
from engine.devices import World
from engine.train.photo_data import photo_reader
from nets.checkpoint import load_checkpoint
from nets.encoders import NamedEncoder

ENCODER = ROOT / "tests/format2/encoder"
NAMED = ["--backbone", "foundation", "--frozen", "--weights", ENCODER, "--scst-epochs", 0]


@pytest.fixture(scope="module")
def run(toy_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("named") / "run"
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], out, *NAMED, "--views", 2)) == 0
    return out


@pytest.mark.parametrize("side", [14, 16])
def test_a_cell_is_the_mean_of_transformers_patch_tokens_beside_its_class_token(side, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 4}
    sizes["image_size"] = 4 * side
    theirs = Dinov2Model(Dinov2Config(**sizes, initializer_range=0.3)).eval().requires_grad_(False)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    images = torch.randn(3, 3, 4 * side, 4 * side)
    tokens = theirs(images).last_hidden_state

    grid = NamedEncoder.find(str(tmp_path)).load_grid()(images)
    cells = torch.nn.functional.adaptive_avg_pool2d(tokens[:, 1:].mT.unflatten(2, (side, side)), 7)
    torch.testing.assert_close(grid[..., :16], cells.flatten(2).mT, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(grid[..., 16:], tokens[:, :1].expand(-1, 49, -1), atol=1e-4, rtol=1e-4)


def test_the_model_names_its_encoder_and_says_from_pixels_what_it_said_from_the_cache(run, toy_data):
    assert weights(run / "model.pt", "plaincap_format") == 2
    assert not [name for name in weights(run / "model.pt") if name.startswith("backbone")]
    model = plaincap.load(run / "model.pt", weights=ENCODER / "model.safetensors")
    predictions = json.loads((run / "predictions.json").read_text())
    results = model.caption_all([toy_data["ptsn"] / "images" / one["image_id"] for one in predictions])
    assert [result.caption for result in results] == [one["caption"] for one in predictions]


def test_a_run_is_extended_exactly_and_starts_another(run, toy_data, tmp_path):
    flags = [*NAMED, "--views", 2, "--schedule", "paper"]
    for out, epochs in (("extended", 1), ("extended", 2), ("whole", 2)):
        assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], tmp_path / out, *flags, "--epochs", epochs)) == 0
    assert same(weights(tmp_path / "extended/model.pt"), weights(tmp_path / "whole/model.pt"))

    copy = shutil.copytree(ENCODER, tmp_path / "copy")
    flags = ["--init", run / "model.pt", "--weights", copy, "--epochs", 0, "--scst-epochs", 0]
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], tmp_path / "next", *flags)) == 0
    assert same(weights(tmp_path / "next/model.pt"), weights(run / "model.pt"))
    assert weights(tmp_path / "next/model.pt", "config")["encoder"]["source"] == str(copy)


@pytest.mark.parametrize(("flags", "remedy"), [(["--no-frozen"], "give --frozen"), (["--weights", "random"], "name a")])
def test_an_encoder_is_neither_trained_nor_random(flags, remedy, toy_data, tmp_path, capsys):
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], tmp_path / "run", *NAMED, *flags)) == 2
    assert remedy in capsys.readouterr().err


def test_training_takes_a_photo_and_its_mirror_image_in_turn_and_validation_only_the_photo(run, toy_data, tmp_path):
    model = load_checkpoint(run / "model.pt").model
    photos = read_photo_set(toy_data["ptsn"], 0, print)
    photo = next(photo for photo in photos if photo.split == "train")
    ImageOps.mirror(Image.open(photo.path)).save(tmp_path / "mirrored.png")
    mirrored = replace(photo, path=tmp_path / "mirrored.png", split="val")

    args = argparse.Namespace(augment=False, views=2, cache=tmp_path)
    read = photo_reader(model, "whole", [*photos, mirrored], args, World(torch.device("cpu")))
    views = read([photo, mirrored], None).float()
    seen = torch.cat([read([photo], epoch) for epoch in range(4)]).float()
    gaps = (seen[:, None] - views).abs().amax((2, 3))  # [epochs, views]
    assert gaps.amin(1).max() < 0.01 < gaps.amax(1).min()
    assert np.abs(np.diff(gaps.argmin(1))).tolist() == [1, 1, 1]
