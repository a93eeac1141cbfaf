import subprocess
import sys

import pytest
import torch
from toys import copy_model

from nets.backbones import (
    BACKBONES,
    PHOTO_BACKBONES,
    SLIDE_BACKBONES,
    Backbone,
    Normalisation,
    TinyNet,
    build_for_photos,
    find_backbone,
    rename_weights,
)
from nets.ptsn import PTSN, PTSNConfig
from nets.sgmt import SGMT, SGMTConfig
from nets.swin import SWIN
from nets.vit import VIT

SMALL = {"words": 9, "width": 8, "heads": 2, "hidden": 8, "layers": 1}


def test_the_choices_cover_every_architecture():
    assert SLIDE_BACKBONES == ("resnet18", "tiny")
    assert (*SWIN, *VIT, "tiny") == PHOTO_BACKBONES
    for name, config in (SWIN | VIT).items():
        assert BACKBONES[name].size == config.size
        assert BACKBONES[name].weights is None or f"-{config.size}" in BACKBONES[name].weights


@pytest.mark.parametrize(
    ("name", "cells", "width"), [("swin-t", 49, 768), ("swin-t-384", 144, 768), ("vit-b", 196, 768), ("tiny", 16, 96)]
)
def test_a_photo_of_the_tables_size_gives_the_published_grid(name, cells, width):
    with torch.device("meta"):
        backbone, size = build_for_photos(name, drop_path=0.25), find_backbone(name).size
        assert backbone.eval()(torch.empty(2, 3, size, size)).shape == (2, cells, width)
    assert backbone.width == width
    assert name == "tiny" or backbone.config.drop_path == 0.25


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("swin-t", "swin_tiny_patch4_window7_224.ms_in1k"), ("vit-b", "vit_base_patch16_224.orig_in21k_ft_in1k")],
)
def test_pixels_are_normalised_as_timm_says_the_weights_were_trained(name, theirs):
    import timm

    published = timm.get_pretrained_cfg(theirs)
    assert BACKBONES[name].normalisation == (published.mean, published.std)


def test_one_new_row_serves_both_models(monkeypatch):
    row = Backbone(
        weights=None,
        for_slides=lambda stages: TinyNet((5,), pooled=True),
        for_photos=lambda drop_path: TinyNet((7,), pooled=False),
        size=6,
        normalisation=Normalisation(mean=(0.0, 0.0, 0.0), deviation=(1.0, 1.0, 1.0)),
    )
    monkeypatch.setitem(BACKBONES, "mine", row)
    slides = SGMT(SGMTConfig(subtypes=0, backbone="mine", **SMALL))
    photos = PTSN(PTSNConfig(backbone="mine", prototypes=(), **SMALL))
    pixels = torch.randint(256, (2, 6, 6, 3), dtype=torch.uint8)
    assert (slides.feature_width, photos.size) == (5, 6)
    for model in (slides, photos):
        torch.testing.assert_close(model.features(pixels), model.backbone(pixels.permute(0, 3, 1, 2) / 255))


def test_an_unknown_name_lists_the_known_ones():
    for name in ("resnet50", "swin-t"):
        with pytest.raises(ValueError, match=f"'{name}'.*resnet18, tiny"):
            SGMT(SGMTConfig(subtypes=0, backbone=name, **SMALL))
    for name in ("swin_t", "resnet18"):
        with pytest.raises(ValueError, match=f"'{name}'.*swin-t, .*vit-b, tiny"):
            PTSN(PTSNConfig(backbone=name, **SMALL))
    with pytest.raises(ValueError, match="'vgg'.*resnet18, swin-t"):
        find_backbone("vgg")


def test_weights_are_renamed_by_their_own_architecture():
    tensor = torch.zeros(1)
    assert list(rename_weights("swin-b", {"swin.embeddings.norm.bias": tensor})) == ["embed_norm.bias"]
    assert list(rename_weights("vit-b", {"vit.embeddings.position_embeddings": tensor})) == ["positions"]
    for name in SLIDE_BACKBONES:
        assert rename_weights(name, {"layernorm.bias": tensor}) == {"layernorm.bias": tensor}


def test_a_copy_with_the_named_siblings_builds_that_models_backbones(tmp_path):
    for name in ("sgmt", "ptsn"):
        copy_model(name, tmp_path / f"my_{name}")
    assert not (tmp_path / "my_sgmt/swin.py").exists()
    script = """
import torch
from my_sgmt.sgmt import SGMT, SGMTConfig
from my_ptsn.backbones import build_for_photos
with torch.device("meta"):
    print(SGMT(SGMTConfig(9, 2, layers=1)).feature_width, build_for_photos("swin-t").width)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "512 768\n", done.stderr
