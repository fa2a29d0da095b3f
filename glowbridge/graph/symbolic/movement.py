"""The shape rules of the operators that rearrange, select or make up elements."""

import math

import onnx_ir as ir

from glowbridge.graph.lengths import (
    Extent,
    lengths_in,
    maximum,
)
from glowbridge.graph.network import sizes_of
from glowbridge.graph.schemas import data_dependent_shape, shape_mismatch
from glowbridge.graph.symbolic.conditions import (
    cannot_pass,
    require_at_least,
    require_equal,
    require_zero,
)
from glowbridge.graph.symbolic.elements import whole_number
from glowbridge.graph.symbolic.operands import (
    Shape,
    axis_of,
    input_shapes,
    non_negative,
    open_sizes,
    operand_sizes,
    require_fixed,
    require_same,
    with_size,
)
from glowbridge.graph.symbolic.slices import range_length, slice_spans
from glowbridge.graph.values import input_shape, operand, pad_amounts, required


def reshape(node: ir.Node) -> Shape:
    old, new = input_shape(node), operand_sizes(node, 1)
    if not node.attributes.get_int("allowzero", 0):
        new = [
            old[axis] if size == 0 and axis < len(old) else size for axis, size in enumerate(new)
        ]
    total, rest = math.prod(old), math.prod(non_negative([size for size in new if size != -1]))
    if new.count(-1) > 1 or (-1 in new and rest == 0):
        raise shape_mismatch(node.inputs[:1], f"they don't fill the shape {new}")
    if -1 in new:
        require_zero(total % rest, f"its {total} elements don't always divide into parts of {rest}")
    new = [total // rest if size == -1 else size for size in new]
    require_equal(total, math.prod(new), "the numbers of elements before and after it")
    return new


def flatten(node: ir.Node) -> Shape:
    shape, axis = input_shape(node), node.attributes.get_int("axis", 1)
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def squeeze(node: ir.Node) -> Shape:
    """Without axes, ONNX also removes an open axis when it happens to have the size 1."""
    shape = input_shape(node)
    if operand(node, 1) is None:
        for size in shape:
            if isinstance(size, Extent):
                require_at_least(size, 2, "an axis that it keeps")
        return [size for size in shape if size != 1]
    axes = {axis % len(shape) for axis in operand_sizes(node, 1)}
    for axis in axes:
        require_zero(shape[axis] - 1, f"it can't remove an axis of size {shape[axis]}")
    return [size for axis, size in enumerate(shape) if axis not in axes]


def concat(node: ir.Node) -> Shape:
    axis, (first, *others) = axis_of(node, 0), input_shapes(node)
    for shape in others:
        for a, b in zip(with_size(first, axis, 0), with_size(shape, axis, 0), strict=True):
            require_equal(a, b, "the other axes of its inputs")
    return with_size(first, axis, sum(shape[axis] for shape in (first, *others)))


def split(node: ir.Node) -> list[Shape]:
    axis, shape, count = axis_of(node, 0), input_shape(node), len(node.outputs)
    if operand(node, 1) is None:
        part = -(-shape[axis] // count)
        sizes = [*[part] * (count - 1), shape[axis] - part * (count - 1)]
    else:
        sizes = operand_sizes(node, 1)
    require_equal(shape[axis], sum(non_negative(sizes)), "its input and the sum of its parts")
    return [with_size(shape, axis, size) for size in sizes[:count]]


def slicing(node: ir.Node) -> Shape:
    spans = slice_spans(node)
    if spans is None:
        raise data_dependent_shape()
    return [spans[axis].count if axis in spans else n for axis, n in enumerate(input_shape(node))]


def pad(node: ir.Node) -> Shape:
    amounts, mode = pad_amounts(node, sizes_of), node.attributes.get_string("mode", "constant")
    if amounts is None:
        raise data_dependent_shape()
    axes = list(zip(input_shape(node), amounts, strict=True))
    for size, ends in axes:
        for amount in ends:
            if amount > 0 and mode != "constant":
                least = amount + 1 if mode == "reflect" else 1
                require_at_least(size, least, "the axis that it pads")
    return non_negative([size + before + after for size, (before, after) in axes])


def tile(node: ir.Node) -> Shape:
    return [
        a * b for a, b in zip(input_shape(node), non_negative(operand_sizes(node, 1)), strict=True)
    ]


def arange(node: ir.Node) -> Shape:
    bounds = [whole_number(required(value)) for value in node.inputs]
    start, limit, step = bounds
    if start is None or limit is None or step is None:
        raise data_dependent_shape()
    if isinstance(step, Extent) or step == 0:
        raise cannot_pass(open_sizes(node))
    return [range_length(start, limit, step)]


def gather(node: ir.Node) -> None:
    size = input_shape(node)[axis_of(node, 0)]
    if any(length.is_computed for length in lengths_in([size])):
        return  # Only the data shows if an index fits, so the bundle checks that when it runs.
    indices = sizes_of(required(node.inputs[1])) or ()
    if indices and not lengths_in(indices):
        indices = (min(indices), max(indices))
    for index in indices:
        require_at_least(size, maximum(index + 1, -index), "the axis that it indexes")


def by_elements(node: ir.Node) -> None:
    data, indices, *updates = input_shapes(node)
    for axis, (size, count) in enumerate(zip(data, indices, strict=False)):
        if axis != axis_of(node, 0):
            require_at_least(size, count, "an axis of its data")
    for shape in updates:
        require_same(indices, shape, "the shapes of its indices and its updates")


def gather_nd(node: ir.Node) -> None:
    (data, indices), batch = input_shapes(node), node.attributes.get_int("batch_dims", 0)
    require_same(data[:batch], indices[:batch], "the batch axes of its inputs")


def scatter_nd(node: ir.Node) -> None:
    data, (*positions, depth), updates = input_shapes(node)
    require_fixed([depth])
    require_same([*positions, *data[depth:]], updates, "the sizes of its indices and its updates")


def top_k(node: ir.Node) -> Shape:
    axis, shape, [count] = (
        axis_of(node, -1),
        input_shape(node),
        non_negative(operand_sizes(node, 1)),
    )
    require_at_least(shape[axis], count, "the axis that it selects from")
    return with_size(shape, axis, count)


def one_hot(node: ir.Node) -> Shape:
    shape, depth = list(input_shape(node)), whole_number(required(node.inputs[1]))
    if depth is None:
        raise data_dependent_shape()
    require_fixed(input_shape(node, 2))
    shape.insert(node.attributes.get_int("axis", -1) % (len(shape) + 1), depth)
    return non_negative(shape)


def depth_to_space(node: ir.Node) -> Shape:
    require_fixed(input_shape(node)[1:2])
    (batch, channels, *sizes), block = input_shape(node), node.attributes.get_int("blocksize", 1)
    return batch, channels // block**2, *(size * block for size in sizes)


def space_to_depth(node: ir.Node) -> Shape:
    (batch, channels, *sizes), block = input_shape(node), node.attributes.get_int("blocksize", 1)
    for size in sizes:
        require_zero(size % block, f"its blocks of {block} don't always fill the size {size}")
    return batch, channels * block**2, *(size // block for size in sizes)


def reverse_sequence(node: ir.Node) -> None:
    batch = input_shape(node)[node.attributes.get_int("batch_axis", 1)]
    require_same([batch], input_shape(node, 1), "its batch size and its number of lengths")
