"""Each training flag does what it says. Most are watched where they reach the model or the loop."""

import json

import numpy as np
import pytest
import torch
from toys import arguments, lines, same, weights

import train_ptsn
import train_sgmt
from data.images import read_patch, read_photo
from data.vocab import END
from engine.train.loop import fit
from metrics.reward import Reward
from nets.checkpoint import load_checkpoint
from nets.ptsn import PTSN
from nets.sgmt import SGMT

SCRIPTS = {"sgmt": train_sgmt, "ptsn": train_ptsn}
SHORT = {"sgmt": ["--epochs", 1], "ptsn": ["--epochs", 1, "--scst-epochs", 0]}


@pytest.fixture
def train(toy_data, tmp_path_factory):
    def call(kind, *more):
        out = tmp_path_factory.mktemp("flags") / "run"
        assert SCRIPTS[kind].main(arguments(kind, toy_data[kind], out, *SHORT[kind], *more)) == 0
        return out

    return call


@pytest.fixture
def watch(monkeypatch):
    """Records the arguments of each call to a method, without self."""

    def start(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, *args: calls.append(args) or method(self, *args))
        return calls

    return start


@pytest.mark.parametrize(("flag", "end"), [("--reward-end", END), ("--no-reward-end", None)])
def test_the_reward_counts_the_end_token_or_not(flag, end, train, watch):
    calls = watch(Reward, "__init__")
    train("ptsn", flag, "--scst-epochs", 1)
    assert [args[1] for args in calls] == [end]


def test_the_prototypes_follow_their_flags(train, monkeypatch):
    """The demo's few words fall into the same clusters either way, so the mixture is given a mark of its own."""
    from nets import prototypes

    def marked(points, count, seed):
        centres, labels = prototypes.kmeans(points, count, seed)
        return torch.full_like(centres, 0.5), labels

    monkeypatch.setitem(prototypes.METHODS, "gmm", marked)
    mixture = train("ptsn", "--prototypes", "2-2-3", "--clustering", "gmm") / "model.pt"
    assert weights(mixture, "config")["prototypes"] == (2, 2, 3)
    assert weights(mixture)["blocks.2.prototypes"].std() == 0
    assert weights(train("ptsn") / "model.pt")["blocks.1.prototypes"].std() > 0
    assert weights(train("ptsn", "--prototypes", "none") / "model.pt", "config")["prototypes"] == ()


