"""SGMT: Qin and others, "What a Whole Slide Image Can Tell? Subtype-guided Masked Transformer".

Copy it with layers.py, search.py, pixels.py and convnet.py, into one package. docs/departures.md lists our choices
where the paper is silent.

The model takes patches once, as one flat tensor, and `draws` says which of them make up each sequence: the slides of
a training batch, or the votes on one slide. Short draws are padded with -1, so padding never reaches the backbone.

>>> model = SGMT(SGMTConfig(words=40, subtypes=3, backbone="tiny", width=32, hidden=64, layers=1)).eval()
>>> patches = torch.randint(256, (6, 32, 32, 3), dtype=torch.uint8)
>>> draws = torch.tensor([[0, 1, 2], [3, 4, 5], [1, 4, -1]])
>>> memory, subtype_logits = model.encode(model.features(patches), draws)
>>> tokens, scores = model.search(memory)
>>> sum(len(voters) for _, voters in vote(tokens.tolist(), scores.tolist())), subtype_logits.shape
(3, torch.Size([3, 3]))
"""

from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convnet import ResNet18, TinyNet
from .layers import END, Decoder, Dropout, EncoderLayer, Memory
from .pixels import IMAGENET, Intake, orient
from .search import search


@dataclass(frozen=True)
class SGMTConfig:
    words: int
    subtypes: int  # 0 leaves out the subtype token and its head
    backbone: str = "resnet18"  # or "tiny", or "none" for bags of features that are `features` wide
    features: int = 0
    stages: tuple[int, ...] = (4,)  # which of ResNet's four stages are pooled into a patch's token
    freeze: str = "nothing"  # or "batchnorm", or "backbone"
    width: int = 512
    heads: int = 8
    hidden: int = 2048
    layers: int = 6  # in the encoder, and in the decoder
    dropout: float = 0.1
    feature_dropout: float = 0.0
    length: int = 51  # the longest caption, with its END


class SGMT(nn.Module):
    def __init__(self, config: SGMTConfig) -> None:
        super().__init__()
        self.config = c = config
        self.backbone: nn.Module = nn.Identity()
        self.feature_width = c.features
        if c.backbone != "none":
            net = ResNet18(c.stages) if c.backbone == "resnet18" else TinyNet((16, 32, 64), pooled=True)
            self.backbone, self.feature_width = net.requires_grad_(c.freeze != "backbone"), net.width
            self.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.intake = Intake(*IMAGENET, cpu_pixels=4 * 300**2)
        self.centre: Tensor  # features that do not train are standardised; see set_feature_scale
        self.spread: Tensor
        self.register_buffer("centre", torch.zeros(self.feature_width))
        self.register_buffer("spread", torch.ones(self.feature_width))
        self.project = nn.Sequential(Dropout(c.feature_dropout), nn.Linear(self.feature_width, c.width))
        self.subtype_token = nn.Parameter(0.02 * torch.randn(c.width)) if c.subtypes else None
        self.subtype_head = nn.Linear(c.width, c.subtypes) if c.subtypes else None
        self.encoder = nn.ModuleList(EncoderLayer(c.width, c.heads, c.hidden, c.dropout) for _ in range(c.layers))
        self.decoder = Decoder(c.words, c.width, c.heads, c.hidden, c.layers, c.dropout)

    def train(self, mode: bool = True) -> "SGMT":
        super().train(mode)
        self.backbone.train(mode and self.config.freeze == "nothing")
        return self

    def set_feature_scale(self, features: Tensor) -> None:
        """Standardise by these training features, [N, features]."""
        spread = features.std(0, correction=0)
        self.centre.copy_(features.mean(0))
        self.spread.copy_(spread + 0.1 * spread.mean() + 1e-12)

    def features(self, inputs: Tensor, views: Tensor | None = None) -> Tensor:
        """One vector a patch, from uint8 [N, H, W, 3] in the orientations `views`. Features pass through."""
        if inputs.dtype != torch.uint8:
            return inputs.float()
        features = self.intake(self.backbone, inputs if views is None else orient(inputs, views))
        frozen = self.config.freeze == "backbone"
        return (features.half() if frozen else features).float()  # rounded as the cache is, so both give one result

    def encode(self, features: Tensor, draws: Tensor) -> tuple[Memory, Tensor | None]:
        """What the decoder attends to, and the subtype logits [B, subtypes]. Patches have no positions."""
        tokens = self.project((features - self.centre) / self.spread)
        x, present = F.embedding(draws.clamp(min=0), tokens), draws >= 0  # [B, M, width], [B, M]
        if self.subtype_token is not None:  # section II-B
            x = torch.cat([self.subtype_token.expand(len(x), 1, -1), x], dim=1)
            present = F.pad(present, (1, 0), value=True)
        for layer in self.encoder:
            x = layer(x, mask=present[:, None, None])
        logits = None if self.subtype_head is None else self.subtype_head(x[:, 0]).float()
        return self.decoder.remember(x, present), logits

    def loss(self, features: Tensor, draws: Tensor, rows: Tensor, subtypes: Tensor, beta: float = 1.0) -> Tensor:
        """Equation 3, averaged over slides. A subtype of -1 is unknown and adds nothing."""
        memory, logits = self.encode(features, draws)
        loss = -self.decoder.log_probs(rows, memory).sum(1)
        if logits is not None:
            loss = loss + beta * F.cross_entropy(logits, subtypes, ignore_index=-1, reduction="none")  # equation 1
        return loss.mean()

    def search(self, memory: Memory, beam: int = 1) -> tuple[Tensor, Tensor]:
        """Each draw's best caption [B, T], and its log-probability [B]."""
        keys = memory.sources[0][0]
        tokens, scores = search(self.decoder.stepper(memory), len(keys), beam, self.config.length, keys.device)
        return tokens[:, 0], scores[:, 0]

    def patch_attention(self, memory: Memory, tokens: Tensor) -> Tensor:
        """The decoder's attention to each patch of each draw, [B, M], summed over the words of `tokens`."""
        maps = self.decoder.attention_maps(F.pad(tokens, (1, 0), value=END), memory)
        return (maps * (tokens > END)[..., None]).sum(1)[:, int(self.subtype_token is not None) :]


def vote(tokens: list[list[int]], scores: list[float]) -> list[tuple[tuple[int, ...], list[int]]]:
    """Equation 2: each distinct caption with the draws that gave it, commonest first, then likeliest per token."""
    voters: dict[tuple[int, ...], list[int]] = {}
    for draw, row in enumerate(tokens):
        voters.setdefault(tuple(token for token in row if token > END), []).append(draw)
    return sorted(voters.items(), key=lambda v: (-len(v[1]), -fmean(scores[i] for i in v[1]) / (len(v[0]) + 1)))
