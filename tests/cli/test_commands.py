"""Tests the commands' output, errors and exit statuses."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import small_models
from support.faults import plant, wrong_weight
from support.small_models import random_weights
from typer.testing import CliRunner

from glowbridge.cli.commands import app

LONG_NAME = "[bold]a/b:0=x[/bold]" + "_long" * 30
X = np.float32([[0.1, -0.2, 0.3, 0.4]])


def glowbridge(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def saved(model, path):
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with `dense.onnx`, its bundle in `out`, and inputs for it."""
    folder = tmp_path_factory.mktemp("built")
    model = saved(small_models.dense(LONG_NAME, "file", batch="n"), folder / "dense.onnx")
    result = glowbridge("compile", model, "-o", folder / "out", "--shape", f"{LONG_NAME}=1x4")
    (folder / "report.txt").write_text(result.stdout)
    np.savez(folder / "in.npz", **{LONG_NAME: X})
    return folder


def test_the_report_shows_names_whole_and_as_text(built):
    report = (built / "report.txt").read_text()
    assert LONG_NAME in report
    assert "activations" in report
    assert "verification passed" in report
    assert max(map(len, report.splitlines())) < 250


def test_lifted_state_tells_firmware_to_reset(tmp_path):
    model = saved(small_models.recurrent(), tmp_path / "m.onnx")
    report = glowbridge("compile", model, "-o", tmp_path, "--name", "net").stdout
    assert "lstm_h_out" in report
    assert "has to call net_reset" in report


def test_json_is_all_that_a_process_prints(built, tmp_path):
    command = [sys.executable, "-m", "glowbridge", "compile", built / "dense.onnx", "-o", tmp_path]
    report = json.loads(subprocess.check_output([*command, "--json", "--no-verify"]))
    assert report["inputs"][0]["name"] == LONG_NAME
    assert report["verification"]["status"] == "unverified"


def test_a_failed_verification_exits_with_1_and_writes_nothing(built, tmp_path, monkeypatch):
    plant(monkeypatch, wrong_weight(np.random.default_rng(0)))
    result = glowbridge("compile", built / "dense.onnx", "-o", tmp_path / "out", status=1)
    assert "verification failed" in result.output
    assert not (tmp_path / "out").exists()


def test_run_takes_and_writes_any_name(built, tmp_path):
    glowbridge("run", built / "out", "--inputs", built / "in.npz", "-o", tmp_path / "out.npz")
    expected = np.tanh(X @ random_weights(w=(4, 3))["w"])
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], expected, atol=1e-6)


def test_one_input_takes_data_in_any_form(built, tmp_path):
    def run(name):
        glowbridge("run", built / "out", "--inputs", tmp_path / name, "-o", tmp_path / "out.npz")
        return np.load(tmp_path / "out.npz")["file"]

    samples = np.stack([X * np.float64(scale) for scale in np.linspace(-1, 1, 11)])
    expected = np.tanh(samples @ random_weights(w=(4, 3))["w"]).astype(np.float32)
    np.save(tmp_path / "one.npy", samples[0])
    np.savez(tmp_path / "one.npz", samples[0])
    (tmp_path / "all").mkdir()
    for index, sample in enumerate(samples):
        np.save(tmp_path / f"all/{index}.npy", sample)
    for name, results in (("one.npy", expected[0]), ("one.npz", expected[0]), ("all", expected)):
        np.testing.assert_allclose(run(name), results, atol=1e-6, strict=True)
    result = glowbridge("verify", built / "out", "--inputs", tmp_path / "all", "--json")
    assert json.loads(result.stdout)["checks"][0]["calls"] == 11

    arguments = ("run", built / "out", "--inputs", tmp_path / "all", "-o")
    assert "would overwrite" in glowbridge(*arguments, tmp_path / "all/3.npy", status=2).stderr
    np.save(tmp_path / "all/3.npy", X.T)
    assert "3.npy: input" in glowbridge(*arguments, tmp_path / "out.npz", status=1).stderr


@pytest.mark.parametrize("command", ["run", "verify"])
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({LONG_NAME: X.T}, "shape"),
        ({LONG_NAME: X.astype(np.int32)}, "int32"),
        ({"other": X, "labels": X}, "no input 'other'"),
        ({LONG_NAME: X.astype(float) * 1e300}, "too large for float32"),
        ({LONG_NAME: np.array([print], object)}, "numeric arrays"),
    ],
)
def test_wrong_arrays_get_one_error(built, tmp_path, command, arrays, cause):
    np.savez(tmp_path / "in.npz", **arrays)
    output = ["-o", tmp_path / "out.npz"] if command == "run" else []
    result = glowbridge(command, built / "out", "--inputs", tmp_path / "in.npz", *output, status=1)
    assert cause in result.stderr
    assert not (tmp_path / "out.npz").exists()


