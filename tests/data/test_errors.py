"""A user's mistake comes through one of our classes, and a bug is not taken for one."""

import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from data import bags, features
from data.bags import CaseBag, FeatureFile, PatchFiles
from data.discovery.slides import find_table, match_table
from data.errors import INPUT_ERRORS
from data.scans import open_scan
from data.vocab import Vocab


def bug(*_):
    raise ValueError("not enough values to unpack")


def test_a_missing_path_and_too_few_words_are_users_mistakes_and_value_errors(tmp_path):
    for mistake in (lambda: find_table(tmp_path / "none"), lambda: Vocab.build(["a"], True, min_count=2)):
        with pytest.raises(INPUT_ERRORS) as caught:
            mistake()
        assert isinstance(caught.value, ValueError)


def test_a_bug_is_no_unreadable_patch_or_slide(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    np.save(tmp_path / "b.npy", np.ones((2, 3)))
    monkeypatch.setattr(bags, "fit_patch", bug)
    monkeypatch.setattr(features, "check_features", bug)
    for call in (
        lambda: PatchFiles("a", [str(tmp_path / "a.png")], 8).read([0]),
        lambda: len(CaseBag("case", [FeatureFile("b", str(tmp_path / "b.npy"), 3)])),
        lambda: match_table(tmp_path / "captions.csv", ["b"], print),
    ):
        with pytest.raises(ValueError, match="to unpack") as caught:
            call()
        assert not isinstance(caught.value, INPUT_ERRORS)


def test_a_case_does_not_go_on_without_the_slides_that_need_a_missing_package(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones((2, 3)))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(INPUT_ERRORS, match="b.h5: .*need h5py"):
        len(CaseBag("case", [FeatureFile(name, str(tmp_path / name), 3) for name in ("a.npy", "b.h5")]))


@pytest.mark.parametrize(
    ("level", "tag", "value"), [(0, "ImageWidth", 16), (1, "ImageWidth", (128, 128)), (1, "SamplesPerPixel", (3, 3))]
)
def test_a_tiff_with_a_senseless_tag_is_a_users_mistake(tmp_path, level, tag, value):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as file:
        file.write(np.zeros((256, 256, 3), np.uint8), subifds=1, tile=(64, 64))
        file.write(np.zeros((128, 128, 3), np.uint8), subfiletype=1, tile=(64, 64))
    with tifffile.TiffFile(path, mode="r+b") as file:
        page = file.pages[0].pages[0] if level else file.pages[0]
        page.tags[tag].overwrite(value)
    with pytest.raises(INPUT_ERRORS, match="a.tif: a damaged TIFF pyramid"):
        open_scan(path)
