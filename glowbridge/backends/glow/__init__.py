"""The Glow back end: legalize for Glow's importer -> run model-compiler -> read its header."""

from glowbridge.backends.glow.driver import compile_network
from glowbridge.backends.glow.legalize import legalize, legalize_for_export
from glowbridge.backends.glow.program import ENVIRONMENT_VARIABLE, find_program

__all__ = [
    "ENVIRONMENT_VARIABLE",
    "compile_network",
    "find_program",
    "legalize",
    "legalize_for_export",
]
