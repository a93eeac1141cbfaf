"""SGMT's votes on several slides as one batched search, and what they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .sgmt import SGMT, vote


@dataclass(frozen=True)
class Ballot:
    captions: list[tuple[tuple[int, ...], float]]  # token ids and share of the votes, the winner first
    likelihood: float  # the winner's probability, averaged over its votes
    logits: Tensor | None  # of the subtypes, averaged over all votes
    attention: Tensor | None  # to each of the slide's inputs, where 1 is an even share; NaN if no winning vote saw it


def stack_draws(draws: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Several slides' draws as one padded tensor, indexing their `counts` inputs laid end to end."""
    longest, first, rows = max(one.size(1) for one in draws), 0, []
    for one, count in zip(draws, counts, strict=True):
        rows.append(F.pad(one + first, (0, longest - one.size(1)), value=-1))
        first += count
    return torch.cat(rows)


@torch.no_grad()
def hold_votes(
    model: SGMT, features: Sequence[Tensor], draws: Sequence[Tensor], beam: int = 1, attention: bool = False
) -> list[Ballot]:
    """For each slide, features [U, width] on the device and draws [votes, m] on the CPU."""
    stacked = stack_draws(draws, [len(one) for one in features]).to(
        features[0].device, non_blocking=features[0].is_cuda
    )
    memory, logits = model.encode(torch.cat(list(features)), stacked)
    tokens, scores = model.search(memory, beam)
    sizes, ballots = [len(one) for one in draws], []
    looked = model.patch_attention(memory, tokens).cpu().split(sizes) if attention else None
    subtypes = None if logits is None else logits.cpu().split(sizes)
    for i, (rows, totals) in enumerate(zip(tokens.cpu().split(sizes), scores.cpu().split(sizes), strict=True)):
        tally = vote(rows.tolist(), totals.tolist())
        winners, weights = tally[0][1], None
        if looked is not None:
            each = looked[i][winners, : draws[i].size(1)]
            each = each / each.mean(1, keepdim=True).clamp(min=1e-12)
            weights = torch.full((len(features[i]),), torch.nan)
            weights.scatter_reduce_(0, draws[i][winners].flatten(), each.flatten(), "mean", include_self=False)
        shares = [(caption, len(voters) / len(rows)) for caption, voters in tally]
        mean_logits = None if subtypes is None else subtypes[i].mean(0)
        ballots.append(Ballot(shares, float(totals[winners].exp().mean()), mean_logits, weights))
    return ballots
