"""Rewrites indexing by a boolean mask, so that no shape depends on the data.

`x[mask]` has as many rows as the mask has true elements. Here every row is computed instead, and
the mask is applied where the rows are assigned or summed. So `y[mask] = f(x[mask])` becomes
`where(mask, f(x), y)`. The graph must be functional, which means free of in-place operators.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_SIZE_CHECKS = (_aten._assert_scalar.default, _aten.sym_constrain_range_for_size.default)
_COPIES = (_aten.to, _aten._to_copy, _aten.clone, _aten.alias, _aten.detach)
_LIKE = (_aten.zeros_like, _aten.ones_like, _aten.full_like)
_DIVISIONS = (_aten.div, _aten.floor_divide, _aten.remainder, _aten.fmod)
# These work along the last axis of their first operand, with weights as the others.
_ALONG_LAST_AXIS = (_aten.linear, _aten.matmul, _aten.mm, _aten.layer_norm)
_ALONG_DIM = (_aten.select, _aten.slice, _aten.softmax, _aten.log_softmax)
_REDUCTIONS = (_aten.sum, _aten.mean, _aten.amax, _aten.amin, _aten.argmax)


@dataclass(frozen=True)
class _Selection:
    """Stands for a tensor whose rows are selected by a mask."""

    rows: fx.Node  # the tensor with all of its rows, selected or not
    mask: fx.Node


def uses_masks(program: torch.export.ExportedProgram) -> bool:
    return any(
        _operator(node) in (_aten.masked_select, _aten.masked_scatter, _aten.masked_scatter_)
        or _mask_index(node)
        for node in program.graph.nodes
    )


def rewrite_masks(module: fx.GraphModule, varying: Collection[fx.Node]) -> None:
    """Edits the module. Only masks in `varying` count, since constant ones have static shapes.

    The original selections stay for any reader that can't be rewritten, which is refused later.
    """
    rewriter = _Rewriter(module.graph, varying)
    for node in list(module.graph.nodes):
        with module.graph.inserting_before(node):
            rewriter.visit(node)
    # Checks of a selection's size would keep it alive. The ONNX export drops them anyway.
    for check in _SIZE_CHECKS:
        for node in module.graph.find_nodes(op="call_function", target=check):
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()


class _Rewriter:
    def __init__(self, graph: fx.Graph, varying: Collection[fx.Node]) -> None:
        self._graph, self._varying = graph, varying
        self._selections: dict[fx.Node, _Selection] = {}
        # Code often computes one mask twice, as in `x[x > 0] = f(x[x > 0])`.
        self._first: dict[fx.Node, fx.Node] = {}
        self._by_expression: dict[Hashable, fx.Node] = {}
        self._origin: fx.Node

    def visit(self, node: fx.Node) -> None:
        self._origin, operator = node, _operator(node)
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: self._first.get(x, x))
        self._first[node] = self._by_expression.setdefault((node.target, str(arguments)), node)
        args: Any = node.args
        result = None
        if (found := _mask_index(node)) and found[1] in self._varying:
            axis, mask = found
            if operator is _aten.index_put:
                result = self._assign(args[0], axis, mask, *args[2:])
            elif _is_static(args[0]):
                self._select(node, args[0], axis, mask)
        elif operator is _aten.masked_select and _shape(args[0]) == _shape(args[1]):
            if args[1] in self._varying and _is_static(args[0]):
                self._select(node, args[0], 0, args[1])
        elif operator is _aten.masked_scatter and all(map(_is_static, args)):
            result = self._masked_scatter(node, *args)
        elif node.target in (_aten.sum.default, _aten.mean.default) and not node.kwargs:
            result = self._total(node, args[0]) if args[0] in self._selections else None
        elif operator and any(x in self._selections for x in node.all_input_nodes):
            self._compute_all_rows(node)
        if result is not None:
            node.replace_all_uses_with(result)
            self._first[result] = self._first[node]
            self._graph.erase_node(node)
            if node in self._varying:
                self._varying = {*self._varying, result}

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a node, which takes the layer's name and source line from the one being visited."""
        node = self._graph.call_function(target, args, kwargs)
        fakes, fake_kwargs = fx.node.map_arg((args, kwargs), lambda x: x.meta["val"])
        with node.all_input_nodes[0].meta["val"].fake_mode:
            node.meta.update(self._origin.meta, val=target(*fakes, **fake_kwargs))
        node.meta.pop("unbacked_bindings", None)
        return node

    def _reshape(self, x: fx.Node, *shape: int) -> fx.Node:
        return x if _shape(x) == shape else self._call(_aten.reshape.default, x, list(shape))

    def _along(self, mask: fx.Node, axis: int, rank: int) -> fx.Node:
        """Flattens the mask, and makes it broadcast along one axis of a tensor of `rank`."""
        return self._reshape(mask, math.prod(_shape(mask)), *[1] * (rank - axis - 1))

    def _rows(self, x: fx.Node, axis: int, mask: fx.Node) -> fx.Node:
        """Merges the axes of `x` that the mask covers into one."""
        shape, covered = _shape(x), _shape(mask)
        return self._reshape(x, *shape[:axis], math.prod(covered), *shape[axis + len(covered) :])

    def _select(self, node: fx.Node, x: fx.Node, axis: int, mask: fx.Node) -> None:
        self._selections[node] = _Selection(self._rows(x, axis, mask), self._first[mask])

    def _filled(self, node: fx.Node, value: int) -> fx.Node:
        """All the rows of a selection, with `value` in those that aren't selected."""
        selection, [axis] = self._selections[node], _open_axes(node)
        mask = self._along(selection.mask, axis, len(_shape(node)))
        unselected = self._call(_aten.logical_not.default, mask)
        return self._call(_aten.masked_fill.Scalar, selection.rows, unselected, value)

    def _compute_all_rows(self, node: fx.Node) -> None:
        selected = [x for x in node.all_input_nodes if x in self._selections]
        masks = {self._selections[x].mask for x in selected}
        others = (x for x in node.all_input_nodes if x not in selected)
        if len(masks) > 1 or not all(map(_is_static, others)) or not _keeps_rows(node, selected):
            return
        args: Any
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda x: self._selections[x].rows if x in selected else x
        )
        # A mask often excludes an invalid index or divisor, which must not become an error now.
        is_integer_division = _operator(node) in _DIVISIONS and not _dtype(node).is_floating_point
        if (is_integer_division or _operator(node) is _aten.embedding) and node.args[1] in selected:
            safe = self._filled(node.args[1], 1 if is_integer_division else 0)  # type: ignore[arg-type]
            args = (args[0], safe, *args[2:])
        self._selections[node] = _Selection(self._call(node.target, *args, **kwargs), masks.pop())  # type: ignore[arg-type]

    def _assign(
        self, x: fx.Node, axis: int, mask: fx.Node, values: fx.Node, accumulate: bool = False
    ) -> fx.Node | None:
        """Returns the result of `x[mask] = values`, with the mask starting at `axis`."""
        if not _is_static(x):
            return None
        rank = len(_shape(x)) - len(_shape(mask)) + 1
        position = axis - rank  # where the rows are in `values`, counted from its last axis
        if selection := self._selections.get(values):
            is_aligned = _open_axes(values) == [len(_shape(values)) + position]
            if selection.mask is not self._first[mask] or not is_aligned:
                return None
            values = selection.rows
        elif not _is_static(values):
            return None
        elif len(_shape(values)) >= -position and _shape(values)[position] != 1:
            values = self._spread(values, position, mask)
        rows = self._rows(x, axis, mask)
        if _dtype(values) != _dtype(x):
            values = self._call(_aten._to_copy.default, values, dtype=_dtype(x))
        if accumulate:
            values = self._call(_aten.add.Tensor, rows, values)
        chosen = self._call(_aten.where.self, self._along(mask, axis, rank), values, rows)
        return self._reshape(chosen, *_shape(x))

    def _spread(self, values: fx.Node, axis: int, mask: fx.Node) -> fx.Node:
        """Moves the n-th row of `values` to the place of the mask's n-th true element."""
        ones = self._call(_aten._to_copy.default, self._along(mask, 0, 1), dtype=torch.int64)
        earlier = self._call(_aten.sub.Tensor, self._call(_aten.cumsum.default, ones, 0), ones)
        indices = self._call(_aten.mul.Tensor, earlier, ones)
        return self._call(_aten.index_select.default, values, axis, indices)

    def _masked_scatter(self, node: fx.Node, x: fx.Node, mask: fx.Node, source: fx.Node) -> fx.Node:
        full = self._call(_aten.expand.default, mask, list(_shape(node)))
        spread = self._spread(self._reshape(source, math.prod(_shape(source))), 0, full)
        return self._call(_aten.where.self, full, self._reshape(spread, *_shape(node)), x)

    def _total(self, node: fx.Node, x: fx.Node) -> fx.Node:
        """Returns the sum or the mean of all the selected elements."""
        total = self._call(_aten.sum.default, self._filled(x, 0))
        if node.target is _aten.sum.default:
            return total
        rows = self._call(_aten.sum.default, self._selections[x].mask, dtype=_dtype(node))
        width = math.prod(size for size in _shape(x) if isinstance(size, int))
        return self._call(_aten.div.Tensor, total, self._call(_aten.mul.Tensor, rows, width))


