"""Command lines with one-line errors, and presets: named defaults that any flag overrides."""

import argparse
import math
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from plaincap.data.tables import cells

from .console import COLUMNS, notice, printable
from .infer.results import provenance

PRESETS = ("paper", "fast", "demo")
UNUSED = "unused"  # what run.json records for a flag that cannot take effect


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """A parser for argparse that takes an int or a float within limits."""
    noun = "whole number" if kind is int else "number"
    limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"

    def parse(text: str) -> Any:
        try:
            value = kind(text)
            if low <= value <= high and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {limits}")

    return parse


COUNT = number(int, 1)
WHOLE = number(int, 0)
REAL = number(float, 0)
SHARE = number(float, 0, 0.99)
SEED = number(int, 0, 2**32 - 1)
MPP = number(float, 0.01, 100)
# By parser, or by flag
METAVARS = {
    COUNT: "N",
    WHOLE: "N",
    SEED: "N",
    Path: "PATH",
    str: "SOURCE",
    "--group": "COLUMN",
    "--fields": "A,B",
    "--given": "A,B",
    "--columns": "id=NAME,text=NAME",
    "--folds": "K",
    "--patch-size": "N",
    "--views": "N",
    "--prototypes": "N-N-N",
    "--repeat": "N,N",
}


def column_names(text: str) -> list[str]:
    """A parser for argparse."""
    names = [name.strip() for name in text.split(",")]
    if not all(any(character.isalnum() for character in name) for name in names) or "=" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of the table's columns, such as grade,er")
    return list(dict.fromkeys(names))


COLUMNS_HELP = (
    "the table's own names for id, text, subtype, patient, case or split; a number, from 1, if it has no header"
)


def chosen_columns(given: str | Mapping[str, object], predictions: bool = False) -> dict[str, str]:
    """A parser for --columns. With `predictions`, it takes the keys for those too."""
    keys = [*cells.COLUMNS, *(cells.PREDICTED + key for key in ("id", "text", "subtype") if predictions)]
    if isinstance(given, str):
        pairs = [pair.split("=", 1) for pair in re.split(r",(?=\s*\w+\s*=)", given)]  # a name may have a comma
    else:
        pairs = [[key, "" if name is None else str(name)] for key, name in given.items()]

    columns: dict[str, str] = {}
    for key, *name in pairs:
        key = key.strip().lower()
        if not name or key not in keys or key in columns:
            raise argparse.ArgumentTypeError(f"write it as id=NAME,text=NAME, with any of {', '.join(keys)} once each")
        columns[key] = name[0].strip()
        if columns[key].isdecimal() and int(columns[key]) == 0:
            raise argparse.ArgumentTypeError(f"{key}=0 is no column, as they are counted from 1")
    return columns


def changed(args: argparse.Namespace, **values: Any) -> argparse.Namespace:
    """A copy with these values."""
    return argparse.Namespace(**vars(args) | values)


def split_seed(args: argparse.Namespace) -> int:
    """--split-seed, or else --seed."""
    return args.seed if args.split_seed is None else args.split_seed


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}; see --help\n")

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (auto)")
        self.add_argument(
            "--precision",
            default="auto",
            choices=("auto", "fp32", "bf16", "fp16"),
            help="auto is bf16 or fp16 on a GPU; on a CPU it is fp32, with a foundation encoder in bf16 if native",
        )


class Flag(NamedTuple):
    part: str  # of the run's settings: a key of TrainingParser.TITLES
    defaults: tuple[Any, ...]  # one for each preset


