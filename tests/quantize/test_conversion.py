"""With `convert=True`, a bundle's `run` and `step` take and give real values."""

import numpy as np
import pytest
from support.graphs import noise, parse, run

import glowbridge

BODY = """
    real = DequantizeLinear(given, scale, zero)
    sum = Add(real, offset)
    levels = QuantizeLinear(sum, coarse, middle)
"""
NUMBERS = {
    "scale": np.float32(0.02),
    "zero": np.int8(-7),
    "coarse": np.float32(0.03),
    "middle": np.uint8(100),
}


@pytest.fixture(scope="module")
def bundle():
    text = f"""net (int8[40] given, float[40] convert) => (uint8[40] levels, float[40] offset) {{
        offset = Neg(convert) {BODY}
    }}"""
    return glowbridge.compile(parse(text, **NUMBERS), verify=False)


def test_it_converts_as_onnx_does(bundle):
    text = f"""net (float[40] x, float[40] offset) => (float[40] y, int8[40] given) {{
        given = QuantizeLinear(x, scale, zero) {BODY}
        y = DequantizeLinear(levels, coarse, middle)
    }}"""
    x, other = 4 * noise(40), noise(40, seed=1)
    expected = run(parse(text, **NUMBERS), {"x": x, "offset": -other})
    assert {-128, 127} <= set(expected["given"])
    for given in (x, np.float64(x), x.tolist(), expected["given"]):
        for call in (bundle.run, bundle.step):
            actual = call({"given": given, "convert": other}, convert=True)
            assert actual["levels"].dtype == np.float32
            np.testing.assert_allclose(actual["levels"], expected["y"], atol=1e-6)
            np.testing.assert_array_equal(actual["offset"], -other)
    assert bundle.run(given=expected["given"], convert=other)["levels"].dtype == np.uint8


@pytest.mark.parametrize(
    ("given", "convert", "message"),
    [
        (noise(40), False, "pass convert=True"),
        (np.full(40, np.nan), True, "holds NaN"),
        (
            np.zeros(40, np.int32),
            True,
            r"is int32.* from -128 to 127, convert it with \.astype\('int8'\)",
        ),
        (noise(41), True, "has shape"),
    ],
)
def test_what_it_refuses(bundle, given, convert, message):
    with pytest.raises(glowbridge.InputError, match=message):
        bundle.run({"given": given, "convert": noise(40)}, convert=convert)
