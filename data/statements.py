r"""A report as statements: whole sentences and lines. Nothing is edited inside one, as that can reverse its meaning.

>>> for one in statements_in("1. Carcinoma. No necrosis, vs. 2019.\nGrade: 2; Side = left"):
...     print(one.field, "|", one.value)
None | Carcinoma.
None | No necrosis, vs. 2019.
grade | 2
side | left

A caption is true of a slide if the slide's row of the table has its statements. That is what the status `ok` promises.

>>> row = Row("a", "", lines="Carcinoma.\nGrade: 2")
>>> [verdict.is_true for verdict in verdicts("Carcinoma. Necrosis.\nGrade: 3\nSide: left", row, {"grade", "side"})]
[True, False, False, None]
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from .tables.cells import MISSING, column_key, fold
from .tables.table import Row

CJK = r"\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese characters, each of which counts as a word
LETTER = rf"[^\s{CJK}\W]|[\u0300-\u036f\u0900-\u0e7f]"  # with the vowel signs of Indic scripts and Thai
WORD = re.compile(rf"(?:{LETTER})+(?:(?:[-'’/+=]|(?<=\d)[.,:](?=\d))(?:{LETTER})+)*|[{CJK}]")
IDENTIFIER = re.compile(r"\d{4}|\d[-/.]\d+[-/.]\d")  # S12-4021, 3/4/21
CAPTION_WORDS = 50  # a longer text is a report. PatchGastricADC22's longest caption has 45

STOPS = tuple(".!?。！？।")
COLONS = (":", "：")
SEMICOLONS = (";", "；")
WRAPPED_LINE = 55  # characters. A shorter line was not broken for want of room

# The stop of an initial or an abbreviation ends no sentence: "H. pylori", "keine Dysplasie bzw. Karzinom".
SENTENCE_END = re.compile(r"""[.!?]+["'”’)\]]*\s+|[。！？।]+\s*""")
ABBREVIATION = re.compile(
    r"\b(?:[^\W\d]|(?i:approx|ca|cf|dr|prof|spp?|susp|vs|incl|excl|resp|bzw|ggf|evtl|inkl|sog|nr|li|re)|No|St)$"
)
LIST_MARK = r"(?:\d{1,2}[.．)）](?!\d)|\(\d{1,2}\)|[a-z]\)|[-–*](?=\s)|[•・①-⑳])\s*"
OPENING = re.compile(rf"\s*(?:{LIST_MARK})?")

# A form's line: a name of up to five words, a separator and a value. In "3+4=7" and "at 10:30" there is no name.
NAME = r"(?:[\w'’/-]{1,30} ){0,4}[^\W\d][\w'’/-]{0,30}(?: ?\([^()]{1,30}\))?"
SEPARATOR = r"(?: ?[:：=]\s*|\t| [-–] )"
FIELD = re.compile(rf"({NAME}){SEPARATOR}(\S.*)", re.DOTALL)
# Where a field or a list's item follows another statement in one line. After a field, a comma will do.
NEXT_IN_LINE = re.compile(rf"(?:[;；|]|\. )\s*(?={NAME}{SEPARATOR}\S)|[;；] (?={LIST_MARK})")
NEXT_IN_FORM = re.compile(rf"[,、，\t] ?(?={NAME} ?[:：=]\s*\S)")

Key = tuple[str, str, str]


class Statement(NamedTuple):
    text: str  # as it is written, without a list's number or bullet
    field: str | None  # the name in a line such as "Grade: 2", in lower case. None for a sentence
    value: str  # a field's, or else the text
    parent: str = ""  # the line that it means nothing without: "Negative for:", or the one that "with ..." continues

    @property
    def topic(self) -> tuple[str, str]:
        """What the values of one field share."""
        return fold(self.parent), column_key(self.field or "")

    @property
    def key(self) -> Key:
        """What all ways of typing it share: its topic and its value."""
        return *self.topic, fold(self.value).rstrip(";")

    @property
    def is_heading(self) -> bool:
        """As "Negative for:" is, or an opening "Caecum, biopsy;". It says nothing until something follows."""
        return self.text.endswith(COLONS + SEMICOLONS)


class Verdict(NamedTuple):
    """Whether one statement of a caption is true."""

    field: str | None
    is_true: bool | None  # None if the row leaves the field blank


# Words, in any script


def words_in(text: str) -> list[str]:
    """A text's words in lower case. A number such as 2.5 or 3+4=7 is one word."""
    return WORD.findall(text.lower())


