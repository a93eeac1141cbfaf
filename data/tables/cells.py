"""What may stand in a table of any format: the columns' names, and a caption, a label or a split as clean text."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ..errors import InputError

COLUMNS = {  # each column's accepted names, best first, in lower case and without spaces or punctuation
    "id": "id slideid slide slidename wsi wsiid sampleid imageid name",
    "image": "image imagename imagefile imagepath filename file filepath path img photo",
    "text": "text caption captions report reporttext description sentence comment captionstr",
    "subtype": "subtype label class diagnosis category",
    "patient": "patient patientid caseid case subject subjectid",
    "case": "caseid case casenumber caseno accession accessionnumber accessionno accessionid",
    "split": "split set subset partition",
}
# A photo's `subject` is what it shows.
PHOTO_COLUMNS = COLUMNS | {"patient": "patient patientid caseid case subjectid"}
KEYS = ("id", "image", "case")  # the columns that can name a row, best first

# --columns: a key of COLUMNS -> its name in this table, its number from 1, or "" to leave it out.
Columns = Mapping[str, str]
PREDICTED = "predicted_"  # begins those keys that are for score.py's predictions

PARTS = {  # what a split column may say -> the part
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "development"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-"}  # cells that count as blank
OTHER_BLANKS = re.compile(  # those of GDC, SAS, TCGA, pandas, MySQL and others
    r"'?[-–—]+|[.?]|\[(not (available|applicable|evaluated)|unknown)\]|<na>|\\N|n\.a\.|\((null|blank)\)", re.IGNORECASE
)
FORMULA_GUARD = re.compile(r"^'(?=\s*[=+@-])")  # the apostrophe that keeps a spreadsheet from running a cell

# A list of strings as Python, JSON or R prints it, or numpy, which has no commas.
STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
PRINTED_LIST = re.compile(rf"(?:\[|\{{|c?\()(?:\s*+(?:{STRING.pattern})\s*+,?)++\s*[\]}})]")
OTHER_LIST = re.compile(r"""(array\()?\[\s*([\[{]?['"]|np\.).*\](, dtype=.*)?\)?|\[\]""", re.DOTALL)

MAX_CAPTION = 200_000  # characters; long pathology reports have 24,000

NOT_ALPHANUMERIC = re.compile(r"[\W_]")
CONTROL = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff]")  # a terminal's colour codes too


def column_key(name: str) -> str:
    """A column's name as COLUMNS spells it."""
    return NOT_ALPHANUMERIC.sub("", name.casefold())


def fold(value: str) -> str:
    """A keyword without what typing varies: case, spacing, full-width letters and a full stop."""
    lower = unicodedata.normalize("NFKC", value).casefold()
    return "".join(lower.split()).rstrip(".")


def as_meant(cell: str, column: str) -> str:
    """Without the apostrophe that a spreadsheet needs, and blank if it is some source's mark for a blank."""
    if column not in ("id", "image") and OTHER_BLANKS.fullmatch(cell):
        return ""
    return FORMULA_GUARD.sub("", cell)


def texts_in(cell: str, where: str) -> list[str]:
    """The items of a list that was printed into the cell, or else the cell itself."""
    if PRINTED_LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError):
            return [_unquoted(string) for string in STRING.findall(cell)]
    if OTHER_LIST.fullmatch(cell):
        raise InputError(f"{where}: the cell holds a list, and not one of texts alone; write a row for each caption")
    return [cell]


def _unquoted(string: str) -> str:
    try:
        return json.loads(string, strict=False)
    except ValueError:  # Python's quotes or escapes
        return ast.literal_eval(string)


def _single_spaced(text: str) -> str:
    return " ".join(CONTROL.sub(" ", text).split())


def one_line(text: str, where: str) -> str:
    """A caption with single spaces for white space and control characters. `where` names its file and place."""
    if len(text) > MAX_CAPTION:
        raise InputError(f"{where}: the caption is over the limit of {MAX_CAPTION:,} characters; shorten it")
    return _single_spaced(text)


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
        cells = map(_single_spaced, line.split("\t"))
        content = "\t".join(filter(None, cells))
        lines.append(" " + content if content and line[0].isspace() else content)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def clean_label(text: str) -> str:
    """A subtype, patient, case or group with single spaces, or "" if it counts as blank."""
    label = _single_spaced(text)
    return "" if label.lower() in MISSING else label


def clean_split(text: str, where: str) -> str | None:
    """The part that a cell names: train, val or test, or None if it is blank."""
    if not text:
        return None
    word = fold(text)
    if word not in PARTS and word not in MISSING:
        raise InputError(f"{where}: unknown split {text[:40]!r}; write train, val or test")
    return PARTS.get(word)


# Messages

Notice = Callable[[str], None]  # takes a line for the user


def quiet(line: str) -> None:
    """A Notice that says nothing."""


def examples(names: Sequence[str], most: int = 3) -> str:
    """The first few names, for a message."""
    shown = ", ".join(names[:most])
    return f"{shown}, ..." if len(names) > most else shown
