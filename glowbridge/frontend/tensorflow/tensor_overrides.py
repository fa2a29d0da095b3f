"""Runs a TensorFlow Lite model with given values in place of some of its inner tensors.

Verification uses this to compare a quantized model layer by layer, with each layer on the bundle's
own inputs.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.frontend.tensorflow.interpreter import Interpreter

_Order = tuple[int, ...]


class TensorOverrider:
    """A copy of the model in which `tensors` are outputs, and their consumers read new inputs.

    tf2onnx keeps a tensor's name when it moves a Transpose across it, and leaves no record. So each
    given tensor is permuted in the way that has been closest to the model's own values.
    """

    def __init__(self, model: Any, tensors: Mapping[str, int]) -> None:
        model = copy.deepcopy(model)
        graph = model.subgraphs[0]
        graph.outputs = list(dict.fromkeys([*graph.outputs, *tensors.values()]))
        self._plain = Interpreter(model)
        overrides = {}
        for name, index in tensors.items():
            overrides[index] = len(graph.tensors)
            graph.tensors.append(copy.copy(graph.tensors[index]))
            graph.tensors[-1].name = _override_name(name).encode()
        graph.inputs = [*graph.inputs, *overrides.values()]
        for operator in graph.operators:
            operator.inputs = [overrides.get(index, index) for index in operator.inputs]
        self._overridden = Interpreter(model)
        self._distances = {name: Counter[_Order]() for name in tensors}

    def run(self, inputs: Arrays, given: Arrays) -> dict[str, Array]:
        """Returns the outputs, and each tensor in `given` as its layer computed it."""
        own = self._plain.run(inputs)
        orders = {name: self._order(name, array, own[name]) for name, array in given.items()}
        overrides = {_override_name(k): _permuted(given[k], orders[k], own[k]) for k in given}
        results = self._overridden.run({**inputs, **overrides})
        for name, order in orders.items():
            moved = given[name].squeeze().transpose(order).shape
            back = results[name].reshape(moved).transpose(np.argsort(order))
            results[name] = back.reshape(given[name].shape)
        return results

    def _order(self, name: str, given: Array, own: Array) -> _Order:
        """The permutation of the axes of `given` that has matched `own` best over all runs."""
        lengths, distances = given.squeeze().shape, self._distances[name]
        orders = list(itertools.permutations(range(len(lengths))))
        valid = [x for x in orders if tuple(lengths[axis] for axis in x) == own.squeeze().shape]
        for order in valid:
            distances[order] += int(np.abs(_permuted(given, order, own) - own.astype(int)).sum())
        return min(valid, key=distances.__getitem__, default=orders[0])


def _override_name(name: str) -> str:
    return f"{name} (held)"


def _permuted(given: Array, order: _Order, like: Array) -> Array:
    return given.squeeze().transpose(order).reshape(like.shape)
