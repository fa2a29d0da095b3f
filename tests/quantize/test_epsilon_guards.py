"""Quantization keeps the epsilon that guards a division or a logarithm against zero."""

import numpy as np
import pytest
from support.graphs import noise, parse, run
from support.quantizing import quantizing, samples_for

import glowbridge
from glowbridge.quantize import fuse_qdq

WEIGHTS = {
    "w": noise(8, 8) / 3,
    "mel": abs(noise(8, 8, seed=1)),
    "tiny": np.float32(1e-6),
    "one": np.float32(1),
    "minus": np.float32(-0.5),
}
POWER = "a = MatMul(x, w) b = MatMul(x, mel) aa = Mul(a, a) bb = Mul(b, b) p = Add(aa, bb)"


def model_of(body, outputs="y"):
    used = {name: array for name, array in WEIGHTS.items() if f" {name})" in body}
    return parse(f"g (float[1,8] x) => ({outputs}) {{ {body} }}", **used)


def bundle_of(model, **flags):
    data = samples_for(model, 100)
    return glowbridge.compile(model, quantize="int8", calibration=data, verify=False, **flags)


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("e = Add(p, tiny) r = Sqrt(e) d = Div(a, r) z = MatMul(r, w) y = Mul(d, z)", {}),
        ("e = Max(p, tiny) z = MatMul(e, w) r = Pow(e, minus) d = Mul(a, r) y = Mul(d, z)", {}),
        ("m = MatMul(p, mel) e = Add(m, tiny) y = Log(e)", {}),
        ("m = MatMul(p, mel) e = Add(m, tiny) [log] y = Log(e)", {"keep_float": "log"}),
        ("e = Add(p, tiny) m = MatMul(e, mel) y = Log(m)", {}),
    ],
)
def test_silence_stays_what_it_was(body, flags):
    model, feeds = model_of(f"{POWER} {body}"), {"x": np.zeros((1, 8), np.float32)}
    # A divisor near zero makes some of these inaccurate on other inputs than silence.
    actual = bundle_of(model, accept_accuracy_loss=True, **flags).run(feeds)["y"]
    np.testing.assert_allclose(actual, run(model, feeds)["y"], atol=0.05)


def test_an_int8_output_is_not_the_divisor():
    model = model_of(f"{POWER} e = Add(p, tiny) d = Div(a, e) y = MatMul(d, w)", "y, e")
    made = quantizing(model, quantize="int8", calibration=samples_for(model), int8_io=True)
    [division] = [node for node in made.result.network.model.graph if node.op_type == "Div"]
    assert division.inputs[1].producer().op_type == "Add"


def test_a_floor_within_one_table_stays_in_integers():
    model = model_of("a = MatMul(x, w) b = Abs(a) e = Add(b, one) d = Div(a, e) y = MatMul(d, w)")
    made = quantizing(model, quantize="int8", calibration=samples_for(model), int8_io=True)
    assert fuse_qdq(made.result.network).float_layers == ()


def test_the_report_counts_what_rounding_made_infinite():
    model = model_of("a = MatMul(x, w) b = Abs(a) r = MatMul(b, mel) y = Div(r, b)")
    flags = {"calibration": samples_for(model, 400), "accept_accuracy_loss": True}
    made = quantizing(model, quantize="int8", **flags)
    accuracy = made.accuracy_of_model()
    assert accuracy.outputs[0].not_finite and "NaN or infinite" in accuracy.summary
    assert accuracy.warnings
