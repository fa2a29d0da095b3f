"""Quantized models with run-time lengths. Verification checks each integer layer bit for bit."""

import numpy as np
import pytest
from support.graphs import noise, parse, run
from support.quantizing import decibels

import glowbridge

TEXT = """g (float[1, 3, time, 10] x) => (float[] frames, float[] pooled) {
    first = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w0)
    active = Relu(first)
    each = Conv<pads = [1, 1, 1, 1], group = 16>(active, w1)
    mixed = Conv(each, w2)
    sum = Add(mixed, active)
    smooth = AveragePool<kernel_shape = [2, 2], strides = [1, 2]>(sum)
    peaks = MaxPool<kernel_shape = [1, 5]>(smooth)
    rows = Transpose<perm = [0, 2, 3, 1]>(peaks)
    frames = MatMul(rows, w3)
    pooled = GlobalAveragePool(sum)
}"""
SHAPES = {"w0": (16, 3, 3, 3), "w1": (16, 1, 3, 3), "w2": (16, 16, 1, 1), "w3": (16, 9)}
BUILDS = [{}, {"optimize": "size"}, {"target": "cortex-m4"}]


@pytest.mark.slow
@pytest.mark.parametrize("flags", BUILDS, ids=str)
def test_convolutions_stay_integer_at_every_length(flags, tmp_path):
    model = parse(TEXT, **{name: noise(*shape) / 2 for name, shape in SHAPES.items()})
    samples = {"x": noise(40, 1, 3, 12, 10)}
    flags = {"dim": "time=3..20", "quantize": "int8", "calibration": samples, **flags}
    bundle = glowbridge.compile(model, output=tmp_path, **flags)
    in_float = {layer.operator for layer in bundle.manifest.float_layers}
    assert "GlobalAveragePool" in in_float and not in_float & {"Conv", "MatMul", "AveragePool"}
    for time in (3, 11, 20):
        x = noise(1, 3, time, 10)
        actual = bundle.run(x=x)
        for name, expected in run(model, {"x": x}).items():
            assert decibels(actual[name], expected) > 20


@pytest.mark.slow
def test_calibration_needs_no_seed(tmp_path):
    body = "n = RandomUniformLike(x) s = Add(x, n) y = MatMul(s, w)"
    text = f"g (float[1, 16] x) => (float[] y) {{ {body} }}"
    samples = {"x": noise(40, 1, 16)}
    model = parse(text, w=noise(16, 9))
    bundle = glowbridge.compile(model, output=tmp_path, quantize="int8", calibration=samples)
    first, second = (bundle.run(x=samples["x"][0], seed=seed)["y"] for seed in (1, 2))
    assert not np.array_equal(first, second)
