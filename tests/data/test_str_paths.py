"""Every public function of data/ that takes a Path gives the same for a str."""

import numpy as np
import pytest

from data import annotations, demo, features, images, inputs, photos, references, slides, tables


def quiet(_):
    pass


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("paths")
    demo.drawn(str(root / "slides"), lambda folder: demo.draw_slides(str(folder), 3, (2, 2)), quiet)
    demo.draw_scenes(str(root / "scenes"), 4)
    np.save(root / "a.npy", np.arange(6.0).reshape(3, 2))
    (root / "results.json").write_text('[{"image_id": 1, "caption": "a dog"}]')
    return root


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("slides/captions.csv", tables.read_text),
        ("slides/captions.csv", lambda path: tables.read_table(path, quiet)),
        ("slides/captions.csv", lambda path: tables.read_slide_table(path, quiet)),
        ("slides/captions.csv", lambda path: slides.match_table(path, ["slide-001"], quiet)),
        ("slides", slides.find_table),
        ("slides", lambda path: inputs.find_slides(path, "auto", 32)),
        ("slides/slide-000", lambda path: inputs.reading_of(inputs.find_slides(path, "auto", 32), path)),
        ("scenes/images", inputs.find_photos),
        ("scenes/images/scene-0000.png", inputs.is_photo),
        ("scenes/images/scene-0000.png", images.is_image),
        ("scenes/images/scene-0000.png", slides.file_kind),
        ("scenes/captions.csv", lambda path: annotations.read_annotations(path, quiet)),
        ("scenes", photos.find_annotations),
        ("scenes", lambda path: photos.read_photo_set(path, 0, quiet, images=path)),
        ("scenes", references.read_references),
        ("results.json", references.read_predictions),
        ("a.npy", features.feature_shape),
        ("a.npy", lambda path: features.read_features(path, np.array([1])).tolist()),
        ("a.npy", lambda path: [features.read_coords(path)]),
    ],
)
def test_a_str_does_for_a_path(root, name, call):
    expected = call(root / name)
    assert expected and call(str(root / name)) == expected
