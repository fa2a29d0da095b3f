"""Decomposes the `ai.onnx.ml` operators that scikit-learn's exporter puts around a network."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import Refusal, shape_mismatch
from glowbridge.graph.values import constant, integers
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


@decomposition(_ML, "Imputer")
def _imputer(call: Call) -> list[ir.Value]:
    x, missing = call.input(0), call.attribute("replaced_value_float", 0.0)
    if x.dtype != ir.DataType.FLOAT or not call.attribute("imputed_value_floats", ()):
        raise unsupported("values other than float32")
    test = (
        call.op("IsNaN", x) if np.isnan(missing) else call.op("Equal", x, call.scalar(missing, x))
    )
    return [call.op("Where", test, constant(_numbers(call, "imputed_value_floats", 0)), x)]


@decomposition(_ML, "ArrayFeatureExtractor")
def _columns(call: Call) -> list[ir.Value]:
    x = call.input(0)
    picked = call.op("Gather", x, call.builder.reshape(call.input(1), (-1,)), axis=-1)
    return [call.builder.reshape(picked, (1, -1)) if len(shape_of(x)) == 1 else picked]


@decomposition(_ML, "LinearRegressor")
def _linear_regressor(call: Call) -> list[ir.Value]:
    if (transform := call.attribute("post_transform", "NONE")) != "NONE":
        raise unsupported(f"the post_transform {transform}")
    return [_linear(call, call.attribute("targets", 1))]


@decomposition(_ML, "LinearClassifier")
def _linear_classifier(call: Call) -> list[ir.Value]:
    if call.attribute("classlabels_strings", ()):
        raise Refusal(
            "its class labels are strings, and a bundle's outputs are numbers",
            "Train it on integer labels, such as those of scikit-learn's LabelEncoder",
        )
    labels = np.array(call.attribute("classlabels_ints", ()), np.int64)
    # ONNX Runtime and ONNX's reference disagree on what one score for two classes means.
    if labels.size < 2 or len(call.attribute("intercepts", tuple(labels))) != labels.size:
        raise unsupported("anything but one score for each of two or more classes")
    scores = _linear(call, labels.size)
    label = call.op("Gather", constant(labels), call.op("ArgMax", scores, axis=1, keepdims=0))
    match call.attribute("post_transform", "NONE"):
        case "NONE":
            return [label, scores]
        case "LOGISTIC":
            return [label, call.op("Sigmoid", scores)]
        case "SOFTMAX":
            return [label, call.op("Softmax", scores, axis=1)]
        case transform:
            raise unsupported(f"the post_transform {transform}")


@decomposition(_ML, "Normalizer")
def _normalizer(call: Call) -> list[ir.Value]:
    reductions = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
    if (norm := call.attribute("norm", "MAX")) not in reductions:
        raise unsupported(f"the norm {norm}")
    x = _features(call)
    size = call.op(reductions[norm], x, integers([-1]))
    is_zero = call.op("Equal", size, call.scalar(0, x))  # Such a row is left as it is.
    return [call.op("Div", x, call.op("Where", is_zero, call.scalar(1, x), size))]


def _linear(call: Call, targets: int) -> ir.Value:
    x, weights = _features(call), _numbers(call, "coefficients", 0)
    if targets < 1 or weights.size % targets:
        raise shape_mismatch([x], f"its {weights.size} coefficients aren't for {targets} targets")
    rows = call.builder.reshape(x, (1, -1)) if len(shape_of(x)) == 1 else x
    operands = weights.reshape(targets, -1), _numbers(call, "intercepts", 0)
    return call.op("Gemm", rows, *map(constant, operands), transB=1)
