"""Where a bundle keeps its state's reset values, and how it knows that the state has been set.

A marker in the mutable region says so, which every view of that region then agrees on. Zero there
means a region that was only zeroed, and any other value an uninitialized one.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from glowbridge.bundle.compiled import Status, aligned
from glowbridge.bundle.templating import template_environment
from glowbridge.graph.network import State
from glowbridge.options import Interface

MARKER_SIZE = 4

_TEMPLATES = template_environment(Path(__file__).parent)


@dataclass(frozen=True)
class ResetValue:
    """A state's initial value, where that is not all zeros. Offsets and sizes are in bytes."""

    constant_offset: int
    mutable_offset: int
    size: int


@dataclass(frozen=True)
class StateLayout:
    reset_values: Mapping[str, ResetValue]  # by the state's input
    marker_offset: int
    marker: int

    def is_checked_by_object(self, interface: Interface) -> bool:
        """Zeros need no code. With Glow's in-place step, a zeroed state stays zero, as in Glow."""
        return bool(self.reset_values) and not interface.carries_state

    def check_function(self, name: str) -> str:
        """C++ for `static int name(constantWeight, mutableWeight)`, which readies the state."""
        template = _TEMPLATES.get_template("state.cpp.j2")
        return template.render(vars(self), name=name, not_reset=Status.NOT_RESET.value).rstrip()


def lay_out_state(
    states: Sequence[State], offsets: Mapping[str, int], constants: bytes, marker_offset: int
) -> tuple[StateLayout | None, bytes]:
    """The layout, and the constant region with the reset values after the weights."""
    if not states:
        return None, constants
    parts, size, reset_values = [constants], len(constants), {}
    places = [(offsets[state.input], state.reset.nbytes) for state in states]
    # The marker that another model left in the same memory should not pass for this one's.
    marker = zlib.crc32(repr(places).encode())
    for state in states:
        value = state.reset.tobytes()
        if value.strip(b"\0"):
            reset_values[state.input] = ResetValue(aligned(size), offsets[state.input], len(value))
            parts += [bytes(aligned(size) - size), value]
            size = aligned(size) + len(value)
            marker = zlib.crc32(value, marker)
    marker = marker & ~0x100 | 1  # Its two low bytes differ, so no fill with one byte equals it.
    return StateLayout(reset_values, marker_offset, marker), b"".join(parts)
