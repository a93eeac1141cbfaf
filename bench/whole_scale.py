"""How --preset whole's time and memory grow with a slide's patches. It needs the test requirements, and Linux.

    python -m bench.whole_scale

It trains for one epoch on ten bags of 10,000 and of 100,000 random rows, 1,536 wide. It then captions and extracts
generated slide files of about as many patches, with a one-block ViT in a real encoder's place.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import Dinov2Config, Dinov2Model

from .scale import PYRAMID, ROOT, timed

WIDTH = 1536
BAGS = 10
PATCH = 224
TISSUE_SHARE = 0.6  # of a generated slide's side


def linked_cohort(file: Path, folder: Path) -> Path:
    """A table of slides that are all this one file."""
    folder.mkdir()
    lines = ["id,subtype,text"]
    for i in range(BAGS):
        (folder / f"s{i}{file.suffix}").hardlink_to(file)
        lines.append(f"s{i},{'AB'[i % 2]},Type {'AB'[i % 2]}.")
    (folder / "captions.csv").write_text("\n".join(lines))
    return folder


def write_slide(path: Path, patches: int) -> Path:
    side = round(patches**0.5 * PATCH / TISSUE_SHARE)
    subprocess.run([sys.executable, "-c", PYRAMID, path, str(side)], cwd=ROOT / "tests", check=True)
    return path


def main() -> None:
    whole = ["train_sgmt.py", "--preset", "whole", "--epochs", 1]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for patches in (10_000, 100_000):
            bag = root / f"{patches}.npy"
            np.save(bag, np.random.default_rng(0).standard_normal((patches, WIDTH), np.float32))
            data = linked_cohort(bag, root / f"bags-{patches}")
            timed(
                f"train_sgmt.py, {BAGS} bags of {patches:,} x {WIDTH:,}", *whole, "--data", data, "--out", data / "run"
            )

        config = Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
        Dinov2Model(config).save_pretrained(root / "encoder")
        data = linked_cohort(write_slide(root / "small.svs", 16), root / "slides")
        places = ["--data", data, "--out", data / "run", "--cache", root / "cache", "--weights", root / "encoder"]
        timed("train_sgmt.py, for a model to caption with", *whole, *places)
        for patches in (10_000, 100_000):
            slide = write_slide(root / f"{patches}.svs", patches)
            command = ["caption.py", slide, "--checkpoint", data / "run/model.pt", "--geojson", root]
            timed(f"caption.py, a slide of {patches:,} patches", *command)
            command = ["extract.py", slide, "--weights", root / "encoder", "--out", root / "features"]
            timed(f"extract.py, a slide of {patches:,} patches", *command)


if __name__ == "__main__":
    main()
