"""Tests that right quantized bundles pass however they round, and that wrong ones fail."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support.faults import edit_weights, plant
from support.graphs import noise, parse

import glowbridge
from glowbridge import VerificationError, pipeline
from glowbridge.backends import builtin
from glowbridge.core.progress import silent
from glowbridge.graph.integer_layers import PARAMETERS
from glowbridge.options import ModelOptions, parse_build_options
from glowbridge.quantize import fuse_qdq
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.quantized import integer_reference, layerwise

BYTES = np.random.default_rng(0).integers(-127, 128, 4096).astype(np.int8)
GRIDS = {"x": (0.02, 3), "a": (0.03, -128), "b": (0.025, -5), "c": (0.04, 9)}
NUMBERS = {
    "w1": BYTES[:108].reshape(4, 3, 3, 3),
    "s1": np.float32([0.004, 0.002, 0.003, 0.005]),
    "w2": BYTES[200:216].reshape(4, 4, 1, 1),
    "s2": np.float32(0.006),
    "lead": np.int8([88, 0, 0, 0, 0, 0]),
    "coarse": np.float32(0.25),
    "gain": noise(6) + 1,
    "shift": noise(6, seed=1),
    "r": noise(1, 8, 8),
    "u": noise(1, 8, 6),
    **{f"{name}s": np.float32(scale) for name, (scale, _) in GRIDS.items()},
    **{f"{name}z": np.int8(zero) for name, (_, zero) in GRIDS.items()},
}
FIRST = """
    xf = DequantizeLinear(xq, xs, xz)
    k1 = DequantizeLinear<axis=0>(w1, s1)
    [first] c1 = Conv<pads=[1,1,1,1]>(xf, k1)
    relu = Relu(c1)
    a = QuantizeLinear(relu, as, az)
    af = DequantizeLinear(a, as, az)
"""
POOL = """
    pooled = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(af)
    b = QuantizeLinear(pooled, bs, bz)
"""
NORM = """
    unit = LpNormalization(af)
    scaled = Mul(unit, gain)
    [norm] normed = Add(scaled, shift)
    [rounding] b = QuantizeLinear(normed, bs, bz)
"""
SECOND = """
    bf = DequantizeLinear(b, bs, bz)
    k2 = DequantizeLinear(w2, s2)
    [second] c2 = Conv(bf, k2)
    c = QuantizeLinear(c2, cs, cz)
