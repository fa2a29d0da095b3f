"""Works out how late each tensor of a step network is.

A tensor with the delay `d` has the original's position `p - d` at position `p` of the joined steps.
Padding at the start makes a delay negative. The first positions then come in no step at all, and
`early.py` computes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glowbridge.normalize.stream.layers import Layer
from glowbridge.normalize.stream.patterns import Pattern, Periodic
from glowbridge.normalize.stream.timeline import Timeline


@dataclass(frozen=True)
class Timing:
    """When a layer runs."""

    input_delay: int  # Its inputs are at least this late when it pads them.
    delay: int  # in windows
    overhang: int  # The outputs that the model uses read this far past the input's end.


def find_delays(
    timeline: Timeline, patterns: Mapping[ir.Node, Mapping[int, Pattern]], multiple: int
) -> tuple[dict[ir.Value, int], dict[ir.Node, Timing]]:
    """Returns the least delay of each tensor, and the timing of each layer."""
    overhangs = _overhangs(timeline)
    delays, timings = dict.fromkeys(timeline.times, 0), {}
    for node, layer in timeline.layers.items():
        late = max(delays[x] for x in timeline.signals(node).values())
        if overhangs[node]:  # Only the signal's end shows which positions a crop has dropped.
            late = max(late, -timeline.extra(layer.input))
        bounds = _wait_for_copies(layer, late, multiple)
        for pattern in patterns[node].values():
            if isinstance(pattern, Periodic) and pattern.tail:
                bounds.append(pattern.tail - timeline.extra(layer.input))
        delay = max([layer.least_delay(late), *bounds])
        timings[node] = Timing(late, delay, overhangs[node])
        delays.update(dict.fromkeys(node.outputs, delay * layer.spread + layer.skip))
    return delays, timings


def _wait_for_copies(layer: Layer, late: int, multiple: int) -> list[int]:
    """Returns a bound on the delay, if padding copies a position that the first step may lack.

    The first window must come no sooner than that position, but may come in the same multiple.
    """
    if layer.mode == "constant" or layer.window.pad <= 0:
        return []
    period = int(layer.input.rate * multiple)
    multiples = (late + layer.farthest_copied) // period
    return [multiples * period // layer.window.stride] if multiples > 0 else []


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
