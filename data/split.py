"""Train, validation and test parts: 7:1:2, stratified by subtype, with each patient, case and group in one part."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from .balance import Part, balance
from .cells import examples
from .errors import InputError
from .patients import connected, named_patient, sharing
from .tables import SlideRow

SHARES = {"train": 7, "val": 1, "test": 2}
MIN_GROUPS = 4  # a subtype with fewer patients (or slides, without a patient column) stays in training
LINKS = ("patient", "case", "patient_key", "group")  # rows that share any of these stay together

# With a group column: what it costs that a part has no row of a subtype. Training must have each, and testing should.
LACK = {"train": 1000, "val": 0.05, "test": 0.5}
FAR_OFF = 1.5  # a part that is this many times larger or smaller than its share gets a notice

Group = list[SlideRow]  # rows that stay together, or one row that is linked to no other


class Row(Protocol):
    """A slide or a photo. Its `subtype`, `patient`, `case`, `patient_key` and `group` count, where it has them."""

    @property
    def id(self) -> str: ...
    @property
    def split(self) -> str | None: ...


def lot(seed: int, name: str) -> bytes:
    """A sort key that shuffles alike on every machine and in every version of Python."""
    return hashlib.sha256(json.dumps([seed, name]).encode()).digest()


def split_hash(split: dict[str, str]) -> str:
    """A short fingerprint, to tell whether two runs had the same split."""
    return hashlib.sha256(json.dumps(split, sort_keys=True).encode()).hexdigest()[:16]


def as_table(rows: Sequence[Row]) -> list[SlideRow]:
    """What a split needs of each row, in the order of the ids."""
    table = []
    for row in sorted(rows, key=lambda row: row.id):
        labels: dict[str, Any] = {name: getattr(row, name, None) for name in ("subtype", *LINKS)}
        table.append(SlideRow(row.id, "", split=row.split, **labels))
    return table


def _own_name(row: SlideRow) -> str:
    return f"patient {row.patient}" if row.patient else f"id {row.id}"


def shuffled_groups(rows: list[SlideRow], seed: int, links: Sequence[str] = LINKS) -> list[Group]:
    """The sets of rows that the links connect. A patient who was seen at two sites joins the two."""
    sets = [names for link in links for names in sharing({row.id: getattr(row, link) for row in rows})]
    root = connected((row.id for row in rows), sets)
    groups = defaultdict(list)
    for row in rows:
        groups[root[row.id]].append(row)

    # A set draws its lot by a patient or an id, so a column that joins no rows changes no order.
    return sorted(groups.values(), key=lambda group: lot(seed, min(_own_name(row) for row in group)))


def rows_of(groups: list[Group]) -> list[SlideRow]:
    return [row for group in groups for row in group]


def _main_subtype(group: Group) -> str:
    counts = Counter(row.subtype or "" for row in group)
    return max(counts, key=lambda subtype: counts[subtype])


def _rare_subtypes(groups: list[Group]) -> set[str]:
    groups_with: Counter[str] = Counter()
    for group in groups:
        groups_with.update({row.subtype for row in group if row.subtype})
    return {subtype for subtype, count in groups_with.items() if count < MIN_GROUPS}


def _furthest_behind(sizes: dict[str, int], new_rows: int) -> str:
    """The part that would lack the most rows of its share, once there are `new_rows` more."""
    total_rows = sum(sizes.values()) + new_rows
    total_shares = sum(SHARES[part] for part in sizes)
    # The rows that a part lacks, times total_shares, which keeps the comparison in whole numbers.
    return max(sizes, key=lambda part: SHARES[part] * total_rows - total_shares * sizes[part])


def _deal_by_share(groups: list[Group], parts: list[str], rare: set[str]) -> dict[str, list[Group]]:
    """Go through the groups subtype by subtype, giving each to the part that is furthest behind its share."""
    dealt: dict[str, list[Group]] = {part: [] for part in parts}
    sizes = dict.fromkeys(parts, 0)  # in rows
    seen: set[str | None] = set()
    for group in sorted(groups, key=_main_subtype):
        subtypes = {row.subtype for row in group}
        if subtypes & rare:  # it trains, and does not count towards the shares
            dealt["train"].append(group)
        else:
            has_new_subtype = not subtypes <= seen  # each subtype's first group trains
            part = "train" if has_new_subtype else _furthest_behind(sizes, len(group))
            dealt[part].append(group)
            sizes[part] += len(group)
        seen |= subtypes
    return dealt


def _easiest_to_spare(groups: list[Group]) -> Group:
    """The group whose rarest subtype has the most rows among these groups. A tie goes to the smaller group."""
    rows_with = Counter(row.subtype for row in rows_of(groups))

    def ease(group: Group) -> tuple[int, int]:
        return min(rows_with[row.subtype] for row in group), -len(group)

    return max(groups, key=ease)


def balanced(groups: list[Group], parts: Sequence[Part]) -> list[list[Group]]:
    """Each part's groups, as near as can be found to its share of every subtype."""
    subtypes = sorted({row.subtype or "" for row in rows_of(groups)})
    column = {subtype: i for i, subtype in enumerate(subtypes)}
    counts = np.zeros((len(groups), len(subtypes)), dtype=int)
    for i, group in enumerate(groups):
        for row in group:
            counts[i, column[row.subtype or ""]] += 1

    dealt: list[list[Group]] = [[] for _ in parts]
    for group, part in zip(groups, balance(counts, parts), strict=True):
        dealt[part].append(group)
    return dealt


