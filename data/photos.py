"""Captioned photos: Karpathy's JSON, COCO's JSON, Flickr's token file or a plain table, matched to image files."""

import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .images import is_image, listing
from .split import lot, split_rows
from .tables import SlideRow, clean_caption, clean_split, examples, read_slide_table, read_table, read_text

ANNOTATION_NAMES = (  # what a data folder is searched for, best first
    r"dataset_\w+\.json",
    r"captions_(train|val)\d*\.json",
    r"(?!.*lemma).*\.token(\.txt)?",
    r"captions\.(csv|tsv|txt|json)",
    r".*\.(csv|tsv|json)",
)
COCO_FILE = re.compile(r"captions_(train|val)(\d*)\.json", re.IGNORECASE)
FLICKR_LIST = re.compile(r"flickr.*\.(train|dev|val|test)images\.txt", re.IGNORECASE)
TOKEN_LINE = re.compile(r'"?([^\t#,"]+)#\d+"?(?:[ \t]+(.*))?')
HELD_OUT = 5000  # the most photos that COCO's val file gives to validation, and to test
DEPTH = 3  # levels of folders that are searched


@dataclass(frozen=True)
class Photo:
    id: str
    path: Path
    captions: tuple[str, ...]
    split: str
    coco_id: int | None = None


@dataclass
class Entry:
    """What an annotation file says of one picture. `name` is its path as written there."""

    name: str
    captions: list[str] = field(default_factory=list)
    split: str | None = None
    coco_id: int | None = None


