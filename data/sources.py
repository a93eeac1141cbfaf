"""From walked folders to slides, and from slides to the ids of a table. Training and captioning share every step."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from .errors import InputError
from .ids import Closeness, Ids, Match, slide_name, stem
from .kinds import LARGEST_PATCH, dicom_slides, file_kind, hold_the_same, scans_among
from .tiles import are_numbers, guess_slides, slides_by_table, sure_slides
from .walk import CONTAINERS, Folder, LeftOut

KINDS = {"features": "feature files", "patches": "sets of patches", "slide": "slide files"}  # preferred first
IS_TWIN = "the same slide is used from another file"


class Source(NamedTuple):
    """The files of one slide or photo."""

    id: str
    kind: str  # a key of KINDS, or "photo"
    files: list[str]


class Case(Source):
    """The slides that share a report, all of one kind. As a Source, it has the files of them all."""

    slides: list[Source]
    missing: list[str]  # the names of the slides that it is known to have, and that are not among those

    @classmethod
    def of(cls, id: str, slides: Sequence[Source], missing: Iterable[str] = ()) -> Self:
        case = cls(id, slides[0].kind, [file for slide in slides for file in slide.files])
        case.slides = list(slides)
        case.missing = sorted(set(missing))
        return case


def slides_of(source: Source) -> list[Source]:
    """A case's slides, or the one slide itself."""
    return source.slides if isinstance(source, Case) else [source]


def missing_from(source: Source) -> list[str]:
    return source.missing if isinstance(source, Case) else []


def renamed(source: Source, id: str) -> Source:
    return Case.of(id, source.slides, source.missing) if isinstance(source, Case) else source._replace(id=id)


@dataclass(frozen=True, eq=False)
class Found:
    """A slide as it lies on disk, under its own name."""

    source: Source
    path: str  # its file or folder; of patches that share a folder with others', the first
    folders: tuple[str, ...]  # the names of those that it lies in, from the root down
    match: Match | None = None  # the id that it belongs to
    is_doubtful: bool = False  # its patches are named unlike those of the other ids

    @property
    def home(self) -> str:
        return os.path.dirname(self.path)

    @property
    def closeness(self) -> Closeness:
        return self.match.closeness if self.match else Closeness.EXACT

    def left_out(self, why: str) -> list[LeftOut]:
        return [LeftOut(file, why) for file in self.source.files]


def slides_in(folder: Folder, ids: Ids, layout: str = "auto", largest_patch: int = LARGEST_PATCH) -> list[Found]:
    """The slides that a folder's own files make, each with its id, if it has one among the `ids`.

    `layout` is auto, or one or many to say how many slides its patches are. With "listed", only the slides that have
    an id will be used, so the names of the others are not worth a question.
    """
    scans = set() if layout == "one" else scans_among(folder.path, folder.images, largest_patch)
    patches = [name for name in folder.images if name not in scans]

    found = []
    for kind, names in (("features", folder.features), ("slide", sorted([*folder.scans, *scans]))):
        for name, path in zip(names, folder.paths(names), strict=True):
            found.append(Found(Source(slide_name(name), kind, [path]), path, folder.parts))
    found += _dicom_slides(folder, ids)
    found += _patch_slides(folder, patches, ids, layout, largest_patch) if patches else []
    return [with_id(one, ids) for one in found]


def _whole_folder(folder: Folder, kind: str, files: list[str]) -> Found:
    """A slide that goes by its folder's name."""
    return Found(Source(folder.name, kind, files), folder.path, folder.parts[:-1])


def _dicom_slides(folder: Folder, ids: Ids) -> list[Found]:
    """A DICOM slide has a file for each level. It goes by its folder's name, if it has a folder to itself."""
    slides = dicom_slides(folder.paths(folder.dicom))
    found = []
    for files in slides:
        names = sorted(slide_name(os.path.basename(file)) for file in files)
        listed = [name for name in names if name in ids]
        is_own_folder = bool(folder.parts) and folder.name.lower() not in CONTAINERS
        if len(slides) == 1 and not listed and (len(files) > 1 or is_own_folder):
            found.append(_whole_folder(folder, "slide", files))
        else:
            found.append(Found(Source((listed or names)[0], "slide", files), files[0], folder.parts))
    return found


def _patch_slides(folder: Folder, names: list[str], ids: Ids, layout: str, largest_patch: int) -> list[Found]:
    """A folder's patches as one slide, or as the several that their names tell of."""
    whole = _whole_folder(folder, "patches", folder.paths(names))
    if layout == "one" or (folder.parts and ids.same(folder.name, folder.path)):
        return [whole]

    # The table knows some of the names. A folder within a case is one slide, unless they are of other cases.
    doubtful: list[str] = []
    only_numbered = not folder.numbers_are_ids and are_numbers(names)
    slide_of = slides_by_table(names, ids, doubtful) if ids and not only_numbered else {}
    case = with_id(whole, ids).match if folder.parts else None
    if case and (are_numbers(names) or set(slide_of.values()) <= {case.id}):
        return [whole]

    # The others go by the look of their names.
    others = [name for name in names if name not in slide_of]
    guessed = _guess(folder, others, layout, among_listed=bool(slide_of)) if others else []
    if guessed is None and not slide_of:
        return [whole]
    slide_of.update(zip(others, guessed or [folder.name] * len(others), strict=True))

    files = defaultdict(list)
    for name, path in zip(names, whole.source.files, strict=True):
        files[slide_of[name]].append(path)
    doubted = {slide_of[name] for name in doubtful}
    found = []
    for slide, paths in files.items():
        # An image that is all of its slide is worth opening, as it may be a scan that weighs little.
        is_alone = len(paths) == 1 and slide == stem(os.path.basename(paths[0]))
        kind = "slide" if is_alone and file_kind(paths[0], largest_patch) == "slide" else "patches"
        found.append(Found(Source(slide, kind, paths), paths[0], folder.parts, is_doubtful=slide in doubted))
    return found


