"""Products that skip a masked operand, against NumPy."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import glowbridge

HEADS, ROWS, POSITIONS, WIDTH = 2, 3, 19, 21
SHAPES = {
    "query": (HEADS, ROWS, WIDTH),
    "weights": (HEADS, ROWS, POSITIONS),
    "store": (POSITIONS, HEADS, WIDTH),
}


def both_products():
    def tensor(name, shape=None, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    nodes = [
        helper.make_node("Where", ["mask", "store", "zero"], ["kept"]),
        helper.make_node("Transpose", ["kept"], ["keys"], perm=[1, 2, 0]),
        helper.make_node("Transpose", ["kept"], ["values"], perm=[1, 0, 2]),
        helper.make_node("MatMul", ["query", "keys"], ["scores"]),
        helper.make_node("MatMul", ["weights", "values"], ["mixed"]),
    ]
    inputs = [*map(tensor, SHAPES, SHAPES.values())]
    inputs.append(tensor("mask", (POSITIONS, 1, 1), TensorProto.BOOL))
    zero = numpy_helper.from_array(np.float32(0), "zero")
    graph = helper.make_graph(nodes, "net", inputs, [tensor("scores"), tensor("mixed")], [zero])
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])


def test_any_mask_gives_the_plain_product_even_of_infinities_and_nans():
    bundle, random = glowbridge.compile(both_products()), np.random.default_rng(0)
    source = (bundle.path / "net.layers.inc").read_text()
    assert "masked_columns(" in source and "masked_depth(" in source
    for share in np.linspace(0, 1, 30):
        given = {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
        for array in given.values():
            array.flat[random.integers(array.size, size=2)] = np.inf, np.nan
        mask = random.random((POSITIONS, 1, 1)) < share
        kept, outputs = np.where(mask, given["store"], 0), bundle.run(given, mask=mask)
        for name, formula, a in (
            ("scores", "hrw,phw->hrp", given["query"]),
            ("mixed", "hrp,phw->hrw", given["weights"]),
        ):
            np.testing.assert_allclose(outputs[name], np.einsum(formula, a, kept), atol=1e-5)
