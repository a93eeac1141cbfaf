"""Training the model of --preset whole --text full: what its scorer is to find, its loss, and what is fitted after.

The scorer's labels come from the table: each slide's diagnosis, and the terms that its text has.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.bags import Bag
from plaincap.data.tables.table import Row
from plaincap.data.vocab import Vocab
from plaincap.metrics.diagnosis import words_of
from plaincap.nets.encoders import NamedEncoder
from plaincap.nets.kmeans import kmeans
from plaincap.nets.sgmt import SGMTConfig
from plaincap.nets.whole import Patches
from plaincap.nets.whole_decoder import FOCUS_IN_USE, SMALL_BAG, WholeConfig, WholeSGMT, diagnosis_losses

from ..infer.regions import patch_odds, region_odds, rival_odds, usual_limits
from ..infer.whole_decoder import survey
from .evaluate import Evaluator, fit_temperature
from .run_folder import Label
from .slide_data import TrainingSlide, mean_length, subtype_id

MIXING = 0.6  # how much of another patch is added to each in training
PROBE_SHARES = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)

MAX_WORDS = 2000  # the commonest; rarer ones neither group captions nor become terms
MAX_GROUPS = 16
SLIDES_A_GROUP = 10  # on average, at least
MAX_TERMS = 32
MIN_VARIANCE = 2.0  # a term needs some four slides with it and four without, among those of the same diagnoses


class Labels(NamedTuple):
    diagnoses: int
    term_words: tuple[str, ...]
    by_id: dict[str, Label]


def label_slides(
    rows: Sequence[Row],
    training: Sequence[Row],
    subtypes: list[str],
    seed: int,
    term_words: tuple[str, ...] | None = None,
) -> Labels:
    """For all `rows`, by what the `training` rows among them teach. Without subtypes, similar captions form groups.

    A model that has been trained before brings its own `term_words`.
    """
    counts = Counter(word for row in training for word in sorted(set(words_of(row.text))))
    words = [word for word, _ in counts.most_common(MAX_WORDS)]
    uses = _uses(rows, words)
    training_ids = {row.id for row in training}
    trains = torch.tensor([row.id in training_ids for row in rows])

    if subtypes:
        count = len(subtypes)
        diagnoses = torch.tensor([subtype_id(subtypes, row) for row in rows])
    else:
        has_words = uses.any(1)  # an empty text is of no group
        diagnoses = _groups(uses, trains & has_words, seed).masked_fill(~has_words, -1)
        count = max(1, int(diagnoses.max()) + 1)

    if term_words is None:
        term_words = tuple(words[column] for column in _varying(uses[trains], diagnoses[trains]))
    terms = _uses(rows, term_words).bool()
    pairs = zip(rows, diagnoses.tolist(), terms.tolist(), strict=True)
    return Labels(count, term_words, {row.id: Label(diagnosis, has) for row, diagnosis, has in pairs})


def _uses(rows: Sequence[Row], words: Sequence[str]) -> Tensor:
    """[rows, words]: 1 where the caption has the word."""
    column_of = {word: column for column, word in enumerate(words)}
    uses = torch.zeros(len(rows), len(words))
    for i, row in enumerate(rows):
        uses[i, [column_of[word] for word in set(words_of(row.text)) if word in column_of]] = 1
    return uses


def _groups(uses: Tensor, trains: Tensor, seed: int) -> Tensor:
    """Cluster the training captions by their words, weighted by rarity, and give each caption its nearest cluster."""
    rarity = -uses[trains].mean(0).log()
    vectors = F.normalize(uses * rarity, dim=1)
    distinct = len({tuple(vector) for vector in vectors[trains].tolist()})
    count = min(distinct, MAX_GROUPS, max(2, int(trains.sum()) // SLIDES_A_GROUP))
    if count <= 1:
        return torch.zeros(len(uses), dtype=torch.long)
    centres, _ = kmeans(vectors[trains], count, seed)
    return torch.cdist(vectors, centres).argmin(1)


def _varying(uses: Tensor, diagnoses: Tensor) -> list[int]:
    """The words that the diagnosis says least about. Of words that always come together, one stands for all."""
    variance = torch.zeros(uses.size(1))
    for diagnosis in diagnoses.unique():
        own = uses[diagnoses == diagnosis]
        variance += own.var(0, correction=0) * len(own)

    chosen: dict[tuple[float, ...], int] = {}
    for column in variance.argsort(descending=True, stable=True).tolist():
        if variance[column] < MIN_VARIANCE or len(chosen) == MAX_TERMS:
            break
        chosen.setdefault(tuple(uses[:, column].tolist()), column)
    return list(chosen.values())


def new_whole_decoder(config: SGMTConfig, labels: Labels, encoder: NamedEncoder | None) -> WholeSGMT:
    """SGMT of this config, with a scorer in place of its subtype token."""
    whole = WholeConfig(
        **vars(replace(config, subtypes=0)),
        diagnoses=labels.diagnoses,
        terms=len(labels.term_words),
        term_words=labels.term_words,
        encoder=vars(encoder) if encoder else None,
        probe=True,
        focus=FOCUS_IN_USE,
    )
    return WholeSGMT(whole)


def mix_features(patches: Patches) -> Patches:
    """Each patch moved by part of how a random one differs from their mean.

    The scorer then cannot lean on the ways in which tissue varies anyway, and raises fewer alarms at other sites.
    """
    others = patches.features[patches.random_keys.argsort()]
    return Patches(patches.features + MIXING * (others - others.mean(0)), patches.random_keys)


def whole_decoder_loss(
    evaluator: Evaluator, args: argparse.Namespace, slides: list[TrainingSlide], epoch: int
) -> dict[str, Tensor]:
    """Of one batch. Which patches are kept depends on the scorer as it is at this step, so it reads them itself."""
    model = evaluator.model
    world = evaluator.world
    assert isinstance(model, WholeSGMT)

    def keep(chunks: Iterator[Patches]) -> Patches:
        return model.score_slide(map(mix_features, chunks) if model.training else chunks, args.train_patches).kept

    batch = evaluator.stream_batch(slides, keep, epoch)
    labels = [slide.label for slide, _ in batch if slide.label]
    captions = Vocab(**evaluator.checkpoint.vocabulary).pack([[slide.row.text] for slide, _ in batch])
    rows = world.send(torch.tensor(captions))
    diagnoses = world.send(torch.tensor([label.diagnosis for label in labels]))
    terms = world.send(torch.tensor([label.terms for label in labels], dtype=torch.float32))

    done = epoch / args.epochs if model.training else 1.0
    caption_loss, scorer_loss = model([kept for _, kept in batch], args.train_patches, rows, diagnoses, terms, done)
    return {
        "loss": caption_loss + args.beta * scorer_loss,
        "loss_per_token": caption_loss / mean_length(rows),
        "scorer_loss": scorer_loss,
    }


class _Summary(NamedTuple):
    """What is kept of a slide's survey."""

    regions: Tensor  # [diagnoses]: the `region_odds`, against its true diagnosis
    scorer_logits: Tensor
    mean: Tensor
    patches: int


