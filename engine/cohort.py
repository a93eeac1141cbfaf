"""The slides that SGMT trains on: from a table and its files to bags, cached features and batches."""

import copy
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plaincap.data.bags import Bag, Cached, Refused, SlideFile, read_rows
from plaincap.data.cases import CaseBag, bags_in
from plaincap.data.kinds import LARGEST_PATCH
from plaincap.data.patients import link_patients
from plaincap.data.sampling import Plan, Sample, sample
from plaincap.data.slides import find_table, open_bag, usual_size
from plaincap.data.sources import Source, slides_of
from plaincap.data.streaming import Stream
from plaincap.data.tables import SlideRow, in_nfc, read_slide_table, subtype_column
from plaincap.data.vocab import Vocab
from plaincap.nets.checkpoint import Checkpoint, SlideModel
from plaincap.nets.classifier import Kept, SlideClassifier
from plaincap.nets.convnet import fold_batch_norm
from plaincap.nets.packed import pack_linears
from plaincap.nets.voting import stack_draws
from plaincap.nets.whole import Patches, WholeSGMT

from .cache import FeatureCache
from .cohort_files import match_rows, understood
from .console import USER_ERRORS, notice
from .devices import World
from .fingerprint import Fingerprint, name_fault
from .labels import Label, subtype_id
from .readings import patches_of, scan_slide
from .run_setup import Setup

Note = Callable[[str, str], None]  # takes a slide's id, and why a file of it cannot be read
EMPTY_BATCH = "no slide of a batch can be read; mend the files named above, and the same command resumes"
TRAINING_DRAW = 1  # added to a draw's seed, to tell it from the draws of inference


class UnreadableBatch(ValueError):
    """It ends a training step, but validation can go on without it."""


@dataclass(frozen=True)
class Slide:
    row: SlideRow  # its line of the table, with the text that is learnt
    bag: Bag  # its patches
    original: SlideRow  # the same with the table's own text
    label: Label | None = None  # for a decoder that reads every patch


@dataclass(frozen=True)
class Cohort:
    """A caption table's rows that have files, by id. The slides of a case are one row."""

    table: Path
    rows: list[SlideRow]
    sources: dict[str, Source]
    slide_mpp: float | None  # of the slide files that record none
    older_run: bool = False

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
    ) -> "Cohort":
        """`files` is the slides' folder, if not the table's. `run` is the folder of the run, which may be resuming.

        An `older_run`, of format 1 or 2, knows its data by a digest of the texts as they are spelled.
        The columns that are `named` fill each row's `cells`.
        """
        table = find_table(data)
        rows = sorted(read_slide_table(table, notice, group, named), key=lambda row: row.id)
        if not older_run:
            rows = [in_nfc(row) for row in rows]
        rows, sources = match_rows(table, rows, files, max(LARGEST_PATCH, patch_size or 0), run)
        slide_files = {name: [slide.files for slide in slides_of(source)] for name, source in sources.items()}
        return cls(table, link_patients(rows, slide_files), sources, slide_mpp, older_run)

    def introduce(self, mpp: float) -> None:
        for line in understood(self.table, self.sources, mpp, self.slide_mpp):
            notice(line)
        if column := subtype_column(self.table):
            notice(f"the column {column!r} is taken as the subtype; rename it if it is not what the slides show")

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

    def feature_width(self) -> int:
        """0 unless the slides are features."""
        return usual_size(self.sources.values()) if self.kind == "features" else 0

    def patch_size(self, for_slide_files: int) -> int:
        return usual_size(self.sources.values()) if self.kind == "patches" else for_slide_files

    def bags(self, size: int, mpp: float, features: int) -> list[Bag]:
        """One for each row, for a model of patches `size` pixels wide at `mpp`, or of `features`."""
        input_mpp = self.slide_mpp if self.kind == "slide" else None
        return [open_bag(self.sources[row.id], size, mpp, input_mpp, features) for row in self.rows]

    def slides(self, setup: Setup, faults: Container[str] = ()) -> list[Slide]:
        """Those in a run's split, with the tissue that it found in them. `faults` are the ids that have failed."""
        model = setup.checkpoint.model
        assert isinstance(model, SlideModel)
        preprocessing = setup.checkpoint.preprocessing
        bags = self.bags(preprocessing["size"], preprocessing["mpp"], model.config.features)
        for bag in bags:
            if bag.id in setup.tissue:
                restore_tissue(bag, setup.tissue[bag.id].long().numpy())
        slides = []
        for given, row, bag in zip(self.rows, setup.texts.applied(self.rows), bags, strict=True):
            if row.id not in setup.split:
                continue
            # A test slide that still cannot be read stays, as a failure.
            if setup.split[row.id] == "test" and row.id in faults and (why := why_unreadable(bag)):
                bag = Refused(row.id, why)
            slides.append(Slide(row, bag, given, setup.labels.get(row.id)))
        return slides


