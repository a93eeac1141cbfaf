"""--init: a run that starts from another run's model.pt.

`follow_init` gives the flags that agree with the file, before the run opens. run.json keeps what the file said, so a
run that has begun no longer needs it. `adapted` gives a new run its model, with room for more words and subtypes;
`continued_classifier` does that for --preset whole.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plaincap.data.catalogue import Catalogue
from plaincap.data.errors import InputError
from plaincap.data.features import Encoding
from plaincap.data.patients import SharedStatements
from plaincap.data.tables.cells import examples
from plaincap.data.tables.table import Row, respelled
from plaincap.data.vocab import Vocab, pieces
from plaincap.nets.checkpoint import Checkpoint, encoding_of, load_checkpoint, read_checkpoint
from plaincap.nets.encoders import from_anywhere
from plaincap.nets.layers import END
from plaincap.nets.ptsn import PTSN
from plaincap.nets.sgmt import SGMT, SGMTConfig
from plaincap.nets.whole import SlideClassifier
from plaincap.nets.whole_decoder import WholeConfig, WholeSGMT

from ..api import STARTER, checkpoint_file
from ..console import notice
from ..devices import World
from ..files import file_digest
from ..flags import TrainingParser, changed
from .run_folder import Run, earlier_record
from .whole_checks import catalogue_for

SHAPE = ("backbone", "width", "heads", "hidden", "layers")
# Fields of a config on which no weight depends. Each has a flag of the same name.
WITHOUT_WEIGHTS = {"ptsn": ("frozen", "dropout", "drop_path"), "sgmt": ("freeze", "dropout", "feature_dropout")}
# The flags that may differ from the file's, if they are typed.
MAY_DIFFER = {*WITHOUT_WEIGHTS["ptsn"], *WITHOUT_WEIGHTS["sgmt"], "views", "weights", "fields", "given"}
FOR_NEW_MODELS = ("weights", "word_vectors", "clustering", "concepts")
WHY_UNUSED = "--init gives the architecture and the weights"

RAREST = 0.25  # a new word starts as likely as this share of the old words, the rarest
HANDICAP = 4.0  # a new subtype's logit starts this far under the mean of the old ones
LEARNT = ("weight", "bias", "probe_weight", "probe_bias")  # of a classifier; each is [folds, classes, ...]
State = dict[str, Tensor]


class Initial(NamedTuple):
    """The `init` part of run.json."""

    file: str
    sha256: str
    preset: str  # that the run's other flags took their defaults from
    flags: dict[str, Any]  # those that would build the file's model


def follow_init(parser: TrainingParser, args: argparse.Namespace, world: World) -> argparse.Namespace:
    """The settings, with those that the --init file decides. It names any typed flags that the file overrules."""
    args = changed(args, init=checkpoint_file(args.init))

    # A run that has begun goes by its own record of the file. One with the other model is for open_run to refuse.
    earlier = world.from_first(lambda: earlier_record(args.out))
    if earlier and earlier["fixed"].get("kind") != parser.kind:
        return args
    if "init" in earlier:
        initial = Initial(**earlier["init"])
        _check_same_file(args, initial)
        args = changed(args, init=Path(initial.file))  # it may have moved
    elif earlier and earlier["fixed"].get("init"):
        # In format 1 a run took the model as it was, whatever its flags were, and kept no such record.
        flags = _flags_of(args.init, parser.kind)
        parser.set_aside([*flags, *FOR_NEW_MODELS, "min_count"], WHY_UNUSED)
        return changed(args, **flags)
    else:
        flags = _flags_of(args.init, parser.kind)
        if args.out.resolve() in (args.init.parent.resolve(), args.init.resolve().parent):
            raise InputError(
                f"{args.out} holds the --init file, and this run would write over its own; use another --out"
            )
        preset = _nearest_preset(parser, flags) if parser.preset_is_open else args.preset
        initial = Initial(str(args.init), file_digest(args.init).hex(), preset, flags)

    if parser.preset_is_open:
        notice(f"the defaults are those of --preset {initial.preset}, to suit {args.init}")
        args = parser.with_preset(args, initial.preset)
    _refuse_impossible(parser, args, initial.flags)

    # A typed flag wins where no weight depends on it. The file decides the rest.
    differing = [name for name, value in initial.flags.items() if name in parser.given and getattr(args, name) != value]
    winning = MAY_DIFFER.intersection(differing)
    unused = [name for name in FOR_NEW_MODELS if name in parser.flags and name not in initial.flags]
    parser.set_aside(unused + [name for name in differing if name not in winning], WHY_UNUSED)

    decided = {name: value for name, value in initial.flags.items() if name not in winning}
    return changed(args, initial=initial._asdict(), **decided)


def check_features(path: Path, features: int, encoding: Encoding) -> None:
    """Refuse slides that the SGMT model in `path` cannot read. `features` is their width, or 0 for pixels."""
    saved = read_checkpoint(path)
    wanted = saved["config"]["features"]
    own = Encoding(**encoding_of(saved["config"], saved["preprocessing"]))
    if encoding.differs_from(own):
        raise InputError(f"{path} takes features by {own}, but these are by {encoding}; give it those, or drop --init")
    if features == wanted or (own.sha256 and encoding.sha256):
        return
    takes = f"features {wanted} wide" if wanted else "pixels"
    given = f"features {features} wide" if features else "pixels"
    raise InputError(f"{path} takes {takes}, but these slides are {given}; give it what it takes, or drop --init")


def with_its_subtypes(path: Path, rows: Sequence[Row]) -> list[Row]:
    """The rows, with each subtype that the model in `path` knows spelled as it has it."""
    ours = respelled(rows, read_checkpoint(path).get("subtypes") or [])
    changes = {f"{old.subtype!r} as {new.subtype!r}" for old, new in zip(rows, ours, strict=True) if old != new}
    if changes:
        notice(f"subtypes are spelled as in {path}: {examples(sorted(changes))}")
    return ours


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
    assert not isinstance(model, SlideClassifier)
    settings = {name: getattr(args, name) for name in WITHOUT_WEIGHTS[start.kind]}
    longest = max((len(tokens) for tokens in tokenised), default=0)
    settings["length"] = max(model.config.length, longest + 1)  # with the end token
    if isinstance(model, SGMT):
        settings["window"] = model.config.window or window
    if isinstance(model, WholeSGMT) and captions:  # a model of version 0.2 that trains on is no longer corrected
        settings["own_words"] = False
    if isinstance(model, WholeSGMT | PTSN) and model.config.encoder:
        settings["encoder"] = model.config.encoder | {"source": from_anywhere(args.weights)}

    preprocessing = dict(start.preprocessing)
    if isinstance(model, SGMT) and not model.config.features:
        preprocessing["views"] = args.views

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


def _new_words(vocab: Vocab, captions: Sequence[Sequence[str]], min_count: int) -> list[str]:
    """Those that the vocabulary lacks and that are common enough, commonest first."""
    counts = Counter(word for tokens in captions for word in tokens)
    lacking = sorted(counts.keys() - vocab.ids.keys(), key=lambda word: (-counts[word], word))
    added = [word for word in lacking if counts[word] >= min_count]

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
    if added and not known:
        notice("the model was trained without subtypes, so it learns the table's captions but not its subtypes")
        return []
    if added:
        notice(f"subtypes added to the model's {len(known)}: {len(added)} ({examples(added)})")
    return added


def _nearest_preset(parser: TrainingParser, flags: dict[str, Any]) -> str:
    """The one that reads slides as the model does, then that has its backbone, then that agrees with it the most."""

    def likeness(preset: str) -> tuple[bool, bool, int]:
        agreeing = [name for name, value in flags.items() if parser.defaults(preset)[name] == value]
        return "every_patch" in agreeing, "backbone" in agreeing, len(agreeing)

    return max(parser.presets, key=likeness)


def _flags_of(path: Path, kind: str) -> dict[str, Any]:
    """The flags that would build the model in this file."""
    saved = read_checkpoint(path)
    try:
        if saved["kind"] != kind:
            wanted = f"--init takes the model.pt of a train_{kind}.py run"
            raise InputError(f"{path} is a model from train_{saved['kind']}.py; {wanted}")

        config = saved["config"]
        if catalogue := saved.get("catalogue"):
            flags = {
                "backbone": config["backbone"],
                "feature_dropout": config["feature_dropout"],
                "freeze": "backbone",
                "text": "findings",
                "fields": catalogue["fields"] or None,
                "given": list(catalogue["given"]) or None,
            }
        else:
            flags = {name: config[name] for name in (*SHAPE, *WITHOUT_WEIGHTS[kind])}
        if config.get("encoder"):
            flags["weights"] = config["encoder"]["source"]
        if kind == "ptsn":
            flags["prototypes"] = "-".join(str(count) for count in config["prototypes"]) or "none"
            return flags

        return flags | {
            "every_patch": "diagnoses" in config or bool(catalogue),
            "subtype_token": bool(saved.get("subtypes")),
            "stages": "".join(map(str, config["stages"])),
            "patch_size": saved["preprocessing"]["size"],
            "mpp": saved["preprocessing"]["mpp"],
            "views": saved["preprocessing"]["views"],
        }
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: some of its settings are missing; copy the run's model.pt again") from error


def _check_same_file(args: argparse.Namespace, initial: Initial) -> None:
    """A run that has begun takes the same bytes under any name, or the same name once the file is gone."""
    if args.init == STARTER:  # a later release ships another, and the run no longer needs its own
        same = Path(initial.file).parts[-2:] == STARTER.parts[-2:] or file_digest(STARTER).hex() == initial.sha256
    elif args.init.is_file():
        same = file_digest(args.init).hex() == initial.sha256
    else:
        same = args.init.resolve() == Path(initial.file).resolve()
    if not same:
        raise InputError(
            f"{args.out} holds a run that began from {initial.file}, and --init {args.init} is not that model as it "
            "was then; give that one, or use another --out"
        )


def _refuse_impossible(parser: TrainingParser, args: argparse.Namespace, flags: dict[str, Any]) -> None:
    for name in parser.given.intersection(flags, ["fields", "given"]):
        if args.epochs == 0 and getattr(args, name) != flags[name]:
            raise InputError(f"--epochs 0 learns nothing new, so it cannot change {args.init}'s --{name}; drop one")
    if parser.kind != "sgmt" or flags["backbone"] == "none":
        return
    if flags["every_patch"] and "freeze" in parser.given and args.freeze != "backbone":
        raise InputError(f"{args.init} reads every patch, so its backbone stays frozen; drop --freeze")
    # To go on would be to train on patches at the wrong scale.
    if "mpp" in parser.given and args.mpp != flags["mpp"]:
        raise InputError(f"{args.init} takes patches at --mpp {flags['mpp']}, not {args.mpp}; give it patches at that")


def grow(model: SGMT | PTSN, new_words: int = 0, new_subtypes: int = 0, **settings: Any) -> SGMT | PTSN:
    """A copy with that many more words and subtypes. Its new embeddings are drawn from torch's generator.

    The new ones are appended, so every old id keeps its meaning. They start unlikely: until it is trained, the grown
    model says what the old one said.

    `settings` replace fields of the config on which no weight's shape depends, such as `dropout`, `freeze` or `length`.
    """
    # Build the larger model.
    config: Any = replace(model.config, words=model.config.words + new_words, **settings)
    if isinstance(config, WholeConfig):
        config = replace(config, diagnoses=config.diagnoses + new_subtypes)
    elif isinstance(config, SGMTConfig) and config.subtypes:
        config = replace(config, subtypes=config.subtypes + new_subtypes)
    elif new_subtypes:
        raise ValueError(f"a model without subtypes cannot gain {new_subtypes}; leave out new_subtypes")
    grown = type(model)(config)

    # Give it the old weights, with rows for what is new.
    fresh = grown.state_dict()
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    _add_words(state, fresh, new_words)
    if isinstance(model, WholeSGMT):
        _add_diagnoses(state, fresh, model.config.diagnoses, new_subtypes)
    elif isinstance(model, SGMT) and model.config.subtypes:
        _add_classes(state, "subtype_head", model.config.subtypes, new_subtypes)
    grown.load_state_dict(state)

    # A foundation encoder is no part of the state. It is frozen, so both models can use the one copy.
    if isinstance(model, WholeSGMT | PTSN) and model.config.encoder:
        grown.backbone = model.backbone
    return grown.train(model.training)


def _add_words(state: State, fresh: State, count: int) -> None:
    embedding = state["decoder.embedding.weight"]
    known = len(embedding)
    state["decoder.embedding.weight"] = torch.cat([embedding, fresh["decoder.embedding.weight"][known:]])

    # The output layer has no bias to lower. But a mean of rows gives the mean of their logits, which is never the
    # highest. A vocabulary lists its words commonest first.
    head = state["decoder.head.weight"]
    words = head[END + 1 :]
    rarest = words[-max(1, round(RAREST * len(words))) :]
    state["decoder.head.weight"] = _insert(head, known, rarest.mean(0).expand(count, -1))


def _add_classes(state: State, layer: str, known: int, count: int) -> None:
    """More outputs for a linear layer, after its first `known`."""
    weight = state[f"{layer}.weight"]
    bias = state[f"{layer}.bias"]
    state[f"{layer}.weight"] = _insert(weight, known, weight[:known].mean(0).expand(count, -1))
    state[f"{layer}.bias"] = _insert(bias, known, (bias[:known].mean() - HANDICAP).expand(count))


def _add_diagnoses(state: State, fresh: State, known: int, count: int) -> None:
    # The findings are the diagnoses and then the terms, so the terms move up.
    _add_classes(state, "scorer.out", known, count)
    new_vectors = fresh["finding_vectors"][known : known + count]
    state["finding_vectors"] = _insert(state["finding_vectors"], known, new_vectors)

    limits = fresh["region_limits"].clone()
    limits[:known, :known] = state["region_limits"]
    state["region_limits"] = limits

    if "probe.weight" in state:
        _add_classes(state, "probe", known, count)

    # A model of version 0.2 lists each diagnosis's own words.
    if "usable" not in fresh:
        state.pop("usable", None)
    elif state["usable"].shape != fresh["usable"].shape:
        raise ValueError("a model that keeps to its own words cannot grow; give own_words=False")


def _insert(rows: Tensor, place: int, new_rows: Tensor) -> Tensor:
    return torch.cat([rows[:place], new_rows, rows[place:]])


def continued_classifier(
    rows: Sequence[Row], shared: SharedStatements, folds: int, args: argparse.Namespace
) -> Checkpoint:
    """The --init model with this table's statements and subtypes. Every fold begins as its average."""
    start = load_checkpoint(args.init, weights=args.weights)
    old = start.model
    assert isinstance(old, SlideClassifier) and start.catalogue
    encoder = old.config.encoder and old.config.encoder | {"source": from_anywhere(args.weights)}
    preprocessing = start.preprocessing | ({} if old.config.features else {"views": args.views})
    if args.epochs == 0:
        old.config = replace(old.config, encoder=encoder)
        return replace(start, preprocessing=preprocessing, doubt=None)

    # A diagnosis that this table lacks keeps its wording, and its place among the given values.
    earlier = Catalogue.of(start.catalogue)
    subtypes = start.subtypes + new_subtypes(start.subtypes, [row.subtype for row in rows if row.subtype])
    catalogue = catalogue_for(rows, subtypes, shared, args)
    for number, subtype in enumerate(start.subtypes):
        if sum(row.subtype == subtype for row in rows) < shared.least:
            wording = earlier.wordings[number]
            catalogue.wordings[number] = replace(wording, order=wording.defining)
    for column, seen in catalogue.given.items():
        for value, classes in earlier.given.get(column, {}).items():
            seen[value] = sorted({*seen.get(value, []), *(one for one in classes if one < len(earlier.wordings))})

    config = replace(
        old.config, heads=catalogue.sizes, folds=folds, feature_dropout=args.feature_dropout, encoder=encoder
    )
    model = SlideClassifier(config)
    model.backbone = old.backbone
    model.centre.copy_(old.centre)
    model.spread.copy_(old.spread)

    # Each class that both have brings its weights.
    theirs = _classes(earlier)
    for key, number in _classes(catalogue).items():
        if key in theirs:
            for name in LEARNT:
                getattr(model, name).data[:, number] = old.of_fold(getattr(old, name)[:, theirs[key]], None)
    diagnoses = len(earlier.wordings)
    model.region_limits[:diagnoses, :diagnoses] = old.region_limits[:diagnoses, :diagnoses]
    return replace(
        start, model=model, preprocessing=preprocessing, subtypes=subtypes, doubt=None, catalogue=catalogue.to_dict()
    )


def _classes(catalogue: Catalogue) -> dict[object, int]:
    """The number of each diagnosis and statement, by what it is."""
    numbers: dict[object, int] = {diagnosis: diagnosis for diagnosis in range(len(catalogue.wordings))}
    for first, head in catalogue.numbered():
        numbers |= {(head.diagnosis, one.key): number for number, one in enumerate(head.statements, first)}
    return numbers
