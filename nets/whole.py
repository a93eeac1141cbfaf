"""The model of --preset whole: linear classifiers that read every patch of a slide, one set of them for each fold.

A head is a choice between classes that exclude each other: the diagnoses, or a field's values. A slide's logit for a
class mixes three parts, by weights that are fitted on held-out slides:

contrast  how far the class's strongest patches stand out from the slide's mean, which finds a small focus
level     the logit of the mean patch
probe     logistic regression on the mean feature, which carries over best to other hospitals

All folds train in one pass over the data, each on the slides that it does not hold out. In use they are averaged.

>>> model = SlideClassifier(ClassifierConfig(heads=(3, 2), folds=5, features=8)).eval()
>>> scored = model.score_slide([torch.randn(500, 8) for _ in range(4)])
>>> scored.logits.shape, model.probabilities(model.mixed(model.parts(scored))).sum().round()
(torch.Size([2000, 5]), tensor(2.))
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .encoders import FOUNDATION, NamedEncoder
from .layers import Dropout
from .probe import fit_probe
from .sgmt import PatchModel

# These were chosen by cross-validation over sites.
STRONGEST = 3  # patches that speak for a class
CENTRING = 0.5  # training takes this share of its slide's mean from a patch, and with it of the hospital's stain
SHIFT = 0.25  # and adds a random multiple of another slide's mean, with this deviation
OUTLIER_BONUS = 0.1  # see _strongest
BONUS_ENDS = 0.2  # after this share of the epochs
MIX_PENALTY = 0.5  # keeps a mix near its start where there are few slides
MIX_STEPS = 30
CONFIDENT = math.log(0.9 / 0.1)  # log-odds under which no region is a rival to the caption

UNKNOWN = -1  # a slide's class in a head, where the table does not give it


@dataclass(frozen=True)
class ClassifierConfig:
    """The fields from `backbone` on are as in SGMTConfig and WholeConfig."""

    heads: tuple[int, ...]  # how many classes each has. Those of the first are the diagnoses
    folds: int
    backbone: str = "none"
    features: int = 0
    stages: tuple[int, ...] = (4,)
    feature_dropout: float = 0.0
    encoder: dict[str, Any] | None = None


class Patches(NamedTuple):
    """Some patches of one slide."""

    features: Tensor  # [n, width]
    random_keys: Tensor  # [n], each drawn once from 0 to 1. The patches with the highest are a random sample

    def sample(self, count: int) -> "Patches":
        """That many of them, at random."""
        highest = self.random_keys.topk(min(count, len(self.random_keys))).indices
        return Patches(self.features[highest], self.random_keys[highest])


class SlideLogits(NamedTuple):
    """What one fold, or their average, makes of a slide. It is on the CPU."""

    logits: Tensor  # [patches, classes]
    strongest: Tensor  # [classes], the mean logit of each one's strongest patches
    mean: Tensor  # [width], of the standardised features


class Kept(NamedTuple):
    """All that training needs of a slide, in standardised features."""

    strongest: Tensor  # [n, width]: among them, all patches that speak for some class in some fold
    mean: Tensor  # [width], of all patches


class SlideClassifier(PatchModel):
    fold_shares: Tensor  # [folds]: each one's weight in the average
    probe_weight: Tensor
    probe_bias: Tensor
    mix: Tensor  # [classes, 3]: the weights of contrast, level and probe
    offset: Tensor  # [classes]
    region_limits: Tensor  # [stated class, rival class]; see engine/infer/regions.py
    slots: Tensor  # [heads, the largest's size]: each head's classes, and then -1

    def __init__(self, config: ClassifierConfig) -> None:
        # A foundation encoder is no part of the state. It joins in `load_encoder`.
        if config.backbone == FOUNDATION:
            assert config.encoder is not None
            encoder = NamedEncoder(**config.encoder)
            super().__init__("none", encoder.width, config.stages, freeze="backbone")
            encoder.make_room_in(self)
            self.takes_pixels = True
        else:
            super().__init__(config.backbone, config.features, config.stages, freeze="backbone")
        self.config = config

        # The classes of all heads are numbered through.
        classes = sum(config.heads)
        self.spans = [slice(*ends) for ends in pairwise(accumulate(config.heads, initial=0))]
        slots = [torch.arange(span.start, span.stop) for span in self.spans]
        self.register_buffer("slots", pad_sequence(slots, batch_first=True, padding_value=-1), persistent=False)

        # Training learns the patches' logits.
        self.weight = nn.Parameter(torch.zeros(config.folds, classes, self.feature_width))
        self.bias = nn.Parameter(torch.zeros(config.folds, classes))
        self.dropout = Dropout(config.feature_dropout)

        # The rest is fitted afterwards.
        self.register_buffer("fold_shares", torch.full((config.folds,), 1 / config.folds))
        self.register_buffer("probe_weight", torch.zeros_like(self.weight))
        self.register_buffer("probe_bias", torch.zeros_like(self.bias))
        self.register_buffer("mix", torch.ones(classes, 3))
        self.register_buffer("offset", torch.zeros(classes))
        self.register_buffer("region_limits", torch.full((classes, classes), CONFIDENT))

    def load_encoder(self, weights: str | Path | None = None) -> None:
        """Fetch the foundation encoder that the configuration names, or take the same one from `weights`."""
        assert self.config.encoder is not None
        self.backbone = NamedEncoder(**self.config.encoder).load(weights).to(self.centre.device)

    # Training

    @torch.no_grad()
    def keep(self, chunks: Iterable[Tensor], outlier_bonus: float = 0.0) -> Kept:
        """From a slide's features, chunk by chunk, so that memory does not grow with it."""
        room = STRONGEST * self.bias.numel()  # a fixed size, as counting the distinct patches would wait for a GPU
        strongest = self.centre.new_empty(0, self.feature_width)
        total = torch.zeros_like(self.centre)
        count = 0
        for chunk in chunks:
            standard = self.standardise(chunk)
            total += standard.sum(0)
            count += len(standard)
            strongest = torch.cat([strongest, standard])
            if len(strongest) > room:
                logits = F.linear(strongest, self.weight.flatten(0, 1))
                chosen = _strongest(logits, strongest - total / count, outlier_bonus)
                is_chosen = strongest.new_zeros(len(strongest)).index_fill(0, chosen.flatten(), 1)
                strongest = strongest[is_chosen.topk(room).indices]
        return Kept(strongest, total / count)

    def forward(self, slides: Sequence[Kept], targets: Tensor, outlier_bonus: float = 0.0) -> Tensor:
        """Each fold's log-probability of the true classes `targets` [B, heads]: [B, folds, heads], 0 if UNKNOWN."""
        means = torch.stack([slide.mean for slide in slides])[:, None]
        padded = pad_sequence([slide.strongest for slide in slides], batch_first=True)
        patches = padded - CENTRING * means
        if self.training:
            patches = self.dropout(patches + SHIFT * torch.randn_like(means[..., :1]) * means.roll(1, dims=0))
        logits = F.linear(patches, self.weight.flatten(0, 1)).float()  # [B, patches, folds * classes]

        # A slide's logit is the mean of its strongest patches', of which it may have fewer than STRONGEST.
        present = pad_sequence([torch.ones_like(slide.strongest[:, :1]) for slide in slides], batch_first=True).bool()
        top = logits.gather(1, _strongest(logits.masked_fill(~present, -math.inf), padded - means, outlier_bonus))
        counted = present[:, :STRONGEST]
        pooled = top.masked_fill(~counted, 0).sum(1) / counted.sum(1)
        pooled = pooled.view(len(slides), *self.bias.shape) + self.bias

        log_probs = self._by_head(pooled).log_softmax(-1)
        index = targets.clamp(min=0)[:, None, :, None].expand(-1, self.config.folds, -1, 1)
        return log_probs.gather(3, index)[..., 0] * (targets != UNKNOWN)[:, None]

    def fit_probes(self, means: Tensor, targets: Tensor, folds: Tensor) -> None:
        """From slides' means [N, width], their classes [N, heads] and the fold that holds out each, on the CPU."""
        for fold in range(self.config.folds):
            earlier = F.linear(means, self.probe_weight[fold].cpu(), self.probe_bias[fold].cpu())
            for head, span in enumerate(self.spans):
                taught = (folds != fold) & (targets[:, head] != UNKNOWN)
                if taught.any():
                    weight, bias = fit_probe(means[taught], targets[taught, head], earlier[taught, span])
                    self.probe_weight[fold, span] += weight.to(self.weight.device)
                    self.probe_bias[fold, span] += bias.to(self.weight.device)

    def fit_mix(self, head: int, parts: Tensor, targets: Tensor, allowed: Tensor) -> None:
        """From held-out slides: a head's `parts` [N, its classes, 3], and which classes were true, and `allowed`."""
        log_mix = torch.zeros(3, requires_grad=True)  # so that no part can count against itself
        offset = torch.zeros(parts.size(1), requires_grad=True)
        optimizer = torch.optim.LBFGS([log_mix, offset], max_iter=MIX_STEPS, line_search_fn="strong_wolfe")

        def loss_with_gradients() -> Tensor:
            optimizer.zero_grad()
            logits = (parts @ log_mix.exp() + offset).masked_fill(~allowed, -math.inf)
            loss = F.cross_entropy(logits, targets, reduction="sum")
            loss = (loss + MIX_PENALTY * (log_mix.square().sum() + offset.square().sum())) / len(parts)
            loss.backward()
            return loss

        optimizer.step(loss_with_gradients)
        self.mix[self.spans[head]] = log_mix.detach().exp().to(self.mix.device)
        self.offset[self.spans[head]] = offset.detach().to(self.mix.device)

    # In use. A `fold` of None stands for the average of all.

    @torch.no_grad()
    def score_slide(self, chunks: Iterable[Tensor], fold: int | None = None) -> SlideLogits:
        """From a slide's features, chunk by chunk. Only the patches' logits are held."""
        total = torch.zeros_like(self.centre)
        top = self.bias.new_empty(0, *self.bias.shape)
        by_chunk = []
        for chunk in chunks:
            standard = self.standardise(chunk)
            total += standard.sum(0)
            with torch.autocast(standard.device.type, enabled=False):  # it is cheap, and thresholds are sharp
                by_fold = F.linear(standard, self.weight.flatten(0, 1), self.bias.flatten()).view(-1, *self.bias.shape)
            by_chunk.append(self.of_fold(by_fold.movedim(1, 0), fold))

            # Each fold has its own strongest patches, as it had when the thresholds were set.
            top = torch.cat([top, by_fold])
            top = top.topk(min(STRONGEST, len(top)), dim=0).values
        logits = torch.cat(by_chunk).cpu()
        return SlideLogits(logits, self.of_fold(top.mean(0), fold).cpu(), total.cpu() / len(logits))

    def parts(self, scored: SlideLogits, fold: int | None = None) -> Tensor:
        """[classes, 3]: the slide's contrast, level and probe."""
        level = scored.logits.mean(0)
        return torch.stack([scored.strongest - level, level, self.probe(scored.mean, fold)], dim=1)

    def probe(self, mean: Tensor, fold: int | None = None) -> Tensor:
        return F.linear(mean, self.of_fold(self.probe_weight, fold).cpu(), self.of_fold(self.probe_bias, fold).cpu())

    def mixed(self, parts: Tensor) -> Tensor:
        """[..., classes, 3] -> the slide's logits, [..., classes]."""
        return (parts * self.mix.cpu()).sum(-1) + self.offset.cpu()

    @property
    def sharpness(self) -> Tensor:
        """[classes]: a factor for patches' logits. The weight of contrast shows if training left them small."""
        return self.mix[:, 0].clamp(min=1).cpu()

    def probabilities(self, logits: Tensor) -> Tensor:
        """[..., classes]. Each head's sum to 1."""
        return self._by_head(logits).softmax(-1)[..., self.slots.to(logits.device) >= 0]

    def of_fold(self, tensor: Tensor, fold: int | None) -> Tensor:
        """[folds, ...] -> [...]."""
        if fold is None:
            return (tensor.detach().movedim(0, -1) * self.fold_shares).sum(-1)
        return tensor.detach()[fold]

    def _by_head(self, logits: Tensor) -> Tensor:
        """[..., classes] -> [..., heads, the largest's size], padded for a softmax."""
        slots = self.slots.to(logits.device)
        return logits[..., slots].masked_fill(slots < 0, -math.inf)


def _strongest(logits: Tensor, deviations: Tensor, outlier_bonus: float) -> Tensor:
    """The places of each class's strongest patches, from their logits [..., patches, classes].

    A focus gets no gradient until it is among them. So early in training, `outlier_bonus` favours the patches whose
    `deviations` from their slide's mean are largest.
    """
    if outlier_bonus:
        logits = logits + outlier_bonus * deviations.norm(dim=-1, keepdim=True)
    return logits.topk(min(STRONGEST, logits.size(-2)), dim=-2).indices
