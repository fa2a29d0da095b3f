"""Runs the shipped object of a bundle for another CPU. Each emulator is imported when needed."""

from glowbridge.runtime.emulators.runner import CALL_SECONDS, EmulatedRunner, missing_dependency

__all__ = ["CALL_SECONDS", "EmulatedRunner", "missing_dependency"]
