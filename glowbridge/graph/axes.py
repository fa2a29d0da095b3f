"""Axis rules, which say where an axis of a node's input ends up in its outputs.

Each rule takes the node, the input's index and the axis. It returns the output axis, or None if the
node mixes the positions along that axis. `traits.py` gives operators their rules, and normalize
uses them to trace the time axis of a streaming model.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.values import (
    input_shape,
    integers_of,
    operand,
    pad_amounts,
    permutation,
    slice_ranges,
)
from glowbridge.graph.windows import read_windows

AxisRule = Callable[[ir.Node, int, int], int | None]

UNBOUNDED = 2**31 - 1  # A Slice that ends here or later runs to the end of any axis.


def _rank(node: ir.Node, index: int = 0) -> int:
    return len(input_shape(node, index))


def _output_rank(node: ir.Node) -> int:
    return len(shape_of(node.outputs[0]))


def _axis_attribute(node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % max(_rank(node), 1)


def _first_input(rule: Callable[[ir.Node, int], int | None]) -> AxisRule:
    """Makes a rule that follows only the axes of the first input."""
    return lambda node, index, axis: rule(node, axis) if index == 0 else None


def _kept_unless(mixes: Callable[[ir.Node, int], bool]) -> AxisRule:
    """Makes a rule under which an axis of the first input stays put, unless the node mixes it."""
    return _first_input(lambda node, axis: None if mixes(node, axis) else axis)


def broadcast(node: ir.Node, index: int, axis: int) -> int:
    return axis + _output_rank(node) - _rank(node, index)


def matmul(node: ir.Node, index: int, axis: int) -> int | None:
    # The sum runs along the last axis of input 0, and the last but one of input 1.
    summed = _rank(node, index) - 1 - index
    if _rank(node, index) < 2 or _rank(node, 1 - index) != 2 or axis == summed:
        return None
    return axis


def einsum(node: ir.Node, index: int, axis: int) -> int | None:
    """Follows an axis that has a label of its own, which only this input and the output use."""
    sources, _, target = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    own = sources.split(",")[index]
    if "." in own + target or sources.count(own[axis]) > 1 or own[axis] not in target:
        return None
    return target.index(own[axis])


def gather(node: ir.Node, index: int, axis: int) -> int | None:
    along = _axis_attribute(node, 0)
    if index == 1:
        return along + axis
    return None if axis == along else axis + (_rank(node, 1) - 1 if axis > along else 0)


def concat(node: ir.Node, _index: int, axis: int) -> int | None:
    return None if axis == _axis_attribute(node, 0) else axis


@_first_input
def one_hot(node: ir.Node, axis: int) -> int:
    return axis + (axis >= node.attributes.get_int("axis", -1) % _output_rank(node))


def _without(node: ir.Node, axis: int, axes: list[int] | None) -> int | None:
    """Follows an axis through a node that reduces or removes `axes` (by default, all of them)."""
    dropped = {other % _rank(node) for other in axes or [axis]}
    if axis in dropped:
        return None
    return axis if _output_rank(node) == _rank(node) else axis - sum(d < axis for d in dropped)


@_first_input
def unsqueeze(node: ir.Node, axis: int) -> int:
    added = {new % _output_rank(node) for new in integers_of(operand(node, 1)) or []}
    return [old for old in range(_output_rank(node)) if old not in added][axis]


@_first_input
def reshape(node: ir.Node, axis: int) -> int | None:
    """Finds the output axis that has the same size and as many elements before it."""
    old, new = input_shape(node), shape_of(node.outputs[0])
    matches = [
        at
        for at in range(len(new))
        if new[at] == old[axis] and math.prod(new[:at]) == math.prod(old[:axis])
    ]
    if len(matches) == 1:
        return matches[0]
    # Several axes of size 1 can match. Prefer the one that the target shape gives as -1, and then
    # the same position if the axes before it are unchanged.
    target = integers_of(operand(node, 1)) or []
    inferred = [at for at in matches if target[at : at + 1] == [-1]]
    unmoved = [axis] if axis in matches and old[:axis] == new[:axis] else []
    return next(iter(inferred + unmoved), None)


def _cuts(node: ir.Node, axis: int) -> bool:
    """Returns whether a Slice may keep less than the whole axis."""
    ranges = slice_ranges(node)
    if ranges is None or axis not in ranges:
        return ranges is None
    return (ranges[axis].start, ranges[axis].step) != (0, 1) or ranges[axis].stop < UNBOUNDED


def takes_last(node: ir.Node, axis: int) -> bool:
    """Returns whether the node selects the last position of an axis of its first input."""
    if node.op_type == "Slice":
        taken = (slice_ranges(node) or {}).get(axis, slice(0))
        return (taken.start, taken.step) == (-1, 1) and taken.stop >= UNBOUNDED
    is_along = node.op_type == "Gather" and _axis_attribute(node, 0) == axis
    return is_along and integers_of(node.inputs[1]) == [-1]


def _pads(node: ir.Node, axis: int) -> bool:
    amounts = pad_amounts(node)
    return amounts is None or any(amounts[axis])


def _slides(node: ir.Node, axis: int) -> bool:
    """Returns whether a convolution or pool does more than map each position of the axis alone."""
    # Axis 0 is the batch, which is never mixed, and axis 1 the channels.
    if axis < 2:
        return axis == 1
    taps = node.attributes.get_ints("kernel_shape") or input_shape(node, 1)[2:]
    windows, end_pads = read_windows(node, taps)
    along = windows[axis - 2]
    return (along.taps, along.stride, along.pad, end_pads[axis - 2]) != (1, 1, 0, 0)


def _transforms(node: ir.Node, axis: int) -> bool:
    """Returns whether this is the axis of a DFT, or that of the real and imaginary parts."""
    [along] = integers_of(operand(node, 2)) or [-2]
    return axis in (along % _rank(node), _rank(node) - 1)


def along_axis(default: int) -> AxisRule:
    """Makes the rule of an operator that works only along its `axis` attribute."""
    return _kept_unless(lambda node, axis: axis == _axis_attribute(node, default))


expand = _first_input(lambda node, axis: broadcast(node, 0, axis))
transpose = _first_input(lambda node, axis: permutation(node).index(axis))
reduce = _first_input(lambda node, axis: _without(node, axis, integers_of(operand(node, 1))))
arg_reduce = _first_input(lambda node, axis: _without(node, axis, [_axis_attribute(node, 0)]))
slicing, padding, window, dft = map(_kept_unless, (_cuts, _pads, _slides, _transforms))
batch_only = _kept_unless(lambda _node, axis: axis > 0)
batch_norm = _kept_unless(lambda node, axis: axis == 1 or len(node.outputs) > 1)
layer_norm = _kept_unless(lambda node, axis: axis >= _axis_attribute(node, -1))
dequantize = _kept_unless(lambda node, _axis: math.prod(input_shape(node, 1)) > 1)
gemm = _kept_unless(lambda node, axis: axis == 1 or bool(node.attributes.get_int("transA", 0)))
