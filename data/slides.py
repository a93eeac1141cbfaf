"""Which files make up which slide of a caption table, and the bag that reads them."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .bags import Bag, FeatureFile, PatchFiles, Refused, SlideFile
from .features import FEATURE_SUFFIXES, feature_shape
from .images import image_size, is_image, listing
from .tables import examples
from .tiling import SLIDE_SUFFIXES

KINDS = {"features": "feature files", "patches": "sets of patches", "slide": "slide files"}  # preferred first
CONTAINERS = {"patches", "patches_captions", "features", "slides", "images"}  # folders that are not a slide's name
LARGEST_PATCH = 2048  # pixels; a larger image is a slide


class Source(NamedTuple):
    id: str
    kind: str  # a key of KINDS, or "photo"
    files: list[str]


def stem(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)


def file_kind(path: str, largest_patch: int = LARGEST_PATCH) -> str | None:
    if path.lower().endswith(tuple(FEATURE_SUFFIXES)):
        return "features"
    if not is_image(path):
        return "slide" if path.lower().endswith(tuple(SLIDE_SUFFIXES)) else None
    try:
        return "slide" if max(image_size(path)) > largest_patch else "patches"
    except (ValueError, OSError):  # damaged, or too large for Pillow; reading it says which
        large = os.path.isfile(path) and os.path.getsize(path) > 2**20
        return "slide" if large or path.lower().endswith(SLIDE_SUFFIXES) else "patches"


def images_in(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in listing(Path(folder)) if is_image(name)]


def owner(name: str, ids: Collection[str]) -> str | None:
    """The longest id that `{id}_{hash}.jpg` begins with."""
    name = stem(name)
    while name := name.rpartition("_")[0]:
        if name in ids:
            return name
    return None


def find_table(data: Path) -> Path:
    if data.is_file():
        return data
    if not data.is_dir():
        raise FileNotFoundError(f"{data}: no such folder; --data is the folder that holds captions.csv")
    for folder in (data, *(data / name for name in listing(data) if (data / name).is_dir())):
        for name in listing(folder):
            if name.lower() in ("captions.csv", "captions.tsv"):
                return folder / name
    raise FileNotFoundError(
        f"{data} holds no captions.csv; add one with the columns id,subtype,text, or name the table"
    )


def _walk(folder: str, ids: Collection[str], strays: list[str], depth: int = 3) -> Iterator[Source]:
    patches, below = defaultdict(list), []
    for name in listing(Path(folder)):
        path, normal = os.path.join(folder, name), unicodedata.normalize("NFC", name)
        if normal in ids and os.path.isdir(path):
            yield from [Source(normal, "patches", files)] if (files := images_in(path)) else []
        elif (known := normal if normal in ids else stem(name)) in ids and (kind := file_kind(path)):
            yield Source(known, kind, [path])
        elif is_image(name) and (slide := owner(name, ids)):
            patches[slide].append(path)
        elif is_image(name) or file_kind(path):
            strays.append(path)
        elif os.path.isdir(path):
            below.append(path)
    yield from (Source(slide, "patches", files) for slide, files in patches.items())
    for path in sorted(below, key=lambda path: os.path.basename(path) not in CONTAINERS) if depth else ():
        yield from _walk(path, ids, strays, depth - 1)


def match_table(table: Path, ids: Sequence[str], notice: Callable[[str], None]) -> dict[str, Source]:
    """Each id's files, beside the table or up to three folders below it. All slides are of one kind."""
    names, strays = {unicodedata.normalize("NFC", name): name for name in ids}, list[str]()
    found = list(_walk(str(table.parent), names, strays))
    if not found:
        seen = f"a file is {strays[0]}" if strays else f"{table.parent} holds no images, slides or features"
        raise ValueError(
            f"{table}: no id matches a file (an id is {ids[0]!r}, {seen}); "
            "name the files {id}_{anything}.jpg, {id}/*.jpg, {id}.svs or features/{id}.npy"
        )
    kind = max(KINDS, key=lambda kind: len({source.id for source in found if source.kind == kind}))
    sources: dict[str, Source] = {}
    for source in found:
        if source.kind == kind:
            sources.setdefault(names[source.id], source._replace(id=names[source.id]))
    if spare := [s for s in found if s.files != sources.get(names[s.id], s._replace(files=[])).files]:
        taken = next(iter(sources.values())).files[0]
        notice(f"using {KINDS[kind]} such as {taken}, and not {len(spare)} other matches such as {spare[0].files[0]}")
    if missing := [name for name in ids if name not in sources]:
        notice(f"{table}: {len(missing)} of {len(ids)} ids have no files and are left out: {examples(missing)}")
    if strays:
        notice(f"{len(strays)} files belong to no id in {table} and are left out: {examples(strays)}")
    return sources


def usual_size(sources: Collection[Source]) -> int:
    """The commonest side of the slides' first patches, or width of their features."""
    sizes: Counter[int] = Counter()
    for source in sources:
        with suppress(ValueError, OSError):  # reading the slide reports it
            file = Path(source.files[0])
            sizes[feature_shape(file)[1] if source.kind == "features" else min(image_size(file))] += 1
    return max(sizes, key=lambda size: (sizes[size], size), default=300)


def open_bag(source: Source, size: int, mpp: float, input_mpp: float | None, features: int = 0) -> Bag:
    """For a model of patches `size` pixels wide at `mpp`, or of `features`."""
    if (source.kind == "features") != bool(features):
        takes = f"features {features} wide" if features else "patches or slide files"
        return Refused(source.id, f"{source.id}: this model takes {takes}, not {KINDS[source.kind]}; use another model")
    if source.kind == "features":
        return FeatureFile(source.id, source.files[0], features)
    if source.kind == "slide":
        return SlideFile(source.id, source.files[0], size, mpp, input_mpp)
    return PatchFiles(source.id, source.files, size, (input_mpp or mpp) / mpp)
