"""Compiles the benchmark's C++ helpers into shared libraries, and loads them with ctypes."""

import ctypes
from pathlib import Path

import numpy as np

from glowbridge.bundle.compiled import ALIGNMENT
from glowbridge.core.scratch import scratch_folder
from glowbridge.runtime.regions import Bytes
from glowbridge.targets import Target, toolchain


def load_library(source: str, target: Target, *flags: str, joined: bytes = b"") -> ctypes.CDLL:
    """Compile and load `source`, a file in this folder. `joined` is an object to link with it."""
    with scratch_folder({"other.o": joined}) as scratch:
        own, other = scratch / "bench.o", scratch / "other.o"
        toolchain.compile_object(Path(__file__).with_name(source), own, target, ["-O3", *flags])
        return ctypes.CDLL(str(toolchain.link_shared([own, other] if joined else [own])))


def aligned_bytes(size: int) -> Bytes:
    block = np.empty(size + ALIGNMENT, np.uint8)
    block.fill(0)  # Untouched pages would all map to one zero page, which stays in cache.
    return block[-block.ctypes.data % ALIGNMENT :][:size]
