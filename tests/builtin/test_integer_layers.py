"""Layers between DequantizeLinear and QuantizeLinear run in integers, and round to nearest."""

import numpy as np
import pytest
from support.backend import form
from support.graphs import normalize_checked, parse, run
from support.quantized_nets import QuantizedNet

from glowbridge.graph.integer_layers import FixedPointMultiplier
from glowbridge.quantize import fuse_qdq
from glowbridge.verify.quantized.integer_reference import IntegerReference

# The first has the fused multiply-add of x86, where the CPU does.
FORMS = [form(), form("size", features=()), form("size", lanes=1)]


def check(net):
    """Every form gives the same bytes, of which few differ from ONNX Runtime's, and by one step."""
    assert fuse_qdq(net.network()).float_layers == ()
    expected = run(net.model(), net.feeds)
    first, *others = (net.bundle(options).run(net.feeds) for options in FORMS)
    for name, wanted in expected.items():
        assert len(np.unique(wanted)) > 2, name
        assert first[name].dtype == wanted.dtype
        steps = np.abs(first[name].astype(int) - wanted)
        assert steps.max() <= 1 and steps.sum() <= 1 + steps.size // 200, name
        for other in others:
            np.testing.assert_array_equal(other[name], first[name], name)


def test_products_with_what_follows_them():
    net = QuantizedNet(1)

    def convolution(*bias, **attributes):
        return net.node("Conv", net.real(1, 6, 7, 5), net.weights(11, 6, 3, 3), *bias, **attributes)

    bias = net.node("DequantizeLinear", np.arange(-500, 600, 100, np.int32), np.float32(1e-3))
    net.quantized("Relu", convolution(bias, pads=[1, 1, 1, 1]))
    net.quantized("Clip", convolution(net.noise(11), strides=[2, 1]), 0.5, 2.0)
    statistics = *(net.noise(11) for _ in range(3)), 1 + net.noise(11) ** 2
    net.quantized("BatchNormalization", convolution(), *statistics)
    net.quantized("Flatten", net.node("MaxPool", convolution(), kernel_shape=[2, 2]))
    residual = net.node("DequantizeLinear", net.quantized("Relu", convolution()), 0.05)
    net.quantized("Add", residual, net.real(1, 11, 5, 3))
    net.quantized("Conv", net.real(2, 10, 12), net.weights(10, 1, 5), group=10, scale=0.01)

    product = net.node("MatMul", net.real(2, 5, 30), net.weights(30, 9, axis=1))
    net.quantized("Add", net.noise(9), product)
    net.quantized(
        "Gemm",
        net.real(30, 4),
        net.weights(9, 30),
        net.noise(9),
        transA=1,
        transB=1,
        alpha=0.5,
        beta=2.0,
    )
    net.quantized("MatMul", net.real(4, 30), net.node("Transpose", net.weights(9, 30)))
    keys = net.node("Transpose", net.real(2, 7, 8), perm=[0, 2, 1])
    net.quantized("Mul", net.node("MatMul", net.real(2, 5, 8), keys), 0.25, scale=0.1)
    check(net)


