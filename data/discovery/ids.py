"""What a name says: its file's format, which id of a table it belongs to, and which slide a patch was cut from.

Training, captioning and scoring all pair names with ids by one rule:

1. The name is the id, with or without its last suffix.
2. It is the id spelled another way: another suffix or folder, other capitals, `1.0` for `1`.
3. It begins with the id and then a sign such as `-` or `_`, as the slides of a case do. The longest id counts.

Of the names that belong to one id, only the closest are used. A name that has two readings is refused.
"""

import math
import os
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..features import FEATURE_SUFFIXES
from ..images import IMAGE_SUFFIXES
from ..tables.cells import examples
from ..tiling import EXPORT, SLIDE_SUFFIXES

# Suffixes


class Unread(NamedTuple):
    """Formats that we know and do not read."""

    files: str  # what to call them
    remedy: str
    names: dict[str, str]  # each format's name -> its suffixes

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(" ".join(self.names.values()).split())


PICTURES = Unread(
    "pictures",
    "save them as JPEG or PNG, from a photo viewer or with `magick IN OUT.jpg`",
    {
        "HEIF": ".heic .heif .hif",
        "JPEG XL": ".jxl",
        "JPEG XR": ".jxr",
        "OpenEXR": ".exr",
        "Photoshop": ".psd",
        "camera raw": ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .raf .rw2 .rwl .pef .srw .x3f .3fr .iiq",
    },
)
SLIDES = Unread(  # some are TIFFs that hold a preview, which must not pass for the slide
    "slides",
    EXPORT,
    {
        "Olympus VSI": ".vsi .ets",
        "Olympus OIR": ".oir",
        "Philips iSyntax": ".isyntax .i2syntax",
        "KFBIO": ".kfb",
        "Sqray": ".sdpc",
        "Motic": ".mds .mdsx",
        "UNIC": ".tmap",
        "Nikon": ".nd2",
        "Leica": ".lif",
        "Zeiss": ".zvi",
        "Imaris": ".ims",
        "Zarr": ".zarr",
        "Deep Zoom": ".dzi .szi",
        "a file for each channel": ".ndpis .afi",
    },
)
ARRAYS = Unread(
    "files",
    "if they hold features, save each slide's as one array [n, width] in .npy, .pt or .h5",
    {
        "arrays": ".npz .hdf5 .hdf .pth .safetensors .mat",
        "pickles": ".pkl .pickle .joblib",
        "tables": ".h5ad .parquet .feather .arrow .tfrecord .tfrecords",
    },
)
PACKED = Unread("files", "unpack them", {"archives": ".zip .tar .tgz .gz .bz2 .xz .zst .7z .rar"})
UNFINISHED = Unread(
    "files",
    "finish or repeat the download",
    {"unfinished downloads": ".partial .part .crdownload .download .opdownload .filepart .incomplete .gstmp .aria2"},
)
WHY_UNREAD = {  # by suffix
    suffix: f"{suffix} {unread.files} ({name}) are not read; {unread.remedy}"
    for unread in (PICTURES, SLIDES, ARRAYS, PACKED, UNFINISHED)
    for name, suffixes in unread.names.items()
    for suffix in suffixes.split()
}


def why_unread(path: Path | str) -> str | None:
    """For a file whose suffix is of such a format: which it is, and the remedy."""
    return WHY_UNREAD.get(os.path.splitext(path)[1].lower())


TIFF_SUFFIXES = (".tif", ".tiff")
SCAN_SUFFIXES = (*SLIDE_SUFFIXES, ".btf", ".tf2", ".tf8", ".qptiff")  # the last four are TIFF under other names
PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, *PICTURES.suffixes)  # whether they are read or not
INPUT_SUFFIXES = (*PICTURE_SUFFIXES, *SCAN_SUFFIXES, *SLIDES.suffixes, *FEATURE_SUFFIXES)
KNOWN_SUFFIXES = (*INPUT_SUFFIXES, *ARRAYS.suffixes, ".ome", ".features")
TIATOOLBOX_FEATURES = re.compile(r"(.+)\.features(\.\d+)?\.npy")  # with the number of the encoder's output, or not

SIGN = re.compile(r"[\W_]")  # where one word of a name ends
WORD = re.compile(r"[^\W_]+")
WORD_LETTERS = string.ascii_letters + string.digits
SPREADSHEET_NUMBER = re.compile(r"(\d+)\.0")
UUID = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")  # follows the barcode in TCGA's file names

HASH = re.compile("[0-9a-f]{6,}")
COORDINATE = re.compile(r"(?<![^\W_])[xyrc]?\d+$")  # a last word such as 512, x0 or r3
NUMBERS_ALONE = re.compile(r"[\d\W_]+")

