"""A trained model with room for more words and subtypes, to go on training on other data.

The new ones are appended, so every old id keeps its meaning. They start unlikely: until it is trained, the grown model
says what the old one said.

>>> old = SGMT(SGMTConfig(words=40, subtypes=3, backbone="none", features=8, width=32, hidden=64, layers=1))
>>> new = grow(old, new_words=5, new_subtypes=1, dropout=0.3)
>>> new.config.words, new.config.subtypes, new.config.dropout
(45, 4, 0.3)
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .layers import END
from .ptsn import PTSN
from .sgmt import SGMT, SGMTConfig
from .whole import WholeConfig, WholeSGMT

RAREST = 0.25  # a new word starts as likely as this share of the old words, the rarest
HANDICAP = 4.0  # a new subtype's logit starts this far under the mean of the old ones

State = dict[str, Tensor]


def grow(model: SGMT | PTSN, new_words: int = 0, new_subtypes: int = 0, **settings: Any) -> SGMT | PTSN:
    """A copy with that many more words and subtypes. Its new embeddings are drawn from torch's generator.

    `settings` replace fields of the config on which no weight's shape depends, such as `dropout`, `freeze` or `length`.
    """
    # Build the larger model.
    config: Any = replace(model.config, words=model.config.words + new_words, **settings)
    if isinstance(config, WholeConfig):
        config = replace(config, diagnoses=config.diagnoses + new_subtypes)
    elif isinstance(config, SGMTConfig) and config.subtypes:
        config = replace(config, subtypes=config.subtypes + new_subtypes)
    elif new_subtypes:
        raise ValueError(f"a model without subtypes cannot gain {new_subtypes}; leave out new_subtypes")
    grown = type(model)(config)

    # Give it the old weights, with rows for what is new.
    fresh = grown.state_dict()
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    _add_words(state, fresh, new_words)
    if isinstance(model, WholeSGMT):
        _add_diagnoses(state, fresh, model.config.diagnoses, new_subtypes)
    elif isinstance(model, SGMT) and model.config.subtypes:
        _add_classes(state, "subtype_head", model.config.subtypes, new_subtypes)
    grown.load_state_dict(state)

    # A foundation encoder is no part of the state. It is frozen, so both models can use the one copy.
    if isinstance(model, WholeSGMT | PTSN) and model.config.encoder:
        grown.backbone = model.backbone
    return grown.train(model.training)


def _add_words(state: State, fresh: State, count: int) -> None:
    embedding = state["decoder.embedding.weight"]
    known = len(embedding)
    state["decoder.embedding.weight"] = torch.cat([embedding, fresh["decoder.embedding.weight"][known:]])

    # The output layer has no bias to lower. But a mean of rows gives the mean of their logits, which is never the
    # highest. A vocabulary lists its words commonest first.
    head = state["decoder.head.weight"]
    words = head[END + 1 :]
    rarest = words[-max(1, round(RAREST * len(words))) :]
    state["decoder.head.weight"] = _insert(head, known, rarest.mean(0).expand(count, -1))


def _add_classes(state: State, layer: str, known: int, count: int) -> None:
    """More outputs for a linear layer, after its first `known`."""
    weight = state[f"{layer}.weight"]
    bias = state[f"{layer}.bias"]
    state[f"{layer}.weight"] = _insert(weight, known, weight[:known].mean(0).expand(count, -1))
    state[f"{layer}.bias"] = _insert(bias, known, (bias[:known].mean() - HANDICAP).expand(count))


def _add_diagnoses(state: State, fresh: State, known: int, count: int) -> None:
    # The findings are the diagnoses and then the terms, so the terms move up.
    _add_classes(state, "scorer.out", known, count)
    new_vectors = fresh["finding_vectors"][known : known + count]
    state["finding_vectors"] = _insert(state["finding_vectors"], known, new_vectors)

    limits = fresh["region_limits"].clone()
    limits[:known, :known] = state["region_limits"]
    state["region_limits"] = limits

    if "probe.weight" in state:
        _add_classes(state, "probe", known, count)

    # A model of version 0.2 lists each diagnosis's own words.
    if "usable" not in fresh:
        state.pop("usable", None)
    elif state["usable"].shape != fresh["usable"].shape:
        raise ValueError("a model that keeps to its own words cannot grow; give own_words=False")


def _insert(rows: Tensor, place: int, new_rows: Tensor) -> Tensor:
    return torch.cat([rows[:place], new_rows, rows[place:]])
