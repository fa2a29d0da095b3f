"""Models with exporters' known faults are repaired, and compute what the intact model does."""

import numpy as np
import pytest
from support.graphs import assert_close, draw_inputs, noise, operators, parse, run, run_network

from glowbridge.core.errors import BlockedError
from glowbridge.normalize import normalize
from glowbridge.normalize.repair import repaired_onnx
from glowbridge.options import InputShape, ModelOptions


def assert_repaired_to(broken, sound, notice, **options):
    """Both the repaired and the normalized model compute what the one without the fault does."""
    before, options = broken.SerializeToString(), ModelOptions(**options)
    network = normalize(broken, options)
    feeds = draw_inputs(network)
    expected = run(sound, feeds)
    assert_close(run_network(network, feeds), expected)
    assert_close(run(repaired_onnx(broken, options), feeds), expected)
    assert network.repair
    assert any(notice in text for text in network.notices), network.notices
    assert not normalize(sound, options).repair
    assert broken.SerializeToString() == before
    return network


def windowed(call):
    return parse(f"g (float[1, 2, 7, 8] x) => (float[] y) {{ y = {call} }}", w=noise(2, 2, 3, 3))


@pytest.mark.parametrize(
    ("call", "written", "meant"),
    [
        ("Conv<strides = {}>(x, w)", [2], [2, 2]),
        ("Conv<strides = {}>(x, w)", [1, 1, 2, 3], [2, 3]),
        ("Conv<strides = {}>(x, w)", [1, 2, 3, 1], [2, 3]),
        ("Conv<dilations = {}>(x, w)", [2], [2, 2]),
        ("Conv<kernel_shape = {}>(x, w)", [3], [3, 3]),
        ("Conv<pads = {}>(x, w)", [1, 1], [1, 1, 1, 1]),
        ("ConvTranspose<strides = [2, 2], output_padding = {}>(x, w)", [1], [1, 1]),
        ("MaxPool<kernel_shape = [2, 2], strides = {}>(x)", [2], [2, 2]),
    ],
)
def test_an_attribute_with_one_meaning_is_repaired(call, written, meant):
    broken, sound = windowed(call.format(written)), windowed(call.format(meant))
    assert_repaired_to(broken, sound, f"from {written} to {meant}")


@pytest.mark.parametrize(
    "attribute",
    ["pads = [0, 1]", "strides = [1, 1, 2, 1]", "strides = [2, 2, 2]", "kernel_shape = [2]"],
)
def test_an_attribute_whose_meaning_is_unclear_is_refused(attribute):
    with pytest.raises(BlockedError, match=r"layer 'y' \(Conv\)"):
        normalize(windowed(f"Conv<{attribute}>(x, w)"), ModelOptions())


def chain(declared="float[n, 4] x", result="float[n, 3] y", inner=""):
    text = f"g ({declared}) => ({result}) {inner} {{ a = MatMul(x, w) b = Relu(a) y = Neg(b) }}"
    return parse(text, w=noise(4, 3))


def test_weights_listed_as_inputs():
    broken = chain("float[n, 4] x, float[4, 3] w")
    broken.ir_version = 3
    network = assert_repaired_to(broken, chain(), "compiled in: 'w'")
    assert [value.name for value in network.model.graph.inputs] == ["x"]


def test_unsorted_nodes():
    broken = chain()
    broken.graph.node.reverse()
    assert_repaired_to(broken, chain(), "sorted")
    repaired = repaired_onnx(broken, ModelOptions())
    assert [node.name for node in repaired.graph.node] == ["a", "b", "y"]


def test_layers_that_share_a_name():
    broken = chain()
    for node in broken.graph.node:
        node.name = "layer"
    assert_repaired_to(broken, chain(), "'layer_1', 'layer_2'")


def test_stale_annotations():
    broken = chain(result="float[1, 3] y", inner="<float[7] a>")
    assert_repaired_to(broken, chain(), "'a' is 2x3, not 7, 'y' is 2x3, not 1x3", dims={"n": 2})


def test_a_negative_dimension_is_open():
    broken = chain("float[-1, 4] x", "float[-1, 3] y")
    assert_repaired_to(broken, chain(), "negative", shapes={"x": InputShape((5, 4))})
    with pytest.raises(BlockedError, match="--shape x=1xN"):
        normalize(chain("float[1, -1] x"), ModelOptions())


def recurrent(inputs="", outputs=""):
    text = f"""g (float[5, 2, 3] x {inputs}) => (float[] y {outputs}) {{
        y, h, c = LSTM<hidden_size = 4>(x, W, R, "", "", h0, c0)
    }}"""
    return parse(text, 9, W=noise(1, 16, 3), R=noise(1, 16, 4))


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("", "", {"h0": "h0_out", "c0": "c0_out"}),
        ("", ", float[] h, float[] c", {"h0": "h", "c0": "c"}),
        (", float[1, 2, 4] h0", ", float[] h", {"h0": "h", "c0": "c0_out"}),
    ],
)
def test_undeclared_state_keeps_its_names(inputs, outputs, pairs):
    network = normalize(recurrent(inputs, outputs), ModelOptions())
    assert {state.input: state.output for state in network.states} == pairs
    assert "'c0', which the model doesn't declare" in network.notices[0]

    feeds = {"x": noise(5, 2, 3), "h0": noise(1, 2, 4), "c0": noise(1, 2, 4, seed=1)}
    sound = recurrent(", float[1, 2, 4] h0, float[1, 2, 4] c0", ", float[] h, float[] c")
    y, h, c = run(sound, feeds).values()
    assert_close(run_network(network, feeds), {"y": y, pairs["h0"]: h, pairs["c0"]: c})


def test_undeclared_state_is_zero_without_state():
    network = normalize(recurrent(), ModelOptions(no_state=True))
    feeds = {"x": noise(5, 2, 3), **dict.fromkeys(("h0", "c0"), np.zeros((1, 2, 4), "f"))}
    assert not network.states
    sound = recurrent(", float[1, 2, 4] h0, float[1, 2, 4] c0")
    assert_close(run_network(network, feeds), run(sound, feeds))


def test_padding_worked_out_from_the_shape_joins_its_convolution():
    text = """g (float[1, 2, height, width] x) => (float[] y) {
        shape = Shape(x)
        size = Slice(shape, two, four)
        odd = Mod(size, two)
        pads = Concat<axis = 0>(none, odd, none, odd)
        padded = Pad(x, pads)
        y = Conv<strides = [2, 2]>(padded, w)
    }"""
    model = parse(text, 11, two=[2], four=[4], none=[0, 0], w=noise(4, 2, 3, 3))
    network = normalize(model, ModelOptions(dims={"height": 7, "width": 8}))
    feeds = draw_inputs(network)
    assert operators(network) == ["Conv"]
    assert_close(run_network(network, feeds), run(model, feeds))
