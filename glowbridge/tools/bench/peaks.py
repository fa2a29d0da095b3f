"""This core's limits, measured with the target's instructions."""

import ctypes
import time
from typing import Any

from glowbridge.targets import Target
from glowbridge.targets.toolchain import CPP_ROOT
from glowbridge.tools.bench.native import aligned_bytes, load_library

_SHORTEST_READ = 16 << 10  # within any first-level cache


class Loop:
    """A Timer for one of the loops, which does `work` multiply-adds, or reads that many bytes."""

    def __init__(self, function: Any, *arguments: object) -> None:
        function.restype = ctypes.c_double
        self._function, self._arguments = function, arguments
        self.work: float = function(1, *arguments)

    def __call__(self, count: int) -> float:
        start = time.perf_counter()
        self._function(count, *self._arguments)
        return time.perf_counter() - start


class PeakLoops:
    def __init__(self, target: Target) -> None:
        flags = [f"-DGB_LANES={target.lanes}", f"-DGB_REGISTERS={target.registers}"]
        self._library = load_library("peaks.cpp", target, f"-I{CPP_ROOT / 'kernels'}", *flags)
        self.floats = Loop(self._library.repeat_float)
        self.integers = Loop(self._library.repeat_int8)

    def read_loop(self, size: int) -> Loop:
        """Reads that many bytes over and over, from whichever cache then holds them."""
        data = aligned_bytes(max(size, _SHORTEST_READ))
        return Loop(self._library.repeat_read, data.ctypes, ctypes.c_size_t(data.size))
