"""What a new PTSN run decides once, and keeps for life: its split, vocabulary, prototypes and starting weights."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from plaincap.data.cells import examples
from plaincap.data.photos import Photo
from plaincap.data.privacy import SharedWords, enough_patients
from plaincap.data.tables import SlideRow
from plaincap.data.vocab import END, Vocab
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.backbones import BACKBONES, PHOTO_BACKBONES, rename_weights
from plaincap.nets.checkpoint import Checkpoint, read_checkpoint
from plaincap.nets.foundation import FOUNDATION, NamedEncoder
from plaincap.nets.prototypes import build_tree, concept_words
from plaincap.nets.ptsn import PTSN, PTSNConfig
from plaincap.nets.weights import load_strict, read_weights
from plaincap.nets.wordvectors import word_vectors

from .console import notice
from .initial import adapted
from .photo_set import readable
from .run import Run
from .run_setup import Setup, earlier_split, save_setup
from .texts import Texts, note_privacy

PRETRAINED = {name: BACKBONES[name].weights for name in PHOTO_BACKBONES if BACKBONES[name].weights}
PRETRAINED[FOUNDATION] = "facebook/dinov2-small"
UNCROPPED_SIZE = 384  # the authors test Swin-L, at this size, on whole pictures


def new_setup(photos: list[Photo], args: argparse.Namespace, run: Run) -> Setup:
    # Leave out the photos that cannot be read. In the test part they stay, and count as wrong.
    decodable = {photo.id for photo in readable(photos, run.world, run.faults.note)}
    split = earlier_split(run, [photo.id for photo in photos])
    begun_in_format_1 = split is not None
    if split is None:
        split = {photo.id: photo.split for photo in photos if photo.id in decodable or photo.split == "test"}
    training = [photo for photo in photos if split.get(photo.id) == "train"]
    if not training:
        raise ValueError(f"{args.data}: no training photo can be read; mend the files named above")

    texts = Texts() if begun_in_format_1 else _private_captions(training, args.min_patients)
    captions = [tokenize(text) for photo in with_texts(training, texts) for text in photo.captions]
    if args.init:
        checkpoint = adapted(args, run, captions, min_count=args.min_count)
        new_words = len(checkpoint.vocabulary["words"]) - read_checkpoint(args.init)["config"]["words"]
    else:
        new_words = 0
        model, vocab = new_model(args, captions, run)

        # A model that trains on crops is tested on one, unless it is a large one. Any other sees the photo squeezed.
        cropped = args.augment and (model.size < UNCROPPED_SIZE or begun_in_format_1)
        preprocessing = {"size": model.size, "crop": "centre" if cropped else "whole"}
        checkpoint = Checkpoint(model, vocab.to_dict(), preprocessing, decoding={}, about={})

    setup = Setup(checkpoint, split, texts=texts, new_words=new_words)
    save_setup(run, setup)
    return setup


def _private_captions(training: Sequence[Photo], least: int | None) -> Texts:
    """Patients' photos are taught only the sentences whose words `least` patients share."""
    if not any(photo.patient for photo in training):
        return Texts()
    rows = [
        SlideRow(one.id, " ".join(one.captions), patient=one.patient, patient_key=one.patient_key) for one in training
    ]
    shared = SharedWords(rows, least or enough_patients(rows))

    changed = {}
    for photo in training:
        kept = tuple(filter(None, (shared.sentences_of(caption) for caption in photo.captions)))
        if kept != photo.captions:
            changed[photo.id] = "\n".join(kept)
    note_privacy(len(changed), shared.least)

    empty = [name for name, text in changed.items() if not text]
    if len(empty) == len(training):
        raise ValueError("nothing is left of the training captions; if they name no patient, give --min-patients 1")
    if empty:
        notice(f"nothing is left of {len(empty):,} photos' captions, and they are left out: {examples(empty)}")
    return Texts(changed)


def with_texts(photos: Sequence[Photo], texts: Texts) -> list[Photo]:
    """The photos with the captions that a run learns, and without those that have none left."""
    changed = {name: tuple(text.splitlines()) for name, text in texts.changed.items()}
    photos = [replace(photo, captions=changed.get(photo.id, photo.captions)) for photo in photos]
    return [photo for photo in photos if photo.captions]


def new_model(args: argparse.Namespace, captions: list[str], run: Run) -> tuple[PTSN, Vocab]:
    """From the tokenised training captions."""
    # The backbone's weights come first, so that a wrong name fails before any long work.
    source = _weights_source(args)
    encoder = NamedEncoder.find(source) if args.backbone == FOUNDATION else None
    weights = None if encoder or source == "random" else read_weights(source)

    # The vocabulary, a vector for each of its words, and the prototypes.
    vocab = Vocab.build(captions, written=False, min_count=args.min_count)
    words = vocab.words[END + 1 :]
    sentences = [caption.split() for caption in captions]
    vectors = word_vectors(args.word_vectors, words, sentences, args.width, notice)
    levels = _prototypes(args, words, sentences, vectors, run)

    config = PTSNConfig(
        words=len(vocab),
        backbone=args.backbone,
        frozen=args.frozen,
        width=args.width,
        heads=args.heads,
        hidden=args.hidden,
        layers=args.layers,
        dropout=args.dropout,
        drop_path=args.drop_path,
        prototypes=tuple(len(level) for level in levels),
        length=max(len(sentence) for sentence in sentences) + 1,  # with the end token
        encoder=vars(encoder) if encoder else None,
    )
    torch.manual_seed(args.seed)
    model = PTSN(config)
    model.set_word_vectors(vectors)
    model.set_prototypes(levels)
    if encoder:
        model.load_encoder()
    if weights is not None:
        load_strict(model.backbone, rename_weights(args.backbone, weights), source)
    return model, vocab


def _weights_source(args: argparse.Namespace) -> str:
    source = args.weights or PRETRAINED.get(args.backbone)
    if source is None:
        raise ValueError(f"no weights are published for --backbone {args.backbone}; give --weights FILE or random")
    if source != "random" and args.backbone == "tiny":
        raise ValueError("--backbone tiny trains from scratch; drop --weights, or start from a run with --init")
    if source == "random" and args.backbone == FOUNDATION:
        raise ValueError(f"--backbone {FOUNDATION} stays frozen, so its weights cannot be random; name a published ViT")
    return source


def _prototypes(
    args: argparse.Namespace, words: list[str], sentences: list[list[str]], vectors: Tensor, run: Run
) -> list[Tensor]:
    """Algorithm 1: cluster the concept words' vectors into a tree, whose levels are the prototypes of each block."""
    if args.prototypes == "none":
        return []
    concepts = concept_words(words, sentences) if args.concepts == "tagger" else list(range(len(words)))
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
