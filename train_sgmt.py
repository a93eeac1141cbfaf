"""Train SGMT, the pathology slide captioner.

python train_sgmt.py                                          the demo, on drawn slides
python train_sgmt.py --data biopsies/ --preset fast           a frozen ResNet-18, for a laptop
torchrun --nproc-per-node 2 train_sgmt.py --data gastric/     the paper's recipe
"""

import argparse
import copy
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from caption import Reading, encode_slides, judge, read_slides
from data.bags import Bag, Cached, Plan, pixels_of, read_rows, sample
from data.demo import draw_slides, drawn
from data.slides import Source, find_table, match_table, open_bag, usual_size
from data.split import split_hash, split_rows
from data.tables import SlideRow, read_slide_table
from data.vocab import Vocab
from engine.cache import FeatureCache
from engine.console import notice, say
from engine.devices import World, run_in_world
from engine.evidence import mosaic
from engine.files import content_digest, digest
from engine.fit import Stage, fit, warm_cosine
from engine.flags import COUNT, MPP, REAL, SHARE, WHOLE, TrainingParser, number
from engine.report import Case, publish
from engine.run import Run, open_run
from metrics.baselines import format_scoreboard
from metrics.diagnosis import learn_rule
from metrics.summary import is_right, item_scores, quick_scores, slide_summary
from nets.checkpoint import Checkpoint
from nets.convnet import fold_batch_norm
from nets.doubt import Doubt, coverage_curve
from nets.sgmt import SGMT, SGMTConfig
from nets.voting import stack_draws
from nets.weights import load_strict, read_weights

T = TypeVar("T")


def flags() -> TrainingParser:
    parser = TrainingParser("sgmt", __doc__, "captions.csv (id,subtype,text) beside patches, slide files or features")
    fixed, goal, free = (partial(parser.flag, part) for part in ("fixed", "goal", "free"))
    fixed("--train-patches", COUNT, 32, "M: the most patches of a slide in a training step")
    fixed("--subtype-token", bool, True, "predict the subtype from a token that the decoder attends to")
    fixed("--beta", REAL, 1.0, "weight of the subtype loss")
    fixed("--mpp", MPP, 0.5, "the patches' microns per pixel, at which slide files are read; 0.5 is 20x")
    fixed("--slide-mpp", MPP, None, "microns per pixel of slide files that do not record it")
    fixed("--patch-size", number(int, 8, 4096), None, "in pixels [the patches' own, or 300 for slide files]")
    fixed("--backbone", ("resnet18", "tiny"), ("resnet18", "resnet18", "tiny"), "gives a token for each patch")
    fixed(
        "--weights",
        str,
        ("torchvision:resnet18", "timm/resnet18.a1_in1k", "random"),
        "the backbone's: a Hugging Face name, torchvision:NAME, a file, or random",
    )
    fixed(
        "--freeze",
        ("nothing", "batchnorm", "backbone"),
        ("nothing", "backbone", "nothing"),
        "a frozen backbone's features are cached",
    )
    fixed("--stages", ("4", "3", "23", "34", "234", "1234"), ("4", "23", "4"), "ResNet's stages pooled into a token")
    fixed(
        "--views", number(int, 1, 8), None, "flips and turns to draw from [8, or 1 if over 10,000 patches are cached]"
    )
    fixed("--width", COUNT, (512, 128, 64), "of the transformer")
    fixed("--heads", COUNT, (8, 4, 4), "attention heads")
    fixed("--hidden", COUNT, (2048, 256, 128), "feed-forward width")
    fixed("--layers", COUNT, (6, 1, 2), "in the encoder, and in the decoder")
    fixed("--dropout", SHARE, (0.1, 0.1, 0.0), "in the transformer")
    fixed("--feature-dropout", SHARE, (0.0, 0.5, 0.0), "on the backbone's features")
    fixed("--keep", ("last", "best"), ("last", "best", "best"), "which epoch's weights: best is by validation")
    goal("--epochs", COUNT, (40, 40, 14), "passes over the training slides")
    goal("--infer-patches", COUNT, 64, "αM: the most patches in a vote")
    goal("--votes", COUNT, 10, "draws that vote on a caption; 1 is no voting")
    goal("--pool", WHOLE, 0, "votes share this many encoded patches; with 0 each draws afresh")
    goal("--beam", COUNT, 1, "beam width; 1 is greedy")
    goal("--caution", REAL, 1.5, "validation slides to call uncertain, for each one that is wrong")
    free("--batch", COUNT, (2, 16, 4), "slides a rank")
    free("--lr", REAL, (1e-5, 1e-3, 2e-3), "peak learning rate")
    free("--schedule", ("constant", "cosine"), ("constant", "cosine", "cosine"), "of the learning rate")
    free("--weight-decay", REAL, (0.01, 0.1, 0.01), "AdamW's")
    return parser


