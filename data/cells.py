"""From a file to clean text: the size limits, and what a caption, a label and a split may say in any format."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from .errors import InputError

MAX_BYTES = 500_000_000  # Karpathy's COCO file has 144 MB
MAX_LINES = 5_000_000
MAX_CAPTION = 200_000  # characters; long pathology reports have 24,000
MAX_EXAMPLES = 3  # names in one message

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and the container of .xls
DATA_FRAMES = (".parquet", ".arrow", ".feather")
ARCHIVES = (".zip", ".gz", ".tar", ".tgz", ".bz2", ".xz", ".7z")

PARTS = {  # what a split column may say -> the part
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "development"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-"}  # cells that count as blank
CONTROL = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff]")  # a terminal's colour codes too
# Space at either end of a cell, the invisible kinds too. The look-behind keeps a long run of spaces from being slow.
EDGES = re.compile(r"\A[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b])[\s\ufeff\u200b]+\Z")
FORMULA_ERROR = re.compile(
    r"""
      \#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0_]+[!?]  # REF!, DIV/0! and NAME?, in any of Excel's languages
    | \#(NV|N/D|N/B|Н/Д)                    # N/A in some of them
    | \#{4,}                                # a column too narrow for its value
    | Err:\d{3}                             # LibreOffice's
    | =[A-Z][A-Z.]+\(.*\)                   # a formula that was never run
    """,
    re.VERBOSE,
)


def examples(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(names[:MAX_EXAMPLES])
    return f"{shown}, ..." if len(names) > MAX_EXAMPLES else shown


def _refuse_other_format(path: Path, content: bytes) -> None:
    """Name the format of a file that is not text, if it is one that tables come in."""
    suffix = path.suffix.lower()
    if suffix in ARCHIVES:
        raise InputError(f"{path}: an archive; unpack it, and name the caption file in it") from None
    if suffix in DATA_FRAMES:
        raise InputError(f"{path}: {suffix} files are not read; save it as CSV, with images as files") from None
    if suffix in WORKBOOKS or content.startswith(WORKBOOK_STARTS):
        raise InputError(f'{path}: a spreadsheet workbook; save it as CSV ("CSV UTF-8")') from None


def read_text(path: Path | str) -> str:
    """A UTF-8 file within the size limits, with every line end as a newline."""
    path = Path(path)
    too_large = f"{path}: over the limit of {MAX_BYTES // 10**6} MB or {MAX_LINES:,} lines; use a part of it"
    if path.stat().st_size > MAX_BYTES:
        raise InputError(too_large)

    remedy = 'save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        _refuse_other_format(path, error.object)
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; {remedy}") from None
    if "\0" in text:
        _refuse_other_format(path, text.encode())
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL byte, as in UTF-16 or a binary file; remove it, or {remedy}")

    if text.count("\n") > MAX_LINES:
        raise InputError(too_large)
    if not text or text.isspace():
        raise InputError(f"{path}: the file is empty; write or copy it again")
    return text


def one_line(text: str, where: str) -> str:
    """A caption with single spaces for white space and control characters. `where` names its file and place."""
    if len(text) > MAX_CAPTION:
        raise InputError(f"{where}: the caption is over the limit of {MAX_CAPTION:,} characters; shorten it")
    return " ".join(CONTROL.sub(" ", text).split())


def clean_caption(text: object, where: str) -> str:
    """`one_line` of a caption that must not be blank."""
    caption = one_line(text, where) if isinstance(text, str) else ""
    if caption.lower() in MISSING:
        raise InputError(f"{where}: the caption is empty or not text; write one, or remove the entry")
    return caption


def with_line_breaks(text: str) -> str:
    """As `one_line`, but with what tells a report's statements apart: line breaks, blank lines, indents and tabs."""
    lines = []
    for line in text.strip().splitlines():
        cells = [" ".join(CONTROL.sub(" ", cell).split()) for cell in line.split("\t")]
        content = "\t".join(filter(None, cells))
        lines.append(" " + content if content and line[0].isspace() else content)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def clean_label(text: str) -> str:
    """A subtype, patient, case or group with single spaces, or "" if it counts as blank."""
    label = " ".join(CONTROL.sub(" ", text).split())
    return "" if label.lower() in MISSING else label


def fold(value: str) -> str:
    """A keyword without what typing varies: case, spacing, full-width letters and a full stop."""
    lower = unicodedata.normalize("NFKC", value).casefold()
    return "".join(lower.split()).rstrip(".")


def clean_split(text: str, where: str) -> str | None:
    """The part that a cell names: train, val or test, or None if it is blank."""
    if not text:
        return None
    word = fold(text)
    if word not in PARTS and word not in MISSING:
        raise InputError(f"{where}: unknown split {text[:40]!r}; write train, val or test")
    return PARTS.get(word)
