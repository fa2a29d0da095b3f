"""Glow rules for MatMul and Gemm. Glow multiplies floats in 2-D, or in 3-D with equal batches."""

import math

import numpy as np

from glowbridge.backends.glow.ops import expand, transpose
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.tensor import FLOAT, Tensor


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != FLOAT or not a.size:
        raise unsupported("a matrix product of integers, or of no elements")
    a = a.reshape((1, *a.shape)) if a.rank == 1 else a
    b = b.reshape((*b.shape, 1)) if b.rank == 1 else b
    depth, columns = b.shape[-2:]
    if b.size == depth * columns:
        return a.reshape((a.size // depth, depth)).emit("MatMul", b.reshape((depth, columns)))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (
        expand(x, (*batch, *x.shape[-2:])).reshape((math.prod(batch), *x.shape[-2:]))
        for x in (a, b)
    )
    return a.emit("MatMul", b)


@rule("MatMul")
def _matmul(layer: Layer) -> Tensor:
    return _multiply(*layer.inputs)


@rule("Gemm")
def _gemm(layer: Layer) -> Tensor:
    def scaled(x: Tensor, name: str) -> Tensor:
        factor = layer.attribute(name, 1)
        return x if factor == 1 else x * factor

    a, b = (
        transpose(layer.input(index), (1, 0)) if layer.attribute(name) else layer.input(index)
        for index, name in enumerate(("transA", "transB"))
    )
    product, bias = scaled(_multiply(a, b), "alpha"), layer.optional(2)
    return product if bias is None else product + scaled(bias, "beta")
