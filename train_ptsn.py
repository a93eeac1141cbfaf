"""Train PTSN, the photo captioner: prototypes, then cross-entropy, then self-critical training.

python train_ptsn.py                                       the demo, on drawn scenes
python train_ptsn.py --data flickr8k/ --preset fast        a frozen Swin-T, for a laptop
torchrun --nproc-per-node 4 train_ptsn.py --data coco/     the paper's recipe
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.demo import draw_scenes, drawn
from data.images import open_image, read_photo
from data.photos import Photo, read_photo_set
from data.split import split_hash
from data.vocab import END, Vocab
from engine.cache import FeatureCache
from engine.console import notice, say
from engine.devices import World, run_in_world
from engine.files import content_digest, digest
from engine.fit import Stage, fit, warm_cosine
from engine.flags import COUNT, REAL, SHARE, WHOLE, TrainingParser
from engine.report import Case, publish
from engine.run import Run, open_run
from metrics.baselines import format_scoreboard, habits
from metrics.cider import cider
from metrics.reward import Reward
from metrics.summary import item_scores, summary
from metrics.tokenizer import tokenize
from nets.checkpoint import Checkpoint, load_checkpoint
from nets.ensemble import Ensemble
from nets.packed import pack_linears
from nets.pixels import augment
from nets.prototypes import build_tree, concept_words
from nets.ptsn import BACKBONES, PTSN, PTSNConfig
from nets.swin import Swin
from nets.vit import ViT
from nets.weights import load_strict, read_weights
from nets.wordvectors import word_vectors

PRETRAINED = {
    "swin-t": "microsoft/swin-tiny-patch4-window7-224",
    "swin-s": "microsoft/swin-small-patch4-window7-224",
    "swin-b": "microsoft/swin-base-patch4-window7-224-in22k",
    "swin-l": "microsoft/swin-large-patch4-window7-224-in22k",
    "swin-b-384": "microsoft/swin-base-patch4-window12-384-in22k",
    "swin-l-384": "microsoft/swin-large-patch4-window12-384-in22k",
    "vit-b": "google/vit-base-patch16-224",
    "tiny": "random",
}
Reader = Callable[[Sequence[Photo], int | None], Tensor]  # photos, and the epoch when training -> the model's input


def block_counts(text: str) -> str:
    if text != "none":
        for count in text.split("-"):
            COUNT(count)
    return text


def flags() -> TrainingParser:
    parser = TrainingParser(
        "ptsn", __doc__, "Karpathy's or COCO's JSON, Flickr's token file or an image,caption table, or their folder"
    )
    fixed, goal, free = (partial(parser.flag, part) for part in ("fixed", "goal", "free"))
    fixed("--backbone", BACKBONES, ("swin-b", "swin-t", "tiny"), "gives the grid features")
    fixed("--weights", str, None, "the backbone's: a Hugging Face name, a file, or random [the published ones]")
    fixed("--frozen", bool, (False, True, False), "do not train the backbone, and cache its features")
    fixed("--init", Path, None, "start from this model.pt, and take its architecture and vocabulary")
    fixed("--width", COUNT, (512, 192, 64), "of the aggregation blocks and the decoder")
    fixed("--heads", COUNT, (8, 4, 4), "attention heads")
    fixed("--hidden", COUNT, (2048, 384, 128), "feed-forward width")
    fixed("--layers", COUNT, (3, 2, 1), "decoder layers")
    fixed("--dropout", SHARE, (0.1, 0.1, 0.0), "outside the backbone")
    fixed("--drop-path", SHARE, (0.5, 0.0, 0.0), "in the backbone; the paper has 0.1 for Swin-L")
    fixed("--min-count", COUNT, (5, 5, 1), "rarer words are never generated")
    fixed("--prototypes", block_counts, ("800-800-2000", "100-100-250", "2-4"), "each block's count, in order, or none")
    fixed("--clustering", ("kmeans", "gmm"), "kmeans", "builds the tree")
    fixed(
        "--word-vectors",
        str,
        ("clip", "bert", "cooccurrence"),
        "clip[:SOURCE], bert[:SOURCE], glove:FILE or cooccurrence",
    )
    fixed("--concepts", ("tagger", "all"), ("tagger", "tagger", "all"), "nouns, adjectives and verbs, or every word")
    fixed("--augment", bool, (True, False, False), "random crops, flips, RandAugment and erasing")
    fixed("--one-caption", bool, False, "a backbone pass for each caption, as in the paper; use with --batch 50")
    fixed("--reward-end", bool, True, "the reward counts the end token; the paper's does not")
    goal("--epochs", WHOLE, (20, 7, 22), "of cross-entropy")
    goal("--scst-epochs", WHOLE, (30, 3, 1), "of self-critical training, at most")
    goal("--beam", COUNT, 5, "beam width, and samples a photo in self-critical training")
    goal("--word-bonus", REAL, (0.0, 0.8, 0.0), "added to a caption's log-probability for each word, in decoding")
    free("--batch", COUNT, (10, 16, 16), "photos a rank in cross-entropy, each with all its captions")
    free("--scst-batch", COUNT, (10, 16, 16), "photos a rank in self-critical training")
    free("--lr", REAL, (4e-4, 1e-3, 2e-3), "peak rate in cross-entropy")
    free("--scst-lr", REAL, (2e-5, 1e-4, 5e-5), "rate in self-critical training")
    free("--backbone-lr", REAL, (0.1, 0.1, 2.0), "the backbone's rate, as a share of those")
    free("--schedule", ("paper", "cosine"), ("paper", "cosine", "cosine"), "paper is equation 7, then a fixed rate")
    free("--weight-decay", REAL, (0.0, 0.1, 0.0), "AdamW's")
    free("--smoothing", SHARE, (0.0, 0.1, 0.0), "label smoothing")
    free("--patience", WHOLE, 5, "self-critical epochs without gain before it stops; 0 never stops")
    free("--checkpointing", bool, False, "recompute the backbone's activations, to save memory")
    free("--images", Path, None, "the photos' folder, if it is not beside the captions")
    return parser


def equation_7(done: float) -> float:
    epoch = int(done) + 1
    return epoch / 4 if epoch <= 3 else 1.0 if epoch <= 10 else 0.2 if epoch <= 12 else 0.04


def readable(photos: Sequence[Photo], world: World) -> list[Photo]:
    """Those that decode. One bad file should be named now, not stop the run in a day."""

    def check(photo: Photo) -> bool:
        try:
            return bool(open_image(photo.path, at_least=1))
        except (ValueError, OSError) as error:
            say(f"left out {error}")
            return False

    good = world.share(lambda mine: world.ahead(check, mine), photos)
    return [photo for photo, ok in zip(photos, good, strict=True) if ok]


def new_model(args: argparse.Namespace, captions: list[str], run: Run) -> tuple[PTSN, Vocab]:
    """Vocabulary, word vectors, the prototype tree (Algorithm 1) and the backbone's weights."""
    source = args.weights or PRETRAINED.get(args.backbone)
    if source is None:
        raise ValueError(f"no weights are published for --backbone {args.backbone}; give --weights FILE or random")
    if source != "random" and args.backbone == "tiny":
        raise ValueError("--backbone tiny trains from scratch; drop --weights, or start from a run with --init")
    weights = None if source == "random" else read_weights(source)
    vocab, sentences = Vocab.build(captions, written=False, min_count=args.min_count), [c.split() for c in captions]
    words = vocab.words[END + 1 :]
    vectors = word_vectors(args.word_vectors, words, sentences, args.width, notice)
    levels = []
    if args.prototypes != "none":
        concepts = concept_words(words, sentences) if args.concepts == "tagger" else list(range(len(words)))
        counts = [int(count) for count in args.prototypes.split("-")]
        tree = build_tree(vectors[concepts].to(run.world.device), counts, args.clustering, args.seed, notice)
        run.write("prototypes.txt", tree.outline([words[i] for i in concepts]))
        levels = tree.blocks
    sizes = {item.name: getattr(args, item.name) for item in fields(PTSNConfig) if hasattr(args, item.name)}
    sizes |= {"prototypes": tuple(map(len, levels)), "length": max(map(len, sentences)) + 1}
    torch.manual_seed(args.seed)
    model = PTSN(PTSNConfig(len(vocab), **sizes))
    model.set_word_vectors(vectors)
    model.set_prototypes(levels)
    if weights is not None and isinstance(model.backbone, Swin | ViT):
        load_strict(model.backbone, model.backbone.rename(weights), source)
    return model, vocab


