"""The paper's inference: random draws of a slide's patches each give a caption, and the commonest wins.

bag -> drawn patches -> backbone -> encoder and search, for all draws of several slides at once -> a ballot
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.sampling import Plan, Sample, sample
from plaincap.data.vocab import Vocab
from plaincap.metrics.diagnosis import Rule, stated
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.sgmt import SGMT, PatchModel, vote

from ..devices import World
from .regions import TOP_PATCHES, Evidence
from .results import Alternative, around_failures, attempt
from .uncertainty import Coverage, Decoded, overflow, trusted_rule

RIVAL_VOTES = 2  # a diagnosis is a rival with at least this many votes,
RIVAL_SHARE = 0.2  # and this share of them
SLIDES_A_SEARCH = 16
SLIDES_AHEAD = 8  # the votes on one slide can hold 170 MB of pixels


class CaptionShare(NamedTuple):
    """One caption's result in a ballot."""

    tokens: tuple[int, ...]  # the ids of its words
    share: float  # of the votes


@dataclass(frozen=True)
class Ballot:
    """What the votes on one slide add up to."""

    captions: list[CaptionShare]  # the winner first
    likelihood: float  # the winner's probability, averaged over its votes
    logits: Tensor | None  # of the subtypes, averaged over all votes
    # For each caption, the attention to each of the slide's inputs: 1 is an even share, NaN if its votes never saw it
    attention: Sequence[Tensor]


class Encoded(NamedTuple):
    bag: Bag
    drawn: Sample  # which patches each vote sees
    features: Tensor  # [patches, width], on the device


def vote_on_slides(
    checkpoint: Checkpoint,
    bags: Iterable[Bag],
    world: World,
    batch: int = SLIDES_A_SEARCH,
    attention: bool = False,
    length: int | None = None,
) -> Iterator[Decoded | Exception]:
    """The backbone, slide by slide; then the encoder and the search, `batch` slides at once.

    A slide that cannot be read gives its error, in its place. A `length` cuts the captions short, to save time.
    """
    model = checkpoint.model
    assert isinstance(model, SGMT)
    decoding = checkpoint.decoding
    plan = Plan(decoding["patches"], decoding["votes"], checkpoint.preprocessing["views"], decoding["pool"])

    def decode(readable: list[Encoded]) -> list[Decoded | Exception]:
        features = [slide.features for slide in readable]
        draws = [torch.from_numpy(slide.drawn.draws) for slide in readable]
        with world.autocast():
            ballots = hold_votes(model, features, draws, decoding["beam"], attention, length)
        return [_decoded(checkpoint, *pair) for pair in zip(readable, ballots, strict=True)]

    slides = encode_slides(model, bags, plan, decoding["seed"], world)
    while group := list(islice(slides, batch)):
        yield from around_failures(decode, group)


def encode_slides(
    model: PatchModel, bags: Iterable[Bag], plan: Plan, seed: int, world: World
) -> Iterator[Encoded | Exception]:
    """Each slide's drawn patches through the backbone."""

    def draw(bag: Bag) -> Sample:
        return sample(bag, plan, seed, mapper=world.spread)

    for bag, drawn in world.ahead(lambda bag: (bag, attempt(draw, bag)), bags, at_most=SLIDES_AHEAD):
        if isinstance(drawn, Exception):
            yield drawn
            continue

        inputs = world.send(torch.from_numpy(drawn.inputs))
        views = world.send(torch.from_numpy(drawn.views))
        with torch.no_grad(), world.autocast():
            features = model.features(inputs, views)

        # A batch of slides would otherwise hold gigabytes of pixels.
        drawn.inputs = drawn.inputs[:0].copy()
        yield Encoded(bag, drawn, features)


