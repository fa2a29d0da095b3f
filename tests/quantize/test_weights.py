"""`--quantize weights` stores weights as int8, and leaves the arithmetic in float."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx.numpy_helper import to_array
from support import small_models
from support.graphs import draw_inputs, noise, parse, run, run_network
from support.quantizing import decibels, perceptron, quantizing

import glowbridge
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

DEMO = Path(__file__).parents[2] / "models" / "char_lstm"


def stored(made):
    """The steps and the scales of each int8 constant."""
    arrays = {tensor.name: to_array(tensor) for tensor in made.result.proto.graph.initializer}
    layers = [n for n in made.result.proto.graph.node if n.op_type == "DequantizeLinear"]
    return [(arrays[layer.input[0]], arrays[layer.input[1]]) for layer in layers]


@pytest.mark.parametrize(
    ("inputs", "body", "shape", "axis"),
    [
        ("float[2,6] x", "y = MatMul(x, w)", (6, 5), 1),
        ("float[2,3,6] x", "t = Transpose(w) y = MatMul(x, t)", (5, 6), 0),
        ("float[6,2] x", "y = MatMul(w, x)", (5, 6), 0),
        ("float[2,6] x", "y = Gemm<transB=1>(x, w)", (5, 6), 0),
        ("float[2,6] x", "y = Gemm<alpha=0.5>(x, w)", (6, 5), 1),
        ("float[1,6,4] x", "y = Conv(x, w)", (5, 6, 1), 0),
    ],
)
def test_each_output_channel_has_its_own_scale(inputs, body, shape, axis):
    sizes = np.moveaxis(np.logspace(-4, 4, 5).reshape(-1, *[1] * (len(shape) - 1)), 0, axis)
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", w=np.float32(noise(*shape) * sizes))
    made = quantizing(model, quantize="weights")
    [(steps, scales)] = stored(made)
    assert (steps.dtype, scales.shape, steps.min() >= -127) == (np.int8, (5,), True)
    feeds = draw_inputs(made.result.network)
    actual, expected = run_network(made.result.network, feeds)["y"], run(model, feeds)["y"]
    along = list(expected.shape).index(5)
    for pair in zip(np.moveaxis(actual, along, 0), np.moveaxis(expected, along, 0), strict=True):
        assert decibels(*pair) > 30


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_state_is_lifted_and_streams_as_without_the_flag(kind):
    model = small_models.recurrent(kind, scale=0.3)
    plain, made = normalize(model, ModelOptions()), quantizing(model, quantize="weights")
    network = made.result.network
    assert len(stored(made)) == 2
    assert [(s.input, s.lifted_from) for s in network.states] == [
        (s.input, s.lifted_from) for s in plain.states
    ]
    assert network.streamable and network.stream_axes == plain.stream_axes
    feeds = draw_inputs(network)
    for form in (network, unroll(network)):
        assert 35 < decibels(run_network(form, feeds)["y"], run(model, feeds)["y"]) < 70


def test_weights_in_a_branch_are_found():
    model = parse(
        """g (float[1,6] x, bool c) => (float[1,4] y) {
          y = If<then_branch = a () => (float[1,4] p) { p = MatMul(x, v) },
                 else_branch = b () => (float[1,4] q) { q = MatMul(x, w) }>(c) }""",
        v=noise(6, 4),
        w=noise(6, 4, seed=1),
    )
    made = quantizing(model, quantize="weights")
    assert len(stored(made)) == 2
    for choice in (True, False):
        feeds = {"x": noise(1, 6), "c": np.array(choice)}
        assert decibels(run(made.result.proto, feeds)["y"], run(model, feeds)["y"]) > 35


def test_a_row_of_zeros_stays_zero_and_a_mask_stays_float():
    table = noise(5, 4)
    table[2] = 0
    model = parse(
        "g (int64[5] i) => (y, z) { y = Gather(table, i) z = Gather(mask, i) }",
        table=table,
        mask=np.where(table > 0, np.float32(0), np.float32(-np.inf)),
    )
    made = quantizing(model, quantize="weights")
    [(steps, scales)] = stored(made)
    assert not steps[2].any() and (scales > 0).all()


def test_a_kept_layer_keeps_its_weights():
    assert len(stored(quantizing(perceptron(), quantize="weights", keep_float="fc1"))) == 2


def test_a_convolution_of_few_channels_stays_float_and_is_named():
    report = quantizing(small_models.classifier(), quantize="weights").accuracy_of_model()
    assert {(x.bits, x.reason) for x in report.fallbacks} == {
        (32, "its window reads or makes under 8 channels")
    }


def test_nothing_to_quantize_is_an_error():
    model = parse("g (float[1,3,5] x) => (y) { y = Conv(x, w) }", w=noise(4, 3, 3))
    with pytest.raises(glowbridge.ModelError, match="for small convolutions, use --quantize int8"):
        quantizing(model, quantize="weights")
    once = quantizing(perceptron(), quantize="weights").result.proto
    with pytest.raises(glowbridge.ModelError, match="quantized already"):
        quantizing(once, quantize="weights")


@pytest.mark.slow
def test_the_demo_model_shrinks_and_its_held_out_loss_rises_by_under_1_percent():
    vocabulary = json.loads((DEMO / "vocabulary.json").read_text())
    text = runpy.run_path(DEMO / "corpus.py")["held_out_text"]()
    tokens = np.array([vocabulary.index(character) for character in text])

    def loss(bundle):
        logits = np.array([bundle.step(tokens=[[t]])["logits"].ravel() for t in tokens[:-1]])
        return np.mean(np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), tokens[1:]])

    plain = glowbridge.compile(DEMO / "char_lstm.onnx", verify=False)
    small = glowbridge.compile(DEMO / "char_lstm.onnx", quantize="weights")
    assert plain.manifest.memory.constant > 3.5 * small.manifest.memory.constant
    before, after = loss(plain), loss(small)
    assert before != after and after < 1.01 * before < 1.5
