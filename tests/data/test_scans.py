"""Slide formats and their scales, through the bag that captioning and training use. tifffile writes the TIFFs."""

import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openslide
import pytest
import tifffile
from pyramids import write_dicom, write_slide
from test_tiling import BLOCK, other_stain, scene

from data.bags import SlideFile
from data.tiling import Slide, SlideError

PIXELS = np.asarray(scene())
TILED = {"tile": (128, 256)}


def bag(path, fallback_mpp=None, size=128, mpp=0.5):
    return SlideFile("a", str(path), size, mpp, fallback_mpp)


def scale(x, y=None, unit=None):
    metadata = {"PhysicalSizeX": x, "PhysicalSizeY": y or x}
    return metadata | ({"PhysicalSizeXUnit": unit, "PhysicalSizeYUnit": unit} if unit else {})


def write_ome(folder, metadata, pixels=PIXELS, **options):
    tifffile.imwrite(folder / "a.ome.tif", pixels, metadata=metadata, **options)
    return folder / "a.ome.tif"


@pytest.mark.parametrize("options", [TILED, {}, TILED | {"bigtiff": True, "byteorder": ">"}])
@pytest.mark.parametrize(("length", "unit"), [(0.5, None), (0.5, "µm"), (500, "nm"), (5e-4, "mm"), (5e-7, "m")])
def test_ome_scale_in_any_unit(tmp_path, length, unit, options):
    with bag(write_ome(tmp_path, scale(length, unit=unit), **options)).open() as slide:
        assert slide.file_mpp == pytest.approx(0.5)


@pytest.mark.parametrize(("per_unit", "unit"), [(2, "um"), (2, "micron"), (2, "\\u00B5m"), (2000, "mm")])
def test_imagej_scale(tmp_path, per_unit, unit):
    # The description is spelled out, as versions of tifffile differ in what they escape.
    tags = {"description": f"ImageJ=1.11a\nimages=1\nunit={unit}\n", "resolutionunit": "NONE", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, resolution=(per_unit,) * 2, **tags)
    slide = bag(tmp_path / "a.tif")
    assert slide.places.tolist() == BLOCK and slide.warnings() == []


def test_a_scale_that_cannot_be_trusted_asks_for_mpp(tmp_path):
    def asks(path):
        with pytest.raises(SlideError, match="--mpp"):
            len(bag(path))
        assert bag(path, 0.5).places.tolist() == BLOCK

    for metadata in {}, scale(0.5, unit="pixel"), scale(352.8), scale(0.5, 0.7):
        asks(write_ome(tmp_path, metadata))
    assert "squashed" in bag(tmp_path / "a.ome.tif", 0.5).warnings()[0]

    of_a_larger_picture = tifffile.tiffcomment(write_ome(tmp_path, scale(0.25), PIXELS.repeat(2, axis=0)))
    for text in of_a_larger_picture, "<OME><broken></OME>", "ImageJ=1.54\nimages=1\n":
        tifffile.imwrite(tmp_path / "b.tif", PIXELS, description=text, metadata=None, resolution=(2, 2))
        asks(tmp_path / "b.tif")


def test_exactly_one_micron_is_doubted_and_yields_to_mpp(tmp_path):
    path = write_ome(tmp_path, scale(1.0))
    assert bag(path).grid().span == 64 and "placeholder" in bag(path).warnings()[0]
    assert "--slide-mpp" in bag(path).warnings()[0]  # in extract.py, --mpp would leave the slide's scale wrong
    assert bag(path, 0.5).grid().span == 128 and bag(path, 0.5).warnings() == []


@pytest.mark.parametrize(
    ("axes", "shape", "message"),
    [
        ("CYX", (3, 64, 64), "fluorescence or grey OME-TIFF"),
        ("YX", (64, 64), "fluorescence or grey OME-TIFF"),
        ("CYXS", (2, 64, 64, 3), "fluorescence or grey OME-TIFF"),
        ("ZYXS", (5, 64, 64, 3), "multi-plane OME-TIFF, with 5"),
        ("TYXS", (2, 64, 64, 3), "multi-plane OME-TIFF, with 2"),
    ],
)
def test_fluorescence_and_stacks_are_refused_by_name(tmp_path, axes, shape, message):
    photometric = "rgb" if axes.endswith("S") else "minisblack"
    path = write_ome(tmp_path, scale(0.5) | {"axes": axes}, np.zeros(shape, np.uint8), photometric=photometric)
    with pytest.raises(SlideError, match=f"a.ome.tif: a {message}"):
        len(bag(path, 0.5))


