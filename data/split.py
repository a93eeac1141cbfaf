"""Train, validation and test parts: 7:1:2 or by folds, stratified by subtype, with each patient in one part.

What is split are groups: rows that share a patient, a case or a cell in the column of --group, and so stay together.
"""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from .errors import InputError
from .images import is_image, listing
from .patients import connected, named_patient, sharing
from .tables.cells import PARTS, Notice, examples
from .tables.sheets import DATA_FRAMES, WORKBOOKS
from .tables.table import Row

SHARES = {"train": 7, "val": 1, "test": 2}
MIN_GROUPS = 4  # a subtype with fewer patients (or slides, without a patient column) stays in training
LINKS = ("patient", "case", "patient_key", "group")  # rows that share any of these stay together

# With a group column: what it costs that a part has no row of a subtype. Training must have each, and testing should.
LACK = {"train": 1000, "val": 0.05, "test": 0.5}
FAR_OFF = 1.5  # a part that is this many times larger or smaller than its share gets a notice


SIZE_WEIGHT = 4  # how much more the parts' sizes count than the mean subtype's spread over them
PARTNERS = 100  # only this many of the largest groups are tried as the other side of a swap
DECIMALS = 12  # costs that agree to this many decimals are tied, so that rounding decides nothing

# For `name_unused_splits`
SPLIT_FILES = (".csv", ".tsv", ".json", ".jsonl", ".txt", *WORKBOOKS, *DATA_FRAMES)
SPLIT_WORDS = {"split", "splits", "fold", "folds", "partition", "partitions", *PARTS}  # in such a file's name
MAX_OPENED = 20  # other tables that are searched for a split,
OPENED_BYTES = 1_000_000  # each this far

Group = list[Row]  # rows that stay together, or one row that is linked to no other


class Part(NamedTuple):
    """What one part should hold."""

    share: float  # relative to the other parts
    lack: float = 0  # the cost of having no row of a subtype


def split_rows(rows: Sequence[Row], seed: int, notice: Callable[[str], None]) -> dict[str, str]:
    """id -> train, val or test. It depends on the seed and the rows' content, not on their order."""
    table = sorted(rows, key=lambda row: row.id)
    if any(row.split for row in table):
        split = _follow_column(table, seed, notice)
    else:
        split = _split_groups(shuffled_groups(table, seed), list(SHARES), notice)
    _note_untrained(table, split, notice)
    return {row.id: split[row.id] for row in table}


def fold_splits(rows: Sequence[Row], folds: int, seed: int, notice: Callable[[str], None]) -> list[dict[str, str]]:
    """For each fold of a cross-validation, id -> train, val or test. Each row is tested once."""
    table = sorted(rows, key=lambda row: row.id)
    groups = shuffled_groups(table, seed)
    if folds < 2:
        raise InputError(f"--folds {folds} leaves nothing to train on; give 2 or more")
    if len(groups) < folds:
        raise InputError(
            f"--folds {folds} needs a group, patient, case or slide to test in each fold, but the table has only "
            f"{len(groups)} that can be kept apart; lower --folds, or give --group a column with more values"
        )
    if any(row.split for row in table):
        notice("the table's split column is ignored, since cross-validation tests every slide once")

    splits = []
    folds_with: dict[str, list[str]] = {}  # a notice -> the folds that gave it
    for fold, tested in enumerate(balanced(groups, [Part(share=1)] * folds)):
        # The rest is split 7:1 into train and val, and shuffled anew so that the folds validate on other rows.
        notices: list[str] = []
        part_of = {row.id: "test" for row in rows_of(tested)}
        rest = [row for row in table if row.id not in part_of]
        part_of |= _split_groups(shuffled_groups(rest, seed + fold), ["train", "val"], notices.append)
        _note_untrained(table, part_of, notices.append)

        splits.append({row.id: part_of[row.id] for row in table})
        for text in notices:
            folds_with.setdefault(text, []).append(str(fold + 1))

    for text, numbers in folds_with.items():
        notice(f"fold {', '.join(numbers)}: {text}")
    return splits


