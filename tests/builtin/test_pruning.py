"""Channels that training switched off are removed, and the results stay the same."""

import numpy as np
import pytest
from support.backend import HOST, Net, form
from support.graphs import run

CHANNELS, PIXELS = 67, 30
DEAD = np.arange(CHANNELS) % 7 > 0


def chain(net, between, made=1e-30, read=1e-30, taps=1):
    """Two layers, of which the first scales its DEAD filters by `made` and the second by `read`."""
    first, second = net.noise(CHANNELS, 5, taps, taps), net.noise(9, CHANNELS, taps, taps)
    first[DEAD] *= np.float32(made)
    second[:, DEAD] *= np.float32(read)
    pads = [taps // 2] * 4
    x = net.node("Conv", net.input(1, 5, 5, 6), first, net.noise(CHANNELS), pads=pads)
    return net.node("Conv", between(x), second, pads=pads)


def channels_computed(net, build=HOST):
    calls = net.check(build).manifest.plan.calls
    return next(call.multiply_adds for call in calls if call.multiply_adds) // (PIXELS * 5)


@pytest.mark.parametrize(("scale", "taps"), [(1e-30, 1), (0, 3)])
def test_dead_channels_are_left_out_through_depthwise_layers_and_pools(scale, taps):
    net = Net()

    def between(x):
        weights, bias = net.noise(CHANNELS, 1, 3, 3), net.noise(CHANNELS)
        x = net.node("Conv", net.node("HardSwish", x), weights, bias, group=CHANNELS, pads=[1] * 4)
        return net.node("MaxPool", net.node("Relu", x), kernel_shape=[2, 2])

    chain(net, between, scale, scale, taps)
    for build in (HOST, form("size"), form("size", lanes=1)):
        assert channels_computed(net, build) <= 16 * taps**2


def test_channels_stay_if_they_could_matter():
    net = Net()
    chain(net, lambda x: net.node("Relu", x), made=1)
    chain(net, lambda x: net.node("Relu", x), read=1)
    chain(net, lambda x: net.node("Mul", x, np.float32(1 + 1e30 * DEAD).reshape(-1, 1, 1)))
    chain(net, lambda x: net.node("Add", x, net.input(1, CHANNELS, 5, 6)))
    chain(net, lambda x: net.node("Exp", x))
    chain(net, lambda x: (net.node("GlobalMaxPool", x), x)[1])
    calls = net.check().manifest.plan.calls
    assert sum(call.multiply_adds for call in calls) == 6 * PIXELS * CHANNELS * (5 + 9)


def test_an_infinity_still_meets_a_zero_weight():
    net = Net()
    y = chain(net, lambda x: net.node("Clip", x, 0.0, 6.0), made=0, read=0)
    net.feeds["x0"][0, 1, 2, 3] = np.inf
    assert np.isnan(run(net.model(), net.feeds)[y][0, :, 2, 3]).all()
    assert channels_computed(net) <= 16
