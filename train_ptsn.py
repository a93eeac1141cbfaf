"""Train PTSN, the photo captioner: prototypes, then cross-entropy, then self-critical training.

python train_ptsn.py                                       the demo, on drawn scenes
python train_ptsn.py --data flickr8k/ --preset fast        a frozen Swin-T, for a laptop
python train_ptsn.py --data my-photos/ --init starter      from the model that ships: best for a small set
python train_ptsn.py --data big/ --data small/ --repeat 1,3     several sets, with the smaller weighed up
torchrun --nproc-per-node 4 train_ptsn.py --data coco/     the paper's recipe
"""

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from plaincap.data.demo import SCENES_FOLDER, draw_scenes, drawn
from plaincap.data.errors import InputError
from plaincap.data.tables.cells import quiet
from plaincap.data.tables.photos import Photo, by_data_set, read_photo_set, read_photo_sets
from plaincap.data.vocab import END, Vocab
from plaincap.engine.console import notice
from plaincap.engine.devices import World, run_in_world
from plaincap.engine.flags import COUNT, PRESETS, REAL, SHARE, WHOLE, TrainingParser, number, split_seed
from plaincap.engine.migrate import read_older_photo_set
from plaincap.engine.pages.report import LogRow
from plaincap.engine.train.augment import augment
from plaincap.engine.train.final_scores import report_photos
from plaincap.engine.train.fine_tune import adapted, follow_init
from plaincap.engine.train.loop import Stage, constant, fit, warm_cosine
from plaincap.engine.train.photo_data import Reader, held_out_loss, photo_reader, readable, tokenised
from plaincap.engine.train.photo_evaluate import calibrate, describe
from plaincap.engine.train.photo_setup import (
    build_prototypes,
    fit_new_words,
    preprocessing_for,
    split_and_texts,
    weights_source,
    with_texts,
)
from plaincap.engine.train.run_folder import (
    Fingerprint,
    Run,
    Setup,
    earlier_record,
    is_older_run,
    load_setup,
    open_run,
    refuse_users_files,
    save_setup,
)
from plaincap.metrics.baselines import habits
from plaincap.metrics.cider import cider
from plaincap.metrics.reward import Reward
from plaincap.metrics.tokenizer import tokenize
from plaincap.nets.backbones import PHOTO_BACKBONES, rename_weights
from plaincap.nets.checkpoint import Checkpoint, read_checkpoint
from plaincap.nets.encoders import FOUNDATION, NamedEncoder
from plaincap.nets.ptsn import PTSN, PTSNConfig, caption_lengths
from plaincap.nets.weights import load_strict, read_weights
from plaincap.nets.word_vectors import word_vectors

PAPER_GPUS = 4  # the paper's rates are for this many, each with
PAPER_PHOTOS = 10  # this many photos in a step,
PAPER_CAPTIONS = 50  # or with --one-caption this many captions
SMALL_SET = 1000  # training photos
ENOUGH_UPDATES = 400  # for a new decoder to stop repeating its input word, and to write sentences
CAUTION = 1.5  # validation photos that are called uncertain for each one whose caption is wrong


