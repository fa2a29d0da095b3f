"""Flattens Loop, Scan, and an If whose condition is only known at run time.

Each stays one node. Its subgraphs are flattened once, with shapes that every iteration and branch
must keep. A Loop that has no such shapes, since it builds a sequence or slices by its counter, is
unrolled.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import onnx_ir as ir

from glowbridge.core.strings import format_shape
from glowbridge.graph.builder import Builder
from glowbridge.graph.cleanup import remove_dead_nodes
from glowbridge.graph.consistency import check_consistency
from glowbridge.graph.editor import add_output, append_identity, detach
from glowbridge.graph.lengths import Extent, OpenSizeError, lengths_in, maximum, size_at
from glowbridge.graph.network import shape_of, sizes_of, static_shape, to_ir_shape
from glowbridge.graph.schemas import BASE_OPSET, BLOCKER, Refusal, shape_mismatch
from glowbridge.graph.subgraphs import lift_captures, value_like
from glowbridge.graph.symbolic.conditions import require_zero
from glowbridge.graph.symbolic.elements import whole_number
from glowbridge.graph.values import constant, integers, integers_of, name_of
from glowbridge.normalize.sequences import AnyValue, AnyValues
from glowbridge.normalize.trip_count import MAX_COUNTED_TRIPS, count_trips

MAX_DEPTH = 8
MAX_TRIPS = 1 << 24  # A trip is one iteration of a loop.
MAX_UNROLLED_NODES = 20_000  # This counts all loops together.

# Flattens a subgraph of the model, on the given inputs, into the builder's graph.
Walk = Callable[[ir.Graph, AnyValues], list[AnyValue | None]]


class ControlFlowBuilder:
    """Builds the control flow nodes of one model, within the limits on nesting and unrolling."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._depth = self._unrolled = 0

    def build(self, node: ir.Node, operands: AnyValues, walk: Walk) -> AnyValues:
        """Returns the values that replace the outputs of `node`, which has no inputs yet."""
        if self._depth == MAX_DEPTH:
            raise Refusal(f"loops and branches nest deeper than the limit of {MAX_DEPTH}")
        self._depth += 1
        try:
            build = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}[node.op_type]
            return build(node, operands, walk)
        finally:
            self._depth -= 1
            self._builder.layer = name_of(node)

    def _branch(self, node: ir.Node, operands: AnyValues, walk: Walk) -> list[ir.Value]:
        (condition,) = _tensors(operands[:1])
        _check_condition(condition)
        graphs = {}
        try:
            for name in ("then_branch", "else_branch"):
                with self._subgraph(node, name, []) as graphs[name]:
                    _finish(graphs[name], walk(node.attributes[name].as_graph(), []))
            then, otherwise = (graph.outputs for graph in graphs.values())
            _check_same_types(then, otherwise, "from one branch to the other")
        except Refusal as refusal:
            _discard(*graphs.values())
            if lengths := lengths_in([taken := whole_number(condition) or 0]):
                longest = size_at(taken, {length.name: length.high for length in lengths})
                require_zero(
                    taken - longest, f"it branches on a run-time length, and {refusal.cause}"
                )
            cause = f"it branches at run time, and {refusal.cause}"
            raise Refusal(cause, f"Fix {_condition_source(condition)} with --const") from refusal
        return self._add(node, [condition], graphs, list(map(value_like, then)))

    def _scan(self, node: ir.Node, operands: AnyValues, walk: Walk) -> list[ir.Value]:
        if (node.version or 0) < 9:
            raise Refusal("it has opset 8's form", "Export the model with opset 9 or later")
        tensors, count = _tensors(operands), node.attributes.get_int("num_scan_inputs", 0)
        if not 0 < count <= len(tensors):
            raise Refusal(f"it can't scan {count} of its operands")
        state, lengths, items = tensors[:-count], set(), []
        for x, axis in zip(tensors[-count:], _axes(node, "input", count), strict=True):
            shape = list(shape_of(x))
            if not -len(shape) <= axis < len(shape):
                raise shape_mismatch([x], f"it has no axis {axis}")
            lengths.add(shape.pop(axis))
            items.append(ir.Value(name=x.name, type=x.type, shape=to_ir_shape(shape)))
        if len(lengths) > 1:
            raise shape_mismatch(tensors, "its sequences differ in length")
        with self._subgraph(node, "body", [*map(value_like, state), *items]) as body:
            _finish(body, walk(node.attributes["body"].as_graph(), body.inputs))
            _check_same_types(state, body.outputs[: len(state)], "from one trip to the next")
            rows, trips = body.outputs[len(state) :], lengths.pop()
            axes = _axes(node, "output", len(rows))
            stacks = [_stack(row, trips, axis) for row, axis in zip(rows, axes, strict=True)]
        return self._add(node, tensors, {"body": body}, [*map(value_like, state), *stacks])

    def _loop(self, node: ir.Node, operands: AnyValues, walk: Walk) -> AnyValues:
        # The trip limit and the condition are both optional, and may be left off the end.
        limit, condition, *state = [*operands, None, None][: max(len(operands), 2)]
        trips = sizes_of(limit) if isinstance(limit, ir.Value) else None
        carried = [constant(True) if condition is None else condition, *state]
        _check_condition(_tensors(carried[:1])[0])
        is_counted = limit is None or bool(trips and trips[0] > MAX_TRIPS)
        if is_counted:
            trips = self._count_trips(node, carried, walk)
        if not trips:
            uncounted = f", and no counter alone stops it within {MAX_COUNTED_TRIPS:,} trips"
            raise Refusal(
                f"its trip count is not a constant of at most {MAX_TRIPS:,}"
                + (uncounted if is_counted else ""),
                "Export the model with a bound on the loop, or fix it with --const",
            )
        if isinstance(trips[0], Extent):
            return self._keep_loop(node, _tensors([limit])[0], _tensors(carried), walk, is_counted)
        try:
            count = constant(max(trips[0], 0), np.int64)
            return self._keep_loop(node, count, _tensors(carried), walk, is_counted)
        except Refusal:
            results = self._unroll_loop(node, trips[0], carried, walk)
            if results is None:
                raise
            return results

    def _count_trips(self, node: ir.Node, carried: AnyValues, walk: Walk) -> tuple[int, ...] | None:
        """Flattens the body on trial, to see whether a counter alone decides when it stops."""
        source, initial = node.attributes["body"].as_graph(), _tensors(carried)
        with self._subgraph(
            node, "body", [*map(value_like, [_count(source, 0), *initial])]
        ) as body:
            results = _tensors(walk(source, body.inputs)[: len(initial)])
            is_whole = len(results) == len(initial)
            trips = count_trips(body.inputs[1:], results, initial) if is_whole else None
        _discard(body)
        return None if trips is None else (trips,)

    def _keep_loop(
        self, node: ir.Node, count: ir.Value, carried: list[ir.Value], walk: Walk, is_counted: bool
    ) -> list[ir.Value]:
        """Builds a Loop node, or refuses if the shapes change between iterations."""
        source, trips = node.attributes["body"].as_graph(), maximum(whole_number(count) or 0, 0)
        with self._subgraph(
            node, "body", list(map(value_like, [_count(source, 0), *carried]))
        ) as body:
            results = walk(source, body.inputs)
            if is_counted:  # The count already says when the condition turns false.
                results[0] = constant(True)
            (proceed,) = _tensors(results[:1] or [None])
            # The body can't end the loop if it passes its condition through, or returns true.
            goes_on = proceed is body.inputs[1] or integers_of(proceed) == [1]
            if proceed.shape is not None:
                results[0] = self._builder.reshape(proceed, static_shape(carried[0]))
            _finish(body, results)
            _check_same_types(carried, body.outputs[: len(carried)], "from one trip to the next")
            stacks = [_stack(row, trips, 0) for row in body.outputs[len(carried) :]]
            if stacks and not (goes_on and integers_of(carried[0]) == [1]):
                raise Refusal(
                    "it can stop early, so the length of what it stacks depends on the data",
                    "Export the model with a loop that always makes all its trips",
                )
        outputs = [*map(value_like, carried[1:]), *stacks]
        return self._add(node, [count, *carried], {"body": body}, outputs)

    def _unroll_loop(
        self, node: ir.Node, trips: int, carried: AnyValues, walk: Walk
    ) -> list[AnyValue | None] | None:
        """Unrolls the loop, or returns None if a condition or a shape isn't constant."""
        source, builder = node.attributes["body"].as_graph(), self._builder
        size, rows = 1 + sum(1 for _ in source.all_nodes()), []
        for trip in range(trips):
            proceed = integers_of(_tensors(carried[:1])[0])
            if proceed == [0]:
                break
            if proceed is None or self._unrolled + size * (trips - trip) > MAX_UNROLLED_NODES:
                return None
            self._unrolled += size
            results = walk(source, [_count(source, trip), *carried])
            values = [v for item in results for v in (item if isinstance(item, list) else [item])]
            if len(results) < len(carried) or any(v is None or v.shape is None for v in values):
                return None
            carried, row = results[: len(carried)], results[len(carried) :]
            rows.append([builder.op("Unsqueeze", value, integers([0])) for value in _tensors(row)])
        results = [*carried[1:], *(builder.concat(parts, 0) for parts in zip(*rows, strict=True))]
        return results if len(results) >= len(node.outputs) else None

    @contextmanager
    def _subgraph(self, node: ir.Node, role: str, inputs: list[ir.Value]) -> Iterator[ir.Graph]:
        """Directs the builder into a new subgraph while the context is open."""
        graph = ir.Graph(inputs, [], nodes=[], name=f"{node.name}/{role}")
        outer, self._builder.graph = self._builder.graph, graph
        try:
            yield graph
        except (Refusal, OpenSizeError):
            _discard(graph)
            raise
        finally:
            self._builder.graph = outer

    def _add(
        self,
        original: ir.Node,
        operands: list[ir.Value],
        graphs: dict[str, ir.Graph],
        outputs: list[ir.Value],
    ) -> list[ir.Value]:
        attributes: dict[str, ir.Attr | ir.Graph] = {**original.attributes, **graphs}
        node = ir.node(original.op_type, operands, attributes, outputs=outputs, version=BASE_OPSET)
        node.name = original.name
        lift_captures(node)
        try:
            if len(outputs) < len(original.outputs):
                raise Refusal("its subgraph has too few outputs")
            check_consistency(node)
        except Refusal:
            detach(node)
            raise
        self._builder.graph.append(node)
        return outputs


