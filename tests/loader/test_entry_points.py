"""Entry points that compute some of the outputs, called from C++ and compared with ONNX Runtime."""

import numpy as np
import pytest
from support.bundles import WARNINGS, program, shell
from support.graphs import noise, parse, run
from support.programs import FILES

import glowbridge
from glowbridge.backends.builtin.ir import entry_points
from glowbridge.graph.entry_points import mark_entry_points
from glowbridge.graph.network import State
from glowbridge.graph.state_marks import mark_states

GRAPH = """
g (int64[3] source, int64[1] token, float[1, 8] h)
    => (float[3, 8] keys, float[1, 3] y, float[1, 8] next) {
    rows = Gather(table, source)
    mixed = MatMul(rows, weights)
    keys = Tanh(mixed)
    row = Gather(table, token)
    sum = Add(row, h)
    next = MatMul(sum, weights)
    y = Gemm<transB = 1>(next, keys)
}
"""

# The decoder runs after the source is overwritten with ids that the encoder would refuse.
MAIN = r"""
#include <stdio.h>
#include "net.hpp"
static net_bundle::Storage storage;
int main() {
  net_bundle::Model model(storage);
  model.token()[0] = 99;
  for (size_t i = 0; i < 3; ++i) model.source()[i] = static_cast<int64_t>(i + 2);
  if (model.run_encoder() != GLOW_SUCCESS) return 1;
  if (model.step_decoder() != GLOWBRIDGE_INDEX_OUT_OF_RANGE) return 2;
  model.source()[0] = 99;
  for (uint8_t &byte : storage.activations) byte = 0xFF;
  for (int token = 0; token < 2; ++token) {
    model.token()[0] = token;
    if (model.run_decoder() != GLOW_SUCCESS || model.step_decoder() != GLOW_SUCCESS) return 3;
    for (size_t i = 0; i < 3; ++i) printf("%.9g ", static_cast<double>(model.y()[i]));
  }
  return model.run_encoder() != GLOWBRIDGE_INDEX_OUT_OF_RANGE;
}
"""


def marked_model(decoder="decoder"):
    model = parse(GRAPH, table=noise(5, 8), weights=noise(8, 8))
    model.graph.output.sort(key=lambda y: y.name == "keys")  # A translator's come after its logits.
    mark_states(model, [State("h", "next", np.zeros((1, 8), np.float32))])
    mark_entry_points(model, {"encoder": ["keys"], decoder: ["y", "next"]})
    return model


@pytest.mark.parametrize("optimize", ["speed", pytest.param("size", marks=pytest.mark.slow)])
def test_each_entry_point_runs_and_checks_only_its_own_part(tmp_path, optimize):
    model = marked_model()
    glowbridge.compile(model, output=tmp_path / "out", name="net", optimize=optimize)
    (tmp_path / "main.cpp").write_text(MAIN)
    shell(program("g++"), *WARNINGS, "-Iout", "main.cpp", *FILES, "-o", "main", cwd=tmp_path)

    expected, h = [], np.zeros((1, 8), np.float32)
    for token in range(2):
        found = run(model, {"source": np.arange(2, 5), "token": np.array([token]), "h": h})
        expected, h = [*expected, *found["y"][0]], found["next"]
    printed = np.array(shell(tmp_path / "main").split(), np.float32)
    np.testing.assert_allclose(printed, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["n", "x(); int y"])
def test_a_name_that_cannot_end_a_function_is_refused(tmp_path, name):
    with pytest.raises(glowbridge.ModelError, match="lower-case letters alone"):
        glowbridge.compile(marked_model(name), output=tmp_path / "out")


def test_verification_finds_an_entry_point_that_skips_a_layer(tmp_path, monkeypatch):
    right = entry_points._Slicer.needed_for

    def without_the_sum(slicer, outputs):
        return {primitive for primitive in right(slicer, outputs) if "sum" not in primitive.layers}

    monkeypatch.setattr(entry_points._Slicer, "needed_for", without_the_sum)
    with pytest.raises(glowbridge.VerificationError, match="net_run_decoder gives another"):
        glowbridge.compile(marked_model(), output=tmp_path / "out", name="net")
