"""Which files make which slide, and which id of a table it has. Training and captioning both ask `resolve`.

Training then takes its table's slides (`match_table`), and captioning takes them all (inputs.py).
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..errors import INPUT_ERRORS, InputError, MissingFile
from ..images import listing
from ..tables.cells import Notice, examples
from ..tables.table import CaseTable
from .ids import (
    SCALE,
    Closeness,
    Ids,
    are_numbers,
    are_within_tile,
    composed,
    slide_name,
    slides_by_name,
    slides_by_table,
    stem,
    sure_slides,
)
from .walk import (
    CONTAINERS,
    IS_NO_BAG,
    IS_PREVIEW,
    LARGEST_PATCH,
    NO_TABLE,
    Folder,
    LeftOut,
    dicom_series,
    dicom_slides,
    drop_pictures_of_slides,
    file_kind,
    hold_the_same,
    is_dicom,
    is_preview,
    is_store,
    largest_lone_patch,
    name_left_out,
    parts_of,
    refuse_lfs_pointers,
    scans_among,
    unread,
    walk,
)

KINDS = {"features": "feature files", "patches": "sets of patches", "slide": "slide files"}  # preferred first

TABLE_NAMES = ("captions.csv", "captions.tsv")
OTHER_TABLE_NAMES = ("annotation.json", "captions.xlsx", "captions.xls", "captions.ods")
LISTED = "listed"  # training's layout: only the slides that its table lists are used

TableFor = Callable[[str], CaseTable]  # a folder -> the table that has a say in it


class Source(NamedTuple):
    """The files of one slide, case or photo."""

    id: str
    kind: str  # a key of KINDS, or "photo"
    files: list[str]  # of a case, those of all its slides
    slides: Sequence["Source"] = ()  # only a case has them
    missing: Sequence[str] = ()  # the names of the slides that a case is known to have, and that are not among those


def case_of(id: str, slides: Sequence[Source], missing: Iterable[str] = ()) -> Source:
    """The slides that share a report, all of one kind, in the order of their names."""
    slides = sorted(slides, key=lambda slide: slide.id)
    return Source(id, slides[0].kind, [file for slide in slides for file in slide.files], slides, sorted(set(missing)))


def slides_of(source: Source) -> Sequence[Source]:
    """A case's slides, or the one slide itself."""
    return source.slides or [source]


@dataclass(eq=False)
class Candidate:
    """A slide as it lies on disk, under its own name. Another form of it may be used in its place."""

    name: str
    kind: str
    files: list[str]
    path: str  # its file or folder; of patches that share a folder with others', the first
    folders: tuple[str, ...] = ()  # the names of those that it lies in; see Folder.lineage
    table: CaseTable = NO_TABLE
    id: str = ""  # the one in that table that it belongs to, if any
    closeness: Closeness = Closeness.EXACT  # to that id
    is_odd: bool = False  # its patches are named unlike those of the other ids
    nested: list[str] = field(default_factory=list)  # the folders of patches below its own, which are not read
    why_unused: str = ""

    @property
    def source(self) -> Source:
        return Source(self.name, self.kind, self.files)

    @property
    def home(self) -> str:
        return os.path.dirname(self.path)

    @property
    def is_of_a_case(self) -> bool:
        return self.closeness == Closeness.PART or self.id in self.table.bag_of


@dataclass
class Contents:
    """What one path holds. `resolve` finds its candidates, and inputs.py makes the sources to caption of them."""

    path: Path
    folders: list[Folder] = field(default_factory=list)  # none if the path is a file
    candidates: list[Candidate] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    error: Exception | None = None  # why the whole path fails
    sources: list[Source] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # id -> why, for inputs in it that cannot be read at all
    may_join_others: bool = False  # another path may hold more of its case, or another level of its DICOM slide

    @property
    def used(self) -> list[Candidate]:
        return [one for one in self.candidates if not one.why_unused]

    @contextmanager
    def catching(self) -> Iterator[None]:
        """A user's mistake in the block fails this path, and no other."""
        try:
            yield
        except INPUT_ERRORS as error:
            self.error = error


