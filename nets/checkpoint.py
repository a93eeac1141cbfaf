"""model.pt: all that captioning needs, as tensors and plain values that load with weights_only=True."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .backbones import BACKBONES
from .encoders import FOUNDATION
from .ptsn import PTSN, PTSNConfig
from .sgmt import SGMT, SGMTConfig
from .weights import WeightsError
from .whole import ClassifierConfig, SlideClassifier
from .whole_decoder import WholeConfig, WholeSGMT

FORMAT = 3  # the newest that this version reads. A file has the lowest that can hold its model; see `format_of`
PARTS = ("kind", "config", "weights", "vocabulary", "preprocessing", "decoding", "about")  # that every file has
NO_MEMORY = re.compile("(of|allocate|enough) memory|bad_alloc", re.IGNORECASE)  # in torch's errors
NAMED_TENSORS = 3  # of each kind of misfit

SlideModel = SGMT | SlideClassifier
Model = SlideModel | PTSN


class UnknownModel(WeightsError):
    """A stored model that this code cannot build."""


@dataclass
class Checkpoint:
    """A trained model and what it takes to use it.

    The dicts are saved as they are. Keep their keys in the order listed, as digests are taken of their reprs.

    vocabulary      the arguments of data.vocab.Vocab: `words` by id, and `written`
    preprocessing   `size`: the side of a patch or photo, in pixels
                    for slides, `mpp`: microns per pixel; `views`: how many of a patch's 8 orientations are drawn from
                    for feature files that say how they were made, `encoding`: the fields of data.features.Encoding
                    for photos, `crop`: "centre" or "whole"
    decoding        for slides, `patches` in a vote, `votes`, `pool`, `beam` and `seed`
                    for photos, `beam`, and `word_bonus`, which is 0 if absent
    about           `data`: the training folder's name; `items`: such as "600 slides"; `demo`: whether it is a demo
                    `preset` and `seed`: the run's, from version 0.3 on
                    for slides, `text`: which text it learnt, one of those in engine/infer/results.py
    subtypes        the names of the subtype head's classes, in the order of its logits
    rule            the diagnosis classifier, which reads captions: what metrics.diagnosis.learn_rule returns
    doubt           the fields of the engine's Uncertainty: `centre`, `spread`, `directions`, `variances`,
                    `farthest`, `temperature` and `threshold`
    details         in version 0.2, the words beyond a subtype's name that captions may use; see engine/migrate.py
    catalogue       what a classifier may state: the `to_dict` of a data.catalogue.Catalogue. It has no vocabulary

    To add a field, give it a default. Older files then still load.
    """

    model: Model
    vocabulary: dict[str, Any]
    preprocessing: dict[str, Any]
    decoding: dict[str, Any]
    about: dict[str, Any]
    subtypes: list[str] = field(default_factory=list)
    rule: dict[str, Any] | None = None
    doubt: dict[str, Any] | None = None
    details: list[str] | None = None
    catalogue: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """Which model it holds: "sgmt" or "ptsn"."""
        return "ptsn" if isinstance(self.model, PTSN) else "sgmt"

    def to_dict(self) -> dict[str, Any]:
        """The content of model.pt, for torch.save."""
        config = asdict(self.model.config)
        if format_of(self.model) == 1:
            for name in ("window", "encoder"):  # which that format lacks
                config.pop(name, None)
        return {
            "plaincap_format": format_of(self.model),
            "kind": self.kind,
            "config": config,
            "weights": {name: tensor.cpu() for name, tensor in self.model.state_dict().items()},
            **{name: getattr(self, name) for name in STORED},
        }


STORED = [part.name for part in fields(Checkpoint) if part.name != "model"]  # as they are


def format_of(model: Model) -> int:
    """Format 2 adds WholeSGMT, an encoder that is named and not held, and a window.

    Format 3 adds the classifier, and an encoder that crops.
    """
    encoder = model.config.encoder if isinstance(model, WholeSGMT) else None
    if isinstance(model, SlideClassifier) or (encoder and "crop" in encoder["config"]):
        return 3
    return 2 if isinstance(model, WholeSGMT) or names_an_encoder(model) or model.decoder.window else 1


def names_an_encoder(model: Model) -> TypeGuard[SlideClassifier | WholeSGMT | PTSN]:
    return isinstance(model, SlideClassifier | WholeSGMT | PTSN) and model.config.encoder is not None


def encoding_of(config: dict[str, Any], preprocessing: dict[str, Any]) -> dict[str, Any]:
    """The fields of a slide model's data.features.Encoding: the encoder that it names, or its training files' own."""
    if encoder := config.get("encoder"):
        framing = {"mpp": preprocessing["mpp"], "size": preprocessing["size"]}
        return {"encoder": encoder["source"], "sha256": encoder["sha256"], "config": encoder["config"], **framing}
    return preprocessing.get("encoding", {})


def build_model(kind: str, config: dict[str, Any]) -> Model:
    """A model with random weights, from the `kind` and `config` that a checkpoint stores."""
    model: Any
    settings: Any
    if kind == "ptsn":
        model, settings = PTSN, PTSNConfig
    elif kind != "sgmt":
        raise UnknownModel(f"unknown kind of model {kind!r}; use sgmt or ptsn")
    elif "folds" in config:
        model, settings = SlideClassifier, ClassifierConfig
    elif "diagnoses" in config:
        model, settings = WholeSGMT, WholeConfig
    else:
        model, settings = SGMT, SGMTConfig

    # What the file says is checked apart, so that a bug in a model's own code keeps its traceback.
    try:
        parsed = settings(**config)
    except TypeError as error:
        raise UnknownModel(f"its settings do not fit: {error}") from error
    if parsed.backbone not in (*BACKBONES, FOUNDATION, "none"):
        raise UnknownModel(f"unknown backbone {parsed.backbone!r}")
    return model(parsed)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """The file's content, memory-mapped, so that a look at its kind costs nothing."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such checkpoint; name the model.pt in a run folder")

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError as error:
        raise PermissionError(f"{path}: you may not read it; change its permissions, or name a copy") from error
    except Exception as error:  # what torch raises depends on where the bytes stop making sense
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and NO_MEMORY.search(str(error))):
            raise  # a lack of memory is no fault of the file
        raise WeightsError(f"{path}: cut off, damaged or not a checkpoint; copy the run's model.pt again") from error

    if not isinstance(saved, dict) or not isinstance(saved.get("plaincap_format"), int):
        raise WeightsError(f"{path}: not a plaincap model; name the model.pt in a run folder")
    if saved["plaincap_format"] > FORMAT:
        raise WeightsError(f"{path}: format {saved['plaincap_format']} is newer than {FORMAT}; upgrade plaincap")
    if missing := [part for part in PARTS if part not in saved]:
        raise WeightsError(f"{path}: it lacks its {', '.join(missing)}; copy the run's model.pt again")
    return saved


