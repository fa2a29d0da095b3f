"""Ctrl-C, a lack of memory, and an unusable output or temporary folder each get one line."""

import errno
import os
import subprocess
import sys
import tempfile

import onnx
import pytest
from support import small_models
from typer.testing import CliRunner

from glowbridge.cli.commands import app
from glowbridge.core.errors import BundleError, ToolError
from glowbridge.core.scratch import scratch_folder
from glowbridge.frontend.errors import wrap_errors
from glowbridge.graph.onnx_runtime.session import guarded

COMMAND = [sys.executable, "-m", "glowbridge"]
PROGRAM = """
import signal, sys
from glowbridge.cli.process import exiting_cleanly
from glowbridge.core.scratch import scratch_folder
with exiting_cleanly(), scratch_folder():
    {}
"""


def run(command, **options):
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)
    return done.returncode, done.stderr.splitlines()


@pytest.mark.parametrize(
    ("statement", "status", "message"),
    [
        ("signal.raise_signal(signal.SIGINT)", 130, "interrupted"),
        ("import interrupted_module", 130, "interrupted"),
        ("bytearray(1 << 60)", 1, "out of memory"),
    ],
)
def test_a_stopped_process_leaves_one_line_and_no_folder(tmp_path, statement, status, message):
    # Like a native module, this one would turn the interruption into another error.
    (tmp_path / "interrupted_module.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\n"
        "except BaseException: raise ImportError('initialization failed')"
    )
    reset = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", reset + PROGRAM.format(statement)]
    found, [line] = run(command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert found == status and line.startswith(f"error: {message}")
    assert not [*tmp_path.glob("glowbridge-*")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--version >/dev/full", "No space left"), ("--version >&-", "is closed")],
)
def test_an_unusable_standard_output(arguments, cause):
    status, [line] = run(["sh", "-c", f'"$@" {arguments}', "sh", *COMMAND])
    assert status == 1 and "standard output" in line and cause in line


def test_a_pipe_that_nobody_reads():
    reader, writer = os.pipe()
    os.close(reader)
    found = run([*COMMAND, "--help"], stdout=writer)
    os.close(writer)
    assert found == (1, ["error: can't write to standard output: Broken pipe"])


def in_the_front_end(*_):
    with wrap_errors("the module fails on its example inputs"):
        bytearray(1 << 60)


def in_the_reference(*_):
    guarded(bytearray, 1 << 60)


@pytest.mark.parametrize("allocate", [in_the_front_end, in_the_reference])
def test_a_lack_of_memory_is_not_blamed_on_the_model(monkeypatch, tmp_path, allocate):
    monkeypatch.setattr("glowbridge.pipeline.model_loader.load_model", allocate)
    result = CliRunner().invoke(app, ["compile", "m.onnx", "-o", str(tmp_path), "--json"])
    assert result.exit_code == 1
    assert result.stderr.startswith("error: out of memory") and "out of memory" in result.stdout


def test_only_the_temporary_folder_is_blamed_for_its_own_lack_of_room():
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    blame = f"^the temporary folder {tempfile.gettempdir()} is full. Set TMPDIR"
    with pytest.raises(ToolError, match=blame), scratch_folder(), scratch_folder() as folder:
        raise BundleError(f"can't write into {folder}") from full
    with pytest.raises(BundleError, match="into out"), scratch_folder():
        raise BundleError("can't write into out") from full


@pytest.mark.slow
@pytest.mark.parametrize(("options", "fault"), [("noexec", "noexec"), ("size=64k", "is full")])
def test_a_real_temporary_folder_that_cannot_be_used(tmp_path, options, fault):
    onnx.save(small_models.dense("x", "y"), tmp_path / "m.onnx")
    (folder := tmp_path / "temporary").mkdir()
    mount = f'unshare -rm sh -c \'mount -t tmpfs -o {options} none "$TMPDIR" && "$@"\' sh "$@"'
    place = {"cwd": tmp_path, "env": {**os.environ, "TMPDIR": str(folder)}}
    if run(["sh", "-c", mount, "sh", "true"], **place)[0]:
        pytest.skip("this system gives no private mounts")
    status, [line] = run(["sh", "-c", mount, "sh", *COMMAND, "compile", "m.onnx", "-oout"], **place)
    assert status == 1 and f"folder {folder} " in line and fault in line and "TMPDIR" in line
