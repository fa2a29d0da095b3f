"""Tests the generated C interface."""

import re

import numpy as np
import pytest
from support.bundles import (
    WARNINGS,
    contents,
    negating_model,
    printed_rows,
    program,
    shell,
    token_model,
    token_stream,
)

import glowbridge
from glowbridge.bundle.loader import assembly

REGIONS = """
#include <stdio.h>
#include <string.h>
#include "net.h"
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t weights[NET_CONSTANT_MEM_SIZE] = {
#include "net.weights.txt"
};
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t tensors[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t scratch[NET_ACTIVATIONS_MEM_SIZE];
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    glowbridge.compile(token_model(), output=folder, name="net", verify=False)
    return folder


def run_c(folder, scratch, body, *objects):
    (scratch / "main.c").write_text(f"{REGIONS}int main(void) {{\n{body}\nreturn 0;\n}}\n")
    link = ["main.c", folder / "net.o", *objects, "-lm", "-Wl,--fatal-warnings", "-o", "main"]
    shell(program("gcc"), "-std=c99", *WARNINGS, "-I", folder, *link, cwd=scratch)
    return shell(scratch / "main")


@pytest.mark.parametrize("shape", [(), (3,)])
def test_firmware_for_glow_needs_only_the_object_even_with_no_weights(tmp_path, shape):
    model = negating_model([("in/put:0", "0")], shape)
    glowbridge.compile(model, output=tmp_path / "out", name="net", verify=False)
    body = """
    *(float *)GLOW_GET_ADDR(tensors, NET_in_put_0) = 1.5f;
    if (net(weights, tensors, scratch) != GLOW_SUCCESS) return 1;
    printf("%g", *(float *)GLOW_GET_ADDR(tensors, NET_A0));"""
    assert run_c(tmp_path / "out", tmp_path, body) == "-1.5"


def test_c_streams_without_the_cpp_library_or_the_linked_weights(folder, tmp_path):
    shell(program("gcc"), *WARNINGS, "-c", folder / "net.cpp", "-o", tmp_path / "loader.o")
    body = """
    const int64_t tokens[] = {3, 99, 7, 1};
    memset(tensors, 0xff, sizeof tensors);
    net_reset(weights, tensors);
    for (int t = 0; t < 4; ++t) {
      memcpy(tensors + NET_token, &tokens[t], sizeof *tokens);
      const int status = net_step(weights, tensors, scratch);
      if (status != (t == 1 ? GLOWBRIDGE_INDEX_OUT_OF_RANGE : GLOW_SUCCESS)) return 1;
      for (int i = 0; i < 4 && t != 1; ++i) printf("%.9g ", ((float *)(tensors + NET_y))[i]);
    }"""
    rows = printed_rows(run_c(folder, tmp_path, body, "loader.o"))
    np.testing.assert_allclose(rows, token_stream([3, 7, 1]), atol=1e-5)


@pytest.mark.parametrize("order", [("net.h", "legacy.h"), ("legacy.h", "net.h")])
def test_the_header_shares_glows_guard(folder, tmp_path, order):
    (tmp_path / "legacy.h").write_text(
        "#ifndef _GLOW_BUNDLE_COMMON_DEFS\n#define _GLOW_BUNDLE_COMMON_DEFS\n"
        "#define GLOW_SUCCESS (0)\n#define GLOW_MEM_ALIGN(n)\n#define GLOW_GET_ADDR(a, b)\n#endif\n"
    )
    source = "".join(f'#include "{header}"\n' for header in order)
    source += "int codes[] = {GLOW_SUCCESS, GLOWBRIDGE_INDEX_OUT_OF_RANGE, NET_token};\n"
    (tmp_path / "both.c").write_text(source)
    shell(program("gcc"), "-std=c99", *WARNINGS, "-I", folder, "-c", "both.c", cwd=tmp_path)


def test_the_header_lists_placeholders_as_glow_does(folder):
    header = (folder / "net.h").read_text()
    assert '//   Name: "y"\n//   Type: float<1 x 1 x 1 x 4>\n//   Size: 4 (elements)\n' in header


def test_both_weight_files_hold_the_same_bytes(folder):
    items = re.findall(r" 0X(..),", (folder / "net.weights.txt").read_text())
    assert bytes.fromhex("".join(items)) == (folder / "net.weights.bin").read_bytes()


def test_large_weights_become_text_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "_WEIGHTS_TEXT_LIMIT", 100)
    for asked in (True, False):
        glowbridge.compile(
            token_model(), output=tmp_path, name="net", verify=False, weights_text=asked
        )
        assert (tmp_path / "net.weights.txt").exists() == asked


def test_the_same_model_gives_the_same_bytes(folder, tmp_path):
    glowbridge.compile(token_model(), output=tmp_path, name="net", verify=False)
    assert contents(tmp_path) == contents(folder)
