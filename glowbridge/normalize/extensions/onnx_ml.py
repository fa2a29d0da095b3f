"""Decomposes the `ai.onnx.ml` operators that scikit-learn's exporter puts around a network."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import static_shape
from glowbridge.graph.schemas import shape_mismatch
from glowbridge.graph.values import constant
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported

_ML = "ai.onnx.ml"


def _features(call: Call) -> ir.Value:
    x = call.input(0)
    return x if x.dtype == ir.DataType.FLOAT else call.op("Cast", x, to=ir.DataType.FLOAT)


def _numbers(call: Call, name: str, default: float) -> np.ndarray:
    return np.array(call.attribute(name, (default,)), np.float32)


@decomposition(_ML, "Scaler")
def _scaler(call: Call) -> list[ir.Value]:
    centred = call.op("Sub", _features(call), constant(_numbers(call, "offset", 0)))
    return [call.op("Mul", centred, constant(_numbers(call, "scale", 1)))]


@decomposition(_ML, "ArrayFeatureExtractor")
def _columns(call: Call) -> list[ir.Value]:
    x = call.input(0)
    picked = call.op("Gather", x, call.builder.reshape(call.input(1), (-1,)), axis=-1)
    return [call.builder.reshape(picked, (1, -1)) if len(static_shape(x)) == 1 else picked]


@decomposition(_ML, "LinearRegressor")
def _linear_regressor(call: Call) -> list[ir.Value]:
    if (transform := call.attribute("post_transform", "NONE")) != "NONE":
        raise unsupported(f"the post_transform {transform}")
    x, targets = _features(call), call.attribute("targets", 1)
    weights = _numbers(call, "coefficients", 0)
    if targets < 1 or weights.size % targets:
        raise shape_mismatch([x], f"its {weights.size} coefficients aren't for {targets} targets")
    rows = call.builder.reshape(x, (1, -1)) if len(static_shape(x)) == 1 else x
    operands = weights.reshape(targets, -1), _numbers(call, "intercepts", 0)
    return [call.op("Gemm", rows, *map(constant, operands), transB=1)]
