"""`--quantize int8` gives integer layers that stay close to the float model."""

import numpy as np
import pytest
from onnx.helper import make_node as node
from onnx.numpy_helper import to_array
from support import small_models
from support.backend import Net
from support.graphs import noise, parse, run, run_network
from support.quantizing import decibels, perceptron, quantizing, samples_for

import glowbridge
from glowbridge.graph.quantization import io_quantization
from glowbridge.quantize import fuse_qdq
from glowbridge.verify.quantized.integer_reference import IntegerReference

WEIGHTS = {
    "k": noise(4, 4, 3, 3) / 3,
    "d": noise(4, 1, 3, 3),
    "m": noise(6, 6),
    "n": noise(6, 6, seed=1),
    "b": noise(4),
    "v": noise(6),
    "gain": noise(4, 1, 1) + 2,
    "mean": noise(4, seed=1),
    "spread": noise(4) ** 2 + 0.5,
    "half": np.float32(0.5),
    "two": np.float32(2),
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "causal": np.triu(np.full((6, 6), np.float32(-1e9)), 1),
}
IMAGE, ROWS = "float[1,4,6,6] x", "float[2,6,6] x"


def model_of(inputs, body, outputs="y"):
    used = {name: array for name, array in WEIGHTS.items() if f"{name}," in body.replace(")", ",")}
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **used)


def quantized(model, **flags):
    return quantizing(model, quantize="int8", calibration=samples_for(model, 200), **flags)


def in_float(made):
    layers = fuse_qdq(made.result.network).float_layers
    return [layer for layer in layers if not layer.operator.endswith("uantizeLinear")]


def closeness(made, model):
    data = samples_for(model, 200)
    calls = [{name: stack[at] for name, stack in data.items()} for at in range(4)]
    actual = [run_network(made.result.network, feeds) for feeds in calls]
    expected = [run(model, feeds) for feeds in calls]
    return min(
        decibels([each[name] for each in actual], [each[name] for each in expected])
        for name in expected[0]
    )


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (IMAGE, "c = Conv(x, k, b) e = BatchNormalization(c, b, b, mean, spread) y = Relu(e)"),
        (IMAGE, "e = BatchNormalization(x, b, b, mean, spread) r = Relu(e) y = Conv(r, k)"),
        (IMAGE, "c = Conv<pads=[1,1,1,1]>(x, k) s = Add(c, x) y = Relu(s)"),
        (IMAGE, "c = Conv<group=4>(x, d) y = Clip(c, half, two)"),
        (IMAGE, "c = Conv(x, k) p = MaxPool<kernel_shape=[2,2]>(c) y = Relu(p)"),
        (IMAGE, "c = Conv(x, k) p = Pad(c, pads) y = AveragePool<kernel_shape=[2,2]>(p)"),
        (IMAGE, "c = Conv(x, k) e = Conv<group=4>(x, d) r = Relu(e) y = Concat<axis=1>(c, r)"),
        (IMAGE, "c = Conv(x, k) s = Sigmoid(c) y = Mul(c, s)"),
        (IMAGE, "c = Conv(x, k) y = HardSwish(c)"),
        (IMAGE, "c = Conv(x, k) g = GlobalAveragePool(c) s = Sigmoid(g) y = Mul(s, c)"),
        (IMAGE, "s = Mul(x, gain) t = Div(s, two) c = Conv(t, k) y = ReduceMean<axes=[2,3]>(c)"),
        (IMAGE, "c = Conv(x, k) p, q = Split<axis=1>(c) y = Sub(p, q)"),
        (ROWS, "p = MatMul(x, m) s = Add(v, p) r = Relu(s) y = MatMul(r, n)"),
        (ROWS, "p = MatMul(x, m) q = MatMul(p, x) y = Softmax(q)"),
        ("float[3,6] x", "g = Gemm<transB=1>(x, m, v) t = Tanh(g) y = Gemm(t, m, half)"),
        ("float[3,4] x", "r = Relu(x) y = BatchNormalization(r, b, b, mean, spread)"),
    ],
)
def test_no_layer_is_left_in_float(inputs, body):
    model = model_of(inputs, body)
    made = quantized(model)
    assert in_float(made) == []
    assert 25 < closeness(made, model) < 60


