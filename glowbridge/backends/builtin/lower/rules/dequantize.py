"""The lowering rule for DequantizeLinear, and helpers that read scales and zero points.

Constant 8-bit weights are not expanded here. They stay an `Int8Constant` until they are packed.
"""

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.views import FLOAT, INT8, Buffer, Shape, View
from glowbridge.backends.builtin.lower.rules.gather import take
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule


def parameter(layer: Layer, index: int, shape: Shape, axis: int) -> View | None:
    """Return the optional scale or zero point `index`, made to broadcast against `shape`."""
    view = layer.optional_input(index)
    if view is None or view.size == 1:
        return view and view.permute(())
    block, given = layer.attribute("block_size", 0), view.shape
    if -len(shape) <= axis < len(shape):
        length = shape[axis]
        if block > 0 and view.rank == len(shape) and given[axis] == -(-length // block):
            layer.require_static(length, what="number of blocks")
            view = take(layer.build, view, np.arange(length) // block, axis % len(shape))
        elif view.rank == 1:
            view = view.expand_rank(len(shape) - axis % len(shape))
        pairs = zip(view.shape[::-1], shape[::-1], strict=False)
        if view.rank <= len(shape) and all(own in (1, full) for own, full in pairs):
            return view
    raise invalid_layer(f"its scale or zero point {given} doesn't fit axis {axis} of {shape}")


def scale_of(layer: Layer, index: int, shape: Shape, axis: int) -> View:
    """Like `parameter`, for an input that is required."""
    return parameter(layer, index, shape, axis) or layer.input(index)


@rule("DequantizeLinear", lengths=True)
def _dequantize(layer: Layer) -> View:
    x, axis = layer.input(0), layer.attribute("axis", 1)
    zero = parameter(layer, 2, x.shape, axis) or constant(np.zeros((), x.dtype))
    scale = scale_of(layer, 1, x.shape, axis)
    if x.dtype.itemsize == 1 and all(view.is_constant for view in (x, zero, scale)):
        parts = [view.broadcast(x.shape) for view in (_as_int8(x), _as_int8(zero), scale)]
        return View.dense(Buffer(FLOAT, x.size, "constant", int8_parts=parts), x.shape)
    if x.is_constant and zero.is_constant:
        # Weights stay constants, so that they can be packed ahead of time.
        levels = constant(np.subtract(x.array(), zero.array(), dtype=FLOAT))
    else:
        levels = layer.build.map(f.cast(load(x), FLOAT) - f.cast(load(zero), FLOAT), x.shape)
    if levels.is_constant and scale.is_constant:
        with np.errstate(all="ignore"):
            return constant(np.asarray(levels.array() * scale.array()))
    return layer.map(load(levels) * load(scale))


def _as_int8(view: View) -> View:
    """Subtracting 128 from both the values and the zero point leaves their difference as it is."""
    if view.dtype == INT8:
        return view
    return constant(np.subtract(view.array(), 128, dtype=np.int16).astype(INT8))