def coco_id(name: str) -> int | None:
    """The integer in one of COCO's own file names."""
    match = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?(000000\d{6})\.jpg", name, re.IGNORECASE)
    return int(match[1]) if match else None


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    def lean(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entry = dict(pairs)
        if len(entry) < len(pairs) and (twice := [key for key, value in pairs if entry[key] != value]):
            raise ValueError(f"the key {twice[0][:40]!r} has two values in one object")
        if "raw" in entry:
            entry.pop("tokens", None)  # most of the memory that Karpathy's file takes
        return entry

    try:
        return json.loads(text, object_pairs_hook=lean, strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise ValueError(f"{where}: not valid JSON ({error.msg}); mend it there, or copy the file again") from None
    except RecursionError:
        raise ValueError(f"{path}: JSON nested too deeply, where captions need five levels; check the file") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}; mend the file") from None


def json_id(value: object, where: str) -> str:
    """An id as a string. Tools that went through floats write 42.0 for 42."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{where}: the id or file name is {str(value)[:40]!r}; write a string or a whole number")
    return str(value).strip()


def _integer(key: str) -> int | None:
    return int(key) if re.fullmatch(r"0|[1-9][0-9]{0,18}", key) else None


def _karpathy(data: dict[str, Any], path: Path) -> Iterator[Entry]:
    for place, image in enumerate(data["images"]):
        where = f"{path}, images[{place}]"
        name = json_id(image["filename"], where)
        texts = [line["raw"] if "raw" in line else " ".join(line["tokens"]) for line in image["sentences"]]
        number = None if image.get("cocoid") is None else _integer(json_id(image["cocoid"], where))
        split = clean_split(str(image.get("split") or ""), where)
        folder = f"{image['filepath'].strip()}/" if image.get("filepath") else ""
        yield Entry(folder + name, [clean_caption(text, where) for text in texts], split, number)


def _coco(data: dict[str, Any], path: Path) -> Iterator[Entry]:
    captions = defaultdict(list)
    for place, note in enumerate(data["annotations"]):
        where = f"{path}, annotations[{place}]"
        captions[json_id(note["image_id"], where)].append(clean_caption(note.get("caption"), where))
    names: dict[str, str] = {}
    for place, image in enumerate(data.get("images") or []):
        where = f"{path}, images[{place}]"
        key = json_id(image["id"], where)
        name = json_id(image.get("file_name", key), where)
        if names.setdefault(key, name) != name:
            raise ValueError(f"{where}: id {key} stands for both {names[key]} and {name}; give each its own")
    if names and (strays := [key for key in captions if key not in names]):
        raise ValueError(
            f'{path}: {len(strays)} image ids are not in "images" ({examples(strays)}); add or remove them'
        )
    for key in names or captions:
        yield Entry(names.get(key, key), captions[key], None, _integer(key))


def _json(text: str, path: Path) -> list[Entry]:
    data = parse_json(text, path)
    expected = 'expected COCO\'s captions ("images" and "annotations") or Karpathy\'s ("images" with "sentences")'
    try:
        return list(_coco(data, path) if "annotations" in data else _karpathy(data, path))
    except KeyError as error:
        raise ValueError(f"{path}: the key {error} is missing; {expected}") from None
    except (TypeError, AttributeError):
        raise ValueError(f"{path}: JSON of another shape; {expected}") from None


def _tokens(text: str, path: Path) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        if match := TOKEN_LINE.fullmatch(line.strip()):
            quoted = re.fullmatch(r'"((?:[^"]|"")*+)"', match[2] or "")  # as a spreadsheet saves it
            caption = quoted[1].replace('""', '"') if quoted else match[2]
            yield Entry(match[1].strip(), [clean_caption(caption, f"{path}, line {number}")])
        elif line.strip():
            raise ValueError(
                f"{path}, line {number}: expected name.jpg#0, a tab and a caption; mend or remove the line"
            )


def _table(path: Path, notice: Callable[[str], None]) -> list[Entry]:
    entries, slides = [], False
    for _, row in read_table(path, notice):  # beside an id, a file name names a photo but not a slide
        photo = is_image(row["image"]) and not row["image"].lower().endswith((".tif", ".tiff"))
        entries.append(Entry(row["image"] if photo else row["id"] or row["image"], [row["text"]], row["split"] or None))
        slides = slides or bool(row["id"] and row["subtype"] and not is_image(entries[-1].name))
    return [Entry(row.id, [row.text], row.split) for row in read_slide_table(path, notice)] if slides else entries


def _lists(folder: Path) -> dict[str, str | None]:
    """Photo name -> part, from Flickr's lists."""
    parts: dict[str, str | None] = {}
    for name in listing(folder):
        if match := FLICKR_LIST.fullmatch(name):
            part = clean_split(match[1], name)
            for photo in filter(None, map(str.strip, read_text(folder / name).split("\n"))):
                if parts.setdefault(photo, part) != part:
                    raise ValueError(f"{folder / name}: {photo} is in the {parts[photo]} list too; keep it in one")
    return parts


def read_annotations(path: Path, notice: Callable[[str], None]) -> list[Entry]:
    """One entry for each captioned picture of an annotation file, whose format is told from its content."""
    text = read_text(path)
    first = text.lstrip()[:1000].split("\n")[0].strip()
    if path.suffix.lower() == ".json" or first.startswith("{"):
        found = _json(text, path)
    else:
        tokens = TOKEN_LINE.fullmatch(first) and ("\t" in first or is_image(first.split("#")[0]))
        found = list(_tokens(text, path) if tokens else _table(path, notice))
    entries: dict[str, Entry] = {}
    for entry in found:
        name = entry.name.replace("\\", "/").removeprefix("./")
        number = coco_id(os.path.basename(name)) if entry.coco_id is None else entry.coco_id
        known = entries.setdefault(name, Entry(name, [], entry.split, number))
        if known.split and entry.split and known.split != entry.split:
            raise ValueError(f"{path}: {name} is in both {known.split} and {entry.split}; keep it in one part")
        known.split = known.split or entry.split
        known.captions += entry.captions
    if bare := [name for name, entry in entries.items() if not entry.captions]:
        notice(f"{path}: {len(bare)} photos have no caption and are left out ({examples(bare)})")
    if len(bare) == len(entries):
        raise ValueError(f"{path}: no captions in it; name the file that has them")
    if not any(entry.split for entry in entries.values()) and (parts := _lists(path.parent)):
        for name, entry in entries.items():
            entry.split = parts.get(name)
    return [entry for entry in entries.values() if entry.captions]


def _levels(root: Path) -> Iterator[list[str]]:
    """The files' paths under a folder, one depth after another."""
    folders = [str(root)]
    for _ in range(DEPTH + 1):
        paths = [
            f"{folder}/{name}" for folder in folders if os.access(folder, os.R_OK) for name in listing(Path(folder))
        ]
        folders = [path for path in paths if not is_image(path) and os.path.isdir(path)]
        yield paths


def find_annotations(path: Path) -> list[Path]:
    """The annotation file that a path stands for, or COCO's train and val files."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder; name a data folder or its caption file")
    if not path.is_dir():
        return [path]
    others: list[Path] = []
    for level in _levels(path):
        files = [Path(file) for file in level if not is_image(file)]
        for pattern in ANNOTATION_NAMES:
            found = [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]
            if pattern == ANNOTATION_NAMES[-1]:  # any other table counts only when no depth has a known name
                others = others or found
            elif found:
                return _one_set(found, path)
    if not others:
        raise ValueError(f"{path}: no caption file in it; add captions.csv, or COCO's, Karpathy's or Flickr's file")
    return _one_set(others, path)


def _one_set(files: list[Path], folder: Path) -> list[Path]:
    years = {file: match[2] for file in files if (match := COCO_FILE.fullmatch(file.name))}
    if years:  # the latest edition whose photos are there
        year = max(years.values(), key=lambda year: ((folder / f"train{year}").is_dir(), year))
        files = sorted((file for file in years if years[file] == year), key=lambda file: file.name)
    if len(files) > 1 and not (years and len({file.name for file in files}) == len(files)):
        raise ValueError(
            f"{folder}: several caption files ({examples([str(file) for file in files])}); name one of them"
        )
    return files


def photo_ids(entries: list[Entry]) -> list[str]:
    """File names, with their folders only where two photos share a name."""
    counts = Counter(os.path.basename(entry.name) for entry in entries)
    return [name if counts[name := os.path.basename(entry.name)] == 1 else entry.name for entry in entries]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _locate(entries: list[Entry], root: Path, source: Path, notice: Callable[[str], None]) -> dict[str, Path]:
    """Entry name -> its file: the path as written, else the nearest file of that name, with or without a suffix."""
    found = {entry.name: root / entry.name for entry in entries if os.path.isfile(root / entry.name)}
    missing, seen = [entry.name for entry in entries if entry.name not in found], ""
    shared = Counter(os.path.basename(entry.name) for entry in entries)
    for level in _levels(root) if missing else ():
        index = defaultdict(list)
        for file in filter(is_image, level):
            seen, name = seen or file, _fold(os.path.basename(file))
            index[name].append(file)
            index[os.path.splitext(name)[0]].append(file)
        for name in missing:
            files = index.get(_fold(os.path.basename(name)), [])
            if len(files) > 1 or shared[os.path.basename(name)] > 1:  # the name alone does not tell
                exact = [file for file in files if file.endswith(f"/{name}")]
                files = exact if exact or "/" in name else files
            if len(files) > 1:
                raise ValueError(f"{source}: {name} could be {files[0]} or {files[1]}; remove one, or give its folder")
            if files:
                found[name] = Path(files[0])
        missing = [name for name in missing if name not in found]
    if not found:
        there = f"which holds files such as {seen}" if seen else "which holds no images"
        raise ValueError(
            f"{source}: no caption matches a photo: it names {missing[0]!r}, not found under {root}, {there}; "
            "mend the names, or put the photos there"
        )
    if missing:
        notice(f"{source}: {len(missing)} captioned photos are not under {root} and are left out ({examples(missing)})")
    return found


def read_photo_set(path: Path, seed: int, notice: Callable[[str], None], images: Path | None = None) -> list[Photo]:
    """The captioned photos of a data folder or annotation file, sorted by id, each with its part of the split."""
    files, home = find_annotations(path), path if path.is_dir() else path.parent
    if re.fullmatch(r"annotations|.*_text", home.resolve().name, re.IGNORECASE) and not any(
        map(is_image, listing(home))
    ):
        home = home if (home / "images").is_dir() else home.resolve().parent  # as COCO and Flickr unpack
    sets = [read_annotations(file, notice) for file in files]
    entries = list({entry.name: entry for found in sets for entry in found}.values())
    paths = _locate(entries, images or home, files[0], notice)
    names = dict(zip((entry.name for entry in entries), photo_ids(entries), strict=True))
    entries = [entry for entry in entries if entry.name in paths]
    if len(sets) == 2 and all(any(entry.name in paths for entry in found) for found in sets):
        held = sorted((entry.name for entry in sets[1] if entry.name in paths), key=lambda name: lot(seed, name))
        parts = {name: ("test", "val")[place % 2] for place, name in enumerate(held[: 2 * HELD_OUT])}
        notice(f"{files[1]}: COCO publishes no test captions, so {len(parts)} of these are halved into val and test")
        for entry in entries:
            entry.split = parts.get(entry.name, "train")
    elif any(entry.split for entry in entries) and _lists(files[0].parent):
        if unlisted := [entry.name for entry in entries if not entry.split]:
            notice(
                f"{files[0]}: {len(unlisted)} photos are in none of the lists and are left out ({examples(unlisted)})"
            )
        entries = [entry for entry in entries if entry.split]
    owners: dict[Path, str] = {}
    for entry in entries:
        if (other := owners.setdefault(paths[entry.name], entry.name)) != entry.name:
            raise ValueError(f"{files[0]}: {other} and {entry.name} are the same photo; spell its name one way")
        if "/" not in names[entry.name]:
            names[entry.name] = paths[entry.name].name
    split = split_rows([SlideRow(names[entry.name], "", split=entry.split) for entry in entries], seed, notice)
    photos = [Photo(names[e.name], paths[e.name], tuple(e.captions), split[names[e.name]], e.coco_id) for e in entries]
    return sorted(photos, key=lambda photo: photo.id)