def load_checkpoint(
    path: str | Path, device: torch.device | str = "cpu", weights: str | Path | None = None
) -> Checkpoint:
    """A model.pt, with its model on `device` and in eval mode. The caller's random state stays as it was.

    If it names a foundation encoder, that is fetched, or read from `weights`.
    """
    saved = read_checkpoint(path)
    try:
        # Building a model draws random weights. Draw them on the CPU, and put its generator back afterwards.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = build_model(saved["kind"], saved["config"])
    except UnknownModel as error:
        raise WeightsError(f"{path}: cannot build its model ({error}); upgrade plaincap, or copy it again") from error
    if format_of(model) != saved["plaincap_format"]:
        raise WeightsError(
            f"{path}: it is no model of format {saved['plaincap_format']}; upgrade plaincap, or copy it again"
        )

    load_state(model, saved["weights"], path)
    if names_an_encoder(model):
        model.load_encoder(weights)
    stored = {name: saved[name] for name in STORED if name in saved}
    return Checkpoint(model.to(device).eval(), **stored)


def load_state(model: nn.Module, state: dict[str, Tensor], path: str | Path) -> None:
    """model.load_state_dict, with a one-line error that names the tensors that do not fit."""
    own = model.state_dict()
    resized = [name for name in own if name in state and state[name].shape != own[name].shape]
    misfits = {
        "it lacks": [name for name in own if name not in state],
        "the model has no place for": [name for name in state if name not in own],
        "it has": [f"{name} as {list(state[name].shape)}, not {list(own[name].shape)}" for name in resized],
    }

    causes = []
    for cause, names in misfits.items():
        if names:
            more = f" and {len(names) - NAMED_TENSORS} more" if len(names) > NAMED_TENSORS else ""
            causes.append(f"{cause} {', '.join(names[:NAMED_TENSORS])}{more}")
    if causes:
        raise WeightsError(
            f"{path}: its weights do not fit the model: {'; '.join(causes)}. Use the code that wrote it, or train again"
        )
    model.load_state_dict(state)
