"""Tests that the measured noise covers rounding in ill-conditioned models, yet hides no fault."""

import numpy as np
import pytest
from support.faults import edit_weights, plant
from support.graphs import noise, parse

import glowbridge
from glowbridge.core.errors import VerificationError
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions
from glowbridge.pipeline import verify_existing_bundle
from glowbridge.verify.comparison.perturbed_model import PERTURB, export_perturbed
from glowbridge.verify.comparison.tolerance import has_overflowed


def half_inside():
    text = """g (float[4,16] x) => (float[4,8] y) {
        narrow = Cast<to=10>(x)
        a = MatMul(narrow, first)
        b = Tanh(a)
        c = MatMul(b, second)
        d = Add(c, bias)
        y = Cast<to=1>(d)
    }"""
    weights = {"first": noise(16, 16) / 4, "second": noise(16, 8), "bias": noise(8)}
    return parse(text, **{name: array.astype(np.float16) for name, array in weights.items()})


def test_float16_inside_passes_within_its_own_noise(tmp_path):
    glowbridge.compile(half_inside(), output=tmp_path, verify=False)
    assert verify_existing_bundle(tmp_path).status == "passed"


def test_float16_noise_hides_no_wrong_weight(tmp_path, monkeypatch):
    def spoil(graph):
        edit_weights(graph.initializers["second"], lambda array: np.add.at(array, (0, 0), 0.25))

    plant(monkeypatch, spoil)
    with pytest.raises(VerificationError):
        glowbridge.compile(half_inside(), output=tmp_path)


def perturbation(model, **feeds):
    """The largest relative change that the perturbed model makes to an element of `y`."""
    session = Session(export_perturbed(normalize(model, ModelOptions())))
    plain, perturbed = (session.run(feeds | {PERTURB: np.float32(on)})["y"] for on in (0, 1))
    return np.abs(perturbed / plain - 1).max()


def test_branches_are_perturbed_too():
    text = """g (float[64] x, bool c) => (float[64] y) {
        y = If<then_branch=a () => (float[64] p) { p = Exp(x) },
               else_branch=b () => (float[64] q) { q = Neg(x) }>(c)
    }"""
    assert 0 < perturbation(parse(text), x=noise(64), c=True) < 1e-6
    assert perturbation(parse(text), x=noise(64), c=False) == 0


def test_the_perturbation_covers_the_drift_of_a_long_sum():
    model = parse("g (float[2048,64] x) => (float[1,64] y) { y = ReduceMean<axes=[0]>(x) }")
    x = np.tile(1 + noise(64) / 8, (2048, 1))
    drift = np.abs(np.cumsum(x, axis=0)[-1] / 2048 / x[0] - 1).max()
    assert drift / 4 < perturbation(model, x=x) < 1e-4


def test_only_huge_values_beside_ones_that_are_not_finite_show_an_overflow():
    assert has_overflowed(np.float32([3e37, np.nan, -np.inf]))
    assert not has_overflowed(np.float32([3e37, 1]))
    assert not has_overflowed(np.float32([np.finfo(np.float32).min, -np.inf, 1]))


def test_the_perturbation_lets_a_large_state_leak_through_a_closed_gate():
    text = """g (float[1,1,1] x, float[1,1,64] c) => (float[1,1,64] y) {
        all, h, y = LSTM<hidden_size=64>(x, w, r, "", "", "", c)
    }"""
    model = parse(text, w=np.full((1, 256, 1), -50, np.float32), r=np.zeros((1, 256, 64), "f"))
    session = Session(export_perturbed(normalize(model, ModelOptions(no_state=True))))
    feeds = {
        "x": np.ones((1, 1, 1), "f"),
        "c": np.full((1, 1, 64), 255, "f"),
        PERTURB: np.float32(1),
    }
    assert 1e-5 < np.abs(session.run(feeds)["y"]).max() < 1e-4
