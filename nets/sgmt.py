"""SGMT: Qin and others, "What a Whole Slide Image Can Tell? Subtype-guided Masked Transformer".

Copy it with layers.py, search.py, backbones.py and data/vocab.py, into one package.
docs/departures.md lists our choices where the paper is silent.

The model takes patches once, as one flat tensor, and `draws` says which of them make up each sequence: the slides of
a training batch, or the votes on one slide. Short draws are padded with -1, so padding never reaches the backbone.

Two slides, of three dark patches and of two light ones:

>>> try:
...     from .vocab import Vocab  # in your copy
... except ImportError:
...     from plaincap.data.vocab import Vocab
>>> texts = ["Benign mucosa.", "Invasive carcinoma."]
>>> vocab = Vocab.build(texts, written=True)
>>> rows = torch.tensor(vocab.pack([[text] for text in texts]))
>>> subtypes = torch.tensor([0, 1])
>>> patches = torch.cat([torch.randint(64, (3, 32, 32, 3)), torch.randint(192, 256, (2, 32, 32, 3))]).to(torch.uint8)
>>> draws = torch.tensor([[0, 1, 2], [3, 4, -1]])

Calling the model gives the paper's loss:

>>> _ = torch.manual_seed(0)
>>> model = SGMT(SGMTConfig(words=len(vocab), subtypes=2, backbone="tiny", width=32, hidden=64, layers=1))
>>> optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
>>> for step in range(60):
...     loss = model(patches, draws, rows, subtypes)
...     optimizer.zero_grad()
...     loss.backward()
...     optimizer.step()

Three draws of the second slide vote on its caption:

>>> model = model.eval()
>>> memory, subtype_logits = model.encode(model.features(patches), torch.tensor([[3, 4], [3, -1], [4, -1]]))
>>> tokens, scores = model.search(memory)
>>> winner, *others = vote(tokens.tolist(), scores.tolist())
>>> vocab.decode(winner.caption), len(winner.voters)
('Invasive carcinoma.', 3)
"""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbones import IMAGENET, Intake, build_for_slides, find_backbone, orient
from .layers import END, Decoder, Dropout, EncoderLayer, Memory, caption_log_probs, check_ids, described
from .search import Step, search, without_repeats

CPU_PIXELS = 4 * 300**2  # at inference, about this many at once stay in a CPU's cache
UNKNOWN_SUBTYPE = -1


@dataclass(frozen=True)
class SGMTConfig:
    """The architecture. The defaults are the paper's."""

    words: int  # the size of the vocabulary
    subtypes: int  # 0 leaves out the subtype token and its head
    backbone: str = "resnet18"  # one of backbones.SLIDE_BACKBONES, or "none" for bags of features
    features: int = 0  # the width of those features
    stages: tuple[int, ...] = (4,)  # which of ResNet's four stages are pooled into a patch's token
    freeze: str = "nothing"  # or "batchnorm", or "backbone"
    width: int = 512
    heads: int = 8
    hidden: int = 2048  # the feed-forward width
    layers: int = 6  # in the encoder, and in the decoder
    dropout: float = 0.1
    feature_dropout: float = 0.0
    length: int = 51  # the longest caption, with its END
    window: int = 0  # for whole reports: how many words back the decoder looks. 0 is all of them


