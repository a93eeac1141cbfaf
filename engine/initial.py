"""--init: a run that starts from another run's model.pt.

`follow_init` makes the flags agree with the file before the run opens, and `adapted` gives a new run its model.
run.json keeps what the file said, so a run that has begun no longer needs it.
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from plaincap.data.cells import examples
from plaincap.data.vocab import Vocab, pieces
from plaincap.nets.adapt import grow
from plaincap.nets.checkpoint import Checkpoint, load_checkpoint, names_an_encoder, read_checkpoint
from plaincap.nets.classifier import SlideClassifier
from plaincap.nets.sgmt import SGMT
from plaincap.nets.whole import WholeSGMT

from .console import notice
from .devices import World
from .files import file_digest
from .flags import TrainingParser
from .run import Run, earlier_record
from .starter import checkpoint_file

SHAPE = ("backbone", "width", "heads", "hidden", "layers")
# Fields of a config on which no weight depends. Each has a flag of the same name.
SETTINGS = {"ptsn": ("frozen", "dropout", "drop_path"), "sgmt": ("freeze", "dropout", "feature_dropout")}
MAY_DIFFER = {
    *SETTINGS["ptsn"],
    *SETTINGS["sgmt"],
    "views",
    "weights",
    "fields",
    "given",
}  # from the file, if they are typed
FOR_NEW_MODELS = ("weights", "word_vectors", "clustering", "concepts")
WHY_UNUSED = "--init gives the architecture and the weights"


@dataclass(frozen=True)
class Initial:
    """The `init` part of run.json."""

    file: str
    sha256: str
    preset: str  # that the run's other flags took their defaults from
    flags: dict[str, Any]  # those that would build the file's model


def follow_init(parser: TrainingParser, args: argparse.Namespace, world: World) -> None:
    """Set the flags in `args` that the --init file decides, and name any typed ones that it overrules."""
    if args.init is None:
        return
    args.init = checkpoint_file(args.init)

    # A run that has begun goes by its own record of the file. One with the other model is for open_run to refuse.
    earlier = world.from_first(lambda: earlier_record(args.out))
    if earlier and earlier["fixed"].get("kind") != parser.kind:
        return
    if "init" in earlier:
        initial = Initial(**earlier["init"])
        _check_same_file(args, initial)
        args.init = Path(initial.file)  # it may have moved
    elif earlier and earlier["fixed"].get("init"):
        _follow_as_format_1(parser, args)
        return
    else:
        initial = _read_initial(parser, args)
    parser.initial = asdict(initial)

    if parser.preset_is_open:
        notice(f"the defaults are those of --preset {initial.preset}, to suit {args.init}")
        parser.use_preset(args, initial.preset)
    _refuse_impossible(parser, args, initial.flags)

    # A typed flag wins where no weight depends on it. The file decides the rest.
    unused = [name for name in FOR_NEW_MODELS if name in parser.flags and name not in initial.flags]
    for name, value in initial.flags.items():
        differs = name in parser.given and getattr(args, name) != value
        if differs and name in MAY_DIFFER:
            continue
        if differs:
            unused.append(name)
        setattr(args, name, value)
    parser.set_aside(unused, WHY_UNUSED)


def check_features(path: Path, features: int) -> None:
    """Refuse slides that the SGMT model in `path` cannot read. `features` is their width, or 0 for pixels."""
    wanted = read_checkpoint(path)["config"]["features"]
    if features == wanted:
        return
    takes = f"features {wanted} wide" if wanted else "pixels"
    given = f"features {features} wide" if features else "pixels"
    raise ValueError(f"{path} takes {takes}, but these slides are {given}; give it what it takes, or drop --init")


def adapted(
    args: argparse.Namespace,
    run: Run,
    captions: Sequence[str],
    subtypes: Iterable[str] = (),
    min_count: int = 1,
    window: int = 0,
) -> Checkpoint:
    """The --init file's checkpoint, grown to hold the training captions and their subtypes.

    An SGMT decoder that has no window gets this `window`. The feature scale, prototypes and rule stay the file's.
    """
    start = load_checkpoint(args.init, weights=args.weights)
    if "init" not in run.record:  # a format 1 run has trained the model as it was
        return start

    vocab = Vocab(**start.vocabulary)
    tokenised = [pieces(caption, vocab.written) for caption in captions]
    new_words = _new_words(vocab, tokenised, min_count) if captions else []
    added_subtypes = new_subtypes(start.subtypes, subtypes)

    # What may change without a weight changing.
    model = start.model
    settings = {name: getattr(args, name) for name in SETTINGS[start.kind]}
    longest = max((len(tokens) for tokens in tokenised), default=0)
    assert not isinstance(model, SlideClassifier)
    settings["length"] = max(model.config.length, longest + 1)  # with the end token
    if isinstance(model, SGMT):
        settings["window"] = model.config.window or window
    if isinstance(model, WholeSGMT) and captions:  # a model of version 0.2 that trains on is no longer corrected
        settings["own_words"] = False
    if names_an_encoder(model) and model.config.encoder:
        settings["encoder"] = model.config.encoder | {"source": from_anywhere(args.weights)}

    preprocessing = dict(start.preprocessing)
    if isinstance(model, SGMT) and not model.config.features:
        preprocessing["views"] = args.views

    assert not isinstance(model, SlideClassifier)
    torch.manual_seed(args.seed)
    return replace(
        start,
        model=grow(model, len(new_words), len(added_subtypes), **settings),
        vocabulary=Vocab(vocab.words + new_words, vocab.written).to_dict(),
        preprocessing=preprocessing,
        subtypes=start.subtypes + added_subtypes,
        doubt=None,  # it was calibrated for other weights and other slides
        details=None if captions else start.details,
    )


def from_anywhere(source: str) -> str:
    """--weights may be a local copy of the model's encoder, which must then be found from any folder."""
    local = Path(source).expanduser()
    return os.path.abspath(local) if local.exists() else source


