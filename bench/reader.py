"""How well the diagnosis classifier reads a table's own texts, and the BLEU-4 of the baselines on them.

    python -m bench.reader datasets/tcga_reports datasets/patchgastric datasets/colon_biopsies [--test]

Every CSV file in a folder is a table, with the columns text and subtype, and perhaps patient, site and split. The
classifier is cross-validated over the rows that are not test rows, with a site or else a patient kept in one fold. With
--test, the classifier and the baselines learn from the training rows and are scored on the test rows. A table without a
split column gets ten random 7:1:2 splits.
"""

import argparse
import csv
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from plaincap.metrics.baselines import commonest, commonest_by_subtype, typical, typical_by_subtype
from plaincap.metrics.bleu import bleu, bleu_counts
from plaincap.metrics.diagnosis import learn_rule, stated
from plaincap.metrics.tokenizer import tokenize

FOLDS = 5
RANDOM_SPLITS = 10


class Row(NamedTuple):
    text: str
    subtype: str
    patient: str
    group: str  # what stays in one fold
    split: str


class Trial(NamedTuple):
    train: list[Row]
    test: list[Row]


def read_rows(path: Path) -> list[Row]:
    rows = []
    with path.open(encoding="utf-8", newline="") as file:
        for cells in csv.DictReader(file):
            patient = cells.get("patient", cells["id"])
            group = cells.get("site", patient)
            rows.append(Row(cells["text"], cells["subtype"], patient, group, cells.get("split", "")))
    return rows


def random_splits(rows: list[Row]) -> list[Trial]:
    trials = []
    for seed in range(RANDOM_SPLITS):
        shuffled = [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]
        trials.append(Trial(shuffled[: round(0.7 * len(rows))], shuffled[round(0.8 * len(rows)) :]))
    return trials


def trials_of(rows: list[Row], test: bool) -> list[Trial]:
    """The table's own split if `test`, and otherwise folds that leave its test rows unread."""
    if not any(row.split for row in rows):
        return random_splits(rows)
    if test:
        return [Trial([row for row in rows if row.split == "train"], [row for row in rows if row.split == "test"])]

    rows = [row for row in rows if row.split != "test"]
    fold_of = {group: i % FOLDS for i, group in enumerate(sorted({row.group for row in rows}))}
    trials = []
    for fold in range(FOLDS):
        train = [row for row in rows if fold_of[row.group] != fold]
        trials.append(Trial(train, [row for row in rows if fold_of[row.group] == fold]))
    return trials


def reader_figures(trial: Trial) -> dict[str, float]:
    train, test = trial
    began = time.process_time()
    rule = learn_rule([row.text for row in train], [row.subtype for row in train], [row.patient for row in train])
    learned = time.process_time()
    readings = [stated(rule, row.text) for row in test]
    finished = time.process_time()
    return {
        "right": fmean(reading == row.subtype for reading, row in zip(readings, test, strict=True)),
        "no diagnosis read": fmean(reading is None for reading in readings),
        "its own estimate": rule["accuracy"],
        "CPU s to learn": learned - began,
        "CPU ms to read a text": 1000 * (finished - learned) / len(test),
    }


def baseline_figures(trial: Trial) -> dict[str, float]:
    texts = [row.text for row in trial.train]
    subtypes = [row.subtype for row in trial.train]
    truth = [row.subtype for row in trial.test]
    systems = {
        "commonest": [commonest(texts)] * len(truth),
        "commonest of the true subtype": commonest_by_subtype(texts, subtypes, truth),
        "typical": [typical(texts)] * len(truth),
        "typical of the true subtype": typical_by_subtype(texts, subtypes, truth),
    }

    references = [[tokenize(row.text)] for row in trial.test]
    figures = {}
    for name, captions in systems.items():
        tokens = {caption: tokenize(caption) for caption in set(captions)}
        counts = bleu_counts([tokens[caption] for caption in captions], references)
        figures[f"BLEU-4, {name}"] = float(bleu(counts.sum(axis=0))[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--test", action="store_true", help="score the test rows, and the baselines too")
    args = parser.parse_args()

    for folder in args.folders:
        for path in sorted(folder.glob("*.csv")):
            trials = trials_of(read_rows(path), args.test)
            results = [reader_figures(trial) for trial in trials]
            if args.test:
                results = [result | baseline_figures(trial) for result, trial in zip(results, trials, strict=True)]

            print(path)
            sizes = [len(trial.test) for trial in trials]
            for name in results[0]:
                print(f"  {name:40}{fmean([result[name] for result in results], sizes):7.3f}", flush=True)


if __name__ == "__main__":
    main()
