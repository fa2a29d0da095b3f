"""Layers that treat each position alone compute only the position that is read later."""

import numpy as np
import pytest
from support.graphs import noise, normalize_checked, parse

from glowbridge.graph.values import input_shape

WEIGHTS = {
    "w": noise(4, 4),
    "b": noise(4),
    "each": noise(5, 4),
    "mix": noise(5, 5),
    "first": np.int64(0),
    **{name: np.int64([n]) for name, n in [("one", 1), ("two", 2), ("last", -1), ("end", 2**62)]},
}
LAYERS = "m = MatMul(x, w) a = Add(m, x) n = LayerNormalization(a, b) h = MatMul(n, w)"
FIRST = "y = Gather<axis = 1>(h, first)"


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        (f"{LAYERS} {FIRST}", [1, 1]),
        (f"{LAYERS} y = Gather<axis = -2>(h, last)", [1, 1]),
        (f"{LAYERS} y = Slice(h, last, end, one)", [1, 1]),
        (f"{LAYERS} y = Slice(h, one, two, one)", [1, 1]),
        (f"m = MatMul(x, w) r = ReduceMean<axes = [2]>(m) h = Div(m, r) {FIRST}", [1]),
        (f"{LAYERS} y = Slice(h, two, end, one)", [5, 5]),
        (f"{LAYERS} y = Gather<axis = 2>(h, first)", [5, 5]),
        (f"{LAYERS} g = Gather<axis = 1>(h, two) y = Add(g, m)", [5, 1]),
        (f"m = MatMul(x, w) r = ReduceMean<axes = [1]>(m) h = Sub(m, r) {FIRST}", [5]),
        (f"m = MatMul(x, w) h = MatMul(mix, m) {FIRST}", [5, 5]),
        (f"m = MatMul(x, w) h = Add(m, each) {FIRST}", [5]),
    ],
)
def test_products_keep_only_the_rows_that_are_read(body, rows):
    model = parse(f"g (float[2, 5, 4] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    graph = normalize_checked(model).model.graph
    assert [input_shape(node)[-2] for node in graph if node.op_type == "MatMul"] == rows
