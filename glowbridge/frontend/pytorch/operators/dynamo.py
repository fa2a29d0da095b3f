"""Corrections for the dynamo ONNX exporter, which reads `torch.export` programs.

`TRANSLATIONS` is its `custom_translation_table`. `check_indices` keeps the bounds checks that the
export would lose.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import common, core, nn
from torch.fx import Graph, GraphModule, Node

from glowbridge.frontend.pytorch.operators.arithmetic import Division, result_type
from glowbridge.frontend.pytorch.operators.embedding_bag import embedding_bag
from glowbridge.frontend.pytorch.operators.formulas import (
    FORMULAS,
    Builder,
    Value,
    atan2,
    logcumsumexp,
    masked_attention,
)
from glowbridge.frontend.pytorch.operators.windows import WINDOWS, compute_window

_aten = torch.ops.aten
_CLAMPS = (_aten.clamp.default, _aten.clamp_.default, _aten.clip.default, _aten.clip_.default)
_WINDOW_TYPES: dict[int, torch.dtype] = {
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
}


def _translate_division(method: Callable[[Division, Value, Value], Value]) -> Callable[..., Value]:
    def translate(self: Any, other: Any) -> Value:
        dtype = result_type(*map(_describe, (self, other)))
        return method(Division(_op, _constant, dtype), _cast(self, dtype), _cast(other, dtype))

    return translate


def _op(name: str, *operands: Value, **attributes: object) -> Value:
    return getattr(opset18, name)(*operands, **attributes)


def _constant(array: np.ndarray) -> Value:
    return _op("Constant", value=ir.tensor(array))


def _cast(operand: Any, dtype: np.dtype) -> Value:
    if isinstance(operand, ir.Value):
        return _op("Cast", operand, to=ir.DataType.from_numpy(dtype))
    return _constant(np.array(operand).astype(dtype))


def _describe(operand: Any) -> Any:
    """An operand in the form that `result_type` takes."""
    if not isinstance(operand, ir.Value):
        return operand
    assert operand.dtype is not None and operand.shape is not None
    return getattr(torch, operand.dtype.numpy().name), not operand.shape.rank()


def _divide(self: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _true_division(self, other)
    return _translate_division(Division.floor if rounding_mode == "floor" else Division.trunc)(
        self, other
    )


def _true_division(self: Any, other: Any) -> Value:
    if result_type(*map(_describe, (self, other))).kind != "f":
        self = opset18.Cast(self, to=ir.DataType.FLOAT)
        self.dtype, self.shape = ir.DataType.FLOAT, ir.Shape([None])
    return _translate_division(lambda division, a, b: division.op("Div", a, b))(self, other)


def _scalar_tensor(s: Any, *, dtype: int = ir.DataType.FLOAT, **_: Any) -> Value:
    """The exporter rounds a Python float to float32, even where the other operand is float64."""
    is_double = dtype == ir.DataType.DOUBLE and isinstance(s, float)
    return core.aten_scalar_tensor(_constant(np.array(s)) if is_double else s, dtype)


def _translate_formula(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda self, *others: formula(Builder(_op, _constant, self), self, *others)


def _attention(
    query: Value, key: Value, value: Value, attn_mask: Value = None, *rest: Any, **keywords: Any
) -> Value:
    def attend(mask: Value) -> Value:
        return nn.aten_scaled_dot_product_attention(query, key, value, mask, *rest, **keywords)

    if attn_mask is None:
        return attend(None)
    return masked_attention(
        Builder(_op, _constant, query), attend, attn_mask, attn_mask.dtype == ir.DataType.BOOL
    )


def _translate_window(name: str) -> Callable[..., Value]:
    def translate(*arguments: Any, dtype: int = -1, **_: Any) -> Value:
        return _constant(compute_window(name, arguments, _WINDOW_TYPES.get(dtype)))

    return translate


def _uniform(shape: Any, low: float, high: float, dtype: int, **_placement: object) -> Value:
    """The exporter lacks `Tensor.uniform_`."""
    like = _op("ConstantOfShape", common.merge_dims(shape))
    return _op("RandomUniformLike", like, low=float(low), high=float(high), dtype=dtype)


TRANSLATIONS: dict[Any, Callable[..., Value]] = {
    **{
        getattr(getattr(_aten, name), overload): _translate_window(name)
        for name in WINDOWS
        for overload in getattr(_aten, name).overloads()
        if not overload.endswith("out")
    },
    **{getattr(_aten, name).default: _translate_formula(f) for name, f in FORMULAS.items()},
    _aten.logcumsumexp.default: _translate_formula(logcumsumexp),
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.scalar_tensor.default: _scalar_tensor,
    torch.ops.prims.uniform.default: _uniform,
    _aten.remainder.Tensor: _translate_division(Division.remainder),
    _aten.remainder.Scalar: _translate_division(Division.remainder),
    _aten.remainder.Scalar_Tensor: _translate_division(Division.remainder),
    _aten.floor_divide.default: _translate_division(Division.floor),
    _aten.floor_divide.Scalar: _translate_division(Division.floor),
    _aten.div.Tensor_mode: _divide,
    _aten.div.Scalar_mode: _divide,
    _aten.embedding_bag.default: embedding_bag,
    _aten.embedding_bag.padding_idx: embedding_bag,
    _aten._embedding_bag.default: embedding_bag,
    _aten._embedding_bag_forward_only.default: embedding_bag,
}


def patch_atan2() -> AbstractContextManager[object]:
    """Patches the helper of `atan2` and complex `angle`, as the table can't override `angle`."""
    return patch.object(
        core, "_atan2", lambda y, x, dtype: atan2(Builder(_op, _constant, y), y, x), create=True
    )


