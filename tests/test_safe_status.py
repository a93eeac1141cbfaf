"""`ok` is earned: what was not read, and a model that has shown nothing, each make a caption uncertain."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageChops
from pyramids import GLASS, texture, write_slide
from scipy.stats import binomtest
from toys import ROOT, arguments, lines, write_bags, write_table

import caption
import plaincap
import train_ptsn
import train_sgmt
from data.scans import open_scan
from data.tiling import Slide

PINNED = ROOT / "tests/format2"
SURE = ["--lr", 0.02, "--epochs", 6, "--votes", 10, "--infer-patches", 64, "--train-patches", 16]


def train(data, out, *more):
    assert train_sgmt.main(arguments("sgmt", data, out, *more)) == 0
    return out / "model.pt"


def lenient(path):
    """A model whose confidence and distance never speak against a caption, so that other reasons show."""
    model = plaincap.load(path)
    model.checkpoint.doubt |= {"threshold": 0.0, "farthest": 1e9}
    model.checkpoint.rule = None
    model.checkpoint.subtypes = []
    return model


@pytest.fixture(scope="module")
def voter(tmp_path_factory):
    root = tmp_path_factory.mktemp("voter")
    return train(write_bags(root / "data", ["train"] * 16 + ["val"] * 12 + ["test"] * 2, rows=40), root / "run", *SURE)


@pytest.fixture(scope="module")
def pixels():
    """A released model of 32-pixel patches."""
    return lenient(PINNED / "runs/fast-finished/model.pt")


def patches(folder, count, side=32):
    folder.mkdir()
    for i in range(count):
        texture((side, side), seed=i).save(folder / f"p{i}.png")
    return folder


@pytest.mark.parametrize(("broken", "status"), [(0, "ok"), (2, "ok"), (5, "uncertain"), (30, "uncertain")])
def test_truncated_patches_are_named_and_more_than_a_tenth_is_uncertain(pixels, tmp_path, broken, status):
    folder = patches(tmp_path / "slide", 40)
    for i in range(broken):
        (folder / f"p{i}.png").write_bytes((folder / f"p{i}.png").read_bytes()[:80])
    result = pixels.caption(folder)
    assert result.status == status and ("p0.png" in str(result.warnings)) == bool(broken)


def test_patches_in_a_format_that_is_not_read_count_as_lost(pixels, tmp_path):
    folder = patches(tmp_path / "slide", 4)
    for name in "ab":
        (folder / f"{name}.heic").write_bytes(b"ftypheic")
    result = pixels.caption(folder)
    assert (result.status, result.patches_used, result.patches_total) == ("uncertain", 4, 6)


def test_patches_in_a_folder_below_a_slides_own_count_as_lost(pixels, tmp_path):
    patches(tmp_path / "plain", 4)
    patches(patches(tmp_path / "slide", 4) / "tumour", 2)
    plain, slide = pixels.caption_all(tmp_path)
    assert (plain.status, slide.status) == ("ok", "uncertain") and slide.warnings[0].endswith("tumour")


@pytest.mark.parametrize("size", [(96, 96), (70, 40), (33, 100)])
def test_a_large_tile_is_cut_up_so_that_every_pixel_is_read(tmp_path, size):
    from data.bags import PatchFiles

    width, height = size
    y, x = np.indices((height, width))
    Image.fromarray(np.dstack([x, y, x * 0]).astype(np.uint8)).save(tmp_path / "tile.png")
    bag = PatchFiles("slide", [str(tmp_path / "tile.png")], 32)
    seen = {tuple(pixel) for patch in bag.read(list(range(len(bag)))) for pixel in patch.reshape(-1, 3).tolist()}
    assert len(seen) == width * height and len(bag) == -(-width // 32) * -(-height // 32)


def test_large_tiles_in_files_and_in_memory_give_the_same_result(pixels, tmp_path):
    folder = patches(tmp_path / "slide", 2, side=96)
    array = np.stack([Image.open(path) for path in sorted(folder.iterdir())])
    from_files, from_memory = pixels.caption(folder), pixels.caption(array, id="slide")
    assert from_files.patches_total == from_memory.patches_total == 18
    assert from_files.confidence == from_memory.confidence
    assert {patch["file"] for patch in from_files.top_patches} <= {"p0.png", "p1.png"}


def biopsy():
    picture = Image.new("RGB", (384, 320), GLASS)
    picture.paste(texture((256, 192)), (64, 64))
    return picture


@pytest.mark.parametrize("ink", ["none", "on glass", "clear green", "opaque green", "opaque black"])
def test_tissue_under_ink_is_uncertain_and_ink_on_glass_is_not(pixels, ink):
    picture, box = biopsy(), (256, 64, 320, 256)
    if ink == "clear green":
        picture.paste(ImageChops.multiply(picture.crop(box), Image.new("RGB", (64, 192), (70, 220, 130))), box)
    elif ink != "none":
        colour = (15, 15, 15) if "black" in ink else (20, 130, 70)
        picture.paste(colour, (0, 0, 384, 32) if ink == "on glass" else box)
    result = pixels.caption(picture, mpp=0.5)
    assert result.status == ("ok" if ink in ("none", "on glass") else "uncertain"), result.warnings


def test_a_small_pictures_margin_is_read():
    with Slide(texture((310, 250)), 64, 0.5, 0.5) as slide:
        assert (slide.tissue().max(axis=0) + slide.span).tolist() == [310, 250]


@pytest.mark.parametrize("kind", ["plain", "scenes", "pages", "squashed"])
def test_other_scenes_and_squashed_pixels_are_uncertain(pixels, tmp_path, kind):
    scale = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 1.0 if kind == "squashed" else 0.5}
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=kind != "pages") as file:
        for _ in range(2 if kind in ("scenes", "pages") else 1):
            file.write(np.asarray(biopsy()), photometric="rgb", metadata=scale)
    assert pixels.caption(tmp_path / "a.tif", mpp=0.5).status == ("ok" if kind == "plain" else "uncertain")


def test_votes_must_see_nine_tenths_of_a_slide(voter):
    model, rng = lenient(voter), np.random.default_rng(0)
    for rows, status in (150, "ok"), (500, "uncertain"), (5000, "uncertain"):
        result = model.caption(rng.normal(size=(rows, 8)))
        assert (result.status, result.patches_used >= 0.9 * rows) == (status, status == "ok")
    assert model.caption(rng.normal(size=(500, 8)), votes=40).status == "ok"


def test_a_released_models_record_number_is_uncertain(tmp_path):
    model = lenient(PINNED / "runs/fast-finished/model.pt")
    slide = PINNED / "data/patches/s00"
    assert model.caption(slide).status == "ok"
    words = model.checkpoint.vocabulary["words"]
    words[words.index(" Patient")] = " 20417755"
    assert model.caption(slide).status == "uncertain"


def statuses(model, folder):
    return {result.status for result in plaincap.load(model).caption_all(folder)}


@pytest.mark.parametrize("preset", ["demo", "whole"])
def test_a_model_of_noise_marks_nothing_ok(tmp_path, preset):
    rng = np.random.default_rng(1)
    kinds = ["Benign"] * 7 + ["Malignant"]
    write_table(
        tmp_path / "data/captions.csv",
        [("id", "subtype", "text"), *((i, kinds[i % 8], kinds[i % 8]) for i in range(160))],
    )
    for i in range(160):
        np.save(tmp_path / f"data/{i}.npy", rng.normal(size=(6, 8)))
    model = train(tmp_path / "data", tmp_path / "run", "--preset", preset, "--epochs", 3, "--batch", 16, "--lr", 0.02)
    assert statuses(model, tmp_path / "data") == {"uncertain"}


@pytest.mark.parametrize(("val", "patients"), [(0, 0), (2, 2), (12, 2)], ids=["none", "two slides", "two patients"])
def test_too_few_held_out_patients_prove_nothing(tmp_path, voter, val, patients):
    assert "ok" in statuses(voter, voter.parents[1] / "data")  # twelve do
    data = write_bags(tmp_path / "data", ["train"] * (16 if val else 2) + ["val"] * val, rows=40)
    header, *rows = (data / "captions.csv").read_text().splitlines()
    names = [f"v{i % patients}" if ",val," in row else f"t{i}" for i, row in enumerate(rows)]
    (data / "captions.csv").write_text("\n".join([f"{header},patient", *map(",".join, zip(rows, names, strict=True))]))
    assert statuses(train(data, tmp_path / "run", *SURE), data) == {"uncertain"}


def test_a_photo_model_that_gives_the_usual_caption_marks_nothing_ok(toy_data, tmp_path):
    data = shutil.copytree(toy_data["ptsn"], tmp_path / "data")
    rows = [
        (f"scene-{i:04}.png", "Nothing of note." if i % 9 else "A fracture.", "val" if i >= 18 else "train")
        for i in range(36)
    ]
    write_table(data / "captions.csv", [("image", "caption", "split"), *rows])
    flags = ["--epochs", 8, "--scst-epochs", 0, "--lr", 0.02, "--prototypes", "none", "--frozen"]
    assert train_ptsn.main(arguments("ptsn", data, tmp_path / "run", *flags)) == 0
    assert statuses(tmp_path / "run/model.pt", data / "images") == {"uncertain"}


def test_the_binomial_test_is_scipys():
    from engine.train.evaluate import SIGNIFICANCE, beats_guessing

    rng = np.random.default_rng(0)
    for count in rng.integers(1, 400, 300).tolist():
        chance = rng.uniform(0.05, 0.95)
        hits = int(rng.binomial(count, min(1, chance + 0.1)))
        expected = binomtest(hits, count, chance, alternative="greater").pvalue < SIGNIFICANCE
        assert beats_guessing([1.0] * hits + [0.0] * (count - hits), chance) == expected


# Part of a case

LAYOUTS = {
    "column": (
        ["x1.npy", "x2.npy", "y1.npy"],
        [("id", "case", "text"), ("x1", "X", "A"), ("x2", "X", "A"), ("y1", "Y", "A")],
    ),
    "name": (["X-1.npy", "X-2.npy", "Y-1.npy"], [("id", "text"), ("X", "A"), ("Y", "A")]),
    "folder": (["X/1.npy", "X/2.npy", "Y/1.npy"], [("id", "text"), ("X", "A"), ("Y", "A")]),
}


def cases(folder, layout):
    """The paths of case X's two slides, and of case Y's one."""
    names, table = LAYOUTS[layout]
    write_table(folder / "captions.csv", table)
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        np.save(folder / name, np.random.default_rng(seed).normal(size=(20, 8)))
    return [folder / name for name in names]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_part_of_a_case_is_uncertain_and_names_what_it_lacks(voter, tmp_path, layout):
    model = lenient(voter)
    first, second, other = cases(tmp_path, layout)
    assert [result.status for result in model.caption_all([first, second, other])] == ["ok", "ok"]
    part, whole = model.caption_all([first, other])
    assert (part.id, part.status, whole.status) == ("X", "uncertain", "ok") and part.warnings[0].endswith(second.stem)
    assert model.caption(first).status == "uncertain" and model.caption(first, cases="none").status == "ok"

    second.write_bytes(b"")
    assert next(model.caption_all(tmp_path)).status == "uncertain"


@pytest.mark.parametrize("layout", ["column", "name"])
@pytest.mark.parametrize("file", ["out.txt", "out.jsonl", "out.csv", "out.json"])
def test_another_part_of_a_case_does_not_replace_its_result(tmp_path, capsys, layout, file):
    first, second, other = cases(tmp_path / "new", layout)
    output = tmp_path / file

    def run(*paths):
        code = caption.main(
            [*map(str, [*paths, "--checkpoint", PINNED / "runs/whole-finished/model.pt", "--output", output])]
        )
        return code, output.read_text()

    _, before = run(first, other)
    assert run(second, other) == (1, before) and "one call" in capsys.readouterr().err
    code, whole = run(first, second, other)
    assert code == 0 and "lacks" in before and "lacks" not in whole
    assert run(second, other) == (0, whole)


def test_a_slide_that_comes_later_puts_its_cases_result_in_doubt(tmp_path):
    """Nothing shows the first day's call that there will be another slide."""
    (tmp_path / "ids.txt").write_text("X\n")
    for day, source in ("1", "c"), ("2", "a"):
        (tmp_path / day).mkdir()
        shutil.copy(PINNED / f"data/new/{source}.npy", tmp_path / day / f"X-{day}.npy")
    flags = ["--cases", tmp_path / "ids.txt", "--checkpoint", PINNED / "runs/whole-finished/model.pt"]
    rows = []
    for days, code in ("1", 0), ("2", 1), ("21", 0):
        paths = [tmp_path / day for day in days]
        assert caption.main(list(map(str, [*paths, *flags, "--output", tmp_path / "out.jsonl"]))) == code
        rows += lines((tmp_path / "out.jsonl").read_text())
    assert rows[1] == rows[0] | {"status": "uncertain", "warnings": ["only part of the case was read: it lacks X-2"]}
    assert rows[2]["patches_total"] == 12 and "lacks" not in json.dumps(rows[2])


