"""Shape inference with run-time lengths, compared with the shapes that ONNX Runtime computes."""

import random
import re

import numpy as np
import pytest
from support.graphs import noise, parse
from support.open_shapes import check_at_all_lengths, normalize_open

from glowbridge.core.errors import BlockedError, UsageError

INTEGERS = {f"i{n}": [n] for n in range(6)} | {f"m{n}": [-n] for n in range(1, 6)}
WEIGHTS = {name: np.array(value, np.int64) for name, value in INTEGERS.items()} | {
    "end": np.array([2**63 - 1]),
    "start": np.array([-(2**63)]),
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.array(2),
    "w": noise(4, 4, 3),
    "m": noise(4, 4),
    "v": noise(4),
    "table": noise(1, 4, 4000),
    "gates": noise(1, 16, 4),
    "directions": noise(2, 12, 4),
    "third": np.float32(1 / 3),
    "fzero": np.float32(0),
    "fone": np.float32(1),
    "grow": np.array([1, 1, 1.5], np.float32),
}
# Each step takes `x`, of shape [1, 4, any length], to such a `y`. `n` is that length, as a vector.
STEPS = [
    "a = Softmax(x) b = Mul(a, x) y = Relu(b)",
    "a = Transpose<perm=[0,2,1]>(x) b = MatMul(a, x) c = MatMul(x, b) y = Tanh(c)",
    "a = Transpose<perm=[0,2,1]>(x) b = LayerNormalization(a, v) y = Transpose<perm=[0,2,1]>(b)",
    "a = Squeeze(x, i0) b = Gemm<transA=1>(a, m, v) c = Transpose(b) y = Unsqueeze(c, i0)",
    "a = ReduceMean(x, i2) y = Sub(x, a)",
    'y = Einsum<equation="...ct,cd->...dt">(x, m)',
    "y = Conv<strides=[2], pads=[1,1]>(x, w)",
    "y = Conv<dilations=[2], pads=[4,1], strides=[3]>(x, w)",
    'y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w)',
    'y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)',
    'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[4], strides=[3]>(x)',
    'y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2], strides=[2]>(x)',
    "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(x)",
    "y = ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>(x, w)",
    'y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w)',
    'y = Resize<mode="linear">(x, , grow)',
    "a = Add(n, i3) b = Concat<axis=0>(i1, i4, a) y = Resize(x, , , b)",
    "y = Concat<axis=2>(x, x)",
    "a = Concat<axis=0>(i1, i1, i2) y = Tile(x, a)",
    "y = Slice(x, m3, end, i2)",
    "y = Slice(x, m1, start, i2, m2)",
    "y = Slice(x, i0, i5, m1, i2)",
    "a = Sub(i2, n) b = Slice(x, a, end, i2) y = Concat<axis=2>(b, x)",
    "a = Slice(table, i0, n, i2) y = Add(x, a)",
    "a = Div(n, i2) b = Sub(n, a) c = Concat<axis=0>(a, b) d, e = Split<axis=2>(x, c)"
    " y = Concat<axis=2>(e, d)",
    "a = Neg(n) b = Mod(a, i3) c = Concat<axis=0>(i0, i0, i0, i0, i0, b) d = Pad(x, c)"
    " e = Concat<axis=0>(i0, i0, m1, i3) f = Reshape(d, e) y = ReduceMax<keepdims=0>(f, i3)",
    "a = Concat<axis=0>(n, m1) b = Flatten<axis=0>(x) c = Reshape(b, a) d = Transpose(c)"
    " y = Unsqueeze(d, i0)",
    "a = Concat<axis=0>(m1, i4, n) b = Equal(a, m1) c = Shape(a)"
    " d = ConstantOfShape<value=int64[1]{1}>(c) e = Where(b, d, a) f = ReduceSum(x, i2)"
    " y = Expand(f, e)",
    "a = Squeeze(n) b = Range(zero, a, two) y = Gather<axis=2>(x, b)",
    "a = Cast<to=1>(n) b = Squeeze(a) c = Range(fzero, b, fone) y = Add(x, c)",
    "a = Cast<to=1>(n) b = Mul(a, third) c = Ceil(b) d = Cast<to=7>(c) y = Slice(x, i0, d, i2)",
    "a = Cast<to=1>(n) b = Squeeze(a) c = Range(third, b, fone) y = Add(x, c)",
    "a = Clip(n, , two) b = Add(a, n) c = Clip(b, two) y = Slice(x, i0, c, i2)",
    "a = Min(n, i3) y, b = TopK(x, a)",
    "a = Greater(n, i2) b = Where(a, i2, n) y = Slice(x, i0, b, i2)",
    "a = Concat<axis=0>(n, n) b = Mod(a, i4) c = Gather(v, b) d = ReduceSum(c) y = Add(x, d)",
    "a = Sub(n, i1) b = Gather<axis=2>(x, a) y = Add(x, b)",
    "a = Equal(n, i0) y = If(a) <then_branch = t () => (float[] b) { b = Neg(x) },"
    " else_branch = e () => (float[] c) { c = Abs(x) }>",
    "a = Transpose<perm=[2,0,1]>(x) b = LSTM<hidden_size=4>(a, gates, gates) c = Squeeze(b, i1)"
    " y = Transpose<perm=[1,2,0]>(c)",
    "a = Transpose<perm=[2,0,1]>(x)"
    ' b = GRU<hidden_size=4, direction="bidirectional">(a, directions, directions)'
    " c = ReduceSum<keepdims=0>(b, i1) y = Transpose<perm=[1,2,0]>(c)",
    "a = Squeeze(n) b = Range(zero, a, one) c = Unsqueeze(b, i1) d = Transpose(x) e = Neg(d)"
    " f = ScatterND(d, c, e) y = Transpose(f)",
]


