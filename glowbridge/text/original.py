"""The model as the user gave it, to be run on tokens."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from glowbridge.core.arrays import Array
from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import Refused
from glowbridge.text.feeding import Arrays
from glowbridge.text.rewriting import for_probing
from glowbridge.text.tracing import rounds_activations, run_time_ranges, scores_behind_labels

Run = Callable[[Arrays], Arrays]  # which may raise `Refused`

# Two runs at one length do the same arithmetic. At two lengths, sums come in another order.
SAME_LENGTH, OTHER_LENGTH = 1e-6, 1e-4
_HUGE = 1e4  # such as a logit that a model has masked


@dataclass
class Original:
    """It takes the inputs of `network`, and is loaded when it is first run."""

    network: Network  # normalized, and not quantized by us
    load: Callable[[], Run]
    config: Mapping[str, object] = field(default_factory=dict)  # a module's own
    folder: Path | None = None  # of its file
    _edited: Run | None = None

    @cached_property
    def _run(self) -> Run:
        return self.load()

    @cached_property
    def gives_labels(self) -> bool:
        """A label stays the same under most changes, so equal labels prove little."""
        return bool(scores_behind_labels(self.network))

    def run(self, inputs: Arrays) -> Arrays:
        """Dynamic quantization lets any place affect how the others round, so it is held still."""
        return self.probe(inputs) if run_time_ranges(self.network) else self._run(inputs)

    def probe(self, inputs: Arrays) -> Arrays:
        """As `run`, with the scores behind any labels as further outputs."""
        if not (self.gives_labels or run_time_ranges(self.network)):
            return self._run(inputs)
        if self._edited is None:
            self._edited = for_probing(self.network, inputs)
        return self._edited(inputs)

    def run_if_able(self, inputs: Arrays) -> Arrays | None:
        """For a call that it need not take: at another length, or with an input left out."""
        if not rounds_activations(self.network):  # which would magnify a change in the last bit
            with suppress(Refused):
                return self._run(inputs)
        return None


def relative_gaps(first: Array, second: Array) -> Array:
    """For each element, the distance as a share of the arrays' ordinary size."""
    first, second = (np.asarray(array, np.float64) for array in (first, second))
    sizes = np.abs(first)
    ordinary = sizes[sizes < _HUGE].max(initial=0)
    with np.errstate(all="ignore"):
        gaps = np.abs(first - second) / np.maximum(sizes, ordinary)
    # A NaN equals nothing, so a filling that yields one never looks right.
    return np.where(first == second, 0, np.where(np.isnan(gaps), np.inf, gaps))


def largest_gap(first: Arrays, second: Arrays) -> float:
    """Over all the outputs; infinite where their shapes differ."""
    if any(name not in second or first[name].shape != second[name].shape for name in first):
        return np.inf
    return max(float(relative_gaps(first[name], second[name]).max(initial=0)) for name in first)
