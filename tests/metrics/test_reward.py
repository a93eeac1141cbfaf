import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metrics.cider import cider
from metrics.reward import Reward


def padded(captions, length):
    return np.array([(caption + [2] + [0] * length)[:length] for caption in captions])


@given(st.integers(0, 10**6), st.sampled_from([2, None]), st.sampled_from([1, 7, 300]), st.integers(1, 10))
def test_reward_equals_cider(seed, end, count, length):
    rng = np.random.default_rng(seed)

    def caption(words, least=0):
        return rng.choice(words, rng.integers(least, 9)).tolist()

    rare = [3, 4, 5, 6, 70_000, 2**31 - 1]
    references = [[caption(rare, 1)] + [caption(rare) for _ in range(rng.integers(4))] for _ in range(count)]
    images = rng.integers(count, size=4).tolist()
    samples = padded([caption([3, 4, 5, 6, 7]) for _ in range(12)], length)
    before = samples.copy()
    rewards = Reward(references, end)(images, samples.reshape(4, 3, length))

    def text(ids):
        return " ".join(str(i) for i in ids if i > 2 or i == end)

    documents = [[text([*ids, 2]) for ids in captions] for captions in references]
    expected = cider([text(row) for row in samples], [documents[i] for i in np.repeat(images, 3)], documents)
    assert rewards.dtype == np.float32 and rewards.shape == (4, 3) and np.array_equal(samples, before)
    assert rewards.ravel() == pytest.approx(expected, abs=1e-5)


def test_the_end_token_makes_a_hanging_ending_cost():
    references = [[[3, 4, 5], [6, 4, 5, 7, 8, 9]], [[10, 11]], [[12, 13]]]
    samples = padded([[3, 4, 5], [3, 4, 5, 7, 8]], 8)[None]
    (whole, hanging), (whole_without, hanging_without) = (Reward(references, end)([0], samples)[0] for end in (2, None))
    assert hanging / whole < hanging_without / whole_without


def test_nothing_but_empty_captions_scores_zero():
    assert Reward([[[]], [[3]]], None)([0], padded([[], []], 3)[None]).tolist() == [[0, 0]]


@pytest.mark.parametrize("references", [[], [[[3]], []]])
def test_an_image_without_references_is_refused(references):
    with pytest.raises(ValueError, match="at least one reference"):
        Reward(references, 2)
