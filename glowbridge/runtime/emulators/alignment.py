"""Makes Unicorn fault on the unaligned accesses that Armv7-M and Armv8-M hardware faults on.

Only single loads and stores of a word or halfword may be unaligned there. Every other access adds
a multiple of its alignment to a base register, so it is enough to check that register.
"""

import ctypes

import numpy as np
from unicorn import arm_const as arm
from unicorn.unicorn_const import UC_HOOK_CODE
from unicorn.unicorn_py3.unicorn import Uc, uclib

from glowbridge.core.arrays import Array
from glowbridge.runtime.emulators.hooks import add_hook

_REGISTERS = np.array([getattr(arm, f"UC_ARM_REG_R{number}") for number in range(16)])
_SP, _PC = 13, 15  # The hardware keeps both aligned when they are base registers.
_FAULTY_INSTRUCTION = 3  # The index of that field in hooks.cpp's `Alignments`.


class AlignmentCheck:
    """Stops `cpu` at the first instruction in `code` that makes such an access."""

    def __init__(self, cpu: Uc, code: range) -> None:
        functions = (uclib.uc_reg_read, uclib.uc_emu_stop)
        fields = [*(ctypes.cast(f, ctypes.c_void_p).value for f in functions), code.start, 0]
        rules = _rules(np.frombuffer(cpu.mem_read(code.start, len(code)), "<u2"))
        self._data = np.concatenate([np.array(fields, np.uint64), rules.view(np.uint64)])
        add_hook(cpu, UC_HOOK_CODE, "check_alignment", self._data, code)

    def take_fault(self) -> int | None:
        """The address of the instruction that stopped the last call, if one did."""
        address, self._data[_FAULTY_INSTRUCTION] = int(self._data[_FAULTY_INSTRUCTION]), 0
        return address or None


def _rules(first: Array) -> Array:
    """Decode a Thumb instruction at each halfword of the code.

    Returns pairs of bytes: the instruction's base register, and the low bits that must be zero in
    it.
    """
    second = np.append(first[1:], 0)
    short_multiple = first >> 12 == 0b1100  # the 16-bit LDM and STM
    multiple = first & 0xFE40 == 0xE800
    dual = (first & 0xFE40 == 0xE840) & (first & 0x0120 != 0)  # LDRD and STRD
    # The TT instruction has the PC in that field.
    exclusive = (first & 0xFFE0 == 0xE840) & (second >> 12 != _PC)
    # VLDR, VSTR, VLDM and VSTM. With P, U and W all clear, the encoding is VMOV's.
    floating = (first & 0xFE00 == 0xEC00) & (first & 0x01A0 != 0) & (second & 0x0E00 == 0x0A00)
    # Narrow exclusives, load-acquires and store-releases, but not the table branches beside them.
    sized = (first & 0xFFE0 == 0xE8C0) & (second & 0x00C0 != 0)
    needs_word = short_multiple | multiple | dual | exclusive | floating
    alignment = np.select([needs_word, sized], [4, 1 << (second >> 4 & 3)], 1)
    base = np.where(short_multiple, first >> 8 & 7, first & 15)
    low_bits = np.where(np.isin(base, (_SP, _PC)), 0, alignment - 1)
    return np.stack([_REGISTERS[base], low_bits], axis=1).astype(np.uint8).ravel()
