"""Rewrites a whole-signal graph so that its steps, joined, give the original's outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import onnx_ir as ir

from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.editor import add_output
from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.streams import StreamOutput
from glowbridge.graph.traits import ELEMENTWISE
from glowbridge.graph.values import constant, dtype_of, integers, name_of, required
from glowbridge.normalize.stream import memory
from glowbridge.normalize.stream.copies import copy_layer, divide_by_count
from glowbridge.normalize.stream.delays import Delays, Patterns, find_delays
from glowbridge.normalize.stream.early import EarlyPositions
from glowbridge.normalize.stream.layers import Layer
from glowbridge.normalize.stream.past import Signal, editing
from glowbridge.normalize.stream.patterns import Pattern, Periodic, Ramp, pattern_of
from glowbridge.normalize.stream.replay import ReplayBuilder
from glowbridge.normalize.stream.steps import StepBuilder
from glowbridge.normalize.stream.timeline import Timeline, blocker_of, move_padding_to_windows


class SignalRewriter:
    """Builds a step with these delays."""

    def __init__(self, build: StepBuilder, patterns: Patterns, delays: Delays) -> None:
        self.build, self._timeline, self._patterns = build, build.timeline, patterns
        self._delays, self._timings = delays, delays.layers
        self._early = EarlyPositions(build, {} if delays.replay_at else delays.tensors, patterns)

    @classmethod
    def of(cls, build: StepBuilder) -> Self:
        move_padding_to_windows(build.timeline)
        patterns = _find_patterns(build.timeline, build.multiple)
        return cls(build, patterns, find_delays(build.timeline, patterns, build.multiple))

    def rewrite(self) -> dict[str, StreamOutput]:
        build, times, wholes = self.build, self._timeline.times, [*self.build.graph.outputs]
        build.graph.outputs.clear()
        if self._delays.replay_at:
            self._replay()
        signals, outputs = self._step(), {}
        assert not build.replayed
        for whole in wholes:
            name, signal = name_of(whole), signals.get(whole)
            add_output(build.graph, name, signal.value if signal else whole)
            outputs[name] = StreamOutput(None)
            if signal:
                tail = signal.delay + self._timeline.extra(times[whole])
                outputs[name] = StreamOutput(times[whole].axis, signal.delay, tail)
        return outputs

    def _replay(self) -> None:
        """The replay begins so long before the signal that no delay is negative."""
        build, delays, times = self.build, self._delays, self._timeline.times
        lead = max(-(delay // build.period(times[x])) for x, delay in delays.tensors.items())
        build.replay_at = delays.replay_at
        replay = ReplayBuilder(build, lead, delays.replay_at + 1)
        later = delays.later(self._timeline, lead * build.multiple)
        SignalRewriter(replay, self._patterns, later)._step()

    def _step(self) -> dict[ir.Value, Signal]:
        """Adds the layers, and returns the outputs that have time."""
        build = self.build
        for node, layer in self._timeline.layers.items():
            build.layer = name_of(node)
            try:
                build.blocks.update(zip(node.outputs, self._layer(node, layer), strict=False))
            except Refusal as refusal:
                raise BlockedError([blocker_of(node, refusal)]) from refusal
        return {x: self._output(x, delay) for x, delay in self._delays.outputs.items()}

    def _signal(self, whole: ir.Value) -> Signal:
        time, block = self._timeline.times[whole], self.build.blocks[whole]
        return Signal(
            self.build, block, time, self._delays.tensors[whole], self._early.starts.get(whole)
        )

    def _layer(self, node: ir.Node, layer: Layer) -> list[ir.Value]:
        signals = {at: self._read(node, layer, x) for at, x in self._timeline.signals(node).items()}
        first = next(iter(signals.values()))
        if layer.remembers:
            rewrite = memory.running_sum if node.op_type == "CumSum" else memory.recurrent
            return [rewrite(node, first, self._early.states(node))]
        given = {index: signal.value for index, signal in signals.items()}
        for index, pattern in self._patterns[node].items():
            given[index] = _continued(node, pattern, layer.along[index], first)
        layer = replace(layer, window=first.window or layer.window)
        outputs = copy_layer(self.build, node, layer, given)
        if layer.counted is None:
            return outputs
        inside = _counted(first, layer.counted, has_end=self._timings[node].overhang > 0)
        return [divide_by_count(self.build, outputs[0], layer, inside)]

    def _read(self, node: ir.Node, layer: Layer, whole: ir.Value) -> Signal:
        """Returns the positions of an input that the layer's windows read in one step."""
        signal, timing = self._signal(whole), self._timings[node]
        if layer.mode == "constant" and (layer.window.pad > 0 or timing.overhang):
            signal.fill = layer.fill
        with editing(signal):
            if layer.mode != "constant":
                signal.delay_to(timing.input_delay)
                signal.cover_by_copying(layer, timing.delay, timing.overhang)
            else:
                if timing.overhang:
                    signal.delay_to(timing.input_delay)
                signal.mask(start=layer.window.pad > 0, end=timing.overhang > 0)
                signal.cover(layer, timing.delay)
        return signal

    def _output(self, whole: ir.Value, delay: int) -> Signal:
        name, time = name_of(whole), self._timeline.times[whole]
        if time.folded > 1:
            cause = f"it can't stream, since its axis {time.axis} holds time together with another"
            raise BlockedError([Blocker(f"output {name!r}", cause, "Give time an axis of its own")])
        self.build.layer, signal = name, self._signal(whole)
        signal.fill = 0
        with editing(signal):
            signal.delay_to(delay)
            if dtype_of(whole).kind == "f":  # What comes before the result should be silent.
                signal.mask(start=True, end=False)
        return signal


