"""Lowers a network, node by node, to the few operator forms that Glow reads as ONNX means them.

The rules are in `rules/`. This is the main part of legalization.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.backends.glow.rules import RULES, Guard, Layer, read
from glowbridge.backends.glow.tensor import INT, MAX_RANK, Tensor, computed_type
from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.builder import Builder
from glowbridge.graph.network import constant_of, describe_layer, static_shape
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, dtype_of, is_used, name_of

LAYER = "layer"  # This `meta` key links a new node to the network's node that it came from.


@dataclass(frozen=True)
class Lowered:
    """A lowered graph, whose inputs are set and whose outputs are yet to be added.

    Inputs and outputs that have no elements are left out.
    """

    builder: Builder
    outputs: dict[str, ir.Value]
    guards: list[Guard]


def lower(source: ir.Graph) -> Lowered:
    """Lowers every node, or raises one error that names everything that Glow can't be given."""
    builder, guards, blockers = Builder(source.name), list[Guard](), []
    weights = ((value, constant_of(value)) for value in source.initializers.values())
    values = {value: constant(content) for value, content in weights if content is not None}
    for value in source.inputs:
        try:
            values[value] = _lower_input(builder, value)
        except Refusal as refusal:
            blockers.append(Blocker(f"input {value.name!r}", refusal.cause, refusal.remedy))
            values[value] = _dummy(value)
    for node in source:
        builder.layer = name_of(node)
        try:
            values.update(_apply_rule(Layer(node, builder, values, guards)))
        except Refusal as refusal:
            blockers.append(Blocker(describe_layer(node), refusal.cause, refusal.remedy))
            values.update({value: _dummy(value) for value in node.outputs if is_used(value)})
        for new in reversed(builder.graph):
            if new.meta.setdefault(LAYER, node) is not node:
                break
    outputs = {}
    for value in filter(_has_elements, source.outputs):
        try:
            outputs[name_of(value)] = _lower_output(read(builder, values, value), dtype_of(value))
        except Refusal as refusal:
            blockers.append(Blocker(f"output {value.name!r}", refusal.cause, refusal.remedy))
    if not outputs and not blockers:
        blockers.append(Blocker("the model", "its outputs are all empty", "Check the input shapes"))
    if blockers:
        raise BlockedError(blockers)
    return Lowered(builder, outputs, guards)


def _apply_rule(layer: Layer) -> dict[ir.Value, ir.Value]:
    node = layer.node
    wanted = {index: value for index, value in enumerate(node.outputs) if is_used(value)}
    if not any(map(_has_elements, wanted.values())):
        return {value: _dummy(value) for value in wanted.values()}
    if node.domain or node.op_type not in RULES:
        raise Refusal(
            "Glow lacks this operator, and it can't be written with those that Glow has",
            "Replace it in the model, or use --backend builtin",
        )
    built = RULES[node.op_type](layer)
    results = [built] if isinstance(built, Tensor) else built
    found = {}
    for index, value in wanted.items():
        if index >= len(results):
            raise Refusal(f"Glow can't give its output {value.name!r}", "Leave that output unused")
        assert results[index].dtype == computed_type(dtype_of(value)), node.name
        found[value] = results[index].reshape(static_shape(value)).value
    return found


def _has_elements(value: ir.Value) -> bool:
    return 0 not in static_shape(value)


def _dummy(value: ir.Value) -> ir.Value:
    """Makes a value in place of an empty or refused one, so that later layers are still tried."""
    dtype = INT if dtype_of(value) == np.int64 else dtype_of(value)
    if not _has_elements(value):
        return constant(np.zeros(static_shape(value), dtype))
    element = ir.TensorType(ir.DataType.from_numpy(dtype))
    return ir.Value(name=value.name, type=element, shape=value.shape)


def _io_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if 1 <= len(shape) <= MAX_RANK else (math.prod(shape),)


def _lower_input(builder: Builder, original: ir.Value) -> ir.Value:
    """Adds a graph input of a rank that Glow takes, and converts it to the type that Glow uses."""
    if not _has_elements(original) or not is_used(original):
        return _dummy(original)
    dtype, shape = computed_type(dtype_of(original)), static_shape(original)
    port = ir.Value(name=original.name, type=original.type, shape=ir.Shape(_io_shape(shape)))
    builder.graph.inputs.append(port)
    return Tensor(builder, port).cast(dtype).reshape(shape).value


def _lower_output(x: Tensor, dtype: np.dtype) -> ir.Value:
    """Converts a result to the output's type, and to a rank that Glow takes."""
    x = x.reshape(_io_shape(x.shape))
    # Without the `+ 0`, Glow may merge this cast with one from bool, and has no kernel for that.
    return (x if x.dtype == dtype else (x + 0).cast(dtype)).value
