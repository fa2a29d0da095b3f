"""Corrections for the TorchScript ONNX exporter, as wrappers of its symbolic functions.

Each wrapper takes the exporter's own symbolic function as `default`. They correct arithmetic and
attention, and keep PyTorch's checks of indices.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from torch.onnx._internal.torchscript_exporter import _type_utils, registration, symbolic_helper

from glowbridge.frontend.pytorch.operators.arithmetic import Division, result_type
from glowbridge.frontend.pytorch.operators.formulas import (
    FORMULAS,
    TORCHSCRIPT_FORMULAS,
    Builder,
    Value,
    masked_attention,
)
from glowbridge.frontend.pytorch.operators.onnx_fixups import MARKER_DOMAIN
from glowbridge.frontend.pytorch.operators.windows import WINDOWS, compute_window

_Symbolic = Callable[..., Value]
_Method = Callable[[Division, Value, Value], Value]
_FIRST_OPSET = 9  # the exporter's base opset, on which its later ones build
_SOFTPLUS_THRESHOLD = 20  # PyTorch's default, above which softplus(x) rounds to x
_INT64 = onnx.TensorProto.INT64


def _is_constant(value: Value) -> bool:
    return bool(value.node().kind() == "onnx::Constant")


def _op(g: Any, name: str, *inputs: Value, **attributes: int) -> Value:
    return g.op(name, *inputs, **{f"{key}_i": item for key, item in attributes.items()})


def _constant(g: Any, content: object) -> Value:
    return g.op("Constant", value_t=torch.from_numpy(np.array(content)))


def _describe(value: Value) -> Any:
    """An operand in the form that `result_type` takes, or None if its type is unknown.

    Python numbers have become scalar constants by now.
    """
    if _is_constant(value) and not (tensor := value.node().t("value")).ndim:
        return tensor.item()
    kinds = _type_utils.JitScalarType
    kind = kinds.from_value(value, kinds.UNDEFINED)
    is_scalar = not isinstance(value.type(), torch.TensorType) or value.type().dim() == 0
    return None if kind == kinds.UNDEFINED else (kind.dtype(), is_scalar)


def _division_symbolic(method: _Method, default: _Symbolic, g: Any, *operands: Value) -> Value:
    op, described = partial(_op, g), [*map(_describe, operands[:2])]
    if None in described:
        return default(g, *operands)
    dtype = result_type(*described)
    a, b = (op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype)) for x in operands[:2])
    return method(Division(op, partial(_constant, g), dtype), a, b)


def _div(default: _Symbolic, g: Any, *operands: Value) -> Value:
    has_mode = len(operands) > 2 and _is_constant(operands[2])
    if not has_mode or operands[2].node().kindOf("value") != "s":
        return default(g, *operands)
    is_floor = operands[2].node().s("value") == "floor"
    return _division_symbolic(Division.floor if is_floor else Division.trunc, default, g, *operands)


def _builder(g: Any, like: Value) -> Builder:
    return Builder(partial(_op, g), partial(_constant, g), like)


def _formula(formula: _Symbolic, _default: object, g: Any, x: Value, *others: Value) -> Value:
    def unwrap(value: Value) -> Any:
        if value.node().mustBeNone():
            return None
        return number if isinstance(number := _describe(value), int | float) else value

    if x.type().scalarType() in ("Bool", "Byte", "Char", "Short", "Int", "Long"):
        x = _op(g, "Cast", x, to=onnx.TensorProto.FLOAT)
    return formula(_builder(g, x), x, *map(unwrap, others))


def _softplus(default: _Symbolic, g: Any, x: Value, beta: Value, threshold: Value) -> Value:
    """Applies a threshold that is low enough to matter, which the exporter ignores."""
    op, smooth = _builder(g, x), default(g, x, beta, threshold)
    if not _is_constant(threshold) or _describe(threshold) >= _SOFTPLUS_THRESHOLD:
        return smooth
    is_linear = op("Less", _describe(threshold), op("Mul", x, op("CastLike", beta, x)))
    return op("Where", is_linear, x, smooth)


def _attention(default: _Symbolic, g: Any, *operands: Value) -> Value:
    query, key, value, mask, *rest = operands
    if mask.node().mustBeNone():
        return default(g, *operands)

    def attend(additive: Value) -> Value:
        return default(g, query, key, value, additive, *rest)

    return masked_attention(_builder(g, query), attend, mask, mask.type().scalarType() == "Bool")


def _flatten(default: _Symbolic, g: Any, x: Value, start: Value, end: Value) -> Value:
    """Counts the first axis from the front, or else the exporter infers a wrong rank."""
    rank = symbolic_helper._get_tensor_rank(x)
    if rank and _is_constant(start) and _describe(start) < 0:
        start = _constant(g, _describe(start) + rank)
    return default(g, x, start, end)


def _mark_non_negative(g: Any, indices: Value) -> Value:
    """Inserts a marker node, which `take_strict_lookups` later turns into metadata."""
    if _is_constant(indices):
        return indices
    return g.op(f"{MARKER_DOMAIN}::NonNegative", indices).setType(indices.type())


def _non_negative(position: int, default: _Symbolic, g: Any, *operands: Value) -> Value:
    marked = _mark_non_negative(g, operands[position])
    return default(g, *operands[:position], marked, *operands[position + 1 :])


def _bounds_checked(g: Any, indices: Value, count: Value) -> Value:
    """Gathers the indices from `range(count)`, which checks them and wraps negative ones."""
    numbers = g.op("Range", _constant(g, 0), g.op("Cast", count, to_i=_INT64), _constant(g, 1))
    return g.op("Gather", numbers, indices)


def _one_hot(default: _Symbolic, g: Any, indices: Value, classes: Value) -> Value:
    return default(g, _bounds_checked(g, _mark_non_negative(g, indices), classes), classes)


def _scatter_reduce(
    default: _Symbolic, g: Any, data: Value, dim: Value, indices: Value, *rest: Value
) -> Value:
    """Checks the indices first, since the exporter passes them into an If that loses the marker."""
    if data.type().dim() != 0:
        indices = _bounds_checked(
            g, _mark_non_negative(g, indices), g.op("Gather", g.op("Shape", data), dim)
        )
    return default(g, data, dim, indices, *rest)


def _index_add(default: _Symbolic, g: Any, *operands: Value) -> Value:
    """Sums the terms that share an index, where the exporter would keep only the last."""
    data, dim, indices, source, *alpha = operands
    rank, indices = data.type().dim(), _mark_non_negative(g, indices)
    if not rank or not _is_constant(dim):
        return default(g, data, dim, indices, source, *alpha)
    axis = int(dim.node().t("value")) % rank
    along = g.op("Reshape", indices, _constant(g, [-1 if a == axis else 1 for a in range(rank)]))
    positions = g.op("Expand", along, g.op("Shape", source))
    terms = g.op("Mul", source, g.op("CastLike", alpha[0], source)) if alpha else source
    return g.op("ScatterElements", data, positions, terms, axis_i=axis, reduction_s="add")


def _index(default: _Symbolic, g: Any, data: Value, listed: Value) -> Value:
    """Checks each axis's indices, as the exporter's flat index lets one overflow into the next."""
    parts = [*listed.node().inputs()] if listed.node().kind() == "prim::ListConstruct" else []
    given = [axis for axis, part in enumerate(parts) if not part.node().mustBeNone()]
    is_mask = any(parts[axis].type().scalarType() in ("Bool", "Byte") for axis in given)
    if len(given) < 2 or is_mask:
        return default(g, data, listed)
    for axis in given:
        length = g.op("Gather", g.op("Shape", data), _constant(g, axis))
        parts[axis] = _bounds_checked(g, parts[axis], length)
    return default(g, data, g.op("prim::ListConstruct", *parts).setType(listed.type()))


def _linear_quantization(
    operator: str, _default: object, g: Any, x: Value, scale: Value, zero: Value, *rest: Value
) -> Value:
    """Translates the conversions that `dynamic_quantization.py` puts around a linear layer."""
    if scale.type().dim():  # These are the weights, which have a scale for each row.
        return _op(g, operator, x, scale, _op(g, "Cast", zero, to=onnx.TensorProto.INT8), axis=0)
    return _op(g, operator, x, scale, _op(g, "Cast", zero, to=onnx.TensorProto.UINT8))


def _quantized_batch_norm(
    has_relu: bool, _default: object, g: Any, x: Value, *rest: Value
) -> Value:
    """Translates a converted batch norm that wasn't fused away, which the exporter lacks."""
    *statistics, eps, scale, zero_point = rest
    real, *_ = symbolic_helper.dequantize_helper(g, x)
    y = g.op("BatchNormalization", real, *statistics, epsilon_f=_describe(eps))
    return symbolic_helper.quantize_helper(g, g.op("Relu", y) if has_relu else y, scale, zero_point)


