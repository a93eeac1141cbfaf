from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.bags import Bag
from data.sampling import Plan, draw, sample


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