def why_unreadable(bag: Bag) -> str | None:
    """None if a patch of it can be read."""
    try:
        sample(bag, Plan(patches=1), 0)
    except (ValueError, OSError) as error:
        return _fault(bag, str(error))
    return None


def _fault(bag: Bag, why: str) -> str:
    return f"{bag.id}: {why.replace('--mpp', '--slide-mpp')}"  # the flag's name in training


def open_slides(rows: Sequence[SlideRow], bags: Sequence[Bag], world: World, note: Note = name_fault) -> list[Slide]:
    """The slides that can be read. Ranks share the search for tissue, whose result stays with the bag."""

    def check(bag: Bag) -> Bag | None:
        why = why_unreadable(bag)
        if why:
            note(bag.id, why)
            return None
        if isinstance(bag, CaseBag):
            for why in bag.left_out:
                note(bag.id, _fault(bag, why))
        return bag

    checked = world.share(lambda mine: world.ahead(check, mine), bags)
    return [Slide(row, bag, row) for row, bag in zip(rows, checked, strict=True) if bag is not None]


def tissue_of(slides: Sequence[Slide]) -> dict[str, Tensor]:
    """What the search for tissue found in each slide file, as rows of x and y. A case's rows end in their slide."""
    tissue = {}
    for bag in (slide.bag for slide in slides):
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


def cached(
    model: SlideModel, slides: list[Slide], sources: dict[str, Source], pre: dict[str, Any], root: Path, world: World
) -> list[Slide]:
    """The slides with a frozen backbone's features, in every orientation, in place of their pixels."""
    # The cache has one row a patch, with the bags laid end to end.
    bags = [slide.bag for slide in slides if not isinstance(slide.bag, Refused)]
    first_rows = list(accumulate((len(bag) for bag in bags), initial=0))
    files = [file for bag in bags for file in sources[bag.id].files]
    framing = {"size": pre["size"], "mpp": pre["mpp"], "views": pre["views"]}  # hashed, so in a fixed order
    settings: tuple[object, ...] = (framing, model.config.stages, first_rows)
    if any(sources[bag.id].kind == "slide" for bag in bags):
        settings += ("own pixels",)  # version 0.2 cached the features of interpolated ones

    # The backbone runs as it does in caption.py. That changes a network, so it is done to a copy.
    quick: SlideModel
    if isinstance(model, WholeSGMT | SlideClassifier) and model.config.encoder:
        shared_weights = {id(weight): weight for weight in model.parameters()}  # they are large
        quick = copy.deepcopy(model, memo=shared_weights).eval()
        if world.plain_cpu:
            pack_linears(quick.backbone, world.encoder_dtype)
            settings += (str(world.encoder_dtype),)
    else:
        quick = copy.deepcopy(model).eval()
        fold_batch_norm(quick.backbone)
    cache = FeatureCache(root, model.backbone, files, settings)

    def read(rows: range) -> tuple[np.ndarray, np.ndarray]:
        return read_rows(bags, first_rows, pre["size"], rows)

    def readable(row: int) -> bool:
        _, unreadable = read(range(row, row + 1))
        return not unreadable[0]

    def compute(block: tuple[np.ndarray, np.ndarray]) -> Tensor:
        pixels, unreadable = (world.send(torch.from_numpy(part)) for part in block)
        by_view = []
        for view in range(pre["views"]):
            views = torch.full((len(pixels),), view, device=world.device)
            by_view.append(quick.features(pixels, views))
        features = torch.stack(by_view, dim=1)  # [patches, views, width]
        return features.masked_fill(unreadable[:, None, None], torch.nan)

    cache.build(first_rows[-1], read, compute, world, readable)
    by_id = {bag.id: Cached(bag.id, bag, first, cache.read) for bag, first in zip(bags, first_rows, strict=False)}
    return [replace(slide, bag=by_id.get(slide.bag.id, slide.bag)) for slide in slides]


