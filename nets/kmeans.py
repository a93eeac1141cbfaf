"""k-means and a Gaussian mixture, on any device, in bounded memory, with no empty cluster.

>>> points = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
>>> centres, labels = kmeans(points, 2)
>>> centres[labels].flatten().tolist()
[0.5, 0.5, 10.5, 10.5]
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PAIRS = 1 << 22  # point-to-centre distances held at once
MAX_ROUNDS = 100


@torch.no_grad()
def kmeans(x: Tensor, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Points [n, width] -> centres [k, width] and labels [n], by Lloyd's algorithm from a k-means++ start."""
    if x.ndim != 2 or not 1 <= k <= len(x):
        raise ValueError(f"cannot make {k} clusters of points shaped {list(x.shape)}; give [n, width] and k in 1..n")
    if not x.isfinite().all():
        raise ValueError("the points to cluster hold NaN or infinity; remove those rows")
    origin = x.float().mean(0)
    x = x.float() - origin  # far from the origin, distances by dot product drown in rounding
    centres, best = x[spread_out(x, k, seed)], math.inf
    for _ in range(MAX_ROUNDS):
        nearest = [distances(part, centres).min(1) for part in x.split(max(1, MAX_PAIRS // k))]
        cost = torch.cat([found.values for found in nearest])
        labels = fill_empty(torch.cat([found.indices for found in nearest]), cost, k)
        centres = means(x, labels, k)
        inertia = (x - centres[labels]).square().sum().item()
        if inertia >= best * (1 - 1e-5):
            break
        best = inertia
    return centres + origin, labels


@torch.no_grad()
def gaussian_mixture(x: Tensor, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """As `kmeans`, by expectation-maximisation with diagonal covariances, starting from its result."""
    centres, labels = kmeans(x, k, seed)
    origin = x.float().mean(0)
    x, centres = x.float() - origin, centres - origin
    # Each component counts one imagined point of typical spread, so that none collapses onto a single point.
    typical = (x - centres[labels]).square().mean(0) + 1e-4 * x.square().mean() + 1e-12
    powers = torch.cat([x, x.square()], 1)  # [n, 2 * width]
    sizes = labels.bincount(minlength=k)[:, None].float()
    moments, best = means(powers, labels, k), -math.inf
    for _ in range(MAX_ROUNDS):
        centres, squares = moments.chunk(2, 1)
        variance = (sizes * (squares - centres.square()).clamp_min(0) + typical) / (sizes + 1)
        # log(weight * density) is linear in a point's powers
        slope = torch.cat([centres / variance, -0.5 / variance], 1)
        offset = sizes[:, 0].log() - 0.5 * (centres.square() / variance + variance.log()).sum(1)
        sizes, sums, fits, likeliest = torch.full_like(sizes, 1e-6), 1e-6 * moments, [], []
        for part in powers.split(max(1, MAX_PAIRS // k)):
            scores = F.linear(part, slope, offset)  # [points, k]
            shares = F.threshold(scores.softmax(1), 1e-12, 0.0)  # denormal numbers are slow on a CPU
            sizes += shares.sum(0)[:, None]
            sums += shares.T @ part
            fits.append(scores.logsumexp(1))
            likeliest.append(scores.argmax(1))
        moments, fit = sums / sizes, torch.cat(fits)
        if fit.mean().item() < best + 1e-3:
            break
        best = fit.mean().item()
    return moments.chunk(2, 1)[0] + origin, fill_empty(torch.cat(likeliest), -fit, k)


def spread_out(x: Tensor, k: int, seed: int) -> Tensor:
    """Greedy k-means++: draw a few points by squared distance from those chosen, keep the best, and repeat."""
    generator = torch.Generator().manual_seed(seed)
    chosen = [torch.randint(len(x), (1,), generator=generator).to(x.device)]
    draws = torch.rand(k - 1, 2 + int(math.log(k)), generator=generator).to(x.device)
    norms, cost = x.square().sum(1), distances(x[chosen[0]], x)[0]
    for draw in draws:
        running = cost.cumsum(0)
        candidates = torch.searchsorted(running, draw * running[-1]).clamp_max(len(x) - 1)
        products = (x @ x[candidates].T).T.contiguous()  # [candidates, n]; BLAS is quicker with the tall one first
        costs = (norms[candidates, None] - 2 * products + norms).clamp_min(0).minimum(cost)
        best = costs.sum(1).argmin(0, keepdim=True)
        chosen.append(candidates[best])
        cost = costs[best][0]
    return torch.cat(chosen)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """Squared distances [len(a), len(b)]."""
    return F.linear(-2 * a, b, b.square().sum(1)).add_(a.square().sum(1, keepdim=True)).clamp_min_(0)


def means(x: Tensor, labels: Tensor, k: int) -> Tensor:
    """Each cluster's mean. Unlike index_add, this sums in the same order on every run on a GPU."""
    sizes = labels.bincount(minlength=k)
    return F.embedding_bag(labels.argsort(stable=True), x, sizes.cumsum(0) - sizes, mode="mean")


def fill_empty(labels: Tensor, cost: Tensor, k: int) -> Tensor:
    """Give each empty cluster one of the worst-fitting points. Every other cluster keeps its best."""
    empty = (labels.bincount(minlength=k) == 0).nonzero()[:, 0]
    rank = cost.argsort(stable=True).argsort()
    best = rank.new_full((k,), len(labels)).scatter_reduce(0, labels, rank, "amin")
    movers = rank.masked_fill(rank == best[labels], -1).topk(len(empty)).indices
    return labels.index_put((movers,), empty)
