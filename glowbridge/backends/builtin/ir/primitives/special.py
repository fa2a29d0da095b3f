"""Primitives for detectors, tree ensembles and the user's own functions."""

from collections.abc import Callable
from dataclasses import dataclass, field

from glowbridge.backends.builtin.ir.primitives.base import WRITTEN, Primitive, Producer
from glowbridge.backends.builtin.ir.tree_tables import TreeTables
from glowbridge.backends.builtin.ir.views import View
from glowbridge.graph.custom_ops import CustomCall


@dataclass(eq=False)
class FindTrue(Primitive):
    """Lists the row-major positions at which `mask` is true, as int32s at the start of `out`.

    The int32 `count` gets their number, or one more than `out` holds if they don't fit.
    """

    out: View = field(metadata=WRITTEN)
    count: View = field(metadata=WRITTEN)
    mask: View


@dataclass(eq=False)
class NonMaxSuppression(Primitive):
    """Lists the (image, class, box) of each box that is kept. `count` is as for FindTrue."""

    out: View = field(metadata=WRITTEN)
    count: View = field(metadata=WRITTEN)
    boxes: View  # row-major (images, boxes, 4), with the lower corner first
    scores: View  # (images, classes, boxes)
    most: View  # how many boxes of a class may be kept
    max_overlap: View
    min_score: View | None


@dataclass(eq=False)
class RoiAlign(Producer):
    """Pools samples of `x`, which has contiguous channels, into (regions, y, x, channels)."""

    x: View
    regions: View  # contiguous rows of (x, y, width, height), in pixels
    images: View  # contiguous, valid int32 indices into the batch
    samples: int  # along each axis of a bin, or 0 for about one in each pixel
    is_max: bool


@dataclass(eq=False)
class Trees(Primitive):
    """Walks a tree ensemble for each row of `x`. All three tensors are row-major."""

    scores: View = field(metadata=WRITTEN)
    label: View | None = field(metadata=WRITTEN)  # a classifier's int64 for each row
    x: View
    tables: TreeTables
    aggregate: str
    transform: str
    one_score: str | None  # the meaning of the score, if two classes have only one


@dataclass(eq=False)
class CallFunction(Primitive):
    """Calls a C function of the user's on contiguous tensors, none of which overlap an output."""

    outs: tuple[View, ...]
    inputs: tuple[View | None, ...]
    function: CustomCall

    def writes(self) -> list[View]:
        return list(self.outs)

    def reads(self) -> list[View]:
        return [x for x in self.inputs if x]

    def replace_views(self, change: Callable[[View], View]) -> None:
        self.outs = tuple(map(change, self.outs))
        self.inputs = tuple(x and change(x) for x in self.inputs)
