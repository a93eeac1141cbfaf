"""Whether a model notices a small cancer in a benign slide. The slides are composed from the colon biopsies' images.

    python -m bench.lesions datasets/colon_biopsies runs/lesions runs/colon-0/model.pt [more models]

A slide is 12 x 12 images of the test patients, all of polyps or all of normal mucosa. In two slides of three, 3 to 7
touching images (2 to 5%) are of one test patient's adenocarcinoma. Every other slide has a margin of glass, so that the
model's patches straddle the images. The slides, with each model's GeoJSON, stay in the second folder.
"""

import argparse
import json
import random
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image
from shapely import Geometry, box, unary_union
from shapely.geometry import shape
from torch import Tensor, nn

import plaincap
from plaincap.data.discovery.slides import Source, find_table, match_table
from plaincap.data.tables.table import read_slide_table
from plaincap.engine.infer.captioner import Options

CANCER = "Adenocarcinoma"
BENIGN = ("Polyp", "Normal colonic mucosa")
SIDE = 12  # images
IMAGE = 224  # pixels
MARGIN = 100
MPP = 0.5
LESION = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1), (0, 2))  # a lesion is the first few of these cells


class Composed(NamedTuple):
    path: Path
    lesion: list[tuple[int, int]]  # the top left corners of its cancer images


class Remembered(nn.Module):
    """An encoder that sees each chunk of patches once, however many models share it."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.seen: dict[int, Tensor] = {}

    def forward(self, images: Tensor) -> Tensor:
        key = hash(images.cpu().numpy().tobytes())
        if key not in self.seen:
            self.seen[key] = self.encoder(images)
        return self.seen[key]


def compose(data: Path, folder: Path, count: int) -> list[Composed]:
    table = find_table(data)
    rows = [row for row in read_slide_table(table, lambda _: None) if row.split == "test"]
    sources = match_table(table, [row.id for row in rows], lambda _: None)
    images: dict[str | None, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        images[row.subtype][row.patient] += sources[row.id].files

    rng = random.Random(0)
    slides = []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        background = [file for files in images[rng.choice(BENIGN)].values() for file in files]
        cells = {(column, row): rng.choice(background) for column in range(SIDE) for row in range(SIDE)}

        left, top = rng.randrange(SIDE - 2), rng.randrange(SIDE - 2)
        lesion = [(left + x, top + y) for x, y in LESION[: rng.randint(3, 7)]] if number % 3 else []
        cancer = rng.choice(list(images[CANCER].values()))
        cells |= {cell: rng.choice(cancer) for cell in lesion}

        margin = MARGIN * (number % 2)
        picture = Image.new("RGB", (SIDE * IMAGE + 2 * margin,) * 2, (243, 243, 243))
        for (column, line), file in cells.items():
            picture.paste(Image.open(file), (margin + column * IMAGE, margin + line * IMAGE))
        path = folder / f"slide-{number:02d}.tif"
        write_pyramid(path, picture)
        slides.append(Composed(path, [(margin + x * IMAGE, margin + y * IMAGE) for x, y in lesion]))
    return slides


def write_pyramid(path: Path, picture: Image.Image) -> None:
    with tifffile.TiffWriter(path) as file:
        for shrink in (1, 4):
            per_centimetre = 1e4 / MPP / shrink
            file.write(
                np.asarray(picture.reduce(shrink)),
                tile=(256, 256),
                compression="zlib",
                subfiletype=int(shrink > 1),
                resolution=(per_centimetre, per_centimetre),
                resolutionunit="CENTIMETER",
            )


def tally(model: plaincap.Captioner, slides: list[Composed], folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    folder.mkdir(exist_ok=True)
    inputs = [Source(slide.path.stem, "slide", [str(slide.path)]) for slide in slides]
    for slide, (result, _, by_slide) in zip(slides, model.outcomes(inputs, Options(), geojson=True), strict=True):
        assert by_slide, result
        geojson = by_slide[result.id]
        (folder / f"{result.id}.geojson").write_text(geojson)
        kind = "with a lesion" if slide.lesion else "clean"
        names_cancer = CANCER in [result.subtype, *(rival["finding"] for rival in result.rivals)]
        counts[f"{kind}: slides"] += 1
        counts[f"{kind}: benign and ok"] += result.status == "ok" and result.subtype in BENIGN
        counts[f"{kind}: the caption states cancer"] += result.subtype == CANCER
        counts[f"{kind}: the caption or a rival is cancer"] += names_cancer
        counts[f"{kind}: with any rival"] += bool(result.rivals)
        if not slide.lesion:
            continue

        # The GeoJSON lists each finding's strongest region first.
        lesion = unary_union([box(x, y, x + IMAGE, y + IMAGE) for x, y in slide.lesion])
        strongest: dict[str, Geometry] = {}
        for region in json.loads(geojson)["features"]:
            strongest.setdefault(region["properties"]["classification"]["name"], shape(region["geometry"]))
        on_lesion = {name for name, outline in strongest.items() if (outline & lesion).area > 0}
        counts[f"{kind}: the strongest cancer region overlaps it"] += CANCER in on_lesion
        counts[f"{kind}: the strongest region of any tumour overlaps it"] += bool(on_lesion - set(BENIGN))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+", help="models that share one encoder")
    parser.add_argument("--slides", type=int, default=30)
    args = parser.parse_args()

    slides = compose(args.data, args.folder, args.slides)
    models = [plaincap.load(path) for path in args.checkpoints]
    encoder = Remembered(models[0].checkpoint.model.backbone)
    tallies = []
    for number, model in enumerate(models):
        model.checkpoint.model.backbone = encoder
        tallies.append(tally(model, slides, args.folder / f"regions-{number}"))
    for name in sorted(tallies[0]):
        print(f"| {name} |", *(f"{counts[name]} |" for counts in tallies))


if __name__ == "__main__":
    main()