def length_of(text: str) -> float:
    """In words, of which a Chinese or Japanese character is half of one."""
    return len(WORD.findall(text)) - len(re.findall(f"[{CJK}]", text)) / 2


def are_reports(texts: Iterable[str]) -> bool:
    """Whether most of these texts are too long to be captions."""
    return median(length_of(text) for text in texts) > CAPTION_WORDS


def looks_like_an_identifier(text: str) -> bool:
    """Whether it has a record number or a date."""
    return IDENTIFIER.search(text) is not None


def as_sentence(text: str) -> str:
    """With a capital and a full stop."""
    if not text:
        return ""
    stop = "。" if re.match(f"[{CJK}]", text[-1]) else "."
    return text[0].upper() + text[1:].removesuffix(stop) + stop


def mentions(text: str, name: str) -> bool:
    """Whether the text has three quarters of a name's words, in any order."""
    wanted = set(words_in(name))
    return bool(wanted) and 4 * len(wanted.intersection(words_in(text))) >= 3 * len(wanted)


# From a text to statements, and back


def statements_in(text: str) -> list[Statement]:
    """A text's statements, in order. A field that is left blank makes none."""
    return [statement for _, statement in _pieces(text) if statement]


def statements_of(row: Row, fields: Sequence[str] = ()) -> list[Statement]:
    """Those of a row's text. A cell in one of the columns `fields` adds its value, or replaces the text's."""
    cells = {column_key(name): _as_field(name, row.cells[name]) for name in fields if name in row.cells}
    statements = []
    for statement in statements_in(row.report):
        cell = cells.get(column_key(statement.field or ""))
        statements.append(statement if cell is None or cell.key == statement.key else cell)
    keys = {statement.key for statement in statements}
    return statements + [cell for cell in cells.values() if cell.key not in keys]


def _as_field(name: str, value: str) -> Statement:
    """A table's cell as a line of a form."""
    return Statement(f"{name[:1].upper()}{name[1:]}: {value}", name.lower(), value)


def keeping(text: str, is_kept: Callable[[Statement], bool]) -> str:
    """The text with some of its statements. One that is dropped takes those with it whose parent it is."""
    kept = []
    dropped = set()
    for written, statement in _pieces(text):
        if statement is None or (is_kept(statement) and statement.parent not in dropped):
            kept.append(written)
        else:
            dropped.add(statement.text)
    return "".join(kept).strip()


def written(statements: Sequence[Statement]) -> str:
    """Statements as one text: sentences run on, and all else has a line of its own."""
    text = ""
    heading = ""
    previous = None
    for statement in statements:
        if statement.text.endswith(COLONS):  # it is written above the first statement that is under it
            continue
        own_heading = statement.parent if statement.parent.endswith(COLONS) else ""
        if own_heading != heading:
            text += "\n\n" + (f"{own_heading}\n" if own_heading else "")
        elif previous and previous.text.endswith(STOPS) and not (previous.field or statement.field):
            text += "" if previous.text.endswith(("。", "！", "？")) else " "
        else:
            text += "\n"
        text += statement.text
        heading = own_heading
        previous = statement
    return text.strip()


def in_one_line(text: str) -> str:
    """For a decoder or a table's cell. Lines that have no stop are kept apart, so that it has the same statements."""
    lines = [" ".join(line.split()) for line in _lines(text.strip())]
    is_field = [FIELD.match(_opening_and_body(line)[1]) is not None for line in lines]
    for number, line in enumerate(lines[:-1]):
        if not line.endswith((*STOPS, *COLONS, *SEMICOLONS, ",")):
            lines[number] += "." if is_field[number] and not is_field[number + 1] else ";"
    return " ".join(lines)


def _pieces(text: str) -> Iterator[tuple[str, Statement | None]]:
    """Parts that make up the text, each with the statement in it."""
    heading = ""
    open_line = ""  # the last one, if it has no stop
    is_first = True
    for line in _lines(text):
        opening, body = _opening_and_body(line)
        is_field = FIELD.match(body) is not None

        # A field that is not set in ends a heading's scope, since "Grade:" may be a field that was left blank.
        if is_field and not opening:
            heading = ""
        continues = bool(open_line) and body[:1].islower() and not is_field
        parent = heading or (open_line if continues else "")

        last = ""
        for piece in _sentences(line):
            # A scan's OCR may put a stop in mid-sentence, as in "No evidence of. malignancy."
            runs_on = last.endswith(".") and piece[:1].islower() and not line.islower()
            statement = _statement(piece, last if runs_on else parent, is_first)
            if statement:
                last = statement.text
                is_first = False
            yield piece, statement

        if last.endswith(COLONS):
            heading = last
        elif line.endswith("\n\n"):
            heading = open_line = ""
        elif not continues:
            open_line = "" if last.endswith(STOPS + SEMICOLONS) else last


