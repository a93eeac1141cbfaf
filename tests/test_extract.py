"""extract.py, and features that remember how they were made."""

import json
import shutil
import signal
import subprocess
import time

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import GLASS, texture, write_slide
from toys import ROOT, command, launch, lines, write_table

import caption
import extract
import plaincap
import train_sgmt
from data.bags import FeatureFile
from data.errors import InputError

ENCODER = ROOT / "tests/format2/encoder"
SIZE = 64
SLIDES = 16
GRID = np.array([(x * 256, y * 256) for x in range(4) for y in range(3)])


def picture(number):
    """Odd slides are darker."""
    tissue = texture((384, 320), seed=number).point(lambda value: value - 45 * (number % 2))
    slide = Image.new("RGB", (640, 512), GLASS)
    slide.paste(tissue, (128, 64))
    return slide


def flags(path, out, *more):
    return [str(part) for part in (path, "--weights", ENCODER, "--out", out, "--patch-size", SIZE, *more)]


def train(data, files, out, *more):
    given = ("--data", data, "--files", files, "--out", out, "--cache", out.parent / "cache", *more)
    return train_sgmt.main([str(part) for part in ("--preset", "whole", "--epochs", 2, *given)])


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Slides, their features, and a model trained on each."""
    root = tmp_path_factory.mktemp("lab")
    (root / "slides").mkdir()
    for number in range(SLIDES):
        write_slide(root / f"slides/s{number:02}.tif", picture(number))
    kinds = [("Pale", "Pale mucosa."), ("Dark", "Dark glands.")]
    write_table(root / "table.csv", [("id", "subtype", "text"), *((f"s{i:02}", *kinds[i % 2]) for i in range(SLIDES))])
    assert extract.main(flags(root / "slides", root / "features")) == 0
    assert train(root / "table.csv", root / "features", root / "on-features") == 0
    pixels = ("--weights", ENCODER, "--patch-size", SIZE, "--views", 1)
    assert train(root / "table.csv", root / "slides", root / "on-slides", *pixels) == 0
    return root


def test_each_row_is_transformers_vector_of_the_pixels_at_its_coords(lab):
    from transformers import AutoModel

    # This is how TRIDENT's and CLAM's readers open a file.
    with h5py.File(lab / "features/s01.h5", "r") as file:
        attributes = dict(file["coords"].attrs)
        coords = file["coords"][:]
        features = torch.from_numpy(file["features"][:])
        assert file["features"].attrs["encoder"] == str(ENCODER) and len(file["features"].attrs["encoder_sha256"]) == 64
    span = attributes["patch_size"] * attributes["level0_magnification"] / attributes["target_magnification"]
    assert span == attributes["patch_size_level0"] == SIZE and attributes["target_magnification"] == pytest.approx(20)
    assert coords.dtype == np.int64 and features.dtype == torch.float32 and len(coords) == len(features) >= 30

    model = plaincap.load(lab / "on-slides/model.pt").checkpoint.model
    pixels = np.stack([picture(1).crop((x, y, x + SIZE, y + SIZE)) for x, y in coords.tolist()])
    images = model.intake.normalise(torch.from_numpy(pixels))
    side = model.config.encoder["config"]["size"]
    images = torch.nn.functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
    theirs = AutoModel.from_pretrained(ENCODER)(images).last_hidden_state[:, 0]
    assert torch.cosine_similarity(features, theirs).min() > 0.999


@pytest.mark.parametrize("run", ["on-features", "on-slides"])
def test_a_slide_and_its_features_get_one_result_from_either_model(lab, run):
    model = plaincap.load(lab / run / "model.pt")
    for name in ("s00", "s03"):
        from_features = model.caption(lab / f"features/{name}.h5")
        from_slide = model.caption(lab / f"slides/{name}.tif")
        assert (from_slide.caption, from_slide.status) == (from_features.caption, from_features.status)
        assert from_slide.probabilities == pytest.approx(from_features.probabilities, abs=1e-3)
        places = [[(top["x"], top["y"]) for top in one.top_patches] for one in (from_slide, from_features)]
        assert places[0] == places[1] != []


def test_a_voting_model_of_features_captions_slides_and_needs_no_encoder_for_features(lab, tmp_path):
    encoder = shutil.copytree(ENCODER, tmp_path / "encoder")
    assert extract.main(flags(lab / "slides", tmp_path / "features", "--weights", encoder)) == 0
    shutil.rmtree(encoder)
    assert train(lab / "table.csv", tmp_path / "features", tmp_path / "run", "--preset", "fast") == 0
    from_features = plaincap.load(tmp_path / "run/model.pt").caption(tmp_path / "features/s01.h5")
    model = plaincap.load(tmp_path / "run/model.pt", weights=ENCODER)
    assert model.caption(lab / "slides/s01.tif").probabilities == pytest.approx(from_features.probabilities, abs=1e-3)
    assert model.caption(picture(1), mpp=0.5).patches_total == from_features.patches_total


def test_a_model_of_slides_trains_on_with_their_features(lab, tmp_path):
    assert train(lab / "table.csv", lab / "features", tmp_path / "run", "--init", lab / "on-slides/model.pt") == 0
    assert plaincap.load(tmp_path / "run/model.pt").caption(lab / "slides/s01.tif").subtype == "Dark"


@pytest.mark.parametrize("run", ["on-features", "on-slides"])
def test_another_scale_or_encoder_is_refused_naming_both(lab, run, tmp_path):
    model = plaincap.load(lab / run / "model.pt")
    assert extract.main(flags(lab / "slides/s00.tif", tmp_path, "--mpp", 1)) == 0
    with pytest.raises(InputError, match="at 1 microns per pixel, but .* at 0.5 microns"):
        model.caption(tmp_path / "s00.h5")

    other = shutil.copy(lab / "features/s01.h5", tmp_path)
    with h5py.File(other, "r+") as file:
        file["features"].attrs.update(encoder="lab/other", encoder_sha256="ab" * 32)
    with pytest.raises(InputError, match=r"by lab/other \(abab.* but the model's are by .*format2/encoder"):
        model.caption(other)


def test_training_refuses_the_features_of_two_encoders_and_its_model_the_second(tmp_path, capsys):
    def write(name, encoder):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.update(feats=np.random.default_rng(list(name.encode())).normal(size=(12, 8)))
            file.attrs["extractor"] = encoder

    write_table(tmp_path / "captions.csv", [("id", "text"), *((f"c{i}", "Benign.") for i in range(8))])
    for i in range(8):
        write(f"c{i}", "conch" if i == 5 else "virchow")
    assert train(tmp_path, tmp_path, tmp_path / "run") == 2
    assert "is by virchow, but" in (error := capsys.readouterr().err) and "c5.h5 is by conch" in error

    write("c5", "virchow")
    assert train(tmp_path, tmp_path, tmp_path / "run") == 0
    write("new", "conch")
    with pytest.raises(InputError, match="by conch, but the model's are by virchow"):
        plaincap.load(tmp_path / "run/model.pt").caption(tmp_path / "new.h5")


def test_tissue_that_was_not_read_still_decides_the_status(lab, tmp_path):
    (tmp_path / "torn").mkdir()
    for number in range(10):
        picture(1).crop((128, 64 + 20 * number, 192, 128 + 20 * number)).save(tmp_path / f"torn/p{number}.png")
    for number in range(4):
        (tmp_path / f"torn/p{number}.png").write_bytes(b"\x89PNG")
    assert extract.main(flags(tmp_path / "torn", tmp_path / "out")) == 0
    result = plaincap.load(lab / "on-features/model.pt").caption(tmp_path / "out/torn.h5")
    assert result.status == "uncertain" and "only 6 of 10 patches were read, as 4 are unreadable" in result.warnings


def test_a_rerun_does_only_what_is_missing_or_changed_and_a_bad_slide_stops_no_other(lab, tmp_path, capsys):
    slides = tmp_path / "slides"
    slides.mkdir()
    for name in "abcd":
        write_slide(slides / f"{name}.tif", picture(ord(name)))
    (slides / "bad.tif").write_bytes((slides / "a.tif").read_bytes()[:3000])
    write_slide(slides / "glass.tif", Image.new("RGB", (640, 512), GLASS))
    assert extract.main(flags(slides, tmp_path / "out")) == 1
    first = files_in(tmp_path / "out")
    assert sorted(first) == ["a.h5", "b.h5", "c.h5", "d.h5"]
    assert "bad.tif" in (error := capsys.readouterr().err) and "glass.tif" in error

    (tmp_path / "out/a.h5").unlink()
    (tmp_path / "out/b.h5").write_bytes(first["b.h5"][:5000])
    write_slide(slides / "c.tif", picture(0))
    extract.main(flags(slides, tmp_path / "out", "--slide-mpp", 0.25))
    assert [line.split("\t")[0][-4:] for line in capsys.readouterr().out.splitlines()] == ["a.h5", "b.h5", "c.h5"]
    again = files_in(tmp_path / "out")
    assert [name for name in first if first[name] != again[name]] == ["c.h5"]


def test_no_file_of_another_tool_setting_or_slide_is_replaced(lab, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    shutil.copy(lab / "features/s00.h5", out)
    with h5py.File(out / "s01.h5", "w") as file:
        file.update(features=np.ones((3, 4)))
    write_slide(tmp_path / "s00.tif", picture(5))
    before = files_in(out)
    for arguments, cause in [
        (flags(lab / "slides/s01.tif", out), "is not a file of extract.py"),
        (flags(lab / "slides/s00.tif", out, "--mpp", 2), "not by"),
        (flags(tmp_path / "s00.tif", out), "differs; rename one"),
    ]:
        assert extract.main(arguments) == 2
        assert cause in capsys.readouterr().err and files_in(out) == before


def test_killed_and_run_again_on_two_ranks_it_leaves_the_same_files(lab, tmp_path):
    out = tmp_path / "out"
    with subprocess.Popen(command("extract.py", *flags(lab / "slides", out))) as process:
        while process.poll() is None and not list(out.glob("*.h5")):
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert 0 < len(list(out.glob("*.h5"))) < SLIDES
    (out / ".s15.h5.0123abcd.partial").write_bytes(b"as a kill in the middle of a write leaves it")
    launch("extract.py", *flags(lab / "slides", out), ranks=2)
    assert files_in(out) == files_in(lab / "features")


def test_the_evidence_page_has_the_slides_pictures_while_its_file_is_at_hand(lab, tmp_path):
    slide = write_slide(tmp_path / "x.tif", picture(1))
    assert extract.main(flags(slide, tmp_path / "out")) == 0

    def pictures():
        report = ["--report", str(tmp_path / "x.html"), "--checkpoint", str(lab / "on-features/model.pt")]
        assert caption.main([str(tmp_path / "out/x.h5"), *report]) == 0
        return (tmp_path / "x.html").read_text().count('alt="patch ')

    assert pictures() >= 8
    slide.rename(tmp_path / "out/x.tif")
    assert pictures() >= 8
    write_slide(tmp_path / "out/x.tif", picture(1).resize((700, 512)))
    assert pictures() == 0


def test_coords_in_microns_need_the_slides_scale(lab, tmp_path, capsys):
    with h5py.File(lab / "features/s01.h5") as file:
        features = file["features"][: len(GRID)]
    with h5py.File(tmp_path / "stamp.h5", "w") as file:
        file.update(feats=features, coords=(GRID * 32 / 256).astype(np.float32))
        file.attrs.update(unit="um", tile_size_um=32.0, tile_size_px=SIZE)
    common = [str(tmp_path / "stamp.h5"), "--checkpoint", str(lab / "on-features/model.pt"), "--format", "jsonl"]
    common += ["--geojson", str(tmp_path / "regions")]

    assert caption.main(common) == 0
    said = capsys.readouterr()
    assert "x" not in lines(said.out)[0]["top_patches"][0] and "--mpp" in said.err
    assert not (tmp_path / "regions").exists()

    assert caption.main([*common, "--mpp", "0.125"]) == 0
    top = lines(capsys.readouterr().out)[0]["top_patches"]
    assert [[one["x"], one["y"]] for one in top] == [GRID[one["patch"]].tolist() for one in top]
    regions = json.loads((tmp_path / "regions/stamp.geojson").read_text())["features"]
    assert not (np.array(regions[0]["geometry"]["coordinates"][0]) % 256).any()

    # The slide file beside it knows its own scale.
    write_slide(tmp_path / "stamp.tif", picture(1), mpp=0.25)
    grid = FeatureFile("stamp", str(tmp_path / "stamp.h5"), features.shape[1]).grid()
    assert grid.span == 128 and np.array_equal(grid.places, GRID // 2)


def test_overlapping_patches_have_the_side_that_trident_records(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(features=np.ones((len(GRID), 4)), coords=GRID)
        file["coords"].attrs.update(patch_size=256, patch_size_level0=512, target_magnification=20, overlap="None")
    bag = FeatureFile("a", str(tmp_path / "a.h5"), 4)
    assert bag.grid().span == 512 and bag.header.encoding.mpp == 0.5


def test_another_tools_regions_count_from_the_bounds_of_the_slide_beside_it(tmp_path, monkeypatch):
    from data import bags

    def with_bounds(path, mpp):
        scan = open_scan(path, mpp)
        scan.origin = (100, 40)
        return scan

    open_scan = bags.open_scan
    monkeypatch.setattr(bags, "open_scan", with_bounds)
    write_slide(tmp_path / "a.tif", picture(0))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(features=np.ones((len(GRID), 4)), coords=GRID)
    assert FeatureFile("a", str(tmp_path / "a.h5"), 4).grid().origin == (100, 40)
