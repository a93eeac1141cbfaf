"""Train, validation and test parts: 7:1:2, stratified by subtype, with each patient in one part."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from .tables import SlideRow, examples

SHARES = {"train": 7, "val": 1, "test": 2}
MIN_GROUPS = 4  # a subtype with fewer patients (or slides, without a patient column) stays in training


class Row(Protocol):
    """A slide or a photo. Its `subtype` and `patient` count too, where it has them."""

    @property
    def id(self) -> str: ...
    @property
    def split(self) -> str | None: ...


def lot(seed: int, name: str) -> bytes:
    """A sort key that shuffles alike on every machine and in every version of Python."""
    return hashlib.sha256(json.dumps([seed, name]).encode()).digest()


def split_hash(split: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(split, sort_keys=True).encode()).hexdigest()[:16]


def _groups(rows: list[SlideRow], seed: int) -> list[list[SlideRow]]:
    """Each patient's rows, in shuffled order."""
    groups = defaultdict(list)
    for row in rows:
        groups[f"patient {row.patient}" if row.patient else f"id {row.id}"].append(row)
    return [groups[name] for name in sorted(groups, key=lambda name: lot(seed, name))]


def _deal(groups: list[list[SlideRow]], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """Go through the groups subtype by subtype, giving each to the part that is furthest behind its share."""
    spread = Counter(subtype for group in groups for subtype in {row.subtype for row in group} if subtype)
    rare = {subtype for subtype, count in spread.items() if count < MIN_GROUPS}
    dealt: dict[str, list[list[SlideRow]]] = {part: [] for part in parts}
    sizes, whole, learnt = dict.fromkeys(parts, 0), sum(SHARES[part] for part in parts), set[str | None]()
    for group in sorted(groups, key=lambda group: Counter(row.subtype or "" for row in group).most_common(1)[0][0]):
        part, subtypes = "train", {row.subtype for row in group}
        if not subtypes & rare:
            if subtypes <= learnt:  # each subtype's first group trains
                total = sum(sizes.values()) + len(group)
                part = max(parts, key=lambda part: SHARES[part] * total - whole * sizes[part])
            sizes[part] += len(group)
        learnt |= subtypes
        dealt[part].append(group)
    for part in parts:  # a small table: an empty part takes the group that the fullest can best spare
        donor = max(dealt.values(), key=len)
        if not dealt[part] and len(groups) >= len(parts):
            held = Counter(row.subtype for group in donor for row in group)
            spare = max(donor, key=lambda group: (min(held[row.subtype] for row in group), -len(group)))
            donor.remove(spare)
            dealt[part].append(spare)
    if len(groups) < len(parts):
        notice(f"too few patients, slides or photos to split ({len(groups)}): all train, and none is held out")
        return {row.id: "train" for group in groups for row in group}
    if kept := sorted(rare - {row.subtype for part in parts[1:] for group in dealt[part] for row in group}):
        names = examples([repr(subtype) for subtype in kept])
        notice(f"{len(kept)} subtypes have under {MIN_GROUPS} patients or slides, and stay in training: {names}")
    return {row.id: part for part in parts for group in dealt[part] for row in group}


def _obey(rows: list[SlideRow], seed: int, notice: Callable[[str], None]) -> dict[str, str]:
    """The split column's parts, with blanks filled in and a validation part carved out where it has none."""
    split, leaks = {}, []
    for group in _groups(rows, seed):
        given = sorted({row.split for row in group if row.split})
        split.update({row.id: row.split or (given[0] if given else "train") for row in group})
        if len(given) > 1:
            leaks.append(str(group[0].patient))
    if blank := [row.id for row in rows if not row.split]:
        notice(f"{len(blank)} rows have no split, and go with their patient or to training ({examples(blank)})")
    if leaks:
        notice(f"the split column puts {len(leaks)} patients in two parts, which flatters scores: {examples(leaks)}")
    if "train" not in split.values():
        raise ValueError(
            "the table's split column leaves nothing to train on; mark rows as train, or remove the column"
        )
    if "val" not in split.values():
        split |= _deal(_groups([row for row in rows if split[row.id] == "train"], seed), ["train", "val"], notice)
        if count := Counter(split.values())["val"]:
            notice(f"the given split has no validation part, so {count} of its training items serve as one")
    if "test" not in split.values():
        notice("the given split has no test part")
    return split


def split_rows(rows: Sequence[Row], seed: int, notice: Callable[[str], None]) -> dict[str, str]:
    """id -> train, val or test. It depends on the seed and the rows' content, not on their order."""
    table = [
        SlideRow(row.id, "", getattr(row, "subtype", None), getattr(row, "patient", None), row.split)
        for row in sorted(rows, key=lambda row: row.id)
    ]
    given = any(row.split for row in table)
    split = _obey(table, seed, notice) if given else _deal(_groups(table, seed), list(SHARES), notice)
    trained = {row.subtype for row in table if split[row.id] == "train"}
    if unseen := sorted({repr(row.subtype) for row in table if row.subtype and row.subtype not in trained}):
        notice(f"{len(unseen)} subtypes have no training slide, so the model cannot learn them: {examples(unseen)}")
    return {row.id: split[row.id] for row in table}
