"""How a run folder knows its data: a digest of all of it, and a record of the files that could not be read.

A run is refused on other data. The one change that it accepts is the mending of a file that it has named as unreadable.
"""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plaincap.data.photos import Photo
from plaincap.data.sources import Source
from plaincap.data.tables import SlideRow

from .console import say
from .devices import World
from .files import content_digest, digest, middle_bytes, size_of, write_text


@dataclass(frozen=True)
class Fingerprint:
    whole: str  # the digest in run.json
    labels: Mapping[str, object]  # by id: what the table says of each slide or photo,
    files: Mapping[str, Sequence[str]]  # and its files

    @classmethod
    def of_slides(cls, rows: Sequence[SlideRow], sources: Mapping[str, Source], older_run: bool) -> "Fingerprint":
        """An `older_run`, of format 1 or 2, knows nothing of line breaks."""
        labels = {row.id: _spelled(row) for row in rows}
        for row in rows:
            if not older_run and (row.lines or row.cells):
                labels[row.id] += ascii([row.lines, sorted(row.cells.items())])
        files = {row.id: sources[row.id].files for row in rows}
        table = "[" + ", ".join(labels.values()) + "]"
        all_files = [file for row in rows for file in files[row.id]]
        return cls(digest([table.encode(), content_digest(all_files)]), labels, files)

    @classmethod
    def of_photos(cls, photos: Sequence[Photo]) -> "Fingerprint":
        labels = {photo.id: (photo.captions, photo.split) for photo in photos}
        files = {photo.id: [str(photo.path)] for photo in photos}
        whole = digest([content_digest([photo.path for photo in photos]), list(labels.values())])
        return cls(whole, labels, files)

    def items(self) -> dict[str, dict[str, str]]:
        """For each id, a digest of its labels and one of its files. They show where two data sets differ."""
        items = {}
        for name, files in self.files.items():
            sizes = [(os.path.basename(file), size_of(file)) for file in files]
            sample = middle_bytes(files[len(files) // 2])
            items[name] = {"labels": digest([self.labels[name]]), "files": digest([sizes, sample])}
        return items


def _spelled(row: SlideRow) -> str:
    """A row as format 1 hashes it. It is spelled out here so that a new field of SlideRow changes no fingerprint."""
    group = "" if row.group is None else f", group={row.group!a}"
    return (
        f"SlideRow(id={row.id!a}, text={row.text!a}, subtype={row.subtype!a}, "
        f"patient={row.patient!a}, split={row.split!a}{group})"
    )


def name_fault(name: str, why: str) -> None:
    """Say that a file of the slide or photo `name` is left out. Outside a run there is nothing more to do."""
    say(f"left out {why}")


class Faults:
    """unreadable.json: the slides or photos with a file that the run could not read. Threads may share it."""

    def __init__(self, path: Path, world: World, files: Mapping[str, Sequence[str]]) -> None:
        self.path = path
        self.world = world
        self.files = files
        self.known: dict[str, dict[str, str]] = {}  # id -> why, and the state of its files then
        self.said: set[str] = set()
        self.lock = threading.Lock()

    def note(self, name: str, why: str) -> None:
        """Name the fault once, and record it."""
        with self.lock:
            if why not in self.said:
                self.said.add(why)
                name_fault(name, why)
            if name not in self.known:
                self.known[name] = {"why": why, "files": self._state(name)}
                self._write()

    def share(self) -> None:
        """Bring in what the other ranks have met. All ranks must call this together."""
        if self.world.size == 1:
            return
        with self.lock:
            for theirs in self.world.gather(self.known):
                self.known = theirs | self.known
            self._write()

    def touched(self) -> list[str]:
        """The ids whose files have changed in any way since they failed. Each change is reported once."""
        names = [name for name, fault in self.known.items() if fault["files"] != self._state(name)]
        for name in names:
            self.known[name]["files"] = self._state(name)
        self._write()
        return names

    def _state(self, name: str) -> str:
        """Unlike the time of modification, ctime also moves when a file's permissions are mended."""
        times = []
        for file in self.files.get(name, ()):
            with suppress(OSError):
                times.append(os.stat(file).st_ctime_ns)
        return digest(times)

    def _write(self) -> None:
        if self.world.rank == 0 and self.known:
            write_text(self.path, json.dumps(self.known, indent=1) + "\n")
