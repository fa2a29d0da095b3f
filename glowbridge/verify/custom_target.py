"""Checks the functions of `--custom-op` for stray writes under the target's emulator.

Inside a bundle, such a write lands unseen in a neighbouring tensor or in padding. So each function
is also built alone, as the entry point of a program whose tensors lie between margins.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from glowbridge.bundle.compiled import ALIGNMENT, aligned
from glowbridge.bundle.manifest import Manifest, Memory
from glowbridge.core.arrays import Array
from glowbridge.core.scratch import scratch_folder
from glowbridge.graph.custom_ops import CustomCall
from glowbridge.graph.onnx_runtime.custom_process import Recording
from glowbridge.graph.onnx_runtime.custom_worker import (
    Misbehavior,
    definite_outputs,
    within_margins,
)
from glowbridge.runtime.emulators.runner import start_loader
from glowbridge.runtime.runner import FaultError
from glowbridge.runtime.unsupported import target_of
from glowbridge.targets.toolchain import OPTIMIZATION

_MARGIN = 4096
_NAME = "glowbridge_guarded"
# The emulators link all three of a loader's functions, but only the first is called.
_CALLER = """
#line 1 "glowbridge"
int {name}(void *glowbridge_a, char *glowbridge_tensors, void *glowbridge_b) {{
  {symbol}({pointers});
  return 0;
}}
void {name}_step(void) {{}}
void {name}_reset(void) {{}}
"""


def try_on_target(recording: Recording, manifest: Manifest, seconds: float) -> None:
    """Repeats the recorded calls, and raises `CustomFunctionError` for a faulty function."""
    for call, samples in recording.items():
        program = _Program(call, manifest, seconds)
        widths = [np.dtype(y.dtype).itemsize for y in call.outputs]
        try:
            for inputs in samples:
                definite_outputs(partial(program.run, inputs), widths)
        except Misbehavior as fault:
            raise call.error(f"on {manifest.target} {fault}") from None
        except FaultError as fault:
            raise call.error(f"on {manifest.target} fails: {fault}") from None


class _Program:
    """One function in an emulator, with all of its tensors in the mutable region."""

    def __init__(self, call: CustomCall, manifest: Manifest, seconds: float) -> None:
        self._call, end = call, 0
        self._places: dict[str, slice] = {}  # Each includes the tensor's two margins.
        for name, tensor in call.tensors.items():
            if tensor:
                size = np.dtype(tensor.dtype).itemsize * int(np.prod(tensor.shape))
                self._places[name] = slice(end, end + size + 2 * _MARGIN)
                end = aligned(self._places[name].stop, ALIGNMENT)
        pointers = (
            f"(void *)(glowbridge_tensors + {self._places[name].start + _MARGIN})" if x else "0"
            for name, x in call.tensors.items()
        )
        caller = _CALLER.format(name=_NAME, symbol=call.symbol, pointers=", ".join(pointers))
        memory = Memory(constant=ALIGNMENT, mutable=end, activations=ALIGNMENT, alignment=ALIGNMENT)
        own = {"name": _NAME, "entry": _NAME, "memory": memory, "steps": None, "stream": None}
        target = target_of(manifest)
        assert target is not None
        with scratch_folder() as folder:
            code = folder / "function.o"
            call.compile(code, target, [OPTIMIZATION[manifest.optimize]], caller)
            self._loader = start_loader([code], manifest.model_copy(update=own), target, seconds)

    def run(self, inputs: Sequence[Array | None], fill: int, calls: int) -> list[bytes]:
        memory, margin = self._loader.regions.mutable.contents, bytes([fill]) * _MARGIN
        given = {f"input{index}": x.tobytes() for index, x in enumerate(inputs) if x is not None}
        memory.fill(fill)
        for name, data in given.items():
            memory[self._places[name]][_MARGIN:-_MARGIN] = np.frombuffer(data, np.uint8)
        for _ in range(calls):
            self._loader.run()
        found = {
            name: within_margins(name, memory[place].tobytes(), given.get(name, b""), margin)
            for name, place in self._places.items()
        }
        return [data for name, data in found.items() if name not in given]
