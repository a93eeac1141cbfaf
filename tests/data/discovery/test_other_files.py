"""Other tools' files in a folder of slides or photos: each belongs to an input, or is named for what it is."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from test_resolver import PINNED, counts, put, train_on
from toys import write_table

import plaincap
from data.discovery import walk
from data.discovery.inputs import SlideFinder, find_photos
from data.errors import INPUT_ERRORS, InputError
from data.images import open_image
from data.scans import open_scan
from data.tables.photos import Photo
from engine.infer.captioner import distinct
from engine.train.photo_data import readable

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"


def write(root, names, text):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def find(*paths, **options):
    """The sources by id, the inputs that fail, and what was said."""
    said = []
    found = SlideFinder("auto", 8, notice=said.append, **options).find(paths)
    failed = {name: why for one in found for name, why in one.lost.items()}
    failed |= {one.path.name: str(one.error) for one in found if one.error}
    return {source.id: source for one in found for source in one.sources}, failed, "\n".join(said)


@pytest.mark.parametrize(
    "names",
    [
        ["p.dzi", "p_files/9/0_0.png", "p_files/9/1_0.png", "p_files/10/0_0.png"],
        ["p_files/9/0_0.png", "p_files/10/0_0.png", "p_files/10/0_1.png"],
        ["p/ImageProperties.xml", "p/TileGroup0/0-0-0.png", "p/TileGroup1/1-0-0.png"],
    ],
)
def test_a_pyramid_of_tiles_is_refused_once_by_its_format(tmp_path, names):
    put(tmp_path, [*names, "q.svs"])
    sources, failed, _ = find(tmp_path)
    assert list(sources) == ["q"] and list(failed) == ["p"] and "Deep Zoom or Zoomify" in failed["p"]
    assert find(tmp_path / Path(names[-1]).parts[0])[:2] == ({}, failed)


def test_numbered_slides_and_a_single_level_are_no_pyramid(tmp_path):
    put(tmp_path, [f"tile_files/{slide}/0_{row}.png" for slide in (1, 2) for row in (0, 1)])
    put(tmp_path, ["p.dzi", "p_files/20.0/3_4.png"])
    assert counts(tmp_path) == {"1": 2, "2": 2, "20.0": 1} and not find(tmp_path)[1]


@pytest.mark.parametrize("coarse", [["3_1", "4_1"], ["3_1", "4_1", "7_7", "8_8"], []])
def test_tiles_within_tiles_are_one_slide_of_the_finer_ones(tmp_path, coarse):
    fine = ["3_1/12_4.png", "3_1/15_7.png", "4_1/16_5.png"]
    for slide in "p", "q":
        put(tmp_path / slide, [*fine, *(f"{name}.png" for name in coarse)])
    assert counts(tmp_path) == {"p": 3, "q": 3} and counts(tmp_path / "p") == {"p": 3}
    assert train_on(tmp_path, ["p", "q"])[0]["q"] == [f"q/{name}" for name in fine]


def test_slides_that_are_only_named_like_tiles_stay_apart(tmp_path):
    put(tmp_path, ["3_1.png", "3_1/0_0.png", "4_1.png", "4_1/0_0.png"])
    assert counts(tmp_path) == {"3_1": 1, "4_1": 1}


def test_a_folder_for_each_scale_is_asked_about(tmp_path):
    put(tmp_path, ["p/5x/0.png", "p/20x/0.png", "p/20x/1.png"])
    assert "one slide at several scales; name one" in find(tmp_path)[1][tmp_path.name]
    assert counts(tmp_path / "p/20x") == {"20x": 2}


@pytest.mark.parametrize(
    "names",
    [
        ["c-2.svs.partial"],
        ["c-2.svs.crdownload"],
        ["c-2.tif.part"],
        ["c-2.svs_.gstmp"],
        ["c-2.svs.aria2", "c-2.svs"],
        ["c-2.svs.download/c-2.svs"],
    ],
)
def test_an_unfinished_download_is_named_and_its_case_lacks_it(tmp_path, names):
    put(tmp_path, ["c-1.svs", *names])
    (tmp_path / "logs").mkdir()
    sources, failed, said = find(tmp_path)
    assert list(sources) == ["c-1"] and not failed
    assert Path(names[0]).parts[0] in said and "unfinished downloads" in said

    write_table(tmp_path / "captions.csv", [("id", "text"), ("c", "A")])
    for path in tmp_path, tmp_path / "c-1.svs":
        assert find(path)[0]["c-1"].missing == ["c-2"]


@pytest.mark.parametrize("suffix", [".vms", ".VMU"])
def test_the_files_that_an_index_names_belong_to_it(tmp_path, suffix):
    index = "ImageFile=s.jpg\r\nImageFile(1,0)=right half.jpg\r\nMapFile=m.jpg\r\nNoLayers=1\r\n"
    put(tmp_path, ["s.jpg", "right half.jpg", "m.jpg", "1/0.png"])
    write(tmp_path, [f"s{suffix}"], f"[Virtual Microscope Specimen]\r\n{index}")
    for paths in [tmp_path], sorted(tmp_path.iterdir()):
        sources, failed, _ = find(*paths)
        assert sorted(sources) == ["1", "s"] and not failed and sources["s"].files == [f"{tmp_path}/s{suffix}"]


@pytest.mark.parametrize("ending", ["features.npy", "features.0.npy"])
def test_positions_belong_to_the_features_beside_them(tmp_path, ending):
    put(tmp_path, [f"{slide}.{end}" for slide in "pq" for end in (ending, "position.npy")])
    files, said = train_on(tmp_path, ["p", "q"])
    assert files == {"p": [f"p.{ending}"], "q": [f"q.{ending}"]} and said.count("TIAToolbox's positions") == 1
    for paths in [tmp_path], sorted(tmp_path.iterdir()):
        sources, failed, said = find(*paths, features=True)
        assert list(sources) == ["p", "q"] and not failed


@pytest.mark.parametrize("pattern", ["{}.h5", "{}.svs", "{}.tif", "{}/0.jpg", "patches/{}_c0ffee.png"])
def test_lfs_pointers_are_named_once(tmp_path, pattern):
    write(tmp_path, [pattern.format(slide) for slide in "pqr"], POINTER)
    once = "a Git LFS pointer.*git lfs pull.*2 more"
    with pytest.raises(InputError, match=once):
        train_on(tmp_path, ["p", "q", "r"])
    sources, failed, _ = find(tmp_path)
    assert not sources and re.search(once, failed.pop(tmp_path.name)) and not failed


def test_lfs_pointers_among_photos_and_among_sound_files(tmp_path):
    write(tmp_path, ["a.jpg", "b.jpg", "c.ndpi"], POINTER)
    assert "git lfs pull" in str(find_photos([tmp_path])[0].error)
    with pytest.raises(InputError, match="git lfs pull.*1 more"):
        readable([Photo(id=name, text="A", path=tmp_path / name, split="") for name in ("a.jpg", "b.jpg")], None)

    put(tmp_path, ["d.png"])
    assert len(find_photos([tmp_path])[0].sources) == 3
    for read, name in (open_image, "a.jpg"), (open_scan, "c.ndpi"):
        with pytest.raises(INPUT_ERRORS, match=f"{name}: a Git LFS pointer"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "text", "remedy"),
    [
        ("{}.zarr/tables/t/.zattrs", "{}", "feature table as .npy or .h5"),
        ("bags/{}.csv", "header\n" + ",".join(["-1.5e-03", "0.0"] * 6), "features, save .* .npy, .pt or .h5"),
        ("{}.parquet", "", "features, save .* .npy, .pt or .h5"),
        ("{}.zip", "", "unpack them"),
        ("{}.tar.gz", "", "unpack them"),
    ],
)
def test_features_and_archives_that_are_not_read_are_named_and_fail_no_slide(tmp_path, pattern, text, remedy):
    write(tmp_path, [pattern.format(slide) for slide in "pq"], text)
    with pytest.raises(InputError, match=f"/p\\..*{remedy}"):
        train_on(tmp_path, ["p", "q"])
    assert re.search(remedy, find(tmp_path)[1][tmp_path.name])

    put(tmp_path, ["r.svs"])
    write_table(tmp_path / "sizes.csv", [("id", "size"), ("r", "1.5")])
    sources, failed, said = find(tmp_path)
    assert list(sources) == ["r"] and not failed and re.fullmatch(f"left out 2 .*{remedy}", said)


def test_archives_and_large_unknown_files_are_named_whatever_the_ids(tmp_path):
    put(tmp_path, ["shard-0.tar", "a.xyz", "b.xyz"])
    os.truncate(tmp_path / "a.xyz", 2**26)
    with pytest.raises(InputError, match=r"no id matches.*a\.xyz.*shard-0\.tar.*unpack"):
        train_on(tmp_path, ["p"])
    assert "unpack them" in str(find_photos([tmp_path / "shard-0.tar"])[0].error)


def test_one_name_in_every_folder_shows_the_flag_that_settles_it(tmp_path):
    put(tmp_path / "in", ["x/scans/HE.svs", "y/scans/HE.svs", "y/scans/PAS.vsi"])
    (contents,) = SlideFinder("auto", 8).find([tmp_path / "in"])
    with pytest.raises(InputError, match=r"the id 'HE'.*\(x, y, \.\.\.\).*--cases FILE"):
        distinct(contents.sources)
    write(tmp_path, ["cases.txt"], "x\ny\n")
    assert list(find(tmp_path / "in", cases=tmp_path / "cases.txt")[0]) == ["x", "y"]


# Photo libraries


def photo_ids(*paths):
    return [source.id for source in distinct(source for one in find_photos(paths) for source in one.sources)]


def test_a_folder_is_all_its_photos_at_any_depth_by_their_paths(tmp_path):
    names = ["top.png", "a/1.png", "a/ski_mask.png", "b/1.png", "b/c/d/e/f/g/1.png", "masks/1.png"]
    put(tmp_path, [*names, ".trash/1.png", "a/._1.png", "a/@eaDir/1.png", "a/1.txt"])
    (tmp_path / "b/c/up").symlink_to("../..")
    assert photo_ids(tmp_path) == names
    assert photo_ids(tmp_path / "a") == ["1.png", "ski_mask.png"]
    assert sorted(walk.files_below(tmp_path)) == sorted(f"{tmp_path}/{name}" for name in [*names, "a/1.txt"])
    assert list(walk.files_below(tmp_path / "top.png")) == [f"{tmp_path}/top.png"]


def test_paths_whose_photos_share_names_get_the_ids_of_the_folder_above(tmp_path):
    put(tmp_path, ["a/1.png", "a/2.png", "b/1.png", "c/3.png"])
    a, b, c = (tmp_path / name for name in "abc")
    assert photo_ids(a, c) == photo_ids(a, c, a / "1.png") == ["1.png", "2.png", "3.png"]
    assert photo_ids(a, b, c) == photo_ids(tmp_path, a) == photo_ids(tmp_path)
    assert photo_ids(a / "1.png", b / "1.png") == ["a/1.png", "b/1.png"]


def test_what_looks_like_a_photo_and_cannot_be_read_fails_with_its_remedy(tmp_path, monkeypatch):
    put(tmp_path, ["a/1.png", "a/2.HEIC", "a/3.jpg.part", "locked/1.png", "a/scan.svs", "a/old.zip"])
    Image.fromarray(np.zeros((4, 4, 3), np.uint8)).save(tmp_path / "a/4.nef", "TIFF")  # Pillow reads its thumbnail
    write(tmp_path, ["a/5.avif"], "not decoded")
    for name in "a/6.jpg", "album":
        (tmp_path / name).symlink_to("gone")
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scandir(f"{path}/gone" if Path(path).name == "locked" else path))

    model = plaincap.load(PINNED / "ptsn.pt")
    errors = {one.id: one.error for one in model.caption_all([tmp_path, tmp_path / "a/4.nef"])}
    remedies = dict.fromkeys(["a/2.HEIC", "a/4.nef", "4.nef", "a/5.avif"], "as JPEG or PNG")
    remedies |= {
        "a/3.jpg.part": "repeat the download",
        "a/6.jpg": "nowhere",
        "album": "nowhere",
        "locked": "permissions",
    }
    assert errors.pop("a/1.png") is None and errors.keys() == remedies.keys()
    assert all(remedy in errors[name] for name, remedy in remedies.items())

    said = []
    find_photos([tmp_path], said.append)
    assert "scan.svs" in said[0] and "old.zip" in said[1]
