"""A run folder: one writer at a time, one data set and model for life, and every file written whole.

run.json has the flags, and setup.pt what a run decides once. A fingerprint of the data refuses a run on other data;
the one change that it accepts is the mending of a file that the run has named as unreadable.
"""

import csv
import io
import json
import os
import threading
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plaincap.data.discovery.slides import Source
from plaincap.data.errors import InputError
from plaincap.data.tables.cells import examples
from plaincap.data.tables.photos import Photo
from plaincap.data.tables.table import Row
from plaincap.nets.checkpoint import Checkpoint, build_model, load_state, names_an_encoder

from ..console import notice, say, spreadsheet_text
from ..devices import World
from ..files import (
    content_digest,
    digest,
    locked,
    middle_bytes,
    read_json,
    remove_partial_files,
    size_of,
    write_json,
    write_text,
    write_whole,
)
from ..flags import UNUSED, as_flag
from ..infer.results import CAPTIONS, code_in_words, code_version, provenance
from ..migrate import BEFORE_THE_FLAG, split_of_format_1

RUN_FORMAT = 3  # a run.json without a format is of 1 or 2
# All that a run writes into its folder, besides hidden files.
RUN_FILES = (
    "run.json", "fingerprint.json", "unreadable.json", "setup.pt", "split.csv", "findings.csv", "prototypes.txt",
    "resume.pt", "resume-scst.pt", "log.jsonl", "model.pt", "model-xe.pt",
    "predictions.json", "scores.json", "tested.json", "report.html",
)  # fmt: skip
NOT_FOR_TRAINING = ("data", "files", "images", "cache")  # the free settings that scoring a finished run also uses
RESUME_FILES = {"epochs": "resume.pt", "scst_epochs": "resume-scst.pt"}  # by the flag that sets the stage's length
PARTS = ("train", "val", "test")
IN_SETUP = ("vocabulary", "preprocessing", "subtypes", "rule", "catalogue", "details")  # of a Checkpoint's fields


