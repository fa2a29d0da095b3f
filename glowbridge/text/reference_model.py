"""The model as the user gave it, to be run on tokens."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.graph.protos import NodeEmitter, expose
from glowbridge.graph.serializing import to_onnx
from glowbridge.text import graph_queries

Run = Callable[[Arrays], Arrays]  # which may raise `RunError`

# Two runs at one length do the same arithmetic. At two lengths, sums come in another order.
TIGHT_RTOL, LOOSE_RTOL = 1e-6, 1e-4
_PREFIX = "glowbridge.probe."  # of the names of tensors that instrumentation adds
_HUGE = 1e4  # such as a logit that a model has masked


@dataclass
class ReferenceModel:
    """It takes the inputs of `network`, and is loaded when it is first run."""

    network: Network  # normalized, and not quantized by us
    load: Callable[[], Run]
    config: Mapping[str, object] = field(default_factory=dict)  # a module's own
    folder: Path | None = None  # of its file
    _instrumented: Run | None = None

    @cached_property
    def _run(self) -> Run:
        return self.load()

    @cached_property
    def outputs_labels(self) -> bool:
        """A label stays the same under most changes, so equal labels prove little."""
        return bool(graph_queries.label_scores(self.network))

    def run(self, inputs: Arrays) -> Arrays:
        """Runs the model. Any dynamic quantization keeps the scales of the first run.

        Otherwise one position would affect how all the others round, and look like a dependency.
        """
        is_dynamic = graph_queries.dynamic_qparams(self.network)
        return self.probe(inputs) if is_dynamic else self._run(inputs)

    def probe(self, inputs: Arrays) -> Arrays:
        """As `run`, with the scores behind any labels as further outputs."""
        if not (self.outputs_labels or graph_queries.dynamic_qparams(self.network)):
            return self._run(inputs)
        if self._instrumented is None:
            self._instrumented = _instrument(self.network, inputs)
        return self._instrumented(inputs)

    def try_run(self, inputs: Arrays) -> Arrays | None:
        """For a call that it need not take: at another length, or with an input left out."""
        # Quantization would magnify a change in the last bit, so its results can't be compared.
        if not graph_queries.quantizes_activations(self.network):
            with suppress(RunError):
                return self._run(inputs)
        return None


def relative_errors(first: Array, second: Array) -> Array:
    """For each element, the distance as a share of the arrays' ordinary size."""
    first, second = (np.asarray(array, np.float64) for array in (first, second))
    sizes = np.abs(first)
    ordinary = sizes[sizes < _HUGE].max(initial=0)
    with np.errstate(all="ignore"):
        errors = np.abs(first - second) / np.maximum(sizes, ordinary)
    # A NaN equals nothing, so a filling that yields one never looks right.
    return np.where(first == second, 0, np.where(np.isnan(errors), np.inf, errors))


def max_error(first: Arrays, second: Arrays) -> float:
    """Over all the outputs; infinite where their shapes differ."""
    if any(name not in second or first[name].shape != second[name].shape for name in first):
        return np.inf
    return max(float(relative_errors(first[name], second[name]).max(initial=0)) for name in first)


def _instrument(network: Network, sample: Arrays) -> Run:
    """It also gives the scores behind its labels, and quantizes at the ranges of `sample`."""
    model = _with_scores(network)
    graph, output_count = model.graph, len(model.graph.output)
    if names := graph_queries.dynamic_qparams(network):
        expose(graph, names)
        measured = Session(model).run(sample)
        del graph.output[output_count:]
        graph.initializer.extend(onnx.numpy_helper.from_array(measured[k], k) for k in names)
        for node in graph.node:
            node.output[:] = [_PREFIX + name if name in names else name for name in node.output]
    return Session(model).run


def with_other_embedding(network: Network, tokens: str, token: int, other: int) -> Run:
    """`token` gets the embedding of `other`. A layer that compares ids still sees `token`."""
    index_types = {
        node.outputs[0].name: indices.dtype.numpy()
        for node, _ in graph_queries.embedding_lookups(network, tokens)
        if (indices := node.inputs[1]) is not None and indices.dtype is not None
    }
    model = _with_scores(network)
    emit = NodeEmitter(_PREFIX)
    for node in emit.visit(model.graph):
        if (dtype := index_types.get(node.output[0])) is not None:
            is_token = emit("Equal", node.input[1], emit.constant(token, dtype))
            node.input[1] = emit("Where", is_token, emit.constant(other, dtype), node.input[1])
    return Session(model).run


def _with_scores(network: Network) -> onnx.ModelProto:
    """It has the original's outputs, which lifted state is not, and the scores behind them."""
    model = to_onnx(network)
    lifted = {state.output for state in network.states if state.lifted_from is not None}
    names = [output.name for output in model.graph.output if output.name not in lifted]
    del model.graph.output[:]
    expose(model.graph, dict.fromkeys([*names, *graph_queries.label_scores(network)]))
    return model