def test_transposed_convolutions():
    net = QuantizedNet(8)
    for rank in (1, 2, 2, 2, 3):
        taps, strides = ([net.integer(1, most) for _ in range(rank)] for most in (4, 3))
        attributes = {
            "strides": strides,
            "pads": [net.integer(0, tap // 2) for tap in taps * 2],
            "output_padding": [net.integer(0, stride - 1) for stride in strides],
        }
        operands = net.real(2, 4, *[3] * rank), net.weights(4, 5, *taps, axis=1), net.noise(5)
        net.quantized("Relu", net.node("ConvTranspose", *operands, **attributes), scale=0.02)
    check(net)


def test_factors_from_tiny_to_large():
    net = QuantizedNet(2)
    scales = np.geomspace(1e-12, 30, 40)
    weights = net.weights(1, 40, axis=1, scales=scales)
    bias = np.where(scales < 0.1, net.noise(40), 0).astype(np.float32)
    net.quantized("Gemm", net.real(300, 1), weights, bias)
    check(net)


def test_element_wise_layers():
    net = QuantizedNet(3)
    for operator in ("Add", "Sub", "Mul"):
        net.quantized(operator, net.real(3, 1, 21), net.real(4, 21))
    net.quantized("Add", net.real(3, 21), net.weights(21, scales=0.01))
    for operator in ("Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Relu", "Identity"):
        net.quantized(operator, net.real(100), scale=0.01)
    x = net.real(100)
    exact = np.float32(1 / 16), np.int8(-3)
    magnitudes = net.node(
        "DequantizeLinear", net.node("QuantizeLinear", net.node("Abs", x), *exact), *exact
    )
    net.quantized("Sqrt", magnitudes, scale=0.02)
    net.quantized("Mul", x, net.node("Sigmoid", net.node("Mul", x, 1.702)), scale=0.01)
    check(net)


def test_pools_softmax_and_movement():
    net = QuantizedNet(4)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 1, 1, 0]}
    for counted in (0, 1):
        net.quantized("AveragePool", net.real(1, 9, 6, 5), count_include_pad=counted, **window)
    net.quantized("AveragePool", net.real(1, 3, 11), kernel_shape=[2], strides=[2], ceil_mode=1)
    net.quantized("MaxPool", net.real(1, 9, 6, 5), **window)
    for operator in ("GlobalAveragePool", "GlobalMaxPool"):
        net.quantized(operator, net.real(2, 19, 2, 3))
    net.quantized("ReduceMean", net.real(5, 7, 9), [1], keepdims=0)
    for axis in (0, -1):
        net.quantized("Softmax", net.real(6, 30), axis=axis, scale=1 / 256)
    net.quantized("Concat", net.real(2, 9), net.real(2, 4), net.noise(2, 3), axis=1)
    net.quantized("Pad", net.real(3, 9), [1, 0, 0, 2])
    net.quantized("Resize", net.real(1, 2, 3, 4), None, np.float32([1, 1, 2, 2]))
    for part in net.node("Split", net.real(4, 9), outputs=2, num_outputs=2):
        net.quantized("Tanh", part, scale=0.01)
    check(net)


def test_qlinear_operators():
    net = QuantizedNet(5)
    x = net.feed(net.random.integers(0, 256, (1, 4, 6, 6), np.uint8)), 0.02, np.uint8(120)
    result = 0.04, np.uint8(100)
    filters = net.random.integers(0, 256, (5, 4, 3, 3), np.uint8), 0.003, np.uint8(140)
    net.node("QLinearConv", *x, *filters, *result, np.arange(5, dtype=np.int32) * 999, pads=[1] * 4)
    columns = net.random.integers(0, 256, (6, 10), np.uint8), 0.003, np.uint8(100)
    net.node("QLinearMatMul", *x, *columns, *result)
    check(net)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_random_networks_equal_the_stated_arithmetic(seed):
    net = QuantizedNet(seed)
    net.chain(10)
    assert fuse_qdq(net.network()).float_layers == ()
    expected = IntegerReference(net.network(), ()).run(net.feeds)
    assert max(len(np.unique(result)) for result in expected.values()) > 2
    for options in FORMS:
        net.check(options, expected)


@pytest.mark.parametrize("options", FORMS)
def test_channels_that_are_switched_off_cost_nothing(options):
    net = QuantizedNet(9)
    live = np.arange(64) % 11 == 3

    def layer(x, weights, scales=0.002, **attributes):
        scales = np.float32(np.broadcast_to(scales, len(weights)))
        filters = net.node("DequantizeLinear", weights.astype(np.int8), scales, axis=0)
        bias = net.noise(len(weights)) / 4
        return net.through_bytes(net.node("Conv", x, filters, bias, **attributes))

    def weights(*shape):
        return net.random.integers(-127, 128, shape)

    x = layer(net.real(1, 8, 6, 6), weights(64, 8, 1, 1))
    x = layer(x, weights(64, 1, 3, 3), group=64, pads=[1] * 4)
    # Only the filters that are too weak to matter read the other channels.
    reading = weights(64, 64, 1, 1) * (live | ~live[:, None])[..., None, None]
    net.quantized("Identity", layer(x, reading, np.where(live, 0.002, 1e-9)))
    bundle = net.check(options, IntegerReference(net.network(), ()).run(net.feeds))
    products = sum(call.multiply_adds for call in bundle.manifest.plan.calls)
    assert products <= 36 * (8 + 9 + 64) * max(8, options.target.lanes)


