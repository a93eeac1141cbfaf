"""Slide files for tests: tiled TIFFs that OpenSlide reads, as Aperio's when the name ends in .svs.

Equal tiles are stored once, so a slide of 50,000 x 50,000 pixels takes under a megabyte.
"""

import functools
import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

TILE = 256
GLASS = (243, 243, 243)


def texture(size=(TILE, TILE), seed=0):
    """Pink with violet nuclei."""
    rng = np.random.default_rng(seed)
    picture = Image.new("RGB", size, (226, 150, 190))
    draw = ImageDraw.Draw(picture)
    for x, y in rng.uniform(0, size, (size[0] * size[1] // 500, 2)):
        draw.ellipse((x - 4, y - 5, x + 4, y + 5), (110, 65, 150))
    return picture


def _encode(tile, jpeg):
    if not jpeg:
        return zlib.compress(tile.tobytes(), 1)
    buffer = io.BytesIO()
    tile.save(buffer, "JPEG", quality=70, subsampling="4:2:0")
    return buffer.getvalue()


def _write(path, levels, mpp, jpeg):
    """levels: (width, height, encoded tiles row by row). An empty tile is one that was not scanned."""
    aperio = Path(path).suffix == ".svs"
    data, link, stored = bytearray(b"II*\0\0\0\0\0"), 4, {b"": 0}

    def put(content):
        data.extend(b"\0" * (len(data) % 2) + content)
        return len(data) - len(content)

    for level, (width, height, tiles) in enumerate(levels):
        for tile in tiles:
            if tile not in stored:
                stored[tile] = put(tile)
        shorts = {258: [8, 8, 8], 259: [7 if jpeg else 8], 262: [6 if jpeg else 2], 277: [3], 284: [1]}
        longs = {254: [int(level > 0 and not aperio)], 256: [width], 257: [height], 322: [TILE], 323: [TILE]}
        longs |= {324: [stored[tile] for tile in tiles], 325: [len(tile) for tile in tiles]}
        tags = {tag: (3, len(values), np.array(values, "<u2").tobytes()) for tag, values in shorts.items()}
        tags |= {tag: (4, len(values), np.array(values, "<u4").tobytes()) for tag, values in longs.items()}
        if aperio:
            text = b"Aperio Image Library\r\ndrawn" + (f"|MPP = {mpp}" if mpp is not None else "").encode() + b"\0"
            tags[270] = 2, len(text), text
        elif mpp:
            tags[282] = tags[283] = 5, 1, struct.pack("<II", round(1e7 / mpp), 1000)  # pixels a centimetre
            tags[296] = 3, 1, struct.pack("<H", 3)
        entries = b"".join(
            struct.pack("<HHI4s", tag, kind, count, value if len(value) <= 4 else struct.pack("<I", put(value)))
            for tag, (kind, count, value) in sorted(tags.items())
        )
        struct.pack_into("<I", data, link, put(struct.pack("<H", len(tags)) + entries + b"\0\0\0\0"))
        link = len(data) - 4
    Path(path).write_bytes(data)
    return path


def write_slide(path, picture, mpp=0.5, downsamples=(1, 4), jpeg=False, edit=lambda tiles: tiles):
    """Any picture as a slide, lossless unless `jpeg`. `edit` may change level 0's list of encoded tiles."""
    levels = []
    for downsample in downsamples:
        level = picture.reduce(downsample)
        padded = Image.new("RGB", (level.width + TILE, level.height + TILE), GLASS)
        padded.paste(level)
        corners = [(x, y) for y in range(0, level.height, TILE) for x in range(0, level.width, TILE)]
        tiles = [_encode(padded.crop((x, y, x + TILE, y + TILE)), jpeg) for x, y in corners]
        levels.append((*level.size, edit(tiles) if downsample == 1 else tiles))
    return _write(path, levels, mpp, jpeg)


def write_pyramid(path, side, mpp=0.5, tissue=None, box=(0.2, 0.2, 0.8, 0.8), pyramid=True):
    """A square JPEG slide: glass, with the picture `tissue` repeated inside `box` (shares of the side).

    Levels shrink by 4 until one is under 1,024 pixels; without `pyramid` there is level 0 alone.
    """
    pattern = Image.fromarray(np.asarray(texture() if tissue is None else tissue))
    pattern = np.pad(pattern, [(0, max(0, TILE - length)) for length in pattern.size[::-1]] + [(0, 0)], "wrap")
    pattern = Image.fromarray(pattern[:TILE, :TILE])

    @functools.cache
    def tile(downsample, inside):
        repeats = min(downsample, TILE)
        filled = Image.fromarray(np.tile(pattern.reduce(repeats), (repeats, repeats, 1)))
        picture = Image.new("RGB", (TILE, TILE), GLASS)
        picture.paste(filled.crop(inside), inside[:2])
        return _encode(picture, jpeg=True)

    levels, downsample = [], 1
    while not levels or (pyramid and levels[-1][0] >= 1024):
        length = side // downsample
        xs, ys = (
            [[min(TILE, max(0, round(edge * length) - at)) for edge in box[axis::2]] for at in range(0, length, TILE)]
            for axis in (0, 1)
        )
        levels.append((length, length, [tile(downsample, (x0, y0, x1, y1)) for y0, y1 in ys for x0, x1 in xs]))
        downsample *= 4
    return _write(path, levels, mpp, jpeg=True)
