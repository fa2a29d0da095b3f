"""Tests how a `Bundle` converts its inputs, and its errors for wrong ones."""

import numpy as np
import pytest
from support.bundles import token_model
from support.graphs import parse

import glowbridge
from glowbridge.core.errors import InputError


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    return glowbridge.compile(token_model(), output=folder, name="net", verify=False)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"missing input 'token' \(int64, shape \(1, 1\)\)"),
        ({"tokens": [[1]]}, "no input 'tokens'. The bundle takes 'token'"),
        ({"token": [1]}, r"'token' has shape \(1,\), but the bundle takes \(1, 1\)"),
        ({"token": np.ones((1, 1), np.float32)}, r"is float32, .* \.astype\('int64'\)"),
        ({"token": [[1]], "lstm_h": np.ones((1, 1, 4))}, r"is float64, .* \.astype\('float32'\)"),
        ({"token": [[1.5]]}, "holds 1.5"),
        ({"token": [[float("nan")]]}, "holds nan"),
        ({"token": [[2**63]]}, f"holds {2**63}"),
        ({"token": 0.5}, "holds 0.5"),
        ({"token": [["1"]]}, "not such numbers"),
        ({"token": None}, "not such numbers"),
        ({"token": [[1], [1, 2]]}, "not given an array"),
        ({"token": [[1]], "lstm_h": [[[1e300] * 4]]}, r"holds 1e\+300"),
        (np.ones((1, 1), np.int64), "ndarray with no input's name"),
    ],
)
def test_bad_input_is_explained(bundle, inputs, message):
    with pytest.raises(InputError, match=message):
        bundle.step(inputs)


def test_an_input_given_twice_is_refused(bundle):
    with pytest.raises(InputError, match="both in the mapping and by keyword"):
        bundle.run({"token": [[1]]}, token=[[2]])


def test_python_numbers_take_the_tensors_type(bundle):
    state = [[[0.1, 1, True, -2.5]]]
    from_arrays = bundle.run(token=np.array([[3]]), lstm_h=np.array(state, np.float32))
    np.testing.assert_array_equal(bundle.run(token=[[3.0]], lstm_h=state)["y"], from_arrays["y"])


def test_real_values_for_a_quantized_input_get_its_formula():
    model = parse(
        "g (int8[3] q) => (y) <float s = {0.25}, int8 z = {-13}> { y = DequantizeLinear(q, s, z) }"
    )
    bundle, x = glowbridge.compile(model, verify=False), np.float32([1, -2, 100])
    for given in (x, x.tolist(), x.astype(np.int32)):
        with pytest.raises(InputError, match="it is quantized") as refusal:
            bundle.run(q=given)
    steps = eval(str(refusal.value).partition(" x as ")[2], {"numpy": np, "x": x})
    for given in (steps, steps.tolist()):
        np.testing.assert_array_equal(bundle.run(q=given)["y"], [1, -2, (127 + 13) * 0.25])
