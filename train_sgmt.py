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
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from plaincap.data.catalogue import Catalogue
from plaincap.data.columns import column_key
from plaincap.data.demo import draw_slides, drawn
from plaincap.data.folds import fold_splits
from plaincap.data.learning import Example, examples_of
from plaincap.data.patients import SITE
from plaincap.data.sampling import Plan
from plaincap.data.words import are_reports
from plaincap.engine.checks import check_statements
from plaincap.engine.cohort import Batch, Cohort, Slide, cached, draw_batch, keep_batch, scan_batch
from plaincap.engine.console import notice
from plaincap.engine.devices import World, run_in_world
from plaincap.engine.evaluate import Examiner
from plaincap.engine.fit import Stage, constant, fit, warm_cosine
from plaincap.engine.flags import (
    COUNT,
    MPP,
    PRESETS,
    REAL,
    SHARE,
    WHOLE,
    TrainingParser,
    column_names,
    number,
    split_seed,
)
from plaincap.engine.folds import fold_folders, pool
from plaincap.engine.initial import follow_init
from plaincap.engine.run import earlier_record, is_older_run, open_run
from plaincap.engine.run_setup import PARTS, load_setup
from plaincap.engine.slide_setup import new_setup
from plaincap.engine.summaries import report_slides as report
from plaincap.nets.backbones import SLIDE_BACKBONES
from plaincap.nets.checkpoint import SlideModel
from plaincap.nets.classifier import BONUS_ENDS, OUTLIER_BONUS, UNKNOWN, SlideClassifier
from plaincap.nets.convnet import fold_batch_norm
from plaincap.nets.foundation import FOUNDATION
from plaincap.nets.layers import PAD
from plaincap.nets.whole import WholeSGMT

ENOUGH_ROWS = 400  # a table of this many gives the scorer enough updates in the preset's epochs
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
    args.out = folders[0]
    follow_init(parser, args, world)  # a model to start from decides the flags for its architecture
    choose_model(parser, args, older_run)

    # Read the table, and find each slide's files.
    data = args.data or drawn(Path("datasets/demo-slides"), draw_slides, notice)
    columns = [*(args.fields or []), *(args.given or [])]
    named = [*columns, SITE] if args.classifies and not args.group else columns
    cohort = Cohort.find(data, args.slide_mpp, args.files, args.patch_size, args.out, args.group, older_run, named)
    for column in columns:
        if not any(column in row.cells for row in cohort.rows):
            raise ValueError(f"{cohort.table}: no column {column!r}, or no value in it; check --fields and --given")
    cohort.introduce(args.mpp)
    set_aside_unused(parser, args, cohort, older_run)
    if args.every_patch and "epochs" not in parser.given:
        args.epochs = enough_epochs(args.epochs, len(cohort.rows))
        if args.text == "full" and are_reports(row.text for row in cohort.rows):
            args.epochs //= 4  # an epoch then has a hundred times the words

    if not args.folds:
        train_one(parser, args, cohort, world)
        return

    # Each fold is a run of its own, which resumes or is skipped like any other. Older ones keep their folds.
    rows = [replace(row, patient_key=None) for row in cohort.rows] if older_run else cohort.rows
    splits = fold_splits(rows, args.folds, split_seed(args), notice)
    for folder, split in zip(folders, splits, strict=True):
        notice(f"{folder.name} of {args.folds}")
        train_one(parser, argparse.Namespace(**vars(args) | {"out": folder}), cohort, world, split)
    pool(out, folders, world)


