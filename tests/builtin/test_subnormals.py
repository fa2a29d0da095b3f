"""A state that decays reaches zero, and everything else still sees subnormals."""

import platform

import numpy as np
import pytest
from support.backend import HOST, Net, form, load_bundle

from glowbridge.core.errors import InputError
from glowbridge.normalize import normalize
from glowbridge.options import parse_model_options

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 flushes")
TINY = np.float32(1e-40)


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < np.finfo(np.float32).tiny)


def stateful(net, pairs, build=HOST):
    options = parse_model_options(state=[f"{before}={after}" for before, after in pairs])
    return load_bundle(normalize(net.model(), options), build)


@pytest.mark.parametrize("build", [HOST, form("size")], ids=["speed", "size"])
@pytest.mark.parametrize(("kind", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_cell_decays_to_zero_on_silence(kind, gates, build):
    net = Net()
    x = net.input(400, 1, 2)
    net.feeds[x][1:] = 0
    weights = net.noise(1, gates * 11, 2), net.noise(1, gates * 11, 11) / np.float32(20)
    name = net.node(kind, x, *weights, hidden_size=11)
    y = net.check(build).run(net.feeds)[name]
    assert y[100].all() and not y[-1].any()
    assert not is_subnormal(y).any()


def test_a_state_that_the_graph_feeds_back_decays_to_zero():
    net = Net()
    state, x = net.input(1, 5), net.input(1, 5)
    after = net.node("Add", net.node("MatMul", state, np.eye(5, dtype=np.float32) * 0.75), x)
    bundle = stateful(net, [(state, after)])
    silence = np.zeros((1, 5), np.float32)
    states = [bundle.step({x: silence + (i == 0)})[after] for i in range(400)]
    assert states[250].all() and not states[-1].any()
    assert not is_subnormal(np.array(states)).any()


def test_other_work_keeps_its_subnormals():
    net = Net()
    state, total, x = net.input(3), net.input(3), net.feed(np.full(3, TINY))
    decayed = net.node("Mul", state, 0.5)
    summed = net.node("Add", total, net.node("Log", x))
    doubled = net.node("Add", x, x)
    net.node("GRU", net.input(2, 1, 2), net.noise(1, 6, 2), net.noise(1, 6, 2), hidden_size=2)
    bundle = stateful(net, [(state, decayed), (total, summed)])
    results = bundle.step({k: v for k, v in net.feeds.items() if k not in (state, total)})
    np.testing.assert_allclose(results[summed], np.log(TINY), rtol=1e-6)
    np.testing.assert_array_equal(results[doubled], np.full(3, TINY + TINY))


def test_the_callers_mode_survives_both_ways_out():
    net = Net()
    weights = net.noise(1, 6, 2), net.noise(1, 6, 2)
    y = net.node("GRU", net.input(2, 1, 2), *weights, hidden_size=2)
    index = net.feed([0])
    net.node("Gather", y, index)
    bundle = net.bundle()
    bundle.run(net.feeds)
    assert (TINY + TINY).view(np.int32)
    with pytest.raises(InputError):
        bundle.run({**net.feeds, index: np.array([9])})
    assert (TINY + TINY).view(np.int32)
