"""The QDQ fusion rule for LayerNormalization."""

import math

import numpy as np
import onnx_ir as ir

from glowbridge.graph.editor import derived_node
from glowbridge.graph.integer_layers import NORMALIZED_BITS, QuantizedNormalization
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import shape_of
from glowbridge.graph.values import dtype_of
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.values import SCALE_TOO_SMALL, CannotFuse, OutputSpec

_MAX_COUNT = 2**14
_MIN_GAIN_BITS = 11  # With fewer, rounding the gains or the normalized values could cost a level.


def fuse_layer_normalization(context: FusionContext, node: ir.Node, output: OutputSpec) -> ir.Value:
    x = context.activation(node.inputs[0])
    gain, offset = context.real_constant(node.inputs[1]), context.bias(node)
    if gain is None or len(node.outputs) > 1:
        raise CannotFuse("its scale is only known at run time, or its statistics are read")
    sizes = shape_of(x.integers)[node.attributes.get_int("axis", -1) :]
    if lengths_in(sizes) or (count := math.prod(sizes)) > _MAX_COUNT:
        raise CannotFuse(f"it normalizes a run-time length, or over {_MAX_COUNT:,} values at once")

    # The variance is computed times `count**2`, in levels, and with all the bits that fit.
    epsilon = node.attributes.get_float("epsilon", 1e-5) * (count / float(x.params.scale)) ** 2
    largest = (count * 256 ** dtype_of(x.integers).itemsize / 2) ** 2 + epsilon
    root_bits = (61 - math.frexp(largest)[1]) // 2
    if root_bits < 0 or not epsilon >= 0:
        raise CannotFuse("its epsilon is negative, or far larger than its input")

    gain, offset = gain / output.scale, offset / output.scale
    gain_size, offset_size = (math.frexp(np.abs(a).max())[1] for a in (gain, offset))
    gain_bits = min(30 - gain_size, 60 - NORMALIZED_BITS - offset_size, 30)
    if gain_bits < _MIN_GAIN_BITS or not (np.isfinite(gain).all() and np.isfinite(offset).all()):
        raise CannotFuse(SCALE_TOO_SMALL)
    shift = NORMALIZED_BITS + gain_bits
    record = QuantizedNormalization(
        root_bits,
        max(round(epsilon * 4**root_bits), 1),
        np.asarray(np.rint(gain * 2**gain_bits), np.int32),
        np.asarray(np.rint(offset * 2**shift), np.int64),
        shift,
        output.clamp,
    )
    layer = derived_node(node, node.op_type, [x.integers], output.dtype, node.attributes)
    return context.emit(layer, record)
