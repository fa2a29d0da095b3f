"""Where an axis of an operand goes in a node's outputs, if its positions stay independent.

Each rule takes the node, the operand's index and the axis. It returns None if the node mixes the
positions along that axis, and so does any operator that has no rule.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.onnx_runtime.evaluate import RESHAPES
from glowbridge.graph.values import (
    integers_of,
    operand,
    pad_amounts,
    permutation,
    required,
    slice_ranges,
)

_Rule = Callable[[ir.Node, int, int], int | None]

UNBOUNDED = 2**31 - 1  # the end of a Slice that runs to the end of any axis
ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Sigmoid
    Sign Sin Sinh Softplus Sqrt Sub Sum Tan Tanh Where Xor""".split()  # noqa: SIM905
)


def follow_axis(node: ir.Node, index: int, axis: int) -> int | None:
    rule = _reduce if node.op_type.startswith("Reduce") else _RULES.get(node.op_type)
    result = None if rule is None else rule(node, index, axis)
    if result is None or static_shape(node.outputs[0])[result] != _shape(node, index)[axis]:
        return None
    return result


def _shape(node: ir.Node, index: int = 0) -> tuple[int, ...]:
    return static_shape(required(node.inputs[index]))


def _rank(node: ir.Node, index: int = 0) -> int:
    return len(_shape(node, index))


def _output_rank(node: ir.Node) -> int:
    return len(static_shape(node.outputs[0]))