def _keeps_rows(node: fx.Node, selected: Collection[fx.Node]) -> bool:
    """Whether each row of the result depends only on the same row of the `selected` operands."""
    if not isinstance(node.meta.get("val"), torch.Tensor) or len(_open_axes(node)) != 1:
        return False
    operator, target = _operator(node), node.target
    args: Any = node.args
    if torch.Tag.pointwise in getattr(target, "tags", ()) or operator in (*_COPIES, *_LIKE):
        return True
    if operator in (_aten.where, _aten.floor_divide, _aten.rsub, _aten.unsqueeze):
        return True
    if operator is _aten.embedding:
        return list(selected) == [args[1]]
    if list(selected) != [args[0]] or args[0] in args[1:]:
        return False
    [axis], rank = _open_axes(args[0]), len(_shape(args[0]))
    if operator in _ALONG_LAST_AXIS:
        return axis < rank - 1
    if operator in (*_ALONG_DIM, *_REDUCTIONS) and len(args) > 1 and args[1] not in (None, []):
        return all(dim % rank != axis for dim in ([args[1]] if type(args[1]) is int else args[1]))
    return False


def _mask_index(node: fx.Node) -> tuple[int, fx.Node] | None:
    """The axis and the mask, if the node indexes by one mask and nothing else."""
    if _operator(node) not in _INDEXING:
        return None
    indices: Any = node.args[1]
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axes, tensors = zip(*given, strict=True)
    mask = _mask_behind(tensors)
    if mask is None or _dtype(mask) is not torch.bool or not _shape(mask) or not _is_static(mask):
        return None
    return (axes[0], mask) if axes[-1] - axes[0] == len(axes) - 1 else None


def _mask_behind(indices: Sequence[Any]) -> fx.Node | None:
    """The argument of `torch.where(mask)` if `indices` are its results, or else a lone index."""
    source = indices[0].args[0] if indices[0].target is getitem else None
    if source and all(x.target is getitem and x.args == (source, n) for n, x in enumerate(indices)):
        is_whole = len(source.meta["val"]) == len(indices)
        if is_whole and source.target in (_aten.where.default, _aten.nonzero_numpy.default):
            mask: fx.Node = source.args[0]
            return mask
    return indices[0] if len(indices) == 1 else None


def _operator(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _dtype(node: fx.Node) -> torch.dtype:
    dtype: torch.dtype = node.meta["val"].dtype
    return dtype


def _open_axes(node: fx.Node) -> list[int]:
    """The axes whose sizes depend on the data."""
    return [axis for axis, size in enumerate(_shape(node)) if not isinstance(size, int)]


def _is_static(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and not _open_axes(node)
