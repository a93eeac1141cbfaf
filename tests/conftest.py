import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("PLAINCAP_TEST_DATA", Path(__file__).resolve().parents[2] / "shared"))
if (SHARED / "nltk_data").is_dir():
    os.environ.setdefault("NLTK_DATA", str(SHARED / "nltk_data"))


@pytest.fixture(scope="session")
def shared():
    """The real data and golden files, which may not be redistributed."""
    if not (SHARED / "golden").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real data at {SHARED}; set PLAINCAP_TEST_DATA")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Toy models gain nothing from more, and sums are then the same here and in the processes that tests start."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A folder of drawn data for each kind of model. Copy it before changing it."""
    from data.demo import draw_scenes, draw_slides

    root = tmp_path_factory.mktemp("toys")
    draw_slides(root / "sgmt", slides=30, patches=(3, 12))
    draw_scenes(root / "ptsn", scenes=36)
    return {kind: root / kind for kind in ("sgmt", "ptsn")}


@pytest.fixture(scope="session")
def toy_runs(toy_data, tmp_path_factory):
    """A finished run folder of each kind, trained on toy_data. Copy it before changing it."""
    import toys

    import train_ptsn
    import train_sgmt

    root = tmp_path_factory.mktemp("runs")
    for kind, script in (("sgmt", train_sgmt), ("ptsn", train_ptsn)):
        assert script.main(toys.arguments(kind, toy_data[kind], root / kind)) == 0
    return {kind: root / kind for kind in toy_data}
