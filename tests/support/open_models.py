"""Small models with run-time lengths, for the tests of bundles and their verification."""

import numpy as np
from onnx import numpy_helper, parser


def parsed(text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def sequence_model():
    """Has an inner open axis, two inputs of one length, an optional input and a derived length."""
    random = np.random.default_rng(0)
    shapes = {"table": (10, 8), "w": (8, 24)}
    return parsed(
        """net (int64[2, seq] tokens, float[2, seq, 1] gain, float[2, past, 24] memory)
            => (float[2, ?, 24] joined, float[2, 1, 24] top) <int64[1] time = {1}> {
            embedded = Gather(table, tokens)
            scaled = Mul(embedded, gain)
            projected = MatMul(scaled, w)
            joined = Concat<axis = 1>(memory, projected)
            top = ReduceMax(projected, time)
        }""",
        **{name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()},
    )


SEQUENCE_DIMS = {"seq": "1..45", "past": "0..5"}


def sequence_inputs(seq, past):
    random = np.random.default_rng([seq, past])
    return {
        "tokens": random.integers(0, 10, (2, seq)),
        "gain": random.normal(size=(2, seq, 1)).astype(np.float32),
        "memory": random.normal(size=(2, past, 24)).astype(np.float32),
    }


def threshold_model(threshold):
    """Gives the places of the scores above `threshold`, so its output has a computed length."""
    return parsed(
        """net (float[12] x) => (int64[1, ?] places) {
            scores = Sigmoid(x)
            kept = Greater(scores, threshold)
            places = NonZero(kept)
        }""",
        threshold=np.array(threshold, np.float32),
    )


def ramp_model():
    """Counts up to a number that its input decides, as a synthesizer's frames do."""
    return parsed(
        """net (float[n] x) => (float[frames] ramp) <float zero = {0}, float one = {1}> {
            size = Abs(x)
            total = ReduceSum<keepdims = 0>(size)
            limit = Ceil(total)
            steps = Range(zero, limit, one)
            ramp = Mul(steps, total)
        }"""
    )
