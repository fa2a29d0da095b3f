"""Support vector machines, linear models and the operators around them, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.backend import Net, form
from support.forests import FEATURES, ML, classical_model
from support.graphs import assert_close, noise, run, run_network

import glowbridge
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


def numbers(net, count):
    return net.noise(count).tolist()


def support_vectors(net, kernel, count):
    vectors = numbers(net, count * FEATURES)
    return {
        "domain": ML,
        "kernel_type": kernel,
        "kernel_params": [0.4, 0.3, 3.0],
        "support_vectors": vectors,
    }


def add_classifier(net, x, kernel, classes, has_probabilities, **attributes):
    counts, pairs = [net.integer(1, 4) for _ in range(classes)], classes * (classes - 1) // 2
    if has_probabilities:
        attributes |= {"prob_a": numbers(net, pairs), "prob_b": numbers(net, pairs)}
    attributes |= support_vectors(net, kernel, sum(counts)) | {
        "vectors_per_class": counts,
        "coefficients": numbers(net, (classes - 1) * sum(counts)),
        "rho": numbers(net, pairs),
        "classlabels_ints": [3 * i - 1 for i in range(classes)],
    }
    net.node("SVMClassifier", x, outputs=2, **attributes)


def test_the_decompositions_compute_what_the_operators_do():
    net = Net()
    x = net.input(30, FEATURES)
    for kernel in KERNELS:
        for classes in (2, 3, 5):
            add_classifier(net, x, kernel, classes, has_probabilities=classes == len(kernel) - 1)
        regressor = support_vectors(net, kernel, 4) | {"coefficients": numbers(net, 4)}
        net.node("SVMRegressor", x, n_supports=4, rho=[0.1], one_class=kernel == "RBF", **regressor)
    add_classifier(net, x, "RBF", 2, False, post_transform="LOGISTIC")
    for transform in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"):
        linear = {"domain": ML, "post_transform": transform, "intercepts": [0.2, 0.8, 0.3]}
        linear["coefficients"] = (0.02 * net.noise(3 * FEATURES)).tolist()
        net.node("LinearRegressor", x, targets=3, **linear)
        net.node("LinearClassifier", x, outputs=2, classlabels_ints=[4, 2, 9], **linear)
    codes = net.feed(np.array([[1.7, -1.5, np.nan, 0, 4]], np.float32))
    counts = net.feed(np.array([[3, -1, 0]], np.int64))
    net.node("Binarizer", x, threshold=0.2, domain=ML)
    net.node("OneHotEncoder", codes, cats_int64s=[1, -1, 0], domain=ML)
    net.node("Imputer", counts, replaced_value_int64=-1, imputed_value_int64s=[7, 8, 9], domain=ML)
    net.node("FeatureVectorizer", x, x, inputdimensions=[FEATURES] * 2, domain=ML)
    assert_close(run_network(net.network(), net.feeds), run(net.model(), net.feeds))


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["size", "speed"])
def test_compiled_probabilities(optimize):
    net = Net()
    add_classifier(net, net.input(20, FEATURES), "RBF", 4, has_probabilities=True)
    net.check(form(optimize))


def test_label_encoders():
    keys = {"keys_floats": [1.0, np.nan, 0.0], "domain": ML}
    nodes = [
        helper.make_node("LabelEncoder", ["x"], ["a"], values_int64s=[3, 4, 5], **keys),
        helper.make_node(
            "LabelEncoder", ["x"], ["b"], values_floats=[0.5, 2.0, 3.0], default_float=9.0, **keys
        ),
    ]
    model, feeds = classical_model(nodes, "ab", 4), {"x": np.float32([[1, np.nan, -0.0, 7, 0]])}
    assert_close(run_network(normalize(model, ModelOptions()), feeds), run(model, feeds))


@pytest.mark.slow
def test_an_unknown_category_fails_the_call():
    net = Net()
    x = net.feed(np.array([4, 2], np.int64))
    net.node("OneHotEncoder", x, cats_int64s=[2, 4], zeros=0, domain=ML)
    with pytest.raises(glowbridge.InputError):
        net.check().run({x: np.array([4, 3])})


@pytest.mark.slow
def test_a_table_of_strings_becomes_the_labels():
    names = numpy_helper.from_array(np.array([*"edcba"], object), "names")
    nodes = [
        helper.make_node("ArgMax", ["x"], ["best"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["names", "best"], ["label"], domain=ML),
    ]
    label = helper.make_tensor_value_info("label", onnx.TensorProto.STRING, None)
    model, feeds = classical_model(nodes, [label], weights=[names]), {"x": noise(1, FEATURES)}
    bundle = glowbridge.compile(model)
    assert bundle.labels[bundle.run(feeds)["label"].item()] == run(model, feeds)["label"].item()
