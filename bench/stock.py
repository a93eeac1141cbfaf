"""The baselines: both models as one first writes them, and transformers' captioner at PTSN's sizes.

Stock means torch.nn's layers, torchvision's or timm's backbone, one backbone pass a caption, no cache, and Pillow in a
DataLoader. Each takes our model's weights, so that the results can be compared as well as the times.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms
from transformers import BertConfig, SwinConfig, VisionEncoderDecoderConfig, VisionEncoderDecoderModel

from plaincap.nets.backbones import IMAGENET
from plaincap.nets.layers import END, PAD
from plaincap.nets.ptsn import PTSN
from plaincap.nets.sgmt import SGMT
from plaincap.nets.swin import Swin

MAX_POSITIONS = 200  # more than any caption has tokens
TIMM_SWINS = {"swin-b": "swin_base_patch4_window7_224", "swin-t": "swin_tiny_patch4_window7_224"}


class Pictures(torch.utils.data.Dataset):
    """Image files as normalised tensors, after any further torchvision transforms in `changes`."""

    def __init__(self, paths: Sequence[str], *changes: Any) -> None:
        self.paths = paths
        self.change = transforms.Compose([*changes, transforms.ToTensor(), transforms.Normalize(*IMAGENET)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.change(Image.open(self.paths[index]).convert("RGB"))


def take(*pairs: tuple[nn.Module, Any]) -> None:
    """Give the first module of each pair the weights of the second."""
    for theirs, ours in pairs:
        theirs.load_state_dict(ours.state_dict())


def take_attention(theirs: nn.MultiheadAttention, ours: Any) -> None:
    """The same for attention, where torch.nn keeps the query, key and value weights in one matrix."""
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight]).detach()
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key_value.bias]).detach()
    take((theirs.out_proj, ours.out))


def encoder_layer(ours: Any, c: Any) -> nn.TransformerEncoderLayer:
    """torch.nn's encoder layer, with the weights of ours and the sizes of the model's config `c`."""
    layer = nn.TransformerEncoderLayer(c.width, c.heads, c.hidden, c.dropout, batch_first=True)
    take_attention(layer.self_attn, ours.attention)
    take(
        (layer.norm1, ours.attention_norm),
        (layer.linear1, ours.feed[0]),
        (layer.linear2, ours.feed[3]),
        (layer.norm2, ours.feed_norm),
    )
    return layer


def take_decoder_layer(theirs: Any, ours: Any) -> None:
    """Give torch.nn's decoder layer the weights of ours."""
    take_attention(theirs.self_attn, ours.attention)
    take_attention(theirs.multihead_attn, ours.cross.attention)
    take(
        (theirs.norm1, ours.attention_norm),
        (theirs.norm2, ours.cross.attention_norm),
        (theirs.linear1, ours.cross.feed[0]),
        (theirs.linear2, ours.cross.feed[3]),
        (theirs.norm3, ours.cross.feed_norm),
    )


class StockDecoder(nn.Module):
    """Our decoder as an nn.TransformerDecoder, which has no key-value cache."""

    def __init__(self, ours: Any, c: Any) -> None:
        super().__init__()
        self.length = c.length
        self.embedding = nn.Embedding(c.words, c.width)
        self.head = nn.Linear(c.width, c.words, bias=False)
        layer = nn.TransformerDecoderLayer(c.width, c.heads, c.hidden, c.dropout, batch_first=True)
        self.stack = nn.TransformerDecoder(layer, c.layers)

        # A fixed table of sinusoidal positions
        angles = torch.arange(MAX_POSITIONS)[:, None] * ours.frequencies.cpu()
        self.positions = nn.Parameter(torch.cat([angles.sin(), angles.cos()], dim=1), requires_grad=False)

        take((self.embedding, ours.embedding), (self.head, ours.head))
        for their_layer, our_layer in zip(self.stack.layers, ours.layers, strict=True):
            take_decoder_layer(their_layer, our_layer)

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        """[B, T] ids and [B, S, width] memory -> [B, T, width]."""
        length = tokens.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.embedding(tokens) + self.positions[:length]
        return self.stack(x, memory, mask, tgt_is_causal=True)

    def log_probs(self, rows: Tensor, memory: Tensor) -> Tensor:
        """[B, T] padded captions -> [B] log-probabilities."""
        logits = self.head(self(rows[:, :-1], memory)).flatten(0, 1).float()
        targets = rows[:, 1:].flatten()
        losses = F.cross_entropy(logits, targets, ignore_index=PAD, reduction="none")
        return -losses.view(len(rows), -1).sum(1)

    @torch.no_grad()
    def search(self, memory: Tensor, beam: int) -> tuple[Tensor, Tensor]:
        """Batched beam search that runs the decoder over the whole prefix at each step.

        Returns [B * beam, 1 + T] tokens and [B, beam] scores.
        """
        batch = len(memory)
        device = memory.device
        memory = memory.repeat_interleave(beam, 0)

        # The beams start alike, so only the first of each image is alive.
        tokens = torch.full((batch * beam, 1), END, device=device)
        scores = torch.tensor([0] + [-math.inf] * (beam - 1), device=device).repeat(batch, 1)

        for position in range(self.length):
            # Score the next word. The ids below END are never written, and a caption may not be empty.
            log_probs = self.head(self(tokens, memory)[:, -1]).float().log_softmax(-1)
            first_allowed = END + 1 if position == 0 else END
            log_probs[:, :first_allowed] = -math.inf

            # A beam that has ended goes on with padding, at no cost.
            done = (tokens[:, -1] <= END) & (position > 0)
            if done.all():
                break
            log_probs[done] = -math.inf
            log_probs[done, PAD] = 0

            # Keep each image's best continuations.
            words = log_probs.size(1)
            scores, best = (scores.view(-1, 1) + log_probs).view(batch, -1).topk(beam)
            parents = best // words + beam * torch.arange(batch, device=device)[:, None]
            tokens = torch.cat([tokens[parents.flatten()], (best % words).view(-1, 1)], dim=1)
        return tokens, scores


