"""Runs a custom function on this machine, in a process of its own that watches its memory."""

import pickle
import subprocess
import sys
import weakref
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from glowbridge.core.arrays import Array
from glowbridge.core.scratch import scratch_folder
from glowbridge.core.strings import format_shape
from glowbridge.graph.custom_ops import CustomCall, CustomFunctionError
from glowbridge.targets import resolve_target
from glowbridge.targets.toolchain import compile_c, link_shared

_WORKER = Path(__file__).with_name("custom_worker.py")


def run_function(call: CustomCall, inputs: Sequence[Array | None]) -> list[Array]:
    """Returns the outputs. It raises `ToolError` if the source is only for another CPU."""
    given = [None if x is None else x.tobytes() for x in inputs]
    sizes = [np.dtype(y.dtype).itemsize * int(np.prod(y.shape)) for y in call.outputs]
    widths = [np.dtype(y.dtype).itemsize for y in call.outputs]
    results = _worker(call).ask((given, sizes, widths))
    pairs = zip(results, call.outputs, strict=True)
    return [np.frombuffer(data, y.dtype).reshape(y.shape).copy() for data, y in pairs]


class _Worker:
    def __init__(self, call: CustomCall) -> None:
        self._call = call
        with scratch_folder() as folder:
            code, source = folder / "function.o", call.translation_unit()
            compile_c(source, code, resolve_target("host"), ["-O2"], call.title)
            command = [sys.executable, "-I", "-S", str(_WORKER), str(link_shared([code]))]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([*command, call.symbol], stdin=pipe, stdout=pipe)
            weakref.finalize(self, _stop, self._process)
            self._answer()

    def ask(self, request: object) -> Any:
        assert self._process.stdin
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        try:
            fault, results = pickle.load(self._process.stdout)
        except (EOFError, KeyboardInterrupt) as error:
            _worker.cache_clear()  # Its next answer would be to this request.
            if isinstance(error, KeyboardInterrupt):
                raise
            fault = "ends the process that runs it"
        if fault:
            tensors = (
                f"{name} is {x.dtype} {format_shape(x.shape)}"
                for name, x in self._call.tensors.items()
                if x
            )
            raise CustomFunctionError(f"{self._call.title} {fault} ({', '.join(tensors)})")
        return results


_worker = lru_cache(maxsize=32)(_Worker)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.kill()
