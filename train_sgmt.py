"""Train SGMT, the pathology slide captioner.

python train_sgmt.py                                     the demo, on drawn slides
python train_sgmt.py --data biopsies/ --preset whole     every patch and a foundation encoder: for your own slides
python train_sgmt.py --data biopsies/ --preset whole --fields grade,er --given organ      columns to state, or known
python train_sgmt.py --data biopsies/ --preset fast      random patches and a frozen ResNet-18
python train_sgmt.py --data gastric/                     the paper's recipe, for a GPU; exact with --min-patients 1
python train_sgmt.py --data biopsies/ --preset whole --group site --folds 5      cross-validation by site

A slide is a bag: its patches, in no order. A vote is one random draw of patches from it, and the caption that it gives.
"""

import argparse
import math
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from plaincap.data.catalogue import Catalogue, examples_of
from plaincap.data.demo import draw_slides, drawn
from plaincap.data.errors import InputError
from plaincap.data.patients import SITE
from plaincap.data.sampling import Plan
from plaincap.data.split import fold_splits
from plaincap.data.statements import are_reports
from plaincap.data.tables.cells import column_key
from plaincap.data.tables.table import Row
from plaincap.data.vocab import Vocab, pieces
from plaincap.engine.console import notice
from plaincap.engine.devices import World, run_in_world
from plaincap.engine.flags import (
    COUNT,
    MPP,
    PRESETS,
    REAL,
    SHARE,
    WHOLE,
    TrainingParser,
    changed,
    column_names,
    number,
    split_seed,
)
from plaincap.engine.train.cache import cached
from plaincap.engine.train.evaluate import Evaluator, calibrate_decoder
from plaincap.engine.train.final_scores import report_folds, report_slides
from plaincap.engine.train.fine_tune import continued_classifier, follow_init
from plaincap.engine.train.loop import Stage, constant, fit, warm_cosine
from plaincap.engine.train.run_folder import (
    PARTS,
    Run,
    Setup,
    earlier_record,
    fold_folders,
    is_older_run,
    load_setup,
    open_run,
    save_setup,
)
from plaincap.engine.train.slide_data import Batch, Cohort, TrainingSlide, draw_batch, mean_length
from plaincap.engine.train.slide_setup import (
    DECODER_WINDOW,
    LONG_TEXT,
    Study,
    continued_decoder,
    decoder_texts,
    diagnosis_rule,
    load_backbone,
    plan_study,
    rule_for_scoring,
    statements_to_learn,
)
from plaincap.engine.train.whole_checks import catalogue_for, check_statements, held_out_folds
from plaincap.engine.train.whole_decoder import finish_scorer, label_slides, new_whole_decoder, whole_decoder_loss
from plaincap.nets.backbones import SLIDE_BACKBONES, fold_batch_norm
from plaincap.nets.checkpoint import Checkpoint, SlideModel
from plaincap.nets.encoders import FOUNDATION
from plaincap.nets.sgmt import SGMT, SGMTConfig
from plaincap.nets.whole import BONUS_ENDS, OUTLIER_BONUS, UNKNOWN, ClassifierConfig, Kept, Patches, SlideClassifier
from plaincap.nets.whole_decoder import WholeSGMT

ENOUGH_ROWS = 400  # a table of this many gives the model enough updates in the preset's epochs
MAX_EPOCHS = 200
# Defaults in place of the preset's own, where whole trains a decoder
DECODER_IN_WHOLE = {"epochs": 20, "feature_dropout": 0.25, "weight_decay": 0.1}


