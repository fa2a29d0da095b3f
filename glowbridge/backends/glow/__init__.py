"""The Glow back end, which compiles a network with Glow's own `model-compiler`.

It legalizes the network for Glow's ONNX importer, runs the program, and reads the memory layout
from the header that Glow writes. `driver.py` has the whole sequence.
"""

from collections.abc import Collection
from pathlib import Path

from glowbridge.backends.glow.driver import compile_network
from glowbridge.backends.glow.legalization import legalize, legalize_for_export
from glowbridge.backends.glow.model_compiler import ENVIRONMENT_VARIABLE, find_program
from glowbridge.backends.glow.rules import RULES
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.options import BuildOptions

TITLE = "Glow"
OPERATORS: Collection[str] = {*RULES, *RECURRENT_OPERATORS}  # Recurrent layers are unrolled first.
check_network = legalize


def programs(build: BuildOptions) -> list[Path]:
    return [find_program(build.glow.program)]
