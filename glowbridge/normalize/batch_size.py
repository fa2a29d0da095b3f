"""Diagnoses a model whose inputs leave the batch size open, though one of its layers fixes it.

Such a model fails with a shape error at some later layer. Retrying with likely batch sizes finds
the real cause, and the flags that fix it.
"""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace

import onnx_ir as ir

from glowbridge.core.errors import Blocker
from glowbridge.core.strings import format_shape
from glowbridge.graph.builder import FROM_SHAPE
from glowbridge.graph.network import describe_layer, is_open, shape_of
from glowbridge.graph.schemas import BLOCKER
from glowbridge.graph.values import integers_of, name_of, operand
from glowbridge.normalize.binding import Symbol, declared_dims
from glowbridge.options import InputShape, ModelOptions

_MAX_TRIALS = 4


class BatchSizeCheck:
    """Knows the open leading dimensions of a model's inputs, and their sizes in `graph`."""

    def __init__(self, source: ir.Graph, graph: ir.Graph, options: ModelOptions) -> None:
        self._graph, self._options = graph, options
        # A run-time length has its own diagnosis.
        is_fixed = not any(
            map(is_open, (*graph.inputs, *(x for node in graph for x in node.outputs)))
        )
        bound = {name_of(value): value.shape for value in graph.inputs if is_fixed}
        self._inputs = {
            name_of(value): list(zip(declared_dims(value) or (), shape.numpy(), strict=False))
            for value in source.inputs
            if (shape := bound.get(name_of(value))) is not None
        }
        leading = (axes[0] for axes in self._inputs.values() if len(axes) > 1)
        self._sizes: dict[Symbol, int] = {d: n for d, n in leading if not isinstance(d, int)}

    def explain(
        self, blockers: list[Blocker], retry: Callable[[ModelOptions], list[Blocker]]
    ) -> list[Blocker]:
        """Returns `blockers`, with one clear cause for those that another batch size removes."""
        if len(set(self._sizes.values())) != 1:
            return blockers
        [size] = set(self._sizes.values())
        trials = {n: node for n, node in self._candidate_sizes(blockers) if n > 0 and n != size}
        for other, blocked in list(trials.items())[:_MAX_TRIALS]:
            options = self._resized(other)
            left = retry(options)
            if {blocker.subject for blocker in left} < {blocker.subject for blocker in blockers}:
                reshapes = (r for r in self._reshapes(blocked) if _fixed_leading_dim(r) == other)
                culprit = next(map(describe_layer, reshapes), blocked.meta[BLOCKER].subject)
                cause = f"it fixes the batch size at {other}, and the inputs' is {size}"
                flags = self._format_flags(options)
                remedy = f"Pass {flags}, or export the model with an open batch size"
                return [Blocker(culprit, cause, remedy), *left]
        return blockers

    def notices(self) -> list[str]:
        """Warns of a Reshape to a batch of one, which may merge the samples instead of failing."""
        sizes = set(self._sizes.values()) - {1}
        if all(_leading_dim(output) in sizes for output in self._graph.outputs):
            return []
        return [
            f"{describe_layer(node)} fixes the batch size at 1, so it runs the "
            f"{_leading_dim(node.inputs[0])} samples together. If the model is meant for one at "
            f"a time, pass {self._format_flags(self._resized(1))}."
            for node in self._graph
            if _fixed_leading_dim(node) == 1 and _leading_dim(node.inputs[0]) in sizes
        ][:1]

    def _candidate_sizes(self, blockers: list[Blocker]) -> Iterator[tuple[int, ir.Node]]:
        """Yields the batch sizes that the first mismatched layer may have been exported for."""
        blocked = (node for node in self._graph if node.meta.get(BLOCKER) in blockers)
        shaped = (n for n in blocked if all(_leading_dim(v) is not None for v in n.inputs))
        node = next(shaped, None)
        if node is None:
            return
        sizes = [*map(_fixed_leading_dim, [node, *self._reshapes(node)]), 1]
        for value in filter(None, node.inputs):
            if value.const_value is not None and value.shape is not None:
                sizes += value.shape.numpy()[:2]  # A recurrent layer's state has its batch second.
        sizes += map(_leading_dim, node.inputs)
        yield from ((size, node) for size in sizes if size is not None)

    def _reshapes(self, last: ir.Node) -> list[ir.Node]:
        """Returns the Reshapes before `last` that replace the batch size with a fixed number."""
        needed, found = {last}, []
        for node in reversed(self._graph):
            if node in needed:
                needed.update(node.predecessors())
                lead = _leading_dim(operand(node, 0))
                if node is not last and _fixed_leading_dim(node) and lead in self._sizes.values():
                    found.append(node)
        return found[::-1]

    def _resized(self, size: int) -> ModelOptions:
        """Returns the user's options, changed to this batch size."""
        shapes, dims = dict(self._options.shapes), dict(self._options.dims)
        for name, axes in self._inputs.items():
            symbols = [dim for dim, _ in axes if dim in self._sizes]
            named = [symbol for symbol in symbols if isinstance(symbol, str)]
            if symbols and (name in shapes or named != symbols):
                shapes[name] = InputShape(tuple(size if d in symbols else n for d, n in axes))
            dims.update({s: size for s in named if s in dims or name not in self._options.shapes})
        return replace(self._options, shapes=shapes, dims=dims)

    def _format_flags(self, options: ModelOptions) -> str:
        """Returns the command-line flags in which `options` differ from the user's."""
        given = self._options
        flags = [("--dim", f"{k}={n}") for k, n in options.dims.items() if n != given.dims.get(k)]
        flags += [
            ("--shape", f"{name}={format_shape(shape.dims)}")
            for name, shape in options.shapes.items()
            if shape != given.shapes.get(name)
        ]
        return " ".join(map(shlex.join, flags))


def _leading_dim(value: ir.Value | None) -> int | None:
    """Returns the first dimension, which is 0 for a scalar and None for an unknown shape."""
    return None if value is None or value.shape is None else (*shape_of(value), 0)[0]


def _fixed_leading_dim(node: ir.Node) -> int | None:
    """Returns the first dimension of a Reshape's output, if the model gives it as a literal."""
    target = operand(node, 1) if node.op_type == "Reshape" else None
    if target is None or FROM_SHAPE in target.meta:
        return None
    sizes = integers_of(target)
    return sizes[0] if sizes and sizes[0] > 0 else None
