"""Real weights for tests. A failed download skips the test, except in CI."""

import os

import pytest

from nets.weights import fetch


def downloaded(name, *side_files):
    """The cached folder of a Hugging Face model, which transformers can read too."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_HUB_CACHE", os.devnull)  # so that all of the files are in our own cache
            return [fetch(name, file) for file in ("model.safetensors", "config.json", *side_files)][0].parent
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
