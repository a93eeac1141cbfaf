"""model.pt: all that captioning needs, as tensors and plain values that load with weights_only=True."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from .ptsn import PTSN, PTSNConfig
from .sgmt import SGMT, SGMTConfig

FORMAT = 1


@dataclass
class Checkpoint:
    model: SGMT | PTSN
    vocabulary: dict[str, Any]  # words, written
    preprocessing: dict[str, Any]  # size; for slides mpp and views; for photos crop
    decoding: dict[str, Any]  # beam; for slides votes, patches and pool; for photos word_bonus, which is 0 if absent
    about: dict[str, Any]  # data, items, demo: what it was trained on
    subtypes: list[str] = field(default_factory=list)
    rule: dict[str, Any] | None = None  # reads a caption's diagnosis; see metrics/diagnosis.py
    doubt: dict[str, Any] | None = None  # see doubt.py

    @property
    def kind(self) -> str:
        return "sgmt" if isinstance(self.model, SGMT) else "ptsn"

    def to_dict(self) -> dict[str, Any]:
        weights = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        head = {"plaincap_format": FORMAT, "kind": self.kind, "config": asdict(self.model.config), "weights": weights}
        return head | {item.name: getattr(self, item.name) for item in fields(self)[1:]}


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The file's content, memory-mapped, so that a look at its kind costs nothing."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such checkpoint; name the model.pt in a run folder")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # what torch raises depends on where the bytes stop making sense
        raise ValueError(f"{path}: cut off, damaged or not a checkpoint; copy the run's model.pt again") from error
    if not isinstance(saved, dict) or not isinstance(saved.get("plaincap_format"), int):
        raise ValueError(f"{path}: not a plaincap model; name the model.pt in a run folder")
    if saved["plaincap_format"] > FORMAT:
        raise ValueError(f"{path}: format {saved['plaincap_format']} is newer than {FORMAT}; upgrade plaincap")
    return saved


def load_checkpoint(path: Path, device: torch.device | str = "cpu") -> Checkpoint:
    saved = read_checkpoint(path)
    try:
        model = SGMT(SGMTConfig(**saved["config"])) if saved["kind"] == "sgmt" else PTSN(PTSNConfig(**saved["config"]))
        model.load_state_dict(saved["weights"])
        return Checkpoint(model.to(device).eval(), *(saved[item.name] for item in fields(Checkpoint)[1:]))
    except (KeyError, TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"{path}: its weights and settings do not fit; copy the run's model.pt again") from error
