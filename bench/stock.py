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

from nets.layers import END, PAD
from nets.pixels import IMAGENET
from nets.ptsn import PTSN
from nets.sgmt import SGMT
from nets.swin import Swin


class Pictures(torch.utils.data.Dataset):
    def __init__(self, paths: Sequence[str], *changes: Any) -> None:
        self.paths, self.change = (
            paths,
            transforms.Compose([*changes, transforms.ToTensor(), transforms.Normalize(*IMAGENET)]),
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.change(Image.open(self.paths[index]).convert("RGB"))


def take_attention(theirs: nn.MultiheadAttention, ours: Any) -> None:
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight]).detach()
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key_value.bias]).detach()
    theirs.out_proj.load_state_dict(ours.out.state_dict())


def take(*pairs: tuple[nn.Module, Any]) -> None:
    for theirs, ours in pairs:
        theirs.load_state_dict(ours.state_dict())


def encoder_layer(ours: Any, c: Any) -> nn.TransformerEncoderLayer:
    layer = nn.TransformerEncoderLayer(c.width, c.heads, c.hidden, c.dropout, batch_first=True)
    take_attention(layer.self_attn, ours.attention)
    take((layer.linear1, ours.feed[0]), (layer.linear2, ours.feed[3]))
    take((layer.norm1, ours.attention_norm), (layer.norm2, ours.feed_norm))
    return layer


class StockDecoder(nn.Module):
    def __init__(self, ours: Any, c: Any) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(c.words, c.width), nn.Linear(c.width, c.words, bias=False)
        self.stack = nn.TransformerDecoder(
            nn.TransformerDecoderLayer(c.width, c.heads, c.hidden, c.dropout, batch_first=True), c.layers
        )
        self.length, angles = c.length, torch.arange(200)[:, None] * ours.frequencies.cpu()
        self.positions = nn.Parameter(torch.cat([angles.sin(), angles.cos()], dim=1), requires_grad=False)
        take((self.embedding, ours.embedding), (self.head, ours.head))
        layer: Any
        for layer, own in zip(self.stack.layers, ours.layers, strict=True):
            take_attention(layer.self_attn, own.attention)
            take_attention(layer.multihead_attn, own.cross.attention)
            take(
                (layer.linear1, own.cross.feed[0]),
                (layer.linear2, own.cross.feed[3]),
                (layer.norm1, own.attention_norm),
            )
            take((layer.norm2, own.cross.attention_norm), (layer.norm3, own.cross.feed_norm))

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1), tokens.device)
        return self.stack(self.embedding(tokens) + self.positions[: tokens.size(1)], memory, mask, tgt_is_causal=True)

    def log_probs(self, rows: Tensor, memory: Tensor) -> Tensor:
        logits = self.head(self(rows[:, :-1], memory)).flatten(0, 1).float()
        return (
            -F.cross_entropy(logits, rows[:, 1:].flatten(), ignore_index=PAD, reduction="none")
            .view(len(rows), -1)
            .sum(1)
        )

    @torch.no_grad()
    def search(self, memory: Tensor, beam: int) -> tuple[Tensor, Tensor]:
        """Batched beam search that runs the decoder over the whole prefix at each step."""
        batch, memory = len(memory), memory.repeat_interleave(beam, 0)
        tokens = torch.full((batch * beam, 1), END, device=memory.device)
        scores = torch.tensor([0] + [-math.inf] * (beam - 1), device=memory.device).repeat(batch, 1)
        for position in range(self.length):
            following = self.head(self(tokens, memory)[:, -1]).float().log_softmax(-1)
            following[:, : END + (position == 0)] = -math.inf
            done = (tokens[:, -1] <= END) & (position > 0)
            if done.all():
                break
            following[done] = -math.inf
            following[done, PAD] = 0
            scores, best = (scores.view(-1, 1) + following).view(batch, -1).topk(beam)
            parents = best // following.size(1) + beam * torch.arange(batch, device=memory.device)[:, None]
            tokens = torch.cat([tokens[parents.flatten()], (best % following.size(1)).view(-1, 1)], dim=1)
        return tokens, scores


