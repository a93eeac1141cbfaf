from pathlib import Path

from data.discovery.inputs import SlideFinder
from data.errors import InputError


def find_slides(path, layout, patch_size):
    """The slides and cases that captioning finds at one path."""
    (contents,) = SlideFinder(layout, patch_size).find([Path(path)])
    if contents.error:
        raise contents.error
    if not contents.sources:
        raise InputError(next(iter(contents.lost.values())))
    return contents.sources
