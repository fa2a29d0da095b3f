"""`--quantize int8` makes recurrent layers integers, with 16-bit state that doesn't drift."""

from functools import cache

import numpy as np
import pytest
from support.backend import Net, form, load_bundle
from support.embedded import needs_emulator, unverified
from support.graphs import noise, run
from support.quantizing import decibels, quantizing, samples_for

import glowbridge
from glowbridge.pipeline.reverification import verify_existing_bundle
from glowbridge.quantize import fuse_qdq
from glowbridge.quantize.fusion import recurrent as fusion
from glowbridge.verify.quantized import integer_reference

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
CONVERSIONS = {"QuantizeLinear", "DequantizeLinear"}


def layer(net, kind, x, inputs, hidden, *others, directions=1, bias=0.0, **attributes):
    rows = GATES[kind] * hidden
    weights = (net.noise(directions, rows, n) / np.float32(n**0.5) for n in (inputs, hidden))
    operands = *weights, net.noise(directions, 2 * rows) / 2 + np.float32(bias), *others
    return net.node(kind, x, *operands, hidden_size=hidden, **attributes)


def every_form():
    net = Net()
    x, both = net.input(6, 2, 5), {"directions": 2, "direction": "bidirectional"}
    layer(net, "LSTM", x, 5, 6, outputs=3, **both)
    layer(net, "GRU", x, 5, 7, np.int32([4, 0]), net.input(2, 2, 7), outputs=2, **both)
    layer(net, "GRU", x, 5, 4, None, net.noise(1, 2, 4) * 3, linear_before_reset=1)
    layer(net, "GRU", x, 5, 5, activations=["Sigmoid", "Relu"], direction="reverse")
    layer(net, "RNN", net.input(1, 5, 3), 3, 9)
    return net


@cache
def quantized_forms():
    net = every_form()
    data = samples_for(net.model())
    return net, quantizing(net.model(), quantize="int8", calibration=data, no_state=True)


def denoiser(frames=1, kind="GRU", delay=0):
    """A small form of the network in `benchmarks/denoiser.py`, maybe after a look-ahead."""
    net = Net()
    x = net.feed(noise(frames, 1, 10))
    if delay:
        signal = net.node("Transpose", x, perm=[1, 2, 0])
        pads = [2 - delay, max(delay, 0)]
        x = net.node("Conv", signal, net.noise(10, 10, 3) / 4, pads=pads)
        x = net.node("Transpose", x, perm=[2, 0, 1])
    embedded = net.node("Tanh", net.node("MatMul", x, net.noise(10, 8) / 2))
    first = net.node("Squeeze", layer(net, kind, embedded, 8, 8), [1])
    joined = net.node("Concat", first, x, axis=2)
    # A large bias keeps the gates nearly shut, which is where rounding errors would pile up.
    second = net.node("Squeeze", layer(net, kind, joined, 18, 24, bias=1), [1])
    net.node("Sigmoid", net.node("MatMul", second, net.noise(24, 6)))
    return net.model()


def compiled(model, folder, calibration=None, **flags):
    calibration = calibration or samples_for(model, 100)
    return glowbridge.compile(
        model, None, folder, quantize="int8", calibration=calibration, **flags
    )


def in_float(bundle):
    return {layer.operator for layer in bundle.manifest.float_layers}


def stepped(bundle, signal, block=1):
    """Feeds a float signal, and converts it and the one result if the bundle's are integers."""
    manifest = bundle.manifest
    carried = {name for state in manifest.states for name in (state.input, state.output)}
    given, made = (x for x in (*manifest.inputs, *manifest.outputs) if x.name not in carried)
    if given.scale:
        signal = np.rint(signal / given.scale + given.zero_point).clip(-128, 127).astype(np.int8)
    blocks = np.split(signal, range(block, len(signal), block))
    result = np.concatenate([bundle.step({given.name: x})[made.name] for x in blocks])
    return (result.astype(float) - made.zero_point) * made.scale if made.scale else result


@pytest.mark.parametrize(
    "build", [form("size"), pytest.param(form(), marks=pytest.mark.slow)], ids=["size", "speed"]
)
def test_every_form_follows_onnx_runtime_and_equals_the_reference(build):
    net, job = quantized_forms()
    network = job.result.network
    assert {layer.operator for layer in fuse_qdq(network).float_layers} == CONVERSIONS
    actual = load_bundle(network, build).run(net.feeds)
    exact = integer_reference.IntegerReference(network, ()).run(net.feeds)
    quantized = run(job.result.proto, net.feeds)
    for name, wanted in run(net.model(), net.feeds).items():
        np.testing.assert_array_equal(actual[name], exact[name], name, strict=True)
        assert decibels(actual[name], quantized[name]) > 55, name
        assert decibels(actual[name], wanted) > 38, name


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32imc"])
def test_every_target_gives_the_references_bits(tmp_path, target):
    needs_emulator(target)
    net, job = quantized_forms()
    actual = unverified(job.result.proto, tmp_path, target, no_state=True).run(net.feeds)
    exact = integer_reference.IntegerReference(job.result.network, ()).run(net.feeds)
    for name, wanted in exact.items():
        np.testing.assert_array_equal(actual[name], wanted, name, strict=True)


@pytest.mark.slow
def test_every_form_verifies(tmp_path):
    compiled(every_form().model(), tmp_path, no_state=True, int8_io=True, optimize="size")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize("int8_io", [False, True])
