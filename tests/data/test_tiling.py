import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openslide
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageFilter
from pyramids import GLASS, texture, write_pyramid, write_slide
from test_images import claim_size
from toys import ROOT

from data.images import open_image
from data.tiling import Slide, SlideError, tissue_and_ink

PENS = {
    "blue": (25, 60, 170),
    "navy": (30, 30, 130),
    "light blue": (110, 150, 220),
    "green": (20, 120, 70),
    "black": (20, 20, 22),
    "violet black": (42, 32, 50),
    "red": (205, 25, 35),
    "crimson": (215, 30, 70),
    "thin red": (235, 120, 120),
}
BLOCK = [[x, y] for y in (256, 384) for x in (256, 384, 512)]


def scene(tissue=True):
    """Glass, with tissue over the patches in BLOCK."""
    picture = Image.new("RGB", (1024, 768), GLASS)
    if tissue:
        picture.paste(texture((384, 256)), (256, 256))
    return picture


def inked(picture, colour):
    stroke = Image.new("L", picture.size)
    draw = ImageDraw.Draw(stroke)
    draw.ellipse((60, 60, 900, 720), outline=255, width=70)
    draw.rectangle((780, 0, 1024, 250), 255)
    for y in range(600, 768, 24):
        draw.line((0, y, 400, y + 30), 255, 9)
    picture.paste(colour, mask=stroke.filter(ImageFilter.BoxBlur(3)))
    return picture


def oracle(path, x, y, level, side):
    return openslide.OpenSlide(path).read_region((x, y), level, (side, side)).convert("RGB")


@pytest.mark.parametrize("name", ["a é.svs", "a.tif", "a.png", "plain.TIF"])
def test_tissue_and_pixels_in_each_kind_of_file(tmp_path, name):
    picture, path = scene(), tmp_path / name
    if name in ("a.png", "plain.TIF"):
        picture.save(path, dpi=(50800, 50800))
    else:
        write_slide(path, picture)
    with Slide(path, 128, 0.5, fallback_mpp=2.0) as slide:
        assert (slide.dimensions, slide.span) == ((1024, 768), 128)
        assert slide.mpp == slide.file_mpp == pytest.approx(0.5)
        assert slide.tissue().tolist() == BLOCK
        assert np.array_equal(slide.read(300, 290), picture.crop((300, 290, 428, 418)))
        assert slide.read(1000, 700)[100:].min() == 255
        assert slide.thumbnail(512).size == (512, 384)


@pytest.mark.parametrize(
    ("mpp", "level", "side", "span"),
    [
        (0.499, 0, 64, 64),
        (0.51, 0, 64, 64),
        (0.25, 0, 128, 128),
        (0.126, 1, 64, 256),
        (0.1, 1, 80, 320),
        (1, 0, 32, 32),
    ],
)
def test_patches_are_read_at_the_models_scale(tmp_path, mpp, level, side, span):
    path = write_slide(tmp_path / "a.svs", scene(), mpp)
    with Slide(path, 64, 0.5) as slide:
        expected = oracle(path, 256, 256, level, side).resize((64, 64), Image.Resampling.BICUBIC)
        assert slide.span == span and np.array_equal(slide.read(256, 256), expected)


@pytest.mark.parametrize("scale", [None, 0, 1000, 0.0001, "nan", "n/a", (72, 72), (96, 96), (300, 300), (50800, 9000)])
def test_no_plausible_scale_asks_for_mpp(tmp_path, scale):
    path = tmp_path / ("a.jpg" if isinstance(scale, tuple) else "a.svs")
    picture = Image.new("RGB", (64, 64))
    picture.save(path, dpi=scale) if isinstance(scale, tuple) else write_slide(path, picture, scale)
    for fallback in None, -1, float("nan"):
        with pytest.raises(SlideError, match=f"{path.name}: .*--mpp"):
            Slide(path, 32, 0.5, fallback)
    with Slide(path, 32, 0.5, 0.25) as slide:
        assert (slide.file_mpp, slide.mpp, slide.span) == (None, 0.25, 64)
    with pytest.raises(SlideError, match="check --mpp"):
        Slide(path, 32, 0.5, 0.00025)


