"""Whether some paths hold slides or photos, for a user who names no model.

Scanners' files and features are slides. Pictures go by their colours: a patch is violet and pink, and a photo has deep
shadows, yellows or greens, which light through stained tissue does not give.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from ..errors import INPUT_ERRORS, InputError
from ..images import is_image, open_image
from .ids import PICTURE_SUFFIXES, TIFF_SUFFIXES
from .ids import SLIDES as UNREAD_SLIDES
from .slides import check_exists
from .walk import file_kind, files_below

T = TypeVar("T")
SLIDES = "slides"
PHOTOS = "photos"
UNREADABLE = "unreadable"  # such a picture fails whichever model gets it

FOLDERS_SEEN = 32
PICTURES_SEEN = 64  # in all of them
PREVIEWS = 5  # the most pictures that other tools leave beside a slide, as thumbnails and masks
CLEAR_MAJORITY = 0.75

# Hue is in degrees, and the other measures run to 255. The shares are of a picture's pixels.
SIDE = 64  # pixels, to which a picture is shrunk
LEAST_CHROMA = 15
GLASS = 170  # grey that is brighter than this says nothing
VIOLET_TO_RED = (245, 360)
YELLOW_TO_CYAN = (50, 205)
SHADOW = 30
STAINED_SHARE = 0.6  # of all that is not glass
SOME = 0.01
DRAWING_COLOURS = 8  # at most
DRAWING_CONTRAST = 60  # which a blank patch lacks


def subject_of(paths: Sequence[Path]) -> str | None:
    """SLIDES or PHOTOS, or None if the paths hold neither. It raises where it cannot tell."""
    pictures = defaultdict(list)  # by folder
    slides = []
    for file in _files_at(paths):
        if file.lower().endswith(PICTURE_SUFFIXES):
            pictures[os.path.dirname(file)].append(file)
        elif file_kind(file) or file.lower().endswith(UNREAD_SLIDES.suffixes):
            slides.append(file)
    if sum(map(len, pictures.values())) <= PREVIEWS * len(slides):
        return SLIDES if slides else None

    # Look at a few pictures of each folder.
    folders = _evenly(list(pictures.values()), FOLDERS_SEEN)
    seen = [{file: _look_at(file) for file in _evenly(own, PICTURES_SEEN // len(folders))} for own in folders]
    votes = Counter(verdict for own in seen for verdict in own.values())
    del votes[UNREADABLE]
    if not votes:
        return SLIDES if slides else None
    if votes[SLIDES] and votes[SLIDES] >= CLEAR_MAJORITY * (votes[SLIDES] + votes[PHOTOS]):  # blank patches abstain
        return SLIDES

    # One pink flower is a photo among photos. A folder of such pictures is not.
    for own in seen:
        stained = [file for file, verdict in own.items() if verdict == SLIDES]
        if len(stained) > max(1, len(own) / 2):
            slides += stained
    if not slides and votes[PHOTOS] >= CLEAR_MAJORITY * votes.total():
        return PHOTOS

    odd = slides or [file for own in seen for file, verdict in own.items() if verdict in (SLIDES, None)]
    raise InputError(
        f"cannot tell whether these are all photos or all slides (see {odd[0]}); name the model with --checkpoint, "
        "which is starter for the photo model that ships"
    )


def _files_at(paths: Sequence[Path]) -> list[str]:
    files: list[str] = []
    for path in paths:
        with suppress(*INPUT_ERRORS):  # such a path fails in its turn
            check_exists(path)
            files += files_below(path)
    return files


def _evenly(items: list[T], most: int) -> list[T]:
    return items[:: math.ceil(len(items) / most)]


def _look_at(file: str) -> str | None:
    """What one picture seems to be. None if it is blank, grey or brown, as another stain may be."""
    if file.lower().endswith(TIFF_SUFFIXES) and file_kind(file) == "slide":
        return SLIDES
    if not is_image(file):  # a camera's own format, such as HEIC
        return PHOTOS
    try:
        picture = open_image(file, at_least=SIDE)
    except INPUT_ERRORS:
        return UNREADABLE

    shrunk = picture.resize((SIDE, SIDE), Image.Resampling.NEAREST).convert("HSV")
    hue, saturation, brightness = np.asarray(shrunk, float).transpose(2, 0, 1)
    if shrunk.getcolors(DRAWING_COLOURS) and max(np.ptp(saturation), np.ptp(brightness)) > DRAWING_CONTRAST:
        return PHOTOS  # a drawing, which is no tissue whatever its colours
    hue *= 360 / 255
    coloured = saturation * brightness / 255 >= LEAST_CHROMA

    stained = coloured & (hue >= VIOLET_TO_RED[0]) & (hue <= VIOLET_TO_RED[1])
    if stained.mean() > SOME and stained.sum() > STAINED_SHARE * (coloured | (brightness < GLASS)).sum():
        return SLIDES
    unlike_tissue = (brightness < SHADOW) | (coloured & (hue > YELLOW_TO_CYAN[0]) & (hue < YELLOW_TO_CYAN[1]))
    is_from_a_camera = picture.width != picture.height and file.lower().endswith((".jpg", ".jpeg"))
    return PHOTOS if unlike_tissue.mean() > SOME or is_from_a_camera else None
