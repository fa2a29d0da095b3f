"""Ranks layers by the noise that each one brings to the outputs when it alone is quantized.

One model serves for all: an added input switches each rounding on or off.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.editor import insert_after, new_node, replace_value
from glowbridge.graph.network import Network, static_shape
from glowbridge.graph.tidy import to_model
from glowbridge.graph.values import byte_size, constant, name_of
from glowbridge.quantize.accuracy import LayerLoss, results_of
from glowbridge.quantize.differences import Difference
from glowbridge.quantize.limits import ON_REAL_SAMPLES, decibels
from glowbridge.quantize.rounding import Rounding
from glowbridge.quantize.running import Arrays, open_model, stream

_SWITCHES = "glowbridge.switches"
_MOST_TRIED_ALONE = 80
_GROUPS, _GROUPS_KEPT = 16, 4
_BUDGET, _BYTE_COST, _NODE_COST = 4e10, 8, 200_000  # in the time of a multiply-add
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 32

_Group = Sequence[ir.Node]


def rank_layers(
    network: Network,
    graph: ir.Graph,
    roundings: Mapping[ir.Node, Sequence[Rounding]],
    samples: Sequence[Arrays],
) -> list[LayerLoss]:
    """`graph` is a quantized copy of `network`, and is used up."""
    layers = list(roundings)
    count = _BUDGET / _cost(network) / min(len(layers), _MOST_TRIED_ALONE)
    samples = samples[: int(np.clip(count, _FEWEST_SAMPLES, _MOST_SAMPLES))]
    trials = _Trials(network, graph, roundings, samples)
    while len(layers) > _MOST_TRIED_ALONE:  # Trying each would take quadratic time.
        size = -(-len(layers) // _GROUPS)
        groups = [layers[start : start + size] for start in range(0, len(layers), size)]
        layers = [
            layer for _, group in trials.worst_first(groups)[:_GROUPS_KEPT] for layer in group
        ]
    return [
        LayerLoss(layer=name_of(layer), operator=layer.op_type, snr_db=decibels(share))
        for share, (layer,) in trials.worst_first([[layer] for layer in layers])
        if share
    ]


def _loss(difference: Difference) -> float:
    """The noise in a channel that becomes zero is as large as its signal."""
    return max(difference.share, float(difference.zeroed >= ON_REAL_SAMPLES.zeroed))


def _cost(network: Network) -> int:
    graph = network.model.graph
    values = [*graph.initializers.values(), *(v for node in graph for v in node.outputs if v.name)]
    overhead = _BYTE_COST * sum(map(byte_size, values)) + _NODE_COST * len(graph)
    return sum(map(multiply_adds, graph)) + overhead


class _Trials:
    def __init__(
        self,
        network: Network,
        graph: ir.Graph,
        roundings: Mapping[ir.Node, Sequence[Rounding]],
        samples: Sequence[Arrays],
    ) -> None:
        self._network, self._roundings, self._samples = network, roundings, samples
        distinct = dict.fromkeys(rounding for each in roundings.values() for rounding in each)
        self._places = {rounding: place for place, rounding in enumerate(distinct)}
        _add_switches(graph, self._places)
        self._session = open_model(replace(network, model=to_model(graph)))

    def worst_first(self, groups: Sequence[_Group]) -> list[tuple[float, _Group]]:
        """Each group after its noise, as a share of the outputs' power."""
        names = results_of(self._network)
        differences = [{name: Difference() for name in names} for _ in groups]
        for inputs, expected in stream(self._network, self._run, self._samples):
            for group, of_group in zip(groups, differences, strict=True):
                actual = self._run(inputs, group)
                for name, difference in of_group.items():
                    difference.add(actual[name], expected[name])
        shares = [max(map(_loss, of_group.values())) for of_group in differences]
        return sorted(zip(shares, groups, strict=True), key=lambda pair: -pair[0])

    def _run(self, inputs: Arrays, quantized: _Group = ()) -> Arrays:
        switches: Array = np.zeros(len(self._places), bool)
        switches[[self._places[r] for layer in quantized for r in self._roundings[layer]]] = True
        return self._session({**inputs, _SWITCHES: switches})


def _add_switches(graph: ir.Graph, places: Mapping[Rounding, int]) -> None:
    flag = ir.DataType.BOOL
    switches = ir.val(_SWITCHES, flag, [len(places)])
    graph.inputs.append(switches)
    for rounding, place in places.items():
        rounded, name = rounding.rounded, f"{_SWITCHES}.{place}"
        switch = new_node("Gather", [switches, constant(place, np.int64)], name, (), flag)
        operands = [switch.outputs[0], rounded, rounding.exact]
        choice = new_node("Where", operands, f"{name}/choice", static_shape(rounded))
        insert_after(rounded, [switch, choice])
        replace_value(rounded, choice.outputs[0], skip=[choice])