def _condition_source(value: ir.Value) -> str:
    """Describes the input that a condition is computed from, if there is just one."""
    while (node := value.producer()) is not None:
        variables = {x for x in node.inputs if x is not None and x.const_value is None}
        if len(variables) != 1:
            return "the inputs that decide it"
        (value,) = variables
    return f"the input {value.name!r}"


def _tensors(items: AnyValues) -> list[ir.Value]:
    if not all(isinstance(item, ir.Value) for item in items):
        raise Refusal("it passes on something other than a tensor", "Export the model without it")
    return cast(list[ir.Value], list(items))


def _check_condition(value: ir.Value) -> None:
    if value.dtype != ir.DataType.BOOL or set(static_shape(value)) - {1}:
        raise shape_mismatch([value], "its condition should be one bool")


def _check_same_types(first: Sequence[ir.Value], second: Sequence[ir.Value], when: str) -> None:
    before, after = (
        ", ".join(f"{format_shape(shape_of(v))} {str(v.dtype).lower()}" for v in values)
        for values in (first, second)
    )
    if before != after:
        raise Refusal(
            f"its results change {when}: ({before}) and ({after})",
            "Export the model so that they keep their shapes",
        )


def _finish(graph: ir.Graph, results: AnyValues) -> None:
    """Gives a subgraph its outputs, or refuses it for the first refused layer inside it."""
    for value in _tensors(results):
        add_output(graph, f"{graph.name}/result", append_identity(graph, value, graph.name))
    remove_dead_nodes(graph)
    for node in graph:
        if blocker := node.meta.get(BLOCKER):
            raise Refusal(f"inside it, {blocker.subject}: {blocker.cause}", blocker.remedy)
    if any(value.shape is None for value in graph.outputs):
        raise Refusal("it reads a tensor that can't be computed")


def _discard(*graphs: ir.Graph) -> None:
    for graph in graphs:
        for node in graph:
            detach(node)


def _count(body: ir.Graph, trip: int) -> ir.Value:
    """Makes a Loop's counter, which some exporters declare as a list of one number."""
    declared = body.inputs[0].shape if body.inputs else None
    return constant([trip] if declared and len(declared) == 1 else trip, np.int64, name="trip")


def _axes(scan: ir.Node, side: str, count: int) -> Sequence[int]:
    names = f"scan_{side}_axes", f"scan_{side}_directions"
    axes, directions = (scan.attributes.get_ints(name, [0] * count) for name in names)
    if not len(axes) == len(directions) == count:
        raise Refusal(f"it needs an axis and a direction for each of {count} {side}s")
    return axes


def _stack(row: ir.Value, trips: int, axis: int) -> ir.Value:
    """Makes the value that holds `row` from every iteration, stacked along `axis`."""
    shape = list(shape_of(row))
    if not -len(shape) - 1 <= axis <= len(shape):
        raise shape_mismatch([row], f"it can't stack them along axis {axis}")
    shape.insert(axis % (len(shape) + 1), trips)
    return ir.Value(name=row.name, type=row.type, shape=to_ir_shape(shape))
