"""Infers the values that an input may validly take, from how the graph uses it.

For example, an input that indexes a table must stay within its rows, and a divisor can't be zero.
The sampler draws from these ranges. The module also finds the quantization of inputs and outputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.quantization import QuantizationParameters, quantization_at
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.graph.values import dtype_of, source_before

# Operators whose results are values of their first input, in another arrangement.
_REARRANGING = frozenset(
    ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split")
) | {"Expand", "Tile", "Gather", "GatherElements", "GatherND"}
_WITH_SCALE = {"QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMatMul"}
_UNBOUNDED = 2**62
_MOST_CASES = 1 << 16  # One Equal adds at most this many values to `Range.cases`.


@dataclass(frozen=True)
class Range:
    """Whole numbers from `low` to `high`, inclusive."""

    low: int = -_UNBOUNDED
    high: int = _UNBOUNDED
    # True if the values select rows of a table, each of which is worth trying.
    is_index: bool = False
    mask: bool = False  # True if the values are 0 and 1, and switch elements off and on.
    is_length: bool = False  # True for the lengths of a recurrent layer's sequences.
    # The values that the graph tests for, as in `rate == 16000`.
    cases: frozenset[int] = frozenset()

    def __and__(self, other: "Range") -> "Range":
        low = max(self.low, other.low)
        high = max(low, min(self.high, other.high))
        is_index, is_length = self.is_index or other.is_index, self.is_length or other.is_length
        return Range(low, high, is_index, is_length=is_length)


def valid_range(value: ir.Value) -> Range | None:
    """The range of an input that holds whole numbers, or None for one that holds any floats."""
    dtype = dtype_of(value)
    if dtype.kind == "b":
        return Range(0, 1, mask=True)

    found, masks = Range(), "mask" in str(value.name).lower()
    cases: set[int] = set()
    for node, slot, least, most in _uses(value):
        cases.update(case - least for case in _tested_for(node, slot))
        if limit := _limit(node, slot):
            found &= replace(limit, low=limit.low - least, high=limit.high - most)
        masks |= least == most == 0 and _reads_mask(node, slot)
    if dtype.kind not in "iu":
        # Keras passes tokens as floats.
        return found if found.is_index else None
    if masks and found == Range():
        return Range(0, 1, mask=True)
    found &= Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return replace(found, cases=frozenset(c for c in cases if found.low <= c <= found.high))


def input_quantization(value: ir.Value) -> QuantizationParameters | None:
    """The quantization of an input that is quantized, or that the model quantizes at once."""
    readers = (node for node, slot, least, most in _uses(value) if slot == least == most == 0)
    return next((quantization_at(node, 1) for node in readers if node.op_type in _WITH_SCALE), None)


def output_scale(value: ir.Value) -> float | None:
    """The distance between neighbouring values of a quantized output."""
    if dtype_of(value).kind in "iu":
        return 1 if dtype_of(value).itemsize <= 2 else None
    node = producer_before_rearranging(value)
    found = quantization_at(node, 1) if node and node.op_type == "DequantizeLinear" else None
    return float(found.scale) if found else None


def producer_before_rearranging(value: ir.Value) -> ir.Node | None:
    """The node that computes a tensor's values, looking through reshapes, slices and the like."""
    return source_before(value, _REARRANGING).producer()


def _uses(start: ir.Value) -> Iterator[tuple[ir.Node, int, int, int]]:
    """Yield each use of the input's values: the node, the operand's index, and an offset range.

    The range is the least and the most that was added to the values on the way there.
    """
    pending, seen = [(start, 0, 0)], {start}
    while pending:
        value, least, most = pending.pop()
        for node, slot in value.uses():
            yield node, slot, least, most
            added = _added_by(node, slot)
            holders = _body_inputs(node, slot) if added is None else node.outputs
            holders = holders[:1] if node.op_type == "TopK" else holders  # The other has indices.
            fresh = [holder for holder in holders if holder not in seen]
            seen.update(fresh)
            low, high = added or (0, 0)
            pending += [(holder, least + low, most + high) for holder in fresh]


