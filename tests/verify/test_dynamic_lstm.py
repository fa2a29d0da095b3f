"""DynamicQuantizeLSTM compiles as an LSTM on 8-bit weights, which is near the real operator."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from support.graphs import assert_close, draw_inputs, noise, parse, run, run_network
from support.quantizing import decibels

import glowbridge
from glowbridge import pipeline
from glowbridge.core.progress import silent
from glowbridge.normalize import normalize
from glowbridge.normalize.extensions import recurrent
from glowbridge.options import ModelOptions, parse_build_options
from glowbridge.pipeline.model_loader import load_and_normalize
from glowbridge.verify.references.loading import open_for_timing
from glowbridge.verify.references.model_edits import with_float_lstms

STEPS, BATCH, WIDTH = 5, 2, 8  # Inputs are as wide as the state, so that swapped weights fit.
NEAR = 32  # decibels
X = f"float[{STEPS},{BATCH},{WIDTH}] x"


def layer(x="x", lengths='""', start='"", ""', peepholes='""', attributes=""):
    operands = f"{x}, w, r, b, {lengths}, {start}, {peepholes}, ws, wz, rs, rz"
    return f"com.microsoft.DynamicQuantizeLSTM<hidden_size={WIDTH}{attributes}>({operands})"


def model_of(text, directions=1, dtype="int8", *, per_channel=False, **others):
    random, rows = np.random.default_rng(0), 4 * WIDTH
    weights = {"b": noise(directions, 2 * rows), **others}
    grid = (directions, rows) if per_channel else (directions,)
    for name, middle in (("w", 100), ("r", 150)):
        # Seven bits, since the real operator's products of int8 weights saturate on some CPUs.
        steps = random.integers(-63, 64, (directions, WIDTH, rows))
        # With a scale for each channel, it takes only one zero point for them all.
        zero = middle + (0 if per_channel else 9 * np.arange(directions))
        zero = np.broadcast_to(zero if dtype == "uint8" else 0, grid)
        weights[name] = (steps + zero.reshape(directions, 1, -1)).astype(dtype)
        weights[f"{name}s"] = random.uniform(0.003, 0.015, grid).astype(np.float32)
        weights[f"{name}z"] = zero.astype(dtype)
    model = parse(text, opset=11, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def assert_near_the_real_operator(model, **feeds):
    """Both of its float forms: the one that is compiled, and the one that verifies that."""
    network = normalize(model, ModelOptions())
    feeds = draw_inputs(network) | feeds
    ours, real = run_network(network, feeds), run(model, feeds)
    assert_close(ours, run(with_float_lstms(model), feeds))
    for name, expected in real.items():
        assert NEAR < decibels(ours[name], expected) < 80
    return network


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_it_is_within_rounding_of_the_real_operator(direction, dtype, per_channel, has_state):
    count = 1 + (direction == "bidirectional")
    state = f"float[{count},{BATCH},{WIDTH}]"
    inputs, start = (f"{X}, {state} h0, {state} c0", "h0, c0") if has_state else (X, '"", ""')
    lstm = layer(start=start, attributes=f', direction="{direction}"')
    text = f"g ({inputs}) => (y, h, c) {{ y, h, c = {lstm} }}"
    assert_near_the_real_operator(model_of(text, count, dtype, per_channel=per_channel))


@pytest.mark.parametrize(
    "lstm",
    [
        layer(lengths="lengths"),
        layer(peepholes="p"),
        layer(attributes=", clip=0.4"),
        layer(attributes=", input_forget=1"),
        layer(attributes=', activations=["Sigmoid", "LeakyRelu", "Tanh"], activation_alpha=[0.5]'),
    ],
)
def test_other_operands_and_attributes_keep_their_meaning(lstm):
    others = {"lengths": np.int32([STEPS, 2]), "p": noise(1, 3 * WIDTH)}
    assert_near_the_real_operator(model_of(f"g ({X}) => (y) {{ y = {lstm} }}", **others))


def test_one_in_a_branch_is_replaced():
    y = f"float[{STEPS},1,{BATCH},{WIDTH}]"
    model = model_of(
        f"""g ({X}, bool first) => (y) {{
          y = If<then_branch = a () => ({y} p) {{ p = {layer()} }},
                 else_branch = b () => ({y} q) {{ n = Neg(x) q = {layer("n")} }}>(first) }}"""
    )
    assert_near_the_real_operator(model, first=np.array(False))


def test_the_first_turn_of_a_loop_gets_no_state():
    turns = f"a, h, c = {layer()} y = {layer(start='h, c')}"
    assert normalize(model_of(f"g ({X}) => (y) {{ {turns} }}"), ModelOptions()).states == ()


def test_an_open_length_is_not_taken_for_a_batch():
    model = model_of(f"g (float[time,1,{WIDTH}] x) => (y) {{ y = {layer()} }}")
    with pytest.raises(glowbridge.ModelError, match="--dim time="):
        normalize(model, ModelOptions())


def tagger(folder, operators, direction="forward", **how):
    """As ONNX Runtime quantizes it."""
    count, width = 1 + (direction == "bidirectional"), 64
    model = parse(
        f"""g (int64[3,1] tokens) => (float[3,{count},1,5] y) {{
          x = Gather(table, tokens)
          s = LSTM<hidden_size={width}, direction="{direction}">(x, w, r)
          y = MatMul(s, head) }}""",
        table=noise(9, width),
        w=noise(count, 4 * width, width) / 4,
        r=noise(count, 4 * width, width, seed=1) / 4,
        head=noise(width, 5),
    )
    del model.opset_import[1:]
    quantize_dynamic(model, folder / "tagger.onnx", op_types_to_quantize=operators, **how)
    return folder / "tagger.onnx"


def compiled(path):
    flags = parse_build_options(name=None, target="host")
    return pipeline.compile_model(path, None, path.parent / "out", ModelOptions(), flags)


def test_it_streams_and_the_report_names_the_reference(tmp_path):
    made = compiled(tagger(tmp_path, ["Gather", "LSTM"]))
    checks = made.verification.checks
    assert made.verification.status == "passed"
    assert "steps against one long run" in [check.name for check in checks]
    assert all("with float LSTMs for DynamicQuantizeLSTM" in check.reference for check in checks)
    assert recurrent.DYNAMIC_LSTM_NOTICE in made.manifest.notices


def test_weights_stay_bytes_in_a_model_that_is_quantized_throughout(tmp_path):
    path = tagger(tmp_path, None, "bidirectional", per_channel=True)
    made = compiled(path)
    assert made.verification.status == "passed" and made.verification.quantized.layers
    assert made.manifest.memory.constant < 1.2 * path.stat().st_size


def test_verification_catches_weights_that_are_read_wrongly(tmp_path, monkeypatch):
    right = recurrent._weights
    monkeypatch.setattr(recurrent, "_weights", lambda call, at, **k: right(call, 3 - at, **k))
    verification = compiled(tagger(tmp_path, ["LSTM"])).verification
    assert (verification.status, verification.fault.stage) == ("failed", "normalize")


def test_the_real_operator_is_what_is_timed(tmp_path):
    loaded = load_and_normalize(tagger(tmp_path, ["LSTM"]), None, ModelOptions(), silent)
    assert open_for_timing(loaded).model is loaded.source.proto
