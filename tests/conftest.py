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
