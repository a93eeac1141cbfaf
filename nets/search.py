"""Batched beam search on the device; a beam of 1 is greedy search. Imports only torch.

The model is a function `step(tokens, parents) -> log-probabilities [N, words]`, where N is batch * beam. Row i
continues the previous call's row parents[i], or its own row when parents is None.

>>> following = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0.9, 0.1]]).log()
>>> tokens, scores = search(lambda tokens, parents: following[tokens], batch=1, beam=2, length=5)
>>> tokens.tolist(), scores.exp().round(decimals=2)
([[[3, 2, 0], [3, 3, 2]]], tensor([[0.9000, 0.0900]]))

There, 0 pads, 1 is the unknown word, and 2 both starts and ends a caption. For another vocabulary, give its ids. Here
the last id starts, ends and pads, as in GPT-2:

>>> following = torch.tensor([[0, 0.3, 0.7], [0, 0, 1], [1, 0, 0]]).log()
>>> ids = SpecialIds(pad=2, start=2, end=2)
>>> search(lambda tokens, parents: following[tokens], batch=1, beam=2, length=5, ids=ids)[0].tolist()
[[[0, 2, 2], [0, 1, 2]]]
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PAD = 0
UNKNOWN = 1
END = 2
Step = Callable[[Tensor, Tensor | None], Tensor]
REPEAT = 4  # `without_repeats` never writes the same run of this many tokens twice
RECENT_STEPS = 8  # on a GPU, this many of the latest steps are checked for whether all captions had ended


@dataclass(frozen=True)
class SpecialIds:
    """The ids that are not words. Of these, only `end` is ever generated.

    They may lie anywhere in the vocabulary, and any of pad, start and end may be equal.
    """

    pad: int  # fills a caption after its end
    start: int  # the step function's first input
    end: int
    never: Sequence[int] = ()  # other ids that are never generated, such as the unknown word

    def __post_init__(self) -> None:
        for token in (self.pad, self.start, self.end, *self.never):
            if not hasattr(token, "__index__") or token < 0:
                raise ValueError(f"{token!r} is not a token id; give 0 or more, and pad=end if nothing else pads")
        if self.end in self.never:
            raise ValueError(f"no caption could end, as the end id {self.end} is in `never`; take it out")

    def all(self) -> list[int]:
        """Each of them once, in order."""
        return sorted({int(token) for token in (self.pad, self.start, self.end, *self.never)})


DEFAULT_IDS = SpecialIds(pad=PAD, start=END, end=END, never=(UNKNOWN,))


def ensemble(steps: Sequence[Step]) -> Step:
    """Several models as one, by the mean of their word probabilities."""
    if not steps:
        raise ValueError("an ensemble has no members; give one step function or more")
    if len(steps) == 1:
        return steps[0]

    def averaged(tokens: Tensor, parents: Tensor | None) -> Tensor:
        log_probs = torch.stack([step(tokens, parents) for step in steps])
        return log_probs.logsumexp(0) - math.log(len(steps))

    return averaged


def favour_words(step: Step, bonus: float, ids: SpecialIds = DEFAULT_IDS) -> Step:
    """Add a bonus to the score of every word, but not of the end, against beam search's taste for short captions.

    Give it the same `ids` as `search`.
    """
    if not bonus:
        return step
    special = ids.all()

    def favoured(tokens: Tensor, parents: Tensor | None) -> Tensor:
        log_probs = step(tokens, parents)
        _check_step(log_probs, len(tokens), special[-1])
        bonuses = torch.full((log_probs.size(-1),), bonus, device=log_probs.device)
        _fill(bonuses, special, 0)
        return log_probs + bonuses

    return favoured


def without_repeats(step: Step) -> Step:
    """Ban each word that would complete a run of REPEAT tokens that the row already has. Good for one search."""
    history: Tensor | None = None  # [N, tokens so far]

    def banning(tokens: Tensor, parents: Tensor | None) -> Tensor:
        nonlocal history
        if history is None:
            history = tokens.new_empty(len(tokens), 0)
        if parents is not None:
            history = history[parents]
        history = torch.cat([history, tokens[:, None]], dim=1)

        log_probs = step(tokens, parents)
        if history.size(1) < REPEAT:
            return log_probs

        # Find the runs that open with the latest tokens, and ban what followed them. The others ban PAD, as is.
        runs = history.unfold(1, REPEAT, 1)  # [N, runs, REPEAT]
        same = (runs[..., :-1] == history[:, None, 1 - REPEAT :]).all(-1)
        followers = runs[..., -1]
        banned = torch.where(same & (followers != END), followers, PAD)
        return log_probs.scatter(1, banned, -math.inf)

    return banning


@torch.no_grad()
def search(
    step: Step, batch: int, beam: int, length: int, device: torch.device | None = None, ids: SpecialIds = DEFAULT_IDS
) -> tuple[Tensor, Tensor]:
    """Tokens [batch, beam, at most length] and their summed log-probabilities [batch, beam], best first.

    A caption has at least one word, then the end id unless it ran out of length, then the pad id. There is no length
    penalty. If fewer than `beam` captions are possible, the spare beams score -inf and their tokens mean nothing.
    """
    if min(batch, beam, length) < 1:
        raise ValueError(f"cannot search with batch {batch}, beam {beam} and length {length}; each must be 1 or more")
    largest_id = ids.all()[-1]
    first_choices = _Choices(banned=ids.all())  # the first token may not be the end
    later_choices = _Choices(banned=[token for token in ids.all() if token != ids.end])

    tokens = torch.full((batch, beam, 1), ids.start, device=device)
    scores = torch.full((batch, beam), -math.inf, device=device)
    scores[:, 0] = 0  # all beams start alike, so only one may branch
    done = torch.zeros(batch, beam, dtype=torch.bool, device=device)
    first_row = torch.arange(batch, device=device)[:, None] * beam
    last = tokens.flatten()  # each row's latest token
    parents = None
    all_done = _FlagWatcher()

    for position in range(length):
        # Each beam offers its likeliest next tokens. No others can make the cut, so the rest works on these alone.
        log_probs = _first_step(step, last, ids.start) if position == 0 else step(last, parents)
        _check_step(log_probs, batch * beam, largest_id)
        choices = first_choices if position == 0 else later_choices
        gains, offers = choices.best(log_probs.view(batch, beam, -1), beam)  # each [batch, beam, offers]

        # A finished caption has one offer: to pad, at no cost.
        of_finished = done[..., None]
        gains.masked_fill_(of_finished, -math.inf)
        gains[..., 0].masked_fill_(done, 0.0)
        offers.masked_fill_(of_finished, ids.pad)

        # Keep the best offers for each input, each appended to the beam that made it.
        scores, best = (scores[..., None] + gains).flatten(1).topk(beam)
        parent = best // offers.size(-1)
        chosen = offers.flatten(1).gather(1, best)
        history = tokens.take_along_dim(parent[..., None], dim=1)
        tokens = torch.cat([history, chosen[..., None]], dim=-1)
        last = chosen.flatten()
        parents = (first_row + parent).flatten() if beam > 1 else None

        done = (chosen == ids.end) | (chosen == ids.pad)
        if all_done.seen_true(done.all()):
            break
    return tokens[..., 1:], scores


def _first_step(step: Step, starts: Tensor, start_id: int) -> Tensor:
    """The step function meets the start id before its result tells the vocabulary's size."""
    try:
        return step(starts, None)
    except IndexError as error:
        raise ValueError(
            f"the step function failed on the start id {start_id} ({error}); is that outside its vocabulary?"
        ) from error


