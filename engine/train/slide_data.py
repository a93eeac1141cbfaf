"""The slides that SGMT trains on: from a table and its files to bags and batches."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag, CaseBag, Refused, SlideFile, bags_in, open_bag
from plaincap.data.discovery.slides import KINDS, Source, case_of, find_table, match_table, slides_of
from plaincap.data.discovery.walk import LARGEST_PATCH
from plaincap.data.errors import INPUT_ERRORS, InputError, MissingExtra
from plaincap.data.features import UNKNOWN_ENCODING, Encoding, read_header
from plaincap.data.patients import link_patients
from plaincap.data.sampling import Plan, Sample, sample
from plaincap.data.split import name_unused_splits
from plaincap.data.tables.cells import Columns
from plaincap.data.tables.table import Row, case_row, cases_of, in_nfc, read_slide_table, respelled, subtype_column
from plaincap.data.vocab import Vocab
from plaincap.nets.checkpoint import Checkpoint, SlideModel, encoding_of
from plaincap.nets.layers import PAD

from ..console import notice
from ..infer.voting import stack_draws
from ..migrate import bags_of_older_run
from .run_folder import Fingerprint, Label, Run, Setup

Note = Callable[[str, str], None]  # takes a slide's id, and why a file of it cannot be read
EMPTY_BATCH = "no slide of a batch can be read; mend the files named above, and the same command resumes"
TRAINING_DRAW = 1  # added to a draw's seed, to tell it from the draws of inference


class UnreadableBatch(InputError):
    """It ends a training step, but validation can go on without it."""


@dataclass(frozen=True)
class TrainingSlide:
    row: Row  # its line of the table, with the text that is learnt
    bag: Bag  # its patches
    original: Row  # the same with the table's own text
    label: Label | None = None  # for a decoder that reads every patch
    fold: int = 0  # for a classifier: the one of its folds that holds this slide out


@dataclass(frozen=True)
class Cohort:
    """A caption table's rows that have files, by id. The slides of a case are one row."""

    table: Path
    rows: list[Row]
    sources: dict[str, Source]
    slide_mpp: float | None  # of the slide files that record none
    older_run: bool = False
    columns: Columns | None = None

    @classmethod
    def find(
        cls,
        data: Path,
        slide_mpp: float | None = None,
        files: Path | None = None,
        patch_size: int | None = None,
        run: Path | None = None,
        group: str | None = None,
        older_run: bool = False,
        named: Sequence[str] = (),
        columns: Columns | None = None,
    ) -> "Cohort":
        """`files` is the slides' folder, if not the table's. `run` is the folder of the run, which may be resuming.

        An `older_run`, of format 1 or 2, knows its data by a digest of the texts as they are spelled.
        The columns that are `named` fill each row's `cells`.
        """
        table = find_table(data)
        rows = sorted(read_slide_table(table, notice, group, named, columns, older_run), key=lambda row: row.id)
        if not any(row.split for row in rows):
            name_unused_splits(table, notice)
        if not older_run:
            rows = [in_nfc(row) for row in rows]

        match = partial(match_rows, table, rows, files, max(LARGEST_PATCH, patch_size or 0))
        if older_run and run:
            rows, sources = bags_of_older_run(run, table, rows, match, _older_digest)
        else:
            rows, sources = match(notice)
        slide_files = {name: [slide.files for slide in slides_of(source)] for name, source in sources.items()}
        return cls(table, link_patients(rows, slide_files), sources, slide_mpp, older_run, columns)

    def introduce(self, mpp: float) -> None:
        """Say how many slides and cases there are, in which files, and at what scale."""
        sources = list(self.sources.values())
        count = f"{sum(len(slides_of(source)) for source in sources):,} slides"
        if any(source.slides for source in sources):
            count = f"{len(sources):,} cases of {count}"
        files = [file for source in sources for file in source.files]
        what = "patches" if self.kind == "patches" else KINDS[self.kind]
        notice(f"{self.table}: {count}, in {len(files):,} {what} such as {files[0]}")

        if self.kind == "features":
            notice("features are used as they are, at the scale at which they were made")
        elif self.kind == "patches":
            notice(f"the patches are taken to be at {mpp:g} microns per pixel (--mpp)")
        else:
            scale = "the scale that each records" + (f" or else {self.slide_mpp:g}" if self.slide_mpp else "")
            notice(f"the slides are read at {mpp:g} microns per pixel (--mpp), from {scale}")
        if "subtype" not in (self.columns or {}) and (column := subtype_column(self.table, self.columns)):
            notice(f"the column {column!r} is taken as the subtype; if no slide shows that, give --columns subtype=")

    @property
    def kind(self) -> str:
        """All are "patches", "slide" files or "features"."""
        return self.sources[self.rows[0].id].kind

    @property
    def unit(self) -> str:
        """What its rows are."""
        return "cases" if any(len(slides_of(source)) > 1 for source in self.sources.values()) else "slides"

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of_slides(self.rows, self.sources, self.older_run)

    def encoding(self) -> Encoding:
        """How the feature files were made, as far as they say. Files that were made in two ways are refused."""
        first_with: dict[str, tuple[Encoding, str]] = {}
        files = [file for source in self.sources.values() for file in source.files if file.lower().endswith(".h5")]
        for file in files:
            with suppress(*INPUT_ERRORS):  # reading the slide says why
                own = read_header(file).encoding
                first_with.setdefault(str(own), (own, file))
        for (one, file), (other, other_file) in combinations(first_with.values(), 2):
            if one.differs_from(other):
                raise InputError(f"{file} is by {one}, but {other_file} is by {other}; extract all in one way")
        return max((one for one, _ in first_with.values()), key=lambda one: sum(map(bool, one)), default=Encoding())

    def bags(self, size: int, mpp: float, features: int, encoding: Encoding = UNKNOWN_ENCODING) -> list[Bag]:
        """One for each row, for a model of patches `size` pixels wide at `mpp`, or of `features`."""
        input_mpp = self.slide_mpp if self.kind == "slide" else None
        return [open_bag(self.sources[row.id], size, mpp, input_mpp, features, encoding) for row in self.rows]

    def slides(self, setup: Setup, faults: Container[str] = ()) -> list[TrainingSlide]:
        """Those in a run's split, with the tissue that it found in them. `faults` are the ids that have failed."""
        model = setup.checkpoint.model
        assert isinstance(model, SlideModel)
        preprocessing = setup.checkpoint.preprocessing
        encoding = Encoding(**encoding_of(vars(model.config), preprocessing))
        bags = self.bags(preprocessing["size"], preprocessing["mpp"], model.config.features, encoding)
        for bag in bags:
            if bag.id in setup.tissue:
                restore_tissue(bag, setup.tissue[bag.id].long().numpy())
        slides = []
        rows = respelled(self.rows, setup.checkpoint.subtypes)
        for given, row, bag in zip(rows, setup.texts.applied(rows), bags, strict=True):
            if row.id not in setup.split:
                continue
            # A test slide that still cannot be read stays, as a failure.
            if setup.split[row.id] == "test" and row.id in faults and (why := why_unreadable(bag)):
                bag = Refused(row.id, why)
            slides.append(TrainingSlide(row, bag, given, setup.labels.get(row.id), setup.folds.get(row.id, 0)))
        return slides


