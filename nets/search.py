"""Batched beam search on the device; a beam of 1 is greedy search. Imports only torch.

The model is a function `step(tokens, parents) -> log-probabilities [N, words]`, where N is batch * beam. Row i
continues the previous call's row parents[i], or its own row when parents is None.

>>> following = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0.9, 0.1]]).log()
>>> tokens, scores = search(lambda tokens, parents: following[tokens], batch=1, beam=2, length=5)
>>> tokens.tolist(), scores.exp().round(decimals=2)
([[[3, 2, 0], [3, 3, 2]]], tensor([[0.9000, 0.0900]]))
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

PAD, END = 0, 2  # ids up to END are never words, so <unk>, which is 1, is never generated
Step = Callable[[Tensor, Tensor | None], Tensor]


def ensemble(steps: Sequence[Step]) -> Step:
    """Several models as one, by the mean of their word probabilities."""

    def step(tokens: Tensor, parents: Tensor | None) -> Tensor:
        return torch.stack([one(tokens, parents) for one in steps]).logsumexp(0) - math.log(len(steps))

    return steps[0] if len(steps) == 1 else step


def favour_words(step: Step, bonus: float) -> Step:
    """Add a bonus to the score of every word, but not of END, against beam search's taste for short captions."""

    def favoured(tokens: Tensor, parents: Tensor | None) -> Tensor:
        following = step(tokens, parents)
        return following + bonus * (torch.arange(following.size(-1), device=following.device) > END)

    return favoured if bonus else step


def _seen_true(flag: Tensor, pending: list[tuple[Tensor, torch.cuda.Event]]) -> bool:
    """Whether this flag or an earlier one is known to be true. It never waits for a GPU, so may be a step late."""
    if not flag.is_cuda:
        return bool(flag)
    if torch.cuda.is_current_stream_capturing():  # a CUDA graph always runs to the full length
        return False
    copy, copied = flag.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()
    pending.append((copy, copied))
    return any(event.query() and bool(value) for value, event in pending[-8:])


@torch.no_grad()
def search(step: Step, batch: int, beam: int, length: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Tokens [batch, beam, at most length] and their summed log-probabilities [batch, beam], best first.

    A caption has at least one word, then END unless it ran out of length, then PAD. There is no length penalty.
    """
    tokens = torch.full((batch, beam, 1), END, device=device)
    scores = torch.full((batch, beam), -math.inf, device=device)
    scores[:, 0] = 0  # all beams start alike, so only one may branch
    done = torch.zeros(batch, beam, dtype=torch.bool, device=device)
    first_row = torch.arange(batch, device=device)[:, None] * beam
    parents = None
    pending: list[tuple[Tensor, torch.cuda.Event]] = []
    for position in range(length):
        first = END if position else END + 1
        following = step(tokens[..., -1].flatten(), parents).view(batch, beam, -1)[..., first:]
        count = min(beam, following.size(-1))
        gains, words = following.topk(count)  # no other word can make the cut, so the rest works on these alone
        gains = gains.masked_fill(done[..., None], -math.inf)
        gains[..., 0].masked_fill_(done, 0.0)  # a finished caption pads at no cost
        scores, best = (scores[..., None] + gains).flatten(1).topk(beam)
        parent, word = best // count, (words + first).masked_fill(done[..., None], PAD).flatten(1).gather(1, best)
        tokens = torch.cat([tokens.take_along_dim(parent[..., None], dim=1), word[..., None]], dim=-1)
        done = word <= END
        parents = (first_row + parent).flatten() if beam > 1 else None
        if _seen_true(done.all(), pending):
            break
    return tokens[..., 1:], scores
