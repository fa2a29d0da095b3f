"""How a stream's model is read: ranges, odd fixed lengths, failures, and `normalize --stream`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from support.graphs import noise, run
from support.open_models import parsed
from support.stream_graphs import Stepper, step_network
from support.stream_models import classifier, original, signal, strided_model
from typer.testing import CliRunner

import glowbridge
from glowbridge.cli.commands import app
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.pipeline import verify_existing_bundle

STREAM = {"stream": "x=-1"}


@pytest.mark.parametrize(
    "flags",
    [
        {"dim": "time=1..8"},
        {"dim": "n=2..8", "shape": "x=1,1,n"},
        {"dim": "time=1..8", "shape": "1,1,time"},
        {"dim": "time=8", "shape": "x=1,1,time"},
    ],
)
def test_a_range_on_the_time_axis_gives_the_largest_block(flags):
    assert step_network(strided_model(), **STREAM, **flags).stream.block == 8


def test_another_open_axis_needs_one_size():
    model = parsed("net (float[1, c, t] x) => (float[1, c, t] y) { y = Relu(x) }")
    for flags in ({}, {"shape": "x=1,c,t"}):
        with pytest.raises(UsageError, match=r"--dim c=1\.\.3 .* one size"):
            step_network(model, **STREAM, dim=["c=1..3", "t=1..8"], **flags)
    with pytest.raises(ModelError, match=r"--shape x=1xNxN, with a size for each N\.$"):
        step_network(model, **STREAM, dim="t=8")
    with pytest.raises(ModelError, match="add --stream x=AXIS"):
        step_network(model)


def test_a_window_that_is_too_short_is_named():
    model = classifier()
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "time"
    with pytest.raises(ModelError, match="--window 4 gave the model"):
        step_network(model, **STREAM, shape="x=1x1x2", window=4)


def test_a_streamed_input_is_never_taken_for_state():
    model = parsed("""net (float[1, t] x, float[1] gain) => (float[1, t] x_out) {
        x_out = Mul(x, gain)
    }""")
    network = step_network(model, **STREAM, shape="x=1x8")
    assert [*network.stream.outputs] == ["x_out"]
    assert not any("--state" in notice for notice in network.notices)


def test_unrolling_is_refused_with_the_flag_to_omit():
    with pytest.raises(ModelError, match=r"'y'.* Leave out --unroll"):
        glowbridge.compile(recurrent_model(), **STREAM, shape="x=1x1x8", unroll=True)


def encoder_decoder(length, padding):
    """The decoder's result is cut to the input's length, as `y[..., : x.shape[-1]]` does."""
    text = f"""net (float[1, 1, {length}] x) => (float[1, 1, ?] y) <
        int64[1] zero = {{0}}, int64[1] time = {{2}}> {{
        a = Conv <strides = [4], {padding}> (x, first)
        b = ConvTranspose <strides = [4]> (a, second)
        size = Constant <value_int = {length}> ()
        end = Unsqueeze(size, zero)
        c = Slice(b, zero, end, time)
        y = Add(c, x)
    }}"""
    return parsed(text, first=noise(2, 1, 7), second=noise(2, 1, 4))


@pytest.mark.parametrize(
    ("length", "padding", "pads"),
    [
        (49, "pads = [3, 3]", [3, 3]),
        (49, 'auto_pad = "SAME_UPPER"', [3, 3]),
        (50, 'auto_pad = "SAME_UPPER"', [2, 3]),
        (51, "pads = [6, 0]", [6, 0]),
    ],
)
def test_a_fixed_length_need_not_be_a_multiple_of_the_strides(length, padding, pads):
    model, x = encoder_decoder(length, padding), signal(80)
    network = step_network(model, **STREAM, shape="x=1x1x8")
    found = Stepper(network).signal({"x": x}, np.random.default_rng(0))["y"]
    expected = original(encoder_decoder(80, f"pads = {pads}"), x)["y"]
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    start = original(model, x[..., :length])["y"][..., :40]
    np.testing.assert_allclose(found[..., :40], start, atol=1e-5)


def test_a_model_that_cannot_be_lengthened_says_why():
    text = """net (float[1, 1, 49] x) => (float[1, 1, 25] y) {
        a = Add(x, ones)
        y = Conv <strides = [2], pads = [1, 1]> (a, first)
    }"""
    model = parsed(text, ones=np.ones(49, np.float32), first=noise(1, 1, 3))
    with pytest.raises(ModelError, match=r"fixed at 49 .* lengthened \(layer 'a'.* Export it"):
        step_network(model, **STREAM, shape="x=1x1x8")


@pytest.mark.slow
def test_a_lengthened_model_is_verified_again(tmp_path):
    onnx.save(encoder_decoder(49, "pads = [3, 3]"), path := tmp_path / "model.onnx")
    bundle = glowbridge.compile(path, **STREAM, shape="x=1x1x8")
    assert any("fixed at 49" in notice for notice in bundle.manifest.notices)
    for model in (None, path):
        assert verify_existing_bundle(bundle.path, model).status == "passed"


@pytest.mark.slow
def test_flushing_a_window_gives_nothing_and_ends_the_signal():
    bundle = glowbridge.compile(classifier(), **STREAM, shape="x=1x1x4", window=16, verify=False)
    with pytest.raises(glowbridge.InputError, match=r"takes \(1, 1, n\).* 1 to 4"):
        bundle.step(x=signal(4)[0])
    assert bundle.flush() == {}
    with pytest.raises(glowbridge.InputError, match="call `reset`"):
        bundle.step(x=signal(4))


def recurrent_model():
    text = """net (float[1, 1, time] x) => (float[?, 1, 1, 2] y) {
        a = Conv <pads = [1, 1]> (x, first)
        b = Transpose <perm = [2, 0, 1]> (a)
        y = GRU <hidden_size = 2> (b, gates, gates)
    }"""
    return parsed(text, first=noise(2, 1, 3), gates=noise(1, 6, 2))


@pytest.mark.parametrize("make", [strided_model, recurrent_model])
def test_normalize_writes_a_step_that_onnx_runtime_runs(tmp_path, make):
    onnx.save(make(), given := tmp_path / "model.onnx")
    path, x = tmp_path / "step.onnx", signal(40)
    arguments = ["normalize", str(given), "--stream", "x=-1", "--shape", "x=1x1x8", "-o", str(path)]
    assert "delay:" in CliRunner().invoke(app, arguments).output
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    onnx.checker.check_model(path, full_check=True)
    session, states = onnxruntime.InferenceSession(path), report["states"]
    names = [output.name for output in session.get_outputs()]
    feeds = {port["name"]: np.zeros(port["shape"], port["dtype"]) for port in report["inputs"]}
    blocks, steps = np.split(x, [2, 10, 14, 22, 24, 32], axis=2), []
    for ended, block in [*((0, block) for block in blocks), *[(1, signal(8))] * 2]:
        feeds |= {"x": block, "stream_ended": np.array([ended], np.int32)}
        steps.append(dict(zip(names, session.run(names, feeds), strict=True)))
        feeds |= {state["input"]: steps[-1][state["output"]] for state in states}
    for name, expected in original(make(), x).items():
        axis, delay = (report["stream"]["outputs"][name][key] for key in ("axis", "delay"))
        joined = np.concatenate([step[name] for step in steps], axis)
        found = joined.take(range(delay, delay + expected.shape[axis]), axis)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_window_whose_edges_are_joined_to_a_history_compiles():
    text = """net (float[1, 1, 21] x) => (float[1, 1] y) <int64[1] time = {2}> {
        a = Conv <pads = [1, 1]> (x, first)
        b = Relu(a)
        c = Conv(b, second)
        y = ReduceMean <keepdims = 0> (c, time)
    }"""
    model, x = parsed(text, first=noise(8, 1, 3), second=noise(1, 8, 3)), noise(1, 1, 30)
    bundle = glowbridge.compile(model, **STREAM, shape="x=1x1x1", window=21, verify=False)
    *_, found = (bundle.step(x=x[..., [at]])["y"] for at in range(30))
    np.testing.assert_allclose(found, run(model, {"x": x[..., -21:]})["y"], atol=1e-5)
