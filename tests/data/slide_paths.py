from pathlib import Path

from data.discovery.inputs import SlideFinder


def find_slides(path, layout, patch_size):
    """The slides and cases that captioning finds at one path."""
    (contents,) = SlideFinder(layout, patch_size).find([Path(path)])
    return contents.or_raise()
