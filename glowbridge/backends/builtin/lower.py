"""Turns a network's nodes into primitives, by one rule for each operator."""

from dataclasses import dataclass

import onnx_ir as ir

from glowbridge.backends.builtin.builder import Builder, UnsupportedError, allocate, constant
from glowbridge.backends.builtin.cpp import C_TYPES
from glowbridge.backends.builtin.expressions import load
from glowbridge.backends.builtin.primitives import Primitive
from glowbridge.backends.builtin.rules import RULES, Layer
from glowbridge.backends.builtin.views import Buffer, DType, View
from glowbridge.errors import BlockedError, Blocker
from glowbridge.network import Network, constant_of, describe_layer, static_shape


@dataclass(frozen=True)
class Program:
    primitives: list[Primitive]
    inputs: list[Buffer]
    outputs: list[Buffer]


def lower(network: Network) -> Program:
    """Raises one error that names every layer that can't be built."""
    graph = network.model.graph
    build = Builder()
    views: dict[ir.Value, View] = {}
    blockers: list[Blocker] = []

    def view_of(value: ir.Value) -> View:
        # A value whose layer was refused gets a stand-in, so that later layers are still tried.
        if value not in views:
            array = constant_of(value)
            views[value] = _new_view(value) if array is None else constant(array)
        return views[value]

    def port(value: ir.Value, role: str) -> View | None:
        try:
            view = _new_view(value)
        except UnsupportedError as error:
            blockers.append(Blocker(f"{role} {value.name!r}", error.cause, error.remedy))
            return None
        view.buffer.role = "input" if role == "input" else "output"
        view.buffer.name = value.name
        return view

    views.update({value: view for value in graph.inputs if (view := port(value, "input"))})
    outputs = {value: view for value in graph.outputs if (view := port(value, "output"))}
    for node in graph:
        build.layers = (node.name or node.op_type,)
        try:
            views.update(_lower_node(Layer(node, build, view_of)))
        except UnsupportedError as error:
            blockers.append(Blocker(describe_layer(node), error.cause, error.remedy))
    if blockers:
        raise BlockedError(blockers)

    build.layers = ()
    for value, out in outputs.items():
        build.store(out, load(view_of(value)))
    inputs = [views[value].buffer for value in graph.inputs]
    return Program(build.primitives, inputs, [view.buffer for view in outputs.values()])


def _element_type(value: ir.Value) -> DType:
    if isinstance(value.type, ir.TensorType) and (dtype := value.type.dtype.numpy()) in C_TYPES:
        return dtype
    raise UnsupportedError(
        f"{value.name!r} has the type {str(value.type).lower()}, which the back end lacks",
        "Export the model with float32, integer and bool tensors",
    )


def _new_view(value: ir.Value) -> View:
    return allocate(static_shape(value), _element_type(value))


def _lower_node(layer: Layer) -> dict[ir.Value, View]:
    node = layer.node
    rule = None if node.domain else RULES.get(node.op_type)
    if rule is None:
        raise UnsupportedError(
            "the built-in back end doesn't have this operator",
            "Replace it in the model with operators that it has",
        )
    wanted = {i: _new_view(value) for i, value in enumerate(node.outputs) if layer.wants(i)}
    for value in filter(None, node.inputs):
        _element_type(value)
    if not any(view.size for view in wanted.values()):
        return {node.outputs[i]: view for i, view in wanted.items()}

    built = rule(layer)
    results = [built] if isinstance(built, View) else built
    found = {}
    for i, expected in wanted.items():
        result = results[i] if i < len(results) else None
        if result is None:
            raise UnsupportedError(f"its output {node.outputs[i].name!r} is not supported")
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), node.name
        found[node.outputs[i]] = result
    return found
