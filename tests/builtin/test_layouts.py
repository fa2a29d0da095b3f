"""Maps and reductions are right when their operands have different layouts in memory."""

import numpy as np
import pytest
from support.backend import FORMS, HOST, Net


def kernels(bundle):
    return [call.kernel for call in bundle.manifest.plan.calls]


@pytest.mark.parametrize("build", FORMS)
def test_transposes_with_every_remainder(build):
    net = Net(1)
    for shape in [(48, 64), (49, 47), (17, 131), (3, 35, 40), (2, 19, 3, 33), (5, 7, 6, 23)]:
        order = np.roll(range(len(shape)), net.integer(1, len(shape) - 1)).tolist()
        net.node("Transpose", net.input(*shape), perm=order)
    bundle = net.check(build)
    if build.optimize == "speed" and build.target.lanes > 1:
        assert kernels(bundle).count("transpose") >= 3


@pytest.mark.parametrize("build", FORMS)
def test_arithmetic_on_either_side_of_a_transposition(build):
    net = Net(2)

    def turned(x=None):
        return net.node("Transpose", x or net.input(2, 51, 43), perm=[0, 2, 1])

    square = net.node("Tanh", net.input(50, 50))
    net.node("Add", square, net.node("Transpose", square))
    straight = net.node("Softmax", net.input(2, 43, 51))
    net.node("Softmax", net.node("Add", straight, turned()))  # which may overwrite `straight`
    net.node("Sigmoid", net.node("Mul", turned(), turned()))
    net.node("Sub", net.node("Mul", turned(), net.noise(43, 1)), net.noise(51))
    net.node("Where", net.feed(net.noise(43, 51) > 0), turned(), turned())
    net.node("Less", turned(), net.input(2, 43, 51))
    net.node("Cast", net.node("Mul", turned(), 20.0), to=6)
    net.node("QuantizeLinear", turned(), 0.25, np.int8(3))
    turned(net.feed(net.random.integers(0, 9, (2, 51, 43))))
    turned(net.node("Gather", net.input(2, 9, 43), net.feed(np.arange(51) % 9), axis=1))
    net.node("Concat", turned(), turned(), axis=2)
    net.check(build)


@pytest.mark.parametrize("build", FORMS)
def test_reductions_of_wide_deep_and_short_axes(build):
    net = Net(3)
    for shape, axes in [
        ((300, 133), [0]),
        ((2, 7, 64), [1]),
        ((3, 5, 211), [0, 1]),
        ((37, 2), [1]),
        ((5, 19, 3), [2]),
        ((4, 21, 3), [0, 2]),
    ]:
        x = net.input(*shape)
        net.node("Log", net.node("ReduceSumSquare", x, axes))
        net.node("Cast", net.node("Mul", net.node("ReduceMax", x, axes), 100.0), to=7)
        net.node("ReduceMean", net.node("Sigmoid", x), axes)
    net.check(build)


@pytest.mark.parametrize("build", FORMS)
def test_a_sum_of_many_short_runs_keeps_its_precision(build):
    net = Net()
    mean = net.node("ReduceMean", net.feed(np.full((50_000, 2, 16), 0.1, np.float32)), [0, 2])
    assert net.bundle(build).run(net.feeds)[mean] == pytest.approx(0.1, rel=2e-5)


@pytest.mark.parametrize(("groups", "transposes"), [(1, False), (2, False), (8, True)])
def test_a_group_norm_leaves_wide_groups_channels_last(groups, transposes):
    net = Net(7)
    x = net.node("Conv", net.input(2, 1, 12, 14), net.noise(32, 1, 3, 3))
    x = net.node("Reshape", x, [0, groups, -1])
    x = net.node("InstanceNormalization", x, net.noise(groups), net.noise(groups))
    x = net.node("Conv", net.node("Reshape", x, [0, 32, 10, -1]), net.noise(8, 32, 1, 1))
    net.node("GlobalAveragePool", x)
    assert ("transpose" in kernels(net.check())) == transposes


def test_stacked_planes_can_be_read_in_any_way():
    net = Net(4)
    planes = [net.node("Tanh", net.input(1, 9, 20, 1)) for _ in range(3)]
    stacked = net.node("Concat", *planes, axis=3)
    net.node("Reshape", stacked, [9, 60])
    net.node("Conv", net.node("Transpose", stacked, perm=[0, 3, 1, 2]), net.noise(4, 3, 2, 2))
    net.node("Softmax", stacked)
    net.check()


def test_shuffled_channels_stay_channels_last():
    net = Net(5)
    x = net.node("Conv", net.input(1, 1, 20, 20), net.noise(32, 1, 3, 3))
    x = net.node("Transpose", net.node("Reshape", x, [1, 2, 16, 18, 18]), perm=[0, 2, 1, 3, 4])
    x = net.node("Conv", net.node("Reshape", x, [1, 32, 18, 18]), net.noise(8, 32, 1, 1))
    net.node("GlobalAveragePool", x)
    assert "transpose" not in kernels(net.check(HOST))


@pytest.mark.parametrize("build", FORMS)
def test_a_cast_to_half_and_back_rounds_as_numpy_does(build):
    net = Net(6)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    any_bits = net.random.integers(0, 2**32, 20_000, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([(halves[1:] + halves[:-1]) / 2, any_bits, np.float32([65519, 65520])])
        expected = x.astype(np.float16).astype(np.float32)
    name = net.node("Cast", net.node("Cast", net.feed(x), to=10), to=1)
    actual = net.bundle(build).run(net.feeds)[name]
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))
