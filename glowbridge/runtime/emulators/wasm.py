"""Runs a WebAssembly bundle under wasmtime.

WebAssembly's memory has no pages to unmap or protect. So the regions lie between poisoned guards,
and the constant region's checksum is compared after each call.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import wasmtime

from glowbridge.bundle.compiled import aligned
from glowbridge.bundle.manifest import Manifest
from glowbridge.runtime.emulators.linking import link
from glowbridge.runtime.emulators.watchdog import run_with_timeout
from glowbridge.runtime.objects import loader_functions
from glowbridge.runtime.regions import Region, Regions, guarded_size, region_sizes
from glowbridge.runtime.runner import FaultError
from glowbridge.targets import Target

_PAGE = 1 << 16


class WasmLoader:
    # Most of the stack belongs to the engine, which doesn't expose it.
    stack_used: int | None = None

    def __init__(
        self, objects: Sequence[Path], manifest: Manifest, target: Target, seconds: float
    ) -> None:
        self._seconds = seconds
        self._run, self._step, self._reset = functions = loader_functions(manifest)
        flags = ["--no-entry", "--stack-first", "--export-memory=glowbridge_memory"]
        program = link(["wasm-ld", *flags, *(f"--export={f}" for f in functions)], objects, target)
        config = wasmtime.Config()
        config.epoch_interruption = True
        self._engine = wasmtime.Engine(config)
        self._store = store = wasmtime.Store(self._engine)
        store.set_epoch_deadline(1)
        module = wasmtime.Module(self._engine, program.read_bytes())
        self._exports = wasmtime.Instance(store, module, []).exports(store)

        memory = self._exports["glowbridge_memory"]
        assert isinstance(memory, wasmtime.Memory)
        sizes = region_sizes(manifest.memory)
        pages = aligned(sum(map(guarded_size, sizes.values())), _PAGE) // _PAGE
        start = memory.grow(store, pages) * _PAGE
        whole = np.frombuffer(memoryview(memory.get_buffer_ptr(store)), np.uint8)
        regions = []
        for name, size in sizes.items():
            regions.append(Region.within(name, whole[start : start + guarded_size(size)], size))
            start += guarded_size(size)
        self.regions = Regions(*regions)
        self._arguments = [r.contents.ctypes.data - whole.ctypes.data for r in regions]

    def run(self) -> int:
        return self._call(self._run, self._arguments)

    def step(self) -> int:
        return self._call(self._step, self._arguments)

    def reset(self) -> None:
        self._call(self._reset, self._arguments[:2])

    def count_instructions(self) -> None:
        """Return None: an engine recompiles WebAssembly, so no count would be meaningful."""

    def _call(self, name: str, arguments: Sequence[int]) -> int:
        function = self._exports[name]
        assert isinstance(function, wasmtime.Func)
        constants = self.regions.constant.contents.data
        before = zlib.crc32(constants)
        self._store.set_epoch_deadline(1)
        call = partial(function, self._store, *arguments)
        try:
            status = run_with_timeout(call, self._engine.increment_epoch, self._seconds)
        except wasmtime.Trap as trap:
            cause = trap.message.splitlines()[-1].strip()
            raise FaultError(f"wasmtime stopped it: {cause}") from None
        if zlib.crc32(constants) != before:
            raise FaultError("it wrote to its constant region")
        return int(status or 0)