def photo_reader(model: PTSN, crop: str, photos: Sequence[Photo], args: argparse.Namespace, world: World) -> Reader:
    """Pixels from the files or, for a frozen backbone, features from the cache."""
    number = {photo.path: i for i, photo in enumerate(photos)}

    def pixels(batch: Sequence[Photo], epoch: int | None) -> Tensor:
        if epoch is None or not args.augment:
            return torch.from_numpy(np.stack([read_photo(photo.path, model.size, crop) for photo in batch]))
        seeds = ([args.seed, epoch, number[photo.path], int(digest(photo.captions), 16)] for photo in batch)
        pairs = zip(batch, map(np.random.default_rng, seeds), strict=True)
        return torch.from_numpy(np.stack([read_photo(photo.path, model.size, "random", rng) for photo, rng in pairs]))

    if not model.config.frozen:
        return pixels
    cache = FeatureCache(args.cache, model.backbone, [str(photo.path) for photo in photos], (model.size, crop))
    quick = copy.deepcopy(model).eval()
    if world.plain_cpu:
        pack_linears(quick)
    cache.build(
        len(photos),
        lambda rows: pixels([photos[i] for i in rows], None),
        lambda x: quick.features(world.send(x)),
        world,
    )
    return lambda batch, _: torch.from_numpy(cache.read(number[photo.path] for photo in batch))