def name_unused_splits(table: Path, notice: Notice) -> None:
    """For a caption file that gives no split: the files beside it that may, by their names or their cells."""
    names = listing(table.parent) if os.access(table.parent, os.R_OK) else []
    found = []
    unopened = MAX_OPENED
    for path in (table.parent / name for name in names if not is_image(name)):
        words = set(re.findall("[a-z]+", path.stem.lower()))
        if path.name == table.name:
            continue
        if path.suffix.lower() not in SPLIT_FILES:
            if words & (SPLIT_WORDS - PARTS.keys()) and path.is_dir():  # train/ is only where some inputs are
                found.append(path.name)
        elif words & SPLIT_WORDS:
            found.append(path.name)
        elif unopened and path.is_file() and os.access(path, os.R_OK):
            unopened -= 1
            with path.open(errors="replace", encoding="utf-8") as file:
                cells = re.split(r'[,;\t|\n"]', file.read(OPENED_BYTES).lower())
            if len({PARTS[cell] for cell in cells if cell in PARTS}) > 1:
                found.append(path.name)
    if found:
        notice(
            f"{table}: a split in {examples(found)} is not used; to keep to it, have one table with a split column "
            "of train, val or test"
        )


def split_hash(split: dict[str, str]) -> str:
    """A short fingerprint, to tell whether two runs had the same split."""
    return hashlib.sha256(json.dumps(split, sort_keys=True).encode()).hexdigest()[:16]


def refuse_divided_patients(rows: Sequence[Row]) -> None:
    """Refuse a split that divides a patient or a case, as its scores would reward knowing the patient again."""
    patients = _divided(rows, named_patient)
    cases = _divided(rows, lambda row: row.case)
    if patients or cases:
        unit = "patient" if patients else "case"
        is_by_barcode = patients and patients[0] not in {row.patient for row in rows}
        keep = "add a patient column that repeats the ids" if is_by_barcode else f"remove the {unit} column"
        raise InputError(
            f"the given split puts {len(patients or cases)} {unit}s in two parts, which flatters scores "
            f"({examples(patients or cases)}); remove the split column to split by patient or, to use a published "
            f"split as it is, {keep}"
        )


def _divided(rows: Sequence[Row], name_of: Callable[[Row], str | None]) -> list[str]:
    """The names that the split column gives to rows of several parts."""
    parts = defaultdict(set)
    for row in rows:
        if row.split:
            parts[name_of(row)].add(row.split)
    return sorted(name for name, own in parts.items() if name and len(own) > 1)


def _follow_column(rows: list[Row], seed: int, notice: Callable[[str], None]) -> dict[str, str]:
    """The split column's parts, with blanks filled in and a validation part carved out where it has none."""
    # A blank cell follows the other slides of its case, else of its patient, else of its group. Failing all, it trains.
    split = {row.id: row.split for row in rows if row.split}
    for links in (["case"], ["case", "patient", "patient_key"], LINKS):
        for group in shuffled_groups(rows, seed, links):
            given = sorted({row.split for row in group if row.split})
            if given:
                split |= {row.id: given[0] for row in group if row.id not in split}
    split |= {row.id: "train" for row in rows if row.id not in split}

    blank = [row.id for row in rows if not row.split]
    if blank:
        kin = "patient or group," if any(row.group for row in rows) else "patient"
        notice(f"{len(blank)} rows have no split, and go with their {kin} or to training ({examples(blank)})")
    groups = _divided(rows, lambda row: row.group)
    if groups:
        notice(f"the split column puts {len(groups)} groups in two parts, so not all are unseen: {examples(groups)}")
    if "train" not in split.values():
        raise InputError(
            "the table's split column leaves nothing to train on; mark rows as train, or remove the column"
        )

    # Without a validation part, split the training rows again, between train and val.
    if "val" not in split.values():
        training = [row for row in rows if split[row.id] == "train"]
        split |= _split_groups(shuffled_groups(training, seed), ["train", "val"], notice)
        count = list(split.values()).count("val")
        if count:
            notice(f"the given split has no validation part, so {count} of its training items serve as one")
    if "test" not in split.values():
        notice("the given split has no test part")
    return split


def _note_untrained(rows: list[Row], split: dict[str, str], notice: Callable[[str], None]) -> None:
    """Name the subtypes that the split leaves out of training."""
    if unseen := _subtypes_outside("train", rows, split):
        notice(f"{len(unseen)} subtypes have no training slide, so the model cannot learn them: {examples(unseen)}")


