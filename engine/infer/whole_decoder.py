"""Inference by the model of --preset whole --text full.

chunks of patches -> backbone -> scorer -> encoder and search over the patches that it keeps
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.sampling import Stream
from plaincap.data.statements import as_sentence
from plaincap.data.vocab import Vocab
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.layers import END
from plaincap.nets.whole_decoder import ScoredSlide, WholeSGMT

from ..devices import World
from ..migrate import corrected_captions
from .regions import patch_odds, rival_odds, rivals_of, scored
from .results import Alternative, around_failures, attempt
from .uncertainty import Coverage, Decoded, overflow, trusted_rule
from .voting import SLIDES_A_SEARCH
from .whole import coverage_of, patches_of


class Surveyed(NamedTuple):
    """What the scorer found over all of a slide."""

    bag: Bag
    coverage: Coverage
    scored: ScoredSlide  # its patches are in the order of coverage.used


class _Written(NamedTuple):
    """The decoder's caption, given one diagnosis."""

    tokens: tuple[int, ...]
    likelihood: float


def survey(checkpoint: Checkpoint, bag: Bag, world: World, progress: bool = False) -> Surveyed:
    """All of a slide's patches through the backbone and the scorer, once."""
    model = checkpoint.model
    assert isinstance(model, WholeSGMT)
    stream = Stream(bag, 1, checkpoint.decoding["seed"], mapper=world.ahead)
    with world.autocast():
        scored = model.score_slide(patches_of(model, stream, world, progress), checkpoint.decoding["patches"])
    return Surveyed(bag, coverage_of(stream), scored)


def decode_slides(
    checkpoint: Checkpoint,
    bags: Iterable[Bag],
    world: World,
    batch: int = SLIDES_A_SEARCH,
    progress: bool = False,
    length: int | None = None,
) -> Iterator[Decoded | Exception]:
    """The scorer, slide by slide; then the encoder and the search, `batch` slides at once.

    A slide that cannot be read gives its error, in its place. A `length` cuts the captions short, to save time.
    """
    read = partial(survey, checkpoint, world=world, progress=progress)
    slides = (attempt(read, bag) for bag in bags)
    while group := list(islice(slides, batch)):
        with torch.no_grad(), world.autocast():
            decoded = around_failures(partial(_decode, checkpoint, length=length), group)
        yield from decoded


def _decode(checkpoint: Checkpoint, slides: Sequence[Surveyed], length: int | None) -> list[Decoded | Exception]:
    model = checkpoint.model
    assert isinstance(model, WholeSGMT)
    count = model.config.diagnoses
    logits = torch.stack([model.slide_logits(slide.scored.logits) for slide in slides])
    diagnosis_logits = model.diagnose(logits[:, :count], torch.stack([slide.scored.mean for slide in slides])).cpu()

    # A rival is another diagnosis whose strongest region is both confident and unusual in a slide of this one.
    odds = []
    wanted = []  # a slide's place with its diagnosis, and then with each rival
    for place, best in enumerate(diagnosis_logits.argmax(1).tolist()):
        odds.append(rival_odds(patch_odds(slides[place].scored.logits[:, :count]).cpu(), best))
        rivals = rivals_of(odds[place], best, model.region_limits[best].cpu())
        wanted += [(place, diagnosis) for diagnosis in (best, *rivals)]

    # One search writes all those captions.
    places = [place for place, _ in wanted]
    told = torch.tensor([diagnosis for _, diagnosis in wanted], device=logits.device)
    memory = model.encode_patches([slides[place].scored.kept for place in places], told, logits[places, count:])
    tokens, scores = model.write(memory, told, checkpoint.decoding["beam"], length)
    written: list[dict[int, _Written]] = [{} for _ in slides]
    for (place, diagnosis), row, likelihood in zip(wanted, tokens.tolist(), scores.exp().tolist(), strict=True):
        written[place][diagnosis] = _Written(tuple(token for token in row if token > END), likelihood)

    return [_in_words(checkpoint, *parts) for parts in zip(slides, diagnosis_logits, odds, written, strict=True)]


def _in_words(
    checkpoint: Checkpoint, slide: Surveyed, logits: Tensor, odds: Tensor, written: dict[int, _Written]
) -> Decoded | Exception:
    """`written` has the slide's own diagnosis first, and then its rivals."""
    model = checkpoint.model
    assert isinstance(model, WholeSGMT)
    best, *rivals = written
    if not math.isfinite(written[best].likelihood):
        return overflow(slide.bag)

    vocab = Vocab(**checkpoint.vocabulary)
    names = dict(enumerate(checkpoint.subtypes))
    captions = {diagnosis: vocab.decode(own.tokens) for diagnosis, own in written.items()}

    evidence = []
    for diagnosis, caption in captions.items():
        limit = None if diagnosis == best else float(model.region_limits[best, diagnosis])
        evidence.append(scored(names.get(diagnosis, caption), slide.coverage.used, odds[:, diagnosis], limit))

    reasons: list[str] = []
    if model.config.own_words and names:
        captions, reasons = corrected_captions(captions, names, checkpoint.details, trusted_rule(checkpoint))

    # Another diagnosis goes by its name, unless the decoder has written it a caption of its own.
    for diagnosis, name in names.items():
        if diagnosis != best and captions.get(diagnosis) in (None, captions[best]):
            captions[diagnosis] = as_sentence(name)
    temperature = checkpoint.doubt["temperature"] if checkpoint.doubt else 1.0
    probabilities = (logits.float() / temperature).softmax(0).tolist()
    likeliest_first = sorted(captions, key=lambda diagnosis: (-probabilities[diagnosis], diagnosis))
    listed = [Alternative(caption=captions[one], score=round(probabilities[one], 4)) for one in likeliest_first]

    return Decoded(
        bag=slide.bag,
        coverage=slide.coverage,
        features=slide.scored.kept.sample(checkpoint.decoding["patches"]).features,
        tokens=written[best].tokens,
        caption=captions[best],
        likelihood=written[best].likelihood,
        logits=logits,
        evidence=evidence,
        alternatives=listed,
        runner_up=captions[rivals[0]] if rivals else None,
        reasons=reasons,
    )
