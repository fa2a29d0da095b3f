"""Steps that are shorter than the compiled length."""

import re

import numpy as np
import pytest
from support.backend import HOST, Net
from support.bundles import WARNINGS, printed_rows, program, shell, token_model, token_stream
from support.graphs import run

import glowbridge
from glowbridge import runtime
from glowbridge.backends import builtin
from glowbridge.core.errors import InputError, VerificationError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

MOST = 30  # more than one chunk of projected input

C_PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"

GLOW_MEM_ALIGN(64) static uint8_t tensors[NET_MUTABLE_MEM_SIZE], work[NET_ACTIVATIONS_MEM_SIZE];

int main(void) {
  uint8_t *weights = (uint8_t *)net_linked_weights;
  const int64_t tokens[] = {3, 7, 1};
  memset(tensors, 0x7f, sizeof tensors);  // no token is in the table
  net_reset(weights, tensors);
  for (int n = 1; n <= 2; ++n) {
    memcpy(tensors + NET_token, tokens + n - 1, (size_t)n * sizeof *tokens);
    if (net_step_n(weights, tensors, work, 0) != GLOWBRIDGE_BAD_LENGTH) return 1;
    if (net_step_n(weights, tensors, work, NET_MAX_STEPS + 1) != GLOWBRIDGE_BAD_LENGTH) return 2;
    if (net_step_n(weights, tensors, work, n) != GLOW_SUCCESS) return 3;
    for (int i = 0; i < 4 * n; ++i) printf("%.9g ", (double)((float *)(tensors + NET_y))[i]);
  }
  return 0;
}
"""


def effect(length):
    """Batch first, two layers, a path around them, and an output of the last position alone."""
    net = Net()
    x = net.feed(np.zeros((2, length, 5), np.float32))
    y = net.node("Transpose", x, perm=[1, 0, 2])
    for kind, rows in (("GRU", 15), ("LSTM", 20)):
        y = net.node(kind, y, net.noise(1, rows, 5), net.noise(1, rows, 5), hidden_size=5)
        y = net.node("Squeeze", y, [1])
    mixed = net.node("Add", net.node("Transpose", y, perm=[1, 0, 2]), x)
    net.node("Tanh", mixed)
    net.node("Gather", mixed, -1, axis=1)
    return net.model()


def check_blocks(bundle, lengths):
    signal = np.random.default_rng(0).normal(size=(2, sum(lengths), 5)).astype(np.float32)
    for end, length in zip(np.cumsum(lengths).tolist(), lengths, strict=True):
        actual = bundle.step(x0=signal[:, end - length : end])
        for name, wanted in run(effect(end), {"x0": signal[:, :end]}).items():
            wanted = wanted[:, -length:] if wanted.ndim == 3 else wanted
            np.testing.assert_allclose(actual[name], wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"optimize": "size"},
        pytest.param({"target": "cortex-m4"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_blocks_of_any_length_equal_one_long_run(flags):
    check_blocks(glowbridge.compile(effect(MOST), **flags), [1, 7, MOST, 25, 2, MOST - 1, 24])


@pytest.mark.slow
def test_the_pybind11_module_takes_short_steps(tmp_path):
    glowbridge.compile(effect(MOST), output=tmp_path, verify=False)
    check_blocks(runtime.load(tmp_path, pybind=True), [1, 7, MOST, 25])


def test_c_and_python_refuse_other_lengths(tmp_path):
    bundle = glowbridge.compile(token_model(length=4), output=tmp_path, name="net", verify=False)
    for call, length in [(bundle.step, 0), (bundle.step, 5), (bundle.run, 2)]:
        with pytest.raises(InputError, match="shape"):
            call(token=np.zeros((length, 1), np.int64))
    (tmp_path / "main.c").write_text(C_PROGRAM)
    sources = ["main.c", "net.cpp", "net.weights.cpp", "net.o"]
    shell(program("gcc"), *WARNINGS, *sources, "-lm", "-o", "app", cwd=tmp_path)
    rows = printed_rows(shell(tmp_path / "app"))
    np.testing.assert_allclose(rows, token_stream([3, 7, 1]), atol=1e-5)


def test_a_model_that_mixes_positions_keeps_its_length():
    net = Net()
    y = net.node("GRU", net.input(6, 1, 3), net.noise(1, 9, 3), net.noise(1, 9, 3), hidden_size=3)
    net.node("Softmax", y, axis=0)
    assert glowbridge.compile(net.model(), verify=False).manifest.steps is None


def test_a_short_step_computes_no_later_position():
    compiled = builtin.compile_network(normalize(effect(MOST), ModelOptions()), HOST)
    source = compiled.extra_files["net.layers.inc"].decode()
    shapes = re.findall(r"// .* -> (\S+)", source)
    assert sum("step_length" in shape for shape in shapes) >= 3
    assert not any(str(MOST) in shape for shape in shapes)


def test_verification_notices_a_layer_that_ignores_the_length(monkeypatch):
    emit, given = builtin.emit, "/*length=*/step_length"
    monkeypatch.setattr(builtin, "emit", lambda *rest: emit(*rest).replace(given, "4"))
    with pytest.raises(VerificationError, match="short steps"):
        glowbridge.compile(token_model(length=4))
