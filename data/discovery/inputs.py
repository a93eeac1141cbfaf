"""What there is to caption at some paths: slides and the cases that they make, or photos. No table need list them.

Unless --cases names one, the table is the nearest captions.csv in or above a folder, if it is about that folder.
Another study's table can have ids that happen to begin these files' names, and would then merge or split patients.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from PIL import Image

from ..errors import INPUT_ERRORS, InputError
from ..features import FEATURE_SUFFIXES
from ..images import listing
from ..tables.cells import Columns, Notice, examples, quiet
from ..tables.table import CaseTable, read_captioned_cases, read_cases
from .ids import INPUT_SUFFIXES, PICTURE_SUFFIXES, Closeness, are_numbers, slide_name, why_unread
from .slides import (
    KINDS,
    LISTED,
    TABLE_NAMES,
    Candidate,
    Contents,
    Source,
    by_id,
    candidate,
    candidates_in,
    case_of,
    check_exists,
    name_loose_matches,
    of_one_kind,
    prepare,
    resolve,
    slides_of,
)
from .walk import (
    CONTAINERS,
    DEPTH,
    LARGEST_PATCH,
    NO_TABLE,
    Folder,
    LeftOut,
    folders_below,
    is_dicom,
    name_left_out,
    refuse_lfs_pointers,
    walk,
)

NO_CASES = "none"  # for --cases: every slide by itself
MOST = 0.75  # of a table's ids must have files for it to be about a folder,
LONG_ID = 8  # unless the ids have this many characters, and cannot match by chance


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
        notice: Notice = quiet,
        columns: Columns | None = None,
    ) -> None:
        self.layout = layout
        self.patch_size = patch_size
        self.kinds = list(KINDS) if features else ["patches", "slide", "features"]  # the model's first
        self.joins_cases = cases != NO_CASES
        self.named_table = read_cases(cases, columns) if cases and self.joins_cases else None
        if columns and not self.named_table:
            raise InputError("--columns is for the table that --cases names; give that too")
        self.notice = notice
        self._nearby = _NearbyTables(notice)
        self._slides_beside = cache(self._list_slides)

    def find(self, paths: Sequence[Path]) -> list[Contents]:
        """One for each path. A case whose slides are under several paths is in the first of them."""
        found = resolve(paths, self._table_for, self.layout, self.patch_size, self.kinds)
        unread: list[Candidate] = []
        for contents in found:
            contents.candidates.sort(key=lambda one: one.path.split(os.sep))
            if contents.folders and not contents.error:
                with contents.catching():
                    unread += self._note_lost(contents)

        # A case stands where its first slide stood.
        cases = self._cases(found, unread) if self.joins_cases else {}
        for contents in found:
            for one in contents.used:
                if source := cases.get(one, _lacking(one.source, one.nested)):
                    contents.sources.append(source)
                is_level = not contents.folders and one.kind == "slide" and is_dicom(one.path)
                contents.may_join_others |= one in cases or is_level
        name_left_out([one for contents in found for one in contents.left_out], self.notice)
        return found

    def _table_for(self, folder: str) -> CaseTable:
        return self.named_table or self._nearby.table_for(folder)

    def _note_lost(self, contents: Contents) -> list[Candidate]:
        """Move what may be a slide from `left_out` to `lost`, for a result that says why. Returns those slides."""
        names = {one.name for one in contents.candidates}
        patches_in = {one.path: one.files for one in contents.used}
        unread = []
        left_out = []
        for one in contents.left_out:
            folder = os.path.dirname(one.path)
            patches = patches_in.get(folder if folder in patches_in or self.layout != "one" else str(contents.path))
            if one.stands_for.lower().endswith(PICTURE_SUFFIXES) and patches is not None:
                if slide_name(one.stands_for) not in map(slide_name, map(os.path.basename, patches)):
                    patches.append(one.path)  # reading it fails, so the slide's result names the tissue that it lacks
            elif one.stands_for:
                slide = self._unread_slide(one)
                if slide.name not in names:
                    unread.append(slide)
                    if one.fails and slide.name not in contents.lost:
                        contents.lost[slide.name] = f"{one.path}: {one.why}"
                        continue
            left_out.append(one)
        contents.left_out = left_out

        if not contents.candidates and not contents.lost:
            others = _but_for(left_out)
            raise InputError(f"{contents.path}: holds no images, slide files or feature files{others}; check the path")
        return unread

    def _unread_slide(self, one: LeftOut) -> Candidate:
        """The slide that it would be, if it could be read."""
        folder = os.path.dirname(one.path) or "."
        file = one.stands_for.lower()
        name = slide_name(one.stands_for) if file.endswith(INPUT_SUFFIXES) else one.stands_for
        kind = "features" if file.endswith(FEATURE_SUFFIXES) else "slide"
        return candidate(Folder(folder, table=self._table_for(folder)), kind, [one.path], name)

    def _cases(self, found: list[Contents], unread: list[Candidate]) -> dict[Candidate, Source | None]:
        """The first slide of each case -> that case, and its other slides -> None."""
        slides = [one for contents in found for one in contents.used]
        members_of: dict[tuple[CaseTable, str], list[Candidate]] = defaultdict(list)
        for (table, id), own in by_id(slides).items():
            if own[0].is_of_a_case:
                members_of[table, table.bag_of.get(id, id)] += own

        is_alone = len(slides) == 1 and not self.named_table  # then it keeps its own name
        if not is_alone:
            joined = [one for members in members_of.values() for one in members]
            remedy = f"--cases {NO_CASES} captions each slide alone"
            name_loose_matches(joined, lambda line: self.notice(f"{line} ({remedy})"))

        walked = {folder.path for contents in found for folder in contents.folders}
        cases: dict[Candidate, Source | None] = {}
        for (table, name), members in members_of.items():
            members = of_one_kind(members, self.kinds)
            by_name: dict[str, Candidate] = {}
            for one in members:
                first = by_name.setdefault(one.name, one)
                if first is not one:
                    raise InputError(
                        f"{first.path} and {one.path} are two slides of one name; name one of their folders"
                    )

            missing = self._missing(table.ids_of.get(name, [name]), members, unread, walked)
            own_slides = [one.source for one in members]
            cases.update(dict.fromkeys(members))
            cases[members[0]] = _lacking(own_slides[0], missing) if is_alone else case_of(name, own_slides, missing)
        return cases

    def _missing(self, ids: list[str], members: list[Candidate], unread: list[Candidate], walked: set[str]) -> set[str]:
        """What a case of these ids lacks: the table's other rows, and files that go with it by their name or folder."""
        missing = set(ids) - {one.id for one in members}
        missing.update(folder for one in members for folder in one.nested)

        parts = [one for one in members if one.closeness == Closeness.PART]
        others = [one for one in unread if parts and one.id in ids]
        for member in parts:
            if member.home not in walked:
                beside = self._slides_beside(member.home or ".", os.path.isdir(member.path))
                others += [one for id in ids for one in beside[id] if one.kind == member.kind]
        return missing | ({one.name for one in others} - {one.name for one in members})

    def _list_slides(self, home: str, in_folders: bool) -> dict[str, list[Candidate]]:
        """By id, the slides that lie directly in `home` or, `in_folders`, in its subfolders too."""
        slides = defaultdict(list)
        with suppress(*INPUT_ERRORS):  # the folder was not asked for
            folders = walk(home, self._table_for(home).ids, depth=int(in_folders))
            prepare(folders, self._table_for, self.layout)
            for folder in folders:
                readable = candidates_in(folder, self.layout, self.patch_size)
                unread = [one for one in folder.left_out if one.stands_for.lower().endswith(INPUT_SUFFIXES)]
                for one in [*readable, *map(self._unread_slide, unread)]:
                    slides[one.id].append(one)
        return slides


