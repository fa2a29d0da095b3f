"""Folds ONNX's sequence operators during flattening. Exporters use them for `split` and `unbind`.

The length of a sequence must be known at compile time. It is held as a Python list of values, and
never reaches the graph.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from glowbridge.core.strings import listing
from glowbridge.graph.builder import Builder
from glowbridge.graph.lengths import Extent, minimum
from glowbridge.graph.network import shape_of, sizes_of
from glowbridge.graph.schemas import Refusal, data_dependent_shape, shape_mismatch
from glowbridge.graph.symbolic.conditions import cannot_pass
from glowbridge.graph.values import constant, integers, integers_of

AnyValue = ir.Value | list[ir.Value]
AnyValues = Sequence[AnyValue | None]  # A node's operands or results. None is an omitted one.


def fold_sequence_op(builder: Builder, node: ir.Node, operands: AnyValues) -> AnyValue | None:
    """Returns the output of a node that makes or reads a sequence, or None for any other node."""
    attributes = node.attributes
    match node.op_type, operands:
        case "SequenceConstruct", _:
            return [value for value in operands if isinstance(value, ir.Value)]
        case "SequenceEmpty", _:
            return []
        case "SequenceInsert", [list() as items, ir.Value() as added, *rest]:
            at = _position(rest, len(items), default=len(items), last=len(items))
            return [*items[:at], added, *items[at:]]
        case "SequenceErase", [list() as items, *rest]:
            at = _position(rest, len(items), default=-1, last=len(items) - 1)
            return [*items[:at], *items[at + 1 :]]
        case "SplitToSequence", [ir.Value() as data, *rest]:
            sizes = next((value for value in rest if isinstance(value, ir.Value)), None)
            return _split(builder, node, data, sizes)
        case "Identity", [list() as items]:
            return items
        case "SequenceLength", [list() as items]:
            return constant(len(items), np.int64)
        case "SequenceAt", [list() as items, *rest]:
            item: ir.Value = items[_position(rest, len(items), default=0, last=len(items) - 1)]
            return item
        case "ConcatFromSequence", [list() as items] if items:
            axis = attributes.get_int("axis", 0)
            if attributes.get_int("new_axis", 0):
                items = [builder.op("Unsqueeze", item, integers([axis])) for item in items]
            return builder.concat(items, axis)
    if any(isinstance(value, list) for value in operands):
        raise Refusal("it works on a sequence of tensors", "Export the model without this layer")
    return None


def _position(given: AnyValues, length: int, default: int, last: int) -> int:
    """Reads an optional input that is a position in a sequence, and makes it non-negative."""
    value = next((item for item in given if isinstance(item, ir.Value)), None)
    index = [default] if value is None else integers_of(value)
    if not index or not -length <= index[0] <= last:
        raise Refusal("its position is not a constant within the sequence")
    return index[0] + length if index[0] < 0 else index[0]


def _split(builder: Builder, node: ir.Node, data: ir.Value, sizes: ir.Value | None) -> AnyValue:
    axis, shape = node.attributes.get_int("axis", 0), shape_of(data)
    lengths = (1,) if sizes is None else sizes_of(sizes)
    if lengths is None:
        raise data_dependent_shape()
    is_uniform = sizes is None or not shape_of(sizes)
    if not -len(shape) <= axis < len(shape) or (is_uniform and lengths[0] < 1):
        raise shape_mismatch([data], f"axis {axis} can't be split by {listing(map(str, lengths))}")
    if is_uniform:
        size, whole = lengths[0], shape[axis]
        if isinstance(count := -(-whole // size), Extent):
            raise cannot_pass([count])
        lengths = tuple(minimum(size, whole - size * index) for index in range(count))
    parts = builder.split(data, axis, lengths)
    if sizes is None and not node.attributes.get_int("keepdims", 1):
        return [builder.op("Squeeze", part, integers([axis])) for part in parts]
    return parts
