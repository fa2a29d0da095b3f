"""Follows time from the streamed inputs through a whole-signal graph of fixed shapes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

import onnx_ir as ir

from glowbridge.core.errors import Blocker
from glowbridge.graph.network import describe_layer, shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.subgraphs import outer_values, subgraphs
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import name_of
from glowbridge.graph.windows import Window
from glowbridge.normalize.stream.layers import Layer, Time, cannot_stream
from glowbridge.normalize.stream.rules import layer_of


@dataclass
class Timeline:
    """Where time is in each tensor, and what each layer does along it, up to any refused layer."""

    length: int  # of the whole signal, in the first streamed input
    times: dict[ir.Value, Time]
    layers: dict[ir.Node, Layer] = field(default_factory=dict)
    blockers: list[Blocker] = field(default_factory=list)
    # The values that come from inputs which aren't streamed, such as a speaker's embedding.
    conditions: set[ir.Value] = field(default_factory=set)

    def signals(self, node: ir.Node) -> dict[int, ir.Value]:
        """Returns the node's inputs that have time, by index."""
        return {index: x for index, x in enumerate(node.inputs) if x and x in self.times}

    def extra(self, time: Time) -> int:
        """Returns how many more positions a tensor has than its rate accounts for."""
        return time.size - int(self.length * time.rate)

    def receptive_field(self) -> int:
        """Returns the most input positions that one position of any layer depends on."""
        reach = dict.fromkeys(self.times, Fraction(0))
        for node, layer in self.layers.items():
            earlier = max(reach[x] for x in self.signals(node).values())
            own = earlier + (layer.window.span() - 1) / layer.input.rate
            reach.update(dict.fromkeys(node.outputs, own))
        return math.ceil(max(reach.values())) + 1

    def multiple(self, layers: Iterable[ir.Node]) -> int:
        """Returns the fewest input positions that give each of the layers whole windows."""
        rates = [self.layers[node].rate / self.layers[node].spread for node in layers]
        rates += [time.rate for value, time in self.times.items() if value.is_graph_input()]
        return math.lcm(*(rate.denominator for rate in rates))


def blocker_of(node: ir.Node, refusal: Refusal) -> Blocker:
    return Blocker(describe_layer(node), refusal.cause, refusal.remedy)


def trace_time(graph: ir.Graph, axes: Mapping[str, int]) -> Timeline:
    """Follows these axes of the inputs. What comes after a refused layer has no time."""
    streamed = {x: axes[name_of(x)] for x in graph.inputs if x.name in axes}
    sizes = {x: shape_of(x)[axis] for x, axis in streamed.items()}
    length = next(iter(sizes.values()))
    times = {x: Time(axis, sizes[x], Fraction(sizes[x], length)) for x, axis in streamed.items()}
    timeline = Timeline(length, times, conditions=set(graph.inputs) - set(streamed))
    lost: set[ir.Value] = set()
    for node in graph:
        read = {*node.inputs, *(x for inner in subgraphs(node) for x in outer_values(inner))}
        if not lost.isdisjoint(read):
            lost.update(node.outputs)
        elif any(x in times for x in read):
            try:
                _add_layer(timeline, node)
            except Refusal as refusal:
                timeline.blockers.append(blocker_of(node, refusal))
                lost.update(node.outputs)
        elif not timeline.conditions.isdisjoint(read):
            timeline.conditions.update(node.outputs)
    return timeline


def _add_layer(timeline: Timeline, node: ir.Node) -> None:
    if subgraphs(node):
        raise cannot_stream("glowbridge can't follow time through a branch or a loop")
    signals = timeline.signals(node)
    layer = layer_of(node, {index: timeline.times[x] for index, x in signals.items()})
    if layer.input.folded != layer.folded and node.op_type not in RESHAPES:
        raise cannot_stream("it works along an axis that holds time together with another axis")
    size = shape_of(node.outputs[0])[layer.axis] // layer.folded
    # A convolution that just fits a model's fixed length slides on as any other does.
    if size <= 1 < layer.input.size and (node.op_type, layer.window.pad) != ("Conv", 0):
        raise cannot_stream("it makes one position of the whole signal")
    time = Time(layer.axis, size, layer.rate, layer.folded)
    timeline.layers[node] = layer
    timeline.times.update(dict.fromkeys(node.outputs, time))
    if node.op_type in RECURRENT_OPERATORS:  # Its final states have the batch where its input does.
        timeline.times.update(dict.fromkeys(node.outputs[1:], replace(time, axis=layer.input.axis)))


def move_padding_to_windows(timeline: Timeline) -> None:
    """Leaves reflected and repeated padding to the windows that read it, where that is possible.

    On its own, such padding has to wait for the positions that it copies. A window that is as wide
    as the padding waits for them anyway.
    """
    for node, padding in timeline.layers.items():
        if node.op_type != "Pad" or padding.mode == "constant":
            continue
        readers = _readers_up_to_windows(timeline, node)
        if readers is None:
            continue
        size = padding.input.size
        for reader in [node, *readers]:
            layer = timeline.layers[reader]
            layer = replace(layer, input=replace(layer.input, size=size))
            if layer.window.taps > 1:
                window = replace(layer.window, pad=padding.window.pad)
                layer = replace(layer, window=window, mode=padding.mode)
            else:
                layer = replace(layer, window=Window(), mode="constant")
                timeline.times |= {x: replace(timeline.times[x], size=size) for x in reader.outputs}
            timeline.layers[reader] = layer


def _readers_up_to_windows(timeline: Timeline, node: ir.Node) -> list[ir.Node] | None:
    """Returns the layers after `node`, if each way leads by pointwise ones to unpadded windows."""
    if any(output.is_graph_output() for output in node.outputs):
        return None
    found: list[ir.Node] = []
    for reader in (reader for output in node.outputs for reader in output.consumers()):
        layer = timeline.layers[reader]
        size = timeline.times[reader.outputs[0]].size
        if len(timeline.signals(reader)) > 1 or layer.along or layer.remembers:
            return None
        if layer.window.taps > 1 and not layer.window.pad and not layer.overhang(size):
            found.append(reader)
            continue
        is_plain = layer.is_pointwise and size == layer.input.size
        if not is_plain or (later := _readers_up_to_windows(timeline, reader)) is None:
            return None
        found += [reader, *later]
    return found