@dataclass(frozen=True)
class Fingerprint:
    whole: str  # the digest in run.json
    labels: Mapping[str, object]  # by id: what the table says of each slide or photo,
    files: Mapping[str, Sequence[str]]  # and its files

    @classmethod
    def of_slides(cls, rows: Sequence[Row], sources: Mapping[str, Source], older_run: bool) -> "Fingerprint":
        """An `older_run`, of format 1 or 2, knows nothing of line breaks."""
        labels = {}
        for row in rows:
            # As format 1 hashes a row. It is spelled out so that a new field of Row changes no fingerprint.
            group = "" if row.group is None else f", group={row.group!a}"
            labels[row.id] = (
                f"SlideRow(id={row.id!a}, text={row.text!a}, subtype={row.subtype!a}, "
                f"patient={row.patient!a}, split={row.split!a}{group})"
            )
            if not older_run and (row.lines or row.cells):
                labels[row.id] += ascii([row.lines, sorted(row.cells.items())])
        files = {row.id: sources[row.id].files for row in rows}
        table = "[" + ", ".join(labels.values()) + "]"
        all_files = [file for row in rows for file in files[row.id]]
        return cls(digest([table.encode(), content_digest(all_files)]), labels, files)

    @classmethod
    def of_photos(cls, photos: Sequence[Photo]) -> "Fingerprint":
        labels: dict[str, tuple[object, ...]] = {}
        for photo in photos:
            labels[photo.id] = (photo.captions, photo.split)
            if photo.data_set:  # its name is part of the ids
                labels[photo.id] += (photo.data_set,)
        files = {photo.id: [str(photo.path)] for photo in photos}
        whole = digest([content_digest([photo.path for photo in photos]), list(labels.values())])
        return cls(whole, labels, files)

    def items(self) -> dict[str, dict[str, str]]:
        """For each id, a digest of its labels and one of its files. They show where two data sets differ."""
        items = {}
        for name, files in self.files.items():
            sizes = [(os.path.basename(file), size_of(file)) for file in files]
            sample = middle_bytes(files[len(files) // 2])
            items[name] = {"labels": digest([self.labels[name]]), "files": digest([sizes, sample])}
        return items


class UnreadableFiles:
    """unreadable.json: the slides or photos with a file that the run could not read. Threads may share it."""

    def __init__(self, path: Path, world: World, files: Mapping[str, Sequence[str]]) -> None:
        self.path = path
        self.world = world
        self.files = files
        self.known: dict[str, dict[str, str]] = {}  # id -> why, and the state of its files then
        self.said: set[str] = set()
        self.lock = threading.Lock()

    def note(self, name: str, why: str) -> None:
        """Name the fault once, and record it."""
        with self.lock:
            if why not in self.said:
                self.said.add(why)
                say(f"left out {why}")
            if name not in self.known:
                self.known[name] = {"why": why, "files": self._state(name)}
                self._write()

    def share(self) -> None:
        """Bring in what the other ranks have met. All ranks must call this together."""
        if self.world.size == 1:
            return
        with self.lock:
            for theirs in self.world.gather(self.known):
                self.known = theirs | self.known
            self._write()

    def touched(self) -> list[str]:
        """The ids whose files have changed in any way since they failed. Each change is reported once."""
        names = [name for name, fault in self.known.items() if fault["files"] != self._state(name)]
        for name in names:
            self.known[name]["files"] = self._state(name)
        self._write()
        return names

    def _state(self, name: str) -> str:
        """Unlike the time of modification, ctime also moves when a file's permissions are mended."""
        times = []
        for file in self.files.get(name, ()):
            with suppress(OSError):
                times.append(os.stat(file).st_ctime_ns)
        return digest(times)

    def _write(self) -> None:
        if self.world.rank == 0 and self.known:
            write_json(self.path, self.known)


class Run:
    """Only rank 0 touches the folder; on other ranks the writing methods do nothing."""

    def __init__(self, folder: Path, world: World, fingerprint: Fingerprint | None = None) -> None:
        self.folder = Path(folder)
        self.world = world
        self.fingerprint = fingerprint or Fingerprint("", {}, {})
        self.unreadable = UnreadableFiles(self.folder / "unreadable.json", world, self.fingerprint.files)
        self.finished = False
        self.record: dict[str, Any] = {}

    def write(self, name: str, text: str) -> None:
        if self.world.rank == 0:
            write_text(self.folder / name, text)

    def write_json(self, name: str, value: object) -> None:
        if self.world.rank == 0:
            write_json(self.folder / name, value)

    def write_csv(self, name: str, rows: Iterable[Sequence[str]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_text, row) for row in rows)
        self.write(name, text.getvalue())

    def save(self, name: str, state: dict[str, Any]) -> None:
        if self.world.rank == 0:
            write_whole(self.folder / name, lambda file: torch.save(state, file))

    def has(self, name: str) -> bool:
        return self.world.from_first((self.folder / name).exists)

    def load(self, name: str) -> dict[str, Any] | None:
        """What `save` wrote, on every rank; None if there is no such file."""
        return self.world.from_first(lambda: _read(self.folder / name))

    def finish(self) -> None:
        made_by = provenance(self.record.get("provenance", {}), [self.folder / "model.pt"])
        self.write_json("run.json", self.record | {"provenance": made_by, "finished": True})
        notice(f"the model is {self.folder / 'model.pt'}; open {self.folder / 'report.html'} to see how it does")

    def earlier_split(self, ids: Iterable[str]) -> dict[str, str] | None:
        """For a run that has no setup: its split, if it began to train in format 1."""
        return self.world.from_first(lambda: split_of_format_1(self.folder, ids)) if self.has("resume.pt") else None

    def _claim(self, defaults: dict[str, Any]) -> bool:
        """Refuse a folder that holds another run. True if this very run has finished."""
        old = earlier_record(self.folder)
        if not old:  # nothing has been trained here, so what is here binds nothing
            self.unreadable.path.unlink(missing_ok=True)
            self._open(new=True)
            return False

        # A setting that the folder lacks was at its default.
        self.record["format"] = old.get("format", 2)
        if self.record["format"] < RUN_FORMAT:
            defaults = defaults | BEFORE_THE_FLAG
        for part in ("fixed", "goal"):
            old[part] = {name: defaults.get(name) for name in self.record[part]} | old[part]

        can_resume = any(self.folder.glob("resume*.pt"))
        self.unreadable.known = read_json(self.unreadable.path)
        self._check_fixed(old["fixed"])
        self._check_epochs(old["goal"], bool(old.get("finished")))

        theirs = old.get("provenance")
        if not theirs or theirs["code"] != code_version()["code"]:
            other = code_in_words(theirs) if theirs else "an earlier version"
            notice(f"{self.folder} was written by other code, {other}; this is {code_in_words(code_version())}")

        # A new goal reopens a finished run, and so does a mended file, since the scores were made without it.
        mended = self.unreadable.touched() if can_resume else []
        if mended:
            notice(f"files that were unreadable have changed: {examples(mended)}")
        model = self.folder / "model.pt"
        if old.get("finished") and model.exists() and old["goal"] == self.record["goal"] and not mended:
            if _is_whole(model):
                return True
            if not can_resume:
                raise InputError(f"{model}: cut off or damaged; restore it, or train again in another --out")
            notice(f"{model} is cut off or damaged, and is made again from the run's last save")
        if not can_resume:
            raise InputError(f"{self.folder} holds a model but no resume.pt to go on from; use another --out")

        if old.get("finished") and _epochs(old["goal"]) == _epochs(self.record["goal"]):
            self._keep_training_flags(old["free"])
        self._open(new=False)
        return False

    def _open(self, new: bool) -> None:
        remove_partial_files(self.folder / name for name in RUN_FILES)
        self.write_json("run.json", self.record)  # first, as it shows the other files to be ours
        if new or not (self.folder / "fingerprint.json").exists():
            self.write("fingerprint.json", json.dumps(self.fingerprint.items()))

    def _check_fixed(self, before: dict[str, Any]) -> None:
        for key, now in self.record["fixed"].items():
            # A flag that has no effect cannot make this another run.
            then = before[key]
            if then == now or UNUSED in (then, now):
                continue
            if key == "kind":
                raise InputError(f"{self.folder} holds a run with the other model; use another --out")
            if then is None:
                raise InputError(f"{self.folder} holds a run without {as_flag(key)}; drop it, or use another --out")
            if key != "data":
                raise InputError(f"{self.folder} holds a run with {as_flag(key)} {then}, not {now}; use another --out")
            self._check_only_mended()
            self.record["fixed"]["data"] = before["data"]  # it goes with fingerprint.json, which is written once

    def _check_only_mended(self) -> None:
        """The data has changed. That is allowed where an unreadable item was removed or got new files."""
        refusal = f"{self.folder} holds a run with other data; use another --out"
        before = read_json(self.folder / "fingerprint.json")
        now = self.fingerprint.items()
        changed = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
        if not before or not changed:
            raise InputError(refusal)

        unreadable = self.unreadable.known.keys() & changed
        mended = {name for name in unreadable if name not in now or now[name]["labels"] == before[name]["labels"]}
        others = [name for name in changed if name not in mended]
        if others:
            raise InputError(f"{refusal}, or put back what has changed ({examples(others)})")

    def _check_epochs(self, old_goal: dict[str, Any], finished: bool) -> None:
        """Epochs cannot be taken back, and run.json must not record fewer than the weights have had."""
        for key, count in _epochs(old_goal).items():
            wanted = self.record["goal"][key]
            if wanted >= count:
                continue
            state = "is finished with"
            if not finished:
                if key == "scst_epochs" and wanted == 0:  # the first stage's weights are still there
                    continue
                saved = _read(self.folder / RESUME_FILES[key])
                count = saved["position"]["epoch"] + bool(saved["position"]["seen"]) if saved else 0
                state = "has already reached"
            if wanted < count:
                flag = f"{as_flag(key)} {count}"
                raise InputError(f"{self.folder} {state} {flag}; give at least that, or use another --out")

    def _keep_training_flags(self, trained_with: dict[str, Any]) -> None:
        """No training is left to do, so run.json goes on saying how the weights were trained."""
        free = self.record["free"]
        differing = [key for key in free if key in trained_with and free[key] != trained_with[key]]
        ignored = [key for key in differing if key not in NOT_FOR_TRAINING and free[key] != UNUSED]
        if ignored:
            notice(f"not used: {', '.join(as_flag(key) for key in ignored)}, because training is finished")
        for key in ignored:
            free[key] = trained_with[key]


def _read(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # what torch raises depends on where the bytes stop making sense
        raise InputError(f"{path}: cut off or damaged; restore it, or start again in another --out") from error


def _is_whole(path: Path) -> bool:
    """torch.save writes a zip archive, with a checksum for each part."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def earlier_record(folder: Path) -> dict[str, Any]:
    """The run.json of a folder in which something has been trained, or else {}."""
    if not (folder / "model.pt").exists() and not any(folder.glob("resume*.pt")):
        return {}
    try:
        old = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        return old | {part: dict(old[part]) for part in ("fixed", "goal", "free")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} holds a model but no readable run.json; use another --out") from error


def is_older_run(folder: Path) -> bool:
    """Whether training began here in format 1 or 2. Such a run goes on with its own texts and split."""
    record = earlier_record(folder)
    return bool(record) and record.get("format", 2) < RUN_FORMAT


def is_run_folder(folder: Path) -> bool:
    """Whether a run of any release has claimed it."""
    try:
        return json.loads((folder / "run.json").read_bytes()).keys() >= {"fixed", "goal", "free"}
    except (OSError, ValueError, AttributeError):
        return False


def refuse_users_files(folder: Path) -> None:
    """A run may begin among other files, but not where it would write over one."""
    in_the_way = [name for name in RUN_FILES if os.path.lexists(folder / name)]
    if in_the_way and not is_run_folder(folder):
        raise InputError(
            f"{folder} has no run.json of ours, and a run would replace its {', '.join(in_the_way)}; use another --out"
        )


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    """As they will be read back from JSON, with paths as strings."""
    return json.loads(json.dumps(settings, default=str))


def _epochs(goal: dict[str, Any]) -> dict[str, int]:
    return {key: count for key, count in goal.items() if key.endswith("epochs")}


@contextmanager
def open_run(
    folder: Path,
    settings: dict[str, dict[str, Any]],
    world: World,
    fingerprint: Fingerprint | None = None,
    defaults: dict[str, Any] | None = None,
) -> Iterator[Run]:
    """`settings` has three parts: `fixed` must match the folder's, a new `goal` reopens it, and `free` is noted.

    `defaults` are the flags' own, and stand for the settings of a folder that is older than a flag.
    """
    run = Run(folder, world, fingerprint)
    run.record = _as_stored(settings) | {"format": RUN_FORMAT}
    with ExitStack() as stack:
        if world.rank == 0:
            run.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(run.folder / ".lock", f"{folder} is in use by another run; use another --out"))
        run.finished = world.from_first(lambda: run._claim(_as_stored(defaults or {})))
        run.unreadable.known = world.from_first(lambda: run.unreadable.known)
        if run.finished:
            notice(f"{folder} is finished; raise --epochs to extend it, or use another --out")
        yield run


@dataclass(frozen=True)
class Texts:
    """What a model learns to write, where that is not the table's text."""

    changed: dict[str, str] = field(default_factory=dict)  # by id, where it differs. A photo's has a caption a line
    kind: str = CAPTIONS  # CAPTIONS, FINDINGS or REPORTS

    def applied(self, rows: Sequence[Row]) -> list[Row]:
        return [replace(row, text=self.changed.get(row.id, row.text)) for row in rows]


class Label(NamedTuple):
    """What the scorer of nets/whole_decoder.py is to find in a slide."""

    diagnosis: int  # -1 if it is unknown
    terms: list[bool]


@dataclass(frozen=True)
class Setup:
    """setup.pt: what a run decides once, before its first step, and never works out again.

    Weights mean something only beside the vocabulary, subtypes and split that they were trained with. Built afresh
    from files that have changed, those could number the words another way.
    """

    checkpoint: Checkpoint  # the model, with its vocabulary, subtypes, prototypes and preprocessing
    split: dict[str, str]  # id -> part, for the slides or photos that could be read when the run began
    tissue: dict[str, Tensor] = field(default_factory=dict)  # id -> x and y of a slide file's patches
    labels: dict[str, Label] = field(default_factory=dict)  # id -> what the whole-slide scorer is to find
    resumed: bool = False
    texts: Texts = field(default_factory=Texts)  # what SGMT learns to write
    new_words: int = 0  # how many --init has just added to PTSN's vocabulary; not saved, as resume.pt has them fitted
    folds: dict[str, int] = field(default_factory=dict)  # id -> the classifier's fold that holds it out


def save_setup(run: Run, setup: Setup) -> None:
    state = {name: getattr(setup.checkpoint, name) for name in ("kind", *IN_SETUP)} | {
        "config": vars(setup.checkpoint.model.config),
        "split": setup.split,
        "tissue": setup.tissue,
        "labels": {name: label._asdict() for name, label in setup.labels.items()},
        "texts": vars(setup.texts),
        "folds": setup.folds,
    }
    run.unreadable.share()
    run.write_csv("split.csv", [("id", "split"), *setup.split.items()])
    run.save("setup.pt", state)


def load_setup(run: Run) -> Setup | None:
    """The setup of a run that has begun to train. Its weights, prototypes included, are those in resume.pt."""
    resume = run.load("resume.pt") if run.has("setup.pt") else None
    saved = run.load("setup.pt") if resume else None
    if resume is None or saved is None:
        return None

    model = build_model(saved["kind"], saved["config"])
    load_state(model, resume["model"], run.folder / "resume.pt")
    if names_an_encoder(model):
        model.load_encoder()
    # `decoding` and `about` follow the flags of each call.
    checkpoint = Checkpoint(model, decoding={}, about={}, **{name: saved[name] for name in IN_SETUP if name in saved})

    left_out = [name for name in run.fingerprint.files if name not in saved["split"]]
    if left_out:
        notice(f"left out when this run began, and only a run in another --out can take them in: {examples(left_out)}")

    # A slide file that was unreadable may have been replaced, and its tissue with it.
    tissue = {name: places for name, places in saved["tissue"].items() if name not in run.unreadable.known}
    labels = {name: Label(**label) for name, label in saved.get("labels", {}).items()}
    texts = Texts(**saved.get("texts", {}))
    return Setup(checkpoint, saved["split"], tissue, labels, resumed=True, texts=texts, folds=saved.get("folds", {}))


def fold_folders(out: Path, folds: int | None) -> list[Path]:
    """The run folders of a command. One run and a cross-validation cannot share `out`, as both write a report there."""
    if not folds and earlier_record(out / "fold-1"):
        raise InputError(f"{out} holds a cross-validation; give its --folds, or use another --out")
    if not folds:
        refuse_users_files(out)
        return [out]
    if earlier_record(out):
        raise InputError(f"{out} holds a run without --folds; use another --out")

    folders = [out / f"fold-{number}" for number in range(1, folds + 1)]
    for folder in folders:
        refuse_users_files(folder)
    if not any(is_run_folder(folder) for folder in folders):  # the pooled files have no run.json beside them
        refuse_users_files(out)
    return folders
