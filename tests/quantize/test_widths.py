"""`--weight-bits`, models that are stored in 16 bits, and what the accuracy report says of them."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.numpy_helper import to_array
from support.graphs import noise, parse, run, run_network
from support.quantizing import decibels, perceptron, quantizing, samples_for

import glowbridge
from glowbridge.core.progress import silent
from glowbridge.graph.half_floats import BFLOAT16
from glowbridge.normalize import normalize
from glowbridge.options import BuildOptions, ModelOptions, parse_model_options
from glowbridge.pipeline import verify_existing_bundle
from glowbridge.pipeline.model_loader import load_and_normalize
from glowbridge.pipeline.quantization import QuantizationJob
from glowbridge.quantize.blocks import quantize_blocks
from glowbridge.targets import TARGETS


def stored_types(job):
    """The types of the quantized model's matrices, other than scales."""
    tensors = job.result.proto.graph.initializer
    return [to_array(x).dtype.name for x in tensors if len(x.dims) > 1 and "scale" not in x.name]


@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_the_search_beats_scaling_by_the_largest_weight(size):
    weights = np.float32(noise(70, 200) * size)
    weights[:32, 0] = 0
    levels, scales = quantize_blocks(weights, axis=0)
    assert (levels.min(), levels.max(), scales.shape) == (-8, 7, (3, 200))
    blocks = weights[32:64]
    step = blocks[np.abs(blocks).argmax(0), range(200)] / -8
    plain = np.rint(blocks / step).clip(-8, 7) * step
    assert decibels(levels[32:64] * scales[1], blocks) > decibels(plain, blocks) + 0.2
    assert scales[0, 0] == 0 and (size != 1 or (scales.astype(np.float16) == scales).all())


@pytest.mark.parametrize(("bits", "least"), [(4, 12), pytest.param(16, 60, marks=pytest.mark.slow)])
def test_a_bundle_shrinks_to_its_width_and_verifies(bits, least):
    model = perceptron((100, 128, 64))
    flags = {"quantize": "weights", "weight_bits": bits}
    bundle, feeds = glowbridge.compile(model, **flags), {"x": noise(1, 100)}
    assert bundle.manifest.memory.constant < 128 * 164 * (bits + 1.2) / 8
    assert least < decibels(bundle.run(feeds)["y"], run(model, feeds)["y"]) < 100


def test_a_layer_that_cannot_take_a_width_is_named():
    job = quantizing(perceptron((12, 64, 40, 2)), quantize="weights", weight_bits=4)
    assert stored_types(job) == ["int8", "int4", "float32"]
    report = job.accuracy_of_model()
    assert [(x.layer, x.bits) for x in report.fallbacks] == [("fc0", 8), ("fc2", 32)]
    assert "8 bits for fc0: its depth of 12 is less than a block of 32" in report.summary


def test_a_filter_bank_stays_in_float():
    bank = np.float32(np.eye(128)[:, ::2] + np.eye(128)[:, 1::2] / 3)
    text = "g (float[1, 128] x) => (float[] y) { bands = MatMul(x, bank) y = MatMul(bands, w) }"
    job = quantizing(parse(text, bank=bank, w=noise(64, 8)), quantize="weights", weight_bits=4)
    assert sorted(stored_types(job)) == ["float32", "int4"]


@pytest.mark.parametrize(("size", "dtype"), [(1, "float16"), (1e6, "bfloat16"), (1e-7, "bfloat16")])
def test_16_bits_are_bfloat16_outside_the_range_of_float16(size, dtype):
    model = parse(
        "g (float[1,20] x) => (y) { y = MatMul(x, w) }", w=np.float32(noise(20, 20) * size)
    )
    job, feeds = quantizing(model, quantize="weights", weight_bits=16), {"x": noise(1, 20)}
    assert stored_types(job) == [dtype]
    assert decibels(run_network(job.result.network, feeds)["y"], run(model, feeds)["y"]) > 45


@pytest.mark.parametrize(
    "element", [TensorProto.BFLOAT16, pytest.param(TensorProto.FLOAT16, marks=pytest.mark.slow)]
)
def test_a_model_in_16_bits_keeps_them_with_no_flag(element):
    dtype = BFLOAT16 if element == TensorProto.BFLOAT16 else np.float16
    weights, x = noise(64, 64).astype(dtype), noise(1, 64).astype(dtype)
    model = parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=weights)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = element
    bundle = glowbridge.compile(model)
    assert bundle.manifest.memory.constant == weights.nbytes
    actual = bundle.run({"x": x.astype(bundle.manifest.inputs[0].dtype)})["y"]
    assert decibels(actual, np.float32(x) @ np.float32(weights)) > 65


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"weight_bits": 4}, "--weight-bits needs --quantize weights"),
        ({"quantize": "int8", "weight_bits": 8}, "--weight-bits needs --quantize weights"),
        ({"quantize": "weights", "weight_bits": 0}, "takes 4, 8 or 16, not 0"),
        ({"float_activations": True}, "--float-activations needs --quantize weights"),
    ],
)
def test_flags_that_do_not_apply_are_refused(flags, message):
    with pytest.raises(glowbridge.UsageError, match=message):
        parse_model_options(**flags)


