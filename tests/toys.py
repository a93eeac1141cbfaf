"""Toy data sets and flags that make a whole training run take a second or two."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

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
