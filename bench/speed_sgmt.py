"""SGMT's rows in bench/speed.py."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plaincap.data.bags import PatchFiles
from plaincap.data.sampling import Plan, sample
from plaincap.data.vocab import Vocab
from plaincap.engine.devices import World
from plaincap.engine.infer.voting import vote_on_slides
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.layers import END
from plaincap.nets.sgmt import SGMT, SGMTConfig

from .contenders import agree, captions, floor, for_inference, padded, stock_trainer, stocks, trainer
from .stock import Pictures, StockSGMT
from .timing import Contender, Row, cold_row

# The sizes of the paper and of its data set
WORDS = 400
SUBTYPES = 9
SIDE = 300  # of a patch, in pixels
SLIDE_PATCHES = 265  # in an average slide
VOTE_PATCHES = 64  # that one vote reads
VOTES = 10
POOL = 160  # encoded patches that the votes share
BATCH = 2  # slides in a training step
TRAIN_PATCHES = 32  # from each of those


def write_patches(folder: Path) -> list[str]:
    """One slide's JPEG files: pale noise, smoothed by enlarging it."""
    rng = np.random.default_rng(0)
    paths = [str(folder / f"{i}.jpg") for i in range(SLIDE_PATCHES)]
    for path in paths:
        noise = rng.integers(120, 256, (SIDE // 4, SIDE // 4, 3), np.uint8)
        Image.fromarray(noise).resize((SIDE, SIDE)).save(path, quality=90)
    return paths


class SGMTBench:
    """Our model and the stock one, with the same weights, and the rows that time them."""

    def __init__(self, folder: Path, world: World) -> None:
        self.world = world
        self.gpu = world.device.type == "cuda"
        self.paths = write_patches(folder)
        self.slides = 32 if self.gpu else 1  # that one timed call captions
        self.workers = 8 if self.gpu else 0  # of stock's DataLoader

        model = SGMT(SGMTConfig(words=WORDS, subtypes=SUBTYPES))
        model.decoder.head.weight.data[END] = 0  # never the likeliest word, so captions run to their full length
        self.vocabulary = Vocab([f" word{number}" for number in range(WORDS)], written=True).to_dict()
        self.stock = StockSGMT(model).to(world.device).eval()
        self.model = model.to(world.device).eval()
        self.prepared = for_inference(self.model, world)
        self.pixels = torch.randn(VOTE_PATCHES, 3, SIDE, SIDE)  # for the contenders that read no files

    def our_captions(self, patches: int, plan: Plan, slides: int | None = None) -> list[Any]:
        """Caption slides of so many patch files, as caption.py does."""
        bags = [PatchFiles(str(i), self.paths[:patches], SIDE) for i in range(slides or self.slides)]
        decoding = {"patches": plan.patches, "votes": plan.votes, "pool": plan.pool, "beam": 1, "seed": 0}
        checkpoint = Checkpoint(self.prepared, self.vocabulary, {"views": plan.views}, decoding, about={})
        return list(vote_on_slides(checkpoint, bags, self.world))

    @torch.no_grad()
    def stock_captions(self, precision: AbstractContextManager, patches: int = VOTE_PATCHES) -> Tensor:
        """Caption the slides one by one. Returns the last one's subtype logits."""
        pictures = Pictures(self.paths[:patches] * self.slides)
        for slide in torch.utils.data.DataLoader(pictures, patches, num_workers=self.workers):
            with precision:
                memory = self.stock(slide[None].to(self.world.device))
                self.stock.decoder.search(memory, 1)
        return self.stock.head(memory[0, 0].float())

    @torch.no_grad()
    def check(self) -> None:
        """Raise unless ours gives stock's results, on a slide of four patches."""
        patches = 4
        device = self.world.device

        # From files to subtype logits.
        reading = self.our_captions(patches, Plan(patches, views=1))[0]
        agree(reading.logits, self.stock_captions(nullcontext(), patches), self.world)

        # From features to the score of a caption of full length.
        features = torch.randn(patches, self.stock.project.in_features, device=device)
        draws = torch.arange(patches, device=device)[None]
        tokens, scores = self.prepared.search(self.prepared.encode(features, draws)[0])
        stock_inputs = torch.cat([self.stock.token[None], self.stock.project(features)])
        _, stock_scores = self.stock.decoder.search(self.stock.encoder(stock_inputs[None]), 1)
        agree(scores, stock_scores[0], self.world)
        assert tokens.size(1) == self.model.config.length

    def one_vote(self) -> Contender:
        """Ours with a single vote, which two rows time."""
        return Contender(lambda: self.our_captions(VOTE_PATCHES, Plan(VOTE_PATCHES)), self.slides)

    def captioning_row(self, compiled: bool = True) -> Row:
        """From JPEG files to a caption, against stock and the backbone alone."""
        backbone_alone = floor([self.model.backbone, self.stock.backbone], self.pixels, self.world, compiled=compiled)
        contenders = {
            "ours": self.one_vote(),
            **stocks(self.stock_captions, self.slides, self.world),
            "floor": Contender(backbone_alone, 1),
        }
        return Row(f"SGMT, files to caption, {VOTE_PATCHES} patches, one vote", "slides", contenders)

    def voting_row(self) -> Row:
        """What ten votes cost beside one, when they share a pool of encoded patches."""
        plan = Plan(VOTE_PATCHES, VOTES, pool=POOL)
        contenders = {
            "ours": Contender(lambda: self.our_captions(SLIDE_PATCHES, plan), self.slides),
            "one vote": self.one_vote(),
        }
        return Row(f"SGMT, ten votes from a pool of {POOL}, {SLIDE_PATCHES} patches", "slides", contenders)

    def training_row(self, compiled: bool) -> Row:
        """One training step. Ours reads its patches from files, while stock is handed a tensor."""
        world = self.world
        model = self.model.train()
        stock = self.stock.train()
        rows = padded(captions(BATCH, WORDS, lengths=(30, 40)))
        subtypes = torch.tensor([1, 2])

        # Ours: one draw from the bag gives the patches of the whole batch.
        bag = PatchFiles("", self.paths, SIDE)
        draws = torch.arange(BATCH * TRAIN_PATCHES).view(BATCH, TRAIN_PATCHES)

        def load(seed: int) -> list[Tensor]:
            drawn = sample(bag, Plan(BATCH * TRAIN_PATCHES), seed)
            return [torch.from_numpy(drawn.inputs), torch.from_numpy(drawn.views), draws, rows, subtypes]

        def loss(inputs: Tensor, views: Tensor, draws: Tensor, rows: Tensor, subtypes: Tensor) -> Tensor:
            return model(inputs, draws, rows, subtypes, views=views)

        step = trainer(model, loss, world)
        if compiled:
            model.backbone.compile()

        # A GPU takes many steps, so that loading overlaps with them. It also runs without loading, to show the cost.
        steps = 20 if self.gpu else 1
        held = load(0)

        def from_files() -> object:
            return [step(*batch) for batch in world.ahead(load, range(steps))]

        def from_memory() -> object:
            return [step(*held) for _ in range(steps)]

        contenders = {"ours": Contender(from_files, BATCH * steps)}
        if self.gpu:
            contenders["ours, from memory"] = Contender(from_memory, BATCH * steps)

        # Stock
        patches = self.pixels.view(BATCH, TRAIN_PATCHES, 3, SIDE, SIDE)

        def stock_loss() -> Tensor:
            return stock.loss(patches.to(world.device), rows.to(world.device), subtypes.to(world.device))

        contenders |= stocks(stock_trainer(stock, stock_loss, world), BATCH, world)
        return Row(f"SGMT training, batch {BATCH} x {TRAIN_PATCHES} patches", "slides", contenders)


def sgmt_rows(folder: Path, world: World, compiled: bool) -> Iterator[Row]:
    """Time each row before asking for the next: the last one puts the models into training mode."""
    bench = SGMTBench(folder, world)
    if bench.gpu:
        one_slide = Contender(lambda: bench.our_captions(SLIDE_PATCHES, Plan(VOTE_PATCHES, VOTES), slides=1), 1)
        yield cold_row("SGMT, files to caption, ten votes on one slide", "slides", one_slide)
    bench.check()
    yield bench.captioning_row(compiled)
    yield bench.voting_row()
    yield bench.training_row(compiled)
