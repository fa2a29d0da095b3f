"""The shape rules for nodes whose inputs have open axes, or whose shape operands are lengths.

ONNX's own inference copies an open axis from an input to an output, but it computes no new one, and
it assumes that sizes fit where it can't tell. So each operator needs an entry here that says how
to complete its work. An operator without one is refused, which is always safe.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import onnx
import onnx_ir as ir
import sympy

from glowbridge.graph.lengths import (
    Extent,
    expression_of,
    floor_of,
    lengths_in,
    maximum,
    minimum,
    tabulate,
)
from glowbridge.graph.network import constant_of, shape_of, sizes_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence, sequence_length
from glowbridge.graph.schemas import data_dependent_shape, shape_mismatch
from glowbridge.graph.symbolic.conditions import (
    broadcast,
    cannot_pass,
    require_at_least,
    require_equal,
    require_zero,
)
from glowbridge.graph.symbolic.elements import whole_number
from glowbridge.graph.symbolic.slices import range_length, slice_spans
from glowbridge.graph.traits import ELEMENTWISE, Trait, has_trait, operators_with, weights_shape
from glowbridge.graph.values import input_shape, operand, pad_amounts, required
from glowbridge.graph.windows import auto_pad, per_axis, read_windows, unpadded_windows

Shape = Sequence[int]
# A rule returns the shape of every output, or None if it only checks and ONNX's shapes are right.
_Rule = Callable[[ir.Node], Shape | None]


def open_sizes(node: ir.Node) -> list[int]:
    """Returns the extents in the shapes of the node's inputs, and among their elements."""
    values = [value for value in node.inputs if value is not None]
    elements = (sizes_of(value) or () for value in values if value.const_value is None)
    sizes = (size for row in (*map(shape_of, values), *elements) for size in row)
    return [size for size in sizes if isinstance(size, Extent)]


def infer_shapes(node: ir.Node, inferred: Sequence[onnx.TypeProto]) -> list[Shape]:
    """Returns the shapes of the node's outputs, given the types that ONNX inferred for them."""
    if node.op_type == "Split":
        return _split(node)
    has_open_axis = any(isinstance(n, Extent) for x in node.inputs if x for n in shape_of(x))
    if node.domain or (node.op_type not in _RULES and has_open_axis):
        raise cannot_pass(open_sizes(node))
    if (shape := _RULES.get(node.op_type, _as_inferred)(node)) is not None:
        return [shape] * len(node.outputs)
    known = {str(size): size for size in open_sizes(node)}
    tensors = [output.tensor_type for output in inferred]
    names = [d.dim_param for x in tensors for d in x.shape.dim if not d.HasField("dim_value")]
    if not all(x.HasField("shape") for x in tensors) or not all(name in known for name in names):
        raise cannot_pass(open_sizes(node))
    return [[known.get(dim.dim_param, dim.dim_value) for dim in x.shape.dim] for x in tensors]


def _as_inferred(_node: ir.Node) -> None:
    return None


def _sizes(node: ir.Node, index: int) -> list[int]:
    sizes = sizes_of(required(operand(node, index)))
    if sizes is None:
        raise data_dependent_shape()
    return list(sizes)


def _shapes(node: ir.Node) -> list[Shape]:
    return [shape_of(value) for value in node.inputs if value is not None]


