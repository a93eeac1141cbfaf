"""Inputs in memory, against the same content read from files."""

import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import GLASS, texture
from slide_paths import find_slides

from data.arrays import memory_bag, memory_photo
from data.bags import open_bag
from data.errors import InputError
from data.images import read_photo
from data.sampling import Plan, sample
from data.tiling import Slide, SlideError

SIZE, MPP, WIDTH = 32, 0.5, 16


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def tissue_on_glass():
    picture = Image.new("RGB", (320, 192), GLASS)
    picture.paste(texture((128, 64)), (64, 64))
    return picture


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def file_bag(path, input_mpp, features=0):
    (source,) = find_slides(path, "one", SIZE)
    return open_bag(source._replace(id="x"), SIZE, MPP, input_mpp, features)


def assert_same_bag(ours, theirs):
    everything = list(range(len(theirs)))
    assert len(ours) == len(theirs) and ours.warnings() == theirs.warnings()
    assert np.array_equal(ours.read(everything), theirs.read(everything))
    drawn, expected = (sample(bag, Plan(3, votes=2), 0) for bag in (ours, theirs))
    assert drawn.inputs.dtype == expected.inputs.dtype and np.array_equal(drawn.inputs, expected.inputs)
    if theirs.overview([0]) is None:
        assert ours.overview([0]) is None
    else:
        assert all(np.array_equal(a, b) for a, b in zip(ours.overview([0]), theirs.overview([0]), strict=True))


@pytest.mark.parametrize("shape", [(32, 32, 3), (20, 50, 3), (90, 70, 3), (33, 31, 4)])
@pytest.mark.parametrize("input_mpp", [None, 0.25, 0.8])
def test_patches_equal_a_folder_of_them(tmp_path, shape, input_mpp):
    patches = noise(5, *shape)
    for i, patch in enumerate(patches):
        Image.fromarray(patch).save(tmp_path / f"{i}.png")
    channels_first = torch.from_numpy(patches).permute(0, 3, 1, 2).contiguous()
    for value in patches, channels_first.movedim(-3, -1):
        assert_same_bag(memory_bag(value, "x", SIZE, MPP, input_mpp), file_bag(tmp_path, input_mpp))
    assert np.array_equal(patches, noise(5, *shape))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("width", [20, 2 * SIZE])
def test_one_small_array_is_a_patch_or_a_photo(tmp_path, mode, width):
    pixels = np.array(Image.fromarray(noise(40, width, 4)).convert(mode))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    for value in pixels, torch.from_numpy(pixels), np.atleast_3d(pixels):
        assert_same_bag(memory_bag(value, "x", SIZE, MPP, None), file_bag(tmp_path / "a.png", None))
        for crop in "centre", "whole":
            assert np.array_equal(memory_photo(value, 24, crop), read_photo(tmp_path / "a.png", 24, crop))


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "P"), ("a.png", "LA"), ("a.png", "I;16"), ("a.png", "1"), ("a.jpg", "CMYK"), ("a.tif", "RGB")],
)
@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_an_opened_image_is_converted_and_turned_as_its_file_is(tmp_path, name, mode, orientation):
    path = tmp_path / name
    deep = Image.fromarray(noise(28, 44).astype(np.uint16) * 200)
    picture = deep if mode == "I;16" else Image.fromarray(noise(28, 44, 4)).convert(mode)
    picture.save(path, exif=turned(orientation))
    with Image.open(path) as image:
        bag = memory_bag(image, "x", SIZE, MPP, 0.4)
        assert np.array_equal(memory_photo(image, 24, "centre"), read_photo(path, 24))
        assert np.array_equal(image, Image.open(path))
    image.close()
    assert_same_bag(bag, file_bag(path, 0.4))


@pytest.mark.parametrize("saved_with", [{}, {"exif": turned(6)}, {"dpi": (101600, 101600)}])
def test_a_large_image_is_cut_up_as_its_file_is_and_left_as_it_was(tmp_path, saved_with):
    path = tmp_path / "a.png"
    tissue_on_glass().save(path, **saved_with)
    image = Image.open(path)
    bag = memory_bag(image, "x", SIZE, MPP, 0.5)
    assert len(bag) > 1
    assert_same_bag(bag, file_bag(path, 0.5))
    with Slide(image, SIZE, MPP, 0.5) as slide:
        assert np.array_equal(slide.tissue(), bag.places)
    assert np.array_equal(image, tissue_on_glass()) and image.info == Image.open(path).info


def test_a_large_array_is_cut_up_too(tmp_path):
    tissue_on_glass().save(tmp_path / "a.png")
    bag = memory_bag(np.asarray(tissue_on_glass()), "x", SIZE, MPP, 0.25)
    assert_same_bag(bag, file_bag(tmp_path / "a.png", 0.25))


