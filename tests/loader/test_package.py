"""Tests the installed CMake package, which provides `glowbridge_add_bundle`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.bundles import printed_rows, program, shell, token_model, token_stream

import glowbridge

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES CXX)
find_package(glowbridge CONFIG REQUIRED)
glowbridge_add_bundle(net "my model.onnx" --optimize size --no-verify)
add_subdirectory(other)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE net other)
"""

PROGRAM = r"""
#include <algorithm>
#include <cstdio>
#include "net.hpp"
#include "other.hpp"

alignas(64) static uint8_t shared[std::max(NET_ACTIVATIONS_MEM_SIZE, OTHER_ACTIVATIONS_MEM_SIZE)];
alignas(64) static uint8_t own[NET_MUTABLE_MEM_SIZE], others[OTHER_MUTABLE_MEM_SIZE];

template <class Model>
static void step(Model model, int token) {
  model.token()[0] = token;
  model.step();
  for (float value : model.y()) std::printf("%.9g ", value);
}

int main() {
  net_bundle::Model net(net_linked_weights, own, shared);
  other_bundle::Model other(other_linked_weights, others, shared);
  net.reset();
  other.reset();
  for (int token : {3, 7}) {
    step(net, token);
    step(other, token);
  }
}
"""


@pytest.mark.slow
def test_two_bundles_share_activations_and_follow_their_model(tmp_path):
    command, cmake = Path(sys.executable).with_name("glowbridge"), program("cmake")
    model, build = tmp_path / "my model.onnx", tmp_path / "build"
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "main.cpp").write_text(PROGRAM)
    glowbridge.compile(token_model(1), output=tmp_path / "other", name="other", verify=False)

    def check(seed):
        shell(cmake, "--build", build)
        rows = printed_rows(shell(build / "app"))
        np.testing.assert_allclose(rows[::2], token_stream([3, 7], seed), atol=1e-5)
        np.testing.assert_allclose(rows[1::2], token_stream([3, 7], 1), atol=1e-5)

    onnx.save(token_model(0), model)
    package = shell(command, "--cmake-dir").strip()
    settings = [f"-Dglowbridge_DIR={package}", f"-DGLOWBRIDGE_EXECUTABLE={command}"]
    assert "Compiling my model" in shell(cmake, "-S", tmp_path, "-B", build, *settings)
    check(0)
    assert "Compiling my model" not in shell(cmake, build)
    onnx.save(token_model(2), model)
    check(2)
