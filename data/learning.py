"""From a table's rows to a Catalogue: each diagnosis's defining wording, and the statements that are worth a check."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from .catalogue import NEVER, UNKNOWN, Catalogue, Head, Wording
from .cells import fold
from .columns import column_key
from .patients import patient_of, site_of
from .privacy import SharedStatements
from .statements import COLONS, Key, Statement
from .tables import SlideRow
from .words import as_sentence, length_of, mentions

MIN_CASES = 10  # a statement is checked only if this many patients of a diagnosis have it, and as many do not
ALWAYS = 0.95  # a defining statement is in this share of its diagnosis's texts,
SELDOM = 0.2  # and in less than this share of some other's


class Example(NamedTuple):
    """A row of the table that the model learns from."""

    row: SlideRow
    diagnosis: int  # 0 without subtypes, and UNKNOWN if the row lacks one of the model's
    report: list[Statement]


def examples_of(rows: Iterable[SlideRow], subtypes: Sequence[str], fields: Sequence[str]) -> list[Example]:
    numbers = {subtype: number for number, subtype in enumerate(subtypes)}
    return [
        Example(row, numbers.get(row.subtype or "", UNKNOWN) if subtypes else 0, row.statements(fields)) for row in rows
    ]


class _Counts:
    """How many of some examples' patients have each statement, and each field."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        self.patients = {patient_of(example.row) for example in examples}
        self.having: dict[tuple[str, ...], set[str]] = defaultdict(set)  # by key, or by a field's topic
        self.sites: dict[Key, set[str | None]] = defaultdict(set)
        for example in examples:
            for statement in example.report:
                self.sites[statement.key].add(site_of(example.row))
                self.having[statement.key].add(patient_of(example.row))
                self.having[statement.topic].add(patient_of(example.row))

    def has(self, statement: Statement) -> int:
        return len(self.having.get(statement.key, ()))

    def known(self, statement: Statement) -> int:
        """A sentence that a text lacks is false of it, but a field is unknown."""
        return len(self.having.get(statement.topic, ()) if statement.field else self.patients)


def learn_catalogue(
    examples: Sequence[Example],
    subtypes: Sequence[str],
    shared: SharedStatements,
    fields: Sequence[str],
    given: Sequence[str],
    states: Callable[[str, str], bool],
) -> Catalogue:
    """It holds only `shared` statements, and none of a field that is `given`. `states` says if a text states a name."""
    never_guessed = {column_key(column) for column in given}
    counts = [_Counts([one for one in examples if one.diagnosis == number]) for number in range(len(subtypes) or 1)]
    several_sites = len({site_of(example.row) for example in examples}) > 1

    catalogue = Catalogue([], [], list(fields))
    for diagnosis, own in enumerate(counts):
        subtype = subtypes[diagnosis] if subtypes else ""
        usable = [one for one in shared.usual.values() if own.has(one) and not one.text.endswith(COLONS)]
        usable = [one for one in usable if column_key(one.field or "") not in never_guessed]
        usable.sort(key=lambda one: (-own.has(one), one.key))
        defining = [one for one in usable if _is_defining(one, subtype, own, counts)]

        # What free texts all share, or one hospital's alone, may be a template, which defines only by the name.
        is_free_text = _is_free_text(own.examples, shared)
        template = [one for one in defining if is_free_text or (several_sites and len(own.sites[one.key]) == 1)]
        defining = [one for one in defining if one not in template or states(one.text, subtype)]
        candidates = [
            one for one in usable if one not in defining and MIN_CASES <= own.has(one) <= own.known(one) - MIN_CASES
        ]

        # Without a defining wording the name stands in, if the texts state it. Free text gives no other way to say
        # the diagnosis, but then no sentence may follow a name that it could contradict.
        name = ""
        if subtype and all(one.is_heading for one in defining):
            if 2 * sum(states(one.row.text, subtype) for one in own.examples) >= len(own.examples):
                name = as_sentence(subtype)
            elif is_free_text:
                name = as_sentence(subtype)
                candidates = [one for one in candidates if one.field]

        catalogue.wordings.append(Wording(name, defining, _in_order([*defining, *candidates], own.examples)))
        for statements in _exclusive_sets(candidates, own):
            may_be_blank = not subtypes and own.known(statements[0]) < len(own.patients)
            catalogue.heads.append(
                Head(diagnosis, statements, [NEVER] * len(statements), 0.0 if may_be_blank else None)
            )

    catalogue.given = {column: _seen_with(column, examples, catalogue) for column in given}
    return catalogue


def _is_defining(statement: Statement, subtype: str, own: _Counts, counts: Sequence[_Counts]) -> bool:
    """What is usual with every diagnosis, as a negative margin is, defines none."""
    if not subtype or own.has(statement) < ALWAYS * len(own.patients):
        return False
    sets_it_apart = any(other.has(statement) < SELDOM * other.known(statement) for other in counts)
    return sets_it_apart or mentions(statement.text, subtype)


def _is_free_text(examples: Sequence[Example], shared: SharedStatements) -> bool:
    """Whether most of their words are in sentences that too few patients share."""
    sentences = [one for example in examples for one in example.report if not one.field]
    rare = sum(length_of(one.text) for one in sentences if not shared.has(one))
    return 2 * rare >= sum(length_of(one.text) for one in sentences)


def _exclusive_sets(statements: Sequence[Statement], own: _Counts) -> list[list[Statement]]:
    """A field's values, and each sentence with the commoner ones that no patient has beside it."""
    by_field = defaultdict(list)
    sentences: list[list[Statement]] = []
    for statement in statements:
        if statement.field:
            by_field[statement.topic].append(statement)
            continue
        for others in sentences:
            if all(own.having[statement.key].isdisjoint(own.having[other.key]) for other in others):
                others.append(statement)
                break
        else:
            sentences.append([statement])
    return [*sentences, *by_field.values()]


def _in_order(statements: Sequence[Statement], examples: Sequence[Example]) -> list[Statement]:
    """As most texts have them. Each in turn is the one that the fewest of the others usually precede."""

    def place(statement: Statement) -> tuple[str, ...]:
        return statement.topic if statement.field else statement.key

    left = list(dict.fromkeys(map(place, statements)))
    before: Counter[tuple[tuple[str, ...], ...]] = Counter()
    for example in examples:
        before.update(combinations([one for one in map(place, example.report) if one in left], 2))

    order = []
    while left:
        first = min(left, key=lambda one: sum(before[other, one] > before[one, other] for other in left))
        left.remove(first)
        order.append(first)
    return sorted(statements, key=lambda statement: order.index(place(statement)))


def _seen_with(column: str, examples: Sequence[Example], catalogue: Catalogue) -> dict[str, list[int]]:
    """For each value in the column, the classes that some row has with it."""
    firsts = [0, *(first for first, _ in catalogue.numbered())]
    spellings: dict[str, str] = {}
    seen: dict[str, set[int]] = defaultdict(set)
    for example in examples:
        if column in example.row.cells and example.diagnosis != UNKNOWN:
            value = spellings.setdefault(fold(example.row.cells[column]), example.row.cells[column])
            targets = catalogue.targets(example.diagnosis, example.report)
            seen[value].update(first + own for first, own in zip(firsts, targets, strict=True) if own != UNKNOWN)
    return {value: sorted(seen[value]) for value in sorted(seen)}