class PatchModel(nn.Module):
    """How every model of slides begins: from a patch's pixels to one vector. SGMTConfig explains the arguments."""

    centre: Tensor
    spread: Tensor

    def __init__(self, backbone: str, features: int, stages: tuple[int, ...], freeze: str) -> None:
        super().__init__()
        if freeze not in ("nothing", "batchnorm", "backbone"):
            raise ValueError(f"cannot freeze {freeze!r}; use nothing, batchnorm or backbone")
        self.freeze = freeze
        self.takes_pixels = backbone != "none"

        self.backbone: nn.Module
        if backbone == "none":
            self.backbone = nn.Identity()
            self.feature_width = features
            normalisation = IMAGENET  # never applied, but it is in the state_dict
        else:
            network = build_for_slides(backbone, stages)
            network.requires_grad_(freeze != "backbone")
            self.backbone = network.to(memory_format=torch.channels_last)
            self.feature_width = network.width
            normalisation = find_backbone(backbone).normalisation
        self.intake = Intake(normalisation.mean, normalisation.deviation, CPU_PIXELS)

        # Features that do not train are standardised; see set_feature_scale.
        self.register_buffer("centre", torch.zeros(self.feature_width))
        self.register_buffer("spread", torch.ones(self.feature_width))

    def train(self, mode: bool = True) -> Self:
        """As nn.Module's, but if any of the backbone is frozen its BatchNorm keeps its statistics."""
        super().train(mode)
        self.backbone.train(mode and self.freeze == "nothing")
        return self

    def set_feature_scale(self, features: Tensor) -> None:
        """Standardise by these training features, [N, features]."""
        spread = features.std(0, correction=0)
        self.centre.copy_(features.mean(0))
        self.spread.copy_(spread + 0.1 * spread.mean() + 1e-12)  # so that a near-constant feature is not blown up

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread

    def features(self, inputs: Tensor, views: Tensor | None = None) -> Tensor:
        """One vector a patch, from uint8 [N, H, W, 3] in the orientations `views`. Features pass through."""
        if inputs.is_floating_point() and inputs.shape[1:] == (self.feature_width,):
            return inputs.float()
        if not (self.takes_pixels and inputs.dtype == torch.uint8 and inputs.shape[3:] == (3,)):
            pixels = "uint8 pixels [patches, height, width, 3] or " if self.takes_pixels else ""
            raise ValueError(
                f"expected {pixels}float features [patches, {self.feature_width}], not {described(inputs)}"
            )

        if views is not None:
            inputs = orient(inputs, views)
        features = self.intake(self.backbone, inputs)
        if self.freeze == "backbone":
            features = features.half()  # rounded as the cache is, so both give one result
        return features.float()


