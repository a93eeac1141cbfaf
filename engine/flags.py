"""Command lines with one-line errors, and presets: named defaults that any flag overrides."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .console import printable

PRESETS = ("paper", "fast", "demo")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= kind(text) <= high and math.isfinite(kind(text)):
                return kind(text)
        except (ValueError, OverflowError):
            pass
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {limits}")

    return parse


COUNT, WHOLE, REAL, SHARE = number(int, 1), number(int, 0), number(float, 0), number(float, 0, 0.99)
SEED, MPP = number(int, 0, 2**32 - 1), number(float, 0.01, 100)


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
            help="auto is bf16 on a GPU that has it natively, fp16 on another GPU, and fp32 elsewhere",
        )


class TrainingParser(Parser):
    """Each flag belongs to one part of the run's settings; see run.open_run."""

    TITLES = {
        "fixed": "the model and its data (a run folder keeps these for life)",
        "goal": "length and decoding (new values reopen a finished run)",
        "free": "optimisation and resources (these may change when a run resumes)",
    }

    def __init__(self, kind: str, description: str | None, data_help: str) -> None:
        super().__init__(f"{description}\nDefaults in brackets are for the presets: [paper | fast | demo].")
        self.kind, self.usage = kind, "%(prog)s [--data DIR] [--out DIR] [--preset paper|fast|demo] [flags]"
        self.flags: dict[str, tuple[str, tuple[Any, ...]]] = {}
        self.add_argument("--data", type=Path, metavar="DIR", help=data_help)
        self.add_argument("--out", type=Path, metavar="DIR", help=f"run folder (runs/{kind}, or runs/{kind}-demo)")
        self.add_argument("--preset", choices=PRESETS, help="paper with --data, demo without")
        self.add_device()
        self.groups = {part: self.add_argument_group(title) for part, title in self.TITLES.items()}
        self.flag("fixed", "--seed", SEED, 0, "seeds the split, the weights and every draw")
        self.flag("free", "--accumulate", COUNT, 1, "batches to an update")
        self.flag("free", "--clip", REAL, 1.0, "largest gradient norm; 0 for no limit")
        self.flag("free", "--save-every", REAL, 600, "seconds between saves inside an epoch")
        self.flag("free", "--cache", Path, Path("runs/cache"), "folder for a frozen backbone's features")
        self.flag("free", "--compile", bool, False, "torch.compile the backbone, for long GPU runs")

    def flag(self, part: str, name: str, kind: Any, defaults: Any, text: str) -> None:
        """kind is a parser, bool, or a tuple of choices; defaults is one value, or a tuple with one a preset."""
        values = defaults if isinstance(defaults, tuple) else (defaults,)
        options: dict[str, Any] = {
            "type": kind,
            "metavar": {COUNT: "N", WHOLE: "N", SEED: "N", Path: "PATH", str: "SOURCE"}.get(kind, "X"),
        }
        if kind is bool or isinstance(kind, tuple):
            options = {"action": argparse.BooleanOptionalAction} if kind is bool else {"choices": kind}
        shown = "" if defaults is None else f" [{' | '.join(map(str, values))}]"
        action = self.groups[part].add_argument(name, help=text + shown, **options)
        self.flags[action.dest] = part, values * (len(PRESETS) // len(values))

    def parse(self, argv: list[str] | None) -> argparse.Namespace:
        args = self.parse_args(argv)
        args.preset = args.preset or ("paper" if args.data else "demo")
        args.demo = args.data is None or args.preset == "demo"
        if args.data is None and args.preset != "demo":
            self.error(f"--preset {args.preset} needs --data")
        args.out = args.out or Path("runs") / (self.kind + "-demo" * args.demo)
        for name, (_, values) in self.flags.items():
            if getattr(args, name) is None:
                setattr(args, name, values[PRESETS.index(args.preset)])
        if args.width % (2 * args.heads):
            self.error(f"--width {args.width} must be a multiple of twice --heads {args.heads}")
        return args

    def settings(self, args: argparse.Namespace, data_digest: str) -> dict[str, dict[str, Any]]:
        parts: dict[str, dict[str, Any]] = {"fixed": {"kind": self.kind}, "goal": {}, "free": {"data": args.data}}
        for name, (part, _) in self.flags.items():
            parts[part][name] = getattr(args, name)
        parts["fixed"]["data"] = data_digest
        return parts
