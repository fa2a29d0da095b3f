"""Counts the instructions that Unicorn executes, which are not cycles."""

import ctypes
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from unicorn.unicorn_const import UC_HOOK_BLOCK
from unicorn.unicorn_py3.unicorn import Uc, UcError, uclib

from glowbridge import toolchain
from glowbridge.targets import resolve_target

# An instruction's length in bytes, from its first halfword.
_LENGTHS: dict[str, Callable[[int], int]] = {
    "arm": lambda first: 4 if first >> 11 >= 0b11101 else 2,
    "aarch64": lambda _: 4,
    "riscv32": lambda first: 4 if first & 0b11 == 0b11 else 2,
}


def count_instructions(cpu: Uc, machine: str, code: range, run: Callable[[], object]) -> int:
    """Those that `run` has `cpu` execute. `code` holds the addresses of the whole program."""
    counts = np.zeros(1 + len(code), np.uint64)  # the `Counts` of counter.cpp
    counts[0] = code.start
    hook = ctypes.c_size_t()
    callback = ctypes.cast(_counter().count_block, ctypes.c_void_p)
    everywhere = 1, 0
    # `Uc.hook_add` takes only Python functions.
    arguments = ctypes.byref(hook), UC_HOOK_BLOCK, callback, counts.ctypes.data, *everywhere
    if status := uclib.uc_hook_add(cpu._uch, *arguments):
        raise UcError(status)
    cpu.ctl_flush_tb()  # Blocks that are already translated don't call the hook.
    try:
        run()
    finally:
        uclib.uc_hook_del(cpu._uch, hook)
        cpu.ctl_flush_tb()

    halfwords = np.frombuffer(cpu.mem_read(code.start, len(code)), "<u2").tolist()
    length = _LENGTHS[machine]
    blocks = counts[1:].reshape(-1, 2)
    total = 0
    for start in np.flatnonzero(blocks[:, 0]).tolist():
        entries, size = blocks[start].tolist()
        at = start
        while at < start + size // 2:
            at += length(halfwords[at]) // 2
            total += entries
    return total


@cache
def _counter() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        source = Path(__file__).with_name("counter.cpp")
        code, library = Path(scratch, "counter.o"), Path(scratch, "counter.so")
        toolchain.compile_object(source, code, resolve_target("host"), ["-O2"])
        toolchain.link_shared([code], library)
        return ctypes.CDLL(str(library))
