"""Emulates Arm and 32-bit RISC-V CPUs in this process with Unicorn, as a `Machine`."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from unicorn import arm64_const as arm64
from unicorn import arm_const as arm
from unicorn import riscv_const as riscv
from unicorn import unicorn_const as uc
from unicorn.unicorn_py3.unicorn import Uc, UcError

from glowbridge.bundle.compiled import aligned
from glowbridge.bundle.manifest import Manifest
from glowbridge.core.errors import BundleError
from glowbridge.runtime.emulators.alignment import AlignmentCheck
from glowbridge.runtime.emulators.counting import count_instructions
from glowbridge.runtime.emulators.linking import link_elf
from glowbridge.runtime.emulators.machine import GAP, BadAccess
from glowbridge.runtime.emulators.watchdog import run_with_timeout
from glowbridge.runtime.objects import loader_functions
from glowbridge.runtime.regions import Bytes
from glowbridge.runtime.runner import FaultError
from glowbridge.targets import Target

_PAGE = 4096
_RETURN = 0x8000  # Calls return to this address below the program, which ends the emulation.
# Cortex-M reserves the addresses above this range.
_FIRST_DATA, _LAST_DATA = 0x2000_0000, 0xE000_0000
# Unicorn allows any misaligned access on these cores, so `alignment.py` checks them. Its Cortex-M0
# faults as the hardware does.
_UNCHECKED_ALIGNMENT = ("CORTEX_M4", "CORTEX_M7", "CORTEX_M33")


@dataclass(frozen=True)
class _Architecture:
    """Unicorn's constants and the calling convention for one instruction set."""

    arch: int
    mode: int
    model: Callable[[str], int]
    arguments: tuple[int, int, int]  # The argument registers. The first also holds the result.
    stack: int
    link: int
    program_counter: int
    enable_floats: Callable[[Uc, str], None]
    mode_bit: int = 0  # The Thumb bit of a code address.


def _enable_vfp(cpu: Uc, model: str) -> None:
    if model.startswith("CORTEX_A"):  # Unicorn starts a Cortex-M with its FPU on
        cpu.reg_write(arm.UC_ARM_REG_C1_C0_2, 0xF << 20)  # CPACR: coprocessors 10 and 11
        cpu.reg_write(arm.UC_ARM_REG_FPEXC, 1 << 30)  # the enable bit


_ARCHITECTURES = {
    "arm": _Architecture(
        uc.UC_ARCH_ARM,
        uc.UC_MODE_THUMB,
        lambda name: getattr(arm, f"UC_CPU_ARM_{name}"),
        (arm.UC_ARM_REG_R0, arm.UC_ARM_REG_R1, arm.UC_ARM_REG_R2),
        *(arm.UC_ARM_REG_SP, arm.UC_ARM_REG_LR, arm.UC_ARM_REG_PC),
        _enable_vfp,
        mode_bit=1,
    ),
    "aarch64": _Architecture(
        uc.UC_ARCH_ARM64,
        uc.UC_MODE_ARM,
        lambda name: getattr(arm64, f"UC_CPU_ARM64_{name}"),
        (arm64.UC_ARM64_REG_X0, arm64.UC_ARM64_REG_X1, arm64.UC_ARM64_REG_X2),
        *(arm64.UC_ARM64_REG_SP, arm64.UC_ARM64_REG_LR, arm64.UC_ARM64_REG_PC),
        lambda cpu, _: cpu.reg_write(arm64.UC_ARM64_REG_CPACR_EL1, 3 << 20),  # the FPEN field
    ),
    "riscv32": _Architecture(
        uc.UC_ARCH_RISCV,
        uc.UC_MODE_RISCV32,
        lambda name: getattr(riscv, f"UC_CPU_RISCV32_{name}"),
        (riscv.UC_RISCV_REG_A0, riscv.UC_RISCV_REG_A1, riscv.UC_RISCV_REG_A2),
        *(riscv.UC_RISCV_REG_SP, riscv.UC_RISCV_REG_RA, riscv.UC_RISCV_REG_PC),
        lambda cpu, _: cpu.reg_write(riscv.UC_RISCV_REG_MSTATUS, 1 << 13),  # the FS field
    ),
}


