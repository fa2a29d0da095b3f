"""`StepBuilder`, which builds a step network's inputs, its state, and its counts of positions."""

from collections import deque
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.axes import UNBOUNDED
from glowbridge.graph.builder import Builder
from glowbridge.graph.cleanup import UniqueNames
from glowbridge.graph.editor import add_output, append_identity
from glowbridge.graph.lengths import Length
from glowbridge.graph.network import State, shape_of, to_ir_shape
from glowbridge.graph.streams import STEP_LENGTH
from glowbridge.graph.values import constant, integers, name_of
from glowbridge.normalize.stream.layers import Time
from glowbridge.normalize.stream.timeline import Timeline

_FAR = 1 << 29  # No block reaches an index this large, and twice it still fits in an int32.


class StepBuilder(Builder):
    """Appends the step network to the whole-signal graph, whose layers along time then go unused.

    `blocks` maps each tensor of the whole signal to the positions of it that one step has.
    """

    def __init__(self, graph: ir.Graph, timeline: Timeline, multiple: int, block: int) -> None:
        super().__init__(graph.name)
        self.graph, self.timeline, self.multiple = graph, timeline, multiple
        self.states: list[State] = []
        self.ended: ir.Value | None = None
        self.start_values: list[ir.Value] = []
        self.float_layers: dict[str, str] = {}  # as in `Stream`
        # See `replay.py`. The histories and states take these values, in the order they are made.
        self.replayed: deque[ir.Value] = deque()
        self.replay_at = 0  # The step that has this multiple replays the start, as the first does.
        self._names = UniqueNames(map(name_of, (*graph.inputs, *graph.outputs)))
        count = Length(STEP_LENGTH, 1, block // multiple).extent
        self.blocks: dict[ir.Value, ir.Value] = {}
        for index, value in enumerate(graph.inputs):
            if time := timeline.times.get(value):
                shape = [*shape_of(value)]
                shape[time.axis] = count * self.period(time)
                self.blocks[value] = ir.val(value.name, value.dtype, to_ir_shape(shape))
                graph.inputs[index] = self.blocks[value]

    def period(self, time: Time) -> int:
        """Returns the positions that a tensor has in the shortest step."""
        return int(time.rate * self.multiple)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Shape", x, start=axis, end=axis + 1)

    def indices(self, size: ir.Value) -> ir.Value:
        """Returns the int32 numbers from 0 up to `size`, which is an int64 vector of one."""
        zero, one = constant(0, np.int64), constant(1, np.int64)
        return self.int32(self.op("Range", zero, self.op("Squeeze", size, integers([0])), one))

    def in_windows(self, size: ir.Value, stride: int, offsets: Array) -> ir.Value:
        """Returns the offsets from each multiple of `stride` below `size`, as one int32 vector."""
        starts = self.with_number(
            "Mul", self.indices(self.with_number("Div", size, stride)), stride
        )
        indices = self.with_number("Add", self.op("Unsqueeze", starts, integers([1])), offsets)
        return self.op("Reshape", indices, integers([-1]))

    def int32(self, x: ir.Value) -> ir.Value:
        return self.op("Cast", x, to=ir.DataType.INT32)

    def with_number(self, operator: str, x: ir.Value, number: Any) -> ir.Value:
        assert x.dtype is not None
        return self.op(operator, x, constant(number, x.dtype.numpy()))

    def along(self, vector: ir.Value, axis: int, like: ir.Value) -> ir.Value:
        """Reshapes a vector so that it broadcasts along an axis of `like`."""
        later = len(shape_of(like)) - axis - 1
        return self.op("Unsqueeze", vector, integers(range(1, later + 1))) if later else vector

    def crop(self, x: ir.Value, axis: int, start: int, dropped: int = 0) -> ir.Value:
        """Slices from `start`, which may count from the end, and drops positions at the end."""
        if not start and not dropped:
            return x
        return self.op("Slice", x, *map(integers, ([start], [-dropped or UNBOUNDED], [axis])))

    def new_state(self, name: str, reset: Array) -> ir.Value:
        """Adds a state's input. `carry` gives it its next value."""
        value = self._new_input(name, reset)
        output = self._names.claim(f"{value.name}_next")
        self.states.append(State(name_of(value), output, reset, lifted_from=self.layer))
        return value

    def carry(self, state: ir.Value, following: ir.Value) -> None:
        output = next(each.output for each in self.states if each.input == state.name)
        add_output(self.graph, output, following)

    def for_start(self, value: ir.Value) -> ir.Value:
        """Returns a copy of the value that may be used only where `is_starting` holds."""
        self.start_values.append(append_identity(self.graph, value, f"{self.layer}/early"))
        return self.start_values[-1]

    @cached_property
    def is_starting(self) -> ir.Value:
        is_first = self.with_number("Equal", self.started, 0)
        if not self.replay_at:
            return is_first
        index = self.op("Sub", integers([self.replay_at]), self.started)
        is_due = self.with_number("GreaterOrEqual", index, 0)
        return self.op(
            "Or", is_first, self.op("And", is_due, self.op("Less", index, self._multiples))
        )

    def elapsed(self, time: Time, delay: int) -> ir.Value:
        """Returns the original's position at which this step's block starts, as an int64."""
        since_reset = self.with_number("Mul", self.started, self.period(time))
        return self.with_number("Sub", since_reset, delay)

    def start(self, time: Time, delay: int) -> ir.Value:
        """Returns the index in this step's block of the signal's first position, as an int32."""
        return self.int32(self.op("Neg", self.with_number("Min", self.elapsed(time, delay), _FAR)))

    def end(self, time: Time, delay: int) -> ir.Value:
        """Returns the index just after the signal's last position. Until a flush it is far off."""
        flushed = self.with_number("Mul", self.flushed, self.period(time))
        tail = integers([delay + self.timeline.extra(time)])
        index = self.int32(self.with_number("Max", self.op("Sub", tail, flushed), -_FAR))
        assert self.ended is not None
        has_ended = self.with_number("Greater", self.ended, 0)
        return self.op("Where", has_ended, index, constant([_FAR], np.int32))

    def _new_input(self, name: str, like: Array) -> ir.Value:
        value = ir.val(self._names.claim(name), ir.DataType.from_numpy(like.dtype), like.shape)
        self.graph.inputs.append(value)
        return value

    @cached_property
    def _multiples(self) -> ir.Value:
        whole, block = next(iter(self.blocks.items()))
        return self.with_number(
            "Div", self.size(block, self.timeline.times[whole].axis), self.multiple
        )

    @cached_property
    def started(self) -> ir.Value:
        """The multiples since the reset, before this step."""
        return self._counter("stream_position", self._multiples)

    @cached_property
    def flushed(self) -> ir.Value:
        """The multiples since the signal ended, before this step."""
        self.ended = self._new_input("stream_ended", np.zeros(1, np.int32))
        is_flush = self.op("Cast", self.ended, to=ir.DataType.INT64)
        return self._counter("stream_flushed", self.op("Mul", is_flush, self._multiples))

    def _counter(self, name: str, increase: ir.Value) -> ir.Value:
        count = self.new_state(name, np.zeros(1, np.int64))
        self.carry(count, self.op("Add", count, increase))
        return count
