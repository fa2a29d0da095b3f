"""Gives a length, with bounds, to each size that the graph computes from data.

Only three nodes define such a length: NonZero, NonMaxSuppression, and `Range(0, size, 1)`. Any
other layer whose shape depends on data is rewritten to take its size from one of those.
"""

import math
import re
import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.cleanup import UniqueNames
from glowbridge.graph.editor import detach
from glowbridge.graph.lengths import Length, lengths_in, minimum
from glowbridge.graph.network import is_open, shape_of, sizes_of
from glowbridge.graph.schemas import BASE_OPSET, Refusal, infer_outputs, shape_mismatch
from glowbridge.graph.symbolic.conditions import require_equal
from glowbridge.graph.symbolic.elements import MAX_ELEMENTS, whole_number
from glowbridge.graph.values import (
    constant,
    input_shape,
    integers,
    integers_of,
    name_of,
    operand,
    required,
)
from glowbridge.normalize.value_numbers import Element, ValueNumbers, counted_mask, origin_of
from glowbridge.options import Bounds

_Axis = tuple[ir.Node, int]  # the layer, and the axis of its output, that a length is named after
_INT64 = ir.DataType.INT64
_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1, "Reshape": 1, "Resize": 3}


@dataclass
class ComputedBounds:
    """Hands the `--dim` ranges that name no input's dimension to the computed lengths."""

    ranges: Mapping[str, Bounds] = field(default_factory=dict)
    marked: Mapping[str, Bounds] = field(default_factory=dict)  # the ranges that the file records
    declared: Mapping[str, ir.Shape] = field(default_factory=dict)  # the file's shapes, by tensor
    taken: Sequence[str] = ()  # the names of the inputs' dimensions
    used: dict[str, str] = field(default_factory=dict)  # the size's own name for each used range

    def __post_init__(self) -> None:
        self._names = UniqueNames(self.taken)

    def length_for(self, node: ir.Node, axis: int, most: int | None) -> int:
        """Returns a new length for an axis of the node's output. `most` is a known bound."""
        dims = list(self.declared.get(name_of(node.outputs[0]), ()))[axis : axis + 1]
        written = [str(dim.value) for dim in dims if not isinstance(dim, int) and dim.value]
        layer = re.sub(r"\W+", "_", name_of(node), flags=re.ASCII).strip("_") or "size"
        known = {**self.marked, **self.ranges}
        named = (name for name in written if name in known and name not in self.taken)
        name = own = self._names.claim(next(named, layer))
        if most is None and name not in known and len(self.ranges) == 1 and not self.used:
            [name] = self.ranges
        if (given := known.get(name)) is not None:
            self.used.update({name: own} if name in self.ranges else {})
            high = given.high if most is None else max(min(given.high, most), given.low + 1)
            return Length(name, given.low, high, is_computed=True).extent
        if most is None:
            renamed = [
                f"--dim {new}={self.ranges[old]}" for old, new in self.used.items() if old != new
            ]
            raise Refusal(
                "the shape of its output depends on the data",
                f"Bound that size with --dim {shlex.quote(f'{name}=LOW..HIGH')}"
                + "".join(f", and the earlier one with {flag}" for flag in renamed)
                + ". If an input of the model is a setting that decides it, fix that with --const",
            )
        return Length(name, 0, most, is_computed=True).extent