@pytest.mark.parametrize("pen", PENS)
def test_ink_is_not_tissue(tmp_path, pen):
    only_ink = write_slide(tmp_path / "ink.svs", inked(scene(tissue=False), PENS[pen]), downsamples=[1], jpeg=True)
    for size in 128, 32, 6:  # the last leaves a patch as few overview pixels as a very large slide does
        with Slide(only_ink, size, 0.5) as slide, pytest.raises(SlideError, match="ink.svs: no H&E-stained tissue"):
            slide.tissue()
    both = write_slide(tmp_path / "both.svs", inked(scene(), PENS[pen]), downsamples=[1], jpeg=True)
    with Slide(both, 128, 0.5) as slide:
        assert slide.tissue().tolist() == BLOCK


@pytest.mark.parametrize("colour", [(70, 22, 45), (140, 15, 45), (215, 35, 150), (105, 40, 150), (45, 35, 110)])
@pytest.mark.parametrize(("blur", "opacity"), [(0, 255), (11, 255), (5, 220)])
def test_a_pen_in_the_stains_own_hues_is_told_by_its_smoothness(tmp_path, colour, blur, opacity):
    stroke = Image.new("L", (640, 512))
    ImageDraw.Draw(stroke).line([(0, 60), (640, 130)], opacity, 100)
    ImageDraw.Draw(stroke).line([(100, 100), (60, 512)], opacity, 80)
    picture = scene().crop((0, 0, 640, 512))
    picture.paste(colour, mask=stroke.filter(ImageFilter.GaussianBlur(blur)))
    path = write_slide(tmp_path / "a.svs", picture, downsamples=[1], jpeg=True)
    for size in 128, 32:
        with Slide(path, size, 0.5) as slide:
            expected = [[x, y] for y in range(256, 512, size) for x in range(256, 640, size)]
            assert slide.tissue().tolist() == expected and slide.warnings() == []


def test_dense_nuclei_that_look_like_a_violet_pen_from_afar_are_tissue(tmp_path):
    nuclei = (np.indices((256, 256)) // 8).sum(axis=0) % 2  # a chequerboard
    dense = np.array([(70, 30, 120), (125, 70, 165)], np.uint8)[nuclei]
    with Slide(write_pyramid(tmp_path / "a.svs", 20_000, tissue=dense), 250, 0.5) as slide:
        assert np.ptp(np.asarray(slide.thumbnail())[400:600, 400:600], axis=(0, 1)).max() <= 2
        assert len(slide.tissue()) == 48 * 48
    pen = np.full_like(dense, dense.mean(axis=(0, 1)))
    path = write_pyramid(tmp_path / "b.svs", 20_000, tissue=pen)
    with Slide(path, 250, 0.5) as slide, pytest.raises(SlideError, match="no H&E-stained tissue"):
        slide.tissue()


def other_stain(size, nuclei, rest):
    return Image.fromarray(np.where(np.asarray(texture(size))[..., :1] < 200, nuclei, rest).astype(np.uint8))


@pytest.mark.parametrize(
    "lost",
    [
        other_stain((384, 256), (85, 50, 25), (180, 140, 100)),
        other_stain((384, 256), (70, 90, 160), (190, 205, 230)),
        ImageChops.multiply(texture((384, 256)), Image.new("RGB", (384, 256), (70, 220, 130))),
    ],
    ids=["brown", "blue", "under green ink"],
)
def test_much_stained_area_left_out_is_a_warning(lost):
    picture = scene()
    picture.paste(lost, (256, 512))
    with Slide(picture, 128, 0.5, 0.5) as slide:
        assert slide.tissue().tolist() == BLOCK and slide.left_out() == pytest.approx(0.5, abs=0.05)
        (warning,) = slide.warnings()
        assert "of the stained area was left out" in warning


@pytest.mark.parametrize("pen", ["blue", "green", "red"])
def test_ink_on_bare_glass_is_no_loss(pen):
    with Slide(inked(scene(), PENS[pen]), 32, 0.5, 0.5) as slide:
        assert slide.warnings() == []


def test_pixels_that_are_not_square_are_refused_or_warned_of(tmp_path):
    scene().save(tmp_path / "a.tif", dpi=(50800, 25400))
    with pytest.raises(SlideError, match=r"a.tif: its pixels are not square \(0.5 by 1 microns\)"):
        Slide(tmp_path / "a.tif", 128, 0.5)
    with Slide(tmp_path / "a.tif", 128, 0.5, 0.5) as slide:
        assert "squashed" in slide.warnings()[0]


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("f4", 9e4), ("i4", 200), ("u2", 65535)])
def test_deep_greys_are_read_as_an_image_file_is(tmp_path, dtype, white):
    ramp = np.linspace(0, white, 64 * 64).reshape(64, 64)
    Image.fromarray(ramp.astype(dtype)).save(tmp_path / "a.tif")
    with Slide(tmp_path / "a.tif", 32, 0.5, 0.5) as slide:
        for y in 0, 32:
            assert np.array_equal(slide.read(0, y), open_image(tmp_path / "a.tif").crop((0, y, 32, y + 32)))


