"""Primitives that map, reduce, order or normalize the elements of tensors."""

from dataclasses import dataclass, field

from glowbridge.backends.builtin.ir.expressions import Expr, Operation
from glowbridge.backends.builtin.ir.primitives.base import WRITTEN, Primitive, Producer
from glowbridge.backends.builtin.ir.views import View


@dataclass(eq=False)
class Map(Producer):
    """Evaluates `expr` alone. This covers element-wise maths, layout changes and gathers."""


@dataclass(eq=False)
class Reduce(Producer):
    """Reduces `term` with `combine`. Its shape is that of `out`, followed by `reduced`."""

    term: Expr
    reduced: tuple[int, ...]
    combine: Operation
    identity: float


@dataclass(eq=False)
class Scan(Producer):
    """An inclusive prefix scan along the last axis of `x`, such as a cumulative sum."""

    x: View
    combine: Operation


@dataclass(eq=False)
class Sort(Primitive):
    """An argsort along the last axis of `x`. The contiguous `out` gets `count` int64s a row."""

    out: View = field(metadata=WRITTEN)
    x: View
    count: int
    descending: bool


@dataclass(eq=False)
class Scatter(Primitive):
    """Fills `out` with `initial`, then stores each `update`, or combines it with what is there.

    An update goes `offset` elements past its element of `target`, which is a view of `out`'s
    buffer. There is no `initial` in a Loop whose iterations together fill `out`, or where `out` is
    a cache that keeps its other entries.
    """

    out: View = field(metadata=WRITTEN)
    initial: Expr | None
    target: View = field(metadata=WRITTEN)
    offset: Expr | None
    update: Expr
    combine: Operation | None = None


@dataclass(eq=False)
class Lookup(Producer):
    """Gathers rows of a narrow `table` of (rows, width), at valid int32 `indices`.

    `out` has the shape (*indices, width). A product that is tied to the table reads its buffer too.
    """

    table: View
    indices: View


@dataclass(eq=False)
class Standardize(Producer):
    """Layer normalization along the last axis of a row-major `x`, before scale and bias."""

    x: View
    epsilon: float

    def elementwise_reads(self) -> list[View]:
        return [self.x, *super().elementwise_reads()]


@dataclass(eq=False)
class Softmax(Primitive):
    """A softmax along the last axis. Both views are row-major."""

    out: View = field(metadata=WRITTEN)
    x: View
