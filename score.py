"""Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D, equal to pycocoevalcap's and without Java.

python score.py runs/sgmt/predictions.json datasets/gastric/captions.csv
python score.py results.json captions_val2014.json --json
python score.py new.jsonl datasets/flickr8k --split test --compare old.jsonl
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from data.images import is_image
from data.references import Reference, read_predictions, read_references
from data.tables import examples
from engine.console import guarded, notice, printable
from metrics.scores import compare, evaluate, intervals


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("predictions", type=Path, help="COCO results, or caption.py's jsonl")
    add("references", type=Path, help="a caption file or data folder, in any format that training reads")
    add("--json", action="store_true", help="print one JSON object")
    add("--split", choices=["train", "val", "test"], help="score all of this part of the references, and no other")
    add("--intervals", action="store_true", help="add 95%% bootstrap intervals")
    add("--per-item", action="store_true", help="add each item's scores")
    add("--compare", type=Path, metavar="OTHER", help="add a paired comparison with other predictions for these items")
    add("--seed", type=int, default=0, help="of the bootstrap (default 0)")
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    return args


def some(ids: Sequence[str]) -> str:
    return f"{len(ids)} ({examples(ids)})"


def pair(path: Path, references: dict[str, Reference], split: str | None) -> tuple[dict[str, str], bool]:
    """The captions to score, by reference id, and whether anything is amiss. Says what does not pair up."""
    predictions = read_predictions(path)
    claims = Counter(alias for reference in references.values() for alias in reference.aliases)
    aliases = {alias: key for key, reference in references.items() for alias in reference.aliases if claims[alias] == 1}
    paired: dict[str, str | None] = {}
    unknown = []
    for name, caption in predictions.items():
        key = name if name in references else aliases.get(name)
        if key is None and is_image(name) and Path(name).stem in references:  # a table may leave out the suffix
            key = Path(name).stem
        if key is None:
            unknown.append(name)
        elif paired.setdefault(key, caption) != caption:
            raise ValueError(f"{path}: {name} is a second, different prediction for {key}; keep one")
    wanted = [key for key, reference in references.items() if split in (None, reference.split)]
    if paired.keys().isdisjoint(wanted):
        raise ValueError(
            f"{path}: no id is among the {split + ' ' if split else ''}references: its ids look like "
            f"{next(iter(predictions))!r} and theirs like {wanted[0]!r}; name the references that these belong to"
        )

    # A failure must not raise the score, so it counts as an empty caption, as does a gap in the split asked for.
    scored = wanted if split else [key for key in wanted if key in paired]
    failed = [key for key in scored if paired.get(key) is None]
    faults = {"predictions with no reference, left out": unknown, "failed or missing, scored as empty captions": failed}
    if split:
        remarks = {f"predictions outside the {split} split, left out": sorted(paired.keys() - set(wanted))}
    else:
        remarks = {
            "references with no prediction, left out": [key for key in wanted if key not in paired],
            "scored, but in the training split": [key for key in scored if references[key].split == "train"],
        }
    for what, ids in (faults | remarks).items():
        if ids:
            notice(f"{path}: {what}: {some(ids)}")
    return {key: paired.get(key) or "" for key in scored}, any(faults.values())


def as_text(result: dict, metrics: list[str]) -> str:
    lines = []
    if "items" in result:
        lines.append("\t".join(["id", *metrics]))
        for key, scores in result["items"].items():
            lines.append("\t".join([printable(key), *(f"{scores[name]:.4f}" for name in metrics)]))
        lines.append("")
    for name in metrics:
        line = f"{name:<{max(map(len, metrics))}}  {result[name]:.4f}"
        if "intervals" in result:
            line += "  [{:.4f}, {:.4f}]".format(*result["intervals"][name])
        if "comparison" in result:
            other, difference, (low, high), p = result["comparison"][name].values()
            line += f"  other {other:.4f}  difference {difference:+.4f} [{low:+.4f}, {high:+.4f}]  p {p:.3f}"
        lines.append(line)
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    references = {key: entry for key, entry in read_references(args.references).items() if entry.captions}
    if not references:
        raise ValueError(f"{args.references}: no captions in it; name a file that holds the references")
    if args.split and not any(reference.split == args.split for reference in references.values()):
        raise ValueError(f"{args.references}: no item is marked as {args.split}; leave out --split")
    ours, amiss = pair(args.predictions, references, args.split)
    if args.compare:
        theirs, also_amiss = pair(args.compare, references, args.split)
        amiss |= also_amiss
        if odd := sorted(ours.keys() ^ theirs.keys()):
            raise ValueError(
                f"{args.compare}: a paired comparison needs the items of {args.predictions}, but {some(odd)} are in "
                "only one of the two; caption the same inputs with both"
            )

    texts = [references[key].captions for key in ours]
    scores = evaluate(list(ours.values()), texts)
    notice(f"scored {len(ours)} of the {len(references)} items in {args.references}")
    for line in scores.notices:
        notice(line)
    result: dict = dict(scores.corpus)
    if args.intervals:
        result["intervals"] = intervals(scores, args.seed)
    if args.compare:
        other = evaluate([theirs[key] for key in ours], texts)
        gaps = compare(scores, other, args.seed)
        result["comparison"] = {name: {"other": other.corpus[name], **gap} for name, gap in gaps.items()}
    if args.per_item:
        result["items"] = {key: {name: float(v[i]) for name, v in scores.items.items()} for i, key in enumerate(ours)}
    print(json.dumps(result) if args.json else as_text(result, list(scores.corpus)))
    return int(amiss)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    return guarded(lambda: run(args))


if __name__ == "__main__":
    sys.exit(main())
