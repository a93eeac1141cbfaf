"""The parts from which train_ptsn.py builds a new run: its split, captions, prototypes and starting weights."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.errors import InputError
from plaincap.data.patients import SharedWords, enough_patients
from plaincap.data.tables.cells import examples
from plaincap.data.tables.photos import Photo
from plaincap.data.tables.table import Row
from plaincap.data.vocab import PAD, Vocab
from plaincap.nets.backbones import BACKBONES
from plaincap.nets.encoders import FOUNDATION
from plaincap.nets.prototypes import build_tree, concept_words
from plaincap.nets.ptsn import PTSN

from ..console import notice
from ..devices import World
from .photo_data import Reader, readable
from .run_folder import Run, Texts
from .slide_setup import note_privacy

UNCROPPED_SIZE = 384  # the authors test Swin-L, at this size, on whole pictures

# For `fit_new_words`
PHOTOS = 16  # are encoded at once
STEPS = 100
TOKENS = 2048  # in a step
RATE = 0.01


def split_and_texts(photos: list[Photo], args: argparse.Namespace, run: Run) -> tuple[dict[str, str], Texts]:
    """Each id's part of the split, and the captions to learn where they are not the table's."""
    # Leave out the photos that cannot be read. In the test part they stay, and count as wrong.
    decodable = {photo.id for photo in readable(photos, run)}
    earlier = run.earlier_split(photo.id for photo in photos)
    split = earlier or {photo.id: photo.split for photo in photos if photo.id in decodable or photo.split == "test"}

    training = [photo for photo in photos if split.get(photo.id) == "train"]
    if not training:
        raise InputError(f"{args.data}: no training photo can be read; mend the files named above")
    return split, Texts() if earlier else private_captions(training, args.min_patients)


def preprocessing_for(model: PTSN, args: argparse.Namespace, run: Run) -> dict[str, Any]:
    """A model that trains on crops is tested on one, unless it is a large one. Any other sees the photo squeezed."""
    begun_in_format_1 = run.has("resume.pt")
    cropped = args.augment and (model.size < UNCROPPED_SIZE or begun_in_format_1)
    return {"size": model.size, "crop": "centre" if cropped else "whole"}


def private_captions(training: Sequence[Photo], least: int | None) -> Texts:
    """Patients' photos are taught only the sentences whose words `least` patients share."""
    if not any(photo.patient for photo in training):
        return Texts()
    rows = [Row(one.id, " ".join(one.captions), patient=one.patient, patient_key=one.patient_key) for one in training]
    shared = SharedWords(rows, least or enough_patients(rows))

    changed = {}
    for photo in training:
        kept = tuple(filter(None, (shared.sentences_of(caption) for caption in photo.captions)))
        if kept != photo.captions:
            changed[photo.id] = "\n".join(kept)
    note_privacy(len(changed), shared.least)

    empty = [name for name, text in changed.items() if not text]
    if len(empty) == len(training):
        raise InputError("nothing is left of the training captions; if they name no patient, give --min-patients 1")
    if empty:
        notice(f"nothing is left of {len(empty):,} photos' captions, and they are left out: {examples(empty)}")
    return Texts(changed)


def with_texts(photos: Sequence[Photo], texts: Texts) -> list[Photo]:
    """The photos with the captions that a run learns, and without those that have none left."""
    changed = {name: tuple(text.splitlines()) for name, text in texts.changed.items()}
    photos = [replace(photo, captions=changed.get(photo.id, photo.captions)) for photo in photos]
    return [photo for photo in photos if photo.captions]


def weights_source(args: argparse.Namespace) -> str:
    published = "facebook/dinov2-small" if args.backbone == FOUNDATION else BACKBONES[args.backbone].weights
    source = args.weights or published
    if not source:
        raise InputError(f"no weights are published for --backbone {args.backbone}; give --weights FILE or random")
    if source != "random" and args.backbone == "tiny":
        raise InputError("--backbone tiny trains from scratch; drop --weights, or start from a run with --init")
    if source == "random" and args.backbone == FOUNDATION:
        raise InputError(f"--backbone {FOUNDATION} stays frozen, so its weights cannot be random; name a published ViT")
    return source


