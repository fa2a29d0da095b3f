"""Tests the NumPy integer reference against ONNX Runtime, with no bundle involved."""

import numpy as np
import pytest
from support.graphs import parse, run

from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions
from glowbridge.verify.quantized.integer_reference import IntegerReference

LAYERS = [
    "Conv<group=2, pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(a, k)",
    'Conv<group=2, auto_pad="SAME_UPPER", strides=[2,3]>(a, k)',
    'Conv<group=2, auto_pad="SAME_LOWER", strides=[3,2]>(a, k)',
    "AveragePool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,0,1], ceil_mode=1>(a)",
    "AveragePool<kernel_shape=[2,3], pads=[1,1,0,1], count_include_pad=1>(a)",
    "ReduceMean<axes=[1,3], keepdims=0>(a)",
    "MatMul(a, m)",
    "Mul(a, row)",
    "Sub(a, row)",
    "Softmax<axis=1>(a)",
    "Tanh(a)",
    "MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(a)",
    "ReduceMax<axes=[2]>(a)",
    "Resize(a, , doubling)",
    "DepthToSpace<blocksize=2>(a)",
    "Pad(a, margins)",
    "Concat<axis=1>(a, a)",
]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_within_one_step(layer, dtype):
    random, low = np.random.default_rng(0), np.iinfo(dtype).min

    def draw(*shape):
        return random.integers(low, low + 256, shape).astype(dtype)

    text = f"""net ({dtype}[2,4,7,8] x) => ({dtype}[] y) {{
        a = DequantizeLinear(x, coarse, zero)
        k = DequantizeLinear(kq, fine, zero)
        m = DequantizeLinear(mq, fine, zero)
        row = DequantizeLinear(rowq, fine, zero)
        real = {layer}
        y = QuantizeLinear(real, result, zero) }}"""
    scales = dict(zip(("coarse", "fine", "result"), np.float32([0.011, 0.002, 0.007]), strict=True))
    weights = {"kq": draw(6, 2, 3, 2), "mq": draw(8, 5), "rowq": draw(8)}
    weights |= {"doubling": np.float32([1, 1, 2, 2]), "margins": np.int64([0, 0, 1, 0, 0, 0, 0, 2])}
    model = parse(text, zero=np.array(low + 120, dtype), **scales, **weights)
    feeds = {"x": draw(2, 4, 7, 8)}
    ours = IntegerReference(normalize(model, ModelOptions()), ()).run(feeds)["y"]
    theirs = run(model, feeds)["y"]
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert len(np.unique(theirs)) > 8
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.05
