"""What a `whole` model may state, and the caption that it puts together from that. learning.py makes one from a table.

A caption is its diagnosis's defining wording, and the statements that are likelier than their own thresholds.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any, NamedTuple

from .cells import examples, fold
from .errors import InputError
from .statements import COLONS, Key, Statement, written
from .words import mentions

NEVER = 1.01  # a threshold above any probability
UNKNOWN = -1  # a slide's class in a head, where the table does not give it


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
    """Of one diagnosis."""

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
            choices = ", ".join(seen) if len(seen) <= 20 else examples(list(seen))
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
