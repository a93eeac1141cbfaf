"""train_ptsn.py, with each rank also writing its weights after each stage into the working folder."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import train_ptsn
from engine.train.loop import fit


def fit_and_write(model, stage, run, before):
    log = fit(model, train_ptsn.replace(stage, keep_best=False), run, before)
    torch.save(model.state_dict(), f"{stage.name}-{run.world.rank}.pt")
    return log


if __name__ == "__main__":
    train_ptsn.fit = fit_and_write
    sys.exit(train_ptsn.main())
