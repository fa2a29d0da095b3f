"""Tests that `run`, `step` and `reset` behave the same through the host and pybind11 runners."""

import numpy as np
import pytest
from support.bundles import AWKWARD_NAMES, negating_model, program, token_model, token_stream

import glowbridge
from glowbridge.core.errors import InputError
from glowbridge.runtime import load


@pytest.fixture(scope="module", params=["host", "pybind"])
def opener(request, tmp_path_factory):
    pybind = request.param == "pybind" and bool(program("g++"))

    def open_bundle(model):
        folder = tmp_path_factory.mktemp("bundle")
        glowbridge.compile(model, output=folder, name="net", verify=False)
        return load(folder, pybind=pybind)

    return open_bundle


@pytest.fixture(scope="module")
def shared(opener):
    return opener(token_model())


@pytest.fixture
def bundle(shared):
    yield shared
    shared.reset()


def assert_ends(results, tokens):
    np.testing.assert_allclose(results["y"].ravel(), token_stream(tokens)[-1], atol=1e-5)


def test_steps_equal_one_long_run_from_the_start_and_after_reset(bundle):
    tokens = [3, 1, 4, 1, 5, 9]
    for _ in range(2):
        results = [bundle.step(token=[[token]]) for token in tokens]
        rows = np.concatenate([result["y"] for result in results]).reshape(len(tokens), -1)
        np.testing.assert_allclose(rows, token_stream(tokens), atol=1e-5)
        bundle.reset()
    assert {name: array.shape for name, array in results[0].items()} == {
        "y": (1, 1, 1, 4),
        "lstm_h_out": (1, 1, 4),
        "lstm_c_out": (1, 1, 4),
    }


def test_state_given_to_run_lasts_one_call_and_given_to_step_replaces(bundle):
    after = bundle.run(token=[[2]])
    state = {"lstm_h": after["lstm_h_out"], "lstm_c": after["lstm_c_out"]}
    bundle.step(token=[[5]])
    assert_ends(bundle.run(state, token=[[7]]), [2, 7])
    assert_ends(bundle.run(token=[[7]]), [5, 7])
    bundle.step(state, token=[[7]])
    assert_ends(bundle.step(token=[[1]]), [2, 7, 1])


def test_a_token_outside_the_table_is_explained_and_changes_nothing(bundle):
    bundle.step(token=[[5]])
    with pytest.raises(InputError, match=r"'token' holds 11 at \[0, 0\].*'embed'.* to 10"):
        bundle.step(token=[[11]], lstm_h=np.ones((1, 1, 4), np.float32))
    with pytest.raises(InputError, match="out of range"):
        bundle._time_calls(1)
    assert_ends(bundle.step(token=[[7]]), [5, 7])


def test_timing_leaves_the_state_alone(bundle):
    bundle.step(token=[[5]])
    assert bundle._time_calls(100) > 0
    assert_ends(bundle.step(token=[[7]]), [5, 7])


@pytest.mark.slow
def test_a_second_bundle_of_the_same_name_takes_any_names_and_layouts(bundle, opener):
    model = negating_model(AWKWARD_NAMES)
    for name, shape in (("scalar", ()), ("empty", (2, 0))):
        extra = negating_model([(name, f"minus {name}")], shape).graph
        model.graph.MergeFrom(extra)
    values = np.arange(12, dtype=">f4").reshape(6, 2)[::-2].T
    inputs = {source: values + n for n, (source, _) in enumerate(AWKWARD_NAMES)}
    inputs[AWKWARD_NAMES[0][0]] = values
    results = opener(model).run(**inputs, scalar=np.float32(2), empty=[[], []])
    for source, result in AWKWARD_NAMES:
        np.testing.assert_array_equal(results[result], -inputs[source])
    assert results["minus scalar"].shape == () and results["minus scalar"] == -2
    assert results["minus empty"].shape == (2, 0)
    assert_ends(bundle.run(token=[[3]]), [3])
