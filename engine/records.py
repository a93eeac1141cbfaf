"""What goes into captioning and what comes out of it."""

import argparse
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, NotRequired, TypedDict

from plaincap.data.sources import Source

from .flags import COUNT, MPP, REAL, SEED, WHOLE
from .markup import Html

LAYOUTS = ("auto", "one", "many")
# The captions of a slide that is declined, and of one for which no statement passes.
CANNOT_ASSESS = "Cannot assess: this slide is unlike those that the model was trained on."
NO_STATEMENT = "The model can make no checked statement about this slide."
LIMITS = {
    "beam": COUNT,
    "n_best": COUNT,
    "batch": COUNT,
    "votes": COUNT,
    "infer_patches": COUNT,
    "pool": WHOLE,
    "seed": SEED,
    "mpp": MPP,
    "word_bonus": REAL,
}


@dataclass(frozen=True)
class Options:
    """caption.py's flags, and the keywords of the Python API. None takes the model's own value."""

    beam: int | None = None
    batch: int | None = None  # inputs decoded together
    progress: bool = False  # show the time left on stderr

    # For slides
    votes: int | None = None
    infer_patches: int | None = None
    pool: int | None = None
    seed: int | None = None
    mpp: float | None = None  # of the input
    layout: str = "auto"
    cases: str | os.PathLike | None = None  # a table of ids that says which slides make a case, or "none"
    given: Mapping[str, str] | None = None  # what is known of every slide, such as {"organ": "Kidney"}

    # For photos
    word_bonus: float | None = None
    graphs: bool = False

    n_best: int | None = None  # for both: how many captions to list

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """From a caller's keywords, held to the limits of the flags."""
        names = [option.name for option in fields(cls)]
        checked = dict(keywords)
        for name, value in keywords.items():
            if name not in names:
                raise TypeError(f"there is no option {name!r}; choose from {', '.join(names)}")
            if name in LIMITS and value is not None:
                try:
                    checked[name] = LIMITS[name](str(value))
                except argparse.ArgumentTypeError as error:
                    raise ValueError(f"{name}: {error}") from None
        if checked.get("layout", "auto") not in LAYOUTS:
            raise ValueError(f"layout: {checked['layout']!r} is not one of {', '.join(LAYOUTS)}")
        if not isinstance(checked.get("given") or {}, Mapping):
            raise TypeError('given: write it as {"organ": "Kidney"}')
        return cls(**checked)

    @classmethod
    def of_flags(cls, args: argparse.Namespace) -> "Options":
        flags: dict[str, Any] = vars(args) | {"infer_patches": vars(args).get("patches")}
        return cls(**{option.name: flags[option.name] for option in fields(cls) if option.name in flags})

    def changed(self) -> list[str]:
        """The names of those that are not at their default."""
        return [option.name for option in fields(self) if getattr(self, option.name) != option.default]


class InMemory(NamedTuple):
    """An input that a caller holds: a PIL image, or an array of pixels or features."""

    id: str
    value: Any


class Unfound(NamedTuple):
    """A path that holds nothing for the model. It takes its place among the inputs, and fails in its turn."""

    id: str
    why: str


Input = Source | InMemory | Unfound  # one slide or photo


def distinct(inputs: Iterable[Input]) -> list[Input]:
    """Each input once, for an output in which an id must mean one thing."""
    sources: dict[str, Source] = {}
    kept = []
    for one in inputs:
        if isinstance(one, Source):
            earlier = sources.get(one.id)
            if earlier == one:
                continue
            if earlier is not None:
                both = f"{earlier.files[:1]} and {one.files[:1]}"
                raise ValueError(f"two inputs have the id {one.id!r}, {both}; rename one, or name one folder")
            sources[one.id] = one
        kept.append(one)
    return kept


class TopPatch(TypedDict):
    patch: int  # its number in the bag
    score: float
    slide: NotRequired[str]  # in a case
    file: NotRequired[str]
    x: NotRequired[int]  # of its top left corner, in level-0 pixels
    y: NotRequired[int]


class Rival(TypedDict):
    """Another diagnosis than the caption's, for which a region or several votes speak."""

    finding: str  # a subtype or, for a model that has none, a caption
    score: float  # the region's, or the share of the votes
    top_patches: list[TopPatch]


class Stated(TypedDict):
    """A statement that the model has shown it can read, in slides of this diagnosis."""

    field: str | None  # in lower case; None for a sentence
    value: str
    probability: float
    stated: bool  # whether the caption has it


class Alternative(TypedDict):
    """One of the --n-best captions."""

    caption: str
    score: float  # a photo's: its log-probability with the word bonus. A slide's: its share of votes or of probability


@dataclass(frozen=True)
class Result:
    """One input's caption, with the fields of caption.py --format jsonl. Those that do not apply are None."""

    id: str
    status: str  # "ok", "uncertain" or "error"
    caption: str | None = None

    # For slides
    subtype: str | None = None  # the answer of the subtype head, a classifier beside the caption's decoder
    subtype_probability: float | None = None
    agreement: float | None = None  # the share of the votes that gave this caption
    confidence: float | None = None  # for photos too
    runner_up: str | None = None  # the caption with the next most votes
    patches_total: int | None = None
    patches_used: int | None = None
    warnings: list[str] = field(default_factory=list)  # first the reasons for "uncertain"
    probabilities: dict[str, float] | None = None  # of each subtype
    top_patches: list[TopPatch] = field(default_factory=list)  # the evidence for the caption, strongest first
    rivals: list[Rival] = field(default_factory=list)

    error: str | None = None  # why there is no caption
    n_best: list[Alternative] = field(default_factory=list)  # if they were asked for; the first is `caption`
    statements: list[Stated] = field(default_factory=list)  # from --preset whole
    assessable: bool | None = None  # False if the model declines the slide

    @classmethod
    def failure(cls, name: str, error: object) -> "Result":
        return cls(name, "error", error=str(error))

    @classmethod
    def of(cls, result: "Result | Mapping[str, Any]") -> "Result":
        """From a line of --format jsonl. A Result passes through."""
        if isinstance(result, Result):
            return result
        return cls(**{item.name: result[item.name] for item in fields(cls) if item.name in result})

    def to_dict(self) -> dict[str, Any]:
        """The line of --format jsonl, which leaves out what does not apply."""
        if self.status == "error":
            return {"id": self.id, "status": self.status, "error": self.error}
        line = {name: value for name, value in vars(self).items() if name != "error"}
        if not self.n_best:
            del line["n_best"]
        is_photo = self.patches_total is None
        if is_photo:
            return {name: value for name, value in line.items() if value not in (None, [])}
        return line


class Outcome(NamedTuple):
    result: Result
    evidence: Html | None = None  # its part of caption.py's --report, if that was asked for
    geojson: dict[str, str] | None = None  # likewise for --geojson, by the name of each slide whose places are known