def _opening_and_body(piece: str) -> tuple[str, str]:
    """Any indent and list mark, and the rest."""
    match = OPENING.match(piece)
    assert match is not None
    return match[0], piece[match.end() :]


def _statement(piece: str, parent: str, is_first: bool) -> Statement | None:
    _, body = _opening_and_body(piece)
    text = re.sub(r"\s*\n\s*", " ", body.strip()).removesuffix("|").rstrip()
    if not any(character.isalnum() for character in text):
        return None
    if text.endswith(COLONS):
        return Statement(text, None, text)
    field = FIELD.fullmatch(text.rstrip(",;；、，"))
    if not field:
        text = text if is_first else text.rstrip(";；")  # only an opening line is a heading by its semicolon
        return Statement(text, None, text, parent)
    value = field[2].rstrip(".。")
    return None if value.lower() in MISSING else Statement(field[0], field[1].lower(), value, parent)


def _lines(text: str) -> list[str]:
    """Each with its line breaks. A sentence that was wrapped over several counts as one line."""
    lines: list[str] = []
    for line in reversed(re.findall(r".+\n*", text)):
        if lines and _is_wrapped(line, lines[-1]):
            lines[-1] = line + lines[-1]
        else:
            lines.append(line)
    return lines[::-1]


def _is_wrapped(line: str, following: str) -> bool:
    if line.endswith("\n\n") or line.rstrip().endswith(STOPS + COLONS + SEMICOLONS):
        return False
    opening, body = _opening_and_body(following)
    if opening.strip() or FIELD.match(body) or not SENTENCE_END.search(f"{body} "):
        return False
    return body[:1].islower() or len(line) >= WRAPPED_LINE


def _sentences(line: str) -> list[str]:
    """A line's sentences, or the fields of a form that is written in one line."""
    fields = {match.end() for match in NEXT_IN_LINE.finditer(line)}
    if FIELD.match(_opening_and_body(line)[1]):
        commas = (match.end() for match in NEXT_IN_FORM.finditer(line))
        fields.update(end for end in commas if line.count("(", 0, end) == line.count(")", 0, end))

    ends = set(fields)
    start = 0
    for stop in SENTENCE_END.finditer(line):
        start = max([start, *(end for end in fields if end <= stop.start())])
        is_list_mark = OPENING.fullmatch(line, start, stop.end())
        is_abbreviated = stop[0].startswith(".") and ABBREVIATION.search(line[max(0, stop.start() - 8) : stop.start()])
        if not is_list_mark and not is_abbreviated:
            start = stop.end()
            ends.add(start)
    return [line[begin:end] for begin, end in pairwise(sorted({0, *ends, len(line)}))]


# Whether a caption is true of a slide


def verdicts(caption: str, row: Row, fields: Collection[str]) -> list[Verdict]:
    """One for each statement. A line counts as a sentence unless it has one of the table's `fields`."""
    values = {(column_key(one.field or ""), fold(one.value)) for one in values_of(row)}
    known = {name for name, _ in values}
    clauses = _clauses(row.subtype or "") | _clauses(row.text)
    for statement in statements_of(row):
        clauses |= _clauses(statement.text)

    found = []
    for statement in statements_in(caption):
        name = column_key(statement.field or "")
        if name in fields:
            found.append(Verdict(statement.field, (name, fold(statement.value)) in values if name in known else None))
        else:
            found.append(Verdict(None, _clauses(statement.text) <= clauses))
    return found


def has_nothing_false(found: Collection[Verdict]) -> bool:
    """A caption with no statement does not count."""
    return bool(found) and all(verdict.is_true is not False for verdict in found)


def values_of(row: Row) -> list[Statement]:
    """A row's fields, in its text and in its cells."""
    return [one for one in statements_of(row) if one.field] + [_as_field(*cell) for cell in row.cells.items()]


def field_names(rows: Iterable[Row]) -> set[str]:
    """The fields that any of these rows has, as `verdicts` takes them."""
    return {column_key(one.field or "") for row in rows for one in values_of(row)}


def _clauses(text: str) -> set[str]:
    """A caption that is written in one line has a semicolon where the report may have a line break."""
    return {fold(clause).rstrip(",") for clause in re.split("[;；]", text)} - {""}
