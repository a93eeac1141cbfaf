r"""A report as statements: whole sentences and lines. Nothing is edited inside one, as that can reverse its meaning.

>>> for one in statements_in("1. Carcinoma. No necrosis, vs. 2019.\nGrade: 2; Side = left"):
...     print(one.field, "|", one.value)
None | Carcinoma.
None | No necrosis, vs. 2019.
grade | 2
side | left
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .cells import MISSING, fold
from .columns import column_key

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


def statements_in(text: str) -> list[Statement]:
    """In the text's order. A blank field is none."""
    return [statement for _, statement in _pieces(text) if statement]


def as_field(name: str, value: str) -> Statement:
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
