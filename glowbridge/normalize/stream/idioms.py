"""Rewrites some usual ways to pad a signal or to add up its frames, as layers that can stream.

Each rewrite keeps the model's result, whichever axis is time.
"""

from collections.abc import Callable, Collection
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.editor import replace_value
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.values import (
    constant,
    input_shape,
    integers,
    integers_of,
    name_of,
    required,
    slice_ranges,
)


def rewrite_idioms(graph: ir.Graph, streamed: Collection[str]) -> None:
    build, reached = Builder(graph.name), {x for x in graph.inputs if x.name in streamed}
    build.graph, count = graph, len(graph)
    for node in [*graph]:
        if reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        build.layer = name_of(node)
        if (rewrite := _REWRITES.get(node.op_type)) and (result := rewrite(build, node)):
            replace_value(node.outputs[0], result)
            reached.add(result)
    if len(graph) > count:
        graph.sort()


def _pad(build: Builder, x: ir.Value, axis: int, *ends: int, mode: str = "constant") -> ir.Value:
    if not any(ends):
        return x
    return build.op("Pad", x, integers(ends), None, integers([axis]), mode=mode)


def _overlap_add(build: Builder, frames: ir.Value, hop: int, start: int, length: int) -> ir.Value:
    """Adds up (frames, samples, ...) as (length, ...). The first frame goes to `start`."""
    _, size, *others = shape_of(frames)
    last, parts = (size - 1) // hop, []
    for index in range(last + 1):
        bounds = [index * hop], [(index + 1) * hop], [1]
        part = build.op("Slice", frames, *map(integers, bounds))
        part = _pad(build, part, 1, 0, hop - shape_of(part)[1])
        parts.append(_pad(build, part, 0, index, last - index))
    sums = build.op("Reshape", reduce(partial(build.op, "Add"), parts), integers([-1, *others]))
    return _pad(build, sums, 0, start, length - start - shape_of(sums)[0])


def _scatter(build: Builder, node: ir.Node) -> ir.Value | None:
    """Handles `index_add_` of evenly spaced frames, or an assignment to a slice, on zeros."""
    data, indices = constant_of(node.inputs[0]), constant_of(node.inputs[1])
    if data is None or data.any() or indices is None or indices.shape[1:] != (1,):
        return None
    rows = indices[:, 0]
    breaks = np.flatnonzero(np.diff(rows) != 1)
    size = int(breaks[0]) + 1 if len(breaks) else 1
    if len(rows) < 2 * size or len(rows) % size or rows.min() < 0:
        return None
    hop, reduction = int(rows[size] - rows[0]), node.attributes.get_string("reduction", "none")
    is_sum = reduction == "add" or (reduction == "none" and size <= hop)
    if not is_sum or hop <= 0 or (rows[size:] - rows[:-size] != hop).any():
        return None
    frames = build.op("Reshape", node.inputs[2], integers([-1, size, *data.shape[1:]]))
    return _overlap_add(build, frames, hop, int(rows[0]), len(data))


def _fold(build: Builder, node: ir.Node) -> ir.Value | None:
    """Handles a `fold` whose blocks move along one axis only."""
    shape, block = shape_of(node.outputs[0]), integers_of(node.inputs[2]) or ()
    rank, given = len(block), node.attributes.get_ints
    pads, strides = given("pads", [0] * 2 * rank), given("strides", [1] * rank)
    moving = [at for at in range(rank) if block[at] != shape[2 + at] or any(pads[at::rank])]
    if len(moving) != 1 or set(given("dilations", [1])) != {1}:
        return None
    [axis] = (2 + at for at in moving)
    x = build.op("Reshape", node.inputs[0], integers([*shape[:2], *block, -1]))
    order = [axis, *(at for at in range(len(shape)) if at != axis)]
    frames = build.op("Transpose", x, perm=[len(shape), *order])
    sums = _overlap_add(build, frames, strides[axis - 2], -pads[axis - 2], shape[axis])
    return build.op("Transpose", sums, perm=np.argsort(order).tolist())


def _concatenation(build: Builder, node: ir.Node) -> ir.Value | None:
    """Handles repeats of a signal's first or last position, and a start that is left as it is."""
    shape = shape_of(node.outputs[0])
    axis, parts = node.attributes["axis"].as_int() % len(shape), [*map(required, node.inputs)]
    x = max(parts, key=lambda part: shape_of(part)[axis])
    sides = parts[: parts.index(x)], parts[parts.index(x) + 1 :]
    edges = range(1), range(shape_of(x)[axis] - 1, shape_of(x)[axis])
    if len(parts) > 1 and all(
        _slice_of(_unrepeated(part, axis), axis) == (x, edge)
        for side, edge in zip(sides, edges, strict=True)
        for part in side
    ):
        ends = (sum(shape_of(part)[axis] for part in side) for side in sides)
        return _pad(build, x, axis, *ends, mode="edge")
    # Pre-emphasis is written so: the first position, and then differences.
    whole, taken = _slice_of(parts[0], axis)
    if parts[1:] != [x] or shape_of(whole) != shape or taken != range(1):
        return None
    is_first = (np.arange(shape[axis]) == 0).reshape(-1, *[1] * (len(shape) - axis - 1))
    return build.op("Where", constant(is_first), whole, _pad(build, x, axis, 1, 0))


def _unrepeated(value: ir.Value, axis: int) -> ir.Value:
    """Looks through the layers that repeat a value along `axis` and no other."""
    while (node := value.producer()) and node.op_type in ("Tile", "Expand"):
        before, after = input_shape(node), shape_of(value)
        if (before[:axis], before[axis + 1 :]) != (after[:axis], after[axis + 1 :]):
            break
        value = required(node.inputs[0])
    return value


def _slice_of(value: ir.Value, axis: int) -> tuple[ir.Value, range | None]:
    """Returns the tensor that the value is cut from along `axis` alone, and the positions."""
    node = value.producer()
    if node is None or node.op_type != "Slice" or set(ranges := slice_ranges(node) or {}) != {axis}:
        return value, None
    return required(node.inputs[0]), range(input_shape(node)[axis])[ranges[axis]]


_REWRITES: dict[str, Callable[[Builder, ir.Node], ir.Value | None]] = {
    "ScatterND": _scatter,
    "Col2Im": _fold,
    "Concat": _concatenation,
}
