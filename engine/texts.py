"""What SGMT learns to write for each slide: the table's text, or the part of it that a slide shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from plaincap.data.findings import are_reports, as_sentence, findings
from plaincap.data.privacy import SharedWords, enough_patients
from plaincap.data.tables import SlideRow, examples

from .console import notice
from .labels import label_slides
from .run import Run

# What a model's texts are, as its checkpoint and its reports say.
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


def choose_texts(
    rows: Sequence[SlideRow], training: Sequence[SlideRow], cut: bool, least: int | None, seed: int
) -> Texts:
    """With `cut`, each text's findings. Training texts keep only the sentences whose words `least` patients share."""

    def groups() -> dict[str, int]:
        return {name: label.diagnosis for name, label in label_slides(rows, training, [], seed).by_id.items()}

    texts = {row.id: row.text for row in rows}
    kind = REPORTS if are_reports(training) else CAPTIONS
    if cut:
        kept = findings(rows, training, groups)
        count = sum(kept[name] != texts[name] for name in texts)
        if count:
            notice(f"{count:,} of {len(rows):,} texts are cut to what a slide can show; check them in findings.csv")
        if count > len(rows) / 2:
            kind = FINDINGS
        texts = kept

    # A slide with no sentence left is taught its subtype alone.
    kept_rows = [replace(row, text=texts[row.id]) for row in training]
    shared = SharedWords(kept_rows, least or enough_patients(training))
    private = {row.id: shared.sentences_of(row.text) for row in kept_rows}
    note_privacy(sum(private[row.id] != row.text for row in kept_rows), shared.least)
    emptied = [row.id for row in kept_rows if row.text and row.subtype and not private[row.id]]
    if emptied:
        notice(f"{len(emptied):,} of them have no sentence left, and teach their subtype alone: {examples(emptied)}")
    texts |= {row.id: private[row.id] or as_sentence(row.subtype or "") for row in kept_rows}

    # A training slide that has no subtype either teaches nothing. A held-out one is scored against its own text.
    empty = [row.id for row in training if not texts[row.id]]
    if len(empty) == len(training):
        raise ValueError(
            "nothing is left of the training texts; add subtypes or a patient column or, if the texts name no patient, "
            "give --text full --min-patients 1"
        )
    if empty:
        notice(f"nothing is left of {len(empty):,} training texts, whose slides are left out: {examples(empty)}")
    trained = {row.id for row in training}
    changed = {row.id: texts[row.id] for row in rows if texts[row.id] != row.text}
    return Texts({name: text for name, text in changed.items() if text or name in trained}, kind)


def write_findings(run: Run, rows: Sequence[SlideRow], texts: Texts, split: dict[str, str]) -> None:
    """Each report beside what is kept of it, as a table that training can read."""
    lines = [("id", "subtype", "patient", "split", "text", "original")]
    for row, kept in zip(rows, texts.applied(rows), strict=True):
        if row.id in split:
            lines.append((row.id, row.subtype or "", row.patient or "", split[row.id], kept.text, row.text))
    run.write_csv("findings.csv", lines)
