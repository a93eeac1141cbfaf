"""What bench.gpu_check tries on any GPU machine: drawn data and random weights, so nothing to install or download.

Each trial raises if something is wrong, and else returns its figures as rows of a table.
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import plaincap
import plaincap.extract as extract
import plaincap.train_ptsn as train_ptsn
import plaincap.train_sgmt as train_sgmt
from plaincap.data.demo import draw_scenes, draw_slides
from plaincap.data.features import read_features, read_header
from plaincap.data.vocab import Vocab
from plaincap.engine.devices import PRECISIONS, World
from plaincap.engine.train.loop import Updater
from plaincap.nets.checkpoint import Checkpoint, load_checkpoint
from plaincap.nets.encoders import NamedEncoder
from plaincap.nets.ptsn import PTSN
from plaincap.nets.vit import ViT, ViTConfig

TRAINING = {
    "sgmt": ["--patch-size", "300", "--min-patients", "1"],
    "ptsn": ["--word-vectors", "cooccurrence", "--concepts", "all", "--min-count", "1", "--scst-epochs", "1"],
}
COMPARED = 4  # inputs that the CPU captions too
LOSS_TOLERANCE = 0.05  # of the CPU's loss
LEAST_COSINE = 0.99
PATCH = 224


class Figure(NamedTuple):
    what: str
    ours: str
    beside: str = ""  # the CPU in fp32, or the backbone alone


class Scale(NamedTuple):
    """How much work the trials do."""

    items: int  # slides, or photos
    repeats: int  # of each timing
    flags: Sequence[str]  # more for training


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after a first run that loads the kernels."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def drawn_data(kind: str, scratch: Path, items: int) -> tuple[Path, list[Path]]:
    """The data set, and its inputs."""
    data = scratch / kind
    if not data.exists() and kind == "sgmt":
        draw_slides(data, slides=items, patches=(items // 2, items))
    elif not data.exists():
        draw_scenes(data, scenes=items)
    return data, sorted(data.glob("slide-*" if kind == "sgmt" else "images/*"))


def batch_for(checkpoint: Checkpoint, items: int) -> list[torch.Tensor]:
    """The arguments of the model's loss, beginning with the pixels. It is the paper's batch, if `items` allow."""
    vocab = Vocab(**checkpoint.vocabulary)
    text = " ".join(word.strip() for word in vocab.words[-6:])
    size = checkpoint.preprocessing["size"]
    count = min(items, 10) if isinstance(checkpoint.model, PTSN) else 2 * min(items // 2, 32)
    pixels = torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if isinstance(checkpoint.model, PTSN):
        return [pixels, torch.tensor(vocab.pack([[text] * 5] * count))]
    return [pixels, torch.arange(count).view(2, -1), torch.tensor(vocab.pack([[text]] * 2)), torch.tensor([0, 0])]


def model_trial(kind: str, precision: str, scratch: Path, scale: Scale) -> list[Figure]:
    """Train with the paper's preset, caption, compare with the CPU, and time both beside the backbone."""
    data, inputs = drawn_data(kind, scratch, scale.items)
    run = scratch / f"{kind}-{precision}"
    flags = ["--data", str(data), "--out", str(run), "--preset", "paper", "--weights", "random", "--epochs", "2"]
    flags += [*TRAINING[kind], "--device", "cuda", "--precision", precision, *scale.flags]
    assert (train_sgmt if kind == "sgmt" else train_ptsn).main(flags) == 0, "training failed"

    # The two devices must agree on a loss. A model this young may well tip to another word.
    world = World(torch.device("cuda", 0), PRECISIONS[precision])
    checkpoint = load_checkpoint(run / "model.pt")
    model: Any = checkpoint.model
    batch = batch_for(checkpoint, scale.items)
    with torch.no_grad():
        cpu_loss = float(model(*batch))
        model.to(world.device)
        with world.autocast():
            gpu_loss = float(model(*map(world.send, batch)))
    assert abs(gpu_loss - cpu_loss) <= LOSS_TOLERANCE * cpu_loss, f"the loss is {gpu_loss}, and {cpu_loss} on the CPU"

    options = {"votes": 2} if kind == "sgmt" else {}
    on_gpu = plaincap.load(run / "model.pt", "cuda", precision)
    on_cpu = plaincap.load(run / "model.pt", "cpu", "fp32")
    pairs = list(zip(*(one.caption_all(inputs[:COMPARED], **options) for one in (on_gpu, on_cpu)), strict=True))
    assert all(result.status != "error" for pair in pairs for result in pair), "captioning failed"
    same = sum(ours.caption == theirs.caption for ours, theirs in pairs)

    # Captioning reads files, and the backbone alone does not.
    pixels = world.send(batch[0])

    @torch.no_grad()
    def backbone_forward() -> None:
        with world.autocast():
            model.features(pixels)

    one_vote = {"votes": 1} if kind == "sgmt" else {}
    images = sum(result.patches_used or 1 for result in on_gpu.caption_all(inputs, **one_vote))
    captioning = images / seconds(lambda: list(on_gpu.caption_all(inputs, **one_vote)), scale.repeats)
    forward = len(pixels) / seconds(backbone_forward, scale.repeats)

    def backbone_both_ways() -> None:
        with world.autocast():
            features = model.features(pixels)
        features.float().mean().backward()

    model.train()
    groups = [{"params": list(model.parameters()), "lr": 0.0}]
    update = Updater(model, lambda *parts: {"loss": model(*parts)}, groups, 1.0, world)
    training = len(pixels) / seconds(lambda: update([(batch, 1.0)], 1.0), scale.repeats)
    both_ways = len(pixels) / seconds(backbone_both_ways, scale.repeats)
    return [
        Figure("The loss on one batch", f"{gpu_loss:.4f}", f"{cpu_loss:.4f} on the CPU"),
        Figure("Captions that are the CPU's", f"{same} of {len(pairs)}"),
        Figure("Captioning, images a second", f"{captioning:.4g}", f"{forward:.4g} by the backbone"),
        Figure("A training step, images a second", f"{training:.4g}", f"{both_ways:.4g} by the backbone"),
    ]


