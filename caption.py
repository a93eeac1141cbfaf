"""Caption slides with SGMT or photos with PTSN.

python caption.py photo.jpg                        with your model in runs/, or the starter that ships
python caption.py albums/ --sidecars               all photos at any depth, with photo.txt beside each
python caption.py slide_dir/                       one slide's patches, with the model in runs/
python caption.py scan.svs --report scan.html      a scanner's file, with the evidence
python caption.py scans/ --geojson regions/        and with its regions, for QuPath
python caption.py cohort/ --format jsonl --output cohort.jsonl     a rerun skips what is done
python caption.py scans/ --cases cases.csv         one caption for all the slides of a case
python caption.py scan.svs --given organ=Kidney    for a model that was trained with --given organ
python caption.py photos/ --checkpoint a/model.pt --checkpoint b/model.pt      an ensemble
torchrun --nproc-per-node 4 caption.py cohort/ --output cohort.txt
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from plaincap.data.discovery.inputs import NO_CASES
from plaincap.data.discovery.slides import Source, slides_of
from plaincap.data.errors import InputError
from plaincap.engine.api import STARTER, STARTER_LIMIT, checkpoint_file, default_checkpoint, open_captioner
from plaincap.engine.console import Progress, notice, say
from plaincap.engine.devices import World, run_in_world
from plaincap.engine.files import write_new, write_text
from plaincap.engine.flags import COLUMNS_HELP, COUNT, MPP, REAL, SEED, WHOLE, Parser, as_flag, chosen_columns
from plaincap.engine.infer.captioner import LAYOUTS, Captioner, Input, Options, Unfound, inputs_at
from plaincap.engine.infer.output import (
    WRITERS,
    Origin,
    Output,
    missing_sidecars,
    open_results,
    output_format,
    settings_digest,
)
from plaincap.engine.infer.regions import geojson_file, refuse_users_annotations
from plaincap.engine.infer.results import provenance, trained_on
from plaincap.engine.migrate import settings_of_format_1
from plaincap.engine.pages.evidence import EvidenceReport
from plaincap.engine.pages.html import refuse_users_page


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="patch folders, slide or feature files, photos, or folders")
    add(
        "--checkpoint",
        action="append",
        type=checkpoint_file,
        metavar="FILE",
        help="a model.pt (found in runs/), or starter, the photo model that ships; repeat for a PTSN ensemble",
    )
    add("--format", choices=list(WRITERS), help="text, or by --output's suffix: .txt, .jsonl, .csv or .json (coco)")
    add("--output", type=Path, metavar="FILE", help="write here, not to stdout; a rerun skips what is finished")
    add("--report", type=Path, metavar="FILE.html", help="also write a worklist, and the evidence for each caption")
    add("--weights", metavar="FILE", help="a local copy of the foundation encoder that the model names")
    add("--beam", type=COUNT, metavar="N", help="captions that the search keeps at each word (the model's)")
    add("--n-best", type=COUNT, metavar="N", help="list the N best captions of each input, in text or jsonl")
    add("--batch", type=COUNT, metavar="N", help="inputs decoded together (50 photos; 16 slides on a GPU, else 1)")
    parser.add_device()

    add = parser.add_argument_group("photos").add_argument
    add("--sidecars", action="store_true", help="also write photo.txt beside each photo; one that has it is skipped")
    add("--word-bonus", type=REAL, metavar="X", help="higher gives longer captions; added for each word (the model's)")
    add("--graphs", action="store_true", help="on a GPU, replay batches from a CUDA graph; not with --report")

    add = parser.add_argument_group("slides").add_argument
    add("--geojson", type=Path, metavar="DIR", help="also write each slide's regions of evidence here, for QuPath")
    add("--votes", type=COUNT, metavar="K", help="random draws of patches; the commonest caption wins (the model's)")
    add("--infer-patches", type=COUNT, metavar="N", help="patches in each draw (the model's)")
    add("--pool", type=WHOLE, metavar="N", help="votes share N encoded patches: quicker, but they agree more readily")
    add("--seed", type=SEED, metavar="N", help="seeds the draws, with each slide's id (the training run's)")
    add("--mpp", type=MPP, metavar="X", help="the input's microns per pixel, where the file has none; 0.5 is 20x")
    add("--layout", choices=LAYOUTS, default="auto", help="whether a folder of patches is one slide or many (auto)")
    add("--cases", metavar="TABLE", help=f"ids that join slides into cases, or {NO_CASES} (the nearest captions.csv)")
    add("--columns", type=chosen_columns, metavar="id=NAME,case=NAME", help=f"for --cases: {COLUMNS_HELP}")
    add(
        "--given",
        action="append",
        metavar="NAME=VALUE",
        help="a fact that the model was trained to be told; or use --cases",
    )

    args = parser.parse_args(argv)
    pairs = [text.partition("=")[::2] for text in args.given or []]
    if not all(name and value for name, value in pairs) or len(dict(pairs)) < len(pairs):
        parser.error("write --given as NAME=VALUE, such as organ=Kidney, and once for each name")
    args.given = dict(pairs) or None
    try:
        args.format = output_format(args.output, args.format)
    except InputError as error:
        parser.error(str(error))
    if args.n_best and not WRITERS[args.format].holds_n_best:
        parser.error(f"the {args.format} format holds one caption an input; with --n-best, use text or jsonl")
    if args.report and (args.report.suffix.lower() not in (".html", ".htm") or args.report == args.output):
        parser.error(f"--report {args.report} must end in .html, and differ from --output")
    return args


def caption(args: argparse.Namespace, world: World) -> int:
    if args.report:
        refuse_users_page(args.report)

    # Load the model, and find the slides or photos.
    checkpoints = args.checkpoint or [default_checkpoint(args.paths)]
    if STARTER in checkpoints:  # said first, as its backbone may take a while to download
        notice(STARTER_LIMIT)
    model = open_captioner(checkpoints, world, args.weights)
    options = Options(progress=True, **{name: value for name, value in vars(args).items() if name in Options._fields})
    introduce(model, checkpoints, options, args)
    model.given_of(options)  # a name that the model does not take is refused before anything is written
    inputs = inputs_at(args.paths, model.finder(options, notice), model.SUBJECT == "slides")
    sources = [one for one in inputs if isinstance(one, Source)]
    are_features = sources and all(one.kind == "features" for one in sources)
    if args.mpp and are_features and not any(model.scale_of(one, options) for one in sources):
        notice("not used: --mpp, because these features have no coords in microns")
    if args.geojson:
        refuse_users_annotations(args.geojson, [slide.id for one in sources for slide in slides_of(one)])

    # Photos that have a sidecar are done, unless a file must show them all.
    sidecars = world.from_first(lambda: missing_sidecars(sources)) if args.sidecars else {}
    if args.sidecars and len(sidecars) < len(sources):
        notice(f"{len(sources) - len(sidecars):,} of {len(sources):,} photos have a .txt file already, which is kept")
        if not (args.output or args.report):
            inputs = [one for one in inputs if not isinstance(one, Source) or one.id in sidecars]

    failed = False
    report = None
    if args.report:
        about = model.checkpoint.about
        report = EvidenceReport(args.report, about | {"provenance": provenance(about, checkpoints)}, len(inputs))
    with open_output(args, model, checkpoints, inputs, options) as results:
        inputs = begin_output(results, model, inputs, options)

        # Skip what an earlier run finished. A report shows every input, so it needs them all again.
        done = world.from_first(lambda: finished_ids(results, inputs, args.geojson) - sidecars.keys())
        if done and not args.report:
            notice(f"{len(done)} of {len(inputs)} inputs are in {args.output} already, and are skipped")
            inputs = [one for one in inputs if not (isinstance(one, Source) and one.id in done)]

        # Each rank captions its share, and rank 0 writes the results as they come.
        work = partial(model.outcomes, options=options, evidence=bool(args.report), geojson=bool(args.geojson))
        outcomes = world.share_stream(work, inputs)
        progress = Progress("inputs", len(inputs))
        user_sees_results = args.output is None and args.format == "text" and sys.stdout.isatty()
        for count, (result, evidence, regions) in enumerate(outcomes, 1):
            failed = failed or result.status == "error"
            if world.rank > 0:
                continue
            if result.status == "error" and not user_sees_results:
                say(f"error: {result.error}")
            if args.geojson and result.status != "error":
                write_regions(args.geojson, result.id, regions or {})
            if result.id in sidecars and result.status != "error":
                failed = not write_sidecar(sidecars[result.id], result.caption or "") or failed
            results.write(result.to_dict())
            if report:
                report.add(result, evidence)
            if args.output:
                progress.update(count, "captioning")

    if report and world.rank == 0:
        report.finish()
        notice(f"wrote {args.report}")
        if not report.is_one_file:
            notice(f"its evidence is in {report.folder}, which must stay beside it")
    return 1 if failed else 0


def introduce(model: Captioner, paths: Sequence[Path], options: Options, args: argparse.Namespace) -> None:
    """Say what a user should know before reading the captions."""
    for path, checkpoint in zip(paths, model.checkpoints, strict=True):
        if checkpoint.about["demo"]:
            notice(f"{path}: {trained_on(checkpoint.about)}")
    unused = model.unused(options)
    if unused:
        flags = ", ".join(as_flag(name) for name in unused)
        notice(f"not used: {flags}, because this model has no use for that on this device")
    elif args.graphs and args.report:
        notice("not used: --graphs, because --report needs the attention maps")
    if args.weights and not model.fetches_an_encoder:
        notice("not used: --weights, because this model holds all of its own")
    if args.geojson and model.SUBJECT == "photos":
        raise InputError("--geojson is for slides, and this model captions photos; leave it out")
    if args.sidecars and model.SUBJECT == "slides":
        raise InputError("--sidecars is for photos, and this model captions slides; use --output")


def open_output(
    args: argparse.Namespace, model: Captioner, checkpoints: Sequence[Path], inputs: Sequence[Input], options: Options
) -> AbstractContextManager[Output]:
    """Only rank 0 opens it."""
    if model.world.rank > 0:
        return nullcontext(Output(None, args.format, settings=""))
    if args.output is None:
        return open_results(None, args.format, settings="")

    # A path that failed as a whole went by its own name, so that row is tried again too.
    origins: dict[str, Origin | None] = {path.name: None for path in args.paths}
    given_of = model.given_of(options)
    for one in inputs:
        if isinstance(one, Source):
            known: dict[str, str] = {}
            with suppress(InputError):  # captioning it says why
                known = given_of(one)
            origins[one.id] = Origin.of(one, model.scale_of(one, options), known)
        else:
            origins.setdefault(one.id, None)
    shared = (checkpoints, model.decoding(options), options.layout)
    return open_results(args.output, args.format, settings_digest(*shared), origins, settings_of_format_1(*shared))


def begin_output(results: Output, model: Captioner, inputs: list[Input], options: Options) -> list[Input]:
    """Check the rows that the output has no record of. Returns the inputs, of which those that it refuses will fail."""
    world = model.world
    unrecorded = world.from_first(lambda: results.unrecorded)
    if unrecorded:
        notice(f"{len(unrecorded)} inputs have a row with no record of its files, and are captioned again to check it")
    again = [one for one in inputs if one.id in unrecorded]
    for outcome in world.share_stream(partial(model.outcomes, options=options), again):
        if world.rank == 0:
            results.confirm(outcome.result.to_dict())
    world.from_first(results.begin)

    refused = world.from_first(lambda: results.refused)
    return [Unfound(one.id, refused[one.id]) if one.id in refused else one for one in inputs]


def finished_ids(results: Output, inputs: Sequence[Input], geojson: Path | None) -> set[str]:
    done = [one for one in inputs if isinstance(one, Source) and results.has(one.id)]
    if geojson:
        done = [one for one in done if all((geojson / geojson_file(slide.id)).exists() for slide in slides_of(one))]
    return {one.id for one in done}


def write_regions(folder: Path, name: str, regions: dict[str, str]) -> None:
    """One file for each slide of the input `name`."""
    if not regions:
        remedy = "give a slide file, or features with coords, and --mpp if those are in microns"
        say(f"{name}: no GeoJSON, as its patches' places are unknown; {remedy}")
        return
    folder.mkdir(parents=True, exist_ok=True)
    for slide, text in regions.items():
        write_text(folder / geojson_file(slide), text)


def write_sidecar(path: Path, caption: str) -> bool:
    """False if it failed. A folder that is read-only stops no other."""
    try:
        write_new(path, caption + "\n")
    except OSError as error:
        say(f"error: {path}: not written ({error.strerror})")
        return False
    return True


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    advice = "Lower --batch, --votes or --infer-patches, or use --device cpu."
    return run_in_world(lambda world: caption(args, world), args.device, args.precision, advice)


if __name__ == "__main__":
    sys.exit(main())