def test_one_caption_gives_each_caption_its_own_pass(train, watch):
    calls = watch(PTSN, "cross_entropy")
    for flags, captions_a_row in (([], 2), (["--one-caption"], 1)):
        calls.clear()
        train("ptsn", *flags)
        counts = torch.cat([(rows[:, 1:] == END).sum(1) for _, rows, _ in calls])
        assert counts.tolist() == [captions_a_row] * (60 // captions_a_row)  # 30 photos have 2 captions each


def test_augment_crops_and_then_changes_the_training_photos_of_both_stages(train, watch, monkeypatch):
    first, second, cropped = watch(PTSN, "cross_entropy"), watch(PTSN, "self_critical"), []
    monkeypatch.setattr(train_ptsn, "augment", lambda pixels: cropped.append(pixels) or torch.full_like(pixels, 7))
    train("ptsn", "--scst-epochs", 1)
    assert not cropped and not any((inputs == 7).all() for inputs, *_ in first + second)

    first.clear()
    second.clear()
    out = train("ptsn", "--augment", "--epochs", 2, "--scst-epochs", 1)
    assert first and second and all((inputs == 7).all() for inputs, *_ in first + second)
    assert len({photo.numpy().tobytes() for photo in torch.cat(cropped)}) > 80  # 30 photos, in 3 epochs
    assert weights(out / "model.pt", "preprocessing")["crop"] == "centre"


def test_sgmt_adds_beta_times_the_subtypes_loss_and_logs_the_captions_by_token(train, monkeypatch):
    lengths = []

    def fixed_losses(self, features, draws, captions, subtypes):
        lengths.append(int((captions[:, 1:] > 0).sum()) / len(captions))
        zeros = 0 * self.subtype_token.sum().expand(len(captions))
        return zeros + 10, zeros + 2

    monkeypatch.setattr(SGMT, "both_losses", fixed_losses)
    row = json.loads((train("sgmt", "--epochs", 1, "--batch", 21, "--beta", 3) / "log.jsonl").read_text())
    assert row["loss"] == row["val_loss"] == 16
    assert [row["loss_per_token"], row["val_loss_per_token"]] == pytest.approx([10 / length for length in lengths])


def test_sgmt_draws_afresh_each_epoch_at_most_train_patches_in_every_view(train, watch):
    features, losses = watch(SGMT, "features"), watch(SGMT, "both_losses")
    train("sgmt", "--epochs", 2, "--train-patches", 2, "--batch", 21)
    assert [tuple(draws.shape) for _, draws, _, _ in losses] == [(21, 2), (3, 2)] * 2  # training, then validation
    first, second = ({patch.numpy().tobytes() for patch in pixels} for pixels, _ in features if len(pixels) == 42)
    assert first != second
    assert set(np.concatenate([views for _, views in features]).tolist()) == set(range(8))


@pytest.mark.parametrize("kind", SCRIPTS)
def test_the_loop_gets_its_flags(kind, train, monkeypatch):
    stages = []
    monkeypatch.setattr(SCRIPTS[kind], "fit", lambda *args: stages.append(args[1]) or fit(*args))
    flags = ["--batch", 5, "--accumulate", 2, "--clip", 0.3, "--seed", 4, "--lr", 0.007, "--weight-decay", 0.2]
    if kind == "ptsn":
        flags += ["--scst-epochs", 1, "--scst-batch", 6, "--scst-lr", 0.001, "--backbone-lr", 0.5, "--patience", 9]
    train(kind, *flags)
    first = stages[0]
    assert (first.batch, first.accumulate, first.clip, first.seed) == (5, 2, 0.3, 4)
    assert (first.groups[0]["lr"], first.groups[0]["weight_decay"]) == (0.007, 0.2)
    assert first.schedule(1) == pytest.approx(0)
    if kind == "ptsn":
        second = stages[1]
        assert [group["lr"] for group in second.groups] == [0.001, 0.0005]
        assert (second.batch, second.patience, second.validate_first) == (6, 9, True)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("sgmt", ["--feature-dropout", 0.5]),
        ("sgmt", ["--dropout", 0.3]),
        ("sgmt", ["--freeze", "batchnorm"]),
        ("sgmt", ["--views", 1]),
        ("sgmt", ["--schedule", "constant"]),
        ("ptsn", ["--smoothing", 0.2]),
        ("ptsn", ["--dropout", 0.3]),
    ],
)
def test_a_flag_changes_the_weights(kind, flags, train):
    assert not same(weights(train(kind) / "model.pt"), weights(train(kind, *flags) / "model.pt"))


def test_keep_chooses_between_the_best_epoch_and_the_last(train, monkeypatch):
    from engine.train.evaluate import Evaluator

    def ever_worse(self, slides, **changes):
        self.calls = getattr(self, "calls", 0) + 1
        return {"BLEU_4": 1 / self.calls, "subtype_probability": 0.0}

    monkeypatch.setattr(Evaluator, "quick_scores", ever_worse)
    for keep in ("best", "last"):
        out = train("sgmt", "--epochs", 2, "--keep", keep)
        assert same(weights(out / "model.pt"), weights(out / "resume.pt", "model")) == (keep == "last")
    assert [row["val_score"] for row in lines((out / "log.jsonl").read_text())] == [0.5, 0.25]


def test_each_photos_beams_are_rewarded_against_its_own_captions(train, watch, toy_data):
    steps, rewards = watch(PTSN, "self_critical"), watch(Reward, "__call__")
    out = train("ptsn", "--scst-epochs", 1)
    names = [line.split(",")[0] for line in (out / "split.csv").read_text().splitlines() if line.endswith("train")]
    assert steps
    for (pixels, *_), (chosen, _) in zip(steps, rewards, strict=True):
        wanted = [read_photo(toy_data["ptsn"] / "images" / names[i], 64, "whole") for i in chosen]
        assert np.array_equal(pixels, np.stack(wanted))


def test_the_decoder_and_the_prototypes_start_from_the_word_vectors(train, monkeypatch):
    monkeypatch.setattr(train_ptsn, "word_vectors", lambda _, words, *more: torch.eye(len(words), 16))
    head = weights(train("ptsn", "--epochs", 0) / "model.pt")["decoder.head.weight"][END + 1 :]
    assert torch.equal(head, torch.eye(len(head), 16))


def test_the_cache_holds_each_view_of_a_patch(train, toy_data):
    out = train("sgmt", "--freeze", "backbone")
    model = load_checkpoint(out / "model.pt").model
    pixels = torch.from_numpy(read_patch(toy_data["sgmt"] / "slide-000/000.jpg", 32)).expand(8, -1, -1, -1)
    cached = torch.from_numpy(np.load(next(out.parent.glob("cache/*/000000.npy")))[0]).float()
    torch.testing.assert_close(cached, model.features(pixels, torch.arange(8)), atol=2e-4, rtol=2e-3)
