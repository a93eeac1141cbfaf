"""Cross-validation: a run folder for each fold, and one report of all their test slides together."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from plaincap.data.errors import InputError
from plaincap.data.split import split_hash
from plaincap.nets.checkpoint import read_checkpoint

from ..console import notice
from ..devices import World
from ..scoring import Figures
from .run_folder import earlier_record, is_run_folder, refuse_users_files
from .test_scores import TESTED_FILE, Tested, predictions_in, print_scores, publish, score_tested

SPREAD = {  # the figures whose spread over the folds is given, under their entry in scores.json
    None: ("BLEU_4", "ROUGE_L", "CIDEr_D"),
    "slides": ("diagnosis_accuracy",),
    "clinical": ("head_accuracy", "head_balanced_accuracy", "auroc"),
    "doubt": ("ok_share", "ok_accuracy"),
}


def fold_folders(out: Path, folds: int | None) -> list[Path]:
    """The run folders of a command. One run and a cross-validation cannot share `out`, as both write a report there."""
    if not folds and earlier_record(out / "fold-1"):
        raise InputError(f"{out} holds a cross-validation; give its --folds, or use another --out")
    if not folds:
        refuse_users_files(out)
        return [out]
    if earlier_record(out):
        raise InputError(f"{out} holds a run without --folds; use another --out")

    folders = [out / f"fold-{number}" for number in range(1, folds + 1)]
    for folder in folders:
        refuse_users_files(folder)
    if not any(is_run_folder(folder) for folder in folders):  # the pooled files have no run.json beside them
        refuse_users_files(out)
    return folders


def report_folds(out: Path, folders: Sequence[Path], world: World) -> None:
    """Write predictions.json, scores.json and report.html into `out`, from the finished folds' own files."""
    if world.rank > 0:
        return
    by_fold = [_read(folder / "scores.json") for folder in folders]
    tested: list[Tested] = []
    for number, folder in enumerate(folders, 1):
        for slide in _read(folder / TESTED_FILE):
            slide["result"]["fold"] = number
            tested.append(slide)
    tested.sort(key=lambda slide: slide["result"]["id"])

    card = score_tested(tested)
    scores = card.figures
    scores["split_hash"] = split_hash({slide["result"]["id"]: str(slide["result"]["fold"]) for slide in tested})
    scores["references"] = by_fold[0]["references"]
    scores["folds"] = _spread(by_fold)
    unscored = sorted(name for fold in by_fold for name in fold.get("unscored", []))
    if unscored:
        scores["unscored"] = unscored
    copies = {name: other for fold in by_fold for name, other in fold.get("copies", {}).items()}
    if copies:
        scores["copies"] = copies

    about = read_checkpoint(folders[0] / "model.pt")["about"]
    about["items"] += f" in the first of {len(folders)} folds"
    publish(out, "Cross-validation", about, card, predictions_in(tested))

    print(f"All {len(folders)} folds together, {len(tested):,} test items.")
    print_scores(scores)
    for name, spread in scores["folds"].items():
        print(f"{name} by fold: mean {spread['mean']:.3f}, standard deviation {spread['sd']:.3f}")
    notice(f"open {out / 'report.html'} for the pooled results")


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: missing or damaged; restore it, or remove {path.parent} to run it again") from error


def _spread(by_fold: Sequence[Figures]) -> dict[str, dict[str, Any]]:
    spread = {}
    for entry, names in SPREAD.items():
        for name in names:
            values = [(scores.get(entry, {}) if entry else scores).get(name) for scores in by_fold]
            known = [value for value in values if value is not None]
            if len(known) > 1:
                spread[name] = {"values": values, "mean": fmean(known), "sd": stdev(known)}
    return spread
