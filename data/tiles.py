"""Which slide each of a folder's patches was cut from, going by their names."""

import math
import re
import string
from collections import Counter, defaultdict

from .cells import examples
from .errors import InputError
from .ids import Ids, stem

HASH = re.compile("[0-9a-f]{6,}")
COORDINATE = re.compile(r"(?<![^\W_])[xyrc]?\d+$")  # a last word such as 512, x0 or r3
WORD = re.compile(r"[^\W_]+")
WORD_LETTERS = string.ascii_letters + string.digits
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
NUMBERED_THINGS = {"slide", "case", "patient", "sample", "wsi", "s", "p"}  # slide_1_2 may be slide 1's patch 2
SMALLEST_STEP = 16  # pixels; numbers that move in such steps are coordinates


def are_numbers(names: list[str]) -> bool:
    """Whether these files are named like 0.jpg or 3_12.png."""
    return all(NUMBERS_ALONE.fullmatch(stem(name)) for name in names)


def slides_by_table(names: list[str], ids: Ids, doubtful: list[str]) -> dict[str, str]:
    """File name -> its slide, for the patches whose names begin with an id, or are one.

    Among patches named `{id}_{hash}`, `s1_2_{hash}` is of a slide s1_2 that the table lacks, and not of s1. If s1 has
    no other patches, that cannot be told; its first is then added to `doubtful`.
    """
    # Gather the names that differ only in their last word, so that each lot is looked up once.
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
        match = ids.beginning(start)
        if match:
            by_id[match.id][WORD.sub("", match.rest)] += files
        else:
            slides.update({name: stem(name) for name in files if ids.same(stem(name))})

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
                doubtful.append(files[0])
    return slides


def _without_last_words(name: str, signs: str) -> str:
    """A name up to where these, its last signs, begin."""
    for sign in reversed(signs):
        name = name.rpartition(sign)[0]
    return name


def sure_slides(names: list[str]) -> list[str] | None:
    """Each patch's slide, where every name ends in a hash or in what is plainly a place. It is "" in x0_y1.png."""
    stems = [stem(name) for name in names]
    if all(PLACE.search(name) for name in stems):
        return [PLACE.sub("", name) for name in stems]

    grid = _as_grid(stems)
    if grid and _are_pixels(grid):
        return [match["slide"] for match in grid]
    if _are_hashed(stems):
        return [name.rpartition("_")[0] for name in stems]
    return None


def _are_hashed(stems: list[str]) -> bool:
    tails = [name.partition("_")[2].rpartition("_")[2] for name in stems]
    return all(HASH.fullmatch(tail) for tail in tails) and not all(tail.isdecimal() for tail in tails)


def _as_grid(stems: list[str]) -> list[re.Match[str]] | None:
    """The parts of each name, if all end in two numbers."""
    grid = []
    for name in stems:
        match = TWO_NUMBERS.fullmatch(name)
        if not match:
            return None
        grid.append(match)
    return grid


def _are_pixels(grid: list[re.Match[str]]) -> bool:
    """Whether both numbers move in a tile's steps, and the second does move."""
    origins: dict[str, re.Match[str]] = {}
    step = 0
    moves = False
    for match in grid:
        origin = origins.setdefault(match["slide"], match)
        step = math.gcd(step, int(match["first"]) - int(origin["first"]), int(match["second"]) - int(origin["second"]))
        moves = moves or match["second"] != origin["second"] or int(match["second"]) % SMALLEST_STEP == 0
    return step >= SMALLEST_STEP and moves


def _are_written_alike(grid: list[re.Match[str]]) -> bool:
    """A row and a column are padded with zeros alike. In s_1_00 they are not."""
    padded_widths = {len(number) for match in grid for number in match.group("first", "second") if _is_padded(number)}
    widths = {len(number) for match in grid for number in match.group("first", "second")}
    return not padded_widths or min(widths) == max(padded_widths)


def _is_padded(number: str) -> bool:
    return len(number) > 1 and number.startswith("0")


def guess_slides(folder: str, names: list[str], layout: str) -> list[str] | None:
    """Each patch's slide where no table knows it, or None if all are of one slide that has no other name.

    Names that can be read in two ways raise InputError, unless `layout` is "many".
    """
    stems = [stem(name) for name in names]
    prefixes = [name.rpartition("_")[0] for name in stems]
    sure = sure_slides(names)
    if sure and all(sure) and (len(set(sure)) > 1 or layout == "many" or _are_hashed(stems)):
        return sure
    if layout == "many":
        return [prefix or name for prefix, name in zip(prefixes, stems, strict=True)]
    if sure:
        return None

    grid = _as_grid(stems)
    if grid:
        return _slides_of_grid(folder, grid)
    is_one_grid = len({COORDINATE.sub("", prefix) for prefix in prefixes}) == 1
    return prefixes if all(prefixes) and not is_one_grid else None


def _slides_of_grid(folder: str, grid: list[re.Match[str]]) -> list[str] | None:
    """a_1_2 is slide a at column 1 and row 2, or patch 2 of slide a_1."""
    by_place = [match["slide"] for match in grid]
    by_count = [match.string[: match.end("first")] for match in grid]
    is_one = len(set(by_place)) == 1
    if len(set(by_count)) == len(set(by_place)):  # both readings make the same bags
        return None if is_one else by_count

    is_numbered_thing = by_place[0].lower() in NUMBERED_THINGS
    if _are_written_alike(grid) and not is_numbered_thing:
        if is_one:
            return None
        if any(int(match["first"]) == 0 for match in grid):  # columns count from 0, and slides from 1
            return by_place
    elif not is_one:
        return by_count

    few = "one slide (--layout one)" if is_one else f"{examples(sorted(set(by_place)))} (list them in --cases TABLE)"
    raise InputError(
        f"{folder}: patches named like {grid[0].string} are either of {few} or of "
        f"{examples(sorted(set(by_count)))} (--layout many); give one of these flags"
    )
