"""What a new SGMT run decides once, and keeps for life: its split, its texts, its vocabulary and its model."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from plaincap.data.patients import patient_of
from plaincap.data.privacy import SharedStatements, enough_patients
from plaincap.data.split import refuse_divided_patients, split_rows
from plaincap.data.statements import in_one_line
from plaincap.data.tables import SlideRow
from plaincap.data.vocab import Vocab, pieces
from plaincap.metrics.diagnosis import TRUSTED_ACCURACY, Rule, learn_rule
from plaincap.metrics.summary import accuracy
from plaincap.nets.checkpoint import Checkpoint, SlideModel, load_checkpoint, names_an_encoder
from plaincap.nets.foundation import FOUNDATION, NamedEncoder
from plaincap.nets.long import LONG, WINDOW
from plaincap.nets.sgmt import SGMT, SGMTConfig
from plaincap.nets.weights import load_strict, read_weights
from plaincap.nets.whole import FOCUS_IN_USE, WholeConfig, WholeSGMT

from .classifier_setup import catalogue_for, continued, held_out_folds, new_classifier
from .cohort import Cohort, open_slides, tissue_of
from .console import notice
from .flags import split_seed
from .initial import adapted, check_features
from .labels import Labels, label_slides
from .run import Run
from .run_setup import Setup, earlier_split, save_setup
from .texts import (
    FINDINGS,
    Texts,
    kind_of,
    note_privacy,
    shared_findings,
    taught_texts,
    without_rare_words,
    write_findings,
)

SLIDE_FILE_PATCH = 300  # pixels, as in PatchGastricADC22
MANY_PATCHES = 10_000  # past this, caching all 8 orientations of each patch takes too long


class _Inputs(NamedTuple):
    """What a new model takes."""

    preprocessing: dict[str, Any]
    features: int  # the width of feature bags, or 0 for pixels
    encoder: NamedEncoder | None


def new_setup(cohort: Cohort, args: argparse.Namespace, run: Run, part_of: dict[str, str] | None = None) -> Setup:
    """`part_of` is the split, if the run is a fold of a cross-validation."""
    # The split is chosen and a foundation encoder is fetched first, so that a mistake shows before any long work.
    split = earlier_split(run, [row.id for row in cohort.rows])
    begun_in_format_1 = split is not None
    if not begun_in_format_1 and not part_of:
        refuse_divided_patients(cohort.rows)
        part_of = split_rows(cohort.rows, split_seed(args), notice)
    features = cohort.feature_width()
    encoder = None
    if args.init:
        check_features(args.init, features)
    elif args.backbone == FOUNDATION and not features:
        encoder = NamedEncoder.find(args.weights)
    size = args.patch_size or cohort.patch_size(encoder.size if encoder else SLIDE_FILE_PATCH)

    # Leave out the slides that cannot be read. In the test part they stay, and count as wrong.
    slides = open_slides(cohort.rows, cohort.bags(size, args.mpp, features), run.world, run.faults.note)
    if split is None:
        assert part_of is not None
        readable = {slide.row.id for slide in slides}
        split = {name: part for name, part in part_of.items() if name in readable or part == "test"}
    if not any(split.get(row.id) == "train" for row in cohort.rows):
        raise ValueError(f"{cohort.table}: no training slide can be read; mend the files named above")

    patches = sum(len(slide.bag) for slide in slides if slide.row.id in split)
    preprocessing = {"size": size, "mpp": args.mpp, "views": views_for(args, patches, features)}
    inputs = _Inputs(preprocessing, features, encoder)
    if args.classifies:
        setup = _classifier_setup(cohort.rows, split, inputs, args, run)
    else:
        setup = _decoder_setup(cohort.rows, split, inputs, args, run, begun_in_format_1)
    setup = replace(setup, tissue=tissue_of(slides))
    save_setup(run, setup)
    return setup


def _classifier_setup(
    rows: list[SlideRow], split: dict[str, str], inputs: _Inputs, args: argparse.Namespace, run: Run
) -> Setup:
    """Its folds hold out each slide in turn, so it learns from the validation slides too."""
    learners = [row for row in rows if split.get(row.id) in ("train", "val")]
    folds = held_out_folds(learners, split_seed(args), args.group)
    count = max(folds.values()) + 1

    shared = SharedStatements(learners, args.min_patients or enough_patients(learners), args.fields or [])
    kept = shared_findings(rows, shared, args.fields or [])
    write_findings(run, rows, kept, split)
    texts = taught_texts(learners, kept, FINDINGS)
    taught = [row for row in learners if texts.changed.get(row.id, row.text)]

    if args.init:
        checkpoint = continued(load_checkpoint(args.init, weights=args.weights), taught, shared, count, args)
    else:
        subtypes = sorted({row.subtype for row in taught if row.subtype}) if args.subtype_token else []
        catalogue = catalogue_for(taught, subtypes, shared, args)
        model = new_classifier(args, catalogue, count, inputs.features, inputs.encoder)
        _load_backbone(model, args, inputs.features)
        checkpoint = Checkpoint(model, {}, inputs.preprocessing, {}, {}, subtypes, catalogue=catalogue.to_dict())

    # The reader of diagnoses only scores the test slides, where it must read whole texts as well.
    if args.epochs:
        private = without_rare_words(taught, shared.least)
        texts_to_read = [replace(row, text=in_one_line(private[row.id]) or row.subtype or "") for row in taught]
        checkpoint.rule = _rule_with_names(texts_to_read, checkpoint.subtypes)
    return Setup(checkpoint, split, texts=texts, folds=folds)


def _decoder_setup(
    rows: list[SlideRow],
    split: dict[str, str],
    inputs: _Inputs,
    args: argparse.Namespace,
    run: Run,
    begun_in_format_1: bool,
) -> Setup:
    """The texts to learn, and all that follows from them, come from the training slides alone."""
    originals = [row for row in rows if split.get(row.id) == "train"]
    least = args.min_patients or enough_patients(originals)
    if begun_in_format_1:
        texts = Texts(kind=kind_of(originals))
    elif args.text == "findings":
        kept = shared_findings(rows, SharedStatements(originals, least), fields=[])
        write_findings(run, rows, kept, split)
        texts = taught_texts(originals, kept, FINDINGS)
    else:
        kept = without_rare_words(originals, least)
        changed = sum(kept[row.id] != row.report for row in originals)
        note_privacy(changed, least)
        if changed:
            write_findings(run, rows, kept, split)
        texts = taught_texts(originals, kept, kind_of(originals))

    rows = texts.applied(rows)
    training = texts.applied(originals)
    longest = max(len(pieces(row.text, written=True)) for row in training)
    window = WINDOW if longest > LONG and not begun_in_format_1 else 0
    if args.init:
        checkpoint, labels = _from_init(args, run, rows, training, window)
    else:
        vocab = Vocab.build([row.text for row in training], written=True)
        subtypes = sorted({row.subtype for row in training if row.subtype}) if args.subtype_token else []
        labels = label_slides(rows, training, subtypes, args.seed) if args.every_patch else None
        model = new_model(args, vocab, len(subtypes), longest, inputs.features, labels, inputs.encoder, window)
        checkpoint = Checkpoint(model, vocab.to_dict(), inputs.preprocessing, {}, {}, subtypes, _rule(training))
    return Setup(checkpoint, split, labels=labels.by_id if labels else {}, texts=texts)


def _rule(training: Sequence[SlideRow]) -> Rule | None:
    """The reader of diagnoses, if there are subtypes."""
    rows = [row for row in training if row.subtype]
    if not rows:
        return None
    return learn_rule(
        [row.text for row in rows], [row.subtype or "" for row in rows], [patient_of(row) for row in rows]
    )


def _rule_with_names(training: Sequence[SlideRow], subtypes: Sequence[str]) -> Rule | None:
    """It knows a subtype that these rows lack by its name."""
    present = {row.subtype for row in training}
    return _rule([*training, *(SlideRow(name, name, name) for name in subtypes if name not in present)])


def _reads_each_subtype(rule: Rule | None, rows: Sequence[SlideRow]) -> bool:
    for subtype in {row.subtype for row in rows}:
        own = [row for row in rows if row.subtype == subtype]
        if rule is None or accuracy(rule, [row.text for row in own], own) < TRUSTED_ACCURACY:
            return False
    return True


def _from_init(
    args: argparse.Namespace, run: Run, rows: list[SlideRow], training: list[SlideRow], window: int
) -> tuple[Checkpoint, Labels | None]:
    """The --init model, grown to hold this table's words and subtypes unless it is only to be recalibrated."""
    if args.epochs == 0:
        checkpoint = adapted(args, run, [])
    else:
        subtypes = [row.subtype for row in training if row.subtype]
        checkpoint = adapted(args, run, [row.text for row in training], subtypes, window=window)

        # A reader that cannot read this table is learnt again.
        if not _reads_each_subtype(checkpoint.rule, [row for row in training if row.subtype]):
            checkpoint.rule = _rule_with_names(training, checkpoint.subtypes)

    model = checkpoint.model
    if not isinstance(model, WholeSGMT):
        return checkpoint, None
    if not checkpoint.subtypes or len(model.config.term_words) != model.config.terms:
        raise ValueError(f"{args.init} does not name the findings that it learnt; --init needs one trained on subtypes")
    if model.probe is not None and args.epochs:
        model.probe.share.zero_()  # validation should follow the scorer as it trains
    return checkpoint, label_slides(rows, training, checkpoint.subtypes, args.seed, model.config.term_words)


