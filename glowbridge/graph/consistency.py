"""Checks a node's input shapes where ONNX's shape inference doesn't, but later stages rely on them.

The graph builder runs these checks on every node, so a malformed model is refused by layer and
never reaches a back end.
"""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from glowbridge.core.strings import format_shape
from glowbridge.graph.network import shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.graph.schemas import Refusal, shape_mismatch
from glowbridge.graph.traits import Trait, operator_info, operators_with, weights_shape
from glowbridge.graph.values import byte_size, input_shape, operand

MAX_TENSOR_BYTES = 2 << 30


def check_consistency(node: ir.Node) -> None:
    """Refuses a node whose inputs don't fit each other. Its output shapes must be known."""
    for output in node.outputs:
        shape = shape_of(output)
        if any(size < 0 for size in shape):
            raise shape_mismatch(node.inputs, f"its output would be {format_shape(shape)}")
        check_size(output)
    if node.op_type in _CHECKS:
        _CHECKS[node.op_type](node)


def check_size(value: ir.Value) -> None:
    """Refuses a tensor that is larger than 2 GiB."""
    if byte_size(value) > MAX_TENSOR_BYTES:
        raise Refusal(
            f"a tensor of shape {format_shape(shape_of(value))} is past the limit of 2 GiB",
            "Compile the model for smaller inputs",
        )


def weight_too_large(size: int) -> str:
    """Returns why a weight of this many bytes is refused: kernels index a tensor with an `int`."""
    return (
        f"It has {size:,} bytes, and one tensor must stay under 2 GiB, though all together may "
        "pass that. Split it in the model"
    )


def _expect(node: ir.Node, role: str, value: ir.Value | None, shape: Sequence[int]) -> None:
    if value is not None and shape_of(value) != tuple(shape):
        raise shape_mismatch(node.inputs, f"its {role} should be {format_shape(shape)}")


def _reshape(node: ir.Node) -> None:
    shape = shape_of(node.outputs[0])
    if math.prod(input_shape(node, 0)) != math.prod(shape):
        raise shape_mismatch(node.inputs[:1], f"they don't fill the shape {format_shape(shape)}")


def _convolution(node: ir.Node) -> None:
    channels, weights = input_shape(node, 0)[1], weights_shape(node)
    groups = node.attributes.get_int("group", 1)
    expected = weights[0] if node.op_type == "ConvTranspose" else weights[1] * groups
    if channels != expected or groups < 1 or weights[0] % groups:
        raise shape_mismatch(
            node.inputs, f"its weights are for {expected} channels in {groups} group(s)"
        )
    result = shape_of(node.outputs[0])
    if 0 in (*input_shape(node, 0)[1:], *result[2:]):
        raise shape_mismatch(node.inputs, "its input is too small for its window")
    if (bias := operator_info(node).bias) is not None:
        _expect(node, "bias", operand(node, bias), result[1:2])


def _gemm(node: ir.Node) -> None:
    left = input_shape(node, 0)[0 if node.attributes.get_int("transA", 0) else 1]
    right = input_shape(node, 1)[1 if node.attributes.get_int("transB", 0) else 0]
    if left != right:
        raise shape_mismatch(node.inputs, f"its weights are for {right} features, not {left}")
    if operand(node, 2) is not None:
        pairs = zip(input_shape(node, 2)[::-1], shape_of(node.outputs[0])[::-1], strict=False)
        if len(input_shape(node, 2)) > 2 or any(size not in (1, full) for size, full in pairs):
            raise shape_mismatch(node.inputs, "its bias doesn't broadcast to its output")


def _batch_norm(node: ir.Node) -> None:
    for statistic in node.inputs[1:]:
        _expect(node, "parameters", statistic, input_shape(node, 0)[1:2] or (1,))


def _recurrent(node: ir.Node) -> None:
    layer = Recurrence.of(node)
    first, second, features = shape_of(layer.x)
    batch = first if layer.batch_first else second
    count, hidden = len(layer.directions), node.attributes.get_int("hidden_size", 0)
    if 0 in (first, second, hidden):
        raise shape_mismatch(node.inputs, "its sequence is empty")
    rows = layer.gates * hidden
    state = (batch, count, hidden) if layer.batch_first else (count, batch, hidden)
    _expect(node, "input weights", layer.input_weights, (count, rows, features))
    _expect(node, "recurrent weights", layer.state_weights, (count, rows, hidden))
    _expect(node, "bias", layer.bias, (count, 2 * rows))
    _expect(node, "sequence lengths", layer.lengths, (batch,))
    _expect(node, "initial state", layer.initial_h, state)
    _expect(node, "initial cell state", layer.initial_c, state)
    _expect(node, "peepholes", layer.peepholes, (count, 3 * hidden))


_CHECKS: dict[str, Callable[[ir.Node], None]] = {
    "Reshape": _reshape,
    **dict.fromkeys(operators_with(Trait.CONVOLUTION), _convolution),
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    **dict.fromkeys(RECURRENT_OPERATORS, _recurrent),
}
