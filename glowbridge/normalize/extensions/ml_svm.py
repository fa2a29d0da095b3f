"""Decomposes the support vector machines of `ai.onnx.ml`, which follow LIBSVM's conventions.

A classifier has a decision for each pair of classes, and the class that wins most pairs is chosen.
"""

from functools import cache
from itertools import accumulate

import numpy as np
import onnx
import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import Refusal, shape_mismatch
from glowbridge.graph.trees import ML
from glowbridge.graph.values import constant, integers
from glowbridge.normalize.extensions.ml_models import linear_scores
from glowbridge.normalize.extensions.ml_scores import (
    as_rows,
    best_label,
    class_labels,
    features,
    floats,
    transformed,
)
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported

_LEAST_PROBABILITY = 1e-7
_SWEEPS = 100
_DENSE_CLASSES = 3  # With more classes, a matrix of all pairs' coefficients is mostly zeros.

# Wu, Lin and Weng's second method finds the probabilities p that minimize p'Qp. Each trip improves
# one class. Like LIBSVM, a row stops at the start of the first sweep that finds it near enough.
_COUPLING = """
<domain: "glowbridge", opset_import: ["" : 21]>
Coupling (q, diagonal, start, all, trips, classes, count, limit) => (result) {
  last = Constant<value_ints=[-1]>()
  middle = Constant<value_ints=[1]>()
  zero = Constant<value_float=0.0>()
  one = Constant<value_float=1.0>()
  first = Constant<value_int=0>()
  go = Greater(one, zero)
  result, rest = Loop(trips, go, start, all) <body = step (trip, on, p, was) => (more, next, is) {
    row = Unsqueeze(p, middle)
    terms = Mul(q, row)
    qp = ReduceSum<keepdims=0>(terms, last)
    products = Mul(p, qp)
    pqp = ReduceSum(products, last)
    gaps = Sub(pqp, qp)
    sizes = Abs(gaps)
    error = ReduceMax(sizes, last)
    class = Mod(trip, count)
    starts = Equal(class, first)
    near = Less(error, limit)
    stops = And(starts, near)
    is = Where(stops, zero, was)
    chosen = Equal(classes, class)
    steps = Div(gaps, diagonal)
    allowed = Mul(steps, is)
    change = Where(chosen, allowed, zero)
    moved = Add(p, change)
    total = ReduceSum(moved, last)
    next = Div(moved, total)
    any = ReduceMax<keepdims=0>(is)
    more = Greater(any, zero)
  }>
}
"""


@decomposition(ML, "SVMRegressor")
def _regressor(call: Call) -> list[ir.Value]:
    rho = _sized(call, "rho", 1)
    if count := call.attribute("n_supports", 0):
        score = _decisions(call, _sized(call, "coefficients", count)[:, None], rho)
    else:
        score = linear_scores(call, 1, rho)
    if call.attribute("one_class", 0):
        is_inside = call.op("Greater", score, call.scalar(0, score))
        return [call.op("Where", is_inside, call.scalar(1, score), call.scalar(-1, score))]
    return [transformed(call, score)]


@decomposition(ML, "SVMClassifier")
def _classifier(call: Call) -> list[ir.Value]:
    labels, counts = class_labels(call), call.attribute("vectors_per_class", ())
    if not any(counts):
        raise unsupported("no support vectors, where runtimes disagree on its result")
    if labels.size < 2 or len(counts) != labels.size or min(counts) < 1:
        raise Refusal("it needs support vectors for each of two or more classes")
    op, classes = call.op, labels.size
    scores = _pair_decisions(call, counts)
    # Row i of these has the pairs that class i is in, and whether it is their first class.
    pairs, is_first = _pair_numbers(classes), np.triu(np.ones((classes, classes), bool))
    others = ~np.eye(classes, dtype=bool)
    own = op("Gather", scores, constant(pairs[others].reshape(classes, -1)), axis=1)
    is_positive = op("Greater", own, call.scalar(0, own))
    wins = op("Xor", is_positive, constant(~is_first[others].reshape(classes, -1)))
    votes = op("ReduceSum", op("Cast", wins, to=ir.DataType.INT32), integers([2]), keepdims=0)
    if call.attribute("prob_a", ()):
        scores = _probabilities(call, scores, classes)
    elif classes == 2:
        if (transform := call.attribute("post_transform", "NONE")) not in ("NONE", "LOGISTIC"):
            raise unsupported(f"{transform} and one score for two classes")
        scores = op("Mul", scores, call.scalar([-1, 1], scores))
    return [best_label(call, labels, votes), transformed(call, scores)]


def _sized(call: Call, name: str, size: int) -> np.ndarray:
    if (found := floats(call, name)).size != size:
        raise Refusal(f"its {name} has {found.size} numbers, and not {size}")
    return found


