"""Runs a network on samples in ONNX Runtime, for calibration and for measuring accuracy."""

import math
from collections.abc import Callable, Iterable, Iterator

import onnx

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError, ModelError
from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.decoders import earlier_tokens, no_earlier_tokens
from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.graph.values import byte_size, name_of

Run = Callable[[Arrays], Arrays]  # It takes every input, state included.
_BYTE_COST, _NODE_COST = 8, 200_000  # The unit is one multiply-add's time.


def open_model(network: Network, export: Callable[[Network], onnx.ModelProto] = to_onnx) -> Run:
    """Returns a function that runs the network, as `export` writes it, in ONNX Runtime."""
    try:
        session = _open(network, export)
    except RunError as refusal:
        raise ModelError(
            f"--quantize runs the model in ONNX Runtime, which can't load it: {refusal}"
        ) from refusal

    def run(arrays: Arrays) -> Arrays:
        try:
            return session.run(arrays)
        except RunError as refusal:
            raise InputError(f"the model refuses one of the samples: {refusal}") from refusal

    return run


def _open(network: Network, export: Callable[[Network], onnx.ModelProto]) -> Session:
    try:
        return Session(export(network))
    except RunError:  # ONNX Runtime lacks some forms of the recurrent layers.
        return Session(export(unroll(network)))


def result_names(network: Network) -> list[str]:
    """Returns the names of the outputs that are results, or of all if each one is state."""
    names = [*dict.fromkeys(map(name_of, network.model.graph.outputs))]
    others = {state.output for state in network.states} | network.handed_on
    return [name for name in names if name not in others] or names


def run_cost(network: Network) -> int:
    """Estimates the time of one run, in multiply-adds."""
    graph = network.model.graph
    values = [*graph.initializers.values(), *(v for node in graph for v in node.outputs if v.name)]
    overhead = _BYTE_COST * sum(map(byte_size, values)) + _NODE_COST * len(graph)
    return sum(map(multiply_adds, graph)) + overhead


def run_samples(
    network: Network, run: Run, samples: Iterable[Arrays]
) -> Iterator[tuple[Arrays, Arrays]]:
    """Runs each sample, and yields the inputs and outputs of that call.

    State is carried from one sample to the next, unless the samples supply it. It is reset whenever
    a cache is full.
    """
    states = network.states
    capacity = min((state.cache.capacity for state in states if state.cache), default=math.inf)
    earlier, filled = earlier_tokens(network), 0
    outputs: Arrays = {}
    for sample in ({**no_earlier_tokens(network), **sample} for sample in samples):
        count = 1 + (sample[earlier].size if earlier else 0)
        continues = 0 < filled <= capacity - count
        filled = filled * continues + count
        carried = {s.input: outputs[s.output] if continues else s.reset for s in states}
        inputs = {**carried, **sample}
        outputs = run(inputs)
        yield inputs, outputs
