"""Runs a whole model in ONNX Runtime on one thread, and reports any failure as `RunError`.

Verification, calibration and the benchmarks run their ONNX models through this.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from glowbridge.core.arrays import Array
from glowbridge.core.scratch import scratch_folder
from glowbridge.graph.onnx_runtime.negative_indices import refusing_negative_indices
from glowbridge.graph.onnx_runtime.unsigned_weights import with_unsigned_weights

_LOG_ONLY_FATAL = 4


class RunError(Exception):
    """A reference can't load a model, or can't run it on an input."""


def guarded(action: Callable[..., Any], *arguments: Any) -> Any:
    """Calls ONNX Runtime or a user's module, and turns whatever they raise into `RunError`."""
    try:
        return action(*arguments)
    except Exception as error:
        raise RunError(" ".join(str(error).split())[:300]) from error


def session_options(optimize: bool = False) -> onnxruntime.SessionOptions:
    """Returns options for a quiet session on one thread."""
    levels, options = onnxruntime.GraphOptimizationLevel, onnxruntime.SessionOptions()
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_ONLY_FATAL
    return options


class Session:
    """A loaded model. Use `optimize` only for timing, since it can change a graph's results."""

    def __init__(self, model: onnx.ModelProto, *, optimize: bool = False) -> None:
        options = session_options(optimize)
        # Load from a file, because a session keeps the bytes that it is given.
        with scratch_folder() as scratch:
            path = scratch / "model.onnx"
            exact = model if optimize else refusing_negative_indices(with_unsigned_weights(model))
            guarded(onnx.save, exact, path)
            load = partial(onnxruntime.InferenceSession, enable_fallback=False)
            try:
                self.runtime = guarded(load, path, options, ["CPUExecutionProvider"])
            except RunError as refusal:  # Keep the temporary path out of reports.
                raise RunError(str(refusal).replace(str(path), path.name)) from refusal
        self._inputs = {value.name for value in model.graph.input}
        self.outputs = [value.name for value in model.graph.output]

    def select(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Returns those of `arrays` that this model takes as inputs."""
        return {name: np.asarray(array) for name, array in arrays.items() if name in self._inputs}

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        results = guarded(self.runtime.run, self.outputs, self.select(arrays))
        return dict(zip(self.outputs, results, strict=True))
