"""Works out how late each tensor of a step network is.

A tensor with the delay `d` has the original's position `p - d` at position `p` of the joined steps.
Padding at the start makes a delay negative. The first positions then come in no step at all: they
depend on no input, so they are computed here, and a history holds them after a reset.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError
from glowbridge.graph.cleanup import to_model
from glowbridge.graph.editor import add_output, editable_copy, new_node
from glowbridge.graph.network import Network, shape_of
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.graph.values import dtype_of, integers, is_used, name_of
from glowbridge.normalize.stream.patterns import Pattern, Periodic
from glowbridge.normalize.stream.timeline import Timeline


@dataclass(frozen=True)
class Timing:
    """When a layer runs."""

    input_delay: int  # Its inputs are at least this late when it pads them.
    delay: int  # in windows
    overhang: int  # The outputs that the model uses read this far past the input's end.


def find_delays(
    timeline: Timeline, patterns: Mapping[ir.Node, Mapping[int, Pattern]]
) -> tuple[dict[ir.Value, int], dict[ir.Node, Timing]]:
    """Returns the least delay of each tensor, and the timing of each layer."""
    overhangs = _overhangs(timeline)
    delays, timings = dict.fromkeys(timeline.times, 0), {}
    for node, layer in timeline.layers.items():
        window, late = layer.window, max(delays[x] for x in timeline.signals(node).values())
        if overhangs[node]:  # Only the signal's end shows which positions a crop has dropped.
            late = max(late, -timeline.extra(layer.input))
        if layer.remembers:  # Its state must see every position of its input.
            late = max(late, 0)
        bounds = []
        if layer.mode != "constant":
            late = max(late, 0)
            if window.pad > 0:  # The first window waits for the position that its padding copies.
                copied = max(window.pad - layer.unweighted, 0) if layer.mode == "reflect" else 0
                bounds.append((late + copied) // window.stride)
        if layer.keeps_start or not timeline.conditions.isdisjoint(node.inputs):
            bounds.append(0)
        for pattern in patterns[node].values():
            if isinstance(pattern, Periodic) and pattern.tail:
                bounds.append(pattern.tail - timeline.extra(layer.input))
        delay = max([layer.least_delay(late), *bounds])
        timings[node] = Timing(late, delay, overhangs[node])
        delays.update(dict.fromkeys(node.outputs, delay * layer.spread + layer.skip))
    return delays, timings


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


def early_positions(
    whole: Network, timeline: Timeline, delays: Mapping[ir.Value, int]
) -> dict[ir.Value, Array]:
    """Returns the positions that come in no step, or all of a tensor in which time is folded."""
    early = [value for value, delay in delays.items() if delay < 0 and is_used(value)]
    if not early:
        return {}
    graph = editable_copy(whole)
    copies = {value.name: value for node in graph for value in node.outputs}
    graph.outputs.clear()
    for index, value in enumerate(early):
        time, shape, start = timeline.times[value], [*shape_of(value)], copies[value.name]
        if time.folded == 1:  # Keeping all of each tensor would take much memory.
            shape[time.axis] = min(-delays[value], shape[time.axis])
            bounds = map(integers, ([0], [-delays[value]], [time.axis]))
            graph.append(node := new_node("Slice", [start, *bounds], "start", shape, start.dtype))
            start = node.outputs[0]
        add_output(graph, f"early/{index}", start)
    inputs = {name_of(x): np.zeros(shape_of(x), dtype_of(x)) for x in graph.inputs}
    inputs |= {state.input: state.reset for state in whole.states}
    try:
        results = Session(ir.serde.serialize_model(to_model(graph))).run(inputs)
    except RunError as error:
        raise ModelError(
            f"--stream needs what the layers make of the model's padding, but ONNX Runtime can't "
            f"run them ({error}). Pad the input of each layer instead of the whole model's"
        ) from error
    return dict(zip(early, results.values(), strict=True))