def _find_patterns(timeline: Timeline, multiple: int) -> dict[ir.Node, Mapping[int, Pattern]]:
    patterns: dict[ir.Node, Mapping[int, Pattern]] = {}
    blockers = []
    for node, layer in timeline.layers.items():
        period = int(layer.input.rate * multiple)
        try:
            patterns[node] = {
                index: pattern_of(required(node.inputs[index]), axis, layer.input, period)
                for index, axis in layer.along.items()
            }
        except Refusal as refusal:
            blockers.append(blocker_of(node, refusal))
    if blockers:
        raise BlockedError(blockers)
    return patterns


def _counted(signal: Signal, padding: tuple[int, int], *, has_end: bool) -> ir.Value:
    """Returns which positions are in the signal, or in this much of its padding."""
    build, time = signal.build, signal.time
    indices = build.indices(build.size(signal.value, time.axis))
    inside = build.op("GreaterOrEqual", indices, build.start(time, signal.delay - padding[0]))
    if not has_end:
        return inside
    return build.op(
        "And", inside, build.op("Less", indices, build.end(time, signal.delay + padding[1]))
    )


def _continued(node: ir.Node, pattern: Pattern, axis: int, signal: Signal) -> ir.Value:
    """Returns the positions of a pattern that go with the signal's."""
    build, time, delay = signal.build, signal.time, signal.delay
    size = build.size(signal.value, time.axis)
    if isinstance(pattern, Ramp):
        first, slope = (constant(x, np.int64) for x in (pattern.first, pattern.slope))
        indices = build.op("Cast", build.indices(size), to=ir.DataType.INT64)
        positions = build.with_number(
            "Max", build.op("Add", indices, build.elapsed(time, delay)), 0
        )
        ramp = build.op("Add", first, build.op("Mul", slope, build.along(positions, axis, first)))
        return build.op("Cast", ramp, to=ir.DataType.from_numpy(pattern.first.dtype))
    if isinstance(pattern, Periodic):
        rows = _table_rows(pattern, signal, build.indices(size))
        return build.op("Gather", constant(pattern.table), rows, axis=axis)
    value = build.op("Expand", pattern.source, integers(pattern.shape))
    if node.op_type in ELEMENTWISE:
        return value
    sizes = [size if at == axis else integers([1]) for at in range(len(shape_of(value)))]
    return build.op("Expand", value, build.concat(sizes, 0))


def _table_rows(pattern: Periodic, signal: Signal, indices: ir.Value) -> ir.Value:
    build, time, delay, head = signal.build, signal.time, signal.delay, pattern.head
    period = build.period(time)
    phase = build.with_number("Add", indices, -(delay + head) % period)
    rows = build.with_number("Add", build.with_number("Mod", phase, period), head)
    if head:
        position = build.with_number("Max", build.op("Sub", indices, build.start(time, delay)), 0)
        rows = build.op("Where", build.with_number("Less", position, head), position, rows)
    if pattern.tail:
        in_tail = build.op("Sub", indices, build.end(time, delay - pattern.tail))
        row = build.with_number("Min", in_tail, pattern.tail - 1)
        row = build.with_number("Add", row, head + period)
        rows = build.op("Where", build.with_number("Less", in_tail, 0), rows, row)
    return rows