def random_encoder(folder: Path, depth: int) -> Path:
    """With DINOv2-small's sizes, as timm publishes one."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.save(
        ViT(ViTConfig(PATCH, patch=14, width=384, depth=depth, heads=6)).state_dict(), folder / "pytorch_model.bin"
    )
    inputs = {"input_size": [3, PATCH, PATCH], "mean": [0.5] * 3, "std": [0.25] * 3}
    (folder / "config.json").write_text(json.dumps({"architecture": "vit_small_patch14_224", "pretrained_cfg": inputs}))
    return folder


def drawn_slide(path: Path, patches: Sequence[Path], across: int) -> Path:
    """One picture, which Pillow reads without OpenSlide."""
    slide = Image.new("RGB", (across * PATCH, across * PATCH))
    for number in range(across**2):
        with Image.open(patches[number % len(patches)]) as patch:
            slide.paste(patch.resize((PATCH, PATCH)), (number % across * PATCH, number // across * PATCH))
    slide.save(path)
    return path


def extract_trial(precision: str, scratch: Path, scale: Scale) -> list[Figure]:
    """extract.py beside its encoder. A small slide's features must be the CPU's."""
    data, _ = drawn_data("sgmt", scratch, scale.items)
    patches = sorted(data.glob("slide-*/*"))
    weights = random_encoder(scratch / "encoder", depth=min(12, scale.items // 4))

    def extracted(slide: Path, device: str, precision: str) -> np.ndarray:
        out = scratch / "features"
        flags = ["--weights", str(weights), "--out", str(out), "--slide-mpp", "0.5"]
        assert extract.main([str(slide), *flags, "--device", device, "--precision", precision]) == 0, "it failed"
        file = out / f"{slide.stem}.h5"
        features = read_features(file, np.arange(read_header(file).patches))
        file.unlink()  # or the next call would skip it
        return features

    small = drawn_slide(scratch / "small.jpg", patches, across=3)
    ours, theirs = (torch.from_numpy(extracted(small, *way)) for way in [("cuda", precision), ("cpu", "fp32")])
    cosine = float(torch.cosine_similarity(ours, theirs).min())
    assert cosine >= LEAST_COSINE, f"a patch's features have a cosine of {cosine:.3f} with the CPU's"

    large = drawn_slide(scratch / "large.jpg", patches, across=max(3, scale.items // 2))
    count = len(extracted(large, "cuda", precision))
    rate = count / seconds(lambda: extracted(large, "cuda", precision), repeats=1)

    world = World(torch.device("cuda", 0), PRECISIONS[precision])
    encoder = NamedEncoder.find(str(weights)).load().to(world.device)
    images = torch.zeros(min(count, 64), 3, PATCH, PATCH, device=world.device)
    with torch.no_grad(), world.autocast():
        alone = len(images) / seconds(lambda: encoder(images), scale.repeats)
    return [
        Figure("The least cosine with the CPU's features", f"{cosine:.4f}"),
        Figure(f"{count:,} patches, loading included, a second", f"{rate:.4g}", f"{alone:.4g} by the encoder"),
    ]
