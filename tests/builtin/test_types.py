"""Element types other than float32, and Einsum, in the built-in back end."""

import subprocess

import numpy as np
from onnx import TensorProto
from support.backend import Net, form
from support.graphs import run

from glowbridge.backends.builtin.ir.primitives import MatMul
from glowbridge.backends.builtin.lower import lower


def test_every_half_converts_as_in_numpy():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    ties = np.append((finite[1:] + finite[:-1]) / 2, [65520, -65520, 1e300, 1e-300, np.inf, np.nan])
    doubles = np.concatenate(
        [finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    )
    net = Net()
    widened = net.node("Cast", net.feed(halves), to=TensorProto.FLOAT)
    narrowed = net.node("Cast", net.feed(doubles), to=TensorProto.FLOAT16)
    results = net.bundle().run(net.feeds)
    np.testing.assert_array_equal(results[widened], halves.astype(np.float32), strict=True)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(results[narrowed], doubles.astype(np.float16), strict=True)


def test_doubles_keep_their_precision():
    net = Net()
    x = net.feed(net.random.normal(size=(3, 11)))
    y = net.node("MatMul", net.node("Tanh", x), net.random.normal(size=(11, 5)))
    net.node("Softmax", net.node("Sigmoid", net.node("Sin", y)))
    net.node("LayerNormalization", x, net.random.normal(size=11), epsilon=2.0**-10)
    net.node("Pow", net.node("Sqrt", net.node("Abs", x)), np.array(0.1))
    results = net.bundle().run(net.feeds)
    for name, expected in run(net.model(), net.feeds).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-12, strict=True)


def test_integer_and_quantized_operators_are_exact():
    net = Net(8)

    def bytes_(*shape):
        return net.random.integers(0, 256, shape).astype(np.uint8)

    x, zero, scale = net.feed(bytes_(2, 4, 6, 5)), np.uint8(120), np.float32(2**-4)
    for operator in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        net.node(operator, x, bytes_(5))
    net.node("BitShift", net.node("BitwiseNot", x), bytes_(5) % 8, direction="LEFT")
    net.node("Pow", net.feed([-3, 2, 7]), net.feed([5, 0, 11]))
    steps = net.node(
        "QuantizeLinear", net.input(3, 4), np.float32([0.1, 0.002, 1]), bytes_(3), axis=0
    )
    net.node("DequantizeLinear", steps, scale, zero)
    # The second sum is too large for a float's digits.
    for depth in (9, 3001):
        net.node("MatMulInteger", net.feed(bytes_(3, depth)), bytes_(depth, 5), np.uint8(1))
    for weights in (bytes_(6, 2, 3, 3), net.feed(bytes_(6, 2, 3, 3))):
        net.node("ConvInteger", x, weights, zero, np.uint8(3), group=2, pads=[1, 0, 1, 2])
    net.node(
        "ConvInteger",
        net.feed(bytes_(1, 400, 3)),
        net.feed(bytes_(4, 200, 3)),
        group=2,
        pads=[1, 1],
    )
    tail = np.float32(2**-6), zero, np.float32(0.5), zero
    net.node("QLinearMatMul", x, scale, zero, bytes_(5, 7), *tail)
    net.node("QLinearConv", x, scale, zero, bytes_(3, 4, 2, 2), *tail, np.int32([900, -4000, 0]))
    net.check()


def test_einsum():
    net = Net(9)
    sizes = dict(zip("bhijk", (2, 3, 4, 5, 6), strict=True))
    for equation in ["bhij,bhkj->bhik", "ij,jk,kb", "iij->ji", "bi,hj->", "i,j", "bij,hj->ib"]:
        terms = equation.partition("->")[0].split(",")
        operands = [net.input(*(sizes[letter] for letter in term)) for term in terms]
        net.node("Einsum", *operands, equation=equation)
    net.node("Einsum", net.input(2, 3, 4, 5), net.input(2, 1, 5, 6), equation="...ij,...jk->...ik")
    assert isinstance(lower(net.network()).primitives[0], MatMul)
    net.check()


def mixed():
    net = Net(10)
    x = net.node("Cast", net.feed(net.noise(3, 9).astype(np.float16)), to=TensorProto.DOUBLE)
    x = net.node("CumSum", net.node("Softmax", net.node("Sin", x)), np.array(1))
    values, indices = net.node("TopK", x, [4], outputs=2)
    y = net.node("ScatterElements", x, indices, values, axis=1, reduction="add")
    net.node("Cast", y, to=TensorProto.FLOAT16)
    small = net.node("Cast", net.node("Pow", indices, net.feed(2)), to=TensorProto.UINT8)
    net.node("ArgMin", net.node("BitShift", small, net.feed(np.uint8(2)), direction="RIGHT"))
    return net


def test_gcc_compiles_every_type_without_warnings():
    mixed().check(form(cc="g++ -Wall -Wextra -Werror"))


def test_the_object_links_with_the_c_library_alone(tmp_path):
    (tmp_path / "net.o").write_bytes(mixed().compile().object_code)
    command = ["gcc", "-shared", "-nodefaultlibs", "-Wl,--no-undefined", "net.o", "-lm", "-lc"]
    subprocess.run(command, cwd=tmp_path, check=True)
