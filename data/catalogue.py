"""What a `whole` model may state, as it is learnt from a table's rows, and the caption that it puts together from that.

A caption is its diagnosis's defining wording, and the statements that are likelier than their own thresholds.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

from .errors import InputError
from .patients import SharedStatements, patient_of, site_of
from .statements import COLONS, Key, Statement, as_sentence, length_of, mentions, statements_of, written
from .tables.cells import column_key, fold
from .tables.table import Row

NEVER = 1.01  # a threshold above any probability
UNKNOWN = -1  # a slide's class in a head, where the table does not give it
MAX_CHOICES = 20  # values of a --given column that an error lists

MIN_CASES = 10  # a statement is checked only if this many patients of a diagnosis have it, and as many do not
ALWAYS = 0.95  # a defining statement is in this share of its diagnosis's texts,
SELDOM = 0.2  # and in less than this share of some other's


@dataclass
class Head:
    """Statements of one diagnosis that exclude each other: a field's values, or sentences that no text has two of.

    Its classes are the statements and "none of them". A field of a table without subtypes also has "not reported",
    since nothing else would keep a prostate's field off a stomach.
    """

    diagnosis: int
    statements: list[Statement]
    thresholds: list[float]  # the least probability at which each is stated
    least_reported: float | None = None  # likewise, of the field's being reported, if it has that class

    @property
    def size(self) -> int:
        return len(self.statements) + (1 if self.least_reported is None else 2)

    def class_of(self, report: Set[Key]) -> int:
        """From the keys of a slide's statements. A field that is missing or has two values is unknown."""
        keys = [statement.key for statement in self.statements]
        if self.statements[0].field:
            topic = self.statements[0].topic
            own = {key for key in report if key[:2] == topic}
            if not own:
                return UNKNOWN if self.least_reported is None else len(keys) + 1
        else:
            own = {key for key in keys if key in report}
        if len(own) > 1:
            return UNKNOWN
        return next((place for place, key in enumerate(keys) if key in own), len(keys))

    def shares(self, probabilities: Sequence[float]) -> tuple[list[float], float]:
        """From those of its classes: each statement's probability if the field is reported, and that it is."""
        reported = max(sum(probabilities[: len(self.statements) + 1]), 1e-12)
        return [probability / reported for probability in probabilities[: len(self.statements)]], reported


@dataclass
class Wording:
    """How the table's texts put one diagnosis."""

    name: str  # the subtype as a sentence, if it stands in for a defining wording
    defining: list[Statement]  # what its texts always have, and another diagnosis's lack
    order: list[Statement]  # those and its heads' statements, as its texts arrange them


class Claim(NamedTuple):
    """A statement that passed its check, for one slide."""

    statement: Statement
    probability: float
    stated: bool
    number: int | None  # of its class; None in a defining wording


class Caption(NamedTuple):
    text: str  # empty if nothing can be stated
    claims: list[Claim]
    confidence: float  # the probability that all of it is true

    @property
    def details(self) -> list[Claim]:
        """What it states beyond the defining wording."""
        return [claim for claim in self.claims if claim.stated and claim.number is not None]

    def holds_for(self, report: Sequence[Statement]) -> bool:
        """Whether a slide's own statements have each of its sentences, and no other value of any of its fields."""
        keys = {one.key for one in report}
        topics = {one.topic for one in report}
        made = [claim.statement for claim in self.claims if claim.stated]
        return all(one.key in keys or (one.field and one.topic not in topics) for one in made)


