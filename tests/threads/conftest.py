import pytest

from glowbridge.backends.builtin.schedule import tasks, winograd


@pytest.fixture
def small_tasks(monkeypatch):
    """Divide even the small layers that tests can afford."""
    monkeypatch.setattr(tasks, "_LEAST_CYCLES", 2)
    monkeypatch.setattr(winograd, "_SHARED_CHECK_ELEMENTS", 2000)