def resolve(
    paths: Sequence[Path], table_for: TableFor, layout: str, patch_size: int, kinds: Sequence[str] = tuple(KINDS)
) -> list[Contents]:
    """The slides at each path, each once, with their ids.

    `layout` is auto, one or many to say how many slides a folder of patches is, or LISTED. `patch_size` is the side of
    the model's patches. Of a slide's several forms, the one whose kind comes first in `kinds` is used.
    """
    # Walk all the folders first, since one may hold the previews of another's slides.
    found = [Contents(path) for path in paths]
    parts = {Path(composed(str(path.parent)), part) for path in paths for part in parts_of(path)}  # as in folder/*
    wanted = [contents for contents in found if Path(composed(str(contents.path))) not in parts]
    for contents in wanted:
        with contents.catching():
            contents.folders = _folders_at(contents.path, table_for, layout)
    prepare([folder for contents in found for folder in contents.folders], table_for, layout)

    # Make slides of the files.
    for contents in wanted:
        with contents.catching():
            if contents.folders:
                contents.candidates = _candidates_below(contents.folders, layout, patch_size)
            elif not contents.error:
                contents.candidates = [_file_candidate(contents.path, table_for, patch_size)]

    # Choose among them: by kind, by closeness to their id, and among the forms and the sets that hold one slide.
    if layout == LISTED:
        _keep_widest_kind([one for contents in found for one in contents.used])
    for contents in found:
        with contents.catching():
            if len(contents.used) > 1:  # one slide fails in its turn, under its own id
                refuse_lfs_pointers([file for one in contents.used for file in one.files])
        if contents.error:
            contents.candidates = []
    closest = _closest([one for contents in found for one in contents.used], kinds)
    _drop_twins(found, kinds)
    for contents in found:
        for one in contents.used:
            if one not in closest:  # beside s1.svs, s1_2.svs is a slide of its own
                one.id, one.closeness = "", Closeness.EXACT
        _keep_one_set(contents)

        contents.left_out = [one for folder in contents.folders for one in folder.left_out]
        for one in contents.candidates:
            if one.why_unused:
                contents.left_out += [LeftOut(file, one.why_unused) for file in one.files]
    return found


def by_id(candidates: Iterable[Candidate]) -> dict[tuple[CaseTable, str], list[Candidate]]:
    """Those that `resolve` has given an id, by their table and that id. Two other spellings of it are one too many."""
    groups = _grouped_by_id(candidates)
    for (_, id), (first, *others) in groups.items():
        for other in others:
            if first.closeness == Closeness.SPELLING and other.name != first.name:
                raise InputError(f"{first.path} and {other.path} could both be {id!r}; rename one to that")
    return groups


def name_loose_matches(slides: list[Candidate], notice: Notice) -> None:
    """Announce the slides that do not simply have their id's name."""
    if respelled := [f"{one.path} is {one.id!r}" for one in slides if one.closeness == Closeness.SPELLING]:
        notice(f"{len(respelled):,} names are spelled otherwise in the table: {respelled[0]}")
    if parts := [f"{one.path} is of {one.id!r}" for one in slides if one.closeness == Closeness.PART]:
        notice(f"{len(parts):,} slides go with an id by their folder or the start of their name: {parts[0]}")
    if odd := [f"{one.path} is of {one.name!r}" for one in slides if one.is_odd]:
        notice(f"the patches of {len(odd):,} ids are named unlike the rest; check that {odd[0]}")


def check_exists(path: Path) -> None:
    if not os.path.exists(path):
        cause = "a link that leads nowhere" if os.path.islink(path) else "no such file or folder"
        raise MissingFile(f"{path}: {cause}; check the path")


# Training: the slides of a table


def find_table(data: Path | str) -> Path:
    """The caption table that `data` stands for: itself, or captions.csv in that folder or in one directly below."""
    data = Path(data)
    if data.is_file():
        return data
    if not data.is_dir():
        raise MissingFile(f"{data}: no such folder; --data is the folder that holds captions.csv")
    subfolders = [data / name for name in listing(data) if os.path.isdir(data / name)]
    for folder in [data, *subfolders]:
        names = listing(folder) if os.access(folder, os.R_OK) else []
        for name in names:
            if name.lower() in TABLE_NAMES:
                return folder / name
    for name in listing(data):  # the reader refuses a workbook by its name
        if name.lower() in OTHER_TABLE_NAMES:
            return data / name
    raise MissingFile(f"{data} holds no captions.csv; add one with the columns id,subtype,text, or name the table")


