"""PTSN's rows in bench/speed.py."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torchvision import transforms

from plaincap.engine.devices import World
from plaincap.engine.infer.photos import Replayed
from plaincap.engine.train.augment import augment
from plaincap.metrics.reward import Reward
from plaincap.nets.backbones import IMAGENET
from plaincap.nets.layers import END, PAD
from plaincap.nets.ptsn import PTSN, Ensemble, PTSNConfig

from .contenders import agree, captions, floor, for_inference, padded, stock_trainer, stocks, trainer
from .stock import StockPTSN, peer
from .timing import Contender, Row, Work, cold_row

# The sizes of the paper and of its data set
WORDS = 10_201
LENGTH = 20  # of a caption, in words
SIDE = 224  # of a photo, in pixels
PROTOTYPE_WIDTH = 512
BEAM = 5
REFERENCES = 5  # captions of each photo
TRAIN_PHOTOS = 10  # in a training step
TRAIN_CAPTIONS = TRAIN_PHOTOS * REFERENCES

# How many photos are captioned at once, with a row for each number
CPU_BATCHES = (10,)
GPU_BATCHES = (1, 50)

PHOTOS = 50  # enough for the largest batch
DOCUMENTS = 1000  # photos whose captions set the reward's word weights


class PTSNBench:
    """Our model, the stock one with the same weights and transformers' peer, and the rows that time them."""

    def __init__(self, world: World, compiled: bool = True) -> None:
        self.compiled = compiled  # the floor, on a GPU
        self.world = world
        self.device = world.device
        self.gpu = world.device.type == "cuda"

        # The three models
        model = PTSN(PTSNConfig(words=WORDS, length=LENGTH))
        levels = [torch.randn(count, PROTOTYPE_WIDTH) / PROTOTYPE_WIDTH**0.5 for count in model.config.prototypes]
        model.set_prototypes(levels)
        self.stock = StockPTSN(model).to(self.device).eval()
        self.peer = peer(model).to(self.device)
        self.model = model.to(self.device).eval()

        # Ours as caption.py runs it, with and without --graphs
        self.prepared = for_inference(self.model, world)
        with world.autocast():
            ensemble = Ensemble([self.prepared], BEAM)
        self.replayed = Replayed(lambda inputs: ensemble.search(inputs).tokens[:, 0])

        # The photos: as bytes for ours, and normalised for the others
        self.photos = torch.randint(256, (PHOTOS, SIDE, SIDE, 3), dtype=torch.uint8)
        self.floats = model.intake.normalise(self.photos.to(self.device)).contiguous().cpu()
        self.rand_augment = transforms.RandAugment()

        # Their captions
        self.texts = captions(DOCUMENTS * REFERENCES, WORDS, lengths=(8, 15))
        self.references = [self.texts[i : i + REFERENCES] for i in range(0, len(self.texts), REFERENCES)]

    def our_captions(self, batch: int, run: Callable[[list[Tensor]], Tensor]) -> object:
        """Send the photos to the device, search with `run`, and bring the tokens back."""
        with self.world.autocast():
            return run([self.world.send(self.photos[:batch])]).tolist()

    @torch.no_grad()
    def stock_captions(self, batch: int, precision: AbstractContextManager) -> Tensor:
        """Caption the photos. Returns the beams' scores."""
        with precision:
            memory = self.stock(self.floats[:batch].to(self.device))
            _, scores = self.stock.decoder.search(memory, BEAM)
        return scores

    def peer_captions(self, batch: int) -> object:
        """Caption the photos with transformers' `generate`."""
        with self.world.autocast():
            return self.peer.generate(
                self.floats[:batch].to(self.device),
                num_beams=BEAM,
                min_new_tokens=LENGTH,
                max_new_tokens=LENGTH,
                decoder_start_token_id=END,
                eos_token_id=END,
                pad_token_id=PAD,
                use_cache=True,
            )

    def backbone_alone(self, batch: int, backward: bool = False) -> Work:
        """The floor for so many photos."""
        backbones = [self.model.backbone, self.stock.backbone]
        return floor(backbones, self.floats[:batch], self.world, backward, self.compiled)

    def packed_rows(self, photos: int) -> Tensor:
        """Our training captions: one row a photo, which holds all of its captions with END between them."""
        rows = []
        for texts in self.references[:photos]:
            row = list(texts[0])
            for text in texts[1:]:
                row += [END, *text]
            rows.append(row)
        return padded(rows)

    def stock_photos(self, count: int) -> Tensor:
        """Stock's training photos: augmented one by one on the CPU, then normalised."""
        augmented = [self.rand_augment(photo.permute(2, 0, 1)) for photo in self.photos[:count]]
        return transforms.functional.normalize(torch.stack(augmented) / 255, *IMAGENET).to(self.device)

    @torch.no_grad()
    def check_search(self) -> None:
        """Raise unless our beams run to their full length and have stock's scores."""
        with self.world.autocast():
            memory = self.prepared.encode(self.photos[:1].to(self.device))
            tokens, scores = self.prepared.search(memory, BEAM)
        assert tokens.size(2) == LENGTH
        agree(scores, self.stock_captions(1, nullcontext()), self.world)

    @torch.no_grad()
    def check_loss(self) -> None:
        """Raise unless our loss on one photo's packed row is stock's on its captions one by one."""
        memory = self.stock(self.floats[:1].to(self.device)).expand(REFERENCES, -1, -1)
        log_probs = self.stock.decoder.log_probs(padded(self.references[0]).to(self.device), memory)
        first_row = self.packed_rows(TRAIN_PHOTOS)[:1]
        loss = self.model.cross_entropy(self.photos[:1].to(self.device), first_row.to(self.device))
        agree(loss, -log_probs.mean(), self.world)

    def captioning_row(self, batch: int) -> Row:
        """From photos in memory to captions, against stock, the peer and the backbone alone."""

        def ours() -> object:
            return self.our_captions(batch, self.replayed.function)

        def ours_with_graphs() -> object:
            return self.our_captions(batch, self.replayed)

        contenders = {
            "ours": Contender(ours, batch),
            **stocks(lambda precision: self.stock_captions(batch, precision), batch, self.world),
            "peer": Contender(lambda: self.peer_captions(batch), batch),
            "floor": Contender(self.backbone_alone(batch), batch),
        }
        if self.gpu:
            for _ in range(4):  # the third call records the graph, and the fourth replays it
                assert ours_with_graphs() == ours()
            contenders["ours, --graphs"] = Contender(ours_with_graphs, batch)
        return Row(f"PTSN Swin-B, beam {BEAM}, {LENGTH} words, batch {batch}", "photos", contenders)

    def cross_entropy_row(self, training_floor: Work) -> Row:
        """One step of the first stage. Ours runs the backbone once a photo, and stock once a caption."""
        model = self.model.train()
        stock = self.stock.train()
        photos = self.photos[:TRAIN_PHOTOS]
        rows = self.packed_rows(TRAIN_PHOTOS)
        stock_count = TRAIN_CAPTIONS if self.gpu else 10  # stock's activations for 50 would take some 12 GB

        def loss(photos: Tensor, rows: Tensor) -> Tensor:
            return model.cross_entropy(augment(photos), rows)

        def stock_loss() -> Tensor:
            stock_rows = padded(self.texts[:stock_count]).to(self.device)
            memory = stock(self.stock_photos(stock_count))
            return -stock.decoder.log_probs(stock_rows, memory).mean()

        step = trainer(model, loss, self.world)
        contenders = {
            "ours": Contender(lambda: step(photos, rows), TRAIN_CAPTIONS),
            **stocks(stock_trainer(stock, stock_loss, self.world), stock_count, self.world),
        }
        if self.gpu:
            contenders["floor"] = Contender(training_floor, TRAIN_CAPTIONS)
        return Row("PTSN cross-entropy", "captions", contenders)

    def self_critical_row(self, training_floor: Work) -> Row:
        """One step of the second stage: search, reward the beams, and train on them."""
        model = self.model.train()
        stock = self.stock.train()
        photos = self.photos[:TRAIN_PHOTOS]
        reward = Reward(self.references, END)

        def rewards(tokens: Tensor) -> Tensor:
            return torch.from_numpy(reward(range(TRAIN_PHOTOS), tokens.numpy()))

        def loss(photos: Tensor) -> Tensor:
            return model.self_critical(augment(photos), rewards, BEAM)[0]

        def stock_loss() -> Tensor:
            memory = stock(self.stock_photos(TRAIN_PHOTOS))
            tokens, _ = stock.decoder.eval().search(memory, BEAM)
            torch.clear_autocast_cache()  # the search cached its casts of the weights without gradients

            # A beam's advantage is its reward less the mean of its photo's beams.
            beam_rewards = rewards(tokens[:, 1:].reshape(TRAIN_PHOTOS, BEAM, -1).cpu()).to(self.device)
            advantages = beam_rewards - beam_rewards.mean(1, keepdim=True)
            log_probs = stock.decoder.train().log_probs(tokens, memory.repeat_interleave(BEAM, 0))
            return -(advantages.flatten() * log_probs).mean()

        step = trainer(model, loss, self.world)
        samples = torch.randint(END + 1, WORDS, (TRAIN_PHOTOS, BEAM, LENGTH))
        contenders = {
            "ours": Contender(lambda: step(photos), TRAIN_PHOTOS),
            **stocks(stock_trainer(stock, stock_loss, self.world), TRAIN_PHOTOS, self.world),
            "floor": Contender(training_floor, TRAIN_PHOTOS),
            "reward alone": Contender(lambda: rewards(samples), TRAIN_PHOTOS),
        }
        return Row("PTSN self-critical", "photos", contenders)


def ptsn_rows(folder: Path, world: World, compiled: bool) -> Iterator[Row]:
    """Time each row before asking for the next: the last two put the models into training mode."""
    bench = PTSNBench(world, compiled)
    if bench.gpu:
        one_batch = Contender(lambda: bench.our_captions(PHOTOS, bench.replayed.function), PHOTOS)
        yield cold_row(f"PTSN Swin-B, beam {BEAM}, batch {PHOTOS}", "photos", one_batch)
    bench.check_search()
    for batch in GPU_BATCHES if bench.gpu else CPU_BATCHES:
        yield bench.captioning_row(batch)

    # The floor copies the backbone, so it is made before the backbone is compiled.
    bench.check_loss()
    training_floor = bench.backbone_alone(TRAIN_PHOTOS, backward=True)
    if compiled:
        bench.model.backbone.compile()
    yield bench.cross_entropy_row(training_floor)
    yield bench.self_critical_row(training_floor)