def test_a_float_result_still_has_8_bit_weights():
    net = QuantizedNet(6)
    net.node("Gemm", net.real(3, 64), net.weights(64, 64), net.noise(64), transB=1)
    net.node("Conv", net.real(1, 32, 4, 4), net.weights(32, 32, 2, 2), net.noise(32))
    assert net.check().manifest.memory.constant < 1.25 * 2 * 64 * 64


@pytest.mark.parametrize(
    ("build", "operator", "reason"),
    [
        (
            lambda net: net.quantized("LpNormalization", net.real(4, 4)),
            "LpNormalization",
            "no integer form",
        ),
        (
            lambda net: net.quantized("MatMul", net.real(4, 4), net.noise(4, 4)),
            "MatMul",
            "a constant that isn't",
        ),
        (
            lambda net: net.quantized("MatMul", net.real(4, 4), net.weights(4, 4)),
            "MatMul",
            "varies along the sum",
        ),
        (
            lambda net: net.quantized("MatMul", net.real(1, 70000), net.real(70000, 1), scale=99.0),
            "MatMul",
            "overflow",
        ),
        (lambda net: net.node("Gemm", net.real(4, 4), net.real(4, 4)), "MatMul", "its sums are"),
        (lambda net: net.node("Softmax", net.real(4, 4)), "Softmax", "doesn't quantize its result"),
    ],
)
def test_a_layer_left_in_float_is_named_with_the_reason(build, operator, reason):
    net = QuantizedNet(7)
    build(net)
    reasons = {layer.operator: layer.reason for layer in fuse_qdq(net.network()).float_layers}
    assert reason in reasons[operator]


def test_a_float_front_end_is_explained():
    text = """g (float[4] x) => (y) {
        [power] p = Mul(x, x) l = Log(p)
        q = QuantizeLinear(l, scale) d = DequantizeLinear(q, scale)
        [after] y = Mul(d, d)
    }"""
    layers = fuse_qdq(normalize_checked(parse(text, scale=np.float32(0.1)))).float_layers
    assert [found.layer for found in layers if "front end" in found.reason] == ["power"]


def test_a_layer_that_is_spelt_out_is_named_once():
    model = parse("""g (float[4] x) => (y) {
        [dynamic] q, s, z = DynamicQuantizeLinear(x)
        [back] d = DequantizeLinear(q, s, z)
        [soft] y = Softsign(d)
    }""")
    layers = fuse_qdq(normalize_checked(model)).float_layers
    assert [(found.layer, found.operator) for found in layers] == [
        ("dynamic", "DynamicQuantizeLinear"),
        ("back", "DequantizeLinear"),
        ("soft", "Softsign"),
    ]


def test_a_factor_is_close_and_never_gives_a_tie():
    real = np.concatenate([2.0 ** np.arange(-40, 8), np.geomspace(1e-12, 200, 500)])
    factor = FixedPointMultiplier.of(real)
    stated = np.ldexp(factor.multiplier.astype(float), -factor.shift - factor.pre_shift)
    np.testing.assert_allclose(stated, real, rtol=2**-23)
    assert (factor.multiplier % 2).all()


def test_a_product_with_a_float_result_reads_moved_integers():
    net = QuantizedNet()
    net.node("MatMul", net.node("Reshape", net.real(4, 2, 3), [4, 6]), net.weights(6, 5, axis=1))
    net.check()
