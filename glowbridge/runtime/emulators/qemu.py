"""Emulates the CPUs that Unicorn lacks (Cortex-M55 and 64-bit RISC-V) in a QEMU process.

A small server (`server.hpp`) is linked with the bundle, and takes calls over QEMU's standard input
and output. The regions are in a sparse file that both processes map.
"""

import os
import signal
import struct
import subprocess
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from glowbridge.bundle.manifest import Manifest
from glowbridge.core import host
from glowbridge.core.errors import BundleError, ToolError
from glowbridge.runtime.emulators.linking import link_elf
from glowbridge.runtime.emulators.machine import GAP, BadAccess
from glowbridge.runtime.emulators.watchdog import run_with_timeout
from glowbridge.runtime.objects import loader_functions
from glowbridge.runtime.regions import Bytes
from glowbridge.runtime.runner import FaultError
from glowbridge.targets import Target, toolchain

# These must match the messages in server.hpp.
_REQUEST, _ANSWER = struct.Struct("<5Q"), struct.Struct("<2Q")
_RETURNED, _BAD_ACCESS = 0, 1
_START = "glowbridge_start"

_SHARED_SIZE = 2 << 30  # The size of the board's DDR memory.
_DDR, _PROGRAM_SIZE = 0x6000_0000, 16 << 20  # The board's program lies at the start of the DDR.
# QEMU's time is made to advance by 2 ** shift nanoseconds an instruction, so a clock counts them.
_TIME_SHIFT, _CLOCK_GIGAHERTZ = 8, 0.032
_TICKS, _RETURN = "glowbridge_ticks", "glowbridge_return"

# QEMU's arguments, and the address of each function.
_Launch = tuple[list[str | Path], dict[str, int]]


def _as_process(
    objects: Sequence[Path], names: Sequence[str], target: Target, file: int
) -> _Launch:
    """Link the bundle as a Linux program for QEMU's user mode."""
    assert target.emulation is not None
    macros = {"SHARED_FILE": file, "SHARED_SIZE": _SHARED_SIZE}
    server = _compile_server("server_linux.cpp", macros, target, objects[0].parent)
    program, functions = link_elf([*objects, server], names, target)
    return ["-cpu", target.emulation.cpu, program], functions


def _on_board(objects: Sequence[Path], names: Sequence[str], target: Target, file: int) -> _Launch:
    """Link the bundle as firmware for QEMU's MPS3 board."""
    assert target.emulation is not None
    folder = objects[0].parent
    macros = {"DDR": _DDR, "PROGRAM_SIZE": _PROGRAM_SIZE}
    server = _compile_server("server_mps3.cpp", macros, target, folder)
    names = [*names, _TICKS, _RETURN]
    program, functions = link_elf([*objects, server], names, target, [f"--image-base={_DDR}"])
    reset_vector = folder / "glowbridge_reset.bin"
    reset_vector.write_bytes(struct.pack("<2I", _DDR + _PROGRAM_SIZE, functions[_START]))
    memory = f"id=ddr,size={_SHARED_SIZE},mem-path={host.descriptor_path(file)},share=on"
    return [
        *("-machine", f"{target.emulation.cpu},memory-backend=ddr"),
        *("-object", f"memory-backend-file,{memory}"),
        *("-nodefaults", "-display", "none", "-nic", "none", "-semihosting"),
        *("-icount", f"shift={_TIME_SHIFT},sleep=off"),
        *("-kernel", reset_vector.name, "-device", f"loader,file={program.name}"),
    ], functions


def _compile_server(source: str, macros: Mapping[str, int], target: Target, folder: Path) -> Path:
    server = folder / "glowbridge_server.o"
    flags = ["-O1", *(f"-D{name}={value}u" for name, value in macros.items())]
    toolchain.compile_object(Path(__file__).with_name(source), server, target, flags)
    return server


class QemuMachine:
    """A `Machine` in a QEMU child process."""

    page_size = host.PAGE_SIZE

    def __init__(
        self, objects: Sequence[Path], manifest: Manifest, target: Target, seconds: float
    ) -> None:
        assert target.emulation is not None
        self._name, self._seconds = target.emulation.emulator, seconds
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        file, mapping = host.shared_memory(_SHARED_SIZE)
        cleanup.callback(os.close, file)
        self._shared = np.frombuffer(mapping, np.uint8)
        self._free = _PROGRAM_SIZE + GAP

        launch = _on_board if self._name == "qemu-system-arm" else _as_process
        names = [_START, "glowbridge_map", *loader_functions(manifest)]
        arguments, self._functions = launch(objects, names, target, file)
        self._process = cleanup.enter_context(
            subprocess.Popen(
                [self._name, *arguments],
                bufsize=0,
                cwd=objects[0].parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[file],
            )
        )
        cleanup.callback(self._process.kill)
        host.disable_core_dumps(self._process.pid)

    def map(self, size: int, writable: bool) -> tuple[int, Bytes]:
        offset, self._free = self._free, self._free + size + GAP
        if self._free > _SHARED_SIZE:
            raise BundleError(f"the bundle's regions are too large for {self._name}'s 2 GiB")
        try:
            address = self._request("glowbridge_map", [offset, size, writable], 0)
        except (FaultError, BadAccess) as error:
            assert self._process.stderr is not None
            message = self._process.stderr.read().decode(errors="replace").strip()
            raise ToolError(
                f"{self._name} didn't start; it needs version 7 or later: {message}"
            ) from error
        return address, self._shared[offset : offset + size]

    def call(self, function: str, arguments: Sequence[int], stack_top: int) -> int:
        return int(np.uint64(self._request(function, arguments, stack_top)).astype(np.int32))

    def count(self, function: str, arguments: Sequence[int], stack_top: int) -> int | None:
        """Count instructions on the board. User mode would need a plugin that is seldom built."""
        if _TICKS not in self._functions:
            return None

        def with_overhead(callee: str) -> int:
            self._request(callee, arguments, stack_top)
            low, high = (self._request(_TICKS, [shift, 0, 0], 0) for shift in (0, 32))
            return round((high << 32 | low) / (_CLOCK_GIGAHERTZ * (1 << _TIME_SHIFT)))

        # An empty function measures the server's overhead. Its one instruction is added back.
        return with_overhead(function) - with_overhead(_RETURN) + 1

    def _request(self, function: str, arguments: Sequence[int], stack_top: int) -> int:
        process = self._process
        requests, answers = process.stdin, process.stdout
        assert requests is not None and answers is not None
        if process.poll() is not None:
            raise FaultError(f"it has ended {self._name}; load the bundle again")
        with suppress(BrokenPipeError):
            requests.write(_REQUEST.pack(*arguments, self._functions[function], stack_top))
        clock = partial(host.process_cpu_seconds, process.pid)
        answer = run_with_timeout(
            lambda: answers.read(_ANSWER.size), process.kill, self._seconds, clock
        )
        if len(answer) < _ANSWER.size:
            cause = signal.strsignal(-status) if (status := process.wait()) < 0 else "an exit"
            raise FaultError(f"{self._name} stopped it ({cause})")
        outcome, value = _ANSWER.unpack(answer)
        if outcome == _RETURNED:
            return int(value)
        process.wait()
        if outcome == _BAD_ACCESS:
            raise BadAccess(value, "read or wrote")
        raise FaultError("it stopped on an illegal instruction, a misaligned access or a trap")
