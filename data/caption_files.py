"""Which files of a data folder hold its captions, and what the folders around them say."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .annotations import Entry, captioned, read_annotations
from .cells import DATA_FRAMES, PARTS, WORKBOOKS, clean_caption, examples, read_text
from .errors import INPUT_ERRORS, InputError, MissingFile
from .images import is_image, listing

ANNOTATION_NAMES = (  # what a data folder is searched for, best first
    r"dataset_(?!(info|infos|dict)\.)\w+\.json",  # Karpathy's, but not Hugging Face's notes on a data set
    r"captions_(train|val)\d*\.json",  # COCO's
    r"(?!.*lemma).*\.token(\.txt)?",  # Flickr's, but not its lemmatised copy
    r"captions\.(csv|tsv|txt|json)",
    r".*\.(csv|tsv|json)",  # any other table
)
COCO_FILE = re.compile(r"captions_(train|val)(\d*)\.json", re.IGNORECASE)
METADATA = r"metadata\.(csv|jsonl)"  # Hugging Face's imagefolder has one in each part's folder
LAST_RESORTS = (  # read, or refused by their name
    r".*\.jsonl",
    rf"(?!~\$).*({'|'.join(re.escape(suffix) for suffix in WORKBOOKS + DATA_FRAMES)})",  # ~$ is Excel's lock file
)
SIDECARS = (".caption", ".txt")  # a photo's caption in a file of the same name, best first
FOLDER_PARTS = PARTS | {"eval": "test", "evaluation": "test"}  # as Hugging Face reads a folder's name
DEPTH = 3  # levels of folders that are searched


def levels(root: Path) -> Iterator[list[str]]:
    """The paths directly in a folder, then those one folder down, and so on."""
    folders = [str(root)]
    for _ in range(DEPTH + 1):
        paths = []
        for folder in folders:
            if os.access(folder, os.R_OK):
                paths += [f"{folder}/{name}" for name in listing(folder)]
        yield paths
        folders = [path for path in paths if not is_image(path) and os.path.isdir(path)]  # no disk access for images


def _named(files: list[Path], pattern: str) -> list[Path]:
    return [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]


def _nearest(by_level: list[list[Path]], pattern: str) -> list[Path]:
    """The files of this name on the highest level that has any."""
    for files in by_level:
        found = _named(files, pattern)
        if found:
            return found
    return []


def _sidecar_among(texts: dict[str, Path], photo: str) -> Path | None:
    """For a.jpg, that is a.jpg.txt or a.txt. The paths are in lower case."""
    for suffix in SIDECARS:
        for start in (photo, os.path.splitext(photo)[0]):
            if start + suffix in texts:
                return texts[start + suffix]
    return None


def _sidecars(folder: Path) -> dict[str, Path | None]:
    """Each photo's path within a folder -> its caption's file, if it has one."""
    sidecars: dict[str, Path | None] = {}
    for level in levels(folder):
        texts = {path.lower(): Path(path) for path in level if path.lower().endswith(SIDECARS)}
        for path in level:
            if is_image(path):
                sidecars[path.removeprefix(f"{folder}/")] = _sidecar_among(texts, path.lower())
    return sidecars


def _holds_captions(file: Path) -> bool:
    try:
        return bool(read_annotations(file, notice=lambda _: None))
    except INPUT_ERRORS:
        return False


def _several(files: list[Path], folder: Path) -> InputError:
    return InputError(f"{folder}: several caption files ({examples([str(file) for file in files])}); name one of them")


def _one_data_set(files: list[Path], folder: Path) -> list[Path]:
    """The one caption file, or COCO's train and val files of one year. Any other choice is the user's to make."""
    coco_by_year = defaultdict(list)
    for file in files:
        match = COCO_FILE.fullmatch(file.name)
        if match:
            coco_by_year[match[2]].append(file)

    if coco_by_year:  # the latest year whose photos are there, or else the latest
        with_photos = [year for year in coco_by_year if (folder / f"train{year}").is_dir()]
        year = max(with_photos or coco_by_year)
        files = sorted(coco_by_year[year], key=lambda file: file.name)
        ambiguous = len({file.name for file in files}) < len(files)
    else:
        ambiguous = len(files) > 1
    if ambiguous:
        raise _several(files, folder)
    return files


def find_annotations(path: Path | str) -> list[Path]:
    """The annotation file that a path stands for, COCO's train and val files, or an imagefolder's metadata files.

    A folder whose photos each have a caption file of their own stands for itself.
    """
    path = Path(path)
    if not path.exists():
        raise MissingFile(f"{path}: no such file or folder; name a data folder or its caption file")
    if not path.is_dir():
        return [path]

    # The nearest file with a known name wins.
    *known_names, any_table = ANNOTATION_NAMES
    by_level = []
    for level in levels(path):
        files = [Path(file) for file in level if not is_image(file)]
        by_level.append(files)
        for pattern in known_names:
            found = _named(files, pattern)
            if found:
                return _one_data_set(found, path)

    # Then any other table. Beside metadata or sidecar files, it may be a downloader's log: its content must tell.
    tables = _nearest(by_level, any_table)
    others = [table for table in tables if not _named([table], METADATA)]
    metadata = _nearest(by_level, METADATA)
    has_sidecars = any(_sidecars(path).values())
    if others and (not (metadata or has_sidecars) or any(_holds_captions(table) for table in others)):
        return _one_data_set(tables, path)

    if len({file.parent for file in metadata}) < len(metadata):
        raise _several(metadata, path)
    if metadata:
        return metadata
    if has_sidecars:
        return [path]
    for pattern in LAST_RESORTS:
        found = _nearest(by_level, pattern)
        if found:
            return _one_data_set(found, path)
    raise InputError(f"{path}: no caption file in it; add captions.csv, or COCO's, Karpathy's or Flickr's file")


def _sidecar_captions(file: Path | None) -> list[str]:
    """One for each line."""
    if file is None or not file.read_bytes().strip():
        return []
    captions = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        where = f"{file}, line {number}"
        if not line.strip():
            continue
        if not any(char.isalpha() for char in line):
            raise InputError(f"{where}: no words in it, as in YOLO's boxes; write a caption, or add captions.csv")
        captions.append(clean_caption(line, where))
    return captions


def _sidecar_entries(folder: Path, notice: Callable[[str], None]) -> list[Entry]:
    entries = [Entry(name, _sidecar_captions(file)) for name, file in _sidecars(folder).items()]
    notice(f"{folder}: each photo's captions are read from the text file of its name")
    several = [entry.name for entry in entries if len(entry.captions) > 1]
    if several:
        notice(f"{folder}: {len(several)} photos have several lines, each read as a caption ({examples(several)})")
    return captioned(entries, folder, notice)


def _folder_part(name: str) -> str | None:
    """The part that the folders of a photo's path name, as train/a.jpg and images/val2017/b.jpg do."""
    words = re.findall("[a-z]+", os.path.dirname(name).lower())
    parts = {FOLDER_PARTS[word] for word in words if word in FOLDER_PARTS}
    return parts.pop() if len(parts) == 1 else None


