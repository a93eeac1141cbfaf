"""RandAugment and erasing against timm's, which PTSN's authors use."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.random_erasing import RandomErasing

from engine.train import augment as module
from engine.train.augment import MOVES, RECOLOURINGS, augment, distort
from nets.backbones import IMAGENET

TIMM_NAMES = {
    "rotate": "Rotate",
    "shear x": "ShearX",
    "shear y": "ShearY",
    "shift x": "TranslateXRel",
    "shift y": "TranslateYRel",
    "autocontrast": "AutoContrast",
    "equalise": "Equalize",
    "invert": "Invert",
    "posterise": "PosterizeIncreasing",
    "solarise": "SolarizeIncreasing",
    "lift shadows": "SolarizeAdd",
    "saturation": "ColorIncreasing",
    "contrast": "ContrastIncreasing",
    "brightness": "BrightnessIncreasing",
    "sharpness": "SharpnessIncreasing",
}
SETTINGS = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BILINEAR}


def picture(width=224, height=160):
    noise = np.random.default_rng(0).integers(10, (240, 200, 160), (height // 3, width // 3, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)


def authors_policy():
    return auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", dict(SETTINGS))


@pytest.mark.parametrize("strength", [0.9, -0.83, 1.0])
@pytest.mark.parametrize("change", MOVES + RECOLOURINGS)
def test_each_change_gives_timms_pixels_also_under_autocast(change, strength, monkeypatch):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: value if strength > 0 else -value)
    theirs = auto_augment.AugmentOp(TIMM_NAMES[change], 1.0, 10 * abs(strength), SETTINGS)(picture())

    photo = torch.from_numpy(np.array(picture())).permute(2, 0, 1)
    with torch.autocast("cpu", torch.bfloat16):
        ours = distort(photo, change, strength)
    assert torch.equal(ours, distort(photo, change, strength))

    # Pillow rounds down at each step. At the very edge of what was moved, rounding decides whether a pixel is filled.
    error = np.abs(ours.permute(1, 2, 0).numpy().astype(int) - np.array(theirs))
    assert (error > 2).mean() <= (0.002 if change in MOVES else 0)
    assert np.abs(np.array(theirs).astype(int) - np.array(picture())).max() > 10


def test_the_changes_are_drawn_as_timm_draws_them(monkeypatch):
    policy = authors_policy()
    assert sorted(TIMM_NAMES[change] for change in MOVES + RECOLOURINGS) == sorted(op.name for op in policy.ops)

    drawn = []
    monkeypatch.setattr(module, "distort", lambda photo, *choice: drawn.append(choice) or photo)
    torch.manual_seed(0)
    augment(torch.zeros(3000, 4, 4, 3, dtype=torch.uint8))
    strengths = 10 * np.array([strength for _, strength in drawn])
    op = policy.ops[0]
    assert len(drawn) / 3000 == pytest.approx(policy.num_layers * op.prob, abs=0.05)
    assert np.abs(strengths).mean() == pytest.approx(op.magnitude, abs=0.05) and np.abs(strengths).max() == 10
    assert np.abs(strengths).std() == pytest.approx(op.magnitude_std, abs=0.05)
    assert (strengths > 0).mean() == pytest.approx(0.5, abs=0.05)
    counts = Counter(change for change, _ in drawn)
    assert len(counts) == 15 and min(counts.values()) > 0.7 * max(counts.values())


def test_erasing_is_as_frequent_large_and_noisy_as_timms(monkeypatch):
    monkeypatch.setattr(module, "ROUNDS", 0)
    torch.manual_seed(0)
    random.seed(0)
    blank = torch.full((2000, 24, 24, 3), 255, dtype=torch.uint8)
    ours = augment(blank)
    theirs = RandomErasing(0.25, mode="pixel", device="cpu")(torch.zeros(2000, 3, 24, 24))
    assert (blank == 255).all()

    erased = (ours != 255).any(-1)
    our_shares = erased.numpy().mean((1, 2))
    their_shares = (theirs != 0).numpy().mean((1, 2, 3))
    assert (our_shares > 0).mean() == pytest.approx((their_shares > 0).mean(), abs=0.04)
    assert our_shares[our_shares > 0].mean() == pytest.approx(their_shares[their_shares > 0].mean(), abs=0.02)

    noise = (ours[erased].numpy() / 255 - IMAGENET.mean) / IMAGENET.deviation
    assert noise.mean() == pytest.approx(0, abs=0.03) and noise.std() == pytest.approx(1, abs=0.06)
