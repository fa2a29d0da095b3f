"""Dequantized constants stay bytes in the bundle, and compute what the floats would."""

import numpy as np
import pytest
from support.backend import FORMS, HOST, Net, form

from glowbridge.backends.builtin.ir.primitives import MatMul
from glowbridge.backends.builtin.lower import lower

WIDE = pytest.param(form(lanes=16, registers=32), id="wide")
# The type, its range, and whether it has zero points.
KINDS = [("int8", -127, 127, False), ("int8", -128, 127, False), ("uint8", 0, 255, True)]


def dequantized(net, *shape, axis, kind=KINDS[0]):
    dtype, low, high, asymmetric = kind
    steps = net.random.integers(low, high + 1, shape)
    # Extremes and zeros side by side are where a borrow between bytes would go wrong.
    steps = np.where(
        net.random.random(shape) < 0.3, net.random.choice([low, 0, high], shape), steps
    )
    channels = () if axis is None else (shape[axis],)
    scales = net.random.uniform(5e-4, 4e-3, channels).astype(np.float32)
    zeros = net.random.integers(low, high + 1, channels) * asymmetric
    operands = steps.astype(dtype), scales, np.asarray(zeros, dtype)
    return net.node("DequantizeLinear", *operands, axis=axis or 0)


@pytest.mark.parametrize("build", [*FORMS, WIDE])
def test_products_with_every_panel_width(build):
    net, lanes = Net(), build.target.lanes
    for vectors in (*range(3, 14), 16, 20, 27):
        columns, depth = vectors * lanes - net.integer(0, lanes - 1), net.integer(1, 30)
        net.node("MatMul", net.input(1, depth), dequantized(net, depth, columns, axis=1))
    for kind in KINDS:
        for rows in (1, net.integer(2, 7), net.integer(8, 70)):
            depth, columns = net.integer(1, 30), net.integer(3, 14 * lanes)
            weights = dequantized(net, columns, depth, axis=net.pick(0, None), kind=kind)
            net.node("Gemm", net.input(rows, depth), weights, net.noise(columns), transB=1)
    net.check(build)


def _layers(net, kind):
    """Each kind of layer that keeps bytes, and how many weights they have between them."""

    def weights(*shape, axis):
        return dequantized(net, *shape, axis=axis, kind=kind)

    ids = net.feed(np.array([[0, -1, 57]]))
    net.node("Gather", weights(100, 128, axis=0), ids)
    net.node("Gather", weights(128, 100, axis=None), ids, axis=1)
    net.node("Gather", weights(100, 128, axis=1), ids)
    net.node("Conv", net.input(1, 100, 3, 2), weights(128, 100, 1, 1, axis=0))
    moved = net.node("Transpose", weights(128, 10, 10, axis=0), perm=[2, 1, 0])
    net.node("MatMul", net.input(2, 3, 100), net.node("Reshape", moved, [100, 128]))
    net.node("MatMul", weights(128, 100, axis=0), net.input(100))
    count = 6 * 12800
    for operator, gates, steps, attributes in [
        ("LSTM", 4, 1, {}),
        ("GRU", 3, 5, {"linear_before_reset": 1}),
        ("GRU", 3, 2, {}),
        ("RNN", 1, 30, {}),
    ]:
        operands = [weights(1, gates * 62, depth, axis=1) for depth in (80, 62)]
        net.node(operator, net.input(steps, 1, 80), *operands, hidden_size=62, **attributes)
        count += gates * 62 * (80 + 62)
    return count


@pytest.mark.parametrize("build", FORMS)
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[2]], ids=["symmetric", "zero-points"])
def test_weights_take_a_byte_each(build, kind):
    net = Net()
    count = _layers(net, kind)
    assert net.check(build).manifest.memory.constant < 1.25 * count


def test_lowering_never_expands_weights_to_floats():
    net = Net()
    moved = net.node("Transpose", dequantized(net, 256, 16, 64, axis=0), perm=[2, 1, 0])
    net.node("MatMul", net.input(1, 1024), net.node("Reshape", moved, [1024, 256]))
    [product] = [p for p in lower(net.network()).primitives if isinstance(p, MatMul)]
    assert product.b.buffer.data is None
    assert product.b.quantized.values.dtype == np.int8


def test_joined_weights_and_negative_scales_stay_bytes():
    net = Net()
    values = net.random.integers(-128, 128, (200, 64)).astype(np.int8)
    negative = net.node("DequantizeLinear", values, np.linspace(-0.01, 0.01, 64, dtype=np.float32))
    parts = [negative, *(dequantized(net, 200, 64, axis=1, kind=kind) for kind in KINDS)]
    net.node("MatMul", net.input(2, 200), net.node("Concat", *parts, axis=1))
    assert net.check().manifest.memory.constant < 1.25 * 200 * 256


def test_other_forms_become_floats():
    net = Net()
    net.node("MatMul", net.input(1, 20), dequantized(net, 20, 64, axis=0))
    net.node("MatMul", net.input(2, 3, 20), dequantized(net, 2, 20, 9, axis=2))
    halves = [dequantized(net, 10, 64, axis=1), net.noise(10, 64)]
    net.node("MatMul", net.input(1, 20), net.node("Concat", *halves, axis=0))
    net.node("Gather", dequantized(net, 6, 5, 4, axis=2), net.feed([1, 3]), axis=1)
    net.check()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e33])
def test_one_row_with_extreme_activations(value):
    net = Net()
    x = net.noise(1, 9)
    x[0, 4] = value
    net.node("MatMul", net.feed(x), dequantized(net, 9, 16 * HOST.target.lanes, axis=1))
    net.check()


def test_a_column_of_zeros_gives_zero_whatever_its_scale():
    net = Net()
    steps = net.random.integers(-127, 128, (40, 192)).astype(np.int8)
    steps[:, ::3] = 0
    scales = np.where(steps.any(axis=0), 1e-6, 1).astype(np.float32)
    name = net.node("MatMul", net.input(1, 40), net.node("DequantizeLinear", steps, scales))
    assert not net.check().run(net.feeds)[name][:, ::3].any()


def test_each_block_of_rows_widens_its_own_panels():
    net = Net()
    for rows in (13, 25, 49, 67):
        weights = dequantized(net, 20, net.integer(30, 70), axis=1, kind=net.pick(*KINDS))
        net.node("MatMul", net.input(rows, 20), weights)
    net.check(form(cache_bytes=2048))
