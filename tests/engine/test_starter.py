"""The photo model that ships, and the inputs that get it."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pretrained import downloaded
from toys import ROOT, arguments, lines, weights

import caption
import plaincap
import train_ptsn
from data.discovery.subject import PHOTOS, SLIDES, subject_of
from data.errors import InputError
from data.tables.photos import read_photo_set
from engine import api
from engine.api import STARTER, checkpoint_file, default_checkpoint
from engine.train import fine_tune


@pytest.fixture(scope="module")
def starter():
    downloaded("facebook/dinov2-base", "preprocessor_config.json")
    return plaincap.load("starter", device="cpu")


def test_it_is_small_and_names_its_backbone():
    assert STARTER.stat().st_size < 12_000_000
    assert weights(STARTER, "config")["encoder"]["source"] == "facebook/dinov2-base"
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
    assert caption.main([*map(str, drawings), "--checkpoint", "starter", "--format", "jsonl"]) == 0
    out, err = capsys.readouterr()
    assert [result["status"] for result in lines(out)] == ["uncertain"] * 2
    assert "Flickr8k" in err


def test_offline_one_line_says_what_to_fetch(toy_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    with socket.socket() as deaf:  # bound, but not listening
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert caption.main([str(toy_data["ptsn"] / "images/scene-0000.png"), "--checkpoint", "starter"]) == 2
    (error,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert "facebook/dinov2-base" in error and "--weights" in error


def test_weights_of_another_size_are_refused_by_naming_the_right_ones():
    with pytest.raises(ValueError, match="does not fit .* facebook/dinov2-base"):
        plaincap.load("starter", weights=ROOT / "tests/format2/encoder")


def draw_photo(path, seed=0):
    """Grass under a sky, in a camera's proportions."""
    rng = np.random.default_rng(seed)
    pixels = np.concatenate([rng.normal((120, 170, 230), 9, (30, 80, 3)), rng.normal((60, 130, 50), 9, (30, 80, 3))])
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


@pytest.fixture
def albums(tmp_path, monkeypatch):
    """Two cameras' names, in nested folders, with the working folder beside them."""
    monkeypatch.chdir(tmp_path)
    names = ["top.jpg", "2023/IMG_0001.jpg", "2024/sea/IMG_0001.jpg", "2024/sea/twin.jpg", "2024/sea/twin.png"]
    return [draw_photo(Path("albums", name), seed) for seed, name in enumerate(names)]


def test_photos_get_the_users_photo_model_or_else_the_starter(toy_runs, toy_data, albums):
    assert default_checkpoint([Path("albums")]) == STARTER

    # Slide models have no say, and the photo demo knows only its drawn scenes.
    for name in ("sgmt", "sgmt-demo"):
        shutil.copytree(toy_runs["sgmt"], f"runs/{name}")
    demo = shutil.copytree(toy_runs["ptsn"], Path("runs/ptsn-demo")) / "model.pt"
    torch.save(torch.load(demo) | {"about": {"data": "demo-scenes"}}, demo)
    scenes = shutil.copytree(toy_data["ptsn"], Path("datasets/demo-scenes")) / "images"
    assert default_checkpoint([Path("albums")]) == default_checkpoint(albums[:1]) == STARTER
    assert default_checkpoint([scenes]) == demo

    shutil.copytree(toy_runs["ptsn"], "runs/ptsn")
    assert default_checkpoint([Path("albums")]) == Path("runs/ptsn/model.pt")
    assert default_checkpoint([toy_data["sgmt"] / "slide-000"]) == Path("runs/sgmt/model.pt")


def test_slides_never_get_a_photo_model_and_a_mixture_is_asked_about(toy_runs, toy_data, albums):
    shutil.copytree(toy_runs["ptsn"], "runs/ptsn")
    np.save("bag.npy", np.ones((3, 4)))
    for path in (toy_data["sgmt"], toy_data["sgmt"] / "slide-000/000.jpg", Path("bag.npy")):
        with pytest.raises(FileNotFoundError, match="these are slides"):
            default_checkpoint([path])

    Image.new("RGB", (64, 64), (150, 110, 80)).save("another-stain.png")
    shutil.copytree(toy_data["sgmt"] / "slide-000", "albums/work")
    for path in ("another-stain.png", "albums"):
        with pytest.raises(InputError, match="cannot tell .*(another-stain|work).* --checkpoint"):
            default_checkpoint([Path(path)])


def test_real_photos_and_real_tissue_are_told_apart(shared):
    for name in ("coco_sample", "coco_2k", "flickr8k"):
        assert subject_of([shared / "data" / name]) == PHOTOS
    for name in ("colon_biopsies", "patchgastric", "colon_slides", "slides", "tcga_reports"):
        assert subject_of([shared / "data" / name]) == SLIDES


def test_each_photo_of_a_library_gets_a_sidecar_and_none_is_replaced(toy_runs, albums, capsys):
    shutil.copytree(toy_runs["ptsn"], "runs/ptsn")
    Path("albums/top.txt").write_text("My own words.")
    assert caption.main(["albums", "--sidecars", "--format", "jsonl"]) == 0
    said = {result["id"]: result["caption"] for result in lines(capsys.readouterr().out)}
    assert len(said) == 4 and Path("albums/2023/IMG_0001.txt").exists()

    # Training reads back just what was written.
    learnt = {photo.path.as_posix(): photo.captions for photo in read_photo_set("albums", 0, print)}
    assert learnt == {"albums/top.jpg": ("My own words.",)} | {f"albums/{id}": (text,) for id, text in said.items()}

    capsys.readouterr()
    Path("albums/2024/sea/twin.png.txt").unlink()
    assert caption.main(["albums", "--sidecars", "--format", "jsonl"]) == 0
    assert [result["id"] for result in lines(capsys.readouterr().out)] == ["2024/sea/twin.png"]


def test_an_output_has_every_photo_and_its_rerun_writes_a_lost_sidecar(toy_runs, albums):
    shutil.copytree(toy_runs["ptsn"], "runs/ptsn")
    Path("albums/top.txt").write_text("My own words.")
    for _ in range(2):
        assert caption.main(["albums", "--sidecars", "--output", "all.jsonl"]) == 0
        assert len(lines(Path("all.jsonl").read_text())) == 5 and Path("albums/top.txt").read_text() == "My own words."
        Path("albums/2023/IMG_0001.txt").unlink()


def test_a_run_from_an_earlier_starter_resumes(toy_runs, toy_data, tmp_path, monkeypatch):
    shipped = tmp_path / "engine/starter.pt"
    shipped.parent.mkdir()
    shutil.copy(toy_runs["ptsn"] / "model-xe.pt", shipped)
    for module in (api, fine_tune):
        monkeypatch.setattr(module, "STARTER", shipped)
    command = arguments("ptsn", toy_data["ptsn"], tmp_path / "run", "--init", "starter", "--scst-epochs", 0)
    assert train_ptsn.main([*command, "--epochs", "1"]) == 0
    shipped.write_bytes(STARTER.read_bytes())
    assert train_ptsn.main([*command, "--epochs", "2"]) == 0
    assert lines((tmp_path / "run/log.jsonl").read_text())[-1]["epoch"] == 2


def test_a_users_own_file_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checkpoint_file("starter") == STARTER
    Path("starter").touch()
    assert checkpoint_file("starter") == Path("starter")