def _axis(node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % max(len(input_shape(node)), 1)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _checked(sizes: Shape) -> Shape:
    for size in sizes:
        require_at_least(size, 0, "the size of its output")
    return sizes


def _fixed(*axes: int) -> _Rule:
    """Makes the rule of a layer whose parameters belong to these axes of its first input."""

    def rule(node: ir.Node) -> None:
        first, *others = _shapes(node)
        sizes = [*(first[axis] for axis in axes), *(size for shape in others for size in shape)]
        _require_fixed(sizes)

    return rule


def _require_fixed(sizes: Shape) -> None:
    if lengths_in(sizes):
        raise cannot_pass(sizes)


def _parameters_broadcast(node: ir.Node) -> None:
    for full, size in zip(broadcast(_shapes(node))[::-1], input_shape(node)[::-1], strict=False):
        require_equal(size, full, "the sizes of its input and its parameters")


def _reshape(node: ir.Node) -> Shape:
    old, new = input_shape(node), _sizes(node, 1)
    if not node.attributes.get_int("allowzero", 0):
        new = [
            old[axis] if size == 0 and axis < len(old) else size for axis, size in enumerate(new)
        ]
    total, rest = math.prod(old), math.prod(_checked([size for size in new if size != -1]))
    if new.count(-1) > 1 or (-1 in new and rest == 0):
        raise shape_mismatch(node.inputs[:1], f"they don't fill the shape {new}")
    if -1 in new:
        require_zero(total % rest, f"its {total} elements don't always divide into parts of {rest}")
    new = [total // rest if size == -1 else size for size in new]
    require_equal(total, math.prod(new), "the numbers of elements before and after it")
    return new


def _flatten(node: ir.Node) -> Shape:
    shape, axis = input_shape(node), node.attributes.get_int("axis", 1)
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def _squeeze(node: ir.Node) -> Shape:
    """Without axes, ONNX also removes an open axis when it happens to have the size 1."""
    shape = input_shape(node)
    if operand(node, 1) is None:
        for size in shape:
            if isinstance(size, Extent):
                require_at_least(size, 2, "an axis that it keeps")
        return [size for size in shape if size != 1]
    axes = {axis % len(shape) for axis in _sizes(node, 1)}
    for axis in axes:
        require_zero(shape[axis] - 1, f"it can't remove an axis of size {shape[axis]}")
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _concat(node: ir.Node) -> Shape:
    axis, (first, *others) = _axis(node, 0), _shapes(node)
    for shape in others:
        for a, b in zip(_with(first, axis, 0), _with(shape, axis, 0), strict=True):
            require_equal(a, b, "the other axes of its inputs")
    return _with(first, axis, sum(shape[axis] for shape in (first, *others)))


def _split(node: ir.Node) -> list[Shape]:
    axis, shape, count = _axis(node, 0), input_shape(node), len(node.outputs)
    if operand(node, 1) is None:
        part = -(-shape[axis] // count)
        sizes = [*[part] * (count - 1), shape[axis] - part * (count - 1)]
    else:
        sizes = _sizes(node, 1)
    require_equal(shape[axis], sum(_checked(sizes)), "its input and the sum of its parts")
    return [_with(shape, axis, size) for size in sizes[:count]]


def _slice(node: ir.Node) -> Shape:
    spans = slice_spans(node)
    if spans is None:
        raise data_dependent_shape()
    return [spans[axis].count if axis in spans else n for axis, n in enumerate(input_shape(node))]


def _pad(node: ir.Node) -> Shape:
    amounts, mode = pad_amounts(node, sizes_of), node.attributes.get_string("mode", "constant")
    if amounts is None:
        raise data_dependent_shape()
    axes = list(zip(input_shape(node), amounts, strict=True))
    for size, ends in axes:
        for amount in ends:
            if amount > 0 and mode != "constant":
                least = amount + 1 if mode == "reflect" else 1
                require_at_least(size, least, "the axis that it pads")
    return _checked([size + before + after for size, (before, after) in axes])


def _range(node: ir.Node) -> Shape:
    bounds = [whole_number(required(value)) for value in node.inputs]
    start, limit, step = bounds
    if start is None or limit is None or step is None:
        raise data_dependent_shape()
    if isinstance(step, Extent) or step == 0:
        raise cannot_pass(open_sizes(node))
    return [range_length(start, limit, step)]


def _gather(node: ir.Node) -> None:
    size = input_shape(node)[_axis(node, 0)]
    if any(length.is_computed for length in lengths_in([size])):
        return  # Only the data shows if an index fits, so the bundle checks that when it runs.
    indices = sizes_of(required(node.inputs[1])) or ()
    if indices and not lengths_in(indices):
        indices = (min(indices), max(indices))
    for index in indices:
        require_at_least(size, maximum(index + 1, -index), "the axis that it indexes")


def _by_elements(node: ir.Node) -> None:
    data, indices, *updates = _shapes(node)
    for axis, (size, count) in enumerate(zip(data, indices, strict=False)):
        if axis != _axis(node, 0):
            require_at_least(size, count, "an axis of its data")
    for shape in updates:
        _require_same(indices, shape, "the shapes of its indices and its updates")


def _gather_nd(node: ir.Node) -> None:
    (data, indices), batch = _shapes(node), node.attributes.get_int("batch_dims", 0)
    _require_same(data[:batch], indices[:batch], "the batch axes of its inputs")


def _scatter_nd(node: ir.Node) -> None:
    data, (*positions, depth), updates = _shapes(node)
    _require_fixed([depth])
    _require_same([*positions, *data[depth:]], updates, "the sizes of its indices and its updates")


def _require_same(first: Shape, second: Shape, what: str) -> None:
    require_equal(len(first), len(second), f"the numbers of {what}")
    for a, b in zip(first, second, strict=True):
        require_equal(a, b, what)


def _top_k(node: ir.Node) -> Shape:
    axis, shape, [count] = _axis(node, -1), input_shape(node), _checked(_sizes(node, 1))
    require_at_least(shape[axis], count, "the axis that it selects from")
    return _with(shape, axis, count)


def _one_hot(node: ir.Node) -> Shape:
    shape, depth = list(input_shape(node)), whole_number(required(node.inputs[1]))
    if depth is None:
        raise data_dependent_shape()
    _require_fixed(input_shape(node, 2))
    shape.insert(node.attributes.get_int("axis", -1) % (len(shape) + 1), depth)
    return _checked(shape)


def _matmul(node: ir.Node) -> Shape:
    a, b = input_shape(node), weights_shape(node)
    require_equal(a[-1], b[-2:][0], "the sizes that it sums over")
    return [*broadcast([a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:]]


def _gemm(node: ir.Node) -> Shape:
    a, b, *bias = _shapes(node)
    rows, left = a[::-1] if node.attributes.get_int("transA", 0) else a
    right, columns = b[::-1] if node.attributes.get_int("transB", 0) else b
    require_equal(left, right, "the sizes that it sums over")
    broadcast([(rows, columns), *bias])
    return rows, columns


def _einsum(node: ir.Node) -> Shape:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    sources, arrow, target = equation.partition("->")
    sizes: dict[str, list[Shape]] = {"...": [()]}
    for term, shape in zip(sources.split(","), _shapes(node), strict=True):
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


def _windowed(node: ir.Node) -> Shape:
    batch, channels, *sizes = input_shape(node)
    taps = node.attributes.get_ints("kernel_shape", ())
    if has_trait(node, Trait.CONVOLUTION):
        _fixed(1)(node)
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
        require_at_least(minimum(size, count), 1, "the number of windows in its input")
    return batch, channels, *counts


def _conv_transpose(node: ir.Node) -> Shape:
    _fixed(1)(node)
    (batch, _, *sizes), (_, channels, *taps) = input_shape(node), weights_shape(node)
    if "output_shape" in node.attributes:
        _require_fixed(sizes)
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


def _resize(node: ir.Node) -> Shape:
    shape, text = list(input_shape(node)), node.attributes.get_string
    axes = node.attributes.get_ints("axes") or range(len(shape))
    is_cropped = text("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or text("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise cannot_pass(open_sizes(node))
    if operand(node, 3) is not None:
        sizes = _sizes(node, 3)
    elif (scales := constant_of(operand(node, 2))) is not None:
        sizes = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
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


def _depth_to_space(node: ir.Node) -> Shape:
    _fixed(1)(node)
    (batch, channels, *sizes), block = input_shape(node), node.attributes.get_int("blocksize", 1)
    return batch, channels // block**2, *(size * block for size in sizes)


def _space_to_depth(node: ir.Node) -> Shape:
    (batch, channels, *sizes), block = input_shape(node), node.attributes.get_int("blocksize", 1)
    for size in sizes:
        require_zero(size % block, f"its blocks of {block} don't always fill the size {size}")
    return batch, channels * block**2, *(size // block for size in sizes)


def _stft(node: ir.Node) -> Shape:
    (batch, samples, _), [step] = input_shape(node), _sizes(node, 1)
    [frame] = input_shape(node, 2) if operand(node, 3) is None else _sizes(node, 3)
    _require_fixed([step, frame])
    require_at_least(samples, frame, "its signal")
    bins = frame // 2 + 1 if node.attributes.get_int("onesided", 1) else frame
    return batch, (samples - frame) // step + 1, bins, 2


def _recurrent(node: ir.Node) -> None:
    require_at_least(sequence_length(node), 1, "its sequence")
    layer = Recurrence.of(node)
    require_equal(shape_of(layer.x)[2], shape_of(layer.input_weights)[2], "its numbers of features")


def _sampled(node: ir.Node) -> None:
    """GridSample has a grid for each image, and RoiAlign an image's index for each box."""
    first, second = _shapes(node)[-2:]
    _require_fixed(input_shape(node, 1)[-1:])
    require_equal(first[0], second[0], "the first axes of its last two inputs")


def _reverse_sequence(node: ir.Node) -> None:
    batch = input_shape(node)[node.attributes.get_int("batch_axis", 1)]
    _require_same([batch], input_shape(node, 1), "its batch size and its number of lengths")


def _tile(node: ir.Node) -> Shape:
    return [a * b for a, b in zip(input_shape(node), _checked(_sizes(node, 1)), strict=True)]


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, lambda node: broadcast(_shapes(node))),
    **_each("BitShift BitwiseAnd BitwiseOr BitwiseXor", lambda node: broadcast(_shapes(node))),
    **dict.fromkeys(operators_with(Trait.REDUCTION), _as_inferred),
    **_each(
        """Shape Size Transpose Unsqueeze Softmax LogSoftmax Hardmax LpNormalization ArgMax ArgMin
        CumSum Trilu EyeLike BitwiseNot GlobalAveragePool GlobalMaxPool GlobalLpPool LRN
        RandomNormalLike RandomUniformLike Multinomial""",
        _as_inferred,
    ),
    **_each("BatchNormalization InstanceNormalization", _fixed(1)),
    **_each("QuantizeLinear DequantizeLinear", _fixed()),
    **_each("LayerNormalization PRelu", _parameters_broadcast),
    # Data movement.
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Concat": _concat,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Expand": lambda node: broadcast([input_shape(node), _checked(_sizes(node, 1))]),
    "ConstantOfShape": lambda node: _checked(_sizes(node, 0)),
    "Range": _range,
    "Gather": _gather,
    **_each("GatherElements ScatterElements", _by_elements),
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
    "ReverseSequence": _reverse_sequence,
    "OneHot": _one_hot,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    # Products and windows.
    **dict.fromkeys(operators_with(Trait.MATMUL), _matmul),
    "Gemm": _gemm,
    "Einsum": _einsum,
    **dict.fromkeys(operators_with(Trait.CONVOLUTION | Trait.POOL), _windowed),
    "ConvTranspose": _conv_transpose,
    "Resize": _resize,
    "STFT": _stft,
    **_each("GridSample RoiAlign", _sampled),
    **dict.fromkeys(RECURRENT_OPERATORS, _recurrent),
}
