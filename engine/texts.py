"""What a slide model learns of each text: its shared statements, or all its sentences but those with a rare word."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from plaincap.data.cells import examples
from plaincap.data.privacy import SharedStatements, SharedWords
from plaincap.data.statements import Statement, in_one_line, keeping, statements_in
from plaincap.data.tables import SlideRow
from plaincap.data.words import are_reports, as_sentence

from .console import notice
from .run import Run

# What a model's texts are, as its checkpoint says.
CAPTIONS = "the table's captions"
FINDINGS = "the findings kept of each text, as in findings.csv"
REPORTS = "the full reports"


@dataclass(frozen=True)
class Texts:
    changed: dict[str, str] = field(default_factory=dict)  # by id, where it differs. A photo's has a caption a line
    kind: str = CAPTIONS  # CAPTIONS, FINDINGS or REPORTS

    def applied(self, rows: Sequence[SlideRow]) -> list[SlideRow]:
        return [replace(row, text=self.changed.get(row.id, row.text)) for row in rows]


def note_privacy(changed: int, least: int) -> None:
    if changed:
        notice(
            f"{changed:,} training texts lose a sentence with a date, a record number, or a word that under {least} "
            "patients use (--min-patients)"
        )


def kind_of(training: Sequence[SlideRow]) -> str:
    return REPORTS if are_reports(row.text for row in training) else CAPTIONS


def shared_findings(rows: Sequence[SlideRow], shared: SharedStatements, fields: Sequence[str]) -> dict[str, str]:
    """By id, the statements of each text that enough patients share, and then its values in the columns `fields`."""
    kept = _kept(rows, shared.has)
    lost = sum(kept[row.id] != row.report for row in rows)
    if lost:
        notice(
            f"{lost:,} of {len(rows):,} texts lose a sentence or line that under {shared.least} patients share "
            "(--min-patients); see findings.csv"
        )
    for row in rows:
        if any(name in row.cells for name in fields):
            in_text = {one.key for one in statements_in(row.report)}
            values = [one.text for one in row.statements(fields) if one.key not in in_text and shared.has(one)]
            kept[row.id] = "\n".join([kept[row.id], *values]).strip()
    return kept


def without_rare_words(training: Sequence[SlideRow], least: int) -> dict[str, str]:
    """By id, the sentences of each text whose words `least` patients share."""
    return _kept(training, SharedWords(training, least).has)


def _kept(rows: Sequence[SlideRow], is_shared: Callable[[Statement], bool]) -> dict[str, str]:
    """Nothing is kept of a text that is left with its opening alone, such as "Caecum, biopsy;"."""
    kept = {row.id: keeping(row.report, is_shared) for row in rows}
    statements = {name: statements_in(text) for name, text in kept.items()}
    uses = Counter(one.key for own in statements.values() for one in own)
    ends = Counter(own[-1].key for own in statements.values() if own)
    for row in rows:
        own = statements[row.id]
        leads_on = all(one.is_heading or (not one.field and 2 * ends[one.key] < uses[one.key]) for one in own)
        if kept[row.id] != row.report and leads_on:
            kept[row.id] = ""
    return kept


def taught_texts(training: Sequence[SlideRow], kept: Mapping[str, str], kind: str) -> Texts:
    """What is `kept`, in one line. A slide with nothing left is taught its subtype alone or, with none, left out."""
    emptied = [row.id for row in training if row.subtype and not kept[row.id]]
    if emptied:
        notice(f"{len(emptied):,} training texts have nothing left, and teach their subtype alone: {examples(emptied)}")
    texts = {row.id: in_one_line(kept[row.id]) or as_sentence(row.subtype or "") for row in training}

    empty = [name for name, text in texts.items() if not text]
    if len(empty) == len(training):
        raise ValueError(
            "nothing is left of the training texts; add subtypes or a patient column or, if the texts name no patient, "
            "give --text full --min-patients 1"
        )
    if empty:
        notice(f"no finding is left of {len(empty):,} training texts, whose slides are left out: {examples(empty)}")
    return Texts({row.id: texts[row.id] for row in training if texts[row.id] != row.text}, kind)


def write_findings(run: Run, rows: Sequence[SlideRow], kept: Mapping[str, str], split: dict[str, str]) -> None:
    """Each report beside what is kept of it, as a table that training can read."""
    lines = [("id", "subtype", "patient", "split", "text", "original")]
    for row in rows:
        if row.id in split:
            text = kept.get(row.id, row.report) or as_sentence(row.subtype or "")
            lines.append((row.id, row.subtype or "", row.patient or "", split[row.id], text, row.report))
    run.write_csv("findings.csv", lines)
