"""What train_ptsn.py decides from the data and the GPUs, its control for the prototypes, and a blind run's warning."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from toys import ROOT, arguments, scoreboard, weights, write_table

import plaincap
import train_ptsn
import train_sgmt
from data.tables.photos import Photo, read_photo_set
from data.vocab import Vocab
from engine.devices import World
from engine.train.loop import fit
from metrics.baselines import blindness, fixed_captions
from nets import backbones
from nets.checkpoint import load_checkpoint


def suited(flags, photos, out, gpus=1):
    class Ranks(World):
        def from_first(self, work):
            return work()

    parser = train_ptsn.flags()
    args = parser.parse(["--data", "photos", "--out", str(out), *flags.split()])
    train = [Photo("", "", path=Path(), captions=("a dog",) * 5, split="train")] * photos
    return train_ptsn.suit_defaults(parser, args, train, Ranks(torch.device("cpu"), size=gpus))


@pytest.mark.parametrize(
    ("flags", "gpus", "rates"),
    [
        ("", 4, (4e-4, 2e-5)),
        ("", 1, (1e-4, 5e-6)),
        ("", 8, (8e-4, 4e-5)),
        ("--batch 5 --scst-batch 10 --accumulate 2", 1, (1e-4, 1e-5)),
        ("--one-caption --batch 50", 2, (2e-4, 1e-5)),
        ("--lr 0.003", 1, (3e-3, 5e-6)),
        ("--preset fast", 4, (1e-3, 1e-4)),
    ],
)
def test_the_papers_rates_are_the_authors_for_each_gpu(flags, gpus, rates, tmp_path):
    args = suited(flags, 5000, tmp_path, gpus)
    assert (args.lr, args.scst_lr) == pytest.approx(rates)


def test_a_small_set_gets_enough_updates_unless_epochs_are_given(tmp_path, capsys):
    for photos in (16, 80, 320):
        args = suited("--preset fast", photos, tmp_path)
        assert args.epochs * photos / args.batch == train_ptsn.ENOUGH_UPDATES and args.min_count == 2
        assert "--init starter" in capsys.readouterr().err
    assert suited("--preset fast --epochs 3", 80, tmp_path).epochs == 3
    assert suited("--preset fast --init starter", 80, tmp_path).epochs == 7
    capsys.readouterr()
    args = suited("--preset fast", 6000, tmp_path)
    assert (args.epochs, args.min_count, capsys.readouterr().err) == (7, 5, "")


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_a_run_that_the_release_began_keeps_its_values(preset, tmp_path):
    out = shutil.copytree(ROOT / "tests/format1/runs/ptsn-half", tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    args = suited(f"--preset {preset}", 80, out)
    if preset == "paper":
        assert (args.lr, args.scst_lr) == (record["free"]["lr"], record["free"]["scst_lr"])
    else:
        assert (args.epochs, args.min_count) == (record["goal"]["epochs"], record["fixed"]["min_count"])


@pytest.mark.parametrize(("size", "crop"), [(224, "centre"), (384, "whole")])
def test_a_backbone_for_384_pixels_is_tested_on_whole_pictures(size, crop, toy_data, tmp_path, monkeypatch):
    monkeypatch.setitem(backbones.BACKBONES, "tiny", train_ptsn.replace(backbones.BACKBONES["tiny"], size=size))
    flags = ["--augment", "--epochs", 0, "--scst-epochs", 0]
    assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], tmp_path / "run", *flags)) == 0
    assert weights(tmp_path / "run/model.pt", "preprocessing") == {"size": size, "crop": crop}


def test_random_prototypes_differ_from_the_tree_in_their_directions_alone(toy_data, tmp_path):
    for name in ("kmeans", "random"):
        flags = ["--clustering", name, "--prototypes", "2-2-4", "--epochs", 0, "--scst-epochs", 0]
        assert train_ptsn.main(arguments("ptsn", toy_data["ptsn"], tmp_path / name, *flags)) == 0
    tree, random = (weights(tmp_path / name / "model.pt") for name in ("kmeans", "random"))
    differing = [name for name in tree if not torch.equal(tree[name], random[name])]
    assert differing == [f"blocks.{block}.prototypes" for block in range(3)]
    for name in differing:
        torch.testing.assert_close(tree[name].norm(dim=-1), random[name].norm(dim=-1))
    assert torch.equal(random["blocks.0.prototypes"], random["blocks.1.prototypes"])


THINGS = ["dog", "cat", "boy", "girl", "horse", "bird", "man", "woman", "cow", "fox", "hen", "pig"]
OWN = [f"a {thing} stands by the {other}" for thing, other in zip(THINGS, reversed(THINGS), strict=True)]
TWO = ["it is benign", "we see a carcinoma"] * 6


@pytest.mark.parametrize(
    ("captions", "references", "sign"),
    [
        (["A."] * 12, OWN, "no better than one fixed caption"),
        (OWN[:3] * 4, OWN, "only 3 distinct captions for 12 items"),
        (OWN, OWN, None),
        (TWO, TWO, None),
    ],
)
def test_the_signs_of_a_blind_model(captions, references, sign):
    systems = {"model": captions} | fixed_captions(references, 12)
    found = blindness(scoreboard(systems, [[text] for text in references], references), 12)
    assert sign in found if sign else found is None


@pytest.mark.parametrize(("kind", "script"), [("sgmt", train_sgmt), ("ptsn", train_ptsn)])
def test_a_run_that_has_learnt_nothing_ends_by_saying_so(kind, script, toy_data, tmp_path, capsys):
    flags = ["--epochs", 1, "--lr", 0, *(["--scst-epochs", 0] if kind == "ptsn" else [])]
    assert script.main(arguments(kind, toy_data[kind], tmp_path / "run", *flags)) == 0
    assert capsys.readouterr().err.splitlines()[-1].startswith("warning: the model may ignore the image")


def test_several_sets_keep_their_splits_and_scores_and_teach_no_held_out_photo(toy_data, tmp_path, monkeypatch):
    big = toy_data["ptsn"]
    own = read_photo_set(big, 0, print)
    tested = next(photo for photo in own if photo.split == "test")
    small = tmp_path / "small"
    small.mkdir()
    rows = [("image", "split", "caption"), *((f"scene-{number:04}.png", "train", "A wall.") for number in range(4))]
    for number, part in enumerate(["train"] * 4 + ["val", "test", "test"]):
        Image.new("RGB", (32, 32), (30 * number, 0, 0)).save(small / f"scene-{number:04}.png")
        rows.append((f"scene-{number:04}.png", part, f"A plain wall number {number}."))
    shutil.copy(tested.path, small / "scene-0000.png")
    write_table(small / "captions.csv", rows)

    items = []
    monkeypatch.setattr(
        train_ptsn, "fit", lambda model, stage, *rest: items.append(stage.items) or fit(model, stage, *rest)
    )
    flags = ["--data", small, "--repeat", "1,3", "--epochs", 1, "--scst-epochs", 1]
    assert train_ptsn.main(arguments("ptsn", big, tmp_path / "run", *flags)) == 0
    assert items == [sum(photo.split == "train" for photo in own) + 3 * 3] * 2

    split = dict(line.split(",") for line in (tmp_path / "run/split.csv").read_text().split())
    assert all(split[f"ptsn/{photo.id}"] == photo.split for photo in own) and "small/scene-0000.png" not in split
    said = {one["image_id"]: one["caption"] for one in json.loads((tmp_path / "run/predictions.json").read_text())}
    alone = plaincap.evaluate([said[f"small/{name}"] for name, _, _ in rows[-2:]], [text for _, _, text in rows[-2:]])
    assert json.loads((tmp_path / "run/scores.json").read_text())["by_set"]["small"] == {"photos": 2, **alone}


@pytest.mark.parametrize(("counts", "taken"), [([5, 2, 1], 2), ([5, 1, 1], 3), ([1, 1, 1], 3), ([5, 5, 5], 3)])
def test_self_critical_training_leaves_out_the_few_photos_with_one_caption(toy_runs, counts, taken):
    checkpoint = load_checkpoint(toy_runs["ptsn"] / "model.pt")
    vocab = Vocab(**checkpoint.vocabulary)
    photos = [Photo(str(i), "", path=Path(), captions=("a",) * count, split="train") for i, count in enumerate(counts)]
    args = train_ptsn.flags().parse([])
    world = World(torch.device("cpu"))
    first, second = train_ptsn.stages(checkpoint.model, vocab, lambda batch, _: batch, photos, [], {"": 1}, args, world)

    assert first.items == 3
    batch, _ = second.load(list(range(second.items)), 0)
    assert batch == photos[:taken]
