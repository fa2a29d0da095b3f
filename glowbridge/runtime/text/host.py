"""Runs a bundle's text functions natively in this process, through ctypes."""

from ctypes import byref, c_size_t, create_string_buffer
from typing import Any

from glowbridge.bundle.manifest import Manifest
from glowbridge.core import _native
from glowbridge.runtime.regions import Bytes, Region, region_sizes
from glowbridge.runtime.text.ffi import Memory, call_size_function
from glowbridge.runtime.text.reading import TAG_SIZE, Reading, ReadingResult
from glowbridge.runtime.text.sources import Sources, loader_files


class HostLoader:
    def __init__(
        self,
        sources: Sources,
        manifest: Manifest,
        weights: Bytes,
        pool: "_native.ThreadPool | None",
    ) -> None:
        self._name, self._library = manifest.name, sources.library(loader_files(manifest))
        _, *writable = region_sizes(manifest.memory).items()
        self._regions = [Region.allocate(name, size) for name, size in writable]
        self._weights, self._pool = weights, pool  # This keeps the pointers in `_memory` valid.
        arrays = weights, *(region.contents for region in self._regions)
        self._memory = Memory(*(array.ctypes.data for array in arrays))
        self._memory.workers = pool.workers if pool else None

    def read(self, reading: Reading) -> ReadingResult:
        sizes = len(reading.text), len(reading.pair or b"")
        dropped, count = c_size_t(), c_size_t()
        output = create_string_buffer(reading.output_size)
        pair = reading.pair, c_size_t(sizes[1])
        middle: dict[str, tuple[object, ...]] = {
            "run_text": (),
            "run_pair": pair,
            "embed": (output,),
            "classify": (*pair, output),
            "tag": (output, c_size_t(reading.output_size // TAG_SIZE), byref(count)),
        }
        needed = call_size_function(self.function("encode_workspace_size"), c_size_t(max(sizes)))
        arguments = reading.text, c_size_t(sizes[0]), *middle[reading.function], byref(dropped)
        status = self.call(reading.function, needed, *arguments)
        return ReadingResult(status, dropped.value, count.value, output.raw, self._regions[0])

    def function(self, name: str) -> Any:
        """The bundle's C function `NAME_name`."""
        return self._library[f"{self._name}_{name}"]

    def call(self, function: str, workspace_size: int, *arguments: object) -> int:
        """Call a function that takes the memory first, with a new workspace."""
        memory = self._memory.with_workspace(workspace_size)
        if self._pool and function != "encode_chat":  # That one doesn't run the model.
            function += "_parallel"
        status = int(self.function(function)(byref(memory), *arguments))
        for region in self._regions:
            region.check_guards()
        return status
