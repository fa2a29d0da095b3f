"""Lowering, the back end's first stage, which turns a network's ONNX nodes into IR primitives.

It fuses QDQ patterns into integer layers, and then calls each node's rule from `rules/`.
"""

from collections.abc import Sequence
from typing import Literal

import onnx_ir as ir

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, allocate, constant
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.functions import cast
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import HALF, DType, View, compute_type
from glowbridge.backends.builtin.lower.caches import append_to_cache, check_capacity
from glowbridge.backends.builtin.lower.rules.layer import RULES, Layer, invalid_layer
from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.network import Network, constant_of, describe_layer, static_shape
from glowbridge.graph.schemas import Refusal
from glowbridge.quantize import fuse_qdq


def lower(network: Network) -> Program:
    """Return the network as a program, or raise one error that names every unsupported layer."""
    fused = fuse_qdq(network)
    graph = fused.model.graph
    lowering = _Lowering()
    build = lowering.build
    inputs = {x: view for x in graph.inputs if (view := lowering.declare(x, "input"))}
    outputs = {y: view for y in graph.outputs if (view := lowering.declare(y, "output"))}
    for value, view in inputs.items():
        build.layers = (str(value.name),)
        dtype = compute_type(view.dtype)
        widened = view if dtype == view.dtype else build.map(cast(load(view), dtype), view.shape)
        lowering.views[value] = widened
    by_name = {view.buffer.name: view for view in (*inputs.values(), *outputs.values())}
    # A float16 input is widened as a whole, so a float16 cache is copied like any other state.
    caches = {state.output for state in network.states if state.cache and state.reset.dtype != HALF}
    for cache in dict.fromkeys(s.cache for s in network.states if s.cache):
        check_capacity(build, by_name[cache.length], cache.capacity)
    lowering.caches = {value: view for value, view in outputs.items() if value.name in caches}
    marked = {name for names in network.entry_points.values() for name in names} - caches
    lowering.handed_on = {value: view for value, view in outputs.items() if value.name in marked}
    lowering.visit(graph)
    if lowering.blockers:
        raise BlockedError(lowering.blockers)

    build.layers = ()
    for value, out in outputs.items():
        if lowering.view_of(value) != out:
            build.store(out, cast(load(lowering.view_of(value)), out.dtype))
    given, made = ([view.buffer for view in views.values()] for views in (inputs, outputs))
    return Program(build.primitives, given, made, network, fused.float_layers)


class _Lowering:
    """Walks a graph, and keeps the view that holds each ONNX value."""

    def __init__(self) -> None:
        self.build = Builder()
        self.views: dict[ir.Value, View] = {}
        self.caches: dict[ir.Value, View] = {}  # the outputs that are updated in place
        self.handed_on: dict[ir.Value, View] = {}  # the outputs that another entry point may read
        self.blockers: list[Blocker] = []

    def declare(self, value: ir.Value, role: Literal["input", "output"]) -> View | None:
        """Allocate the buffer of one of the model's inputs or outputs."""
        try:
            view = allocate(static_shape(value), _element_type(value))
        except UnsupportedError as error:
            self.blockers.append(Blocker(f"{role} {value.name!r}", error.cause, error.remedy))
            return None
        view.buffer.role, view.buffer.name = role, value.name
        return view

    def view_of(self, value: ir.Value) -> View:
        # A value whose layer was refused gets a placeholder, so that later layers are still tried.
        if value not in self.views:
            array = constant_of(value)
            if array is None:
                self.views[value] = _new_view(value)
            else:
                self.views[value] = constant(array.astype(compute_type(array.dtype), copy=False))
        return self.views[value]

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            self.build.layers = (node.name or node.op_type,)
            layer = Layer(node, self.build, self.view_of, self._inline)
            try:
                if cache := self.caches.get(node.outputs[0]):
                    self.views[node.outputs[0]] = append_to_cache(layer, cache)
                else:
                    self.views.update(_lower_node(layer))
                    self._hand_on(node)
            except Refusal as error:
                self.blockers.append(Blocker(describe_layer(node), error.cause, error.remedy))

    def _hand_on(self, node: ir.Node) -> None:
        """Store an entry point's outputs at once, so that later layers read them from there."""
        for value in node.outputs:
            if (out := self.handed_on.get(value)) and out.dtype == self.view_of(value).dtype:
                self.build.store(out, load(self.view_of(value)))
                self.views[value] = out

    def _inline(self, graph: ir.Graph, inputs: Sequence[View]) -> list[View]:
        """Lower a subgraph in place on `inputs`, and return its outputs."""
        layers = self.build.layers
        self.views.update(zip(graph.inputs, inputs, strict=True))
        self.visit(graph)
        self.build.layers = layers
        return [self.view_of(value) for value in graph.outputs]


def _element_type(value: ir.Value) -> DType:
    if isinstance(value.type, ir.TensorType) and (dtype := value.type.dtype.numpy()) in C_TYPES:
        return dtype
    raise UnsupportedError(
        f"{value.name!r} has the type {str(value.type).lower()}, which the back end lacks",
        "Export the model with float16, float32, float64, integer and bool tensors",
    )


def _new_view(value: ir.Value) -> View:
    return allocate(static_shape(value), compute_type(_element_type(value)))


def _lower_node(layer: Layer) -> dict[ir.Value, View]:
    """Run the node's rule, and check its results against ONNX's inferred shapes."""
    node = layer.node
    rule = RULES.get(layer.operator)
    if rule is None:
        raise UnsupportedError(
            "the built-in back end doesn't have this operator",
            "Replace it in the model with operators that it has",
        )
    used = {i: _new_view(value) for i, value in enumerate(node.outputs) if layer.is_used(i)}
    for value in filter(None, node.inputs):
        _element_type(value)
    if not any(view.size for view in used.values()):
        return {node.outputs[i]: view for i, view in used.items()}

    built = rule(layer)
    results = [built] if isinstance(built, View) else built
    found = {}
    for i, expected in used.items():
        result = results[i] if i < len(results) else None
        if result is None:
            raise UnsupportedError(f"its output {node.outputs[i].name!r} is not supported")
        assert result.dtype == expected.dtype, node.name
        if result.shape != expected.shape:
            raise invalid_layer(
                f"it computes the shape {result.shape}, but ONNX infers {expected.shape}"
            )
        found[node.outputs[i]] = result
    return found
