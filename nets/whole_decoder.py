"""SGMT as --preset whole --text full trains it: a scorer reads every patch, and the transformer describes some.

The scorer gives each patch a logit for each finding. The findings are the diagnoses, of which a slide has one, and
terms that only some captions of a diagnosis use, such as "necrosis". A slide's logit lies between the mean of its
strongest few patches, which a small focus can win, and the mean of all, which suits a finding that fills the slide.

The transformer then sees the strongest patches of each finding and a random sample of the rest, and is told the
findings. So the caption follows the scorer, and the scorer's logits are a map of the evidence for it.

>>> config = WholeConfig(words=40, subtypes=0, backbone="none", features=8, width=32, layers=1, diagnoses=3)
>>> model = WholeSGMT(config).eval()
>>> chunks = [Patches(torch.randn(500, 8), random_keys=torch.rand(500)) for _ in range(4)]
>>> scored = model.score_slide(chunks, sample=16)
>>> scored.logits.shape, scored.kept.features.shape
(torch.Size([2000, 3]), torch.Size([31, 8]))
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .encoders import FOUNDATION, NamedEncoder
from .layers import Dropout, Memory, caption_log_probs
from .probe import Probe
from .sgmt import SGMT, UNKNOWN_SUBTYPE, SGMTConfig
from .whole import CONFIDENT, Patches

STRONGEST = 5  # patches that speak for a finding
NO_PATCH = -1.0  # the random key of padding

# The strongest patches' part in a slide's logit. An unseen hospital's tissue holds more patches that mislead than the
# training slides, which the scorer has learnt by heart. So in use they count for less.
FOCUS_IN_TRAINING = 1 / 2
FOCUS_IN_USE = 1 / 3


# The loss on single patches starts at this weight, and fades out over this share of training, except in small bags.
PATCH_LOSS = 10.0
PATCH_LOSS_ENDS = 0.7
SMALL_BAG = 16


@dataclass(frozen=True)
class WholeConfig(SGMTConfig):
    """`subtypes` is 0, since the scorer takes the place of the subtype token and its head."""

    diagnoses: int = 1  # the subtypes or, without any, groups of similar captions
    terms: int = 0
    scorer_width: int = 64
    encoder: dict[str, Any] | None = None  # the fields of a NamedEncoder, if the backbone is a foundation encoder
    term_words: tuple[str, ...] = ()  # what the terms are
    own_words: bool = False  # in a model of version 0.2, a caption may use only its diagnosis's training words
    probe: bool = False  # a Probe of the slide's mean feature has a say in its diagnosis
    focus: float = FOCUS_IN_TRAINING  # the strongest patches' part in a slide's logit, outside training


class ScoredSlide(NamedTuple):
    logits: Tensor  # [patches, diagnoses + terms], for every patch of the slide
    kept: Patches  # those that the transformer sees
    mean: Tensor  # [width], of all the patches' standardised features


class Scorer(nn.Module):
    """Standardised features [..., width] -> each patch's logits [..., findings], through one hidden layer."""

    def __init__(self, features: int, width: int, findings: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.out = nn.Linear(width, findings)
        self.drop_features = Dropout(dropout)
        self.drop_hidden = Dropout(dropout)

    def forward(self, standard: Tensor) -> Tensor:
        hidden = F.gelu(self.hidden(self.drop_features(standard)))
        return self.out(self.drop_hidden(hidden)).float()

    def without_dropout(self, standard: Tensor) -> Tensor:
        return self.out(F.gelu(self.hidden(standard))).float()


class WholeSGMT(SGMT):
    config: WholeConfig
    region_limits: Tensor
    usable: Tensor  # [diagnoses, words]

    def __init__(self, config: WholeConfig) -> None:
        # A foundation encoder is no part of the state. It joins in `load_encoder`.
        if config.backbone == FOUNDATION:
            assert config.encoder is not None
            encoder = NamedEncoder(**config.encoder)
            super().__init__(replace(config, backbone="none", features=encoder.width))
            encoder.make_room_in(self)
            self.takes_pixels = True
        else:
            super().__init__(config)
        self.config = config

        findings = config.diagnoses + config.terms
        self.scorer = Scorer(self.feature_width, config.scorer_width, findings, config.feature_dropout)
        self.finding_vectors = nn.Parameter(torch.randn(findings, config.width))

        # [stated, rival]: how strong a region of one diagnosis may be in a slide of another. It is set after training.
        self.register_buffer("region_limits", torch.full((config.diagnoses, config.diagnoses), CONFIDENT))

        self.probe = Probe(self.feature_width, config.diagnoses) if config.probe else None
        all_words = torch.ones(config.diagnoses, config.words, dtype=torch.bool)
        self.register_buffer("usable", all_words, persistent=config.own_words)

    def load_encoder(self, weights: str | Path | None = None) -> None:
        """Fetch the foundation encoder that the configuration names, or take the same one from `weights`."""
        assert self.config.encoder is not None
        self.backbone = NamedEncoder(**self.config.encoder).load(weights).to(self.centre.device)

    @torch.no_grad()
    def score_slide(self, chunks: Iterable[Patches], sample: int) -> ScoredSlide:
        """Score a slide chunk by chunk. Only each finding's strongest patches, and `sample` random ones, are held."""
        room = sample + STRONGEST * len(self.finding_vectors)
        features = self.centre.new_empty(0, self.feature_width)
        random_keys = self.centre.new_empty(0)
        logits = self.centre.new_empty(0, len(self.finding_vectors))
        all_logits = []
        total = torch.zeros_like(self.centre)

        for chunk in chunks:
            standard = self.standardise(chunk.features)
            total += standard.sum(0)
            all_logits.append(self.scorer.without_dropout(standard))
            features = torch.cat([features, chunk.features])
            random_keys = torch.cat([random_keys, chunk.random_keys])
            logits = torch.cat([logits, all_logits[-1]])
            if len(random_keys) <= room:
                continue

            # The strongest patches come first, and the highest random keys fill the room that is left.
            strongest = logits.topk(STRONGEST, dim=0).indices.flatten()
            stay = random_keys.index_fill(0, strongest, 2.0).topk(room).indices
            features = features[stay]
            random_keys = random_keys[stay]
            logits = logits[stay]
        torch.clear_autocast_cache()  # weights cast here carry no gradient
        logits = torch.cat(all_logits)
        return ScoredSlide(logits, Patches(features, random_keys), total / len(logits))

    def slide_logits(self, logits: Tensor) -> Tensor:
        """Every patch's logits [patches, findings] -> the slide's, [findings]."""
        everything = torch.ones(1, len(logits), dtype=torch.bool, device=logits.device)
        return aggregate(logits[None], everything, everything, self.config.focus)[0]

    def diagnose(self, scorer_logits: Tensor, mean: Tensor) -> Tensor:
        """The slide's logits for the diagnoses: the scorer's, and the probe's of its mean feature."""
        if self.probe is None:
            return scorer_logits
        return scorer_logits.lerp(self.probe(mean), self.probe.share)

    def encode_patches(self, kept: Sequence[Patches], diagnoses: Tensor, term_logits: Tensor) -> Memory:
        """What the decoder attends to: each slide's kept patches, with its findings added to every one of them."""
        features, random_keys = _padded(kept)
        present = random_keys != NO_PATCH
        chosen = torch.arange(self.config.diagnoses, device=diagnoses.device) == diagnoses[:, None]
        findings = torch.cat([chosen.float(), term_logits.sigmoid()], dim=1) @ self.finding_vectors

        x = self.project(self.standardise(features)) + findings[:, None]
        for layer in self.encoder:
            x = layer(x, mask=present[:, None, None])
        return self.decoder.remember(x, present)

    def write(
        self, memory: Memory, diagnoses: Tensor, beam: int = 1, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `search`, in the words of the diagnoses that `encode_patches` was told."""
        step = self.decoder.stepper(memory)
        unusable = ~self.usable[diagnoses].repeat_interleave(beam, dim=0)
        return self._search(lambda *state: step(*state).masked_fill(unusable, -math.inf), memory, beam, length)

    def forward(  # type: ignore[override]
        self, kept: Sequence[Patches], sample: int, rows: Tensor, diagnoses: Tensor, terms: Tensor, done: float
    ) -> tuple[Tensor, Tensor]:
        """The captions' loss and the scorer's, each a mean over slides, when the share `done` of training is over.

        A diagnosis of -1 is unknown.
        """
        # Score the kept patches again, with gradients. The random ones stand in for the whole slide's mean.
        features, random_keys = _padded(kept)
        present = random_keys != NO_PATCH
        lowest_sampled = random_keys.topk(min(sample, random_keys.size(1))).values[:, -1:]
        sampled = present & (random_keys >= lowest_sampled)
        patch_logits = self.scorer(self.standardise(features))
        logits = aggregate(patch_logits, present, sampled)
        diagnosis_logits, term_logits = logits.split([self.config.diagnoses, self.config.terms], dim=1)

        # Each slide should get its findings.
        scorer_loss = diagnosis_losses(diagnosis_logits, diagnoses).mean()
        if self.config.terms:
            scorer_loss = scorer_loss + F.binary_cross_entropy_with_logits(term_logits, terms)

        # That alone can miss a focus for good: until it is among the strongest patches, it gets no gradient. So at
        # first each random patch should get its slide's diagnosis too. In a small bag that is nearly true, and stays.
        by_patch = diagnosis_losses(
            patch_logits[..., : self.config.diagnoses].mT, diagnoses[:, None].expand_as(random_keys)
        )
        is_small = present.sum(1) <= SMALL_BAG
        weight = is_small.float().clamp(min=PATCH_LOSS * (1 - done / PATCH_LOSS_ENDS))
        scorer_loss = scorer_loss + (weight * _mean(by_patch[..., None], sampled)[:, 0]).mean()

        # The decoder is told the true diagnosis, so it learns to state whichever it is told. Terms are often not to
        # be seen in a slide, so it gets the scorer's belief in them, and learns how far to trust that.
        told = torch.where(diagnoses == UNKNOWN_SUBTYPE, diagnosis_logits.argmax(1), diagnoses)
        memory = self.encode_patches(kept, told, term_logits.detach())
        caption_loss = -caption_log_probs(self.decoder, rows, memory).mean()
        return caption_loss, scorer_loss


def aggregate(logits: Tensor, present: Tensor, sampled: Tensor, focus: float = FOCUS_IN_TRAINING) -> Tensor:
    """[B, patches, findings] -> [B, findings]. The masks are [B, patches]: all but padding, and those for the mean."""
    count = min(STRONGEST, logits.size(1))
    strongest = logits.masked_fill(~present[..., None], -math.inf).topk(count, dim=1).values
    real = torch.arange(count, device=logits.device) < present.sum(1, keepdim=True)  # a slide may have fewer
    return focus * _mean(strongest, real) + (1 - focus) * _mean(logits, sampled)


def diagnosis_losses(logits: Tensor, diagnoses: Tensor) -> Tensor:
    return F.cross_entropy(logits, diagnoses, ignore_index=UNKNOWN_SUBTYPE, reduction="none")


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


def _padded(slides: Sequence[Patches]) -> Patches:
    """With a batch dimension in front."""
    return Patches(
        features=pad_sequence([slide.features for slide in slides], batch_first=True),
        random_keys=pad_sequence([slide.random_keys for slide in slides], batch_first=True, padding_value=NO_PATCH),
    )