@pytest.mark.parametrize(
    "colour", [GLASS, (255, 255, 255), (0, 0, 0), (240, 226, 238), (190, 190, 185), (250, 245, 220)]
)
def test_a_blank_slide_is_an_error(tmp_path, colour):
    grain = np.random.default_rng(0).normal(colour, 3, (512, 512, 3)).clip(0, 255).astype(np.uint8)
    path = write_slide(tmp_path / "a.svs", Image.fromarray(grain), jpeg=True)
    with Slide(path, 64, 0.5) as slide, pytest.raises(SlideError, match="no H&E-stained tissue"):
        slide.tissue()


def test_a_small_pale_biopsy_on_a_large_slide(tmp_path):
    pale = Image.blend(Image.new("RGB", (256, 256), GLASS), texture(), 0.2)
    path = write_pyramid(tmp_path / "a.svs", 30_000, tissue=pale, box=(0.5, 0.5, 0.52, 0.53))
    with Slide(path, 300, 0.5) as slide:
        assert slide.tissue().tolist() == [[x, y] for y in (15000, 15300, 15600) for x in (15000, 15300)]


def test_unscanned_areas_are_not_tissue(tmp_path):
    picture = scene()
    picture.paste((0, 0, 0), (700, 0, 1024, 768))
    write_slide(tmp_path / "a.svs", picture, downsamples=[1], edit=lambda tiles: tiles[:8] + [b""] * 4)
    clear = picture.convert("RGBA")
    clear.paste((226, 150, 190, 0), (0, 512, 1024, 768))
    clear.save(tmp_path / "a.png")
    for name in "a.svs", "a.png":
        with Slide(tmp_path / name, 128, 0.5, 0.5) as slide:
            assert slide.tissue().tolist() == BLOCK and slide.read(256, 600).min() == 255


