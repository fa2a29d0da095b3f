"""The model as the user gave it, to be run on tokens."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from glowbridge.core.arrays import Array
from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.text.feeder import Arrays
from glowbridge.text.graph_queries import (
    dynamic_quantization_parameters,
    label_scores,
    quantizes_activations,
)
from glowbridge.text.instrumentation import instrumented

Run = Callable[[Arrays], Arrays]  # which may raise `RunError`

# Two runs at one length do the same arithmetic. At two lengths, sums come in another order.
TIGHT_TOLERANCE, LOOSE_TOLERANCE = 1e-6, 1e-4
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
        return bool(label_scores(self.network))

    def run(self, inputs: Arrays) -> Arrays:
        """Dynamic quantization lets any place affect how the others round, so it is held still."""
        return (
            self.probe(inputs)
            if dynamic_quantization_parameters(self.network)
            else self._run(inputs)
        )

    def probe(self, inputs: Arrays) -> Arrays:
        """As `run`, with the scores behind any labels as further outputs."""
        if not (self.outputs_labels or dynamic_quantization_parameters(self.network)):
            return self._run(inputs)
        if self._instrumented is None:
            self._instrumented = instrumented(self.network, inputs)
        return self._instrumented(inputs)

    def try_run(self, inputs: Arrays) -> Arrays | None:
        """For a call that it need not take: at another length, or with an input left out."""
        if not quantizes_activations(self.network):  # which would magnify a change in the last bit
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