def _body_inputs(node: ir.Node, slot: int) -> Sequence[ir.Value]:
    """The body's input for an operand of a loop. A Loop's first operand, its limit, has none."""
    if node.op_type == "Scan" or (node.op_type == "Loop" and slot > 0):
        return [node.attributes["body"].as_graph().inputs[slot]]
    return []


def _tested_for(node: ir.Node, slot: int) -> list[int]:
    others = constant_of(node.inputs[1 - slot]) if node.op_type == "Equal" else None
    if others is None:
        return []
    return [int(case) for case in np.unique(others)[:_MOST_CASES] if np.isfinite(case)]


def _added_by(node: ir.Node, slot: int) -> tuple[int, int] | None:
    """The least and most that a node adds to an operand, if that is all it does to the values."""
    operator = node.op_type
    if operator == "Cast":
        return None if node.outputs[0].dtype == ir.DataType.BOOL else (0, 0)
    if operator == "Concat" or (operator == "Where" and slot > 0):
        return 0, 0
    if operator in _REARRANGING or operator in ("Pad", "TopK"):
        return (0, 0) if slot == 0 else None
    if operator == "Add" or (operator == "Sub" and slot == 0):
        offset = constant_of(node.inputs[1 - slot])
        if offset is not None and offset.size and np.isfinite(offset).all():
            least, most = int(offset.min()), int(offset.max())
            return (least, most) if operator == "Add" else (-most, -least)
    return None


def _limit(node: ir.Node, slot: int) -> Range | None:
    """The range that a node requires of its operand at `slot`, if any."""
    operator = node.op_type
    if operator in RECURRENT_OPERATORS:
        layer = Recurrence.of(node)
        is_length = node.inputs[slot] is layer.lengths
        steps = shape_of(layer.x)[layer.batch_first]
        return Range(1, steps, is_length=True) if is_length else None
    first = node.inputs[0]
    if first is None:
        return None
    if operator == "OneHot" and slot == 0 and (depth := constant_of(node.inputs[1])) is not None:
        return Range(0, int(depth.item()) - 1, is_index=True)
    if operator == "TensorScatter" and slot == 2 and (update := node.inputs[1]) is not None:
        if node.attributes.get_string("mode") == "circular":
            return Range(low=0)
        axis = node.attributes.get_int("axis", -2)
        return Range(0, shape_of(first)[axis] - shape_of(update)[axis], is_index=True)
    if slot != 1:
        return None
    if operator in ("Div", "Mod"):
        return Range(low=1)
    if operator == "Pow" and dtype_of(first).kind != "f":
        # ONNX doesn't define an integer power that is fractional or overflows, so even a float
        # exponent only takes these values.
        return Range(0, 2, is_index=True)
    if operator == "ReverseSequence":
        return Range(1, shape_of(first)[node.attributes.get_int("time_axis", 0)])
    if operator == "MaxUnpool":
        return Range(0, math.prod(shape_of(node.outputs[0])) - 1, is_index=True)
    if operator in ("Gather", "GatherElements", "ScatterElements"):
        rows = shape_of(first)[node.attributes.get_int("axis", 0)]
        return Range(0, rows - 1, is_index=True)
    if operator in ("GatherND", "ScatterND") and (indices := node.inputs[1]) is not None:
        axes = shape_of(first)[node.attributes.get_int("batch_dims", 0) :]
        return Range(0, min(axes[: shape_of(indices)[-1]], default=1) - 1, is_index=True)
    return None


def _reads_mask(node: ir.Node, slot: int) -> bool:
    """Whether a node treats its operand as a mask, by casting it to bool or computing `1 - x`."""
    if node.op_type == "Cast":
        return node.outputs[0].dtype == ir.DataType.BOOL
    minuend = constant_of(node.inputs[0]) if node.op_type == "Sub" and slot == 1 else None
    return minuend is not None and bool((minuend == 1).all())
