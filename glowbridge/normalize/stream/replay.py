"""Runs the signal's start again, once all the positions that its padding copies have come.

A layer that pads by reflecting may need a later position for its first window than for its second.
Waiting for it would delay the whole stream. Instead the layer runs on time, and its first results
may be wrong. In the step that brings that position, an If runs the network on the signal's start as
one block, and every history and state takes its value from there. No output has used them by then.
"""

from collections import deque
from functools import cached_property

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.builder import Builder
from glowbridge.graph.network import shape_of
from glowbridge.graph.streams import History
from glowbridge.graph.values import constant, dtype_of, integers
from glowbridge.normalize.stream.steps import StepBuilder


class ReplayBuilder(StepBuilder):
    """Builds one step from a reset, on `lead` multiples before the signal and its first `count`.

    For each history and state, it adds what that held when the real step began to `step.replayed`.
    """

    def __init__(self, step: StepBuilder, lead: int, count: int) -> None:
        Builder.__init__(self, step.graph.name)
        self.graph, self.timeline, self.multiple = step.graph, step.timeline, step.multiple
        self._step, self._count, self.replayed = step, lead + count, deque()
        self.started = integers([0])
        started = self.int32(step.started)
        self._before_step = self.with_number("Add", started, lead)
        self.blocks = {}
        for whole, block in step.blocks.items():
            time = self.timeline.times[whole]
            period = self.period(time)
            x = step.history(block, History(time.axis, (count - 1) * period))
            positions = np.arange((count - 1 - lead) * period, (2 * count - 1) * period)
            at = self.op(
                "Sub", constant(positions, np.int32), self.with_number("Mul", started, period)
            )
            at = self.with_number("Max", at, 0)
            last = self.with_number("Sub", self.int32(self.size(x, time.axis)), 1)
            self.blocks[whole] = self.op("Gather", x, self.op("Min", at, last), axis=time.axis)

    def before_step(self, period: int) -> ir.Value:
        """Returns how many of the block's positions came before the real step, as an int32."""
        return self.with_number("Mul", self._before_step, period)

    def keep(self, value: ir.Value) -> None:
        self._step.replayed.append(value)

    def keep_positions(self, x: ir.Value, axis: int, size: int) -> None:
        """`x` is `size` positions and then the block. Keeps as many, from before the real step."""
        start = self.before_step((shape_of(x)[axis] - size) // self._count)
        self.keep(self.op("Gather", x, self.with_number("Add", start, range(size)), axis=axis))

    def history(self, block: ir.Value, history: History, *others: ir.Value) -> ir.Value:
        shape = [history.size if at == history.axis else n for at, n in enumerate(shape_of(block))]
        x = self.concat(
            [constant(np.full(shape, history.fill, dtype_of(block))), block], history.axis
        )
        self.keep_positions(x, history.axis, history.size)
        return x

    def new_state(self, name: str, reset: Array) -> ir.Value:
        return constant(reset)

    def carry(self, state: ir.Value, following: ir.Value) -> None:
        """Nothing follows this step."""

    @cached_property
    def flushed(self) -> ir.Value:
        before_end = self.op("Sub", self._step.flushed, self._step.started)
        self.ended = self._step.ended
        return before_end
