"""The one result of captioning a slide or a photo, and where it comes from: the model's data, and this code."""

import json
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar

from plaincap.data.errors import INPUT_ERRORS

from ..files import digest, file_digest

T = TypeVar("T")
R = TypeVar("R")

# The captions of a slide that is declined, and of one for which no statement passes.
CANNOT_ASSESS = "Cannot assess: this slide is unlike those that the model was trained on."
NO_STATEMENT = "The model can make no checked statement about this slide."

# What a model's texts are, as its checkpoint says.
CAPTIONS = "the table's captions"
FINDINGS = "the findings kept of each text, as in findings.csv"
REPORTS = "the full reports"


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


def attempt(work: Callable[[T], R], item: T) -> R | Exception:
    """An input that fails gives its error in place of a value, so that the others go on."""
    try:
        return work(item)
    except INPUT_ERRORS as error:
        return error


def around_failures(work: Callable[[list[T]], Iterable[R]], batch: Sequence[T | Exception]) -> list[R | Exception]:
    """`work` takes together all of a batch that has not failed, and each error keeps its place."""
    sound = [item for item in batch if not isinstance(item, Exception)]
    done = iter(work(sound) if sound else [])
    return [item if isinstance(item, Exception) else next(done) for item in batch]


# Provenance

VERSION = "0.3.0"
SCRIPTS = ("caption", "extract", "score", "train_ptsn", "train_sgmt")


def trained_on(about: Mapping[str, object]) -> str:
    text = f"Trained on {about['items']} from {about['data']}. For research only: not a medical device."
    if about["demo"]:
        return f"This is a demo model, which knows nothing of real tissue or photos. {text}"
    return text


@cache
def code_version() -> dict[str, Any]:
    """This code's version and a digest of its source. Also its commit and whether that was edited, where git knows."""
    root = Path(__file__).resolve().parents[2]  # a clone, or the installed package
    scripts = root / "scripts" if (root / "scripts").is_dir() else root
    source = [file for name in SCRIPTS for file in scripts.glob(f"{name}.py")]  # a user's copy may lack some
    for folder in ("data", "engine", "metrics", "nets"):
        source += sorted(root.glob(f"{folder}/**/*.py"))
    code = digest(file.read_bytes().replace(b"\r\n", b"\n") for file in source)

    commit = None
    edited = None
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (root / ".git").exists():
            commit = _git(root, "rev-parse", "HEAD")
            edited = bool(_git(root, "status", "--porcelain", "--untracked-files=no"))
        elif scripts != root:  # pip records the commit of a git URL
            installed_from = json.loads(metadata.distribution("plaincap").read_text("direct_url.json") or "{}")
            commit = installed_from.get("vcs_info", {}).get("commit_id")
    return {"version": VERSION, "commit": commit, "edited": edited, "code": code}


def _git(clone: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(clone), *arguments]
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()


def provenance(about: Mapping[str, Any], checkpoints: Sequence[Path] = ()) -> dict[str, Any]:
    """What makes a result today: the code, the model's preset and seed, and its files' SHA-256."""
    return code_version() | {
        "preset": about.get("preset"),
        "seed": about.get("seed"),
        "date": date.today().isoformat(),
        "checkpoint": ", ".join(file_digest(path).hex() for path in checkpoints) or None,
    }


def code_in_words(made_by: Mapping[str, Any]) -> str:
    commit = f"commit {made_by['commit'][:12]}" if made_by["commit"] else "no known commit"
    state = {True: " with edits", False: " without edits", None: ""}[made_by["edited"]]
    return f"plaincap {made_by['version']} ({commit}{state}; source {made_by['code']})"
