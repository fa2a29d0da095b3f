"""Turns a whole-signal network into the step network of `--stream`.

`timeline.py` follows time through the graph by the table in `rules.py`. `signals.py` then rewrites
the layers, or `sliding.py` for `--window`.
"""

from glowbridge.normalize.stream.advice import suggest_stream
from glowbridge.normalize.stream.comparison import dependence_on_length
from glowbridge.normalize.stream.network import BlockError, make_step_network, trace_network

__all__ = [
    "BlockError",
    "dependence_on_length",
    "make_step_network",
    "suggest_stream",
    "trace_network",
]
