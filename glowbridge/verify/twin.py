"""A twin of the model that rounds differently on every run, to show what rounding can change."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from glowbridge.network import Network, static_shape
from glowbridge.normalize import to_onnx
from glowbridge.recurrence import RECURRENT_OPERATORS, Recurrence

_PREFIX = "glowbridge.twin."
SHAKE = _PREFIX + "shake"  # an added input: 1 shakes the results, 0 leaves them as they are
UNDEFINED = _PREFIX + "undefined"  # an added output: whether a NaN reached one of _OPEN_ON_NAN

_RELATIVE_ERROR = 2.0**-21  # 4 units in the last place: a long sum, or a fast `exp`
_ABSOLUTE_ERROR = 2.0**-23
_BIAS = 3  # among a recurrent layer's inputs

# Results that are differences of numbers near 1, and so have only absolute accuracy near 0.
_ABSOLUTE = {"Sigmoid", "Softplus", "Elu", "Selu", "Celu", "LogSoftmax", *RECURRENT_OPERATORS}
# Results that IEEE 754 fixes, such as those of Add, are the same everywhere and are left alone.
_APPROXIMATED = {
    *("Exp", "Log", "Pow", "Tanh", "Erf", "Gelu", "Mish", "Sin", "Cos", "Tan", "Sinh", "Cosh"),
    *("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", *_ABSOLUTE),
}
# A sum's error follows the size of its terms, not of its result, so the terms are shaken too.
_SUMS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "DFT", "STFT", "Attention", "CumSum"),
    *("AveragePool", "GlobalAveragePool", "LpPool", "GlobalLpPool", "LRN", "Resize", "GridSample"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    *("ReduceLogSum", "ReduceLogSumExp", "Softmax", "LogSoftmax", "LpNormalization"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"),
    *("RMSNormalization", *RECURRENT_OPERATORS),
}
# ONNX doesn't say what these make of a NaN, and implementations differ.
_OPEN_ON_NAN = {
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "Hardmax"),
    *("Relu", "Clip", "HardSigmoid", "Sign", "Cast", "QuantizeLinear", *RECURRENT_OPERATORS),
}


def export_twin(network: Network) -> onnx.ModelProto:
    graph = network.model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    floats = {value.name for value in values if value.name and value.dtype == ir.DataType.FLOAT}
    model = to_onnx(network)
    twin = _Twin(model.graph)
    for layer, node in zip(graph, model.graph.node, strict=True):
        if node.op_type in RECURRENT_OPERATORS and node.input[0] in floats:
            twin.shake_gates(node, Recurrence.of(layer))
        twin.add(node, floats)
    twin.finish()
    return model


class _Twin:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._nodes: list[onnx.NodeProto] = []
        self._names = 0
        self._one = self._constant(1)
        self._nan_count = self._constant(0)

    def add(self, node: onnx.NodeProto, floats: set[str]) -> None:
        operator = node.op_type
        if node.input and node.input[0] in floats:
            if operator in _OPEN_ON_NAN:
                self._count_nans(node.input[0])
            if operator in _SUMS:
                node.input[0] = self._shaken(node.input[0], absolute=False)
        self._nodes.append(node)
        for index, name in enumerate(node.output):
            if name in floats and (operator in _SUMS or operator in _APPROXIMATED):
                node.output[index] = self._name()
                shaken = self._shaken(node.output[index], absolute=operator in _ABSOLUTE)
                self._nodes.append(helper.make_node("Identity", [shaken], [name]))

    def shake_gates(self, node: onnx.NodeProto, layer: Recurrence) -> None:
        """Gates round at every step, out of reach. Shaking their bias has the same effect."""
        directions, rows, _ = static_shape(layer.input_weights)
        node.input.extend([""] * (_BIAS + 1 - len(node.input)))
        bias = node.input[_BIAS] or self._constant(np.zeros((directions, 2 * rows)))
        node.input[_BIAS] = self._shaken(bias, absolute=True)

    def finish(self) -> None:
        self._nodes.append(helper.make_node("Identity", [self._nan_count], [UNDEFINED]))
        nodes = onnx.GraphProto(node=self._nodes).node
        del self._graph.node[:]
        self._graph.node.extend(nodes)
        scalar = (onnx.TensorProto.FLOAT, ())
        self._graph.input.append(helper.make_tensor_value_info(SHAKE, *scalar))
        self._graph.output.append(helper.make_tensor_value_info(UNDEFINED, *scalar))

    def _shaken(self, value: str, *, absolute: bool) -> str:
        factor = self._emit("Add", self._one, self._random(value, _RELATIVE_ERROR))
        result = self._emit("Mul", value, factor)
        return (
            self._emit("Add", result, self._random(value, _ABSOLUTE_ERROR)) if absolute else result
        )

    def _random(self, like: str, size: float) -> str:
        seed = float(self._names)
        drawn = self._emit("RandomUniformLike", like, low=-size, high=size, seed=seed)
        return self._emit("Mul", drawn, SHAKE)

    def _count_nans(self, value: str) -> None:
        flags = self._emit("Cast", self._emit("IsNaN", value), to=onnx.TensorProto.FLOAT)
        count = self._emit("ReduceSum", flags, keepdims=0)
        self._nan_count = self._emit("Add", self._nan_count, count)

    def _emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = self._name()
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _constant(self, number: ArrayLike) -> str:
        name = self._name()
        self._graph.initializer.append(numpy_helper.from_array(np.array(number, np.float32), name))
        return name

    def _name(self) -> str:
        self._names += 1
        return f"{_PREFIX}{self._names}"