def build_prototypes(
    args: argparse.Namespace, words: list[str], sentences: list[list[str]], vectors: Tensor, run: Run
) -> list[Tensor]:
    """Algorithm 1: cluster the concept words' vectors into a tree, whose levels are the prototypes of each block."""
    if args.prototypes == "none":
        return []
    concepts = concept_words(words, sentences) if args.concepts == "tagger" else list(range(len(words)))
    if not concepts:
        raise InputError("the captions hold no concept words to build prototypes from; pass --concepts all")
    counts = [int(count) for count in args.prototypes.split("-")]
    concept_vectors = vectors[concepts].to(run.world.device)

    if args.clustering == "random":
        return turned_at_random(build_tree(concept_vectors, counts, "kmeans", args.seed, notice).blocks, args.seed)
    tree = build_tree(concept_vectors, counts, args.clustering, args.seed, notice)
    run.write("prototypes.txt", tree.outline([words[i] for i in concepts]))
    return tree.blocks


def turned_at_random(levels: Sequence[Tensor], seed: int) -> list[Tensor]:
    """A control for the tree: each prototype keeps its length, and gets a direction that means nothing."""
    generator = torch.Generator().manual_seed(seed)
    by_count = {}  # blocks with equally many prototypes share them, as in the tree
    for level in levels:
        directions = F.normalize(torch.randn(level.shape, generator=generator), dim=1)
        by_count[len(level)] = directions * level.norm(dim=1, keepdim=True).cpu()
    return [by_count[len(level)] for level in levels]


def fit_new_words(model: PTSN, count: int, vocab: Vocab, read: Reader, photos: Sequence[Photo], world: World) -> None:
    """Teach the model when to write the last `count` words of its vocabulary. The captions must be tokenised.

    The words that --init adds begin unlikely, and a small set has too few updates to raise them before the model has
    learnt it by heart. So their rows of the output layer are fitted first, with all else held still.
    """
    head = model.decoder.head.weight.detach()
    known = len(head) - count
    fitted = world.from_first(lambda: _fit_rows(head.cpu(), known, *_states(model, vocab, read, photos, world)))
    head[known:] = fitted.to(head.device)


@torch.no_grad()
def _states(model: PTSN, vocab: Vocab, read: Reader, photos: Sequence[Photo], world: World) -> tuple[Tensor, Tensor]:
    """The output layer's input before each token of the captions, [N, D], and those tokens, [N]."""
    model.eval()
    states = []
    targets = []
    for start in range(0, len(photos), PHOTOS):
        batch = photos[start : start + PHOTOS]
        rows = torch.tensor(vocab.pack([photo.captions for photo in batch]))
        with world.autocast():
            memory = model.encode(world.send(read(batch, None)))
            hidden = model.decoder.hidden_states(world.send(rows[:, :-1]), memory)
        present = rows[:, 1:] != PAD
        states.append(hidden.float().cpu()[present])
        targets.append(rows[:, 1:][present])
    return torch.cat(states), torch.cat(targets)


def _fit_rows(head: Tensor, known: int, states: Tensor, targets: Tensor) -> Tensor:
    """The rows of `head` after the first `known`, fitted by cross-entropy."""
    # The known words' logits never change, so together they are one class, number 0.
    known_logit = torch.cat([(part @ head[:known].T).logsumexp(1, keepdim=True) for part in states.split(TOKENS)])
    classes = (targets - known + 1).clamp(min=0)

    rows = head[known:].clone().requires_grad_()
    optimizer = torch.optim.Adam([rows], lr=RATE)
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        chosen = torch.randperm(len(states), generator=generator)[:TOKENS]
        logits = torch.cat([known_logit[chosen], states[chosen] @ rows.T], dim=1)
        optimizer.zero_grad()
        F.cross_entropy(logits, classes[chosen]).backward()
        optimizer.step()
    return rows.detach()
