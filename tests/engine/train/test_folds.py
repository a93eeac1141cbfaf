"""Splits that keep cases and groups whole, and cross-validation."""

import csv
from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.split import fold_splits, split_hash, split_rows
from data.tables.table import Row

SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}


def names(count):
    return st.none() | st.integers(0, count).map(str)


LABELS = st.fixed_dictionaries({"subtype": names(3), "patient": names(60), "case": names(60), "group": names(12)})


def table(labels):
    return [Row(str(number), "text", **label) for number, label in enumerate(labels)]


def sites(sizes):
    """A table from {subtype: the sizes of its sites}."""
    labels = []
    for subtype, counts in sizes.items():
        for site, count in enumerate(counts):
            labels += [{"subtype": subtype, "group": f"{subtype}{site}"}] * count
    return table(labels)


def split(rows, seed=0):
    notices = []
    return split_rows(rows, seed, notices.append), " ".join(notices)


def folded(rows, folds, seed=0):
    notices = []
    return fold_splits(rows, folds, seed, notices.append), " ".join(notices)


def linked_sets(rows):
    """The connected sets of ids, by comparing every two rows."""
    set_of = {row.id: frozenset([row.id]) for row in rows}
    for a, b in combinations(rows, 2):
        if any(getattr(a, key) and getattr(a, key) == getattr(b, key) for key in ("patient", "case", "group")):
            joined = set_of[a.id] | set_of[b.id]
            set_of |= dict.fromkeys(joined, joined)
    return set(set_of.values())


@given(st.lists(LABELS, min_size=1, max_size=40), st.integers(), st.randoms())
def test_linked_rows_stay_in_one_part(labels, seed, random):
    rows = table(labels)
    parts, notices = split(rows, seed)
    sets = linked_sets(rows)
    assert all(len({parts[key] for key in keys}) == 1 for keys in sets)
    assert set(parts.values()) == (set(SHARES) if len(sets) >= 3 else {"train"})
    assert split(random.sample(rows, len(rows)), seed) == (parts, notices)


@given(st.lists(LABELS, min_size=1, max_size=40), st.integers(2, 5), st.integers(), st.randoms())
def test_each_row_is_tested_in_one_fold(labels, folds, seed, random):
    rows = table(labels)
    sets = linked_sets(rows)
    if len(sets) < folds:
        with pytest.raises(ValueError, match=f"only {len(sets)} that can be kept apart; lower --folds"):
            folded(rows, folds, seed)
        return
    splits, notices = folded(rows, folds, seed)
    assert len(splits) == folds
    assert all([parts[row.id] for parts in splits].count("test") == 1 for row in rows)
    for parts in splits:
        assert all(len({parts[key] for key in keys}) == 1 for keys in sets)
        assert {"train", "test"} <= set(parts.values())
        assert "val" in parts.values() or "none is held out" in notices
    assert folded(random.sample(rows, len(rows)), folds, seed) == (splits, notices)


@given(st.lists(st.integers(10, 50), min_size=1, max_size=4), st.integers(2, 5), st.integers(0, 99))
def test_folds_are_stratified_and_validate_on_an_eighth(sizes, folds, seed):
    rows = table({"subtype": str(subtype)} for subtype, size in enumerate(sizes) for _ in range(size))
    for parts in folded(rows, folds, seed)[0]:
        tested = Counter(row.subtype for row in rows if parts[row.id] == "test")
        assert all(abs(tested[str(subtype)] - size / folds) < 1.5 for subtype, size in enumerate(sizes))
        totals = Counter(parts.values())
        assert abs(totals["val"] - (len(rows) - totals["test"]) / 8) <= 1.5


def test_folds_ignore_a_split_column_and_follow_the_seed():
    rows = table([{"subtype": "a"}] * 30)
    splits, notices = folded([replace(row, split="test") for row in rows], 3)
    assert splits == folded(rows, 3)[0] != folded(rows, 3, seed=1)[0] and "column is ignored" in notices
    with pytest.raises(ValueError, match="2 or more"):
        folded(rows, 1)


def test_a_fold_that_tests_all_of_a_subtype_says_so():
    assert "cannot learn them: 'lone'" in folded(sites({"lone": [5], "common": [5] * 9}), 5)[1]


def test_the_released_split_stays_when_no_column_joins_rows():
    rows = [Row(str(n), "text", "abc"[n % 3], str(n // 2) if n % 5 else None) for n in range(90)]
    assert split_hash(split(rows, 7)[0]) == "2d0f93de159a534d"
    assert split([replace(row, case=f"case {row.id}") for row in rows], 7) == split(rows, 7)


@pytest.mark.parametrize("seed", range(5))
def test_few_uneven_sites_come_near_the_shares(seed):
    rows = sites({"a": [120, 40, 30, 15, 10], "b": [60, 25, 20, 8], "c": [50, 14, 7], "d": [12]})
    parts, notices = split(rows, seed)
    totals = Counter(parts.values())
    assert all(abs(totals[part] / len(rows) - share) < 0.04 for part, share in SHARES.items())
    held = {part: {row.subtype for row in rows if parts[row.id] == part} for part in SHARES}
    assert held["train"] == set("abcd") and held["test"] == set("abc")
    assert notices.endswith("in the test part: 'd'")


def test_three_hospitals_with_every_subtype():
    sizes = {"small": 30, "large": 90, "middle": 45}
    rows = table({"subtype": "abc"[n % 3], "group": name} for name, size in sizes.items() for n in range(size))
    parts, notices = split(rows)
    assert Counter(parts.values()) == {"train": 90, "val": 30, "test": 45} and "too few or too uneven" in notices


def test_a_split_column_wins_over_groups():
    cells = [("A", "P", "train"), ("A", "P", None), ("A", "Q", "test"), ("B", "R", "val"), ("B", "S", None)]
    parts, notices = split(table({"group": group, "patient": who, "split": part} for group, who, part in cells))
    assert list(parts.values()) == ["train", "train", "test", "val", "val"]
    assert "1 groups in two parts, so not all are unseen: A" in notices and "patients in two" not in notices


def test_validation_is_carved_from_a_given_training_part_by_group():
    rows = [replace(row, split="test" if row.group == "a0" else "train") for row in sites({"a": [5] * 9})]
    parts, _ = split(rows)
    assert Counter(Counter((row.group, parts[row.id]) for row in rows).values()) == {5: 9}
    assert Counter(parts.values()) == {"train": 35, "val": 5, "test": 5}


def test_the_real_tcga_sites(shared):
    with open(shared / "data/tcga_reports/captions.csv", encoding="utf-8") as file:
        rows = [Row(row["id"], "", row["subtype"], group=row["site"]) for row in csv.DictReader(file)]
    parts, notices = split(rows)
    counts = Counter((row.subtype, parts[row.id]) for row in rows)
    for subtype, size in Counter(row.subtype for row in rows).items():
        assert all(abs(counts[subtype, part] / size - share) < 0.08 for part, share in SHARES.items())
    assert not notices and parts != split(rows, seed=1)[0]