def _check_step(log_probs: Tensor, rows: int, largest_id: int) -> None:
    """Check what a step function returned. Only shapes are read, so a GPU is not waited for."""
    if not isinstance(log_probs, Tensor) or log_probs.ndim == 0 or math.prod(log_probs.shape[:-1]) != rows:
        got = list(log_probs.shape) if isinstance(log_probs, Tensor) else f"a {type(log_probs).__name__}"
        raise ValueError(f"the step function returned {got}; return log-probabilities [{rows}, words], a row a token")
    words = log_probs.size(-1)
    if largest_id >= words:
        raise ValueError(f"the special id {largest_id} is outside a vocabulary of {words}; give its own SpecialIds")


class _Choices:
    """The tokens that may come next: all but the banned ones, which are given in order."""

    def __init__(self, banned: list[int]) -> None:
        # Banned ids at the very start of the vocabulary are sliced off, which is free. Only the others need a mask.
        self.first = 0
        while self.first < len(banned) and banned[self.first] == self.first:
            self.first += 1
        self.masked = [token - self.first for token in banned if token > self.first]
        self.mask: Tensor | None = None

    def best(self, log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The log-probabilities and the ids of the likeliest `count` in each row, or of all if there are fewer."""
        log_probs = log_probs[..., self.first :]
        allowed = log_probs.size(-1) - len(self.masked)
        if allowed < 1:
            raise ValueError("every id in the vocabulary is special, so no caption is possible; give it some words")

        if self.masked:
            if self.mask is None:
                self.mask = torch.zeros(log_probs.size(-1), dtype=torch.bool, device=log_probs.device)
                _fill(self.mask, self.masked, True)
            log_probs = log_probs.masked_fill(self.mask, -math.inf)
        gains, places = log_probs.topk(min(count, allowed))
        return gains, places.add_(self.first)


def _fill(vector: Tensor, tokens: list[int], value: float) -> None:
    """vector[tokens] = value, for tokens in order, by one slice for each run of neighbours.

    Indexing by a list would copy it to the device, which waits for a GPU and cannot be recorded in a CUDA graph.
    """
    run_start = 0
    for i, token in enumerate(tokens):
        run_ends = i + 1 == len(tokens) or tokens[i + 1] != token + 1
        if run_ends:
            vector[tokens[run_start] : token + 1].fill_(value)
            run_start = i + 1


class _FlagWatcher:
    """Learns that a flag has turned true without ever waiting for a GPU, and so may learn it a few steps late."""

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, torch.cuda.Event]] = []

    def seen_true(self, flag: Tensor) -> bool:
        """Whether this flag or an earlier one is known to be true."""
        if not flag.is_cuda:
            return bool(flag)
        if torch.cuda.is_current_stream_capturing():  # a CUDA graph always runs to the full length
            return False

        # Start a copy to the CPU, and read only the copies that have arrived.
        copy = flag.to("cpu", non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record()
        self.copies.append((copy, arrived))
        return any(event.query() and bool(value) for value, event in self.copies[-RECENT_STEPS:])
