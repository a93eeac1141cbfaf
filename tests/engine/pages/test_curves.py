"""Watching a run: what log.jsonl holds, and report.html while it trains."""

import shutil

import pytest
import torch
from toys import arguments, lines

import train_ptsn
from data.images import read_photo
from data.tables.photos import read_photo_set
from data.vocab import END, Vocab
from engine.pages.report import curves
from metrics.tokenizer import tokenize
from nets.checkpoint import load_checkpoint


def test_the_log_has_the_rate_and_the_losses_that_one_caption_at_a_time_gives(toy_data, tmp_path):
    """With no learning, no dropout and one batch, each loss can be worked out again from model.pt."""
    out = tmp_path / "run"
    flags = ["--frozen", "--dropout", 0, "--epochs", 1, "--scst-epochs", 0, "--batch", 99, "--schedule", "paper"]
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], out, *flags, "--lr", 4e-12)) == 0
    (row,) = lines((out / "log.jsonl").read_text())
    assert row["lr"] == pytest.approx(1e-12, abs=0)

    checkpoint = load_checkpoint(out / "model.pt")
    model, vocab = checkpoint.model, Vocab(**checkpoint.vocabulary)
    for part, prefix in (("train", ""), ("val", "val_")):
        losses = []
        for photo in read_photo_set(toy_data["ptsn"], 0, print):
            for text in photo.captions if photo.split == part else ():
                ids = torch.tensor([END, *vocab.encode(tokenize(text)), END])
                memory = model.encode(torch.tensor(read_photo(photo.path, 64, "whole"))[None])
                logits = model.decoder(ids[None, :-1], memory)[0].detach()
                losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
        assert row[f"{prefix}loss_per_token"] == pytest.approx(float(torch.cat(losses).mean()), rel=1e-3)
        assert row[f"{prefix}loss"] == pytest.approx(float(torch.cat(losses).sum()) / len(losses), rel=1e-3)


def test_training_and_validation_share_a_chart_even_where_old_rows_lack_one():
    log = [
        {"stage": "s", "epoch": 1, "loss": 3.0},
        {"stage": "s", "epoch": 2, "loss": 2.0, "lr": 2e-5, "val_loss": 2.5, "val_score": 0.1},
    ]
    loss, lr, score = curves(log).split("<figure>")[1:]
    assert (loss.count("<polyline"), loss.count("<circle")) == (2, 3)
    assert "2.0e-05" in lr and "val_score" in score


@pytest.mark.parametrize("reopened", [False, True])
def test_the_page_reloads_until_the_run_ends_and_a_kill_loses_no_report(
    reopened, toy_data, toy_runs, tmp_path, monkeypatch
):
    def die(*args):
        raise KeyboardInterrupt

    out = tmp_path / "run"
    if reopened:
        shutil.copytree(toy_runs["ptsn"], out)
    flags = arguments("ptsn", toy_data["ptsn"], out, "--scst-epochs", 3 if reopened else 1)
    with monkeypatch.context() as patch:
        patch.setattr(train_ptsn, "report_photos", die)
        assert train_ptsn.main(flags) == 130
    page = (out / "report.html").read_text()
    assert page.count('http-equiv="refresh"') == 1 and "Not finished: self-critical, epoch" in page
    if reopened:
        assert page.endswith((toy_runs["ptsn"] / "report.html").read_text().split("</h1>")[1])

    assert train_ptsn.main(flags) == 0
    page = (out / "report.html").read_text()
    assert "refresh" not in page and "Best cases" in page
