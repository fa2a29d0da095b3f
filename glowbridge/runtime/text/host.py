"""Runs a bundle's text functions natively in this process, through ctypes."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t
from queue import SimpleQueue

from glowbridge.bundle.manifest import Manifest
from glowbridge.runtime.regions import Bytes, Region, region_sizes
from glowbridge.runtime.text.decoding import Decoding
from glowbridge.runtime.text.ffi import Memory, call_size_function
from glowbridge.runtime.text.sources import Sources, loader_files

_Writer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, c_size_t)
_CONTINUE, _STOP = 0, -1


class HostLoader:
    def __init__(self, sources: Sources, manifest: Manifest, weights: Bytes) -> None:
        self._name, self._library = manifest.name, sources.library(loader_files(manifest))
        _, *writable = region_sizes(manifest.memory).items()
        self._regions = [Region.allocate(name, size) for name, size in writable]
        self._weights = weights  # This keeps the pointer in `_memory` valid.
        arrays = weights, *(region.contents for region in self._regions)
        self._memory = Memory(*(array.ctypes.data for array in arrays))

    def run_text(self, text: bytes) -> tuple[int, int, Region]:
        size, dropped = c_size_t(len(text)), c_size_t()
        needed = call_size_function(self._library[f"{self._name}_encode_workspace_size"], size)
        status = self._call("run_text", needed, text, size, byref(dropped))
        return status, dropped.value, self._regions[0]

    def generate(self, prompt: bytes, decoding: Decoding, write: Callable[[str], None]) -> int:
        characters: SimpleQueue[bytes | None] = SimpleQueue()
        reply = _CONTINUE

        def receive(_user: int, character: int, length: int) -> int:
            characters.put(ctypes.string_at(character, length))
            return reply

        size, settings, writer = c_size_t(len(prompt)), byref(decoding), _Writer(receive)
        needed = call_size_function(
            self._library[f"{self._name}_generate_workspace_size"], size, settings
        )
        # The C function runs in another thread, since no exception can pass through C, not even
        # Ctrl-C's.
        with ThreadPoolExecutor(1) as thread:
            try:
                arguments = prompt, size, settings, writer, None
                call = thread.submit(self._call, "generate", needed, *arguments)
                call.add_done_callback(lambda _: characters.put(None))
                for character in iter(characters.get, None):
                    write(character.decode())
            finally:
                reply = _STOP
        return call.result()

    def _call(self, function: str, workspace_size: int, *arguments: object) -> int:
        memory = self._memory.with_workspace(workspace_size)
        status = int(self._library[f"{self._name}_{function}"](byref(memory), *arguments))
        for region in self._regions:
            region.check_guards()
        return status