def _window(name: str, default: _Symbolic | None, g: Any, *operands: Value) -> Value:
    *given, kind, _layout, _device, _pin_memory = operands
    if default and not _is_constant(given[0]):
        return default(g, *operands)
    dtype = None if kind.node().mustBeNone() else _type_utils.JitScalarType(_describe(kind)).dtype()
    return _constant(g, compute_window(name, tuple(map(_describe, given)), dtype))


# The operators that refuse negative indices, by the position of that argument.
_INDICES_AT = {
    1: ("embedding", "embedding_bag", "cross_entropy_loss", "nll_loss", "nll_loss_nd"),
    2: ("gather", "index_select", "index_copy", "scatter", "scatter_add"),
}
_WRAPPERS: dict[str, _Symbolic] = {
    "remainder": partial(_division_symbolic, Division.remainder),
    "floor_divide": partial(_division_symbolic, Division.floor),
    "floordiv": partial(_division_symbolic, Division.floor),
    "div": _div,
    "softplus": _softplus,
    "scaled_dot_product_attention": _attention,
    **{name: partial(_formula, f) for name, f in (FORMULAS | TORCHSCRIPT_FORMULAS).items()},
    **{name: partial(_window, name) for name in WINDOWS},
    "flatten": _flatten,
    "one_hot": _one_hot,
    "index": _index,
    "index_add": _index_add,
    "scatter_reduce": _scatter_reduce,
    **{name: partial(_non_negative, at) for at, names in _INDICES_AT.items() for name in names},
}
_CONVERSIONS = {
    "quantize_per_tensor": "QuantizeLinear",
    "dequantize_per_tensor": "DequantizeLinear",
    "dequantize_per_channel": "DequantizeLinear",
}
_SYMBOLICS = {f"aten::{name}": wrapper for name, wrapper in _WRAPPERS.items()} | {
    f"quantized_decomposed::{name}": partial(_linear_quantization, operator)
    for name, operator in _CONVERSIONS.items()
}
_SYMBOLICS |= {
    f"quantized::batch_norm{rank}d{'_relu' * has_relu}": partial(_quantized_batch_norm, has_relu)
    for rank in (2, 3)
    for has_relu in (False, True)
}


def _copy_of_attribute(read: Callable[[Any, str], Any], node: Any, key: str) -> Any:
    """Some symbolic functions add to a negative axis in place, although other nodes share it."""
    found = read(node, key)
    return found.clone() if isinstance(found, torch.Tensor) else found


@contextlib.contextmanager
def patch_symbolics(opset: int) -> Iterator[None]:
    """Installs the wrappers.

    The registry is global, so the caller's entries are restored on exit.
    """
    for version in range(_FIRST_OPSET, opset + 1):  # The registry is filled by these imports.
        importlib.import_module(f"{registration.__package__}.symbolic_opset{version}")
    registry: Any = registration.registry
    with contextlib.ExitStack() as undo:
        read = partial(_copy_of_attribute, symbolic_helper._node_get)
        undo.enter_context(patch.object(symbolic_helper, "_node_get", read))
        for name, wrapper in _SYMBOLICS.items():
            group = registry.get_function_group(name)
            default = group and group.get(opset)
            if group and group._functions.overridden(opset):
                undo.callback(group.add_custom, default, opset)
            undo.callback(registry.unregister, name, opset)
            registry.register(name, opset, partial(wrapper, default), custom=True)
        yield
