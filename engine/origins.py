"""What each result in an --output was made from, so that a rerun can tell whether it still holds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plaincap.data.sources import Source, missing_from, slides_of

from .files import content_digest, digest, file_digest, size_of

HASHED_WHOLE = 2**20  # bytes. A larger input is known by a sample of its bytes, and by when it was last changed


@dataclass(frozen=True)
class Origin:
    folder: str
    content: str  # a digest of its files' names, sizes and bytes
    changed: str  # a digest of their times, where `content` covers only a sample
    mpp: float | None  # the scale that it was taken to have, where its files do not say
    slides: dict[str, str] = field(default_factory=dict)  # each one's name -> a file of it; empty in format 2
    missing: list[str] = field(default_factory=list)  # the slides of its case that it lacked
    given: dict[str, str] = field(default_factory=dict)  # what the model was told of it

    @classmethod
    def of(cls, source: Source, mpp: float | None, given: dict[str, str]) -> "Origin | None":
        """None for an input that has no files."""
        files = source.files
        if not files:
            return None
        try:
            if sum(size_of(file) for file in files) <= HASHED_WHOLE:
                content = digest((os.path.basename(file), file_digest(file)) for file in files)
                changed = ""
            else:
                content = content_digest(files)
                changed = digest(os.stat(file).st_mtime_ns for file in files)
        except OSError:  # some cannot be read, so their sizes must do, and mending them counts as a change
            content = content_digest(files)
            changed = "unreadable"
        slides = {slide.id: os.path.abspath(slide.files[0]) for slide in slides_of(source) if slide.files}
        return cls(_folder_of(files[0]), content, changed, mpp, slides, missing_from(source), given)

    def lacks_slides_of(self, earlier: "Origin") -> bool:
        """Whether a result made now would leave out a slide that `earlier` had, as in another part of one case."""
        if self.content == earlier.content:
            return False
        return bool(earlier.slides.keys() - self.slides.keys() if earlier.slides else self.missing)

    def is_another_input(self, earlier: "Origin") -> bool:
        """Other content in another folder, such as a second hospital's slide of the same name."""
        return self.content != earlier.content and earlier.folder not in map(_folder_of, self.slides.values())

    @property
    def is_gone(self) -> bool:
        return bool(self.slides) and not any(os.path.lexists(file) for file in self.slides.values())

    def outdates(self, earlier: "Origin") -> bool:
        """Whether a result made from `earlier` must be made again. Moving or copying the files is no reason."""
        if self.content != earlier.content or self.missing != earlier.missing or self.given != earlier.given:
            return True
        if self.folder == earlier.folder and self.changed != earlier.changed:
            return True
        # A slide file that was given its scale last time, and none now, could only fail.
        return self.mpp is not None and self.mpp != earlier.mpp


def _folder_of(file: str) -> str:
    return os.path.realpath(os.path.dirname(file))


def settings_digests(checkpoints: Sequence[Path], decoding: dict[str, Any], layout: str) -> tuple[str, str]:
    """What all results of one output share, and the same as format 1 hashed it, from a sample of each checkpoint."""
    exact = digest([*(file_digest(path) for path in checkpoints), sorted(decoding.items()), layout])
    sampled = digest([content_digest(checkpoints), decoding, layout])
    return exact, sampled
