"""Rewrites a graph for `--window`, so that each step gives its result on the last positions.

In each tensor, the positions that the window's edge padding doesn't reach are the same wherever
the window lies. Those are computed once, as a stream, and kept. The edges are computed again in
each step, and so are all the layers from the first that has nothing to keep.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from glowbridge.graph.editor import add_output, redirect
from glowbridge.graph.network import shape_of
from glowbridge.graph.streams import StreamOutput
from glowbridge.graph.values import constant, dtype_of, integers, name_of
from glowbridge.normalize.stream.copies import copy_layer, divide_by_count
from glowbridge.normalize.stream.layers import Layer
from glowbridge.normalize.stream.past import Signal, editing, stored_as
from glowbridge.normalize.stream.steps import StepBuilder
from glowbridge.normalize.stream.timeline import Timeline


def kept_positions(timeline: Timeline, block: int | None = None) -> dict[ir.Value, range]:
    """Returns the positions that each tensor can keep, if steps have `block` positions."""
    kept = {x: range(time.size) for x, time in timeline.times.items() if x.is_graph_input()}
    for node, layer in timeline.layers.items():
        inputs, window = timeline.signals(node).values(), layer.window
        is_regular = not (layer.remembers or layer.along or layer.folded > 1)
        fits = block is None or (block * layer.input.rate / window.stride).denominator == 1
        is_steady = timeline.conditions.isdisjoint(node.inputs)
        if is_regular and fits and is_steady and all(x in kept for x in inputs):
            start, stop = max(kept[x].start for x in inputs), min(kept[x].stop for x in inputs)
            first = -(-(start + window.pad) // window.stride)
            last = (stop + window.pad - window.span()) // window.stride
            start, stop = (at * layer.spread - layer.skip for at in (first, last + 1))
            positions = range(max(start, 0), min(stop, timeline.times[node.outputs[0]].size))
            if len(positions) > 1:
                kept.update(dict.fromkeys(node.outputs, positions))
    return kept


class WindowRewriter:
    """`kept` is the result of `kept_positions`."""

    def __init__(self, build: StepBuilder, kept: dict[ir.Value, range]) -> None:
        self.build, self._timeline, self._kept = build, build.timeline, kept
        # The window ends where a step does, so it starts this far into one.
        self._lead = -self._timeline.length % build.multiple
        times = self._timeline.times
        self._delays = {x: int(self._lead * times[x].rate) for x in build.blocks}
        self._edge = cache(self._compute)

    def rewrite(self) -> dict[str, StreamOutput]:
        graph = self.build.graph
        outputs = [(name_of(value), value) for value in graph.outputs]
        graph.outputs.clear()
        streamed = {node for node in self._timeline.layers if node.outputs[0] in self._kept}
        for node, layer in self._timeline.layers.items():
            if node in streamed:
                self._stream(node, layer)
        wholes = {}
        for value in self._kept:
            if not streamed.issuperset(value.consumers()) or any(value is x for _, x in outputs):
                wholes[value] = self._part(value, range(self._timeline.times[value].size))
                redirect(value, wholes[value], skip=streamed)
        for name, value in outputs:
            add_output(graph, name, wholes.get(value, value))
        return {name: StreamOutput(None) for name, _ in outputs}

    def _signal(self, whole: ir.Value) -> Signal:
        time = self._timeline.times[whole]
        return Signal(self.build, self.build.blocks[whole], time, self._delays[whole])

    def _stream(self, node: ir.Node, layer: Layer) -> None:
        self.build.layer = name_of(node)
        signals = {index: self._signal(x) for index, x in self._timeline.signals(node).items()}
        delay = layer.least_delay(max(signal.delay for signal in signals.values()))
        for signal in signals.values():
            with editing(signal):
                signal.cover(layer, delay)
        outputs = copy_layer(self.build, node, layer, {at: x.value for at, x in signals.items()})
        self.build.blocks.update(zip(node.outputs, outputs, strict=True))
        self._delays.update(dict.fromkeys(node.outputs, delay * layer.spread + layer.skip))

    def _part(self, whole: ir.Value, wanted: range) -> ir.Value:
        """Returns these positions of a tensor, counted from the start of the window."""
        kept, time, parts = self._kept[whole], self._timeline.times[whole], []
        for piece in (range(kept.start), kept, range(kept.stop, time.size)):
            start, stop = max(piece.start, wanted.start), min(piece.stop, wanted.stop)
            if start < stop and piece is kept:
                parts.append(self._recall(whole, range(start, stop)))
            elif start < stop:
                node = whole.producer()
                edge = self._edge(node, piece)[whole.index() or 0]
                parts.append(
                    self.build.crop(edge, time.axis, start - piece.start, piece.stop - stop)
                )
        return self.build.concat(parts, time.axis)

    def _recall(self, whole: ir.Value, wanted: range) -> ir.Value:
        with editing(self._signal(whole)) as signal:
            arrived = int((self._timeline.length + self._lead) * signal.time.rate) - signal.delay
            signal.prepend(max(arrived - wanted.start - self.build.period(signal.time), 0))
            signal.crop(wanted.start - arrived, arrived - wanted.stop)
        return signal.value

    def _compute(self, node: ir.Node, wanted: range) -> list[ir.Value]:
        """Computes positions of the node's outputs that the edge padding reaches."""
        build, layer = self.build, self._timeline.layers[node]
        windows = layer.windows(wanted.start, wanted.stop)
        read = layer.reads(windows)
        given = {at: self._padded(x, layer, read) for at, x in self._timeline.signals(node).items()}
        build.layer = name_of(node)
        outputs = copy_layer(build, node, layer, given)
        if layer.counted:
            counted = range(-layer.counted[0], layer.input.size + layer.counted[1])
            inside = constant([position in counted for position in read])
            outputs = [divide_by_count(build, outputs[0], layer, inside)]
        start, stop = (at * layer.spread - layer.skip for at in (windows.start, windows.stop))
        return [
            build.crop(x, layer.axis, wanted.start - start, stop - wanted.stop) for x in outputs
        ]

    def _padded(self, whole: ir.Value, layer: Layer, read: range) -> ir.Value:
        """Returns positions of a layer's input, of which some may be its padding."""
        time = self._timeline.times[whole]
        before, after = max(-read.start, 0), max(read.stop - time.size, 0)
        # Padding that copies positions needs them, even if the windows read none of them.
        copied = (before + 1, after + 1) if layer.mode == "reflect" else (1, 1)
        start = max(min(read.start, time.size - copied[1]), 0)
        stop = min(max(read.stop, copied[0]), time.size)
        x = self._part(whole, range(start, stop))
        if before or after:
            rank = len(shape_of(x))
            pads = np.zeros((2, rank), np.int64)
            pads[:, time.axis] = before, after
            fill = constant(stored_as(np.asarray(layer.fill), dtype_of(x))) if layer.fill else None
            x = self.build.op("Pad", x, integers(pads.ravel().tolist()), fill, mode=layer.mode)
        return self.build.crop(x, time.axis, read.start - start + before, stop + after - read.stop)