class StockSGMT(nn.Module):
    """SGMT from torchvision's ResNet-18 and torch.nn's layers."""

    def __init__(self, ours: SGMT) -> None:
        super().__init__()
        c = ours.config
        assert ours.subtype_token is not None
        self.backbone = torchvision.models.resnet18()
        feature_width = self.backbone.fc.in_features
        self.backbone.fc = nn.Identity()
        self.project = nn.Linear(feature_width, c.width)
        self.head = nn.Linear(c.width, c.subtypes)
        self.token = nn.Parameter(ours.subtype_token.detach().clone())
        self.encoder = nn.Sequential(*(encoder_layer(layer, c) for layer in ours.encoder))
        self.decoder = StockDecoder(ours.decoder, c)
        take((self.backbone, ours.backbone), (self.project, ours.project[1]), (self.head, ours.subtype_head))

    def forward(self, patches: Tensor) -> Tensor:
        """[B, M, 3, H, W] -> [B, 1 + M, width], with the subtype token first."""
        features = self.backbone(patches.flatten(0, 1))
        tokens = self.project(features).unflatten(0, patches.shape[:2])
        subtype_token = self.token.expand(len(tokens), 1, -1)
        return self.encoder(torch.cat([subtype_token, tokens], dim=1))

    def loss(self, patches: Tensor, rows: Tensor, subtypes: Tensor) -> Tensor:
        """The subtype's cross-entropy plus the caption's."""
        memory = self(patches)
        subtype_loss = F.cross_entropy(self.head(memory[:, 0]), subtypes)
        return subtype_loss - self.decoder.log_probs(rows, memory).mean()


def microsoft_name(key: str) -> str:
    """Rename one of timm's Swin tensors. timm merges patches at the start of a stage, Microsoft in the stage before."""
    return re.sub(r"(\d)\.downsample", lambda match: f"{int(match[1]) - 1}.downsample", key)


class StockPTSN(nn.Module):
    """PTSN from timm's Swin and torch.nn's layers. The backbone's weights go the other way: ours takes timm's."""

    def __init__(self, ours: PTSN) -> None:
        super().__init__()
        c = ours.config
        name = TIMM_SWINS[c.backbone]
        self.backbone = timm.create_model(name, num_classes=0, global_pool="", drop_path_rate=c.drop_path)
        tensors = {microsoft_name(key): tensor for key, tensor in self.backbone.state_dict().items()}
        ours.backbone.load_state_dict(Swin.rename(tensors))

        self.project = nn.Sequential(
            nn.Linear(ours.backbone.width, c.width), nn.Dropout(c.dropout), nn.LayerNorm(c.width)
        )
        take((self.project, ours.project))
        self.blocks = nn.ModuleList(encoder_layer(block, c) for block in ours.blocks)
        levels = [nn.Parameter(level.clone(), requires_grad=False) for level in ours.blocks.buffers()]
        self.prototypes = nn.ParameterList(levels)
        self.decoder = StockDecoder(ours.decoder, c)

    def forward(self, photos: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, cells, width]."""
        grid = self.project(self.backbone(photos).flatten(1, 2))
        block: Any
        for block, level in zip(self.blocks, self.prototypes, strict=True):
            # An encoder layer's own steps, except that the grid attends to the prototypes and not to itself.
            keys = level.expand(len(grid), -1, -1)
            attended, _ = block.self_attn(grid, keys, keys, need_weights=False)
            grid = block.norm1(grid + block.dropout1(attended))
            hidden = block.dropout(block.linear1(grid).relu())
            grid = block.norm2(grid + block.dropout2(block.linear2(hidden)))
        return grid


def peer(ours: PTSN) -> Any:
    """VisionEncoderDecoderModel with the same Swin and decoder sizes. It has no prototypes, so it does less work."""
    assert isinstance(ours.backbone, Swin)
    c = ours.config
    swin = ours.backbone.config
    encoder = SwinConfig(embed_dim=swin.embed, depths=list(swin.depths), num_heads=list(swin.heads))
    decoder = BertConfig(
        vocab_size=c.words,
        hidden_size=c.width,
        intermediate_size=c.hidden,
        num_hidden_layers=c.layers,
        num_attention_heads=c.heads,
    )
    config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    return VisionEncoderDecoderModel(config).eval()