def flags() -> TrainingParser:
    """Each flag has one default, or one for each preset: (paper, fast, demo, whole)."""
    data_help = "captions.csv (id,subtype,text) beside patches, slide files or features"
    parser = TrainingParser("sgmt", __doc__, data_help, presets=(*PRESETS, "whole"))

    parser.flag("free", "--files", Path, None, "the folder of the slides or features [the table's, and those below it]")

    fixed = partial(parser.flag, "fixed")
    fixed(
        "--text",
        ("findings", "full"),
        ("full", "full", "full", "findings"),
        "learn the sentences and lines that patients share, which whole checks one by one, or imitate all of a text",
    )
    fixed("--fields", column_names, None, "columns of the table that whole may state, such as grade,er")
    fixed(
        "--given", column_names, None, "columns that are known at captioning, such as organ; whole never guesses them"
    )
    fixed(
        "--min-patients",
        COUNT,
        None,
        "a statement or word that fewer patients share is not learnt [5; 2 in a tiny table]",
    )
    fixed("--group", str, None, "a column of the table, such as site, whose groups each stay in one part of the split")
    fixed("--folds", number(int, 2), None, "cross-validate: a run for each fold inside --out, and a pooled report")
    fixed("--every-patch", bool, (False, False, False, True), "score every patch, rather than vote on random draws")
    fixed("--train-patches", COUNT, (32, 32, 32, 64), "random patches of a slide in a training step; the paper's M")
    fixed("--subtype-token", bool, True, "also predict the subtype, from a token that the decoder attends to")
    fixed("--beta", REAL, 1.0, "weight of the subtype's loss beside the caption's")
    fixed("--mpp", MPP, 0.5, "the patches' microns per pixel, at which slide files are read; 0.5 is 20x")
    fixed("--slide-mpp", MPP, None, "microns per pixel of slide files that do not record it")
    fixed("--patch-size", number(int, 8, 4096), None, "in pixels [the patches' own; else 300, or the encoder's]")
    fixed(
        "--backbone",
        (*SLIDE_BACKBONES, FOUNDATION),
        ("resnet18", "resnet18", "tiny", FOUNDATION),
        "the network that makes a patch a vector; foundation is whichever ViT --weights names",
    )
    fixed(
        "--weights",
        str,
        ("torchvision:resnet18", "timm/resnet18.a1_in1k", "random", "facebook/dinov2-small"),
        "the backbone's weights: a Hugging Face name, torchvision:NAME, a file, or random",
    )
    fixed(
        "--freeze",
        ("nothing", "batchnorm", "backbone"),
        ("nothing", "backbone", "nothing", "backbone"),
        "what not to train; a frozen backbone's features are computed once and cached",
    )
    fixed("--stages", ("4", "3", "23", "34", "234", "1234"), ("4", "23", "4", "23"), "which of ResNet's stages to pool")
    fixed("--views", number(int, 1, 8), None, "flips and turns to train on [8; 4 in whole; 1 past 10,000 patches]")
    fixed("--width", COUNT, (512, 128, 64, 128), "length of the vectors in the transformer")
    fixed("--heads", COUNT, (8, 4, 4, 4), "attention heads in each layer")
    fixed("--hidden", COUNT, (2048, 256, 128, 256), "width of each feed-forward layer")
    fixed("--layers", COUNT, (6, 1, 2, 1), "layers in the encoder, and as many in the decoder")
    fixed("--dropout", SHARE, (0.1, 0.1, 0.0, 0.1), "dropout in the transformer")
    fixed("--feature-dropout", SHARE, (0.0, 0.5, 0.0, 0.0), "dropout on the backbone's features")
    fixed("--keep", ("last", "best"), ("last", "best", "best", "best"), "which epoch to keep; best is on validation")

    goal = partial(parser.flag, "goal")
    goal("--epochs", WHOLE, (40, 40, 14, 10), "whole takes more under 400 slides; with --init, 0 only recalibrates")
    goal("--infer-patches", COUNT, 64, "random patches in each vote when captioning; the paper's αM")
    goal("--votes", COUNT, (10, 10, 10, 1), "votes on each caption, of which the commonest wins; 1 is no voting")
    goal("--pool", WHOLE, 0, "votes share this many encoded patches; with 0 each draws afresh")
    goal("--beam", COUNT, 1, "captions that the search keeps at each word; 1 is greedy")
    goal("--caution", REAL, (1.5, 1.5, 1.5, 2.0), "the higher, the fewer captions are ok, and the truer")

    free = partial(parser.flag, "free")
    free("--batch", COUNT, (2, 16, 4, 16), "slides in a step, on each GPU")
    free("--lr", REAL, (1e-5, 1e-3, 2e-3, 3e-3), "peak learning rate")
    free("--schedule", ("constant", "cosine"), ("constant", "cosine", "cosine", "cosine"), "learning rate schedule")
    free("--weight-decay", REAL, (0.01, 0.1, 0.01, 1.0), "AdamW's weight decay")
    return parser


