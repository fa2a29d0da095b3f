"""Runs the model as the user gave it, for probing and for verifying text bundles.

Where changing the inputs can't reveal enough, it runs an instrumented ONNX copy of the network. The
tolerances and error measures for comparing two runs are here too.
"""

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
from glowbridge.graph.serialization import to_onnx
from glowbridge.text import graph_queries

Run = Callable[[Arrays], Arrays]  # It may raise `RunError`.

# The tight tolerance is for two runs at one length, which do the same arithmetic. The loose one is
# for runs at two lengths, which sum in different orders.
TIGHT_RTOL, LOOSE_RTOL = 1e-6, 1e-4
_PREFIX = "glowbridge.probe."  # of the names of tensors that instrumentation adds
_HUGE = 1e4  # Larger values, such as masked logits, don't set the scale of the error.


@dataclass
class ReferenceModel:
    """The original model, which takes the inputs of `network` and is loaded on its first run."""

    network: Network  # normalized, and not quantized by us
    load: Callable[[], Run]
    config: Mapping[str, object] = field(default_factory=dict)  # a PyTorch module's token ids
    folder: Path | None = None  # the folder of the model's file
    _instrumented: Run | None = None

    @cached_property
    def _run(self) -> Run:
        return self.load()

    @cached_property
    def outputs_labels(self) -> bool:
        """Whether an output is discrete.

        Labels survive most changes, so equal ones prove little.
        """
        return bool(graph_queries.label_scores(self.network))

    def run(self, inputs: Arrays) -> Arrays:
        """Runs the model. Any dynamic quantization keeps the scales of the first run.

        Otherwise one position would affect how all the others round, and look like a dependency.
        """
        is_dynamic = graph_queries.dynamic_qparams(self.network)
        return self.probe(inputs) if is_dynamic else self._run(inputs)

    def probe(self, inputs: Arrays) -> Arrays:
        """Like `run`, with the scores behind any labels as extra outputs."""
        if not (self.outputs_labels or graph_queries.dynamic_qparams(self.network)):
            return self._run(inputs)
        if self._instrumented is None:
            self._instrumented = _instrument(self.network, inputs)
        return self._instrumented(inputs)

    def try_run(self, inputs: Arrays) -> Arrays | None:
        """Makes a call that the model may refuse, such as at another length. Returns None if so."""
        # Quantization would magnify a change in the last bit, so its results can't be compared.
        if not graph_queries.quantizes_activations(self.network):
            with suppress(RunError):
                return self._run(inputs)
        return None


def relative_errors(first: Array, second: Array) -> Array:
    """The error of each element, relative to the largest ordinary magnitude in `first`."""
    first, second = (np.asarray(array, np.float64) for array in (first, second))
    sizes = np.abs(first)
    ordinary = sizes[sizes < _HUGE].max(initial=0)
    with np.errstate(all="ignore"):
        errors = np.abs(first - second) / np.maximum(sizes, ordinary)
    # A NaN counts as an infinite error, so a role that produces one never looks right.
    return np.where(first == second, 0, np.where(np.isnan(errors), np.inf, errors))


def max_error(first: Arrays, second: Arrays) -> float:
    """The largest relative error over all outputs. It is infinite if their shapes differ."""
    if any(name not in second or first[name].shape != second[name].shape for name in first):
        return np.inf
    return max(float(relative_errors(first[name], second[name]).max(initial=0)) for name in first)


def _instrument(network: Network, sample: Arrays) -> Run:
    """A copy that also outputs the scores behind labels, with the scales that `sample` gives."""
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
    """A copy in which `token` gets the embedding of `other`.

    Comparisons of ids still see `token`.
    """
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
    """The network with the scores behind its labels as outputs, and without its lifted state's."""
    model = to_onnx(network)
    lifted = {state.output for state in network.states if state.lifted_from is not None}
    names = [output.name for output in model.graph.output if output.name not in lifted]
    del model.graph.output[:]
    expose(model.graph, dict.fromkeys([*names, *graph_queries.label_scores(network)]))
    return model