def chain(steps):
    """Makes the model that applies the steps one after another."""
    lines = []
    for index, step in enumerate(steps):
        names = {letter: f"{letter}_{index}" for letter in "abcdefn"}
        names |= {"x": f"x_{index}", "y": f"x_{index + 1}"}
        lines.append(renamed(f"n = Shape<start=2>(x) {step}", names))
    signature = f"(float[1, 4, seq] x_0) => (float[] x_{len(steps)})"
    return parse(f"chain {signature} {{ {' '.join(lines)} }}", 21, **WEIGHTS)


def renamed(text, names):
    return re.sub(r'"[^"]*"|\w+', lambda word: names.get(word[0], word[0]), text)


@pytest.mark.parametrize("step", STEPS)
def test_each_layer_has_its_inferred_shape_at_every_length(step):
    model = chain([step])
    check_at_all_lengths(model, normalize_open(model, seq="1..12"))


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 100))]
)
def test_random_graphs_have_their_inferred_shapes_at_every_length(seed):
    rng = random.Random(seed)
    model = chain(rng.sample(STEPS, 4))
    low = rng.randint(1, 4)
    check_at_all_lengths(model, normalize_open(model, seq=f"{low}..{low + rng.randint(5, 30)}"))


# `k` is a number from 0 to 4 that depends on the data, and `mask` has one bool for each position.
DATA = """
    top = ReduceMax<keepdims=0>(x, front) mask = Greater(top, half) flags = Cast<to=7>(mask)
    count = ReduceSum(flags) k = Min(count, i4) scalar = Squeeze(k) n = Shape<start=2>(x)
"""
DETECTOR = """
    rows = Squeeze(x, i0) all = Transpose(rows) found = NonZero(mask) kept = Squeeze(found, i0)
    boxes = Gather(all, kept) again = Greater(top, half) scores = Compress(top, again)
    size = Size(boxes) none = Equal(size, zero)
    best = If(none) <
        then_branch = t () => (int64[] empty) { empty = ConstantOfShape<value=int64[1]{0}>(i0) },
        else_branch = e () => (int64[] chosen) {
            stack = Unsqueeze(boxes, i0) classes = Unsqueeze(scores, front)
            triples = NonMaxSuppression(stack, classes, end, third)
            chosen = Gather<axis=1>(triples, two)
        }>
    first = Slice(best, i0, i3) a = Gather(boxes, first) b = Gather(scores, first)
    c = Unsqueeze(b, i1) y = Concat<axis=1>(a, c)
"""
# Its boxes are two selections joined, as in an SSD.
TWO_CLASSES = DETECTOR.replace(
    "boxes = Gather(all, kept) again = Greater(top, half) scores = Compress(top, again)",
    "low = Less(top, third) more = NonZero(low) others = Squeeze(more, i0) "
    "two_sets = Concat<axis=0>(kept, others) boxes = Gather(all, two_sets) "
    "scores = Gather(top, two_sets)",
)


def with_data(body):
    extra = {"front": np.array([0, 1]), "half": np.float32(0.5)}
    graph = f"g (float[1, 4, seq] x) => (float[] y) {{ {DATA} {body} }}"
    return parse(graph, 21, **WEIGHTS, **extra)