def flags() -> TrainingParser:
    """Each flag has one default, or one for each preset: (paper, fast, demo, starter)."""
    data_help = (
        "Karpathy's or COCO's JSON, Flickr's tokens, an image,caption table, or a folder of captioned photos; "
        "repeat it to train on several sets"
    )
    parser = TrainingParser("ptsn", __doc__, data_help, presets=(*PRESETS, "starter"))

    fixed = partial(parser.flag, "fixed")
    fixed(
        "--backbone",
        (*PHOTO_BACKBONES, FOUNDATION),
        ("swin-b", "swin-t", "tiny", FOUNDATION),
        "the network that makes a photo a grid; foundation is the frozen ViT that --weights names, or DINOv2-small",
    )
    fixed("--weights", str, None, "the backbone's weights: a Hugging Face name, a file, or random [the published ones]")
    fixed("--frozen", bool, (False, True, False, True), "do not train the backbone; its features are computed once")
    fixed("--views", number(int, 1, 2), (1, 1, 1, 2), "with a frozen backbone, 2 trains on mirror images too")
    fixed("--width", COUNT, (512, 192, 64, 256), "length of the vectors in the aggregation blocks and the decoder")
    fixed("--heads", COUNT, (8, 4, 4, 4), "attention heads in each layer")
    fixed("--hidden", COUNT, (2048, 384, 128, 512), "width of each feed-forward layer")
    fixed("--layers", COUNT, (3, 2, 1, 2), "layers in the decoder")
    fixed("--dropout", SHARE, (0.1, 0.1, 0.0, 0.15), "dropout outside the backbone")
    fixed("--drop-path", SHARE, (0.5, 0.0, 0.0, 0.0), "stochastic depth in the backbone; the paper has 0.1 for Swin-L")
    fixed("--min-count", COUNT, (5, 5, 1, 5), "a word must occur this often in training to be generated")
    fixed(
        "--min-patients", COUNT, None, "given a patient column, a sentence with a word that fewer use is not learnt [5]"
    )
    fixed(
        "--prototypes",
        block_counts,
        ("800-800-2000", "100-100-250", "2-4", "100-250"),
        "how many prototypes each aggregation block has, in order; none for no blocks",
    )
    fixed(
        "--clustering",
        ("kmeans", "gmm", "random"),
        "kmeans",
        "how word vectors are clustered into prototypes; random ones are a control",
    )
    fixed(
        "--word-vectors",
        str,
        ("clip", "bert", "cooccurrence", "bert"),
        "where word vectors come from: clip[:SOURCE], bert[:SOURCE], glove:FILE or cooccurrence",
    )
    fixed(
        "--concepts",
        ("tagger", "all"),
        ("tagger", "tagger", "all", "tagger"),
        "which words are clustered: the nouns, adjectives and verbs, or all",
    )
    fixed("--augment", bool, (True, False, False, False), "random crops, flips, RandAugment and erasing")
    fixed(
        "--repeat",
        counts,
        None,
        "with several --data, how often an epoch takes each set's photos; 0 only validates it [once]",
    )
    fixed("--one-caption", bool, False, "a backbone pass for each caption, as in the paper; use with --batch 50")
    fixed("--reward-end", bool, True, "the reward counts the end token; the paper's does not")

    goal = partial(parser.flag, "goal")
    goal("--epochs", WHOLE, (20, 7, 22, 10), "epochs of cross-entropy; more on a small set")
    goal("--scst-epochs", WHOLE, (30, 3, 1, 6), "the most epochs of self-critical training")
    goal("--beam", COUNT, 5, "captions that the search keeps at each word, and that self-critical training compares")
    goal("--word-bonus", REAL, (0.0, 0.8, 0.0, 0.8), "higher gives longer captions; added to a word's log-probability")

    free = partial(parser.flag, "free")
    free("--batch", COUNT, (10, 16, 16, 16), "photos in a cross-entropy step on each GPU, each with all its captions")
    free("--scst-batch", COUNT, (10, 16, 16, 16), "photos in a self-critical step on each GPU")
    free("--lr", REAL, (4e-4, 1e-3, 2e-3, 1e-3), "peak learning rate in cross-entropy; paper's is for 4 GPUs")
    free("--scst-lr", REAL, (2e-5, 1e-4, 5e-5, 1e-4), "learning rate in self-critical training; likewise")
    free("--backbone-lr", REAL, (0.1, 0.1, 2.0, 0.1), "the backbone's learning rate, as a multiple of those two")
    free(
        "--schedule",
        ("paper", "cosine"),
        ("paper", "cosine", "cosine", "cosine"),
        "how the learning rate changes; paper is its equation 7, then a fixed rate",
    )
    free("--weight-decay", REAL, (0.0, 0.1, 0.0, 0.1), "AdamW's weight decay")
    free("--smoothing", SHARE, (0.0, 0.1, 0.0, 0.1), "label smoothing")
    free("--patience", WHOLE, 5, "self-critical epochs without gain before it stops; 0 never stops")
    free("--checkpointing", bool, False, "recompute the backbone's activations, to save memory")
    free("--images", Path, None, "the photos' folder, if it is not beside the captions")
    return parser


