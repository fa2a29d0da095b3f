"""Tree ensembles decide as ONNX Runtime does, and need no floating-point routine."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.backend import Net, form, load_bundle
from support.forests import ML, classical_model, edge_features, ensemble, forest
from support.graphs import run

import glowbridge
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.normalize import normalize
from glowbridge.options import BuildOptions, ModelOptions
from glowbridge.targets import resolve_target

FORMS = [
    pytest.param(BuildOptions("net", resolve_target("cortex-m0plus"), "size"), id="no-fpu"),
    pytest.param(form(), id="speed", marks=pytest.mark.slow),
    pytest.param(form("size"), id="size", marks=pytest.mark.slow),
    pytest.param(form(cc="g++ -Wall -Wextra -Werror"), id="gcc", marks=pytest.mark.slow),
]


def classifiers(random):
    """The forms in which scikit-learn, XGBoost and LightGBM export their classifiers."""

    def one_class(_tree):
        return [
            (target, 0.05 * (target == chosen))
            for chosen in [random.integers(3)]
            for target in range(3)
        ]

    three, two = {"classlabels_int64s": [7, -3, 5]}, {"classlabels_int64s": [0, 1]}
    softmax = {"post_transform": "SOFTMAX", "base_values": [0.1, -0.2, 0.3]}
    return [
        forest(random, "class", one_class, trees=20) | three,
        forest(random, "class", lambda _: enumerate(random.random(3)), trees=9) | three,
        forest(random, "class", lambda _: [(0, 0.05 * random.integers(2))], trees=20) | two,
        forest(random, "class", lambda _: [(0, random.normal())]) | two,
        forest(random, "class", lambda tree: [(tree % 3, 9 * random.normal())]) | three | softmax,
        forest(random, "class", lambda _: [(0, 3 * random.normal())])
        | two
        | {"post_transform": "LOGISTIC", "base_values": [-0.4]},
    ]


@pytest.mark.parametrize("build", FORMS)
def test_classifiers_and_regressors(build):
    net = Net()
    x, random = net.feed(edge_features(200)), net.random
    for attributes in classifiers(random):
        net.node("TreeEnsembleClassifier", x, outputs=2, **attributes)
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        # ONNX Runtime drops the base of a target that gets no weight.
        sparse = forest(random, "target", lambda _: [(int(random.integers(3)), random.normal())], 3)
        dense = forest(random, "target", lambda _: enumerate(random.normal(size=3)), 3)
        for trees in (sparse, dense | {"base_values": [1.0, 0.0, -2.0]}):
            net.node("TreeEnsembleRegressor", x, n_targets=3, aggregate_function=aggregate, **trees)
    for transform in ("LOGISTIC", "SOFTMAX_ZERO", "PROBIT"):
        trees = forest(random, "target", lambda tree: [(tree, random.uniform(0.1, 0.4))], 2)
        targets = 3 if transform == "SOFTMAX_ZERO" else 2
        net.node("TreeEnsembleRegressor", x, n_targets=targets, post_transform=transform, **trees)

    # These weights test the rounding of sums, and the tree is too large for links of one byte.
    def wide(_tree):
        return [(0, random.normal() * 10.0 ** random.choice([-44, -38, -7, 0, 0, 1, 30]))]

    sums = [
        net.node("TreeEnsembleRegressor", x, n_targets=1, **forest(random, "target", wide, *size))
        for size in ((4, 4), (2, 10))
    ]
    actual, expected = net.check(build).run(net.feeds), run(net.model(), net.feeds)
    for name in sums:
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ensemble_of_opset_5(dtype):
    random, names = np.random.default_rng(0), [*"abcd"]
    nodes = [
        helper.make_node(
            "TreeEnsemble",
            ["x"],
            [y],
            aggregate_function=i,
            post_transform=i % 3,
            **ensemble(random, dtype, 6),
        )
        for i, y in enumerate(names)
    ]
    feeds = {"x": edge_features(300, dtype)}
    element = helper.np_dtype_to_tensor_dtype(feeds["x"].dtype)
    expected = Session(classical_model(nodes, names, 5, element)).run(feeds)
    # ONNX Runtime takes only whole numbers as members of a set.
    members = helper.make_node("TreeEnsemble", ["x"], ["e"], **ensemble(random, dtype, 7))
    reference = ReferenceEvaluator(classical_model([members], "e", 5, element))
    [expected["e"]] = reference.run(None, feeds)
    model = classical_model([*nodes, members], expected, 5, element)
    network = normalize(model, ModelOptions(dims={"batch": 300}))
    actual = load_bundle(network, form("size")).run(feeds)
    for name, wanted in expected.items():
        np.testing.assert_allclose(actual[name], wanted, 1e-6, err_msg=name, strict=True)


def test_string_labels_and_an_open_batch(tmp_path):
    names = ["red", "rosé", 'wh"ite']
    attributes = classifiers(np.random.default_rng(0))[1]
    del attributes["classlabels_int64s"]
    nodes = [
        helper.make_node(
            "TreeEnsembleClassifier", ["x"], ["best", "p"], classlabels_strings=names, **attributes
        ),
        helper.make_node("Identity", ["best"], ["label"]),
        helper.make_node("ZipMap", ["p"], ["scores"], domain=ML, classlabels_strings=names),
    ]
    label = helper.make_tensor_value_info("label", onnx.TensorProto.STRING, ["batch"])
    model = classical_model(nodes, [label, "scores"])
    bundle = glowbridge.compile(model, output=tmp_path, dim="batch=1..40")
    feeds = {"x": edge_features(33)}
    actual, expected = bundle.run(feeds), run(model, feeds)
    assert [bundle.labels[i] for i in actual["label"]] == list(expected["label"])
    assert actual["scores"].tolist() == [[row[k] for k in names] for row in expected["scores"]]
    assert "classical_label(size_t index)" in (tmp_path / "classical.h").read_text()


@pytest.mark.parametrize("optimize", ["size", pytest.param("speed", marks=pytest.mark.slow)])
def test_a_cortex_m0plus_makes_no_floating_point_call(optimize):
    forms = classifiers(np.random.default_rng(0))[2:]
    nodes = [
        helper.make_node("TreeEnsembleClassifier", ["x"], [f"label{i}", f"p{i}"], **attributes)
        for i, attributes in enumerate(forms)
    ]
    model = classical_model(nodes, [name for node in nodes for name in node.output])
    bundle = glowbridge.compile(model, target="cortex-m0plus", optimize=optimize)
    assert all(re.fullmatch("__aeabi_(lmul|mem.*)", x) for x in bundle.manifest.library_calls)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes_featureids": [9, 0, 0]}, "it reads the feature 9"),
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_truenodeids": [8, 0, 0]}, "don't fit together"),
        ({"nodes_values": [0.5]}, "don't fit together"),
        ({"target_ids": [0, 4]}, "none of its 1 targets"),
        ({"nodes_modes": ["BRANCH_IF", "LEAF", "LEAF"]}, "no branch mode"),
    ],
)
def test_a_malformed_tree_is_refused(change, cause):
    stump = forest(np.random.default_rng(0), "target", lambda _: [(0, 1.0)], trees=1, depth=1)
    node = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], n_targets=1, **stump | change)
    with pytest.raises(glowbridge.BlockedError, match=cause):
        glowbridge.compile(classical_model([node], ["y"]))


def voting_forest(random, classes, trees, weight=0.1, **options):
    def leaf(_tree):
        return [(int(random.integers(classes)), weight)]

    attributes = forest(random, "class", leaf, trees, **options)
    return attributes | {"classlabels_int64s": list(range(classes))}


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(BuildOptions("net", resolve_target("cortex-m4"), "size"), id="cortex-m4"),
        *FORMS[1::2],
    ],
)
def test_counted_votes_give_the_bits_of_added_weights(build):
    net = Net()
    x, random = net.feed(edge_features(200)), net.random
    right_only = voting_forest(random, 3, 7, modes=["BRANCH_LEQ"])
    del right_only["nodes_missing_value_tracks_true"]
    unanimous = voting_forest(random, 3, 8, depth=1)  # A count of 8 needs a fourth bit.
    unanimous["class_ids"] = [1] * len(unanimous["class_ids"])
    for attributes in (
        right_only,
        unanimous,
        voting_forest(random, 11, 16, depth=2),  # The counts fill two words.
        voting_forest(random, 3, 2, depth=1),  # These few tests compare floats.
        voting_forest(random, 3, 4, depth=2) | {"base_values": [0.0, 0.3, 0.1]},
    ):
        net.node("TreeEnsembleClassifier", x, outputs=2, **attributes)
    bundle = net.bundle(build)
    assert len(bundle.manifest.plan.tradeoffs) == 5
    actual = bundle.run(net.feeds)
    for name, wanted in run(net.model(), net.feeds).items():
        np.testing.assert_array_equal(actual[name], wanted, err_msg=name, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["flash", "ram"])
def test_a_budget_turns_branches_into_tables(budget):
    attributes = voting_forest(np.random.default_rng(0), 3, 10, modes=["BRANCH_LEQ"])
    attributes["nodes_featureids"] = [4 * i + 3 for i in attributes["nodes_featureids"]]
    node = helper.make_node("TreeEnsembleClassifier", ["x"], ["label", "p"], **attributes)
    model = classical_model([node], node.output)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 20
    free = glowbridge.compile(model, target="cortex-m4").manifest
    limit = {f"max_{budget}": getattr(free.memory, budget) - 1}
    tight = glowbridge.compile(model, target="cortex-m4", **limit).manifest
    assert [each.kind for each in free.plan.tradeoffs] == ["tree code"]
    assert not tight.plan.tradeoffs
    assert any(f"to fit --max-{budget}" in notice for notice in tight.notices)
