"""Finds what the integers of a quantized input or output stand for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from glowbridge.core.arrays import Array
from glowbridge.graph.axes import moved_operands
from glowbridge.graph.network import constant_of
from glowbridge.graph.values import dtype_of, name_of, operand

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))

# The operands that hold steps, and the one that has a result's scale. A scale follows its tensor,
# and a zero point its scale.
_READ = {"DequantizeLinear": (0,), "QLinearConv": (0, 3), "QLinearMatMul": (0, 3)}
_WRITTEN = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}


@dataclass(frozen=True)
class Scaling:
    """The real values `(steps - zero_point) * scale`."""

    scale: float
    zero_point: int

    def quantize(self, real: Array, dtype: DTypeLike) -> Array:
        steps = np.rint(real / np.float32(self.scale)) + self.zero_point
        limits = np.iinfo(np.dtype(dtype).name)
        return np.asarray(np.clip(steps, limits.min, limits.max), dtype)

    def dequantize(self, steps: Array) -> Array:
        return np.asarray((steps.astype(np.float32) - self.zero_point) * np.float32(self.scale))


def scalings_of(graph: ir.Graph) -> dict[str, Scaling]:
    """Of each input and output on whose one scale and zero point all the nearest layers agree."""
    ends = [(value, _as_read(value)) for value in graph.inputs]
    ends += [(value, _as_written(value)) for value in graph.outputs]
    return {
        name_of(value): scaling
        for value, search in ends
        if dtype_of(value).kind in "iu" and dtype_of(value).itemsize <= 2
        if len(found := set(search)) == 1 and (scaling := found.pop())
    }


def _as_read(start: ir.Value) -> Iterator[Scaling | None]:
    reached = [start]
    seen: set[ir.Node] = set()
    for value in reached:
        for node, index in value.uses():
            if index in _READ.get(node.op_type, ()):
                yield scaling_at(node, index + 1)
            elif node not in seen and value in _passed_on(node):
                seen.add(node)
                reached += node.outputs


def _as_written(end: ir.Value) -> Iterator[Scaling | None]:
    reached = [end]
    seen: set[ir.Node] = set()
    for value in reached:
        if (node := value.producer()) is None:
            yield from _as_read(value)
        elif node.op_type in _WRITTEN:
            yield scaling_at(node, _WRITTEN[node.op_type])
        elif not _passed_on(node):
            yield None
        elif node not in seen:
            seen.add(node)
            reached += _passed_on(node)


def _passed_on(node: ir.Node) -> list[ir.Value]:
    """The operands whose steps are those of the results."""
    if node.op_type in ("Pad", "Clip", "Relu"):
        return [*filter(None, node.inputs[:1])]
    return moved_operands(node)


def scaling_at(node: ir.Node, at: int) -> Scaling | None:
    """From the scale at this operand and the zero point after it, if each is one constant."""
    scale, given = constant_of(node.inputs[at]), operand(node, at + 1)
    zero = np.zeros(()) if given is None else constant_of(given)
    if scale is None or zero is None or {np.unique(scale).size, np.unique(zero).size} != {1}:
        return None
    found = Scaling(float(scale.flat[0]), int(zero.flat[0]))
    return found if 0 < found.scale < np.inf else None