@dataclass
class Catalogue:
    """The classes are numbered through: first the diagnoses (one, without subtypes), and then each head's."""

    wordings: list[Wording]
    heads: list[Head]
    fields: list[str] = field(default_factory=list)  # the columns of --fields
    given: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # column -> value -> the classes seen with it
    least_details: float = 0.0  # the least probability that all of a caption's details are true
    proven: bool = False  # held-out slides showed that the diagnosis beats guessing, or there was none to guess

    def to_dict(self) -> dict[str, Any]:
        """In plain lists, as a checkpoint must have it."""
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Catalogue":
        def statements(rows: list[list[Any]]) -> list[Statement]:
            return [Statement(*row) for row in rows]

        wordings = [
            Wording(one["name"], statements(one["defining"]), statements(one["order"])) for one in stored["wordings"]
        ]
        heads = [Head(**one | {"statements": statements(one["statements"])}) for one in stored["heads"]]
        return cls(**{**stored, "wordings": wordings, "heads": heads})

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many classes the diagnosis has, and then each head."""
        return len(self.wordings), *(head.size for head in self.heads)

    def numbered(self) -> Iterator[tuple[int, Head]]:
        """Each head, after the number of its first class."""
        first = len(self.wordings)
        for head in self.heads:
            yield first, head
            first += head.size

    def targets(self, diagnosis: int, report: Sequence[Statement]) -> list[int]:
        """A slide's true diagnosis, and its class in each head."""
        keys = {statement.key for statement in report}
        return [diagnosis, *(head.class_of(keys) if head.diagnosis == diagnosis else UNKNOWN for head in self.heads)]

    def allowed(self, known: Mapping[str, str]) -> set[int]:
        """The classes that training saw with each of the `known` values. One that it lacks rules out none."""
        classes = set(range(sum(self.sizes)))
        for column, seen in self.given.items():
            for value, numbers in seen.items():
                if fold(value) == fold(known.get(column, "")):
                    classes.intersection_update(numbers)
        return classes

    def check_given(self, known: Mapping[str, str]) -> None:
        """Refuse a slide whose `known` values are missing, or new to the model."""
        for column, seen in self.given.items():
            choices = ", ".join(list(seen)[:MAX_CHOICES]) + (", ..." if len(seen) > MAX_CHOICES else "")
            if column not in known:
                raise InputError(
                    f"the model must be told its {column}; give --given {column}=VALUE or a --cases table with that "
                    f"column, with one of {choices}"
                )
            if fold(known[column]) not in map(fold, seen):
                raise InputError(f"the model was not trained on the {column} {known[column]!r}; it knows {choices}")
        if self.allowed(known).isdisjoint(range(len(self.wordings))):
            raise InputError(f"no diagnosis in training had all of {', '.join(known.values())}; check those values")

    def caption(self, diagnosis: int, probabilities: Sequence[float], allowed: Collection[int]) -> Caption:
        """For a slide of this diagnosis, from the probability of every class."""
        if not self.proven:
            return Caption("", [], 0.0)
        wording = self.wordings[diagnosis]
        claims = {one: Claim(one, probabilities[diagnosis], True, None) for one in wording.defining}
        for first, head in self.numbered():
            if head.diagnosis != diagnosis:
                continue
            shares, reported = head.shares(probabilities[first : first + head.size])
            applies = reported >= (head.least_reported or 0)
            for place, statement in enumerate(head.statements):
                if head.thresholds[place] < NEVER:
                    stated = applies and shares[place] >= head.thresholds[place] and first + place in allowed
                    claims[statement] = Claim(statement, shares[place], stated, first + place)

        # Many likely details make an unlikely caption, so the least likely give way.
        joint = 1.0
        for claim in sorted(claims.values(), key=lambda claim: -claim.probability):
            if claim.stated and claim.number is not None:
                joint *= claim.probability
                claims[claim.statement] = claim._replace(stated=joint >= self.least_details)

        # A line that continues another is stated only after it.
        ordered: list[Claim] = []
        for claim in (claims[one] for one in wording.order if one in claims):
            parent = claim.statement.parent
            has_parent = any(one.stated and fold(one.statement.text) == fold(parent) for one in ordered)
            is_orphan = parent and not parent.endswith(COLONS) and not has_parent
            ordered.append(claim._replace(stated=False) if is_orphan else claim)

        # The name is left out where a statement has it. Headings alone are no caption.
        made = [claim.statement for claim in ordered if claim.stated]
        if wording.name and not any(mentions(one.text, wording.name) for one in made):
            made.insert(0, Statement(wording.name, None, wording.name))
        if all(one.is_heading for one in made):
            return Caption("", [claim._replace(stated=False) for claim in ordered], 0.0)

        details = [claim.probability for claim in ordered if claim.stated and claim.number is not None]
        return Caption(written(made), ordered, probabilities[diagnosis] * prod(details))


# Learning a catalogue


class Example(NamedTuple):
    """A row of the table that the model learns from."""

    row: Row
    diagnosis: int  # 0 without subtypes, and UNKNOWN if the row lacks one of the model's
    report: list[Statement]


def examples_of(rows: Iterable[Row], subtypes: Sequence[str], fields: Sequence[str]) -> list[Example]:
    numbers = {subtype: number for number, subtype in enumerate(subtypes)}
    return [
        Example(row, numbers.get(row.subtype or "", UNKNOWN) if subtypes else 0, statements_of(row, fields))
        for row in rows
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
