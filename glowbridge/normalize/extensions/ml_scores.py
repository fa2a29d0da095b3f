"""What the models of `ai.onnx.ml` share: their features, class labels and post transforms."""

import math

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, integers
from glowbridge.normalize.extensions.registry import Call, unsupported

_WINITZKI = 0.147  # the constant in his approximation of the inverse error function


def features(call: Call) -> ir.Value:
    x = call.input(0)
    return x if x.dtype == ir.DataType.FLOAT else call.op("Cast", x, to=ir.DataType.FLOAT)


def as_rows(call: Call, x: ir.Value) -> ir.Value:
    """Makes a lone sample a batch of one."""
    return call.builder.reshape(x, (1, *shape_of(x))) if len(shape_of(x)) == 1 else x


def floats(call: Call, name: str, *default: float) -> np.ndarray:
    return np.array(call.attribute(name, default), np.float32)


def refuse_string_labels(call: Call) -> None:
    """The front end numbers string labels, unless the model computes something from them."""
    if call.attribute("classlabels_strings", ()):
        raise Refusal(
            "its class labels are strings, and the model does more with strings than give labels",
            "Train it on integer labels, such as those of scikit-learn's LabelEncoder",
        )


def class_labels(call: Call) -> np.ndarray:
    refuse_string_labels(call)
    return np.array(call.attribute("classlabels_ints", ()), np.int64)


def best_label(call: Call, labels: np.ndarray, scores: ir.Value) -> ir.Value:
    best = call.op("ArgMax", scores, axis=1, keepdims=0)
    is_position = np.array_equal(labels, np.arange(labels.size))
    return best if is_position else call.op("Gather", constant(labels), best)


def transformed(call: Call, scores: ir.Value, transform: str | None = None) -> ir.Value:
    """Applies `transform`, or else the node's `post_transform`, to rows of scores."""
    match transform or call.attribute("post_transform", "NONE"):
        case "NONE":
            return scores
        case "LOGISTIC":
            return call.op("Sigmoid", scores)
        case "PROBIT":
            return _probit(call, scores)
        case "SOFTMAX" | "SOFTMAX_ZERO" if shape_of(scores)[1] == 1:
            raise unsupported("a softmax of one score, on which runtimes disagree")
        case "SOFTMAX":
            return call.op("Softmax", scores, axis=1)
        case "SOFTMAX_ZERO":
            return _softmax_zero(call, scores)
        case other:
            raise unsupported(f"the post_transform {other}")


def _softmax_zero(call: Call, scores: ir.Value) -> ir.Value:
    """This is a softmax that leaves out the scores that are zero."""
    op, last = call.op, integers([1])
    powers = op("Exp", op("Sub", scores, op("ReduceMax", scores, last)))
    counts = op("Greater", op("Abs", scores), call.scalar(1e-7, scores))
    kept = op("Where", counts, powers, call.scalar(0, scores))
    return op("Div", kept, op("ReduceSum", kept, last))


def _probit(call: Call, scores: ir.Value) -> ir.Value:
    """Both ONNX Runtime and ONNX's reference define this by Winitzki's approximation."""
    op = call.op

    def number(value: float) -> ir.Value:
        return call.scalar(value, scores)

    x = op("Sub", op("Mul", scores, number(2)), number(1))
    log = op("Log", op("Mul", op("Sub", number(1), x), op("Add", number(1), x)))
    middle = op("Add", op("Mul", log, number(0.5)), number(2 / (math.pi * _WINITZKI)))
    root = op("Sqrt", op("Sub", op("Mul", middle, middle), op("Mul", log, number(1 / _WINITZKI))))
    return op("Mul", op("Sign", x), op("Sqrt", op("Mul", op("Sub", root, middle), number(2))))
