"""The papers' ablation tables, on your data.

    python -m bench.ablations sgmt datasets/gastric                         SGMT's Tables II and III
    python -m bench.ablations ptsn datasets/flickr8k --preset fast          PTSN's Tables 5 to 7

Any other flag goes on to training. --train-patches and --prototypes set the paper's full model, and the other rows are
scaled to it. Each row and seed is a run of its own in --out, so the same command resumes. All share one feature cache.

A figure is the mean over the seeds, with its 95% interval over them (Student's t). A difference pairs the seeds. Where
the data gives its own split, the intervals leave out the choice of test items; score.py --compare gives that.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, stdev
from types import ModuleType
from typing import Any, NamedTuple

import plaincap.train_ptsn as train_ptsn
import plaincap.train_sgmt as train_sgmt
from plaincap.engine.flags import number
from plaincap.metrics.baselines import MODEL
from plaincap.metrics.scores import Student
from plaincap.nets.checkpoint import read_checkpoint

Scores = dict[str, Any]  # a run's scores.json
METRICS = ("BLEU_4", "METEOR", "METEOR_exact_stem", "ROUGE_L", "CIDEr_D")
DIAGNOSIS = "diagnosis_accuracy"

# SGMT's Table III: its BLEU-4 by the training limit, for 1, 2, 4, ... 128 patches at inference. None is not legible.
PAPER_LIMIT = 32
PAPER_BLEU = {
    1: (0.226, 0.232, 0.231, 0.230, 0.225, 0.219, 0.222, None),
    4: (0.278, 0.280, 0.299, 0.312, 0.325, 0.312, 0.310, None),
    16: (0.253, 0.272, 0.326, 0.320, 0.346, 0.354, 0.360, None),
    32: (0.388, 0.409, 0.445, 0.487, 0.498, 0.528, 0.551, None),
    64: (0.240, 0.257, 0.326, 0.351, 0.372, 0.398, 0.383, 0.402),
}

# PTSN's Table 7: BLEU-4 and CIDEr-D by the blocks' prototypes. Its full model comes first.
PAPER_FINEST = 2000
PAPER_BLOCKS = {
    (800, 800, 2000): (0.397, 1.347),
    (): (0.384, 1.322),
    (400,): (0.389, 1.329),
    (800,): (0.388, 1.335),
    (2000,): (0.385, 1.327),
    (800, 800): (0.390, 1.338),
    (800, 2000): (0.390, 1.341),
    (800, 800, 800): (0.391, 1.339),
}
PAPER_VECTORS = {"clip": (0.397, 1.347), "bert": (0.391, 1.339), "glove": (0.386, 1.333)}  # Table 5
PAPER_MIXTURE = (0.391, 1.340)  # Table 6


class Row(NamedTuple):
    title: str
    folder: str  # in --out. Rows that have the same flags share it
    flags: list[str]
    paper: tuple[float, float] | None = None  # its BLEU-4 and CIDEr-D there
    weights_of: str | None = None  # an earlier row's folder, if this one differs from it in decoding alone


class Study:
    """Trains rows, or reads what has been trained."""

    def __init__(self, script: ModuleType, args: argparse.Namespace, passed_on: list[str]) -> None:
        self.script = script
        self.out = args.out
        self.seeds = range(args.seeds)
        self.flags = ["--data", str(args.data), "--cache", str(args.out / "cache"), *passed_on]
        self.settings = script.flags().parse(self.flags)
        self.scores: dict[str, list[Scores]] = {}  # by folder, for the rows whose seeds all finished

    def run(self, rows: Sequence[Row]) -> None:
        for row in {row.folder: row for row in rows}.values():
            folders = [self.out / row.folder / f"seed-{seed}" for seed in self.seeds]
            if all(self._train(row, seed, folder) for seed, folder in enumerate(folders)):
                self.scores[row.folder] = [json.loads((folder / "scores.json").read_bytes()) for folder in folders]

    def _train(self, row: Row, seed: int, folder: Path) -> bool:
        if row.weights_of in self.scores and not folder.exists():  # reopening a copy skips the training
            copy = folder.with_name(f".{folder.name}")
            shutil.copytree(self.out / row.weights_of / folder.name, copy, dirs_exist_ok=True)
            copy.rename(folder)
        print(f"\n{row.title}, seed {seed}", file=sys.stderr)
        with redirect_stdout(sys.stderr):
            code = self.script.main([*self.flags, *row.flags, "--seed", str(seed), "--out", str(folder)])
        if code == 130:
            raise KeyboardInterrupt
        return code == 0


def estimate(values: Sequence[float], sign: str = "") -> str:
    mean = fmean(values)
    if len(values) == 1:
        return f"{mean:{sign}.3f}"
    _, high = Student(len(values)).interval(mean, stdev(values) / len(values) ** 0.5)
    return f"{mean:{sign}.3f} ± {high - mean:.3f}"


def difference(ours: Sequence[float], theirs: Sequence[float]) -> str:
    return estimate([one - other for one, other in zip(ours, theirs, strict=True)], sign="+")


def markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    return "\n".join([title, "", *("| " + " | ".join(line) + " |" for line in lines)])


def values_of(runs: Sequence[Scores], name: str, system: str = MODEL) -> list[float]:
    """One figure of one system, seed by seed."""
    systems = [scores["systems"][system] for scores in runs]
    return [(one | one["scores"])[name] for one in systems]


def table_of(title: str, rows: Sequence[Row], study: Study) -> str:
    """The rows beside the paper's, and the baselines. Differences are from the first row."""
    first = study.scores[rows[0].folder]
    model = first[0]["systems"][MODEL]
    names = [name for name in (*METRICS, DIAGNOSIS) if name in model | model["scores"]]
    compared = [name for name in ("CIDEr_D", DIAGNOSIS) if name in names]

    lines = []
    for row in rows:
        runs = study.scores.get(row.folder)
        cells = ["failed"] + [""] * (len(names) + len(compared) - 1)
        if runs:
            cells = [estimate(values_of(runs, name)) for name in names]
            for name in compared:
                cells.append("" if runs is first else difference(values_of(runs, name), values_of(first, name)))
        lines.append([row.title, *cells, *(f"{value:.3f}" for value in row.paper or ())])
    for system in first[0]["systems"]:
        if system not in (MODEL, "before self-critical training"):
            lines.append([system.capitalize(), *(estimate(values_of(first, name, system)) for name in names)])
    header = ["", *names, *(f"{name} less the first row's" for name in compared), "The paper's BLEU_4", "Its CIDEr_D"]
    return markdown(title, header, lines)


