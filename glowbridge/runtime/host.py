"""Runs a bundle's object and loader in this process, with no compiler installed."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from glowbridge import _native, toolchain
from glowbridge.bundle.compiled import ALIGNMENT, Status
from glowbridge.bundle.folder import read_file
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.errors import BundleError
from glowbridge.network import Array
from glowbridge.runtime.runner import IndexOutOfRangeError
from glowbridge.targets import TARGETS

_POISON = 0xFF  # repeated, a NaN of any width
_GUARD = bytes([_POISON]) * 1024


class _Region:
    """Aligned memory of an exact size between guards, all poisoned so that a stray read shows."""

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        block = np.full(size + 2 * len(_GUARD) + ALIGNMENT, _POISON, np.uint8)
        start = len(_GUARD) + -(block.ctypes.data + len(_GUARD)) % ALIGNMENT
        self.contents = block[start : start + size]
        self._guards = block[start - len(_GUARD) : start], block[start + size :][: len(_GUARD)]

    def view(self, tensor: Tensor) -> Array:
        place = self.contents[tensor.offset : tensor.offset + tensor.nbytes]
        return place.view(tensor.dtype).reshape(tensor.shape)

    def check_guards(self) -> None:
        if any(guard.tobytes() != _GUARD for guard in self._guards):
            raise BundleError(f"the bundle's code is faulty: it wrote outside its {self._name}")


class HostRunner:
    """The Runner that calls the loader's C functions through the package's own extension."""

    def __init__(self, folder: Path, manifest: Manifest, scratch: Path) -> None:
        name, memory = manifest.name, manifest.memory
        constants = _Region("constant region", memory.constant)
        mutable = _Region("mutable region", memory.mutable)
        self._activations = _Region("activations", memory.activations)
        self._regions = constants, mutable, self._activations
        weights = read_file(folder, manifest, f"{name}.weights.bin")
        constants.contents[:] = np.frombuffer(weights, np.uint8)
        self._inputs = {tensor.name: mutable.view(tensor) for tensor in manifest.inputs}
        self._outputs = {tensor.name: mutable.view(tensor) for tensor in manifest.outputs}
        self._state = {state.input for state in manifest.states}
        for input_name in self._inputs.keys() - self._state:
            self._inputs[input_name][...] = 0

        path = os.fsencode(_link(folder, manifest, scratch))
        try:
            self._library = _native.Library(path, name, *(r.contents for r in self._regions))
        except RuntimeError as error:
            raise BundleError(f"can't load {folder / name}.o: {error}") from error
        self.reset()

    def call(self, inputs: Mapping[str, Array], *, carry: bool) -> dict[str, Array]:
        overwritten = {name: self._inputs[name].copy() for name in inputs.keys() & self._state}
        try:
            self._write(inputs)
            self._check(self._library.step() if carry else self._library.run())
            if carry:
                overwritten.clear()
            return {name: view.copy() for name, view in self._outputs.items()}
        finally:
            self._write(overwritten)

    def reset(self) -> None:
        self._activations.contents.fill(_POISON)
        self._library.reset()

    def time_calls(self, count: int) -> float:
        self._check(self._library.run())
        return self._library.time_calls(count)

    def _write(self, inputs: Mapping[str, Array]) -> None:
        for name, array in inputs.items():
            self._inputs[name][...] = array

    def _check(self, status: int) -> None:
        for region in self._regions:
            region.check_guards()
        if status == Status.INDEX_OUT_OF_RANGE:
            raise IndexOutOfRangeError
        if status != Status.SUCCESS:
            raise BundleError(f"the bundle returned {status}, which is no documented code")


def _link(folder: Path, manifest: Manifest, scratch: Path) -> Path:
    header, source, code = (scratch / f"{manifest.name}{end}" for end in (".h", ".cpp", ".o"))
    for copy in (header, source, code):
        copy.write_bytes(read_file(folder, manifest, copy.name))
    loader, library = source.with_suffix(".cpp.o"), source.with_suffix(".so")
    toolchain.compile_object(source, loader, TARGETS[manifest.target], ["-O1"])
    toolchain.link_shared([code, loader], library)
    return library