@pytest.mark.parametrize("input_mpp", [None, 0.5, 0.0001])
def test_a_slide_without_scale_or_tissue_is_refused_as_its_file_is(tmp_path, input_mpp):
    glass = Image.new("RGB", (2 * SIZE + 1, 40), GLASS)
    glass.save(tmp_path / "a.png")
    with pytest.raises(SlideError) as ours:
        len(memory_bag(glass, "x", SIZE, MPP, input_mpp))
    with pytest.raises(SlideError) as theirs:
        len(file_bag(tmp_path / "a.png", input_mpp))
    assert str(ours.value) == str(theirs.value).replace(str(tmp_path / "a.png"), "x")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.uint8])
def test_features_equal_a_file_of_them(tmp_path, dtype):
    features = (torch.rand(7, WIDTH, generator=torch.Generator().manual_seed(0)) * 99).to(dtype)
    array = features.double().numpy()
    np.save(tmp_path / "a.npy", array)
    for value in array, features[None], features.clone().requires_grad_(features.is_floating_point()):
        bag = memory_bag(value, "x", SIZE, MPP, None, WIDTH)
        assert_same_bag(bag, file_bag(tmp_path / "a.npy", None, WIDTH))
        bag.read([0])[0][:] = -1
        assert value.min() >= 0


def closed_image():
    image = Image.new("RGB", (8, 8))
    image.close()
    return image


NO_PICTURE = [
    (noise(8, 8, 3) / 255, "not uint8.*multiply by 255"),
    (noise(8, 8, 3).astype(int), "not uint8"),
    (torch.zeros(3, 8, 8, dtype=torch.uint8), "channels come first.*movedim"),
    (torch.zeros(3, 8, 8), "channels come first.*uint8"),
    (noise(0, 8, 3), "empty"),
    (Image.new("RGB", (0, 8)), "empty"),
    (noise(8), "not the shape of pixels"),
    (noise(8, 8, 8), "not the shape of pixels"),
    (closed_image(), "closed.*open it again"),
    (Image.new("La", (8, 8)), "mode La"),
    (None, "NoneType.*PIL image"),
    ([noise(8, 8, 3)], "list.*np.stack"),
    (torch.zeros(8, 8, 3, device="meta"), "dense"),
    (torch.eye(8).to_sparse(), "dense"),
]


@pytest.mark.parametrize(("value", "message"), NO_PICTURE)
def test_what_is_no_picture_is_named(value, message):
    with pytest.raises(InputError, match=f"^mine: .*{message}"):
        memory_bag(value, "mine", SIZE, MPP, None)
    with pytest.raises(InputError, match=f"^the photo: .*{message}"):
        memory_photo(value, SIZE, "centre")


@pytest.mark.parametrize(
    ("value", "features", "message"),
    [
        (noise(2, 3, 8, 8), 0, "channels come first"),
        (noise(0, 8, 8, 3), 0, "empty"),
        (np.ones((5, WIDTH)), 0, "takes patches or slide files, not features"),
        (torch.ones(1, 5, WIDTH), 0, "takes patches or slide files, not features"),
        (Image.new("RGB", (8, 8)), WIDTH, "takes features 16 wide, not an image"),
        (noise(8, 8, 3), WIDTH, "takes features 16 wide, not pixels"),
        (noise(2, 8, 8, 3), WIDTH, "takes features 16 wide, not pixels"),
        (np.ones((5, 9)), WIDTH, "features 9 wide, but the model's are 16"),
        (np.ones(WIDTH), WIDTH, "one row for each patch"),
        (np.ones((2, 5, WIDTH)), WIDTH, "one row for each patch"),
        (np.ones((0, WIDTH)), WIDTH, "an empty bag"),
        (np.ones((5, WIDTH), bool), WIDTH, "of type bool"),
        (np.ones((3, WIDTH)) * [[1], [1], [np.nan]], WIDTH, "row 2 holds NaN"),
        (np.ones((3, WIDTH)) * [[1], [1e300], [1]], WIDTH, "row 1 holds NaN or infinity"),
    ],
)
def test_what_the_model_cannot_take_is_named(value, features, message):
    with pytest.raises(InputError, match=f"^mine: .*{message}"):
        memory_bag(value, "mine", SIZE, MPP, None, features)


def test_a_batch_is_not_a_photo():
    with pytest.raises(InputError, match="^cats: a batch.*one photo at a time"):
        memory_photo(noise(2, 8, 8, 3), SIZE, "centre", id="cats")
