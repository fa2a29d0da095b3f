"""The fused attention kernel: its results, when it is used, and how much memory it needs."""

import numpy as np
import pytest
from support.backend import FORMS, Net, form


def attend(net, batch, rows, positions, depth, width, axis=-1):
    def heads(length, size):
        return net.node("Transpose", net.input(batch[0], length, batch[1], size), perm=[0, 2, 1, 3])

    keys = net.node("Transpose", heads(positions, depth), perm=[0, 1, 3, 2])
    scores = net.node("Mul", net.node("MatMul", heads(rows, depth), keys), 0.5)
    mask = net.noise(*net.pick((batch[0], 1, 1, positions), (rows, positions)))
    mask[..., 1:][mask[..., 1:] < -0.5] = -np.inf
    scores = net.node("Add", scores, net.feed(mask) if axis == -1 else 1.0)
    shares = net.node("Softmax", scores, axis=axis)
    mixed = net.node("MatMul", shares, heads(positions, width))
    return shares, net.node("Relu", net.node("Transpose", mixed, perm=[0, 2, 1, 3]))


@pytest.mark.parametrize("build", [*FORMS, pytest.param(form(lanes=16, registers=32), id="wide")])
def test_every_remainder_of_blocks_and_vectors(build):
    net = Net()
    lengths = [2, 7, 24, 25, 53]
    for rows in lengths:
        batch = net.integer(1, 2), net.integer(1, 3)
        attend(net, batch, rows, net.integer(3, 50), net.integer(1, 20), net.pick(3, 16, 21, 32))
    plan = net.check(build).manifest.plan
    assert [call.kernel for call in plan.calls].count("attention") == len(lengths)


def test_shares_that_are_needed_whole_are_still_stored():
    net = Net()
    shares, _ = attend(net, (1, 2), 5, 6, 4, 8)
    net.node("Neg", shares)
    attend(net, (1, 2), 6, 6, 4, 8, axis=-2)
    square = net.node("Softmax", net.node("MatMul", net.input(6, 4), net.input(4, 6)))
    net.node("MatMul", square, square)
    flipped = net.node("Softmax", net.node("MatMul", net.input(6, 4), net.input(4, 6)))
    net.node("MatMul", net.node("Transpose", flipped), net.input(6, 5))
    plan = net.check().manifest.plan
    assert "attention" not in [call.kernel for call in plan.calls]


@pytest.mark.parametrize("optimize", ["speed", "size"])
def test_memory_grows_with_the_length_and_not_its_square(optimize):
    net = Net()
    attend(net, (1, 2), 512, 512, 8, 8)
    assert net.compile(form(optimize)).activations_size < 512 * 512
