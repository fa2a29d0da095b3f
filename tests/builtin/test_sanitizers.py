"""Runs the kernels under AddressSanitizer and UBSan, with each region at its exact size."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from support.backend import Net, form
from support.bundles import program, shell
from support.graphs import run
from support.narrow_nets import every_reader
from support.open_nets import OpenNet
from support.quantized_nets import QuantizedNet
from support.row_chains import Chains, force_loops

from glowbridge.backends.builtin.memory import regions
from glowbridge.backends.builtin.memory.planner import Plan
from glowbridge.verify.quantized.integer_reference import IntegerReference

# Regions come from files and the mutable one goes back. The listed gaps of the activations are
# off limits, so an access just past any one buffer shows as well.
PROGRAM = r"""
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include "net.layers.cpp"

static uint8_t* region(const char* name, size_t size) {
  void* bytes = nullptr;
  if (posix_memalign(&bytes, 64, size)) abort();
  if (FILE* file = fopen(name, "rb")) fread(bytes, 1, size, file), fclose(file);
  return static_cast<uint8_t*>(bytes);
}

int main() {
  uint8_t *weights = region("weights", WEIGHTS), *io = region("io", IO), *work = region("", WORK);
  const size_t ends[] = {ENDS};
  for (size_t end : ends) ASAN_POISON_MEMORY_REGION(work + end, GAP);
  if (net(weights, io, work)) return 1;
  FILE* file = fopen("io", "wb");
  fwrite(io, 1, IO, file);
  return fclose(file);
}
"""
GAP = 64


def apart(blocks, alignment):
    offsets, used = [], 0
    for block in blocks:
        offsets.append(used)
        used += block.size + -block.size % alignment + GAP
    return Plan(tuple(offsets), used, 0, 0)


def add_layers(net):
    channels, filters, size = net.integer(8, 19), net.integer(2, 19), net.integer(5, 9)
    window = {"pads": [1, 1, 1, 0], "strides": [net.pick(1, 2), 1]}
    x = net.node("Conv", net.input(1, 3, size, 7), net.noise(channels, 3, 3, 3), pads=[1] * 4)
    x = net.node("Conv", x, net.noise(channels, 1, 3, 3), group=channels, **window)
    x = net.node("Conv", x, net.noise(filters, channels, 1, 1) / 8, net.noise(filters))
    x = net.node("MaxPool", x, kernel_shape=[2, 2], **window)
    net.node("Softmax", net.node("GlobalAveragePool", x), axis=1)

    rows = net.node("Gather", net.noise(5, channels), net.feed([[4], [0], [-1]]))
    rows = net.node("LayerNormalization", rows, net.noise(channels))
    kind, gates = net.pick(("LSTM", 4), ("GRU", 3))
    weights = (net.noise(2, gates * filters, n) for n in (channels, filters))
    y = net.node(kind, rows, *weights, hidden_size=filters, direction="bidirectional")
    net.node("ArgMax", net.node("MatMul", y, net.input(filters, size)), axis=-1)


def add_rarer_layers(net):
    channels, size = net.integer(8, 13), net.integer(5, 9)
    x = net.node(
        "Conv", net.input(2, channels, size), net.noise(channels, channels, 3), pads=[2, 1]
    )
    x = net.node("ConvTranspose", x, net.noise(channels, 5, 3), strides=[2])
    x = net.node("Resize", x, None, np.float32([1, 1, 1.5]), mode="linear")
    x = net.node("Pad", x, [0, 1, 2, 0, 1, 2], mode="reflect")
    x = net.node("AveragePool", x, kernel_shape=[3], pads=[1, 1], strides=[2], ceil_mode=1)
    x = net.node("Slice", x, [-1], [-99], [2], [-2])
    net.node("TopK", net.input(3, size), [2], outputs=2)
    net.node("Gelu", net.node("CumSum", net.node("Concat", x, x, axis=1), 1))
    net.node("ReduceL2", net.node("MatMul", x, net.node("Transpose", x, perm=[0, 2, 1])), [1])
    net.node("ScatterND", net.input(4, size), net.feed([[3], [0]]), net.input(2, size))
    whole = net.feed(np.int32([2**31 - 1, -(2**31), 5]))
    net.node("Abs", net.node("Mul", whole, net.node("Neg", whole)))


def add_sequence_layers(net):
    for rows, columns in [(1, 131), (1, 35), (19, 27)]:
        steps = net.random.integers(-127, 128, (7, columns)).astype(np.int8)
        weights = net.node("DequantizeLinear", steps, np.abs(net.noise(columns)))
        net.node("MatMul", net.input(rows, 7), weights)
    net.node("MatMul", net.input(1, 7), net.noise(7, 21))
    shares = net.node("Softmax", net.node("MatMul", net.input(2, 29, 5), net.input(2, 5, 11)))
    net.node("MatMul", shares, net.input(2, 11, 8))


def check(net, build, folder, gaps=False, expected=None, lengths=None):
    compiled = net.compile(replace(build, emit_source=True))
    feeds = net.feeds_at(lengths) if lengths else net.feeds
    expected = expected or run(net.model(), feeds)
    places = {**compiled.input_offsets, **compiled.output_offsets}
    arrays = {**net.feeds, **expected}
    io = bytearray(max(places[name] + array.nbytes for name, array in arrays.items()))
    for slot in compiled.lengths:
        io.extend(bytes(max(slot.offset + 4 - len(io), 0)))
        struct.pack_into("i", io, slot.offset, lengths.get(str(slot.extent), 0))
    for name, array in net.feeds.items():
        io[places[name] : places[name] + array.nbytes] = array.tobytes()
    files = {"weights": compiled.constants, "io": io, "main.cpp": PROGRAM.encode()}
    for name, contents in {**files, **compiled.extra_files}.items():
        (folder / name).write_bytes(contents)

    ends = [buffer.offset + buffer.size for buffer in compiled.plan.buffers]
    macros = {
        "WEIGHTS": len(compiled.constants),
        "IO": len(io),
        "WORK": max(ends) + GAP * gaps,
        "ENDS": ",".join(map(str, ends)),
        "GAP": GAP * gaps,
    }
    flags = [f"-D{name}={value}" for name, value in macros.items()]
    flags += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    shell(program("g++"), "-std=c++17", "-w", *flags, "main.cpp", "-o", "app", cwd=folder)
    shell(folder / "app", cwd=folder, env={"ASAN_OPTIONS": "detect_leaks=0"})
    io = (folder / "io").read_bytes()
    for name, wanted in expected.items():
        actual = np.frombuffer(io, wanted.dtype, wanted.size, places[name])
        np.testing.assert_allclose(actual, wanted.ravel(), rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("optimize", ["speed", pytest.param("size", marks=pytest.mark.slow)])
def test_common_layers(optimize, tmp_path):
    net = Net()
    add_layers(net)
    check(net, form(optimize, lanes=4, registers=6), tmp_path)


@pytest.mark.slow
def test_the_kernels_that_block_for_the_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    net = Net()
    for rows in (9, 37):
        net.node("MatMul", net.input(rows, 171), net.noise(171, 405))
    keys = net.node("Transpose", net.input(2, 107, 11), perm=[0, 2, 1])
    scores = net.node("MatMul", net.input(2, 67, 11), keys)
    shares = net.node("Softmax", net.node("Where", np.tri(67, 107, 9, bool), scores, -np.inf))
    net.node("MatMul", shares, net.input(2, 107, 13))
    build = form(lanes=4, registers=16, l1_cache_bytes=4096, cache_bytes=32 << 10)
    check(net, build, tmp_path, gaps=True)


@pytest.mark.slow
def test_the_kernels_that_only_speed_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    net = Net()
    x = net.node("Relu", net.input(2, 19, 21, 18))
    net.node("Conv", x, net.noise(21, 19, 3, 3), pads=[1] * 4)
    net.node("Conv", x, net.noise(2, 19, 3, 2), pads=[1] * 4)
    net.node("Conv", net.input(1, 3, 39, 41), net.noise(48, 3, 7, 7), strides=[2, 2])
    net.node("MaxPool", net.input(1, 1, 5, 19), kernel_shape=[2, 3], pads=[0, 1, 1, 1])
    net.node("Conv", net.input(1, 512, 7, 7), net.noise(506, 512, 3, 3), pads=[1] * 4)
    wide = net.node("Conv", net.input(1, 5, 60, 61), net.noise(40, 5, 1, 1))
    wide = net.node("Conv", wide, net.noise(40, 1, 3, 3), group=40, pads=[1] * 4, strides=[2, 2])
    net.node("Conv", wide, net.noise(11, 40, 1, 1))
    plan = net.compile(form(lanes=8)).plan
    kernels = [call.kernel for call in plan.calls]
    assert {x.kind for x in plan.tradeoffs} == {"Winograd weights", "Winograd code"}
    assert (kernels.count("winograd"), kernels.count("few_filter_convolution")) == (3, 1)
    assert "inverted_residual" in kernels
    check(net, form(lanes=8), tmp_path, gaps=True)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["speed", "size"])
@pytest.mark.parametrize("lanes", [1, 8])
def test_many_layers_with_a_gap_after_every_buffer(optimize, lanes, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    net = Net(lanes)
    for _ in range(2):
        add_layers(net)
    add_rarer_layers(net)
    add_sequence_layers(net)
    check(net, form(optimize, lanes), tmp_path, gaps=True)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["speed", "size"])
@pytest.mark.parametrize("dot", ["scalar", "avx2", "avx-vnni"])
def test_integer_layers_with_a_gap_after_every_buffer(optimize, dot, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    net = QuantizedNet(len(dot))
    net.chain(8, channels=3)
    net.quantized("Conv", net.real(1, 16, 13, 18), net.weights(29, 16, 3, 3), pads=[1] * 4)
    expected = IntegerReference(net.network(), ()).run(net.feeds)
    build = form(optimize, lanes=1 if dot == "scalar" else 8, dot=dot)
    check(net, build, tmp_path, gaps=True, expected=expected)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["speed", "size"])
@pytest.mark.parametrize("length", [0, 1, 13])
def test_run_time_lengths_with_a_gap_after_every_buffer(optimize, length, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    net = OpenNet(n=(0, 13))
    x = net.node("Relu", net.input("n", 9))
    back = net.node("Slice", x, [-1], [-99], [0], [-1])
    shares = net.node("Softmax", net.node("MatMul", x, net.node("Transpose", back)))
    steps = net.random.integers(-127, 128, (9, 27)).astype(np.int8)
    weights = net.node("DequantizeLinear", steps, np.abs(net.noise(27)) / 64)
    y = net.node("MatMul", net.node("MatMul", shares, back), weights)
    y = net.node("Concat", net.node("CumSum", y, 0), net.node("Slice", y, [-3], [99], [0]), axis=0)
    net.node("Flatten", net.node("Softmax", net.node("Transpose", y)), axis=0)
    check(net, form(optimize, lanes=8), tmp_path, gaps=True, lengths={"n": length})


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_transforms_with_a_gap_after_every_buffer(lanes, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    net = Net(lanes)
    for length in (64, 75, 90, 250):
        size, axis = np.array(length), np.array(1)
        bins = net.node("DFT", net.input(2, length - 3, 1), size, axis, onesided=1)
        net.node("DFT", bins, size, axis, inverse=1, onesided=1)
        net.node("DFT", net.input(2, length, 2), size, axis, inverse=1)
    filters = np.eye(101, 99, dtype=np.float32)
    bins = net.node("STFT", net.input(1, 300, 1), np.array(50), net.noise(200))
    net.node("MatMul", net.node("ReduceL2", bins, [3], keepdims=0), filters)
    net.node("MatMul", net.input(3, 101), filters)
    check(net, form(lanes=lanes), tmp_path, gaps=True)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 8])
def test_narrow_weights(lanes, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    check(every_reader(), form(lanes=lanes), tmp_path, gaps=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_int8", [False, True])
def test_line_buffers(is_int8, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "plan", apart)
    chains, net = force_loops(monkeypatch, 20), Chains(20, is_int8, 5)
    expected = IntegerReference(net.network(), ()).run(net.feeds) if is_int8 else None
    check(net, replace(form("size", lanes=8), max_ram=1), tmp_path, gaps=True, expected=expected)
    assert chains
