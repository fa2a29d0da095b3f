"""Loads a compiled bundle and runs it from Python, on this CPU or under an emulator.

This serves `glowbridge.load`, `run`, `generate` and verification. A C or C++ program that uses a
bundle needs none of it.
"""

from glowbridge.runtime.bundle import Bundle
from glowbridge.runtime.loading import load, load_if_runnable, usable_threads, why_not_runnable

__all__ = ["Bundle", "load", "load_if_runnable", "usable_threads", "why_not_runnable"]
