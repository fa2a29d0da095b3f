"""The constant region: a back end's weights, followed by the state's reset values."""

from collections.abc import Sequence

import numpy as np

from glowbridge.bundle.compiled import ALIGNMENT, Compiled, aligned
from glowbridge.bundle.manifest import StatePair
from glowbridge.network import State

_BYTES_PER_LINE = 20
_ITEMS = np.array([b" 0X%02X," % byte for byte in range(256)])


def region_size(used: int) -> int:
    """Never zero, which no C array can be, and a multiple that `aligned_alloc` takes."""
    return max(ALIGNMENT, aligned(used))


def constant_region(compiled: Compiled, states: Sequence[State]) -> tuple[bytes, list[StatePair]]:
    """The region's bytes, and where each state's reset value lies in them."""
    parts, size, pairs = [compiled.constants], len(compiled.constants), []
    for state in states:
        value = state.reset.tobytes()
        offset = None
        if value.strip(b"\0"):
            offset = aligned(size)
            parts += [bytes(offset - size), value]
            size = offset + len(value)
        shared = compiled.input_offsets[state.input] == compiled.output_offsets[state.output]
        pairs.append(
            StatePair(
                input=state.input,
                output=state.output,
                lifted=state.lifted_from is not None,
                reset_offset=offset,
                in_place=shared and state.cache is not None,
                length=state.cache.length if state.cache else None,
                capacity=state.cache.capacity if state.cache else None,
            )
        )
    return b"".join([*parts, bytes(region_size(size) - size)]), pairs


def as_array_contents(region: bytes) -> bytes:
    """The text that goes between a C array's braces, in Glow's form."""
    values = np.frombuffer(region, np.uint8)
    whole = len(values) - len(values) % _BYTES_PER_LINE
    lines = np.full((whole // _BYTES_PER_LINE, _BYTES_PER_LINE * _ITEMS.itemsize + 1), b"\n")
    lines[:, :-1] = _ITEMS[values[:whole].reshape(-1, _BYTES_PER_LINE)].view("S1")
    return b"".join([lines.data, _ITEMS[values[whole:]].data, b"\n"])