def _guess(folder: Folder, names: list[str], layout: str, among_listed: bool) -> list[str] | None:
    """The slide of each patch that no table knows, or None if they are the one slide that the folder is."""
    if among_listed:
        return guess_slides(folder.path, names, "many")
    if layout == "listed":
        return None
    if not folder.parts or folder.name.lower() in CONTAINERS:
        return guess_slides(folder.path, names, layout)

    # Any other subfolder is one slide, unless its patches plainly name several others.
    slides = set(sure_slides(names) or [])
    if len(slides) > 1 and all(slides) and not all(slide.startswith(folder.name) for slide in slides):
        return sure_slides(names)
    return None


def with_id(found: Found, ids: Ids) -> Found:
    """The slide with the id that it has by its own name, by a folder that it lies in, or by its name's beginning."""
    if not ids:
        return found
    source = found.source
    file = os.path.basename(found.path)
    spellings = [file, stem(file)] if len(source.files) == 1 and source.id == slide_name(file) else []
    name = next((name for name in spellings if name in ids), source.id)
    own = ids.same(name, os.path.join(found.home, name))

    for depth in reversed(range(len(found.folders))):
        case = ids.same(found.folders[depth], "/".join(found.folders[: depth + 1]))
        if case is None:
            continue
        if own and own.id != case.id and not own.id.startswith(case.id):
            raise InputError(f"{found.path} could be {own.id!r}, or a slide of {case.id!r}; rename it or its folder")
        if own and own.id != case.id:
            break

        # Slides in the folders of two cases may have one name, so theirs is put in front.
        words = [part for part in found.folders[depth:] if part not in CONTAINERS and not part.endswith("_files")]
        name = source.id if source.id.startswith(found.folders[depth]) else "_".join([*words, source.id])
        return replace(found, source=source._replace(id=name), match=Match(case.id, Closeness.PART))
    return replace(found, match=own or ids.beginning(source.id))


def closest(slides: Sequence[Found]) -> list[Found]:
    """Of the slides that belong to one id, those that count. Two other spellings of it are one too many."""
    best = min(one.closeness for one in slides)
    kept = [one for one in slides if one.closeness == best]
    others = [one for one in kept if one.source.id != kept[0].source.id]
    if others and best == Closeness.SPELLING:
        assert kept[0].match
        raise InputError(f"{kept[0].path} and {others[0].path} could both be {kept[0].match.id!r}; rename one to that")
    return kept


class Twins:
    """Tells whether two slides of one name and kind are one. One pair of files speaks for their two folders."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], bool] = {}

    def are_one(self, first: Found, second: Found) -> bool:
        if not first.source.files or not second.source.files:
            return False
        if first.home == second.home and first.source.kind != "patches":
            return True
        homes = (first.home, second.home)
        if homes not in self._known:
            self._known[homes] = hold_the_same(first.source.kind, first.source.files[0], second.source.files[0])
        return self._known[homes]

    def once_each(self, slides: Iterable[Found], left_out: list[LeftOut]) -> list[Found]:
        """The first of each set of twins. The others are added to `left_out`."""
        kept = []
        by_name: dict[str, list[Found]] = defaultdict(list)
        for one in slides:
            namesakes = by_name[one.source.id]
            if namesakes and self.are_one(namesakes[0], one):
                left_out += one.left_out(IS_TWIN)
            else:
                namesakes.append(one)
                kept.append(one)
        return kept


def source_of(id: str, slides: Sequence[Found]) -> Source:
    """What is read for an id: its one slide, or the case of those that are part of it."""
    if len(slides) == 1 and slides[0].closeness != Closeness.PART:
        return slides[0].source._replace(id=id)
    return Case.of(id, sorted((one.source for one in slides), key=lambda slide: slide.id))


def loose_matches(slides: Iterable[Found]) -> list[str]:
    """What to announce of the slides that do not simply have their id's name."""
    respelled = []
    parts = []
    doubtful = []
    for one in slides:
        if one.match and one.closeness == Closeness.SPELLING:
            respelled.append(f"{one.path} is {one.match.id!r}")
        if one.match and one.closeness == Closeness.PART:
            parts.append(f"{one.path} is of {one.match.id!r}")
        if one.is_doubtful:
            doubtful.append(f"{one.path} is of {one.source.id!r}")

    lines = []
    if respelled:
        lines.append(f"{len(respelled):,} names are spelled otherwise in the table: {respelled[0]}")
    if parts:
        lines.append(f"{len(parts):,} slides go with an id by their folder or the start of their name: {parts[0]}")
    if doubtful:
        lines.append(f"the patches of {len(doubtful):,} ids are named unlike the rest; check that {doubtful[0]}")
    return lines
