"""Caption slides with SGMT or photos with PTSN.

python caption.py slide_dir/                       one slide's patches, with the model in runs/
python caption.py scan.svs --report scan.html      a scanner's file, with the evidence
python caption.py cohort/ --format jsonl --output cohort.jsonl     a rerun skips what is done
python caption.py photos/ --checkpoint a/model.pt --checkpoint b/model.pt      an ensemble
torchrun --nproc-per-node 4 caption.py cohort/ --output cohort.txt
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data.bags import Bag, Plan, Sample, pixels_of, sample
from data.images import read_photo
from data.inputs import find_photos, find_slides, is_photo, reading_of
from data.photos import coco_id
from data.slides import Source, open_bag
from data.vocab import END, Vocab
from engine.console import Progress, notice, say
from engine.devices import World, run_in_world
from engine.evidence import photo_section, section, slide_section
from engine.files import content_digest, digest, write_text
from engine.flags import COUNT, MPP, REAL, SEED, WHOLE, Parser
from engine.graphs import Replayed
from engine.markup import Html, page, provenance
from engine.results import FORMATS, open_results
from metrics.diagnosis import stated
from nets.checkpoint import Checkpoint, load_checkpoint
from nets.convnet import fold_batch_norm
from nets.doubt import Doubt
from nets.ensemble import Ensemble
from nets.packed import pack_linears
from nets.ptsn import PTSN
from nets.sgmt import SGMT
from nets.voting import Ballot, hold_votes

Result = dict[str, Any]  # one line of --format jsonl
Outcome = tuple[Result, Html | None]  # with its part of the report, if it has evidence to show


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="patch folders, slide or feature files, photos, or folders")
    add(
        "--checkpoint",
        action="append",
        type=Path,
        metavar="FILE",
        help="a model.pt (found in runs/); repeat for a PTSN ensemble",
    )
    add("--format", choices=FORMATS, help="text, unless --output ends in .jsonl, .csv or .json")
    add("--output", type=Path, metavar="FILE", help="write here, not to stdout; a rerun skips what is finished")
    add("--report", type=Path, metavar="FILE.html", help="also write a page with the evidence for each caption")
    add("--beam", type=COUNT, metavar="N", help="beam width (the model's)")
    add("--batch", type=COUNT, metavar="N", help="inputs decoded together (50 photos; 16 slides on a GPU, else 1)")
    parser.add_device()
    add = parser.add_argument_group("photos").add_argument
    add("--word-bonus", type=REAL, metavar="X", help="added to a caption's log-probability for each word (the model's)")
    add("--graphs", action="store_true", help="replay batches from a CUDA graph; ignored with --report")
    add = parser.add_argument_group("slides").add_argument
    add("--votes", type=COUNT, metavar="K", help="draws of patches that vote on the caption (the model's)")
    add("--infer-patches", dest="patches", type=COUNT, metavar="N", help="patches a vote (the model's)")
    add("--pool", type=WHOLE, metavar="N", help="votes share N encoded patches: quicker, but they agree more readily")
    add("--seed", type=SEED, metavar="N", help="seeds the draws, with each slide's id (the training run's)")
    add("--mpp", type=MPP, metavar="X", help="the input's microns per pixel, where the file has none; 0.5 is 20x")
    add("--layout", choices=("auto", "one", "many"), default="auto", help="how many slides a folder of patches is")
    args = parser.parse_args(argv)
    suffix = args.output.suffix.lower() if args.output else ""
    args.format = args.format or {".jsonl": "jsonl", ".csv": "csv", ".json": "coco"}.get(suffix, "text")
    if args.report and (args.report.suffix.lower() not in (".html", ".htm") or args.report == args.output):
        parser.error(f"--report {args.report} must end in .html, and differ from --output")
    return args


def default_checkpoint(paths: Sequence[Path]) -> Path:
    for kind in ("ptsn", "sgmt") if all(map(is_photo, paths)) else ("sgmt", "ptsn"):
        for path in (Path("runs", kind, "model.pt"), Path("runs", f"{kind}-demo", "model.pt")):
            if path.exists():
                notice(f"using {path}")
                return path
    raise FileNotFoundError(
        "no model in runs/; name one with --checkpoint, or run train_sgmt.py or train_ptsn.py first"
    )


def load(path: Path, world: World) -> Checkpoint:
    """A checkpoint on the device, for inference only."""
    checkpoint = load_checkpoint(path, world.device)
    fold_batch_norm(checkpoint.model.backbone)
    return checkpoint


def failure(name: str, error: object) -> Outcome:
    return {"id": name, "status": "error", "error": str(error)}, None


def identity(source: Source) -> Result:
    number = coco_id(source.id)
    return {"id": source.id} if number is None else {"id": source.id, "image_id": number}


# Slides


@dataclass(frozen=True)
class Reading:
    """What the votes made of one slide."""

    bag: Bag
    drawn: Sample
    features: torch.Tensor
    ballot: Ballot


def encode_slides(
    model: SGMT, bags: Sequence[Bag], plan: Plan, seed: int, world: World
) -> Iterator[tuple[Bag, Sample, torch.Tensor] | Exception]:
    """Files -> uint8 -> device -> backbone, slide by slide."""

    def read(bag: Bag) -> tuple[Bag, Sample | Exception]:
        try:
            return bag, sample(bag, plan, seed)
        except (ValueError, OSError, ImportError) as error:
            return bag, error

    @torch.no_grad()
    def encode(bag: Bag, drawn: Sample | Exception) -> tuple[Bag, Sample, torch.Tensor] | Exception:
        if isinstance(drawn, Exception):
            return drawn
        with world.autocast():
            features = model.features(*(world.send(torch.from_numpy(part)) for part in (drawn.inputs, drawn.views)))
        drawn.inputs = drawn.inputs[:0]  # a batch of slides would otherwise hold gigabytes of pixels
        return bag, drawn, features

    return (encode(*pair) for pair in world.ahead(read, bags))


def read_slides(
    model: SGMT,
    bags: Sequence[Bag],
    plan: Plan,
    seed: int,
    world: World,
    beam: int = 1,
    batch: int = 16,
    attention: bool = False,
) -> Iterator[Reading | Exception]:
    """The backbone, slide by slide; then encoder and search, `batch` slides at once."""
    encoded = encode_slides(model, bags, plan, seed, world)
    while group := list(islice(encoded, batch)):
        good = [one for one in group if isinstance(one, tuple)]
        features, draws = [one[2] for one in good], [torch.from_numpy(one[1].draws) for one in good]
        with world.autocast():
            ballots = iter(hold_votes(model, features, draws, beam, attention) if good else [])
        yield from [Reading(*one, next(ballots)) if isinstance(one, tuple) else one for one in group]


def judge(checkpoint: Checkpoint, reading: Reading) -> Result:
    """The caption, with every reason to doubt it."""
    assert checkpoint.doubt is not None
    vocab, doubt, ballot, drawn = (
        Vocab(**checkpoint.vocabulary),
        Doubt(**checkpoint.doubt),
        reading.ballot,
        reading.drawn,
    )
    captions = [vocab.decode(tokens) for tokens, _ in ballot.captions[:2]]
    subtype = probability = None
    if ballot.logits is not None:
        best = doubt.probabilities(ballot.logits).max(0)
        subtype, probability = checkpoint.subtypes[best.indices], round(float(best.values), 4)
    said = stated(checkpoint.rule, captions[0]) if checkpoint.rule else subtype
    reasons = doubt.reasons(ballot, doubt.distance(reading.features), said, subtype)
    return {
        "id": reading.bag.id,
        "status": "uncertain" if reasons else "ok",
        "caption": captions[0],
        "subtype": subtype,
        "subtype_probability": probability,
        "agreement": round(ballot.captions[0][1], 4),
        "confidence": round(doubt.confidence(ballot), 4),
        "runner_up": captions[1] if len(captions) > 1 else None,
        "patches_total": drawn.total,
        "patches_used": len(drawn.used),
        "warnings": [*reasons, *reading.bag.warnings(), *drawn.warnings()],
    }


def slide_evidence(vocab: Vocab, result: Result, reading: Reading) -> Html:
    assert reading.ballot.attention is not None
    bag, numbers, weights = reading.bag, reading.drawn.patches, reading.ballot.attention
    attention = {i: float(weights[numbers == i].nanmean().nan_to_num()) for i in reading.drawn.used}
    votes = [(vocab.decode(tokens), share) for tokens, share in reading.ballot.captions]
    return slide_section(result, votes, attention, pixels_of(bag, list(attention)), bag.overview(list(attention)))


def caption_slides(
    checkpoint: Checkpoint, sources: Sequence[Source], args: argparse.Namespace, world: World
) -> Iterator[Outcome]:
    model, pre, decoding = checkpoint.model, checkpoint.preprocessing, checkpoint.decoding
    assert isinstance(model, SGMT)
    bags = [open_bag(source, pre["size"], pre["mpp"], args.mpp, model.config.features) for source in sources]
    plan = Plan(decoding["patches"], decoding["votes"], pre["views"], decoding["pool"])
    batch = args.batch or (16 if world.device.type == "cuda" else 1)
    readings = read_slides(model, bags, plan, decoding["seed"], world, decoding["beam"], batch, bool(args.report))
    for source, reading in zip(sources, readings, strict=True):
        if isinstance(reading, Exception):
            yield failure(source.id, reading)
        elif reading.drawn.blank:
            yield failure(source.id, f"{source.files[0]}: this and every other patch drawn is blank; give tissue")
        elif not math.isfinite(reading.ballot.likelihood):
            yield failure(source.id, f"{source.id}: the model overflowed; check the features, or use --precision fp32")
        else:
            result, evidence = judge(checkpoint, reading), None
            try:
                evidence = slide_evidence(Vocab(**checkpoint.vocabulary), result, reading) if args.report else None
            except (ValueError, OSError) as error:
                result["warnings"].append(f"no evidence to show: {error}")
            yield result, evidence


# Photos


def caption_photos(
    checkpoints: Sequence[Checkpoint], sources: Sequence[Source], args: argparse.Namespace, world: World
) -> Iterator[Outcome]:
    vocab, size = Vocab(**checkpoints[0].vocabulary), args.batch or 50
    shapes = [(one.preprocessing["size"], one.preprocessing["crop"]) for one in checkpoints]
    models, decoding = [c.model for c in checkpoints if isinstance(c.model, PTSN)], checkpoints[0].decoding
    with world.autocast():
        ensemble = Ensemble(models, decoding["beam"], decoding.get("word_bonus", 0.0))
    replayed = Replayed(lambda inputs: ensemble(inputs)[0]) if getattr(args, "graphs", 0) and not args.report else None

    def read(source: Source) -> tuple[Source, list[np.ndarray] | Exception]:
        try:
            pixels = {shape: read_photo(source.files[0], *shape) for shape in set(shapes)}
            return source, [pixels[shape] for shape in shapes]
        except (ValueError, OSError) as error:
            return source, error

    groups = (sources[i : i + size] for i in range(0, len(sources), size))
    for group in world.ahead(lambda part: list(map(read, part)), groups):
        if good := [pixels for _, pixels in group if isinstance(pixels, list)]:
            inputs = [world.send(torch.from_numpy(np.stack(one))) for one in zip(*good, strict=True)]
            with world.autocast():
                tokens, maps = (replayed(inputs), None) if replayed else ensemble(inputs, bool(args.report))
            found = enumerate(tokens.tolist())
        for source, pixels in group:
            if isinstance(pixels, Exception):
                yield failure(source.id, pixels)
                continue
            i, row = next(found)
            result = identity(source) | {"status": "ok", "caption": vocab.decode(row)}
            words = [vocab.decode([token]).rstrip(".").lower() for token in row if token > END]
            yield result, None if maps is None else photo_section(result, pixels[0], words, maps[i].numpy())


# The command


def load_all(paths: Sequence[Path], args: argparse.Namespace, world: World) -> list[Checkpoint]:
    """The checkpoints, with the flags in place of their own decoding settings."""
    first, *others = checkpoints = [load(path, world) for path in paths]
    for path, other in zip(paths[1:], others, strict=True):
        if "sgmt" in (first.kind, other.kind):
            raise ValueError(f"{paths[0]} and {path}: only PTSN models form an ensemble; name one --checkpoint")
        if other.vocabulary != first.vocabulary:
            raise ValueError(
                f"{paths[0]} and {path} have different vocabularies; train both on the same data and split"
            )
    for path, checkpoint in zip(paths, checkpoints, strict=True):
        if checkpoint.about["demo"]:
            notice(f"{path}: {provenance(checkpoint.about)}")
    keys = first.decoding if first.kind == "sgmt" else ("beam", "word_bonus")
    first.decoding |= {key: getattr(args, key) for key in keys if getattr(args, key, None) is not None}
    return checkpoints


def find_inputs(checkpoint: Checkpoint, args: argparse.Namespace) -> tuple[list[Source], list[Outcome]]:
    """What there is to caption, and the paths that hold nothing for this model."""
    sources: dict[str, Source] = {}
    failures, model, size = [], checkpoint.model, checkpoint.preprocessing["size"]
    for path in dict.fromkeys(args.paths):
        try:
            found = find_slides(path, args.layout, size) if isinstance(model, SGMT) else find_photos(path)
        except (ValueError, OSError) as error:
            failures.append(failure(path.name, error))
            continue
        if isinstance(model, SGMT):
            notice(f"read {path} as {reading_of(found, path)}")
        for source in found:
            if sources.setdefault(source.id, source) != source:
                both = f"{sources[source.id].files[:1]} and {source.files[:1]}"
                raise ValueError(f"two inputs have the id {source.id!r}, {both}; rename one, or caption them apart")
    return list(sources.values()), failures


def caption(args: argparse.Namespace, world: World) -> int:
    paths = args.checkpoint or [default_checkpoint(args.paths)]
    checkpoints = load_all(paths, args, world)
    for checkpoint in checkpoints if world.plain_cpu else ():
        pack_linears(checkpoint.model)
    sources, outcomes = find_inputs(checkpoints[0], args)
    settings = digest([content_digest(paths), checkpoints[0].decoding, args.layout])
    sections: list[Html] = []
    with open_results(args.output, args.format, settings) if world.rank == 0 else nullcontext() as results:
        done = world.from_first(lambda: {s.id for s in sources if results and results.has(identity(s))})
        if done and not args.report:  # a report shows every input, so it needs them all again
            notice(f"{len(done)} of {len(sources)} inputs are in {args.output} already, and are skipped")
            sources = [source for source in sources if source.id not in done]
        mine = sources[world.rank :: world.size]
        if checkpoints[0].kind == "sgmt":
            stream = caption_slides(checkpoints[0], mine, args, world)
        else:
            stream = caption_photos(checkpoints, mine, args, world)
        shared = (one for _ in sources[:: world.size] for one in world.gather(next(stream, None)) if one)
        progress, failed = Progress("inputs", len(sources) + len(outcomes)), 0
        for count, (result, evidence) in enumerate(chain(outcomes, shared), 1):
            failed += result["status"] == "error"
            if results:
                if result["status"] == "error" and (args.output or args.format != "text" or not sys.stdout.isatty()):
                    say(f"error: {result['error']}")
                results.write(result)
                sections += [evidence or section(result)] if args.report else []
            if args.output:
                progress.update(count, "captioning")
    if args.report and world.rank == 0:
        args.report.parent.mkdir(parents=True, exist_ok=True)
        write_text(args.report, page("Captions and their evidence", checkpoints[0].about, sections))
        notice(f"wrote {args.report}")
    return int(failed > 0)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    advice = "Lower --batch, --votes or --infer-patches, or use --device cpu."
    return run_in_world(partial(caption, args), args.device, args.precision, advice)


if __name__ == "__main__":
    sys.exit(main())
