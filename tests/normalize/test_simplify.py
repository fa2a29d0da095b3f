"""The simplification passes remove work and keep the results."""

import numpy as np
import pytest
from support.graphs import noise, normalize_checked, operators, parse

WEIGHTS = {
    "w": noise(4, 4, 3, 3),
    "grouped": noise(4, 2, 3, 3),
    "dense": noise(120, 4),
    "dense_t": noise(4, 120),
    "b": noise(4),
    "variance": abs(noise(4, seed=1)),
    "channel": noise(4, 1, 1) + 2,
    "column": noise(4),
    "spatial": np.int64([0, 0, 1, 0, 0, 0, 2, 1]),
    "crop": np.int64([0, 0, -1, 0, 0, 0, 0, 1]),
    "one": np.float32(1),
}
NORM = "y = BatchNormalization<epsilon = 0.01>(c, column, b, b, variance)"
SWAP = "Transpose<perm = [0, 2, 3, 1]>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"c = Conv(x, w) {NORM}", "Conv"),
        (f"c = Conv<group = 2>(x, grouped, b) {NORM}", "Conv"),
        (f"c = ConvTranspose<group = 2>(x, grouped, b) {NORM}", "ConvTranspose"),
        (f"f = Flatten(x) c = Gemm<alpha = 2.0, beta = 3.0>(f, dense, b) {NORM}", "Flatten Gemm"),
        (f"f = Flatten(x) c = Gemm<transB = 1>(f, dense_t) {NORM}", "Flatten Gemm"),
        ("c = Conv(x, w) m = Mul(channel, c) s = Sub(one, m) y = Div(s, channel)", "Conv"),
        (f"a = Conv(x, w) c = Relu(a) {NORM}", "Conv Relu BatchNormalization"),
        ("c = Conv(x, w) y = Mul(c, column)", "Conv Mul"),
        ("c = Conv(x, w) y = Div(channel, c)", "Conv Div"),
        ("c = Conv(x, w) m = Mul(c, channel) y = Add(m, c)", "Conv Mul Add"),
        ("p = Pad(x, spatial) y = Conv<pads = [1, 0, 0, 1], strides = [2, 2]>(p, w)", "Conv"),
        ('p = Pad(x, spatial) q = Pad(p, spatial) y = Conv<auto_pad = "VALID">(q, w)', "Conv"),
        ('p = Pad(x, spatial) y = Conv<auto_pad = "SAME_UPPER">(p, w)', "Pad Conv"),
        ("p = Pad(x, spatial, one) y = Conv(p, w)", "Pad Conv"),
        ('p = Pad<mode = "edge">(x, spatial) y = Conv(p, w)', "Pad Conv"),
        ("p = Pad(x, crop) y = Conv(p, w)", "Pad Conv"),
        (f"a = {SWAP}(x) c = Transpose<perm = [0, 3, 1, 2]>(a) y = Relu(c)", "Relu"),
        (f"a = {SWAP}(x) y = Transpose(a)", "Transpose"),
        ("a = Exp(x) c = Exp(x) y = Add(a, c)", "Exp Add"),
        ("a = Elu<alpha = 2.0>(x) c = Elu(x) y = Add(a, c)", "Elu Elu Add"),
    ],
)
def test_results_stay_the_same_with_fewer_layers(body, expected):
    model = parse(f"g (float[1, 4, 5, 6] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    assert operators(normalize_checked(model)) == expected.split()


def test_a_result_that_is_an_output_is_not_folded_away():
    model = parse(
        f"g (float[1, 4, 5, 6] x) => (float[] c, float[] y) {{ c = Conv(x, w) {NORM} }}", **WEIGHTS
    )
    assert operators(normalize_checked(model)) == ["Conv", "BatchNormalization"]