def _in_part_folders(entries: list[Entry]) -> bool:
    """Whether folders give a split that no column gives. A train/ folder alone is only where the photos are."""
    if any(entry.split for entry in entries):
        return False
    parts = {_folder_part(entry.name) for entry in entries}
    return "train" in parts and not parts.isdisjoint({"val", "test"})


def read_caption_files(
    path: Path,
    notice: Callable[[str], None],
    group: str | None = None,
    text_optional: bool = False,
    named: Iterable[str] = (),
) -> dict[Path, list[Entry]]:
    """The entries of each caption file that a path stands for. The last three are as in `read_annotations`."""
    files = find_annotations(path)
    has_sidecars = files[0].is_dir()
    if has_sidecars and group is not None:
        raise InputError(f"{path}: no column {group!r} to group by, as it has no table; name a table that has one")
    if has_sidecars:
        by_file = {path: _sidecar_entries(path, notice)}
    else:
        by_file = {file: read_annotations(file, notice, group, text_optional, named) for file in files}

    # One metadata.csv is a table like any other, whose split is its own column's.
    is_imagefolder = bool(_named(files, METADATA)) and (len(files) > 1 or files[0].suffix.lower() == ".jsonl")
    if is_imagefolder and path.is_dir():  # each file names its photos from its own folder
        for file, entries in by_file.items():
            for entry in entries:
                entry.name = (file.parent.relative_to(path) / entry.name).as_posix()

    all_entries = [entry for entries in by_file.values() for entry in entries]
    if not _in_part_folders(all_entries):
        return by_file
    if is_imagefolder or has_sidecars:
        for entry in all_entries:
            entry.split = _folder_part(entry.name)
    elif len(files) == 1:
        notice(f"{files[0]}: its photos' folders are named like a split, which is not used; add a split column for it")
    return by_file
