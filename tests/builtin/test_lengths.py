"""Run-time lengths in the built-in back end, at every length, against ONNX Runtime."""

import importlib

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support.backend import FORMS, HOST
from support.open_nets import POISON, OpenNet, Runner

from glowbridge.backends.builtin.ir.printer import print_program
from glowbridge.bundle.compiled import Status
from glowbridge.core.errors import BlockedError

lowering = importlib.import_module("glowbridge.backends.builtin.lower")  # A function hides it.

END = 2**63 - 1
SLOW_FORMS = [pytest.param(*form.values, id=form.id, marks=pytest.mark.slow) for form in FORMS]
TWO_FORMS = [*FORMS[:2], *SLOW_FORMS[2:]]
ONE_FORM = [FORMS[0], *SLOW_FORMS[1:]]


def joined(net, *sizes):
    return net.node("Concat", *sizes, axis=0)


def add_attention(net, x, context, heads, width, mask=None):
    def split(source, order):
        projected = net.node("MatMul", source, net.noise(heads * width, heads * width) / 3)
        return net.node(
            "Transpose", net.node("Reshape", projected, [0, 0, heads, width]), perm=order
        )

    scores = net.node("MatMul", split(x, [0, 2, 1, 3]), split(context, [0, 2, 3, 1]))
    scores = net.node("Add", scores, mask) if mask else scores
    mixed = net.node("MatMul", net.node("Softmax", scores), split(context, [0, 2, 1, 3]))
    merged = net.node("Transpose", mixed, perm=[0, 2, 1, 3])
    return net.node("Reshape", merged, [0, 0, heads * width])


@pytest.mark.parametrize("build", TWO_FORMS)
def test_an_encoder(build):
    net = OpenNet(seq=(1, 35))
    tokens = net.indices(0, 9, 1, "seq")
    places = net.node("Slice", net.noise(1, 40, 16), [0], net.size(tokens, 1), [1])
    x = net.node("Add", net.node("Gather", net.noise(10, 16), tokens), places)
    x = net.node("LayerNormalization", x, net.noise(16), net.noise(16))
    x = net.node("Add", x, add_attention(net, x, x, 2, 8, net.input(1, 1, "seq", "seq")))
    net.node("ReduceMean", x, [1])
    net.node("Gather", x, -1, axis=1)
    net.node("Gelu", x)
    runner = net.check(build)
    assert any("attention" in call.kernel for call in runner.compiled.plan.calls)
    assert runner.compiled.plan.tile_edges["seq"]
    for length in (0, 36, -1):
        assert runner.run({"seq": length}, {}) == Status.BAD_LENGTH
        assert (runner.work == POISON).all() and (runner.io != POISON).sum() <= 4


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_attention_over_a_batch_and_another_length(build):
    net = OpenNet(batch=(1, 3), seq=(1, 27), source=(1, 35))
    x, context = net.input("batch", "seq", 15), net.input("batch", "source", 15)
    add_attention(net, x, context, 3, 5, net.input("batch", 1, 1, "source"))
    add_attention(net, net.input(2, 1, 32), net.input(2, "source", 32), 2, 16)
    net.check(build)


@pytest.mark.parametrize("build", ONE_FORM)
def test_products(build):
    net = OpenNet(m=(0, 19), n=(0, 35))
    net.node("MatMul", net.input("m", 7), net.noise(7, 27))
    net.node("MatMul", net.input(3, "n"), net.input("n", 5))
    net.node("MatMul", net.input(2, 7), net.input(7, "n"))
    net.check(build)


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_more_products(build):
    net = OpenNet(b=(1, 3), m=(0, 19), n=(0, 35), k=(0, 21))
    net.node("MatMul", net.input("b", "m", 7), net.noise(7, 53))
    net.node("MatMul", net.input(2, "b", "m", "k"), net.input(2, "b", "k", "n"))
    net.node("MatMul", net.input("b", 2, "m", "k"), net.input("k", 16))
    net.node("MatMul", net.noise(9, 7), net.input("b", 7, "n"))
    net.node("MatMul", net.input("m", "k"), net.input("k"))
    net.node("MatMul", net.input("m", 1), net.input(1, "n"))
    net.node("MatMul", net.input("m", 5), net.input(5, 19))
    net.node("MatMul", net.indices(-9, 9, "m", "k"), net.indices(-9, 9, "k", 3))
    net.node("Gemm", net.input(6, "m"), net.input("n", 6), net.input("n"), transA=1, transB=1)
    alive = np.float32(np.arange(40) % 4 == 0)  # The other channels are pruned.
    hidden = net.node("Relu", net.node("MatMul", net.input("b", "m", 5), net.noise(5, 40) * alive))
    net.node("MatMul", hidden, net.noise(40, 6) * alive[:, None])
    net.check(build)


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_weights_that_leave_the_cache(build):
    net = OpenNet(rows=(1, 70))
    x = net.input("rows", 701)
    net.node("Relu", net.node("MatMul", x, net.noise(701, 235)))
    for low, zero in ((-127, 0), (-128, 0), (-127, 3)):
        steps = net.random.integers(low, 128, (701, 235)).astype(np.int8)
        scales, zeros = np.abs(net.noise(235)), np.full(235, zero, np.int8)
        net.node("MatMul", x, net.node("DequantizeLinear", steps, scales, zeros))
    net.check(build)


