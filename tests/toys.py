"""Toy data sets and flags that make a whole training run take a second or two."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from data.tables.table import Row
from engine.scoring import Item, score
from metrics.clinical import Prediction

ROOT = Path(__file__).resolve().parents[1]
SMALL = ["--preset", "demo", "--width", "16", "--heads", "2", "--hidden", "32", "--layers", "1", "--device", "cpu"]
SGMT = [*SMALL, "--epochs", "2", "--votes", "3", "--train-patches", "4", "--infer-patches", "6", "--dropout", "0.1"]
PTSN = [*SMALL, "--epochs", "2", "--scst-epochs", "2", "--beam", "3", "--dropout", "0.1", "--batch", "8"]
FLAGS = {"sgmt": SGMT, "ptsn": PTSN}


def arguments(kind, data, out, *more):
    return [str(part) for part in (*FLAGS[kind], "--data", data, "--out", out, "--cache", out.parent / "cache", *more)]


def command(script, *args, ranks=1):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)] if ranks > 1 else []
    return [sys.executable, *launcher, str(ROOT / script), *map(str, args)]


def launch(script, *args, ranks=1, **options):
    """In a fresh process, which must succeed."""
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command(script, *args, ranks=ranks), env=env, capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def weights(path, key="weights"):
    return torch.load(path, weights_only=True)[key]


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_bags(folder, parts=("train",) * 12 + ("val",) * 4 + ("test",) * 4, rows=400):
    """Feature bags s00, s01, ...: the even ones benign and the odd ones carcinoma, easily told apart."""
    rng = np.random.default_rng(0)
    table = [("id", "subtype", "split", "text")]
    (folder / "features").mkdir(parents=True)
    for i, part in enumerate(parts):
        subtype = ("benign", "carcinoma")[i % 2]
        table.append((f"s{i:02d}", subtype, part, f"It is {subtype}"))
        np.save(folder / f"features/s{i:02d}.npy", rng.normal(3 * (i % 2), size=(rows, 8)).astype(np.float32))
    write_table(folder / "captions.csv", table)
    return folder


def copy_model(name, folder):
    """The files that a model's docstring lists, as a package of the user's own."""
    folder.mkdir(parents=True)
    sentence = (ROOT / f"nets/{name}.py").read_text().split("Copy it with ")[1].split(", into")[0]
    files = [f"{name}.py", *sentence.replace(" and", ",").split(", ")]
    return [shutil.copy(ROOT / file if "/" in file else ROOT / "nets" / file, folder) for file in files]


def scoreboard(systems, references, training):
    """The "systems" of scores.json, for these captions."""
    items = [
        Item(Row(str(i), ""), texts, caption, Prediction(None), None)
        for i, (caption, texts) in enumerate(zip(systems["model"], references, strict=True))
    ]
    others = {name: captions for name, captions in systems.items() if name != "model"}
    return score(items, False, others, training).figures["systems"]
