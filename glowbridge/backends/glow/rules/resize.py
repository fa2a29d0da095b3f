"""The Glow rule for Resize, which takes weighted sums of gathered rows, one axis at a time.

Glow's own Resize has one coordinate mode and one way to round. The rows and weights for any mode
are found by resizing a probe tensor with ONNX Runtime.
"""

import functools
import operator

import numpy as np
import onnx_ir as ir

from glowbridge.backends.glow.ops import along_axis, take
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.tensor import FLOAT, Tensor
from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of
from glowbridge.graph.values import constant, integers

_LONGEST_INTERPOLATED = 4096  # The probe is an identity matrix of the axis's length.


@rule("Resize")
def _resize(layer: Layer) -> Tensor:
    x, scales = layer.input(0), layer.constant_input(2, "scales")
    if layer.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise unsupported("a resize that crops")
    if layer.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise unsupported("a resize that keeps the aspect ratio")
    for place, listed in enumerate(layer.attribute("axes") or range(x.rank)):
        axis = listed % x.rank
        scale = float(scales[place]) if scales is not None and scales.size else None
        length, wanted = x.shape[axis], layer.shape[axis]
        if length == wanted and scale in (None, 1):
            continue
        if layer.attribute("mode", "nearest") == "nearest":
            x = take(x, axis, _probe(layer, np.arange(length)[None], wanted, scale)[0].astype(int))
        elif x.dtype != FLOAT or length > _LONGEST_INTERPOLATED:
            raise unsupported(f"interpolating integers, or over {_LONGEST_INTERPOLATED} elements")
        else:
            x = _interpolate(x, axis, _probe(layer, np.eye(length), wanted, scale))
    return x


def _probe(layer: Layer, rows: Array, length: int, scale: float | None) -> Array:
    """Resizes each of the rows to `length`, in the way that the layer resizes one axis."""
    size: list[ir.Value | None] = [None, integers([len(rows), length])]
    if scale is not None:
        size = [constant([1, scale], FLOAT)]
    attributes = {name: layer.attribute(name) for name in layer.node.attributes if name != "axes"}
    probe = layer.builder.op("Resize", constant(rows, FLOAT), None, *size, **attributes)
    if (result := constant_of(probe)) is None:
        raise unsupported("a resize of this size or mode")
    return result


def _interpolate(x: Tensor, axis: int, weights: Array) -> Tensor:
    """Mixes the rows of an axis. `weights[i, j]` is the share of old row `i` in new row `j`."""
    used = np.argsort(weights == 0, axis=0, kind="stable")[: (weights != 0).sum(axis=0).max()]
    columns = np.arange(weights.shape[1])
    terms = (
        take(x, axis, rows) * along_axis(weights[rows, columns], axis, x.rank) for rows in used
    )
    return functools.reduce(operator.add, terms)
