"""The gather, scatter and sorting operators in the built-in back end."""

import numpy as np
import pytest
from support.backend import HOST, Net, form

from glowbridge.core.errors import BlockedError, InputError

BOTH = [pytest.param(HOST, id="speed"), pytest.param(form("size", lanes=1), id="scalar-size")]


def turned(net, *shape):
    """An input whose axes lie in memory in a random order."""
    order = net.random.permutation(len(shape))
    x = net.input(*(shape[axis] for axis in order))
    return net.node("Transpose", x, perm=np.argsort(order).tolist())


@pytest.mark.parametrize("build", BOTH)
def test_gathers_and_scatters(build):
    net = Net(1)
    shape = (4, 3, 19)
    for axis, reduction in enumerate(["add", "max", "mul"]):
        indices = net.feed(net.random.integers(-shape[axis], shape[axis], (3, 2, 17)))
        net.node("GatherElements", turned(net, *shape), indices, axis=axis)
        data = net.node("Neg", turned(net, *shape))
        updates = turned(net, 3, 2, 17)
        net.node("ScatterElements", data, indices, updates, axis=axis, reduction=reduction)
        tuples = net.random.integers(-3, 3, (4, 2, axis + 1))
        net.node("GatherND", turned(net, *shape), net.feed(tuples))
        updates = turned(net, 4, 2, *shape[axis + 1 :])
        net.node("ScatterND", net.input(*shape), net.feed(tuples), updates, reduction=reduction)
    net.node("GatherND", turned(net, *shape), net.feed([[2], [0], [-1], [1]]), batch_dims=1)
    net.node("ReverseSequence", turned(net, *shape), net.feed([4, 1, 3]))
    net.node("Col2Im", net.input(2, 12, 12), [5, 6], [2, 3], strides=[2, 1], pads=[1, 0, 0, 0])
    net.node("OneHot", net.feed([[0, -2], [9, 3]]), np.array(4), net.input(2), axis=1)
    net.node("Trilu", turned(net, *shape), net.feed(-1), upper=0)
    net.check(build)


def test_a_scatter_leaves_alone_the_data_that_its_updates_come_from():
    net = Net()
    data = net.node("Tanh", net.input(3, 8))
    net.node("Exp", net.node("ScatterND", data, net.feed([[1], [2], [0]]), data))
    net.check()


@pytest.mark.parametrize("build", BOTH)
def test_rankings_and_running_totals(build):
    net = Net(2)
    ties = net.feed(net.random.integers(0, 9, (5, 200)).astype(np.float32))
    for k, largest in [(1, 1), (7, 0), (64, 1), (200, 0)]:
        net.node("TopK", ties, [k], outputs=2, largest=largest)
    net.node("TopK", net.feed(net.random.integers(-9, 9, (6, 3))), [4], outputs=2, axis=0)
    for axis in range(2):
        net.node("ArgMax", ties, axis=axis, select_last_index=axis)
        net.node("ArgMin", ties, axis=axis, select_last_index=1 - axis, keepdims=0)
        net.node("Hardmax", ties, axis=axis)
        for flags in ({}, {"reverse": 1}, {"exclusive": 1}, {"reverse": 1, "exclusive": 1}):
            net.node("Relu", net.node("CumSum", turned(net, 3, 5, 2), np.array(axis), **flags))
    net.check(build)


def test_an_index_out_of_range_is_an_error():
    net = Net(opset=24)
    x = net.input(2, 5, 3)
    faults = {}

    def index(valid, *invalid):
        name = net.feed(valid)
        faults[name] = invalid
        return name

    far = (2**32, -(2**63))
    net.node("GatherElements", x, index([[[4]]], 5, -6, *far), axis=1)
    net.node("GatherND", x, index([1, 4], 5, -6, *far))
    net.node("ScatterElements", x, index([[[-5]]], 5, -6, *far), net.input(1, 1, 1), axis=1)
    net.node("ScatterND", x, index([[0, 4]], 5, -6, *far), net.input(1, 3))
    net.node("TensorScatter", x, net.input(2, 2, 3), index([0, 3], 4, -1, *far))
    net.node("ReverseSequence", x, index([2] * 5, 3, -1, *far))
    net.node("MaxUnpool", net.input(1, 1, 2), index([[[0, 3]]], 4, -1, *far), kernel_shape=[3])
    bundle = net.bundle()
    bundle.run(net.feeds)
    for name, values in faults.items():
        for value in values:
            wrong = net.feeds[name].copy()
            wrong.flat[-1] = value
            with pytest.raises(InputError):
                bundle.run(net.feeds | {name: wrong})


def test_operands_that_do_not_fit_are_refused_by_layer():
    net = Net()
    x = net.input(2, 3)
    net.node("GatherElements", x, net.feed(np.zeros((3, 3), np.int64)), axis=1)
    net.node("ScatterND", x, net.feed([[0]]), net.input(1, 4))
    net.node("GatherND", x, [[2, 0]])
    with pytest.raises(BlockedError, match=r"(?s)GatherElements0_0.*ScatterND1_0.*GatherND2_0"):
        net.compile()
