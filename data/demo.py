"""Small drawn data sets for the demos: H&E-like slides and scenes of shapes. Nothing here is real.

Each set comes from one seeded generator, so changing the order of any two random draws changes every later picture.
"""

import csv
import math
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

# Slides.
PATCH_SIDE = 32
MARGIN = 3  # scattered things keep this far from a patch's edge
NUCLEUS_RADIUS = 1.3
DUCT_CELLS = 11
LESION_SHARE = (0.04, 0.12)  # of a slide's patches
NUCLEUS = (90, 50, 140)
CYTOPLASM = (190, 120, 185)
LUMEN = (248, 244, 248)
DEBRIS = (205, 70, 80)
LYMPHOCYTE = (35, 25, 95)
FIBRE = (215, 145, 185)
MUCIN = (220, 220, 242)
SUBTYPES = {
    "Tubular adenocarcinoma": "Atypical cells form round ducts with open lumina",
    "Papillary adenocarcinoma": "Columnar cells line long, finger-like fronds",
    "Signet ring cell carcinoma": "Scattered, mucin-filled cells push their nuclei aside",
}
LESIONS = {"necrosis": " Focal necrosis is seen.", "lymphocytes": " Lymphocytes gather in the stroma."}

# Scenes.
SCENES_FOLDER = Path("datasets/demo-scenes")  # where the demo draws them
CANVAS_SIDE = 128  # a scene is drawn at twice its size, for smooth edges
RADII = {"large": (34, 42), "small": (16, 20)}
COLOURS = {"red": (215, 45, 45), "green": (45, 165, 70), "blue": (50, 85, 220), "yellow": (235, 200, 40)}
SHAPES = ("square", "ring", "cross")
GROUNDS = {"dark": (10, 45), "light": (210, 245)}  # grey levels
SCENE_PARTS = ["test", "val"] + ["train"] * 10  # the scenes take these in turn


def _spots(count: int, rng: random.Random) -> list[tuple[float, float]]:
    """Random places in a patch."""
    far = PATCH_SIDE - MARGIN
    return [(rng.uniform(MARGIN, far), rng.uniform(MARGIN, far)) for _ in range(count)]


def draw_patch(content: str, rng: random.Random) -> Image.Image:
    """32 pixels of stroma, with a subtype's structure or a lesion on it."""
    pink = (rng.randint(228, 242), rng.randint(175, 195), rng.randint(200, 215))
    image = Image.new("RGB", (PATCH_SIDE, PATCH_SIDE), pink)
    pen = ImageDraw.Draw(image)

    def dot(x: float, y: float, radius: float = NUCLEUS_RADIUS, colour: Colour = NUCLEUS) -> None:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)

    # Stroma has a few fibres and small nuclei.
    for _ in range(3):
        pen.line(_spots(2, rng), fill=FIBRE)
        x, y = _spots(1, rng)[0]
        dot(x, y, 0.8)

    # A duct or a frond lies near the middle, at any angle.
    x = rng.uniform(12, 20)
    y = rng.uniform(12, 20)
    angle = rng.uniform(0, math.tau)
    if content.startswith("Tubular"):  # a ring of cells around a lumen
        radius = rng.uniform(7, 10)
        dot(x, y, radius + 3, CYTOPLASM)
        dot(x, y, radius - 3, LUMEN)
        for i in range(DUCT_CELLS):
            around = angle + i * math.tau / DUCT_CELLS
            dot(x + radius * math.cos(around), y + radius * math.sin(around))
    elif content.startswith("Papillary"):  # a thick line across the patch, with a row of nuclei on each side
        dx = math.cos(angle)
        dy = math.sin(angle)
        pen.line((x - 18 * dx, y - 18 * dy, x + 18 * dx, y + 18 * dy), fill=CYTOPLASM, width=13)
        for along in range(-16, 17, 4):
            for side in (-4, 4):
                dot(x + along * dx - side * dy, y + along * dy + side * dx)
    elif content.startswith("Signet"):  # pale cells, each with its nucleus at one side
        for x, y in _spots(5, rng):
            dot(x, y, 3.5, MUCIN)
            dot(x + rng.choice((-3, 3)), y + rng.uniform(-2, 2))
    elif content in LESIONS:
        colour = DEBRIS if content == "necrosis" else LYMPHOCYTE
        for x, y in _spots(18, rng):
            dot(x, y, rng.uniform(1, 2.2), colour)
    return image


