"""Fixtures for the tests of the Glow back end."""

import os
import tempfile

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("glow") and not os.environ.get("GLOW_MODEL_COMPILER"):
        pytest.skip("GLOW_MODEL_COMPILER doesn't name Glow's model-compiler")


@pytest.fixture(autouse=True)
def _logs_in_tmp_path(tmp_path, monkeypatch):
    """A failure keeps Glow's log in the temporary folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
