import pytest

from glowbridge.backends.builtin.schedule import tasks


@pytest.fixture
def small_tasks(monkeypatch):
    """Divide even the small layers that tests can afford."""
    monkeypatch.setattr(tasks, "_LEAST_CYCLES", 2)
