"""The slides and cases at the paths that are given for captioning. Here no table need list them."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .cases import read_cases
from .errors import INPUT_ERRORS, InputError
from .holdings import Holding, but_for, check_exists
from .ids import Closeness, Ids, slide_name
from .kinds import LARGEST_PATCH, UNREAD_PICTURES, dicom_series, file_kind, is_dicom, largest_lone_patch, why_unread
from .nearby_tables import NO_TABLE, NearbyTables, Table, has_id
from .sources import (
    IS_TWIN,
    KINDS,
    Case,
    Found,
    Source,
    Twins,
    closest,
    loose_matches,
    missing_from,
    slides_in,
    slides_of,
    with_id,
)
from .walk import CONTAINERS, IS_PREVIEW, Folder, LeftOut, drop_pictures_of_slides, is_preview, name_left_out, walk

NO_CASES = "none"  # for --cases: every slide by itself
IS_NESTED = "they lie below a slide's own patches; name their folder to caption them"


class _Walk(NamedTuple):
    folders: list[Folder]
    left_out: list[LeftOut]


class _Slide(NamedTuple):
    found: Found
    table: Table
    holding: Holding  # of the path under which it was found
    is_named: bool  # that path is this slide alone


class SlideFinder:
    """The slides and cases at some paths, for a model of patches `patch_size` wide or, with `features`, of features.

    `layout` is auto, or one or many to say how many slides a folder of patches is. `cases` is a table of ids, or
    NO_CASES; without it, a captions.csv near each folder tells the cases.
    """

    def __init__(
        self,
        layout: str,
        patch_size: int,
        features: bool = False,
        cases: Path | str | None = None,
        notice: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.layout = layout
        self.patch_size = patch_size
        self.kinds = list(KINDS) if features else ["patches", "slide", "features"]  # the model's first
        self.joins_cases = cases != NO_CASES
        self.named_table = Table.of(read_cases(cases)) if cases and self.joins_cases else None
        self.notice = notice
        self.left_out: list[LeftOut] = []
        self._nearby = NearbyTables(notice)
        self._lost: dict[str, list[Found]] = defaultdict(list)  # by id, the slides in formats that are not read
        self._nested: dict[str, list[str]] = defaultdict(list)  # by a slide's folder, those of patches below it
        self._slides_beside = cache(self._list_slides)
        self._twins = Twins()

    def find(self, paths: Sequence[Path]) -> list[Holding]:
        """One for each path. A case whose slides are under several paths is in the first of them."""
        holdings = [Holding() for _ in paths]

        # Walk all the folders first, since one may hold the previews of another's slides.
        walks: dict[Path, _Walk] = {}
        for path, holding in zip(paths, holdings, strict=True):
            with holding.catching():
                check_exists(path)
                if os.path.isdir(path) and path.suffix.lower() != ".zarr":
                    walks[path] = self._walk(path)
        folders = [folder for walked in walks.values() for folder in walked.folders]
        drop_pictures_of_slides(folders, self._has_id, self.left_out)

        slides: list[_Slide] = []
        for path, holding in zip(paths, holdings, strict=True):
            with holding.catching():
                if path in walks:
                    slides += self._slides_at(path, walks[path], holding)
                elif not holding.error:
                    slides.append(self._file(path, holding))

        slides = self._once_each(slides)
        if self.joins_cases:
            self._join_cases(slides, {folder.path for folder in folders})
        else:
            for slide in slides:
                slide.holding.sources.append(slide.found.source)
        for holding in holdings:
            holding.sources = [self._lacking_nested(source) for source in holding.sources]
        name_left_out(self.left_out, self.notice)
        return holdings

    def _lacking_nested(self, source: Source) -> Source:
        """The patches in a folder below a slide's own are not read, and may be the rest of it."""
        slides = slides_of(source)
        homes = [os.path.dirname(slide.files[0]) for slide in slides if slide.kind == "patches" and slide.files]
        nested = [folder for home in homes for folder in self._nested.get(home, ())]
        return Case.of(source.id, slides, [*missing_from(source), *nested]) if nested else source

    def _walk(self, path: Path) -> _Walk:
        table = self._table_for(str(path))
        if self.layout == "auto" and is_preview(path.name) and path.name not in table.ids:
            raise InputError(f"{path}: {IS_PREVIEW}; if these are patches, give --layout one or --layout many")
        left_out: list[LeftOut] = []
        return _Walk(walk(str(path), table.ids, left_out), left_out)

    def _has_id(self, folder: Folder) -> bool:
        return has_id(folder.name, self._table_for(folder.path).ids, folder.path)

    def _slides_at(self, path: Path, walked: _Walk, holding: Holding) -> list[_Slide]:
        left_out = list(walked.left_out)
        slides = self._slides_in(walked.folders, holding, left_out)

        self._note_lost(left_out, slides, holding)
        if not slides and not holding.lost:
            others = but_for(left_out)
            raise InputError(f"{path}: holds no images, slide files or feature files{others}; check the path")

        # As one slide, a folder includes the patches in its subfolders.
        if self.layout == "one" and len(slides) > 1 and all(slide.found.source.kind == "patches" for slide in slides):
            slides.sort(key=lambda slide: slide.found.path == str(path))
            files = [file for slide in slides for file in slide.found.source.files]
            source = Source(os.path.basename(os.path.abspath(path)), "patches", files)
            return [_Slide(Found(source, str(path), ()), NO_TABLE, holding, is_named=True)]
        return [slide._replace(is_named=len(slides) == 1) for slide in slides]

    def _note_lost(self, left_out: list[LeftOut], slides: list[_Slide], holding: Holding) -> None:
        """What cannot be read gets a result that says so, unless it is a patch or is there in another format."""
        names = {slide.found.source.id for slide in slides}
        patches_in = {slide.found.path: slide.found.source.files for slide in slides}
        for one in left_out:
            folder, file = os.path.split(one.path)
            name = slide_name(file) if why_unread(file) else file
            if file.lower().endswith(UNREAD_PICTURES) and folder in patches_in:
                if name not in map(slide_name, map(os.path.basename, patches_in[folder])):
                    patches_in[folder].append(one.path)  # it is tissue that the slide's result must own up to
                self.left_out.append(one)
            elif one.is_lost and name not in names and name not in holding.lost:
                holding.lost[name] = f"{one.path}: {one.why}"
                lost = self._with_id(Path(one.path), Source(name, "slide", [one.path]))
                if lost.match:
                    self._lost[lost.match.id].append(lost)
            else:
                self.left_out.append(one)

    def _with_id(self, path: Path, source: Source) -> Found:
        table = self._table_for(str(path.parent))
        return with_id(Found(source, str(path), _folders_to(path.parent, table)), table.ids)

    def _file(self, path: Path, holding: Holding) -> _Slide:
        kind = file_kind(path, largest_lone_patch(self.patch_size))
        if not kind:
            why = why_unread(path.name) or "not an image, a slide file or a feature file; see docs/data.md"
            raise InputError(f"{path}: {why}")
        source = Source(slide_name(path.name), kind, [str(path)])
        if kind == "patches":  # a patch that is named by itself is no slide of a case
            return _Slide(Found(source, str(path), ()), NO_TABLE, holding, is_named=True)
        holding.may_join_others = kind == "slide" and is_dicom(path)
        return _Slide(self._with_id(path, source), self._table_for(str(path.parent)), holding, is_named=True)

    def _slides_in(self, folders: list[Folder], holding: Holding, left_out: list[LeftOut]) -> list[_Slide]:
        """In the order of their paths."""
        slides = []
        slide_folders: dict[str, str] = {}  # each subfolder of one slide's patches, and each below it -> that subfolder
        for folder in folders:
            table = self._table_for(folder.path)
            if folder.is_empty and folder.parts and not is_preview(folder.name):
                source = Source(folder.name, "patches", [])  # it fails in its turn
                slides.append(_Slide(Found(source, folder.path, ()), NO_TABLE, holding, is_named=False))

            outer = slide_folders.get(os.path.dirname(folder.path))
            if outer:
                slide_folders[folder.path] = outer
            for found in self._own_slides(folder, table):
                is_patch_folder = found.path == folder.path and found.source.kind == "patches" and bool(folder.parts)
                if is_patch_folder and outer and not (found.match and found.closeness != Closeness.PART):
                    left_out += found.left_out(IS_NESTED)
                    self._nested[outer].append(folder.path)
                    continue
                if is_patch_folder and folder.name.lower() not in CONTAINERS:
                    slide_folders[folder.path] = folder.path
                slides.append(_Slide(found, table, holding, is_named=False))
        return sorted(slides, key=lambda slide: slide.found.path.split(os.sep))

    def _own_slides(self, folder: Folder, table: Table) -> list[Found]:
        largest_patch = max(LARGEST_PATCH, self.patch_size)
        above = _folders_to(Path(folder.path), table, len(folder.parts))

        # A new slide's 1.jpg and 2_3.jpg are not the slides 1 and 2 of a table that happens to lie near.
        is_flat_set = not folder.parts and any("_" in name for name in folder.images)
        folder.numbers_are_ids = folder.name.lower() in CONTAINERS or not above or is_flat_set

        # A given folder that has an id is read as it is when its parent is given.
        if not folder.parts and above and self.layout == "auto" and table.ids.match(folder.name, folder.path):
            folder = replace(folder, parts=above)
        found = slides_in(folder, table.ids, self.layout, largest_patch)
        return [_placed(one, folder, above, table.ids) for one in found]

    def _table_for(self, folder: str) -> Table:
        return self.named_table or self._nearby.table_for(folder)

    def _once_each(self, slides: list[_Slide]) -> list[_Slide]:
        """Without the other forms of a slide that a folder holds, and the other levels of a DICOM slide."""
        namesakes: dict[tuple[str, object], list[Found]] = defaultdict(list)
        for slide in slides:
            found = slide.found
            if not slide.is_named:
                namesakes[found.source.id, found.match.id if found.match else None].append(found)
            elif found.source.kind == "slide" and is_dicom(found.path):
                namesakes[found.home, dicom_series(found.path) or found.path].append(found)

        dropped = set()
        for copies in namesakes.values():
            if len(copies) == 1:
                continue
            usable = sorted(self._of_one_kind(copies), key=lambda one: one.closeness)
            are_levels = copies[0].source.id != copies[-1].source.id
            kept = usable[:1] if are_levels else self._twins.once_each(usable, [])
            for found in copies:
                if found not in kept:
                    dropped.add(found)
                    self.left_out += found.left_out(IS_TWIN)
        return [slide for slide in slides if slide.found not in dropped]

    def _of_one_kind(self, slides: list[Found]) -> list[Found]:
        """Those of the kind that suits the model best."""
        kind = min((one.source.kind for one in slides), key=self.kinds.index)
        return [one for one in slides if one.source.kind == kind]

    def _join_cases(self, slides: list[_Slide], walked: set[str]) -> None:
        """Put each slide, or else its case, among the sources of its path. `walked` has the folders that were given."""
        by_id = defaultdict(list)
        for slide in slides:
            if slide.found.match:
                by_id[slide.table, slide.found.match.id].append(slide.found)

        # A slide with a closer namesake, or with none in the table, stays by itself.
        cases: dict[tuple[Table, str], list[Found]] = defaultdict(list)
        for (table, name), matches in by_id.items():
            members = closest(self._of_one_kind(matches))
            if name in table.bag_of or members[0].closeness == Closeness.PART:
                cases[table, table.bag_of.get(name, name)] += members
        is_alone = len(slides) == 1 and not self.named_table
        for line in loose_matches(one for members in cases.values() for one in members if not is_alone):
            self.notice(f"{line} (--cases {NO_CASES} captions each slide alone)")

        case_at: dict[Found, Source | None] = {}  # the case stands where its first slide stood
        for (table, name), members in cases.items():
            members = self._of_one_kind(members)
            missing = self._missing(table, name, members, walked)
            case_at.update(dict.fromkeys(members))
            if is_alone:  # one slide keeps its own name
                own = members[0].source
                case_at[members[0]] = Case.of(own.id, [own], missing) if missing else own
            else:
                case_at[members[0]] = self._case(name, members, missing)
        for slide in slides:
            slide.holding.may_join_others |= slide.found in case_at
            source = case_at.get(slide.found, slide.found.source)
            if source:
                slide.holding.sources.append(source)

    def _missing(self, table: Table, case: str, members: list[Found], walked: set[str]) -> set[str]:
        """The case's other slides: the table's rows for it, and files that go with it by their name or folder."""
        rows = table.rows_of.get(case, [case])
        missing = set(rows) - {one.match.id for one in members if one.match}

        parts = [one for one in members if one.closeness == Closeness.PART]
        others = [one for row in rows for one in self._lost[row]] if parts else []
        for member in parts:
            if member.home not in walked:
                beside = self._slides_beside(member.home or ".", os.path.isdir(member.path))
                others += [one for row in rows for one in beside[row] if one.source.kind == member.source.kind]
        return missing | ({one.source.id for one in others} - {one.source.id for one in members})

    def _list_slides(self, home: str, in_folders: bool) -> dict[str, list[Found]]:
        """By id, the slides that lie directly in `home` or, `in_folders`, in its subfolders too."""
        by_id = defaultdict(list)
        with suppress(*INPUT_ERRORS):  # the folder was not asked for
            folders = walk(home, self._table_for(home).ids, [], depth=int(in_folders))
            drop_pictures_of_slides(folders, self._has_id, [])
            for slide in self._slides_in(folders, Holding(), []):
                if slide.found.match:
                    by_id[slide.found.match.id].append(slide.found)
        return by_id

    def _case(self, name: str, members: list[Found], missing: set[str]) -> Case:
        by_name: dict[str, Found] = {}
        for one in self._twins.once_each(members, self.left_out):
            first = by_name.setdefault(one.source.id, one)
            if first is not one:
                raise InputError(f"{first.path} and {one.path} are two slides of one name; name one of their folders")
        return Case.of(name, [by_name[slide].source for slide in sorted(by_name)], missing)


def _folders_to(folder: Path, table: Table, walked: int = 0) -> tuple[str, ...]:
    """The names of the folders down to this one: from the table's, or else from the one that was given."""
    if table.path is None:
        return Path(os.path.abspath(folder)).parts[-walked - 1 :]
    return Path(os.path.abspath(folder)).relative_to(table.path.parent).parts


def _placed(found: Found, folder: Folder, above: tuple[str, ...], ids: Ids) -> Found:
    """A slide's id may rest on a folder above the one that was given."""
    if found.match or not ids:
        return found
    return with_id(replace(found, folders=above[:-1] if found.path == folder.path else above), ids)
