"""Tests the portable C++ that `--emit-source` writes in place of an object."""

import re

import numpy as np
import pytest
from support.backend import Net
from support.bundles import printed_rows, program, shell, token_model, token_stream
from support.programs import failure

import glowbridge
from glowbridge.core.errors import UsageError, VerificationError
from glowbridge.pipeline import verify_existing_bundle

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES CXX)
add_subdirectory(out)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE net)
"""

PROGRAM = r"""
#include <stdio.h>
#include "net.hpp"

static net_bundle::Storage storage;

int main() {
  net_bundle::Model model(storage);
  model.reset();
  for (int token = 3; token < 5; ++token) {
    model.token()[0] = token;
    if (!model.supported() || model.step(1)) return 1;
    for (int i = 0; i < 4; ++i) printf("%.9g ", model.y()[i]);
  }
}
"""
# GCC takes the paths of a compiler that lacks its extensions.
PLAIN = ["-std=c++17", "-U__GNUC__", "-pedantic-errors"]


def emit(model, folder, **flags):
    return glowbridge.compile(model, output=folder, name="net", emit_source=True, **flags)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    glowbridge.compile(token_model(), output=root / "out", name="net", verify=False)
    emit(token_model(length=3), root / "out")
    (root / "CMakeLists.txt").write_text(PROJECT)
    (root / "main.cpp").write_text(PROGRAM)
    return root


def test_source_replaces_the_object_and_verifies_again(project):
    assert not (project / "out" / "net.o").exists()
    assert verify_existing_bundle(project / "out").status == "passed"


def test_cmake_builds_it(project):
    shell(program("cmake"), "-S", project, "-B", project / "build", "-DCMAKE_CXX_FLAGS=-Ofast")
    shell(program("cmake"), "--build", project / "build")
    rows = printed_rows(shell(project / "build" / "app"))
    np.testing.assert_allclose(rows, token_stream([3, 4]), atol=1e-5)


def test_it_runs_without_gnu_extensions(project):
    sources = [project / "main.cpp", *(project / "out").glob("net.*cpp")]
    shell(program("g++"), *PLAIN, "-I", project / "out", *sources, "-o", project / "plain")
    rows = printed_rows(shell(project / "plain"))
    np.testing.assert_allclose(rows, token_stream([3, 4]), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-ffast-math"], "fast math changes"),
        (["-ffinite-math-only"], "fast math changes"),
        (["-U__BYTE_ORDER__", "-D__BYTE_ORDER__=__ORDER_BIG_ENDIAN__"], "little-endian"),
    ],
)
def test_settings_that_would_change_the_results_fail_the_build(project, flags, message):
    assert message in failure("g++", "-E", *flags, "out/net.layers.cpp", "-o", "e", cwd=project)


def test_no_extension_is_left_in_its_text(tmp_path):
    net = Net()
    for operator in ("Sin", "Floor", "Sqrt", "Softmax"):
        net.node(operator, net.input(2, 3))
    net.node("Exp", net.feed(np.ones(3)))
    emit(net.model(), tmp_path, verify=False)
    for source in tmp_path.glob("net.*cpp"):
        shell(program("g++"), *PLAIN, "-fsyntax-only", source)
    for header in ("stddef.h", "stdint.h", "math.h", "string.h", "limits"):
        (tmp_path / header).touch()  # so that only the bundle's own text is left
    sources = [*tmp_path.glob("net.*cpp"), tmp_path / "net.hpp"]
    text = shell(program("g++"), *PLAIN, "-E", "-P", "-nostdinc", "-I", tmp_path, *sources)
    assert "::sinf" in text
    assert not re.findall(r"\b__\w+|gnu::|#pragma", text)


def test_it_is_verified_as_the_given_compiler_builds_it(tmp_path):
    emit(token_model(), tmp_path / "right", cc=program("g++"))
    wrong = tmp_path / "wrong.h"
    wrong.write_text("#define __builtin_sinf __builtin_cosf\n")
    net = Net()
    net.node("Sin", net.input(3))
    with pytest.raises(VerificationError):
        emit(net.model(), tmp_path / "wrong", cc=f"{program('g++')} -include {wrong}")


def test_glow_has_no_source_to_emit(tmp_path):
    with pytest.raises(UsageError, match="--emit-source"):
        emit(token_model(), tmp_path, backend="glow")