def _older_digest(rows: list[Row], sources: dict[str, Source]) -> str:
    return Fingerprint.of_slides(rows, sources, older_run=True).whole


def why_unreadable(bag: Bag) -> str | None:
    """None if a patch of it can be read."""
    try:
        sample(bag, Plan(patches=1), 0)
    except MissingExtra:  # it is no fault of this one slide
        raise
    except INPUT_ERRORS as error:
        return _fault(bag, str(error))
    return None


def _fault(bag: Bag, why: str) -> str:
    return f"{bag.id}: {why.replace('--mpp', '--slide-mpp')}"  # the flag's name in training


def readable_bags(bags: Sequence[Bag], run: Run) -> list[Bag]:
    """Ranks share the search for tissue, whose result stays with the bag."""

    def check(bag: Bag) -> Bag | None:
        if why := why_unreadable(bag):
            run.unreadable.note(bag.id, why)
            return None
        if isinstance(bag, CaseBag):
            for why in bag.left_out:
                run.unreadable.note(bag.id, _fault(bag, why))
        return bag

    return [bag for bag in run.world.share(lambda mine: run.world.ahead(check, mine), bags) if bag is not None]


def tissue_of(bags: Sequence[Bag]) -> dict[str, Tensor]:
    """What the search for tissue found in each slide file, as rows of x and y. A case's rows end in their slide."""
    tissue = {}
    for bag in bags:
        if isinstance(bag, SlideFile):
            tissue[bag.id] = torch.tensor(bag.places.copy(), dtype=torch.int32)
        elif isinstance(bag, CaseBag) and not bag.left_out:
            scans = [one for one in bag.slides if isinstance(one, SlideFile)]
            rows = [np.insert(scan.places, 2, index, axis=1) for index, scan in enumerate(scans)]
            if rows:
                tissue[bag.id] = torch.tensor(np.concatenate(rows), dtype=torch.int32)
    return tissue


