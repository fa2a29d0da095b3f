"""Operators that audio models lean on."""

import numpy as np
import pytest
from support.backend import FORMS, Net


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def any_floats(net, count):
    return net.random.integers(0, 2**32, count, dtype=np.uint32).view(np.float32)


@pytest.mark.parametrize("build", FORMS)
@pytest.mark.slow
def test_long_transforms_agree_with_numpy(build):
    net, expected = Net(1), {}
    for length, samples in [
        (192, 192),
        (400, 333),
        (512, 600),
        (221, 221),
        (211, 211),
        (8192, 8000),
    ]:
        x = net.noise(2, samples, 2)
        z, operands = x[..., 0] + 1j * x[..., 1], (np.array(length), np.array(1))
        real, both = net.feed(x[..., :1]), net.feed(x)
        expected[net.node("DFT", real, *operands, onesided=1)] = np.fft.rfft(z.real, length)
        expected[net.node("DFT", both, *operands, inverse=1)] = np.fft.ifft(z, length)
    expected = {name: as_parts(z) for name, z in expected.items()}
    for length in (256, 255, 12):
        x = net.noise(3, length // 2 + 1, 2)
        name = net.node("DFT", net.feed(x), np.array(length), np.array(1), inverse=1, onesided=1)
        expected[name] = as_parts(np.fft.irfft(x[..., 0] + 1j * x[..., 1], length))[..., :1]
    signal, window = net.noise(2, 1000, 1), net.noise(320)
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], 320, -1)[:, ::160]
    name = net.node("STFT", net.feed(signal), np.array(160), window)
    expected[name] = as_parts(np.fft.rfft(frames * window))
    net.check(build, expected)


def test_transforms_in_the_forms_that_pytorch_writes_and_the_standard_lacks():
    net = Net(9)
    x = net.noise(2, 16)
    frames = np.lib.stride_tricks.sliding_window_view(x, 8, -1)[:, ::4]
    expected = {
        net.node("STFT", net.feed(x), [4], None, [8]): np.fft.rfft(frames),
        net.node("DFT", net.feed(x[..., None]), [12], [1]): np.fft.fft(x, 12),
    }
    net.check(expected={name: as_parts(z) for name, z in expected.items()})


@pytest.mark.parametrize("build", FORMS)
def test_angles_are_accurate_over_all_floats(build):
    net = Net(2)
    ranges = [np.linspace(-limit, limit, 50_001) for limit in (1, 20, 8200)]
    zeros = np.arange(-5000, 5000) * np.pi / 2
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45]
    x = np.concatenate([any_floats(net, 20_000), *map(np.float32, (*ranges, zeros, special))])
    name = net.feed(x)
    truths = {"Sin": np.sin, "Cos": np.cos, "Atan": np.arctan}
    outputs = {operator: net.node(operator, name) for operator in truths}
    results = net.bundle(build).run(net.feeds)
    for operator, truth in truths.items():
        with np.errstate(all="ignore"):
            expected = truth(x.astype(np.float64)).astype(np.float32)
        actual = results[outputs[operator]]
        np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=1e-38, err_msg=operator)
    assert np.nanmax(np.abs([results[outputs["Sin"]], results[outputs["Cos"]]])) == 1


