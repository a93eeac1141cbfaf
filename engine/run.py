"""A run folder: one writer at a time, one data set and model for life, and every file written whole."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from .console import notice, spreadsheet_text
from .devices import World
from .files import locked, write_text, write_whole


class Run:
    """Only rank 0 touches the folder; on other ranks the writing methods do nothing."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.world = folder, world
        self.finished = False
        self.record: dict[str, Any] = {}

    def write(self, name: str, text: str) -> None:
        if self.world.rank == 0:
            write_text(self.folder / name, text)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, json.dumps(value, indent=1, ensure_ascii=False) + "\n")

    def write_csv(self, name: str, rows: Iterable[Sequence[str]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_text, row) for row in rows)
        self.write(name, text.getvalue())

    def save(self, name: str, state: dict[str, Any]) -> None:
        if self.world.rank == 0:
            write_whole(self.folder / name, lambda file: torch.save(state, file))

    def load(self, name: str) -> dict[str, Any] | None:
        def read() -> dict[str, Any] | None:
            path = self.folder / name
            try:
                return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
            except Exception as error:  # what torch raises depends on where the bytes stop making sense
                raise ValueError(f"{path}: cut off or damaged; restore it, or start again in another --out") from error

        return self.world.from_first(read)

    def finish(self) -> None:
        self.write_json("run.json", self.record | {"finished": True})
        notice(f"the model is {self.folder / 'model.pt'}; open {self.folder / 'report.html'} to see how it does")

    def _claim(self) -> bool:
        """Refuse a folder that holds another run. True if this very run has finished."""
        path, old = self.folder / "run.json", {}
        if any(self.folder.glob("resume*.pt")) or (self.folder / "model.pt").exists():
            try:
                old = json.loads(path.read_text(encoding="utf-8"))
                before, now = old["fixed"], self.record["fixed"]
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{self.folder} holds a model but no readable run.json; use another --out") from error
            for key in now:
                if key in before and before[key] != now[key]:
                    flag = f"--{key.replace('_', '-')} {before[key]}, not {now[key]}"
                    what = {"kind": "the other model", "data": "other data"}.get(key, flag)
                    raise ValueError(f"{self.folder} holds a run with {what}; use another --out")
        for key, count in old["goal"].items() if old.get("finished") else ():
            if key.endswith("epochs") and self.record["goal"][key] < count:
                flag = f"--{key.replace('_', '-')} {count}"
                raise ValueError(f"{self.folder} is finished with {flag}; give at least that, or use another --out")
        if old.get("finished") and old["goal"] == self.record["goal"] and (self.folder / "model.pt").exists():
            return True
        if (self.folder / "model.pt").exists() and not any(self.folder.glob("resume*.pt")):
            raise ValueError(f"{self.folder} holds a model but no resume.pt to go on from; use another --out")
        for partial in self.folder.glob(".*.partial"):
            partial.unlink()
        self.write_json("run.json", self.record)
        return False


@contextmanager
def open_run(folder: Path, settings: dict[str, dict[str, Any]], world: World) -> Iterator[Run]:
    """`settings` has three parts: `fixed` must match the folder's, a new `goal` reopens it, and `free` is noted."""
    run = Run(folder, world)
    run.record = json.loads(json.dumps(settings, default=str))
    with ExitStack() as stack:
        if world.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / ".lock", f"{folder} is in use by another run; use another --out"))
        run.finished = world.from_first(run._claim)
        if run.finished:
            notice(f"{folder} is finished; raise --epochs to extend it, or use another --out")
        yield run
