"""Encode slides once, and train on their features as often as you like, on any machine.

python extract.py scans/ --weights facebook/dinov2-small --out features/      a rerun does only what is missing
torchrun --nproc-per-node 4 extract.py scans/ --weights MahmoodLab/UNI --out features/

Each slide becomes {id}.h5, with its patches' `features` and level-0 `coords`, as TRIDENT and CLAM lay them out.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from plaincap.data.bags import Bag, SlideFile, open_bag, usual_size
from plaincap.data.discovery.inputs import NO_CASES, SlideFinder
from plaincap.data.discovery.slides import Source
from plaincap.data.errors import INPUT_ERRORS, InputError
from plaincap.data.features import Encoding, Header, NoBag, import_h5py, read_header, write_features
from plaincap.data.sampling import Stream
from plaincap.engine.console import Progress, emit, notice, printable, say
from plaincap.engine.devices import World, run_in_world
from plaincap.engine.files import refuse_unwritable, remove_partial_files, write_whole
from plaincap.engine.flags import MPP, Parser, number
from plaincap.engine.infer.captioner import LAYOUTS, Unfound, attach_encoder, inputs_at
from plaincap.engine.infer.output import Origin
from plaincap.engine.infer.uncertainty import overflow, refuse_blank, unread_tissue, unreadable_files
from plaincap.engine.infer.whole import coverage_of, patches_of
from plaincap.nets.encoders import NamedEncoder
from plaincap.nets.sgmt import PatchModel


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="slide files, patch folders, or folders of them")
    add("--weights", required=True, metavar="NAME", help="a foundation encoder: its Hugging Face name, or its folder")
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the .h5 files")
    add("--mpp", type=MPP, default=0.5, metavar="X", help="the patches' microns per pixel, as in training (0.5: 20x)")
    add("--slide-mpp", type=MPP, metavar="X", help="microns per pixel of slide files that do not record it")
    add("--patch-size", type=number(int, 8, 4096), metavar="N", help="in pixels (the patches' own, or the encoder's)")
    add("--layout", choices=LAYOUTS, default="auto", help="whether a folder of patches is one slide or many (auto)")
    parser.add_device()
    return parser.parse_args(argv)


def extract(args: argparse.Namespace, world: World) -> int:
    """The recipe. Returns 1 if some slide failed."""
    import_h5py(args.out)
    refuse_unwritable(args.out / "slide.h5", "--out")
    encoder = NamedEncoder.find(args.weights)

    # Find the slides as caption.py does. Those of a case stay apart, and are joined when they are used.
    finder = SlideFinder(args.layout, args.patch_size or encoder.patch_size, cases=NO_CASES, notice=notice)
    inputs = inputs_at(args.paths, finder.find, are_slides=True)
    failures = [one.why for one in inputs if isinstance(one, Unfound)]
    sources = [one for one in inputs if isinstance(one, Source)]
    failures += [f"{one.files[0]}: features already; give the slide" for one in sources if one.kind == "features"]
    sources = [one for one in sources if one.kind != "features"]
    for why in failures:
        notice(f"error: {why}")

    patch_files = [one for one in sources if one.kind == "patches"]
    size = args.patch_size or (usual_size(patch_files) if patch_files else encoder.patch_size)
    encoding = Encoding(encoder.source, encoder.sha256, args.mpp, size, encoder.config)

    # Skip what an earlier run has done.
    todo = world.from_first(lambda: not_yet_done(sources, encoding, args))
    notice(f"{len(todo):,} of {len(sources):,} slides to do, by {encoding}; on {world}")

    # A model that is a backbone alone. Each rank encodes and writes its share of the slides.
    model = PatchModel("none", encoder.width, stages=(), freeze="backbone").to(world.device).eval()
    if todo:
        attach_encoder(model, encoder, world)
    written = world.share(partial(extract_share, model, encoding, args, world), todo)

    failed = len(failures) + written.count(False)
    notice(f"wrote {sum(written):,} files in {args.out}" + (f"; {failed:,} inputs failed" if failed else ""))
    return 1 if failed else 0


def bag_of(source: Source, encoding: Encoding, args: argparse.Namespace) -> Bag:
    assert encoding.size and encoding.mpp
    return open_bag(source, encoding.size, encoding.mpp, args.slide_mpp if source.kind == "slide" else None)


def origin_of(source: Source, bag: Bag) -> Origin | None:
    """What the features are made from. --slide-mpp counts only where the file has no scale of its own."""
    return Origin.of(source, bag.assumed_mpp(), given={})


def not_yet_done(sources: Sequence[Source], encoding: Encoding, args: argparse.Namespace) -> list[Source]:
    """Those whose file is missing, cut off or out of date. A file that holds anything else is never replaced."""
    todo = []
    for source in sources:
        path = args.out / f"{source.id}.h5"
        try:
            header = read_header(path)
        except NoBag:
            header = Header(0, 0)
        except (FileNotFoundError, InputError):  # it is missing, or cut off
            todo.append(source)
            continue

        if not header.origin:
            raise InputError(f"{path} is not a file of extract.py, and would be replaced; use another --out")
        if header.encoding.differs_from(encoding):
            raise InputError(f"{path} holds features by {header.encoding}, not by {encoding}; use another --out")
        earlier = Origin(**header.origin)
        now = origin_of(source, bag_of(source, encoding, args))
        if now and now.is_another_input(earlier):
            raise InputError(
                f"{path} is of a slide in {earlier.folder}, and the {source.id!r} in {now.folder} differs; "
                "rename one, or use another --out"
            )
        if now is None or now.outdates(earlier):
            todo.append(source)

    remove_partial_files([args.out / f"{source.id}.h5" for source in sources])
    return todo


def extract_share(
    model: PatchModel, encoding: Encoding, args: argparse.Namespace, world: World, sources: Sequence[Source]
) -> Iterator[bool]:
    """Whether each slide was written. One that fails is named, and the rest go on."""

    def with_tissue_found(source: Source) -> Bag:
        bag = bag_of(source, encoding, args)
        with suppress(*INPUT_ERRORS):  # its turn says why
            len(bag)
        return bag

    progress = Progress("slides", len(sources))
    bags = world.ahead(with_tissue_found, sources, at_most=1)
    for done, (source, bag) in enumerate(zip(sources, bags, strict=True), 1):
        path = args.out / f"{source.id}.h5"
        try:
            header = extract_slide(model, encoding, source, bag, path, world)
        except INPUT_ERRORS as error:
            why = str(error).replace("--mpp", "--slide-mpp")  # the flag's name here
            say(f"error: {path} is not written: {why}")
            yield False
        else:
            emit(f"{printable(path.as_posix())}\t{header.patches:,} patches\n")
            for warning in [*header.warnings, *header.notes, *bag.notes()]:
                say(f"{source.id}: {warning}")
            yield True
        progress.update(done, "extracting")


@torch.no_grad()
def extract_slide(model: PatchModel, encoding: Encoding, source: Source, bag: Bag, path: Path, world: World) -> Header:
    """Every patch, by the path that a model of --preset whole takes."""
    origin = origin_of(source, bag)
    stream = Stream(bag, views=1, mapper=world.ahead)
    path.parent.mkdir(parents=True, exist_ok=True)

    # The features wait on disk, so that memory does not grow with the slide. A kill leaves nothing of that file.
    with tempfile.TemporaryFile(dir=path.parent) as rows:
        with world.autocast():
            for patches in patches_of(model, stream, world, progress=True):
                features = patches.features.cpu()
                if not features.isfinite().all():
                    raise overflow(bag)
                rows.write(features.numpy().tobytes())
        coverage = coverage_of(stream)
        refuse_blank(bag, coverage)

        # What would make this slide's caption uncertain is kept, to do the same for its features.
        assert origin is not None
        header = Header(
            patches=len(coverage.used),
            width=model.feature_width,
            encoding=encoding,
            warnings=[*unread_tissue(coverage), *bag.warnings()],
            notes=unreadable_files(coverage),
            origin=vars(origin),
        )
        coords = None
        if isinstance(bag, SlideFile):
            coords = bag.places[coverage.used]
            with bag.open() as slide:
                header = header._replace(
                    span=slide.span, corner=slide.origin, slide_size=slide.dimensions, slide_mpp=slide.mpp
                )
        write_whole(path, lambda file: write_features(file, source.id, header, rows, coords))
    return header


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    return run_in_world(lambda world: extract(args, world), args.device, args.precision, "Use --device cpu.")


if __name__ == "__main__":
    sys.exit(main())
