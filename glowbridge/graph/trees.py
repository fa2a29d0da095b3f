"""Reads the three tree ensemble operators of `ai.onnx.ml` into one record, `Forest`.

They stay whole in a normalized network, since standard operators can't walk a tree.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from glowbridge.graph.lengths import OpenSizeError, lengths_in
from glowbridge.graph.schemas import Refusal, shape_mismatch
from glowbridge.graph.values import input_shape, required

ML = "ai.onnx.ml"
CLASSIFIER, REGRESSOR, ENSEMBLE = "TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble"
TREE_OPERATORS = (CLASSIFIER, REGRESSOR, ENSEMBLE)
# `TreeEnsemble` gives each of these choices by its position.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MODES = tuple(f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))

Leaf = tuple[tuple[int, float], ...]  # Each pair is a target and the weight that it gets.


class Branch(NamedTuple):
    """Compares a feature with `values`. The children are positions in `Forest.nodes`."""

    feature: int
    mode: str
    values: Sequence[float]  # Only BRANCH_MEMBER has several.
    is_missing_true: bool
    if_true: int
    if_false: int


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves give weights to targets, which are a classifier's classes."""

    nodes: list[Branch | Leaf]
    roots: list[int]
    aggregate: str
    base: list[float]  # It is added to the targets' scores, and may be empty.

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        """Reads a node, or refuses one whose attributes don't fit together."""
        try:
            nodes, roots = (_by_position if node.op_type == ENSEMBLE else _by_id)(node)
        except (LookupError, ValueError) as error:
            raise Refusal("its lists of nodes and leaves don't fit together") from error
        aggregate = _choice(node, "aggregate_function", _AGGREGATES, "SUM")
        forest = cls(nodes, roots, aggregate, numbers(node, "base_values"))
        forest._check(node)
        return forest

    def _check(self, node: ir.Node) -> None:
        features, targets = input_shape(node)[1], target_count(node)
        weights = [*self.base]
        for item in self.nodes:
            if not isinstance(item, Branch):
                if not all(0 <= target < targets for target, _ in item):
                    raise Refusal(f"a leaf has a weight for none of its {targets} targets")
                weights += (weight for _, weight in item)
            elif not 0 <= item.feature < features:
                raise shape_mismatch(node.inputs, f"it reads the feature {item.feature}")
            elif item.mode not in _MODES:
                raise Refusal(f"ONNX has no branch mode {item.mode!r}")
        if not self.roots or len(self.base) > targets:
            raise Refusal("it has no trees, or more base values than targets")
        if not np.isfinite(weights).all():
            raise Refusal("one of its weights is not finite", "Train the model again")


def is_trees(node: ir.Node) -> bool:
    return node.domain == ML and node.op_type in TREE_OPERATORS


def numbers(node: ir.Node, name: str) -> list[Any]:
    """Returns a list attribute, which may also be given as a tensor."""
    found = node.attributes.get(f"{name}_as_tensor") or node.attributes.get(name)
    if found is None:
        return []
    is_tensor = found.type == ir.AttributeType.TENSOR
    return list(found.as_tensor().numpy().ravel().tolist() if is_tensor else found.value)


def target_count(node: ir.Node) -> int:
    if node.op_type == CLASSIFIER:
        return len(numbers(node, "classlabels_int64s"))
    return node.attributes.get_int("n_targets", 1)


def has_one_score(node: ir.Node) -> bool:
    """Returns whether a classifier of two classes has only the second's score, under the id 0."""
    is_binary = node.op_type == CLASSIFIER and target_count(node) == 2
    return is_binary and not any(numbers(node, "class_ids"))


def post_transform(node: ir.Node) -> str:
    return _choice(node, "post_transform", TRANSFORMS, "NONE")


def tree_outputs(node: ir.Node) -> list[tuple[ir.DataType, tuple[int, ...]]]:
    """Returns the types and shapes of the outputs, which ONNX doesn't infer in every version."""
    shape, targets = input_shape(node), target_count(node)
    if len(shape) != 2 or targets < 1:
        raise shape_mismatch(node.inputs, "it needs rows of features, and at least one target")
    if lengths_in(shape[1:]):
        raise OpenSizeError(shape[1:])
    dtype = required(node.inputs[0]).dtype if node.op_type == ENSEMBLE else None
    scores = dtype or ir.DataType.FLOAT, (shape[0], targets)
    return [(ir.DataType.INT64, shape[:1]), scores] if node.op_type == CLASSIFIER else [scores]


def _choice(node: ir.Node, name: str, choices: Sequence[str], default: str) -> str:
    given = found.value if (found := node.attributes.get(name)) else default
    if given not in (*choices, *range(len(choices))):
        raise Refusal(f"its {name} is {given!r}, which ONNX doesn't define")
    return given if isinstance(given, str) else choices[int(given)]


def _columns(node: ir.Node, *names: str) -> list[tuple[Any, ...]]:
    return list(zip(*(numbers(node, name) for name in names), strict=True))


def _missing_flags(node: ir.Node, count: int) -> list[bool]:
    return [*map(bool, numbers(node, "nodes_missing_value_tracks_true"))] or [False] * count


def _by_id(node: ir.Node) -> tuple[list[Branch | Leaf], list[int]]:
    """Reads the older operators, whose nodes have ids within each tree. Its first is the root."""
    kind = "class" if node.op_type == CLASSIFIER else "target"
    weights = defaultdict(list)
    names = (f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    for tree, own, target, weight in _columns(node, *names):
        weights[tree, own].append((target, weight))
    fields = ("treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids")
    rows = _columns(node, *(f"nodes_{name}" for name in fields))
    position = {row[:2]: index for index, row in enumerate(rows)}
    nodes: list[Branch | Leaf] = []
    roots: dict[int, int] = {}
    for row, missing in zip(rows, _missing_flags(node, len(rows)), strict=True):
        tree, own, feature, mode, value, true, false = row
        roots.setdefault(tree, len(nodes))
        if mode == "LEAF":
            nodes.append(tuple(weights[tree, own]))
        else:
            children = position[tree, true], position[tree, false]
            nodes.append(Branch(feature, mode, [value], missing, *children))
    return nodes, list(roots.values())


def _by_position(node: ir.Node) -> tuple[list[Branch | Leaf], list[int]]:
    """Reads `TreeEnsemble`, which lists its branches and its leaves separately."""
    fields = ("featureids", "modes", "splits", "trueleafs", "truenodeids")
    rows = _columns(node, *(f"nodes_{name}" for name in (*fields, "falseleafs", "falsenodeids")))
    leaves: list[Leaf] = [(pair,) for pair in _columns(node, "leaf_targetids", "leaf_weights")]
    members = np.array(numbers(node, "membership_values"))
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)[::-1]

    def position(is_leaf: int, index: int) -> int:
        if not 0 <= index < len(leaves if is_leaf else rows):
            raise IndexError(index)
        return len(rows) + index if is_leaf else index

    branches = []
    for row, missing in zip(rows, _missing_flags(node, len(rows)), strict=True):
        feature, mode, split = row[0], _MODES[row[1]], row[2]
        values = sets.pop().tolist() if mode == "BRANCH_MEMBER" else [split]
        children = position(*row[3:5]), position(*row[5:])
        branches.append(Branch(feature, mode, values, missing, *children))
    return [*branches, *leaves], [position(False, root) for root in numbers(node, "tree_roots")]