@pytest.mark.parametrize("build", ONE_FORM)
def test_data_movement(build):
    net = OpenNet(a=(0, 5), b=(0, 19))
    x, y = net.input("a", "b", 3), net.input("a", "a", 3)
    rows = net.node("Mul", net.size(x, 0), net.size(x, 1))
    flat = net.node("Reshape", x, joined(net, rows, [3]), allowzero=1)
    net.node("Reshape", net.node("Relu", flat), net.node("Shape", x), allowzero=1)
    net.node("Flatten", net.node("Transpose", x, perm=[2, 0, 1]), axis=2)
    net.node("Concat", x, y, net.node("Neg", x), axis=1)
    for start, end, step in [(1, END, 2), (-3, END, 1), (0, -1, 1), (-2, -END, -3), (4, 0, -1)]:
        net.node("Slice", x, [start], [end], [1], [step])
    net.node("Tile", x, [2, 2, 1])
    net.node("Expand", net.noise(3), net.node("Shape", x))
    net.node("Range", 2, net.node("Squeeze", rows), 3)
    net.node("Mul", x, net.node("Cast", net.size(x, 1), to=1))
    net.node("Trilu", net.node("Transpose", x, perm=[2, 0, 1]), 1)
    net.check(build)


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_more_data_movement(build):
    net = OpenNet(a=(1, 5), b=(3, 70))
    x, wide = net.input("a", "b", 3), net.input(70, "b")
    net.node("Transpose", wide)
    net.node("Transpose", net.input("b", 2, "b"), perm=[2, 1, 0])
    net.node("Reshape", x, [-1])
    net.node("Reshape", x, [3, -1])
    net.node("Reshape", x, joined(net, net.size(x, 1), [3], net.size(x, 0)))
    rest = net.node("Sub", net.size(x, 1), [2])
    net.node("Split", x, joined(net, [1], rest, [1]), axis=1, outputs=3)
    net.node("Tile", net.noise(2, 3), joined(net, net.size(x, 0), net.size(x, 1)))
    net.node("Shape", x)
    # The first part is as long as the whole, but only at its bound.
    room = joined(net, net.node("Sub", [70], net.size(x, 1)), [70])
    ones = net.node("ConstantOfShape", room, value=numpy_helper.from_array(np.float32([1])))
    net.node("Exp", net.node("Concat", net.node("Abs", net.input("b", 70)), ones, axis=0))
    net.node("Relu", net.node("Slice", net.node("Exp", wide), [-1], [-END], [1], [-1]))
    net.node("EyeLike", net.input("a", "b"), k=1)
    net.node("OneHot", net.indices(-3, 2, "a"), net.size(x, 1), np.float32([0, 2]))
    net.node("DepthToSpace", net.input(1, 8, "a", "b"), blocksize=2)
    net.node("Einsum", x, net.input("b", 3, 4), equation="abc,bcd->da")
    net.node("Einsum", x, x, equation="abc,dec->abde")
    steps = net.node("QuantizeLinear", x, 0.02, np.int8(3))
    net.node("DequantizeLinear", steps, np.abs(net.noise(3)), np.int8([1, 2, 3]), axis=2)
    net.node("Cast", net.node("Cast", x, to=10), to=11)
    net.check(build)


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_reductions_and_normalizations(build):
    net = OpenNet(a=(1, 4), b=(1, 70))
    x, image = net.input("a", 17, "b"), net.input(2, 3, "a", "b")
    for axes in ([0], [1], [2], [0, 2], [1, 2], [0, 1, 2]):
        net.node("ReduceMean", x, axes, keepdims=net.pick(0, 1))
        net.node(net.pick("ReduceMax", "ReduceL2", "ReduceLogSumExp"), x, axes)
    for axis in range(3):
        net.node("Softmax", x, axis=axis)
        net.node("LogSoftmax", x, axis=axis)
        net.node("ArgMax", x, axis=axis, select_last_index=axis % 2)
        net.node("ArgMin", net.input("a", 2, "b"), axis=axis)
        net.node("CumSum", x, axis, exclusive=axis % 2, reverse=axis // 2)
    net.node("LayerNormalization", x, net.input("b"))
    net.node("LayerNormalization", x, net.input(17, "b"), axis=1)
    net.node("LayerNormalization", net.input(2, "b", 5), net.noise(5))
    net.node("InstanceNormalization", image, net.noise(3), net.noise(3), epsilon=0.1)
    net.node("Hardmax", x)
    net.node("TopK", x, [3], axis=1, outputs=2)
    net.node("TopK", x, net.size(x, 2), outputs=2)
    net.check(build)


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_empty_axes(build):
    net = OpenNet(a=(0, 2), b=(0, 9))
    x = net.input("a", 3, "b")
    for axis in range(3):
        net.node("ReduceSum", x, [axis])
        net.node("Softmax", x, axis=axis)
        net.node("CumSum", x, axis, exclusive=1, reverse=axis // 2)
    net.node("Concat", net.noise(2, 3), net.input("b", 3), net.input("a", 3), axis=0)
    net.node("Exp", net.node("Concat", net.input(2, "b"), net.input(2, 1), axis=1))
    net.check(build)


@pytest.mark.parametrize("build", SLOW_FORMS)
def test_indexing(build):
    net = OpenNet(a=(2, 5), b=(3, 19))
    x = net.input("a", "b", 9)
    for known in (0, -2, [0, 2], [-1, 0, -3]):
        net.node("Gather", x, known, axis=1)
    net.node("Gather", x, net.indices(-3, 2, "a", 2), axis=1)
    net.node("Gather", x, net.node("Sub", net.size(x, 1), [1]), axis=1)
    net.node("GatherElements", x, net.indices(-3, 2, 2, "a", 4), axis=1)
    net.node("GatherND", x, net.indices(-2, 1, "b", 2))
    net.node("ScatterND", x, net.indices(-2, 1, "b", 2), net.input("b", 9), reduction="add")
    net.node("ScatterND", x, [[-1]], net.input(1, "b", 9))
    net.node("ScatterElements", x, net.indices(-3, 2, "a", 1, 9), net.input("a", 1, 9), axis=1)
    net.node("ReverseSequence", x, net.indices(1, 2, "b"))
    net.check(build)


def test_a_rule_that_is_not_written_for_lengths_refuses_them(monkeypatch):
    monkeypatch.setattr(lowering, "TAKES_LENGTHS", set())
    net = OpenNet(n=(1, 9))
    net.node("Relu", net.input("n"))
    with pytest.raises(BlockedError, match=r"\(Relu\): the run-time length 'n'.*--dim n=9"):
        lowering.lower(net.network())


def test_the_printed_ir_shows_extents():
    net = OpenNet(n=(2, 9))
    net.node("Neg", net.node("Gather", net.node("ReduceMean", net.input("n", "n", 3), [1]), -1))
    text = print_program(lowering.lower(net.network()))
    assert "input @x0: float32[n, n, 3]" in text
    assert "offset 3*n - 3" in text and ", (n))" in text


def test_an_index_is_checked_against_the_actual_length():
    net = OpenNet(n=(1, 9))
    x, index = net.input("n"), net.feed(np.int64(0))
    net.node("Gather", x, index)
    runner = Runner(net.network(), HOST)
    for value, status in ((3, 0), (-4, 0), (4, 1), (-5, 1)):
        assert runner.run({"n": 4}, {x: net.noise(4), index: np.array(value)}) == status


@pytest.mark.parametrize("build", SLOW_FORMS[:2])
def test_control_flow(build):
    def graph(text):
        return parser.parse_graph(text)

    net = OpenNet(n=(1, 11))
    x = net.input("n", 3)
    branches = {
        "then_branch": graph(f"a () => (float[?,3] p) {{ p = Softmax<axis=0>({x}) }}"),
        "else_branch": graph(f"b () => (float[?,3] q) {{ q = Neg({x}) }}"),
    }
    net.node("If", net.node("Less", net.node("ReduceSum", x, keepdims=0), 0.0), **branches)
    body = graph(
        "c (float[3] s, float[3] r) => (float[3] t, float[3] u) { t = Add(s, r) u = Neg(t) }"
    )
    net.node(
        "Scan", net.input(3), x, body=body, num_scan_inputs=1, scan_input_directions=[1], outputs=2
    )
    body = graph(
        "d (int64 i, bool c, float[?,3] v) => (bool k, float[?,3] w) { k = Identity(c) w = Sin(v) }"
    )
    net.node("Loop", net.node("Squeeze", net.size(x, 0)), np.True_, x, body=body)
    net.check(build)
