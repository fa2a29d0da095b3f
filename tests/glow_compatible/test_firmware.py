"""One C program, written against Glow's header alone, with our bundles and with Glow's."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from support.graphs import noise, parse, run
from typer.testing import CliRunner

import glowbridge
from glowbridge.cli.commands import app

FIRMWARE = r"""
#include <stdio.h>
#include <string.h>
/* Glow's dynamic header needs these in C. */
typedef struct SymbolTableEntry SymbolTableEntry;
typedef struct BundleConfig BundleConfig;
#include "net.h"

#ifdef DYNAMIC
static _Alignas(64) uint8_t weights[1 << 16], io[1 << 16], work[1 << 16];
static float *find(const char *name) {
  for (uint64_t i = 0; i < net_config.numSymbols; ++i)
    if (!strcmp(net_config.symbolTable[i].name, name) && net_config.symbolTable[i].kind == 1)
      return (float *)(io + net_config.symbolTable[i].offset);
  return NULL;
}
#define TENSOR(name) find(#name)
#else
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t weights[NET_CONSTANT_MEM_SIZE] = {
#include "net.weights.txt"
};
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t io[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t work[NET_ACTIVATIONS_MEM_SIZE];
#define TENSOR(name) ((float *)GLOW_GET_ADDR(io, NET_##name))
#endif

int main(void) {
#ifdef DYNAMIC
  size_t size = net_config.constantWeightVarsMemSize;
  if (fread(weights, 1, size, fopen("net.weights.bin", "rb")) != size) return 2;
#endif
#ifdef STATES
  memset(TENSOR(LSTM_y_Y_h), 0, 5 * sizeof(float));
  memset(TENSOR(LSTM_y_Y_c), 0, 5 * sizeof(float));
#endif
  while (fread(TENSOR(x), sizeof(float), 4, stdin) == 4) {
    if (ENTRY(weights, io, work) != GLOW_SUCCESS) return 1;
    fwrite(TENSOR(scores), sizeof(float), 5, stdout);
  }
  return 0;
}
"""

MODEL = parse(
    """g (float[steps,1,4] x) => (float[length,1,1,5] scores) {
      y, h, c = LSTM<hidden_size = 5>(x, W, R)
      scores = Sigmoid(y)
    }""",
    opset=9,
    W=noise(1, 20, 4),
    R=noise(1, 20, 5),
)
MODEL.ir_version = 7
del MODEL.opset_import[1:]


def model_compiler(*words):
    return CliRunner().invoke(app, ["model-compiler", *map(str, words)])


def ours(words):
    result = model_compiler(*words)
    assert result.exit_code == 0, result.output
    assert "not Glow" in result.output
    assert "verification passed" in result.output


def glows(words):
    if not (program := os.environ.get("GLOW_MODEL_COMPILER")):
        pytest.skip("GLOW_MODEL_COMPILER is not set")
    subprocess.run([program, *words], check=True, capture_output=True)


@pytest.mark.parametrize("compiler", [ours, pytest.param(glows, marks=pytest.mark.glow)])
@pytest.mark.parametrize(
    ("api", "entry", "states"),
    [
        ("static", "net", False),
        ("static", "net", True),
        ("dynamic", "infer", False),
        ("dynamic", "infer", True),
    ],
)
def test_the_same_program_gives_the_same_answers(tmp_path, compiler, api, entry, states):
    onnx.save(MODEL, tmp_path / "lstm.onnx")
    words = ["-backend=CPU", f"-model={tmp_path}/lstm.onnx", f"-emit-bundle={tmp_path}"]
    words += ["-network-name=net", f"-main-entry-name={entry}", f"-bundle-api={api}"]
    words += [
        "-relocation-model=pic",
        "-onnx-define-symbol=steps,1",
        "-onnx-define-symbol=length,1",
    ]
    compiler(words + ["-onnx-export-rnn-states"] * states)

    (tmp_path / "main.c").write_text(FIRMWARE)
    macros = [f"-DENTRY={entry}", f"-D{api.upper()}", *["-DSTATES"] * states]
    build = ["gcc", "-std=c11", "-Wall", "-Werror", *macros, "main.c", "net.o", "-lm"]
    subprocess.run(build, cwd=tmp_path, check=True)
    x = noise(6, 1, 4)
    done = subprocess.run(
        "./a.out", cwd=tmp_path, input=x.tobytes(), capture_output=True, check=True
    )

    runs = [x] if states else np.split(x, len(x))
    expected = np.concatenate([run(MODEL, {"x": part})["scores"] for part in runs])
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected.ravel(), atol=1e-5)


def test_it_writes_a_whole_bundle_under_the_models_name(tmp_path):
    onnx.save(MODEL, tmp_path / "lstm_new.onnx")
    ours(
        [
            "-m",
            tmp_path / "lstm_new.onnx",
            f"-emit-bundle={tmp_path}/out",
            "-model-input=x,float,[2,1,4]",
        ]
    )
    manifest = glowbridge.load(tmp_path / "out").manifest
    assert (manifest.name, manifest.states, manifest.inputs[0].shape) == ("lstm_new", (), (2, 1, 4))


def test_an_open_dimension_shows_glows_flag(tmp_path):
    onnx.save(MODEL, tmp_path / "lstm.onnx")
    result = model_compiler("-m", tmp_path / "lstm.onnx", "-emit-bundle", tmp_path / "out")
    assert result.exit_code == 1
    assert "-onnx-define-symbol" in result.output


def test_state_that_cannot_be_exported_is_refused(tmp_path):
    text = 'g (float[2,1,4] x) => (y) { y = GRU<hidden_size = 5, direction = "reverse">(x, W, R) }'
    text = text.replace("(y)", "(float[2,1,1,5] y)")
    onnx.save(parse(text, W=noise(1, 15, 4), R=noise(1, 15, 5)), tmp_path / "gru.onnx")
    result = model_compiler(
        "-m", tmp_path / "gru.onnx", "-emit-bundle", tmp_path, "-onnx-export-rnn-states"
    )
    assert result.exit_code == 1
    assert "layer 'y' (GRU): -onnx-export-rnn-states" in result.output