def finish_scorer(
    evaluator: Evaluator, train: Sequence[TrainingSlide], val: Sequence[TrainingSlide], fit_probe: bool
) -> None:
    """What the model learns after training, from the slides whose diagnosis is known."""
    model = evaluator.model
    assert isinstance(model, WholeSGMT)
    known = [slide for slide in [*train, *val] if evaluator.truth(slide) >= 0]
    truth = {slide.bag.id: evaluator.truth(slide) for slide in known}

    def summarise(bag: Bag) -> _Summary:
        scored = survey(evaluator.checkpoint, bag, evaluator.world).scored
        logits = scored.logits[:, : model.config.diagnoses]
        regions = region_odds(rival_odds(patch_odds(logits).cpu(), truth[bag.id]))
        scorer_logits = model.slide_logits(scored.logits)[: model.config.diagnoses]
        return _Summary(regions, scorer_logits.cpu(), scored.mean.cpu(), len(logits))

    surveyed = evaluator.one_by_one(summarise, known)
    if not surveyed:
        return
    diagnoses = torch.tensor([evaluator.truth(slide) for slide, _ in surveyed])

    # How strong a region of each other diagnosis is usual in a slide of each.
    regions = torch.stack([one.regions for _, one in surveyed])
    for diagnosis in diagnoses.unique().tolist():
        model.region_limits[diagnosis] = usual_limits(regions[diagnoses == diagnosis])

    # The probe learns from the training slides, and the others decide how much say it has.
    val_ids = {slide.row.id for slide in val}
    in_val = torch.tensor([slide.row.id in val_ids for slide, _ in surveyed])
    if fit_probe and model.probe is not None and in_val.any() and not in_val.all():
        means = torch.stack([one.mean for _, one in surveyed])
        model.probe.fit(means[~in_val], diagnoses[~in_val])

        scorer_logits = torch.stack([one.scorer_logits for _, one in surveyed])[in_val]
        probe_logits = model.probe(means[in_val].to(model.centre.device)).cpu()
        small = median(one.patches for _, one in surveyed) <= SMALL_BAG
        model.probe.share.fill_(probe_share(scorer_logits, probe_logits, diagnoses[in_val], small))


def probe_share(scorer_logits: Tensor, probe_logits: Tensor, diagnoses: Tensor, small: bool = False) -> float:
    """From validation slides: one of the shares whose loss is within a standard error of the best one's.

    A few dozen slides easily favour either by chance. The least share is taken, as only the scorer can see a focus.
    But `small` bags have none to hide, and there the share nearest to half is: two opinions beat one.
    """
    losses = {}
    for share in PROBE_SHARES:
        logits = scorer_logits.lerp(probe_logits, share)
        losses[share] = diagnosis_losses(logits / fit_temperature(logits, diagnoses), diagnoses)
    best = min(losses.values(), key=lambda by_slide: float(by_slide.mean()))

    def is_near_the_best(share: float) -> bool:
        excess = losses[share] - best
        return bool(excess.mean() <= excess.std(correction=0) / math.sqrt(len(excess)))

    preferred = 0.5 if small else 0.0
    return min(filter(is_near_the_best, PROBE_SHARES), key=lambda share: abs(share - preferred), default=0.0)
