"""Works out how late each tensor of a step network is.

A tensor with the delay `d` has the original's position `p - d` at position `p` of the joined steps.
Padding at the start makes a delay negative. The first positions then come in no step at all, and
`early.py` computes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glowbridge.normalize.stream.patterns import Pattern, Periodic
from glowbridge.normalize.stream.timeline import Timeline

Patterns = Mapping[ir.Node, Mapping[int, Pattern]]  # by the index of the input


@dataclass(frozen=True)
class Timing:
    """When a layer runs."""

    input_delay: int  # Its inputs are at least this late when it pads them.
    delay: int  # in windows
    overhang: int  # The outputs that the model uses read this far past the input's end.


@dataclass(frozen=True)
class Delays:
    tensors: Mapping[ir.Value, int]
    layers: Mapping[ir.Node, Timing]
    outputs: Mapping[ir.Value, int]  # An output may have to be later than its tensor.
    # If it isn't 0, layers run before this multiple brings all that their padding copies.
    replay_at: int

    def later(self, timeline: Timeline, positions: int) -> "Delays":
        """Returns the delays of a signal that comes after so many positions of the first input."""

        def shifted(delays: Mapping[ir.Value, int]) -> dict[ir.Value, int]:
            return {x: n + int(positions * timeline.times[x].rate) for x, n in delays.items()}

        layers = {}
        for node, timing in self.layers.items():
            layer = timeline.layers[node]
            more = int(positions * layer.input.rate)
            delay = timing.delay + more // layer.window.stride
            layers[node] = Timing(timing.input_delay + more, delay, timing.overhang)
        return Delays(shifted(self.tensors), layers, shifted(self.outputs), 0)


def find_delays(timeline: Timeline, patterns: Patterns, multiple: int) -> Delays:
    """Returns the least delays. A replay takes code and memory, so it is used only if it gains."""
    waiting, replaying = (_delays(timeline, patterns, multiple, waits) for waits in (True, False))
    gains = [delay - replaying.outputs[x] for x, delay in waiting.outputs.items()]
    return replaying if sum(gains) > 0 and min(gains) >= 0 else waiting


def _delays(timeline: Timeline, patterns: Patterns, multiple: int, waits: bool) -> Delays:
    """With `waits`, a first window runs no sooner than the multiple that has what it copies."""
    overhangs, replay_at = _overhangs(timeline), 0
    delays, timings = dict.fromkeys(timeline.times, 0), {}
    first_wrong: dict[ir.Value, int] = {}  # the first position that is wrong until the replay
    for node, layer in timeline.layers.items():
        signals = timeline.signals(node).values()
        late = max(delays[x] for x in signals)
        if overhangs[node]:  # Only the signal's end shows which positions a crop has dropped.
            late = max(late, -timeline.extra(layer.input))
        delay = layer.least_delay(late)
        for pattern in patterns[node].values():
            if isinstance(pattern, Periodic) and pattern.tail:
                delay = max(delay, pattern.tail - timeline.extra(layer.input))
        wrong = [layer.first_reader(first_wrong[x]) for x in signals if x in first_wrong]
        if layer.mode != "constant" and layer.window.pad > 0:
            period = int(layer.input.rate * multiple)
            arrival = (late + layer.farthest_copied) // period
            if arrival > 0 and delay < (waited := arrival * period // layer.window.stride):
                if waits:
                    delay = waited
                else:
                    wrong, replay_at = [0], max(replay_at, arrival)
        timings[node] = Timing(late, delay, overhangs[node])
        delays.update(dict.fromkeys(node.outputs, delay * layer.spread + layer.skip))
        if wrong:
            first_wrong.update(dict.fromkeys(node.outputs, min(wrong)))
    outputs = {}
    for x, time in timeline.times.items():
        if x.is_graph_output():
            right = (
                int(replay_at * multiple * time.rate) - first_wrong[x] if x in first_wrong else 0
            )
            outputs[x] = max(delays[x], -timeline.extra(time), right, 0)
    return Delays(delays, timings, outputs, replay_at)


def _overhangs(timeline: Timeline) -> dict[ir.Node, int]:
    """Padding at the end that is cropped again, as in a causal convolution, needs no work."""
    used = {x: time.size if x.is_graph_output() else 0 for x, time in timeline.times.items()}
    overhangs = {}
    for node, layer in reversed(timeline.layers.items()):
        count = max(used[output] for output in node.outputs)
        overhangs[node] = layer.overhang(count)
        stop = min(layer.reads(layer.windows(0, count)).stop, layer.input.size)
        used.update({x: max(used[x], stop) for x in timeline.signals(node).values()})
    return overhangs
