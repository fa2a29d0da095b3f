"""Builds the perturbed model: a copy of the network with random rounding errors injected.

Each operator that an implementation may round in its own way gets noise of a few units in the last
place. `noise.py` runs the copy in ONNX Runtime to see how far that moves the outputs, which tells
an ill-conditioned result from a wrong one.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from glowbridge.graph.network import Network, constant_of, shape_of
from glowbridge.graph.protos import NodeEmitter, set_nodes
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.traits import DATA_MOVEMENT
from glowbridge.graph.values import name_of, operand, required

_PREFIX = "glowbridge.perturbed."
PERTURB = _PREFIX + "enable"  # An added input: 1 turns the noise on, and 0 turns it off.
# An added output. It is nonzero if a NaN or an infinity reached an operator whose result for it is
# undefined, or if a float16 value overflowed.
UNDEFINED = _PREFIX + "undefined"

_RELATIVE_ERROR = 2.0**-21  # 4 units in the last place, as from a long sum or a fast `exp`.
_ABSOLUTE_ERROR = 2.0**-23  # One unit in the last place of 1.0.
_SUBNORMAL_ERROR = 2.0**-148  # A later logarithm magnifies this.
_POSITION_ERROR = 2.0**-24  # A sampling position has this error for each element of its axis.
# This absolute noise separates equal zeros, which relative noise leaves equal.
_TIE_BREAKER = 2.0**-100
# A reduction's relative error grows by the first for each term, up to the second.
_ERROR_PER_TERM, _LONG_SUM_ERROR = 2.0**-27, 2.0**-15
# These are enough to move any float16 to a neighbour now and then. The first is relative, and the
# second is absolute, for the smallest numbers.
_HALF_ERRORS = 2.0**-10.5, 2.0**-24.5
_BIAS = 3  # The index of a recurrent layer's bias input.

# These operators subtract numbers near 1, so a result near 0 has only absolute accuracy.
_ABSOLUTE = {
    *("Sigmoid", "Softplus", "Elu", "Selu", "Celu", "Gelu", "Mish", "LogSoftmax"),
    *RECURRENT_OPERATORS,
}
# Libraries approximate these functions. Operators whose results IEEE 754 fixes, such as Add, are
# the same everywhere and get no noise.
_APPROXIMATED = {
    *("Exp", "Log", "Pow", "Tanh", "Erf", "Sin", "Cos", "Tan", "Sinh", "Cosh"),
    *("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", *_ABSOLUTE),
}
_REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceSumSquare", "GlobalAveragePool"}
# A sum's error follows the size of its terms, not of its result, so the terms are perturbed too.
_SUMS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "DFT", "STFT", "Attention", "CumSum"),
    *("AveragePool", "LpPool", "GlobalLpPool", "LRN", "Resize", "GridSample"),
    *("ReduceProd", "ReduceL2", *_REDUCTIONS),
    *("ReduceLogSum", "ReduceLogSumExp", "Softmax", "LogSoftmax", "LpNormalization"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"),
    *("RMSNormalization", *RECURRENT_OPERATORS),
}
# Each implementation rounds these in its own way.
INEXACT_OPERATORS = frozenset(_SUMS | _APPROXIMATED)
# Any other operator with a float16 result may or may not round it, since runtimes keep float32
# between such operators.
_EXACT = DATA_MOVEMENT | {"Concat", "Pad", "Where", "Neg", "Abs", "Relu", "Clip", "MaxPool"}
_MASKING = {"Add", "Sub", "Cast"}  # An infinity from these may be an intended mask for a softmax.
# ONNX doesn't say what these make of a NaN, and implementations differ.
_UNDEFINED_ON_NAN = {
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "Hardmax"),
    *("Relu", "Clip", "HardSigmoid", "Sign", "Cast", "QuantizeLinear", *RECURRENT_OPERATORS),
}
_DEFINED_ON_INFINITY = {"Softmax", "LogSoftmax", "ReduceLogSumExp", *_REDUCTIONS}
# With an infinity among its terms, a sum is infinite or NaN depending on its padding and on what is
# folded into it. ONNX Runtime's pools also start from the lowest finite number.
_UNDEFINED_ON_INFINITY = {*_SUMS, "MaxPool", "GlobalMaxPool"} - _DEFINED_ON_INFINITY


def export_perturbed(network: Network, is_unrolled: bool = False) -> onnx.ModelProto:
    """Export the network to ONNX with noise injected, and with `PERTURB` and `UNDEFINED` added.

    `is_unrolled` says that recurrent layers were unrolled. Their `tanh` has only absolute accuracy,
    so the resulting Tanh nodes get an absolute error too.
    """
    model = to_onnx(network)
    perturber = _Perturber(model.graph, _ABSOLUTE | {"Tanh"} if is_unrolled else _ABSOLUTE)
    undefined_count = perturber.rewrite(network.model.graph, model.graph)
    scalar = (onnx.TensorProto.FLOAT, ())
    model.graph.node.append(helper.make_node("Identity", [undefined_count], [UNDEFINED]))
    model.graph.input.append(helper.make_tensor_value_info(PERTURB, *scalar))
    model.graph.output.append(helper.make_tensor_value_info(UNDEFINED, *scalar))
    return model


def _relative_error(layer: ir.Node) -> float:
    """A layer's relative error. It grows with a sum's length, since similar terms round alike."""
    if layer.op_type not in _REDUCTIONS or (data := layer.inputs[0]) is None:
        return _RELATIVE_ERROR
    terms = int(math.prod(shape_of(data))) / max(int(math.prod(shape_of(layer.outputs[0]))), 1)
    return max(_RELATIVE_ERROR, min(terms * _ERROR_PER_TERM, _LONG_SUM_ERROR))


def _mode(layer: ir.Node) -> str:
    return layer.attributes.get_string("mode", "nearest" if layer.op_type == "Resize" else "linear")


class _Perturber:
    """Inserts the nodes that add noise around the operators of an ONNX graph."""

    def __init__(self, graph: onnx.GraphProto, absolute: set[str]) -> None:
        self._graph, self._absolute = graph, absolute
        self._emit = NodeEmitter(_PREFIX)
        self._one = self._constant(1)

    def rewrite(self, source: ir.Graph, graph: onnx.GraphProto) -> str:
        """Perturb `graph`, the export of `source`, and return the name of its `UNDEFINED` count."""
        outer, self._emit.nodes = self._emit.nodes, []
        undefined_count = self._constant(0)
        for layer, node in zip(source, graph.node, strict=True):
            data = layer.inputs[0] if layer.inputs else None
            if data is not None and data.dtype == ir.DataType.FLOAT:
                if node.op_type in _UNDEFINED_ON_NAN:
                    undefined_count = self._count("IsNaN", node.input[0], undefined_count)
                if node.op_type in _UNDEFINED_ON_INFINITY:
                    undefined_count = self._count("IsInf", node.input[0], undefined_count)
                if node.op_type in _SUMS:
                    node.input[0] = self._perturbed(node.input[0], _RELATIVE_ERROR)
                if node.op_type == "TopK":  # PyTorch gives equal values in no set order.
                    node.input[0] = self._perturbed(node.input[0], _RELATIVE_ERROR, _TIE_BREAKER)
                if node.op_type in RECURRENT_OPERATORS:
                    self._perturb_gates(node, Recurrence.of(layer))
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.rewrite(layer.attributes[attribute.name].as_graph(), attribute.g)
            self._emit.nodes.append(node)
            for index, name in enumerate(node.output):
                if name and (perturb := self._perturbation_for(layer, layer.outputs[index])):
                    node.output[index] = self._emit.new_name()
                    perturbed = perturb(node.output[index])
                    self._emit.nodes.append(helper.make_node("Identity", [perturbed], [name]))
                    if perturb == self._perturbed_half and node.op_type not in _MASKING:
                        wide = self._emit("Cast", name, to=onnx.TensorProto.FLOAT)
                        undefined_count = self._count("IsInf", wide, undefined_count)
        set_nodes(graph, self._emit.nodes)
        self._emit.nodes = outer
        return undefined_count

    def _perturbation_for(self, layer: ir.Node, result: ir.Value) -> Callable[[str], str] | None:
        """The function that adds noise to a layer's result, or None if the result is exact."""
        operator = layer.op_type
        if result.dtype == ir.DataType.FLOAT16 and operator not in _EXACT:
            return self._perturbed_half
        if result.dtype != ir.DataType.FLOAT or operator not in INEXACT_OPERATORS:
            return None
        if operator in ("Resize", "GridSample") and "nearest" not in _mode(layer):
            return self._position_perturbation(layer)
        if operator in ("DFT", "STFT"):
            axis = constant_of(operand(layer, 2)) if operator == "DFT" else None
            return partial(self._perturbed_bins, axes=[-2 if axis is None else int(axis), -1])
        if operator in RECURRENT_OPERATORS and not Recurrence.of(layer).batch_first:
            return partial(self._perturbed_state, layer=Recurrence.of(layer))
        absolute = _ABSOLUTE_ERROR if operator in self._absolute else 0
        if operator in ("Exp", "Softmax"):
            absolute = _SUBNORMAL_ERROR
        return partial(self._perturbed, relative=_relative_error(layer), absolute=absolute)

    def _perturb_gates(self, node: onnx.NodeProto, layer: Recurrence) -> None:
        """Perturb a recurrent layer's bias, which stands for the hidden rounding of its gates."""
        directions, rows, _ = shape_of(layer.input_weights)
        node.input.extend([""] * (_BIAS + 1 - len(node.input)))
        bias = node.input[_BIAS] or self._constant(np.zeros((directions, 2 * rows)))
        node.input[_BIAS] = self._perturbed(bias, _RELATIVE_ERROR, _ABSOLUTE_ERROR)

    def _perturbed(self, value: str, relative: float, absolute: float = 0) -> str:
        factor = self._emit("Add", self._one, self._random(value, relative))
        result = self._emit("Mul", value, factor)
        return self._emit("Add", result, self._random(value, absolute)) if absolute else result

    def _perturbed_state(self, value: str, layer: Recurrence) -> str:
        """A closed gate is zero only to absolute accuracy, so a little of a large state leaks."""
        for start in filter(None, (layer.initial_h, layer.initial_c)):
            leak = self._emit("Mul", self._random(value, _ABSOLUTE_ERROR), name_of(start))
            value = self._emit("Add", value, leak)
        return self._perturbed(value, _RELATIVE_ERROR, _ABSOLUTE_ERROR)

    def _position_perturbation(self, layer: ir.Node) -> Callable[[str], str]:
        """Model the rounding of a sampling position, which mixes in some of a larger neighbour."""
        before, after = shape_of(required(layer.inputs[0])), shape_of(layer.outputs[0])
        pairs = enumerate(zip(before, after, strict=True))
        axes = [axis for axis, (old, new) in pairs if old != new or axis > 1] or [0]
        fraction = _POSITION_ERROR * max(before[axis] for axis in axes)
        return partial(self._perturbed_samples, axes=axes, fraction=fraction)

    def _perturbed_samples(self, value: str, axes: list[int], fraction: float) -> str:
        largest = self._largest(value, axes)
        moved = self._emit("Add", value, self._emit("Mul", self._random(value, fraction), largest))
        is_finite = self._emit("Less", largest, self._constant(np.inf))
        return self._perturbed(self._emit("Where", is_finite, moved, value), _RELATIVE_ERROR)

    def _perturbed_bins(self, value: str, axes: list[int]) -> str:
        """Perturb a spectrum. A part below its frame's rounding error may flip sign and phase."""
        rounding = self._emit("Mul", self._largest(value, axes), self._constant(_RELATIVE_ERROR))
        is_lost = self._emit("Less", self._emit("Abs", value), rounding)
        moved = self._emit("Add", value, self._emit("Mul", self._random(value, 2.0), rounding))
        kept = self._emit("Where", is_lost, moved, value)
        return self._perturbed(kept, _RELATIVE_ERROR, _TIE_BREAKER)

    def _largest(self, value: str, axes: list[int]) -> str:
        return self._emit("ReduceMax", self._emit("Abs", value), self._constant(axes, np.int64))

    def _perturbed_half(self, value: str) -> str:
        wide = self._emit("Cast", value, to=onnx.TensorProto.FLOAT)
        return self._emit("Cast", self._perturbed(wide, *_HALF_ERRORS), to=onnx.TensorProto.FLOAT16)

    def _random(self, like: str, size: float) -> str:
        seed = float(self._emit.count)
        drawn = self._emit("RandomUniformLike", like, low=-size, high=size, seed=seed)
        return self._emit("Mul", drawn, PERTURB)

    def _count(self, test: str, value: str, so_far: str) -> str:
        flags = self._emit("Cast", self._emit(test, value), to=onnx.TensorProto.FLOAT)
        return self._emit("Add", so_far, self._emit("ReduceSum", flags, keepdims=0))

    def _constant(self, number: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self._emit.new_name()
        self._graph.initializer.append(numpy_helper.from_array(np.array(number, dtype), name))
        return name
