"""The Python API gives caption.py's and score.py's results, from paths and from memory, and prints nothing."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from toys import ROOT, arguments, lines, write_bags

import caption
import plaincap
import score
import train_sgmt

PINNED = ROOT / "tests/format1"


@pytest.fixture(scope="module")
def slides():
    return plaincap.load(str(PINNED / "sgmt.pt"))


@pytest.fixture(scope="module")
def photos():
    return plaincap.load(PINNED / "ptsn.pt", device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sgmt", {}),
        ("sgmt", {"votes": 3, "infer_patches": 2, "seed": 7, "beam": 2, "mpp": 0.6}),
        ("sgmt", {"layout": "one", "pool": 4, "infer_patches": 2}),
        ("ptsn", {}),
        ("ptsn", {"beam": 1, "word_bonus": 9, "batch": 2}),
    ],
)
def test_results_are_caption_pys_and_nothing_is_printed(kind, options, capfd):
    paths = [PINNED / "missing", PINNED / kind]
    results = list(plaincap.load(PINNED / f"{kind}.pt").caption_all(paths, **options))
    assert capfd.readouterr() == ("", "")

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert caption.main([*map(str, paths), f"--checkpoint={PINNED / kind}.pt", "--format=jsonl", *flags]) == 1
    printed = lines(capfd.readouterr().out)
    assert [result.to_dict() for result in results] == printed
    assert [(result.status, result.caption) for result in results] == [(r["status"], r.get("caption")) for r in printed]
    assert results[0].status == "error" and results[1].caption


@pytest.mark.parametrize(
    "option", [{"votes": 1}, {"infer_patches": 1}, {"seed": 1}, {"mpp": 1}, {"pool": 2, "infer_patches": 2}]
)
def test_each_slide_option_changes_the_result(slides, option):
    others = {"infer_patches": 2} if "pool" in option else {}
    assert slides.caption(PINNED / "sgmt/slide-000", **option) != slides.caption(PINNED / "sgmt/slide-000", **others)


def test_a_photo_is_the_same_from_a_path_a_picture_or_an_array(photos):
    path = PINNED / "ptsn/scene-0001.png"
    wanted = photos.caption(str(path))
    assert photos.caption(Image.open(path)) == wanted
    pixels = np.array(Image.open(path))
    for value in (pixels, torch.from_numpy(pixels), Image.fromarray(pixels).convert("RGBA")):
        assert photos.caption(value, id=path.name) == wanted
    assert photos.caption(PINNED / "ptsn/scene-0000.png").caption != wanted.caption


def without_files(result):
    for finding in [result.top_patches, *(rival["top_patches"] for rival in result.rivals)]:
        for patch in finding:
            del patch["file"]
    return result


def test_a_slide_is_the_same_from_its_folder_or_its_pixels(slides):
    files = sorted((PINNED / "sgmt/slide-001").iterdir())
    patches = np.stack([np.array(Image.open(file)) for file in files])
    assert slides.caption(patches, id="slide-001") == without_files(slides.caption(PINNED / "sgmt/slide-001"))
    assert slides.caption(Image.open(files[0])) == without_files(slides.caption(files[0]))


def test_features_are_the_same_from_their_file_or_from_memory(tmp_path):
    assert train_sgmt.main(arguments("sgmt", write_bags(tmp_path / "data"), tmp_path / "run")) == 0
    model, path = plaincap.load(tmp_path / "run/model.pt"), tmp_path / "data/features/s01.npy"
    assert model.caption(torch.from_numpy(np.load(path)), id="s01") == without_files(model.caption(path))
    with pytest.raises(ValueError, match="5 wide"):
        model.caption(np.ones((3, 5)))


def test_bad_inputs_keep_their_place_among_the_results(photos):
    good = PINNED / "ptsn/scene-0000.png"
    results = list(photos.caption_all(iter([good, None, np.zeros((3, 8, 8)), "", PINNED / "ptsn.pt", good]), batch=2))
    assert [result.status for result in results] == ["ok", "error", "error", "error", "error", "ok"]
    assert [result.id for result in results[1:3]] == ["1", "2"] and results[0] == results[-1]
    assert list(photos.caption_all([])) == []


@pytest.mark.parametrize("container", [list, iter])
def test_an_unfinished_slide_is_a_warning(slides, tmp_path, container):
    for name in ("a/0.png", "b.svs.part"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.effect_noise((64, 64), 40).convert("RGB").save(tmp_path / name, "PNG")
    with pytest.warns(UserWarning, match="b.svs.part.*download"):
        assert [result.id for result in slides.caption_all(container([tmp_path]))] == ["a"]
    with pytest.warns(UserWarning, match="b.svs.part.*download"):
        assert slides.caption(tmp_path).id == "a"


def test_an_unreadable_input_beside_the_one_that_is_captioned_is_a_warning(slides, photos, tmp_path):
    for model, readable, other in [(slides, "s/a/0.png", "s/b.vsi"), (photos, "p/a.png", "p/b.heic")]:
        (tmp_path / readable).parent.mkdir(parents=True)
        Image.effect_noise((64, 64), 40).convert("RGB").save(tmp_path / readable)
        (tmp_path / other).write_bytes(b"not read")
        with pytest.warns(UserWarning, match=f"left out .*{other}: .* are not read"):
            assert model.caption((tmp_path / other).parent).id in ("a", "a.png")


def test_a_folder_with_only_an_unreadable_input_raises_its_cause(slides, tmp_path):
    (tmp_path / "b.vsi").write_bytes(b"not read")
    with pytest.raises(ValueError, match="b.vsi: .* are not read"):
        slides.caption(tmp_path)


def test_the_callers_state_is_left_alone(photos):
    state = torch.get_rng_state()
    for _ in plaincap.load(PINNED / "sgmt.pt", precision="bf16").caption_all(PINNED / "sgmt", batch=2):
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert torch.equal(torch.get_rng_state(), state)


def test_mistakes_raise_and_say_what_to_do(slides, photos):
    slide = PINNED / "sgmt/slide-000"
    for error, words, mistake in [
        (FileNotFoundError, "no such checkpoint", lambda: plaincap.load("none.pt")),
        (ValueError, "empty", lambda: plaincap.load([])),
        (ValueError, "only PTSN", lambda: plaincap.load([PINNED / "sgmt.pt"] * 2)),
        (ValueError, "tpu", lambda: plaincap.load(PINNED / "sgmt.pt", device="tpu")),
        (ValueError, "int8", lambda: plaincap.load(PINNED / "sgmt.pt", precision="int8")),
        (FileNotFoundError, "no such file", lambda: slides.caption("none")),
        (ValueError, "3 slides; use caption_all", lambda: slides.caption(PINNED / "sgmt")),
        (TypeError, "caption_all", lambda: slides.caption([slide])),
        (TypeError, "no option 'beams'", lambda: slides.caption_all([slide], beams=2)),
        (ValueError, "votes: '0'", lambda: slides.caption(slide, votes=0)),
        (ValueError, "layout", lambda: slides.caption(slide, layout="two")),
        (ValueError, "no use for votes", lambda: photos.caption(slide, votes=2)),
        (ValueError, "blank", lambda: slides.caption(Image.new("RGB", (32, 32), "white"))),
        (TypeError, "two lists", lambda: plaincap.evaluate("a dog", ["a dog"])),
        (ValueError, "reference", lambda: plaincap.evaluate(["a dog"], ["a dog", "a puppy"])),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_evaluate_gives_score_pys_figures(tmp_path, capfd):
    captions = ["A dog runs on grass.", "Two cats sleep.", "A red car."]
    references = [["A dog runs on the grass.", "A puppy plays."], ["Two cats sleep on a bed."], ["A blue car."]]
    figures = plaincap.evaluate(captions, references, intervals=True)
    assert capfd.readouterr() == ("", "")

    table = "".join(f"{i}.jpg,{text}\n" for i, texts in enumerate(references) for text in texts)
    (tmp_path / "captions.csv").write_text("image,caption\n" + table)
    predictions = [{"image_id": f"{i}.jpg", "caption": text} for i, text in enumerate(captions)]
    (tmp_path / "ours.json").write_text(json.dumps(predictions))
    assert score.main([str(tmp_path / "ours.json"), str(tmp_path / "captions.csv"), "--json", "--intervals"]) == 0
    assert figures == json.loads(capfd.readouterr().out)


def test_evaluate_takes_one_reference_a_caption_as_a_flat_list():
    texts = ["a dog runs on the grass", "two cats sleep on a bed"]
    assert plaincap.evaluate(texts, texts)["CIDEr_D"] == pytest.approx(10)


@pytest.mark.parametrize("kind", ["sgmt", "ptsn"])
def test_the_beam_option_reaches_the_search(kind):
    model, rows = plaincap.load(PINNED / f"{kind}.pt"), set()
    model.checkpoint.model.decoder.head.register_forward_hook(lambda module, x, logits: rows.add(len(logits)))
    model.caption(sorted((PINNED / kind).iterdir())[0], beam=7, **({"votes": 1} if kind == "sgmt" else {}))
    assert 7 in rows
