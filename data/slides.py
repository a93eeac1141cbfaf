"""Which files make up which slide of a caption table, and the bag (the slide's set of patches) that reads them.

walk.py lists the files, sources.py makes slides of them, and ids.py says which id each has. Here the table's
slides are chosen among those.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from .bags import Bag, FeatureFile, PatchFiles, Refused, SlideFile
from .cases import CaseBag
from .cells import examples
from .errors import INPUT_ERRORS, InputError, MissingFile
from .features import feature_shape
from .ids import Closeness, Ids
from .images import image_size, is_image, listing
from .kinds import LARGEST_PATCH
from .sources import KINDS, Case, Found, Source, Twins, closest, loose_matches, slides_in, source_of
from .walk import CONTAINERS, Folder, LeftOut, drop_pictures_of_slides, name_left_out, walk

TABLE_NAMES = ("captions.csv", "captions.tsv")
OTHER_TABLE_NAMES = ("annotation.json", "captions.xlsx", "captions.xls", "captions.ods")
DEPTH = 4  # levels of folders below the table that are searched, a slide's own folder included
DEFAULT_SIZE = 300  # pixels; PatchGastricADC22's patches


def images_in(folder: Path | str) -> list[str]:
    """The paths of the images directly in a folder, sorted."""
    return [os.path.join(folder, name) for name in listing(folder) if is_image(name)]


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
    notice: Callable[[str], None],
    files: Path | str | None = None,
    largest_patch: int = LARGEST_PATCH,
) -> dict[str, Source]:
    """Each id's files, in the folder `files` or else the table's, or below it. All slides are of one kind."""
    left_out: list[LeftOut] = []
    chosen = choose_slides(table, ids, left_out, files, largest_patch)

    for line in loose_matches(one for slides in chosen.values() for one in slides):
        notice(line)
    missing = [name for name in ids if name not in chosen]
    if missing:
        notice(f"{table}: {len(missing)} of {len(ids)} ids have no files and are left out: {examples(missing)}")
    name_left_out(left_out, notice)
    return {name: source_of(name, slides) for name, slides in chosen.items()}


def choose_slides(
    table: Path | str,
    ids: Sequence[str],
    left_out: list[LeftOut],
    files: Path | str | None = None,
    largest_patch: int = LARGEST_PATCH,
) -> dict[str, list[Found]]:
    """The slides that are read for each id. Every other input is added to `left_out`."""
    root = str(Path(files or Path(table).parent))
    if not os.path.isdir(root):
        raise MissingFile(f"{root}: no such folder; --files is the folder that holds the slides or features")

    # Find every slide, and sort those that have an id by their kind.
    known = Ids(ids)
    by_kind: dict[str, dict[str, list[Found]]] = {kind: defaultdict(list) for kind in KINDS}
    strays: list[LeftOut] = []
    for folder in folders_below(root, known, left_out):
        for one in slides_in(folder, known, "listed", largest_patch):
            if one.match:
                by_kind[one.source.kind][one.match.id].append(one)
            else:
                strays += one.left_out(f"they belong to no id in {table}")
    if not any(by_kind.values()):
        raise InputError(
            f"{table}: no id matches a file (an id is {ids[0]!r}, {_what_is_there(root, strays, left_out)}); "
            "name the files {id}_{anything}.jpg, {id}/*.jpg, {id}.svs or features/{id}.npy, or give --files"
        )
    left_out += strays

    # Use the kind that covers the most ids.
    def coverage(kind: str) -> tuple[int, int]:
        exact = [name for name, slides in by_kind[kind].items() if any(_is_exact(one) for one in slides)]
        return len(by_kind[kind]), len(exact)

    kind = max(KINDS, key=coverage)
    for other in (other for other in KINDS if other != kind):
        why = f"{KINDS[kind]} are used, and not {KINDS[other]}; to change that, name the folder with --files"
        for slides in by_kind[other].values():
            left_out += [file for one in slides for file in one.left_out(why)]

    # Use each id's closest matches, and each slide once.
    twins = Twins()
    chosen = {}
    for name, slides in by_kind[kind].items():
        kept = closest(slides)
        for one in slides:
            if one.closeness != kept[0].closeness:
                left_out += one.left_out("named like an id that has files of its own; give them a row")
        chosen[name] = twins.once_each(kept, left_out)
    return _from_one_set(chosen, table, left_out)


def folders_below(root: str, ids: Ids, left_out: list[LeftOut]) -> list[Folder]:
    """The root and the folders below it, without their previews."""
    folders = walk(root, ids, left_out, DEPTH)
    with_id = {folder.parts for folder in folders if folder.parts and ids.match(folder.name, folder.path)}
    drop_pictures_of_slides(folders, lambda folder: folder.parts in with_id, left_out)

    # A folder beside the slides' own folders is a slide that the table lacks.
    parents = {parts[:-1] for parts in with_id}
    for folder in folders:
        if folder.parts and folder.parts[:-1] in parents and folder.name.lower() not in CONTAINERS:
            folder.numbers_are_ids = False
    return folders


def _is_exact(slide: Found) -> bool:
    return slide.closeness == Closeness.EXACT


def _what_is_there(root: str, strays: list[LeftOut], left_out: list[LeftOut]) -> str:
    if strays:
        return f"a file is {strays[0].path}"
    if left_out:
        return f"and {left_out[0].path} is left out: {left_out[0].why}"
    return f"{root} holds no images, slides or features"


def _from_one_set(chosen: dict[str, list[Found]], table: Path | str, left_out: list[LeftOut]) -> dict[str, list[Found]]:
    """Where a slide is in two folders, the one in a usual place counts. Without such a one, the user must say."""
    settled: dict[str, list[Found]] = defaultdict(list)
    for name, slides in chosen.items():
        namesakes = defaultdict(list)
        for one in slides:
            namesakes[one.source.id if one.closeness == Closeness.PART else name].append(one)

        for copies in namesakes.values():
            usual = [one for one in copies if CONTAINERS.issuperset(one.folders)]
            if len(copies) > 1 and not usual:
                raise InputError(_two_sets(copies, chosen, table))
            taken = (usual or copies)[0]
            settled[name].append(taken)
            for one in copies:
                if one is not taken:
                    left_out += one.left_out(f"those in {taken.home or '.'} are used; to change that, give --files")
    return dict(settled)


def _two_sets(copies: list[Found], chosen: dict[str, list[Found]], table: Path | str) -> str:
    slides_in_home = Counter(one.home for slides in chosen.values() for one in slides)
    sets = ", ".join(f"{one.home} ({slides_in_home[one.home]} slides)" for one in copies)
    source = copies[0].source
    return f"{table}: {source.id!r} is in {len(copies)} sets of files: {sets}; name one with --files"


def usual_size(sources: Collection[Source]) -> int:
    """The commonest side of the slides' first patches, or width of their features. A tie goes to the larger."""
    counts: Counter[int] = Counter()
    for source in sources:
        try:
            if source.kind == "features":
                _, size = feature_shape(source.files[0])
            else:
                size = min(image_size(source.files[0]))
        except INPUT_ERRORS:
            continue  # reading the slide reports it
        counts[size] += 1
    return max(counts, key=lambda size: (counts[size], size), default=DEFAULT_SIZE)