def test_a_long_stream_does_not_drift(tmp_path, kind, int8_io):
    bundle = compiled(denoiser(kind=kind), tmp_path, int8_io=int8_io)
    assert in_float(bundle) == (set() if int8_io else CONVERSIONS)
    states = {state.input for state in bundle.manifest.states}
    types = {x.dtype for x in bundle.manifest.inputs if x.name in states}
    assert types == {"int16" if int8_io else "float32"}
    signal = noise(10_000, 1, 10, seed=7)
    [expected] = run(denoiser(len(signal), kind), {"x0": signal}).values()
    actual = stepped(bundle, signal)
    assert min(decibels(actual[part], expected[part]) for part in (np.s_[:500], np.s_[-500:])) > 35
    assert verify_existing_bundle(tmp_path).status == "passed"


@pytest.mark.slow
def test_both_directions_run_at_the_true_length(tmp_path):
    net = Net()
    embedded = net.node("Gather", net.noise(20, 5), net.feed(np.zeros((9, 1), np.int64)))
    y = layer(net, "LSTM", embedded, 5, 6, directions=2, direction="bidirectional")
    net.node("MatMul", net.node("Reshape", y, [-1, 12]), net.noise(12, 4))
    model, tokens = net.model(), net.random.integers(0, 20, (30, 9, 1))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "seq"
    flags = {"dim": {"seq": "1..9"}, "optimize": "size", "threads": 2}
    bundle = compiled(model, tmp_path, {"x0": tokens}, **flags)
    assert "LSTM" not in in_float(bundle)
    [actual], [expected] = (
        x.values() for x in (bundle.run({"x0": tokens[0, :4]}), run(model, {"x0": tokens[0, :4]}))
    )
    assert decibels(actual, expected) > 35


@pytest.mark.slow
def test_short_steps_give_the_bits_of_long_ones(tmp_path):
    bundle, signal = compiled(denoiser(8, "LSTM"), tmp_path), noise(24, 1, 10)
    whole = stepped(bundle, signal, 8)
    bundle.reset()
    np.testing.assert_array_equal(stepped(bundle, signal, 3), whole)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "delay"), [("GRU", 0), ("LSTM", 1), ("GRU", -2)])
def test_a_stream_carries_integer_state(tmp_path, kind, delay):
    model, clips = denoiser(12, kind, delay), {"x0": noise(20, 12, 1, 10)}
    bundle = compiled(model, tmp_path, clips, stream={"x0": 0}, int8_io=True)
    assert delay < 0 or not in_float(bundle)


@pytest.mark.slow
def test_a_stream_interpolates_along_time_in_float(tmp_path):
    net = Net()
    x = net.node("Relu", net.node("Conv", net.input(1, 4, 8), net.noise(4, 4, 1)))
    x = net.node("Resize", x, None, np.float32([1, 1, 2]), mode="linear")
    net.node("Conv", x, net.noise(4, 4, 1))
    bundle = compiled(net.model(), tmp_path, stream={"x0": 2}, optimize="size")
    [reason] = (x.reason for x in bundle.manifest.float_layers if x.operator == "Resize")
    assert "time axis" in reason


@pytest.mark.slow
@pytest.mark.parametrize(("target", "most"), [("cortex-m4", 15_000), ("cortex-m0plus", 45_000)])
def test_a_frame_takes_few_instructions_and_no_float_call(tmp_path, target, most):
    needs_emulator(target)
    bundle = compiled(denoiser(), tmp_path, target=target, verify=False)
    assert not [name for name in bundle.manifest.library_calls or () if "f" in name]
    assert bundle._count_instructions({"x0": noise(1, 1, 10)}) < most


@pytest.mark.slow
def test_verification_finds_a_wrong_integer_layer(tmp_path, monkeypatch):
    """The bundle and the integer reference share the layer's numbers, so only ONNX can tell."""
    bias = fusion._bias
    monkeypatch.setattr(fusion, "_bias", lambda *given: bias(*given) + 200)
    with pytest.raises(glowbridge.VerificationError, match="quantized tensor 'GRU"):
        compiled(denoiser(), tmp_path, optimize="size")


def test_a_form_without_integer_arithmetic_stays_in_float():
    net = Net()
    layer(net, "LSTM", net.node("MatMul", net.input(3, 1, 4), net.noise(4, 5)), 5, 6, clip=2.0)
    job = quantizing(net.model(), quantize="int8", calibration=samples_for(net.model()))
    reasons = {x.operator: x.reason for x in fuse_qdq(job.result.network).float_layers}
    assert "a clip" in reasons["LSTM"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell"])
def test_cells_that_pytorch_decomposes(tmp_path, name):
    import torch

    class Stepper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = getattr(torch.nn, name)(10, 16), torch.nn.Linear(16, 4)
            self.register_buffer("h", torch.zeros(1, 16))
            self.register_buffer("c", torch.zeros(1, 16))

        def forward(self, x):
            if name == "GRUCell":
                self.h = self.cell(x, self.h)
            else:
                self.h, self.c = self.cell(x, (self.h, self.c))
            return self.head(self.h)

    torch.manual_seed(0)
    module, signal = Stepper().eval(), noise(2000, 10)
    flags = {"quantize": "int8", "calibration": {"x": noise(200, 1, 10)}, "int8_io": True}
    bundle = glowbridge.compile(module, torch.zeros(1, 10), tmp_path, **flags)
    assert not in_float(bundle)
    with torch.no_grad():
        expected = torch.cat([module(x[None]) for x in torch.from_numpy(signal)]).numpy()
    assert decibels(stepped(bundle, signal)[-500:], expected[-500:]) > 33
