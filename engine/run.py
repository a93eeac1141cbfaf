"""A run folder: one writer at a time, one data set and model for life, and every file written whole."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from plaincap.data.cells import examples

from .console import notice, spreadsheet_text
from .devices import World
from .files import locked, read_json, write_text, write_whole
from .fingerprint import Faults, Fingerprint
from .flags import UNUSED, as_flag

Settings = dict[str, dict[str, Any]]  # run.json's three parts, each from a flag's name to its value
RUN_FORMAT = 3  # a run.json without a format is of 1 or 2
# All that a run writes into its folder, besides hidden files.
RUN_FILES = (
    "run.json", "fingerprint.json", "unreadable.json", "setup.pt", "split.csv", "findings.csv", "prototypes.txt",
    "resume.pt", "resume-scst.pt", "log.jsonl", "model.pt", "model-xe.pt",
    "predictions.json", "scores.json", "tested.json", "report.html",
)  # fmt: skip
NOT_FOR_TRAINING = ("data", "files", "images", "cache")  # the free settings that scoring a finished run also uses
# What a fixed flag was in the folders that are older than it. Any other was None.
BEFORE_THE_FLAG = {"every_patch": False, "text": "full", "views": 1}


class Run:
    """Only rank 0 touches the folder; on other ranks the writing methods do nothing."""

    def __init__(self, folder: Path, world: World, fingerprint: Fingerprint | None = None) -> None:
        self.folder = Path(folder)
        self.world = world
        self.fingerprint = fingerprint or Fingerprint("", {}, {})
        self.faults = Faults(self.folder / "unreadable.json", world, self.fingerprint.files)
        self.finished = False
        self.record: dict[str, Any] = {}

    def write(self, name: str, text: str) -> None:
        if self.world.rank == 0:
            write_text(self.folder / name, text)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, json.dumps(value, indent=1, ensure_ascii=False) + "\n")

    def write_csv(self, name: str, rows: Iterable[Sequence[str]]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for row in rows:
            writer.writerow([spreadsheet_text(cell) for cell in row])
        self.write(name, text.getvalue())

    def save(self, name: str, state: dict[str, Any]) -> None:
        if self.world.rank == 0:
            write_whole(self.folder / name, lambda file: torch.save(state, file))

    def has(self, name: str) -> bool:
        return self.world.from_first((self.folder / name).exists)

    def load(self, name: str) -> dict[str, Any] | None:
        """What `save` wrote, on every rank; None if there is no such file."""
        path = self.folder / name

        def read() -> dict[str, Any] | None:
            if not path.exists():
                return None
            try:
                return torch.load(path, map_location="cpu", weights_only=True)
            except Exception as error:  # what torch raises depends on where the bytes stop making sense
                raise ValueError(f"{path}: cut off or damaged; restore it, or start again in another --out") from error

        return self.world.from_first(read)

    def finish(self) -> None:
        self.write_json("run.json", self.record | {"finished": True})
        notice(f"the model is {self.folder / 'model.pt'}; open {self.folder / 'report.html'} to see how it does")

    def _claim(self) -> bool:
        """Refuse a folder that holds another run. True if this very run has finished."""
        old = earlier_record(self.folder)
        if not old:  # nothing has been trained here, so what is here binds nothing
            self.faults.path.unlink(missing_ok=True)
            self._open(new=True)
            return False

        self.record["format"] = old.get("format", 2)
        has_model = (self.folder / "model.pt").exists()
        can_resume = any(self.folder.glob("resume*.pt"))
        self.faults.known = read_json(self.faults.path)
        self._check_fixed(old["fixed"])
        if old.get("finished"):
            self._check_epochs(old["goal"])

        # A new goal reopens a finished run, and so does a mended file, since the scores were made without it.
        mended = self.faults.touched() if can_resume else []
        if mended:
            notice(f"files that were unreadable have changed: {examples(mended)}")
        if old.get("finished") and has_model and old["goal"] == self.record["goal"] and not mended:
            return True
        if not can_resume:
            raise ValueError(f"{self.folder} holds a model but no resume.pt to go on from; use another --out")

        if old.get("finished") and _epochs(old["goal"]) == _epochs(self.record["goal"]):
            self._keep_training_flags(old["free"])
        self._open(new=False)
        return False

    def _open(self, new: bool) -> None:
        for partial in self.folder.glob(".*.partial"):  # left by a kill
            if partial.name[1:].rsplit(".", 2)[0] in RUN_FILES:
                partial.unlink()
        self.write_json("run.json", self.record)  # first, as it shows the other files to be ours
        if new or not (self.folder / "fingerprint.json").exists():
            self.write("fingerprint.json", json.dumps(self.fingerprint.items()))

    def _check_fixed(self, before: dict[str, Any]) -> None:
        for key, now in self.record["fixed"].items():
            # A flag that has no effect cannot make this another run.
            then = before.get(key, BEFORE_THE_FLAG.get(key))
            if then == now or UNUSED in (then, now):
                continue
            if key == "kind":
                raise ValueError(f"{self.folder} holds a run with the other model; use another --out")
            if then is None:
                raise ValueError(f"{self.folder} holds a run without {as_flag(key)}; drop it, or use another --out")
            if key != "data":
                raise ValueError(f"{self.folder} holds a run with {as_flag(key)} {then}, not {now}; use another --out")
            self._check_only_mended()
            self.record["fixed"]["data"] = before["data"]  # it goes with fingerprint.json, which is written once

    def _check_only_mended(self) -> None:
        """The data has changed. That is allowed where an unreadable item was removed or got new files."""
        refusal = f"{self.folder} holds a run with other data; use another --out"
        before = read_json(self.folder / "fingerprint.json")
        now = self.fingerprint.items()
        changed = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
        if not before or not changed:
            raise ValueError(refusal)

        def is_mended(name: str) -> bool:
            if name not in self.faults.known:
                return False
            return name not in now or now[name]["labels"] == before[name]["labels"]

        others = [name for name in changed if not is_mended(name)]
        if others:
            raise ValueError(f"{refusal}, or put back what has changed ({examples(others)})")

    def _check_epochs(self, finished_goal: dict[str, Any]) -> None:
        for key, count in _epochs(finished_goal).items():
            if self.record["goal"][key] < count:
                flag = f"{as_flag(key)} {count}"
                raise ValueError(f"{self.folder} is finished with {flag}; give at least that, or use another --out")

    def _keep_training_flags(self, trained_with: dict[str, Any]) -> None:
        """No training is left to do, so run.json goes on saying how the weights were trained."""
        free = self.record["free"]
        differing = [key for key in free if key in trained_with and free[key] != trained_with[key]]
        ignored = [key for key in differing if key not in NOT_FOR_TRAINING and free[key] != UNUSED]
        if ignored:
            notice(f"not used: {', '.join(as_flag(key) for key in ignored)}, because training is finished")
        for key in ignored:
            free[key] = trained_with[key]


def earlier_record(folder: Path) -> dict[str, Any]:
    """The run.json of a folder in which something has been trained, or else {}."""
    if not (folder / "model.pt").exists() and not any(folder.glob("resume*.pt")):
        return {}
    try:
        old = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        return old | {part: dict(old[part]) for part in ("fixed", "goal", "free")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder} holds a model but no readable run.json; use another --out") from error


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
        raise ValueError(
            f"{folder} has no run.json of ours, and a run would replace its {', '.join(in_the_way)}; use another --out"
        )


def _epochs(goal: dict[str, Any]) -> dict[str, int]:
    return {key: count for key, count in goal.items() if key.endswith("epochs")}


@contextmanager
def open_run(folder: Path, settings: Settings, world: World, fingerprint: Fingerprint | None = None) -> Iterator[Run]:
    """`settings` has three parts: `fixed` must match the folder's, a new `goal` reopens it, and `free` is noted."""
    run = Run(folder, world, fingerprint)
    run.record = json.loads(json.dumps(settings, default=str))  # as it will be read back, with paths as strings
    run.record["format"] = RUN_FORMAT
    with ExitStack() as stack:
        if world.rank == 0:
            run.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(run.folder / ".lock", f"{folder} is in use by another run; use another --out"))
        run.finished = world.from_first(run._claim)
        run.faults.known = world.from_first(lambda: run.faults.known)
        if run.finished:
            notice(f"{folder} is finished; raise --epochs to extend it, or use another --out")
        yield run
