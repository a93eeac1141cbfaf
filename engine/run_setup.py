"""setup.pt: what a run decides once, before its first step, and never works out again.

Weights mean something only beside the vocabulary, subtypes and split that they were trained with. Built afresh from
files that have changed, those could number the words another way.
"""

import csv
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from plaincap.data.cells import examples
from plaincap.nets.checkpoint import Checkpoint, build_model, names_an_encoder

from .console import notice, spreadsheet_text
from .labels import Label
from .run import Run
from .texts import Texts

PARTS = ("train", "val", "test")


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint  # the model, with its vocabulary, subtypes, prototypes and preprocessing
    split: dict[str, str]  # id -> part, for the slides or photos that could be read when the run began
    tissue: dict[str, Tensor] = field(default_factory=dict)  # id -> x and y of a slide file's patches
    labels: dict[str, Label] = field(default_factory=dict)  # id -> what the whole-slide scorer is to find
    resumed: bool = False
    texts: Texts = field(default_factory=Texts)  # what SGMT learns to write
    new_words: int = 0  # how many --init has just added to PTSN's vocabulary; not saved, as resume.pt has them fitted
    folds: dict[str, int] = field(default_factory=dict)  # id -> the classifier's fold that holds it out


def save_setup(run: Run, setup: Setup) -> None:
    checkpoint = setup.checkpoint
    state = {
        "kind": checkpoint.kind,
        "config": vars(checkpoint.model.config),
        "vocabulary": checkpoint.vocabulary,
        "preprocessing": checkpoint.preprocessing,
        "subtypes": checkpoint.subtypes,
        "rule": checkpoint.rule,
        "split": setup.split,
        "tissue": setup.tissue,
        "labels": {name: label._asdict() for name, label in setup.labels.items()},
        "texts": vars(setup.texts),
        "catalogue": checkpoint.catalogue,
        "details": checkpoint.details,
        "folds": setup.folds,
    }
    run.faults.share()
    run.write_csv("split.csv", [("id", "split"), *setup.split.items()])
    run.save("setup.pt", state)


def load_setup(run: Run) -> Setup | None:
    """The setup of a run that has begun to train. Its weights, prototypes included, are those in resume.pt."""
    resume = run.load("resume.pt") if run.has("setup.pt") else None
    saved = run.load("setup.pt") if resume else None
    if resume is None or saved is None:
        return None

    model = build_model(saved["kind"], saved["config"])
    model.load_state_dict(resume["model"])
    if names_an_encoder(model):
        model.load_encoder()
    checkpoint = Checkpoint(
        model=model,
        vocabulary=saved["vocabulary"],
        preprocessing=saved["preprocessing"],
        decoding={},  # these two follow the flags of each call
        about={},
        subtypes=saved["subtypes"],
        rule=saved["rule"],
        details=saved.get("details"),
        catalogue=saved.get("catalogue"),
    )

    left_out = [name for name in run.fingerprint.files if name not in saved["split"]]
    if left_out:
        notice(f"left out when this run began, and only a run in another --out can take them in: {examples(left_out)}")

    # A slide file that was unreadable may have been replaced, and its tissue with it.
    tissue = {name: places for name, places in saved["tissue"].items() if name not in run.faults.known}
    labels = {name: Label(**label) for name, label in saved.get("labels", {}).items()}
    texts = Texts(**saved.get("texts", {}))
    return Setup(checkpoint, saved["split"], tissue, labels, resumed=True, texts=texts, folds=saved.get("folds", {}))


def earlier_split(run: Run, ids: Iterable[str]) -> dict[str, str] | None:
    """The split of a run that has begun to train but has no setup.pt, as in format 1.

    The rest of such a run's setup follows from its split, so building it again gives the same vocabulary.
    """
    if not run.has("resume.pt"):
        return None

    def read() -> dict[str, str]:
        path = run.folder / "split.csv"
        try:
            with path.open(newline="", encoding="utf-8-sig") as file:
                return {row["id"]: row["split"] for row in csv.DictReader(file)}
        except (OSError, ValueError, KeyError) as error:
            raise ValueError(f"{path}: missing or changed, and the run needs it to resume; restore it") from error

    parts = run.world.from_first(read)
    return {name: parts[spreadsheet_text(name)] for name in ids if spreadsheet_text(name) in parts}
