"""Decomposes ONNX Runtime's operators on weights that are quantized in blocks.

`MatMulNBits` and `GatherBlockQuantized` become a blocked DequantizeLinear of a constant, followed
by the float operator. Weights of 2 bits are held in 4.
"""

import math

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, integers
from glowbridge.normalize.extensions.fused import MICROSOFT
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported

_INT4, _UINT4 = ir.DataType.INT4.numpy(), ir.DataType.UINT4.numpy()
_SCALES, _ZERO_POINTS, _GROUPS, _BIAS = 2, 3, 4, 5  # the inputs of MatMulNBits


@decomposition(MICROSOFT, "MatMulNBits")
def _matmul(call: Call) -> list[ir.Value]:
    x, bits, block = call.input(0), _bits(call), _block_size(call, default=0)
    depth, columns = call.attribute("K", 0), call.attribute("N", 0)
    if call.attribute("weight_prepacked", 0):
        raise unsupported("weights that are packed for a GPU")
    if min(depth, columns) <= 0 or shape_of(x)[-1:] != (depth,):
        raise Refusal(f"its K of {depth} and N of {columns} don't fit its input {shape_of(x)}")
    blocks = -(-depth // block)
    packed = _matrix(call, 1, "weights", columns, blocks * block * bits // 8)
    levels = _unpack(packed, bits)[:, :depth]
    scales = _matrix(call, _SCALES, "scales", columns, blocks)
    exact = _zero_points(call, bits, columns, blocks)
    zeros = np.rint(np.nan_to_num(exact)).clip(0, 2**bits - 1)
    if call.optional(_GROUPS) is not None:
        groups = _constant(call, _GROUPS, "group indices").reshape(-1)[:depth]
        if not np.array_equal(groups, np.arange(depth) // block):
            raise unsupported("a g_idx that reorders its blocks")

    dtype = np.uint8 if bits == 8 else _UINT4
    operands = constant(levels, dtype), constant(scales), constant(zeros.astype(np.uint8), dtype)
    weights = call.op("DequantizeLinear", *operands, axis=1, block_size=block)
    y = call.op("MatMul", x, call.op("Transpose", weights))
    if (zeros != exact).any():
        # ONNX's zero points are whole numbers. The rest of one multiplies the sum of its block.
        rest = constant(((zeros - exact) * scales).T, scales.dtype)
        y = call.op("Add", y, call.op("MatMul", _block_sums(call, x, block), rest))
    return [call.plus(y, _BIAS)]


def _zero_points(call: Call, bits: int, columns: int, blocks: int) -> Array:
    """Returns MatMulNBits' zero points as floats, whether they are absent, packed or floats."""
    if (given := call.optional(_ZERO_POINTS)) is None:
        return np.full((columns, blocks), 2 ** (bits - 1), np.float32)
    if given.dtype != ir.DataType.UINT8:
        return _matrix(call, _ZERO_POINTS, "zero points", columns, blocks).astype(np.float32)
    packed = _matrix(call, _ZERO_POINTS, "zero points", columns, -(-blocks * bits // 8))
    return _unpack(packed, bits)[:, :blocks].astype(np.float32)


def _block_sums(call: Call, x: ir.Value, block: int) -> ir.Value:
    *outer, depth = shape_of(x)
    if missing := -depth % block:
        x = call.op("Pad", x, integers([*[0] * (2 * len(outer) + 1), missing]))
    split = call.builder.reshape(x, (*outer, (depth + missing) // block, block))
    return call.op("ReduceSum", split, integers([-1]), keepdims=0)


@decomposition(MICROSOFT, "GatherBlockQuantized")
def _gather(call: Call) -> list[ir.Value]:
    levels, scales = _constant(call, 0, "data"), _constant(call, 2, "scales")
    zeros = None if call.optional(3) is None else _constant(call, 3, "zero points")
    if levels.dtype not in (np.uint8, _INT4, _UINT4):
        raise unsupported(f"data of the type {levels.dtype}")
    if levels.dtype == np.uint8:
        bits = _bits(call)
        dtype = np.uint8 if bits == 8 else _UINT4
        levels = _unpack(levels, bits).astype(dtype)
        if zeros is None:
            zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8).astype(dtype)
        else:
            zeros = _unpack(zeros, bits)[..., : scales.shape[-1]].astype(dtype)
    operands = constant(levels), constant(scales), None if zeros is None else constant(zeros)
    layout = {"axis": call.attribute("quantize_axis", 1), "block_size": _block_size(call, 128)}
    table = call.op("DequantizeLinear", *operands, **layout)
    return [call.op("Gather", table, call.input(1), axis=call.attribute("gather_axis", 0))]


def _bits(call: Call) -> int:
    if (bits := call.attribute("bits", 4)) not in (2, 4, 8):
        raise unsupported(f"{bits} bits")
    return bits


def _block_size(call: Call, default: int) -> int:
    if (block := call.attribute("block_size", default)) <= 0 or block % 8:
        raise Refusal(f"its block_size of {block} is not a positive multiple of 8")
    return block


def _constant(call: Call, index: int, what: str) -> Array:
    if (content := constant_of(call.input(index))) is None:
        raise unsupported(f"{what} that are only known at run time")
    return np.atleast_1d(content)


def _matrix(call: Call, index: int, what: str, *shape: int) -> Array:
    """Returns a constant input as a matrix. Older files store them flat."""
    content = _constant(call, index, what)
    if content.size != math.prod(shape):
        raise Refusal(f"its {what} {content.shape} don't fit its K, N, bits and block_size")
    return content.reshape(shape)


def _unpack(packed: Array, bits: int) -> Array:
    """Splits each byte along the last axis into numbers of so many bits, the lowest first."""
    if packed.dtype != np.uint8:
        raise Refusal(f"its packed weights and zero points must be uint8, not {packed.dtype}")
    parts = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(*packed.shape[:-1], -1)