def unify_clamp_bounds(program: torch.export.ExportedProgram) -> None:
    """Makes both bounds of a `clamp(1e-6, 1)` floats, as the exporter fails on mixed ones."""
    for node in program.graph.nodes:
        if node.target in _CLAMPS and {*map(type, node.args[1:])} == {int, float}:
            node.args = (node.args[0], *map(float, node.args[1:]))
    program.graph_module.recompile()


def _shape(node: Node, position: int) -> torch.Size:
    operand: Any = node.args[position]
    return torch.Size(operand.meta["val"].shape)


def _along_dim(node: Node) -> int:
    dim: Any = node.args[1]
    return (_shape(node, 0) or (1,))[dim]


def _unpooled_size(node: Node) -> int:
    sizes: Any = node.args[2]
    return math.prod(sizes)


# The export decomposes these, and their bounds checks are lost. Each entry has the position of the
# indices among the arguments, and a function that gives their exclusive upper limit.
_INDEXING: dict[Any, tuple[int, Callable[[Node], int]]] = {
    _aten.one_hot: (0, lambda node: node.meta["val"].shape[-1]),
    _aten.max_unpool2d: (1, _unpooled_size),
    _aten.max_unpool3d: (1, _unpooled_size),
    **dict.fromkeys((_aten.index_add, _aten.index_add_), (2, _along_dim)),
    **dict.fromkeys((_aten.index_copy, _aten.index_copy_), (2, _along_dim)),
    **dict.fromkeys((_aten.index_reduce, _aten.index_reduce_), (2, _along_dim)),
}


def check_indices(program: torch.export.ExportedProgram) -> None:
    """Adds a bounds check to the indices of each operator in `_INDEXING`."""
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in list(module.graph.nodes):
            if found := _INDEXING.get(getattr(node.target, "overloadpacket", None)):
                position, limit = found
                if isinstance(count := limit(node), int):  # A symbolic limit can't be checked.
                    node.update_arg(position, _bounds_checked(module.graph, node, position, count))
        module.recompile()


def _bounds_checked(graph: Graph, reader: Node, position: int, count: int) -> Node:
    """Looks the indices up in an embedding of 0 to `count` - 1, which refuses any other index."""
    indices: Any = reader.args[position]

    def call(target: Any, *arguments: Any, **keywords: Any) -> Node:
        node = graph.call_function(target, arguments, keywords)
        node.meta.update(reader.meta, val=indices.meta["val"])  # It takes the layer's name.
        return node

    with graph.inserting_before(reader):
        numbers = call(_aten.arange.default, count, dtype=indices.meta["val"].dtype)
        table = call(_aten.unsqueeze.default, numbers, 1)
        return call(_aten.squeeze.dim, call(_aten.embedding.default, table, indices), -1)
