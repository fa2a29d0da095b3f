"""Lowering, the back end's first stage, which turns a network's ONNX nodes into IR primitives.

It fuses QDQ patterns into integer layers, and then calls each node's rule from `rules/`.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.builder import (
    Builder,
    UnsupportedError,
    allocate,
    constant,
    unsupported_length,
)
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.functions import cast
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import (
    FLOAT,
    HALF,
    INT8,
    INT32,
    UINT8,
    DType,
    View,
    compute_type,
    is_static,
)
from glowbridge.backends.builtin.lower.caches import append_to_cache, check_capacity
from glowbridge.backends.builtin.lower.rules.layer import RULES, TAKES_LENGTHS, Layer, invalid_layer
from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import Network, constant_of, describe_layer, shape_of, sizes_of
from glowbridge.graph.schemas import Refusal
from glowbridge.quantize import fuse_qdq

# The back end has these types only as the constants that these operators widen.
_NARROW_CONSTANTS = {
    "DequantizeLinear": (ir.DataType.INT4, ir.DataType.UINT4),
    "Cast": (ir.DataType.BFLOAT16,),
}


def lower(network: Network) -> Program:
    """Return the network as a program, or raise one error that names every unsupported layer."""
    fused = fuse_qdq(network)
    graph = fused.model.graph
    lowering = _Lowering()
    build = lowering.build
    for length in network.lengths:
        build.declare_length(length.extent)
    inputs = {x: view for x in graph.inputs if (view := lowering.declare(x, "input"))}
    outputs = {y: view for y in graph.outputs if (view := lowering.declare(y, "output"))}
    for value, view in inputs.items():
        build.layers = (str(value.name),)
        dtype = compute_type(view.dtype)
        widened = view if dtype == view.dtype else build.map(cast(e.load(view), dtype), view.shape)
        lowering.views[value] = widened
    by_name = {view.buffer.name: view for view in (*inputs.values(), *outputs.values())}
    # A float16 input is widened as a whole, so a float16 cache is copied like any other state.
    caches = {state.output for state in network.states if state.cache and state.reset.dtype != HALF}
    for cache in dict.fromkeys(s.cache for s in network.states if s.cache):
        check_capacity(build, by_name[cache.length], cache)
    lowering.caches = {value: view for value, view in outputs.items() if value.name in caches}
    handed_on = network.handed_on
    lowering.handed_on = {value: view for value, view in outputs.items() if value.name in handed_on}
    lowering.visit(graph)
    if lowering.blockers:
        raise BlockedError(lowering.blockers)

    build.layers = ()
    for value, out in outputs.items():
        if lowering.view_of(value) != out:
            build.store(out, cast(e.load(lowering.view_of(value)), out.dtype))
        for size in out.shape:
            if not is_static(size) and size not in build.lengths:
                build.store(build.declare_length(size), e.Literal(INT32, size))
    given, made = ([view.buffer for view in views.values()] for views in (inputs, outputs))
    return Program(build.primitives, given, made, network, fused.float_layers, build.lengths)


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
            view = allocate(shape_of(value), _element_type(value))
        except UnsupportedError as error:
            self.blockers.append(Blocker(f"{role} {value.name!r}", error.cause, error.remedy))
            return None
        view.buffer.role, view.buffer.name = role, value.name
        return view

    def view_of(self, value: ir.Value) -> View:
        # A value whose layer was refused gets a placeholder, so that later layers are still tried.
        if value not in self.views:
            array = constant_of(value)
            if array is None and (sizes := sizes_of(value)) is not None:
                return self._sizes_as_data(value, sizes)
            if array is None:
                self.views[value] = _new_view(value)
            else:
                self.views[value] = constant(array.astype(_held_as(array.dtype), copy=False))
        return self.views[value]

    def _sizes_as_data(self, value: ir.Value, sizes: Sequence[int]) -> View:
        """Store a tensor that follows from the lengths. Each reader gets its own, in its block."""
        out = _new_view(value)
        if is_static(*sizes):
            return constant(np.array(sizes, out.dtype).reshape(out.shape))
        for index, size in enumerate(sizes):
            self.build.store(View(out.buffer, (), (), index), e.Literal(out.dtype, size))
        return out

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            if all(sizes_of(value) is not None for value in node.outputs):
                continue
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
                self.build.store(out, e.load(self.view_of(value)))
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


def _held_as(dtype: DType) -> DType:
    """Return the type of a constant's view. NumPy has a whole byte for each 4-bit number."""
    return {"int4": INT8, "uint4": UINT8, "bfloat16": FLOAT}.get(dtype.name, compute_type(dtype))


def _new_view(value: ir.Value) -> View:
    return allocate(shape_of(value), compute_type(_element_type(value)))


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
        if value.const_value is None or value.dtype not in _NARROW_CONSTANTS.get(node.op_type, ()):
            _element_type(value)
    if not any(view.size for view in used.values()):
        return {node.outputs[i]: view for i, view in used.items()}

    sizes = [n for x in filter(None, node.inputs) for n in shape_of(x)]
    sizes += [n for view in used.values() for n in view.shape]
    if layer.operator not in TAKES_LENGTHS and not is_static(*sizes):
        raise unsupported_length(sizes, "{} can't pass through this operator")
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
        unset = [x.extent for x in lengths_in(result.shape) if x.extent not in layer.build.lengths]
        if unset:
            raise unsupported_length(unset, "it can't compute {}")
        found[node.outputs[i]] = result
    return found