def train(parser: TrainingParser, args: argparse.Namespace, world: World) -> None:
    """One run, or one for each fold."""
    out = args.out
    folders = world.from_first(lambda: fold_folders(out, args.folds))
    older_run = world.from_first(lambda: any(is_older_run(folder) for folder in folders))
    args = changed(args, out=folders[0])
    if args.init:  # a model to start from decides the flags for its architecture
        args = follow_init(parser, args, world)
    parser.announce(args)
    args = choose_model(parser, args, older_run)

    # Read the table, and find each slide's files.
    data = args.data or drawn(Path("datasets/demo-slides"), draw_slides, notice)
    columns = [*(args.fields or []), *(args.given or [])]
    named = [*columns, SITE] if args.classifies and not args.group else columns
    cohort = Cohort.find(
        data, args.slide_mpp, args.files, args.patch_size, args.out, args.group, older_run, named, args.columns
    )
    for column in columns:
        if not any(column in row.cells for row in cohort.rows):
            raise InputError(f"{cohort.table}: no column {column!r}, or no value in it; check --fields and --given")
    cohort.introduce(args.mpp)
    set_aside_unused(parser, args, cohort, older_run)
    if args.every_patch and "epochs" not in parser.given:
        args = changed(args, epochs=enough_epochs(args, cohort.rows))

    if not args.folds:
        train_one(parser, args, cohort, world)
        return

    # Each fold is a run of its own, which resumes or is skipped like any other. Older ones keep their folds.
    rows = [replace(row, patient_key=None) for row in cohort.rows] if older_run else cohort.rows
    splits = fold_splits(rows, args.folds, split_seed(args), notice)
    for folder, split in zip(folders, splits, strict=True):
        notice(f"{folder.name} of {args.folds}")
        train_one(parser, changed(args, out=folder), cohort, world, split)
    report_folds(out, folders, world)


def train_one(
    parser: TrainingParser, args: argparse.Namespace, cohort: Cohort, world: World, split: dict[str, str] | None = None
) -> None:
    """The recipe."""
    earlier = world.from_first(lambda: earlier_record(args.out))
    if earlier and (earlier["goal"].get("epochs") == 0) != (args.epochs == 0):
        raise InputError(f"{args.out} cannot hold both a trained and a recalibrated model; use another --out")

    fingerprint = cohort.fingerprint()
    settings = parser.settings(args, fingerprint.whole)
    with open_run(args.out, settings, world, fingerprint, parser.defaults(args.preset)) as run:
        if run.finished:
            return

        # A new run chooses its split, texts, vocabulary and model. A resumed one takes them from its folder.
        setup = load_setup(run)
        if setup is None:
            build = new_whole if args.classifies else new_sgmt
            setup = build(plan_study(cohort, args, run, split), args, run)
            save_setup(run, setup)
        checkpoint = setup.checkpoint
        model = checkpoint.model.to(world.device)
        assert isinstance(model, SlideModel)

        # A frozen backbone sees each patch once, and training reads its features from a cache.
        slides = cohort.slides(setup, run.unreadable.known)
        frozen = args.freeze == "backbone" and cohort.kind != "features"
        if frozen:
            slides = cached(model, slides, cohort.sources, checkpoint.preprocessing, args.cache, world)
        parts = {part: [slide for slide in slides if setup.split[slide.row.id] == part] for part in PARTS}
        training = [slide for slide in parts["train"] if slide.row.text]
        val = parts["val"]
        counts = f"{len(training)} {cohort.unit} to train on, {len(val)} to validate, {len(parts['test'])} to test"
        notice(f"{counts}; on {world}")

        # The model is validated and tested with the settings that caption.py will find in model.pt.
        checkpoint.decoding = {
            "patches": args.infer_patches,
            "votes": args.votes,
            "pool": args.pool,
            "beam": args.beam,
            "seed": args.seed,
        }
        checkpoint.about = {
            "data": cohort.table.resolve().parent.name,
            "items": f"{len(training):,} {cohort.unit}",
            "demo": args.demo,
            "text": setup.texts.kind,
            "preset": args.preset,
            "seed": args.seed,
        }
        evaluator = Evaluator(checkpoint, world, run.unreadable.note)

        # Features that do not train are standardised. A model from --init keeps its own scale.
        if (frozen or cohort.kind == "features") and not setup.resumed and not args.init:
            model.set_feature_scale(evaluator.features(training))

        # Train. The weights are saved at once, so that no later step can lose them.
        if args.compile:
            model.backbone.compile()
        if isinstance(model, SlideClassifier):
            learners = [*parts["train"], *val]
            stage = whole_stage(evaluator, learners, val, args)
        else:
            stage = sgmt_stage(evaluator, training, val, args)
        log = fit(model, stage, run)
        if not run.has("model.pt"):
            run.save("model.pt", checkpoint.to_dict())

        # Set the thresholds on slides that the model, or one of its folds, has not trained on.
        checks = []
        if isinstance(model, SlideClassifier):
            checks = check_statements(evaluator, learners, args.caution, unseen=args.epochs == 0)
        else:
            if isinstance(model, WholeSGMT):
                finish_scorer(evaluator, training, val, fit_probe=args.epochs > 0)
            checkpoint.doubt = vars(calibrate_decoder(evaluator, training, val, args.caution, unseen=args.epochs == 0))
        run.save("model.pt", checkpoint.to_dict())

        # Score the test slides. BatchNorm is folded as in caption.py, which then gives the very captions scored here.
        fold_batch_norm(model.backbone)
        report_slides(run, evaluator, parts, log, checks)

    if args.data is None and world.rank == 0 and not Path("slide_dir").exists():
        shutil.copytree(cohort.table.parent / parts["test"][0].row.id, "slide_dir")
        notice("an unseen slide is in slide_dir/; try: python caption.py slide_dir/")