@dataclass(frozen=True)
class Slide:
    row: SlideRow
    bag: Bag


def open_slides(rows: Sequence[SlideRow], bags: Sequence[Bag], world: World) -> list[Slide]:
    """The slides that can be read. Ranks share the search for tissue, whose result stays with the bag."""

    def check(bag: Bag) -> Bag | None:
        try:
            sample(bag, Plan(1), 0)
            return bag
        except (ValueError, OSError) as error:
            say(f"left out {bag.id}: {str(error).replace('--mpp', '--slide-mpp')}")
            return None

    checked = world.share(lambda mine: world.ahead(check, mine), bags)
    return [Slide(row, bag) for row, bag in zip(rows, checked, strict=True) if bag is not None]


def new_model(args: argparse.Namespace, vocab: Vocab, subtypes: int, longest: int, features: int) -> SGMT:
    sizes = {item.name: getattr(args, item.name) for item in fields(SGMTConfig) if hasattr(args, item.name)}
    sizes["stages"] = tuple(map(int, args.stages))
    sizes |= {"backbone": "none", "features": features} if features else {}
    torch.manual_seed(args.seed)
    model = SGMT(SGMTConfig(len(vocab), subtypes, length=longest + 1, **sizes))
    if args.weights != "random" and not features:
        load_strict(model.backbone, read_weights(args.weights), args.weights)
    return model


def cached(
    model: SGMT, slides: list[Slide], sources: dict[str, Source], pre: dict[str, Any], root: Path, world: World
) -> list[Slide]:
    """The slides with a frozen backbone's features, in every orientation, in place of their pixels."""
    bags, model = [slide.bag for slide in slides], copy.deepcopy(model).eval()
    firsts = list(accumulate(map(len, bags), initial=0))
    files = [file for bag in bags for file in sources[bag.id].files]
    cache = FeatureCache(root, model.backbone, files, (pre, model.config.stages, firsts))
    fold_batch_norm(model.backbone)

    def compute(block: tuple[np.ndarray, np.ndarray]) -> Tensor:
        pixels, unreadable = (world.send(torch.from_numpy(part)) for part in block)
        views = torch.arange(pre["views"], device=world.device).expand(len(pixels), -1).T
        features = torch.stack([model.features(pixels, view) for view in views], dim=1)  # [patches, views, width]
        return features.masked_fill(unreadable[:, None, None], torch.nan)

    cache.build(firsts[-1], partial(read_rows, bags, firsts, pre["size"]), compute, world)
    return [
        replace(s, bag=Cached(s.bag.id, s.bag, first, cache.read)) for s, first in zip(slides, firsts, strict=False)
    ]


def raising(outcomes: Iterator[T | Exception]) -> Iterator[T]:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome


