"""Groups a tensor's axes into the rows and columns that generated element-wise code loops over."""

import math
from collections.abc import Sequence

from glowbridge.backends.builtin.ir.calls import Descriptor
from glowbridge.backends.builtin.ir.views import View

Axes = Sequence[int]


def split(axes: Axes, views: Sequence[View]) -> tuple[Axes, Axes]:
    """Returns the row axes and the column axes.

    The columns are as many of the last axes as every view covers with a single stride.
    """
    for first in range(len(axes)):
        if all(view.pitch(axes[first:]) is not None for view in views):
            return axes[:first], axes[first:]
    return axes, ()


def count(shape: Sequence[int], axes: Axes) -> int:
    """Returns the number of elements along these axes."""
    return math.prod(shape[axis] for axis in axes)


def sizes_descriptor(struct: str, shape: Sequence[int], *groups: Axes) -> Descriptor:
    """Returns a descriptor whose members are the sizes of these groups of axes."""
    return Descriptor(struct, tuple(count(shape, axes) for axes in groups))
