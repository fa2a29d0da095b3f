"""Works out how far a kernel's result may overlap its input in memory, for the memory planner.

The convolution, matmul and channelwise kernels write their result's rows (pixels) in order, a block
at a time. While one reads for row `r`, it has written no row from `r + block` on. So the result can
overwrite the part of the input that is no longer needed, if it starts far enough before it.
"""

from collections.abc import Sequence

import numpy as np

from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.views import View, is_static
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.graph.windows import Window


def allow_overlap(
    call: Call, x: View, out: View, windows: Sequence[Window], block: int, context: Context
) -> Call:
    """Records on the call that `out` may overlap `x`, if that is safe and the goal is size.

    Both are (batch, *spatial, channels), with one window for each spatial axis.
    """
    in_order = out.is_contiguous and out.covers_buffer and min(x.strides) >= 0
    read_once = sum(view.buffer is x.buffer for view in call.views()) == 1
    is_fixed = is_static(x.offset, *(window.pad for window in windows))
    if not context.for_speed and in_order and read_once and is_fixed:
        call.may_overlap = x, max(_min_distance(x, out, windows, block), 0)
    return call


def _min_distance(x: View, out: View, windows: Sequence[Window], block: int) -> int:
    """Returns how many bytes before the buffer of `x` the result must start.

    That is the most, over all rows, by which the end of what is written passes the first read. Both
    positions are sums over the axes, so the worst case can be found for each axis separately.
    """
    read, written = x.dtype.itemsize, out.dtype.itemsize
    distance = block * int(out.shape[-1]) * written - x.offset * read
    for axis, window in enumerate([Window(), *windows]):
        outputs = np.arange(out.shape[axis], dtype=np.int64)
        first_read = np.maximum(outputs * window.stride - window.pad, 0)
        gaps = outputs * out.strides[axis] * written - first_read * x.strides[axis] * read
        distance += int(gaps.max())
    return distance
