"""Resize, GridSample, pooling and Fourier transforms in the built-in back end."""

import itertools

import numpy as np
import pytest
from support.backend import Net

from glowbridge.core.errors import BlockedError

MAPPINGS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def image(net, channels, *size):
    """Channels-last in memory, as a convolution leaves it."""
    rank = len(size)
    return net.node(
        "Transpose", net.input(2, *size, channels), perm=[0, rank + 1, *range(1, rank + 1)]
    )


def test_nearest_neighbours():
    net = Net(3)
    for mapping, rounding in itertools.product(MAPPINGS, ROUNDINGS):
        x = image(net, 9, net.integer(1, 14), net.integer(2, 14))
        sizes = [2, 9, net.integer(1, 30), net.integer(1, 30)]
        options = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
        net.node("Resize", x, None, None, sizes, **options)
    net.node("Resize", net.feed(np.arange(6, dtype=np.uint8)), None, np.float32([2.5]))
    net.check()


def test_interpolation():
    net = Net(4)
    for mapping, mode in itertools.product(MAPPINGS, ["linear", "cubic"]):
        scales = np.float32([1, 1, net.pick(0.6, 1, 2), net.pick(0.5, 1.7, 3)])
        x = net.pick(image(net, 9, 7, 6), net.input(1, 2, 7, 6))
        net.node("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=mapping)
    net.node("Resize", image(net, 9, 20, 6), None, None, [2, 9, 3, 4], mode="linear", antialias=1)
    net.check()


def test_grid_sampling():
    net = Net(5)
    grid = net.feed(2 * net.noise(2, 4, 5, 2))
    modes = itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"])
    for i, (mode, padding) in enumerate(modes):
        options = {"mode": mode, "padding_mode": padding, "align_corners": i % 2}
        net.node("GridSample", image(net, 9, 5, 4), grid, **options)
    net.node("GridSample", net.input(1, 2, 3, 4, 2), net.input(1, 2, 2, 3, 3))
    net.check()


def test_a_grid_of_any_numbers_stays_inside_the_image():
    net = Net()
    wild = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e9, 0])
    grid = net.feed(np.stack(np.meshgrid(wild, wild), axis=-1)[None])
    x = net.feed(np.ones((1, 1, 3, 3), np.float32))
    for padding in ("border", "reflection"):
        net.node("GridSample", x, grid, mode="nearest", padding_mode=padding)
    assert all((y == 1).all() for y in net.bundle().run(net.feeds).values())


def test_pooling_beyond_the_kernel():
    net = Net(6)
    window = {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "pads": [1, 1, 0, 0, 1, 1]}
    for operator in ("MaxPool", "AveragePool", "LpPool"):
        net.node(operator, image(net, 9, 4, 3, 5), **window)
    ties = net.feed(net.random.integers(0, 3, (2, 2, 4, 3, 5)).astype(np.float32))
    for order in range(2):
        net.node("MaxPool", ties, outputs=2, storage_order=order, **window)
    net.node("LRN", image(net, 9, 3, 2), size=3, alpha=0.5)
    net.node("LpNormalization", net.input(3, 11), p=1, axis=0)
    net.check()


def test_fourier_transforms():
    net = Net(7)
    for parts, length, inverse in [(1, 12, 0), (2, 7, 0), (2, 16, 1)]:
        options = {"inverse": inverse, "onesided": int(parts == 1)}
        net.node("DFT", net.input(2, 10, 3, parts), np.array(length), np.array(1), **options)
    net.node("STFT", net.input(2, 70, 1), np.array(6), net.noise(16), onesided=1)
    net.check()


def test_a_long_transform_is_refused_before_its_matrix_is_made():
    net = Net()
    net.node("DFT", net.input(1, 7 << 14, 1))
    with pytest.raises(BlockedError, match=r"DFT0_0.*limit of 4096"):
        net.compile()
