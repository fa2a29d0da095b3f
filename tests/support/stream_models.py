"""Small whole-signal models, for the tests of a stream's interface and its verification."""

import numpy as np
import onnxruntime
from support.open_models import parsed


def _weights(**shapes):
    random = np.random.default_rng(0)
    return {k: (0.4 * random.standard_normal(x)).astype(np.float32) for k, x in shapes.items()}


def strided_model(length="time"):
    """Its multiple is 2. `y` has half the rate of `x`, and a delay of more than one block."""
    text = f"""net (float[1, 1, {length}] x) => (float[1, 2, ?] y, float[1, 3, ?] near) {{
        near = Conv <pads = [1, 1]> (x, first)
        a = Tanh(near)
        b = Conv <strides = [2], pads = [2, 0]> (a, second)
        y = Conv <dilations = [5], pads = [5, 5]> (b, third)
    }}"""
    return parsed(text, **_weights(first=(3, 1, 3), second=(4, 3, 4), third=(2, 4, 3)))


def fixed_model():
    """A causal model whose constants fix it to 8 positions, fewer than its receptive field."""
    text = """net (float[1, 8] x) => (float[1, 8] y) <
        int64[3] image = {1, 1, 8}, int64[2] flat = {1, 8},
        int64[1] zero = {0}, int64[1] end = {8}, int64[1] time = {2}> {
        a = Reshape(x, image)
        b = Conv <dilations = [6], pads = [12, 12]> (a, first)
        c = Slice(b, zero, end, time)
        d = Conv <pads = [1, 0]> (c, second)
        y = Reshape(d, flat)
    }"""
    return parsed(text, **_weights(first=(2, 1, 3), second=(1, 2, 2)))


def classifier():
    """It scores 16 positions."""
    text = """net (float[1, 1, 16] x) => (float[1, 3, 1] y) {
        a = Conv(x, first)
        b = Relu(a)
        c = Conv <dilations = [2]> (b, second)
        y = GlobalAveragePool(c)
    }"""
    return parsed(text, **_weights(first=(4, 1, 3), second=(3, 4, 3)))


def signal(length, seed=0):
    return np.random.default_rng(seed).standard_normal((1, 1, length)).astype(np.float32)


def original(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(names, {"x": x}), strict=True))