# The paper's model


def new_sgmt(study: Study, args: argparse.Namespace, run: Run) -> Setup:
    """The texts to learn, their vocabulary, and the model."""
    texts = decoder_texts(study, args, run)
    rows = texts.applied(study.rows)
    training = texts.applied(study.rows_in("train"))
    longest = max(len(pieces(row.text, written=True)) for row in training)
    window = DECODER_WINDOW if longest > LONG_TEXT and not study.begun_in_format_1 else 0

    labels = None  # what the scorer is to find, in a model that reads every patch
    if args.init:
        checkpoint = continued_decoder(args, run, training, window)
        if isinstance(checkpoint.model, WholeSGMT):
            labels = label_slides(rows, training, checkpoint.subtypes, args.seed, checkpoint.model.config.term_words)
    else:
        vocab = Vocab.build([row.text for row in training], written=True)
        subtypes = sorted({row.subtype for row in training if row.subtype}) if args.subtype_token else []
        if args.every_patch:
            labels = label_slides(rows, training, subtypes, args.seed)

        config = SGMTConfig(
            words=len(vocab),
            subtypes=len(subtypes),
            backbone="none" if study.features else args.backbone,
            features=study.features,
            stages=tuple(int(stage) for stage in args.stages),
            freeze=args.freeze,
            width=args.width,
            heads=args.heads,
            hidden=args.hidden,
            layers=args.layers,
            dropout=args.dropout,
            feature_dropout=args.feature_dropout,
            length=longest + 1,  # with the end token
            window=window,
        )
        torch.manual_seed(args.seed)
        model = new_whole_decoder(config, labels, study.encoder) if labels else SGMT(config)
        load_backbone(model, args, study.features)
        checkpoint = Checkpoint(model, vocab.to_dict(), study.preprocessing, {}, {}, subtypes, diagnosis_rule(training))
    return Setup(checkpoint, study.split, study.tissue, labels.by_id if labels else {}, texts=texts)


def sgmt_stage(
    evaluator: Evaluator, train: list[TrainingSlide], val: list[TrainingSlide], args: argparse.Namespace
) -> Stage:
    """The batches, the loss and the measure that picks the best epoch."""
    model = evaluator.model
    assert isinstance(model, SGMT)
    plan = Plan(args.train_patches, views=evaluator.views)

    def draw(slides: list[TrainingSlide], epoch: int) -> Batch:
        # Asymmetric masking (section II-C): a fresh draw of at most M patches from each slide.
        return draw_batch(slides, evaluator.checkpoint, plan, args.seed, epoch, evaluator.note)

    def equation_3(patches: Tensor, views: Tensor, draws: Tensor, rows: Tensor, subtypes: Tensor) -> dict[str, Tensor]:
        loss = model(patches, draws, rows, subtypes, args.beta, views)
        return {"loss": loss, "loss_per_token": model.caption_loss / mean_length(rows)}

    load = as_they_are if args.every_patch else draw
    loss = partial(whole_decoder_loss, evaluator, args) if args.every_patch else equation_3

    def validate() -> dict[str, float]:
        scores = evaluator.quick_scores(val) | evaluator.mean_losses(val, load, loss, args.batch)

        # On a few dozen slides BLEU alone picks a lucky epoch, so the true subtype's probability steadies it.
        # Whole reports take too long to write each epoch, and go by a word's probability in place of BLEU.
        measures = [scores.get("BLEU_4", math.exp(-scores["loss_per_token"]))]
        if "subtype_probability" in scores:
            measures.append(scores["subtype_probability"])
        return {"score": fmean(measures)} | scores

    return stage_of(model, train, load, loss, validate if val else None, args)


