"""The Python API, `plaincap.load` and `plaincap.evaluate`, and which model an input gets when the user names none.

Nothing here prints unless it is asked to. docs/starter.md is the card of the photo model that ships.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from plaincap.data.demo import SCENES_FOLDER
from plaincap.data.discovery.subject import PHOTOS, SLIDES, subject_of
from plaincap.data.errors import InputError
from plaincap.metrics import scores
from plaincap.nets.backbones import fold_batch_norm
from plaincap.nets.checkpoint import Checkpoint, load_checkpoint, names_an_encoder, read_checkpoint
from plaincap.nets.packed import pack_linears

from .console import notice
from .devices import World, pick_device, pick_dtype
from .infer.captioner import Captioner, PhotoCaptioner, SlideCaptioner

STARTER_NAME = "starter"
STARTER = Path(__file__).resolve().with_name("starter.pt")
STARTER_LIMIT = "the starter learnt from 7,700 everyday photos of Flickr8k and COCO, and is for research only"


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
        raise InputError("the list of checkpoints is empty; name at least one model.pt")
    chosen = pick_device(str(device))
    world = World(chosen, pick_dtype(precision, chosen), auto_precision=precision == "auto")
    local = None if weights is None else os.fspath(weights)
    model = open_captioner([checkpoint_file(Path(one).expanduser()) for one in named], world, local)
    if local and not model.fetches_an_encoder:
        raise InputError("this model holds all of its weights, so it has no use for `weights`; leave that out")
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

    # Lay the networks out for inference alone.
    for checkpoint in checkpoints:
        fold_batch_norm(checkpoint.model.backbone)
        if names_an_encoder(checkpoint.model):
            world.prepare_encoder(checkpoint.model.backbone)
        if world.plain_cpu:
            pack_linears(checkpoint.model)
    if checkpoints[0].kind == "sgmt":
        return SlideCaptioner(checkpoints, world, weights)
    return PhotoCaptioner(checkpoints, world)


def load_together(paths: Sequence[Path], world: World, weights: str | None = None) -> list[Checkpoint]:
    """One checkpoint, or several that can form an ensemble."""
    checkpoints = [load_checkpoint(path, world.device, weights) for path in paths]
    first = checkpoints[0]
    for path, other in zip(paths[1:], checkpoints[1:], strict=True):
        both = f"{paths[0]} and {path}"
        if "sgmt" in (first.kind, other.kind):
            raise InputError(f"{both}: only PTSN models form an ensemble; name one checkpoint")
        if other.vocabulary != first.vocabulary:
            raise InputError(f"{both} have different vocabularies; train both on the same data and split")
    return checkpoints


def checkpoint_file(name: str | os.PathLike) -> Path:
    """The file that a checkpoint's name stands for. A user's own file called "starter" comes before ours."""
    path = Path(name)
    if path == Path(STARTER_NAME) and not path.is_file():
        return STARTER
    return path


def default_checkpoint(paths: Sequence[Path]) -> Path:
    """The user's model for this subject, where a real run comes before a demo. Photos fall back on the starter."""
    are_scenes = all(SCENES_FOLDER.name in path.resolve().parts for path in paths)  # the PTSN demo's
    subject = subject_of(paths)
    slide_models = [path for path in map(_model_in, ("sgmt", "sgmt-demo")) if path.exists()]
    photo_models = [path for path in map(_model_in, ("ptsn", "ptsn-demo")) if path.exists()]

    if subject is None:  # nothing here can be captioned, and either model will say why
        return [*slide_models, *photo_models, STARTER][0]
    if subject == SLIDES and not slide_models:
        raise FileNotFoundError(
            "these are slides, and there is no slide model in runs/; name one with --checkpoint, or run train_sgmt.py"
        )
    suitable = slide_models
    if subject == PHOTOS:
        suitable = [path for path in photo_models if are_scenes or not _knows_only_scenes(path)] + [STARTER]
    notice(f"these are {subject}, so using {'the starter' if suitable[0] == STARTER else suitable[0]}")
    return suitable[0]


def _knows_only_scenes(path: Path) -> bool:
    return read_checkpoint(path)["about"].get("data") == SCENES_FOLDER.name


def _model_in(run: str) -> Path:
    return Path("runs", run, "model.pt")
