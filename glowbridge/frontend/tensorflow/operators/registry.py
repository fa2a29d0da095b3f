"""The table of rules for TensorFlow Lite operators, and the `Layer` that each rule is given.

A rule builds ONNX nodes of opset 17 in tf2onnx's graph, where tensors are known by their names. It
sees real numbers, since tf2onnx has already put conversions around quantized tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tf2onnx
from numpy.typing import ArrayLike, DTypeLike
from tensorflow.lite.python import schema_py_generated as schema

from glowbridge.core.arrays import Array
from glowbridge.frontend.tensorflow import flatbuffer
from glowbridge.graph.schemas import Refusal

ACTIVATIONS = schema.ActivationFunctionType
_CLAMPS = {ACTIVATIONS.RELU6: (0, 6), ACTIVATIONS.RELU_N1_TO_1: (-1, 1)}
_FUNCTIONS = {ACTIVATIONS.RELU: "Relu", ACTIVATIONS.TANH: "Tanh"}


class Layer:
    """One operator of the file, with its node in tf2onnx's graph."""

    def __init__(self, model: Any, subgraph: Any, operator: Any, graph: Any) -> None:
        self._model, self.graph = model, graph
        self.kind, self.options = flatbuffer.operator_name(model, operator), operator.builtinOptions
        self.results = [subgraph.tensors[index] for index in operator.outputs]
        self.operands = {
            place: subgraph.tensors[index]
            for place, index in enumerate(operator.inputs)
            if index != flatbuffer.ABSENT
        }
        # tf2onnx names a node after its first result, as it is before it is quantized.
        self.name: str = self.results[0].name.decode()
        is_rounded = flatbuffer.is_quantized(self.results[0]) and self.kind != "QUANTIZE"
        self.node = graph.get_node_by_name(f"{self.name}_prequant" if is_rounded else self.name)
        self._dtype = graph.get_dtype(self.node.output[0])
        # The names of the operands that are present, by their positions.
        self.inputs: dict[int, str] = dict(zip(self.operands, self.node.input, strict=True))

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        """Adds an ONNX node, and returns its one output."""
        name = tf2onnx.utils.make_name(f"{self.node.name}/{op_type}")
        return str(self.graph.make_node(op_type, list(inputs), attributes, name=name).output[0])

    def scan(
        self, step: Callable[..., Sequence[str]], state: Sequence[str], sequence: str
    ) -> list[str]:
        """Adds a Scan along the first axis. Returns the last state, and then the stacked results.

        `step` takes the state and one item, and returns the next state and one result.
        """
        outer, body = self.graph, self.graph.create_new_graph_with_same_config()
        body.parent_graph = outer
        shapes = [*map(outer.get_shape, state), outer.get_shape(sequence)[1:]]
        names = [tf2onnx.utils.make_name(f"{self.node.name}/step") for _ in shapes]
        for name, shape in zip(names, shapes, strict=True):
            body.add_graph_input(name, self._dtype, shape)
        self.graph = body
        try:
            body.outputs = [self.op("Identity", result) for result in step(*names)]
        finally:
            self.graph = outer
        scan = outer.make_node(
            "Scan",
            [*state, sequence],
            {"num_scan_inputs": 1},
            len(body.outputs),
            name=tf2onnx.utils.make_name(f"{self.node.name}/Scan"),
            branches={"body": body},
        )
        return list(scan.output)

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> str:
        """Adds a constant, which by default has the element type of the layer's result."""
        element = tf2onnx.utils.map_onnx_to_numpy_type(self._dtype)
        name = tf2onnx.utils.make_name(f"{self.node.name}/constant")
        self.graph.make_const(name, np.asarray(contents, dtype or element))
        return str(name)

    def integers(self, contents: ArrayLike) -> str:
        return self.constant(contents, np.int64)

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.integers(shape))

    def linear(self, x: str, weights: str, bias: str | None = None) -> str:
        """Multiplies by weights that have one row for each result, and adds any bias."""
        y = self.op("MatMul", x, self.op("Transpose", weights, perm=[1, 0]))
        return y if bias is None else self.op("Add", y, bias)

    def clip(self, value: str, low: float, high: float) -> str:
        return self.op("Clip", value, self.constant(low), self.constant(high))

    def replace_input(self, place: int, value: str) -> None:
        """Makes tf2onnx's node read `value` in place of one of its operands."""
        self.graph.replace_input(self.node, self.inputs[place], value, [*self.inputs].index(place))

    def contents(self, place: int) -> Array | None:
        """Returns the stored values of an operand, or None if it isn't constant."""
        return flatbuffer.constant_of(self._model, self.operands[place])

    def rank(self, place: int) -> int:
        return len(self.operands[place].shape)

    def activate(self, value: str) -> str:
        """Applies the operator's fused activation function."""
        function = getattr(self.options, "fusedActivationFunction", ACTIVATIONS.NONE)
        if function in _CLAMPS:
            return self.clip(value, *_CLAMPS[function])
        if function in _FUNCTIONS:
            return self.op(_FUNCTIONS[function], value)
        if function != ACTIVATIONS.NONE:
            raise unsupported("the fused activation function SIGN_BIT")
        return value


def unsupported(what: str) -> Refusal:
    return Refusal(f"it is not supported with {what}", "Convert the model without that")


# A rule returns the layer's results, or None to leave the layer to tf2onnx.
_Rule = Callable[[Layer], Sequence[str] | None]
_RULES: dict[str, _Rule] = {}


def rule(*operators: str) -> Callable[[_Rule], _Rule]:
    """Registers the decorated function as the conversion of these operators."""

    def register(definition: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(operators, definition))
        return definition

    return register


def apply_rule(layer: Layer) -> None:
    """Converts the layer if it has a rule, and otherwise prepares it for tf2onnx."""
    results = _RULES[layer.kind](layer) if layer.kind in _RULES else None
    if results is not None:
        _replace(layer, results)
    elif getattr(layer.options, "fusedActivationFunction", ACTIVATIONS.NONE) != ACTIVATIONS.NONE:
        _split_activation(layer)


def _replace(layer: Layer, results: Sequence[str]) -> None:
    """Rebuilds the node of each result under the name of the output that it replaces."""
    graph, old = layer.graph, layer.node
    outputs = [(name, graph.get_shape(name), graph.get_dtype(name)) for name in old.output]
    graph.remove_node(old.name)
    for place, (result, (name, shape, dtype)) in enumerate(zip(results, outputs, strict=True)):
        last = graph.get_node_by_output(result)
        is_own = last.name.startswith(f"{old.name}/") and len(last.output) == 1
        parts = (last.type, last.input, last.attr) if is_own else ("Identity", [result], {})
        label = name if place else old.name
        graph.make_node(*parts, outputs=[name], name=label, shapes=[shape], dtypes=[dtype])


def _split_activation(layer: Layer) -> None:
    """Gives a fused activation function its own node, since tf2onnx drops or refuses some."""
    graph, (result,) = layer.graph, layer.node.output
    activated = graph.get_node_by_output(layer.activate(result))
    graph.insert_node_on_output(activated, result)
    layer.node.set_attr("fused_activation_function", "NONE")
