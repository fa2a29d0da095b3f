"""Draws rows of features that matter to a classical model.

Such a model takes features in their own units. Plain noise would take one path through each tree,
and lie far from every support vector. So these rows come from the model's own numbers.
"""

import numpy as np
import onnx_ir as ir
from numpy.random import Generator

from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.trees import is_trees, numbers
from glowbridge.graph.values import dtype_of, sole_consumer

_ROWS = 256
_MISSING_SHARE = 0.03
# Each function takes a result and the constant second operand, and gives the first operand.
_INVERSES = {"Add": np.subtract, "Sub": np.add, "Mul": np.divide, "Div": np.multiply}
_MOST_STEPS = 8


def feature_rows(value: ir.Value, random: Generator) -> Array | None:
    """Returns rows for a float input of (samples, features), if the model suggests any."""
    if dtype_of(value).kind != "f" or len(shape_of(value)) != 2:
        return None
    rows = _rows_for(value, random, _MOST_STEPS)
    if rows is not None and all(is_trees(node) for node in value.consumers()):
        rows[random.random(rows.shape) < _MISSING_SHARE] = np.nan
    return rows


def _rows_for(value: ir.Value, random: Generator, steps: int) -> Array | None:
    shape = (_ROWS, int(shape_of(value)[1]))
    for node, slot in value.uses() if steps else ():
        result = node.outputs[0]
        if is_trees(node):
            return _around_thresholds(node, shape, random)
        if node.op_type == "Unsqueeze" and (sub := sole_consumer(result)) and sub.op_type == "Sub":
            vectors = constant_of(sub.inputs[1])  # This is how a distance to each of them starts.
            if vectors is not None and vectors.shape[1:] == shape[1:]:
                noise = 0.3 * vectors.std(axis=0) * random.standard_normal(shape)
                return np.asarray(random.choice(vectors, _ROWS) + noise)
        if result.shape != value.shape:
            continue
        if (node.op_type, slot) in (("Cast", 0), ("Where", 2)):
            return _rows_for(result, random, steps - 1)
        if node.op_type in _INVERSES and (other := constant_of(node.inputs[1])) is not None:
            if other.size != shape[1]:
                continue
            later = _rows_for(result, random, steps - 1)
            with np.errstate(all="ignore"):  # A scaler makes its features much like unit noise.
                wanted = random.standard_normal(shape) if later is None else later
                rows = _INVERSES[node.op_type](wanted, other.ravel())
            return np.asarray(np.nan_to_num(rows, posinf=0, neginf=0))
    return None


def _around_thresholds(node: ir.Node, shape: tuple[int, int], random: Generator) -> Array:
    """Each feature is one of its thresholds, or the float32 just below or above that."""
    thresholds = np.array(numbers(node, "nodes_values") or numbers(node, "nodes_splits"))
    features = np.array(numbers(node, "nodes_featureids"))
    is_split = np.array([mode != "LEAF" for mode in numbers(node, "nodes_modes")])
    is_split &= np.abs(thresholds) < np.finfo(np.float32).max
    rows = random.standard_normal(shape).astype(np.float32)
    for feature in np.unique(features[is_split]):
        rows[:, feature] = random.choice(thresholds[is_split & (features == feature)], _ROWS)
    step = random.integers(-1, 1, shape, endpoint=True)
    return np.where(step, np.nextafter(rows, np.copysign(np.inf, step).astype(np.float32)), rows)