def language_model():
    """A recurrent model of 50 tokens, whose embedding is tied to its last product."""
    return parse(
        """g (int64[1] token, float[1,32] h) => (float[1,50] logits, float[1,32] h_out) {
          x = Gather(table, token) m = MatMul(h, w) s = Add(x, m) h_out = Tanh(s)
          t = Transpose(table) logits = MatMul(h_out, t) }""",
        table=noise(50, 32) / 4,
        w=noise(32, 32, seed=1) / 4,
    )


def perplexity(model, tokens):
    h, losses = np.zeros((1, 32), np.float32), []
    for token, following in pairwise(tokens):
        outputs = run(model, {"token": np.array([token]), "h": h})
        logits, h = outputs["logits"][0], outputs["h_out"]
        losses.append(np.logaddexp.reduce(logits) - logits[following])
    return np.exp(np.mean(losses))


def test_perplexity_on_the_users_tokens_and_a_tied_embedding():
    model, tokens = language_model(), np.random.default_rng(0).integers(0, 50, 30)
    flags = {"state": {"h": "h_out"}, "calibration": {"token": tokens}}
    job = quantizing(model, quantize="weights", weight_bits=4, **flags)
    assert stored_types(job) == ["int8", "int4"]
    found = job.accuracy_of_model().outputs[0].perplexity
    assert found.tokens == 29
    assert found.original == pytest.approx(perplexity(model, tokens), 1e-5)
    assert found.quantized == pytest.approx(perplexity(job.result.proto, tokens), 1e-5)


def test_without_samples_a_language_model_is_measured_on_its_own_text():
    job = quantizing(language_model(), quantize="weights", weight_bits=4, state={"h": "h_out"})
    report = job.accuracy_of_model()
    found = report.outputs[0].perplexity
    assert report.sample_kind == "generated" and str(found) in report.summary
    # The float model's own distribution has the least loss on its samples.
    assert 1 < found.original < found.quantized < 1.05 * found.original


def integer_products(model, target="x86-64-v3", optimize="speed", **flags):
    options = parse_model_options(quantize="weights", **flags)
    loaded = load_and_normalize(model, None, options, silent)
    job = QuantizationJob(
        loaded, options.quantize, silent, BuildOptions("m", TARGETS[target], optimize)
    )
    onnx.checker.check_model(job.result.proto)
    count = sum(node.op_type == "QuantizeLinear" for node in job.result.proto.graph.node)
    found = job.accuracy_of_model().integer_products
    assert count == len(found)
    return found


def test_an_input_is_quantized_only_where_that_adds_little_noise():
    model = perceptron((256, 256, 256, 8))
    samples = samples_for(model, count=4)
    assert integer_products(model, calibration=samples) == ["fc0", "fc1"]
    assert integer_products(model, calibration=samples, float_activations=True) == []
    assert integer_products(model, "cortex-m4", calibration=samples) == []

    def ignore_every_eighth_input(weights):
        weights["w0"][::8] = 0

    # Those inputs then take up the range of their blocks, and add nothing to the result.
    samples["x"][..., ::8] *= 100
    model = perceptron((256, 256, 256, 8), change=ignore_every_eighth_input)
    assert integer_products(model, calibration=samples) == ["fc1"]


def test_a_scale_is_not_folded_into_weights_of_16_bits():
    def operators(weights):
        text = "g (float[1,20] x) => (y) { p = Gemm(x, w) y = Mul(p, s) }"
        network = normalize(parse(text, w=weights, s=noise(20)), ModelOptions())
        return [node.op_type for node in network.model.graph]

    assert operators(noise(20, 20)) == ["Gemm"]
    assert operators(np.float32(np.float16(noise(20, 20)))) == ["Gemm", "Mul"]


@pytest.mark.slow
def test_a_bundle_of_16_bits_verifies_against_the_float_and_the_rounded_model(tmp_path):
    onnx.save(perceptron((20, 20)), given := tmp_path / "m.onnx")
    glowbridge.compile(given, output=tmp_path / "out", quantize="weights", weight_bits=16)
    for model in (given, tmp_path / "out" / "m.quantized.onnx"):
        assert verify_existing_bundle(tmp_path / "out", model=model).status == "passed"
