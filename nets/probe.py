"""A second opinion on a slide: logistic regression on its mean feature. Imports only torch.

Where a finding fills the slide, this carries over to other hospitals better than a scorer of single patches does. It is
blind to a small focus. So validation slides decide how much say it has.

>>> means = torch.tensor([[0.0, 1.0], [0.1, -1.0], [1.0, 1.0], [1.1, -1.0]])
>>> probe = Probe(width=2, diagnoses=2)
>>> probe.fit(means, torch.tensor([0, 0, 1, 1]))
>>> probe(means).argmax(1).tolist()
[0, 0, 1, 1]
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# These were chosen by cross-validation over TCGA's sites.
SHRINKAGE = 0.4  # of the covariance, towards a sphere
PENALTY = 0.05  # on the squared weights
STEPS = 60


class Probe(nn.Module):
    """It is fitted after training, so it has buffers and no parameters."""

    weight: Tensor
    bias: Tensor
    share: Tensor  # of the say in a slide's logits

    def __init__(self, width: int, diagnoses: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(diagnoses, width))
        self.register_buffer("bias", torch.zeros(diagnoses))
        self.register_buffer("share", torch.zeros(()))

    def forward(self, means: Tensor) -> Tensor:
        """[..., width] -> [..., diagnoses]. It is written without a matrix product, which autocast would round."""
        return (means[..., None, :] * self.weight).sum(-1) + self.bias

    def fit(self, means: Tensor, diagnoses: Tensor) -> None:
        """On a CPU's tensors, [slides, width] and [slides]. What it has learnt before is corrected, not forgotten."""
        weight, bias = fit_probe(means, diagnoses, F.linear(means, self.weight.cpu(), self.bias.cpu()))
        self.weight += weight.to(self.weight.device)
        self.bias += bias.to(self.bias.device)


def fit_probe(means: Tensor, diagnoses: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias whose logits are best added to the `earlier` ones, [slides, diagnoses]."""
    width = means.size(1)
    count = earlier.size(1)
    sizes = torch.bincount(diagnoses, minlength=count).clamp(min=1)

    # Shrink the directions in which slides of one diagnosis differ, such as by their hospital's stain.
    centres = means.new_zeros(count, width).index_add(0, diagnoses, means) / sizes[:, None]
    residuals = (means - centres[diagnoses]).double()
    covariance = residuals.T @ residuals / len(means)
    identity = torch.eye(width, dtype=torch.float64)
    covariance = (1 - SHRINKAGE) * covariance + (SHRINKAGE * covariance.diagonal().mean() + 1e-6) * identity

    # Whiten by its Cholesky factor, which is found even where the search for eigenvectors fails.
    factor = torch.linalg.cholesky(covariance, upper=True)
    whitening = torch.linalg.solve_triangular(factor, identity, upper=True).float()
    whitened = (means - means.mean(0)) @ whitening

    # Rare diagnoses count for more, by the root of their rarity.
    weight = torch.zeros(count, width, requires_grad=True)
    bias = torch.zeros(count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss_with_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(earlier + F.linear(whitened, weight, bias), diagnoses, weight=sizes**-0.5)
        loss = loss + PENALTY * (weight.square().sum() + bias.square().mean())
        loss.backward()
        return loss

    optimizer.step(loss_with_gradients)

    # Fold the whitening into the weights.
    folded = weight.detach() @ whitening.T
    return folded, bias.detach() - folded @ means.mean(0)
