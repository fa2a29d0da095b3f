"""Translates `embedding_bag` to a Gather and a ScatterElements.

The exporter's own translation is a Loop whose trip count isn't fixed.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

_SUM, _MEAN, _MAX = range(3)
_op: Any = opset18


def embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Any, ...]:
    """Takes ATen's arguments. The last three results serve only gradients, so they are empty."""

    def constant(content: object, dtype: Any = np.int64) -> Any:
        return _op.Constant(value=ir.tensor(np.array(content, dtype)))

    [count], [starts], (_, width) = indices.shape, offsets.shape, weight.shape
    dtype, bags = weight.dtype.numpy(), starts - include_last_offset
    rows = _op.Gather(weight, indices)
    if per_sample_weights is not None:
        rows = _op.Mul(rows, _op.Unsqueeze(per_sample_weights, constant([1])))

    # A position before the first offset gets the bag -1, which the scatter refuses.
    checked_offsets = _op.Gather(constant(range(count + 1)), offsets)
    has_begun = _op.LessOrEqual(checked_offsets, constant(np.arange(count)[:, None]))
    begun = _op.ReduceSum(_op.Cast(has_begun, to=ir.DataType.INT64), constant([1]))
    bag = _op.Sub(begun, constant(1))
    if padding_idx is not None and padding_idx >= 0:  # Padding goes to a spare bag at the end.
        column = _op.Unsqueeze(_op.Cast(indices, to=ir.DataType.INT64), constant([1]))
        bag = _op.Where(_op.Equal(column, constant(padding_idx)), constant(bags), bag)

    def combined(values: Any, columns: int, start: float, reduction: str) -> Any:
        """Reduces the rows of `values` into their bags."""
        empty = _op.Expand(constant(start, dtype), constant([bags + 1, columns]))
        positions = _op.Expand(bag, constant([count, columns]))
        filled = _op.ScatterElements(empty, positions, values, reduction=reduction)
        return _op.Slice(filled, constant([0]), constant([bags]))

    sizes = combined(constant(np.ones((count, 1)), dtype), 1, 0, "add")
    if mode == _MAX:
        is_empty = _op.Equal(sizes, constant(0, dtype))
        result = _op.Where(is_empty, constant(0, dtype), combined(rows, width, -np.inf, "max"))
    else:
        result = combined(rows, width, 0, "add")
    if mode == _MEAN:
        result = _op.Div(result, _op.Max(sizes, constant(1, dtype)))
    return result, constant([]), constant([]), constant([])