@dataclass
class Examiner:
    """Runs the model over slides as caption.py does, with the ranks sharing them."""

    checkpoint: Checkpoint
    model: SGMT
    plan: Plan
    world: World

    def each(self, slides: Sequence[Slide], keep: Callable[[Reading], T], **changes: int) -> list[T]:
        plan, decoding = self.plan._replace(**changes), self.checkpoint.decoding

        def work(bags: Sequence[Bag]) -> Iterator[T]:
            readings = read_slides(self.model, bags, plan, decoding["seed"], self.world, decoding["beam"])
            return map(keep, raising(readings))

        return self.world.share(work, [slide.bag for slide in slides])

    def features(self, slides: Sequence[Slide]) -> Tensor:
        """Of some 20,000 patches, as many from each slide."""
        slides = slides[:: len(slides) // 5000 + 1]
        self.model.eval()
        each = min(64, 20_000 // len(slides))
        votes = max(1, min(8, each * len(slides) // sum(len(slide.bag) for slide in slides)))  # small bags, turned
        plan, seed = Plan(each, votes, self.plan.views), self.checkpoint.decoding["seed"]

        def work(bags: Sequence[Bag]) -> Iterator[Tensor]:
            return (features.cpu() for *_, features in raising(encode_slides(self.model, bags, plan, seed, self.world)))

        return torch.cat(self.world.share(work, [slide.bag for slide in slides]))

    def quick_scores(self, slides: Sequence[Slide], **changes: int) -> dict[str, float]:
        """With one vote."""
        vocab, rows, names = Vocab(**self.checkpoint.vocabulary), [s.row for s in slides], self.checkpoint.subtypes
        ballots = self.each(slides, lambda reading: reading.ballot, votes=1, **changes)
        scores = quick_scores(self.checkpoint.rule, [vocab.decode(ballot.captions[0][0]) for ballot in ballots], rows)
        if names:
            truth = torch.tensor([subtype_id(names, row) for row in rows])
            logits = torch.stack([ballot.logits for ballot in ballots if ballot.logits is not None])
            scores["subtype"] = float((logits.argmax(1) == truth).float().mean())
            scores["subtype_probability"] = float((logits.softmax(1)[range(len(rows)), truth] * (truth >= 0)).mean())
        return scores

    def calibrate(self, train: Sequence[Slide], val: Sequence[Slide], caution: float) -> None:
        """Learn what training patches look like, and set the thresholds of doubt on the validation slides."""
        if not val:
            notice("there are no validation slides, so doubt is calibrated on training slides and means little")
        slides, vocab, names = val or train, Vocab(**self.checkpoint.vocabulary), self.checkpoint.subtypes
        doubt = Doubt.of_features(self.features(train))
        ballots, distances = zip(*self.each(slides, lambda r: (r.ballot, doubt.distance(r.features))), strict=True)
        captions = [vocab.decode(ballot.captions[0][0]) for ballot in ballots]
        right = [is_right(self.checkpoint.rule, text, s.row) for text, s in zip(captions, slides, strict=True)]
        doubt.calibrate(ballots, distances, [subtype_id(names, slide.row) for slide in slides], right, caution)
        if doubt.threshold > 1:
            notice(f"only {fmean(right):.0%} of validation slides are right, so every caption will be uncertain")
        self.checkpoint.doubt = vars(doubt)


def subtype_id(names: list[str], row: SlideRow) -> int:
    return names.index(row.subtype) if row.subtype in names else -1


def training_stage(examiner: Examiner, train: list[Slide], val: list[Slide], args: argparse.Namespace) -> Stage:
    model, vocab = examiner.model, Vocab(**examiner.checkpoint.vocabulary)
    plan, reported = Plan(args.train_patches, views=examiner.plan.views), set[str]()

    def load(chosen: list[int], epoch: int) -> list[Tensor]:
        """Asymmetric masking: a fresh draw of at most M patches from each slide."""
        samples = [sample(train[i].bag, plan, args.seed, epoch, 1) for i in chosen]
        rows = [train[i].row for i in chosen]
        for why in {why for one in samples for why in one.unreadable} - reported:
            reported.add(why)
            say(f"left out {why}")
        return [
            torch.from_numpy(np.concatenate([one.inputs for one in samples])),
            torch.from_numpy(np.concatenate([one.views for one in samples])),
            stack_draws([torch.from_numpy(one.draws) for one in samples], [len(one.views) for one in samples]),
            torch.tensor(vocab.pack([[row.text] for row in rows])),
            torch.tensor([subtype_id(examiner.checkpoint.subtypes, row) for row in rows]),
        ]

    def loss(inputs: Tensor, views: Tensor, draws: Tensor, rows: Tensor, subtypes: Tensor) -> dict[str, Tensor]:
        return {"loss": model.loss(model.features(inputs, views), draws, rows, subtypes, args.beta)}

    def validate() -> dict[str, float]:
        """On a few dozen slides BLEU alone picks a lucky epoch, so the true subtype's probability steadies it."""
        scores = examiner.quick_scores(val)
        return {"score": fmean([scores["BLEU_4"], scores.get("subtype_probability", scores["BLEU_4"])])} | scores

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Stage(
        name="sgmt",
        unit="slides",
        items=len(train),
        load=load,
        loss=loss,
        validate=validate if val else dict,
        groups=[{"params": trained, "lr": args.lr, "weight_decay": args.weight_decay}],
        schedule=partial(warm_cosine, epochs=args.epochs) if args.schedule == "cosine" else lambda _: 1.0,
        keep_best=args.keep == "best",
        **{name: getattr(args, name) for name in ("epochs", "batch", "accumulate", "clip", "seed", "save_every")},
    )


def report(run: Run, examiner: Examiner, parts: dict[str, list[Slide]], log: list[dict[str, Any]]) -> None:
    """The test split beside baselines that never see the slide, with its doubt and the paper's Figure 2b."""
    test, checkpoint = parts["test"], examiner.checkpoint
    rows, bags = [slide.row for slide in test], {slide.bag.id: slide.bag for slide in test}
    results = examiner.each(test, partial(judge, checkpoint))
    limits = [2**i for i in range(8) if 2**i < 2 * max(map(len, bags.values()), default=0)]
    sweep = [{"patches": limit} | examiner.quick_scores(test, patches=limit) for limit in limits]
    if run.world.rank > 0:
        return
    captions, references = [result["caption"] for result in results], [[row.text] for row in rows]
    scores: dict[str, Any] = {"split_hash": split_hash({s.row.id: part for part in parts for s in parts[part]})}
    if test:
        scores |= slide_summary(checkpoint.rule, results, rows, [slide.row for slide in parts["train"]], notice)
        right = list(map(partial(is_right, checkpoint.rule), captions, rows))
        scores["doubt"]["curve"] = [point[1:] for point in coverage_curve([r["confidence"] for r in results], right)]
        scores["patch_limits"] = sweep

    def show(name: str) -> Image.Image | None:
        bag = bags[name]
        pixels = pixels_of(bag.pixels if isinstance(bag, Cached) else bag, list(range(0, len(bag), len(bag) // 9 + 1)))
        return mosaic(list(pixels.values()))[0] if pixels else None

    cases = list(map(Case, bags, bags, captions, references, item_scores(captions, references)))
    publish(run, checkpoint.about, scores, log, cases, show)
    if test:
        print(format_scoreboard(scores["systems"]))


def train(parser: TrainingParser, args: argparse.Namespace, world: World) -> None:
    table = find_table(args.data or drawn(Path("datasets/demo-slides"), draw_slides, notice))
    rows = sorted(read_slide_table(table, notice), key=lambda row: row.id)
    sources = match_table(table, [row.id for row in rows], notice)
    rows = [row for row in rows if row.id in sources]
    fingerprint = digest([rows, content_digest([file for row in rows for file in sources[row.id].files])])
    with open_run(args.out, parser.settings(args, fingerprint), world) as run:
        if run.finished:
            return
        kind = sources[rows[0].id].kind
        features = usual_size(sources.values()) if kind == "features" else 0
        size = args.patch_size or (usual_size(sources.values()) if kind == "patches" else 300)
        input_mpp = args.slide_mpp if kind == "slide" else None
        slides = open_slides(rows, [open_bag(sources[r.id], size, args.mpp, input_mpp, features) for r in rows], world)
        split = split_rows(rows, args.seed, notice)
        run.write_csv("split.csv", [("id", "split"), *((slide.row.id, split[slide.row.id]) for slide in slides)])
        seen = [slide.row for slide in slides if split[slide.row.id] == "train"]
        if not seen:
            raise ValueError(f"{table}: no training slide can be read; mend the files named above")

        vocab = Vocab.build([row.text for row in seen], written=True)
        labelled = [(row.text, row.subtype) for row in seen if row.subtype]
        subtypes = sorted({subtype for _, subtype in labelled}) if args.subtype_token else []
        rule = learn_rule(*zip(*labelled, strict=True)) if labelled else None
        model = new_model(args, vocab, len(subtypes), max(len(vocab.encode(row.text)) for row in seen), features)
        model.to(world.device)

        frozen = args.freeze == "backbone" and not features
        views = 1 if features else args.views or (1 if frozen and sum(len(s.bag) for s in slides) > 10_000 else 8)
        pre = {"size": size, "mpp": args.mpp, "views": views}
        slides = cached(model, slides, sources, pre, args.cache, world) if frozen else slides
        parts = {part: [s for s in slides if split[s.row.id] == part] for part in ("train", "val", "test")}
        notice("{} slides to train on, {} to validate, {} to test".format(*map(len, parts.values())) + f"; on {world}")

        decoding = {"patches": args.infer_patches} | {
            key: getattr(args, key) for key in ("votes", "pool", "beam", "seed")
        }
        about = {"data": table.resolve().parent.name, "items": f"{len(seen):,} slides", "demo": args.demo}
        checkpoint = Checkpoint(model, vocab.to_dict(), pre, decoding, about, subtypes, rule)
        examiner = Examiner(checkpoint, model, Plan(args.infer_patches, args.votes, views, args.pool), world)
        if frozen or features:
            model.set_feature_scale(examiner.features(parts["train"]))
        if args.compile:
            model.backbone.compile()
        log = fit(model, training_stage(examiner, parts["train"], parts["val"], args), run)

        examiner.calibrate(parts["train"], parts["val"], args.caution)
        run.save("model.pt", checkpoint.to_dict())
        fold_batch_norm(model.backbone)  # as caption.py does, so that it gives the very captions scored here
        report(run, examiner, parts, log)
        if args.data is None and world.rank == 0 and not Path("slide_dir").exists():
            shutil.copytree(table.parent / parts["test"][0].row.id, "slide_dir")
            notice("an unseen slide is in slide_dir/; try: python caption.py slide_dir/")


def main(argv: list[str] | None = None) -> int:
    parser = flags()
    args = parser.parse(argv)
    advice = "Lower --batch and raise --accumulate, or lower --train-patches."
    return run_in_world(partial(train, parser, args), args.device, args.precision, advice)


if __name__ == "__main__":
    sys.exit(main())
