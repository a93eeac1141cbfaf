"""Files that are whole or absent, locks, and digests that tell when files have changed."""

import hashlib
import json
import os
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from plaincap.data.errors import InputError

from .console import is_first_rank

SAMPLED_FILES = 500  # content_digest looks into about this many files,
SAMPLED_BYTES = 4096  # and reads this much of each


def write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Replace the file in one step. A crash or a full disk leaves the old one as it was.

    A symbolic link stays a link, and the file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(_partial_name(target))
    try:
        with partial.open("w+b") as file:
            if target.exists():
                shutil.copymode(target, partial)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, RuntimeError) as error:  # torch.save turns a failed write into a RuntimeError
        cause = getattr(error, "strerror", None) or "the write failed; is the disk full?"
        raise OSError(f"{path}: not saved ({cause}). What was there is kept; mend that and run again") from error
    finally:
        partial.unlink(missing_ok=True)


def _partial_name(path: Path) -> str:
    return f".{path.name}.{os.urandom(4).hex()}.partial"


def refuse_unwritable(path: Path, flag: str) -> None:
    """Before long work, try what `write_whole` will do after it. Nothing is left, not even the missing folders."""
    if not is_first_rank():  # the others write nothing
        return
    target = Path(os.path.realpath(path))
    folder = next(parent for parent in target.parents if os.path.lexists(parent))
    trial = folder / _partial_name(target)
    try:
        trial.write_bytes(b"\n")
    except OSError as error:
        raise InputError(f"{path}: cannot write in {folder} ({error.strerror}); give {flag} another path") from error
    finally:
        with suppress(OSError):
            trial.unlink()


def remove_partial_files(paths: Iterable[Path]) -> None:
    """Those that a kill left behind in `write_whole` of these paths."""
    names_in = defaultdict(set)
    for path in paths:
        names_in[path.parent].add(path.name)
    for folder, names in names_in.items():
        for partial in folder.glob(".*.partial"):
            if partial.name[1:].rsplit(".", 2)[0] in names:
                partial.unlink()


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda file: file.write(text.encode(errors="backslashreplace")))


def write_new(path: Path, text: str) -> None:
    """A small file, where there is none. One that cannot be filled is taken away again."""
    file = path.open("x", encoding="utf-8")
    try:
        with file:
            file.write(text)
    except BaseException:
        path.unlink()
        raise


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """One of our own side files, or {} if it is not there."""
    if not path.exists():
        return {}
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise InputError(f"{path}: cut off or damaged; restore it, or delete it") from error


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """SQLite's file lock: it works on every system, and dies with the process that holds it."""
    path.touch()
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                raise OSError(refusal) from error
            raise OSError(f"{path}: cannot lock it ({error})") from error
        yield


def digest(parts: Iterable[object]) -> str:
    """A short hash of bytes and plain values.

    Digests are stored in run folders and outputs, and a value is hashed as Python prints it. So pass only built-in
    types, with a dict's keys in a fixed order: how one of our classes prints changes when it gains a field.
    """
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else ascii(part).encode())
    return total.hexdigest()[:16]


def file_digest(path: Path | str) -> bytes:
    """The hash of all of a file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def middle_bytes(path: Path | str) -> bytes:
    """A sample of a file from past its header. A file that cannot be read is named when its turn comes, not here."""
    try:
        with open(path, "rb") as file:
            file.seek(os.path.getsize(path) // 2)
            return file.read(SAMPLED_BYTES)
    except OSError:
        return b""


def size_of(path: Path | str) -> int:
    """In bytes, or -1 for a file that is not there, such as the far end of a broken link."""
    try:
        return os.path.getsize(path)
    except OSError:
        return -1


def content_digest(paths: Sequence[Path | str]) -> str:
    """Every name and size, and the bytes at the middle of some of the files. It survives moving the data."""
    names = [os.path.basename(path) for path in paths]
    sizes = [size_of(path) for path in paths]
    step = len(paths) // SAMPLED_FILES + 1
    samples = [middle_bytes(path) for path in paths[::step]]
    return digest([*names, sizes, *samples])