def train_one(
    parser: TrainingParser, args: argparse.Namespace, cohort: Cohort, world: World, split: dict[str, str] | None = None
) -> None:
    """The recipe."""
    earlier = world.from_first(lambda: earlier_record(args.out))
    if earlier and (earlier["goal"].get("epochs") == 0) != (args.epochs == 0):
        raise ValueError(f"{args.out} cannot hold both a trained and a recalibrated model; use another --out")

    fingerprint = cohort.fingerprint()
    with open_run(args.out, parser.settings(args, fingerprint.whole), world, fingerprint) as run:
        if run.finished:
            return

        # A new run chooses its split, texts, vocabulary and model. A resumed one takes them from its folder.
        setup = load_setup(run) or new_setup(cohort, args, run, split)
        checkpoint = setup.checkpoint
        model = checkpoint.model.to(world.device)
        assert isinstance(model, SlideModel)

        # A frozen backbone sees each patch once, and training reads its features from a cache.
        slides = cohort.slides(setup, run.faults.known)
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
        }
        plan = Plan(args.infer_patches, args.votes, checkpoint.preprocessing["views"], args.pool)
        examiner = Examiner(checkpoint, model, plan, world, run.faults.note)

        # Features that do not train are standardised. A model from --init keeps its own scale.
        if (frozen or cohort.kind == "features") and not setup.resumed and not args.init:
            model.set_feature_scale(examiner.features(training))

        # Train. The weights are saved at once, so that no later step can lose them.
        if args.compile:
            model.backbone.compile()
        if isinstance(model, SlideClassifier):
            learners = [*parts["train"], *val]
            rows = examples_of([slide.original for slide in learners], checkpoint.subtypes, args.fields or [])
            examples = {example.row.id: example for example in rows}
            stage = classifier_stage(examiner, learners, val, examples, setup.folds, args)
        else:
            stage = decoder_stage(examiner, training, val, args)
        log = fit(model, stage, run)
        if not run.has("model.pt"):
            run.save("model.pt", checkpoint.to_dict())

        # Set the thresholds on slides that the model, or one of its folds, has not trained on.
        checks = []
        if isinstance(model, SlideClassifier):
            checks = check_statements(examiner, learners, examples, setup.folds, args.caution, unseen=args.epochs == 0)
        else:
            examiner.calibrate(training, val, args.caution, unseen=args.epochs == 0)
        run.save("model.pt", checkpoint.to_dict())

        # Score the test slides. BatchNorm is folded as in caption.py, which then gives the very captions scored here.
        fold_batch_norm(model.backbone)
        report(run, examiner, parts, log, checks)

    if args.data is None and world.rank == 0 and not Path("slide_dir").exists():
        shutil.copytree(cohort.table.parent / parts["test"][0].row.id, "slide_dir")
        notice("an unseen slide is in slide_dir/; try: python caption.py slide_dir/")


def classifier_stage(
    examiner: Examiner,
    learners: list[Slide],
    val: list[Slide],
    examples: dict[str, Example],
    folds: dict[str, int],
    args: argparse.Namespace,
) -> Stage:
    """All folds train at once. A slide teaches each of them but the one that holds it out."""
    model = examiner.model
    world = examiner.world
    assert isinstance(model, SlideClassifier) and examiner.checkpoint.catalogue
    catalogue = Catalogue.of(examiner.checkpoint.catalogue)
    targets_of = {name: catalogue.targets(one.diagnosis, one.report) for name, one in examples.items()}

    def loss(slides: list[Slide], epoch: int) -> dict[str, Tensor]:
        # Which patches matter depends on the weights as they are at this step, so nothing can be read ahead of it.
        outlier_bonus = OUTLIER_BONUS if model.training and epoch < BONUS_ENDS * args.epochs else 0.0
        kept = keep_batch(slides, model, outlier_bonus, examiner.plan.views, args.seed, epoch, world, examiner.note)
        targets = world.send(torch.tensor([targets_of[name] for name in kept]))
        log_probs = model(list(kept.values()), targets, outlier_bonus)  # [slides, folds, heads]

        # An --init model that is only recalibrated may have fewer folds than this table.
        own_folds = torch.tensor([folds[name] % model.config.folds for name in kept])
        holds_out = world.send(own_folds[:, None] == torch.arange(model.config.folds))
        is_known = targets != UNKNOWN
        held_out = (log_probs.detach().exp() * holds_out[..., None]).sum(1)
        return {
            "loss": -(log_probs.sum(2) * ~holds_out).sum(1).mean() / (model.config.folds - 1),
            "held_out_probability": (held_out * is_known).sum() / is_known.sum().clamp(min=1),
        }

    def validate() -> dict[str, float]:
        if not val:
            return {}
        means = examiner.mean_losses(val, lambda slides, epoch: (slides, epoch), loss, args.batch)
        return {"held_out_probability": means["held_out_probability"]}

    taught = [slide for slide in learners if slide.row.text]
    return stage_of(model, taught, lambda slides, epoch: (slides, epoch), loss, validate, args)


