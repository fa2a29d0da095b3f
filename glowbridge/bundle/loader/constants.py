"""Lays out the constant region, which holds the weights and then the state's reset values.

It also writes that region as text, for NAME.weights.txt.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from glowbridge.bundle.compiled import ALIGNMENT, Compiled, aligned
from glowbridge.bundle.manifest import Manifest, StatePair
from glowbridge.graph.network import State
from glowbridge.targets import Target

_BYTES_PER_LINE = 20
_ITEMS = np.array([b" 0X%02X," % byte for byte in range(256)])
_CHECK = """\
#if defined(_GLOW_BUNDLE_COMMON_DEFS) && GLOWBRIDGE_COMPILE_ID_{name} != 0x{compile_id}
#error "{name}.weights.txt needs the {name}.h of its own compile to be included before it"
#else
"""
# Code reaches data within 2 GiB of it, and this leaves an eighth of that for all else.
_MOST_NEAR_BYTES = 7 << 28
# x86-64 has a section for large data. On AArch64 only the unwind tables need to be within 2 GiB of
# the code, and data within 4 GiB, so the weights go between them, where they are still read-only.
_FAR_SECTIONS = {
    "x86_64": ('.lrodata.glowbridge, \\"al\\"', math.inf),
    "aarch64": ('.data.rel.ro.glowbridge, \\"aw\\"', 7 << 29),
}


@dataclass(frozen=True)
class FarWeights:
    """How weights are linked that would put the rest of a program out of its code's reach.

    They go into a section that linkers place apart, and the program finds them through a pointer.
    """

    section: str | None  # Its name and flags, or None if the target has no such section.

    @classmethod
    def of(cls, size: int, target: Target) -> "FarWeights | None":
        if size < _MOST_NEAR_BYTES or not target.is_64_bit:
            return None
        section, most = _FAR_SECTIONS.get(target.triple.partition("-")[0], (None, 0))
        return cls(section if target.object_format == "ELF" and size <= most else None)


def region_size(used: int) -> int:
    """Round a size up, since a C array can't be empty and `aligned_alloc` needs a multiple."""
    return max(ALIGNMENT, aligned(used))


def constant_region(compiled: Compiled) -> bytes:
    return compiled.constants.ljust(region_size(len(compiled.constants)), b"\0")


def state_pairs(compiled: Compiled, states: Sequence[State]) -> Iterator[StatePair]:
    """Yield the manifest's record of each state."""
    reset_values = compiled.state.reset_values if compiled.state else {}
    for state in states:
        value = reset_values.get(state.input)
        shared = compiled.input_offsets[state.input] == compiled.output_offsets[state.output]
        yield StatePair(
            input=state.input,
            output=state.output,
            lifted=state.lifted_from is not None,
            reset_offset=value.constant_offset if value else None,
            in_place=shared and state.cache is not None,
            length=state.cache.length if state.cache else None,
            capacity=state.cache.capacity if state.cache else None,
        )


def as_array_contents(region: bytes, manifest: Manifest) -> bytes:
    """Format the region as a C array's initializer, in the form that Glow writes.

    An `#if` around it rejects the header of another compile. A truncated copy lacks the final
    `#endif`, so it doesn't compile either.
    """
    opening = _CHECK.format(name=manifest.name, compile_id=manifest.compile_id).encode()
    values = np.frombuffer(region, np.uint8)
    whole = len(values) - len(values) % _BYTES_PER_LINE
    lines = np.full((whole // _BYTES_PER_LINE, _BYTES_PER_LINE * _ITEMS.itemsize + 1), b"\n")
    lines[:, :-1] = _ITEMS[values[:whole].reshape(-1, _BYTES_PER_LINE)].view("S1")
    return b"".join([opening, lines.data, _ITEMS[values[whole:]].data, b"\n#endif\n"])
