"""Signed zeros, infinities, NaN and zero divisors, against the standard's own words and code."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.backend import FORMS, Net
from support.graphs import run

import glowbridge
from glowbridge.core.errors import BlockedError, InputError

VALUES = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.3, -0.3, 2, -2, 3e38, -3e38])
LEFT, RIGHT = (array.ravel() for array in np.meshgrid(VALUES, VALUES))
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish LeakyRelu Log Mish Neg Reciprocal Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"""


def assert_same(actual, expected, message=""):
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-30, err_msg=message, strict=True)
    zeros = (actual == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), message)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("build", FORMS)
def test_element_wise_operators(build):
    net = Net(opset=28)
    x, a, b = net.feed(VALUES), net.feed(LEFT), net.feed(RIGHT)
    names = [net.node(operator, x) for operator in UNARY.split()]
    names += [net.node(operator, a, b) for operator in ("Add", "Sub", "Mul", "Div", "Pow", "Mod")]
    names.append(net.node("Mod", a, b, fmod=1))
    actual = net.bundle(build).run(net.feeds)
    expected = ReferenceEvaluator(net.model()).run(names, net.feeds)
    for name, wanted in zip(names, expected, strict=True):
        assert_same(actual[name], wanted, name)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_remainder_of_zero_has_the_divisors_sign_folded_or_not(dtype):
    net = Net(opset=28)
    a, b = np.array([0, -0.0, 0, -0.0, 4, -4], dtype), np.array([2, 2, -2, -2, -2, 2], dtype)
    names = [net.node("Mod", net.feed(a), y) for y in (b, net.feed(b))] + [net.node("Mod", a, b)]
    results = net.bundle().run(net.feeds)
    for name in names:
        assert_same(results[name], np.copysign(0, b), name)


@pytest.mark.parametrize("opset", [7, 10, 11, 12, 13, 21])
def test_an_absent_bound_of_clip_is_the_largest_float(opset):
    net, expected = Net(opset=opset), {}
    for dtype in (np.float16, np.float32, np.float64):
        x = np.array([-np.inf, -1, 7, np.inf, np.nan], dtype)
        # As an attribute, the default is that of a float32, whatever the data's type.
        with np.errstate(over="ignore"):
            most = dtype(np.finfo(np.float32 if opset < 11 else dtype).max)
        for low, high in ((None, None), (0.0, None), (None, 5.0)):
            for operand in (net.feed(x), x):
                bounds = [
                    None if bound is None else np.array(bound, dtype) for bound in (low, high)
                ]
                if opset < 11:
                    name = net.node("Clip", operand, min=low, max=high)
                else:
                    name = net.node("Clip", operand, *bounds)
                expected[name] = np.clip(x, -most if low is None else low, high or most)
    results = net.bundle().run(net.feeds)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(results[name], wanted, name, strict=True)


def test_an_infinite_bound_of_clip_stops_nothing():
    net = Net()
    name = net.node("Clip", net.feed(VALUES), -np.inf, np.inf)
    assert_same(net.bundle().run(net.feeds)[name], VALUES)


@pytest.mark.parametrize("build", FORMS)
def test_an_integer_divisor_of_zero_is_an_error(build):
    net = Net()
    for dtype in (np.uint8, np.int32, np.int64):
        for operator, attributes in (("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})):
            divisor = net.feed(np.arange(1, 20, dtype=dtype))
            net.node(operator, np.full((2, 19), 100, dtype), divisor, **attributes)
    bundle = net.check(build)
    for name, divisor in net.feeds.items():
        feeds = net.feeds | {name: divisor % 19}
        with pytest.raises(InputError, match="divides an integer by zero"):
            bundle.run(feeds)
        with pytest.raises(Exception, match="by zero"):
            run(net.model(), feeds)


def test_a_constant_divisor_of_zero_is_refused():
    net = Net()
    net.node("Div", net.feed(np.int32([1, 2])), np.int32([1, 0]))
    with pytest.raises(BlockedError, match="divides integers by zero"):
        net.compile()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"pybind": True}, {"target": "cortex-m4"}])
def test_division_by_zero_elsewhere(flags):
    net = Net()
    net.node("Div", np.int32([7]), net.node("Sub", net.feed(np.int32([2])), np.int32([1])))
    bundle = glowbridge.compile(net.model(), **flags)
    with pytest.raises(InputError, match="divides an integer by zero"):
        bundle.run(x0=np.int32([1]))