def decoder_stage(examiner: Examiner, train: list[Slide], val: list[Slide], args: argparse.Namespace) -> Stage:
    """The batches, the loss and the measure that picks the best epoch."""
    model = examiner.decoder
    plan = Plan(args.train_patches, views=examiner.plan.views)

    def load(slides: list[Slide], epoch: int) -> Batch:
        # Asymmetric masking (section II-C): a fresh draw of at most M patches from each slide.
        return draw_batch(slides, examiner.checkpoint, plan, args.seed, epoch, examiner.note)

    def loss(inputs: Tensor, views: Tensor, draws: Tensor, captions: Tensor, subtypes: Tensor) -> dict[str, Tensor]:
        caption_loss, subtype_loss = model.both_losses(model.features(inputs, views), draws, captions, subtypes)
        total = (caption_loss + args.beta * subtype_loss).mean()
        return {"loss": total, "loss_per_token": caption_loss.mean() / mean_length(captions)}

    def load_whole(slides: list[Slide], epoch: int) -> tuple[list[Slide], int]:
        # Which patches matter depends on the scorer as it is at this step, so nothing can be read ahead of it.
        return slides, epoch

    def loss_whole(slides: list[Slide], epoch: int) -> dict[str, Tensor]:
        assert isinstance(model, WholeSGMT)
        batch = scan_batch(slides, examiner.checkpoint, plan, args.seed, epoch, examiner.world, examiner.note)
        done = epoch / args.epochs if model.training else 1.0
        caption_loss, scorer_loss = model.losses(
            batch.kept, plan.patches, batch.captions, batch.diagnoses, batch.terms, done
        )
        return {
            "loss": caption_loss + args.beta * scorer_loss,
            "loss_per_token": caption_loss / mean_length(batch.captions),
            "scorer_loss": scorer_loss,
        }

    load_slides = load_whole if args.every_patch else load
    losses = loss_whole if args.every_patch else loss

    def validate() -> dict[str, float]:
        if not val:
            return {}
        scores = examiner.quick_scores(val) | examiner.mean_losses(val, load_slides, losses, args.batch)

        # On a few dozen slides BLEU alone picks a lucky epoch, so the true subtype's probability steadies it.
        # Whole reports take too long to write each epoch, and go by a word's probability in place of BLEU.
        measures = [scores.get("BLEU_4", math.exp(-scores["loss_per_token"]))]
        if "subtype_probability" in scores:
            measures.append(scores["subtype_probability"])
        return {"score": fmean(measures)} | scores

    return stage_of(model, train, load_slides, losses, validate, args)


def stage_of(
    model: SlideModel,
    train: list[Slide],
    load: Callable[[list[Slide], int], Sequence[Any]],
    loss: Callable[..., dict[str, Tensor]],
    validate: Callable[[], dict[str, float]],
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


def mean_length(captions: Tensor) -> Tensor:
    """In tokens that the decoder must predict."""
    return (captions[:, 1:] != PAD).sum() / len(captions)


def enough_epochs(preset: int, rows: int) -> int:
    """The scorer needs some hundreds of updates to find a small focus, however few the slides."""
    return min(MAX_EPOCHS, max(preset, math.ceil(ENOUGH_ROWS * preset / rows)))


def choose_model(parser: TrainingParser, args: argparse.Namespace, older_run: bool) -> None:
    """Set `args.classifies`: whether the run trains checked statements, or a decoder. What has a decoder keeps it."""
    has_decoder = older_run or (parser.initial is not None and "layers" in parser.initial["flags"])
    args.classifies = args.every_patch and args.text == "findings" and not has_decoder
    if args.preset == "whole" and not args.classifies:
        decided = parser.given.union(parser.initial["flags"] if parser.initial else ())
        vars(args).update({name: value for name, value in DECODER_IN_WHOLE.items() if name not in decided})

    if (args.fields or args.given) and not args.classifies:
        raise ValueError("--fields and --given are for --preset whole, without --text full or a decoder from --init")
    both = {column_key(name) for name in args.fields or []} & {column_key(name) for name in args.given or []}
    if both:
        raise ValueError(f"{', '.join(sorted(both))} cannot be both stated and given; drop it from --fields or --given")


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
