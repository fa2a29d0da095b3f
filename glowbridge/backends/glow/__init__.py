"""The Glow back end: legalize for Glow's importer -> run model-compiler -> read its header."""

from collections.abc import Collection
from pathlib import Path

from glowbridge.backends.glow.driver import compile_network
from glowbridge.backends.glow.legalization import legalize, legalize_for_export
from glowbridge.backends.glow.model_compiler import ENVIRONMENT_VARIABLE, find_program
from glowbridge.backends.glow.rules import RULES
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.options import BuildOptions

__all__ = [
    "ENVIRONMENT_VARIABLE",
    "OPERATORS",
    "TITLE",
    "check_network",
    "compile_network",
    "legalize_for_export",
    "programs",
]

TITLE = "Glow"
OPERATORS: Collection[str] = {*RULES, *RECURRENT_OPERATORS}  # The latter are unrolled for it.
check_network = legalize


def programs(build: BuildOptions) -> list[Path]:
    return [find_program(build.glow.program)]
