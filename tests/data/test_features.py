import pickle
import sys

import h5py
import numpy as np
import pytest
import torch

from data.errors import InputError
from data.features import FEATURE_SUFFIXES, feature_shape, read_coords, read_features

BAG = np.random.default_rng(0).integers(-99, 99, (50, 12)).astype(np.float32)  # exact in every type
COORDS = np.arange(100).reshape(50, 2) * 256
ROWS = np.array([0, 3, 4, 49])


def write(path, features, **others):
    if path.suffix == ".npy":
        np.save(path, features)
    elif path.suffix == ".pt":
        torch.save(torch.from_numpy(features), path)
    else:
        with h5py.File(path, "w") as file:
            file.update({"features": features, **others})
    return path


@pytest.mark.parametrize("suffix", FEATURE_SUFFIXES)
@pytest.mark.parametrize(
    "bag", [BAG, BAG.astype(np.float16), BAG.astype(np.float64), BAG[None], np.asfortranarray(BAG)]
)
def test_rows_come_back(tmp_path, suffix, bag):
    path = write(tmp_path / f"a.b{suffix}", bag)
    rows = read_features(path, ROWS)
    assert feature_shape(path) == (50, 12) and read_coords(path) is None
    assert type(rows) is np.ndarray and rows.dtype == np.float32 and np.array_equal(rows, BAG[ROWS])
    assert np.array_equal(read_features(path, ROWS[1:2]), BAG[3:4])


def test_h5_as_clam_and_trident_write_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, array in {"features": BAG, "coords": COORDS.astype(np.int32)}.items():
            file.create_dataset(name, data=array, chunks=(1, array.shape[1]), maxshape=(None, array.shape[1]))
    assert np.array_equal(read_features(tmp_path / "a.h5", ROWS), BAG[ROWS])
    assert np.array_equal(read_coords(tmp_path / "a.h5"), COORDS)
    with pytest.raises(InputError, match=r"b.h5: coords of shape \[9, 2\]"):
        read_coords(write(tmp_path / "b.h5", BAG, coords=COORDS[:9]))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_dictionary_of_tensors(tmp_path, zipped):
    content = {"features": torch.tensor(BAG).bfloat16().requires_grad_(), "coords": torch.tensor(COORDS)}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert np.array_equal(read_features(tmp_path / "a.pt", ROWS), BAG[ROWS])
    assert np.array_equal(read_coords(tmp_path / "a.pt"), COORDS)


@pytest.mark.parametrize("suffix", FEATURE_SUFFIXES)
def test_faults_name_their_cause(tmp_path, suffix):
    path, spoilt = tmp_path / f"a{suffix}", BAG.copy()
    spoilt[4, 7] = np.nan
    for bag, cause in [
        (spoilt, "row 4 holds NaN"),
        (np.full((50, 2), 1e300), "row 0 holds NaN or infinity"),
        (BAG[:0], "an empty bag"),
        (BAG[0], r"features of shape \[12\]"),
        (BAG.reshape(2, 25, 12), "features of shape"),
        (BAG > 0, "features of type"),
    ]:
        with pytest.raises(InputError, match=f"a{suffix}: {cause}"):
            read_features(write(path, bag), ROWS)
    whole = write(path, BAG).read_bytes()
    for content in b"", whole[:40], whole[:-100], b"<html>404</html>":
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"a{suffix}: .*damaged"):
            feature_shape(path)
    with pytest.raises(FileNotFoundError):
        feature_shape(tmp_path / f"absent{suffix}")


def test_a_file_of_coordinates_alone(tmp_path):
    with h5py.File(tmp_path / "a_patches.h5", "w") as file:
        file["coords"] = COORDS
    with pytest.raises(InputError, match=r"no array named 'features' \(found: coords\)"):
        feature_shape(tmp_path / "a_patches.h5")


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.filterwarnings("ignore")
def test_nothing_is_unpickled(tmp_path):
    marker = Marker(tmp_path / "ran")
    torch.save({"features": marker}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([[marker]]))
    for name in "b.pt", "b.npy":
        (tmp_path / name).write_bytes(pickle.dumps(marker))
    for name in "a.pt", "a.npy", "b.pt", "b.npy":
        with pytest.raises(InputError, match=f"{name}: .*(pickled|not a .npy)"):
            feature_shape(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_without_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", BAG)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r'pip install "\.\[slides\]"'):
        feature_shape(path)
