"""Tells which values of a graph are certain to be equal, while the graph is still being built."""

from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from glowbridge.graph.network import constant_of, shape_of, sizes_of
from glowbridge.graph.schemas import BLOCKER, anonymous_proto
from glowbridge.graph.subgraphs import CONTROL_OPERATORS
from glowbridge.graph.symbolic.elements import MAX_ELEMENTS, moved_positions
from glowbridge.graph.traits import RESHAPES, Trait, has_trait
from glowbridge.graph.values import byte_size, dtype_of, integers_of, required, source_before


class ValueNumbers:
    """Gives two values the same number if the same operators compute them from the same inputs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._of_value: dict[ir.Value, Hashable] = {}
        self._of_key: dict[Hashable, int] = {}

    def of(self, value: ir.Value) -> Hashable:
        self._catch_up()
        return self._number(value)

    def key(self, node: ir.Node) -> Hashable:
        """Returns what is equal for all the nodes that compute the same as this one."""
        self._catch_up()
        return self._key(node)

    def _catch_up(self) -> None:
        for node in self._graph:
            if node.outputs[0] in self._of_value or BLOCKER in node.meta:
                continue
            if has_trait(node, Trait.RANDOM) or node.op_type in CONTROL_OPERATORS:
                continue
            first = node.inputs[0]
            if (
                node.op_type in ("Expand", "Reshape")
                and first
                and first.shape == node.outputs[0].shape
            ):
                self._of_value[node.outputs[0]] = self._number(first)
                continue
            number = self._of_key.setdefault(self._key(node), len(self._of_key))
            self._of_value.update((value, (number, at)) for at, value in enumerate(node.outputs))

    def _key(self, node: ir.Node) -> Hashable:
        return anonymous_proto(node).SerializeToString(), *map(self._number, node.inputs)

    def _number(self, value: ir.Value | None) -> Hashable:
        if value is None:
            return None
        content = constant_of(value)
        if content is not None and content.size <= MAX_ELEMENTS:
            return content.dtype.name, content.shape, content.tobytes()
        if content is None and (sizes := sizes_of(value)) is not None:
            return dtype_of(value).name, shape_of(value), sizes
        return self._of_value.get(value, value)


@dataclass(frozen=True)
class Element:
    """One element of a small tensor, by its position in row-major order."""

    value: ir.Value
    index: int


def origin_of(element: Element) -> Element | int:
    """Follows an integer back through the nodes that only move it, to a size or to its source."""
    while True:
        value, node = element.value, element.value.producer()
        if dtype_of(value).kind in "iu" and (sizes := sizes_of(value)) is not None:
            return sizes[element.index]
        if node is None:
            return element
        first = node.inputs[0]
        if (
            node.op_type == "Cast"
            and first
            and dtype_of(first).kind == "i"
            and value.dtype == ir.DataType.INT64
        ):
            element = Element(first, element.index)
        elif (shape := _shape_before_expand(node)) is not None:
            origin = origin_of(Element(shape, element.index))
            return 1 if origin == -1 else origin
        elif moved := moved_positions(node):
            position = int(moved[1][value.index() or 0].flat[element.index])
            for source in moved[0]:
                if position < (size := byte_size(source) // dtype_of(source).itemsize):
                    break
                position -= size
            element = Element(source, position)
        else:
            return element


def counted_mask(count: ir.Value) -> ir.Value | None:
    """Returns the tensor of bools, if `count` is the number of its true elements."""
    total = count.producer()
    if total is None or total.op_type != "ReduceSum" or set(shape_of(count)) - {1}:
        return None
    cast = source_before(required(total.inputs[0]), RESHAPES).producer()
    if cast is None or cast.op_type != "Cast" or count.dtype != ir.DataType.INT64:
        return None
    mask = source_before(required(cast.inputs[0]), RESHAPES)
    return mask if mask.dtype == ir.DataType.BOOL and shape_of(mask) else None


def _shape_before_expand(node: ir.Node) -> ir.Value | None:
    """Matches `where(shape == -1, 1, shape)`, which is how PyTorch exports `expand`."""
    test = required(node.inputs[0]).producer() if node.op_type == "Where" else None
    if test is None or test.op_type != "Equal" or test.inputs[0] is not node.inputs[2]:
        return None
    numbers = [set(integers_of(value) or ()) for value in (test.inputs[1], node.inputs[1])]
    is_same_shape = required(node.inputs[2]).shape == node.outputs[0].shape
    return node.inputs[2] if numbers == [{-1}, {1}] and is_same_shape else None
