"""Glow rules for reductions and CumSum. Glow reduces one axis at a time, and sums only floats."""

import itertools
import math
import operator
from collections.abc import Callable, Collection

import onnx_ir as ir

from glowbridge.backends.glow.ops import as_3d, concat, flip, pad, slice_axis
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.tensor import BOOL, FLOAT, INT, Tensor
from glowbridge.graph.values import integers


def reduce(kind: str, x: Tensor, axes: Collection[int]) -> Tensor:
    """Returns the Sum, Prod, Max or Min over `axes`, which are kept with a length of 1."""
    if x.dtype == BOOL:
        return reduce(kind, x.cast(FLOAT), axes).cast(BOOL)
    if not x.size:
        raise unsupported("a reduction of no elements")
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    groups = itertools.groupby(range(x.rank), axes.__contains__)
    runs = [(is_reduced, math.prod(x.shape[axis] for axis in run)) for is_reduced, run in groups]
    outer = 1
    for is_reduced, length in runs:
        if not is_reduced:
            outer *= length
        elif length > 1:
            x = _reduce_middle(kind, x.reshape((outer, length, x.size // outer // length)))
    return x.reshape(shape)


def _reduce_middle(kind: str, x: Tensor) -> Tensor:
    """Reduces axis 1 of three, by repeated halving where Glow has no operator for it."""
    if kind in ("Max", "Min") or (kind, x.dtype) == ("Sum", FLOAT):
        return x.emit(f"Reduce{kind}", integers([1]))
    combine = operator.add if kind == "Sum" else operator.mul
    while (length := x.shape[1]) > 1:
        half = length // 2
        paired = combine(slice_axis(x, 1, 0, half), slice_axis(x, 1, half, 2 * half))
        x = concat([paired, slice_axis(x, 1, 2 * half, length)], 1)
    return x


def mean(x: Tensor, axes: Collection[int]) -> Tensor:
    return reduce("Sum", x, axes) / math.prod(x.shape[axis] for axis in axes)


def _log_sum_exp(x: Tensor, axes: Collection[int]) -> Tensor:
    # The shift is kept finite, so that a row of infinities doesn't become NaN.
    shift = reduce("Max", x, axes).maximum(-1e38).minimum(1e38)
    return reduce("Sum", (x - shift).map("Exp"), axes).map("Log") + shift


_Formula = Callable[[Tensor, Collection[int]], Tensor]
_ANY_TYPE: dict[str, _Formula] = {
    "ReduceL1": lambda x, axes: reduce("Sum", abs(x), axes),
    "ReduceMax": lambda x, axes: reduce("Max", x, axes),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: reduce("Min", x, axes),
    "ReduceProd": lambda x, axes: reduce("Prod", x, axes),
    "ReduceSum": lambda x, axes: reduce("Sum", x, axes),
    "ReduceSumSquare": lambda x, axes: reduce("Sum", x * x, axes),
}
_IN_FLOATS: dict[str, _Formula] = {
    "ReduceL2": lambda x, axes: reduce("Sum", x * x, axes).map("Sqrt"),
    "ReduceLogSum": lambda x, axes: reduce("Sum", x, axes).map("Log"),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_ANY_TYPE, *_IN_FLOATS)
def _reduction(layer: Layer) -> Tensor:
    x, listed, op_type = layer.input(0), layer.constant_input(1, "axes"), layer.node.op_type
    axes = set() if listed is None else {int(axis) % x.rank for axis in listed.flat}
    if not axes and not layer.attribute("noop_with_empty_axes"):
        axes = set(range(x.rank))
    if op_type in _IN_FLOATS:
        return _IN_FLOATS[op_type](x.cast(FLOAT), axes).cast(x.dtype)
    return _ANY_TYPE[op_type](x, axes)


@rule("ArgMax", "ArgMin")
def _position_of_extreme(layer: Layer) -> Tensor:
    x, op_type = as_3d(layer.input(0), layer.axis(0)), layer.node.op_type
    if x.dtype == INT:  # Floats can't tell all int32 values apart.
        x, op_type = x.equals(reduce(op_type.removeprefix("Arg"), x, [1])).cast(FLOAT), "ArgMax"
    from_end = layer.attribute("select_last_index")
    found = (flip(x, 1) if from_end else x).emit(op_type, axis=1).emit("Cast", to=ir.DataType.INT32)
    return -found + (x.shape[1] - 1) if from_end else found


@rule("CumSum")
def _running_sum(layer: Layer) -> Tensor:
    """Computes a prefix sum in log2(length) shifted additions."""
    x, axis = layer.input(0), layer.constant_input(1, "axis")
    assert axis is not None
    x = as_3d(x, int(axis.item()) % x.rank)
    direction, length = -1 if layer.attribute("reverse") else 1, x.shape[1]

    def shifted(x: Tensor, distance: int) -> Tensor:
        return pad(x, 1, direction * distance, -direction * distance)

    if layer.attribute("exclusive"):
        x = shifted(x, 1)
    for doubling in range((length - 1).bit_length()):
        x = x + shifted(x, 1 << doubling)
    return x
