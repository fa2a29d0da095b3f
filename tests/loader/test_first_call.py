"""A program that never calls `reset` gets the right result or an error code."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from support.bundles import WARNINGS, WIDTH, printed_rows, program, shell, token_model
from support.programs import FILES, place
from support.small_models import model_of, node

import glowbridge
from glowbridge.bundle.compiled import Status

CPP = r"""
#include <stdio.h>
#include <string.h>
#include <new>
#include "net.hpp"
using net_bundle::Model;
using net_bundle::Storage;

static void show(const char *name, int status, const Model &model) {
  printf("%s %d", name, status);
  for (size_t i = 0; i < 4; ++i) printf(" %.9g", static_cast<double>(model.y()[i]));
  printf("\n");
}
static Model fed(Storage &storage, int token) {
  Model model(storage);
  for (auto &slot : model.token()) slot = token;
  return model;
}
static Storage zeroed[6];
alignas(64) static uint8_t memory[sizeof(Storage)];
static Storage &garbage() { return *static_cast<Storage *>(memset(memory, 0x5a, sizeof memory)); }

int main() {
  Model model = fed(zeroed[0], 3);
  show("run", model.run(), model);
  model = fed(zeroed[1], 3);
  show("step", model.step(), model);

  fed(zeroed[2], 3).step(1);
  model = fed(zeroed[2], 7);
  show("second_view", model.step(1), model);

  model = fed(zeroed[3], 3);
  for (float &value : model.lstm_h()) value = 0;
  show("own_zeros", model.run(), model);
  model = fed(zeroed[4], 3);
  for (float &value : model.lstm_c()) value = 0.5f;
  show("own_cell", model.step(), model);

  model = fed(*new (&garbage()) Storage, 3);
  show("constructed", model.step(), model);
  model = fed(*new (memory) Storage, 3);
  show("constructed_again", model.step(), model);

  model = fed(garbage(), 3);
  show("garbage_run", model.run(), model);
  show("garbage_step", model.step(), model);
  show("garbage_short_step", model.step(1), model);
  for (float &value : model.lstm_c()) value = 0.5f;
  show("garbage_own_cell", model.step(), model);
}
"""

C = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
GLOW_MEM_ALIGN(64) static uint8_t weights[NET_CONSTANT_MEM_SIZE] = {
#include "net.weights.txt"
};
GLOW_MEM_ALIGN(64) static uint8_t tensors[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(64) static uint8_t activations[NET_ACTIVATIONS_MEM_SIZE];

static void call(const char *name, int fill, float cell) {
  memset(tensors, fill, sizeof tensors);
  for (int i = 0; i < 2; ++i) ((int64_t *)(tensors + NET_token))[i] = 3;
  for (int i = 0; i < 4 && cell != 0; ++i) ((float *)(tensors + NET_lstm_c))[i] = cell;
  printf("%s %d", name, ENTRY(weights, tensors, activations));
  for (int i = 0; i < 4; ++i) printf(" %.9g", (double)((float *)(tensors + NET_y))[i]);
  printf("\n");
}
int main(void) {
  call("run", 0, 0);
  call("own_cell", 0, 0.5f);
  call("garbage_run", 0xff, 0);
  return 0;
}
"""


def lstm(length, h=None, c=0.0):
    """`token_model`, starting from these values. Its h is learned unless one is given."""
    model = token_model(length=length)
    if h is not None:
        model.graph.initializer[-1].CopyFrom(constant(h, "h"))
    model.graph.initializer.append(constant(c, "c"))
    model.graph.node[-1].input.append("c")
    return model


def constant(value, name):
    return numpy_helper.from_array(np.full((1, 1, WIDTH), value, np.float32), name)


def last_output(tokens, **start):
    session = onnxruntime.InferenceSession(lstm(len(tokens), **start).SerializeToString())
    return session.run(None, {"token": np.array(tokens).reshape(-1, 1)})[0].reshape(-1, WIDTH)[-1]


@pytest.fixture(scope="module", params=[None, 0.0], ids=["learned", "zero"])
def bundle(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    glowbridge.compile(lstm(2, h=request.param), output=folder, name="net", verify=False)
    return folder, request.param


def check(printed, h):
    expected = {
        "second_view": last_output([3, 7], h=h),
        "own_zeros": last_output([3], h=0.0),
        "own_cell": last_output([3], h=h, c=0.5),
        "garbage_own_cell": last_output([3], h=h, c=0.5),
    }
    assert printed
    for line in printed:
        name, status, values = line.split(" ", 2)
        if name.startswith("garbage") and name not in expected:
            assert int(status) == Status.NOT_RESET, name
        else:
            assert int(status) == Status.SUCCESS, name
            wanted = expected.get(name, last_output([3], h=h))
            np.testing.assert_allclose(printed_rows(values)[0], wanted, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("compiler", ["g++ -O2", "clang++ -O0"])
def test_cpp(bundle, tmp_path, compiler):
    (folder, h), (compiler, level) = bundle, compiler.split()
    place(folder, tmp_path, main_cpp=CPP)
    flags = ["-std=c++11", level, *WARNINGS, "-I", "out"]
    shell(program(compiler), *flags, "main.cpp", *FILES, cwd=tmp_path)
    check(shell(tmp_path / "a.out").splitlines(), h)
    shell(program(compiler), *flags, "-c", "main.cpp", cwd=tmp_path)
    assert "_GLOBAL__sub_I" not in shell(program("nm"), "main.o", cwd=tmp_path)


@pytest.mark.parametrize("entry", ["net", "net_step"])
def test_c(bundle, tmp_path, entry):
    folder, h = bundle
    place(folder, tmp_path, main_c=C)
    files = ["out/net.o"] if entry == "net" else ["out/net.cpp", "out/net.o"]
    shell(program("gcc"), f"-DENTRY={entry}", "-I", "out", "main.c", *files, "-lm", cwd=tmp_path)
    printed = shell(tmp_path / "a.out").splitlines()
    # An object whose state starts at zero has no check, like Glow's.
    check(printed[:2] if entry == "net" and h == 0 else printed, h)


def test_the_marker_lies_in_padding_or_else_after_the_tensors(bundle, tmp_path):
    manifest = glowbridge.load(bundle[0]).manifest
    assert manifest.memory.mutable == 64 * len((*manifest.inputs, *manifest.outputs))

    nodes = [node("Add", ["x", "total"], ["total_out"])]
    model = model_of(nodes, {"x": [16], "total": [16]}, {"total_out": [16]}, {})
    full = glowbridge.compile(model, output=tmp_path, state={"total": "total_out"})
    assert full.manifest.memory.mutable == 4 * 64
    x = np.arange(16, dtype=np.float32)
    np.testing.assert_array_equal([full.step(x=x)["total_out"] for _ in range(2)], [x, 2 * x])