def stack_draws(draws: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Several slides' draws as one tensor, padded with -1, that indexes their `counts` inputs laid end to end."""
    longest = max(slide_draws.size(1) for slide_draws in draws)
    rows = []
    first_input = 0
    for slide_draws, count in zip(draws, counts, strict=True):
        rows.append(F.pad(slide_draws + first_input, (0, longest - slide_draws.size(1)), value=-1))
        first_input += count
    return torch.cat(rows)


@torch.no_grad()
def hold_votes(
    model: SGMT,
    features: Sequence[Tensor],
    draws: Sequence[Tensor],
    beam: int = 1,
    attention: bool = False,
    length: int | None = None,
) -> list[Ballot]:
    """A ballot for each slide, from its features [inputs, width] on the device and its draws [votes, m] on the CPU."""
    # Caption every draw of every slide in one batch.
    device = features[0].device
    counts = [len(slide_features) for slide_features in features]
    stacked = stack_draws(draws, counts).to(device, non_blocking=device.type == "cuda")
    memory, logits = model.encode(torch.cat(list(features)), stacked)
    tokens, scores = model.search(memory, beam, length)

    # Fetch each result from the device once, for all slides.
    patch_attention = model.patch_attention(memory, tokens).cpu() if attention else None
    logits = None if logits is None else logits.cpu()
    tokens = tokens.cpu()
    scores = scores.cpu()

    # Count each slide's votes.
    ballots = []
    first_row = 0
    for slide_draws, count in zip(draws, counts, strict=True):
        votes = len(slide_draws)
        rows = slice(first_row, first_row + votes)
        first_row += votes

        candidates = vote(tokens[rows].tolist(), scores[rows].tolist())
        winners = candidates[0].voters
        by_caption = []
        if patch_attention is not None:
            for _, voters in candidates:
                by_caption.append(_attention_by_input(patch_attention[rows][voters], slide_draws[voters], count))
        ballot = Ballot(
            captions=[CaptionShare(one.caption, len(one.voters) / votes) for one in candidates],
            likelihood=float(scores[rows][winners].exp().mean()),
            logits=None if logits is None else logits[rows].mean(0),
            attention=by_caption,
        )
        ballots.append(ballot)
    return ballots


def _attention_by_input(attention: Tensor, draws: Tensor, count: int) -> Tensor:
    """From the attention to each place of some draws, that to each of a slide's `count` inputs."""
    # Cut off the batch's padding, and scale each draw so that an even share is 1.
    attention = attention[:, : draws.size(1)]
    attention = attention / attention.mean(1, keepdim=True).clamp(min=1e-12)

    # Average over the draws that hold each input.
    by_input = torch.full((count,), torch.nan)
    return by_input.scatter_reduce_(0, draws.flatten(), attention.flatten(), "mean", include_self=False)


def _decoded(checkpoint: Checkpoint, slide: Encoded, ballot: Ballot) -> Decoded | Exception:
    """A ballot in words."""
    if not math.isfinite(ballot.likelihood):
        return overflow(slide.bag)

    vocab = Vocab(**checkpoint.vocabulary)
    listed = [Alternative(caption=vocab.decode(tokens), score=round(share, 4)) for tokens, share in ballot.captions]
    captions = [one["caption"] for one in listed]
    drawn = slide.drawn
    return Decoded(
        bag=slide.bag,
        coverage=Coverage(np.array(drawn.used), drawn.total, drawn.unreadable, drawn.blank),
        features=slide.features,
        tokens=ballot.captions[0].tokens,
        caption=captions[0],
        likelihood=ballot.likelihood,
        logits=ballot.logits,
        evidence=_evidence(trusted_rule(checkpoint), drawn, ballot, captions),
        alternatives=listed,
        runner_up=captions[1] if len(captions) > 1 else None,
        agreement=ballot.captions[0].share,
    )


def _evidence(rule: Rule | None, drawn: Sample, ballot: Ballot, captions: Sequence[str]) -> list[Evidence]:
    """For the winning caption, and for each other diagnosis that enough votes state."""
    # Several wordings may state one diagnosis, and split its votes among them.
    wordings = defaultdict(list)
    for i, caption in enumerate(captions):
        wordings[stated(rule, caption) if rule else None].append(i)
    winner, *others = wordings

    evidence = [_attended(winner or captions[0], drawn, ballot, [0])]
    votes = len(drawn.draws)
    for diagnosis in others:
        count = round(votes * sum(ballot.captions[i].share for i in wordings[diagnosis]))
        if diagnosis is not None and count >= RIVAL_VOTES and count / votes >= RIVAL_SHARE:
            evidence.append(_attended(diagnosis, drawn, ballot, wordings[diagnosis], rival_share=count / votes))
    return evidence


def _attended(name: str, drawn: Sample, ballot: Ballot, captions: Sequence[int], rival_share: float = 0.0) -> Evidence:
    """The patches that the decoder attended to in the votes for these captions, if attention was asked for."""
    by_patch = {}
    if ballot.attention:
        weights = torch.stack([ballot.attention[i] for i in captions]).nanmean(0)

        # A patch may have been drawn in several orientations, and only some of them by these votes.
        for patch in drawn.used:
            by_patch[patch] = round(float(weights[drawn.patches == patch].nanmean().nan_to_num()), 3)

    ranked = sorted(by_patch, key=lambda patch: -by_patch[patch])
    return Evidence(
        name=name,
        patches=np.array(ranked, dtype=int),
        scores=np.array([by_patch[patch] for patch in ranked]),
        marked=min(TOP_PATCHES, len(ranked)),
        is_rival=rival_share > 0,
        support=rival_share,
        from_votes=True,
    )