# The model of --preset whole


def new_whole(study: Study, args: argparse.Namespace, run: Run) -> Setup:
    """The statements to learn, and a classifier for them. Its folds hold out each slide in turn, validation's too."""
    learners = study.rows_in("train", "val")
    fold_of = held_out_folds(learners, split_seed(args), args.group)
    folds = max(fold_of.values()) + 1
    shared, texts = statements_to_learn(study, learners, args, run)
    taught = [row for row in learners if texts.changed.get(row.id, row.text)]

    if args.init:
        checkpoint = continued_classifier(taught, shared, folds, args)
    else:
        subtypes = sorted({row.subtype for row in taught if row.subtype}) if args.subtype_token else []
        catalogue = catalogue_for(taught, subtypes, shared, args)

        config = ClassifierConfig(
            heads=catalogue.sizes,
            folds=folds,
            backbone="none" if study.features else args.backbone,
            features=study.features,
            stages=tuple(int(stage) for stage in args.stages),
            feature_dropout=args.feature_dropout,
            encoder=vars(study.encoder) if study.encoder else None,
        )
        torch.manual_seed(args.seed)
        model = SlideClassifier(config)
        load_backbone(model, args, study.features)
        checkpoint = Checkpoint(model, {}, study.preprocessing, {}, {}, subtypes, catalogue=catalogue.to_dict())

    if args.epochs:
        checkpoint.rule = rule_for_scoring(taught, checkpoint.subtypes, shared.least)
    return Setup(checkpoint, study.split, study.tissue, texts=texts, folds=fold_of)


def whole_stage(
    evaluator: Evaluator, learners: list[TrainingSlide], val: list[TrainingSlide], args: argparse.Namespace
) -> Stage:
    """All folds train at once. A slide teaches each of them but the one that holds it out."""
    model = evaluator.model
    world = evaluator.world
    assert isinstance(model, SlideClassifier) and evaluator.checkpoint.catalogue
    catalogue = Catalogue.of(evaluator.checkpoint.catalogue)
    examples = examples_of([slide.original for slide in learners], evaluator.checkpoint.subtypes, catalogue.fields)
    targets_of = {one.row.id: catalogue.targets(one.diagnosis, one.report) for one in examples}

    def loss(slides: list[TrainingSlide], epoch: int) -> dict[str, Tensor]:
        outlier_bonus = OUTLIER_BONUS if model.training and epoch < BONUS_ENDS * args.epochs else 0.0

        def keep(chunks: Iterator[Patches]) -> Kept:
            return model.keep((patches.features for patches in chunks), outlier_bonus)

        batch = evaluator.stream_batch(slides, keep, epoch)
        targets = world.send(torch.tensor([targets_of[slide.row.id] for slide, _ in batch]))
        log_probs = model([kept for _, kept in batch], targets, outlier_bonus)  # [slides, folds, heads]

        # An --init model that is only recalibrated may have fewer folds than this table.
        own_folds = torch.tensor([slide.fold % model.config.folds for slide, _ in batch])
        holds_out = world.send(own_folds[:, None] == torch.arange(model.config.folds))
        is_known = targets != UNKNOWN
        held_out = (log_probs.detach().exp() * holds_out[..., None]).sum(1)
        return {
            "loss": -(log_probs.sum(2) * ~holds_out).sum(1).mean() / (model.config.folds - 1),
            "held_out_probability": (held_out * is_known).sum() / is_known.sum().clamp(min=1),
        }

    def validate() -> dict[str, float]:
        means = evaluator.mean_losses(val, as_they_are, loss, args.batch)
        return {"held_out_probability": means["held_out_probability"]}

    taught = [slide for slide in learners if slide.row.text]
    return stage_of(model, taught, as_they_are, loss, validate if val else None, args)


# What both share


def as_they_are(slides: list[TrainingSlide], epoch: int) -> tuple[list[TrainingSlide], int]:
    """The batch of a model that reads every patch. Which matter depends on its weights, so none is read ahead."""
    return slides, epoch