def new_model(
    args: argparse.Namespace,
    vocab: Vocab,
    subtypes: int,
    longest: int,
    features: int,
    labels: Labels | None = None,
    encoder: NamedEncoder | None = None,
    window: int = 0,
) -> SGMT:
    """`features` is the width of feature bags, or 0 for pixels. With `labels`, the model reads every patch."""
    config = SGMTConfig(
        words=len(vocab),
        subtypes=0 if labels else subtypes,
        backbone="none" if features else args.backbone,
        features=features,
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
    if labels is None:
        model = SGMT(config)
    else:
        whole = WholeConfig(
            **vars(config),
            diagnoses=labels.diagnoses,
            terms=labels.terms,
            term_words=labels.term_words,
            encoder=vars(encoder) if encoder else None,
            probe=True,
            focus=FOCUS_IN_USE,
        )
        model = WholeSGMT(whole)
    _load_backbone(model, args, features)
    return model


def _load_backbone(model: SlideModel, args: argparse.Namespace, features: int) -> None:
    if names_an_encoder(model):
        model.load_encoder()
    elif args.weights != "random" and not features:
        load_strict(model.backbone, read_weights(args.weights), args.weights)


def views_for(args: argparse.Namespace, patches: int, features: int) -> int:
    """How many of a patch's 8 flips and turns the model is shown."""
    if features:
        return 1
    if args.views:
        return args.views
    if args.freeze == "backbone" and patches > MANY_PATCHES:
        return 1
    if args.backbone == FOUNDATION:  # each view is a pass through a large network
        return 4
    return 8