class Batch(NamedTuple):
    inputs: Tensor  # the patches of all slides, end to end: uint8 [N, size, size, 3], or features [N, width]
    views: Tensor  # [N], the orientation to give each
    draws: Tensor  # [slides, M], which of the N each slide has; -1 is padding
    captions: Tensor  # [slides, T] token ids
    subtypes: Tensor  # [slides]


def draw_batch(slides: Sequence[Slide], checkpoint: Checkpoint, plan: Plan, seed: int, epoch: int, note: Note) -> Batch:
    """A fresh draw of patches from each slide. One that fails is left out, unless all of them do."""
    rows: list[SlideRow] = []
    samples: list[Sample] = []
    for slide in slides:
        try:
            drawn = sample(slide.bag, plan, seed, epoch, TRAINING_DRAW)
        except USER_ERRORS as error:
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


class ScannedBatch(NamedTuple):
    kept: list[Patches]  # each slide's strongest patches, and a random sample
    captions: Tensor  # [slides, T] token ids
    diagnoses: Tensor  # [slides]
    terms: Tensor  # [slides, terms], 1 or 0


def scan_batch(
    slides: Sequence[Slide], checkpoint: Checkpoint, plan: Plan, seed: int, epoch: int, world: World, note: Note
) -> ScannedBatch:
    """The same for a model that reads every patch, on the device. What is kept depends on the scorer as it is now."""
    model = checkpoint.model
    assert isinstance(model, WholeSGMT)
    kept = []
    texts = []
    labels = []
    for slide in slides:
        scanned = scan_slide(model, slide.bag, plan, [seed, epoch, TRAINING_DRAW], world, blur=model.training)
        if isinstance(scanned, Exception):
            note(slide.row.id, str(scanned))
            continue
        for why in scanned.stream.unreadable:
            note(slide.row.id, why)
        assert slide.label is not None
        kept.append(scanned.scan.kept)
        texts.append([slide.row.text])
        labels.append(slide.label)
    if not kept:
        raise UnreadableBatch(EMPTY_BATCH)

    return ScannedBatch(
        kept=kept,
        captions=world.send(torch.tensor(Vocab(**checkpoint.vocabulary).pack(texts))),
        diagnoses=world.send(torch.tensor([label.diagnosis for label in labels])),
        terms=world.send(torch.tensor([label.terms for label in labels], dtype=torch.float32)),
    )


def keep_batch(
    slides: Sequence[Slide],
    model: SlideClassifier,
    outlier_bonus: float,
    views: int,
    seed: int,
    epoch: int,
    world: World,
    note: Note,
) -> dict[str, Kept]:
    """The same for a classifier: by id, each slide's strongest patches and its mean."""
    kept = {}
    for slide in slides:
        try:
            stream = Stream(slide.bag, views, seed, epoch, TRAINING_DRAW, mapper=world.ahead)
            chunks = (patches.features for patches in patches_of(model, stream, world))
            kept[slide.row.id] = model.keep(chunks, outlier_bonus)
        except USER_ERRORS as error:
            note(slide.row.id, str(error))
            continue
        for why in stream.unreadable:
            note(slide.row.id, why)
    if not kept:
        raise UnreadableBatch(EMPTY_BATCH)
    return kept
