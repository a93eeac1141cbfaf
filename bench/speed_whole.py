"""The whole-slide rows in bench/speed.py: every patch of a generated slide file, through a ViT like DINOv2-small."""

from collections.abc import Iterator
from pathlib import Path

import torch

from plaincap.data.bags import SlideFile
from plaincap.data.sampling import PIXELS_A_CHUNK, Stream
from plaincap.engine.devices import World
from plaincap.engine.infer.whole import classify
from plaincap.nets.backbones import IMAGENET
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.encoder_files import EncoderConfig
from plaincap.nets.encoders import FOUNDATION, Encoder, NamedEncoder, PatchEncoder
from plaincap.nets.vit import ViTConfig
from plaincap.nets.whole import ClassifierConfig, SlideClassifier

from .contenders import floor, for_inference
from .timing import Contender, Row, cold_row
from .whole_scale import PATCH, write_slide

MPP = 0.5
CPU_PATCHES = 100  # about this many are on the slide
GPU_PATCHES = 5_000
HEADS = (9, *[3] * 20)  # nine diagnoses, and twenty fields of two values
VIT = ViTConfig(patch=14, width=384, heads=6, layer_scale=True)


def random_model() -> SlideClassifier:
    """At the sizes of --preset whole."""
    config = EncoderConfig(VIT, PATCH, IMAGENET.mean, IMAGENET.deviation)
    encoder = vars(NamedEncoder(source="random", sha256="", config=config.to_dict()))
    model = SlideClassifier(ClassifierConfig(HEADS, folds=5, backbone=FOUNDATION, encoder=encoder))
    model.backbone = PatchEncoder(Encoder(config, PATCH))
    return model.eval()


def whole_rows(folder: Path, world: World, compiled: bool) -> Iterator[Row]:
    """Ours includes the search for tissue. The readers alone show whether the files or the encoder set the pace."""
    gpu = world.device.type == "cuda"
    path = str(write_slide(folder / "slide.svs", GPU_PATCHES if gpu else CPU_PATCHES))
    searched = SlideFile("slide", path, PATCH, MPP)
    patches = len(searched)
    model = random_model().to(world.device)
    prepared = for_inference(model, world)
    checkpoint = Checkpoint(prepared, {}, {}, decoding={"seed": 0, "patches": 64}, about={})

    def caption() -> None:
        prepared.parts(classify(checkpoint, SlideFile("slide", path, PATCH, MPP), world).scored)

    def read() -> int:
        return sum(len(chunk.patches) for chunk in Stream(searched, 1, 0, mapper=world.ahead))

    title = f"Whole slide, file to caption, {patches:,} patches"
    ours = Contender(caption, patches)
    if gpu:
        yield cold_row(title, "patches", ours)

    chunk = torch.randn(PIXELS_A_CHUNK, 3, PATCH, PATCH)
    contenders = {
        "ours": ours,
        "floor": Contender(floor([model.backbone], chunk, world, compiled=compiled), PIXELS_A_CHUNK),
        "the readers alone": Contender(read, patches),
    }
    yield Row(title, "patches", contenders)
