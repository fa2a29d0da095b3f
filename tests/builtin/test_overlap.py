"""Memory savings: results that overlap their inputs, line buffers, and reordered layers."""

import math
from dataclasses import replace

import pytest
from support.backend import Net, form

from glowbridge.backends.builtin import plans
from glowbridge.backends.builtin.memory import regions
from glowbridge.backends.builtin.memory.planner import Plan

SIZE = form("size")
SIZE_FORMS = [
    pytest.param(SIZE, id="host"),
    pytest.param(form("size", lanes=1, size_tile=(2, 2)), id="scalar"),
    pytest.param(form("size", 4, size_tile=(3, 1), cache_bytes=512), id="small-cache"),
    pytest.param(form("size", 1, size_tile=(4, 4)), id="wide-tile", marks=pytest.mark.slow),
    pytest.param(form("size", 16, 32), id="16-lanes", marks=pytest.mark.slow),
]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]


def pack_tightly(monkeypatch, share=1.0):
    """Plan so that every permitted overlap is used in full, and return their distances."""
    distances = []

    def plan(blocks, _alignment):
        room = sum(block.size for block in blocks)
        offsets, used = [], 0
        spans = [block.size for block in blocks]  # of each block and all that overlap it
        overlaps = {
            i: b.may_overlap
            for i, b in enumerate(blocks)
            if b.may_overlap
            and blocks[b.may_overlap[0]].last == b.first
            and b.may_overlap[1] < b.size
        }
        for index, (other, _) in reversed(overlaps.items()):
            spans[other] += spans[index]
        for index in range(len(blocks)):
            if index in overlaps:
                other, distance = overlaps[index]
                distances.append(distance)
                offsets.append(offsets[other] - int(distance * share) // 4 * 4)
            else:
                offsets.append(used + spans[index])
                used += 2 * spans[index]
        return Plan(tuple(offsets), 2 * room, 0, 0)

    monkeypatch.setattr(regions, "plan", plan)
    monkeypatch.setattr(plans, "_LEAST_SEARCHED", math.inf)  # Every layer runs whole.
    return distances


def pointwise(net, x, channels, filters, rank=2):
    weights = net.noise(filters, channels, *[1] * rank) / channels**0.5
    return net.node("Conv", x, weights, net.noise(filters))


def window(net, size):
    """Random attributes that fit `size`, and the size that they give."""
    taps = [net.pick(*(n for n in (1, 2, 3, 3, 5) if n <= length)) for length in size]
    dilations = [net.pick(1, 1, 1 + (2 * n <= s)) for n, s in zip(taps, size, strict=True)]
    strides = [net.pick(1, 1, 1, 2, 3) for _ in size]
    pads = [net.integer(0, n - 1) for n in taps * 2]
    spare = [
        length + pads[i] + pads[i + len(size)] - (taps[i] - 1) * dilations[i] - 1
        for i, length in enumerate(size)
    ]
    attributes = {"kernel_shape": taps, "dilations": dilations, "strides": strides, "pads": pads}
    return attributes, [n // stride + 1 for n, stride in zip(spare, strides, strict=True)]


def slide(net, kind, x, channels, attributes):
    if kind != "Depthwise":
        return net.node(kind, x, **attributes)
    weights = net.noise(channels, 1, *attributes["kernel_shape"]) / 2
    return net.node("Conv", x, weights, net.noise(channels), group=channels, **attributes)


def chains(seed, count):
    net = Net(seed)
    for _ in range(count):
        size = [net.integer(4, 14) for _ in range(net.pick(1, 2, 2, 2))]
        channels = net.integer(2, 20)
        x = pointwise(net, net.input(net.pick(1, 1, 2), 3, *size), 3, channels, len(size))
        for _ in range(4):
            kind = net.pick("Depthwise", "Depthwise", "Pointwise", "Dense", "MaxPool", "Residual")
            filters = net.integer(2, 40)
            if kind == "Pointwise":
                x, channels = pointwise(net, x, channels, filters, len(size)), filters
            elif kind == "Residual":
                x = net.node("Add", x, pointwise(net, x, channels, channels, len(size)))
            elif kind == "Dense":
                attributes, size = window(net, size)
                weights = net.noise(filters, channels, *attributes["kernel_shape"]) / channels
                x, channels = net.node("Conv", x, weights, **attributes), filters
            else:
                attributes, size = window(net, size)
                x = slide(net, kind, x, channels, attributes)
        pointwise(net, x, channels, 3, len(size))
    return net


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("build", SIZE_FORMS)
def test_the_tightest_overlaps_change_no_number(build, seed, monkeypatch):
    distances = pack_tightly(monkeypatch)
    chains(seed, 25).check(build)
    assert len(distances) > 25


def test_a_tighter_overlap_would_be_noticed(monkeypatch):
    pack_tightly(monkeypatch, share=0.5)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        chains(0, 3).check(SIZE)


def test_separable_layers_need_little_more_than_one_tensor():
    net = Net()
    x = pointwise(net, net.input(1, 3, 30, 6), 3, 32)
    for _ in range(3):
        x = slide(net, "Depthwise", x, 32, {"kernel_shape": [3, 3], "pads": [1] * 4})
        x = pointwise(net, x, 32, 32)
    pointwise(net, x, 32, 2)
    memory = net.check(SIZE).manifest.memory
    assert memory.activations == memory.activations_lower_bound < 1.25 * 4 * 30 * 6 * 32


@pytest.mark.parametrize("seed", SEEDS)
def test_an_expansion_is_never_whole(seed):
    net, wide = Net(seed), 45
    height, width = net.integer(48, 60), net.integer(5, 9)
    x = net.input(1, 2, height, width)
    for _ in range(10):
        attributes, _ = window(net, [height, width])
        attributes["strides"] = [net.pick(2, 3), 3]
        shift = net.pick(net.noise(wide, 1, 1), net.input(1, wide, height, width))
        expanded = net.node("Add", pointwise(net, x, 2, wide), shift)
        kind = net.pick("Depthwise", "Depthwise", "MaxPool", "AveragePool")
        pointwise(net, slide(net, kind, expanded, wide, attributes), wide, 2)
    most = int(0.75 * 4 * height * width * wide)
    assert net.check(replace(SIZE, max_activations=most)).manifest.memory.activations <= most


def test_one_branch_is_finished_before_the_next_begins():
    net = Net()
    x = net.input(16, 8)
    wide = [net.node("MatMul", x, net.noise(8, 256)) for _ in range(4)]
    net.node("Sum", *(net.node("MatMul", each, net.noise(256, 2)) for each in wide))
    assert net.check(SIZE).manifest.memory.activations < 1.1 * 4 * 16 * 256
