"""Small seeded ONNX models for the tests of verification, the API and the command line."""

import numpy as np
from onnx import helper, numpy_helper

node = helper.make_node


def model_of(nodes, inputs, outputs, weights=None, opset=17):
    """`inputs` and `outputs` map a name to a shape, or to a shape and a type."""

    def declare(name, layout):
        shape, dtype = layout if isinstance(layout, tuple) else (layout, "float32")
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    graph = helper.make_graph(
        nodes,
        "net",
        [declare(*item) for item in inputs.items()],
        [declare(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def random_weights(scale=0.5, **shapes):
    random = np.random.default_rng(0)
    return {k: (scale * random.standard_normal(s)).astype(np.float32) for k, s in shapes.items()}


def dense(x="x", y="y", batch=1):
    nodes = [node("MatMul", [x, "w"], ["product"]), node("Tanh", ["product"], [y])]
    return model_of(nodes, {x: [batch, 4]}, {y: [batch, 3]}, random_weights(w=(4, 3)))


def classifier(lead=0.0):
    """A CNN that ends in a softmax. A large `lead` makes class 0 certain on every input."""
    weights = random_weights(w1=(6, 3, 3, 3), w2=(8, 6, 3, 3), w3=(8, 5), b=(5,), scale=0.3)
    weights["b"][0] += lead
    nodes = [
        node("Conv", ["image", "w1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("Conv", ["r1", "w2"], ["c2"], strides=[2, 2]),
        node("Tanh", ["c2"], ["r2"]),
        node("GlobalAveragePool", ["r2"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "w3", "b"], ["logits"]),
        node("Softmax", ["logits"], ["scores"]),
    ]
    return model_of(nodes, {"image": [1, 3, 12, 12]}, {"scores": [1, 5]}, weights)


def recurrent(kind="LSTM", steps=2, hidden=8, scale=0.5, **attributes):
    """One layer whose state the model doesn't expose."""
    rows = hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    weights = random_weights(scale, W=(1, rows, 3), R=(1, rows, hidden), B=(1, 2 * rows))
    layer = node(kind, ["x", "W", "R", "B"], ["y"], "cell", hidden_size=hidden, **attributes)
    return model_of([layer], {"x": [steps, 1, 3]}, {"y": [steps, 1, 1, hidden]}, weights)


def embedding(rows=50, tokens=3):
    return model_of(
        [node("Gather", ["table", "tokens"], ["vectors"], "embed")],
        {"tokens": ([1, tokens], "int64")},
        {"vectors": [1, tokens, 4]},
        random_weights(table=(rows, 4)),
    )