def _lacking(slide: Source, missing: Collection[str]) -> Source:
    """A slide that lacks something is a case of one, since a case's result names what it lacks."""
    return case_of(slide.id, [slide], missing) if missing else slide


def _but_for(left_out: list[LeftOut]) -> str:
    """For the error that a folder holds nothing: what it does hold."""
    return f" but the likes of {left_out[0].path} ({left_out[0].why})" if left_out else ""


def same_id(first: Source, second: Source) -> str:
    """What to tell someone whose two inputs have one id."""
    files = [*first.files[:1], *second.files[:1]]
    both = f"two inputs have the id {first.id!r} ({examples(files)})"
    paths = [Path(os.path.abspath(file)).parent.parts for file in files]
    folders = next((names for names in zip(*paths, strict=False) if len(set(names)) > 1), None)
    if not folders:
        return f"{both}; rename one"
    return (
        f"{both}; if each folder is a case, list their names ({', '.join(folders)}, ...) in a file, one a line, "
        "and give the folder above them with --cases FILE; otherwise rename one, or name one folder"
    )


def reading_of(sources: list[Source], path: Path | str) -> str:
    """How a SlideFinder read a path, in words, with the flag that says otherwise."""
    first = sources[0]
    count = len(sources)
    if any(source.slides for source in sources):
        slides = sum(len(slides_of(source)) for source in sources)
        return f"{count:,} cases of {slides:,} slides, such as {first.id} with {len(slides_of(first))}"
    if first.kind != "patches":
        return "one slide" if count == 1 else f"{count} slides, such as {first.files[0]}"
    if count > 1:
        return f"{count} slides, such as {first.id} with {len(first.files)} patches (--layout one makes it one)"

    reading = f"one slide of {len(first.files)} patches"
    if Path(path).is_dir() and first.files and "_" in os.path.basename(first.files[0]):
        reading += " (--layout many splits it by {id}_{hash})"
    return reading