# The file's own pixels, and its own glass


@pytest.mark.parametrize("writer", ["aperio", "subifds"])
def test_the_unscanned_area_has_no_say_in_the_glasss_colour(tmp_path, writer):
    picture = Image.new("RGB", (1024, 1024), (238, 224, 236))
    picture.paste(texture((256, 256)), (256, 256))
    tiles = [
        np.asarray(picture.crop((x, y, x + 256, y + 256))) if max(x, y) < 768 else None
        for y in range(0, 1536, 256)
        for x in range(0, 1536, 256)
    ]
    options = {"tile": (256, 256), "dtype": "uint8", "photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(iter(tiles), shape=(1536, 1536, 3), subifds=1 if writer == "subifds" else None, **options)
        if writer == "subifds":
            file.write(np.zeros((96, 96, 3), np.uint8), subfiletype=1, **options)
    with Slide(open_scan(tmp_path / "a.tif"), 128, 0.5, 0.5) as slide:
        assert slide.tissue().tolist() == [[256, 256], [384, 256], [256, 384], [384, 384]]


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_a_level_whose_downsample_is_not_whole_gives_its_own_pixels(tmp_path, name):
    picture = texture((1027, 771))
    level = np.asarray(picture.reduce(2))
    with Slide(open_scan(write_slide(tmp_path / name, picture, 0.25, downsamples=(1, 2))), 64, 0.5) as slide:
        places = slide.tissue()
        assert len(places) == 48
        for x, y in places.tolist():
            left, top = (round(at / ((1027 / 514 + 771 / 386) / 2)) for at in (x, y))
            assert np.array_equal(slide.read(x, y), level[top : top + 64, left : left + 64])


def test_a_damaged_tile_of_such_a_level_is_an_error(tmp_path):
    path = write_slide(tmp_path / "a.svs", texture((1027, 771)), 0.25, downsamples=(1, 2), jpeg=True)
    with tifffile.TiffFile(path) as file:
        start = file.pages[1].dataoffsets[1] + 2000
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff\xd9" * 50 + content[start + 100 :])
    with Slide(open_scan(path), 64, 0.5) as slide, pytest.raises(ValueError, match="damaged"):
        slide.read(512, 256)


def test_real_slides_keep_their_sharpness_and_lose_only_slight_tissue(shared):
    paths = [*(shared / "data/slides").glob("*.svs"), *(shared / "data/colon_slides").glob("*.tif")]
    assert len(paths) == 4
    for path in paths:
        for size, mpp in (224, 1), (224, 0.5), (300, 0.5):
            with Slide(open_scan(path), size, mpp, 0.5) as slide:
                assert slide.warnings() == []

    # OpenSlide gives a level's own pixels from the corner 0, 0. Two JPEG 2000 decoders may round apart.
    (path,) = (shared / "data/slides").glob("tcga*")
    with Slide(open_scan(path), 224, 0.5, 0.25) as slide, pytest.importorskip("openslide").OpenSlide(path) as oracle:
        level = np.asarray(oracle.read_region((0, 0), 1, oracle.level_dimensions[1]), int)[..., :3]
        for x, y in slide.tissue()[::9].tolist():
            left, top = (round(at / oracle.level_downsamples[1]) for at in (x, y))
            assert np.abs(slide.read(x, y) - level[top : top + 224, left : left + 224]).max() <= 1
