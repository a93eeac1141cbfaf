"""Which files make which slide, and which id it has: in training, captioning and scoring alike."""

import io
import os
import random
import struct
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import write_pyramid
from slide_paths import find_slides
from toys import ROOT, write_table

import plaincap
from data.discovery import inputs, walk
from data.discovery.ids import Closeness, Ids
from data.discovery.inputs import SlideFinder
from data.discovery.slides import LISTED, Source, find_table, match_table, resolve, slides_of
from data.errors import InputError
from data.tables.table import CaseTable, Row
from engine.pairing import match_names

PINNED = ROOT / "tests/format1"
UUID = "0a1b2c3d-0000-4aaa-8bbb-0123456789ab"


def png(side):
    buffer = io.BytesIO()
    Image.new("RGB", (side, side), "pink").save(buffer, "PNG")
    return buffer.getvalue()


PATCH = png(8)


def put(root, names, seed=0):
    """A file for each name. Its features depend on its stem and the seed; `_patches.h5` has coordinates alone."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        bag = np.random.default_rng([seed, *path.stem.encode()]).normal(size=(3, 4)).astype(np.float32)
        if path.suffix == ".npy":
            np.save(path, bag)
        elif path.suffix == ".pt":
            torch.save(torch.from_numpy(bag), path)
        elif path.suffix == ".h5":
            with h5py.File(path, "w") as file:
                file["coords"] = np.zeros((3, 2), int)
                if not name.endswith("_patches.h5"):
                    file["feats"] = bag
        else:
            path.write_bytes(PATCH)


def train_on(root, ids, **options):
    """id -> its files, and what was said."""
    said = []
    sources = match_table(root / "captions.csv", ids, said.append, **options)
    return {name: [os.path.relpath(file, root) for file in one.files] for name, one in sources.items()}, "\n".join(said)


def counts(path, layout="auto"):
    return {source.id: len(source.files) for source in find_slides(path, layout, 8)}


@pytest.mark.parametrize(
    ("ids", "name", "expected", "closeness"),
    [
        (["a", "A"], "A", "A", Closeness.EXACT),
        (["é"], "e\u0301", "é", Closeness.EXACT),
        (["a.svs"], "a", "a.svs", Closeness.SPELLING),
        (["a.svs", "A.svs"], "A", "A.svs", Closeness.SPELLING),
        (["wsi\\a.ome.tif"], "a", "wsi\\a.ome.tif", Closeness.SPELLING),
        (["12.0", "120.0"], "12", "12.0", Closeness.SPELLING),
        (["Ｓ１"], "s1", "Ｓ１", Closeness.SPELLING),
        ([f"T-1-DX1.{UUID}"], "T-1-DX1", f"T-1-DX1.{UUID}", Closeness.SPELLING),
        (["T-1", "T-1-DX1", "T-10"], f"T-1-DX1.{UUID}", "T-1-DX1", Closeness.PART),
        (["T-1", "T-10"], "T-10 b", "T-10", Closeness.PART),
        (["T-1"], "T-10-DX1", None, None),
        (["7"], "007", None, None),
        (["a.1"], "a", None, None),
    ],
)
def test_the_rule_for_ids(ids, name, expected, closeness):
    match = Ids(ids).match(name)
    assert (match[:2] if match else (None, None)) == (expected, closeness)


def test_a_name_that_fits_two_ids_is_refused_unless_its_folder_tells(tmp_path):
    with pytest.raises(InputError, match="could be the id 'a.svs' or 'a.ndpi'"):
        Ids(["a.svs", "a.ndpi"]).match("a")
    put(tmp_path, ["x/a.npy", "y/a.npy"])
    assert train_on(tmp_path, ["x/a.svs", "y/a.svs"])[0] == {"x/a.svs": ["x/a.npy"], "y/a.svs": ["y/a.npy"]}
    put(tmp_path, ["1.npy", "1.svs.npy"])
    with pytest.raises(InputError, match="could both be '1.0'"):
        train_on(tmp_path, ["1.0"])


def test_of_two_formats_the_one_that_the_table_names_is_used(tmp_path):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("a.svs", "A")])
    put(tmp_path, ["a.ndpi", "a.svs"])
    assert train_on(tmp_path, ["a.svs"])[0] == {"a.svs": ["a.svs"]}
    assert find_slides(tmp_path, "auto", 8) == [Source("a", "slide", [str(tmp_path / "a.svs")])]


def test_two_sets_are_listed_and_files_settles_it(tmp_path):
    put(tmp_path, ["20x/features_a/p.h5", "20x/features_a/q.h5"])
    put(tmp_path, ["20x/features_b/p.pt"], seed=1)
    with pytest.raises(InputError, match=r"features_a \(2 slides\), .*features_b \(1 slides\); name one with --files"):
        train_on(tmp_path, ["p", "q"])
    assert train_on(tmp_path, ["p", "q"], files=tmp_path / "20x/features_b")[0] == {"p": ["20x/features_b/p.pt"]}

    # The usual place wins, and says so.
    put(tmp_path, ["features/p.npy"], seed=2)
    files, said = train_on(tmp_path, ["p", "q"])
    assert files["p"] == ["features/p.npy"] and "--files" in said


def test_captioning_takes_the_set_that_training_takes_or_asks_as_it_does(tmp_path):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("p", "A"), ("q", "B")])
    put(tmp_path, ["20x/features_a/p.h5", "20x/features_a/q.h5"])
    put(tmp_path, ["20x/features_b/p.pt", "20x/features_b/q.pt"], seed=1)
    with pytest.raises(InputError, match=r"features_a \(2 slides\), .*features_b \(2 slides\); name one"):
        counts(tmp_path)

    put(tmp_path, ["features/p.npy", "features/q.npy"], seed=2)
    said = []
    (contents,) = SlideFinder("auto", 8, notice=said.append).find([tmp_path])
    captioned = {source.id: [os.path.relpath(file, tmp_path) for file in source.files] for source in contents.sources}
    assert captioned == train_on(tmp_path, ["p", "q"])[0] == {"p": ["features/p.npy"], "q": ["features/q.npy"]}
    assert "left out 4" in said[-1]

    # Sets that are asked for one by one are not chosen between.
    found = SlideFinder("auto", 8).find([tmp_path / "features", tmp_path / "20x/features_b"])
    assert [len(contents.sources) for contents in found] == [2, 2]


def test_training_and_captioning_look_equally_deep_and_say_so(tmp_path):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("p", "A"), ("q", "B")])
    put(tmp_path, ["a/b/c/d/p.npy", "a/b/c/d/e/q.npy"])
    files, said = train_on(tmp_path, ["p", "q"])
    (contents,) = SlideFinder("auto", 8).find([tmp_path])
    assert list(files) == [source.id for source in contents.sources] == ["p"]
    assert "over 4 folders deep" in said and "over 4 folders deep" in contents.lost["e"]
    assert counts(tmp_path / "a") == {"p": 1, "q": 1}


@pytest.mark.parametrize(
    "names", [["tiles/1_0.jpg", "tiles/1_1.jpg", "tiles/2_0.jpg"], ["1/HE/0.jpg", "1/HE/more/0.jpg", "2/HE/0.jpg"]]
)
def test_captioning_a_training_folder_makes_the_same_bags(tmp_path, names):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("1", "A"), ("2", "B")])
    put(tmp_path, names)
    trained = {name: len(files) for name, files in train_on(tmp_path, ["1", "2"])[0].items()}
    assert counts(tmp_path) == trained == {"1": 2, "2": 1}


def test_previews_and_coordinates_alone_are_nothing_to_train_on_or_caption(tmp_path):
    put(tmp_path, ["masks/p.jpg", "pictures/p.jpg", "patches/p.h5_patches.h5", "patches/p_patches.h5"])
    with pytest.raises(InputError, match="no id matches.*left out"):
        train_on(tmp_path, ["p"])
    for path in (tmp_path, tmp_path / "masks"):
        with pytest.raises(InputError, match="previews and masks are not tissue|coordinates"):
            counts(path)
    assert counts(tmp_path / "masks", "one") == {"masks": 1}


@pytest.mark.parametrize(
    ("names", "slides"),
    [
        ("a_1 [d=2,x=0,y=0,w=8,h=8]|a_1 [d=2,x=8,y=0,w=8,h=8]|b [d=2,x=0,y=0,w=8,h=8]", {"a_1": 2, "b": 1}),
        ("00000x_00256y|00256x_00256y", {"in": 2}),
        ("a_x0_y0|a_x1_y0|b_x0_y0", {"a": 2, "b": 1}),
        ("a-0-224|a-224-224|b-448-0", {"a": 2, "b": 1}),
        ("a_1031_77|a_1287_333|b_5_9", {"a": 2, "b": 1}),
        ("0_0|1_0|12_3", {"in": 3}),
        ("in_0_0|in_1_0", {"in": 2}),
        ("a_1_0|a_1_1|b_1_0", {"a_1": 2, "b_1": 1}),
        ("tile_(0.0, 0.0)|tile_(256.0, 0.0)", {"in": 2}),
        ("tile_0_level0_0-0-8-8|tile_1_level0_8-0-16-8", {"in": 2}),
        ("cut/a_x0_y0|cut/a_x1_y0|cut/b_x0_y0", {"a": 2, "b": 1}),
        ("a/0|a/1|a/thumbnail|a/0_mask|a/5x/0", {"a": 2}),
        ("slide_1_1|slide_1_2|slide_2_1", None),
        ("a_3_7|a_4_7|b_5_2", None),
        ("a_0_0|a_1_0|b_0_0", None),
        ("a_1_00|a_2_00|b_1_00", None),
        ("GT18_1_5|GT18_2_5", None),
        ("1_00|2_00", None),
    ],
)
def test_tiles_as_tilers_name_them(tmp_path, names, slides):
    put(tmp_path / "in", [f"{name}.png" for name in names.split("|")])
    if slides:
        assert counts(tmp_path / "in") == slides
    else:
        with pytest.raises(InputError, match="are either of .*--layout many"):
            counts(tmp_path / "in")


@pytest.mark.parametrize("sign", "_-")
def test_what_the_question_about_tiles_offers_gives_each_reading(tmp_path, sign):
    put(tmp_path / "in", [f"{name}.png".replace("_", sign) for name in ("a_0_0", "a_0_1", "a_1_0", "b_0_0")])
    by_count = {f"a{sign}0": 2, f"a{sign}1": 1, f"b{sign}0": 1}
    with pytest.raises(InputError, match="--cases TABLE") as question:
        counts(tmp_path / "in")
    assert ("--layout many" in str(question.value)) == (counts(tmp_path / "in", "many") == by_count)

    for expected in ({"a": 3, "b": 1}, by_count):
        (tmp_path / "ids.txt").write_text("\n".join(expected))
        (contents,) = SlideFinder("auto", 8, cases=tmp_path / "ids.txt").find([tmp_path / "in"])
        assert {source.id: len(source.files) for source in contents.sources} == expected


@pytest.mark.parametrize("neighbour", ["b_2", "b-2", "b 2_x"])
def test_an_unlisted_neighbour_joins_no_slide(tmp_path, neighbour):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("a", "A"), ("b", "B"), ("c", "C")])
    put(tmp_path, [f"patches/{name}_01.jpg" for name in ("a", "b", "c", neighbour)])
    files, said = train_on(tmp_path, ["a", "b", "c"])
    assert files["b"] == ["patches/b_01.jpg"] and f"{neighbour}_01.jpg" in said
    assert counts(tmp_path) == dict.fromkeys(["a", "b", "c", neighbour], 1)


def test_numbered_patches_are_not_the_numbered_slides_of_a_table(tmp_path):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("1", "A"), ("2", "B")])
    put(tmp_path, [f"{slide}/{patch}.jpg" for slide in ("1", "2", "new") for patch in (1, 2)])
    assert counts(tmp_path) == {"1": 2, "2": 2, "new": 2} and counts(tmp_path / "new") == {"new": 2}


def test_a_scan_is_no_patch_whatever_its_name(tmp_path):
    put(tmp_path, [f"a_{i}.png" for i in range(9)])
    (tmp_path / "a_4.png").write_bytes(png(2100))
    write_pyramid(tmp_path / "b_1.ome.tif", 1024)
    found = {source.id: (source.kind, len(source.files)) for source in find_slides(tmp_path, "auto", 8)}
    assert found == {tmp_path.name: ("patches", 8), "a_4": ("slide", 1), "b_1": ("slide", 1)}


def dicom(path, series, weight):
    """A header in which another series is referred to before the file's own."""

    def uid(value):
        return struct.pack("<HH2sH", 0x20, 0xE, b"UI", len(value)) + value

    sequence = struct.pack("<HH2sHI", 8, 0x1115, b"SQ", 0, 2**32 - 1) + struct.pack("<HHI", 0xFFFE, 0xE000, 2**32 - 1)
    sequence += uid(b"9.99") + struct.pack("<HHI", 0xFFFE, 0xE00D, 0) + struct.pack("<HHI", 0xFFFE, 0xE0DD, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(128) + b"DICM" + sequence + uid(series) + bytes(weight))