def match_table(
    table: Path | str,
    ids: Sequence[str],
    notice: Notice,
    files: Path | str | None = None,
    largest_patch: int = LARGEST_PATCH,
) -> dict[str, Source]:
    """Each id's files, in the folder `files` or else the table's, or below it. All slides are of one kind."""
    root = Path(files or Path(table).parent)
    if not os.path.isdir(root):
        raise MissingFile(f"{root}: no such folder; --files is the folder that holds the slides or features")
    listed = CaseTable(Ids(ids), folder=Path(os.path.abspath(root)))
    (contents,) = resolve([root], lambda _: listed, LISTED, largest_patch)
    if contents.error:
        raise contents.error
    if not contents.used:
        unusable = [one for folder in contents.folders for one in folder.left_out]
        for one in sorted(unusable, key=lambda one: os.path.basename(one.path)):
            if one.why not in (IS_PREVIEW, IS_NO_BAG) and listed.ids.has(os.path.basename(one.path)):
                raise InputError(f"{one.path}: {one.why}")
        raise InputError(
            f"{table}: no id matches a file (an id is {ids[0]!r}, {_what_is_there(contents, unusable)}); "
            "name the files {id}_{anything}.jpg, {id}/*.jpg, {id}.svs or features/{id}.npy, or give --files"
        )

    # An id is its one slide, or the case of those that are part of it.
    sources = {}
    for (_, id), slides in by_id(contents.used).items():
        own = [one.source for one in slides]
        sources[id] = case_of(id, own) if slides[0].is_of_a_case else own[0]._replace(id=id)

    name_loose_matches(contents.used, notice)
    missing = [id for id in ids if id not in sources]
    if missing:
        notice(f"{table}: {len(missing)} of {len(ids)} ids have no files and are left out: {examples(missing)}")
    why = "named like an id that has files of its own; give them a row"
    unlisted = [LeftOut(file, why) for one in contents.used if not one.id for file in one.files]
    name_left_out([*contents.left_out, *unlisted], notice)
    return sources


def _what_is_there(contents: Contents, unusable: list[LeftOut]) -> str:
    """One file that could be read, and one for each reason that others cannot."""
    files = [f"a file is {file}" for one in contents.candidates for file in one.files[:1]]
    path_by_reason = {one.why: one.path for one in unusable}
    others = [f"{path} is left out: {why}" for why, path in path_by_reason.items()]
    return "; ".join([*files[:1], *others]) or f"{contents.path} holds no images, slides or features"


# From files to candidates


def _folders_at(path: Path, table_for: TableFor, layout: str) -> list[Folder]:
    check_exists(path)
    if not os.path.isdir(path) or is_store(path):
        return []
    ids = table_for(str(path)).ids
    if layout == "auto" and is_preview(path.name) and path.name not in ids:
        raise InputError(f"{path}: {IS_PREVIEW}; if these are patches, give --layout one or --layout many")
    return walk(str(path), ids)


def prepare(folders: list[Folder], table_for: TableFor, layout: str) -> None:
    """Give each folder its table, and settle which images are previews, and where 1.jpg may be of the slide 1."""
    with_id = set()
    for folder in folders:
        folder.table = table_for(folder.path)
        if folder.lineage and folder.table.ids.has(folder.name, folder.path):
            with_id.add(folder.path)
    drop_pictures_of_slides(folders, with_id)

    parents = {os.path.dirname(path) for path in with_id}
    for folder in folders:
        if folder.is_container:
            continue
        if layout == LISTED:  # a folder beside the slides' own folders is a slide that the table lacks
            folder.numbers_are_ids = not folder.parts or os.path.dirname(folder.path) not in parents
        else:  # any folder may be a new slide, but for the table's own and one that was found to be about it
            is_the_tables = folder.table.folder is not None and len(folder.lineage) <= 1
            is_given_flat = not folder.parts and any("_" in name for name in folder.images)
            folder.numbers_are_ids = is_the_tables or is_given_flat


