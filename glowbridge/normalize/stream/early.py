"""Computes the early positions: those that come in no step, since their tensor's delay is negative.

Most depend only on padding, so they are constants, which histories and states hold after a reset.
Some depend on an input without time, or on the first positions, which padding may copy. The first
step computes those, in an If.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.editor import new_node, redirect
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.schemas import BASE_OPSET
from glowbridge.graph.streams import is_history
from glowbridge.graph.values import constant, dtype_of, integers, is_used
from glowbridge.normalize.stream import memory
from glowbridge.normalize.stream.copies import copy_layer, copy_node, divide_by_count
from glowbridge.normalize.stream.layers import Layer
from glowbridge.normalize.stream.past import Signal, editing
from glowbridge.normalize.stream.patterns import Pattern, Steady
from glowbridge.normalize.stream.steps import StepBuilder


class EarlyPositions:
    """Runs the layers on the start of the signal, as far as any early position needs."""

    def __init__(
        self,
        build: StepBuilder,
        delays: Mapping[ir.Value, int],
        patterns: Mapping[ir.Node, Mapping[int, Pattern]],
    ) -> None:
        self._build, self._timeline, self._patterns = build, build.timeline, patterns
        self._content, self._run = cache(self._evaluate), cache(self._compute)
        self._delays = delays
        counts = {x: -delays.get(x, 0) if is_used(x) else 0 for x in self._timeline.times}
        for node, layer in reversed(self._timeline.layers.items()):
            if (count := max(counts[x] for x in node.outputs)) > 0:
                for x in self._timeline.signals(node).values():
                    counts[x] = max(counts[x], layer.inputs_for(count))
        # Each tensor's first positions, which may be more than its early ones.
        self.starts: dict[ir.Value, ir.Value] = {}
        for x, block in build.blocks.items():
            if counts[x] > 0:
                bounds = [0], [counts[x]], [self._timeline.times[x].axis]
                self.starts[x] = build.op("Slice", block, *map(integers, bounds))
        for node in self._timeline.layers:
            if (count := max(counts[x] for x in node.outputs)) > 0:
                self.starts.update(zip(node.outputs, self._run(node, count), strict=False))

    def states(self, node: ir.Node) -> list[ir.Value]:
        """Returns what a recurrent layer or a running sum holds after its early positions."""
        if (count := -self._delays.get(node.outputs[0], 0)) <= 0:
            return []
        y, *finals = self._run(node, count)
        return finals or [self._build.crop(y, self._timeline.layers[node].axis, -1)]

    def _compute(self, node: ir.Node, count: int) -> list[ir.Value]:
        build, layer = self._build, self._timeline.layers[node]
        build.layer = str(node.name)
        windows = layer.windows(0, count)
        read = layer.reads(windows)
        given = {at: self._padded(x, layer, read) for at, x in self._timeline.signals(node).items()}
        for at, pattern in self._patterns[node].items():
            given[at] = self._pattern_start(pattern, layer.along[at], count * layer.input.folded)
        if not layer.remembers:
            outputs = copy_layer(build, node, layer, given)
        elif node.op_type in RECURRENT_OPERATORS:
            outputs = memory.copy_recurrent(build, node, memory.operands_for(node, given[0]))
        else:
            outputs = copy_node(build, node, [given[0], node.inputs[1]], exclusive=None)
        if layer.counted:
            inside = constant([position >= -layer.counted[0] for position in read])
            outputs = [divide_by_count(build, outputs[0], layer, inside)]
        if skipped := layer.skip - windows.start * layer.spread:
            outputs = [build.crop(x, layer.axis, skipped) for x in outputs]
        return [x if (known := self._content(x)) is None else constant(known) for x in outputs]

    def _padded(self, whole: ir.Value, layer: Layer, read: range) -> ir.Value:
        """Returns positions of a layer's input, of which the first may be its padding."""
        time, start = self._timeline.times[whole], self.starts.get(whole)
        if start is None:  # Only padding is read.
            shape = [time.folded if at == time.axis else n for at, n in enumerate(shape_of(whole))]
            start = constant(np.zeros(shape, dtype_of(whole)))
        fill = layer.fill if layer.mode == "constant" else None
        with editing(Signal(self._build, start, time, 0, fill=fill)) as signal:
            positions = np.abs(read) if layer.mode == "reflect" else np.asarray(read)
            signal.value = signal.take(signal.value, positions)
        return signal.value

    def _pattern_start(self, pattern: Pattern, axis: int, count: int) -> ir.Value:
        if not isinstance(pattern, Steady):
            return constant(pattern.start(axis, count))
        shape = [count if at == axis else n for at, n in enumerate(pattern.shape)]
        return self._build.op("Expand", pattern.source, integers(shape))

    def _evaluate(self, value: ir.Value) -> Array | None:
        """Returns the contents if no input decides them. The builder folds no quantized layer."""
        node = value.producer()
        if node is None or value in self._timeline.conditions:
            return constant_of(value)
        operands = [self._content(x) if x else None for x in node.inputs]
        if any(x and found is None for x, found in zip(node.inputs, operands, strict=True)):
            return None
        results = evaluate(node, operands)
        return None if results is None else results[value.index() or 0]


def move_to_start(build: StepBuilder) -> None:
    """Puts what only the values from `StepBuilder.for_start` need in an If."""
    graph = build.graph
    results = [x for x in build.start_values if is_used(x)]
    if not results:
        return
    moved: dict[ir.Node, None] = {}
    for node in reversed(graph):
        is_private = all(
            not x.is_graph_output() and all(reader in moved for reader in x.consumers())
            for x in node.outputs
        )
        if (is_private and not is_history(node)) or node.outputs[0] in results:
            moved[node] = None
    graph.remove(moved)
    zeros = [
        new_node("Expand", operands, "unused", shape_of(x), x.dtype)
        for x in results
        for operands in [(constant(0, dtype_of(x)), integers(shape_of(x)))]
    ]
    branches = {
        "then_branch": ir.Graph([], results, nodes=reversed(moved), name="start"),
        "else_branch": ir.Graph([], [x.outputs[0] for x in zeros], nodes=zeros, name="later_steps"),
    }
    outputs = [ir.val(None, x.dtype, x.shape) for x in results]
    for inner, outer in zip(results, outputs, strict=True):
        redirect(inner, outer)
    operands = [build.is_starting]
    graph.append(
        ir.node("If", operands, branches, outputs=outputs, name="start", version=BASE_OPSET)
    )