def sgmt_tables(study: Study) -> list[str]:
    limit = study.settings.train_patches
    if study.settings.every_patch:
        raise SystemExit("error: the paper's ablations are of a model that votes; use --preset paper or fast")

    # The rows of Table III are scaled to the full model's limit. They are scored with one vote.
    paper_limit_of = {max(1, round(theirs * limit / PAPER_LIMIT)): theirs for theirs in PAPER_BLEU}
    paper_limit_of[limit] = PAPER_LIMIT
    limits = {own: Row(f"{own} patches", f"train-{own}", ["--train-patches", str(own)]) for own in paper_limit_of}
    full = limits[limit]._replace(title="The subtype token and voting", paper=(0.558, 4.99))
    one_vote = [*full.flags, "--votes", "1"]
    parts = [
        Row("The subtype token, with one vote", "one-vote", one_vote, (0.551, 4.83), weights_of=full.folder),
        full,
        Row("Neither", "no-token", [*one_vote, "--no-subtype-token"], (0.488, 4.32)),
    ]
    study.run([full, *parts, *limits.values()])
    if parts[0].folder not in study.scores:
        return []
    tables = [table_of("Table II", parts, study)]

    # Each run has tried its test slides with 1, 2, 4, ... patches.
    sweeps = {own: [run["patch_limits"] for run in study.scores.get(row.folder, [])] for own, row in limits.items()}
    tried = [point["patches"] for point in min(sweeps[limit], key=len)]
    for name in (name for name in ("BLEU_4", "CIDEr_D", "diagnosis") if name in sweeps[limit][0][0]):
        lines = []
        for own, runs in sorted(sweeps.items()):
            by_limit = {count: [run[i][name] for run in runs] for i, count in enumerate(tried)} if runs else {}
            cells = [estimate(values) for values in by_limit.values()] or ["failed"]
            if own in by_limit and 2 * own in by_limit:
                cells.append(difference(by_limit[2 * own], by_limit[own]))
            lines.append([str(own), *cells])
        header = ["Patches in training", *(f"{count} at inference" for count in tried), "Twice as many, less as many"]
        tables.append(markdown(f"Table III: {name}", header, lines))

    theirs = [[str(own), *(f"{value:.3f}" if value else "" for value in row)] for own, row in PAPER_BLEU.items()]
    header = ["Patches in training", *(f"{2**power} at inference" for power in range(8))]
    return [*tables, markdown("Table III in the paper: BLEU_4", header, theirs)]