def test_an_output_may_feed_later_layers():
    model = model_of(IMAGE, "c = Conv(x, k) r = Relu(c) y = Conv(r, k)", "y, c, r")
    for int8_io in (False, True):
        made = quantized(model, int8_io=int8_io)
        assert in_float(made) == []
        assert [value.name for value in made.result.proto.graph.output] == ["y", "c", "r"]
    assert closeness(quantized(model), model) > 30


def test_an_input_that_nothing_reads_stays_float():
    made = quantized(model_of(f"{IMAGE}, float[2] spare", "y = Conv(x, k)"), int8_io=True)
    assert [dtype.name for dtype, _ in made.result.loaded.inputs.values()] == ["int8", "float32"]
    assert made.accuracy_of_model().outputs[0].snr_db > 25


def test_layers_keep_their_names_and_biases_are_int32():
    graph = quantized(perceptron()).result.proto.graph
    arrays = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    sources = {layer.output[0]: layer.input[0] for layer in graph.node}
    dense = [layer for layer in graph.node if layer.op_type == "Gemm"]
    assert [layer.name for layer in dense] == ["fc0", "fc1", "fc2"]
    assert {tuple(arrays[sources[x]].dtype.name for x in n.input[1:]) for n in dense} == {
        ("int8", "int32")
    }


def test_a_large_bias_beside_tiny_weights_does_not_overflow():
    def prune(weights):
        weights["w2"][:, 0] *= 1e-12
        weights["w2"][:, 1] = 0

    model = perceptron(change=prune)
    made = quantized(model)
    assert in_float(made) == [] and closeness(made, model) > 30


def test_masked_scores_stay_float():
    model = model_of(ROWS, "p = MatMul(x, m) s = Add(p, causal) w = Softmax(s) y = MatMul(w, n)")
    made = quantized(model)
    assert [layer.layer for layer in in_float(made)][-2:] == ["s", "w"]
    assert closeness(made, model) > 30


def test_a_float_layer_gets_the_exact_sums_of_a_product():
    def outlier(weights):
        weights["b0"][0] = -1e3

    model = perceptron((12, 16), change=outlier)
    model.graph.node[-1].output[0] = "sums"
    model.graph.node.append(node("Hardmax", ["sums"], ["y"]))
    [output] = quantized(model).accuracy_of_model().outputs
    assert output.top1_agreement > 0.9


def test_nothing_is_rounded_in_a_state_that_accumulates():
    model = model_of(
        "float[1,6] x, float[1,6] h",
        "a = MatMul(x, m) r = MatMul(h, n) h_out = Add(a, r) y = MatMul(h_out, m)",
        "y, h_out",
    )
    data = {"x": noise(40, 1, 6)}
    network = quantizing(model, quantize="int8", calibration=data, int8_io=True).result.network
    assert [(state.input, state.output) for state in network.states] == [("h", "h_out")]
    assert io_quantization(network.model.graph).keys() == {"x", "y"}
    x, h = np.zeros((1, 6), np.int8), noise(1, 6)
    moved = [run_network(network, {"x": x, "h": h + nudge})["h_out"] for nudge in (0, 1e-4)]
    assert 0 < np.abs(moved[0] - moved[1]).max() < 1e-3


def test_a_kept_layer_is_float_and_says_why():
    model = model_of(IMAGE, "c = Conv<pads=[1,1,1,1]>(x, k) s = Add(c, x) y = Conv(s, k)")
    for name in ("c", "s"):
        [kept, *_] = in_float(quantized(model, keep_float=name))
        assert kept.layer == name and "--keep-float" in kept.reason


def test_a_modules_name_keeps_its_layers():
    model = perceptron()
    names = {"fc0": "body.0/MatMul", "fc1": "/body/1/MatMul", "fc2": "bodyguard/MatMul"}
    for layer in model.graph.node:
        layer.name = names.get(layer.name, layer.name)
    network = quantized(model, keep_float="body").result.network
    assert network.kept_float == {"body.0/MatMul", "/body/1/MatMul"}