def _pair_numbers(classes: int) -> np.ndarray:
    """Returns the position of each pair's decision, as a symmetric matrix."""
    numbers = np.zeros((classes, classes), np.int32)
    numbers[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    return numbers + numbers.T


def _pair_decisions(call: Call, counts: tuple[int, ...]) -> ir.Value:
    """Each support vector has a coefficient against each class but its own."""
    classes, total, op = len(counts), sum(counts), call.op
    coefficients = _sized(call, "coefficients", (classes - 1) * total).reshape(-1, total).T
    blocks = np.split(coefficients, list(accumulate(counts))[:-1])
    first, second = np.triu_indices(classes, 1)
    rho = _sized(call, "rho", first.size)
    if classes <= _DENSE_CLASSES or call.attribute("kernel_type", "LINEAR") == "LINEAR":
        dense = [np.zeros((count, first.size), np.float32) for count in counts]
        for own, pairs in enumerate(_pair_numbers(classes)):
            dense[own][:, np.delete(pairs, own)] = blocks[own]
        return _decisions(call, np.concatenate(dense), rho)
    parts = call.builder.split(_kernel(call, total), 1, counts)
    products = [op("MatMul", x, constant(block)) for x, block in zip(parts, blocks, strict=True)]
    sums = call.builder.concat(products, 1)
    places = first * (classes - 1) + second - 1, second * (classes - 1) + first
    halves = (op("Gather", sums, constant(place, np.int32), axis=1) for place in places)
    return op("Add", op("Add", *halves), constant(rho))


def _decisions(call: Call, coefficients: np.ndarray, rho: np.ndarray) -> ir.Value:
    """Sums the kernel's values with a column of `coefficients` for each decision."""
    if call.attribute("kernel_type", "LINEAR") != "LINEAR":
        x = _kernel(call, len(coefficients))
        return call.op("Gemm", x, constant(coefficients), constant(rho))
    x, vectors = _operands(call, len(coefficients))
    weights = vectors.T.astype(np.float64) @ coefficients
    return call.op("Gemm", x, constant(weights, np.float32), constant(rho))


def _operands(call: Call, count: int) -> tuple[ir.Value, np.ndarray]:
    x, vectors = as_rows(call, features(call)), floats(call, "support_vectors")
    if len(shape_of(x)) != 2 or vectors.size != count * shape_of(x)[1]:
        raise shape_mismatch([x], f"its {count} support vectors have {vectors.size} numbers")
    return x, vectors.reshape(count, -1)


def _kernel(call: Call, count: int) -> ir.Value:
    """Returns the kernel's value for each row and support vector."""
    (x, vectors), op = _operands(call, count), call.op
    gamma, offset, degree = map(constant, _sized(call, "kernel_params", 3))
    kind = call.attribute("kernel_type", "LINEAR")
    if kind == "RBF":  # Expanding the square into a product would cancel digits.
        gaps = op("Sub", op("Unsqueeze", x, integers([1])), constant(vectors))
        distances = op("ReduceSumSquare", gaps, integers([2]), keepdims=0)
        return op("Exp", op("Mul", distances, op("Neg", gamma)))
    if kind not in ("POLY", "SIGMOID"):
        raise unsupported(f"the kernel {kind}")
    inner = op("Add", op("Mul", op("MatMul", x, constant(vectors.T)), gamma), offset)
    return op("Pow", inner, degree) if kind == "POLY" else op("Tanh", inner)


def _probabilities(call: Call, scores: ir.Value, classes: int) -> ir.Value:
    """Applies Platt's sigmoid to each decision, and couples the pairs' probabilities."""
    op, (rows, count) = call.op, shape_of(scores)
    slope, offset = (constant(-_sized(call, name, count)) for name in ("prob_a", "prob_b"))
    bounds = (call.scalar(x, scores) for x in (_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    first = op("Clip", op("Sigmoid", op("Add", op("Mul", scores, slope), offset)), *bounds)
    # Element (i, j) is the probability of class i, given that it is i or j. The diagonal is 0.
    upper, lower = np.triu(np.ones((classes, classes)), 1), np.tri(classes, k=-1)
    spread = op("Gather", first, constant(_pair_numbers(classes)), axis=1)
    signed = op("Mul", spread, call.scalar(upper - lower, scores))
    given = op("Add", signed, call.scalar(lower, scores))
    diagonal = op("ReduceSumSquare", given, integers([1]), keepdims=0)
    identity = call.scalar(np.eye(classes), scores)
    products = op("Mul", given, op("Transpose", given, perm=[0, 2, 1]))
    q = op("Sub", op("Mul", op("Unsqueeze", diagonal, integers([1])), identity), products)
    start, every = (
        op("Expand", call.scalar(x, scores), call.builder.sizes((rows, n), scores))
        for x, n in ((1 / classes, classes), (1, 1))
    )
    trips, size = (constant(n, np.int64) for n in (_SWEEPS * classes, classes))
    limit = call.scalar(0.005 / classes, scores)
    operands = q, diagonal, start, every, trips, integers(range(classes)), size, limit
    return call.inline(_coupling(), operands)


@cache
def _coupling() -> ir.Function:
    return ir.serde.deserialize_function(onnx.parser.parse_function(_COUPLING))
