"""What a new run on slides begins with: the split, the inputs' form, the texts, and the rule that reads them.

Of each text a model learns its shared statements, or all its sentences but those with a rare word.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from plaincap.data.bags import usual_size
from plaincap.data.errors import InputError
from plaincap.data.patients import SharedStatements, SharedWords, enough_patients, patient_of
from plaincap.data.split import refuse_divided_patients, split_rows
from plaincap.data.statements import (
    Statement,
    are_reports,
    as_sentence,
    in_one_line,
    keeping,
    statements_in,
    statements_of,
)
from plaincap.data.tables.cells import column_key, examples
from plaincap.data.tables.table import Row
from plaincap.metrics.diagnosis import TRUSTED_ACCURACY, Rule, learn_rule
from plaincap.nets.checkpoint import Checkpoint, SlideModel, names_an_encoder
from plaincap.nets.encoders import FOUNDATION, NamedEncoder
from plaincap.nets.weights import load_strict, read_weights
from plaincap.nets.whole_decoder import WholeSGMT

from ..console import notice
from ..flags import split_seed
from ..infer.results import CAPTIONS, FINDINGS, REPORTS
from .evaluate import is_right
from .fine_tune import adapted, check_features, with_its_subtypes
from .run_folder import Run, Texts
from .slide_data import Cohort, readable_bags, tissue_of

LONG_TEXT = 256  # tokens. For longer texts, the decoder looks only
DECODER_WINDOW = 32  # this many words back
SLIDE_FILE_PATCH = 300  # pixels, as in PatchGastricADC22
MANY_PATCHES = 10_000  # past this, caching all 8 orientations of each patch takes too long


class Study(NamedTuple):
    """A cohort as a new run will use it."""

    rows: list[Row]
    split: dict[str, str]  # id -> part, without the training and validation slides that cannot be read
    tissue: dict[str, Tensor]  # see Setup
    preprocessing: dict[str, Any]
    features: int  # the width of feature bags, or 0 for pixels
    encoder: NamedEncoder | None
    begun_in_format_1: bool

    def rows_in(self, *parts: str) -> list[Row]:
        return [row for row in self.rows if self.split.get(row.id) in parts]


def plan_study(cohort: Cohort, args: argparse.Namespace, run: Run, part_of: dict[str, str] | None = None) -> Study:
    """`part_of` is the split, if the run is a fold of a cross-validation."""
    # The split is chosen and a foundation encoder is fetched first, so that a mistake shows before any long work.
    split = run.earlier_split(row.id for row in cohort.rows)
    begun_in_format_1 = split is not None
    if not begun_in_format_1 and not part_of:
        refuse_divided_patients(cohort.rows)
        part_of = split_rows(cohort.rows, split_seed(args), notice)
    features = usual_size(cohort.sources.values()) if cohort.kind == "features" else 0
    encoding = cohort.encoding()
    encoder = None
    if args.init:
        check_features(args.init, features, encoding)
    elif args.backbone == FOUNDATION and not features:
        encoder = NamedEncoder.find(args.weights)
    size = args.patch_size
    if not size and cohort.kind == "patches":
        size = usual_size(cohort.sources.values())
    elif not size:
        size = encoder.patch_size if encoder else SLIDE_FILE_PATCH

    # Leave out the slides that cannot be read. In the test part they stay, and count as wrong.
    bags = readable_bags(cohort.bags(size, args.mpp, features), run)
    if split is None:
        assert part_of is not None
        readable = {bag.id for bag in bags}
        split = {name: part for name, part in part_of.items() if name in readable or part == "test"}
    if not any(split.get(row.id) == "train" for row in cohort.rows):
        raise InputError(f"{cohort.table}: no training slide can be read; mend the files named above")

    patches = sum(len(bag) for bag in bags if bag.id in split)
    preprocessing = {"size": size, "mpp": args.mpp, "views": views_for(args, patches, features)}
    if any(encoding):  # slide files will be read as these features' were
        preprocessing |= {
            "size": encoding.size or size,
            "mpp": encoding.mpp or args.mpp,
            "encoding": encoding._asdict(),
        }
    rows = with_its_subtypes(args.init, cohort.rows) if args.init else cohort.rows
    return Study(rows, split, tissue_of(bags), preprocessing, features, encoder, begun_in_format_1)


def diagnosis_rule(training: Sequence[Row], subtypes: Sequence[str] = ()) -> Rule | None:
    """The diagnosis classifier, if there are subtypes. It knows those `subtypes` that the rows lack by their names."""
    rows = [row for row in training if row.subtype]
    present = {row.subtype for row in rows}
    rows += [Row(name, name, name) for name in subtypes if name not in present]
    if not rows:
        return None
    return learn_rule([row.text for row in rows], [row.subtype or "" for row in rows], list(map(patient_of, rows)))


def rule_for_scoring(taught: Sequence[Row], subtypes: Sequence[str], least: int) -> Rule | None:
    """The diagnosis classifier only scores the test slides, where it must read whole texts as well."""
    private = without_rare_words(taught, least)
    rows = [replace(row, text=in_one_line(private[row.id]) or row.subtype or "") for row in taught]
    return diagnosis_rule(rows, subtypes)


def continued_decoder(args: argparse.Namespace, run: Run, training: list[Row], window: int) -> Checkpoint:
    """The --init model, grown to hold this table's words and subtypes unless it is only to be recalibrated."""
    if args.epochs == 0:
        training = []
        window = 0
    subtypes = {row.subtype for row in training if row.subtype}
    checkpoint = adapted(args, run, [row.text for row in training], subtypes, window=window)

    # A diagnosis classifier that cannot read one of this table's subtypes is learnt again.
    for subtype in subtypes:
        accuracy = fmean(is_right(checkpoint.rule, row.text, row) for row in training if row.subtype == subtype)
        if checkpoint.rule is None or accuracy < TRUSTED_ACCURACY:
            checkpoint.rule = diagnosis_rule(training, checkpoint.subtypes)
            break

    model = checkpoint.model
    if isinstance(model, WholeSGMT):
        if not checkpoint.subtypes or len(model.config.term_words) != model.config.terms:
            raise InputError(
                f"{args.init} does not name the findings that it learnt; --init needs one trained on subtypes"
            )
        if model.probe is not None and args.epochs:
            model.probe.share.zero_()  # validation should follow the scorer as it trains
    return checkpoint


