"""Random graphs, in blocks of random lengths, against ONNX Runtime on the whole signal."""

from fractions import Fraction

import numpy as np
import pytest
from support.graphs import noise, run
from support.stream_graphs import CHANNELS, LAYERS, RandomGraph, Stepper, fixed_at, step_network

import glowbridge
from glowbridge.normalize import trace_network
from glowbridge.runtime.streams import run_signal

INTEGER = ["quantized", "quantized", "crop", "padded_in_front"]
# In other layers, a position may be covered by a window, and yet change no output.
MEASURED = ["same", "causal", "padded_once", "padded_once", "padded_in_front", "image", "branches"]
MEASURED += ["folded", "running_sum", "recurrent", "copied", "copied", "copied"]


def seeds(quick, total):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, total))]


def flags_of(graph):
    block = graph.multiple * graph.between(1, 4)
    return {"stream": {"x": -1}, "shape": {"x": (graph.batch, CHANNELS, block)}}


def assert_same(found, expected, graph):
    tolerance = 1e-4 * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(found, expected, atol=tolerance, err_msg=graph.kinds, strict=True)


def runs_at(network, length):
    """Whether each tensor of the original has positions, and more than any reflection copies."""
    _, timeline = trace_network(network.whole_signal, network.stream.inputs)
    times = [(time, 0) for time in timeline.times.values()]
    times += [
        (x.input, max(x.window.pad, 3)) for x in timeline.layers.values() if x.mode == "reflect"
    ]
    return all(length * time.rate + timeline.extra(time) > least for time, least in times)


def check_signal(graph, model):
    network = step_network(model, **flags_of(graph))
    x = noise(graph.batch, CHANNELS, graph.multiple * graph.between(40, 50))
    found = Stepper(network).signal(graph.inputs(x), graph.random)["y"]
    assert_same(found, run(graph.model(), graph.inputs(x))["y"], graph)
    return network.stream, x


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_steps_equal_the_whole_signal(seed):
    graph = RandomGraph(seed)
    model = fixed_at(graph.model(), 48 * graph.multiple) if seed % 2 else graph.model()
    stream, _ = check_signal(graph, model)
    assert graph.multiple % stream.multiple == 0


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_quantized_steps_equal_the_whole_signal(seed):
    graph = RandomGraph(seed, INTEGER)
    check_signal(graph, graph.model())


def look_ahead(graph, x, stream):
    """Measures the delay on the original, by changing the input's future and by ending it there.

    The outputs that stay as they were are known by then, and the rest must wait.
    """

    def output(signal):
        return run(graph.model(), graph.inputs(signal))["y"]

    y, lags = output(x), [0]
    rate = Fraction(output(np.tile(x, 2)).shape[2] - y.shape[2], x.shape[2])
    for seen in (*(count * stream.multiple for count in range(1, 16)), 30 * graph.multiple):
        past = np.arange(x.shape[2]) < seen
        others = [output(np.where(past, x, future)) for future in (np.nan, 9 - x)]
        others += [output(x[..., :seen])] if seen == 30 * graph.multiple else []
        for other in others:
            same = np.isclose(y[..., : other.shape[2]], other, atol=1e-5).all(axis=(0, 1))
            lags.append(seen * rate - np.append(same, False).argmin())
    return max(lags)


@pytest.mark.parametrize("seed", seeds(5, 120))
def test_the_delay_is_the_least_that_the_look_ahead_allows(seed):
    graph = RandomGraph(seed, MEASURED, depth=3)
    stream, x = check_signal(graph, graph.model())
    assert stream.outputs["y"].delay == look_ahead(graph, x, stream), graph.kinds


@pytest.mark.parametrize("seed", seeds(3, 100))
def test_a_replayed_start_is_right_in_a_signal_of_any_length(seed):
    graph = RandomGraph(seed, [*["copied"] * 14, *LAYERS], depth=5)
    network = step_network(graph.model(), **flags_of(graph))
    for count in (*range(1, 12), 40):
        inputs = graph.inputs(noise(graph.batch, CHANNELS, count * graph.multiple))
        if runs_at(network, count * graph.multiple):
            found = Stepper(network).signal(inputs, graph.random)["y"]
            assert_same(found, run(graph.model(), inputs)["y"], graph)


@pytest.mark.parametrize("seed", seeds(6, 100))
def test_a_window_gives_the_result_for_its_last_positions(seed):
    graph = RandomGraph(seed, INTEGER if seed % 10 == 0 else None)
    model, window = graph.model(), graph.between(16, 30) * graph.multiple + graph.between(0, 2)
    network = step_network(model, window=window, **flags_of(graph))
    x = noise(graph.batch, CHANNELS, graph.multiple * 40)
    results = [(end, y["y"]) for end, y in Stepper(network).blocks(graph.inputs(x), graph.random)]
    for end, found in [result for result in results if result[0] >= window][::3]:
        assert_same(found, run(model, graph.inputs(x[..., end - window : end]))["y"], graph)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1018))
def test_compiled_steps_equal_the_whole_signal(seed):
    starts = ["copied", "copied", "dilated_copies", "padded_once", "padded_in_front", "recurrent"]
    graph = RandomGraph(seed, [INTEGER, starts, starts, None, None, None][seed % 6], depth=7)
    bundle = glowbridge.compile(graph.model(), **flags_of(graph))
    stream, x = bundle.manifest.stream, noise(graph.batch, CHANNELS, graph.multiple * 90)
    counts = graph.random.integers(1, bundle.manifest.largest_block // stream.multiple + 1, 9999)
    found = run_signal(bundle, graph.inputs(x), (stream.multiple * counts).tolist())["y"]
    assert_same(found, run(graph.model(), graph.inputs(x))["y"], graph)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000, 2012))
def test_a_compiled_window_gives_the_result_for_its_last_positions(seed):
    graph = RandomGraph(seed, INTEGER if seed % 6 == 0 else None)
    model, window = graph.model(), graph.between(16, 30) * graph.multiple + graph.between(0, 2)
    bundle = glowbridge.compile(model, window=window, verify=False, **flags_of(graph))
    block = bundle.manifest.largest_block
    x = noise(graph.batch, CHANNELS, (window // block + 3) * block)
    for end in range(block, x.shape[-1] + 1, block):
        found = bundle.step(**graph.inputs(x[..., end - block : end]))["y"]
    assert_same(found, run(model, graph.inputs(x[..., -window:]))["y"], graph)
