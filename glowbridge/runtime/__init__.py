"""Opens a bundle and runs it from Python."""

from glowbridge.runtime.bundle import Bundle
from glowbridge.runtime.loading import load

__all__ = ["Bundle", "load"]
