import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nets.kmeans import gaussian_mixture, kmeans

BOTH = pytest.mark.parametrize("cluster", [kmeans, gaussian_mixture])


def points(n, width, blobs=0):
    torch.manual_seed(0)
    return torch.randn(n, width) + (3 * torch.randn(blobs, width)[torch.randint(blobs, (n,))] if blobs else 0)


@pytest.mark.parametrize(("n", "width", "blobs", "k"), [(1200, 64, 0, 300), (1200, 32, 100, 300), (2000, 8, 10, 60)])
def test_inertia_is_within_2_percent_of_scikit_learn(n, width, blobs, k):
    from sklearn.cluster import KMeans

    x = points(n, width, blobs)
    centres, labels = kmeans(x, k)
    assert (x - centres[labels]).square().sum() <= 1.02 * KMeans(k, random_state=0).fit(x.numpy()).inertia_
    assert (torch.cdist(x, centres).argmin(1) == labels).float().mean() > 0.995
    torch.testing.assert_close(centres, torch.stack([x[labels == label].mean(0) for label in range(k)]))


def test_the_mixture_finds_what_scikit_learn_finds_where_kmeans_cannot():
    from sklearn.mixture import GaussianMixture

    x = points(2000, 2)
    x[1000:] = 0.2 * x[1000:] + torch.tensor([2.0, 0.0])  # a tight cluster on the edge of a wide one
    expected = GaussianMixture(2, covariance_type="diag", random_state=0).fit(x.numpy()).predict(x.numpy())

    def agreement(cluster):
        same = (cluster(x, 2)[1].numpy() == expected).mean()
        return max(same, 1 - same)

    assert agreement(gaussian_mixture) > 0.99 and agreement(kmeans) < 0.95


@BOTH
@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 1)), min_size=1, max_size=30), st.data())
def test_no_cluster_is_empty_even_among_duplicates(cluster, rows, data):
    k = data.draw(st.integers(1, len(rows)))
    centres, labels = cluster(torch.tensor(rows), k)
    assert centres.shape == (k, 2) and centres.isfinite().all()
    assert len(labels) == len(rows) and set(labels.tolist()) == set(range(k))


@BOTH
def test_only_the_seed_decides(cluster, monkeypatch):
    x = points(300, 8, 20)
    state, first = torch.get_rng_state(), cluster(x, 20, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(first[1], cluster(x, 20, seed=2)[1])
    assert torch.equal(first[1], cluster(x + 1000, 20, seed=1)[1])
    monkeypatch.setattr("nets.kmeans.MAX_PAIRS", 150)
    torch.testing.assert_close(cluster(x, 20, seed=1), first)


@BOTH
def test_bad_input_is_refused(cluster):
    for x, k in ((torch.zeros(3, 2), 4), (torch.zeros(3, 2), 0), (torch.zeros(3), 1), (torch.ones(3, 2) / 0, 1)):
        with pytest.raises(ValueError, match="cluster"):
            cluster(x, k)


@BOTH
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_is_as_good_as_the_cpu(cluster):
    x = points(2000, 32)
    on_cpu, on_gpu = ((x - c.cpu()[at.cpu()]).square().sum() for c, at in (cluster(x, 200), cluster(x.cuda(), 200)))
    assert on_gpu <= 1.02 * on_cpu


@BOTH
def test_points_that_float32_cannot_tell_apart_or_measure_are_refused(cluster):
    steps = torch.tensor([[0], [1], [10], [11]])
    for x, message in ((steps + 10**10, "subtract"), (steps.double() + 1e10, "subtract"), (steps * 1e30, "scale")):
        with pytest.raises(ValueError, match=message):
            cluster(x, 2)
    with pytest.raises(ValueError, match="ndarray.*as_tensor"):
        cluster(steps.numpy(), 2)
    assert cluster(torch.full((3, 2), 0.1, dtype=torch.float64), 1)[1].tolist() == [0, 0, 0]


@BOTH
def test_autocast_changes_nothing(cluster):
    x = points(300, 8)
    with torch.autocast("cpu", torch.bfloat16):
        inside = cluster(x, 20)
    torch.testing.assert_close(inside, cluster(x, 20), atol=0, rtol=0)