@pytest.mark.parametrize(
    ("body", "dims"),
    [
        (DETECTOR, {}),
        (TWO_CLASSES, {}),
        ("y = Compress<axis=2>(x, mask)", {}),
        ("y, a = TopK(x, k)", {}),
        ("a = Slice(table, i0, k, i2) b = Slice(table, i0, k, i2) y = Add(a, b)", {}),
        ("y = Slice(x, k, m1, i2, i2)", {}),
        ("a = Neg(k) y = Slice(x, a, start, i2, m1)", {}),
        ("a = Cast<to=1>(scalar) y = Range(third, a, half)", {"steps": "0..8"}),
        (
            "a = Concat<axis=0>(i2, k, n) b = ConstantOfShape(a) c = Range(zero, scalar, one)"
            " d = Cast<to=1>(c) e = Unsqueeze(d, i1) y = Add(b, e)",
            {"frames": "0..4"},
        ),
    ],
)
def test_a_computed_length_has_the_size_that_the_data_gives(body, dims):
    model = with_data(body)
    check_at_all_lengths(model, normalize_open(model, seq="1..30", **dims))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Conv(x, w) y = Conv<strides=[2]>(a, w)", r"'a' \(Conv\).* Pass --dim seq=5\.\.9\.$"),
        ("a = Slice(table, i0, i5, i2) b = Slice(a, i0, n, i2) y = Add(x, b)", r"seq=1\.\.5\.$"),
        ("a = Concat<axis=0>(i4, m1, i2) y = Reshape(x, a)", r"don't always divide.* seq=8\.$"),
        ("y = Add(x, v)", r"are seq and 4\. Pass --dim seq=4\.$"),
        ("y = Gather<axis=2>(x, two)", r"Pass --dim seq=3\.\.9\.$"),
        ("y = Squeeze(x)", r"Pass --dim seq=2\.\.9\.$"),
        ("a = Unsqueeze(x, i3) y = DFT(a)", r"\(DFT\): .*'seq' can't pass.* Pass --dim seq=9\.$"),
        ("y = ConstantOfShape(k)", r"'y' \(ConstantOfShape\): .* with --dim y=LOW\.\.HIGH"),
        (
            "a = Equal(n, i1) y = If(a) <then_branch = t () => (float[] b) { b = Squeeze(x, i0) },"
            " else_branch = e () => (float[] c) { c = Abs(x) }>",
            r"branches on a run-time length.* Pass --dim seq=2\.\.9\.$",
        ),
    ],
)
def test_a_layer_that_fails_at_some_lengths_is_refused_with_flags_that_work(body, message):
    with pytest.raises(BlockedError, match=message):
        normalize_open(with_data(body), seq="1..9")


def test_a_range_that_is_too_large_to_try_is_narrowed_too():
    model = parse("g (float[1, 4, n] x) => (float[] y) { y = Conv(x, w) }", w=WEIGHTS["w"])
    with pytest.raises(BlockedError, match=r"Pass --dim n=3\.\.9000000"):
        normalize_open(model, n="1..9000000")


def test_two_lengths_that_must_be_equal_can_be_given_one_name():
    model = parse("g (float[n] a, float[?] b) => (float[] y) { y = Add(a, b) }")
    with pytest.raises(BlockedError, match="give their axes one name in --shape"):
        normalize_open(model, "b=m", n="1..5", m="1..5")
    check_at_all_lengths(model, normalize_open(model, "b=n", n="1..5"))


@pytest.mark.parametrize(
    ("shape", "dims", "message"),
    [
        (None, {"seq": "9..2"}, "is empty"),
        (None, {"seq": "1.."}, r"like --dim batch=4 or seq=1\.\.256"),
        (None, {"seq": "-1..4"}, "can't read --dim"),
        (None, {"sq": "1..4"}, "names 'sq', but the named dimensions are 'seq'"),
        (None, {"seq": "1..4", "frames": "1..4"}, "names 'frames'"),
        ("x=1,4,t", {"seq": "1..4"}, "add --dim t=N or --dim t=LOW..HIGH"),
        ("x=1,t,t", {"t": "1..4"}, "contradicts axis 1"),
        ("x=1,4,4", {"seq": "1..4"}, "disagree on the dimension 'seq'"),
    ],
)
def test_bad_ranges_and_names_are_usage_errors(shape, dims, message):
    with pytest.raises(UsageError, match=message):
        normalize_open(with_data("y = Relu(x)"), shape, **dims)
