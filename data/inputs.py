"""The slides or the photos at one path, and how to tell a user what was made of it."""

import os
from pathlib import Path

from .errors import InputError
from .finder import SlideFinder
from .holdings import Holding, but_for, check_exists
from .images import is_image
from .kinds import (
    TIFF_SUFFIXES,
    UNREAD_PICTURES,
)
from .sources import Case, Source, slides_of
from .walk import (
    Folder,
    LeftOut,
    list_folder,
)


def find_slides(path: Path | str, layout: str, patch_size: int) -> list[Source]:
    """The slides and cases at a path. `layout` is auto, or one or many to say how many slides its patches are."""
    (holding,) = SlideFinder(layout, patch_size).find([Path(path)])
    return holding.or_raise()


def photos_at(path: Path | str) -> Holding:
    """The photo at a path, or those directly in a folder."""
    path = Path(path)
    check_exists(path)
    if not path.is_dir():
        return Holding([Source(path.name, "photo", [str(path)])])

    folder = Folder(str(path), ())
    left_out: list[LeftOut] = []
    list_folder(folder, left_out)
    photos = [Source(os.path.basename(file), "photo", [file]) for file in folder.paths(folder.images)]
    lost = {os.path.basename(one.path): f"{one.path}: {one.why}" for one in left_out if one.is_lost}
    if not photos:
        raise InputError(f"{path}: holds no photos{but_for(left_out)}; name the folder that they lie in")
    return Holding(photos, lost)


def find_photos(path: Path | str) -> list[Source]:
    """Those of `photos_at` that are in a format that can be read."""
    return photos_at(path).sources


def is_photo(path: Path | str) -> bool:
    """Whether a path given with no checkpoint is one for PTSN."""
    name = os.path.basename(path).lower()
    is_picture = is_image(name) or name.endswith(UNREAD_PICTURES)
    return is_picture and not os.path.isdir(path) and not name.endswith(TIFF_SUFFIXES)


def reading_of(sources: list[Source], path: Path | str) -> str:
    """How find_slides read a path, in words, with the flag that says otherwise."""
    first = sources[0]
    count = len(sources)
    if any(isinstance(source, Case) for source in sources):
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