def train(parser: TrainingParser, args: argparse.Namespace, world: World) -> None:
    """The recipe."""
    world.from_first(lambda: refuse_users_files(args.out))
    older_run = world.from_first(lambda: is_older_run(args.out))

    # A model to start from decides the flags for its architecture.
    if args.init:
        args = follow_init(parser, args, world)
    parser.announce(args)
    if args.backbone == FOUNDATION and not args.frozen:
        raise InputError(f"--backbone {FOUNDATION} is never trained, as a model only names it; give --frozen")

    # Read the captions, and find each photo's file.
    sets = args.sets or [drawn(SCENES_FOLDER, draw_scenes, notice)]
    read_photos = partial(
        read_older_photo_set if older_run else read_photo_set, sets[0], images=args.images, columns=args.columns
    )
    if len(sets) > 1:
        read_photos = partial(read_photo_sets, sets, columns=args.columns)
    photos = read_photos(split_seed(args), notice)
    repeats = dict(zip(by_data_set(photos), args.repeat or [1] * len(sets), strict=True))
    # If another seed gives the same split, no seed has a say in it.
    if args.split_seed is not None and photos == read_photos(args.split_seed + 1, quiet):
        parser.set_aside(["split_seed"], "the data gives its own split")
    if not any(photo.patient for photo in photos):
        parser.set_aside(["min_patients"], "the captions have no patient column")
    set_aside_unused(parser, args)
    args = suit_defaults(parser, args, [photo for photo in photos if photo.split == "train"], world)
    fingerprint = Fingerprint.of_photos(photos)

    settings = parser.settings(args, fingerprint.whole)
    with open_run(args.out, settings, world, fingerprint, parser.defaults(args.preset)) as run:
        if run.finished:
            return

        # A new run builds its vocabulary, prototypes and model. A resumed one takes them from its folder.
        setup = load_setup(run) or new_setup(photos, args, run)
        checkpoint = setup.checkpoint
        vocab = Vocab(**checkpoint.vocabulary)
        model = checkpoint.model.to(world.device)
        assert isinstance(model, PTSN)
        model.set_checkpointing(args.checkpointing)
        if args.compile:
            model.backbone.compile()

        # A test photo that still cannot be read gets no caption, and counts as wrong.
        photos = [replace(photo, split=setup.split[photo.id]) for photo in photos if photo.id in setup.split]
        suspect = [photo for photo in photos if photo.split == "test" and photo.id in run.unreadable.known]
        failed = set(suspect) - set(readable(suspect, run))
        usable = with_texts([photo for photo in photos if photo not in failed], setup.texts)

        # The model learns the captions as the metrics see them: in lower case, without punctuation.
        training = tokenised(usable, "train")
        val = tokenised(usable, "val")
        test = tokenised(usable, "test")
        notice(f"{len(training)} photos to train on, {len(val)} to validate, {len(test)} to test; on {world}")
        checkpoint.decoding = {"beam": args.beam, "word_bonus": args.word_bonus}
        names = " and ".join(path.resolve().name for path in sets)
        checkpoint.about = {"data": names, "items": f"{len(training):,} photos", "demo": args.demo}
        checkpoint.about |= {"preset": args.preset, "seed": args.seed}

        # Pixels come from the files or, with a frozen backbone, features from a cache that is built here.
        read = photo_reader(model, checkpoint.preprocessing["crop"], usable, args, world)

        # A small set has too few updates for the words that --init added, so they get a head start.
        if setup.new_words and args.epochs and len(training) < SMALL_SET:
            fit_new_words(model, setup.new_words, vocab, read, training, world)

        # Cross-entropy, then self-critical training. Each stage leaves its best weights in the model.
        log: list[LogRow] = []
        for stage in stages(model, vocab, read, training, val, repeats, args, world):
            if stage.name == "self-critical":
                run.save("model-xe.pt", checkpoint.to_dict())
            log = fit(model, stage, run, log)

        # Set the limits of `ok` on the validation photos.
        calibrate(checkpoint, read, training, val, CAUTION, world)
        run.save("model.pt", checkpoint.to_dict())

        # Score the test photos, with the final weights and with the first stage's.
        def test_captions() -> dict[str, str]:
            captions = describe(model, vocab, read, test, args.beam, world, args.word_bonus)
            return {photo.id: caption for photo, caption in zip(test, captions, strict=True)}

        systems = {"model": test_captions()}
        first_stage = run.load("model-xe.pt") if args.scst_epochs else None
        if first_stage:
            model.load_state_dict(first_stage["weights"])
            systems["before self-critical training"] = test_captions()
        if world.rank == 0:
            report_photos(run, checkpoint.about, photos, systems, log)


