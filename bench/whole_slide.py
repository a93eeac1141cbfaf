"""A slide file with every patch read: caption.py, extract.py, the encoder alone and LazySlide, taking turns.

    python -m bench.whole_slide runs/whole/model.pt scan.svs [--repeats 3]

The model's encoder must be one that transformers loads too, such as facebook/dinov2-small, or all of ResNet-18
(--stages 4). LazySlide (pip install lazyslide) runs the library's copy of it at its own defaults, and stops at the
features. Each finds its own tissue, so rates are in patches a second. Where the CPU has native bf16 ours uses it for a
ViT, and is also timed in fp32. extract.py's time includes loading its encoder and writing its file.
"""

import argparse
import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import lazyslide
import torch
from torchvision.models import resnet18
from torchvision.transforms import v2
from transformers import AutoModel

import plaincap
import plaincap.extract as extract
from plaincap.nets.whole import SlideClassifier

from .timing import Contender, Row, measure


def library_encoder(model: SlideClassifier) -> Callable[[torch.Tensor], torch.Tensor]:
    """The model's encoder as transformers or torchvision has it. ResNet's random weights change no arithmetic."""
    if model.config.encoder:
        network = AutoModel.from_pretrained(model.config.encoder["source"]).eval()

        def class_token(images: torch.Tensor) -> torch.Tensor:  # LazySlide needs a function with a name
            return network(images).last_hidden_state[:, 0]

        return class_token

    assert model.config.backbone == "resnet18" and 4 in model.config.stages, "give a ViT's model, or a full ResNet's"
    resnet = resnet18().eval()
    resnet.fc = torch.nn.Identity()
    return resnet.forward


def peer(slide: Path, model: SlideClassifier, size: int, mpp: float) -> Callable[[], int]:
    """LazySlide's three steps. The function returns how many patches it read."""
    encoder = library_encoder(model)
    normalise = v2.Normalize((model.intake.mean / 255).tolist(), (model.intake.deviation / 255).tolist())
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])

    def work() -> int:
        opened = lazyslide.open_wsi(slide)
        lazyslide.pp.find_tissues(opened)
        lazyslide.pp.tile_tissues(opened, size, mpp=mpp)
        return len(
            lazyslide.tl.feature_extraction(opened, encoder, transform=transform, pbar=False, return_features=True)
        )

    return work


def extracted(slide: Path, weights: str, size: int, mpp: float) -> None:
    with tempfile.TemporaryDirectory() as out, redirect_stdout(None), redirect_stderr(io.StringIO()):
        flags = ["--weights", weights, "--out", out, "--patch-size", str(size), "--mpp", str(mpp), "--device", "cpu"]
        assert extract.main([str(slide), *flags]) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    ours = plaincap.load(args.checkpoint, device="cpu")
    model = ours.checkpoint.model
    assert isinstance(model, SlideClassifier), "give a --preset whole model, trained on pixels"
    size = ours.checkpoint.preprocessing["size"]
    mpp = ours.checkpoint.preprocessing["mpp"]

    # A first run of each warms it up, and counts its patches.
    patches = ours.caption(args.slide).patches_total or 0
    theirs = peer(args.slide, model, size, mpp)
    pixels = torch.randint(256, (patches, size, size, 3), dtype=torch.uint8)
    chunks = [model.intake.normalise(chunk) for chunk in model.intake.chunks(pixels)]

    @torch.no_grad()
    def encoder_alone() -> None:
        for chunk in chunks:
            model.backbone(chunk)

    contenders = {
        "ours": Contender(lambda: ours.caption(args.slide), patches),
        "the encoder alone": Contender(encoder_alone, patches),
        "LazySlide": Contender(theirs, theirs()),
    }
    if model.config.encoder:
        weights = model.config.encoder["source"]
        contenders["extract.py"] = Contender(lambda: extracted(args.slide, weights, size, mpp), patches)
    if model.config.encoder and ours.world.encoder_dtype != torch.float32:
        in_fp32 = plaincap.load(args.checkpoint, device="cpu", precision="fp32")
        contenders["ours in fp32"] = Contender(lambda: in_fp32.caption(args.slide), patches)

    print("| Contender | Patches | A second, median | Range | Our rate over it | Added MB |\n|---|---|---|---|---|---|")
    for result in measure(Row("whole slide", "patches", contenders), args.repeats, ours.world):
        name = result["contender"]
        low, high = result["range"]
        rates = f"{result['median']:.3g} | {low:.3g} to {high:.3g} | {result['ours_over_this']:.2f}"
        print(f"| {name} | {contenders[name].units} | {rates} | {result['peak_mb']:.0f} |")


if __name__ == "__main__":
    main()
