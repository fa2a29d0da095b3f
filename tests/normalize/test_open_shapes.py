"""Shape inference with run-time lengths, compared with the shapes that ONNX Runtime computes."""

import random
import re

import numpy as np
import pytest
from support.graphs import noise, parse
from support.open_shapes import check_at_all_lengths, normalize_open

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
    "both": noise(2, 12, 4),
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
    "a = Min(n, i3) y, b = TopK(x, a)",
    "a = Greater(n, i2) b = Where(a, i2, n) y = Slice(x, i0, b, i2)",
    "a = Sub(n, i1) b = Gather<axis=2>(x, a) y = Add(x, b)",
    "a = Equal(n, i0) y = If(a) <then_branch = t () => (float[] b) { b = Neg(x) },"
    " else_branch = e () => (float[] c) { c = Abs(x) }>",
    "a = Transpose<perm=[2,0,1]>(x) b = LSTM<hidden_size=4>(a, gates, gates) c = Squeeze(b, i1)"
    " y = Transpose<perm=[1,2,0]>(c)",
    "a = Transpose<perm=[2,0,1]>(x)"
    ' b = GRU<hidden_size=4, direction="bidirectional">(a, both, both)'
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