def _subtypes_outside(part: str, rows: list[Row], split: dict[str, str]) -> list[str]:
    """Those of which the part has no row, in quotes."""
    inside = {row.subtype for row in rows if split[row.id] == part}
    return sorted({repr(row.subtype) for row in rows if row.subtype and row.subtype not in inside})


def _by_id(assigned: dict[str, list[Group]]) -> dict[str, str]:
    return {row.id: part for part, groups in assigned.items() for row in rows_of(groups)}


# Groups, and their order


def shuffled_groups(rows: Sequence[Row], seed: int, links: Sequence[str] = LINKS) -> list[Group]:
    """The sets of rows that the links connect. A patient who was seen at two sites joins the two."""
    sets = [names for link in links for names in sharing({row.id: getattr(row, link) for row in rows})]
    root = connected((row.id for row in rows), sets)
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.id):
        groups[root[row.id]].append(row)

    # A group's place depends on a patient or an id in it, so a column that joins no rows changes no order.
    def name(group: Group) -> str:
        return min(f"patient {row.patient}" if row.patient else f"id {row.id}" for row in group)

    return sorted(groups.values(), key=lambda group: random_key(seed, name(group)))


def random_key(seed: int, name: str) -> bytes:
    """A sort key that shuffles alike on every machine and in every version of Python."""
    return hashlib.sha256(json.dumps([seed, name]).encode()).digest()


def rows_of(groups: list[Group]) -> list[Row]:
    return [row for group in groups for row in group]


