"""What a researcher meets who edits the code: their loss is the one that trains, and their bugs keep a traceback."""

import argparse
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from toys import ROOT, arguments

import caption
import train_ptsn
import train_sgmt
from engine.devices import World
from engine.train.fine_tune import follow_init
from nets.ptsn import PTSN
from nets.sgmt import SGMT

SCRIPTS = {"sgmt": train_sgmt, "ptsn": train_ptsn}


def bug(*args, **kwargs):
    first, second = [1]
    return first + second


@pytest.mark.parametrize(
    ("kind", "model", "method"),
    [
        ("sgmt", SGMT, "forward"),
        ("sgmt", SGMT, "loss"),
        ("ptsn", PTSN, "forward"),
        ("ptsn", PTSN, "cross_entropy"),
        ("ptsn", PTSN, "self_critical"),
    ],
)
def test_training_calls_the_models_own_loss_and_a_bug_there_is_raised(
    kind, model, method, toy_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(model, method, bug)
    with pytest.raises(ValueError, match="not enough values to unpack"):
        SCRIPTS[kind].main(arguments(kind, toy_data[kind], tmp_path))


@pytest.mark.parametrize("where", ["nets.sgmt.SGMT.encode", "nets.sgmt.SGMT.__init__", "engine.infer.voting.sample"])
def test_a_bug_in_captioning_is_not_blamed_on_the_slide_or_the_checkpoint(where, toy_data, toy_runs, monkeypatch):
    monkeypatch.setattr(where, bug)
    with pytest.raises(ValueError, match="not enough values to unpack"):
        caption.main([str(toy_data["sgmt"] / "slide-000"), "--checkpoint", str(toy_runs["sgmt"] / "model.pt")])


def test_a_checkpoint_that_does_not_fit_an_edited_model_names_the_tensors(toy_data, toy_runs, monkeypatch, capsys):
    build = SGMT.__init__

    def edited(self, config):
        build(self, config)
        self.place = torch.nn.Linear(2, config.width, bias=False)
        self.subtype_token = torch.nn.Parameter(torch.zeros(3))

    monkeypatch.setattr(SGMT, "__init__", edited)
    assert caption.main([str(toy_data["sgmt"] / "slide-000"), "--checkpoint", str(toy_runs["sgmt"] / "model.pt")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "it lacks place.weight" in line and "subtype_token as [" in line and "not [3]" in line


@pytest.mark.parametrize("part", ["fixed", "goal"])
def test_a_new_flag_at_its_default_leaves_older_run_folders_as_they_are(
    part, toy_data, toy_runs, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(toy_runs["sgmt"], tmp_path / "run")
    flags = train_sgmt.flags

    def with_a_new_flag():
        parser = flags()
        parser.flag(part, "--mine", int, 3, "a researcher's own")
        return parser

    monkeypatch.setattr(train_sgmt, "flags", with_a_new_flag)
    command = arguments("sgmt", toy_data["sgmt"], run)
    assert train_sgmt.main(command) == 0
    assert "is finished" in capsys.readouterr().err
    assert "mine" not in json.loads((run / "run.json").read_text())[part]
    if part == "fixed":
        assert train_sgmt.main([*command, "--mine", "4"]) == 2
        assert "with --mine 3, not 4" in capsys.readouterr().err


def test_init_returns_settings_and_leaves_the_arguments(toy_data, toy_runs, tmp_path):
    parser = train_sgmt.flags()
    args = parser.parse(
        ["--data", str(toy_data["sgmt"]), "--out", str(tmp_path), "--init", str(toy_runs["sgmt"] / "model.pt")]
    )
    before = argparse.Namespace(**vars(args))
    settings = follow_init(parser, args, World(torch.device("cpu")))
    assert args == before and (args.backbone, settings.backbone) == ("resnet18", "tiny")


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_run_begins_with_its_preset_and_flags_and_its_progress_fits_100_columns(kind, toy_data, tmp_path, capsys):
    command = arguments(kind, toy_data[kind], tmp_path)
    assert SCRIPTS[kind].main(command) == 0
    said = capsys.readouterr().err
    assert " ".join(said.split()).startswith(f"preset demo, with {' '.join(command)} ")
    progress = [line for line in said.splitlines() if " | " in line]
    assert progress and all(len(line) <= 100 for line in progress) and "| val_" in progress[-1]


def apply_the_guides_change(clone):
    """Each hunk of docs/code.md's diffs, which must fit at exactly one place. Returns the files that it changed."""
    files = []
    for block in re.findall(r"```diff\n--- (.*?)```", (ROOT / "docs/code.md").read_text(), re.DOTALL):
        name, _, hunks = block.partition("\n")
        text = (clone / name).read_text()
        for hunk in hunks.split("@@\n"):
            old, new = (
                "".join(line[1:] for line in hunk.splitlines(True) if line[0] in sides) for sides in (" -", " +")
            )
            assert text.count(old) == 1, (name, old)
            text = text.replace(old, new)
        (clone / name).write_text(text)
        files.append(name)
    return files


def test_the_guides_change_lets_sgmt_learn_where_a_patch_lies(tmp_path):
    clone = tmp_path / "clone"
    for folder in ("plaincap", "engine", "nets", "data", "metrics"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("*.pt"))
    shutil.copy(ROOT / "train_sgmt.py", clone)
    assert len(apply_the_guides_change(clone)) <= 4

    # Each bag has four patches in a row, of which the first or the last is marked.
    (tmp_path / "features").mkdir()
    generator = torch.Generator().manual_seed(0)
    table = ["id,subtype,text"]
    for number in range(100):
        side = ("left", "right")[number % 2]
        features = 0.1 * torch.randn(4, 8, generator=generator)
        features[0 if side == "left" else 3] += 1
        coords = torch.tensor([(256 * place, 0) for place in range(4)])
        torch.save({"features": features, "coords": coords}, tmp_path / f"features/s{number}.pt")
        table.append(f"s{number},{side},It lies {side}.")
    (tmp_path / "captions.csv").write_text("\n".join(table) + "\n")

    accuracy = {}
    for name, root in (("changed", clone), ("unchanged", ROOT)):
        flags = [
            "--data",
            tmp_path,
            "--out",
            tmp_path / f"runs/{name}",
            "--preset",
            "demo",
            "--votes",
            "1",
            "--epochs",
            "12",
        ]
        done = subprocess.run([sys.executable, root / "train_sgmt.py", *flags], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        accuracy[name] = json.loads((tmp_path / f"runs/{name}/scores.json").read_text())["slides"]["diagnosis_accuracy"]
    assert accuracy["changed"] == 1 and accuracy["unchanged"] <= 0.75
