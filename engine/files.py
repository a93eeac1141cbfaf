"""Files that are whole or absent, and fingerprints that tell when data has changed."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO


def write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Replace the file in one step. A crash or a full disk leaves the old one as it was."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save turns a failed write into a RuntimeError
        cause = getattr(error, "strerror", None) or "the write failed; is the disk full?"
        raise OSError(f"{path}: not saved ({cause}). What was there is kept; mend that and run again") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda file: file.write(text.encode(errors="backslashreplace")))


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """SQLite's file lock: it works on every system, and dies with the process that holds it."""
    path.touch()
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            raise OSError(refusal if "locked" in str(error) else f"{path}: cannot lock it ({error})") from error
        yield


def digest(parts: Iterable[object]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else ascii(part).encode())
    return total.hexdigest()[:16]


def content_digest(paths: Sequence[str]) -> str:
    """Every name and size, and the bytes at the middle of some 500 files. It survives moving the data."""
    sizes = [os.path.getsize(path) for path in paths]
    samples = []
    for i in range(0, len(paths), len(paths) // 500 + 1):
        with open(paths[i], "rb") as file:
            file.seek(sizes[i] // 2)
            samples.append(file.read(4096))
    return digest([*map(os.path.basename, paths), sizes, *samples])
