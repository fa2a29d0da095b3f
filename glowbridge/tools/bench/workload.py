"""Counts the multiply-adds and memory traffic of a model or a kernel call, for roofline bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.views import INT8, INT16, UINT8, Buffer
from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.lengths import size_at
from glowbridge.graph.network import Network, shape_of
from glowbridge.graph.subgraphs import CONTROL_OPERATORS
from glowbridge.graph.traits import Trait, has_trait


@dataclass(frozen=True)
class Workload:
    float_multiply_adds: int
    int8_multiply_adds: int
    weights: int  # The bytes of weights that are read.
    tensors: int = 0  # The bytes of other tensors that are read or written.


def model_workload(network: Network, lengths: Mapping[str, int]) -> Workload:
    """Count the graph's work. With control flow it depends on the data, so none is counted."""
    if any(node.op_type in CONTROL_OPERATORS for node in network.model.graph):
        return Workload(0, 0, 0)
    floats = integers = 0
    weights: dict[ir.Value, int] = {}
    for node in network.model.graph:
        if has_trait(node, Trait.QUANTIZED) or all(map(_is_dequantized, node.inputs[:2])):
            integers += size_at(multiply_adds(node), lengths)
        else:
            floats += size_at(multiply_adds(node), lengths)
        for value in node.inputs:
            if value is not None and value.const_value is not None:
                weights[value] = max(weights.get(value, 0), _bytes_read(node, value, lengths))
    return Workload(floats, integers, sum(weights.values()))


def _is_dequantized(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    return producer is not None and producer.op_type == "DequantizeLinear"


def _bytes_read(node: ir.Node, constant: ir.Value, lengths: Mapping[str, int]) -> int:
    assert constant.dtype is not None
    count = math.prod(shape_of(constant))
    if has_trait(node, Trait.GATHER) and constant is node.inputs[0]:
        count = min(count, size_at(math.prod(shape_of(node.outputs[0])), lengths))
    return math.ceil(count * constant.dtype.itemsize)


def call_workload(call: Call, lengths: Mapping[str, int]) -> Workload:
    """Count one kernel call's multiply-adds, and the bytes that its operands touch."""
    touched: dict[Buffer, int] = {}
    for view in set(call.views()):
        count = touched.get(view.buffer, 0) + size_at(view.footprint, lengths)
        touched[view.buffer] = min(count, view.buffer.size)
    sizes = {buffer: count * buffer.dtype.itemsize for buffer, count in touched.items()}
    weights = sum(size for buffer, size in sizes.items() if buffer.role == "constant")
    # int16 counts as int8, since kernels that use PMADDWD widen their int8 inputs first.
    in_int8 = any(b.role != "constant" and b.dtype in (INT8, UINT8, INT16) for b in sizes)
    work = size_at(call.multiply_adds, lengths)
    floats, integers = (0, work) if in_int8 else (work, 0)
    return Workload(floats, integers, weights, sum(sizes.values()) - weights)
