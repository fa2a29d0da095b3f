"""Repairs the shapes that a model declares for its tensors.

Only the inputs' shapes are needed. The others are often stale, so they are set aside, and compared
with the inferred shapes later.
"""

from collections.abc import Iterable

import onnx_ir as ir

from glowbridge.core.notices import RoutineNotice
from glowbridge.core.strings import format_shape, listing
from glowbridge.graph.values import name_of, written_dims
from glowbridge.normalize.context import RepairContext


def open_negative_dimensions(ctx: RepairContext) -> None:
    """Turns negative sizes, which some exporters write for an unknown one, into open dimensions."""
    graph, names = ctx.model.graph, []
    for value in (*graph.inputs, *_results(graph)):
        dims = list(value.shape or ())
        opened = [None if isinstance(dim, int) and dim < 0 else dim for dim in dims]
        if any(dim is None for dim in opened):
            value.shape = ir.Shape(opened)
            names.append(repr(value.name))
    if names:
        ctx.notices.append(
            RoutineNotice(f"the negative dimensions of {listing(names)} are taken as open.")
        )


def drop_annotations(ctx: RepairContext) -> None:
    """Sets the declared shapes aside. Which were stale shows only after shape inference."""
    graph = ctx.model.graph
    for value in _results(graph):
        if value.shape is not None and (source := value.producer()) and source.graph is graph:
            ctx.annotations[name_of(value)] = value.shape
        value.shape = None
        if not value.is_graph_output():
            value.type = None


def stale_annotations(ctx: RepairContext, specialized: ir.Graph) -> list[str]:
    """Returns a notice if the model's annotations contradict the shapes in `specialized`."""
    stale = [
        f"{value.name!r} is {_format_shape(value.shape)}, not {_format_shape(written)}"
        for node in specialized
        for value in node.outputs
        if value.shape is not None
        and (written := ctx.annotations.get(name_of(value))) is not None
        and (len(written) != len(value.shape) or _mismatches(written, value.shape))
    ]
    return (
        [RoutineNotice(f"stale shape annotations were dropped: {listing(stale)}.")] if stale else []
    )


def count_contradictions(ctx: RepairContext, specialized: ir.Graph) -> int:
    """Counts the sizes that the model declares and that differ in `specialized`."""
    return sum(
        _mismatches(ctx.annotations.get(name_of(value), ()), value.shape or ())
        for value in _results(specialized)
    )


def _format_shape(shape: ir.Shape) -> str:
    return format_shape(written_dims(shape))


def _results(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph.all_nodes() for value in node.outputs]


def _mismatches(written: Iterable[object], actual: Iterable[object]) -> int:
    pairs = zip(written, actual, strict=False)
    return sum(isinstance(dim, int) and dim != size for dim, size in pairs)
