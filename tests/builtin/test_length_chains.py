"""Random chains of layers over run-time lengths, which let fusion and memory reuse meet them."""

import numpy as np
import pytest
from support.backend import FORMS
from support.open_nets import OpenNet

from glowbridge.graph.lengths import Length, lowest
from glowbridge.graph.symbolic.slices import span_of

END = 2**63 - 1
LENGTHS = {"a": (1, 5), "b": (1, 19)}
MOST_ELEMENTS = 20_000


def add_layer(net, x, shape):
    """Append a layer to `x`, and return the result with its shape."""
    axis = net.integer(0, len(shape) - 1)
    size, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    match net.integer(0, 12):
        case 0:
            order = net.random.permutation(len(shape)).tolist()
            return net.node("Transpose", x, perm=order), [shape[i] for i in order]
        case 1 if after:
            kept = [net.size(x, i) for i in range(len(shape)) if i not in (axis, axis + 1)]
            target = net.node("Concat", *kept[:axis], [-1], *kept[axis:], axis=0)
            return net.node("Reshape", x, target), [*before, size * after[0], *after[1:]]
        case 2:
            start, end, step = net.pick((1, END, 1), (-2, END, 1), (0, END, 2), (-1, -END, -1))
            count = span_of(size, start, end, step).count
            if lowest(count):
                return net.node("Slice", x, [start], [end], [axis], [step]), [
                    *before,
                    count,
                    *after,
                ]
        case 3:
            joined = net.node("Concat", net.node("Tanh", x), x, axis=axis)
            return joined, [*before, 2 * size, *after]
        case 4:
            first = net.node("Slice", x, [0], [1], [axis])
            parts = net.pick((first, x), (x, first))
            return net.node("Concat", *parts, axis=axis), [*before, size + 1, *after]
        case 5:
            return net.node("Softmax", x, axis=axis), shape
        case 6:
            return net.node(
                "Sub", x, net.node(net.pick("ReduceMean", "ReduceMax"), x, [axis])
            ), shape
        case 7:
            columns = net.integer(1, 20)
            table = net.noise(int(shape[-1]), columns) / np.sqrt(int(shape[-1]), dtype=np.float32)
            weights = net.node("Slice", table, [0], net.size(x, len(shape) - 1), [0])
            return net.node("MatMul", x, weights), [*shape[:-1], columns]
        case 8 if len(shape) > 1:
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            scores = net.node("MatMul", x, net.node("Transpose", net.node("Tanh", x), perm=order))
            return net.node("MatMul", net.node("Softmax", net.node("Mul", scores, 0.1)), x), shape
        case 9 if len(shape) > 2:
            return net.node("Gather", x, net.pick(0, -1), axis=axis), [*before, *after]
        case 10 if len(shape) < 4:
            return net.node("Unsqueeze", x, [axis]), [*before, 1, size, *after]
    return net.node("Add", net.node("Sigmoid", x), x), shape


@pytest.mark.slow
@pytest.mark.parametrize("build", FORMS)
def test_random_chains(build, request):
    add_chains(OpenNet(list(request.node.callspec.id.encode()), **LENGTHS)).check(build)


def add_chains(net):
    extents = {name: Length(name, *bounds).extent for name, bounds in LENGTHS.items()}
    for _ in range(8):
        names = [net.pick("a", "b", 3, 8), "b", net.pick("a", 1, 2, 17)]
        names = [names[i] for i in net.random.permutation(3)]
        x, shape = net.input(*names), [extents.get(n, n) for n in names]
        for _ in range(7):
            if np.prod(shape) < MOST_ELEMENTS:
                x, shape = add_layer(net, x, shape)
    net.input("a")
    return net