class UnicornMachine:
    page_size = _PAGE

    def __init__(
        self, objects: Sequence[Path], manifest: Manifest, target: Target, seconds: float
    ) -> None:
        assert target.emulation is not None
        self._target, self._seconds = target, seconds
        self._architecture = architecture = _ARCHITECTURES[target.machine]
        self._cpu = cpu = Uc(architecture.arch, architecture.mode)
        cpu.ctl_set_cpu_model(architecture.model(target.emulation.cpu))
        architecture.enable_floats(cpu, target.emulation.cpu)

        # Unicorn holds pointers into these, so they must stay alive.
        self._blocks: list[Bytes] = []
        self._free = _FIRST_DATA
        self._accesses: list[BadAccess] = []
        cpu.hook_add(uc.UC_HOOK_MEM_INVALID, _record_access, self._accesses)
        cpu.mem_map(_RETURN, _PAGE, uc.UC_PROT_EXEC)
        path, self._functions = link_elf(objects, loader_functions(manifest), target)
        self._load(ELFFile(io.BytesIO(path.read_bytes())))
        is_checked = target.emulation.cpu in _UNCHECKED_ALIGNMENT
        self._alignment = AlignmentCheck(cpu, self._code) if is_checked else None

    def map(self, size: int, writable: bool) -> tuple[int, Bytes]:
        address, self._free = self._free, self._free + size + GAP
        if self._free > _LAST_DATA:
            raise BundleError("the bundle's regions are too large for the emulator's 32-bit memory")
        block = np.empty(size, np.uint8)
        self._blocks.append(block)
        permissions = uc.UC_PROT_READ | (uc.UC_PROT_WRITE if writable else 0)
        self._cpu.mem_map_ptr(address, size, permissions, block.ctypes.data)
        return address, block

    def call(self, function: str, arguments: Sequence[int], stack_top: int) -> int:
        cpu, architecture = self._cpu, self._architecture
        for register, value in zip(architecture.arguments, arguments, strict=True):
            cpu.reg_write(register, value)
        cpu.reg_write(architecture.stack, stack_top)
        cpu.reg_write(architecture.link, _RETURN | architecture.mode_bit)
        self._accesses.clear()
        start = self._functions[function]
        try:
            run_with_timeout(lambda: cpu.emu_start(start, _RETURN), cpu.emu_stop, self._seconds)
        except UcError as error:
            self._raise_if_misaligned()
            if self._accesses:
                raise self._accesses[0] from None
            raise self._fault("an illegal instruction, a misaligned access or a trap") from error
        self._raise_if_misaligned()
        if cpu.reg_read(architecture.program_counter) != _RETURN:
            raise self._fault("an instruction that halts the CPU")
        return int(np.uint64(cpu.reg_read(architecture.arguments[0])).astype(np.int32))

    def count(self, function: str, arguments: Sequence[int], stack_top: int) -> int:
        run = partial(self.call, function, arguments, stack_top)
        return count_instructions(self._cpu, self._target.machine, self._code, run)

    def _load(self, elf: ELFFile) -> None:
        for segment in elf.iter_segments("PT_LOAD"):
            start, flags = segment["p_vaddr"], segment["p_flags"]
            pages = range(start - start % _PAGE, aligned(start + segment["p_memsz"], _PAGE))
            permissions = uc.UC_PROT_READ | (uc.UC_PROT_WRITE if flags & P_FLAGS.PF_W else 0)
            if flags & P_FLAGS.PF_X:
                permissions, self._code = permissions | uc.UC_PROT_EXEC, pages
            self._cpu.mem_map(pages.start, len(pages), permissions)
            self._cpu.mem_write(start, segment.data())

    def _raise_if_misaligned(self) -> None:
        if self._alignment and (address := self._alignment.take_fault()):
            raise FaultError(
                f"on {self._target.name}, the instruction at {address:#x} makes a misaligned "
                "access, on which the hardware faults"
            )

    def _fault(self, cause: str) -> FaultError:
        address = self._cpu.reg_read(self._architecture.program_counter)
        return FaultError(f"on {self._target.name}, it stopped near {address:#x} on {cause}")


def _record_access(
    _cpu: Uc, kind: int, address: int, _size: int, _value: int, accesses: list[BadAccess]
) -> bool:
    verbs = {
        uc.UC_MEM_READ_UNMAPPED: "read",
        uc.UC_MEM_READ_PROT: "read",
        uc.UC_MEM_WRITE_UNMAPPED: "wrote",
        uc.UC_MEM_WRITE_PROT: "wrote",
    }
    accesses.append(BadAccess(address, verbs.get(kind, "jumped to")))
    return False
