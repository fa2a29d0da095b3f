"""On small random models of several kinds, `--optimize size` needs no more RAM than `speed`."""

import pytest
from support.backend import Net

from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.passes import optimize
from glowbridge.backends.builtin.plans import choose_plan
from glowbridge.options import BuildOptions
from glowbridge.targets import resolve_target


def dense(net):
    width = net.integer(3, 70)
    y = net.input(net.pick(1, 1, 5, 24), width)
    for _ in range(net.integer(2, 4)):
        depth, width = width, net.integer(3, 70)
        y = net.node(
            net.pick("Relu", "Tanh", "Softmax"), net.node("MatMul", y, net.noise(depth, width))
        )


def convolutional(net):
    axes, channels = net.pick(1, 2, 2), net.pick(1, 3, 8)
    y = net.input(1, channels, *[net.integer(12, 28)] * axes)
    for _ in range(net.integer(2, 4)):
        kind, side = net.pick("plain", "plain", "depthwise", "residual", "pool"), net.pick(1, 3, 5)
        window = {"kernel_shape": [side] * axes, "pads": [side // 2] * 2 * axes}
        window["strides"] = [1 if kind == "residual" else net.pick(1, 2)] * axes
        if kind == "pool":
            y = net.node(net.pick("MaxPool", "AveragePool"), y, **window)
            continue
        groups = channels if kind == "depthwise" else 1
        filters = net.pick(2, 8, 12, 32) if kind == "plain" else channels
        weights = net.noise(filters, channels // groups, *[side] * axes)
        z = net.node("Relu", net.node("Conv", y, weights, group=groups, **window))
        y, channels = net.node("Add", y, z) if kind == "residual" else z, filters
    if net.pick(False, True):
        net.node("GlobalAveragePool", y)


def recurrent(net):
    steps, depth, hidden = net.integer(1, 40), net.integer(4, 32), net.integer(4, 32)
    (kind, gates), ways = net.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), net.pick(1, 2)
    if net.pick(False, True):
        x = net.node(
            "Gather", net.noise(30, depth), net.feed(net.random.integers(0, 30, (steps, 1)))
        )
    else:
        x = net.input(steps, net.pick(1, 3), depth)
    weights = [net.noise(ways, gates * hidden, n) for n in (depth, hidden)]
    direction = "forward" if ways == 1 else "bidirectional"
    y = net.node(kind, x, *weights, hidden_size=hidden, direction=direction)
    net.node("MatMul", y, net.noise(hidden, 3))


def attention(net):
    tokens, heads, depth = net.pick(1, 7, 16, 40), net.pick(1, 2, 4), net.pick(4, 8, 16)
    x = net.input(1, tokens, width := heads * depth)

    def project(order):
        y = net.node("MatMul", x, net.noise(width, width))
        return net.node("Transpose", net.node("Reshape", y, [1, tokens, heads, depth]), perm=order)

    scores = net.node("MatMul", project([0, 2, 1, 3]), project([0, 2, 3, 1]))
    y = net.node("MatMul", net.node("Softmax", scores), project([0, 2, 1, 3]))
    y = net.node("Reshape", net.node("Transpose", y, perm=[0, 2, 1, 3]), [1, tokens, width])
    y = net.node("Add", x, net.node("MatMul", y, net.noise(width, width)))
    net.node("LayerNormalization", y, net.noise(width))


def ram(network, target, goal):
    build = BuildOptions("net", resolve_target(target), goal)
    *_, regions = choose_plan(optimize(lower(network), build), build)
    return regions.mutable_size + regions.activations.size


@pytest.mark.parametrize("seeds", [range(1, 2), pytest.param(range(2, 25), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [dense, convolutional, recurrent, attention])
def test_size_needs_no_more_ram_than_speed(kind, seeds):
    larger = []
    for seed in seeds:
        kind(net := Net(seed))
        network = net.network()
        for target in ("cortex-m4", "cortex-m55", "x86-64-v3"):
            size, speed = (ram(network, target, goal) for goal in ("size", "speed"))
            larger += [(seed, target, size, speed)] * (size > speed)
    assert not larger, str(larger)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_attention_for_size_is_right_with_a_whole_copy_of_its_keys(target):
    attention(net := Net(1))
    plan = net.check(BuildOptions("net", resolve_target(target), "size")).manifest.plan
    assert "map" in [call.kernel for call in plan.calls]
