"""Builds C, C++ and Python programs with the CMake files that a bundle brings."""

import sys

import numpy as np
import pytest
from support.bundles import WARNINGS, printed_rows, program, shell, token_model, token_stream

import glowbridge

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES {language})
add_subdirectory("my [2] bundles, é" bundles)
add_executable(app {source})
target_link_libraries(app PRIVATE net other)
"""

CPP_PROGRAM = r"""
#include <cstdio>
#include <initializer_list>
#include "net.hpp"
#include "other.hpp"

static net_bundle::Storage storage;
constinit net_bundle::Model linked(storage);
alignas(64) static uint8_t loaded[OTHER_CONSTANT_MEM_SIZE];

template <class Model>
static void stream(Model model) {
  static_assert(decltype(model.y())::rank() == 4 && decltype(model.y())::dim(3) == 4);
  model.reset();
  for (int token : {3, 7}) {
    model.token()(0, 0) = token;
    model.run();
    model.step();
    for (float value : model.y()) std::printf("%.9g ", value);
  }
}

int main(int, char **arguments) {
  using Other = other_bundle::Model;
  const size_t size = std::fread(loaded, 1, sizeof loaded, std::fopen(arguments[1], "rb"));
  if (!Other::supported() || !Other::check_weights(loaded, size)) return 1;
  if (Other::check_weights(loaded, size - 1)) return 2;
  if (Other::check_weights(net_linked_weights, sizeof net_linked_weights)) return 3;
  const char *const unheard_of[] = {"sse3x", nullptr};
  if (glowbridge::cpu_has(unheard_of)) return 4;
  other_bundle::Storage own;
  stream(linked);
  stream(Other(own, loaded));
  loaded[size / 2] ^= 1;
  return Other::check_weights(loaded, size) ? 5 : 0;
}
"""

C_PROGRAM = """
#include "net.h"
GLOW_MEM_ALIGN(64) static uint8_t tensors[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(64) static uint8_t scratch[NET_ACTIVATIONS_MEM_SIZE];
int main(void) {
  net_reset(net_linked_weights, tensors);
  return net_step((uint8_t *)net_linked_weights, tensors, scratch);
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project") / "my [2] bundles, é"
    for seed, name in enumerate(["net", "other"]):
        glowbridge.compile(token_model(seed), output=folder, name=name, verify=False)
    return folder


def build(source, place, *options):
    printed = shell(program("cmake"), "-S", source, "-B", place, *options)
    shell(program("cmake"), "--build", place)
    return printed


def build_app(folder, place, language, file, text, *options):
    (folder.parent / "CMakeLists.txt").write_text(PROJECT.format(language=language, source=file))
    (folder.parent / file).write_text(text)
    build(folder.parent, place, *options)
    return place / "app"


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_two_bundles_link_into_one_cpp_program(folder, tmp_path, compiler):
    flags = " ".join([*WARNINGS, "-std=c++20", "-O2", "-fno-exceptions", "-fno-rtti"])
    options = [f"-DCMAKE_CXX_COMPILER={program(compiler)}", f"-DCMAKE_CXX_FLAGS={flags}"]
    app = build_app(folder, tmp_path, "CXX", "main.cpp", CPP_PROGRAM, *options)

    expected = np.concatenate([token_stream([3, 7], seed) for seed in (0, 1)])
    rows = printed_rows(shell(app, folder / "other.weights.bin"))
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    assert " R net_linked_weights" in shell(program("nm"), app)
    (stack,) = (line for line in shell("readelf", "-lW", app).splitlines() if "GNU_STACK" in line)
    assert " RW " in stack


def test_a_c_project_links_the_library(folder, tmp_path):
    shell(build_app(folder, tmp_path, "C", "main.c", C_PROGRAM))


def test_without_python_the_library_builds_and_the_module_is_skipped(folder, tmp_path):
    assert "Skipping net_module" in build(folder, tmp_path, "-DPython_EXECUTABLE=/no/python")
    assert (tmp_path / "libnet.a").exists()


@pytest.mark.slow
def test_the_module_builds_under_clang_and_checks_its_inputs(tmp_path):
    glowbridge.compile(token_model(), output=tmp_path / "out", name="net", verify=False)
    options = [
        f"-DCMAKE_CXX_COMPILER={program('clang++')}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    build(tmp_path / "out", tmp_path, *options, f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}")
    script = """if True:
        import net_module, numpy as np, pytest
        model, token = net_module.Model(), np.array([[3]])
        for error, message, inputs in [
            (TypeError, "'token' is missing", {}),
            (TypeError, "unknown input 'x'", {"token": token, "x": token}),
            (TypeError, "'token' must be a NumPy array", {"token": [[3]]}),
            (TypeError, "'token' is int32, not int64", {"token": token.astype("int32")}),
            (ValueError, r"'token' has shape \\(1,\\), not \\(1, 1\\)", {"token": token[0]}),
            (IndexError, "out of range", {"token": token + 99}),
        ]:
            pytest.raises(error, model.step, **inputs).match(message)
        print(*model.step(token=token)["y"].flat, *model.step({"token": token + 4})["y"].flat)
    """
    rows = printed_rows(shell(sys.executable, "-c", script, cwd=tmp_path))
    np.testing.assert_allclose(rows, token_stream([3, 7]), atol=1e-5)