def test_an_image_smaller_than_a_patch_and_a_rotated_one(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = texture((100, 60))
    for name in "a.png", "a.tif":
        picture.save(tmp_path / name, exif=exif)
        with Slide(tmp_path / name, 128, 0.5, 0.5) as slide:
            assert slide.dimensions == (60, 100) and slide.tissue().tolist() == [[0, 0]]
            assert np.array_equal(slide.read(0, 0)[:100, :60], np.rot90(picture, -1))


def test_a_damaged_tile_spoils_only_its_own_patches(tmp_path):
    picture = texture((1024, 512))
    path = write_slide(tmp_path / "a.svs", picture, edit=lambda tiles: [b"rubbish", *tiles[1:]])
    with Slide(path, 64, 0.5) as slide:

        def read(x):
            try:
                return np.array_equal(slide.read(x, 64), picture.crop((x, 64, x + 64, 128)))
            except SlideError as error:
                return "a.svs: damaged near" in str(error) and "named"

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, [0, 320, 640, 900] * 10)) == ["named", True, True, True] * 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.svs", "a.tif", "a.jpg"])
def test_cut_and_foreign_files_are_named(tmp_path, name):
    path = tmp_path / name
    scene().save(path) if name == "a.jpg" else write_slide(path, scene())
    whole = path.read_bytes()
    for content in b"", b"<html>404</html>", whole[: len(whole) // 2]:
        path.write_bytes(content)
        with pytest.raises(SlideError, match=f"{name}: .*(empty|damaged)"), Slide(path, 64, 0.5, 0.5) as slide:
            slide.tissue()


def test_without_openslide(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(SlideError, match=r'a.svs: .*pip install "\.\[slides\]"'):
        Slide(write_pyramid(tmp_path / "a.svs", 512), 64, 0.5)
    with pytest.raises(SlideError, match="huge.png: over the limit.*tiled TIFF.*pip install"):
        Slide(claim_size(tmp_path / "huge.png", 60_000, 60_000), 64, 0.5, 0.5)
    scene().save(tmp_path / "a.tif")
    with Slide(tmp_path / "a.tif", 128, 0.5, 0.5) as slide:
        assert slide.tissue().tolist() == BLOCK


def test_a_large_pyramid_costs_no_more_pixels_than_a_small_one(tmp_path, monkeypatch):
    areas, real = [], openslide.OpenSlide.read_region

    def counted(self, place, level, size):
        areas[-1] += size[0] * size[1]
        return real(self, place, level, size)

    monkeypatch.setattr(openslide.OpenSlide, "read_region", counted)
    for side in 5_000, 50_000:
        areas.append(0)
        with Slide(write_pyramid(tmp_path / f"{side}.svs", side), 250, 0.5) as slide:
            assert areas[-1] == 0
            places = slide.tissue()
            assert slide.thumbnail().size == (1024, 1024)
        assert len(places) == (side * 0.6 / 250) ** 2 and places.min() == side * 0.2
    assert areas[1] <= areas[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_slide_without_a_pyramid_is_never_whole_in_memory(tmp_path):
    path = write_pyramid(tmp_path / "a.svs", 7_500, pyramid=False)  # 225 MB as OpenSlide's pixels
    code = f"""
from data.tiling import Slide
print(len(Slide({str(path)!r}, 250, 0.5).tissue()), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    patches, kilobytes = map(int, output.split())
    assert patches == 18 * 18 and kilobytes < 225_000


def test_real_slides(shared):
    cmu, tcga = sorted((shared / "data/slides").glob("*.svs"))
    with pytest.raises(ValueError, match="--mpp"):
        Slide(tcga, 300, 0.5)
    for path, mpp, least in (cmu, 0.499, 25), (tcga, 0.5, 90):
        with Slide(path, 300, 0.5, 0.5) as slide:
            places = slide.tissue()
            assert slide.mpp == mpp and len(places) >= least and slide.warnings() == []
            for x, y in places[:: len(places) // 5].tolist():
                patch = slide.read(x, y)
                assert np.array_equal(patch, oracle(path, x, y, 0, 300))
                assert (patch[..., 1] < 200).mean() > 0.1


@pytest.mark.parametrize("folder", ["colon_biopsies", "patchgastric"])
def test_real_patches_are_tissue_dark_tumour_included(shared, folder):
    paths = sorted((shared / "data" / folder / "patches").iterdir())
    masks = [tissue_and_ink(Image.open(path).resize((16, 16), Image.Resampling.BOX)) for path in paths[::5]]
    assert np.mean([tissue.mean() >= 0.25 and ink.mean() <= 0.2 for tissue, ink in masks]) >= 0.95


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda path: Slide(path, 0.5, 128, 0.5), "size is 0.5"),
        (lambda path: Slide(path, (64, 64), 0.5, 0.5), "size is .*one whole number"),
        (lambda path: Slide(path, 64, 0, 0.5), "mpp is 0"),
        (lambda path: Slide(path, 64, None, 0.5), "mpp is None"),
        (lambda path: Slide(np.zeros((9, 9, 3), np.uint8), 64, 0.5, 0.5), "path is of type ndarray"),
        (lambda path: Slide(Image.new("RGB", (0, 9)), 64, 0.5, 0.5), "the image: an empty image"),
        (lambda path: tissue_and_ink(Image.new("RGBA", (12, 12))), "not a Pillow image in RGB"),
    ],
)
def test_a_callers_mistake_is_named(tmp_path, mistake, message):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=message):
        mistake(tmp_path / "a.png")