class ComputedLengths:
    """Builds the layers of one model whose shapes depend on data."""

    def __init__(self, builder: Builder, bounds: ComputedBounds) -> None:
        self._builder, self._bounds, self._graph = builder, bounds, builder.graph
        self._numbers = ValueNumbers(builder.graph)
        self._defined: dict[Hashable, ir.Value] = {}  # Equal data must give the same length.
        self._limits: dict[int, int] = {}

    def build(self, node: ir.Node) -> list[ir.Value] | None:
        """Returns the values that replace the outputs, or None if the builder can add the node."""
        rules: dict[str, Callable[[ir.Node], ir.Value | None]] = {
            "NonZero": self._nonzero,
            "NonMaxSuppression": self._suppression,
            "Compress": self._compress,
            "Range": self._range,
            "Slice": self._slice,
            "TopK": self._top_k,
            **dict.fromkeys(_SHAPE_OPERANDS, self._shape_operand),
        }
        is_constant = all(value is None or value.const_value is not None for value in node.inputs)
        if node.op_type not in rules or is_constant or self._builder.graph is not self._graph:
            return None
        infer_outputs(node)  # The rules assume that the node is valid.
        result = rules[node.op_type](node)
        return None if result is None else [result]

    def limit_of(self, size: int) -> int:
        """Returns the size that a computed length is at most at run time, or else `size`."""
        return self._limits.get(size, size)

    def _define(
        self, layer: _Axis, node: ir.Node, key: Hashable, shape: list[int], most: int | None
    ) -> ir.Value:
        """Adds `node`, with a new length in place of the -1 in `shape`, unless `key` has one."""
        if key in self._defined:
            detach(node)
            return self._defined[key]
        axis = shape.index(-1)
        try:
            shape[axis] = self._bounds.length_for(*layer, None if most is None else int(most))
        except Refusal:
            detach(node)
            raise
        if most is not None:
            self._limits[shape[axis]] = most
        return self._defined.setdefault(key, self._builder.define_length(node, shape))

    def _selection(
        self,
        node: ir.Node,
        operator: str,
        operands: Sequence[ir.Value | None],
        shape: list[int],
        most: int,
    ) -> ir.Value:
        attributes = node.attributes if operator == node.op_type else None
        new = ir.node(operator, operands, attributes, version=BASE_OPSET)
        return self._define((node, shape.index(-1)), new, self._numbers.key(new), shape, most)

    def _nonzero(self, node: ir.Node) -> ir.Value | None:
        if not (shape := input_shape(node)):
            return None
        return self._selection(node, "NonZero", node.inputs, [len(shape), -1], math.prod(shape))

    def _suppression(self, node: ir.Node) -> ir.Value | None:
        if input_shape(node, 0)[2:] != (4,) or len(input_shape(node, 1)) != 3:
            raise shape_mismatch(node.inputs[:2], "they aren't batches of boxes and of scores")
        (images, boxes, _), (batch, classes, scores) = input_shape(node, 0), input_shape(node, 1)
        require_equal(images, batch, "the batch sizes of its boxes and its scores")
        require_equal(boxes, scores, "its numbers of boxes and of scores")
        limit = 0 if operand(node, 2) is None else whole_number(required(node.inputs[2]))
        each = boxes if limit is None else minimum(boxes, limit if limit > 0 else 0)
        return self._selection(node, node.op_type, node.inputs, [-1, 3], batch * classes * each)

    def _compress(self, node: ir.Node) -> ir.Value | None:
        op, (data, mask) = self._builder.op, map(required, node.inputs)
        if (axis := node.attributes.get_int("axis")) is None:
            data, axis = self._builder.reshape(data, [math.prod(shape_of(data))]), 0
        if len(shape_of(mask)) != 1:
            raise Refusal("its condition should have one axis")
        if (size := minimum(shape_of(data)[axis], *shape_of(mask))) != shape_of(mask)[0]:
            mask = op("Slice", mask, integers([0]), self._builder.sizes([size], data, mask))
        if mask.const_value is None:
            found = self._selection(node, "NonZero", [mask], [1, -1], size)
        else:
            found = op("NonZero", mask)
        return op("Gather", data, op("Squeeze", found, integers([0])), axis=axis)

    def _positions(self, layer: _Axis, count: Element, most: int | None = None) -> ir.Value:
        """Returns 0, 1, 2 and so on, up to an element of a tensor."""
        op, zero, one = self._builder.op, constant(0, np.int64), constant(1, np.int64)
        limit = count.value
        if mask := counted_mask(limit):  # It has the length, and the bound, of a selection.
            shape = shape_of(mask)
            found = self._selection(layer[0], "NonZero", [mask], [len(shape), -1], math.prod(shape))
            return op("Range", zero, op("Gather", op("Shape", found), one), one)
        if shape_of(limit):
            flat = self._builder.reshape(limit, [math.prod(shape_of(limit))])
            limit = op("Gather", flat, constant(count.index, np.int64))
        node = ir.node("Range", [zero, self._cast(limit, _INT64), one], version=BASE_OPSET)
        return self._define(layer, node, self._key(count), [-1], most)

    def _key(self, element: Element) -> Hashable:
        return self._numbers.of(element.value), element.index

    def _cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if value.dtype == dtype else self._builder.op("Cast", value, to=dtype)

    def _range(self, node: ir.Node) -> ir.Value | None:
        start, limit, step = map(required, node.inputs)
        if None not in map(whole_number, (start, limit, step)) and step.const_value is not None:
            return None
        return self._sequence((node, 0), start, limit, step, None)

    def _sequence(
        self, layer: _Axis, start: ir.Value, limit: ir.Value, step: ir.Value, most: int | None
    ) -> ir.Value:
        op, count = self._builder.op, limit
        is_plain = (whole_number(start), whole_number(step)) == (0, 1)
        if not is_plain or limit.dtype not in (_INT64, ir.DataType.INT32):
            distance = self._cast(op("Sub", limit, start), ir.DataType.DOUBLE)
            count = op("Ceil", op("Div", distance, self._cast(step, ir.DataType.DOUBLE)))
        if whole_number(count) is None:
            origin = origin_of(Element(count, 0))
            positions = self._positions(
                layer, origin if isinstance(origin, Element) else Element(count, 0), most
            )
        else:  # The lengths decide how many there are.
            positions = op(
                "Range", constant(0, np.int64), self._cast(count, _INT64), constant(1, np.int64)
            )
        positions = self._cast(positions, limit.dtype)
        return positions if is_plain else op("Add", op("Mul", positions, step), start)

    def _slice(self, node: ir.Node) -> ir.Value | None:
        """Slices one axis at a time. Where data decides the start, it gathers the positions."""
        op, (result, starts, ends) = self._builder.op, map(required, node.inputs[:3])
        if None not in (sizes_of(starts), sizes_of(ends)) or not _is_short_vector(starts):
            return None
        [count], shape = shape_of(starts), shape_of(result)
        axes = range(count) if operand(node, 3) is None else integers_of(operand(node, 3))
        steps = [1] * count if operand(node, 4) is None else integers_of(operand(node, 4))
        if axes is None or steps is None or 0 in steps:
            return None
        for index, (axis, step) in enumerate(zip(axes, steps, strict=True)):
            size = self._builder.reshape(self._builder.sizes([shape[axis]], result), ())
            first, last = (self._cast(self._element(x, index), _INT64) for x in (starts, ends))
            start, end = whole_number(first), whole_number(last)
            if start is None or end is None:
                first = self._clamped(first, size, 0, -(step < 0))
                last = self._clamped(last, size, -(step < 0), -(step < 0))
                most = -(-shape[axis] // abs(step))
                positions = self._sequence(
                    (node, axis % len(shape)), first, last, constant(step, np.int64), most
                )
                if start != 0 or step != 1 or lengths_in([shape[axis]]):
                    result = op("Gather", result, positions, axis=axis)
                    continue
                [end] = shape_of(positions)
            bounds = (self._builder.sizes([bound], result) for bound in (start or 0, end))
            result = op("Slice", result, *bounds, integers([axis]), integers([step]))
        return result

    def _element(self, vector: ir.Value, index: int) -> ir.Value:
        origin = origin_of(Element(vector, index))
        if isinstance(origin, Element):
            return self._builder.op("Gather", vector, constant(index, np.int64))
        return self._builder.reshape(self._builder.sizes([origin]), ())

    def _clamped(self, bound: ir.Value, size: ir.Value, least: int, margin: int) -> ir.Value:
        """Resolves a slice's bound, to a position from `least` to `size + margin`."""
        op, zero = self._builder.op, constant(0, np.int64)
        bound = op("Add", bound, op("Where", op("Less", bound, zero), size, zero))
        most = op("Add", size, constant(margin, np.int64))
        return op("Min", op("Max", bound, constant(least, np.int64)), most)

    def _top_k(self, node: ir.Node) -> None:
        data, count = map(required, node.inputs)
        origin = origin_of(Element(count, 0)) if _is_short_vector(count) else None
        if isinstance(origin, Element):
            axis = node.attributes.get_int("axis", -1) % len(shape_of(data))
            size = shape_of(data)[axis]
            [length] = shape_of(self._positions((node, axis), origin, size))
            node.replace_input_with(1, self._builder.sizes([minimum(length, size)], data))

    def _shape_operand(self, node: ir.Node) -> None:
        index = _SHAPE_OPERANDS[node.op_type]
        vector = operand(node, index)
        if vector is None or sizes_of(vector) is not None or not _is_short_vector(vector):
            return
        origins = [origin_of(Element(vector, at)) for at in range(shape_of(vector)[0])]
        new = [x for x in origins if isinstance(x, Element) and self._key(x) not in self._defined]
        if node.op_type == "Reshape" and new:
            if len(new) > 1 or -1 in origins:
                return
            origins[origins.index(new[0])] = -1  # The number of elements leaves it no choice.
        sizes = [
            shape_of(self._positions((node, axis), x))[0] if isinstance(x, Element) else x
            for axis, x in enumerate(origins)
        ]
        sources = filter(None, node.inputs)
        node.replace_input_with(index, self._builder.sizes(sizes, *sources))


def _is_short_vector(value: ir.Value) -> bool:
    return (
        not is_open(value) and len(shape_of(value)) == 1 and 0 < shape_of(value)[0] <= MAX_ELEMENTS
    )
