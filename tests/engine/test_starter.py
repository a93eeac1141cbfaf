"""The photo model that ships, and the inputs that get it."""

import shutil
import socket
from pathlib import Path

import pytest
import torch
from pretrained import downloaded
from toys import lines, weights

import caption
import plaincap
from data.tables.photos import read_photo_set
from engine.api import STARTER, checkpoint_file, default_checkpoint


@pytest.fixture(scope="module")
def starter():
    downloaded("facebook/dinov2-small", "preprocessor_config.json")
    return plaincap.load("starter", device="cpu")


def test_it_is_small_and_names_its_backbone():
    assert STARTER.stat().st_size < 10_000_000
    assert weights(STARTER, "config")["encoder"]["source"] == "facebook/dinov2-small"
    assert not any(name.startswith("backbone.") for name in weights(STARTER))


def test_it_sees_the_dogs_that_people_saw(starter, shared):
    photos = [photo for photo in read_photo_set(shared / "data/flickr8k", 0, lambda _: None) if photo.split == "test"]
    with_dogs = [photo.path for photo in photos if all("dog" in text for text in photo.captions)][:8]
    without = [photo.path for photo in photos if not any("dog" in text for text in photo.captions)][:8]
    said = ["dog" in result.caption for result in starter.caption_all(with_dogs + without)]
    assert said == [True] * 8 + [False] * 8


def test_drawings_are_uncertain_and_its_limit_is_said(starter, toy_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    drawings = [toy_data["ptsn"] / "images/scene-0000.png", toy_data["sgmt"] / "slide-000/000.jpg"]
    assert caption.main([*map(str, drawings), "--format", "jsonl"]) == 0
    out, err = capsys.readouterr()
    assert [result["status"] for result in lines(out)] == ["uncertain"] * 2
    assert "Flickr8k" in err


def test_offline_one_line_says_what_to_fetch(toy_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    with socket.socket() as deaf:  # bound, but not listening
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert caption.main([str(toy_data["ptsn"] / "images/scene-0000.png"), "--checkpoint", "starter"]) == 2
    (error,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert "facebook/dinov2-small" in error and "--weights" in error


def test_a_photo_gets_it_until_the_user_has_a_real_run(toy_runs, toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = Path(shutil.copy(toy_data["ptsn"] / "images/scene-0000.png", "photo.png"))
    assert default_checkpoint([photo]) == STARTER

    # Both demos, of which the photo one knows only its drawn scenes.
    shutil.copytree(toy_runs["sgmt"], "runs/sgmt-demo")
    demo = shutil.copytree(toy_runs["ptsn"], Path("runs/ptsn-demo")) / "model.pt"
    torch.save(torch.load(demo) | {"about": {"data": "demo-scenes"}}, demo)
    scene = shutil.copytree(toy_data["ptsn"], Path("datasets/demo-scenes")) / "images/scene-0000.png"
    assert default_checkpoint([photo]) == STARTER
    assert default_checkpoint([scene]) == demo

    shutil.rmtree(demo.parent)
    for kind in ("sgmt", "ptsn"):
        shutil.copytree(toy_runs[kind], f"runs/{kind}")
        assert default_checkpoint([photo]) == Path(f"runs/{kind}/model.pt")


def test_a_users_own_file_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checkpoint_file("starter") == STARTER
    Path("starter").touch()
    assert checkpoint_file("starter") == Path("starter")
