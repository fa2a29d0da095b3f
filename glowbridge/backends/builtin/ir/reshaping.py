"""Reshapes that strides can't express, because a dynamic axis merges into an outer one.

Each element of the result finds its source by index arithmetic on the run-time lengths.
"""

import functools
import math
from collections.abc import Sequence

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.functions import modulo
from glowbridge.backends.builtin.ir.views import INT32, Shape, View


def needs_arithmetic(x: View, shape: Sequence[int]) -> bool:
    """Return whether even a row-major copy of `x` would have no view in the new shape."""
    return View.dense(x.buffer, x.shape).reshape(shape) is None


def load_reshaped(x: View, shape: Shape) -> e.Expr:
    """Return the Load that reads the elements of `x` in row-major order, in the new `shape`."""
    # The last axes that both shapes share stay strided, so that their rows are copied as vectors.
    old, new = x.rank, len(shape)
    while min(old, new) > 1 and x.shape[old - 1] == shape[new - 1]:
        old, new = old - 1, new - 1

    def index_along(axis: int) -> e.Expr:
        return e.position(shape, tuple(int(other == axis) for other in range(len(shape))))

    flat = index_along(0)
    for axis in range(1, new):
        flat = flat * shape[axis] + index_along(axis)
    runs, terms = x.runs(range(old)) or [(1, 0)], []
    for i, (length, stride) in enumerate(runs):
        index = flat / math.prod(n for n, _ in runs[i + 1 :])
        terms.append((modulo(index, e.Literal(INT32, length), fmod=1) if i else index) * stride)
    first = View(x.buffer, shape, (0,) * new + x.strides[old:], x.offset)
    return e.Load(x.dtype, first, functools.reduce(e.ADD, terms))