"""
FLOAT_IN, FLOAT_OUT = "xq = QuantizeLinear(x, xs, xz)", "y = DequantizeLinear(c, cs, cz)"
FLOAT_TAIL = "cf = DequantizeLinear(c, cs, cz) [tail] y = Mul(cf, gain)"


def model_of(*lines, x="float[1,3,6,6] x", y="float[1,4,6,6] y"):
    text = "\n".join(lines)
    used = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    numbers = {name: array for name, array in NUMBERS.items() if name in used}
    return parse(f"net ({x}) => ({y}) {{ {text} }}", **numbers)


MODELS = {
    "integers": lambda: model_of(FIRST, POOL, SECOND, x="int8[1,3,6,6] xq", y="int8[1,4,6,6] c"),
    "float ends": lambda: model_of(FLOAT_IN, FIRST, POOL, SECOND, FLOAT_OUT),
    "mixed": lambda: model_of(FLOAT_IN, FIRST, NORM, SECOND, FLOAT_TAIL),
}


def verification_of(model, folder, unroll=False, target="host", **options):
    flags = parse_build_options(name="net", target=target, unroll=unroll)
    return pipeline.compile_model(model, None, folder, ModelOptions(**options), flags).verification


def changing(name, edit):
    return lambda graph: edit_weights(graph.initializers[name], edit)


def adding(amount):
    def edit(array):
        array.flat[0] += amount

    return edit


@pytest.mark.parametrize("layout", [None, "nhwc"])
@pytest.mark.parametrize("name", MODELS)
def test_a_right_bundle_passes(name, layout, tmp_path):
    found = verification_of(MODELS[name](), tmp_path, layout=layout)
    assert (found.status, found.notes, found.warnings) == ("passed", (), ()), found.summary
    report = found.quantized
    assert report.bit_exact == (name != "mixed") == ("bit for bit" in found.summary)
    assert report.layers == (3 if name == "integers" else 4)
    assert report.layers - report.exact_layers == (name == "mixed")
    # The pool's ties round the other way in ONNX Runtime.
    assert report.layer_steps <= 1
    assert (report.end_to_end_steps is None) == (name == "mixed")


def test_a_stored_bundle_is_verified_on_given_inputs(tmp_path):
    glowbridge.compile(MODELS["mixed"](), output=tmp_path)
    found = pipeline.verify_existing_bundle(tmp_path, inputs={"x": noise(1, 3, 6, 6)})
    assert (found.status, found.checks[0].calls, found.quantized.layers) == ("passed", 1, 4)


@pytest.mark.parametrize("name", ["integers", "mixed"])
def test_under_an_emulator(name, tmp_path):
    found = verification_of(MODELS[name](), tmp_path, target="cortex-m4")
    assert (found.status, found.quantized.bit_exact) == ("passed", name == "integers")


@pytest.mark.parametrize(
    ("name", "constant", "amount", "layer"),
    [
        ("integers", "w1", 1, "first"),
        ("integers", "s2", 1e-5, "second"),
        ("float ends", "w2", 1, "second"),
        ("float ends", "cs", 1e-5, "y"),
        ("mixed", "w1", 1, "first"),
        ("mixed", "s1", 1e-5, "first"),
        ("mixed", "w2", 1, "second"),
        ("mixed", "shift", 0.004, "norm"),  # a sixth of a step
        ("mixed", "bs", 5e-5, "rounding"),
        ("mixed", "bz", 1, "rounding"),  # which is within one step everywhere
    ],
)
def test_the_least_fault_is_caught_and_traced(name, constant, amount, layer, monkeypatch, tmp_path):
    plant(monkeypatch, changing(constant, adding(amount)))
    found = verification_of(MODELS[name](), tmp_path)
    assert found.status == "failed"
    assert (found.fault.stage, found.fault.layer) == ("back end", layer)


def test_a_saturated_softmax_hides_nothing(monkeypatch, tmp_path):
    softmax = """
        cf = DequantizeLinear(c, cs, cz)
        leadf = DequantizeLinear(lead, coarse)
        led = Add(cf, leadf)
        logits = QuantizeLinear(led, coarse, cz)
        real = DequantizeLinear(logits, coarse, cz)
        p = Softmax(real)
        y = QuantizeLinear(p, as, az)"""
    model = model_of(FLOAT_IN, FIRST, POOL, SECOND, softmax, y="int8[1,4,6,6] y")
    right = verification_of(model, tmp_path)
    assert right.quantized.bit_exact and "constant on every input" in right.warnings[0]
    plant(monkeypatch, changing("w1", adding(8)))
    assert verification_of(model, tmp_path).fault.layer == "first"


def test_a_fault_after_the_last_point_is_traced(monkeypatch, tmp_path):
    plant(monkeypatch, changing("gain", adding(0.002)))
    found = verification_of(model_of(FLOAT_IN, FIRST, POOL, SECOND, FLOAT_TAIL), tmp_path)
    assert (found.fault.stage, found.fault.layer) == ("back end", "tail")


def test_the_shipped_object_is_checked_and_not_only_its_probe(monkeypatch):
    def spoil_unless_probed(graph):
        if len(graph.outputs) == 1:
            changing("w1", adding(1))(graph)

    plant(monkeypatch, spoil_unless_probed)
    with pytest.raises(VerificationError, match="vanishes when inner tensors are made outputs"):
        glowbridge.compile(MODELS["mixed"]())


def test_a_wrong_integer_form_is_caught_though_the_bundle_equals_it(monkeypatch, tmp_path):
    def off_by_one(network):
        network = fuse_qdq(network)
        meta = next(node for node in network.model.graph if node.name == "second").meta
        clamp = meta[PARAMETERS].clamp
        clamp = replace(clamp, zero_point=clamp.zero_point + 1)
        meta[PARAMETERS] = replace(meta[PARAMETERS], clamp=clamp)
        return network

    monkeypatch.setattr(integer_reference, "fuse_qdq", off_by_one)
    monkeypatch.setitem(builtin.lower.__globals__, "fuse_qdq", off_by_one)
    fault = verification_of(MODELS["integers"](), tmp_path).fault
    assert (fault.stage, fault.layer, fault.steps) == ("integers", "second", 1)


def test_a_fault_in_normalizing_is_caught(monkeypatch, tmp_path):
    normalize = pipeline.model_loader.normalize

    def faulty(*arguments):
        network = normalize(*arguments)
        changing("w2", adding(20))(network.model.graph)
        return network

    monkeypatch.setattr(pipeline.model_loader, "normalize", faulty)
    fault = verification_of(MODELS["integers"](), tmp_path).fault
    assert (fault.stage, fault.layer) == ("normalize", "second")


def test_another_model_is_told_apart(tmp_path):
    glowbridge.compile(MODELS["mixed"](), output=tmp_path / "out")
    other = MODELS["mixed"]()
    weights = next(tensor for tensor in other.graph.initializer if tensor.name == "w2")
    weights.raw_data = weights.raw_data[::-1]
    onnx.save(other, tmp_path / "other.onnx")
    fault = pipeline.verify_existing_bundle(tmp_path / "out", tmp_path / "other.onnx").fault
    assert (fault.stage, fault.layer) == ("model", "second")


def test_a_tensor_that_is_quantized_twice_is_held_in_both_places(tmp_path):
    twice = """
        twin = QuantizeLinear(pooled, bs, bz)
        twinf = DequantizeLinear(twin, bs, bz)
        cf = DequantizeLinear(c, cs, cz)
        y = Add(cf, twinf)"""
    model = model_of(FLOAT_IN, FIRST, POOL.replace("bs,", "as,"), SECOND, twice.replace("bs", "as"))
    found = verification_of(model, tmp_path)
    assert (found.status, found.notes, found.quantized.layer_steps) == ("passed", (), 1)


def test_points_inside_a_function_are_compared_with_the_normalized_model(tmp_path):
    text = """
        net (float[1,6] x) => (float[1,6] y) { y = local.Coarse(x, bs) }
        <domain: "local", opset_import: ["" : 17]>
        Coarse (x, s) => (y) { t = Tanh(x) q = QuantizeLinear(t, s) y = DequantizeLinear(q, s) }"""
    found = verification_of(parse(text, bs=NUMBERS["bs"]), tmp_path)
    assert found.status == "passed"
    assert "compared with ONNX Runtime on the normalized model" in found.notes[0]


@pytest.mark.parametrize("unroll", [False, True])
def test_float_state_between_quantized_tensors(unroll, tmp_path):
    lines = """
        xq = QuantizeLinear(x, xs, xz)
        xf = DequantizeLinear(xq, xs, xz)
        h = RNN<hidden_size=8>(xf, u, r)
        c = QuantizeLinear(h, cs, cz)"""
    model = model_of(lines, FLOAT_OUT, x="float[3,1,6] x", y="float[3,1,1,8] y")
    found = verification_of(model, tmp_path, unroll=unroll)
    assert found.status == "passed", found.summary
    assert "a stream of steps" in [check.name for check in found.checks]
    assert pipeline.verify_existing_bundle(tmp_path).checks == found.checks


def test_integer_state(tmp_path):
    lines = """
        xf = DequantizeLinear(x, xs, xz)
        hf = DequantizeLinear(h, cs, cz)
        sum = Add(xf, hf)
        squashed = Tanh(sum)
        h_out = QuantizeLinear(squashed, cs, cz)"""
    found = verification_of(model_of(lines, x="int8[9] x, int8[9] h", y="int8[9] h_out"), tmp_path)
    assert (found.status, found.checks[-1].name) == ("passed", "a stream of steps")


def test_a_large_model_measures_end_to_end_less_often_and_checks_the_same(tmp_path, monkeypatch):
    lines = """
        sum = Add(x, h)
        q = QuantizeLinear(sum, cs, cz)
        f = DequantizeLinear(q, cs, cz)
        h_out = Tanh(f)"""
    model = model_of(lines, x="float[9] x, float[9] h", y="float[9] h_out")
    measured = []
    monkeypatch.setattr(
        layerwise.LayerwiseChecker, "_note_end_to_end", lambda *_: measured.append(True)
    )
    small, count = verification_of(model, tmp_path), len(measured)
    calls = {check.name: check.calls for check in small.checks}
    assert calls.pop("runs from random states") and count == sum(calls.values())
    monkeypatch.setattr(layerwise, "large_store", lambda: True)
    assert pipeline.verify_existing_bundle(tmp_path).checks == small.checks
    assert len(measured) - count == pytest.approx(count / 4, abs=2)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = ({"x": noise(1, 3, 6, 6, seed=seed)} for seed in range(8))

    def get_next(self):
        return next(self._left, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtimes_quantizer_writes(form, tmp_path):
    text = """net (float[1,3,6,6] x) => (float[1,8,4,5] y) {
        c = Conv(x, k, b) t = Erf(c) m = MatMul(t, w) y = Softmax(m) }"""
    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    model = parse(text, k=noise(8, 3, 3, 3), b=noise(8), w=noise(4, 5))
    del model.opset_import[1:]
    onnx.save(model, paths[0])
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, op_types_to_quantize=["MatMul"])
    else:
        quantization.quantize_static(
            *paths,
            Samples(),
            quantization.QuantFormat[form],
            ["Conv", "MatMul"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    found = verification_of(paths[1], tmp_path / "out")
    assert (found.status, found.notes) == ("passed", ()), found.summary
    assert found.quantized.layers == (2 if form == "dynamic" else 4)


def test_an_object_from_other_tools_is_checked_by_its_outputs(monkeypatch, tmp_path):
    model = model_of(FLOAT_IN, FIRST, NORM, "y = DequantizeLinear(b, bs, bz)")
    glowbridge.compile(model, output=tmp_path)
    compile_network = builtin.compile_network

    def rounding_otherwise(network, *arguments):
        compiled = compile_network(network, *arguments)
        return replace(compiled, object_code=compiled.object_code + b"\0")

    monkeypatch.setattr(builtin, "compile_network", rounding_otherwise)
    plant(monkeypatch, changing("shift", adding(4e-4)))
    found = pipeline.verify_existing_bundle(tmp_path)
    assert (found.status, found.quantized) == ("passed", None)
    assert "other tools or flags made this object" in found.notes[-1]


@pytest.mark.parametrize("zero", [-128, 0, 100])
def test_quantized_inputs_range_from_a_few_steps_to_all(zero):
    text = "net (int8[500] x) => (float[500] y) { y = DequantizeLinear(x, scale, zero) }"
    model = parse(text, scale=np.float32(7), zero=np.int8(zero))
    loaded = pipeline.model_loader.load_and_normalize(model, None, ModelOptions(), silent)
    samples = Sampler(loaded).samples(PATTERN_COUNT)
    reaches = [np.abs(sample.arrays["x"].astype(int) - zero).max() for sample in samples]
    assert 0 < min(reaches) < 12 and max(reaches) >= 127
