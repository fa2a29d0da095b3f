"""Unrolled LSTM, GRU and RNN layers give the same results as ONNX Runtime's."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support.graphs import assert_close, noise, operators, run, run_network

from glowbridge.core.errors import BlockedError
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATION_COUNTS = {"LSTM": 3, "GRU": 2, "RNN": 1}
PARAMETER_COUNTS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["HardSigmoid", "Affine", "ScaledTanh"], 2),
}


def layer(kind, feeds, weights, outputs, **attributes):
    slots = ["x", "w", "r", "b", "lengths", "h", "c", "p"][: 8 if kind == "LSTM" else 6]
    names = [name if name in feeds | weights else "" for name in slots]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(kind, names, outputs, hidden_size=weights["r"].shape[2], **attributes)],
        "layer",
        inputs,
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in outputs
            if name
        ],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 14)])


def draw_layer(kind, seed):
    rng = np.random.default_rng(seed)
    direction = ["forward", "reverse", "bidirectional"][seed % 3]
    count = 2 if direction == "bidirectional" else 1
    steps, batch, features, hidden = map(int, rng.integers(1, 5, 4))
    rows = GATES[kind] * hidden
    feeds = {"x": noise(steps, batch, features, seed=seed)}
    weights = {"w": noise(count, rows, features, seed=1), "r": noise(count, rows, hidden, seed=2)}
    optional = {
        "b": noise(count, 2 * rows),
        "lengths": rng.integers(0, steps + 1, batch, np.int32),
        "h": noise(count, batch, hidden, seed=3),
    }
    attributes = {"direction": direction}
    if kind == "LSTM":
        optional |= {"c": noise(count, batch, hidden, seed=4), "p": noise(count, 3 * hidden)}
        attributes["input_forget"] = int(rng.random() < 0.3)
    if kind == "GRU":
        attributes["linear_before_reset"] = int(rng.integers(2))
    for name, array in optional.items():
        [feeds, weights, {}][rng.integers(3)][name] = array
    if rng.random() < 0.4:
        attributes["clip"] = 0.5
    if rng.random() < 0.6:
        # ONNX Runtime's RNN reads one alpha and beta for each direction, whether used or not.
        pool = [
            name for name, n in PARAMETER_COUNTS.items() if kind != "RNN" or count == 1 or n == 2
        ]
        names = [str(name) for name in rng.choice(pool, ACTIVATION_COUNTS[kind] * count)]
        attributes["activations"] = names
        for key in ("activation_alpha", "activation_beta"):
            attributes[key] = rng.uniform(0.1, 0.6, len(names)).tolist()
    outputs = ["y", "y_h", "y_c"][: 3 if kind == "LSTM" else 2]
    wanted = rng.integers(len(outputs))
    outputs = [
        name if at == wanted or rng.random() < 0.7 else "" for at, name in enumerate(outputs)
    ]
    return feeds, weights, outputs, attributes


@pytest.mark.parametrize("seed", range(45))
@pytest.mark.parametrize("kind", GATES)
def test_unrolled_layers_equal_onnx_runtime(kind, seed):
    feeds, weights, outputs, attributes = draw_layer(kind, seed)
    model = layer(kind, feeds, weights, outputs, **attributes)
    expected = run(model, feeds)
    if seed % 2:
        # ONNX Runtime lacks layout=1, so the same layer is given transposed tensors.
        feeds, weights = (
            {k: a.swapaxes(0, 1).copy() if k in "xhc" else a for k, a in tensors.items()}
            for tensors in (feeds, weights)
        )
        model = layer(kind, feeds, weights, outputs, layout=1, **attributes)
        expected = {k: np.moveaxis(a, -2, 0) for k, a in expected.items()}
    unrolled = unroll(normalize(model, ModelOptions()))
    assert kind not in operators(unrolled)
    assert_close(run_network(unrolled, feeds), expected)


def gru(steps):
    weights = {"w": noise(1, 96, 8), "r": noise(1, 96, 32)}
    return normalize(layer("GRU", {"x": noise(steps, 1, 8)}, weights, ["y"]), ModelOptions())


def test_steps_share_weights_and_the_argument_is_unchanged():
    network = gru(20)
    before = to_onnx(network)
    unrolled = unroll(network)
    assert to_onnx(network) == before
    assert unrolled.states == network.states
    assert operators(unrolled).count("MatMul") == 1 + 2 * 20
    sizes = [value.const_value.size for value in unrolled.model.graph.initializers.values()]
    assert sum(size for size in sizes if size > 32) == 96 * (8 + 32)


def test_too_many_steps_are_refused():
    with pytest.raises(BlockedError, match=r"layer 'y'.*limit of 4,096"):
        unroll(gru(4097))