def describe(
    model: PTSN, vocab: Vocab, read: Reader, photos: Sequence[Photo], beam: int, world: World, bonus: float = 0.0
) -> list[str]:
    def work(mine: Sequence[Photo]) -> Iterator[str]:
        with world.autocast():
            ensemble = Ensemble([model], beam, bonus)
            for inputs in world.ahead(lambda i: read(mine[i : i + 50], None), range(0, len(mine), 50)):
                yield from map(vocab.decode, ensemble([world.send(inputs)])[0].tolist())

    return world.share(work, photos)


def stages(
    model: PTSN,
    vocab: Vocab,
    read: Reader,
    train: list[Photo],
    val: list[Photo],
    args: argparse.Namespace,
    world: World,
) -> Iterator[Stage]:
    """Cross-entropy, then self-critical training. The photos' captions are metric tokens."""
    shown: Callable[[Tensor], Tensor] = augment if args.augment and not model.config.frozen else lambda inputs: inputs

    def validate() -> dict[str, float]:
        if not val:
            return {}
        captions = describe(model, vocab, read, val, args.beam, world, args.word_bonus)
        score = cider([tokenize(caption) for caption in captions], [photo.captions for photo in val]).mean()
        return {"CIDEr_D": float(score), "hanging_endings": habits(captions, [])["hanging_endings"]}

    def groups(rate: float) -> list[dict[str, Any]]:
        backbone = [p for p in model.backbone.parameters() if p.requires_grad]
        rest = [p for name, p in model.named_parameters() if not name.startswith("backbone.")]
        shared = {"betas": (0.9, 0.98), "weight_decay": args.weight_decay}
        return [{"params": rest, "lr": rate} | shared, {"params": backbone, "lr": rate * args.backbone_lr} | shared]

    items = [replace(p, captions=(text,)) for p in train for text in p.captions] if args.one_caption else train

    def load_captions(chosen: list[int], epoch: int) -> tuple[Tensor, Tensor]:
        batch = [items[i] for i in chosen]
        return read(batch, epoch), torch.tensor(vocab.pack([photo.captions for photo in batch]))

    first = Stage(
        name="cross-entropy",
        unit="captions" if args.one_caption else "photos",
        items=len(items),
        load=load_captions,
        loss=lambda inputs, rows: {"loss": model.cross_entropy(shown(inputs), rows, args.smoothing)},
        validate=validate,
        groups=groups(args.lr),
        schedule=equation_7 if args.schedule == "paper" else partial(warm_cosine, epochs=args.epochs),
        epochs=args.epochs,
        validate_first=bool(args.init) or not args.epochs,
        **{name: getattr(args, name) for name in ("batch", "accumulate", "clip", "seed", "save_every")},
    )
    yield first
    if not args.scst_epochs:
        return
    rare: dict[str, int] = {}
    reward = Reward(
        [[vocab.encode(text, rare) for text in p.captions] for p in train], END if args.reward_end else None
    )

    def self_critical(inputs: Tensor, chosen: list[int]) -> dict[str, Tensor]:
        loss, mean = model.self_critical(
            shown(inputs), lambda t: torch.from_numpy(reward(chosen, t.numpy())), args.beam
        )
        return {"loss": loss, "reward": mean}

    yield replace(
        first,
        name="self-critical",
        unit="photos",
        items=len(train),
        load=lambda chosen, epoch: (read([train[i] for i in chosen], args.epochs + epoch), chosen),
        loss=self_critical,
        groups=groups(args.scst_lr),
        schedule=(lambda _: 1.0) if args.schedule == "paper" else partial(warm_cosine, epochs=args.scst_epochs),
        epochs=args.scst_epochs,
        batch=args.scst_batch,
        patience=args.patience,
        validate_first=True,
        file="resume-scst.pt",
    )


