"""Decomposes the fused attention, embedding and layer norms from ONNX Runtime's optimizer."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import shape_mismatch
from glowbridge.graph.values import constant, integers
from glowbridge.normalize.extensions.fused import MICROSOFT
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported

_FUSED_EPSILON = 1e-12


@decomposition("", "LayerNormalization")
def _layer_norm(call: Call) -> list[ir.Value]:
    operands = call.input(0), call.input(1), call.optional(2)
    return [call.op("LayerNormalization", *operands, **call.attributes("axis", "epsilon"))]


@decomposition("", "SimplifiedLayerNormalization")
def _simplified_layer_norm(call: Call) -> list[ir.Value]:
    axis, epsilon = call.attribute("axis", -1), call.attribute("epsilon", 1e-5)
    return [_root_mean_square_norm(call, call.input(0), call.input(1), axis, epsilon)]


def _root_mean_square_norm(
    call: Call, x: ir.Value, scale: ir.Value, axis: int, epsilon: float
) -> ir.Value:
    rank = len(shape_of(x))
    if not -rank <= axis < rank:
        raise shape_mismatch([x], f"it has no axis {axis}")
    mean = call.op("ReduceMean", call.op("Mul", x, x), integers(range(axis % rank, rank)))
    root = call.op("Sqrt", call.op("Add", mean, call.scalar(epsilon, x)))
    return call.op("Mul", call.op("Div", x, root), scale)


@decomposition(MICROSOFT, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_layer_norm(call: Call) -> list[ir.Value | None]:
    total, scale = call.op("Add", call.input(0), call.input(1)), call.input(2)
    epsilon = call.attribute("epsilon", _FUSED_EPSILON)
    if call.node.op_type == "SkipLayerNormalization":
        total = call.plus(total, 4)
        y = call.op("LayerNormalization", total, scale, call.optional(3), epsilon=epsilon)
    else:
        total = call.plus(total, 3)
        y = _root_mean_square_norm(call, total, scale, -1, epsilon)
    return [y, None, None, total]


@decomposition(MICROSOFT, "EmbedLayerNormalization")
def embed(call: Call) -> list[ir.Value]:
    """Sums the word, position and segment embeddings, and applies a layer norm."""
    tokens = call.input(0)
    if len(shape_of(tokens)) != 2:
        raise shape_mismatch([tokens], "its tokens should be a batch of sequences")
    batch, length = shape_of(tokens)
    places = call.optional(8) or _positions(call, length, tokens)
    words = call.op("Gather", call.input(2), tokens)
    total = call.op("Add", words, call.op("Gather", call.input(3), places))
    if segments := call.optional(1):
        total = call.op("Add", total, call.op("Gather", call.input(4), segments))
    epsilon = call.attribute("epsilon", _FUSED_EPSILON)
    y = call.op("LayerNormalization", total, call.input(5), call.input(6), epsilon=epsilon)
    lengths = call.op("Expand", constant(0, np.int32), call.builder.sizes([batch], tokens))
    if mask := call.optional(7):
        kept = call.op("Cast", call.op("Equal", mask, call.scalar(1, mask)), to=ir.DataType.INT32)
        lengths = call.op("ReduceSum", kept, integers([1]), keepdims=0)
    return [y, lengths, total]


@decomposition(MICROSOFT, "Attention")
def _attention(call: Call) -> list[ir.Value]:
    packed = call.plus(call.op("MatMul", call.input(0), call.input(1)), 2)
    return attend(call, packed, *map(call.optional, (3, 4, 5)))


def attend(
    call: Call,
    packed: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    offsets: ir.Value | None,
) -> list[ir.Value]:
    """Builds multi-head attention.

    `packed` holds the queries, keys and values side by side. `offsets` are added to the scores.
    """
    for name in ("unidirectional", "do_rotary"):
        if call.attribute(name, 0):
            raise unsupported(name)
    if past:
        raise unsupported("a cache of past keys and values")
    shape, heads = shape_of(packed), call.attribute("num_heads", 0)
    widths = call.attribute("qkv_hidden_sizes", tuple(size // 3 for size in shape[-1:] * 3))
    if len(shape) != 3 or len(widths) != 3 or heads < 1 or min(widths) < heads:
        raise shape_mismatch([packed], f"they aren't queries, keys and values for {heads} heads")
    batch, length, _ = shape
    query, key, value = (
        call.op("Transpose", call.builder.reshape(part, (batch, length, heads, -1)), perm=order)
        for part, order in zip(
            call.builder.split(packed, 2, widths),
            ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]),
            strict=True,
        )
    )
    scale = call.attribute("scale", 0.0) or (widths[0] // heads) ** -0.5
    scores = call.op("Mul", call.op("MatMul", query, key), call.scalar(scale, query))
    if mask:
        penalty = call.scalar(call.attribute("mask_filter_value", -10000.0), query)
        kept = _kept_keys(call, mask, batch, length)
        scores = call.op("Add", scores, call.op("Where", kept, call.scalar(0, query), penalty))
    scores = call.op("Add", scores, offsets) if offsets else scores
    mixed = call.op("MatMul", call.op("Softmax", scores), value)
    joined = call.op("Transpose", mixed, perm=[0, 2, 1, 3])
    return [call.builder.reshape(joined, (batch, length, widths[2]))]


def _kept_keys(call: Call, mask: ir.Value, batch: int, length: int) -> ir.Value:
    """Returns which keys to attend to. The mask has each sequence's length, or a flag per key."""
    shape = shape_of(mask)
    if shape not in ((batch,), (batch, length), (batch, length, length)):
        raise unsupported("a mask of this shape")
    spread = call.builder.reshape(mask, (batch, 1, *(1, 1, *shape[1:])[-2:]))
    least = _positions(call, length, mask) if len(shape) == 1 else constant(0, np.int64)
    return call.op("Greater", spread, call.op("Cast", least, to=mask.dtype))


def _positions(call: Call, length: int, source: ir.Value) -> ir.Value:
    limit = call.builder.reshape(call.builder.sizes([length], source), ())
    return call.op("Range", constant(0, np.int64), limit, constant(1, np.int64))
