"""Decomposes the linear models of `ai.onnx.ml`, and prepares its tree ensembles for a back end."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph import trees
from glowbridge.graph.schemas import check_signature, shape_mismatch
from glowbridge.graph.trees import ML
from glowbridge.graph.values import constant, dtype_of
from glowbridge.normalize.extensions import ml_scores
from glowbridge.normalize.extensions.ml_scores import as_rows, features, floats, transformed
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported


@decomposition(ML, "LinearRegressor")
def _linear_regressor(call: Call) -> list[ir.Value]:
    targets = call.attribute("targets", 1)
    return [transformed(call, linear_scores(call, targets, floats(call, "intercepts", 0)))]


@decomposition(ML, "LinearClassifier")
def _linear_classifier(call: Call) -> list[ir.Value]:
    labels = ml_scores.class_labels(call)
    # ONNX Runtime and ONNX's reference disagree on what one score for two classes means.
    if labels.size < 2 or len(call.attribute("intercepts", tuple(labels))) != labels.size:
        raise unsupported("anything but one score for each of two or more classes")
    scores = linear_scores(call, labels.size, floats(call, "intercepts", 0))
    return [ml_scores.best_label(call, labels, scores), transformed(call, scores)]


def linear_scores(call: Call, targets: int, intercepts: np.ndarray) -> ir.Value:
    x, weights = as_rows(call, features(call)), floats(call, "coefficients", 0)
    if targets < 1 or weights.size % targets:
        raise shape_mismatch([x], f"its {weights.size} coefficients aren't for {targets} targets")
    operands = weights.reshape(targets, -1), intercepts
    return call.op("Gemm", x, *map(constant, operands), transB=1)


@decomposition(ML, *trees.TREE_OPERATORS)
def _trees(call: Call) -> list[ir.Value]:
    """The node stays. A rare transform, which the kernel lacks, follows it as other operators."""
    node, x = call.node, call.input(0)
    check_signature(node, [True])
    ml_scores.refuse_string_labels(call)
    x = as_rows(call, x if dtype_of(x).kind == "f" else features(call))
    transform = trees.post_transform(node)
    if trees.has_one_score(node) and (
        transform not in ("NONE", "LOGISTIC") or len(trees.numbers(node, "base_values")) > 1
    ):
        what = "two base values" if transform in ("NONE", "LOGISTIC") else transform
        raise unsupported(f"{what} and one score for two classes, on which runtimes disagree")
    is_double = node.op_type == trees.ENSEMBLE and x.dtype == ir.DataType.DOUBLE
    is_softmax = transform == "SOFTMAX" and trees.target_count(node) > 1
    is_kept = (is_softmax or transform == "LOGISTIC") and not is_double
    attributes = [a for a in node.attributes.values() if is_kept or a.name != "post_transform"]
    count = 2 if node.op_type == trees.CLASSIFIER else 1
    kept = ir.Node(ML, node.op_type, [x], attributes, num_outputs=count, version=node.version)
    *label, scores = call.builder.add(kept)
    return [*label, scores if is_kept else transformed(call, scores, transform)]
