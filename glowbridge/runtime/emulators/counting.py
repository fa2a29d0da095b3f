"""Counts the instructions that Unicorn executes, for `run --instructions` and the report.

A hook counts the entries to each basic block, and the blocks are decoded afterwards. The result is
not a cycle count.
"""

from collections.abc import Callable

import numpy as np
from unicorn.unicorn_const import UC_HOOK_BLOCK
from unicorn.unicorn_py3.unicorn import Uc

from glowbridge.runtime.emulators.hooks import add_hook

# An instruction's length in bytes, from its first halfword.
_LENGTHS: dict[str, Callable[[int], int]] = {
    "arm": lambda first: 4 if first >> 11 >= 0b11101 else 2,
    "aarch64": lambda _: 4,
    "riscv32": lambda first: 4 if first & 0b11 == 0b11 else 2,
}


def count_instructions(cpu: Uc, machine: str, code: range, run: Callable[[], object]) -> int:
    """Count the instructions that `cpu` executes during `run`. `code` spans the whole program."""
    counts = np.zeros(1 + len(code), np.uint64)  # This is laid out as hooks.cpp's `Counts`.
    counts[0] = code.start
    remove_hook = add_hook(cpu, UC_HOOK_BLOCK, "count_block", counts, code)
    try:
        run()
    finally:
        remove_hook()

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
