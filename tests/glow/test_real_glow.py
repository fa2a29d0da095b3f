"""Bundles from the real model-compiler, against ONNX Runtime and the bundle's contract."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.glow_cases import CASES, feeds_for, graph
from support.graphs import assert_close, run

import glowbridge
from glowbridge.backends.glow import driver
from glowbridge.core.errors import InputError, ToolError, VerificationError

pytestmark = pytest.mark.glow

EMBEDDING = ("int64[2] tokens", "rows = Gather($w[5,8], tokens)\ny = Gemm(rows, $w[8,3], $w[3])")


def build(model, **options):
    return glowbridge.compile(model, backend="glow", **options)


@pytest.mark.parametrize("case", CASES)
def test_glow_computes_what_onnx_runtime_does(case):
    model = graph(*CASES[case])
    bundle = build(model, no_state=True, verify=False)
    for seed in range(3):
        feeds = feeds_for(model, seed)
        assert_close(bundle.run(feeds), run(model, feeds))


def test_large_arguments_and_zero_divisors():
    operators = (
        "Tanh",
        "Sigmoid",
        "Exp",
        "Softmax",
        "LogSoftmax",
        "Softplus",
        "Elu",
        "Gelu",
        "Erf",
    )
    lines = [f"{op}(x)" for op in (*operators, "Reciprocal", "Round", "ReduceLogSumExp")]
    lines += ["Div(ones, x)", "power = Exp(x)", "Div(ones, power)", "Sqrt(power)", "Log(power)"]
    model = graph("float[4,9] x, float[4,9] ones", "\n".join(lines))
    row = np.array([-1e30, -1e4, -200, -20, 0, 20, 200, 1e4, 1e30], np.float32)
    feeds = {"x": np.stack([row, -row, row / 3, row / 7]), "ones": np.ones((4, 9), np.float32)}
    assert_close(build(model, verify=False).run(feeds), run(model, feeds))


def test_log_softmax_keeps_a_small_loss_and_counts_ties():
    x = np.array([[0, -18, -19], [2, 2, -1]], np.float32)
    y = build(graph("float[2,3] x", "y = LogSoftmax(x)"), verify=False).run(x=x)["y"]
    exact = x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True)
    np.testing.assert_allclose(y, exact, rtol=1e-4)


def test_whole_quotients_are_exact():
    model = graph("float[256] a, float[256] b", "y = Div(a, b)\nyknown = Div(a, $f[41;])")
    b = np.arange(1, 257, dtype=np.float32)
    results = build(model, verify=False).run(a=41 * b, b=b)
    assert (results["y"] == 41).all() and (results["yknown"] == b).all()


def test_integer_division_never_traps():
    bundle = build(graph("int32[3] a, int32[3] b", "y = Div(a, b)"), verify=False)
    a, b = np.array([[7, -(2**31), -7], [1, -1, 2]], np.int32)
    assert bundle.run(a=a, b=b)["y"].tolist() == [7, -(2**31), -3]
    with pytest.raises(glowbridge.InputError, match="divides an integer by zero"):
        bundle.run(a=a, b=b - 1)


@pytest.mark.parametrize("tokens", [[5, -6], [2**31 - 1, -(2**31)], [2**32 + 1, -(2**63)]])
def test_a_token_outside_its_table_is_an_error(tokens):
    bundle = build(graph(*EMBEDDING), verify=False)
    for token in tokens:
        with pytest.raises(InputError, match=f"'tokens' holds {token}.*'rows' takes only -5 to 4"):
            bundle.run(tokens=np.array([0, token]))
    y = bundle.run(tokens=np.array([4, -1]))["y"]
    np.testing.assert_array_equal(y[0], y[1])


def test_awkward_inputs_and_outputs_keep_their_names(tmp_path):
    inputs = 'float[3] "a:0", float[3] "a/0", double[5] idle, float[0] empty, float gain, bool[2] p'
    lines = """y = Sum("a:0", "a/0", gain)
        ytwin = Identity(y)
        yinput = Identity("a/0")
        yconstant = Identity($i[4,5])
        yempty = Relu(empty)
        yscalar = Neg(gain)"""
    model = graph(inputs, lines)
    model.graph.output.append(model.graph.input[-1])
    bundle = build(model, output=tmp_path / "out", name="net", keep_onnx=True)
    feeds = feeds_for(model)
    assert_close(bundle.run(feeds), run(model, feeds))
    assert bundle.manifest.backend == "glow"
    assert [t.name for t in bundle.manifest.inputs] == [v.name for v in model.graph.input]
    assert "#define NET_gain " in (tmp_path / "out/net.h").read_text()
    onnx.checker.check_model(tmp_path / "out/net.glow.onnx", full_check=True)


def test_state_is_carried_and_the_same_input_gives_the_same_bytes(tmp_path):
    model = graph("float[1,1,4] x", "y = LSTM<hidden_size=5>(x, $w[1,20,4], $w[1,20,5])")
    for folder in "ab":
        bundle = build(model, output=tmp_path / folder)
    x = feeds_for(model)
    first, second = bundle.step(x)["y"], bundle.step(x)["y"]
    bundle.reset()
    assert (bundle.run(x)["y"] == first).all() and (first != second).any()
    for path in (tmp_path / "a").glob("*.*"):
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes(), path.name


def test_nothing_of_glows_heap_reaches_the_weights(tmp_path):
    lines = "\n".join(f"Softmax(x{rows})" for rows in (3, 40, 300))
    model = graph("float[3,4] x3, float[40,4] x40, float[300,4] x300", lines)
    build(model, output=tmp_path, name="net", verify=False)
    assert not any((tmp_path / "net.weights.bin").read_bytes())


PROGRAM = """
#include <string.h>
#include "one.h"
#include "two.h"
#define CHECK(name, NAME) { \\
  static GLOW_MEM_ALIGN(64) uint8_t weights[NAME##_CONSTANT_MEM_SIZE], \\
      io[2][NAME##_MUTABLE_MEM_SIZE], scratch[NAME##_ACTIVATIONS_MEM_SIZE]; \\
  const int64_t tokens[2] = {3, -2}; \\
  memcpy(weights, name##_weights, sizeof weights); \\
  for (int i = 0; i < 2; ++i) { \\
    memset(scratch, -i, sizeof scratch); \\
    memset(io[i], -i, sizeof io[i]); \\
    memcpy(io[i] + NAME##_tokens, tokens, sizeof tokens); \\
    if (name(weights, io[i], scratch)) return 1; \\
    if (memcmp(io[i] + NAME##_tokens, tokens, sizeof tokens)) return 2; \\
  } \\
  if (memcmp(io[0] + NAME##_y, io[1] + NAME##_y, 6 * sizeof(float))) return 3; \\
}
static const uint8_t one_weights[] = {
#include "one.weights.txt"
}, two_weights[] = {
#include "two.weights.txt"
};
int main(void) { CHECK(one, ONE) CHECK(two, TWO) return 0; }
"""


def test_two_bundles_link_into_one_program_that_assumes_nothing_of_its_memory(tmp_path):
    for name in ("one", "two"):
        build(graph(*EMBEDDING), output=tmp_path, name=name, verify=False)
    (tmp_path / "main.c").write_text(PROGRAM)
    command = ["cc", "-fPIE", "-pie", "-Wl,-z,text", "main.c", "one.o", "two.o", "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


def test_another_cpu_gets_its_own_object(tmp_path):
    build(graph(*EMBEDDING), output=tmp_path, name="net", target="aarch64", verify=False)
    assert int.from_bytes((tmp_path / "net.o").read_bytes()[18:20], "little") == 183  # EM_AARCH64


def tamper(monkeypatch, old, new):
    """Make Glow's input differ from what legalization wrote."""

    def legalize(network, original=driver.legalize):
        legal = original(network)
        next(node for node in legal.model.graph if node.op_type == old).op_type = new
        return legal

    monkeypatch.setattr(driver, "legalize", legalize)


@pytest.mark.parametrize(
    ("operator", "words"), [("Mod", "Failed to load operator Mod"), ("Sub", "Unsupported node")]
)
def test_an_abort_gives_glows_message_and_the_users_layer(monkeypatch, operator, words):
    tamper(monkeypatch, "Add", operator)
    with pytest.raises(ToolError, match=words) as raised:
        build(graph("int32[2] a, int32[2] b", "product = Mul(a, b)\ny = Add(product, b)"))
    assert str(raised.value).startswith("layer 'y' (Add): ")


def test_a_wrong_result_fails_verification(monkeypatch):
    tamper(monkeypatch, "Tanh", "Sigmoid")
    with pytest.raises(VerificationError):
        build(graph("float[4] x", "Tanh(x)"))


def test_an_argument_reaches_glow():
    with pytest.raises(ToolError, match="Unknown command line argument '-no-such-flag'"):
        build(graph("float[4] x", "Tanh(x)"), glow_arg="-no-such-flag")


def test_the_demo_model_verifies_through_its_own_module(tmp_path):
    model = Path(__file__).parents[2] / "models/char_lstm/char_lstm.onnx"
    command = [sys.executable, "-m", "glowbridge", "compile", model, "-o", tmp_path / "out"]
    printed = subprocess.check_output([*command, "--backend=glow", "--pybind", "--json"])
    assert json.loads(printed)["verification"]["status"] == "passed"


def test_bench_has_glow_as_a_peer(tmp_path):
    glowbridge.compile(graph(*EMBEDDING), output=tmp_path, verify=False)
    command = [sys.executable, "-m", "glowbridge", "bench", tmp_path, "--json"]
    *_, glow = json.loads(subprocess.check_output(command))["peers"]
    assert glow["name"] == "Glow" and glow["seconds"] > 0 and glow["memory"]["code"] > 0
