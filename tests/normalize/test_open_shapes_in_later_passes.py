"""Each stage after flattening works with run-time lengths, or names the layer that it refuses."""

import numpy as np
import pytest
from support.graphs import assert_close, noise, parse, run, run_network
from support.open_shapes import check_at_all_lengths, normalize_open

import glowbridge
from glowbridge.backends import glow
from glowbridge.core.errors import BlockedError, UsageError
from glowbridge.core.progress import silent
from glowbridge.graph.network import shape_of
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.normalize import normalize
from glowbridge.options import parse_model_options
from glowbridge.pipeline.model_loader import load_and_normalize

WEIGHTS = {"w": noise(1, 12, 4), "m": noise(4, 4), "half": np.float32(0.5)}
RECURRENT = """
    sizes = Shape(x) steps = GRU<hidden_size=4>(x, w, w) rows = Reshape(steps, sizes)
"""
SELECTING = "h = MatMul(x, m) mask = Greater(h, half) at = NonZero(mask) rows = Transpose(at)"


def model_of(body, x="seq, 1, 4"):
    return parse(f"g (float[{x}] x) => (float[] y) {{ {body} }}", 21, **WEIGHTS)


def test_steps_of_any_lengths_equal_one_long_run():
    model = model_of(f"{RECURRENT} y = MatMul(rows, m)")
    network = normalize_open(model, seq="1..9")
    check_at_all_lengths(model, network)
    assert network.stream_axes == {"x": 0, "y": 0}
    [state], x = network.states, noise(9, 1, 4)
    first = run_network(network, {"x": x[:2]})
    second = run_network(network, {"x": x[2:], state.input: first[state.output]})
    assert_close({"y": np.concatenate([first["y"], second["y"]])}, run(model, {"x": x}))


def test_state_is_not_lifted_where_the_result_depends_on_the_length():
    model = model_of(f"{RECURRENT} n = Size(x) count = Cast<to=1>(n) y = Div(rows, count)")
    assert not normalize_open(model, seq="1..9").states


def test_a_state_has_no_open_axis():
    model = model_of(f"{RECURRENT} y = Relu(rows)", x="3, batch, 4")
    network = normalize_open(model, batch="1..3")
    assert not network.states
    assert any("its batch size is a run-time length" in notice for notice in network.notices)
    with pytest.raises(UsageError, match="a state has a fixed shape"):
        normalize(model, parse_model_options(dim="batch=1..3", state="x=y"))


def test_layout_and_cutting_keep_the_lengths():
    body = "a = Relu(x) y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a)"
    flags = {"shape": "a=1,3,h,w", "dim": ["h=2..9", "w=4..6"], "layout": "nhwc"}
    options = parse_model_options(**flags, input_tensor="a")
    model = model_of(body, x="1, 3, ?, ?")
    graph = load_and_normalize(model, None, options, silent).network.model.graph
    assert str(shape_of(graph.outputs[0])) == "(1, floor(h/2), floor(w/2), 3)"


def test_a_normalized_model_needs_no_flags_and_unrolls():
    body = f"{SELECTING} f = Cast<to=1>(rows) y = Sqrt(f)"
    model = model_of(body)
    network = unroll(normalize_open(model, seq="1..9"))
    again = normalize_open(to_onnx(network))
    assert shape_of(again.model.graph.outputs[0]) == shape_of(network.model.graph.outputs[0])
    check_at_all_lengths(model, again)


@pytest.mark.parametrize(("stage", "layer"), [(unroll, "steps"), (glow.check_network, "sizes")])
def test_a_stage_for_fixed_shapes_names_the_layer_and_the_flag(stage, layer):
    with pytest.raises(BlockedError, match=f"layer '{layer}'.*'seq'.* with --dim seq=9"):
        stage(normalize_open(model_of(f"{RECURRENT} y = Relu(rows)"), seq="1..9"))


def test_weights_are_quantized_with_samples_of_any_allowed_length(tmp_path):
    model = parse("g (float[seq, 64] x) => (float[] y) { y = MatMul(x, m) }", m=noise(64, 64))
    flags = {"dim": "seq=1..9", "calibration": noise(8, 5, 64), "output": tmp_path}
    x = noise(3, 64)
    actual = glowbridge.compile(model, quantize="weights", **flags).run(x=x)["y"]
    np.testing.assert_allclose(actual, run(model, {"x": x})["y"], atol=0.1)
