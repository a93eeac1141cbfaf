import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from data.images import (
    ImageError,
    crop_photo,
    fit_patch,
    image_size,
    is_image,
    listing,
    open_image,
    read_patch,
    read_photo,
)


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def saved(path, image, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def claim_size(path, width, height):
    """A tiny PNG whose header claims this size."""
    data = bytearray(saved(path, noise(4, 4)).read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


def test_listing_leaves_out_clutter(tmp_path):
    for name in [".DS_Store", "._a.jpg", "Thumbs.db", "desktop.ini", "b é.JPG", "a.jpg", "notes.txt"]:
        (tmp_path / name).touch()
    (tmp_path / "__MACOSX").mkdir()
    assert listing(tmp_path) == ["a.jpg", "b é.JPG", "notes.txt"]
    assert [is_image(name) for name in listing(tmp_path)] == [True, True, False]


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "seen"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 90, "jpg", (90, 90, 90)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("P", (200, 30, 60), "gif", (200, 30, 60)),
        ("RGBA", (255, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "tif", (255, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 255, 255)),
        ("LAB", (128, 128, 128), "tif", (119, 119, 119)),
        ("I;16", 32896, "png", (128, 128, 128)),
        ("I;16B", 32896, "tif", (128, 128, 128)),
        ("I", 32896, "tif", (128, 128, 128)),
        ("I", 100, "tif", (100, 100, 100)),
        ("F", 0.5, "tif", (128, 128, 128)),
    ],
)
def test_modes_look_as_in_a_viewer(tmp_path, mode, value, suffix, seen):
    image = open_image(saved(tmp_path / f"a.{suffix}", Image.new(mode, (9, 7), value)))
    assert (image.mode, image.size) == ("RGB", (9, 7))
    assert np.abs(np.asarray(image, int) - seen).max() <= 2


@pytest.mark.parametrize(("mode", "key"), [("P", 0), ("L", 0), ("RGB", (0, 0, 0))])
def test_a_transparent_colour_is_white(tmp_path, mode, key):
    assert np.asarray(open_image(saved(tmp_path / "a.png", Image.new(mode, (4, 4)), transparency=key))).min() == 255


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_undone_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = saved(tmp_path / f"a.{suffix}", noise(12, 8), exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert np.array_equal(open_image(path), expected)
    assert image_size(path) == expected.size == ((8, 12) if orientation > 4 else (12, 8))


@pytest.mark.filterwarnings("ignore")
def test_broken_exif_does_not_hide_the_picture(tmp_path):
    assert open_image(saved(tmp_path / "a.jpg", noise(12, 8), exif=b"Exif\0\0nonsense")).size == (12, 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp", "gif"])
def test_a_cut_file_is_named(tmp_path, suffix):
    path = saved(tmp_path / f"cut.{suffix}", noise(64, 64))
    whole = path.read_bytes()
    for kept in (0, 5, 30, len(whole) // 2, len(whole) * 9 // 10):
        path.write_bytes(whole[:kept])
        with pytest.raises(ImageError, match=f"cut.{suffix}: " + ("" if kept else "the file is empty")):
            read_patch(path, 32)


@pytest.mark.parametrize("content", [b"<html>404</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n\n"])
def test_a_foreign_file_is_named(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(ImageError, match="a.jpg: "):
        open_image(tmp_path / "a.jpg")


def test_too_many_pixels_are_refused_from_the_header(tmp_path, monkeypatch):
    path = claim_size(tmp_path / "huge.png", 60_000, 60_000)
    for limit in (Image.MAX_IMAGE_PIXELS, None):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        with pytest.raises(ImageError, match="huge.png: over the limit of 178,956,970 pixels.*tiled TIFF"):
            open_image(path)


def test_a_jpeg_decodes_smaller_but_not_too_small(tmp_path):
    path = saved(tmp_path / "a.jpg", Image.new("RGB", (1600, 1000)))
    assert open_image(path, at_least=224).size == (400, 250)
    assert open_image(path, at_least=251).size == (800, 500)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40))
def test_mixed_patch_sizes_keep_their_pixels(tmp_path, width, height, size):
    pixels = noise(width, height)
    patch = read_patch(saved(tmp_path / "a.png", pixels), size)

    def source(length):  # where each output pixel comes from: the middle, mirrored at the edges
        places = np.arange(size) + ((length - size) // 2 if length >= size else -((size - length) // 2))
        return np.minimum(places % (2 * length), 2 * length - 1 - places % (2 * length))

    assert patch.dtype == np.uint8 and patch.flags.writeable
    assert np.array_equal(patch, pixels[source(height)][:, source(width)])


@pytest.mark.parametrize("zoom", [0.5, 2.0])
def test_zoom_equals_resize_then_crop(tmp_path, zoom):
    path = saved(tmp_path / "a.png", noise(80, 80))
    side = int(80 * zoom)
    start = (side - 32) // 2
    expected = np.asarray(Image.open(path).resize((side, side), Image.Resampling.BICUBIC), int)
    assert np.abs(read_patch(path, 32, zoom) - expected[start : start + 32, start : start + 32]).max() <= 1


def test_photo_crops(tmp_path):
    path = saved(tmp_path / "a.png", noise(192, 128))
    resized = np.asarray(Image.open(path).resize((96, 64), Image.Resampling.BICUBIC), int)
    assert np.abs(read_photo(path, 56) - resized[4:60, 20:76]).max() <= 1
    assert np.array_equal(read_photo(path, 56, "whole"), Image.open(path).resize((56, 56), Image.Resampling.BICUBIC))
    with pytest.raises(ValueError, match="rng"):
        read_photo(path, 56, "random")


def test_random_crops_come_from_the_generator_alone(tmp_path):
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[None, :, None], (150, 200, 3))
    path = saved(tmp_path / "a.png", ramp.copy())

    def crop(seed):
        return read_photo(path, 16, "random", np.random.default_rng(seed))

    with ThreadPoolExecutor(4) as pool:
        crops = list(pool.map(crop, range(40)))
    assert all(np.array_equal(crops[seed], crop(seed)) for seed in range(40))
    assert len({one.tobytes() for one in crops}) > 35
    assert 10 < sum(one[0, 0, 0] > one[0, -1, 0] for one in crops) < 30


@pytest.mark.parametrize("shape", [(1, 1), (500, 1), (2, 300)])
@pytest.mark.parametrize("crop", ["centre", "whole", "random"])
def test_odd_shapes(tmp_path, shape, crop):
    path = saved(tmp_path / "a.png", Image.new("RGB", shape, (9, 90, 200)))
    assert np.array_equal(read_photo(path, 8, crop, np.random.default_rng(0)), np.full((8, 8, 3), (9, 90, 200)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda path: read_photo(path, (24, 24)), "size is .*one whole number"),
        (lambda path: read_patch(path, 0), "size is 0"),
        (lambda path: read_patch(path, 8, zoom=0), "zoom is 0"),
        (lambda path: read_patch(path, 8, zoom=-2), "zoom is -2"),
        (lambda path: read_photo([path], 8), "path is of type list"),
        (lambda path: read_patch(Image.new("RGB", (8, 8)), 8), "as_viewed"),
        (lambda path: fit_patch(Image.new("RGBA", (8, 8)), 8), "as_viewed"),
        (lambda path: crop_photo(noise(8, 8), 8), "not a Pillow image"),
    ],
)
def test_a_callers_mistake_is_named(tmp_path, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(saved(tmp_path / "a.png", noise(16, 16)))
