"""Tests that the reference sums 8-bit products exactly, for any mix of signed and unsigned."""

import itertools

import numpy as np
import pytest
from onnx import parser

from glowbridge.graph.onnx_runtime.session import Session

TYPES = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")]
LAYERS = {
    "MatMulInteger": "y = MatMulInteger(a, b)",
    "ConvInteger": "y = ConvInteger(a, b)",
    "QLinearMatMul": "q = QLinearMatMul(a, one, az, b, one, bz, wide, az) y = Cast<to=6>(q)",
    "QLinearConv": "q = QLinearConv(a, one, az, b, one, bz, wide, az) y = Cast<to=6>(q)",
}


@pytest.mark.parametrize(("layer", "types"), list(itertools.product(LAYERS, TYPES)))
def test_the_reference_sums_the_largest_products_exactly(layer, types):
    a, b = (np.full((32, 32, 32, 1), np.iinfo(kind).max, kind) for kind in types)
    if "MatMul" in layer:
        a, b = a[0, :, :, 0], b[0, :, :, 0]
    else:
        b = b[:, :, :1]
    dims = ",".join("?" * a.ndim)
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        g ({types[0]}[{dims}] a, {types[1]}[{dims}] b) => (int32[{dims}] y)
        <float one = {{1}}, float wide = {{16384}}, {types[0]} az = {{0}}, {types[1]} bz = {{0}}>
        {{ {LAYERS[layer]} }}""")
    exact = 32 * int(a.max()) * int(b.max())
    expected = round(exact / 16384) if layer.startswith("QLinear") else exact
    assert (Session(model).run({"a": a, "b": b})["y"] == expected).all()
