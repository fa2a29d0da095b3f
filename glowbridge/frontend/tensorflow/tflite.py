"""Converts and runs a TensorFlow Lite model, in the worker process.

The model is cut to the requested inputs and outputs first, so that tf2onnx and the interpreter see
the same graph.
"""

from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import ModelError
from glowbridge.core.scratch import scratch_folder
from glowbridge.frontend.tensorflow import hybrid
from glowbridge.frontend.tensorflow.interpreter import Interpreter, file_contents, operator_codes
from glowbridge.frontend.tensorflow.signatures import keep_signature
from glowbridge.frontend.tensorflow.tensor_overrides import TensorOverrider
from glowbridge.graph.transforms.selection import NodeTensors, select
from glowbridge.options import ModelOptions


class LiteModel:
    """The selected part of a `.tflite` file, with an interpreter that runs it."""

    def __init__(self, path: Path, options: ModelOptions) -> None:
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
        self.notices = keep_signature(model, options.signature, path)
        graph = model.subgraphs[0]
        names = _name_tensors(graph)

        def named(indices: Any) -> list[str]:
            return [names[index] for index in indices if index >= 0]  # -1 is an absent operand.

        nodes = [NodeTensors(named(op.inputs), named(op.outputs)) for op in graph.operators]
        selection = select(nodes, named(graph.inputs), named(graph.outputs), options)
        self.dropped_inputs = frozenset(named(graph.inputs)).difference(selection.inputs)
        graph.inputs = [*map(names.index, selection.inputs)]
        graph.outputs = [*map(names.index, selection.outputs)]
        graph.operators = [graph.operators[index] for index in selection.nodes]
        _refuse_variables(model, path)
        self.results = {names[index]: index for op in graph.operators for index in op.outputs}
        self.notices += (hybrid.NOTICE,) if hybrid.hybrid_layers(model) else ()
        hybrid.leave_inputs_float(model)
        self._model, self._reference = model, hybrid.with_float_weights(model)
        self._interpreter = Interpreter(self._reference)
        self._overriders: dict[frozenset[str], TensorOverrider] = {}

    def convert(self, opset: int) -> onnx.ModelProto:
        with scratch_folder() as scratch, tf.Graph().as_default():
            file = scratch / "model.tflite"
            file.write_bytes(file_contents(self._model))
            graph = tf2onnx.tfonnx.process_tf_graph(
                None, tflite_path=str(file), opset=opset, continue_on_error=True
            )
        optimizers = dict(tf2onnx.optimizer._get_optimizers())
        del optimizers["q_dq_optimizer"]  # It drops the names by which the layers are compared.
        graph = tf2onnx.optimizer.optimize_graph(graph, optimizers=optimizers)
        proto: onnx.ModelProto = graph.make_model("")
        return proto

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return self._interpreter.run(inputs)

    def run_with_overrides(self, inputs: Arrays, given: Arrays) -> dict[str, Array]:
        """Runs the model with its layers reading `given` in place of the tensors of those names."""
        names = frozenset(given)
        if names not in self._overriders:
            tensors = {name: self.results[name] for name in given}
            self._overriders[names] = TensorOverrider(self._reference, tensors)
        return self._overriders[names].run(inputs, given)


def _refuse_variables(model: Any, path: Path) -> None:
    """Raises for variables, whose values the conversion would lose between calls."""
    codes, graph = operator_codes(model), model.subgraphs[0]
    for op in graph.operators:
        is_read = codes[op.opcodeIndex] == schema.BuiltinOperator.READ_VARIABLE
        if is_read or any(graph.tensors[index].isVariable for index in op.inputs if index >= 0):
            raise ModelError(
                f"layer {graph.tensors[op.outputs[0]].name.decode()!r} of {path} reads a "
                "variable, which is not supported. Convert the model with its weights as "
                "constants, and any state as inputs and outputs"
            )


def _name_tensors(graph: Any) -> list[str]:
    """Makes the tensors' names unique, as ONNX needs. TensorFlow Lite refers to them by index."""
    names: dict[str, None] = {}
    for index, tensor in enumerate(graph.tensors):
        name = (tensor.name or b"").decode(errors="replace")
        while not name or name in names:
            name += f"_{index}"
        tensor.name, names[name] = name.encode(), None
    return list(names)