def test_a_token_outside_the_table_gets_one_error(tmp_path):
    glowbridge("compile", saved(small_models.embedding(), tmp_path / "m.onnx"), "-o", tmp_path)
    np.savez(tmp_path / "in.npz", tokens=np.int64([[1, 50, 2]]))
    arguments = ("--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert "holds 50" in glowbridge("run", tmp_path, *arguments, status=1).stderr


def test_verify_needs_only_the_folder(built):
    result = glowbridge("verify", built / "out", "--inputs", built / "in.npz", "--json")
    report = json.loads(result.stdout)
    assert report["status"] == "passed"
    assert [check["name"] for check in report["checks"]] == ["the given inputs", "runs"]


def test_a_sample_may_lack_its_batch_axis(built, tmp_path):
    [sample] = np.load(built / "in.npz").values()
    (folder := tmp_path / "samples").mkdir()
    np.save(folder / "0.npy", sample)
    np.save(folder / "1.npy", sample[0])
    glowbridge("run", built / "out", "--inputs", folder, "-o", tmp_path / "out.npz")
    [(with_axis, without)] = np.load(tmp_path / "out.npz").values()
    np.testing.assert_array_equal(without, with_axis)
    glowbridge("verify", built / "out", "--inputs", folder)


def test_verify_fails_against_another_model(built, tmp_path):
    other = small_models.dense(LONG_NAME, "file")
    other.graph.node[-1].op_type = "Sigmoid"
    model = saved(other, tmp_path / "other.onnx")
    assert (
        "the bundle gives" in glowbridge("verify", built / "out", "--model", model, status=1).stdout
    )
    model = saved(small_models.dense(LONG_NAME, "y"), tmp_path / "renamed.onnx")
    assert "absent" in glowbridge("verify", built / "out", "--model", model, status=1).stdout


def test_verify_notices_a_changed_file(built, tmp_path):
    for path in (built / "out").iterdir():
        extra = b" " if path.suffix == ".hpp" else b""
        (tmp_path / path.name).write_bytes(path.read_bytes() + extra)
    assert "has changed" in glowbridge("verify", tmp_path, status=1).stderr


@pytest.mark.parametrize(("flags", "layers"), [((), 0), (("--no-unroll",), 1)])
def test_normalize_writes_plain_onnx(tmp_path, flags, layers):
    model = saved(small_models.recurrent(), tmp_path / "m.onnx")
    glowbridge("normalize", model, "-o", tmp_path / "new" / "n.onnx", *flags)
    normalized = onnx.load(tmp_path / "new" / "n.onnx")
    onnx.checker.check_model(normalized, full_check=True)
    assert [node.op_type for node in normalized.graph.node].count("LSTM") == layers
    assert [value.name for value in normalized.graph.input] == ["x", "lstm_h", "lstm_c"]


def test_bench_times_both_and_divides(built):
    report = json.loads(glowbridge("bench", built / "out", "--json").stdout)
    peer = report["peers"][0]
    assert peer["name"].startswith("ONNX Runtime")
    assert peer["speedup"] == pytest.approx(peer["seconds"] / report["seconds"])


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("compile missing.onnx -o new", 1, "missing.onnx"),
        ("compile in.npz -o new", 1, "in.npz is a zip archive"),
        ("compile dense.onnx -o in.npz/new", 1, "not a folder"),
        ("compile dense.onnx -o new --shape x=1y4", 2, "--shape"),
        ("compile dense.onnx -o new --shape x=1x4", 2, "names 'x'"),
        ("compile dense.onnx -o new --target z80", 2, "z80"),
        ("compile dense.onnx -o new --optimize fast", 2, "speed or size"),
        ("compile dense.onnx -o new --name 2net", 2, "try --name"),
        ("compile dense.onnx -o new --pybind --no-verify", 2, "--pybind"),
        ("compile dense.onnx", 2, "Missing option"),
        ("normalize dense.onnx -o out", 2, "is a folder"),
        ("normalize dense.onnx -o dense.onnx", 2, "would overwrite"),
        ("run out --inputs dense.onnx -o new", 1, "not a .npz"),
        ("run out --inputs missing.npz -o new", 1, "missing.npz"),
        ("verify new", 1, "can't open a bundle"),
        ("bench .", 1, "holds no bundle"),
    ],
)
def test_a_mistake_gets_one_error_and_changes_nothing(built, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(built)
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert cause in glowbridge(*arguments.split(), status=status).stderr
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


def test_version():
    assert glowbridge("--version").stdout.startswith("glowbridge 0.")
