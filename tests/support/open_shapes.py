"""Checks the shapes that normalizing infers from run-time lengths against ONNX Runtime's."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
from support.graphs import assert_close, noise, run

from glowbridge.graph.lengths import Extent, lowest, size_at
from glowbridge.graph.network import SIZES, shape_of
from glowbridge.graph.serialization import to_onnx
from glowbridge.normalize import normalize
from glowbridge.options import parse_model_options


def normalize_open(model, shape=None, **dims):
    return normalize(model, parse_model_options(dim=dims, shape=shape))


def check_at_all_lengths(model, network, draw=None):
    """At each length, the results are the model's, and every tensor has its inferred shape."""
    graph = network.model.graph
    values = [value for node in graph for value in node.outputs if value.name]
    probed = to_onnx(network)
    onnx.checker.check_model(probed, full_check=True)
    inner = [value for value in values if not value.is_graph_output()]
    probed.graph.output.extend(map(ir.serde.serialize_value, inner))
    for point in itertools.product(*map(_some_values, network.lengths)):
        at = {length.name: n for length, n in zip(network.lengths, point, strict=True)}
        feeds = {
            value.name: (draw or _draw)(value, [size_at(n, at) for n in shape_of(value)])
            for value in graph.inputs
        } | {state.input: state.reset for state in network.states}
        actual = run(probed, feeds)
        assert_close(actual, run(model, feeds))
        for value in values:
            array = actual[value.name]
            for size, found in zip(shape_of(value), array.shape, strict=True):
                if isinstance(size, Extent) and size.expression.is_Symbol:
                    at.setdefault(str(size), found)  # A computed length is new here.
                assert lowest(size) <= size_at(size, at) == found <= size, (value.name, at)
            if SIZES in value.meta:
                assert [size_at(n, at) for n in value.meta[SIZES]] == array.ravel().tolist()


def _some_values(length):
    return sorted({*range(length.low, min(length.low + 5, length.high)), length.high})


def _draw(value, shape):
    array = noise(*shape, seed=len(value.name))
    return (array if value.dtype.is_floating_point() else np.abs(array * 2)).astype(
        value.dtype.numpy()
    )
