"""Decomposes the `ai.onnx.ml` operators that prepare features or map labels."""

import math

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.trees import ML
from glowbridge.graph.values import constant, dtype_of, integers
from glowbridge.normalize.extensions.ml_scores import as_rows, features, floats
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported


@decomposition(ML, "Scaler")
def _scaler(call: Call) -> list[ir.Value]:
    centred = call.op("Sub", features(call), constant(floats(call, "offset", 0)))
    return [call.op("Mul", centred, constant(floats(call, "scale", 1)))]


@decomposition(ML, "Imputer")
def _imputer(call: Call) -> list[ir.Value]:
    x = call.input(0)
    kind, default = ("float", 0.0) if dtype_of(x).kind == "f" else ("int64", 0)
    missing = call.attribute(f"replaced_value_{kind}", default)
    if not (imputed := call.attribute(f"imputed_value_{kind}s", ())):
        raise Refusal(f"it lacks its attribute imputed_value_{kind}s")
    test = (
        call.op("IsNaN", x) if np.isnan(missing) else call.op("Equal", x, call.scalar(missing, x))
    )
    return [call.op("Where", test, call.scalar(imputed, x), x)]


@decomposition(ML, "Binarizer")
def _binarizer(call: Call) -> list[ir.Value]:
    x, threshold = call.input(0), call.attribute("threshold", 0.0)
    limit = call.scalar(threshold if dtype_of(x).kind == "f" else math.floor(threshold), x)
    return [call.op("Cast", call.op("Greater", x, limit), to=x.dtype)]


@decomposition(ML, "Normalizer")
def _normalizer(call: Call) -> list[ir.Value]:
    reductions = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
    if (norm := call.attribute("norm", "MAX")) not in reductions:
        raise unsupported(f"the norm {norm}")
    x = features(call)
    if norm == "L1" and _is_softmax_of_rows(x):  # Logistic regression is exported like this.
        return [x]
    size = call.op(reductions[norm], x, integers([-1]))
    is_zero = call.op("Equal", size, call.scalar(0, x))  # Such a row is left as it is.
    return [call.op("Div", x, call.op("Where", is_zero, call.scalar(1, x), size))]


def _is_softmax_of_rows(x: ir.Value) -> bool:
    node, last = x.producer(), (-1, len(shape_of(x)) - 1)
    return bool(node and node.op_type == "Softmax" and node.attributes.get_int("axis", -1) in last)


@decomposition(ML, "ArrayFeatureExtractor")
def _columns(call: Call) -> list[ir.Value]:
    flat = call.builder.reshape(call.input(1), (math.prod(shape_of(call.input(1))),))
    return [as_rows(call, call.op("Gather", call.input(0), flat, axis=-1))]


@decomposition(ML, "FeatureVectorizer")
def _joined_features(call: Call) -> list[ir.Value]:
    widths = call.attribute("inputdimensions", ())
    inputs = (as_rows(call, call.input(index)) for index in range(len(call.operands)))
    parts = [call.op("Cast", call.op("Flatten", x), to=ir.DataType.FLOAT) for x in inputs]
    if tuple(shape_of(part)[1] for part in parts) != widths:
        raise unsupported("inputs of other widths than its inputdimensions")
    return [call.builder.concat(parts, 1)]


@decomposition(ML, "OneHotEncoder")
def _one_hot(call: Call) -> list[ir.Value]:
    x, op = call.input(0), call.op
    if not (categories := call.attribute("cats_int64s", ())):
        raise unsupported("categories that are strings")
    x = op("Unsqueeze", x, integers([-1]))
    found = op("Equal", op("Cast", x, to=ir.DataType.INT64), integers(categories))
    if dtype_of(x).kind == "f":  # Casting a NaN gives 0 on some CPUs.
        found = op("And", found, op("Not", op("IsNaN", x)))
    hot = op("Cast", found, to=ir.DataType.FLOAT)
    if call.attribute("zeros", 1):
        return [hot]
    # An unknown category has to fail the call, so it becomes an index that is out of range.
    is_unknown = op("Less", op("ReduceMax", hot, integers([-1])), call.scalar(1, hot))
    one = op("Gather", call.scalar([1], hot), op("Cast", is_unknown, to=ir.DataType.INT32))
    return [op("Mul", hot, one)]


@decomposition(ML, "LabelEncoder")
def _label_encoder(call: Call) -> list[ir.Value]:
    x, op, keys, values = call.input(0), call.op, _listed(call, "keys"), _listed(call, "values")
    if keys.size != values.size:
        raise Refusal(f"it has {keys.size} keys for {values.size} values")
    if "default_tensor" in call.node.attributes:
        default = call.node.attributes["default_tensor"].as_tensor().numpy().ravel()[0]
    elif values.dtype.kind == "f":
        default = call.attribute("default_float", -0.0)
    else:
        default = call.attribute("default_int64", -1)
    # The position of the first key that matches, or else that of the default.
    x, last = op("Unsqueeze", x, integers([-1])), constant(keys.size, np.int32)
    found = op("Equal", x, call.scalar(keys, x))
    if np.isnan(keys).any():
        found = op("Or", found, op("And", op("IsNaN", x), constant(np.isnan(keys))))
    positions = op("Where", found, constant(np.arange(keys.size), np.int32), last)
    first = op("ReduceMin", positions, integers([-1]), keepdims=0)
    return [op("Gather", constant(np.append(values, default), values.dtype), first)]


def _listed(call: Call, name: str) -> np.ndarray:
    """Returns a LabelEncoder's keys or values, from whichever attribute holds them."""
    tensor = call.node.attributes.get_tensor(f"{name}_tensor")
    if tensor is not None and tensor.dtype != ir.DataType.STRING:
        return tensor.numpy().ravel()
    for kind, dtype in (("floats", np.float32), ("int64s", np.int64)):
        if given := call.attribute(f"{name}_{kind}", ()):
            return np.array(given, dtype)
    raise unsupported(f"{name} that are not numbers")