def _deal_large_groups(groups: list[Group], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """`deal` for sites and the like, which may be few and of any size."""
    dealt = balanced(groups, [Part(SHARES[part], LACK[part]) for part in parts])
    held = {part: rows_of(members) for part, members in zip(parts, dealt, strict=True)}
    rows = rows_of(groups)

    # Say where whole groups could not give what is asked.
    total_shares = sum(SHARES[part] for part in parts)
    fullness = [len(held[part]) / len(rows) * total_shares / SHARES[part] for part in parts]
    if max(fullness) > FAR_OFF or min(fullness) < 1 / FAR_OFF:
        sizes = ", ".join(f"{len(held[part])} {part}" for part in parts)
        shares = ":".join(str(SHARES[part]) for part in parts)
        notice(f"the {len(groups)} groups are too few or too uneven to split {shares}, so the rows are {sizes}")
    if "test" in parts:
        tested = {row.subtype for row in held["test"]}
        untested = sorted({repr(row.subtype) for row in rows if row.subtype and row.subtype not in tested})
        if untested:
            notice(f"{len(untested)} subtypes are in too few groups to have one in the test part: {examples(untested)}")

    split: dict[str, str] = {}
    for part in parts:
        split |= {row.id: part for row in held[part]}
    return split


def _deal_patients(groups: list[Group], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """`deal` for patients, cases and single rows, which are many and small."""
    rare = _rare_subtypes(groups)
    dealt = _deal_by_share(groups, parts, rare)

    # In a small table a part can stay empty. It takes one group from the fullest part.
    for part in parts:
        if not dealt[part]:
            fullest = max(dealt.values(), key=len)
            group = _easiest_to_spare(fullest)
            fullest.remove(group)
            dealt[part].append(group)

    split = {}
    held_out_subtypes = set()
    for part in parts:
        for row in rows_of(dealt[part]):
            split[row.id] = part
            if part != "train":
                held_out_subtypes.add(row.subtype)

    only_trained = sorted(rare - held_out_subtypes)
    if only_trained:
        count = len(only_trained)
        names = examples([repr(subtype) for subtype in only_trained])
        notice(f"{count} subtypes have under {MIN_GROUPS} patients or slides, and stay in training: {names}")
    return split


def deal(groups: list[Group], parts: list[str], notice: Callable[[str], None]) -> dict[str, str]:
    """id -> one of `parts`, which include train."""
    has_group_column = any(row.group for row in rows_of(groups))
    if len(groups) < len(parts):
        units = "groups" if has_group_column else "patients, slides or photos"
        notice(f"too few {units} to split ({len(groups)}): all train, and none is held out")
        return {row.id: "train" for row in rows_of(groups)}
    if has_group_column:
        return _deal_large_groups(groups, parts, notice)
    return _deal_patients(groups, parts, notice)


def _divided(rows: Sequence[SlideRow], name_of: Callable[[SlideRow], str | None]) -> list[str]:
    """The names that the split column gives to rows of several parts."""
    parts = defaultdict(set)
    for row in rows:
        if row.split:
            parts[name_of(row)].add(row.split)
    return sorted(name for name, own in parts.items() if name and len(own) > 1)


def refuse_divided_patients(rows: Sequence[SlideRow]) -> None:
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


def _follow_column(rows: list[SlideRow], seed: int, notice: Callable[[str], None]) -> dict[str, str]:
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

    # Without a validation part, deal the training rows again, between train and val.
    if "val" not in split.values():
        training = [row for row in rows if split[row.id] == "train"]
        split |= deal(shuffled_groups(training, seed), ["train", "val"], notice)
        count = list(split.values()).count("val")
        if count:
            notice(f"the given split has no validation part, so {count} of its training items serve as one")
    if "test" not in split.values():
        notice("the given split has no test part")
    return split


def note_untrained(rows: list[SlideRow], split: dict[str, str], notice: Callable[[str], None]) -> None:
    """Name the subtypes that the split leaves out of training."""
    trained = {row.subtype for row in rows if split[row.id] == "train"}
    unseen = sorted({repr(row.subtype) for row in rows if row.subtype and row.subtype not in trained})
    if unseen:
        notice(f"{len(unseen)} subtypes have no training slide, so the model cannot learn them: {examples(unseen)}")


def split_rows(rows: Sequence[Row], seed: int, notice: Callable[[str], None]) -> dict[str, str]:
    """id -> train, val or test. It depends on the seed and the rows' content, not on their order."""
    table = as_table(rows)
    if any(row.split for row in table):
        split = _follow_column(table, seed, notice)
    else:
        split = deal(shuffled_groups(table, seed), list(SHARES), notice)
    note_untrained(table, split, notice)
    return {row.id: split[row.id] for row in table}
