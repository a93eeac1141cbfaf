"""Checks on captions learnt from real reports, by means that the model has no part in.

    python -m bench.reports datasets/tcga_reports runs/tcga-0 runs/tcga-1 runs/tcga-2 [--show 50]

The independent reader is scikit-learn's logistic regression on the words of the whole training reports.
Subtypes that a run never trained on are counted apart.
"""

import argparse
import json
import random
import re
from pathlib import Path
from statistics import fmean

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from plaincap.data.discovery.slides import find_table
from plaincap.data.tables.table import read_slide_table
from plaincap.metrics.scores import mean_interval


def repeats(caption: str) -> bool:
    """Whether any four words come twice."""
    words = re.findall(r"\w+", caption.lower())
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return len(set(runs)) < len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--show", type=int, default=0, help="print this many of the first run's captions, at random")
    args = parser.parse_args()
    rows = {row.id: row for row in read_slide_table(find_table(args.data), lambda _: None)}
    training = [row for row in rows.values() if row.split == "train"]
    reader = make_pipeline(
        TfidfVectorizer(sublinear_tf=True, min_df=3), LogisticRegression(C=30, class_weight="balanced")
    )
    reader.fit([row.text for row in training], [row.subtype for row in training])

    right_by_run = []
    for run in args.runs:
        entries = json.loads((run / "predictions.json").read_text(encoding="utf-8"))
        unknown = [entry for entry in entries if rows[entry["image_id"]].subtype not in entry["probabilities"]]
        known = [entry for entry in entries if entry not in unknown]
        right = [entry["subtype"] == rows[entry["image_id"]].subtype for entry in known]
        right_by_run.append(right)
        ok = [good for entry, good in zip(known, right, strict=True) if entry["status"] == "ok"]

        captions = [entry["caption"] for entry in entries]
        read = [said == entry["subtype"] for said, entry in zip(reader.predict(captions), entries, strict=True)]
        with_digits = sum(any(character.isdigit() for character in caption) for caption in captions)
        headings = sum(caption.rstrip(". ").endswith(":") for caption in captions)
        print(f"{run}: head {fmean(right):.1%}; ok {len(ok) / len(known):.1%}, of which right {fmean(ok):.1%}")
        print(f"  the reader finds the head's subtype in {fmean(read):.1%} of {len(set(captions))} distinct captions")
        print(f"  {with_digits} have a digit, {sum(map(repeats, captions))} repeat, and {headings} end as a heading")
        if unknown:
            sure = fmean(entry["status"] == "ok" for entry in unknown)
            print(f"  of {len(unknown)} cases of other subtypes, {sure:.1%} are ok")

    by_case = [fmean(runs) for runs in zip(*right_by_run, strict=True)]
    low, high = mean_interval(by_case)
    print(f"head, mean {fmean(by_case):.1%} ({low:.1%} to {high:.1%})")

    entries = json.loads((args.runs[0] / "predictions.json").read_text(encoding="utf-8"))
    for entry in random.Random(0).sample(entries, args.show):
        print(entry["status"], entry["caption"], rows[entry["image_id"]].subtype, sep="\t")


if __name__ == "__main__":
    main()