def _split_groups(groups: list[Group], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """id -> one of `parts`, which include train."""
    has_group_column = any(row.group for row in rows_of(groups))
    if len(groups) < len(parts):
        units = "groups" if has_group_column else "patients, slides or photos"
        notice(f"too few {units} to split ({len(groups)}): all train, and none is held out")
        return _by_id({"train": groups})
    if has_group_column:
        return _split_large_groups(groups, parts, notice)
    return _split_small_groups(groups, parts, notice)


# Many small groups take turns


def _split_small_groups(groups: list[Group], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """For patients, cases and single rows, which are many and small."""
    groups_with = Counter(subtype for group in groups for subtype in {row.subtype for row in group})
    rare = {subtype for subtype, count in groups_with.items() if subtype and count < MIN_GROUPS}

    # Go through the groups by their main subtype, giving each to the part that is furthest behind its share.
    assigned: dict[str, list[Group]] = {part: [] for part in parts}
    sizes = dict.fromkeys(parts, 0)  # in rows
    seen: set[str | None] = set()
    for group in sorted(groups, key=lambda group: mode(row.subtype or "" for row in group)):
        subtypes = {row.subtype for row in group}
        part = "train"  # for each subtype's first group
        if not subtypes & rare:  # those always train, and do not count towards the shares
            if subtypes <= seen:
                part = _furthest_behind(sizes, len(group))
            sizes[part] += len(group)
        assigned[part].append(group)
        seen |= subtypes

    # In a small table a part can stay empty. It takes one group from the fullest part.
    for part in parts:
        if not assigned[part]:
            fullest = max(assigned.values(), key=len)
            group = _easiest_to_spare(fullest)
            fullest.remove(group)
            assigned[part].append(group)

    split = _by_id(assigned)
    only_trained = sorted(rare - {row.subtype for row in rows_of(groups) if split[row.id] != "train"})
    if only_trained:
        names = examples([repr(subtype) for subtype in only_trained])
        count = len(only_trained)
        notice(f"{count} subtypes have under {MIN_GROUPS} patients or slides, and stay in training: {names}")
    return split


def _furthest_behind(sizes: dict[str, int], new_rows: int) -> str:
    """The part that would lack the most rows of its share, once there are `new_rows` more."""
    total_rows = sum(sizes.values()) + new_rows
    total_shares = sum(SHARES[part] for part in sizes)
    # The rows that a part lacks, times total_shares, which keeps the comparison in whole numbers.
    return max(sizes, key=lambda part: SHARES[part] * total_rows - total_shares * sizes[part])


def _easiest_to_spare(groups: list[Group]) -> Group:
    """The group whose rarest subtype has the most rows among these groups. A tie goes to the smaller group."""
    rows_with = Counter(row.subtype for row in rows_of(groups))
    return max(groups, key=lambda group: (min(rows_with[row.subtype] for row in group), -len(group)))


# Few large groups cannot, as one site may hold half of a subtype. They move and swap while that lowers a cost.
# Shapes: G groups, P parts and S subtypes.


def _split_large_groups(groups: list[Group], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """For sites and the like, which may be few and of any size."""
    assigned = balanced(groups, [Part(SHARES[part], LACK[part]) for part in parts])
    split = _by_id(dict(zip(parts, assigned, strict=True)))

    # Say where whole groups could not give what is asked.
    held = Counter(split.values())
    total_shares = sum(SHARES[part] for part in parts)
    fullness = [held[part] / len(split) * total_shares / SHARES[part] for part in parts]
    if max(fullness) > FAR_OFF or min(fullness) < 1 / FAR_OFF:
        sizes = ", ".join(f"{held[part]} {part}" for part in parts)
        shares = ":".join(str(SHARES[part]) for part in parts)
        notice(f"the {len(groups)} groups are too few or too uneven to split {shares}, so the rows are {sizes}")
    if "test" in parts and (untested := _subtypes_outside("test", rows_of(groups), split)):
        notice(f"{len(untested)} subtypes are in too few groups to have one in the test part: {examples(untested)}")
    return split


def balanced(groups: list[Group], parts: Sequence[Part]) -> list[list[Group]]:
    """Each part's groups, as near as can be found to its share of every subtype."""
    subtypes = sorted({row.subtype or "" for row in rows_of(groups)})
    tallies = [Counter(row.subtype or "" for row in group) for group in groups]
    counts = np.array([[tally[subtype] for subtype in subtypes] for tally in tallies])

    assigned: list[list[Group]] = [[] for _ in parts]
    for group, part in zip(groups, _cheapest_parts(counts, parts), strict=True):
        assigned[part].append(group)
    return assigned


def _cheapest_parts(counts: np.ndarray, parts: Sequence[Part]) -> list[int]:
    """[G, S] rows of each subtype in each group, with G >= P -> each group's place in `parts`. No part is empty.

    The order of the groups picks one of the many good splits, so shuffle them first.
    """
    groups = len(counts)
    totals = counts.sum(axis=0)
    shares, lacks = np.array(parts).T
    shares = shares / shares.sum()
    every_part = np.arange(len(parts))

    def cost(held: np.ndarray, part: np.ndarray) -> np.ndarray:
        """[..., S] rows that [...] parts hold -> the chi-square distance from their shares, and what they lack."""
        share = shares[part]
        spread = ((held / totals - share[..., None]) ** 2).mean(axis=-1)
        size = (held.sum(axis=-1) / totals.sum() - share) ** 2
        lacking = (held == 0).mean(axis=-1)
        return (spread + SIZE_WEIGHT * size) / share + lacks[part] * lacking

    # To start with, each group in turn goes where it lowers the cost most.
    held = np.zeros((len(parts), len(totals)), dtype=int)
    part_of = np.zeros(groups, dtype=int)
    for group, rows in enumerate(counts):
        change = cost(held + rows, every_part) - cost(held, every_part)
        empty = ~held.any(axis=1)
        if groups - group <= empty.sum():  # the groups that are left must fill the empty parts
            change[~empty] = np.inf
        part_of[group] = change.round(DECIMALS).argmin()
        held[part_of[group]] += rows

    # A move is a swap with a group of no rows, so each part gets one of those, after the real groups.
    largest = np.argsort(-counts.sum(axis=1), kind="stable")[:PARTNERS]
    partners = np.append(groups + every_part, largest)
    counts = np.concatenate([counts, np.zeros_like(held)])
    part_of = np.append(part_of, every_part)

    improved = True
    while improved:
        improved = False
        for group in range(groups):
            # What would each swap with a partner in another part do to the two parts?
            here = part_of[group]
            others = partners[part_of[partners] != here]
            there = part_of[others]
            sent = counts[group] - counts[others]
            before = cost(held, every_part)
            change = cost(held[here] - sent, here) + cost(held[there] + sent, there) - before[here] - before[there]
            change[(held[here] == sent).all(axis=1)] = np.inf  # it would leave this part empty

            # Make the best one, if it helps.
            change = change.round(DECIMALS)
            best = change.argmin()
            if change[best] >= 0:
                continue
            held[here] -= sent[best]
            held[there[best]] += sent[best]
            part_of[group] = there[best]
            if others[best] < groups:
                part_of[others[best]] = here
            improved = True
    return part_of[:groups].tolist()
