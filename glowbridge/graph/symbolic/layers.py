"""The shape rules of products, windows, resizing and recurrent layers."""

from fractions import Fraction

import numpy as np
import onnx_ir as ir
import sympy

from glowbridge.graph.lengths import (
    Extent,
    expression_of,
    floor_of,
    lengths_in,
    minimum,
    tabulate,
)
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.recurrence import Recurrence, sequence_length
from glowbridge.graph.schemas import data_dependent_shape
from glowbridge.graph.symbolic.conditions import (
    broadcast,
    cannot_pass,
    require_at_least,
    require_equal,
)
from glowbridge.graph.symbolic.elements import follows_from_lengths
from glowbridge.graph.symbolic.operands import (
    Shape,
    input_shapes,
    open_sizes,
    operand_sizes,
    require_fixed,
)
from glowbridge.graph.traits import Trait, has_trait, weights_shape
from glowbridge.graph.values import input_shape, operand
from glowbridge.graph.windows import auto_pad, per_axis, read_windows, unpadded_windows


def parameters_broadcast(node: ir.Node) -> None:
    for full, size in zip(
        broadcast(input_shapes(node))[::-1], input_shape(node)[::-1], strict=False
    ):
        require_equal(size, full, "the sizes of its input and its parameters")


def matmul(node: ir.Node) -> Shape:
    a, b = input_shape(node), weights_shape(node)
    require_equal(a[-1], b[-2:][0], "the sizes that it sums over")
    return [*broadcast([a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:]]


def gemm(node: ir.Node) -> Shape:
    a, b, *bias = input_shapes(node)
    rows, left = a[::-1] if node.attributes.get_int("transA", 0) else a
    right, columns = b[::-1] if node.attributes.get_int("transB", 0) else b
    require_equal(left, right, "the sizes that it sums over")
    broadcast([(rows, columns), *bias])
    return rows, columns


def einsum(node: ir.Node) -> Shape:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    sources, arrow, target = equation.partition("->")
    sizes: dict[str, list[Shape]] = {"...": [()]}
    for term, shape in zip(sources.split(","), input_shapes(node), strict=True):
        before, _, after = term.partition("...")
        end = len(shape) - len(after)
        sizes["..."].append(shape[len(before) : end])
        for label, size in zip(before + after, (*shape[: len(before)], *shape[end:]), strict=True):
            sizes.setdefault(label, []).append([size])
    if not arrow:
        target = "..." + "".join(sorted(x for x in sizes if x != "..." and sources.count(x) == 1))
    whole = {label: broadcast(shapes) for label, shapes in sizes.items()}
    before, ellipsis, after = target.partition("...")
    return [size for label in (*before, ellipsis, *after) if label for size in whole[label]]


def windowed(node: ir.Node) -> Shape:
    batch, channels, *sizes = input_shape(node)
    taps = node.attributes.get_ints("kernel_shape", ())
    if has_trait(node, Trait.CONVOLUTION):
        require_fixed([input_shape(node)[1], *weights_shape(node)])
        channels, _, *taps = weights_shape(node)
    windows = unpadded_windows(node, taps)
    if auto_pad(node) in ("SAME_UPPER", "SAME_LOWER"):
        counts = [-(-size // window.stride) for size, window in zip(sizes, windows, strict=True)]
    else:
        counts = []
        for size, window, end_pad in zip(sizes, *read_windows(node, taps), strict=True):
            room = size + window.pad + end_pad - window.span()
            count = room // window.stride + 1
            if node.attributes.get_int("ceil_mode", 0):  # No window may start in the end's padding.
                count = minimum(
                    -(-room // window.stride) + 1, -(-(size + window.pad) // window.stride)
                )
            counts.append(count)
    for size, count in zip(sizes, counts, strict=True):
        require_at_least(count, 1, "the number of windows in its input")
        require_at_least(size, 1, "each axis of its input")
    return batch, channels, *counts


def conv_transpose(node: ir.Node) -> Shape:
    require_fixed([input_shape(node)[1], *weights_shape(node)])
    (batch, _, *sizes), (_, channels, *taps) = input_shape(node), weights_shape(node)
    if "output_shape" in node.attributes:
        require_fixed(sizes)
        counts = list(node.attributes.get_ints("output_shape", ()))[-len(sizes) :]
    elif auto_pad(node) in ("SAME_UPPER", "SAME_LOWER"):
        counts = [n * w.stride for n, w in zip(sizes, unpadded_windows(node, taps), strict=True)]
    else:
        extras = per_axis(node, "output_padding", 0, len(sizes))
        axes = zip(sizes, extras, *read_windows(node, taps), strict=True)
        counts = [w.span(size) + extra - w.pad - end_pad for size, extra, w, end_pad in axes]
    for size in (*sizes, *counts):
        require_at_least(size, 1, "each axis of its input and its output")
    return batch, channels * node.attributes.get_int("group", 1), *counts


def resize(node: ir.Node) -> Shape:
    shape, text = list(input_shape(node)), node.attributes.get_string
    axes = node.attributes.get_ints("axes") or range(len(shape))
    is_cropped = text("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or text("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise cannot_pass(open_sizes(node))
    if operand(node, 3) is not None:
        sizes = operand_sizes(node, 3)
    elif (scales := constant_of(operand(node, 2))) is not None:
        sizes = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    elif follows_from_lengths(operand(node, 2)):
        raise cannot_pass(open_sizes(node))
    else:
        raise data_dependent_shape()
    for axis, size in zip(axes, sizes, strict=True):
        if size != shape[axis]:
            require_at_least(minimum(size, shape[axis]), 1, "each axis that it resizes")
        shape[axis] = size
    return shape


def _scaled(size: int, scale: np.float32) -> int:
    """Returns `floor(size * scale)`, if a simple fraction gives what float32 arithmetic does."""
    if not isinstance(size, Extent):
        return int(np.float32(size) * scale)
    ratio = sympy.Rational(Fraction(float(scale)).limit_denominator(1 << 16))
    result, lengths = floor_of(expression_of(size) * ratio), lengths_in([size])
    before, after = tabulate(size, lengths), tabulate(result, lengths)
    if before is None:
        is_exact = ratio == sympy.Rational(float(scale)) and max(size * ratio.p, size) <= 1 << 24
    else:
        is_exact = (np.floor(before.astype(np.float32) * scale) == after).all()
    if not is_exact:
        raise cannot_pass([size])
    return result


def dft(node: ir.Node) -> Shape:
    *shape, parts = input_shape(node)
    [axis] = [-2] if operand(node, 2) is None else operand_sizes(node, 2)
    require_fixed([axis, parts])
    axis %= len(shape) + 1
    inverse, onesided = (node.attributes.get_int(name, 0) for name in ("inverse", "onesided"))
    default = 2 * (shape[axis] - 1) if inverse and onesided else shape[axis]
    [length] = [default] if operand(node, 1) is None else operand_sizes(node, 1)
    require_fixed([shape[axis], length])
    shape[axis] = length // 2 + 1 if onesided and not inverse else length
    return *shape, 1 if inverse and onesided else 2


def stft(node: ir.Node) -> Shape:
    (batch, samples, _), [step] = input_shape(node), operand_sizes(node, 1)
    [frame] = input_shape(node, 2) if operand(node, 3) is None else operand_sizes(node, 3)
    require_fixed([step, frame])
    require_at_least(samples, frame, "its signal")
    bins = frame // 2 + 1 if node.attributes.get_int("onesided", 1) else frame
    return batch, (samples - frame) // step + 1, bins, 2


def recurrent(node: ir.Node) -> None:
    require_at_least(sequence_length(node), 1, "its sequence")
    layer = Recurrence.of(node)
    require_equal(shape_of(layer.x)[2], shape_of(layer.input_weights)[2], "its numbers of features")


def sampled(node: ir.Node) -> None:
    """GridSample has a grid for each image, and RoiAlign an image's index for each box."""
    first, second = input_shapes(node)[-2:]
    require_fixed(input_shape(node, 1)[-1:])
    require_equal(first[0], second[0], "the first axes of its last two inputs")
