"""Decodes the operands of a Slice, where they or the axes may depend on run-time lengths."""

from typing import NamedTuple

import onnx_ir as ir

from glowbridge.graph.lengths import is_less, maximum, minimum
from glowbridge.graph.network import sizes_of
from glowbridge.graph.values import input_shape, integers_of, operand, required


class Span(NamedTuple):
    """The positions `start + step * i` of an axis, for each `i` below `count`."""

    start: int
    count: int  # type: ignore[assignment]
    step: int


def span_of(size: int, start: int, end: int, step: int) -> Span:
    """Applies ONNX's rules for negative and out-of-range bounds to a slice of one axis."""
    start, end = (bound + size * is_less(bound, 0) for bound in (start, end))
    if step > 0:
        start, end = (minimum(maximum(bound, 0), size) for bound in (start, end))
    else:
        start, end = minimum(maximum(start, 0), size - 1), minimum(maximum(end, -1), size - 1)
    return Span(start, range_length(start, end, step), step)


def range_length(start: int, end: int, step: int) -> int:
    distance = end - start if step > 0 else start - end
    return maximum(-(-distance // abs(step)), 0)


def slice_spans(node: ir.Node) -> dict[int, Span] | None:
    """Returns what a Slice takes of each axis that it names, or None if data decides that."""
    starts, ends = (sizes_of(required(value)) for value in node.inputs[1:3])
    if starts is None or ends is None:
        return None
    axes = range(len(starts)) if operand(node, 3) is None else integers_of(operand(node, 3))
    steps = [1] * len(starts) if operand(node, 4) is None else integers_of(operand(node, 4))
    if axes is None or steps is None or 0 in steps:
        return None
    shape = input_shape(node)
    return {
        axis % len(shape): span_of(shape[axis], start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
