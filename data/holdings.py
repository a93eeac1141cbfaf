"""What one path that is given for captioning holds, be it slides or photos."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .errors import INPUT_ERRORS, InputError, MissingFile
from .sources import Source
from .walk import (
    LeftOut,
)


@dataclass
class Holding:
    """What one path holds."""

    sources: list[Source] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # id -> why, for inputs in it that cannot be read at all
    error: Exception | None = None  # why the whole path fails
    may_join_others: bool = False  # another path may hold more of its case, or another level of its DICOM slide

    @contextmanager
    def catching(self) -> Iterator[None]:
        """An error in the block fails this path, and no other."""
        try:
            yield
        except INPUT_ERRORS as error:
            self.error = error

    def or_raise(self) -> list[Source]:
        """The sources, for a caller to whom a path with none is an error."""
        if self.error:
            raise self.error
        if not self.sources:
            raise InputError(next(iter(self.lost.values())))
        return self.sources


def check_exists(path: Path) -> None:
    if not os.path.exists(path):
        cause = "a link that leads nowhere" if os.path.islink(path) else "no such file or folder"
        raise MissingFile(f"{path}: {cause}; check the path")


def but_for(left_out: list[LeftOut]) -> str:
    """For the error that a folder holds nothing: what it does hold."""
    return f" but the likes of {left_out[0].path} ({left_out[0].why})" if left_out else ""