def new_setup(photos: list[Photo], args: argparse.Namespace, run: Run) -> Setup:
    """What a new run decides once, and keeps: its split, its captions and its model."""
    split, texts = split_and_texts(photos, args, run)
    training = with_texts([photo for photo in photos if split.get(photo.id) == "train"], texts)
    captions = [tokenize(text) for photo in training for text in photo.captions]

    new_words = 0
    if args.init:
        checkpoint = adapted(args, run, captions, min_count=args.min_count)
        new_words = len(checkpoint.vocabulary["words"]) - read_checkpoint(args.init)["config"]["words"]
    else:
        model, vocab = new_ptsn(args, captions, run)
        checkpoint = Checkpoint(model, vocab.to_dict(), preprocessing_for(model, args, run), decoding={}, about={})

    setup = Setup(checkpoint, split, texts=texts, new_words=new_words)
    save_setup(run, setup)
    return setup


def new_ptsn(args: argparse.Namespace, captions: list[str], run: Run) -> tuple[PTSN, Vocab]:
    """From the tokenised training captions."""
    # The backbone's weights come first, so that a wrong name fails before any long work.
    source = weights_source(args)
    encoder = NamedEncoder.find(source) if args.backbone == FOUNDATION else None
    weights = None if encoder or source == "random" else read_weights(source)

    # The vocabulary, a vector for each of its words, and the prototypes.
    vocab = Vocab.build(captions, written=False, min_count=args.min_count)
    words = vocab.words[END + 1 :]
    sentences = [caption.split() for caption in captions]
    vectors = word_vectors(args.word_vectors, words, sentences, args.width, notice)
    levels = build_prototypes(args, words, sentences, vectors, run)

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


