"""A TensorFlow Lite model. It is cut first, so that tf2onnx and the interpreter see the same."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx
from tensorflow.lite.tools import flatbuffer_utils

from glowbridge.frontend.ends import Step, select
from glowbridge.network import Array
from glowbridge.options import ModelOptions


class LiteModel:
    def __init__(self, path: Path, options: ModelOptions) -> None:
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
        graph = model.subgraphs[0]
        names = _name_tensors(graph)

        def named(indices: Any) -> list[str]:
            return [names[index] for index in indices if index >= 0]  # -1 is an absent operand.

        steps = [Step(named(step.inputs), named(step.outputs)) for step in graph.operators]
        selection = select(steps, named(graph.inputs), named(graph.outputs), options)
        self.dropped_inputs = frozenset(named(graph.inputs)).difference(selection.inputs)
        self._inputs = {name: names.index(name) for name in selection.inputs}
        self._outputs = {name: names.index(name) for name in selection.outputs}
        graph.inputs, graph.outputs = list(self._inputs.values()), list(self._outputs.values())
        graph.operators = [graph.operators[index] for index in selection.steps]
        model.signatureDefs = None  # They refer to the old ends.
        self._content = bytes(flatbuffer_utils.convert_object_to_bytearray(model))

    def convert(self, opset: int) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
            file = Path(scratch, "model.tflite")
            file.write_bytes(self._content)
            proto: onnx.ModelProto = tf2onnx.convert.from_tflite(str(file), opset=opset)[0]
        return proto

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Each run has a new interpreter, since variables would carry over."""
        interpreter = tf.lite.Interpreter(
            model_content=self._content,
            num_threads=1,
            # The plain kernels are the ones that define the operators.
            experimental_op_resolver_type=tf.lite.experimental.OpResolverType.BUILTIN_REF,
        )
        for name, index in self._inputs.items():
            interpreter.resize_tensor_input(index, inputs[name].shape)
        interpreter.allocate_tensors()
        for name, index in self._inputs.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in self._outputs.items()}


def _name_tensors(graph: Any) -> list[str]:
    """Make the names unique, as ONNX needs: TensorFlow Lite refers to tensors by number."""
    names: dict[str, None] = {}
    for index, tensor in enumerate(graph.tensors):
        name = (tensor.name or b"").decode(errors="replace")
        while not name or name in names:
            name += f"_{index}"
        tensor.name, names[name] = name.encode(), None
    return list(names)