def ptsn_tables(study: Study, glove: Path | None) -> list[str]:
    if study.settings.prototypes == "none":
        raise SystemExit("error: --prototypes gives the scale of the full model, so it cannot be none")
    scale = int(study.settings.prototypes.split("-")[-1]) / PAPER_FINEST
    rows = []
    for blocks, paper in PAPER_BLOCKS.items():
        counts = "-".join(str(max(1, round(count * scale))) for count in blocks) or "none"
        rows.append(Row(f"Prototypes {counts}", f"prototypes-{counts}", ["--prototypes", counts], paper))

    # The other rows change one thing in the full model.
    full = rows[0].flags
    rows.append(Row("A Gaussian mixture", "gmm", [*full, "--clustering", "gmm"], PAPER_MIXTURE))
    rows.append(Row("Random prototypes, a control", "random", [*full, "--clustering", "random"]))
    for source in ("clip", "bert", *([f"glove:{glove}"] if glove else [])):
        name = source.partition(":")[0]
        if name != study.settings.word_vectors.partition(":")[0]:
            rows.append(Row(f"Word vectors of {name}", name, [*full, "--word-vectors", source], PAPER_VECTORS[name]))
    study.run(rows)
    if rows[0].folder not in study.scores:
        return []

    # Training shrinks the counts where there are too few concept words, which may make two rows the same.
    for i, row in enumerate(rows[: len(PAPER_BLOCKS)]):
        if row.folder in study.scores:
            built = read_checkpoint(study.out / row.folder / "seed-0/model.pt")["config"]["prototypes"]
            if built and (shrunk := "-".join(map(str, built))) != row.flags[-1]:
                rows[i] = row._replace(title=f"{row.title}, shrunk to {shrunk}")
    return [table_of(f"Tables 5 to 7, from word vectors of {study.settings.word_vectors}", rows, study)]


def main(argv: list[str] | None = None) -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("paper", choices=("sgmt", "ptsn"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, help="for the runs and tables.md (runs/ablations-PAPER)")
    parser.add_argument("--seeds", type=number(int, 1), default=3, help="how many (3)")
    parser.add_argument("--glove", type=Path, metavar="FILE", help="GloVe's vectors, for that row of PTSN's Table 5")
    args, passed_on = parser.parse_known_args(argv)
    if {"--seed", "--folds"} & {flag.partition("=")[0] for flag in passed_on}:
        parser.error("each row is one run for each of --seeds; drop --seed and --folds")
    args.out = args.out or Path("runs", f"ablations-{args.paper}")

    study = Study(train_sgmt if args.paper == "sgmt" else train_ptsn, args, passed_on)
    text = "\n\n".join(sgmt_tables(study) if args.paper == "sgmt" else ptsn_tables(study, args.glove))
    if not text:
        print("error: the full model did not train; see above", file=sys.stderr)
        return 2
    print(text)
    (args.out / "tables.md").write_text(text + "\n", encoding="utf-8")
    return int("| failed |" in text)


if __name__ == "__main__":
    sys.exit(main())