def stage_of(
    model: SlideModel,
    train: list[TrainingSlide],
    load: Callable[[list[TrainingSlide], int], Sequence[Any]],
    loss: Callable[..., dict[str, Tensor]],
    validate: Callable[[], dict[str, float]] | None,
    args: argparse.Namespace,
) -> Stage:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Stage(
        name="sgmt",
        unit="slides",
        items=len(train),
        load=lambda chosen, epoch: load([train[i] for i in chosen], epoch),
        loss=loss,
        validate=validate,
        groups=[{"params": trained, "lr": args.lr, "weight_decay": args.weight_decay}],
        schedule=partial(warm_cosine, epochs=args.epochs) if args.schedule == "cosine" else constant,
        epochs=args.epochs,
        batch=args.batch,
        accumulate=args.accumulate,
        clip=args.clip,
        seed=args.seed,
        keep_best=args.keep == "best",
        validate_first=args.init is not None,
        save_every=args.save_every,
    )


def enough_epochs(args: argparse.Namespace, rows: Sequence[Row]) -> int:
    """A model needs some hundreds of updates to find a small focus, however few the slides."""
    epochs = min(MAX_EPOCHS, max(args.epochs, math.ceil(ENOUGH_ROWS * args.epochs / len(rows))))
    if args.text == "full" and are_reports(row.text for row in rows):
        return epochs // 4  # an epoch then has a hundred times the words
    return epochs


def choose_model(parser: TrainingParser, args: argparse.Namespace, older_run: bool) -> argparse.Namespace:
    """With `classifies`: whether the run trains checked statements, or a decoder. What has a decoder keeps it."""
    from_init = args.initial["flags"] if args.initial else {}
    has_decoder = older_run or "layers" in from_init
    args = changed(args, classifies=args.every_patch and args.text == "findings" and not has_decoder)
    if args.preset == "whole" and not args.classifies:
        decided = parser.given.union(from_init)
        args = changed(args, **{name: value for name, value in DECODER_IN_WHOLE.items() if name not in decided})

    if (args.fields or args.given) and not args.classifies:
        raise InputError("--fields and --given are for --preset whole, without --text full or a decoder from --init")
    both = {column_key(name) for name in args.fields or []} & {column_key(name) for name in args.given or []}
    if both:
        raise InputError(f"{', '.join(sorted(both))} cannot be both stated and given; drop it from --fields or --given")
    return args


def set_aside_unused(parser: TrainingParser, args: argparse.Namespace, cohort: Cohort, older_run: bool) -> None:
    """Name the flags that cannot take effect with this data and these other flags."""
    if cohort.kind == "features":
        for_pixels = ["backbone", "weights", "freeze", "stages", "views", "patch_size", "mpp", "cache", "compile"]
        parser.set_aside([*for_pixels, "slide_mpp"], "the slides are features already")
    if cohort.kind == "patches":
        parser.set_aside(["slide_mpp"], "there are no slide files; --mpp gives the scale of patches")
    if args.backbone != "resnet18":
        parser.set_aside(["stages"], f"--backbone {args.backbone} has none")
    if args.freeze != "backbone":
        parser.set_aside(["cache"], "the backbone is not frozen")
    has_subtypes = any(row.subtype for row in cohort.rows)
    if not has_subtypes:
        parser.set_aside(["subtype_token"], "the table has no subtypes")
    if args.classifies:
        for_a_decoder = ["width", "heads", "hidden", "layers", "dropout", "beta", "beam", "train_patches"]
        parser.set_aside(for_a_decoder, "checked statements need no decoder")
    if args.every_patch:
        parser.set_aside(["votes", "pool"], "a model that reads every patch does not vote")
    elif not (has_subtypes and args.subtype_token):
        parser.set_aside(["beta"], "there is no subtype token")
    if older_run and not args.every_patch:
        parser.set_aside(["min_patients"], "the run goes on with the texts that it began with")
    if not args.folds and {"train", "val"} <= {row.split for row in cohort.rows}:
        parser.set_aside(["split_seed"], "the table gives its own split")


def main(argv: list[str] | None = None) -> int:
    parser = flags()
    args = parser.parse(argv)
    if args.epochs == 0 and not args.init:
        parser.error("--epochs 0 recalibrates a model, so it needs --init")
    if args.backbone == FOUNDATION and not args.every_patch and not args.init:
        parser.error("--backbone foundation needs --every-patch, as in --preset whole")
    if args.every_patch and args.freeze != "backbone" and not args.init:
        parser.error("reading every patch needs --freeze backbone")
    advice = "Lower --batch and raise --accumulate, or lower --train-patches."
    return run_in_world(lambda world: train(parser, args, world), args.device, args.precision, advice)


if __name__ == "__main__":
    sys.exit(main())
