"""CLIP's text tower and byte-pair encoding (Radford and others, 2021, arXiv:2103.00020), to embed bare words."""

import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vit import Block, renamed
from .weights import fetch, load_strict, read_text, read_weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"quick_gelu": lambda x: x * (1.702 * x).sigmoid(), "gelu": F.gelu}

# Hugging Face's names to ours, applied in order.
RENAMES = (
    (r"^text_model\.embeddings\.", ""),
    (r"^text_model\.encoder\.layers", "blocks"),
    (r"^text_model\.final_layer_norm", "norm"),
    (r"self_attn\.q_proj", "query"),
    (r"self_attn\.k_proj", "key"),
    (r"self_attn\.v_proj", "value"),
    (r"self_attn\.out_proj", "proj"),
    (r"layer_norm", "norm"),
    (r"mlp\.", ""),
)

# Every byte is written as one visible character: itself where it is one, else the next from U+0100 on.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SYMBOLS = {byte: chr(byte) for byte in VISIBLE}
SYMBOLS |= {byte: chr(256 + place) for place, byte in enumerate(sorted(set(range(256)) - set(VISIBLE)))}
CHUNK = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[a-z]+|0|[^a-z0\s]+")  # matched against a text's `shape`


def shape(char: str) -> str:
    """`re` has no Unicode categories, so any other letter stands in as "a" and any numeral as "0"."""
    category = unicodedata.category(char)[0]
    return "0" if category == "N" else "a" if category == "L" and not char.isascii() else char


class BytePairs:
    """The tokenizer. Its ids are the bytes, the bytes that end a word, the merges, then the start and the end."""

    def __init__(self, merges: Sequence[tuple[str, ...]]) -> None:
        self.ranks = {pair: rank for rank, pair in enumerate(merges)}
        tokens = [*SYMBOLS.values(), *(symbol + "</w>" for symbol in SYMBOLS.values()), *map("".join, merges)]
        self.ids = {token: index for index, token in enumerate(tokens)}
        self.start, self.end = len(tokens), len(tokens) + 1

    def encode(self, text: str) -> list[int]:
        text, ids = unicodedata.normalize("NFC", text).lower(), [self.start]
        for chunk in CHUNK.finditer("".join(map(shape, text))):
            parts = [SYMBOLS[byte] for byte in text[chunk.start() : chunk.end()].encode()]
            parts[-1] += "</w>"
            while found := [(self.ranks[p], at) for at, p in enumerate(itertools.pairwise(parts)) if p in self.ranks]:
                _, at = min(found)
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
            ids += [self.ids[part] for part in parts]
        return [*ids, self.end]


class TextTower(nn.Module):
    def __init__(self, tokens: int, length: int, width: int, depth: int, heads: int, out: int, activation: str) -> None:
        super().__init__()
        self.token_embedding, self.position_embedding = nn.Embedding(tokens, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, 1e-5, ACTIVATIONS[activation]) for _ in range(depth))
        self.norm, self.text_projection = nn.LayerNorm(width), nn.Linear(width, out, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        """Texts of one length [B, length] -> their features [B, out], read at the end token."""
        x = self.token_embedding(ids) + self.position_embedding.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, causal=True)
        return self.text_projection(self.norm(x[:, -1]))


def load_clip(source: str) -> tuple[BytePairs, TextTower]:
    """From a Hugging Face name or folder with config.json, merges.txt and the weights."""
    settings, lines = read_text(fetch(source, "config.json")), read_text(fetch(source, "merges.txt")).splitlines()
    pairs = BytePairs([tuple(line.split()) for line in lines if line and not line.startswith("#version")])
    tensors = renamed(read_weights(source), RENAMES)
    try:
        config = json.loads(settings)
        config = config.get("text_config") or config  # a setting that is left out has ViT-B/32's value
        depth, heads = config.get("num_hidden_layers", 12), config.get("num_attention_heads", 8)
        (length, width), out = tensors["position_embedding.weight"].shape, len(tensors["text_projection.weight"])
        tower = TextTower(pairs.end + 1, length, width, depth, heads, out, config.get("hidden_act", "quick_gelu"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{source} is not a CLIP model ({error!r}); give one like openai/clip-vit-base-patch32"
        ) from None
    load_strict(tower, tensors, source)
    return pairs, tower.eval()


@torch.no_grad()
def clip_vectors(source: str, words: Sequence[str]) -> Tensor:
    """The text features of each bare word. One too long for CLIP's context gets zeros."""
    with torch.random.fork_rng(devices=[]):  # building the tower draws random numbers
        pairs, tower = load_clip(source)
    ids = [pairs.encode(word) for word in words]
    vectors = torch.zeros(len(words), tower.text_projection.out_features)
    for length in range(2, tower.position_embedding.num_embeddings + 1):  # batches of one length need no padding
        rows = [row for row, text in enumerate(ids) if len(text) == length]
        for first in range(0, len(rows), 256):
            batch = rows[first : first + 256]
            vectors[batch] = tower(torch.tensor([ids[row] for row in batch]))
    return vectors
