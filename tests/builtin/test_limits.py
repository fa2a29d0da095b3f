"""Models that name huge sizes are compiled or refused without holding anything that large."""

import tracemalloc

import numpy as np
import pytest
from support.backend import HOST
from support.graphs import parse

from glowbridge.backends.builtin import compile_network
from glowbridge.core.errors import ModelError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

LONG = 400_000_000


@pytest.fixture(autouse=True)
def _little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def compiled(inputs, body, sizes):
    text = f"g ({inputs}) => (float[] y) {{ {body} }}"
    model = parse(text, sizes=np.array(sizes), zero=np.int64(0))
    return compile_network(normalize(model, ModelOptions()), HOST)


@pytest.mark.parametrize(
    ("inputs", "body", "sizes", "cause"),
    [
        (f"float[{LONG}] a, float[{LONG}] b", "y = Add(a, b)", [], "inputs and outputs take"),
        (
            "float[1] x",
            """a = Expand(x, sizes) b = CumSum(a, zero) c = CumSum(b, zero) d = CumSum(c, zero)
            e = CumSum(d, zero) all = Sum(b, c, d, e) y = ReduceSum(all)""",
            [LONG],
            "activations take",
        ),
        ("float[4] x", 'y = Pad<mode="edge">(x, sizes)', [0, LONG], "longer than the limit"),
        ("float[4] x", 'y = Resize(x, "", "", sizes)', [LONG], "longer than the limit"),
    ],
)
def test_limits_are_refused(inputs, body, sizes, cause):
    with pytest.raises(ModelError, match=cause):
        compiled(inputs, body, sizes)


def test_a_huge_filled_matrix_is_not_stored():
    body = "w = ConstantOfShape<value=float[1]{2}>(sizes) y = MatMul(x, w)"
    assert len(compiled("float[1,8000] x", body, [8000, 8000]).constants) < 1e6
