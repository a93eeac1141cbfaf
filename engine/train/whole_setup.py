"""What a --preset whole run begins with: its folds, the statements that it may learn, and any weights from --init."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from plaincap.data.catalogue import Catalogue, examples_of, learn_catalogue
from plaincap.data.errors import InputError
from plaincap.data.patients import SharedStatements, enough_patients, site_of
from plaincap.data.split import Part, balanced, rows_of, shuffled_groups
from plaincap.data.statements import in_one_line, mentions
from plaincap.data.tables.table import Row
from plaincap.metrics.diagnosis import Rule, parse
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.whole import SlideClassifier

from ..console import notice
from ..infer.results import FINDINGS
from .fine_tune import from_anywhere, new_subtypes
from .run_folder import Run, Texts
from .slide_setup import Study, rule_with_names, shared_findings, taught_texts, without_rare_words, write_findings

FOLDS = 5
LEARNT = ("weight", "bias", "probe_weight", "probe_bias")  # each is [folds, classes, ...]


def held_out_folds(rows: Sequence[Row], seed: int, group: str | None) -> dict[str, int]:
    """id -> the fold that holds it out. Sites stay whole if there are several, and patients always do."""
    groups = shuffled_groups([replace(row, group=site_of(row)) for row in rows], seed)
    unit = "patients"
    if len(groups) < 2:
        groups = shuffled_groups([replace(row, group=None) for row in rows], seed)
    elif any(site_of(row) for row in rows):
        unit = f"values of the column {group or 'site'!r}" + ("" if group else ", which is taken to be the hospital")
    if len(groups) < 2:
        raise InputError("statements are checked on held-out patients, and the table has one to train on; add more")

    count = min(FOLDS, len(groups))
    notice(f"{count} folds over the training and validation slides hold out {unit}")
    folds = balanced(groups, [Part(share=1)] * count)
    return {row.id: fold for fold, members in enumerate(folds) for row in rows_of(members)}


def states(text: str, name: str) -> bool:
    """Whether a text has a subtype's name, and does not only deny it."""
    if not mentions(text, name):
        return False
    words = parse(text)
    denied = {word.text for word in words if word.denied} - {word.text for word in words if not word.denied}
    return not any(word.text in denied for word in parse(name) if not word.denied)


def statements_to_learn(study: Study, args: argparse.Namespace, run: Run) -> tuple[SharedStatements, Texts]:
    """Those that enough patients share, and each text cut down to them."""
    learners = study.rows_in("train", "val")
    shared = SharedStatements(learners, args.min_patients or enough_patients(learners), args.fields or [])
    kept = shared_findings(study.rows, shared, args.fields or [])
    write_findings(run, study.rows, kept, study.split)
    return shared, taught_texts(learners, kept, FINDINGS)


def rule_for_scoring(taught: Sequence[Row], subtypes: Sequence[str], least: int) -> Rule | None:
    """The diagnosis classifier only scores the test slides, where it must read whole texts as well."""
    private = without_rare_words(taught, least)
    rows = [replace(row, text=in_one_line(private[row.id]) or row.subtype or "") for row in taught]
    return rule_with_names(rows, subtypes)


def catalogue_for(
    rows: Sequence[Row], subtypes: Sequence[str], shared: SharedStatements, args: argparse.Namespace
) -> Catalogue:
    examples = examples_of(rows, subtypes, args.fields or [])
    return learn_catalogue(examples, subtypes, shared, args.fields or [], args.given or [], states)


def continued_classifier(
    start: Checkpoint, rows: Sequence[Row], shared: SharedStatements, folds: int, args: argparse.Namespace
) -> Checkpoint:
    """The --init model with this table's statements and subtypes. Every fold begins as its average."""
    old = start.model
    assert isinstance(old, SlideClassifier) and start.catalogue
    encoder = old.config.encoder and old.config.encoder | {"source": from_anywhere(args.weights)}
    preprocessing = start.preprocessing | ({} if old.config.features else {"views": args.views})
    if args.epochs == 0:
        old.config = replace(old.config, encoder=encoder)
        return replace(start, preprocessing=preprocessing, doubt=None)

    # A diagnosis that this table lacks keeps its wording, and its place among the given values.
    earlier = Catalogue.of(start.catalogue)
    subtypes = start.subtypes + new_subtypes(start.subtypes, [row.subtype for row in rows if row.subtype])
    catalogue = catalogue_for(rows, subtypes, shared, args)
    for number, subtype in enumerate(start.subtypes):
        if sum(row.subtype == subtype for row in rows) < shared.least:
            wording = earlier.wordings[number]
            catalogue.wordings[number] = replace(wording, order=wording.defining)
    for column, seen in catalogue.given.items():
        for value, classes in earlier.given.get(column, {}).items():
            seen[value] = sorted({*seen.get(value, []), *(one for one in classes if one < len(earlier.wordings))})

    config = replace(
        old.config, heads=catalogue.sizes, folds=folds, feature_dropout=args.feature_dropout, encoder=encoder
    )
    model = SlideClassifier(config)
    model.backbone = old.backbone
    model.centre.copy_(old.centre)
    model.spread.copy_(old.spread)

    # Each class that both have brings its weights.
    theirs = _classes(earlier)
    for key, number in _classes(catalogue).items():
        if key in theirs:
            for name in LEARNT:
                getattr(model, name).data[:, number] = old.of_fold(getattr(old, name)[:, theirs[key]], None)
    diagnoses = len(earlier.wordings)
    model.region_limits[:diagnoses, :diagnoses] = old.region_limits[:diagnoses, :diagnoses]
    return replace(
        start, model=model, preprocessing=preprocessing, subtypes=subtypes, doubt=None, catalogue=catalogue.to_dict()
    )


def _classes(catalogue: Catalogue) -> dict[object, int]:
    """The number of each diagnosis and statement, by what it is."""
    numbers: dict[object, int] = {diagnosis: diagnosis for diagnosis in range(len(catalogue.wordings))}
    for first, head in catalogue.numbered():
        numbers |= {(head.diagnosis, one.key): number for number, one in enumerate(head.statements, first)}
    return numbers
