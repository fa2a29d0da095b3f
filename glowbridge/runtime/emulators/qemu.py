"""CPUs that Unicorn lacks, in a QEMU user-mode process that shares the regions with this one."""

import mmap
import os
import resource
import shutil
import signal
import struct
import subprocess
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from glowbridge import toolchain
from glowbridge.bundle.manifest import Manifest
from glowbridge.errors import BundleError, ToolError
from glowbridge.runtime.emulators.linking import link_elf
from glowbridge.runtime.emulators.machine import GAP, BadAccess
from glowbridge.runtime.emulators.watchdog import bounded
from glowbridge.runtime.objects import loader_functions
from glowbridge.runtime.regions import Bytes
from glowbridge.runtime.runner import FaultError
from glowbridge.targets import Target

_REQUEST, _ANSWER = struct.Struct("<5Q"), struct.Struct("<2Q")  # as server.cpp has them
_MAPPINGS = 4  # three regions and a stack


class QemuMachine:
    page_size = mmap.PAGESIZE

    def __init__(
        self, objects: Sequence[Path], manifest: Manifest, target: Target, seconds: float
    ) -> None:
        assert target.emulation is not None
        self._seconds = seconds
        source = objects[0].with_name("glowbridge_server.cpp")
        shutil.copy(Path(__file__).with_name("server.cpp"), source)
        server = source.with_suffix(".o")
        toolchain.compile_object(source, server, target, ["-O1", f"-DGAP={GAP}"])
        functions = ["glowbridge_serve", "glowbridge_map", *loader_functions(manifest)]
        program, self._functions = link_elf([*objects, server], functions, target)

        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        self._files = [os.memfd_create("glowbridge") for _ in range(_MAPPINGS)]
        for file in self._files:
            cleanup.callback(os.close, file)
        self._name = f"qemu-{target.machine}"
        self._process = cleanup.enter_context(
            subprocess.Popen(
                [self._name, "-cpu", target.emulation.cpu, program],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=self._files,
            )
        )
        cleanup.callback(self._process.kill)
        resource.prlimit(self._process.pid, resource.RLIMIT_CORE, (0, 0))

    def map(self, size: int, writable: bool) -> tuple[int, Bytes]:
        file = self._files.pop()
        os.ftruncate(file, size)
        rights = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        try:
            address = self._request("glowbridge_map", [file, size, rights], 0)
        except FaultError as error:
            raise ToolError(f"{self._name} can't run this target: {self._errors()}") from error
        if address % self.page_size:
            raise BundleError(f"the bundle's regions are too large for {self._name}'s memory")
        return address, np.frombuffer(mmap.mmap(file, size), np.uint8)

    def call(self, function: str, arguments: Sequence[int], stack_top: int) -> int:
        return int(np.uint64(self._request(function, arguments, stack_top)).astype(np.int32))

    def count(self, function: str, arguments: Sequence[int], stack_top: int) -> None:
        """QEMU counts only through plugins, which distributions leave out."""

    def _request(self, function: str, arguments: Sequence[int], stack_top: int) -> int:
        process = self._process
        requests, answers = process.stdin, process.stdout
        assert requests is not None and answers is not None
        if process.poll() is not None:
            raise FaultError(f"{self._name} has ended; load the bundle again")
        with suppress(BrokenPipeError):
            requests.write(_REQUEST.pack(*arguments, self._functions[function], stack_top))
        answer = bounded(
            lambda: answers.read(_ANSWER.size), process.kill, self._seconds, self._processor_time
        )
        if len(answer) < _ANSWER.size:
            cause = signal.strsignal(-status) if (status := process.wait()) < 0 else "an exit"
            raise FaultError(f"{self._name} stopped it ({cause})")
        faulted, value = _ANSWER.unpack(answer)
        if faulted:
            process.wait()
            raise BadAccess(value, "read or wrote")
        return int(value)

    def _processor_time(self) -> float:
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")  # user and system

    def _errors(self) -> str:
        assert self._process.stderr is not None
        return self._process.stderr.read().decode(errors="replace").strip()
