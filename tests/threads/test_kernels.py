"""Divided kernels give the bits of undivided ones on any schedule, and have no data races."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import support.backend
from support.backend import Net, form
from support.bundles import WARNINGS, program, shell
from support.graphs import parse
from support.open_nets import OpenNet, Runner
from support.quantized_nets import QuantizedNet

from glowbridge.backends.builtin import compile_network
from glowbridge.bundle.folder import write_files
from glowbridge.bundle.loader import assemble

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_tasks")]

# It runs the model on the mutable region in each file, and writes the region back.
PROGRAM = r"""
#include <cstdio>
#include <cstring>
#include "net.hpp"
#include "schedules.hpp"

static net_bundle::Storage storage;
static uint8_t given[NET_MUTABLE_MEM_SIZE], alone[NET_MUTABLE_MEM_SIZE];

int main(int, char **paths) {
  glowbridge::ThreadPool two(2), many(NET_THREADS + 1);
  const glowbridge_workers *const lent[] = {nullptr, &kBackward, &kApart, two.workers(),
                                            many.workers()};
  for (++paths; *paths; ++paths) {
    std::FILE *file = std::fopen(*paths, "r+b");
    if (std::fread(given, 1, sizeof given, file) == 0) return 1;
    for (const glowbridge_workers *workers : lent) {
      std::memcpy(storage.mutable_region, given, sizeof given);
      std::memset(storage.activations, 0xFF, sizeof storage.activations);
      net_bundle::Model model(storage);
      model.set_workers(workers);
      if (model.run() != GLOW_SUCCESS) return 2;
      if (!workers) std::memcpy(alone, storage.mutable_region, sizeof alone);
      if (std::memcmp(alone, storage.mutable_region, sizeof alone) != 0) return 3;
    }
    std::rewind(file);
    std::fwrite(alone, 1, sizeof alone, file);
    std::fclose(file);
    std::printf("%d\n", divided_calls);
    divided_calls = 0;
  }
}
"""


def check(net, build, folder, threads=3, sanitize=False, calls=None):
    """Compare with a bundle without threads, on each (lengths, feeds) of `calls`.

    Return the kernels that were divided, and the number of divided calls in each run.
    """
    network, threaded = net.network(), replace(build, threads=threads, emit_source=sanitize)
    compiled = compile_network(network, threaded)
    write_files(
        assemble(network, compiled, threaded, source={}, extra_files=(), notices=()), folder
    )
    shutil.copy(Path(support.backend.__file__).with_name("schedules.hpp"), folder)
    (folder / "main.cpp").write_text(PROGRAM)
    plain, expected = Runner(network, build), {}
    assert len(compiled.constants) == len(plain.compiled.constants)
    for number, (lengths, feeds) in enumerate(calls or [({}, net.feeds)]):
        assert plain.run(lengths, feeds) == 0
        expected[f"io{number}"] = plain.io.copy()
        for output in network.model.graph.outputs:
            plain._tensor(output.name).reshape(-1).view(np.uint8)[:] = 0xFF
        (folder / f"io{number}").write_bytes(plain.io)

    code = ["-fsanitize=thread", "-w", "net.layers.cpp"] if sanitize else [*WARNINGS, "net.o"]
    files = "main.cpp", "net.cpp", "net.weights.cpp"
    shell(program("g++"), "-std=c++17", "-pthread", *code, *files, "-o", "app", cwd=folder)
    # ThreadSanitizer can't cope with every kernel's address randomization.
    fixed = [program("setarch"), "-R"] if sanitize else []
    counts = shell(*fixed, folder / "app", *expected, cwd=folder)
    for file, io in {} if sanitize else expected.items():  # Another compiler rounds differently.
        np.testing.assert_array_equal(np.fromfile(folder / file, np.uint8), io)
    return {call.kernel for call in compiled.plan.calls if call.tasks > 1}, [
        *map(int, counts.split())
    ]


def add_convolutions(net):
    x = net.node("Relu", net.input(1, 19, 21, 18))
    y = net.node("Conv", x, net.noise(19, 19, 3, 3), pads=[1] * 4)
    y = net.node("Conv", net.node("Add", x, y), net.noise(19, 1, 3, 3), group=19, strides=[2, 2])
    net.node("Conv", y, net.noise(53, 19, 1, 1))


def add_transformer(net, rows):
    x = net.node("LayerNormalization", net.input(2, rows, 16), net.noise(16))
    keys = net.node("Transpose", net.node("MatMul", x, net.noise(16, 16)), perm=[0, 2, 1])
    x = net.node("MatMul", net.node("Softmax", net.node("MatMul", x, keys)), x)
    net.node("MatMul", x, net.noise(16, 75))


def add_other_layers(net):
    image = net.node("Relu", net.input(2, 18, 7, 20))
    net.node("Conv", image, net.noise(2, 18, 3, 2), pads=[1] * 4)
    net.node("Conv", image, net.noise(42, 6, 2, 2), group=3, strides=[3, 3])
    net.node("Conv", net.input(1, 2, 70), net.noise(24, 2, 3))
    net.node("Conv", net.input(1, 24, 5, 5), net.noise(100, 24, 3, 3), pads=[1] * 4)
    wide = net.node("Relu", net.node("Conv", net.input(1, 8, 39, 40), net.noise(48, 8, 1, 1)))
    wide = net.node("Conv", wide, net.noise(48, 1, 3, 3), group=48, pads=[1] * 4)
    net.node("Conv", net.node("Relu", wide), net.noise(8, 48, 1, 1))
    net.node("MaxPool", net.input(1, 67, 2, 9), kernel_shape=[2, 3])
    net.node("Softmax", net.input(7, 33))
    net.node("ReduceSum", net.input(5, 9, 21), [1])
    net.node("ReduceMax", net.input(11, 40), [1])
    net.node("Tanh", net.input(1, 203))
    net.node("Transpose", net.input(50, 41))
    net.node("MatMul", net.input(1, 40), net.noise(40, 301))
    net.node("MatMul", net.input(2, 24), net.node("Transpose", net.input(70, 24)))
    keys = net.node("Transpose", net.input(5, 19, 16), perm=[0, 2, 1])
    shares = net.node("Softmax", net.node("MatMul", net.input(5, 2, 16), keys))
    net.node("MatMul", shares, net.input(5, 19, 16))
    for rows, columns in [(1, 331), (43, 27), (9, 130)]:
        steps = net.random.integers(-127, 128, (32, columns)).astype(np.int8)
        weights = net.node("DequantizeLinear", steps, np.abs(net.noise(columns)))
        net.node("MatMul", net.input(rows, 32), weights)
    weights = (net.noise(2, 4 * 9, n) for n in (5, 9))
    net.node("LSTM", net.input(6, 1, 5), *weights, hidden_size=9, direction="bidirectional")


def test_common_layers(tmp_path):
    net = Net()
    add_convolutions(net)
    add_transformer(net, 29)
    uneven = net.feeds["x0"].copy()
    uneven[:, :, -1] *= 1e4  # Only the last task reads this, but it rules out Winograd for all.
    calls = [({}, net.feeds), ({}, net.feeds | {"x0": uneven})]
    kernels, _ = check(net, form(lanes=4), tmp_path, calls=calls)
    assert kernels >= {"channelwise", "check_line_ranges", "standardize", "winograd"}
    assert kernels & {"attention", "streaming_attention"}


@pytest.mark.parametrize(
    ("optimize", "lanes", "threads", "sanitize"),
    [
        ("speed", 8, 2, False),
        ("speed", 16, 6, False),
        ("size", 1, 4, False),
        ("speed", 8, 4, True),
        ("size", 4, 3, True),
    ],
)
def test_float_layers(optimize, lanes, threads, sanitize, tmp_path):
    net = Net(threads)
    add_convolutions(net)
    add_transformer(net, 53)
    add_other_layers(net)
    kernels, _ = check(net, form(optimize, lanes), tmp_path, threads, sanitize)
    assert kernels >= {"convolution", "dot_matmul", "map", "recurrent", "reduce_rows", "softmax"}
    assert optimize == "size" or kernels >= {"inverted_residual", "transpose", "winograd"}


@pytest.mark.parametrize("sanitize", [False, True])
def test_integer_layers(sanitize, tmp_path):
    net = QuantizedNet()
    net.chain(8, channels=3)
    net.quantized("Conv", net.real(1, 16, 13, 18), net.weights(29, 16, 3, 3), pads=[1] * 4)
    net.quantized("Conv", net.real(1, 5, 3, 3), net.weights(150, 5, 2, 2), pads=[1] * 4)
    net.quantized("MatMul", net.real(1, 40), net.weights(40, 300, axis=1))
    kernels, _ = check(net, form(lanes=8, dot="avx2"), tmp_path, sanitize=sanitize)
    assert "integer_convolution" in kernels


@pytest.mark.parametrize("sanitize", [False, True])
def test_run_time_lengths(sanitize, tmp_path):
    net = OpenNet(n=(1, 40))
    add_transformer(net, "n")
    weights = (net.noise(2, 3 * 9, n) for n in (5, 9))
    net.node("GRU", net.input("n", 1, 5), *weights, hidden_size=9, direction="bidirectional")
    x = net.node("Conv", net.input(1, 9, "n"), net.noise(18, 9, 3), pads=[1, 1])
    net.node("Softmax", net.node("Conv", x, net.noise(18, 1, 3), group=18, pads=[1, 1]))
    calls = [({"n": n}, net.feeds_at({"n": n})) for n in range(1, 41, 3)]
    kernels, _ = check(net, form(lanes=8), tmp_path, sanitize=sanitize, calls=calls)
    assert kernels >= {
        "recurrent",
        "matmul",
        "standardize_with_gaps",
        "softmax_with_gaps",
    }


@pytest.mark.parametrize("sanitize", [False, True])
def test_large_and_narrow_weights(sanitize, tmp_path):
    net = OpenNet(n=(1, 90))
    x, levels = net.input("n", 96), net.random.integers(-8, 8, (96, 171))
    nibbles = levels.astype(ir.DataType.INT4.numpy()), np.abs(net.noise(3, 171))
    blocks = net.node("DequantizeLinear", *nibbles, axis=0, block_size=32)
    for weights in (net.noise(96, 171), np.float32(np.float16(net.noise(96, 171))), blocks):
        net.node("MatMul", x, weights)
    steps, *_ = net.node("DynamicQuantizeLinear", x, outputs=3)
    net.node("MatMulInteger", steps, net.random.integers(-128, 128, (96, 1400), np.int8))
    calls = [({"n": n}, net.feeds_at({"n": n})) for n in (1, 2, 7, 30, 77, 90)]
    build = form(lanes=8, dot="avx2", cache_bytes=32 << 10)
    kernels, _ = check(net, build, tmp_path, 4, sanitize, calls)
    assert kernels >= {"blocked_matmul", "integer_matmul"}


def test_a_layer_inside_a_branch(tmp_path):
    text = """g (bool c, float[40, 16] x) => (float[40, 16] y) {
        y = If <then_branch = a () => (float[40, 16] p) { p = MatMul(x, w) },
                else_branch = b () => (float[40, 16] q) { q = Neg(x) }> (c)
    }"""
    net = Net()
    net.model, net.feeds = lambda: parse(text, w=net.noise(16, 16)), {"x": net.noise(40, 16)}
    calls = [({}, net.feeds | {"c": np.array(c)}) for c in (True, False)]
    assert check(net, form(), tmp_path, calls=calls) == ({"map", "matmul"}, [1, 1])


def test_small_layers_and_short_lengths_stay_on_one_thread(tmp_path, monkeypatch):
    monkeypatch.undo()
    net = OpenNet(n=(1, 4000))
    net.node("MatMul", net.input("n", 32), net.noise(32, 32))
    net.node("MatMul", net.input(3, 32), net.noise(32, 32))
    calls = [({"n": n}, net.feeds_at({"n": n})) for n in (3, 4000)]
    assert check(net, form(lanes=8), tmp_path, calls=calls)[1] == [0, 1]
