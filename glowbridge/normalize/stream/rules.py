"""The table of what each operator does along time.

An operator without an entry streams if its axis rule in `graph/traits.py` keeps the time axis.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from glowbridge.graph import axes
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence, state_parts
from glowbridge.graph.traits import ELEMENTWISE, RESHAPES, Trait, follow_axis, operators_with
from glowbridge.graph.values import input_shape, integers_of, is_used, operand
from glowbridge.graph.windows import Window
from glowbridge.normalize.stream import window_rules
from glowbridge.normalize.stream.layers import Layer, Time, cannot_stream, unchanged
from glowbridge.normalize.stream.window_rules import NEEDS_WHOLE_AXIS, Rule

_Times = Mapping[int, Time]  # by the index of the input
# Returns the axis of an input that becomes this axis of the output, if there is one.
_SourceAxis = Callable[[ir.Node, int, int], int | None]

_WHOLE_AXIS_OPERATORS = operators_with(Trait.REDUCTION) | {
    *("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "LpNormalization", "DFT"),
    *("LayerNormalization", "InstanceNormalization", "GlobalAveragePool", "GlobalMaxPool"),
}


def layer_of(node: ir.Node, times: _Times) -> Layer:
    """Returns what the node does along time, or raises `Refusal`."""
    if source_axis := _COMBINING.get(node.op_type):
        return _combine(node, times, source_axis)
    if set(times) == {0} and (rule := _RULES.get(node.op_type)):
        return rule(node, times[0])
    return _follow(node, times)


def _follow(node: ir.Node, times: _Times) -> Layer:
    (index, time), *others = times.items()
    if not others and (axis := follow_axis(node, index, time.axis)) is not None:
        return Layer(time, axis, folded=time.folded)
    if set(times) == {0} and node.op_type in _WHOLE_AXIS_OPERATORS:
        raise cannot_stream(NEEDS_WHOLE_AXIS)
    raise cannot_stream(f"glowbridge can't follow time through its input {max(times)}")


def _combine(node: ir.Node, times: _Times, source_axis: _SourceAxis) -> Layer:
    """Handles an operator that may take several signals, position by position."""
    first, shape = next(iter(times.values())), shape_of(node.outputs[0])
    if node.op_type == "Concat" and axes.concat(node, 0, first.axis) is None:
        return window_rules.concatenation(node, times)
    found = {
        next((at for at in range(len(shape)) if source_axis(node, index, at) == time.axis), None)
        for index, time in times.items()
    }
    if None in found:
        raise cannot_stream("it sums over the whole time axis")
    if len(found) > 1:
        raise cannot_stream("it pairs each position in time with every other one")
    [axis] = (at for at in found if at is not None)
    kinds = {(time.size, time.rate, time.folded) for time in times.values()}
    if len(kinds) > 1 or shape[axis] != first.size * first.folded:
        raise cannot_stream("its inputs don't advance in time together")
    others = (index for index, x in enumerate(node.inputs) if x and index not in times)
    along = {
        index: own
        for index in others
        if (own := source_axis(node, index, axis)) is not None
        if input_shape(node, index)[own] > 1 or node.op_type == "Concat"
    }
    return Layer(first, axis, folded=first.folded, along=along)


def _broadcast_axis(node: ir.Node, index: int, axis: int) -> int | None:
    own = axis - axes.broadcast(node, index, 0)
    return own if own >= 0 else None


def _matmul_axis(node: ir.Node, index: int, axis: int) -> int | None:
    ranks, rank = [len(input_shape(node, at)) for at in (0, 1)], len(shape_of(node.outputs[0]))
    if ranks[index] == 1:
        return None
    if ranks[1 - index] == 1:  # A vector's product lacks the summed axis.
        return axis + (index == 1 and axis == rank - 1)
    return None if axis == rank - 1 - index else _broadcast_axis(node, index, axis)


def _gemm_axis(node: ir.Node, index: int, axis: int) -> int | None:
    if index == 2:
        return _broadcast_axis(node, index, axis)
    is_transposed = node.attributes.get_int(("transA", "transB")[index], 0)
    return axis ^ is_transposed if axis == index else None


def _einsum_axis(node: ir.Node, index: int, axis: int) -> int | None:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    sources, arrow, target = equation.partition("->")
    own = sources.split(",")[index]
    if not arrow or len(set(own.replace("...", ""))) < len(own.replace("...", "")):
        raise cannot_stream("glowbridge can't follow time through this equation")

    def labels(term: str, rank: int) -> list[str]:
        before, _, after = term.partition("...")
        return [*before, *map(str, range(len(before) + len(after) - rank, 0)), *after]

    label = labels(target, len(shape_of(node.outputs[0])))[axis]
    names = labels(own, len(input_shape(node, index)))
    return names.index(label) if label in names else None


def _reshape(node: ir.Node, time: Time) -> Layer:
    """Merging time with later axes raises its rate, and splitting it into frames lowers it."""
    old, new = input_shape(node), shape_of(node.outputs[0])
    if time.size == time.folded == 1 and 1 in new:
        kept = follow_axis(node, 0, time.axis)
        return Layer(time, new.index(1) if kept is None else kept)
    outer = math.prod(old[: time.axis]) * time.folded
    axis = next((at for at in range(len(new)) if math.prod(new[: at + 1]) > outer), 0)
    folded, rest = divmod(outer, math.prod(new[:axis]))
    if rest or not new or new[axis] % folded or time.size == 1:
        raise cannot_stream("it mixes time with other axes")
    ratio = Fraction(new[axis] // folded, time.size)
    frame = Window(taps=ratio.denominator, stride=ratio.denominator)
    return Layer(time, axis, frame, spread=ratio.numerator, folded=folded)


def _recurrent(node: ir.Node, time: Time) -> Layer:
    layer = Recurrence.of(node)
    if time.axis == 2:
        raise cannot_stream(NEEDS_WHOLE_AXIS)
    if time.axis != layer.batch_first:  # Time is its batch.
        states = {index: time.axis for index, _ in state_parts(node).values()}
        along = {index: axis for index, axis in {4: 0, **states}.items() if operand(node, index)}
        return Layer(time, 2 * time.axis, folded=time.folded, along=along)
    if layer.has_reverse:
        raise cannot_stream("it reads time backwards")
    if any(map(is_used, node.outputs[1:])):
        raise cannot_stream("the model uses its state at the end of the whole signal")
    if layer.lengths and set(integers_of(layer.lengths) or ()) != {time.size}:
        raise cannot_stream("it takes the lengths of its sequences as an input")
    return Layer(time, time.axis, remembers=True)


def _running_sum(node: ir.Node, time: Time) -> Layer:
    axis = integers_of(operand(node, 1))
    if axis is None:
        raise cannot_stream("its axis is not a constant")
    if axis[0] % len(input_shape(node)) != time.axis:
        return unchanged(time)
    if node.attributes.get_int("reverse", 0):
        raise cannot_stream("it reads time backwards")
    shift = Window(pad=node.attributes.get_int("exclusive", 0))
    return Layer(time, time.axis, shift, remembers=True)


def _kept_unless(mixed_axes: Callable[[ir.Node], list[int]], cause: str = NEEDS_WHOLE_AXIS) -> Rule:
    """Makes the rule of an operator that leaves all but these axes as they are."""

    def rule(node: ir.Node, time: Time) -> Layer:
        if time.axis in (axis % len(input_shape(node)) for axis in mixed_axes(node)):
            raise cannot_stream(cause)
        return unchanged(time)

    return rule


def _scaled_axes(node: ir.Node) -> list[int]:
    return [node.attributes.get_int("axis", 1)] if math.prod(input_shape(node, 1)) > 1 else []


def _tiled_axes(node: ir.Node) -> list[int]:
    return [int(axis) for axis in np.flatnonzero(constant_of(node.inputs[1]) != 1)]


_COMBINING: dict[str, _SourceAxis] = {
    **dict.fromkeys((*ELEMENTWISE, "Concat"), _broadcast_axis),
    "MatMul": _matmul_axis,
    "Gemm": _gemm_axis,
    "Einsum": _einsum_axis,
}
_RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(RECURRENT_OPERATORS, _recurrent),
    "CumSum": _running_sum,
    **window_rules.RULES,
    **dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear"),
        _kept_unless(_scaled_axes, "it has a scale for each position in time"),
    ),
    "Tile": _kept_unless(_tiled_axes, "it repeats the whole signal"),
    "Split": _kept_unless(
        lambda node: [node.attributes.get_int("axis", 0)], "it cuts the whole signal into parts"
    ),
    "TopK": _kept_unless(lambda node: [node.attributes.get_int("axis", -1)]),
    "LRN": _kept_unless(lambda _node: [1]),
}
