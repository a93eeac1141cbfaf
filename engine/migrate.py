"""What is done only for the files of older releases. Elsewhere, code only asks which format it has met.

Format 1 is version 0.1's, and format 2 is version 0.2's. Two more things serve them, where the engine cannot reach:
a stored model's config gives later fields their defaults, and metrics/diagnosis.py reads format 1's rule.
"""

import csv
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plaincap.data.discovery.ids import composed, stem
from plaincap.data.discovery.slides import KINDS, Source
from plaincap.data.discovery.walk import CONTAINERS, file_kind
from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.data.images import is_image, listing
from plaincap.data.split import split_rows
from plaincap.data.statements import as_sentence, words_in
from plaincap.data.tables.cells import Columns
from plaincap.data.tables.photos import Photo, locate_photos
from plaincap.data.tables.table import Request, Row
from plaincap.metrics.diagnosis import Rule, stated, words_of

from .console import notice, spreadsheet_text
from .files import content_digest, digest, read_json

DEPTH = 3  # levels of folders below the table that format 1 searched

# What a fixed flag was in the run folders that are older than it, where that is not its default.
BEFORE_THE_FLAG = {"every_patch": False, "text": "full", "views": 1}

# Run folders


def split_of_format_1(folder: Path, ids: Iterable[str]) -> dict[str, str]:
    """Such a run has no setup.pt. All that that would hold follows from its split, and is built again."""
    path = folder / "split.csv"
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            parts = {row["id"]: row["split"] for row in csv.DictReader(file)}
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: missing or changed, and the run needs it to resume; restore it") from error
    return {name: parts[spreadsheet_text(name)] for name in ids if spreadsheet_text(name) in parts}


Bags = tuple[list[Row], dict[str, Source]]  # a row for each bag, and its files by id


def bags_of_older_run(
    run: Path,
    table: Path,
    rows: list[Row],
    match: Callable[[Callable[[str], None]], Bags],
    digest_of: Callable[[list[Row], dict[str, Source]], str],
) -> Bags:
    """What `match` finds today, unless the run began with what format 1 found. It knows its data by `digest_of`."""
    began_with = read_json(run / "run.json").get("fixed", {}).get("data")
    said: list[str] = []
    refusal = None
    try:
        today = match(said.append)
    except InputError as error:
        refusal = error

    if refusal or digest_of(*today) != began_with:
        with suppress(*INPUT_ERRORS):  # opening the run says what is wrong with it
            sources = match_exactly(table, [row.id for row in rows])
            matched = [row for row in rows if row.id in sources]
            if digest_of(matched, sources) == began_with:
                notice(f"{run} goes on with the files that it began with, one row a bag; a new run would not")
                return matched, sources
    if refusal:
        raise refusal
    for line in said:
        notice(line)
    return today


def match_exactly(table: Path, ids: Sequence[str]) -> dict[str, Source]:
    """Each id's first match, of the kind that covers the most ids.

    In format 1 each row is one slide, and ids match letter for letter.
    """
    spelling = {composed(name): name for name in ids}
    by_kind: dict[str, dict[str, Source]] = {kind: {} for kind in KINDS}
    for match in _matches(str(table.parent), spelling, DEPTH):
        name = spelling[match.id]
        by_kind[match.kind].setdefault(name, match._replace(id=name))
    return max(by_kind.values(), key=len)


def _matches(folder: str, ids: Collection[str], depth: int) -> Iterator[Source]:
    flat_patches = defaultdict(list)
    subfolders = []
    for name in listing(folder):
        path = os.path.join(folder, name)
        slide = composed(name) if composed(name) in ids else stem(name)
        kind = file_kind(path) if slide in ids else None
        patch_owner = _owner(name, ids) if is_image(name) else None
        if composed(name) in ids and os.path.isdir(path):  # {id}/*.jpg
            files = [os.path.join(path, file) for file in listing(path) if is_image(file)]
            if files:
                yield Source(slide, "patches", files)
        elif kind:  # {id}.svs, {id}.npy or {id}.jpg
            yield Source(slide, kind, [path])
        elif patch_owner:  # {id}_{hash}.jpg
            flat_patches[patch_owner].append(path)
        elif not is_image(name) and os.path.isdir(path):
            subfolders.append(path)

    for slide, files in flat_patches.items():
        yield Source(slide, "patches", files)
    if depth > 0:
        for path in sorted(subfolders, key=lambda path: os.path.basename(path) not in CONTAINERS):
            yield from _matches(path, ids, depth - 1)


def _owner(name: str, ids: Collection[str]) -> str | None:
    """The longest id that `{id}_{hash}.jpg` begins with, letter for letter."""
    prefix = stem(name).rpartition("_")[0]
    while prefix:
        if prefix in ids:
            return prefix
        prefix = prefix.rpartition("_")[0]
    return None


def read_older_photo_set(
    path: Path | str,
    seed: int,
    notice: Callable[[str], None],
    images: Path | str | None = None,
    columns: Columns | None = None,
) -> list[Photo]:
    """`read_photo_set` for a run of format 1 or 2.

    It knows its data by a digest of the captions as they are spelled, and of a split that takes each photo by itself.
    """
    photos = locate_photos(path, seed, notice, images, Request(columns, older_run=True))
    split = split_rows([Row(photo.id, "", split=photo.split) for photo in photos], seed, notice)
    return [replace(photo, split=split[photo.id], patient=photo.patient or photo.case) for photo in photos]


# Outputs


def settings_of_format_1(checkpoints: Sequence[Path], decoding: dict[str, Any], layout: str) -> str:
    """output.settings_digest as format 1 hashed it, from a sample of each checkpoint."""
    return digest([content_digest(checkpoints), decoding, layout])


def is_ok_in_spite_of_warnings(fields: Mapping[str, Any]) -> bool:
    """Format 2 gave a row the status ok beside warnings that now decide it."""
    return fields["status"] == "ok" and bool(fields.get("warnings"))


# `whole` models of format 2, whose captions are corrected as they were then


def corrected_captions(
    captions: dict[int, str], subtypes: dict[int, str], details: list[str] | None, rule: Rule | None
) -> tuple[dict[int, str], list[str]]:
    """Each diagnosis's caption states its subtype, and no detail but those allowed. The first is the slide's own.

    With them comes the reason against that one, if it joins the subtype's name to a text that may say otherwise.
    """
    corrected = {}
    for diagnosis, caption in captions.items():
        subtype = subtypes[diagnosis]
        beyond_the_name = set(words_of(caption)) - set(words_of(subtype))
        guesses = details is not None and not beyond_the_name <= set(details)
        corrected[diagnosis] = as_sentence(subtype) if guesses else stating(subtype, caption, rule)

    own = next(iter(captions))
    if corrected[own] == f"{as_sentence(subtypes[own])} {captions[own]}":
        return corrected, [f"{subtypes[own]!r} stands before a text that does not state it"]
    return corrected, []


def stating(subtype: str, caption: str, rule: Rule | None) -> str:
    """The caption if it states this subtype, the subtype alone if it states another, and otherwise both."""
    said = stated(rule, caption) if rule else None
    if said == subtype:
        return caption
    if said is not None:
        return as_sentence(subtype)

    words = words_in(caption)
    endings = {word[start:] for word in words for start in range(len(word) - 3)}  # "liposarcoma" names a sarcoma
    has_the_name = endings.union(words).issuperset(words_in(subtype))
    if has_the_name and rule is None:
        return caption
    return f"{as_sentence(subtype)} {caption}"
