"""model.pt: all that captioning needs, as tensors and plain values that load with weights_only=True."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import torch

from .classifier import ClassifierConfig, SlideClassifier
from .ptsn import PTSN, PTSNConfig
from .sgmt import SGMT, SGMTConfig
from .whole import WholeConfig, WholeSGMT

FORMAT = 3  # the newest that this version reads. A file has the lowest that can hold its model; see `format_of`
# When a CPU's memory runs out, torch raises a plain RuntimeError with one of these in its message.
OUT_OF_MEMORY = ("can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")
SlideModel = SGMT | SlideClassifier
Model = SlideModel | PTSN


@dataclass
class Checkpoint:
    """A trained model and what it takes to use it.

    The dicts are saved as they are. Keep their keys in the order listed, as digests are taken of their reprs.

    vocabulary      the arguments of data.vocab.Vocab: `words` by id, and `written`
    preprocessing   `size`: the side of a patch or photo, in pixels
                    for slides, `mpp`: microns per pixel; `views`: how many of a patch's 8 orientations are drawn from
                    for photos, `crop`: "centre" or "whole"
    decoding        for slides, `patches` in a vote, `votes`, `pool`, `beam` and `seed`
                    for photos, `beam`, and `word_bonus`, which is 0 if absent
    about           `data`: the training folder's name; `items`: such as "600 slides"; `demo`: whether it is a demo
                    for slides, `text`: which text it learnt, one of those in engine/texts.py
    subtypes        the names of the subtype head's classes, in the order of its logits
    rule            reads the diagnosis that a caption states: what metrics.diagnosis.learn_rule returns
    doubt           the fields of doubt.Doubt: `centre`, `spread`, `directions`, `variances`, `farthest`,
                    `temperature` and `threshold`
    details         in version 0.2, the words beyond a subtype's name that captions may use; see engine/wording.py
    catalogue       what a classifier may state: the `to_dict` of a data.catalogue.Catalogue. It has no vocabulary

    To add a field, give it a default, write it in `to_dict`, and read it with `saved.get` in `load_checkpoint`. Older
    files then still load.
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
            "vocabulary": self.vocabulary,
            "preprocessing": self.preprocessing,
            "decoding": self.decoding,
            "about": self.about,
            "subtypes": self.subtypes,
            "rule": self.rule,
            "doubt": self.doubt,
            "details": self.details,
            "catalogue": self.catalogue,
        }


def format_of(model: Model) -> int:
    """Format 2 adds WholeSGMT, an encoder that is named and not held, and a window. Format 3 adds the classifier."""
    if isinstance(model, SlideClassifier):
        return 3
    return 2 if isinstance(model, WholeSGMT) or names_an_encoder(model) or model.decoder.window else 1


def names_an_encoder(model: Model) -> TypeGuard[SlideClassifier | WholeSGMT | PTSN]:
    return isinstance(model, SlideClassifier | WholeSGMT | PTSN) and model.config.encoder is not None


def build_model(kind: str, config: dict[str, Any]) -> Model:
    """A model with random weights, from the `kind` and `config` that a checkpoint stores."""
    if kind == "sgmt" and "folds" in config:
        return SlideClassifier(ClassifierConfig(**config))
    if kind == "sgmt" and "diagnoses" in config:
        return WholeSGMT(WholeConfig(**config))
    if kind == "sgmt":
        return SGMT(SGMTConfig(**config))
    if kind == "ptsn":
        return PTSN(PTSNConfig(**config))
    raise ValueError(f"unknown kind of model {kind!r}; use sgmt or ptsn")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error means that memory ran out, on a GPU or on a CPU."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in OUT_OF_MEMORY)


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
        if is_out_of_memory(error):
            raise
        raise ValueError(f"{path}: cut off, damaged or not a checkpoint; copy the run's model.pt again") from error

    if not isinstance(saved, dict) or not isinstance(saved.get("plaincap_format"), int):
        raise ValueError(f"{path}: not a plaincap model; name the model.pt in a run folder")
    if saved["plaincap_format"] > FORMAT:
        raise ValueError(f"{path}: format {saved['plaincap_format']} is newer than {FORMAT}; upgrade plaincap")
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
        if format_of(model) != saved["plaincap_format"]:
            raise ValueError(f"it is no model of format {saved['plaincap_format']}")
        model.load_state_dict(saved["weights"])
        checkpoint = Checkpoint(
            model=model,
            vocabulary=saved["vocabulary"],
            preprocessing=saved["preprocessing"],
            decoding=saved["decoding"],
            about=saved["about"],
            subtypes=saved.get("subtypes", []),
            rule=saved.get("rule"),
            doubt=saved.get("doubt"),
            details=saved.get("details"),
            catalogue=saved.get("catalogue"),
        )
    except ValueError as error:  # such as a backbone that this version lacks
        raise ValueError(f"{path}: cannot build its model ({error}); upgrade plaincap, or copy it again") from error
    except (KeyError, TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(f"{path}: its weights and settings do not fit; copy the run's model.pt again") from error

    if names_an_encoder(model):
        model.load_encoder(weights)
    model.to(device).eval()
    return checkpoint
