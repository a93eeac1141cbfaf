"""A case is the slides that share a report. Here: which rows of a table make one, and its bag."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from .bags import Bag, Patch, PatchFiles, Reader
from .cells import examples, read_text
from .columns import COLUMNS, Schema
from .delimited import SEPARATORS, read_delimited
from .errors import INPUT_ERRORS, InputError
from .tables import SlideRow, in_nfc, read_slide_table

CASE_SCHEMA = Schema(
    names={
        "id": f"{COLUMNS['id']} {COLUMNS['image']}",
        "case": f"{COLUMNS['case']} {COLUMNS['patient']}",
        "text": COLUMNS["text"],
    },
    needs=(),
)
OVERVIEW_SIDE = 600  # pixels, for each slide in a case's overview
OVERVIEW_MARGIN = 30  # beside each, and above it for its name


def cases_of(rows: Sequence[SlideRow], notice: Callable[[str], None]) -> dict[str, str]:
    """A row's id -> the id of its bag, for the rows that go by their case. Empty if no two rows make one bag.

    Rows make one bag if they share a case and a text, and do not disagree on the subtype or the split.
    """
    sharing = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.id):
        if row.case:
            sharing[row.case, row.text].append(row)
    disagreeing = [case for (case, _), group in sharing.items() if _disagree(group)]
    if disagreeing:
        names = examples(disagreeing)
        notice(f"the slides of {len(disagreeing)} cases differ in subtype or split, and stay apart: {names}")
    groups = [(case, group) for (case, _), group in sharing.items() if not _disagree(group)]
    if all(len(group) == 1 for _, group in groups):
        return {}

    # A bag has its case's name, unless that could mean something else.
    reports = Counter(case for case, _ in sharing)
    row_ids = {row.id for row in rows}
    bag_of = {}
    for case, group in groups:
        ids = [row.id for row in group]
        if reports[case] > 1:
            name = f"{case} with {ids[0]}" if len(ids) > 1 else ids[0]
        elif case in row_ids and case not in ids:
            name = f"case {case}"
        else:
            name = case
        bag_of.update(dict.fromkeys(ids, name))
    return bag_of


def _disagree(rows: list[SlideRow]) -> bool:
    subtypes = {row.subtype for row in rows if row.subtype}
    splits = {row.split for row in rows if row.split}
    return len(subtypes) > 1 or len(splits) > 1


def case_row(id: str, rows: Sequence[SlideRow]) -> SlideRow:
    """The one row of a case. A cell that its first slide leaves blank comes from the others."""
    merged = replace(rows[0], id=id)
    for row in rows[1:]:
        merged = replace(merged, **{name: value for name, value in vars(row).items() if getattr(merged, name) is None})
        merged = replace(merged, cells={**row.cells, **merged.cells})
    return merged


class CaseTable(NamedTuple):
    """What captioning needs from a table."""

    ids: list[str]
    bag_of: dict[str, str]  # see cases_of


def read_captioned_cases(path: Path | str) -> CaseTable:
    """From a table that training reads."""
    rows = [in_nfc(row) for row in read_slide_table(path, notice=lambda _: None)]
    return CaseTable([row.id for row in rows], cases_of(rows, notice=lambda _: None))


def read_cases(path: Path | str) -> CaseTable:
    """From a table that training reads, a list of ids, or a table of slides and their cases that has no captions."""
    text = read_text(path)
    sheet = read_delimited(text, Path(path), CASE_SCHEMA, notice=lambda _: None)
    if sheet is None and not any(separator in text for separator in SEPARATORS):  # a list with no header
        return CaseTable([line.strip() for line in text.split("\n") if line.strip()], {})
    if sheet is None or any(row.cells["text"] for row in sheet.rows):  # that reader knows more forms, and names faults
        return read_captioned_cases(path)

    # With one of the two columns, it is a list of ids.
    key = "id" if "id" in sheet.columns else "case"
    named = [row for row in sheet.rows if row.cells[key]]
    if not named:
        raise InputError(f"{path}: no ids under {sheet.header[sheet.columns[key]]!r}; list the slides or cases there")

    bag_of: dict[str, str] = {}
    for where, cells in named:
        slide, case = cells["id"], cells["case"]
        if slide and case and bag_of.setdefault(slide, case) != case:
            raise InputError(f"{where}: {slide!r} is in the cases {bag_of[slide]!r} and {case!r}; keep it in one")
    return CaseTable([row.cells[key] for row in named], bag_of)


class _Contents(NamedTuple):
    slides: list[Bag]  # those that can be read
    firsts: list[int]  # the number of each one's first patch, and then the total
    left_out: list[str]  # why, for each of the others


@dataclass
class CaseBag(Bag):
    """The patches of a case's slides, numbered through. A slide that it lacks or cannot read is a warning."""

    slides: list[Bag]
    missing: Sequence[str] = ()  # the names of its other slides

    def __post_init__(self) -> None:
        self.has_pixels = self.slides[0].has_pixels
        self._counted: _Contents | None = None

    @property
    def _contents(self) -> _Contents:
        """They are counted once. Python 3.11's cached_property would let only one case at a time be counted."""
        if self._counted is None:
            self._counted = self._count()
        return self._counted

    def _count(self) -> _Contents:
        readable = []
        counts = []
        left_out = []
        for slide in self.slides:
            try:
                counts.append(len(slide))
                readable.append(slide)
            except ImportError:  # a missing package is no fault of this one slide
                raise
            except INPUT_ERRORS as error:
                left_out.append(f"slide {slide.id}: {error}")
        if not readable:
            raise InputError(left_out[0])
        return _Contents(readable, list(accumulate(counts, initial=0)), left_out)

    @property
    def readable(self) -> list[Bag]:
        return self._contents.slides

    @property
    def left_out(self) -> list[str]:
        return self._contents.left_out

    def __len__(self) -> int:
        return self._contents.firsts[-1]

    def locate(self, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of these patches: the index of its slide in `readable`, and its number in that slide."""
        firsts = np.array(self._contents.firsts)
        slides = np.searchsorted(firsts, patches, side="right") - 1
        return slides, patches - firsts[slides]

    def slide_of(self, patch: int) -> tuple[Bag, int]:
        """A patch's slide, and its number there."""
        slides, numbers = self.locate(np.array([patch]))
        return self.readable[slides[0]], int(numbers[0])

    def _by_slide(self, patches: list[int]) -> Iterator[tuple[int, list[int]]]:
        """Each slide that has some of these ascending patches: its index, and their numbers in it."""
        firsts = self._contents.firsts
        for index, first in enumerate(firsts[:-1]):
            own = patches[bisect_left(patches, first) : bisect_left(patches, firsts[index + 1])]
            if own:
                yield index, [patch - first for patch in own]

    def read(self, patches: list[int]) -> list[Patch]:
        read: list[Patch] = []
        for index, numbers in self._by_slide(patches):
            read += self.readable[index].read(numbers)
        return read

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with ExitStack() as open_slides:
            readers = [open_slides.enter_context(slide.reader()) for slide in self.readable]

            def read(patches: list[int]) -> list[Patch] | np.ndarray:
                pieces = [readers[index](numbers) for index, numbers in self._by_slide(patches)]
                arrays = [piece for piece in pieces if isinstance(piece, np.ndarray)]
                if len(arrays) == len(pieces):
                    return np.concatenate(arrays)
                return [patch for piece in pieces for patch in piece]

            yield read

    def file_of(self, patch: int) -> str | None:
        slide, number = self.slide_of(patch)
        file = slide.file_of(number)
        if isinstance(slide, PatchFiles) and file and not file.startswith(slide.id):  # each slide may have a 0.jpg
            return f"{Path(slide.path_of(number)).parent.name}/{file}"
        return file

    def warnings(self) -> list[str]:
        found = [f"left out {why}" for why in self.left_out]
        if self.missing:
            found.append(lacks(self.missing))
        for slide in self.readable:
            found += [f"{slide.id}: {warning}" for warning in slide.warnings()]
        return found

    def notes(self) -> list[str]:
        return [f"{slide.id}: {note}" for slide in self.readable for note in slide.notes()]

    def overview(self, patches: Sequence[int]) -> tuple[Image.Image, np.ndarray] | None:
        """The slides side by side, each under its name."""
        slides, numbers = self.locate(np.array(patches, dtype=int))
        boxes = np.zeros((len(patches), 4))
        placed = []
        left = 0
        for index, slide in enumerate(self.readable):
            own = slides == index
            overview = slide.overview(numbers[own].tolist())
            if overview is None:
                return None
            picture, own_boxes = overview
            zoom = OVERVIEW_SIDE / max(picture.size)
            picture = picture.resize((max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))))
            boxes[own] = own_boxes * zoom + [left, OVERVIEW_MARGIN, left, OVERVIEW_MARGIN]
            placed.append((slide.id, picture, left))
            left += OVERVIEW_SIDE + OVERVIEW_MARGIN

        height = max(picture.height for _, picture, _ in placed) + OVERVIEW_MARGIN
        sheet = Image.new("RGB", (left - OVERVIEW_MARGIN, height), "white")
        for name, picture, x in placed:
            sheet.paste(picture, (x, OVERVIEW_MARGIN))
            ImageDraw.Draw(sheet).text((x, 0), name, fill="black", font_size=OVERVIEW_MARGIN // 2)
        return sheet, boxes


def lacks(slides: Sequence[str]) -> str:
    """The warning of a result that was made without these slides of its case."""
    return f"only part of the case was read: it lacks {', '.join(slides)}"


def bags_in(bag: Bag) -> list[Bag]:
    """The bags of a case's slides, or the one slide's."""
    return bag.slides if isinstance(bag, CaseBag) else [bag]
