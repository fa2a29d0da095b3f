"""Finds an input's successors: the outputs that the graph proves to be its next value.

Every element of a candidate input gets a number, which follows it through the operators that only
move data. A recurrent layer, a shift or a scatter negates the numbers of the state that it updates.
An output is an input's successor if it holds exactly that input's numbers, negated and in order. So
a state whose halves are swapped, or that is only partly updated, never passes.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of, is_open, shape_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence, state_parts
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import input_shape, name_of, operand, required, slice_ranges

# The data movement that state is traced through. It leaves out the operators that pad or repeat
# elements, and the rarer gathers and shuffles.
MOVES = RESHAPES | {"Transpose", "Slice", "Gather", "Split", "Concat"}
_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")
# At most this many elements are numbered. Larger states are paired only by names and flags.
_MAX_ELEMENTS = 1 << 27


def find_successors(graph: ir.Graph, candidates: Sequence[ir.Value]) -> dict[str, list[str]]:
    """Maps each candidate's name to the names of its successors among the outputs."""
    trace = _Trace(graph, candidates)
    for node in graph:
        trace.visit(node)
    return {
        name_of(value): [
            name_of(output)
            for output in graph.outputs
            if output in trace.numbers and _succeeds(trace.numbers[output], trace.numbers[value])
        ]
        for value in candidates
        if value in trace.numbers
    }


def _succeeds(later: Array, earlier: Array) -> bool:
    return bool(
        later.size and later.flat[0] == -earlier.flat[0] and np.array_equal(later, -earlier)
    )


class _Trace:
    """Propagates the element numbers through the graph, one node at a time."""

    def __init__(self, graph: ir.Graph, candidates: Sequence[ir.Value]) -> None:
        self.numbers: dict[ir.Value, Array] = {}
        # Each value has a bit mask of the graph inputs that it depends on.
        self._sources = {value: 1 << bit for bit, value in enumerate(graph.inputs)}
        self._room = _MAX_ELEMENTS
        first = 1
        for value in candidates:
            if (size := math.prod(shape_of(value))) and self._reserve([value]):
                numbers = np.arange(first, first + size, dtype=np.int32)
                self.numbers[value] = numbers.reshape(shape_of(value))
                first += size

    def visit(self, node: ir.Node) -> None:
        self._sources.update(dict.fromkeys(node.outputs, self._sources_of(node.inputs)))
        if not any(value in self.numbers for value in node.inputs):
            return
        if node.op_type in RECURRENT_OPERATORS:
            self._visit_recurrent(node)
        elif (state := self._updated_by(node)) is not None:
            self.numbers[node.outputs[0]] = -abs(self.numbers[state])
        elif node.op_type in MOVES:
            self._move(node)

    def _reserve(self, values: Sequence[ir.Value]) -> bool:
        """Takes the values' elements out of the budget, and returns whether they fit."""
        size = sum(math.prod(shape_of(value)) for value in values)
        if size > self._room or any(map(is_open, values)):
            return False
        self._room -= size
        return True

    def _sources_of(self, values: Sequence[ir.Value | None]) -> int:
        return reduce(or_, (self._sources.get(value, 0) for value in filter(None, values)), 0)

    def _move(self, node: ir.Node) -> None:
        count = len(node.inputs) if node.op_type == "Concat" else 1
        data, settings = [required(value) for value in node.inputs[:count]], node.inputs[count:]
        if any(value is not None and value.const_value is None for value in settings):
            return
        if self._reserve(node.outputs):
            operands = [
                self.numbers[v] if v in self.numbers else np.zeros(shape_of(v), np.int32)
                for v in data
            ]
            moved = evaluate(node, [*operands, *map(constant_of, settings)])
            self.numbers.update(zip(node.outputs, moved or [], strict=False))

    def _visit_recurrent(self, node: ir.Node) -> None:
        layer = Recurrence.of(node)
        for start_index, end_index in state_parts(node).values():
            start = operand(node, start_index)
            if start in self.numbers and end_index < len(node.outputs):
                self.numbers[node.outputs[end_index]] = -abs(self.numbers[start])
        # Some models take the state from the last time step of the output sequence.
        steps = node.outputs[0]
        if not layer.has_reverse and layer.initial_h in self.numbers and self._reserve([steps]):
            self.numbers[steps] = np.zeros(shape_of(steps), np.int32)
            by_step = np.moveaxis(self.numbers[steps], int(layer.batch_first), 0)
            by_step[-1:] = -abs(self.numbers[layer.initial_h])

    def _updated_by(self, node: ir.Node) -> ir.Value | None:
        """Returns the numbered value that the node shifts or scatters new data into, if any."""
        if node.op_type in _SCATTERS:
            found = required(node.inputs[0]), node.inputs[1:]
        elif not (shift := _drop_after_joining(node) or _join_after_dropping(node)):
            return None
        else:
            found = shift
        state, new_data = found
        if state not in self.numbers or shape_of(state) != shape_of(node.outputs[0]):
            return None
        has_new_data = self._sources_of(new_data) & ~self._sources[state]
        # Negative numbers mean that an earlier node has updated the state already.
        return state if has_new_data or (self.numbers[state] < 0).all() else None


# An update is a state, and the data that enters it.
_Update = tuple[ir.Value, Sequence[ir.Value | None]]


def _drop_after_joining(node: ir.Node) -> _Update | None:
    """Matches `concat(state, new)[-n:]`, or `concat(new, state)[:n]` if that keeps some state."""
    join = required(node.inputs[0]).producer() if node.op_type == "Slice" else None
    if join is None or join.op_type != "Concat":
        return None
    kept, whole = _kept(node, join)
    if kept and kept.stop == whole:
        return required(join.inputs[0]), join.inputs[1:]
    if kept and kept.start == 0 and 2 * len(kept) > whole:
        return required(join.inputs[-1]), join.inputs[:-1]
    return None


def _join_after_dropping(node: ir.Node) -> _Update | None:
    """Matches `concat(state[k:], new)` or `concat(new, state[:-k])`."""
    if node.op_type != "Concat":
        return None
    for end, new_data in ((0, node.inputs[1:]), (-1, node.inputs[:-1])):
        cut = required(node.inputs[end]).producer()
        if cut is not None and cut.op_type == "Slice":
            kept, whole = _kept(cut, node)
            if kept and (kept.stop == whole if end == 0 else kept.start == 0):
                return required(cut.inputs[0]), new_data
    return None


def _kept(cut: ir.Node, join: ir.Node) -> tuple[range, int]:
    """Returns the contiguous part of a Concat's axis that a Slice keeps, and the axis's size.

    The part is empty if the Slice does anything else.
    """
    shape = input_shape(cut)
    axis = join.attributes.get_int("axis", 0) % len(shape)
    ranges = {at: range(shape[at])[taken] for at, taken in (slice_ranges(cut) or {}).items()}
    kept = ranges.pop(axis, range(0))
    others_are_whole = all(taken == range(shape[at]) for at, taken in ranges.items())
    is_part = others_are_whole and kept.step == 1 and len(kept) < shape[axis]
    return kept if is_part else range(0), shape[axis]