class StockSGMT(nn.Module):
    def __init__(self, ours: SGMT) -> None:
        super().__init__()
        c = ours.config
        assert ours.subtype_token is not None
        self.backbone = torchvision.models.resnet18()
        self.backbone.fc = nn.Identity()
        self.project, self.head = nn.Linear(512, c.width), nn.Linear(c.width, c.subtypes)
        self.token = nn.Parameter(ours.subtype_token.detach().clone())
        self.encoder = nn.Sequential(*(encoder_layer(layer, c) for layer in ours.encoder))
        self.decoder = StockDecoder(ours.decoder, c)
        take((self.backbone, ours.backbone), (self.project, ours.project[1]), (self.head, ours.subtype_head))

    def forward(self, patches: Tensor) -> Tensor:
        """[B, M, 3, H, W] -> [B, 1 + M, width]."""
        tokens = self.project(self.backbone(patches.flatten(0, 1))).unflatten(0, patches.shape[:2])
        return self.encoder(torch.cat([self.token.expand(len(tokens), 1, -1), tokens], dim=1))

    def loss(self, patches: Tensor, rows: Tensor, subtypes: Tensor) -> Tensor:
        memory = self(patches)
        return F.cross_entropy(self.head(memory[:, 0]), subtypes) - self.decoder.log_probs(rows, memory).mean()


class StockPTSN(nn.Module):
    """Here the backbone's weights go the other way: ours takes timm's."""

    def __init__(self, ours: PTSN) -> None:
        super().__init__()
        c, name = ours.config, {"swin-b": "base", "swin-t": "tiny"}[ours.config.backbone]
        self.backbone = timm.create_model(
            f"swin_{name}_patch4_window7_224", num_classes=0, global_pool="", drop_path_rate=c.drop_path
        )
        tensors = {  # timm merges patches at the start of a stage, and Microsoft at the end of the one before
            re.sub(r"(\d)\.downsample", lambda m: f"{int(m[1]) - 1}.downsample", key): tensor
            for key, tensor in self.backbone.state_dict().items()
        }
        ours.backbone.load_state_dict(Swin.rename(tensors))
        self.project = nn.Sequential(
            nn.Linear(ours.backbone.width, c.width), nn.Dropout(c.dropout), nn.LayerNorm(c.width)
        )
        take((self.project, ours.project))
        self.blocks = nn.ModuleList(encoder_layer(block, c) for block in ours.blocks)
        self.prototypes = nn.ParameterList(nn.Parameter(level.clone(), False) for level in ours.blocks.buffers())
        self.decoder = StockDecoder(ours.decoder, c)

    def forward(self, photos: Tensor) -> Tensor:
        grid = self.project(self.backbone(photos).flatten(1, 2))
        block: Any
        for block, level in zip(self.blocks, self.prototypes, strict=True):
            keys = level.expand(len(grid), -1, -1)
            grid = block.norm1(grid + block.dropout1(block.self_attn(grid, keys, keys, need_weights=False)[0]))
            grid = block.norm2(grid + block.dropout2(block.linear2(block.dropout(block.linear1(grid).relu()))))
        return grid


def peer(ours: PTSN) -> Any:
    """VisionEncoderDecoderModel with the same Swin and decoder sizes. It has no prototypes, so it does less work."""
    assert isinstance(ours.backbone, Swin)
    c, swin = ours.config, ours.backbone.config
    encoder = SwinConfig(embed_dim=swin.embed, depths=list(swin.depths), num_heads=list(swin.heads))
    sizes = {"hidden_size": c.width, "num_hidden_layers": c.layers, "num_attention_heads": c.heads}
    decoder = BertConfig(vocab_size=c.words, intermediate_size=c.hidden, **sizes)
    return VisionEncoderDecoderModel(VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)).eval()