def test_a_dicom_slide_is_its_series(tmp_path):
    for name, series, weight in [
        ("a/1.2.3", b"1.10", 1),
        ("a/1.2.4", b"1.10", 9),
        ("both/p.dcm", b"1.20", 1),
        ("both/q.dcm", b"1.30", 1),
        ("both/r.dcm", b"1.20", 9),
    ]:
        dicom(tmp_path / name, series, weight)
    sources = find_slides(tmp_path, "auto", 8)
    assert {one.id: [Path(file).name for file in one.files] for one in sources} == {
        "a": ["1.2.4", "1.2.3"],
        "p": ["r.dcm", "p.dcm"],
        "q": ["q.dcm"],
    }
    assert train_on(tmp_path, ["a"])[0] == {"a": ["a/1.2.4", "a/1.2.3"]}
    assert sum(len(one.sources) for one in SlideFinder("auto", 8).find(sorted(tmp_path.glob("both/*")))) == 2


def test_what_cannot_be_read_is_named_and_the_rest_goes_on(tmp_path, monkeypatch):
    (tmp_path / "good").symlink_to(PINNED / "sgmt/slide-000")
    put(tmp_path, ["b.kfb", "c.ome.zarr/0/0", "locked/0.jpg", "lost+found/0.jpg"])
    for name, target in {"d.ndpi": "gone", "e": "e", "loop": ".", "up": ".."}.items():
        (tmp_path / name).symlink_to(target)
    scandir = os.scandir

    def refusing(path):
        if Path(path).name in ("locked", "lost+found"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    results = {one.id: one.error for one in plaincap.load(PINNED / "sgmt.pt").caption_all(tmp_path)}
    assert results.pop("good") is None and results.keys() == {"b", "c", "d", "e", "locked"}
    assert ".kfb slides" in results["b"] and "leads nowhere" in results["d"] and "Permission" in results["locked"]
    files, said = train_on(tmp_path, ["good", "b"])
    assert list(files) == ["good"] and all(f"{tmp_path}/{name}" in said for name in ("b.kfb", "e", "up", "lost+found"))


def test_a_photo_in_an_unread_format_gets_a_result_that_says_so(tmp_path):
    put(tmp_path, ["a.png", "b.heif", "notes.txt"])
    model = plaincap.load(PINNED / "ptsn.pt")
    good, bad = model.caption_all(tmp_path)
    assert good.status == "ok" and bad.id == "b.heif" and "save them as JPEG" in bad.error
    with pytest.warns(UserWarning, match="b.heif"):
        assert model.caption(tmp_path) == good


def test_many_folders_read_the_table_once_and_a_folder_of_patches_opens_one(tmp_path, monkeypatch):
    ids = [f"s{i}" for i in range(20)]
    write_table(tmp_path / "captions.csv", [("id", "text"), *((name, "A") for name in ids)])
    put(tmp_path, [f"{name}/{i}.png" for name in ids for i in range(5)])
    calls = []
    for module, name in ((inputs, "read_captioned_cases"), (walk, "image_size")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, real=real, name=name: calls.append(name) or real(path))
    assert [one.sources[0].id for one in SlideFinder("auto", 8).find([tmp_path / name for name in ids])] == ids
    assert calls.count("read_captioned_cases") == 1 and calls.count("image_size") == len(ids)


# Generated layouts. Each is a pattern for a slide's files, and perhaps one for a copy of them in another format.
LAYOUTS = [
    (["features/{slide}.npy"], []),
    (["f/h5_files/{slide}.h5"], ["f/pt_files/{slide}.pt"]),
    (["job/20x/features_uni/{slide}.h5"], ["job/20x/patches/{slide}_patches.h5", "job/contours/{slide}.jpg"]),
    (["out/{slide}.h5"], ["out/{slide}.jpg"]),
    (["wsi/{slide}.svs"], ["wsi/{slide}.vmu", "wsi/{slide}_mask.tif", "small/{slide}.png"]),
    (["{folder}/{slide}.svs"], ["{folder}/notes.pkl"]),
    (["cases/{case}/{block}.svs"], []),
    (["cases/{case}/{block}/0_0.png", "cases/{case}/{block}/0_1.png"], []),
    (["{slide}/1.jpg", "{slide}/2.jpg"], ["{slide}/thumbnail.jpg", "{slide}.png"]),
    (["patches/{slide}_0a1b2c.jpg", "patches/{slide}_3d4e5f.jpg"], []),
    (["tiles/{slide} [x=0,y=0,w=8,h=8].png", "tiles/{slide} [x=8,y=0,w=8,h=8].png"], []),
]
NAMES = ["s{}", "{}", "TCGA-AB-{}", "é_{}", "H.{} b"]
SPELLINGS = [str, "{}.svs".format, str.upper, lambda name: f"{name}.0" if name.isdecimal() else f"scans/{name}.ome.tif"]


@pytest.mark.parametrize("seed", range(66))
def test_each_file_is_used_once_or_named_and_all_three_agree_on_ids(tmp_path, seed):
    # Draw a cohort, and note which id each file truly has. The last case is not in the table.
    rng = random.Random(seed)
    patterns, extras = LAYOUTS[seed % len(LAYOUTS)]
    naming, spell = rng.choice(NAMES), rng.choice(SPELLINGS)
    form = rng.choice(["NFC", "NFD"])
    sign = rng.choice(["", "", "-", "_", " "])  # between a case and its slide, where there are cases
    cases = [naming.format(number) for number in rng.sample([1, 2, 10, 11, 12, 100, 101], rng.randint(4, 6))]
    truth, written = {}, set()
    for case in cases:
        for block in ["HE", "PAS", "Ki"][: rng.randint(1, 3) if sign else 1]:
            parts = {"case": case, "block": block, "slide": case + sign + block if sign else case}
            parts["folder"] = f"{rng.getrandbits(32):x}"
            for pattern in [*patterns, *(extra for extra in extras if rng.random() < 0.8)]:
                name = unicodedata.normalize(form, pattern.format(**parts))
                put(tmp_path, [name])
                written.add(str(tmp_path / name))
                if pattern in patterns and case != cases[-1]:
                    truth.setdefault(spell(case), set()).add(str(tmp_path / name))
    write_table(tmp_path / "captions.csv", [("id", "text"), *((name, "A") for name in truth)])

    # Training
    table = CaseTable(Ids(truth), folder=tmp_path)
    left_out = resolve([tmp_path], lambda _: table, LISTED, 8)[0].left_out
    sources = match_table(tmp_path / "captions.csv", list(truth), lambda _: None)
    used = {name: source.files for name, source in sources.items()}
    assert {name: set(files) for name, files in used.items()} == truth
    assert sorted([*sum(used.values(), []), *(one.path for one in left_out)]) == sorted(written)

    # Captioning, of the whole folder or of what a shell makes of folder/*
    search = SlideFinder("auto", 8, features=patterns[0].endswith((".npy", ".h5")))
    (contents,) = search.find([tmp_path])
    captioned = [file for source in contents.sources for slide in slides_of(source) for file in slide.files]
    assert sorted([*captioned, *(one.path for one in contents.left_out)]) == sorted(written)
    if "{slide}.png" not in extras:
        folders = sorted(path for path in tmp_path.iterdir() if path.is_dir())
        apart = [source for one in SlideFinder("auto", 8).find(folders) for source in one.sources]
        assert {frozenset(one.files) for one in apart} >= {frozenset(files) for files in truth.values()}

    # Scoring
    matches = match_names([one.id for one in contents.sources], dict.fromkeys(truth, Row("", "A")))
    paired = [(matches[one.id].id, set(one.files)) for one in contents.sources if one.id in matches]
    assert len(paired) == len(truth) and dict(paired) == truth


@pytest.mark.parametrize(
    ("names", "layout", "slides"),
    [
        (["tile_0_1.png", "tile_1_1.png"], "auto", {"in": 2}),
        (["512_256.png", "0_256.png", ".DS_Store", "._0_256.png", "Thumbs.db"], "auto", {"in": 2}),
        (["x0_y1.png", "x1_y1.png"], "auto", {"in": 2}),
        (["patch_001.JPG", "patch_002.jpg"], "auto", {"in": 2}),
        (["a b.png", "é.png"], "auto", {"in": 2}),
        (["007_c15fe5.jpg", "007_0a1b2c.jpg", "008_ffffff.jpg"], "auto", {"007": 2, "008": 1}),
        (["GT18-1_00.jpg", "GT18-1_01.jpg", "GT19-1_00.jpg"], "auto", {"GT18-1": 2, "GT19-1": 1}),
        (["s_1_00.jpg", "s_2_00.jpg"], "many", {"s_1": 1, "s_2": 1}),
        (["tumour_1.jpg", "stroma_1.jpg"], "one", {"in": 2}),
        (["a/tumour_1.jpg", "a/stroma_1.jpg", "b.1/x.png"], "auto", {"a": 2, "b.1": 1}),
        (["a.svs", "b.2.ndpi"], "auto", {"a": 1, "b.2": 1}),
        (["patches/a_c15fe5.jpg", "patches/b_c15fe5.jpg"], "auto", {"a": 1, "b": 1}),
    ],
)
def test_how_a_folder_is_read(tmp_path, names, layout, slides):
    put(tmp_path / "in", names)
    assert {source.id: len(source.files) for source in find_slides(tmp_path / "in", layout, 8)} == slides


@pytest.mark.parametrize(
    "pattern", ["patches_captions/{}_{}.jpg", "deeper/patches/{}_{}.JPG", "{}/{}.png", "slides/{}/{}.png"]
)
def test_table_ids_find_their_patches(tmp_path, pattern):
    ids, said = ["007", "7", "a", "a_1", "b.2", "é", "lost"], []
    put(tmp_path, [pattern.format(name.replace("é", "e\u0301"), tail) for name in ids[:-1] for tail in ("ff", "0e")])
    (tmp_path / "captions.csv").touch()
    sources = match_table(find_table(tmp_path), ids, said.append)
    assert {name: len(source.files) for name, source in sources.items()} == dict.fromkeys(ids[:-1], 2)
    assert len(said) == 1 and "1 of 7" in said[0] and "lost" in said[0]


def test_ids_that_match_nothing_show_an_id_and_a_file(tmp_path):
    put(tmp_path, ["patches/other_ff.jpg"])
    with pytest.raises(InputError, match=r"'mine'.*other_ff\.jpg"):
        match_table(tmp_path / "captions.csv", ["mine"], print)
