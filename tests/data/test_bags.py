from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data.bags import Bag
from data.inputs import find_slides
from data.sampling import Plan, draw, sample
from data.slides import find_table, match_table


@dataclass
class Numbers(Bag):
    count: int
    broken: frozenset = frozenset()

    def __len__(self):
        return self.count

    def read(self, patches):
        return [f"bad {i}" if i in self.broken else np.array([i]) for i in patches]


plans = st.builds(Plan, st.integers(1, 20), st.integers(1, 5), st.integers(1, 8), st.integers(0, 40))


@given(st.integers(1, 60), plans, st.frozensets(st.integers(1, 59)), st.integers(0, 9))
def test_draws_are_full_without_repeats_and_avoid_unreadable_patches(count, plan, broken, seed):
    drawn = sample(Numbers("a", count, broken), plan, seed)
    votes = drawn.inputs[drawn.draws, 0]
    assert votes.shape == (plan.votes, min(plan.patches, len(set(range(count)) - broken)))
    assert all(len(set(vote)) == len(vote) and not set(vote) & broken for vote in votes.tolist())
    assert drawn.views.max() < plan.views and np.array_equal(drawn.inputs[:, 0], drawn.patches)
    assert not plan.pool or len(drawn.inputs) <= max(plan.pool, plan.patches)
    assert np.array_equal(drawn.draws, sample(Numbers("a", count, broken), plan, seed).draws)


def test_draws_are_uniform_and_differ_by_slide_and_seed():
    patches, views = draw(10, Plan(3, votes=4000), np.random.default_rng(0))
    assert np.bincount(patches.ravel()) == pytest.approx([1200] * 10, rel=0.1)
    assert np.bincount(views.ravel()) == pytest.approx([1500] * 8, rel=0.1)
    assert len({tuple(sample(Numbers(name, 99), Plan(9), seed).used) for name in "ab" for seed in (0, 1)}) == 4


def make(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / name, "PNG")


@pytest.mark.parametrize(
    ("names", "layout", "slides"),
    [
        (["tile_0_1.png", "tile_1_1.png"], "auto", {"in": 2}),
        (["512_256.png", "0_256.png", ".DS_Store", "._0_256.png", "Thumbs.db"], "auto", {"in": 2}),
        (["x0_y1.png", "x1_y1.png"], "auto", {"in": 2}),
        (["patch_001.JPG", "patch_002.jpg"], "auto", {"in": 2}),
        (["a b.png", "é.png"], "auto", {"in": 2}),
        (["007_c15fe5.jpg", "007_0a1b2c.jpg", "008_ffffff.jpg"], "auto", {"007": 2, "008": 1}),
        (["GT18-1_00.jpg", "GT18-1_01.jpg", "GT19-1_00.jpg"], "auto", {"GT18-1": 2, "GT19-1": 1}),
        (["s_1_00.jpg", "s_2_00.jpg"], "many", {"s_1": 1, "s_2": 1}),
        (["tumour_1.jpg", "stroma_1.jpg"], "one", {"in": 2}),
        (["a/tumour_1.jpg", "a/stroma_1.jpg", "b.1/x.png"], "auto", {"a": 2, "b.1": 1}),
        (["a.svs", "b.2.ndpi"], "auto", {"a": 1, "b.2": 1}),
        (["patches/a_c15fe5.jpg", "patches/b_c15fe5.jpg"], "auto", {"a": 1, "b": 1}),
    ],
)
def test_how_a_folder_is_read(tmp_path, names, layout, slides):
    make(tmp_path / "in", names)
    assert {source.id: len(source.files) for source in find_slides(tmp_path / "in", layout, 8)} == slides


@pytest.mark.parametrize(
    "pattern", ["patches_captions/{}_{}.jpg", "deeper/patches/{}_{}.JPG", "{}/{}.png", "slides/{}/{}.png"]
)
def test_table_ids_find_their_patches(tmp_path, pattern):
    ids, said = ["007", "7", "a", "a_1", "b.2", "é", "lost"], []
    make(tmp_path, [pattern.format(name.replace("é", "e\u0301"), tail) for name in ids[:-1] for tail in ("ff", "0e")])
    (tmp_path / "captions.csv").touch()
    sources = match_table(find_table(tmp_path), ids, said.append)
    assert {name: len(source.files) for name, source in sources.items()} == dict.fromkeys(ids[:-1], 2)
    assert len(said) == 1 and "1 of 7" in said[0] and "lost" in said[0]


def test_ids_that_match_nothing_show_an_id_and_a_file(tmp_path):
    make(tmp_path, ["patches/other_ff.jpg"])
    with pytest.raises(ValueError, match=r"'mine'.*other_ff\.jpg"):
        match_table(tmp_path / "captions.csv", ["mine"], print)
