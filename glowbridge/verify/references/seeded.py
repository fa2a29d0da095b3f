"""Gives an ONNX reference the noise that the bundle draws, so that their outputs can be compared.

Each random layer of the user's model becomes an input, which NumPy fills from the call's seed.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import onnx
from onnx import TensorProto, helper

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph import noise as generator
from glowbridge.graph.lengths import Extent
from glowbridge.graph.noise import Draw, Noise
from glowbridge.graph.protos import NodeEmitter, copy_model, walk

_PREFIX = "glowbridge.noise."


class _Session(Protocol):
    def run(self, arrays: Arrays) -> Mapping[str, Array]: ...


class SeededSession:
    """A session that takes the bundle's seed, and draws what the bundle does."""

    def __init__(
        self, model: onnx.ModelProto, noise: Noise, load: Callable[[onnx.ModelProto], _Session]
    ) -> None:
        self._noise = noise
        self._layers = {node.output[0]: node for node in random_layers(model, noise)}
        self._session = load(_with_noise_as_inputs(model, noise))

    def run(self, arrays: Arrays) -> dict[str, Array]:
        seed = self._noise.seed_of(arrays)
        drawn = {
            _PREFIX + name: _values(node, seed, self._noise.draws[name])
            for name, node in self._layers.items()
        }
        outputs = dict(self._session.run({**arrays, **drawn}))
        if self._noise.step:
            before, after = self._noise.step
            outputs[after] = np.asarray(arrays.get(before, 0) + np.int64(1))
        return outputs


def random_layers(model: onnx.ModelProto, noise: Noise) -> list[onnx.NodeProto]:
    """Returns the layers that the seed decides. A normalized model has none left."""
    return [node for node in walk(model.graph.node) if _is_drawn(node, noise)]


def _is_drawn(node: onnx.NodeProto, noise: Noise) -> bool:
    return node.op_type.startswith(("Random", "Bernoulli")) and node.output[0] in noise.draws


def _values(node: onnx.NodeProto, seed: int, draw: Draw) -> Array:
    given = {item.name: item.f for item in node.attribute}
    shape = [int(size) for size in draw.shape]
    if node.op_type.startswith("RandomNormal"):
        standard = generator.normal(seed, draw.stream, shape)
        return np.asarray(standard * given.get("scale", 1) + given.get("mean", 0))
    low, high = given.get("low", 0), given.get("high", 1)
    return np.asarray(generator.uniform(seed, draw.stream, shape) * (high - low) + low)


def _with_noise_as_inputs(model: onnx.ModelProto, noise: Noise) -> onnx.ModelProto:
    copy = copy_model(model)
    emit = NodeEmitter(f"{_PREFIX}node.")
    branches = [a.g for node in walk(copy.graph.node) for a in node.attribute if a.HasField("g")]
    for graph in reversed([copy.graph, *branches]):  # Inner ones go first, as `visit` copies nodes.
        for node in emit.visit(graph):
            if _is_drawn(node, noise):
                copy.graph.input.append(_read_input(emit, node, noise.draws[node.output[0]]))
    return copy


def _read_input(emit: NodeEmitter, node: onnx.NodeProto, draw: Draw) -> onnx.ValueInfoProto:
    """Makes a random layer read a new input, which has the shape of its output's bound."""
    values = name = _PREFIX + node.output[0]
    if any(isinstance(size, Extent) for size in draw.shape):
        starts = emit.constant([0] * len(draw.shape), np.int64)
        values = emit("Slice", values, starts, emit("Shape", node.input[0]))
    if node.op_type == "Bernoulli":
        values = emit("Less", values, emit("Cast", node.input[0], to=TensorProto.DOUBLE))
    node.CopyFrom(helper.make_node("Cast", [values], node.output, node.name, to=draw.element_type))
    return helper.make_tensor_value_info(name, TensorProto.DOUBLE, [*map(int, draw.shape)])