class SGMT(PatchModel):
    """Patches -> backbone -> an encoder over the patches and a subtype token -> a caption decoder."""

    caption_loss: Tensor  # the captions' part of the latest loss, for a training loop to log

    def __init__(self, config: SGMTConfig) -> None:
        super().__init__(config.backbone, config.features, config.stages, config.freeze)
        self.config = config

        # From a patch's vector to its token.
        self.project = nn.Sequential(Dropout(config.feature_dropout), nn.Linear(self.feature_width, config.width))

        # Section II-B: a learned token joins the patches, and a linear head reads the subtype from it.
        self.subtype_token: nn.Parameter | None = None
        self.subtype_head: nn.Linear | None = None
        if config.subtypes:
            self.subtype_token = nn.Parameter(0.02 * torch.randn(config.width))
            self.subtype_head = nn.Linear(config.width, config.subtypes)

        self.encoder = nn.ModuleList(
            EncoderLayer(config.width, config.heads, config.hidden, config.dropout) for _ in range(config.layers)
        )
        self.decoder = Decoder(
            config.words, config.width, config.heads, config.hidden, config.layers, config.dropout, config.window
        )

    def forward(
        self,
        patches: Tensor,
        draws: Tensor,
        rows: Tensor,
        subtypes: Tensor | None = None,
        beta: float = 1.0,
        views: Tensor | None = None,
    ) -> Tensor:
        """The paper's loss for a batch of B slides.

        patches   uint8 [N, H, W, 3], or their features [N, feature_width]
        draws     [B, M]: the numbers of each slide's patches, padded with -1
        rows      [B, T]: each slide's caption, from Vocab.pack
        subtypes  [B], with -1 for an unknown one; None for a model without the subtype token
        views     [N]: an orientation for each patch, from 0 to 7
        """
        return self.loss(self.features(patches, views), draws, rows, subtypes, beta)

    def encode(self, features: Tensor, draws: Tensor) -> tuple[Memory, Tensor | None]:
        """What the decoder attends to, and the subtype logits [B, subtypes]. Patches have no positions."""
        if not features.is_floating_point() or features.shape[1:] != (self.feature_width,):
            raise ValueError(f"expected model.features(patches), [N, {self.feature_width}], not {described(features)}")
        check_ids("draws", draws, ("slides", "patches"), lowest=-1, count=len(features))

        # Make each patch's token once, then lay the tokens out as the draws say.
        tokens = self.project(self.standardise(features))
        x = F.embedding(draws.clamp(min=0), tokens)  # [B, M, width]
        present = draws >= 0  # [B, M]

        # Section II-B: the subtype token goes first.
        if self.subtype_token is not None:
            x = torch.cat([self.subtype_token.expand(len(x), 1, -1), x], dim=1)
            present = F.pad(present, (1, 0), value=True)

        for layer in self.encoder:
            x = layer(x, mask=present[:, None, None])

        logits = None if self.subtype_head is None else self.subtype_head(x[:, 0]).float()
        return self.decoder.remember(x, present), logits

    def loss(self, features: Tensor, draws: Tensor, rows: Tensor, subtypes: Tensor | None, beta: float = 1.0) -> Tensor:
        """Equation 3, averaged over slides."""
        caption_loss, subtype_loss = self.both_losses(features, draws, rows, subtypes)
        self.caption_loss = caption_loss.detach().mean()
        return (caption_loss + beta * subtype_loss).mean()

    def both_losses(
        self, features: Tensor, draws: Tensor, rows: Tensor, subtypes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each slide's loss for its caption, and for its subtype. A subtype of -1 is unknown and adds nothing."""
        memory, logits = self.encode(features, draws)

        check_ids("rows", rows, (len(draws), "tokens"), lowest=0, count=self.config.words)
        caption_loss = -caption_log_probs(self.decoder, rows, memory)
        if logits is None:
            return caption_loss, torch.zeros_like(caption_loss)

        if subtypes is None:
            raise ValueError(
                f"expected subtypes [{len(draws)}], with -1 where unknown, as the model has a subtype token"
            )
        check_ids("subtypes", subtypes, (len(draws),), lowest=UNKNOWN_SUBTYPE, count=self.config.subtypes)
        subtype_loss = F.cross_entropy(logits, subtypes, ignore_index=UNKNOWN_SUBTYPE, reduction="none")  # equation 1
        return caption_loss, subtype_loss

    def search(self, memory: Memory, beam: int = 1, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Each draw's best caption [B, T], and its log-probability [B]. A `length` cuts it short."""
        return self._search(self.decoder.stepper(memory), memory, beam, length)

    def _search(self, step: Step, memory: Memory, beam: int, length: int | None) -> tuple[Tensor, Tensor]:
        keys, _ = memory.sources[0]
        if self.config.window:
            step = without_repeats(step)
        length = length or self.config.length
        tokens, scores = search(step, batch=len(keys), beam=beam, length=length, device=keys.device)
        return tokens[:, 0], scores[:, 0]

    def patch_attention(self, memory: Memory, tokens: Tensor) -> Tensor:
        """The decoder's attention to each patch of each draw, [B, M], summed over the words of `tokens`."""
        if self.config.window:  # a report's opening will do, as the memory grows with the square of the words
            tokens = tokens[:, : 4 * self.config.window]
        rows = F.pad(tokens, (1, 0), value=END)
        maps = self.decoder.attention_maps(rows, memory)  # [B, T, S]
        is_word = tokens > END
        attention = (maps * is_word[..., None]).sum(1)
        if self.subtype_token is not None:
            return attention[:, 1:]
        return attention


class Candidate(NamedTuple):
    """A caption that one or more draws voted for."""

    caption: tuple[int, ...]  # the ids of its words
    voters: list[int]  # the numbers of those draws


def vote(tokens: list[list[int]], scores: list[float]) -> list[Candidate]:
    """Equation 2: each distinct caption with the draws that gave it, commonest first, then likeliest per token."""
    voters: dict[tuple[int, ...], list[int]] = {}
    for draw, row in enumerate(tokens):
        caption = tuple(token for token in row if token > END)
        voters.setdefault(caption, []).append(draw)

    def merit(candidate: Candidate) -> tuple[int, float]:
        log_probability = fmean(scores[draw] for draw in candidate.voters)
        length = len(candidate.caption) + 1  # with its END
        return len(candidate.voters), log_probability / length

    candidates = [Candidate(caption, draws) for caption, draws in voters.items()]
    return sorted(candidates, key=merit, reverse=True)