def _candidates_below(folders: list[Folder], layout: str, patch_size: int) -> list[Candidate]:
    """Those of a folder and its subfolders, as `walk` lists them."""
    found = []
    outer_of: dict[str, Candidate] = {}  # each subfolder of one slide's patches, and each below it -> that slide
    for folder in folders:
        # An empty folder fails in its turn, but for the logs/ that gdc-client leaves beside each slide.
        if folder.is_empty and folder.parts and not is_preview(folder.name) and folder.name != "logs":
            found.append(Candidate(folder.name, "patches", [], folder.path))

        outer = outer_of.get(os.path.dirname(folder.path))
        if outer:
            outer_of[folder.path] = outer
        for one in candidates_in(folder, layout, patch_size):
            found.append(one)
            if not folder.parts or one.path != folder.path or one.kind != "patches":
                continue

            # Patches below a slide's own count only as another id, or as another slide of the same case.
            if outer and (not one.id or (outer.id and outer.closeness < one.closeness == Closeness.PART)):
                one.why_unused = "they lie below a slide's own patches; name their folder to read them"
                outer.nested.append(folder.path)
            elif not folder.is_container:
                outer_of[folder.path] = one

    # As one slide, a folder includes the patches in its subfolders.
    used = [one for one in found if not one.why_unused]
    if layout == "one" and len(used) > 1 and all(one.kind == "patches" for one in used):
        root = folders[0]
        used.sort(key=lambda one: (one.path == root.path, one.path.split(os.sep)))
        whole = Candidate(root.name, "patches", [file for one in used for file in one.files], root.path)
        whole.nested = [path for one in used for path in one.nested]
        return [whole, *(one for one in found if one.why_unused)]
    return _one_scale_each(found, folders, layout)


def _one_scale_each(found: list[Candidate], folders: list[Folder], layout: str) -> list[Candidate]:
    """A slide that was cut at several scales is not a slide for each of its subfolders."""
    by_path = {one.path: one for one in found if one.kind == "patches" and one.files}
    below = defaultdict(list)  # a folder -> the candidates that its subfolders are
    for folder in folders[1:]:
        if folder.path in by_path:
            below[os.path.dirname(folder.path)].append(by_path[folder.path])

    fine_tiles: set[Candidate] = set()
    slides = []
    for folder in folders:
        own = below[folder.path]
        scales = [one.path for one in own if not (one.id or one.why_unused) and SCALE.fullmatch(one.name)]
        if len(scales) > 1 and layout == "auto":
            raise InputError(f"{examples(scales)} seem to be one slide at several scales; name one of them")
        if own and all(are_within_tile(os.path.basename(one.path), one.files) for one in own):
            slides.append(candidate(folder, "patches", [file for one in own for file in one.files]))
            fine_tiles.update(own)
            if folder.path in by_path:
                by_path[folder.path].why_unused = "the slide's finer tiles are used"
    return [one for one in found if one not in fine_tiles] + slides


def candidates_in(folder: Folder, layout: str, patch_size: int) -> list[Candidate]:
    """The slides that a folder's own files make."""
    ids = folder.table.ids
    largest_patch = max(LARGEST_PATCH, patch_size)
    scans = set() if layout == "one" else scans_among(folder.path, folder.images, largest_patch)

    # A given folder that has an id is read as it is when its parent is given.
    is_subfolder = bool(folder.parts or (folder.lineage and layout == "auto" and ids.match(folder.name, folder.path)))

    found = []
    for kind, names in (("features", folder.features), ("slide", sorted([*folder.scans, *scans]))):
        found += [candidate(folder, kind, folder.paths([name]), slide_name(name)) for name in names]

    # A DICOM slide has a file for each level. It goes by its folder's name, if it has a folder to itself.
    series = dicom_slides(folder.paths(folder.dicom))
    for files in series:
        names = sorted(slide_name(os.path.basename(file)) for file in files)
        listed = [name for name in names if name in ids]
        if len(series) == 1 and not listed and (len(files) > 1 or (is_subfolder and not folder.is_container)):
            found.append(candidate(folder, "slide", files))
        else:
            found.append(candidate(folder, "slide", files, (listed or names)[0]))

    if patches := [name for name in folder.images if name not in scans]:
        several = _slides_among(folder, patches, is_subfolder, layout, largest_patch)
        found += several or [candidate(folder, "patches", folder.paths(patches))]
    return found