def stages(
    model: PTSN,
    vocab: Vocab,
    read: Reader,
    train: list[Photo],
    val: list[Photo],
    repeats: dict[str, int],
    args: argparse.Namespace,
    world: World,
) -> Iterator[Stage]:
    """Each stage's batches, loss and schedule. The photos' captions must be tokenised."""
    # The numbers of an epoch's photos. With --repeat, a small set's come several times, or a set's never.
    train = [photo for photo in train if repeats[photo.data_set]]
    numbers = [number for number, photo in enumerate(train) for _ in range(repeats[photo.data_set])]

    def augmented(inputs: Tensor) -> Tensor:
        return augment(inputs) if args.augment and not model.config.frozen else inputs

    def validate() -> dict[str, float]:
        # Each data set counts the same, and has its own document frequencies.
        captions = []
        scores = []
        for photos in by_data_set(val).values():
            own = describe(model, vocab, read, photos, args.beam, world, args.word_bonus)
            scores.append(cider([tokenize(caption) for caption in own], [photo.captions for photo in photos]).mean())
            captions += own
        return {"CIDEr_D": fmean(scores), "hanging_endings": habits(captions, [])["hanging_endings"]}

    # Stage 1, cross-entropy (equation 4). An item is a photo with all its captions or, as in the paper, with one.
    items = [train[number] for number in numbers]
    if args.one_caption:
        items = [replace(photo, captions=(text,)) for photo in items for text in photo.captions]

    def load_captions(chosen: list[int], epoch: int) -> tuple[Tensor, Tensor]:
        batch = [items[i] for i in chosen]
        return read(batch, epoch), torch.tensor(vocab.pack([photo.captions for photo in batch]))

    def cross_entropy(inputs: Tensor, captions: Tensor) -> dict[str, Tensor]:
        loss = model(augmented(inputs), captions, args.smoothing)
        return {"loss": loss, "loss_per_token": loss / caption_lengths(captions).mean()}

    def validate_with_loss() -> dict[str, float]:
        return validate() | held_out_loss(model, vocab, read, val, args, world)

    first = Stage(
        name="cross-entropy",
        unit="captions" if args.one_caption else "photos",
        items=len(items),
        load=load_captions,
        loss=cross_entropy,
        validate=validate_with_loss if val else None,
        groups=parameter_groups(model, args.lr, args),
        schedule=equation_7 if args.schedule == "paper" else partial(warm_cosine, epochs=args.epochs),
        epochs=args.epochs,
        batch=args.batch,
        accumulate=args.accumulate,
        clip=args.clip,
        seed=args.seed,
        validate_first=bool(args.init) or args.epochs == 0,
        save_every=args.save_every,
    )
    yield first
    if args.scst_epochs == 0:
        return

    # Stage 2, self-critical training (equation 6). A beam's reward is its CIDEr-D against the photo's captions.
    rare_words: dict[str, int] = {}  # they get ids of their own, or all would match each other as <unk>
    references = [[vocab.encode(text, rare_words) for text in photo.captions] for photo in train]
    reward = Reward(references, END if args.reward_end else None)

    # Against a lone caption, the best reward is for learning it by heart, and it would swamp the other photos' rewards.
    with_several = [number for number in numbers if len(train[number].captions) > 1]
    if len(numbers) / 2 < len(with_several) < len(numbers):
        notice("self-critical training leaves out the photos that have only one caption, as most have several")
        numbers = with_several

    def load_photos(places: list[int], epoch: int) -> tuple[Tensor, list[int]]:
        chosen = [numbers[place] for place in places]
        batch = [train[i] for i in chosen]
        return read(batch, args.epochs + epoch), chosen  # epochs count on, so that the crops are new ones

    def self_critical(inputs: Tensor, chosen: list[int]) -> dict[str, Tensor]:
        logged = {}

        def score(beams: Tensor) -> Tensor:
            rewards = torch.from_numpy(reward(chosen, beams.numpy()))
            logged["reward"] = rewards.mean()
            return rewards

        return {"loss": model(augmented(inputs), reward=score, beam=args.beam)} | logged

    yield replace(
        first,
        name="self-critical",
        unit="photos",
        items=len(numbers),
        load=load_photos,
        loss=self_critical,
        validate=validate if val else None,
        groups=parameter_groups(model, args.scst_lr, args),
        schedule=constant if args.schedule == "paper" else partial(warm_cosine, epochs=args.scst_epochs),
        epochs=args.scst_epochs,
        batch=args.scst_batch,
        patience=args.patience,
        validate_first=True,  # it must beat the first stage to replace it
        file="resume-scst.pt",
    )


def equation_7(done: float) -> float:
    """The paper's share of the peak learning rate, after this many epochs."""
    epoch = int(done) + 1
    if epoch <= 3:
        return epoch / 4
    if epoch <= 10:
        return 1.0
    if epoch <= 12:
        return 0.2
    return 0.04


