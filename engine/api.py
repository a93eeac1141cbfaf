"""The Python API, `plaincap.load` and `plaincap.evaluate`, and which model an input gets when the user names none.

Nothing here prints unless it is asked to. docs/starter.md is the card of the photo model that ships.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from plaincap.data.demo import SCENES_FOLDER
from plaincap.data.discovery.inputs import is_photo
from plaincap.data.errors import InputError
from plaincap.metrics import scores
from plaincap.nets.backbones import fold_batch_norm
from plaincap.nets.checkpoint import Checkpoint, load_checkpoint, names_an_encoder, read_checkpoint
from plaincap.nets.packed import pack_linears

from .console import notice
from .devices import World, pick_device, pick_dtype, pick_encoder_dtype
from .infer.captioner import Captioner, PhotoCaptioner, SlideCaptioner

STARTER_NAME = "starter"
STARTER = Path(__file__).resolve().with_name("starter.pt")
STARTER_LIMIT = (
    "the starter model learnt from Flickr8k, which is mostly people and dogs outdoors, and does worse on other "
    "photos; for research only"
)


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
    world = World(chosen, pick_dtype(precision, chosen), encoder_dtype=pick_encoder_dtype(precision))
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
        if world.plain_cpu:
            if names_an_encoder(checkpoint.model):
                pack_linears(checkpoint.model.backbone, world.encoder_dtype)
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
    """The model that suits these inputs best: one from runs/, where a real run comes before a demo, or the starter."""
    path = _for_photos(paths) if all(is_photo(path) for path in paths) else _for_anything_else()
    if path != STARTER:  # which introduces itself
        notice(f"using {path}")
    return path


def _for_photos(paths: Sequence[Path]) -> Path:
    if _model_in("ptsn").exists():
        return _model_in("ptsn")

    # A demo that has seen only the drawn scenes is good for those alone.
    demo = _model_in("ptsn-demo")
    if demo.exists():
        knows_only_scenes = read_checkpoint(demo).get("about", {}).get("data") == SCENES_FOLDER.name
        are_scenes = all(SCENES_FOLDER.name in path.resolve().parts for path in paths)
        return STARTER if knows_only_scenes and not are_scenes else demo

    # Whoever has trained on slides alone is likelier to mean a patch than a photo.
    if _model_in("sgmt").exists():
        return _model_in("sgmt")
    return STARTER


def _for_anything_else() -> Path:
    for run in ("sgmt", "sgmt-demo", "ptsn", "ptsn-demo"):
        if _model_in(run).exists():
            return _model_in(run)
    raise FileNotFoundError(
        f"no model in runs/; name one with --checkpoint (for a folder of photos, --checkpoint {STARTER_NAME}), "
        "or run train_sgmt.py first"
    )


def _model_in(run: str) -> Path:
    return Path("runs", run, "model.pt")