def _new_words(vocab: Vocab, captions: Sequence[Sequence[str]], min_count: int) -> list[str]:
    """Those that the vocabulary lacks and that are common enough, commonest first."""
    counts: Counter[str] = Counter()
    for tokens in captions:
        counts.update(tokens)
    lacking = [word for word in counts if word not in vocab.ids]
    added = [word for word in lacking if counts[word] >= min_count]
    added.sort(key=lambda word: (-counts[word], word))

    text = f"words added to the model's {len(vocab):,}: {len(added):,}"
    if added:
        text += f" ({examples([word.strip() for word in added])})"
    unknown = sum(counts[word] for word in lacking if counts[word] < min_count)
    if unknown:
        text += f"; {unknown / counts.total():.1%} of the tokens stay unknown, under --min-count {min_count}"
    notice(text)
    return added


def new_subtypes(known: list[str], subtypes: Iterable[str]) -> list[str]:
    added = sorted(set(subtypes) - set(known))
    if not added:
        return []
    if not known:
        notice("the model was trained without subtypes, so it learns the table's captions but not its subtypes")
        return []
    notice(f"subtypes added to the model's {len(known)}: {len(added)} ({examples(added)})")
    return added


def _read_initial(parser: TrainingParser, args: argparse.Namespace) -> Initial:
    flags = _flags_of(args.init, parser.kind)
    if args.out.resolve() in (args.init.parent.resolve(), args.init.resolve().parent):
        raise ValueError(f"{args.out} holds the --init file, and this run would write over its own; use another --out")
    preset = _nearest_preset(parser, flags) if parser.preset_is_open else args.preset
    return Initial(str(args.init), file_digest(args.init).hex(), preset, flags)


def _nearest_preset(parser: TrainingParser, flags: dict[str, Any]) -> str:
    """The one that reads slides as the model does, then that has its backbone, then that agrees with it the most."""

    def likeness(preset: str) -> tuple[bool, bool, int]:
        agreeing = [name for name, value in flags.items() if parser.default_in(preset, name) == value]
        return "every_patch" in agreeing, "backbone" in agreeing, len(agreeing)

    return max(parser.presets, key=likeness)


def _flags_of(path: Path, kind: str) -> dict[str, Any]:
    """The flags that would build the model in this file."""
    saved = read_checkpoint(path)
    try:
        if saved["kind"] != kind:
            wanted = f"--init takes the model.pt of a train_{kind}.py run"
            raise ValueError(f"{path} is a model from train_{saved['kind']}.py; {wanted}")

        config = saved["config"]
        if catalogue := saved.get("catalogue"):
            flags = {"backbone": config["backbone"], "feature_dropout": config["feature_dropout"], "freeze": "backbone"}
            flags |= {
                "text": "findings",
                "fields": catalogue["fields"] or None,
                "given": list(catalogue["given"]) or None,
            }
        else:
            flags = {name: config[name] for name in (*SHAPE, *SETTINGS[kind])}
        if config.get("encoder"):
            flags["weights"] = config["encoder"]["source"]
        if kind == "ptsn":
            flags["prototypes"] = "-".join(str(count) for count in config["prototypes"]) or "none"
            return flags

        flags["every_patch"] = "diagnoses" in config or bool(catalogue)
        flags["subtype_token"] = bool(saved.get("subtypes"))
        flags["stages"] = "".join(str(stage) for stage in config["stages"])
        flags["patch_size"] = saved["preprocessing"]["size"]
        flags["mpp"] = saved["preprocessing"]["mpp"]
        flags["views"] = saved["preprocessing"]["views"]
        return flags
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path}: some of its settings are missing; copy the run's model.pt again") from error


def _check_same_file(args: argparse.Namespace, initial: Initial) -> None:
    """A run that has begun takes the same bytes under any name, or the same name once the file is gone."""
    if args.init.is_file():
        same = file_digest(args.init).hex() == initial.sha256
    else:
        same = args.init.resolve() == Path(initial.file).resolve()
    if not same:
        raise ValueError(
            f"{args.out} holds a run that began from {initial.file}, and --init {args.init} is not that model as it "
            "was then; give that one, or use another --out"
        )


def _refuse_impossible(parser: TrainingParser, args: argparse.Namespace, flags: dict[str, Any]) -> None:
    for name in parser.given.intersection(flags, ["fields", "given"]):
        if args.epochs == 0 and getattr(args, name) != flags[name]:
            raise ValueError(f"--epochs 0 learns nothing new, so it cannot change {args.init}'s --{name}; drop one")
    if parser.kind != "sgmt" or flags["backbone"] == "none":
        return
    if flags["every_patch"] and "freeze" in parser.given and args.freeze != "backbone":
        raise ValueError(f"{args.init} reads every patch, so its backbone stays frozen; drop --freeze")
    # To go on would be to train on patches at the wrong scale.
    if "mpp" in parser.given and args.mpp != flags["mpp"]:
        raise ValueError(f"{args.init} takes patches at --mpp {flags['mpp']}, not {args.mpp}; give it patches at that")


def _follow_as_format_1(parser: TrainingParser, args: argparse.Namespace) -> None:
    """Such a run took the model as it was, whatever its flags were, and its run.json has no `init` part."""
    flags = _flags_of(args.init, parser.kind)
    vars(args).update(flags)
    parser.set_aside([*flags, *FOR_NEW_MODELS, "min_count"], WHY_UNUSED)
