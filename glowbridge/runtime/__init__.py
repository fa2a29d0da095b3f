"""Opens a bundle and runs it from Python."""

from glowbridge.runtime.bundle import Bundle
from glowbridge.runtime.loading import load, load_if_runnable, why_not_runnable

__all__ = ["Bundle", "load", "load_if_runnable", "why_not_runnable"]
