"""The one rule that says which id of a table a name belongs to. Training, captioning and scoring all ask it.

1. The name is the id, with or without its last suffix.
2. It is the id spelled another way: another suffix or folder, other capitals, `1.0` for `1`.
3. It begins with the id and then a sign such as `-` or `_`, as the slides of a case do. The longest id counts.

Of the names that belong to one id, only the closest are used. A name that fits two ids equally well is refused.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import NamedTuple

from .errors import InputError
from .kinds import KNOWN_SUFFIXES

SIGN = re.compile(r"[\W_]")  # where one word of a name ends
SPREADSHEET_NUMBER = re.compile(r"(\d+)\.0")
UUID = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")  # follows the barcode in TCGA's file names


class Closeness(IntEnum):
    EXACT = 0
    SPELLING = 1
    PART = 2  # one of the id's slides or patches


class Match(NamedTuple):
    id: str  # as the table spells it
    closeness: Closeness
    rest: str = ""  # what follows the id in the name


def composed(name: str) -> str:
    """A name or a text with each accented letter as one character. macOS stores them as two in file names."""
    return unicodedata.normalize("NFC", name)


def stem(name: str) -> str:
    """A file's name without its last suffix."""
    return composed(name.rpartition(".")[0] or name)


def slide_name(file: str) -> str:
    """The id of a slide that is this one file: its stem, where `.ome.tif` counts as one suffix."""
    name = stem(file)
    return stem(name) if name.lower().endswith(".ome") else name


def owner(name: str, ids: Collection[str]) -> str | None:
    """The longest id that `{id}_{hash}.jpg` begins with, letter for letter."""
    prefix = stem(name).rpartition("_")[0]
    while prefix:
        if prefix in ids:
            return prefix
        prefix = prefix.rpartition("_")[0]
    return None


def _bare(name: str) -> str:
    """A name or a path without the suffixes of known formats, and with `/` between its folders."""
    name = composed(name).replace("\\", "/")
    while name.lower().endswith((*KNOWN_SUFFIXES, ".ome")) and stem(name) != name:
        name = stem(name)
    return name


def _key(name: str) -> str:
    """What all spellings of one name share. Leading zeros count: 007 is not 7."""
    key = unicodedata.normalize("NFKC", _bare(name).rpartition("/")[2]).casefold().strip()
    number = SPREADSHEET_NUMBER.fullmatch(key)
    return number[1] if number else key


class Ids:
    """A table's ids. The time to look a name up does not grow with their number."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        ids = list(dict.fromkeys(ids))
        self._exact = {composed(id): id for id in ids} | {id: id for id in ids}
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._beginnings: set[str] = set()  # the keys of each id's first word, first two words, and so on
        self._keys: dict[str, str] = {}  # of the beginnings of names, which patches share by the thousand
        for id in ids:
            key = _key(id)
            for spelling in {key, UUID.sub("", key)}:
                self._by_key[spelling].append(id)
            self._beginnings.add(key)
            self._beginnings.update(_key(key[: sign.start()]) for sign in SIGN.finditer(key))

    def __len__(self) -> int:
        return len(self._exact)

    def __contains__(self, name: str) -> bool:
        """Whether this is an id, letter for letter."""
        return composed(name) in self._exact

    def match(self, name: str, path: str = "") -> Match | None:
        """The id that a name belongs to. Its `path` tells apart ids that differ only in their folders."""
        return self.same(name, path) or self.beginning(name)

    def same(self, name: str, path: str = "") -> Match | None:
        """The id that a name is, in any spelling."""
        for spelling in (name, composed(name)):
            if spelling in self._exact:
                return Match(self._exact[spelling], Closeness.EXACT)
        fitting = self._by_key.get(_key(name))
        return Match(_only(fitting, name, path), Closeness.SPELLING) if fitting else None

    def beginning(self, name: str) -> Match | None:
        """The longest id that a name begins with, up to a sign."""
        name = composed(name)
        longest = ""
        for sign in SIGN.finditer(name, 1):
            words = name[: sign.start()]
            if words not in self._keys:
                self._keys[words] = _key(words)
            if self._keys[words] not in self._beginnings:
                break
            if self._keys[words] in self._by_key:
                longest = words
        if not longest:
            return None
        id = self._exact.get(longest) or _only(self._by_key[self._keys[longest]], longest, "")
        return Match(id, Closeness.PART, name[len(longest) :])


def _only(fitting: list[str], name: str, path: str) -> str:
    """The one of these ids that a name means. Its capitals and folders decide, where several have its key."""
    if len(fitting) == 1:
        return fitting[0]
    place = "/" + _bare(path or name)
    closest = [id for id in fitting if place.endswith("/" + _bare(id))]
    if len(closest) != 1:
        raise InputError(
            f"{path or name} could be the id {fitting[0]!r} or {fitting[1]!r}; spell it as the table spells one of them"
        )
    return closest[0]
