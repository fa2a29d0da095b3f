"""Run-time lengths through convolutions, pools, padding, resizing and recurrent layers.

Each net is compared with ONNX Runtime at every length, with NaNs beyond it.
"""

import itertools

import numpy as np
import pytest
from support.backend import FORMS, HOST, QUICK_FORMS, form
from support.open_nets import OpenNet, Runner

from glowbridge.core.errors import BlockedError

# The batch and the spatial axes. Each of them is open in some case, and all are in the last.
IMAGES = [(1, "w"), ("n", "w"), (1, "h", 9), (1, 6, "w"), ("n", 5, 7), ("n", "h", "w")]


def image_net(seed):
    return OpenNet(seed, n=(0, 3), h=(5, 12), w=(5, 30))


def random_window(net, rank):
    """Attributes for a window that spans at most five inputs."""
    taps = [net.integer(1, 3) for _ in range(rank)]
    return {
        "kernel_shape": taps,
        "strides": [net.integer(1, 3) for _ in taps],
        "dilations": [net.integer(1, 2) for _ in taps],
        "pads": [net.integer(0, n - 1) for n in taps * 2],
    }


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_convolutions(build):
    net, images = image_net(1), IMAGES if build is HOST else IMAGES * 3
    # These are dense, depthwise, grouped, and of few channels or filters.
    kinds = itertools.cycle([(9, 10, 1), (10, 10, 10), (6, 4, 2), (2, 9, 1), (16, 1, 1)])
    for (batch, *sizes), (channels, filters, group) in zip(images, kinds, strict=False):
        window = random_window(net, len(sizes))
        weights = net.noise(filters, channels // group, *window["kernel_shape"])
        x = net.input(batch, channels, *sizes)
        net.node("Relu", net.node("Conv", x, weights, net.noise(filters), group=group, **window))
    for (batch, *sizes), group in zip(IMAGES[::2] + IMAGES[-1:], (1, 4, 2, 1), strict=True):
        window = random_window(net, len(sizes))
        weights = net.noise(4, 4 // group, *window["kernel_shape"])
        net.node("ConvTranspose", net.input(batch, 4, *sizes), weights, group=group, **window)
    net.node("Conv", net.input("n", 8, "w"), net.noise(9, 8, 1))
    net.node("Conv", net.input(1, 2, "w"), net.noise(3, 2, 3), auto_pad="SAME_UPPER", strides=[2])
    net.check(build)


@pytest.mark.slow
def test_winograd_takes_lengths():
    net = OpenNet(2, n=(1, 3), h=(1, 14), t=(1, 70))
    net.node("Conv", net.input(1, 32, "t"), net.noise(32, 32, 7) / 9, pads=[9, 9], dilations=[3])
    for shape in [(1, 16, "t", 12), ("n", 16, 12, 12), ("n", 16, "h", "t")]:
        net.node("Conv", net.input(*shape), net.noise(16, 16, 3, 3) / 9, pads=[1] * 4)
    assert [call.kernel for call in net.check().compiled.plan.calls].count("winograd") == 4


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_pools(build):
    net = image_net(3)
    for (batch, *sizes), operator in itertools.product(IMAGES, ("MaxPool", "AveragePool")):
        window = random_window(net, len(sizes)) | {"ceil_mode": net.integer(0, 1)}
        if operator == "AveragePool":
            window |= {"count_include_pad": net.integer(0, 1), "dilations": [1] * len(sizes)}
        net.node(operator, net.input(batch, net.pick(1, 9, 9), *sizes), **window)
    x = net.input("n", 3, "h", "w")
    net.node("AveragePool", x, kernel_shape=[3, 2], dilations=[2, 2], pads=[2, 1, 1, 1])
    net.node("LpPool", x, kernel_shape=[2, 3], strides=[2, 1])
    net.node("GlobalAveragePool", x)
    net.node("GlobalMaxPool", x)
    net.check(build, [{"n": 1 + w % 3, "h": 5 + w % 8, "w": w} for w in range(5, 31)])


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_padding_and_frames(build):
    net = OpenNet(4, h=(4, 9), w=(4, 20))
    x = net.input(2, "h", "w")
    for mode in ("constant", "reflect", "edge", "wrap"):
        net.node("Pad", x, [0, 2, 3, 0, 0, 1], mode=mode)
    net.node("Pad", x, [0, -1, 2, 1, 2, -3], 1.5)
    # These amounts crop at some lengths and pad at others.
    amount = net.node("Sub", net.size(x, 2), [6])
    amounts = net.node("Concat", amount, amount, axis=0)
    net.node("Pad", net.noise(7, 3), amounts, 2.0, [0])
    net.node("Pad", x, amounts, None, [2])
    net.node("STFT", net.input(2, "w", 1), np.int64(3), net.noise(4))
    net.check(build)


@pytest.mark.slow
@pytest.mark.parametrize("build", FORMS)
def test_resizing(build):
    net = OpenNet(5, h=(2, 7), w=(2, 19))
    x = net.input(1, 3, "h", "w")
    mappings = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
    mappings += ["align_corners", "asymmetric"]
    roundings = itertools.cycle(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    sizes = net.node("Concat", [1, 3], net.size(x, 3), [5], axis=0)
    for mapping, mode in itertools.product(mappings, ("nearest", "linear")):
        scales = np.array([1, 1, net.pick(0.5, 2, 3), net.pick(1.5, 2)], np.float32)
        attributes = {"coordinate_transformation_mode": mapping, "nearest_mode": next(roundings)}
        target = net.pick([scales], [None, sizes])
        net.node("Resize", x, None, *target, mode=mode, **attributes)
    scales = np.array([1, 1, 2, 0.5], np.float32)
    net.node("Resize", x, None, scales, mode="cubic", exclude_outside=1)
    net.node("Resize", x, None, scales, mode="linear", antialias=1)
    for padding, corners in [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]:
        grid = net.input(1, "w", 2, 2)
        net.node("GridSample", x, grid, padding_mode=padding, align_corners=corners)
    net.node("LRN", x, size=3)
    net.check(build)


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_recurrent_layers(build):
    net = OpenNet(6, t=(1, 27), n=(1, 5))
    cases = [("LSTM", 4, 1, False), ("GRU", 3, "n", True), ("RNN", 1, 2, True)]
    for operator, gates, batch, has_lengths in cases:
        weights = [net.noise(2, gates * 5, *rest) for rest in [(3,), (5,)]]
        x, ends = net.input("t", batch, 3), None
        if has_lengths:
            ends = net.node("Min", net.indices(0, 20, batch), net.size(x, 0))
            ends = net.node("Cast", ends, to=6)
        operands = x, *weights, net.noise(2, gates * 10), ends, net.input(2, batch, 5)
        net.node(operator, *operands, outputs=2, hidden_size=5, direction="bidirectional")
    net.check(build)


def test_what_needs_a_fixed_size_is_refused_by_name():
    net = OpenNet(t=(2, 9))
    net.node("MaxPool", net.input(1, 2, "t"), kernel_shape=[2], outputs=2)
    with pytest.raises(BlockedError, match=r"(?s)MaxPool.*indices.*'t'.*--dim t=9"):
        net.compile()


@pytest.mark.slow
@pytest.mark.parametrize("build", FORMS)
def test_integer_sums(build):
    net = image_net(7)

    def levels(dtype):
        limits = np.iinfo(dtype)
        return lambda *shape: net.random.integers(limits.min, limits.max + 1, shape, dtype)

    kinds = itertools.cycle([(8, 10, 1), (10, 10, 10), (6, 4, 2), (3, 9, 1), (16, 16, 16)])
    for (batch, *sizes), (channels, filters, group) in zip(IMAGES * 2, kinds, strict=False):
        window = random_window(net, len(sizes))
        weights = levels(np.uint8)(filters, channels // group, *window["kernel_shape"])
        x = net.input(batch, channels, *sizes, draw=levels(np.uint8))
        net.node("ConvInteger", x, weights, np.uint8(3), np.uint8(120), group=group, **window)
    x, _, zero = net.node("DynamicQuantizeLinear", net.input(2, "w", 9), outputs=3)
    net.node("MatMulInteger", x, levels(np.uint8)(9, 11), zero, np.uint8(128))
    net.check(build)


@pytest.mark.slow
def test_microkernels_take_an_outermost_length():
    net = OpenNet(n=(1, 12))
    grid = np.float32(0.02), np.int8(-5)
    for groups, taps, stride, rest in itertools.product((1, 8), (1, 3), (1, 2), ([], [4])):
        x = net.node("QuantizeLinear", net.input(1, 8, "n", *rest), *grid)
        sizes = [taps] * (1 + len(rest))
        weights = net.random.integers(-127, 128, (8, 8 // groups, *sizes)).astype(np.int8)
        y = net.node(
            "Conv",
            net.node("DequantizeLinear", x, *grid),
            net.node("DequantizeLinear", weights, np.float32(0.003)),
            group=groups,
            strides=[stride] * len(sizes),
            pads=[taps - 1] * len(sizes) + [taps // 2] * len(sizes),
        )
        net.node("QuantizeLinear", net.node("Relu", y) if stride == 2 else y, *grid)
    network = net.network()
    general, micro = (Runner(network, form("size", lanes)) for lanes in (4, 1))
    assert sum(call.kernel.startswith("micro") for call in micro.compiled.plan.calls) == 16
    for lengths in ({"n": n} for n in range(1, 13)):
        feeds = net.feeds_at(lengths)
        assert general.run(lengths, feeds) == micro.run(lengths, feeds) == 0
        for name in micro.compiled.output_offsets:
            np.testing.assert_array_equal(micro.output(name), general.output(name))