def restore_tissue(bag: Bag, rows: np.ndarray) -> None:
    """Give a bag what `tissue_of` kept of it."""
    for index, slide in enumerate(bags_in(bag)):
        if isinstance(slide, SlideFile):
            slide.places = rows[rows[:, 2] == index, :2] if isinstance(bag, CaseBag) else rows


class Batch(NamedTuple):
    inputs: Tensor  # the patches of all slides, end to end: uint8 [N, size, size, 3], or features [N, width]
    views: Tensor  # [N], the orientation to give each
    draws: Tensor  # [slides, M], which of the N each slide has; -1 is padding
    captions: Tensor  # [slides, T] token ids
    subtypes: Tensor  # [slides]


def draw_batch(
    slides: Sequence[TrainingSlide], checkpoint: Checkpoint, plan: Plan, seed: int, epoch: int, note: Note
) -> Batch:
    """A fresh draw of patches from each slide. One that fails is left out, unless all of them do."""
    rows: list[Row] = []
    samples: list[Sample] = []
    for slide in slides:
        try:
            drawn = sample(slide.bag, plan, seed, epoch, TRAINING_DRAW)
        except INPUT_ERRORS as error:
            note(slide.row.id, str(error))
            continue
        for why in drawn.unreadable:
            note(slide.row.id, why)
        rows.append(slide.row)
        samples.append(drawn)
    if not samples:
        raise UnreadableBatch(EMPTY_BATCH)

    draws = [torch.from_numpy(drawn.draws) for drawn in samples]
    return Batch(
        inputs=torch.from_numpy(np.concatenate([drawn.inputs for drawn in samples])),
        views=torch.from_numpy(np.concatenate([drawn.views for drawn in samples])),
        draws=stack_draws(draws, [len(drawn.views) for drawn in samples]),
        captions=torch.tensor(Vocab(**checkpoint.vocabulary).pack([[row.text] for row in rows])),
        subtypes=torch.tensor([subtype_id(checkpoint.subtypes, row) for row in rows]),
    )


def subtype_id(names: list[str], row: Row) -> int:
    """-1 stands for a subtype that is blank, or that the model does not know."""
    return names.index(row.subtype) if row.subtype in names else -1


def match_rows(
    table: Path, rows: list[Row], files: Path | None, largest_patch: int, notice: Callable[[str], None]
) -> tuple[list[Row], dict[str, Source]]:
    """One row for each slide or case that has files, by id, and those files."""
    sources = match_table(table, [row.id for row in rows], notice, files, largest_patch)
    bag_of = cases_of(rows, notice)
    members = defaultdict(list)
    missing = defaultdict(list)
    for row in rows:
        if row.id in sources:
            members[bag_of.get(row.id, row.id)].append(row)
        else:
            missing[bag_of.get(row.id, row.id)].append(row.id)

    bag_rows = []
    bag_sources: dict[str, Source] = {}
    for name, own in sorted(members.items()):
        bag_rows.append(replace(case_row(name, own), aliases=(*(row.id for row in own), *missing[name])))
        if own[0].id in bag_of:
            slides = [slide for row in own for slide in slides_of(sources[row.id])]
            bag_sources[name] = case_of(name, slides, missing[name])
        else:
            bag_sources[name] = sources[name]
    return bag_rows, bag_sources


def mean_length(captions: Tensor) -> Tensor:
    """In tokens that the decoder must predict."""
    return (captions[:, 1:] != PAD).sum() / len(captions)