class TrainingParser(Parser):
    """The flags that both trainers have. Each belongs to one part of the run's settings; see run_folder.open_run."""

    # --help lists these first, beside --data, whatever their part.
    EVERYDAY = ("--files", "--images", "--weights", "--init", "--group", "--folds", "--epochs", "--batch", "--seed")
    TITLES = {
        "fixed": "the model and its data (a run folder keeps these for life)",
        "goal": "length and decoding (new values reopen a finished run)",
        "free": "optimisation and resources (these may change when a run resumes)",
    }

    def __init__(self, kind: str, description: str | None, data_help: str, presets: Sequence[str] = PRESETS) -> None:
        super().__init__(f"{description}\nDefaults in brackets are for the presets: [{' | '.join(presets)}].")
        self.presets = presets
        self.kind = kind
        self.usage = f"%(prog)s [--data DIR] [--out DIR] [--preset {'|'.join(presets)}] [flags]"
        self.flags: dict[str, Flag] = {}
        self.given: set[str] = set()  # the flags that the user typed
        self.unused: set[str] = set()
        self.preset_is_open = False  # there is --data but no --preset, so an --init file may choose one
        self.typed = ""  # the command line, without the script's name

        self.add_argument("--data", dest="sets", action="append", type=Path, metavar="DIR", help=data_help)
        self.add_argument("--out", type=Path, metavar="DIR", help=f"run folder (runs/{kind}, or runs/{kind}-demo)")
        self.add_argument(
            "--preset",
            choices=presets,
            help="a set of defaults (paper with --data, demo without, or what suits --init)",
        )
        self.add_device()
        self.groups = {part: self.add_argument_group(title) for part, title in self.TITLES.items()}
        self.flag("fixed", "--seed", SEED, 0, "seeds the split, the weights and every random draw")
        self.flag("fixed", "--split-seed", SEED, None, "seeds the split alone, where the data gives none [--seed]")
        self.flag("fixed", "--columns", chosen_columns, None, COLUMNS_HELP)
        self.flag("fixed", "--init", Path, None, "start from this model.pt, adding any words or subtypes that it lacks")
        self.flag("free", "--accumulate", COUNT, 1, "batches whose gradients are summed into one update")
        self.flag("free", "--clip", REAL, 1.0, "largest gradient norm; 0 for no limit")
        self.flag("free", "--save-every", REAL, 600, "seconds between saves inside an epoch")
        self.flag("free", "--cache", Path, Path("runs/cache"), "folder for a frozen backbone's features")
        self.flag("free", "--compile", bool, False, "torch.compile the backbone, for long GPU runs")

    def flag(self, part: str, name: str, kind: Any, defaults: Any, text: str) -> None:
        """`kind` is a parser, bool, or a tuple of choices. `defaults` is one value, or a tuple with one a preset."""
        if isinstance(defaults, tuple):
            by_preset = defaults
            text += f" [{' | '.join(str(value) for value in defaults)}]"
        else:
            by_preset = (defaults,) * len(self.presets)
            text += "" if defaults is None else f" [{defaults}]"

        # argparse is given no default, so that parse() can tell what the user typed.
        group = self if name in self.EVERYDAY else self.groups[part]
        if kind is bool:
            action = group.add_argument(name, help=text, action=argparse.BooleanOptionalAction)
        elif isinstance(kind, tuple):
            action = group.add_argument(name, help=text, choices=kind)
        else:
            action = group.add_argument(name, help=text, type=kind, metavar=METAVARS.get(name, METAVARS.get(kind, "X")))
        self.flags[action.dest] = Flag(part, by_preset)

    def parse(self, argv: list[str] | None) -> argparse.Namespace:
        args = self.parse_args(argv)
        args.sets = args.sets or []
        args.data = args.sets[0] if args.sets else None
        if len(args.sets) > 1 and self.kind == "sgmt":
            self.error("slides have one --data; join the tables into one, with a site column")
        self.preset_is_open = args.preset is None and args.data is not None
        if args.preset is None:
            args.preset = "paper" if args.data else "demo"
        if args.data is None and args.preset != "demo":
            self.error(f"--preset {args.preset} needs --data")
        args.demo = args.preset == "demo"
        if args.out is None:
            args.out = Path("runs", f"{self.kind}-demo" if args.demo else self.kind)

        # The preset fills in the rest.
        self.given = {name for name in self.flags if getattr(args, name) is not None}
        self.unused = set()
        self.typed = shlex.join(sys.argv[1:] if argv is None else argv)
        args = changed(self.with_preset(args, args.preset), initial=None)  # see fine_tune.follow_init
        if args.width % (2 * args.heads) and not args.init:
            self.error(f"--width {args.width} must be a multiple of twice --heads {args.heads}")
        return args

    def defaults(self, preset: str) -> dict[str, Any]:
        return {name: flag.defaults[self.presets.index(preset)] for name, flag in self.flags.items()}

    def with_preset(self, args: argparse.Namespace, preset: str) -> argparse.Namespace:
        """Each flag that was not typed has its default in this preset."""
        untyped = {name: value for name, value in self.defaults(preset).items() if name not in self.given}
        return changed(args, preset=preset, **untyped)

    def announce(self, args: argparse.Namespace) -> None:
        """How a run begins, so that its log tells what was run."""
        text = f"preset {args.preset}, with {self.typed or 'no flags'}"
        for line in textwrap.wrap(
            text, COLUMNS, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        ):
            notice(line)

    def suit(
        self, args: argparse.Namespace, earlier: dict[str, Any], defaults: dict[str, Any], why: str
    ) -> argparse.Namespace:
        """With defaults that depend on the data or the GPUs, for flags that were not typed. It says which, and `why`.

        `earlier` is the run.json of a run that has begun, which keeps the values that it had.
        """
        values = {name: value for name, value in defaults.items() if name not in self.given}
        if earlier:
            recorded = {name: earlier[self.flags[name].part].get(name, UNUSED) for name in values}
            return changed(args, **{name: value for name, value in recorded.items() if value != UNUSED})

        changes = [f"{as_flag(name)} {value:g}" for name, value in values.items() if value != getattr(args, name)]
        if changes:
            notice(f"{why}: {' '.join(changes)}")
        return changed(args, **values)

    def set_aside(self, names: Sequence[str], why: str) -> None:
        """These flags cannot take effect in this run. Name those that were typed, and record the value of none."""
        typed = [as_flag(name) for name in names if name in self.given - self.unused]
        if typed:
            notice(f"not used: {', '.join(typed)}, because {why}")
        self.unused.update(names)

    def settings(self, args: argparse.Namespace, data_digest: str) -> dict[str, dict[str, Any]]:
        """What run.json records."""
        parts: dict[str, dict[str, Any]] = {"fixed": {"kind": self.kind}, "goal": {}, "free": {"data": args.data}}
        for name, flag in self.flags.items():
            parts[flag.part][name] = UNUSED if name in self.unused else getattr(args, name)
        parts["fixed"]["data"] = data_digest
        if len(args.sets) > 1:
            parts["free"]["data"] = [str(path) for path in args.sets]
        parts["provenance"] = provenance(vars(args))
        if args.initial:
            parts["init"] = args.initial
        return parts
