"""Strided views give the elements that NumPy does."""

import numpy as np
from support.backend import Net

from glowbridge.backends.builtin.ir.builder import constant


def random_view(random, shape):
    view = constant(np.arange(np.prod(shape)).reshape(shape))
    for axis, length in enumerate(shape):
        if random.random() < 0.3:
            view = view.slice(
                axis, range(length)[random.integers(length) :: random.choice([2, -1])]
            )
    return view.permute(random.permutation(len(shape))) if random.random() < 0.5 else view


def test_a_view_through_another_equals_the_view_of_a_copy():
    random = np.random.default_rng(0)
    expressed = 0
    for _ in range(2000):
        inner = random_view(random, random.choice([1, 2, 3, 4, 6], 4))
        outer = random_view(random, random.permutation(inner.shape))
        if composed := inner.compose(outer):
            expressed += 1
            np.testing.assert_array_equal(composed.array(), inner.array().flatten()[outer.array()])
    assert 500 < expressed < 2000


def test_reshape_copies_only_where_numpy_does():
    random = np.random.default_rng(1)
    for _ in range(1000):
        view = random_view(random, random.choice([1, 2, 4, 6], 3))
        shape = tuple(random.permutation(view.shape).tolist())
        free = np.shares_memory(view.array().reshape(shape), view.array())
        assert (view.reshape(shape) is not None) == free


def test_constants_too_large_to_fold_are_computed_at_run_time():
    net, length = Net(), 4_300_000
    size, picks = np.array([length]), net.feed(np.array([0, 2_074, length - 1]))
    ramp = net.node("Range", np.int64(5), np.int64(5 - 3 * length), np.int64(-3))
    for large in (ramp, net.node("ConstantOfShape", size), net.node("Expand", 1.5, size)):
        net.node("Gather", large, picks)
    kept = {node.op_type for node in net.network().model.graph}
    assert {"Range", "ConstantOfShape", "Expand"} <= kept
    net.check()
