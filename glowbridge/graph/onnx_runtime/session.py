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
from glowbridge.core.exhaustion import is_out_of_memory, is_out_of_space
from glowbridge.graph.custom_ops import CustomFunctionError
from glowbridge.graph.onnx_runtime.accuracy_level import with_full_accuracy
from glowbridge.graph.onnx_runtime.custom_segments import Segments, mark_of
from glowbridge.graph.onnx_runtime.negative_indices import refusing_negative_indices
from glowbridge.graph.onnx_runtime.tree_transforms import with_tree_transforms_apart
from glowbridge.graph.onnx_runtime.unsigned_weights import with_unsigned_weights
from glowbridge.graph.onnx_runtime.widened_weights import with_weights_widened
from glowbridge.graph.weight_store import large_store, release_memory, stored_arrays, weight_store

_LOG_ONLY_FATAL = 4


class RunError(Exception):
    """A reference can't load a model, or can't run it on an input."""


def guarded(action: Callable[..., Any], *arguments: Any) -> Any:
    """Calls ONNX Runtime or a user's module, and turns whatever they raise into `RunError`."""
    try:
        return action(*arguments)
    except CustomFunctionError:
        raise
    except Exception as error:
        if is_out_of_memory(error):  # Neither this nor a full disk is a verdict on the model.
            raise MemoryError from error
        if is_out_of_space(error):
            raise
        raise RunError(" ".join(str(error).split())[:300]) from error


def session_options(optimize: bool = False) -> onnxruntime.SessionOptions:
    """Returns options for a quiet session on one thread."""
    levels, options = onnxruntime.GraphOptimizationLevel, onnxruntime.SessionOptions()
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_ONLY_FATAL
    return options


def _share_weights(model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> list[Any]:
    """Lets a session read the stored weights in place. The values returned must outlive it."""
    if model.graph.input:  # One without only widens a weight, and there are hundreds of those.
        release_memory()
    options.add_session_config_entry("session.disable_prepacking", "1")
    # In the default order, all weights are dequantized first, and an arena would keep that memory.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    values = {name: wrap(array) for name, array in stored_arrays(model).items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    return [*values.values()]


def _exact(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrites the layers on which ONNX Runtime would depart from what the model means."""
    model = with_tree_transforms_apart(model)
    return refusing_negative_indices(with_unsigned_weights(with_full_accuracy(model)))


class Session:
    """A loaded model. Use `optimize` only for timing, since it can change a graph's results."""

    def __init__(self, model: onnx.ModelProto, *, optimize: bool = False, threads: int = 1) -> None:
        self._inputs = {value.name for value in model.graph.input}
        self.outputs = [value.name for value in model.graph.output]
        self.runtime: Any
        if custom := next(filter(None, map(mark_of, model.graph.node)), None):
            if optimize:
                raise RunError(f"ONNX Runtime can't be timed on the custom {custom.operator}")
            self.runtime = Segments(model, Session)
            return
        options = session_options(optimize)
        options.intra_op_num_threads = threads
        if (large := large_store()) and not optimize:
            model = with_weights_widened(model, large, _only_output)
            self._shared = _share_weights(model, options)
        # Load from a file, because a session keeps the bytes that it is given.
        with weight_store() as store:
            path = store.folder / "model.onnx"
            guarded(onnx.save, model if optimize else _exact(model), path)
            load = partial(onnxruntime.InferenceSession, enable_fallback=False)
            try:
                self.runtime = guarded(load, path, options, ["CPUExecutionProvider"])
            except RunError as refusal:  # Keep the temporary path out of reports.
                raise RunError(str(refusal).replace(str(path), path.name)) from refusal

    def select(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Returns those of `arrays` that this model takes as inputs."""
        return {name: np.asarray(array) for name, array in arrays.items() if name in self._inputs}

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        if store := large_store():
            store.switch_to(self)
        results = guarded(self.runtime.run, self.outputs, self.select(arrays))
        return dict(zip(self.outputs, results, strict=True))


def _only_output(model: onnx.ModelProto) -> Array:
    """Runs a model that has no inputs."""
    [output] = Session(model).run({}).values()
    return output