def test_an_ome_file_of_several_images(tmp_path):
    def written(*images):
        with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
            for pixels, metadata in images:
                file.write(pixels, metadata=metadata)
        return bag(tmp_path / "a.ome.tif")

    scan = (PIXELS, scale(0.5))
    preview = (PIXELS[::8, ::8], scale(4))
    assert written(scan, preview).warnings() == []
    assert "first of the OME-TIFF's 2 scenes" in written(scan, scan).warnings()[0]
    with pytest.raises(SlideError, match="label or preview; export series 1"):
        len(written(preview, scan))


def write_sub_pyramid(path, levels, planar=False, file_options=(), **options):
    with tifffile.TiffWriter(path, **dict(file_options)) as file:
        for number, level in enumerate(levels):
            place = {"subfiletype": 1} if number else {"subifds": len(levels) - 1, "metadata": scale(0.5)}
            if planar:
                level = level.transpose(2, 0, 1)
            layout = "separate" if planar else "contig"
            file.write(level, photometric="rgb", planarconfig=layout, **TILED, **place, **options)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zlib", "predictor": True},
        {"compression": "zlib", "planar": True},
        {"file_options": {"bigtiff": True}},
        {"file_options": {"bigtiff": True, "byteorder": ">"}},
    ],
)
def test_each_level_of_a_pyramid_in_subifds_gives_its_own_pixels(tmp_path, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "openslide", None)
    rng = np.random.default_rng(0)
    levels = [rng.integers(0, 256, (600 // step, 840 // step, 3), np.uint8) for step in (1, 2, 4)]
    path = write_sub_pyramid(tmp_path / "a.ome.tif", levels, **options)
    for level, step in zip(levels, (1, 2, 4), strict=True):
        on_white = np.pad(level, [(0, 100), (0, 100), (0, 0)], constant_values=255)
        corners = rng.integers(0, level.shape[:2], (12, 2))
        with bag(path, size=100, mpp=0.5 * step).open() as slide, ThreadPoolExecutor(3) as pool:
            patches = pool.map(slide.read, corners[:, 1] * step, corners[:, 0] * step)
            for (y, x), patch in zip(corners, patches, strict=True):
                assert np.array_equal(patch, on_white[y : y + 100, x : x + 100])


def write_coded(path, levels, format, compression, photometric, **coding):
    """An OME-TIFF whose tiles are whole JPEG or JPEG 2000 streams."""

    def encoded(level):
        for y in range(0, level.height, 128):
            for x in range(0, level.width, 256):
                file = io.BytesIO()
                level.crop((x, y, x + 256, y + 128)).save(file, format, no_jp2=True, **coding)
                yield file.getvalue()

    # tifffile cannot encode these without imagecodecs, so it stores them as Deflate, and the tags are put right.
    with tifffile.TiffWriter(path) as file:
        for number, level in enumerate(levels):
            place = {"subfiletype": 1} if number else {"subifds": len(levels) - 1 or None, "metadata": scale(0.5)}
            shape = (level.height, level.width, 3)
            file.write(encoded(level), shape=shape, dtype="u1", compression="zlib", **TILED, **place)
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages[0], *(file.pages[0].pages or ()):
            page.tags["Compression"].overwrite(compression)
            page.tags["PhotometricInterpretation"].overwrite(photometric)
    return path


@pytest.mark.parametrize("steps", [(1,), (1, 2)])
@pytest.mark.parametrize(
    ("format", "compression", "photometric", "coding"),
    [
        ("JPEG", 7, 6, {}),
        ("JPEG", 7, 2, {"keep_rgb": True}),
        ("JPEG", 7, 2, {"subsampling": "4:2:0"}),  # as by Bio-Formats 6: YCbCr, and tagged RGB
        ("JPEG", 7, 2, {"subsampling": "4:4:4"}),
        ("JPEG2000", 33005, 2, {}),
    ],
)
def test_jpeg_tiles_keep_their_colours(tmp_path, capfd, steps, format, compression, photometric, coding):
    levels = [scene().reduce(step) for step in steps]
    path = write_coded(tmp_path / "a.ome.tif", levels, format, compression, photometric, **coding)
    assert bag(path).places.tolist() == BLOCK
    with bag(path, mpp=0.5 * steps[-1]).open() as slide:
        start = 256 // steps[-1]
        expected = np.asarray(levels[-1], int)[start : start + 128, start : start + 128]
        assert np.abs(slide.read(256, 256) - expected).mean() < 6
    assert capfd.readouterr().err == ""


def test_mistagged_jpeg_strips_are_refused_as_such(tmp_path):
    strip = io.BytesIO()
    scene().save(strip, "JPEG", subsampling="4:4:4")
    layout = {"shape": PIXELS.shape, "dtype": "u1", "rowsperstrip": len(PIXELS), "compression": "zlib"}
    path = write_ome(tmp_path, scale(0.5), iter([strip.getvalue()]), **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(7)
    with pytest.raises(SlideError, match="a.ome.tif: JPEG strips .* Bio-Formats 6; export"):
        len(bag(path))


def test_a_sound_file_that_openslide_declines_is_not_called_damaged(tmp_path):
    regions = "".join(
        f'<image><pixels><dimension sizeX="256" sizeY="256" r="0" ifd="{page}"/></pixels>'
        f'<view sizeX="{side}" sizeY="{side}" offsetX="{200_000 * page + 1}" offsetY="1"/><scanSettings>'
        f"<objectiveSettings><objective>{2_560_000 // side}</objective></objectiveSettings><illuminationSettings>"
        "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        for page, side in enumerate([64_000, 128_000])
    )
    space = "http://www.leica-microsystems.com/scn/2010/10/01"
    xml = f'<scn xmlns="{space}"><collection sizeX="900000" sizeY="900000">{regions}</collection></scn>'
    with tifffile.TiffWriter(tmp_path / "a.scn") as file:
        for description in xml, None:
            file.write(PIXELS[:256, :256], description=description, metadata=None, **TILED)
    with pytest.raises(SlideError, match="does not read this kind of Leica file .*; export each region") as caught:
        len(bag(tmp_path / "a.scn"))
    assert "damaged" not in str(caught.value).removeprefix(str(tmp_path))


@pytest.mark.filterwarnings("ignore")
def test_a_cut_pyramid_is_named(tmp_path):
    path = write_sub_pyramid(tmp_path / "a.ome.tif", [PIXELS, PIXELS[::4, ::4]])
    whole = path.read_bytes()
    for length in 6, 100, len(whole) // 2:
        path.write_bytes(whole[:length])
        with pytest.raises(SlideError, match="a.ome.tif: .*damaged"):
            len(bag(path, 0.5))


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_any_file_of_a_dicom_series_gives_the_whole_slide(tmp_path, suffix):
    write_dicom(tmp_path, scene(tissue=False), mpp=0.25, series=2, suffix=suffix)
    for path in write_dicom(tmp_path, scene(), suffix=suffix):
        assert bag(path).places.tolist() == BLOCK
        assert np.array_equal(bag(path).read([0])[0], PIXELS[256:384, 256:384])


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_dicom_with_an_old_openslide_or_none(tmp_path, monkeypatch, suffix):
    path = write_dicom(tmp_path, scene(), suffix=suffix)[0]
    monkeypatch.setattr(openslide, "__library_version__", "4.0.0")  # which mistakes some slides' colours
    with pytest.raises(SlideError, match="DICOM slides need OpenSlide 4.0.1 or later, not 4.0.0; run pip"):
        len(bag(path))
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(SlideError, match="DICOM slides need OpenSlide 4.0.1 or later; run pip"):
        len(bag(path))


@pytest.mark.parametrize(
    ("name", "format"),
    [("a.VSI", "Olympus VSI"), ("a.isyntax", "iSyntax"), ("a.czi", "CZI"), ("a.dcm", "DICOM"), ("a.mrxs", "MIRAX")],
)
def test_a_format_that_cannot_be_read_is_named_though_it_holds_a_preview(tmp_path, name, format):
    scene().save(tmp_path / name, "TIFF")
    with pytest.raises(SlideError, match=f"{name}: .*{format}.*; "):
        len(bag(tmp_path / name, 0.5))


def test_warnings_survive_restored_places_and_cost_no_second_search(tmp_path, monkeypatch):
    picture = scene()
    picture.paste(other_stain((384, 256), (85, 50, 25), (180, 140, 100)), (256, 512))
    path = write_slide(tmp_path / "a.svs", picture)
    searched = bag(path)
    restored = bag(path)
    gone = bag(path)
    restored.places = gone.places = searched.places
    monkeypatch.setattr(Slide, "tissue", None)
    (warning,) = restored.warnings()
    assert "left out" in warning

    path.unlink()
    assert pickle.loads(pickle.dumps(searched)).warnings() == restored.warnings() == [warning]
    assert "not checked" in gone.warnings()[0]


def test_the_grid_knows_where_the_scanned_area_begins(tmp_path, monkeypatch):
    path = write_slide(tmp_path / "a.svs", scene())
    assert bag(path).grid().origin == (0, 0)
    properties = {**openslide.OpenSlide(path).properties, "openslide.bounds-x": "200", "openslide.bounds-y": "90"}
    monkeypatch.setattr(openslide.OpenSlide, "properties", properties)
    grid = bag(path).grid()
    assert grid.origin == (200, 90) and grid.places.tolist() == BLOCK
