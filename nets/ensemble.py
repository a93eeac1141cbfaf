"""PTSN at inference: one model or several, with their prototypes projected once for all batches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import END
from .ptsn import PTSN, search_together


class Ensemble:
    @torch.no_grad()
    def __init__(self, models: Sequence[PTSN], beam: int, bonus: float = 0.0) -> None:
        self.models, self.beam, self.bonus = models, beam, bonus
        self.prototypes = [model.project_prototypes() for model in models]

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor], attention: bool = False) -> tuple[Tensor, Tensor | None]:
        """From each model's photos or features: tokens [B, T], and where the first model looks, [B, T, cells]."""
        memories = [m.encode(x, levels) for m, x, levels in zip(self.models, inputs, self.prototypes, strict=True)]
        tokens = search_together(self.models, memories, self.beam, self.bonus)[0][:, 0]
        if not attention:
            return tokens, None
        return tokens, self.models[0].decoder.attention_maps(F.pad(tokens, (1, 0), value=END), memories[0]).cpu()