def report(
    run: Run, about: dict[str, Any], photos: list[Photo], systems: dict[str, list[str]], log: list[dict[str, Any]]
) -> None:
    """The test split's predictions, and their scores beside a baseline that never sees the photo."""
    test = {photo.id: photo for photo in photos if photo.split == "test"}
    captions, references = systems["model"], [list(photo.captions) for photo in test.values()]
    scores = summary(systems, references, [text for p in photos if p.split == "train" for text in p.captions], notice)
    scores["split_hash"] = split_hash({photo.id: photo.split for photo in photos})
    numbers = [photo.id if photo.coco_id is None else photo.coco_id for photo in test.values()]
    cases = list(map(Case, test, numbers, captions, references, item_scores(captions, references)))
    publish(run, about, scores, log, cases, lambda name: open_image(test[name].path))
    if test:
        print(format_scoreboard(scores["systems"]))


def train(parser: TrainingParser, args: argparse.Namespace, world: World) -> None:
    data = args.data or drawn(Path("datasets/demo-scenes"), draw_scenes, notice)
    photos = read_photo_set(data, args.seed, notice, args.images)
    fingerprint = digest([content_digest([str(p.path) for p in photos]), [(p.captions, p.split) for p in photos]])
    with open_run(args.out, parser.settings(args, fingerprint), world) as run:
        if run.finished:
            return
        photos = readable(photos, world)
        run.write_csv("split.csv", [("id", "split"), *((photo.id, photo.split) for photo in photos)])
        tokenised = [replace(p, captions=tuple(map(tokenize, p.captions))) for p in photos]
        training, val, test = ([p for p in tokenised if p.split == part] for part in ("train", "val", "test"))
        if not training:
            raise ValueError(f"{data}: no training photo can be read; mend the files named above")
        notice(f"{len(training)} photos to train on, {len(val)} to validate, {len(test)} to test; on {world}")

        if args.init:
            start = load_checkpoint(args.init)
            if not isinstance(start.model, PTSN):
                raise ValueError(f"{args.init} is an SGMT model; --init takes a PTSN run's model.pt")
            model, vocab, crop = start.model, Vocab(**start.vocabulary), start.preprocessing["crop"]
        else:
            model, vocab = new_model(args, [text for photo in training for text in photo.captions], run)
            crop = "centre" if args.augment else "whole"
        model.to(world.device).set_checkpointing(args.checkpointing)
        if args.compile:
            model.backbone.compile()
        read = photo_reader(model, crop, photos, args, world)

        about = {"data": data.resolve().name, "items": f"{len(training):,} photos", "demo": args.demo}
        decoding = {"beam": args.beam, "word_bonus": args.word_bonus}
        checkpoint = Checkpoint(model, vocab.to_dict(), {"size": model.size, "crop": crop}, decoding, about)
        log: list[dict[str, Any]] = []
        for stage in stages(model, vocab, read, training, val, args, world):
            if log:
                run.save("model-xe.pt", checkpoint.to_dict())
            log = fit(model, stage, run, log)
        run.save("model.pt", checkpoint.to_dict())

        caption_test = partial(describe, model, vocab, read, test, args.beam, world, args.word_bonus)
        systems = {"model": caption_test()}
        if args.scst_epochs and (before := run.load("model-xe.pt")):
            model.load_state_dict(before["weights"])
            systems["before self-critical training"] = caption_test()
        if world.rank == 0:
            report(run, about, photos, systems, log)


def main(argv: list[str] | None = None) -> int:
    parser = flags()
    args = parser.parse(argv)
    if args.scst_epochs and args.beam < 2:
        parser.error("self-critical training compares beams, so it needs --beam 2 or more, or --scst-epochs 0")
    advice = "Lower --batch and --scst-batch and raise --accumulate, or add --checkpointing."
    return run_in_world(partial(train, parser, args), args.device, args.precision, advice)


if __name__ == "__main__":
    sys.exit(main())
