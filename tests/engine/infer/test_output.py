"""caption.py run again into one --output: what stays, what is made again, and what is refused."""

import json
import os
import shutil
import stat

import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import texture, write_pyramid
from toys import ROOT, lines

import caption

PINNED = ROOT / "tests/format1"
every_format = pytest.mark.parametrize("name", ["out.txt", "out.jsonl", "out.csv", "out.json"])


@pytest.fixture
def run(capsys):
    def call(*args, model=PINNED / "sgmt.pt"):
        capsys.readouterr()
        code = caption.main([str(part) for part in (*args, "--checkpoint", model, "--device", "cpu")])
        return code, capsys.readouterr().err

    return call


@pytest.fixture
def cohort(tmp_path):
    return shutil.copytree(PINNED / "sgmt", tmp_path / "cohort")


def rows(path):
    return sorted(line.removeprefix(",") for line in path.read_text().splitlines())


@every_format
def test_a_changed_slide_is_captioned_again(run, cohort, tmp_path, name):
    assert run(cohort, "--output", tmp_path / name)[0] == 0
    before = rows(tmp_path / name)
    shutil.rmtree(cohort / "slide-000")
    shutil.copytree(cohort / "slide-001", cohort / "slide-000")
    code, said = run(cohort, "--output", tmp_path / name)
    assert code == 0 and "2 of 3" in said
    assert run(cohort, "--output", tmp_path / f"fresh-{name}")[0] == 0
    assert rows(tmp_path / name) == rows(tmp_path / f"fresh-{name}") != before
    if name == "out.json":
        assert len(json.loads((tmp_path / name).read_text())) == 3


def test_a_photo_changed_under_the_same_name_size_and_time_is_captioned_again(run, tmp_path):
    photo, output = tmp_path / "photos/a.bmp", tmp_path / "out.jsonl"
    photo.parent.mkdir()
    captions = []
    for scene in ("scene-0000.png", "scene-0001.png"):
        Image.open(PINNED / "ptsn" / scene).save(photo)
        os.utime(photo, (1e9, 1e9))
        assert run(photo, "--output", output, model=PINNED / "ptsn.pt")[0] == 0
        captions += [result["caption"] for result in lines(output.read_text())]
    assert captions == [result["caption"] for result in lines((PINNED / "ptsn.jsonl").read_text())[:2]]


def test_a_large_file_changed_in_one_place_is_captioned_again(run, tmp_path):
    pixels = np.array(texture((700, 700)))
    for value in (0, 1):
        pixels[0, 0] = value
        Image.fromarray(pixels).save(tmp_path / "large.bmp")
        os.utime(tmp_path / "large.bmp", (value, value))
        code, said = run(tmp_path / "large.bmp", "--mpp", 0.5, "--output", tmp_path / "out.txt")
    assert code == 0 and "captioned again" in said


def test_a_slide_that_has_been_damaged_loses_its_caption(run, cohort, tmp_path):
    assert run(cohort, "--output", tmp_path / "out.jsonl")[0] == 0
    for path in (cohort / "slide-001").iterdir():
        path.write_bytes(b"x")
    assert run(cohort, "--output", tmp_path / "out.jsonl")[0] == 1
    assert [r["status"] for r in lines((tmp_path / "out.jsonl").read_text()) if r["id"] == "slide-001"] == ["error"]


@every_format
def test_another_sites_slide_of_the_same_name_is_refused_and_a_moved_one_is_not(run, cohort, tmp_path, name):
    first = shutil.copytree(cohort / "slide-000", tmp_path / "site-a/S1")
    second = shutil.copytree(cohort / "slide-001", tmp_path / "site-b/S1")
    assert run(first, "--output", tmp_path / name)[0] == 0
    before = (tmp_path / name).read_text()
    code, said = run(second, "--output", tmp_path / name)
    assert code == 2 and "site-a" in said.splitlines()[-1] and "site-b" in said.splitlines()[-1]
    code, said = run(shutil.copytree(first, tmp_path / "moved/S1"), "--output", tmp_path / name)
    assert code == 0 and "1 of 1" in said
    assert (tmp_path / name).read_text() == before


def test_a_corrected_mpp_redoes_the_inputs_that_took_their_scale_from_it(run, cohort, tmp_path):
    texture((256, 256)).save(tmp_path / "no-scale.png")
    write_pyramid(tmp_path / "own-scale.tif", 2560)
    inputs = [cohort / "slide-000", tmp_path / "no-scale.png", tmp_path / "own-scale.tif"]
    output = tmp_path / "out.jsonl"

    def patches():
        return {result["id"]: result["patches_total"] for result in lines(output.read_text())}

    assert run(*inputs, "--output", output, "--mpp", 0.5)[0] == 0 and patches()["no-scale"] == 64
    code, said = run(*inputs, "--output", output, "--mpp", 0.25)
    assert code == 0 and "1 of 3" in said and patches()["no-scale"] == 16

    # Without the flag, the patches are at the model's scale again. The picture could only fail, so it stays.
    code, said = run(*inputs, "--output", output)
    assert code == 0 and "2 of 3" in said and patches()["no-scale"] == 16
    assert run(*inputs, "--output", output, "--mpp", 0.5)[0] == 0 and patches()["no-scale"] == 64


@pytest.mark.parametrize("name", ["out.txt", "out.jsonl", "out.csv"])
def test_an_earlier_batchs_failures_stay_until_they_are_tried_again(run, cohort, tmp_path, name):
    output, late = tmp_path / name, tmp_path / "late.jpg"
    assert run(cohort / "slide-000", late, "--output", output)[0] == 1
    assert run(cohort / "slide-001", "--output", output)[0] == 0
    assert output.read_text().count("no such file") == 1
    assert run(late, "--output", output)[0] == 1
    assert output.read_text().count("no such file") == 1
    shutil.copy(cohort / "slide-002/000.jpg", late)
    assert run(late, "--output", output)[0] == 0
    assert "no such file" not in output.read_text() and sum("late" in row for row in rows(output)) == 1


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(run, cohort, tmp_path):
    real, link = tmp_path / "elsewhere/real.txt", tmp_path / "link.txt"
    assert run(cohort / "slide-000", "--output", real)[0] == 0
    real.chmod(0o640)
    link.symlink_to(real)
    assert run(cohort, "--output", link)[0] == 0
    assert link.is_symlink() and len(real.read_text().splitlines()) == 3
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert run(cohort, "--output", link, "--votes", 1)[0] == 2


def test_a_model_that_differs_in_one_tensor_cannot_add_to_the_output(run, cohort, tmp_path):
    saved = torch.load(PINNED / "sgmt.pt", weights_only=True)
    for code in (0, 2):
        saved["weights"]["decoder.head.weight"] += 1
        torch.save(saved, tmp_path / "model.pt")
        assert run(cohort, "--output", tmp_path / "out.txt", model=tmp_path / "model.pt")[0] == code


def test_an_output_that_is_no_file_is_refused(run, cohort, tmp_path):
    code, said = run(cohort, "--output", tmp_path)
    assert code == 2 and "is not a file" in said


def test_flags_of_the_other_model_are_named(run, cohort):
    assert "not used: --word-bonus" in run(cohort, "--word-bonus", 1)[1]
    assert "not used: --votes, --mpp" in run(PINNED / "ptsn", "--votes", 2, "--mpp", 1, model=PINNED / "ptsn.pt")[1]
