"""Searches a graph for the first tensor in which two versions of a model differ.

Comparing tensors may need a rebuild of the bundle, so each round compares a batch that is spread
evenly over the remaining suspects. `localizer.py` supplies the comparison.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import onnx

from glowbridge.graph.protos import layer_name, walk
from glowbridge.graph.traversal import reachable

# Returns the error of each named tensor that could be compared, or 0 if it is only rounding.
Compare = Callable[[Sequence[str]], Mapping[str, float]]

_MAX_ROUNDS = 6


class BisectionStopped(Exception):
    """A comparison can't narrow the search any further. The message says why."""


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    operands: tuple[str, ...]


def layers_of(model: onnx.ModelProto) -> dict[str, Layer]:
    """Map each output, and each tensor that depends on an input, to its layer, in graph order."""
    layers, readers = {}, dict[str, list[str]]()
    for node in model.graph.node:
        operands = tuple(name for inner in walk([node]) for name in inner.input if name)
        results = [name for name in node.output if name]
        layers.update(dict.fromkeys(results, Layer(layer_name(node), node.op_type, operands)))
        for name in operands:
            readers.setdefault(name, []).extend(results)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = (value.name for value in model.graph.input if value.name not in weights)
    varying = {value.name for value in model.graph.output}
    varying |= reachable(inputs, lambda name: readers.get(name, ()))
    return {name: layer for name, layer in layers.items() if name in varying}


@dataclass
class Bisection:
    """The state of a search that starts at a wrong output and works towards the inputs."""

    layers: Mapping[str, Layer]
    tensor: str  # The earliest tensor that is known to differ.
    error: float
    _errors: dict[str, float] = field(default_factory=dict)

    def narrow(self, compare: Compare, comparable: Collection[str], at_once: int) -> None:
        """Move `tensor` back to the earliest wrong one, comparing up to `at_once` in each round."""
        untried = set(comparable)
        for _ in range(_MAX_ROUNDS):
            suspects = [name for name in self.suspects() if name in untried]
            if not suspects:
                return
            # Stride from the end, so that the layer's own operands are soon among the chosen ones.
            chosen = suspects[:: -((len(suspects) - 1) // at_once + 1)][::-1]
            untried.difference_update(chosen)
            self._errors.update(compare(chosen))
            if first := next((name for name in chosen if self._errors.get(name)), None):
                self.tensor, self.error = first, self._errors[first]

    def suspects(self) -> list[str]:
        """The ancestors of `tensor` that may be wrong as well.

        The ancestors of a correct tensor are assumed to be correct, unless the layer reads them
        directly.
        """
        if self.tensor not in self.layers:
            return []
        earlier = takewhile(self.tensor.__ne__, self.layers)
        right = {name for name in earlier if self._errors.get(name) == 0}
        found = self._ancestors([self.tensor]) - self._ancestors(right)
        found.update(self.layers[self.tensor].operands)
        return [name for name in self.layers if name in found and self._errors.get(name) != 0]

    def _ancestors(self, names: Iterable[str]) -> set[str]:
        def operands(name: str) -> Iterable[str]:
            return filter(self.layers.__contains__, self.layers[name].operands)

        return reachable((operand for name in names for operand in operands(name)), operands)