@pytest.mark.parametrize("build", FORMS)
def test_powers_are_rounded_once_and_exact_where_they_can_be(build):
    net = Net(3)
    special = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, 3, np.inf, -np.inf, np.nan, 1e-45, 3e38])
    pairs = [
        (np.abs(any_floats(net, 20_000)), net.noise(20_000)),
        (1 + net.noise(20_000) / 100, 5000 * net.noise(20_000)),
        (np.repeat(special, 16 * special.size), np.tile(np.repeat(special, 16), special.size)),
    ]
    x, y = map(np.concatenate, zip(*pairs, strict=True))
    general = net.node("Pow", net.feed(x), net.feed(y))
    bases, exponents = np.indices((11, 8), np.float32)
    whole = net.node("Pow", net.feed(bases), net.feed(exponents + 1))
    constants = {net.node("Pow", "x0", e): e for e in (0.5, -1.0, 0.3)}
    results = net.bundle(build).run(net.feeds)
    with np.errstate(all="ignore"):
        for name, exponent in {general: y, **constants}.items():
            powers = np.full(x.shape, np.float32(exponent), np.float64)
            expected = np.power(x.astype(np.float64), powers).astype(np.float32)
            np.testing.assert_allclose(results[name], expected, rtol=1.3e-7, atol=2e-45)
    exact = bases.astype(np.float64) ** (exponents + 1)
    np.testing.assert_array_equal(results[whole][exact < 2**24], exact[exact < 2**24])


@pytest.mark.parametrize("build", FORMS)
def test_the_first_extreme_of_a_large_tensor(build):
    net, expected = Net(4), {}
    x = net.random.integers(-40, 40, (9, 31, 21)).astype(np.float32)  # with many ties
    x[1], x[2], x[3], x[4, 5, 6] = np.inf, -np.inf, np.nan, np.nan
    keys, name = np.where(np.isnan(x), 200, x.clip(-100, 100)), net.feed(x)
    for axis in range(3):
        for operator, find in (("ArgMax", np.argmax), ("ArgMin", np.argmin)):
            expected[net.node(operator, name, axis=axis, keepdims=0)] = find(keys, axis)
            last = net.node(operator, name, axis=axis, keepdims=0, select_last_index=1)
            expected[last] = x.shape[axis] - 1 - find(np.flip(keys, axis), axis)
    net.check(build, expected)


def test_a_division_stays_exact_wherever_its_last_bit_can_show():
    net = Net(7)
    x = net.feed(np.arange(0, 41 * 64, 41, dtype=np.float32))
    assert (net.feeds[x] * np.float32(1 / 41) < np.arange(64)).any()
    floored = net.node("Floor", net.node("Relu", net.node("Div", x, 41.0)))
    direct = net.node("Div", net.node("Abs", x), 41.0)
    results = net.bundle().run(net.feeds)
    assert results[floored].tolist() == results[direct].tolist() == list(range(64))


def test_a_division_before_a_product_is_a_multiplication():
    net = Net(8)
    net.node("MatMul", net.node("Add", net.node("Div", net.input(5, 9), 6.0), 1.0), net.noise(9, 8))
    assert b" / " not in net.compile().extra_files["net.layers.inc"]
    net.check()


@pytest.mark.parametrize("build", FORMS)
def test_overlapping_frames_are_added(build):
    net = Net(10)
    for hop in (1, 3, 8, 20):
        net.node("Col2Im", net.input(2, 20, 11), [1, 20 + 10 * hop], [1, 20], strides=[1, hop])
    net.check(build)


def slice_assignment(net, starts, extent, order=slice(None)):
    positions = np.moveaxis(np.indices(extent), 0, -1) + starts
    shape = (4, 5, 19)
    updates = net.input(*extent, *shape[len(extent) :])
    net.node("ScatterND", net.input(*shape), positions[order].copy(), updates)


def test_assigning_to_a_slice_needs_no_table_of_positions():
    net = Net(5)
    for starts, extent in [([1], [2]), ([-3, 0], [3, 5]), ([0, 2, 7], [4, 1, 9]), ([0], [4])]:
        slice_assignment(net, starts, extent)
    assert not any(call.weights for call in net.check().manifest.plan.calls)


def test_constant_positions_that_are_no_slice_are_scattered():
    net = Net(6)
    slice_assignment(net, [1, 1], [3, 2], order=[2, 1, 0])
    slice_assignment(net, [0, 1], [4, 2], order=[0, 2, 1, 3])
    slice_assignment(net, [-1], [2])
    net.check()
