"""Glow's flags, and how a failing `model-compiler` is reported.

The scripts here only ever fail; none takes the place of a working Glow.
"""

import fcntl
import re
from pathlib import Path

import onnx
import pytest
from support.glow_cases import graph
from typer.testing import CliRunner

import glowbridge
from glowbridge.cli.commands import app
from glowbridge.core.errors import BlockedError, ToolError, UsageError

MODEL = graph("float[4] x", "ysquashed = Tanh(x)")


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "model compiler"
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    return write


def failure(program, **options):
    with pytest.raises(ToolError) as raised:
        glowbridge.compile(MODEL, model_compiler=program, **options)
    return str(raised.value)


def log_of(message):
    return Path(re.search(r"log is (.*\.log), beside", message)[1])


def test_a_missing_program_is_an_error_and_never_a_switch(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOW_MODEL_COMPILER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "is not on PATH" in failure(None, backend="glow")
    assert "is missing: --model-compiler is" in failure(tmp_path / "absent")
    assert "is not an executable file" in failure(tmp_path)
    monkeypatch.setenv("GLOW_MODEL_COMPILER", __file__)
    assert "is not an executable file: GLOW_MODEL_COMPILER is" in failure(None, backend="glow")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("kill -SEGV $$", "crashed with signal 11"),
        ("echo no licence; exit 3", "failed with status 3: no licence"),
        ("true", "reported success, but did not write bundle.h"),
        ("touch bundle.h bundle.o bundle.weights.bin", "header that doesn't describe a bundle"),
        ("echo std::bad_alloc; kill -ABRT $$", "ran out of memory"),
        ("rm ./*; exit 1", "failed with status 1"),
    ],
)
def test_each_way_of_failing_is_reported_as_that(script, body, words):
    assert words in failure(script(body))


def test_an_abort_keeps_its_log_and_leaves_an_earlier_bundle_alone(script, tmp_path):
    out = tmp_path / "out"
    glowbridge.compile(MODEL, output=out, verify=False)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    body = "echo trace; echo 'Error message: gbn0_x is bad'; ulimit -c; ulimit -d; kill -ABRT $$"
    message = failure(script(body), output=out)
    assert message.startswith("layer 'ysquashed' (Tanh): ")
    assert "is bad" in message and "trace" not in message
    first, _, core_limit, memory_limit = log_of(message).read_text().splitlines()
    assert (first, core_limit) == ("trace", "0") and memory_limit.isdigit()
    onnx.checker.check_model(log_of(message).with_name("model.onnx"))
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_hanging_program_is_stopped_with_its_children(script, tmp_path):
    lock = tmp_path / "lock"
    message = failure(script(f"flock '{lock}' sleep 9999 & wait"), glow_timeout=1)
    assert "did not finish in 1 s" in message
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # which the child holds for as long as it lives


def test_the_target_and_extra_arguments_are_passed_on(script):
    program = script('printf "%s\\n" "$@"; exit 1')
    message = failure(program, target="x86-64-v3", glow_arg=["-g", "-x=a b"])
    arguments = log_of(message).read_text().splitlines()
    assert {"-target=x86_64-linux-gnu", "-mattr=+avx2", "-relocation-model=pic"} <= set(arguments)
    assert arguments[-2:] == ["-g", "-x=a b"]


def test_blockers_come_before_glow_starts(script, tmp_path):
    program = script(f"touch '{tmp_path}/started'")
    with pytest.raises(BlockedError, match="Atan"):
        glowbridge.compile(graph("float[4] x", "Atan(x)"), model_compiler=program)
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "builtin"},
        {"backend": "other"},
        {"cc": "g++"},
        {"target": "wasm32"},
        {"glow_arg": "--emit-bundle=elsewhere"},
        {"glow_timeout": 0},
        {"model_compiler": None, "glow_arg": "-g"},
        {"model_compiler": None, "keep_onnx": True},
    ],
)
def test_flags_that_contradict_each_other(script, options):
    with pytest.raises(UsageError):
        glowbridge.compile(MODEL, **{"model_compiler": script("exit 1")} | options)


def test_normalize_writes_a_file_for_glow_without_it(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOW_MODEL_COMPILER", raising=False)
    onnx.save(graph("float[4] x", "y = Gelu(x)"), tmp_path / "in.onnx")
    command = ["normalize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--for"]
    assert CliRunner().invoke(app, [*command, "glow"]).exit_code == 0
    written = onnx.load(tmp_path / "out.onnx").graph
    assert (written.input[0].name, written.output[0].name) == ("x", "y")
    assert "Erf" in {node.op_type for node in written.node}
    assert CliRunner().invoke(app, [*command, "glow", "--no-unroll"]).exit_code == 2
    assert CliRunner().invoke(app, [*command, "other"]).exit_code == 2
