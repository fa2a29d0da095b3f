"""A stream's steps, flush and reset, in Python, C, C++ and the pybind11 module, and its reports."""

import json

import numpy as np
import pytest
from support.bundles import program, shell
from support.embedded import needs_emulator
from support.programs import FILES, place
from support.stream_models import original, signal, strided_model
from typer.testing import CliRunner

import glowbridge
from glowbridge import runtime
from glowbridge.cli.commands import app
from glowbridge.runtime.streams import run_signal

FLAGS = {"shape": "x=1x1x8", "stream": {"x": -1}, "name": "net"}
X = signal(40)
EXPECTED = original(strided_model(), X)
DELAYS = {"y": 6, "near": 1}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    return glowbridge.compile(strided_model(), output=folder, verify=False, **FLAGS)


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_follows_the_rules(model, bad_length, flushed):
    model.reset()
    blocks = []
    for block in np.split(X, [2, 10, 14, 22, 24, 32], axis=2):
        for length in (0, 3, 10):
            with pytest.raises(bad_length, match=f"has {length} positions"):
                model.step(x=signal(length))
        blocks.append(model.step(x=block))
        sizes = {name: array.shape[2] for name, array in blocks[-1].items()}
        assert sizes == {"y": block.shape[2] // 2, "near": block.shape[2]}
    blocks.append(model.flush())
    for name, delay in DELAYS.items():
        joined = np.concatenate([block[name] for block in blocks], axis=2)
        np.testing.assert_allclose(joined[..., delay:], EXPECTED[name], atol=1e-5)
    assert model.flush()["y"].shape == (1, 2, 0)
    with pytest.raises(flushed, match="call `reset`"):
        model.step(x=X[..., :2])
    model.reset()
    np.testing.assert_array_equal(model.step(x=X[..., :2])["near"], blocks[0]["near"])


def test_the_manifest_has_the_stream_and_only_the_models_tensors(bundle):
    manifest = json.loads((bundle.path / "net.json").read_text())
    assert manifest["stream"] == {
        "multiple": 2,
        "inputs": {"x": {"axis": 2}},
        "outputs": {name: {"axis": 2, "delay": delay} for name, delay in DELAYS.items()},
    }
    shapes = {x["name"]: x["shape"] for x in manifest["inputs"] + manifest["outputs"]}
    assert shapes == {"x": [1, 1, 8], "y": [1, 2, 4], "near": [1, 3, 8]}
    assert manifest["states"] == []
    assert 0 < manifest["memory"]["history"] < manifest["memory"]["mutable"]


def test_python_follows_the_rules(bundle):
    assert_follows_the_rules(bundle, glowbridge.InputError, glowbridge.InputError)
    with pytest.raises(glowbridge.BundleError, match="call `step`"):
        bundle.run(x=X[..., :8])


@pytest.mark.slow
def test_the_pybind11_module_follows_the_rules(bundle):
    model = runtime.load(bundle.path, pybind=True)._runner._model
    assert_follows_the_rules(model, ValueError, RuntimeError)
    with pytest.raises(RuntimeError, match="call `step`"):
        model.run(x=X[..., :8])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus", "wasm32"])
def test_an_emulated_target_follows_the_rules(target):
    needs_emulator(target)
    emulated = glowbridge.compile(strided_model(), target=target, **FLAGS)
    assert_follows_the_rules(emulated, glowbridge.InputError, glowbridge.InputError)


C = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
#define CALL(function) function((uint8_t *)net_linked_weights, tensors, activations)
#define STEP(n) net_step_n((uint8_t *)net_linked_weights, tensors, activations, n)
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t tensors[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t activations[NET_ACTIVATIONS_MEM_SIZE];
static const float x[] = {SIGNAL};
static int print(void) {
  const int count = GLOWBRIDGE_LENGTH(tensors, NET_y_length);
  for (int at = 0; at < count; ++at) printf("%.9g ", ((float *)(void *)(tensors + NET_y))[at]);
  return count;
}
int main(void) {
  int flushes = 0;
  memset(tensors, 0x5A, sizeof tensors);
  if (CALL(net_step) != GLOWBRIDGE_NOT_RESET) return 1;
  net_reset(net_linked_weights, tensors);
  for (int at = 0; at < 40; at += 10) {
    memcpy(tensors + NET_x, x + at, NET_MAX_BLOCK * sizeof *x);
    if (CALL(net) != GLOWBRIDGE_ONLY_STEPS || STEP(3) != GLOWBRIDGE_BAD_LENGTH) return 2;
    if (CALL(net_step) || print() != 4) return 3;
    memcpy(tensors + NET_x, x + at + 8, NET_MULTIPLE * sizeof *x);
    if (STEP(NET_MULTIPLE) || print() != 1) return 4;
  }
  while (CALL(net_flush) == GLOW_SUCCESS && print()) ++flushes;
  return flushes != NET_FLUSH_STEPS || NET_y_DELAY != 6 || STEP(2) != GLOWBRIDGE_NOT_RESET;
}
"""
CPP = r"""
#include <cstdio>
#include "net.hpp"
static net_bundle::Storage storage;
static const float x[] = {SIGNAL};
static int print(const net_bundle::Model &model) {
  for (int at = 0; at < model.y_length(); ++at) std::printf("%.9g ", model.y()(0, 0, at));
  return model.y_length();
}
int main() {
  net_bundle::Model model(storage);
  for (int at = 0; at < 40; at += 4) {
    for (int each = 0; each < 4; ++each) model.x()[each] = x[at + each];
    if (model.run() != GLOWBRIDGE_ONLY_STEPS || model.step(4) || print(model) != 2) return 1;
  }
  while (model.flush() == GLOW_SUCCESS && print(model)) continue;
  return model.step() != GLOWBRIDGE_NOT_RESET;
}
"""


@pytest.mark.parametrize(("compiler", "file"), [("gcc", "main_c"), ("g++", "main_cpp")])
def test_a_program_steps_and_flushes(bundle, tmp_path, compiler, file):
    numbers = ", ".join(f"{value:.9e}f" for value in X.flat)
    place(
        bundle.path, tmp_path, **{file: (C if file == "main_c" else CPP).replace("SIGNAL", numbers)}
    )
    flags = "-Wall", "-Wextra", "-Werror", "-Iout", file.replace("_", "."), *FILES, "-lm"
    shell(program(compiler), *flags, cwd=tmp_path)
    printed = np.array(shell(tmp_path / "a.out").split(), np.float32)
    np.testing.assert_allclose(printed[DELAYS["y"] :], EXPECTED["y"][0, 0], atol=1e-5)


def test_run_takes_a_whole_signal_and_inspect_shows_the_stream(bundle, tmp_path):
    np.save(tmp_path / "in.npy", X[0, 0])
    command("run", bundle.path, "--inputs", tmp_path / "in.npy", "-o", tmp_path / "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], EXPECTED["y"], atol=1e-5)
    report = command("inspect", bundle.path)
    assert "stream: blocks of 2 to 8 along axis 2 of 'x', multiple 2" in report
    assert "delay:  6 positions of 'y'" in report
    assert "glowbridge" not in report


@pytest.mark.slow
def test_verify_takes_a_signal_and_bench_times_a_step(bundle, tmp_path):
    np.save(tmp_path / "in.npy", X)
    report = json.loads(command("verify", bundle.path, "--inputs", tmp_path / "in.npy", "--json"))
    assert report["checks"][0]["name"] == "the given inputs"
    report = json.loads(command("bench", bundle.path, "--layers", "--json"))
    assert report["seconds"] > 0 and report["layers"]["calls"]
    assert "a step of 8 positions" in report["notes"][0]


@pytest.mark.slow
def test_tensors_may_have_the_names_of_a_streams_own_members():
    model = strided_model()
    for node, output, name in zip(
        (model.graph.node[-1], model.graph.node[0]),
        model.graph.output,
        ("flush", "MULTIPLE"),
        strict=True,
    ):
        node.output[0] = output.name = name
    model.graph.node[1].input[0] = "MULTIPLE"
    found = run_signal(glowbridge.compile(model, **FLAGS), {"x": X})
    np.testing.assert_allclose(found["flush"], EXPECTED["y"], atol=1e-5)