def _axis_attribute(node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % max(_rank(node), 1)


def _broadcast(node: ir.Node, index: int, axis: int) -> int:
    return axis + _output_rank(node) - _rank(node, index)


def _of_data(rule: Callable[[ir.Node, int], int | None]) -> _Rule:
    """A rule for the first operand alone."""
    return lambda node, index, axis: rule(node, axis) if index == 0 else None


def _unless(mixes: Callable[[ir.Node, int], bool]) -> _Rule:
    """The first operand's axis stays where it is, unless the node works along it."""
    return _of_data(lambda node, axis: None if mixes(node, axis) else axis)


def _matmul(node: ir.Node, index: int, axis: int) -> int | None:
    summed = _rank(node, index) - 1 - index
    if _rank(node, index) < 2 or _rank(node, 1 - index) != 2 or axis == summed:
        return None
    return axis


def _einsum(node: ir.Node, index: int, axis: int) -> int | None:
    """An axis that is spelt out, and that only this operand and the result have."""
    sources, _, target = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    own = sources.split(",")[index]
    if "." in own + target or sources.count(own[axis]) > 1 or own[axis] not in target:
        return None
    return target.index(own[axis])


def _gather(node: ir.Node, index: int, axis: int) -> int | None:
    along = _axis_attribute(node, 0)
    if index == 1:
        return along + axis
    return None if axis == along else axis + (_rank(node, 1) - 1 if axis > along else 0)


def _one_hot(node: ir.Node, axis: int) -> int:
    return axis + (axis >= node.attributes.get_int("axis", -1) % _output_rank(node))


def _without(node: ir.Node, axis: int, axes: list[int] | None) -> int | None:
    """For a node that reduces or removes `axes`."""
    dropped = {other % _rank(node) for other in axes or [axis]}
    if axis in dropped:
        return None
    return axis if _output_rank(node) == _rank(node) else axis - sum(d < axis for d in dropped)


@_of_data
def _reduce(node: ir.Node, axis: int) -> int | None:
    return _without(node, axis, integers_of(operand(node, 1)))


def _unsqueeze(node: ir.Node, axis: int) -> int:
    added = {new % _output_rank(node) for new in integers_of(operand(node, 1)) or []}
    return [old for old in range(_output_rank(node)) if old not in added][axis]


def _reshape(node: ir.Node, axis: int) -> int | None:
    """The output axis of the same size with as many elements before it."""
    old, new = _shape(node), static_shape(node.outputs[0])
    matches = [
        at
        for at in range(len(new))
        if new[at] == old[axis] and math.prod(new[:at]) == math.prod(old[:axis])
    ]
    if len(matches) == 1:
        return matches[0]
    # Axes of size 1 look alike. The target's -1 tells them apart, and so does an unchanged start.
    target = integers_of(operand(node, 1)) or []
    inferred = [at for at in matches if target[at : at + 1] == [-1]]
    unmoved = [axis] if axis in matches and old[:axis] == new[:axis] else []
    return next(iter(inferred + unmoved), None)


def _cuts(node: ir.Node, axis: int) -> bool:
    ranges = slice_ranges(node)
    if ranges is None or axis not in ranges:
        return ranges is None
    return (ranges[axis].start, ranges[axis].step) != (0, 1) or ranges[axis].stop < UNBOUNDED


def _pads(node: ir.Node, axis: int) -> bool:
    amounts = pad_amounts(node)
    return amounts is None or any(amounts[axis])


def _slides(node: ir.Node, axis: int) -> bool:
    """Whether a convolution or pool does more than look at one position of the axis at a time."""
    if axis < 2:
        return axis == 1
    count, attributes = _rank(node) - 2, node.attributes
    kernel = attributes.get_ints("kernel_shape") or _shape(node, 1)[2:]
    stride = attributes.get_ints("strides", [1] * count)[axis - 2]
    pads = attributes.get_ints("pads", [0] * 2 * count)[axis - 2 :: count]
    return kernel[axis - 2] != 1 or stride != 1 or any(pads)


def _along_attribute(default: int) -> _Rule:
    return _unless(lambda node, axis: axis == _axis_attribute(node, default))


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization"), _along_attribute(-1)),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _unless(_slides)),
    **dict.fromkeys(
        ("GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization", "ConvTranspose"),
        _unless(lambda _node, axis: axis > 0),
    ),
    **dict.fromkeys(
        ("ArgMax", "ArgMin"),
        _of_data(lambda node, axis: _without(node, axis, [_axis_attribute(node, 0)])),
    ),
    "BatchNormalization": _unless(lambda node, axis: axis == 1 or len(node.outputs) > 1),
    "Concat": lambda node, _index, axis: None if axis == _axis_attribute(node, 0) else axis,
    "DequantizeLinear": _unless(lambda node, _axis: math.prod(_shape(node, 1)) > 1),
    "Einsum": _einsum,
    "Expand": _of_data(lambda node, axis: _broadcast(node, 0, axis)),
    "Flatten": _of_data(_reshape),
    "Gather": _gather,
    "Gemm": _unless(lambda node, axis: axis == 1 or bool(node.attributes.get_int("transA", 0))),
    "LayerNormalization": _unless(lambda node, axis: axis >= _axis_attribute(node, -1)),
    "MatMul": _matmul,
    "OneHot": _of_data(_one_hot),
    "Pad": _unless(_pads),
    "Reshape": _of_data(_reshape),
    "Slice": _unless(_cuts),
    "Split": _along_attribute(0),
    "Squeeze": _reduce,
    "Transpose": _of_data(lambda node, axis: permutation(node).index(axis)),
    "Unsqueeze": _of_data(_unsqueeze),
}


REARRANGING = RESHAPES | {
    *("Transpose", "Slice", "Split", "Concat", "Pad", "Expand", "Tile"),
    *("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth"),
}


_PICKING = {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"}


def moved_operands(node: ir.Node) -> list[ir.Value]:
    """The operands that its result is made of; none unless it is such a layer."""
    operator, text = node.op_type, node.attributes.get_string
    if operator == "Resize":
        cropping = text("coordinate_transformation_mode") == "tf_crop_and_resize"
        moves = text("mode", "nearest") == "nearest" and not cropping
    elif operator == "Pad":
        fill = operand(node, _PAD_VALUE)
        content = constant_of(fill)
        moves = fill is None or (content is not None and not content.any())
    else:
        picks = operator in _PICKING and len(node.outputs) == 1
        moves = picks or operator in REARRANGING
    return [required(x) for x in node.inputs[: None if operator == "Concat" else 1] if moves]


_PAD_VALUE = 2