# The table near a folder


class _NearbyTables:
    """Reads each table once, and judges each folder once."""

    def __init__(self, notice: Notice) -> None:
        self.notice = notice
        self.table_for = cache(self._table_for)
        self.table_in = cache(self._table_in)
        self.is_about = cache(self._is_about)
        self.slides_below = cache(_slides_below)

    def _table_for(self, name: str) -> CaseTable:
        folder = Path(os.path.abspath(name))
        homes = [folder, *folder.parents][: DEPTH + 1]  # from which training would look into this folder
        table = next(filter(None, map(self.table_in, homes)), NO_TABLE)
        if table.folder is None:
            return NO_TABLE

        # A table is about its own folder, about features/ and the like, and about the folders of its ids.
        parts = folder.relative_to(table.folder).parts
        branch = _branch(parts)
        if not branch or table.ids.has(branch[-1]):
            return table

        # Any other folder must show it. Where no name has an id, the table would change nothing.
        names = [*parts, *(listing(folder) if os.access(folder, os.R_OK) else ())]
        if any(map(table.ids.has, names)) and self.is_about(table, branch):
            return table
        return NO_TABLE

    def _table_in(self, folder: Path) -> CaseTable | None:
        for path in (folder / name for name in TABLE_NAMES):
            try:
                if os.path.isfile(path):
                    return replace(read_captioned_cases(path), folder=folder)
            except INPUT_ERRORS as error:
                self.notice(f"slides go by their own names, as the table near them cannot be read: {error}")
        return None

    def _is_about(self, table: CaseTable, branch: tuple[str, ...]) -> bool:
        """Whether the slides in the folder `branch`, below the table's, are the table's own."""
        assert table.folder is not None
        by_branch, of_id = self.slides_below(table)
        inside = set(by_branch[branch])
        matched = [one for one in inside if one.id]
        if not matched:
            return False

        # They are not if the table has other files for these ids,
        doubled = 0
        for one in matched:
            doubled += any(other not in inside and _doubles(other, one) for other in of_id[one.id])

        # or if the names may match by chance: only some of the ids do, or only some of the files named like 1_0.jpg.
        some_ids = len(of_id) < MOST * len(table.ids)
        some_files = are_numbers([os.path.basename(one.path) for one in matched]) and len(matched) < MOST * len(inside)
        are_long = all(len(one.id) >= LONG_ID for one in matched)
        if 2 * doubled < len(matched) and (are_long or not (some_ids or some_files)):
            return True
        self.notice(
            f"the table in {table.folder} seems to be about other slides than those in "
            f"{table.folder.joinpath(*branch)}; --cases would apply it"
        )
        return False


