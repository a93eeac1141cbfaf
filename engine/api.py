"""The Python API: `plaincap.load` and `plaincap.evaluate`. Nothing here prints unless it is asked to."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from plaincap.metrics import scores
from plaincap.nets.checkpoint import Checkpoint, load_checkpoint, names_an_encoder
from plaincap.nets.convnet import fold_batch_norm
from plaincap.nets.packed import pack_linears

from .captioner import Captioner
from .devices import World, pick_dtype, pick_encoder_dtype
from .gpus import pick_device
from .photos import PhotoCaptioner
from .records import Result
from .slides import SlideCaptioner
from .starter import checkpoint_file

__all__ = ["Captioner", "Result", "evaluate", "load"]


def load(
    path: str | os.PathLike | Iterable[str | os.PathLike],
    device: str | torch.device = "auto",
    precision: str = "auto",
    weights: str | os.PathLike | None = None,
) -> Captioner:
    """A trained model, from its model.pt, or "starter" for the photo model that ships.

    A list of PTSN models makes an ensemble.
    `weights` is a local copy of the foundation encoder that the model names, for use offline.
    """
    named = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not named:
        raise ValueError("the list of checkpoints is empty; name at least one model.pt")
    chosen = pick_device(str(device))
    world = World(chosen, pick_dtype(precision, chosen), encoder_dtype=pick_encoder_dtype(precision))
    local = None if weights is None else os.fspath(weights)
    model = open_captioner([checkpoint_file(Path(one).expanduser()) for one in named], world, local)
    if local and not names_an_encoder(model.checkpoint.model):
        raise ValueError("this model holds all of its weights, so it has no use for `weights`; leave that out")
    return model


def evaluate(
    captions: Iterable[str], references: Iterable[str | Iterable[str]], intervals: bool = False, seed: int = 0
) -> dict[str, Any]:
    """The figures of score.py --json. Each caption has one reference, or a list of them, at the same place."""
    if any(isinstance(texts, str | dict) for texts in (captions, references)):
        raise TypeError('give two lists in the same order, as in evaluate(["a dog"], [["a dog runs", "a puppy"]])')
    sets: list[Any] = [[texts] if isinstance(texts, str) else texts for texts in references]
    found = scores.evaluate(list(captions), sets)
    figures: dict[str, Any] = dict(found.corpus)
    if intervals:
        figures["intervals"] = {name: list(span) for name, span in scores.intervals(found, seed).items()}
    return figures


def open_captioner(paths: Sequence[Path], world: World, weights: str | None = None) -> Captioner:
    checkpoints = load_together(paths, world, weights)
    if world.plain_cpu:
        for checkpoint in checkpoints:
            if names_an_encoder(checkpoint.model):
                pack_linears(checkpoint.model.backbone, world.encoder_dtype)
            pack_linears(checkpoint.model)
    if checkpoints[0].kind == "sgmt":
        return SlideCaptioner(checkpoints, world)
    return PhotoCaptioner(checkpoints, world)


def load_for_inference(path: Path, world: World, weights: str | None = None) -> Checkpoint:
    checkpoint = load_checkpoint(path, world.device, weights)
    fold_batch_norm(checkpoint.model.backbone)
    return checkpoint


def load_together(paths: Sequence[Path], world: World, weights: str | None = None) -> list[Checkpoint]:
    """One checkpoint, or several that can form an ensemble."""
    checkpoints = [load_for_inference(path, world, weights) for path in paths]
    first = checkpoints[0]
    for path, other in zip(paths[1:], checkpoints[1:], strict=True):
        both = f"{paths[0]} and {path}"
        if "sgmt" in (first.kind, other.kind):
            raise ValueError(f"{both}: only PTSN models form an ensemble; name one checkpoint")
        if other.vocabulary != first.vocabulary:
            raise ValueError(f"{both} have different vocabularies; train both on the same data and split")
    return checkpoints