def _slides_among(folder: Folder, names: list[str], is_subfolder: bool, layout: str, largest: int) -> list[Candidate]:
    """The slides that the names of a folder's patches tell of. Empty if they are the one slide that the folder is."""
    ids = folder.table.ids
    if layout == "one" or (is_subfolder and ids.same(folder.name, folder.path)):
        return []

    # The table knows some of the names. A folder within a case is one slide, unless they are of other cases.
    may_have_ids = ids and (folder.numbers_are_ids or not are_numbers(names))
    slide_of, odd = slides_by_table(names if may_have_ids else [], ids)
    case = is_subfolder and candidate(folder, "patches", folder.paths(names)).id
    if case and (are_numbers(names) or set(slide_of.values()) <= {case}):
        return []

    # The others go by their names.
    others = [name for name in names if name not in slide_of]
    if slide_of:
        slides = slides_by_name(folder.path, others, "many")
    elif layout == LISTED:  # their names are not worth a question
        return []
    elif not is_subfolder or folder.is_container:
        slides = slides_by_name(folder.path, others, layout)
    else:  # any other subfolder is one slide, unless its patches plainly name several others
        slides = sure_slides(others)
        if len(set(slides)) < 2 or not all(slides) or all(slide.startswith(folder.name) for slide in slides):
            return []
    if not slide_of and not slides:
        return []
    slide_of.update(zip(others, slides, strict=True))

    by_slide = defaultdict(list)
    for name in names:
        by_slide[slide_of[name]].append(name)
    found = []
    for slide, own in by_slide.items():
        # An image that is all of its slide is worth opening, as it may be a scan that weighs little.
        files = folder.paths(own)
        is_scan = len(own) == 1 and slide == stem(own[0]) and file_kind(files[0], largest) == "slide"
        one = candidate(folder, "slide" if is_scan else "patches", files, slide)
        one.is_odd = slide in odd
        found.append(one)
    return found


def _file_candidate(path: Path, table_for: TableFor, patch_size: int) -> Candidate:
    """Of a file that is given by itself."""
    kind = file_kind(path, largest_lone_patch(patch_size))
    if not kind:
        known = unread(str(path))
        why = known.why if known else "not an image, a slide file or a feature file; see docs/data.md"
        raise InputError(f"{path}: {why}")
    home = str(path.parent)
    table = NO_TABLE if kind == "patches" else table_for(home)  # one patch is no slide of a case
    return candidate(Folder(home, table=table), kind, [str(path)], slide_name(path.name))


def candidate(folder: Folder, kind: str, files: list[str], name: str | None = None) -> Candidate:
    """A slide in a folder or, with no `name`, the slide that the folder is."""
    if name is None:
        one = Candidate(folder.name, kind, files, folder.path, folder.lineage[:-1], folder.table)
    else:
        one = Candidate(name, kind, files, files[0], folder.lineage, folder.table)
    if folder.table.ids:
        _give_id(one, folder.table.ids)
    return one


def _give_id(one: Candidate, ids: Ids) -> None:
    """The id that a slide has by its own name, by a folder that it lies in, or by its name's beginning."""
    home, file = os.path.split(one.path)
    spellings = [file, stem(file)] if len(one.files) == 1 and one.name == slide_name(file) else []
    name = next((name for name in spellings if name in ids), one.name)
    own = ids.same(name, os.path.join(home, name))

    for depth, folder in reversed(list(enumerate(one.folders))):
        case = ids.same(folder, "/".join(one.folders[: depth + 1]))
        if case is None:
            continue
        if own and own.id != case.id:
            if own.id.startswith(case.id):
                break
            raise InputError(f"{one.path} could be {own.id!r}, or a slide of {case.id!r}; rename it or its folder")

        # Slides in the folders of two cases may have one name, so theirs is put in front.
        if not one.name.startswith(folder):
            words = [part for part in one.folders[depth:] if part not in CONTAINERS and not part.endswith("_files")]
            one.name = "_".join([*words, one.name])
        one.id, one.closeness = case.id, Closeness.PART
        return
    if match := own or ids.beginning(one.name):
        one.id, one.closeness, _ = match


