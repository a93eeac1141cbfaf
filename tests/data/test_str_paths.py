"""Every public function of data/ that takes a Path gives the same for a str."""

import numpy as np
import pytest
from slide_paths import find_slides

from data import demo, features, images
from data.discovery.inputs import reading_of
from data.discovery.slides import find_table, match_table
from data.discovery.walk import file_kind
from data.tables.annotations import find_annotations, read_annotations
from data.tables.photos import read_photo_set
from data.tables.predictions import read_references, read_results
from data.tables.sheets import read_text
from data.tables.table import read_slide_table, read_table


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
        ("slides/captions.csv", read_text),
        ("slides/captions.csv", lambda path: read_table(path, quiet)),
        ("slides/captions.csv", lambda path: read_slide_table(path, quiet)),
        ("slides/captions.csv", lambda path: match_table(path, ["slide-001"], quiet)),
        ("slides", find_table),
        ("slides", lambda path: find_slides(path, "auto", 32)),
        ("slides/slide-000", lambda path: reading_of(find_slides(path, "auto", 32), path)),
        ("scenes/images/scene-0000.png", images.is_image),
        ("scenes/images/scene-0000.png", file_kind),
        ("scenes/captions.csv", lambda path: read_annotations(path, quiet)),
        ("scenes", find_annotations),
        ("scenes", lambda path: read_photo_set(path, 0, quiet, images=path)),
        ("scenes", read_references),
        ("results.json", read_results),
        ("a.npy", features.feature_shape),
        ("a.npy", lambda path: features.read_features(path, np.array([1])).tolist()),
        ("a.npy", lambda path: [features.read_coords(path)]),
    ],
)
def test_a_str_does_for_a_path(root, name, call):
    expected = call(root / name)
    assert expected and call(str(root / name)) == expected