def _write_table(folder: Path, rows: Sequence[Sequence[str]]) -> None:
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def draw_slides(folder: Path | str, slides: int = 200, patches: tuple[int, int] = (100, 160)) -> None:
    """A third of a slide's patches show its subtype, and 4 to 12% each lesion that its caption names."""
    folder = Path(folder)
    rng = random.Random(0)
    subtypes = list(SUBTYPES)
    rows = [("id", "subtype", "text")]
    for number in range(slides):
        name = f"slide-{number:03d}"
        subtype = subtypes[number % len(subtypes)]
        count = rng.randint(*patches)
        lesions = [lesion for lesion in LESIONS if rng.random() < 0.5]

        # Choose what each patch shows.
        contents = [subtype] * (count // 3)
        for lesion in lesions:
            contents += [lesion] * math.ceil(count * rng.uniform(*LESION_SHARE))
        contents += ["stroma"] * (count - len(contents))
        rng.shuffle(contents)

        (folder / name).mkdir(parents=True)
        for i, content in enumerate(contents):
            draw_patch(content, rng).save(folder / name / f"{i:03d}.jpg", quality=90)
        remarks = "".join(LESIONS[lesion] for lesion in lesions)
        rows.append((name, subtype, f"{SUBTYPES[subtype]}.{remarks} {subtype}."))
    _write_table(folder, rows)


def _draw_scene(size: str, colour: str, shape: str, ground: str, rng: random.Random) -> Image.Image:
    grey = rng.randint(*GROUNDS[ground])
    image = Image.new("RGB", (CANVAS_SIDE, CANVAS_SIDE), (grey, grey, grey))

    # The shape lies anywhere, but whole.
    radius = rng.randint(*RADII[size])
    x = rng.uniform(radius, CANVAS_SIDE - radius)
    y = rng.uniform(radius, CANVAS_SIDE - radius)
    box = (x - radius, y - radius, x + radius, y + radius)

    pen = ImageDraw.Draw(image)
    stroke = radius // 3
    if shape == "square":
        pen.rectangle(box, fill=COLOURS[colour])
    elif shape == "ring":
        pen.ellipse(box, outline=COLOURS[colour], width=stroke)
    else:
        left, top, right, bottom = box
        pen.line((left, top, right, bottom), fill=COLOURS[colour], width=stroke)
        pen.line((left, bottom, right, top), fill=COLOURS[colour], width=stroke)
    return image.reduce(2)


def draw_scenes(folder: Path | str, scenes: int = 2400) -> None:
    """One shape of some size and colour, anywhere on a dark or light ground, described in two ways."""
    folder = Path(folder)
    (folder / "images").mkdir(parents=True)
    rng = random.Random(0)
    rows = [("image", "caption", "split")]
    for number in range(scenes):
        size = rng.choice(list(RADII))
        colour = rng.choice(list(COLOURS))
        shape = rng.choice(SHAPES)
        ground = rng.choice(list(GROUNDS))
        name = f"scene-{number:04d}.png"
        _draw_scene(size, colour, shape, ground, rng).save(folder / "images" / name)

        split = SCENE_PARTS[number % len(SCENE_PARTS)]
        for opening in ("A", "There is a"):
            rows.append((name, f"{opening} {size} {colour} {shape} on a {ground} background.", split))
    _write_table(folder, rows)


def drawn(folder: Path | str, draw: Callable[[Path], None], notice: Callable[[str], None]) -> Path:
    """The folder, drawn first if need be. It appears whole, however many processes ask at once."""
    folder = Path(folder)
    if folder.exists():
        return folder

    # Draw beside it, and rename the result into place.
    notice(f"drawing the demo data into {folder}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".drawing-", dir=folder.parent) as scratch:
        draft = Path(scratch, "data")
        try:
            draw(draft)
            draft.rename(folder)
        except OSError as error:
            if not folder.exists():  # if it does, another process was quicker
                raise OSError(f"{folder}: not saved ({error.strerror or error}); mend that and run again") from error
    return folder