def parameter_groups(model: PTSN, lr: float, args: argparse.Namespace) -> list[dict[str, Any]]:
    """For AdamW. The backbone has a learning rate of its own."""
    backbone = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
    rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("backbone.")]
    shared = {"betas": (0.9, 0.98), "weight_decay": args.weight_decay}
    return [{"params": rest, "lr": lr, **shared}, {"params": backbone, "lr": lr * args.backbone_lr, **shared}]


def suit_defaults(
    parser: TrainingParser, args: argparse.Namespace, train: list[Photo], world: World
) -> argparse.Namespace:
    """With the defaults that depend on the number of GPUs and of photos."""
    earlier = world.from_first(lambda: earlier_record(args.out))
    batches = args.accumulate * world.size  # in one update

    # The authors' rates are in proportion to their batch, so ours follow ours.
    if args.preset == "paper":
        share = args.batch * batches / (PAPER_GPUS * (PAPER_CAPTIONS if args.one_caption else PAPER_PHOTOS))
        scst_share = args.scst_batch * batches / (PAPER_GPUS * PAPER_PHOTOS)
        rates = {"lr": args.lr * share, "scst_lr": args.scst_lr * scst_share}
        args = parser.suit(args, earlier, rates, "the paper's rates follow the batch")

    # An epoch of a small set is only a few updates, and few of its words occur five times.
    if 0 < len(train) < SMALL_SET and args.preset in ("fast", "starter"):
        items = sum(len(photo.captions) for photo in train) if args.one_caption else len(train)
        updates = math.ceil(items / (args.batch * batches))
        # A model that already writes sentences would only learn the set by heart in those epochs.
        epochs = args.epochs if args.init else max(args.epochs, math.ceil(ENOUGH_UPDATES / updates))
        args = parser.suit(args, earlier, {"epochs": epochs, "min_count": 2}, f"to suit {len(train)} training photos")
    if len(train) < SMALL_SET and not args.init and not args.demo:
        notice("on so few photos a new model learns little; --init starter begins from one that can already caption")
    return args


def counts(text: str) -> list[int]:
    """Reads --repeat for argparse."""
    return [WHOLE(count) for count in text.split(",")]


def block_counts(text: str) -> str:
    """Checks --prototypes for argparse."""
    if text != "none":
        for count in text.split("-"):
            COUNT(count)
    return text


def set_aside_unused(parser: TrainingParser, args: argparse.Namespace) -> None:
    """Name the flags that cannot take effect with these other flags."""
    if args.prototypes == "none":
        parser.set_aside(["clustering", "concepts"], "there are no prototypes")
    if args.backbone == "tiny":
        parser.set_aside(["drop_path", "checkpointing"], "the tiny backbone has no residual blocks")
    if args.frozen:
        parser.set_aside(["backbone_lr", "drop_path", "checkpointing"], "the backbone is frozen")
    else:
        parser.set_aside(["cache", "views"], "the backbone is not frozen")
    if args.frozen and args.augment:
        notice("--augment changes no photo when the backbone is frozen, as each photo's features are computed once")


def main(argv: list[str] | None = None) -> int:
    parser = flags()
    args = parser.parse(argv)
    if args.scst_epochs and args.beam < 2:
        parser.error("self-critical training compares beams, so it needs --beam 2 or more, or --scst-epochs 0")
    if args.repeat and (len(args.sets) < 2 or len(args.repeat) != len(args.sets) or not any(args.repeat)):
        parser.error("--repeat weighs several data sets; give one number for each --data, such as 1,3")
    if args.images and len(args.sets) > 1:
        parser.error("--images serves one --data; with several, put each set's photos beside its captions")
    advice = "Lower --batch and --scst-batch and raise --accumulate, or add --checkpointing."
    return run_in_world(lambda world: train(parser, args, world), args.device, args.precision, advice)


if __name__ == "__main__":
    sys.exit(main())
