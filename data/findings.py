"""The text that a slide model learns to write: what a slide can show."""

import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import median

from .clauses import CAPTION_WORDS, WORD, Sentence, Usage, is_cjk, length_of, words_in, written
from .gist import LINE_WORDS, Gists, Markers, is_among
from .privacy import SharedWords, enough_patients
from .tables import SlideRow

Groups = Callable[[], Mapping[str, Hashable]]


def are_reports(rows: Sequence[SlideRow]) -> bool:
    """Whether most of these texts are too long to be captions."""
    return median(length_of(row.text) for row in rows) > CAPTION_WORDS


def findings(rows: Sequence[SlideRow], training: Sequence[SlideRow], groups: Groups) -> dict[str, str]:
    """By id, what is kept of each text, by what the `training` rows teach.

    `groups` gives each id a group of similar reports. It is asked only if neither names nor wording show the way.
    """
    texts = {row.id: unicodedata.normalize("NFC", row.text) for row in rows}
    usage = Usage([texts[row.id] for row in training])

    # A caption only loses what no slide shows. Among reports, nothing longer than a line passes for one.
    longest = LINE_WORDS if are_reports(training) else CAPTION_WORDS
    long_rows = [row for row in rows if length_of(row.text) > longest]
    kept = {row.id: _blanked(texts[row.id], usage) for row in rows if length_of(row.text) <= longest}
    if long_rows:
        kept |= _cut(long_rows, training, texts, usage, groups)
    return {row.id: kept[row.id] or as_sentence(row.subtype or "") for row in rows}


def _cut(
    rows: Sequence[SlideRow], training: Sequence[SlideRow], texts: Mapping[str, str], usage: Usage, groups: Groups
) -> dict[str, str]:
    """Each row's gist, made to name its subtype."""
    reports = [texts[row.id] for row in training]
    gists = Gists(reports, [row.subtype for row in training], usage)
    if not gists.has_seeds:
        subtypes = {row.id: row.subtype for row in [*rows, *training]}
        kinds = subtypes if any(row.subtype for row in training) else groups()
        markers = Markers(reports, [kinds[row.id] for row in training], usage)
        return {row.id: markers.of(texts[row.id], kinds[row.id]) for row in rows}

    # A line with a word that few gists have, such as a misread one, gives way to the next best.
    lines = {row.id: gists.ranked(texts[row.id], row.subtype) for row in rows}
    best = [replace(row, text="".join(lines.get(row.id, [])[:1])) for row in training]
    shared = SharedWords(best, enough_patients(training))
    kept = {}
    for row in rows:
        gist = next((line for line in lines[row.id] if shared.cover(line)), "")
        kept[row.id] = with_name(gist, row.subtype or "", usage)
    return kept


def _blanked(text: str, usage: Usage) -> str:
    sentences = list(usage.sentences(text))
    return _joined(text, sentences, [usage.blanked(sentence) for sentence in sentences])


def _joined(text: str, before: list[Sentence], after: list[Sentence]) -> str:
    """The text of the sentences `after` a change. With no change it is the very text that was given."""
    if after == before:
        return text
    return written([clause for sentence in after for clause in sentence])


def with_name(gist: str, name: str, usage: Usage) -> str:
    """A sentence that names the subtype, if need be in front: "Lung: invasive squamous cell carcinoma." """
    words = words_in(gist)
    name_words = words_in(name)
    if all(is_among(word, name_words) for word in words):  # the gist adds nothing
        return as_sentence(name)
    lacking = [match for match in WORD.finditer(name) if not is_among(match[0].lower(), words)]
    if not lacking or name.isdigit():
        return as_sentence(gist)

    # What the gist repeats of the name is left off, unless that would cut the name in mid-phrase.
    last = lacking[-1]
    if usage.can_part(last[0].lower(), words_in(name[last.end() :])):
        name = name[: last.end()]
    return as_sentence(f"{name}: {gist}")


def as_sentence(text: str) -> str:
    """With a capital and a full stop."""
    if not text:
        return ""
    stop = "。" if is_cjk(text[-1]) else "."
    return text[0].upper() + text[1:].removesuffix(stop) + stop
