"""The decoder of --preset whole --text full: its scorer, a small focus, its evidence, and its named encoder."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyramids import texture, write_slide
from shapely import box, unary_union
from shapely.geometry import Polygon, shape
from toys import ROOT, launch, lines, same, weights, write_table

import caption
import plaincap
import train_sgmt
from data.tables.table import Row
from engine.infer.regions import outline, patch_odds, regions, rival_odds, usual_limits
from engine.train.whole_decoder import label_slides
from nets.whole import CONFIDENT, Patches
from nets.whole_decoder import STRONGEST, WholeConfig, WholeSGMT, aggregate

PINNED = ROOT / "tests/format2"
SMALL = [
    "--preset",
    "whole",
    "--text",
    "full",
    "--width",
    16,
    "--heads",
    2,
    "--hidden",
    32,
    "--device",
    "cpu",
    "--lr",
    0.01,
]
WIDTH = 24
SIGNS = {"carcinoma": slice(0, 8), "lymphoma": slice(8, 16), "necrosis": slice(16, 24)}  # the features that each raises


def flags(data, out, *more):
    return [str(part) for part in (*SMALL, "--data", data, "--out", out, *more)]


def scores(out):
    return json.loads((out / "scores.json").read_text())


def scorer(diagnoses=3, terms=1):
    torch.manual_seed(0)
    config = WholeConfig(
        9,
        0,
        "none",
        WIDTH,
        width=16,
        heads=2,
        hidden=16,
        layers=1,
        feature_dropout=0.5,
        diagnoses=diagnoses,
        terms=terms,
    )
    return WholeSGMT(config)


@given(st.integers(1, 200), st.integers(1, 70), st.integers(1, 12))
def test_a_scan_in_any_chunks_keeps_the_strongest_patches_and_the_highest_random_keys(count, chunk, sample):
    model = scorer()  # in training mode, where dropout must not sway the choice
    model.set_feature_scale(torch.randn(50, WIDTH) @ torch.randn(WIDTH, WIDTH))
    features, random_keys = torch.randn(count, WIDTH), torch.randperm(count) / count
    scan = model.score_slide(map(Patches, features.split(chunk), random_keys.split(chunk)), sample)

    logits = model.eval().scorer(model.standardise(features))
    torch.testing.assert_close(scan.logits, logits)
    strongest = logits.argsort(0, descending=True)[:STRONGEST].flatten()
    wanted = set(random_keys[strongest].tolist()) | set(sorted(random_keys.tolist())[-sample:])
    assert wanted <= set(scan.kept.random_keys.tolist()) and len(scan.kept.random_keys) <= sample + 4 * STRONGEST
    for row, lot in zip(*scan.kept, strict=True):
        assert torch.equal(row, features[random_keys == lot][0])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4))
def test_pooling_a_padded_batch_equals_each_slide_by_hand(sizes):
    logits = torch.randn(len(sizes), max(sizes), 2)
    present = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    for pooled, slide, size in zip(aggregate(logits, present, present), logits.numpy(), sizes, strict=True):
        ranked = np.sort(slide[:size], axis=0)
        assert pooled.numpy() == pytest.approx((ranked[-STRONGEST:].mean(0) + ranked.mean(0)) / 2, abs=1e-5)


def test_patch_odds_are_those_of_the_softmax():
    logits = torch.randn(20, 4)
    torch.testing.assert_close(patch_odds(logits).sigmoid(), logits.softmax(1))
    assert patch_odds(logits[:, :1]).sigmoid().eq(1).all()


@given(st.integers(1, 6), st.integers(0, 5), st.sampled_from([1, 40]))
def test_a_patch_holds_its_likeliest_diagnosis_against_the_stated_one_alone(diagnoses, stated, scale):
    stated %= diagnoses
    logits = scale * torch.randn(9, diagnoses)
    wanted = patch_odds(logits)
    for patch, likeliest in enumerate(logits.argmax(1)):
        if likeliest != stated:
            wanted[patch, likeliest] = logits[patch, likeliest] - logits[patch, stated]
    torch.testing.assert_close(rival_odds(patch_odds(logits), stated), wanted)


def test_a_new_model_weighs_a_focus_less_than_in_training_and_an_old_one_as_it_did(run):
    logits = torch.zeros(500, 1)
    logits[:STRONGEST] = 100
    new = plaincap.load(run / "model.pt").checkpoint.model
    assert new.slide_logits(logits) == pytest.approx(100 / 3 + 2 / 3)
    saved = torch.load(PINNED / "whole.pt")["config"]
    assert WholeSGMT(WholeConfig(**saved)).slide_logits(logits) == pytest.approx(100 / 2 + 1 / 2)


def test_a_region_is_no_rival_where_it_is_usual():
    """Slides of diagnosis 1 all hold tissue of diagnosis 0, and not the other way round."""
    assert usual_limits(torch.tensor([[8.0, -8.0]] * 9))[1] == pytest.approx(CONFIDENT)
    assert usual_limits(torch.tensor([[8.0, 8.0]] * 9))[0] > 8


def test_labels_are_the_subtypes_or_groups_of_captions_with_the_terms_that_vary_within_them():
    texts = ["Benign mucosa.", "Invasive carcinoma.", "Invasive carcinoma. Focal necrosis."]
    rows = [Row(str(i), texts[i % 3], "AB"[i % 3 > 0]) for i in range(30)]
    by_subtype = label_slides(rows, rows[:27], ["A", "B"], 0)
    assert [by_subtype.by_id[name] for name in ("27", "28", "29")] == [(0, [False]), (1, [False]), (1, [True])]

    by_text = label_slides(rows * 2, rows[:27], [], 0)
    groups = [by_text.by_id[str(i)].diagnosis for i in range(30)]
    assert groups == groups[:3] * 10 and groups[0] not in groups[1:3]
    assert label_slides(rows[::3], rows[::3], [], 0).diagnoses == 1


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=32), st.sampled_from([1, 224]))
def test_outlines_are_valid_polygons_that_cover_the_patches_and_nothing_else(cells, span):
    corners = [(x * span, y * span) for x, y in cells]
    polygons = []
    for region in regions(corners, span):
        outer, *holes = outline(region, span)
        polygons.append(Polygon(outer, holes))
    wanted = unary_union([box(x, y, x + span, y + span) for x, y in corners])
    assert all(polygon.is_valid for polygon in polygons) and unary_union(polygons).equals(wanted)
    assert len(polygons) == len(getattr(wanted, "geoms", [wanted]))


# Feature bags with a small focus


def bag(rng, count, **rows):
    """Noise, where `rows` says which rows carry each sign."""
    features = rng.normal(size=(count, WIDTH)).astype(np.float32)
    for sign, where in rows.items():
        features[where, SIGNS[sign]] += 4
    return features


@pytest.fixture(scope="module")
def foci(tmp_path_factory):
    """Bags of 400 rows. A tumour is 4 of them, and so is necrosis, which no subtype tells."""
    folder, rng = tmp_path_factory.mktemp("foci"), np.random.default_rng(0)
    table = [("id", "subtype", "text")]
    for i in range(90):
        subtype, necrosis = ("benign", "carcinoma", "lymphoma")[i % 3], i % 2 == 1
        rows = {subtype: slice(10, 14)} if subtype != "benign" else {}
        np.save(folder / f"s{i}.npy", bag(rng, 400, **rows, necrosis=slice(50, 50 + 4 * necrosis)))
        table.append((f"s{i}", subtype, f"It is {subtype}" + " with necrosis" * necrosis))
    write_table(folder / "captions.csv", table)
    return folder


QUICK = ["--epochs", 24, "--batch", 4, "--train-patches", 8, "--infer-patches", 8]


@pytest.fixture(scope="module")
def run(foci, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "run"
    assert train_sgmt.main(flags(foci, out, *QUICK)) == 0
    return out


def test_a_focus_of_one_percent_is_found_and_so_is_a_term_beside_the_subtype(run):
    assert scores(run)["slides"]["diagnosis_accuracy"] == 1
    assert scores(run)["systems"]["model"]["exact"] > 0.9


def test_without_subtypes_the_focus_is_found_too(foci, tmp_path):
    data = shutil.copytree(foci, tmp_path / "data")
    table = [line.split(",") for line in (data / "captions.csv").read_text().splitlines()]
    write_table(data / "captions.csv", [(name, text.removesuffix(" with necrosis")) for name, _, text in table])
    assert train_sgmt.main(flags(data, tmp_path / "run", *QUICK)) == 0
    assert scores(tmp_path / "run")["systems"]["model"]["exact"] > 0.9
    result = plaincap.load(tmp_path / "run/model.pt").caption(data / "s1.npy")
    assert result.subtype is None and result.probabilities is None and result.top_patches


def test_a_patch_that_is_torn_between_two_tumours_is_a_rival_in_a_benign_slide(run):
    captioner = plaincap.load(run / "model.pt")
    model = captioner.checkpoint.model
    assert captioner.checkpoint.subtypes == ["benign", "carcinoma", "lymphoma"]

    # A patch's first three features are its logits.
    findings = len(model.finding_vectors)
    model.standardise = lambda features: features
    model.scorer.without_dropout = lambda features: features[:, :findings]
    model.probe = None
    model.region_limits.fill_(CONFIDENT)
    features = np.zeros((100, WIDTH), np.float32)
    features[:, 0] = 8
    features[37, :3] = (0, 6, 5.5)

    result = captioner.caption(features)
    assert (result.subtype, result.status) == ("benign", "uncertain")
    (rival,) = result.rivals
    assert rival["finding"] == "carcinoma" and rival["top_patches"][0]["patch"] == 37
    assert rival["score"] == pytest.approx(1 / (1 + np.exp(-6)), abs=1e-3)


@pytest.mark.parametrize("count", [4, 400, 9000])
def test_the_result_points_at_the_focus_in_a_bag_of_any_size(run, count):
    focus = range(count - 4, count)
    result = plaincap.load(run / "model.pt").caption(bag(np.random.default_rng(1), count, lymphoma=focus))
    assert result.subtype == "lymphoma" and result.patches_used == result.patches_total == count
    assert "lymphoma" in result.caption or result.status == "uncertain"
    assert {patch["patch"] for patch in result.top_patches[:4]} == set(focus)
    assert sorted(result.top_patches, key=lambda patch: -patch["score"]) == result.top_patches
    assert max(result.probabilities, key=result.probabilities.get) == "lymphoma"
    assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-3)


def test_a_second_tumour_is_a_rival_on_the_page_and_in_the_geojson(run, tmp_path, capsys):
    features = bag(np.random.default_rng(1), 400, carcinoma=range(40), lymphoma=[210, 211, 230, 231])
    coords = torch.tensor([(1000 + 256 * (i % 20), 256 * (i // 20)) for i in range(400)])
    torch.save({"features": torch.from_numpy(features), "coords": coords}, tmp_path / "both.pt")
    np.save(tmp_path / "placeless.npy", features)
    more = ["--report", tmp_path / "page.html", "--geojson", tmp_path / "regions", "--format", "jsonl"]
    assert caption.main([str(part) for part in (tmp_path, "--checkpoint", run / "model.pt", *more)]) == 0
    out, err = capsys.readouterr()
    result, _ = lines(out)

    (rival,) = result["rivals"]
    assert result["status"] == "uncertain" and {result["subtype"], rival["finding"]} == {"carcinoma", "lymphoma"}
    assert rival["finding"] in result["runner_up"].lower()
    top = rival["top_patches"][0]
    warning = f"a region looks like {rival['finding']} (score {rival['score']:.2f}), most at x={top['x']}, y={top['y']}"
    assert warning in result["warnings"] and rival["score"] > 0.9
    assert 'alt="rival"' in (tmp_path / "page.html").read_text() and "placeless: no GeoJSON" in err

    drawn = json.loads((tmp_path / "regions/both.geojson").read_text())["features"]
    lymphoma = [shape(one["geometry"]) for one in drawn if one["properties"]["classification"]["name"] == "lymphoma"]
    assert lymphoma[0].contains(box(3560, 2560, 4072, 3072)) and sum(one.area for one in lymphoma) < 12 * 256**2


def test_a_rerun_adds_the_geojson_that_is_missing(run, tmp_path):
    coords = torch.tensor([(256 * i, 0) for i in range(9)])
    torch.save({"features": torch.randn(9, WIDTH), "coords": coords}, tmp_path / "a.pt")
    command = [str(tmp_path / "a.pt"), "--checkpoint", str(run / "model.pt"), "--output", str(tmp_path / "out.txt")]
    assert caption.main(command) == caption.main([*command, "--geojson", str(tmp_path)]) == 0
    assert (tmp_path / "a.geojson").exists() and len((tmp_path / "out.txt").read_text().splitlines()) == 1


def test_a_small_table_gets_more_epochs_unless_they_are_given(foci, tmp_path, monkeypatch):
    epochs = []
    monkeypatch.setattr(train_sgmt, "fit", lambda model, stage, run: epochs.append(stage.epochs) or [])
    assert train_sgmt.main(flags(foci, tmp_path / "a")) == train_sgmt.main(flags(foci, tmp_path / "b", "--epochs", 3))
    assert epochs == [89, 3]


def test_a_run_resumes_exactly_and_two_ranks_make_the_same_update(foci, tmp_path):
    steady = ["--schedule", "constant", "--train-patches", 8]
    for out, epochs in (("resumed", 1), ("resumed", 2), ("straight", 2)):
        assert train_sgmt.main(flags(foci, tmp_path / out, *steady, "--epochs", epochs)) == 0
    assert same(weights(tmp_path / "resumed/model.pt"), weights(tmp_path / "straight/model.pt"))
    assert train_sgmt.main(flags(foci, tmp_path / "resumed", *steady, "--no-every-patch", "--backbone", "tiny")) == 2

    launch("train_sgmt.py", *flags(foci, tmp_path / "two", *steady, "--epochs", 2, "--batch", 8), ranks=2)
    losses = [lines((tmp_path / out / "log.jsonl").read_text())[-1]["loss"] for out in ("two", "straight")]
    assert losses[0] == pytest.approx(losses[1], rel=0.25)  # their dropout differs


# Pixels, through a foundation encoder


def test_slide_files_train_and_the_encoder_is_named_and_sees_each_patch_once(tmp_path, monkeypatch):
    table = [("id", "subtype", "text")]
    (tmp_path / "data").mkdir()
    for i in range(8):
        write_slide(tmp_path / f"data/s{i}.svs", texture((256, 256), seed=i))
        table.append((f"s{i}", "AB"[i % 2], f"Type {'AB'[i % 2]}."))
    write_table(tmp_path / "data/captions.csv", table)
    more = ["--weights", PINNED / "encoder", "--cache", tmp_path / "cache", "--epochs", 2]
    assert train_sgmt.main(flags(tmp_path / "data", tmp_path / "run", *more)) == 0
    assert train_sgmt.main(flags(tmp_path / "data", tmp_path / "run", *more, "--epochs", 3)) == 0
    for path, key in ((tmp_path / "run/model.pt", "weights"), (tmp_path / "run/resume.pt", "model")):
        assert not any("backbone" in name for name in weights(path, key))

    model, seen = plaincap.load(tmp_path / "run/model.pt"), []
    model.checkpoint.model.backbone.register_forward_hook(lambda module, images, out: seen.append(len(out)))
    results = {result.id: result for result in model.caption_all(tmp_path / "data")}
    assert sum(seen) == 8 * 64 and results["s0"].top_patches[0].keys() == {"patch", "score", "file", "x", "y"}
    for reported in json.loads((tmp_path / "run/predictions.json").read_text()):
        assert results[reported["image_id"]].caption == reported["caption"]
        assert results[reported["image_id"]].probabilities == pytest.approx(reported["probabilities"], abs=2e-4)


@pytest.fixture
def pinned(capsys):
    def call(*more, inputs=PINNED.parent / "format1/sgmt"):
        capsys.readouterr()
        code = caption.main(
            [str(part) for part in (inputs, "--checkpoint", PINNED / "whole.pt", "--format", "jsonl", *more)]
        )
        return code, *capsys.readouterr()

    return call


def test_format_2_keeps_its_results_from_a_bare_weights_file(pinned, tmp_path):
    """Never write format2/ again: migrate in the loader."""
    bare = shutil.copy(PINNED / "encoder/model.safetensors", tmp_path)
    code, out, _ = pinned("--weights", bare, "--precision", "fp32")
    assert code == 0
    for result, wanted in zip(lines(out), lines((PINNED / "whole.jsonl").read_text()), strict=True):
        assert (result["caption"], result["status"]) == (wanted["caption"], wanted["status"])
        assert result["probabilities"] == pytest.approx(wanted["probabilities"], abs=2e-3)
        assert result["top_patches"][0] == pytest.approx(wanted["top_patches"][0], abs=2e-3)


@pytest.mark.parametrize("native", [False, True])
def test_the_encoder_runs_in_bf16_only_where_the_cpu_has_it_and_nothing_else_is_asked(native, monkeypatch):
    if native and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this CPU has no native bf16")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    pixels = torch.tensor(np.asarray(texture((32, 64), seed=0))).reshape(2, 32, 32, 3)
    features = {}
    for precision in ("auto", "fp32"):
        model = plaincap.load(PINNED / "whole.pt", "cpu", precision, weights=PINNED / "encoder").checkpoint.model
        with torch.no_grad():
            features[precision] = model.features(pixels)
    assert torch.equal(features["auto"], features["fp32"]) != native
    assert torch.cosine_similarity(features["auto"], features["fp32"]).min() > 0.999


def test_other_weights_are_refused_and_missing_ones_say_what_to_give(pinned, tmp_path):
    other = bytearray((PINNED / "encoder/model.safetensors").read_bytes())
    other[-2] ^= 1
    (tmp_path / "other.safetensors").write_bytes(other)
    code, _, err = pinned("--weights", tmp_path / "other.safetensors")
    assert code == 2 and "other weights" in err
    code, _, err = pinned()
    assert code == 2 and "--weights FILE" in err and len(err.splitlines()) == 1


def test_bad_patches_are_named_and_patches_of_another_size_are_read(pinned, tmp_path):
    cohort = shutil.copytree(PINNED.parent / "format1/sgmt", tmp_path / "cohort")
    (cohort / "slide-000/001.jpg").write_bytes(b"")
    for path in (cohort / "slide-001").iterdir():
        path.write_bytes(b"x")
    for path in (cohort / "slide-002").iterdir():
        Image.new("RGB", (40, 40), "white").save(path)
    code, out, _ = pinned("--weights", PINNED / "encoder", "--report", tmp_path / "page.html", inputs=cohort)
    partly, broken, blank = lines(out)
    assert code == 1 and partly["patches_used"] == 4 and "001.jpg" in str(partly["warnings"])
    assert all(patch["file"] == f"{patch['patch']:03d}.jpg" != "001.jpg" for patch in partly["top_patches"])
    assert "no readable patch" in broken["error"] and "blank" in blank["error"]


def test_a_long_slide_shows_the_time_left_only_when_asked(run, monkeypatch, capsys):
    clock = iter(range(0, 10**6, 31))
    monkeypatch.setattr("engine.console.time.monotonic", lambda: next(clock))
    model, features = plaincap.load(run / "model.pt"), np.zeros((9000, WIDTH))
    model.caption(features)
    assert capsys.readouterr().err == ""
    model.caption(features, id="long", progress=True)
    assert "long | 46%" in (err := capsys.readouterr().err) and "patches/s" in err and "left" in err