def wrong_kind(id: str, given: str, features: int) -> str:
    """What to tell someone who gave pixels to a model of `features`, or features to a model of pixels."""
    takes = f"features {features} wide" if features else "patches or slide files"
    return f"{id}: this model takes {takes}, not {given}; use another model"


def patch_zoom(mpp: float, input_mpp: float | None) -> float:
    """The zoom that brings patches to the model's microns per pixel. Patches of unknown scale stay as they are."""
    return (input_mpp or mpp) / mpp


def open_bag(source: Source, size: int, mpp: float, input_mpp: float | None, features: int = 0) -> Bag:
    """A slide's or a case's bag, for a model of patches `size` pixels wide at `mpp`, or of features `features` wide.

    `input_mpp` is the scale of the files, where they record none.
    """
    has_features = source.kind == "features"
    wants_features = bool(features)
    if has_features != wants_features:
        return Refused(source.id, wrong_kind(source.id, KINDS[source.kind], features))
    if isinstance(source, Case):
        slides = [open_bag(slide, size, mpp, input_mpp, features) for slide in source.slides]
        return CaseBag(source.id, slides, source.missing)
    if source.kind != "patches" and os.path.islink(source.files[0]) and not os.path.exists(source.files[0]):
        return Refused(source.id, f"{source.files[0]}: a link that leads nowhere; mend or remove it")
    if has_features:
        return FeatureFile(source.id, source.files[0], features)
    if source.kind == "slide":
        return SlideFile(source.id, source.files[0], size, mpp, input_mpp)
    return PatchFiles(source.id, source.files, size, patch_zoom(mpp, input_mpp))
