"""The cores of `micro.hpp` and its siblings, and the panels of weights that they read."""

from dataclasses import dataclass

import numpy as np

from glowbridge.backends.builtin.ir.views import INT32
from glowbridge.core.arrays import Array
from glowbridge.graph.integer_layers import MULTIPLIER_BITS, FixedPointMultiplier
from glowbridge.targets import Target

SPARE_BITS = 31 - MULTIPLIER_BITS  # below a multiplier, once it fills an int32
MIN_SHIFT = 33 - SPARE_BITS  # that `gb::rescale` can do


@dataclass(frozen=True)
class Layout:
    """Of a panel. `order` rearranges each whole block of its weights, and `lanes` its int32s."""

    width: int
    order: tuple[int, ...] = (0,)
    lanes: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Microkernel:
    struct: str
    rows: int
    group: int  # a dense layer's depth is a multiple of this
    dense: Layout
    depthwise: Layout
    room_bytes: int = 0  # that `prepare` takes for each element of the rows
    unrolled_taps: tuple[int, ...] = ()
    reads_whole_groups: bool = True  # of a row, even past its length


_PAIRED = (0, 1, 4, 5, 2, 3, 6, 7)
_BY_FILTER = tuple(4 * step + column for column in range(4) for step in range(16))
_PLAIN = Microkernel("GenericMicrokernel", 4, 1, Layout(4), Layout(4))
_CORES = {
    "thumb": Microkernel("ThumbMicrokernel", 4, 4, Layout(1), _PLAIN.depthwise, room_bytes=4),
    "dsp": Microkernel(
        "DspMicrokernel",
        4,
        4,
        Layout(2, _PAIRED),
        Layout(4, _PAIRED),
        room_bytes=2,
        unrolled_taps=(9,),
    ),
    "helium": Microkernel(
        "HeliumMicrokernel",
        8,
        16,
        Layout(4, _BY_FILTER),
        Layout(8, lanes=(0, 2, 4, 6, 1, 3, 5, 7)),
        unrolled_taps=(9,),
        reads_whole_groups=False,
    ),
}


def microkernel_for(target: Target) -> Microkernel | None:
    """None where the kernels over vectors do better."""
    return _CORES.get(target.dot, _PLAIN if target.lanes == 1 else None)


def first_shifts(factor: FixedPointMultiplier) -> Array:
    """To the left, of the sums, which leaves the rest of each factor to `gb::rescale`."""
    shifts: Array = np.maximum(MIN_SHIFT - factor.shift, 0) - factor.pre_shift
    return shifts


def pack_panels(
    weights: Array, bias: Array, factor: FixedPointMultiplier, zero: int, layout: Layout
) -> Array:
    """From int8 (depth, groups, filters), and the other arrays' one number for each filter."""
    depth, groups, filters = weights.shape
    starts = np.minimum(np.arange(0, filters, layout.width), filters - layout.width)
    columns = np.add.outer(np.add.outer(np.arange(groups) * filters, starts), range(layout.width))
    columns = columns.reshape(-1, layout.width)

    shift = np.maximum(factor.shift - MIN_SHIFT, 0)
    multipliers = factor.multiplier << SPARE_BITS | first_shifts(factor) % 2**SPARE_BITS
    endings = (2 * zero + 1) << shift << 8 | shift + 1
    bias, multipliers, endings = (
        _rearranged(numbers[columns].astype(INT32), layout.lanes)
        for numbers in (bias, multipliers, endings)
    )
    panels = weights.reshape(depth, -1)[:, columns].swapaxes(0, 1).reshape(len(columns), -1)
    words = _rearranged(panels, layout.order).view(INT32)
    return np.concatenate([bias, words, multipliers, endings], axis=1)


def _rearranged(rows: Array, order: tuple[int, ...]) -> Array:
    places = np.arange(rows.shape[1])
    blocks = places[: len(places) - len(places) % len(order)].reshape(-1, len(order))
    blocks[...] = blocks[:, order]
    return np.ascontiguousarray(rows[:, places])
