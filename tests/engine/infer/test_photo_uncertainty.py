"""Doubt for photos, and --n-best for both models."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import ROOT, lines, weights, write_table

import caption
import plaincap
import train_ptsn
from data.images import read_photo
from data.tables.photos import Photo, read_photo_set
from data.tables.predictions import read_results
from data.vocab import Vocab
from engine.train import photo_evaluate
from engine.train.photo_evaluate import are_right
from metrics.tokenizer import tokenize
from nets.checkpoint import load_checkpoint

PINNED = ROOT / "tests/format1"


def log_probability(path, photo, text):
    """By teacher forcing, with no search."""
    checkpoint = load_checkpoint(path)
    pixels = torch.from_numpy(read_photo(photo, **checkpoint.preprocessing))[None]
    rows = torch.tensor(Vocab(**checkpoint.vocabulary).pack([[tokenize(text)]]))
    with torch.no_grad():
        return -float(checkpoint.model.cross_entropy(pixels, rows))


@pytest.fixture(scope="module")
def calibrated(toy_data, tmp_path_factory):
    """A model that is right for some validation photos, and wrong for others."""
    out = tmp_path_factory.mktemp("doubt") / "run"
    data = shutil.copytree(toy_data["ptsn"], out.parent / "data")
    table = [("image", "caption", "split")]
    for i, photo in enumerate(read_photo_set(data, 0, print)):
        table.append((photo.id, photo.captions[0], "train" if i % 3 else "val"))
    write_table(data / "captions.csv", table)

    flags = ["--preset", "demo", "--init", PINNED / "ptsn.pt", "--epochs", 0, "--scst-epochs", 0, "--word-bonus", 0.5]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(photo_evaluate, "are_right", lambda captions, *_: [i >= 1 for i in range(len(captions))])
        assert train_ptsn.main([str(part) for part in (*flags, "--data", data, "--out", out, "--cache", out)]) == 0
    return out / "model.pt", [photo.path for photo in read_photo_set(data, 0, print) if photo.split == "val"]


def test_confidence_is_a_tokens_mean_probability_and_the_least_sure_are_set_aside(calibrated):
    path, val = calibrated
    results = list(plaincap.load(path).caption_all(val))
    for photo, result in zip(val, results, strict=True):
        tokens = len(result.caption.split()) + 1
        expected = math.exp(log_probability(path, photo, result.caption) / tokens)
        assert result.confidence == pytest.approx(expected, abs=2e-3)

    # One is wrong, so two are set aside. The third lies on the threshold, where rounding decides.
    doubted = [result for result in results if "under the threshold" in str(result.warnings)]
    others = [result for result in results if result not in doubted]
    assert len(doubted) in (2, 3) and {result.status for result in doubted} == {"uncertain"}
    assert max(result.confidence for result in doubted) <= min(result.confidence for result in others)


def test_noise_is_unlike_the_training_photos_and_a_released_model_has_no_doubt(calibrated):
    path, val = calibrated
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    odd, *usual = plaincap.load(path).caption_all([noise, *val])
    assert odd.status == "uncertain" and odd.warnings[0].startswith("the photo is unlike the training data")
    assert sum("unlike" in str(result.warnings) for result in usual) <= 1
    assert weights(path, "plaincap_format") == 1  # which the release can open
    assert plaincap.load(PINNED / "ptsn.pt").caption(noise).to_dict().keys() == {"id", "status", "caption"}


def test_a_caption_is_right_if_it_beats_the_typical_one_or_is_the_photos_own():
    def photos(*texts):
        return [Photo("", text, path=Path(), captions=(text,), split="") for text in texts]

    train = photos("a dog runs", "a dog runs", "a cat sleeps")
    val = photos("a dog runs", "two boys swim fast", "a dog runs far", "one red car")
    captions = ["a dog runs", "two boys swim", "a cat runs", "some blue sky"]
    assert are_right(captions, val, train) == [True, True, False, False]


def test_a_photos_n_best_are_distinct_and_ranked_by_their_true_scores():
    photo = PINNED / "ptsn/scene-0000.png"
    model = plaincap.load(PINNED / "ptsn.pt")
    result = model.caption(photo, n_best=7, word_bonus=0.25)  # more than its beam
    texts = [one["caption"] for one in result.n_best]
    scores = [one["score"] for one in result.n_best]
    assert len(set(texts)) == 7 and texts[0] == result.caption and scores == sorted(scores, reverse=True)
    for text, score in list(zip(texts, scores, strict=True))[:3]:
        expected = log_probability(PINNED / "ptsn.pt", photo, text) + 0.25 * len(text.split())
        assert score == pytest.approx(expected, abs=0.01)
    with pytest.raises(ValueError, match="--beam 2 keeps too few"):
        model.caption_all([photo], n_best=3, beam=2)


def test_graphs_give_what_the_plain_search_gives(calibrated):
    """Without a GPU nothing is replayed, but the results still travel as one tensor."""
    path, val = calibrated
    model = plaincap.load(path)
    inputs = caption.inputs_at(val, model.finder(caption.Options(), print), are_slides=False)
    plain, joined = (list(model.outcomes(inputs, caption.Options(n_best=3, graphs=on))) for on in (False, True))
    assert plain == joined


def test_a_slides_n_best_are_its_votes(toy_data):
    model = plaincap.load(PINNED / "sgmt.pt")
    results = list(model.caption_all(toy_data["sgmt"], n_best=9, votes=9, infer_patches=1))
    assert any(result.runner_up for result in results)
    for result in results:
        first, *others = result.n_best
        assert first == {"caption": result.caption, "score": result.agreement}
        assert (others[0]["caption"] if others else None) == result.runner_up
        assert sum(one["score"] for one in result.n_best) == pytest.approx(1, abs=1e-3)


def test_with_every_patch_they_are_its_diagnoses():
    model = plaincap.load(ROOT / "tests/format2/whole.pt", weights=ROOT / "tests/format2/encoder")
    for result in model.caption_all(PINNED / "sgmt", n_best=2):
        assert result.n_best[0]["caption"] == result.caption != result.n_best[1]["caption"]
        assert [one["score"] for one in result.n_best] == sorted(result.probabilities.values(), reverse=True)[:2]


@pytest.mark.parametrize("kind", ["sgmt", "ptsn"])
def test_n_best_in_each_format_and_on_a_rerun(kind, tmp_path, capsys):
    flags = [str(PINNED / kind), "--checkpoint", str(PINNED / f"{kind}.pt"), "--n-best", "3", "--output"]
    for name in ("out.txt", "out.jsonl", "out.txt"):
        assert caption.main([*flags, str(tmp_path / name)]) == 0
    assert "3 of 3" in capsys.readouterr().err
    results = lines((tmp_path / "out.jsonl").read_text())
    for line, result in zip((tmp_path / "out.txt").read_text().splitlines(), results, strict=True):
        cells = line.split("\t")
        assert [cells[2], *cells[4:]] == [one["caption"] for one in result["n_best"]]
    saved = read_results(tmp_path / "out.txt")
    assert [one.caption for one in saved.values()] == [result["caption"] for result in results]

    assert caption.main([*flags, str(tmp_path / "out.txt"), "--n-best", "2"]) == 2  # results of other flags
    with pytest.raises(SystemExit):
        caption.main([*flags, str(tmp_path / "out.csv")])
    assert "use text or jsonl" in capsys.readouterr().err
