"""Random tree ensembles as ONNX attributes, and features that fall on their thresholds."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

ML = "ai.onnx.ml"
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
FEATURES = 5
THRESHOLDS = np.array([0.0, -0.0, 1e-45, -1e-45, 0.3, -0.3, 2.5, -7.0, np.inf, -np.inf], np.float32)


def edge_features(rows, dtype=np.float32):
    """Thresholds, their neighbours, and NaNs of both signs."""
    at = THRESHOLDS.astype(dtype)
    near = [np.nextafter(at, dtype(way)) for way in (-np.inf, np.inf)]
    values = np.concatenate([at, at, *near, np.array([np.nan, -np.nan], dtype)])
    return np.random.default_rng(1).choice(values, (rows, FEATURES))


def forest(random, kind, leaf, trees=6, depth=4, modes=MODES):
    """The attributes of the older operators. `leaf(tree)` gives a leaf's targets and weights."""
    nodes, weights = [], []

    def grow(tree, first, levels):
        own = len(nodes) - first
        nodes.append([tree, own, 0, "LEAF", 0.0, 0, 0, 0])
        if not levels or random.random() < 0.1:
            weights.extend((tree, own, target, float(x)) for target, x in leaf(tree))
            return own
        test = int(random.integers(FEATURES)), str(random.choice(modes))
        children = [grow(tree, first, levels - 1) for _ in range(2)]
        threshold, missing = float(random.choice(THRESHOLDS)), int(random.integers(2))
        nodes[first + own][2:] = *test, threshold, *children, missing
        return own

    for tree in range(trees):
        grow(tree, len(nodes), depth)
    fields = "treeids nodeids featureids modes values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*fields.split(), "missing_value_tracks_true")]
    names += [f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*weights, strict=True))
    return {"domain": ML, **dict(zip(names, map(list, columns), strict=True))}


def ensemble(random, dtype, modes, trees=5, targets=3):
    """The attributes of opset 5's TreeEnsemble, whose branches have the first `modes` modes."""
    modes = np.arange(3 * trees, dtype=np.uint8) % modes
    members = [0.3, 2.5, -7.0, np.nan] * int((modes == 6).sum())  # onnx.reference misreads 0.
    tensors = {
        "nodes_modes": modes,
        "nodes_splits": random.choice(THRESHOLDS, 3 * trees).astype(dtype),
        "membership_values": np.array(members, np.float32).astype(dtype),
        "leaf_weights": random.uniform(0.02, 0.2, 4 * trees).astype(dtype),
    }

    def children(side):
        return [x for t in range(trees) for x in (3 * t + 1 + side, 4 * t + side, 4 * t + 2 + side)]

    return {
        name: numpy_helper.from_array(array) for name, array in tensors.items() if array.size
    } | {
        "domain": ML,
        "n_targets": targets,
        "tree_roots": list(range(0, 3 * trees, 3)),
        "nodes_featureids": random.integers(FEATURES, size=3 * trees).tolist(),
        "nodes_missing_value_tracks_true": random.integers(2, size=3 * trees).tolist(),
        "nodes_truenodeids": children(0),
        "nodes_falsenodeids": children(1),
        "nodes_trueleafs": [0, 1, 1] * trees,
        "nodes_falseleafs": [0, 1, 1] * trees,
        "leaf_targetids": random.integers(targets, size=4 * trees).tolist(),
    }


def classical_model(nodes, outputs, version=3, dtype=onnx.TensorProto.FLOAT, weights=()):
    """A model on the input `x`, whose batch is open. An output may be given by its name alone."""
    x = helper.make_tensor_value_info("x", dtype, ["batch", FEATURES])
    outputs = [onnx.ValueInfoProto(name=y) if isinstance(y, str) else y for y in outputs]
    graph = helper.make_graph(nodes, "classical", [x], outputs, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(ML, version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