def _branch(parts: tuple[str, ...]) -> tuple[str, ...]:
    """A path below a table, up to its first name that is not features/ or the like. Empty if it has no such name."""
    for depth, part in enumerate(parts, 1):
        if part.lower() not in CONTAINERS:
            return parts[:depth]
    return ()


def _slides_below(table: CaseTable) -> tuple[dict[tuple[str, ...], list[Candidate]], dict[str, list[Candidate]]]:
    """All the slides that training on a table would look at: by their `_branch`, and by their id if they have one."""
    by_branch = defaultdict(list)
    of_id = defaultdict(list)
    folders = walk(str(table.folder), table.ids)
    prepare(folders, lambda _: table, LISTED)
    for folder in folders:
        with suppress(*INPUT_ERRORS):  # if this folder is captioned, that says what is wrong
            for one in candidates_in(folder, LISTED, LARGEST_PATCH):
                by_branch[_branch(folder.parts)].append(one)
                if one.id:
                    of_id[one.id].append(one)
    return by_branch, of_id


def _doubles(other: Candidate, slide: Candidate) -> bool:
    """Of two slides with one id: whether the `other` would do as well. Two slides of one case are both needed."""
    if other.kind != slide.kind or other.closeness > slide.closeness:
        return False
    return other.closeness != Closeness.PART or other.name == slide.name


# Photos


def find_photos(paths: Sequence[Path], notice: Notice = quiet) -> list[Contents]:
    """For each path: the photo that it is, or all those below that folder.

    A photo's id is its path below the folder that was given. Where the paths given would make one id stand for two
    photos, or two for one, the ids are the paths below the folder that holds them all.
    """
    found = [Contents(path) for path in paths]
    for contents in found:
        with contents.catching():
            _find_photos_at(contents)
    name_left_out([one for contents in found for one in contents.left_out], notice)

    homes = [Path(os.path.abspath(path if os.path.isdir(path) else path.parent)) for path in paths]
    file_of: set[tuple[str, str]] = set()
    for home, contents in zip(homes, found, strict=True):
        ids = [*(source.id for source in contents.sources), *contents.lost]
        file_of.update((id, os.path.join(home, id)) for id in ids)
    if len(file_of) == len({id for id, _ in file_of}) == len({file for _, file in file_of}):
        return found

    above = os.path.commonprefix([home.parts for home in homes])
    notice(f"as names repeat, each photo's id is its path below {Path(*above)}")
    for home, contents in zip(homes, found, strict=True):
        start = Path(*home.parts[len(above) :])
        contents.sources = [source._replace(id=(start / source.id).as_posix()) for source in contents.sources]
        contents.lost = {(start / id).as_posix(): why for id, why in contents.lost.items()}
    return found


def _find_photos_at(contents: Contents) -> None:
    path = contents.path
    check_exists(path)
    if not path.is_dir():
        # Of a camera's raw file, Pillow would read the thumbnail. A plugin may have taught it HEIC.
        if why_unread(path) and path.suffix.lower() not in Image.registered_extensions():
            raise InputError(f"{path}: {why_unread(path)}")
        contents.sources = [Source(path.name, "photo", [str(path)])]
        return

    photos = []
    for folder in list(folders_below(str(path))):
        for name, file in zip(folder.images, folder.paths(folder.images), strict=True):
            photos.append(Source("/".join([*folder.parts, name]), "photo", [file]))
        for file in folder.paths([*folder.scans, *folder.dicom, *folder.features]):
            contents.left_out.append(LeftOut(file, "slides and features are not photos"))
        for one in folder.left_out:
            name = one.stands_for.lower()
            if name.endswith(PICTURE_SUFFIXES) or (one.fails and not name.endswith(INPUT_SUFFIXES)):  # or an album
                contents.lost[Path(one.path).relative_to(path).as_posix()] = f"{one.path}: {one.why}"
            else:
                contents.left_out.append(one)

    if not photos and not contents.lost:
        raise InputError(f"{path}: holds no photos{_but_for(contents.left_out)}; check the path")
    if len(photos) > 1:
        refuse_lfs_pointers([photo.files[0] for photo in photos])
    contents.sources = photos
