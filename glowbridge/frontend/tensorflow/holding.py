"""Runs a TensorFlow Lite model with its layers reading given tensors in place of their own."""

import copy
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from glowbridge.core.arrays import Array
from glowbridge.frontend.tensorflow.interpreter import Interpreter

_Order = tuple[int, ...]


class Holder:
    """tf2onnx keeps a tensor's name when it moves a Transpose across it, and leaves no record.

    So each given tensor is read in the order of axes that has been closest to the model's own.
    """

    def __init__(self, model: Any, tensors: Mapping[str, int]) -> None:
        model = copy.deepcopy(model)
        graph = model.subgraphs[0]
        graph.outputs = list(dict.fromkeys([*graph.outputs, *tensors.values()]))
        self._plain = Interpreter(model)
        stand_ins = {}
        for name, index in tensors.items():
            stand_ins[index] = len(graph.tensors)
            graph.tensors.append(copy.copy(graph.tensors[index]))
            graph.tensors[-1].name = _stand_in(name).encode()
        graph.inputs = [*graph.inputs, *stand_ins.values()]
        for operator in graph.operators:
            operator.inputs = [stand_ins.get(index, index) for index in operator.inputs]
        self._cut = Interpreter(model)
        self._distances = {name: Counter[_Order]() for name in tensors}

    def run(self, inputs: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        own = self._plain.run(inputs)
        orders = {name: self._order(name, array, own[name]) for name, array in given.items()}
        stand_ins = {_stand_in(k): _arranged(given[k], orders[k], own[k]) for k in given}
        results = self._cut.run({**inputs, **stand_ins})
        for name, order in orders.items():
            moved = given[name].squeeze().transpose(order).shape
            back = results[name].reshape(moved).transpose(np.argsort(order))
            results[name] = back.reshape(given[name].shape)
        return results

    def _order(self, name: str, given: Array, own: Array) -> _Order:
        lengths, distances = given.squeeze().shape, self._distances[name]
        orders = list(itertools.permutations(range(len(lengths))))
        fitting = [x for x in orders if tuple(lengths[axis] for axis in x) == own.squeeze().shape]
        for order in fitting:
            distances[order] += int(np.abs(_arranged(given, order, own) - own.astype(int)).sum())
        return min(fitting, key=distances.__getitem__, default=orders[0])


def _stand_in(name: str) -> str:
    return f"{name} (held)"


def _arranged(given: Array, order: _Order, like: Array) -> Array:
    return given.squeeze().transpose(order).reshape(like.shape)
