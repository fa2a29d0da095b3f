"""Runs TensorFlow Lite's interpreter on a model in the flatbuffer's object form (`ModelT`)."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from glowbridge.core.arrays import Array, Arrays
from glowbridge.frontend.tensorflow import flatbuffer


class Interpreter:
    """Runs the model on named arrays, with a fresh interpreter for each run."""

    def __init__(self, model: Any) -> None:
        graph = model.subgraphs[0]
        # The extra results that `variables.py` gave an operator are its operands after the run.
        operators, in_place = [*map(copy.copy, graph.operators)], dict[int, int]()
        for operator in operators:
            if variables := flatbuffer.variable_inputs(graph, operator):
                in_place.update(zip(operator.outputs[-len(variables) :], variables, strict=True))
                operator.outputs = operator.outputs[: -len(variables)]
        self._inputs = {graph.tensors[i].name.decode(): i for i in graph.inputs}
        self._outputs = {graph.tensors[i].name.decode(): in_place.get(i, i) for i in graph.outputs}
        self._has_sum = any(flatbuffer.operator_name(model, op) == "SUM" for op in operators)
        outputs = [index for index in graph.outputs if index not in in_place]
        runnable = flatbuffer.with_main_graph(model, graph, operators=operators, outputs=outputs)
        self._contents = flatbuffer.file_contents(runnable)

    def run(self, inputs: Arrays) -> dict[str, Array]:
        interpreter = self._open()
        for name, index in self._inputs.items():
            interpreter.resize_tensor_input(index, inputs[name].shape)
        interpreter.allocate_tensors()
        for name, index in self._inputs.items():
            interpreter.set_tensor(index, np.asarray(inputs[name]))
        interpreter.invoke()
        return {name: np.asarray(interpreter.get_tensor(i)) for name, i in self._outputs.items()}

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