def load_backbone(model: SlideModel, args: argparse.Namespace, features: int) -> None:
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


# The texts


def decoder_texts(study: Study, args: argparse.Namespace, run: Run) -> Texts:
    """What a decoder learns to write. It comes from the training slides alone."""
    training = study.rows_in("train")
    kind = REPORTS if are_reports(row.text for row in training) else CAPTIONS
    if study.begun_in_format_1:
        return Texts(kind=kind)
    if args.text == "findings":
        _, texts = statements_to_learn(study, training, args, run)
        return texts

    least = args.min_patients or enough_patients(training)
    kept = without_rare_words(training, least)
    changed = sum(kept[row.id] != row.report for row in training)
    note_privacy(changed, least)
    if changed:
        write_findings(run, study, kept)
    return taught_texts(training, kept, kind)


def statements_to_learn(
    study: Study, learners: Sequence[Row], args: argparse.Namespace, run: Run
) -> tuple[SharedStatements, Texts]:
    """Those that enough of the learners' patients share, and each text cut down to them."""
    fields = args.fields or []
    shared = SharedStatements(learners, args.min_patients or enough_patients(learners), fields)
    kept = shared_findings(study.rows, shared, fields)
    write_findings(run, study, kept)
    return shared, taught_texts(learners, kept, FINDINGS)


def note_privacy(changed: int, least: int) -> None:
    if changed:
        notice(
            f"{changed:,} training texts lose a sentence with a date, a record number, or a word that under {least} "
            "patients use (--min-patients)"
        )


def shared_findings(rows: Sequence[Row], shared: SharedStatements, fields: Sequence[str]) -> dict[str, str]:
    """By id, the statements of each text that enough patients share, and then its values in the columns `fields`."""
    kept = _kept(rows, shared.has)
    lost = sum(kept[row.id] != row.report for row in rows)
    if lost:
        notice(
            f"{lost:,} of {len(rows):,} texts lose a sentence or line that under {shared.least} patients share "
            "(--min-patients); see findings.csv"
        )
    for row in rows:
        if any(name in row.cells for name in fields):
            in_text = {one.key for one in statements_in(row.report)}
            values = [one.text for one in statements_of(row, fields) if one.key not in in_text and shared.has(one)]
            kept[row.id] = "\n".join([kept[row.id], *values]).strip()
    return kept


def without_rare_words(training: Sequence[Row], least: int) -> dict[str, str]:
    """By id, the sentences of each text whose words `least` patients share."""
    return _kept(training, SharedWords(training, least).has)


def _kept(rows: Sequence[Row], is_shared: Callable[[Statement], bool]) -> dict[str, str]:
    """Nothing is kept of a text that is left with its opening alone, such as "Caecum, biopsy;"."""
    kept = {row.id: keeping(row.report, is_shared) for row in rows}
    statements = {name: statements_in(text) for name, text in kept.items()}
    uses = Counter(one.key for own in statements.values() for one in own)
    ends = Counter(own[-1].key for own in statements.values() if own)
    for row in rows:
        own = statements[row.id]
        leads_on = all(one.is_heading or (not one.field and 2 * ends[one.key] < uses[one.key]) for one in own)
        if kept[row.id] != row.report and leads_on:
            kept[row.id] = ""
    return kept


def taught_texts(training: Sequence[Row], kept: Mapping[str, str], kind: str) -> Texts:
    """What is `kept`, in one line. A slide with nothing left is taught its subtype alone or, with none, left out."""
    emptied = [row.id for row in training if row.subtype and not kept[row.id]]
    if emptied:
        notice(f"{len(emptied):,} training texts have nothing left, and teach their subtype alone: {examples(emptied)}")
    texts = {row.id: in_one_line(kept[row.id]) or as_sentence(row.subtype or "") for row in training}

    empty = [name for name, text in texts.items() if not text]
    if len(empty) == len(training):
        raise InputError(
            "nothing is left of the training texts; add subtypes or a patient column or, if the texts name no patient, "
            "give --text full --min-patients 1"
        )
    if empty:
        notice(f"no finding is left of {len(empty):,} training texts, whose slides are left out: {examples(empty)}")
    return Texts({row.id: texts[row.id] for row in training if texts[row.id] != row.text}, kind)


def write_findings(run: Run, study: Study, kept: Mapping[str, str]) -> None:
    """Each report beside what is kept of it, as a table that training can read."""
    rows = study.rows
    header = ["id", "subtype", "patient", "split", "text", "original"]
    if any(row.aliases not in ((), (row.id,)) for row in rows):  # a case's files go by the ids of its slides
        header.append("case")
    header += sorted({name for row in rows for name in row.cells if column_key(name) not in header})

    lines = [header]
    for row in rows:
        if part := study.split.get(row.id):
            text = kept.get(row.id, row.report) or as_sentence(row.subtype or "")
            cells = {**row.cells, "subtype": row.subtype, "patient": row.patient, "split": part}
            cells |= {"text": text, "original": row.report, "case": row.id}
            for slide in row.aliases or [row.id]:
                lines.append([slide, *(cells.get(name) or "" for name in header[1:])])
    run.write_csv("findings.csv", lines)
