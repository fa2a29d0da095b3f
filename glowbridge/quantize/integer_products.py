"""Decides which products of `--quantize weights` also quantize their input, at run time.

Such a product runs in integers, which is faster. Rounding its input adds noise to its result, at
the same place as rounding its weights does. Both are measured there on the samples, and products
are chosen for as long as all their inputs together add no more noise than all the weights.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import onnx
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.block_quantization import SMALLEST_BLOCK
from glowbridge.graph.network import Network
from glowbridge.graph.protos import expose
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.traits import DATA_MOVEMENT
from glowbridge.graph.values import name_of, required, source_before
from glowbridge.quantize.execution import open_model, run_cost, run_samples
from glowbridge.quantize.samples import Samples
from glowbridge.quantize.weight_widths import NarrowWeights, WeightedLayer

_MIN_WEIGHTS = 1 << 15  # A smaller product saves less time than quantizing its input takes.
_MAX_NOISE_RATIO = 4  # No input may add more than this many times the noise of its own weights.
_BUDGET = 1e11  # This is for running the float model, in multiply-adds.
_MIN_SAMPLES, _ROWS = 2, 32  # About so many rows of each input are measured,
_CHANNELS = 256  # against at most so many of its product's channels.


def candidates(layers: Sequence[WeightedLayer]) -> list[WeightedLayer]:
    """Returns the products whose shapes would gain from integer arithmetic."""
    return [
        layer
        for layer in layers
        if layer.node is layer.outer and layer.node.op_type in ("MatMul", "Gemm")
        if layer.bits <= 8 and layer.weights.index == 1
        if not layer.node.attributes.get_int("transA", 0) and _input(layer).const_value is None
        if (array := layer.weights.array).ndim == 2 and array.size >= _MIN_WEIGHTS
        if array.shape[layer.weights.depth_axis] % SMALLEST_BLOCK == 0
    ]


def choose_integer_products(
    network: Network,
    products: Sequence[WeightedLayer],
    narrow: Callable[[WeightedLayer], NarrowWeights],
    samples: Samples,
) -> list[str]:
    """Returns the names of those of the `network`'s products that may quantize their input."""
    if not samples.are_real:
        # Made-up samples say nothing about the sizes of the features in the model's real input.
        products = [
            x for x in products if not source_before(_input(x), DATA_MOVEMENT).is_graph_input()
        ]
    if not products or not samples.evaluation:
        return []
    rows = _input_rows(network, {name_of(_input(layer)) for layer in products}, samples)
    noises = {
        name_of(layer.node): _noises(rows[name_of(_input(layer))], layer, narrow(layer))
        for layer in products
    }
    allowed = sum(of_weights for _, of_weights in noises.values() if math.isfinite(of_weights))
    chosen = set()
    for name, (of_input, of_weights) in sorted(noises.items(), key=lambda item: item[1]):
        if of_input <= min(allowed, _MAX_NOISE_RATIO * of_weights) < math.inf:
            allowed -= of_input
            chosen.add(name)
    return [name for name in noises if name in chosen]


def _input(layer: WeightedLayer) -> ir.Value:
    return required(layer.node.inputs[0])


def _input_rows(network: Network, names: set[str], samples: Samples) -> dict[str, Array]:
    """Runs the float model, and returns some rows of each of the named tensors."""

    def with_outputs(network: Network) -> onnx.ModelProto:
        model = to_onnx(network)
        expose(model.graph, sorted(names - {value.name for value in model.graph.input}))
        return model

    count = min(
        int(np.clip(_BUDGET / run_cost(network), _MIN_SAMPLES, _ROWS)), len(samples.evaluation)
    )
    found: dict[str, list[Array]] = {name: [] for name in names}
    calls = run_samples(network, open_model(network, with_outputs), samples.evaluation)
    for inputs, outputs in islice(calls, count):
        for name, parts in found.items():
            tensor = outputs[name] if name in outputs else inputs[name]
            rows = tensor.reshape(-1, tensor.shape[-1])
            parts.append(rows[_spread(len(rows), -(-_ROWS // count))])
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _spread(size: int, count: int) -> Array:
    """Returns at most `count` evenly spaced indices below `size`, the last one among them."""
    return np.linspace(size - 1, 0, min(size, count)).astype(int)


def _noises(rows: Array, layer: WeightedLayer, narrow: NarrowWeights) -> tuple[float, float]:
    """Returns the noise-to-signal ratios of the result from rounding the input, and the weights."""
    weights = layer.stored
    channels = _spread(weights.channels, _CHANNELS)
    exact = np.moveaxis(weights.array, weights.axis, 0)[channels].T.astype(np.float64)
    rounded = narrow.of_channels(channels, weights.axis).T
    with np.errstate(all="ignore"):
        blocks = rows.reshape(len(rows), len(exact) // SMALLEST_BLOCK, SMALLEST_BLOCK)
        steps = np.abs(blocks).max(axis=2, keepdims=True) / np.iinfo(np.int8).max
        errors = np.rint(blocks / np.where(steps, steps, 1)) * steps - blocks
        results = rows @ exact, errors.reshape(rows.shape) @ exact, rows @ (rounded - exact)
        signal, *noises = (np.square(result).sum(axis=1) for result in results)
        # Each row counts alike, so that one token with huge activations doesn't decide.
        counted = signal != 0
        ratios = [float((noise / signal)[counted].sum() / counted.sum()) for noise in noises]
    return (ratios[0], ratios[1]) if np.isfinite(ratios).all() else (math.inf, math.inf)