# Where a tiler says that the numbers are a place, what comes before them is the slide's name.
PLACE = re.compile(
    r"""(?:^|[\W_]+)(?:(?:tile|patch)[\W_]*)?(?:
        \[(?:d=[\d.]+,)?x=\d+,y=\d+.*\]              # QuPath: [x=0,y=0,w=256,h=256]
        | \d+x[\W_]?\d+y                             # GigaPath: 01024x_02048y
        | (?:x|y|r|c|row|col)[-_=]?\d+ [\W_]? (?:x|y|r|c|row|col)[-_=]?\d+ (?:[\W_][whz][-_=]?\d+)*
        | \([\d.]+,\ ?[\d.]+\)                       # (1024, 2048)
        | \d+_level\d+_\d+-\d+-\d+-\d+               # histolab
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
TWO_NUMBERS = re.compile(r"(?P<slide>.*?)(?:^|(?P<sign>[-_]))(?P<first>\d+)(?(sign)(?P=sign)|[-_])(?P<second>\d+)")
TILE_WORDS = ("", "tile", "patch")  # in front of two numbers, these name no slide
SCALE = re.compile(r"[\d.]+x|x[\d.]+|level[-_ ]?\d+", re.IGNORECASE)  # as a folder's name: 20x, level_0
SMALLEST_STEP = 16  # pixels; numbers that move in such steps are coordinates


def composed(name: str) -> str:
    """A name or a text with each accented letter as one character. macOS stores them as two in file names."""
    return unicodedata.normalize("NFC", name)


def stem(name: str) -> str:
    """A file's name without its last suffix."""
    return composed(name.rpartition(".")[0] or name)


def slide_name(file: str) -> str:
    """The id of a slide that is this one file: its stem, where `.ome.tif` and `.features.npy` count as one suffix."""
    if features := TIATOOLBOX_FEATURES.fullmatch(file):
        return composed(features[1])
    name = stem(file)
    return stem(name) if name.lower().endswith(".ome") else name


# A table's ids


class Closeness(IntEnum):
    """By which of the three rules a name belongs to an id. Less is closer."""

    EXACT = 0
    SPELLING = 1
    PART = 2  # one of the id's slides or patches


class Match(NamedTuple):
    id: str  # as the table spells it
    closeness: Closeness
    rest: str = ""  # what follows the id in the name


class Ids:
    """A table's ids. The time to look a name up does not grow with their number."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        ids = list(dict.fromkeys(ids))
        self._exact = {composed(id): id for id in ids} | {id: id for id in ids}
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._beginnings: set[str] = set()  # the keys of each id's first word, first two words, and so on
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

    def has(self, name: str, path: str = "") -> bool:
        """Whether a name belongs to any id. One that fits two does, and is refused when it is matched."""
        try:
            return self.match(name, path) is not None
        except InputError:
            return True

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
            key = _key(words)
            if key not in self._beginnings:
                break
            if key in self._by_key:
                longest = words
        if not longest:
            return None
        id = self._exact.get(longest) or _only(self._by_key[_key(longest)], longest, "")
        return Match(id, Closeness.PART, name[len(longest) :])


@lru_cache  # patches share the beginnings of their names by the thousand
def _key(name: str) -> str:
    """What all spellings of one name share. Leading zeros count: 007 is not 7."""
    key = unicodedata.normalize("NFKC", _bare(name).rpartition("/")[2]).casefold().strip()
    number = SPREADSHEET_NUMBER.fullmatch(key)
    return number[1] if number else key


def _bare(name: str) -> str:
    """A name or a path without the suffixes of known formats, and with `/` between its folders."""
    name = composed(name).replace("\\", "/")
    while name.lower().endswith(KNOWN_SUFFIXES) and stem(name) != name:
        name = stem(name)
    return name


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


# The names of patches


def are_numbers(names: list[str]) -> bool:
    """Whether these files are named like 0.jpg or 3_12.png."""
    return all(NUMBERS_ALONE.fullmatch(stem(name)) for name in names)


def slides_by_table(names: list[str], ids: Ids) -> tuple[dict[str, str], set[str]]:
    """File name -> its slide, for the patches whose names begin with an id, or are one; and the odd ids.

    Among patches named `{id}_{hash}`, `s1_2_{hash}` is of a slide s1_2 that the table lacks, and not of s1. If s1 has
    no other patches, that cannot be told, and s1 is odd.
    """
    # Gather the names that differ only in their last word, so that each set is looked up once.
    slides = {}
    by_start = defaultdict(list)
    for name in names:
        own = stem(name)
        if own in ids or name in ids:
            slides[name] = own
        else:
            by_start[own.rstrip(WORD_LETTERS)].append(name)

    # Sort them by their id, and by the signs in the rest of the name.
    by_id: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for start, files in by_start.items():
        if match := ids.beginning(start):
            by_id[match.id][WORD.sub("", match.rest)] += files
        else:
            slides.update({name: stem(name) for name in files if ids.same(stem(name))})

    odd = set()
    ids_with = Counter(signs for patterns in by_id.values() for signs in patterns)
    for id, patterns in by_id.items():
        shortest = min(patterns, key=len)
        for signs, files in patterns.items():
            is_rare = 2 * ids_with[signs] <= len(by_id) or len(by_id) == 1
            if is_rare and signs != shortest and signs.endswith(shortest):
                slides.update({name: _without_last_words(stem(name), shortest) for name in files})
                continue
            slides.update(dict.fromkeys(files, id))
            if is_rare and any(ids_with[usual] > ids_with[signs] for usual in (signs[1:], signs[2:])):
                odd.add(id)
    return slides, odd


def _without_last_words(name: str, signs: str) -> str:
    """A name up to where these, its last signs, begin."""
    for sign in reversed(signs):
        name = name.rpartition(sign)[0]
    return name


def sure_slides(names: list[str]) -> list[str]:
    """Each patch's slide, if every name ends in a hash or in what is plainly a place. It is "" in x0_y1.png."""
    stems = [stem(name) for name in names]
    if all(map(PLACE.search, stems)):
        return [PLACE.sub("", name) for name in stems]

    numbered = _with_two_numbers(stems)
    if _are_pixels(numbered):
        return [match["slide"] for match in numbered]
    return [name.rpartition("_")[0] for name in stems] if _are_hashed(stems) else []


def slides_by_name(folder: str, names: list[str], layout: str) -> list[str]:
    """Each patch's slide where no table knows it. Empty if all are of one slide that has no other name.

    Names that have two readings raise InputError, unless `layout` is "many".
    """
    stems = [stem(name) for name in names]
    prefixes = [name.rpartition("_")[0] for name in stems]
    sure = sure_slides(names)
    if sure and all(sure) and (len(set(sure)) > 1 or layout == "many" or _are_hashed(stems)):
        return sure
    if layout == "many":
        return [prefix or name for prefix, name in zip(prefixes, stems, strict=True)]
    if sure:
        return []
    if numbered := _with_two_numbers(stems):
        return _slides_of_numbered(folder, numbered)
    differ_only_in_place = len({COORDINATE.sub("", prefix) for prefix in prefixes}) == 1
    return prefixes if all(prefixes) and not differ_only_in_place else []


def _slides_of_numbered(folder: str, numbered: list[re.Match[str]]) -> list[str]:
    """a_1_2 is slide a at column 1 and row 2, or patch 2 of slide a_1."""
    by_place = [match["slide"] for match in numbered]
    by_count = [match.string[: match.end("first")] for match in numbered]
    is_one = len(set(by_place)) == 1
    if len(set(by_count)) == len(set(by_place)):  # both readings make the same bags
        return [] if is_one else by_count

    # 3_12.png, tile_3_12.png and a/a_3_12.png are places on the slide that the folder is.
    is_of_the_folder = by_place[0].lower() in TILE_WORDS or by_place[0] == os.path.basename(os.path.abspath(folder))
    if is_one and is_of_the_folder and _are_padded_alike(numbered):
        return []

    few = "one slide (--layout one)" if is_one else f"{examples(sorted(set(by_place)))} (list them in --cases TABLE)"
    remedy = "--layout many" if "_" in numbered[0].string[numbered[0].end("first") :] else "list them in --cases TABLE"
    raise InputError(
        f"{folder}: patches named like {numbered[0].string} are either of {few} or of "
        f"{examples(sorted(set(by_count)))} ({remedy}); give one of these flags"
    )


def are_within_tile(folder: str, files: list[str]) -> bool:
    """Whether a folder such as 1_0 holds that tile's finer ones, such as 2_0.jpg to 3_1.jpg, as DSMIL cuts them."""
    numbered = _with_two_numbers([folder, *(stem(os.path.basename(file)) for file in files)])
    if not numbered or any(match["slide"] for match in numbered):
        return False
    coarse, *fine = ((int(match["first"]), int(match["second"])) for match in numbered)
    return any(all((x // zoom, y // zoom) == coarse for x, y in fine) for zoom in (2, 4, 8, 16))


def _are_hashed(stems: list[str]) -> bool:
    tails = [name.partition("_")[2].rpartition("_")[2] for name in stems]
    return all(map(HASH.fullmatch, tails)) and not all(map(str.isdecimal, tails))


def _with_two_numbers(stems: list[str]) -> list[re.Match[str]]:
    """The parts of each name. Empty unless all end in two numbers."""
    numbered = []
    for name in stems:
        match = TWO_NUMBERS.fullmatch(name)
        if not match:
            return []
        numbered.append(match)
    return numbered


def _are_pixels(numbered: list[re.Match[str]]) -> bool:
    """Whether both numbers move in a tile's steps, and the second does move."""
    origins: dict[str, re.Match[str]] = {}
    step = 0
    moves = False
    for match in numbered:
        origin = origins.setdefault(match["slide"], match)
        step = math.gcd(step, int(match["first"]) - int(origin["first"]), int(match["second"]) - int(origin["second"]))
        moves = moves or match["second"] != origin["second"] or int(match["second"]) % SMALLEST_STEP == 0
    return step >= SMALLEST_STEP and moves


def _are_padded_alike(numbered: list[re.Match[str]]) -> bool:
    """A row and a column are padded with zeros alike. In 1_00 they are not."""
    numbers = {number for match in numbered for number in match.group("first", "second")}
    padded = [len(number) for number in numbers if len(number) > 1 and number.startswith("0")]
    return not padded or min(map(len, numbers)) == max(padded)
