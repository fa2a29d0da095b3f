"""Tests the seeded inputs that verification draws, and the valid ranges that it infers for them."""

import numpy as np
import pytest
from support import small_models
from support.graphs import parse
from support.small_models import model_of, node, random_weights

from glowbridge.frontend import load_model
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions
from glowbridge.verify.inputs.sampler import Sampler


def drawn(model, name, count=64):
    """The values drawn for one input, after checking that ONNX Runtime takes every sample."""
    options = ModelOptions()
    loaded = LoadedModel(load_model(model, None, options), options, normalize(model, options))
    samples = [sample.arrays for sample in Sampler(loaded).samples(count)]
    session = Session(model)
    for arrays in samples:
        session.run(loaded.resets | arrays)
    return np.stack([arrays[name] for arrays in samples])


def test_tokens_start_with_the_table_s_ends_and_cover_it():
    tokens = drawn(small_models.embedding(rows=50, tokens=2), "tokens", count=25).ravel()
    assert list(tokens[:2]) == [0, 49]
    assert sorted(tokens) == list(range(50))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_range_follows_casts_reshapes_and_offsets(dtype):
    nodes = [
        node("Cast", ["ids"], ["wide"], to=7),
        node("Flatten", ["wide"], ["flat"], axis=0),
        node("Sub", ["flat", "first"], ["rows"]),
        node("Gather", ["table", "rows"], ["y"]),
    ]
    weights = random_weights(table=(10, 2)) | {"first": np.int64(97)}
    model = model_of(nodes, {"ids": ([2, 2], dtype)}, {"y": [1, 4, 2]}, weights)
    assert set(drawn(model, "ids").ravel()) == set(range(97, 107))


def test_a_mask_keeps_something_in_every_row():
    nodes = [node("Cast", ["m"], ["keep"], to=1), node("Sub", ["one", "keep"], ["y"])]
    model = model_of(nodes, {"m": ([3, 2], "int64")}, {"y": [3, 2]}, {"one": np.float32(1)})
    masks = drawn(model, "m")
    assert set(masks.ravel()) == {0, 1}
    assert masks.any(axis=-1).all()


def test_a_switch_is_tried_both_ways():
    model = model_of([node("Not", ["on"], ["y"])], {"on": ([], "bool")}, {"y": ([], "bool")})
    assert set(drawn(model, "on")) == {False, True}


def test_divisors_are_never_zero():
    ints = ([8], "int32")
    model = model_of([node("Div", ["a", "b"], ["y"])], {"a": ints, "b": ints}, {"y": ints})
    assert drawn(model, "b").min() == 1
    assert drawn(model, "a").min() < 0


def test_sequence_lengths_reach_the_whole_sequence():
    layer = node("GRU", ["x", "W", "R", "", "lengths"], ["y"], hidden_size=2)
    inputs = {"x": [12, 2, 3], "lengths": ([2], "int32")}
    model = model_of(
        [layer], inputs, {"y": [12, 1, 2, 2]}, random_weights(W=(1, 6, 3), R=(1, 6, 2))
    )
    lengths = drawn(model, "lengths")
    assert (lengths.min(), lengths.max()) == (1, 12)


def test_floats_come_at_several_scales_and_are_seeded():
    images = drawn(small_models.classifier(), "image", count=8)
    peaks = np.abs(images).max(axis=(1, 2, 3, 4))
    assert peaks.min() < 0.2 and peaks.max() > 100
    np.testing.assert_array_equal(images, drawn(small_models.classifier(), "image", count=8))


def test_values_that_the_graph_tests_for_are_tried():
    nodes = [node("Equal", ["rate", "wide"], ["y"])]
    model = model_of(nodes, {"rate": ([], "int64")}, {"y": ([], "bool")}, {"wide": np.int64(16000)})
    assert 16 < (drawn(model, "rate") == 16000).sum() < 60


@pytest.mark.parametrize(
    ("signature", "layer", "ends"),
    [
        ("float[5,2] x, int64[2] i", "y = ReverseSequence(x, i)", (1, 5)),
        ("float[1,1,2] x, int64[1,1,2] i", "y = MaxUnpool<kernel_shape=[3]>(x, i)", (0, 3)),
        ("float[2,9,1] x, float[2,3,1] u, int64[2] i", "y = TensorScatter(x, u, i)", (0, 6)),
        (
            "float[7] x, int64[3] i",
            "y = Scan<num_scan_inputs=1, body=b (int64 j) => (float r) { r = Gather(x, j) }>(i)",
            (0, 6),
        ),
        (
            "float[7] x, int64 i",
            """n = Constant<value_int=2>()
            last, y = Loop<body=b (int64 t, bool c, int64 j) => (bool d, int64 k, float r) {
                d = Identity(c) k = Identity(j) r = Gather(x, j) }>(n, "", i)""",
            (0, 6),
        ),
    ],
)
def test_indices_stay_within_their_operator_s_range(signature, layer, ends):
    model = parse(f"g ({signature}) => (float[] y) {{ {layer} }}", opset=24)
    indices = drawn(model, "i")
    assert (indices.min(), indices.max()) == ends


@pytest.mark.parametrize("dtype", ["int32", "float"])
def test_an_integer_gets_exponents_with_a_defined_result(dtype):
    model = parse(f"g (int32[4] x, {dtype}[4] i) => (int32[4] y) {{ y = Pow(x, i) }}")
    assert set(drawn(model, "i").ravel()) == {0, 1, 2}
