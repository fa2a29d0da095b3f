"""Runs TensorFlow Lite's interpreter on a model in the flatbuffer's object form (`ModelT`)."""

from contextlib import suppress
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python import schema_util
from tensorflow.lite.tools import flatbuffer_utils

from glowbridge.core.arrays import Array, Arrays


def file_contents(model: Any) -> bytes:
    """Serializes the model as a `.tflite` file."""
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def operator_codes(model: Any) -> list[int]:
    """The model's builtin operator codes, indexed by an operator's `opcodeIndex`."""
    return [*map(schema_util.get_builtin_code_from_operator_code, model.operatorCodes)]


class Interpreter:
    """Runs the model on named arrays, with a fresh interpreter for each run."""

    def __init__(self, model: Any) -> None:
        graph = model.subgraphs[0]
        self._contents = file_contents(model)
        self._has_sum = schema.BuiltinOperator.SUM in operator_codes(model)
        self._inputs, self._outputs = (
            {graph.tensors[index].name.decode(): index for index in ends}
            for ends in (graph.inputs, graph.outputs)
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        interpreter = self._open()
        for name, index in self._inputs.items():
            interpreter.resize_tensor_input(index, inputs[name].shape)
        interpreter.allocate_tensors()
        for name, index in self._inputs.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in self._outputs.items()}

    def _open(self) -> Any:
        """Prefers the reference kernels, which define the operators.

        Some operators have no reference kernel, and the one for a quantized SUM is far from the
        true sum, so such models use the optimized kernels.
        """
        load = partial(tf.lite.Interpreter, model_content=self._contents, num_threads=1)
        kernels = tf.lite.experimental.OpResolverType
        if not self._has_sum:
            with suppress(ValueError):
                return load(experimental_op_resolver_type=kernels.BUILTIN_REF)
        return load(experimental_op_resolver_type=kernels.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
