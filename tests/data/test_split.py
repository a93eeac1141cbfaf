from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.errors import InputError
from data.split import MIN_GROUPS, split_hash, split_rows
from data.tables.photos import Photo
from data.tables.table import Row, read_slide_table

PATIENTS = st.none() | st.integers(0, 25).map(str)
SUBTYPES = st.sampled_from([None, *"abcdef"])


def table(labels):
    return [Row(str(number), "text", *label) for number, label in enumerate(labels)]


def split(rows, seed=0):
    notices = []
    return split_rows(rows, seed, notices.append), " ".join(notices)


@settings(max_examples=200)
@given(st.lists(st.tuples(SUBTYPES, PATIENTS), min_size=1, max_size=60), st.integers(), st.randoms())
def test_invariants(labels, seed, random):
    rows = table(labels)
    parts, notices = split(rows, seed)
    assert set(parts) == {row.id for row in rows}
    assert split(random.sample(rows, len(rows)), seed) == (parts, notices)
    groups = defaultdict(set)
    for row in rows:
        groups[row.patient or row].add(parts[row.id])
    assert all(len(places) == 1 for places in groups.values())
    assert set(parts.values()) == ({"train", "val", "test"} if len(groups) >= 3 else {"train"})
    unseen = {row.subtype for row in rows} - {row.subtype for row in rows if parts[row.id] == "train"} - {None}
    assert bool(unseen) == ("cannot learn" in notices)


@given(st.lists(st.integers(MIN_GROUPS, 80), min_size=1, max_size=8), st.integers(0, 99))
def test_each_subtype_is_split_7_1_2(sizes, seed):
    rows = table((str(subtype),) for subtype, size in enumerate(sizes) for _ in range(size))
    parts, _ = split(rows, seed)
    counts, totals = Counter((row.subtype, parts[row.id]) for row in rows), Counter(parts.values())
    for part, share in {"train": 0.7, "val": 0.1, "test": 0.2}.items():
        assert abs(totals[part] - share * len(rows)) <= 1.5
        assert all(abs(counts[str(subtype), part] - share * size) < 2 for subtype, size in enumerate(sizes))


@given(st.lists(st.tuples(SUBTYPES, PATIENTS, st.sampled_from([None, "train", "val", "test"])), max_size=30))
def test_a_split_column_is_obeyed(labels):
    rows = table([*labels, ("a", None, "train"), ("a", None, "val")])
    parts, _ = split(rows)
    assert all(parts[row.id] == row.split for row in rows if row.split)
    assert split(rows[::-1], seed=1)[0] == parts


def test_validation_is_carved_from_training_by_patient():
    rows = table([("a", str(number // 2), "train") for number in range(80)] + [("a", "x", "test")] * 5)
    parts, notices = split(rows)
    assert Counter(parts.values()) == {"train": 70, "val": 10, "test": 5}
    assert all(parts[str(number)] == parts[str(number + 1)] for number in range(0, 80, 2))
    assert "no validation part" in notices


def test_a_split_column_with_flaws():
    parts, notices = split(table([("a", "P", "train"), ("a", "P", "val"), ("b", "Q", "val"), ("b", "Q"), ("a", "R")]))
    assert list(parts.values()) == ["train", "val", "val", "val", "train"]
    assert all(part in notices for part in ["2 rows have no", "no test", "'b'"])
    with pytest.raises(InputError, match="nothing to train on"):
        split(table([("a", None, "test")]))


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_slides_all_train(count):
    parts, notices = split(table([("a",)] * count))
    assert list(parts.values()) == ["train"] * count and "none is held out" in notices


def test_a_subtype_with_one_slide_trains():
    for seed in range(10):
        parts, notices = split(table([("lone",)] + [("common",)] * 20), seed)
        assert parts["0"] == "train" and "stay in training: 'lone'" in notices


def test_photos_seeds_and_hashes():
    photos = [Photo(f"{number}.jpg", "text", path=Path(), split="") for number in range(50)]
    first, second = split(photos, 0)[0], split(photos, 1)[0]
    assert Counter(first.values()) == Counter(second.values()) == {"train": 35, "val": 5, "test": 10}
    assert split_hash(first) == split_hash(dict(reversed(first.items()))) != split_hash(second)


def test_the_real_gastric_table(shared):
    rows = read_slide_table(shared / "data/patchgastric/captions.csv", pytest.fail)
    parts, notices = split(rows)
    for subtype, size in Counter(row.subtype for row in rows).items():
        counts = Counter(parts[row.id] for row in rows if row.subtype == subtype)
        if size < MIN_GROUPS:
            assert counts == {"train": size} and subtype in notices
        else:
            assert abs(counts["test"] - 0.2 * size) < 2 and abs(counts["val"] - 0.1 * size) < 2


def test_the_real_colon_table(shared):
    parts, notices = split(read_slide_table(shared / "data/colon_biopsies/captions.csv", pytest.fail))
    assert Counter(parts.values()) == {"train": 281, "val": 38, "test": 94} and not notices