# Choosing among candidates


def _grouped_by_id(candidates: Iterable[Candidate]) -> dict[tuple[CaseTable, str], list[Candidate]]:
    groups = defaultdict(list)
    for one in candidates:
        if one.id:
            groups[one.table, one.id].append(one)
    return groups


def of_one_kind(candidates: Sequence[Candidate], kinds: Sequence[str]) -> list[Candidate]:
    """Those whose kind comes first in `kinds`."""
    kind = min((one.kind for one in candidates), key=kinds.index)
    return [one for one in candidates if one.kind == kind]


def _keep_widest_kind(candidates: list[Candidate]) -> None:
    """For training: only the slides that have an id, and of those the kind that covers the most ids."""

    def coverage(kind: str) -> tuple[int, int]:
        own = [one for one in candidates if one.id and one.kind == kind]
        return len({one.id for one in own}), len({one.id for one in own if one.closeness == Closeness.EXACT})

    kind = max(KINDS, key=coverage)
    for one in candidates:
        if not one.id:
            one.why_unused = "they belong to no id in the table"
        elif one.kind != kind:
            other = KINDS[one.kind]
            one.why_unused = f"{KINDS[kind]} are used, and not {other}; to change that, name the folder with --files"


def _closest(candidates: list[Candidate], kinds: Sequence[str]) -> set[Candidate]:
    """Of the slides that belong to each id, those that count."""
    closest: set[Candidate] = set()
    for group in _grouped_by_id(candidates).values():
        group = of_one_kind(group, kinds)
        best = min(one.closeness for one in group)
        closest.update(one for one in group if one.closeness == best)
    return closest


def _drop_twins(found: list[Contents], kinds: Sequence[str]) -> None:
    """Leave out the other forms of a slide, and the other levels of a DICOM slide."""
    namesakes = defaultdict(list)
    levels = defaultdict(list)
    for contents in found:
        is_named = len(contents.used) == 1  # a slide that is asked for by itself gets a result, unless it joins a case
        for one in contents.used:
            if is_named and one.kind == "slide" and is_dicom(one.path):
                levels[one.home, dicom_series(one.path)].append(one)
            elif not is_named or one.is_of_a_case:
                namesakes[one.name, one.id].append(one)

    same_folders: dict[tuple[str, str], bool] = {}  # one pair of files speaks for their two folders

    def are_twins(first: Candidate, second: Candidate) -> bool:
        if not first.files or not second.files:
            return False
        if first.home == second.home and first.kind != "patches":
            return True
        homes = (first.home, second.home)
        if homes not in same_folders:
            same_folders[homes] = hold_the_same(first.kind, first.files[0], second.files[0])
        return same_folders[homes]

    for copies in [*namesakes.values(), *levels.values()]:
        first = min(of_one_kind(copies, kinds), key=lambda one: one.closeness)
        for one in copies:
            if one is not first and (one.kind != first.kind or are_twins(first, one)):
                one.why_unused = "the same slide is used from another file"


def _keep_one_set(contents: Contents) -> None:
    """Where a table's slide is in two folders, such as two encoders' features, the one in a usual place counts."""
    used = contents.used
    sets = defaultdict(list)
    for one in used:
        if one.id:
            sets[composed(one.name), one.id].append(one)

    taken: dict[tuple[str, str], Candidate] = {}
    for (name, id), copies in sets.items():
        usual = [one for one in copies if CONTAINERS.issuperset(one.folders if one.table.folder else one.folders[1:])]
        if len(copies) > 1 and not usual:
            slides_in_home = Counter(one.home for one in used if one.id)
            homes = ", ".join(f"{one.home} ({slides_in_home[one.home]} slides)" for one in copies)
            raise InputError(
                f"{contents.path}: {name!r} is in {len(copies)} sets of files: {homes}; "
                "name one with --files, or as the path to caption"
            )
        taken[name, id] = taken[name, ""] = (usual or copies)[0]

    # That holds too for a namesake in a folder that the table has no say in.
    for one in used:
        first = taken.get((composed(one.name), one.id), one)
        if first is not one:
            one.why_unused = f"those in {first.home or '.'} are used; to change that, give --files or another path"
