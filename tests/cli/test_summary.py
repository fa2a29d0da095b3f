"""The default report fits one screen, and `--verbose` and `--json` have the rest."""

import json

import numpy as np
import onnx
import pytest
from support import small_models
from typer.testing import CliRunner

from glowbridge.cli import summary
from glowbridge.cli.commands import app
from glowbridge.core.strings import short_layer_name
from glowbridge.quantize.quantizer import _match_layers

STATES = 12


def glowbridge(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def many_states(tmp_path):
    """A model with many like states, and with its layers out of order."""
    inputs = "".join(f", float[1,2] past_{n}" for n in range(STATES))
    outputs = "".join(f", float[1,2] present_{n}" for n in range(STATES))
    layers = " ".join(f"present_{n} = Add(past_{n}, y)" for n in range(STATES))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[1,2] x{inputs}) => '
        f"(float[1,2] y{outputs}) {{ {layers} y = Tanh(x) }}"
    )
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx", *(f"--state=past_{n}=present_{n}" for n in range(STATES))


def test_the_default_report_is_short_and_a_pipe_gets_no_progress(many_states, tmp_path):
    result = glowbridge("compile", *many_states, "-o", tmp_path / "out")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert len(lines) <= 14
    assert "past_* (12) state float32 1x2 present_*" in lines
    assert lines[-2].startswith("verification passed")
    assert "were sorted" not in result.stdout
    assert result.stderr == ""
    memory = json.loads((tmp_path / "out" / "m.json").read_text())["memory"]
    assert f"RAM: {memory['mutable'] + memory['activations']:,} bytes" in " ".join(lines)


def test_verbose_and_json_have_the_rest(many_states, tmp_path):
    arguments = "compile", *many_states, "-o", tmp_path / "out", "--no-verify"
    for flag in ("--verbose", "--json"):
        report = glowbridge(*arguments, flag).stdout
        assert "past_7" in report and "present_7" in report
        assert "were sorted" in report


def test_verify_prints_one_line_unless_it_is_verbose(tmp_path):
    onnx.save(small_models.dense("x", "y"), tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).normal(size=(150, 4)).astype("f"))
    flags = "--quantize", "weights", "--calibration", tmp_path / "data.npz"
    report = glowbridge("compile", tmp_path / "m.onnx", "-o", tmp_path / "out", *flags).stdout
    assert "  y: " in report and "SNR if only this layer" not in report
    assert glowbridge("verify", tmp_path / "out").stdout.count("\n") == 1
    assert "within noise only" in glowbridge("verify", tmp_path / "out", "-v").stdout


def test_unlike_tensors_are_counted_and_hide_no_output(capsys):
    def tensors(name, count):
        return [{"name": f"{name}{n}", "dtype": "int8", "shape": [n + 1]} for n in range(count)]

    summary.print_tensors({"inputs": tensors("x", 40), "outputs": tensors("y", 2), "states": []})
    report = capsys.readouterr().out
    assert "and 34 more" in report and "y0" in report and "y1" in report


def test_a_notice_about_many_layers_is_printed_once(capsys):
    notices = [f"layer 'rnn{n};fused' (LSTM) starts afresh." for n in range(5)]
    summary.print_notices([*notices, "input 'a' gets zeros."], routine=())
    assert capsys.readouterr().out.splitlines() == [
        "notice: layer 'rnn0' (LSTM) starts afresh. The same goes for 4 more layers.",
        "notice: input 'a' gets zeros.",
    ]


def test_a_notice_about_many_tensors_is_printed_once(capsys):
    notices = [f"input 'x{n}' isn't bound: its shape is 1x{n}." for n in range(60)]
    summary.print_notices(notices, routine=())
    assert capsys.readouterr().out.splitlines() == [
        "notice: input 'x0' isn't bound: its shape is 1x0. There are 59 more notices like this."
    ]


def test_keep_float_takes_modules_and_the_names_that_reports_show():
    long = "model/" + "block/" * 30 + "Conv2D"
    layers = {long, "a/Relu;a/BiasAdd", "/blocks/blocks.1/fc/Gemm", "/blocks/blocks.10/fc/Gemm"}
    assert len(short_layer_name(long)) == 64
    assert _match_layers(short_layer_name(long), layers) == [long]
    assert _match_layers("a/Relu", layers) == ["a/Relu;a/BiasAdd"]
    for module in ("blocks.1", "blocks.1.fc"):
        assert _match_layers(module, layers) == ["/blocks/blocks.1/fc/Gemm"]
