"""The fusion pass merges what it should, and leaves the results as they were."""

import numpy as np
import pytest
from support.backend import FORMS, HOST, Net

from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.passes.fusion import fuse


def primitives(net):
    return [type(primitive).__name__ for primitive in fuse(lower(net.network()), HOST)]


def test_a_residual_block_is_two_convolutions():
    net = Net()
    x = net.node("Transpose", net.input(1, 6, 6, 8), perm=[0, 3, 1, 2])
    y = net.node("Conv", x, net.noise(8, 8, 3, 3), net.noise(8), pads=[1] * 4)
    y = net.node("Mul", y, net.node("Sigmoid", y))
    y = net.node("Conv", y, net.noise(8, 8, 3, 3), pads=[1] * 4)
    net.node("Relu", net.node("Add", y, x))
    assert primitives(net) == ["Convolution", "Convolution"]
    net.check()


def test_concatenated_results_are_written_where_they_belong():
    net = Net()
    x = net.input(1, 8)
    first = net.node("MatMul", x, net.noise(8, 5))
    net.node("Concat", first, net.node("MatMul", first, net.noise(5, 6)), axis=1)
    assert primitives(net) == ["MatMul", "MatMul"]
    assert net.compile().activations_size == 0


def grow(net, values):
    """Add one random operator on earlier values, which are (name, shape) pairs."""
    x, shape = net.pick(*values[-3:], net.pick(*values))
    axis, rank = net.integer(0, len(shape) - 1), len(shape)
    twin = net.pick(*[name for name, other in values if other == shape])

    def resized(length):
        return (*shape[:axis], length, *shape[axis + 1 :])

    match net.integer(0, 12):
        case 0:
            return net.node(net.pick("Tanh", "Relu", "Neg"), x), shape
        case 1 | 2:
            return net.node(net.pick("Add", "Sub", "Max"), x, twin), shape
        case 3:
            return net.node("Mul", x, net.noise(*resized(1))), shape
        case 4:
            order = net.random.permutation(rank).tolist()
            return net.node("Transpose", x, perm=order), tuple(shape[i] for i in order)
        case 5:
            new = tuple(net.random.permutation(shape).tolist())
            return net.node("Reshape", x, new), new
        case 6:
            start, step = net.integer(0, shape[axis] - 1), net.pick(1, 2, -1)
            length = len(range(shape[axis])[start::step])
            return net.node("Slice", x, [start], [step * 999], [axis], [step]), resized(length)
        case 7 if shape[axis] < 20:
            return net.node("Concat", x, twin, axis=axis), resized(2 * shape[axis])
        case 8:
            columns = net.integer(3, 18)
            weights = net.noise(shape[-1], columns) / 3
            return net.node("MatMul", x, weights), (*shape[:-1], columns)
        case 9:
            return net.node("Sub", x, net.node("ReduceMean", twin, [axis])), shape
        case 10:
            mode = net.pick("constant", "edge", "reflect" if shape[axis] > 2 else "edge")
            return net.node("Pad", x, [1, 2], 0.5, [axis], mode=mode), resized(shape[axis] + 3)
        case 11:
            indices = net.random.integers(-shape[axis], shape[axis], 11)
            return net.node("Gather", x, net.pick(indices, net.feed(indices)), axis=axis), resized(
                11
            )
        case _:
            mask = net.node("Less", x, twin)
            return net.node("Where", mask, net.node("Softmax", x, axis=axis), twin), shape


def check_random_graphs(seeds, build):
    for seed in seeds:
        net = Net(seed)
        for _ in range(3):
            values = [(net.input(2, 3, 10), (2, 3, 10))]
            for _ in range(14):
                values.append(grow(net, values))
        net.check(build)


@pytest.mark.parametrize("build", FORMS)
def test_random_graphs(build):
    check_random_graphs(range(2), build)


@pytest.mark.slow
def test_many_random_graphs():
    check_random_graphs(range(2, 40), HOST)


def test_a_long_chain_of_maps_fuses_in_pieces():
    net = Net()
    y = net.input(9)
    for _ in range(400):
        y = net.node("Add", net.node("Neg", y), np.float32(0.25))
    assert len(primitives(net)) < 25
    net.check()
