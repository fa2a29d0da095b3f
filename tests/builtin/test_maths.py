"""The accuracy and corner cases of the kernels' element-wise functions and reductions."""

import math

import numpy as np
import pytest
from support.backend import FORMS, Net

TRUTHS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sqrt": np.sqrt,
    "Relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("build", FORMS)
def test_functions_are_accurate_over_all_floats(build):
    net = Net()
    any_bits = net.random.integers(0, 2**32, 50_000, dtype=np.uint32).view(np.float32)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 88.7, 88.8, -103, -105]
    ranges = [np.linspace(-limit, limit, 50_001) for limit in (1, 12, 110)]
    x = np.concatenate([any_bits, *(np.float32(part) for part in (special, *ranges))])
    name = net.feed(x)
    outputs = {operator: net.node(operator, name) for operator in TRUTHS}
    results = net.bundle(build).run(net.feeds)
    for operator, truth in TRUTHS.items():
        with np.errstate(all="ignore"):
            expected = truth(x.astype(np.float64)).astype(np.float32)
        actual = results[outputs[operator]]
        np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=1e-38, err_msg=operator)
    for operator in ("Tanh", "Erf"):
        far = np.abs(x) > 12
        np.testing.assert_array_equal(results[outputs[operator]][far], np.sign(x[far]))


def test_gelu_is_one_accurate_function_however_it_is_written():
    net = Net()
    special = [np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30, -1e-30]
    x = np.float32([*special, *np.linspace(-12, 12, 100_001)])

    def written_out(root, half):
        name = net.feed(x)
        curve = net.node("Add", 1.0, net.node("Erf", net.node("Div", name, root)))
        return net.node("Mul", half, net.node("Mul", curve, name))

    gelus = [net.node("Gelu", net.feed(x)), written_out(2**0.5, 0.5)]
    others = {written_out(*numbers): numbers for numbers in ((1.41, 0.5), (2**0.5, 0.51))}
    results = net.bundle().run(net.feeds)
    assert net.compile().extra_files["net.layers.inc"].count(b"/*body=*/Gelu") == len(gelus)
    for name, (root, half) in (dict.fromkeys(gelus, (2**0.5, 0.5)) | others).items():
        with np.errstate(all="ignore"):
            expected = half * (1 + TRUTHS["Erf"](x / np.float64(root)))
            factors = results[name][3:] / x[3:]
        np.testing.assert_array_equal(results[name][:3], [np.inf, np.nan, np.nan])
        checked = np.isfinite(factors) if name in others else x[3:] != 0
        np.testing.assert_allclose(factors[checked], expected[3:][checked], rtol=0, atol=3e-7)


def test_nan_is_never_dropped():
    net = Net()
    x = net.noise(1, 11, 4, 4)
    x[0, :, 1, 2] = np.nan
    name = net.feed(x)
    outputs = [
        net.node("Max", name, 9.0),
        net.node("Min", -9.0, name),
        net.node("Clip", name, 0.0, 6.0),
        net.node("Softmax", name),
        net.node("MaxPool", name, kernel_shape=[2, 2], strides=[2, 2]),
        net.node("ReduceMax", name, [3]),
    ]
    results = net.bundle().run(net.feeds)
    assert [np.isnan(results[output]).sum() for output in outputs] == [11, 11, 11, 44, 11, 11]


def test_integer_corner_cases_do_not_trap():
    net = Net()
    lowest = np.iinfo(np.int32).min
    a, b = net.feed(np.int32([7, -7, lowest, 5])), net.feed(np.int32([-2, 2, -1, 5]))
    floats = net.feed(np.float32([np.nan, 1e30, -1e30, -2.9]))
    expected = {
        net.node("Div", a, b): np.int32([-3, -3, lowest, 1]),
        net.node("Mod", a, b): np.int32([-1, 1, 0, 0]),
        net.node("Cast", floats, to=6): np.int32([0, -lowest - 1, lowest, -2]),
    }
    net.check(expected=expected)


@pytest.mark.parametrize("build", FORMS)
def test_reductions_and_normalization(build):
    net = Net(6)
    for operator in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
        shape = [net.integer(1, 4), net.integer(1, 11), net.integer(1, 37)]
        axes = net.pick([0], [1], [-1], [0, 2], [1, 2], None)
        net.node(f"Reduce{operator}", net.input(*shape), axes, keepdims=net.pick(0, 1))
    net.node("ReduceSum", net.feed(np.arange(12).reshape(3, 4)), [0])
    x = net.input(2, 5, 19)
    for axis in range(3):
        net.node("Softmax", x, axis=axis)
        net.node("LogSoftmax", x, axis=axis)
    net.node("LayerNormalization", x, net.noise(19), net.noise(19))
    net.node("LayerNormalization", x, net.noise(5, 19), axis=1, outputs=3)
    net.node("InstanceNormalization", x, net.noise(5), net.noise(5))
    net.node("BatchNormalization", x, *net.noise(3, 5), np.abs(net.noise(5)))
    net.check(build)


@pytest.mark.parametrize("build", FORMS)
def test_a_long_sum_keeps_its_precision(build):
    net = Net()
    mean = net.node("ReduceMean", net.feed(np.full(1_000_000, 0.1, np.float32)), keepdims=0)
    assert net.bundle(build).run(net.feeds)[mean] == pytest.approx(0.1, rel=5e-5)


@pytest.mark.parametrize("build", FORMS)
def test_softmax_keeps_tiny_shares_and_zeroes_masked_ones(build):
    net = Net()
    x = np.zeros((19, 3), np.float32)
    x[:, 0], x[:, 1] = np.linspace(-120, 0, 19), net.pick(-np.inf, -1e9)
    name = net.node("Softmax", net.feed(x))
    powers = np.exp(x.astype(np.float64))
    expected = (powers / powers.sum(1, keepdims=True)).astype(np.float32)
    actual = net.bundle(build).run(net.feeds)[name]
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-45)
    assert not actual[:, 1].any()
