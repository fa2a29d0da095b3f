"""Installed outside the checkout, with only its declared dependencies, the package does its job."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.bundles import shell, token_model, token_stream

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_main_job(tmp_path, source):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(name, *arguments):
        return shell(tmp_path / "venv" / "bin" / name, *arguments, cwd=tmp_path, env=environment)

    shell(sys.executable, "-m", "venv", tmp_path / "venv")
    if source == "wheel":
        run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
        requirement = next(tmp_path.glob("glowbridge-*.whl"))
    else:
        requirement = f"git+{CHECKOUT.as_uri()}"
    run("pip", "install", "--no-compile", requirement)
    assert "torch" not in run("pip", "freeze", "--exclude", "glowbridge")

    onnx.save(token_model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", token=np.array([[3]]))
    run("glowbridge", "compile", "model.onnx", "-o", "out")
    run("glowbridge", "verify", "out", "--pybind")
    run("glowbridge", "run", "out", "--inputs", "in.npz", "-o", "results.npz")
    result = np.load(tmp_path / "results.npz")["y"].ravel()
    np.testing.assert_allclose(result, token_stream([3])[0], atol=1e-5)
