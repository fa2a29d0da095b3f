"""Tensor names of any text become valid, distinct C and C++ identifiers."""

import random
import re

import numpy as np
import pytest
from support.bundles import AWKWARD_NAMES, WARNINGS, negating_model, program, shell

import glowbridge
from glowbridge.bundle.loader.mangling import accessor_names, macro_names


def test_glows_spelling_is_used_where_it_is_free():
    names = ["a/b:0", "0", "class", "é", "_x"]
    assert macro_names("net", names) == ["NET_a_b_0", "NET_A0", "NET_class", "NET___", "NET__x"]


def test_a_clean_name_keeps_its_spelling_whatever_comes_before_it():
    names = ["a.b", "a/b", "a_b", "a_b_1", "x", "x"]
    assert accessor_names("net", names) == ["a_b_2", "a_b_3", "a_b", "a_b_1", "x", "x_1"]


def test_macros_avoid_the_headers_own_names_and_the_c_librarys():
    assert macro_names("NET", ["MEM_ALIGN", "step"]) == ["NET_MEM_ALIGN_1", "NET_step_1"]
    assert macro_names("size", ["MAX"]) == ["SIZE_MAX_1"]


def test_any_names_give_distinct_identifiers():
    draw = random.Random(0)
    pieces = ["a", "_", ".", "1", "NET_", "é", "A"]
    for _ in range(50):
        names = ["".join(draw.choices(pieces, k=draw.randint(1, 3))) for _ in range(60)]
        spelt = macro_names("net", names) + accessor_names("net", names)
        assert len(set(spelt)) == 2 * len(names)
        assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in spelt)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    model = negating_model(AWKWARD_NAMES)
    return glowbridge.compile(model, output=tmp_path_factory.mktemp("out"), name="net")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_awkward_names_give_valid_c(bundle, compiler):
    flags = ["-x", "c", "-std=c99", *WARNINGS, "-fsyntax-only"]
    shell(program(compiler), *flags, bundle.path / "net.h")


@pytest.mark.parametrize(("compiler", "standard"), [("g++", "gnu++11"), ("clang++", "gnu++20")])
def test_awkward_names_reach_their_own_tensors_from_cpp(bundle, tmp_path, compiler, standard):
    manifest = bundle.manifest
    fill = (f"model.{t.accessor}()(1, 2) = {n + 1};" for n, t in enumerate(manifest.inputs))
    show = (f'printf("%g ", model.{t.accessor}()[5]);' for t in manifest.outputs)
    (tmp_path / "main.cpp").write_text(
        '#include <cerrno>\n#include <cmath>\n#include <cstdio>\n#include "net.hpp"\n'
        "static net_bundle::Storage storage;\n"
        "int main() { net_bundle::Model model(storage);\n"
        f"{''.join(fill)} model.run(); {''.join(show)} }}\n"
    )
    files = ["main.cpp", bundle.path / "net.weights.cpp", bundle.path / "net.o"]
    shell(program(compiler), f"-std={standard}", *WARNINGS, "-I", bundle.path, *files, cwd=tmp_path)
    printed = [int(word) for word in shell(tmp_path / "a.out").split()]
    assert printed == [-n - 1 for n in range(len(AWKWARD_NAMES))]


def test_an_input_that_is_also_an_output_gets_two_names(tmp_path):
    model = negating_model([("x", "y")])
    model.graph.output.append(model.graph.input[0])
    bundle = glowbridge.compile(model, output=tmp_path, name="net")
    assert [tensor.macro for tensor in bundle.manifest.outputs] == ["NET_y", "NET_x_1"]
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(bundle.run(x=x)["x"], x)