def test_an_unknown_layer_is_an_error_with_suggestions():
    with pytest.raises(glowbridge.UsageError, match=r"no layer 'fc_1'; did you mean 'fc1'"):
        quantized(perceptron(), keep_float=["fc0", "fc_1"])


def spoil(at):
    """Give one layer a weight so large that the others of its channel round to zero."""

    def change(weights):
        weights[f"b{at - 1}"][0] = -100  # which leaves that weight nothing to multiply
        weights[f"w{at}"][0] = 300

    return change


def test_the_ranking_finds_the_layer_to_keep():
    model = perceptron(change=spoil(1))
    accuracy = quantized(model, accept_accuracy_loss=True).accuracy_of_model()
    assert accuracy.layers[0].layer == "fc1"
    assert accuracy.keep_float == ["fc1"]
    spared = quantized(model, keep_float="fc1").accuracy_of_model()
    assert accuracy.outputs[0].snr_db < 10 < 25 < spared.outputs[0].snr_db
    assert not spared.warnings


@pytest.mark.slow
def test_the_ranking_narrows_down_many_layers():
    nodes = [node("MatMul", [f"t{at}", f"w{at}"], [f"t{at + 1}"], f"fc{at}") for at in range(120)]
    weights = {f"w{at}": np.linalg.qr(noise(4, 4, seed=at))[0] for at in range(120)}
    weights["w70"][:, 0], weights["w71"][0] = 0, 500
    model = small_models.model_of(nodes, {"t0": [1, 4]}, {"t120": [1, 4]}, weights)
    layers = quantized(model, accept_accuracy_loss=True).accuracy_of_model().layers
    assert layers[0].layer == "fc71" and len(layers) < 120


def test_a_layer_whose_values_are_not_finite_stays_float():
    model = model_of(ROWS, "p = MatMul(x, m) l = Log(p) y = MatMul(l, n)")
    assert [layer.layer for layer in in_float(quantized(model))][-2:] == ["l", "y"]
    with pytest.raises(glowbridge.ModelError, match="the output 'y' holds NaN"):
        quantized(model, int8_io=True)


def test_a_layer_norm_reads_16_bits_and_a_resize_runs_in_integers():
    net = Net()
    x = net.node("Conv", net.input(1, 3, 4, 5), net.noise(8, 3, 1, 1))
    x = net.node("Resize", x, None, np.float32([1, 1, 2, 2]), mode="linear")
    x = net.node("Transpose", net.node("Conv", x, net.noise(8, 8, 1, 1)), perm=[0, 2, 3, 1])
    x = net.node("LayerNormalization", x, net.noise(8), net.noise(8))
    net.node("MatMul", x, net.noise(8, 4))
    network = assert_in_integers(net, samples_for(net.model()))
    [norm] = (n for n in fuse_qdq(network).model.graph if n.op_type == "LayerNormalization")
    assert norm.inputs[0].dtype.numpy() == np.int16


def test_16_bit_samples_are_read_as_they_are():
    net = Net()
    samples = net.feed((noise(1, 1, 64) * 3000).astype(np.int16))
    x = net.node("Div", net.node("Cast", samples, to=1), 32768.0)
    net.node("Relu", net.node("Conv", x, net.noise(6, 1, 9), strides=[4]))
    network = assert_in_integers(net, {samples: (noise(40, 1, 1, 64) * 3000).astype(np.int16)})
    [convolution] = (n for n in fuse_qdq(network).model.graph if n.op_type == "Conv")
    assert convolution.inputs[0].dtype.numpy() == np.int16


def assert_in_integers(net, data):
    """Only conversions stay in float, and the integer arithmetic is close to the float model."""
    network = quantizing(net.model(), quantize="int8", calibration=data).result.network
    left = {layer.operator for layer in fuse_qdq(network).float_layers}
    assert left <= {"QuantizeLinear", "DequantizeLinear"}
    actual = IntegerReference(network, ()).run(net.feeds)
    for name, expected in run(net.model(), net.feeds).items():
        assert decibels(actual[name], expected) > 27
    return network
