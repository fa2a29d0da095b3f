"""Tests `glowbridge.compile` and `glowbridge.load`."""

import gc
import logging
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import small_models
from support.small_models import random_weights

import glowbridge
from glowbridge.pipeline import verify_existing_bundle


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_bundle_without_a_folder_lives_as_long_as_its_object():
    bundle = glowbridge.compile(small_models.dense())
    x = np.float32([[0.1, -0.2, 0.3, 0.4]])
    expected = np.tanh(x @ random_weights(w=(4, 3))["w"])
    np.testing.assert_allclose(bundle.run(x=x)["y"], expected, atol=1e-6)
    np.testing.assert_allclose(glowbridge.load(bundle.path).run(x=x)["y"], expected, atol=1e-6)
    folder = bundle.path
    del bundle
    gc.collect()
    assert not folder.exists()


def test_the_same_model_gives_the_same_bytes_from_anywhere(tmp_path):
    for place, verify in (("a", True), ("b", False)):
        path = tmp_path / place / "model.onnx"
        path.parent.mkdir()
        onnx.save(small_models.recurrent(), path)
        glowbridge.compile(path, output=tmp_path / place / "out", verify=verify)
    assert contents(tmp_path / "a" / "out") == contents(tmp_path / "b" / "out")


def test_notices_go_to_the_logger(caplog, capsys):
    with caplog.at_level(logging.INFO, "glowbridge"):
        glowbridge.compile(small_models.dense(batch="n"))
    assert "batch" in caplog.text
    assert "verification passed" in caplog.text
    assert capsys.readouterr().out == ""


def test_examples_give_open_shapes(tmp_path):
    examples = np.ones((5, 4), np.float32)
    bundle = glowbridge.compile(small_models.dense(batch="n"), examples, tmp_path)
    assert bundle.run(x=examples)["y"].shape == (5, 3)
    assert verify_existing_bundle(tmp_path).status == "passed"


def test_two_bundles_share_a_folder(tmp_path):
    glowbridge.compile(small_models.dense(), output=tmp_path, name="first")
    second = glowbridge.compile(small_models.embedding(), output=tmp_path, name="second")
    assert second.manifest.name == "second"
    assert verify_existing_bundle(tmp_path / "first.json").status == "passed"


def test_a_bundle_for_another_cpu_is_returned_but_does_not_run(caplog):
    other = "macos-arm64"
    bundle = glowbridge.compile(small_models.dense(), target=other)
    assert "unverified" in caplog.text
    with pytest.raises(glowbridge.BundleError, match=other):
        bundle.run(x=np.zeros((1, 4), np.float32))


def test_an_unusable_name_gets_a_suggestion():
    with pytest.raises(glowbridge.UsageError, match="try --name my_net"):
        glowbridge.compile(small_models.dense(), name="my-net")


def test_loading_imports_no_reference_runtime():
    code = "import sys, glowbridge.cli; glowbridge.load; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnxruntime", "torch"} & set(modules)
