"""Sorts a tensor's axes into the rows and columns that generated code loops over."""

import math
from collections.abc import Sequence

from glowbridge.backends.builtin.ir.calls import Descriptor
from glowbridge.backends.builtin.ir.views import View

Axes = Sequence[int]


def split(axes: Axes, views: Sequence[View]) -> tuple[Axes, Axes]:
    """Rows and columns: the columns are as many of the last axes as all views step through."""
    for first in range(len(axes)):
        if all(view.pitch(axes[first:]) is not None for view in views):
            return axes[:first], axes[first:]
    return axes, ()


def count(shape: Sequence[int], axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes)


def sizes_descriptor(struct: str, shape: Sequence[int], *groups: Axes) -> Descriptor:
    """A descriptor whose members are the sizes of these groups of axes."""
    return Descriptor(struct, tuple(count(shape, axes) for axes in groups))
