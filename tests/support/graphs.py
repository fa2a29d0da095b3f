"""Builds small ONNX models from text, and runs them under ONNX Runtime as the oracle."""

import numpy as np
import onnx
import onnxruntime

from glowbridge.graph.serialization import to_onnx
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions


def parse(text, opset=17, **weights):
    """A model from a graph in ONNX's text syntax, with `weights` as its initializers."""
    imports = f'"" : {opset}, "local" : 1, "vendor" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for name, content in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(content), name))
    return model


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.6, shape).astype(np.float32)


def run(model, feeds):
    """The outputs by name, with graph optimization off. Spare feeds are ignored."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    return {value.name: array for value, array in zip(session.get_outputs(), results, strict=True)}


def run_network(network, feeds):
    """Run a network as plain ONNX. State that isn't fed starts from its reset value."""
    model = to_onnx(network)
    onnx.checker.check_model(model, full_check=True)
    return run(model, {state.input: state.reset for state in network.states} | feeds)


def draw_inputs(network, seed=0):
    """Noise for each input that the model itself has."""
    lifted = {state.input for state in network.states if state.lifted_from}
    return {
        value.name: noise(*value.shape, seed=100 * seed + index).astype(value.dtype.numpy())
        for index, value in enumerate(network.model.graph.inputs)
        if value.name not in lifted
    }


def assert_close(actual, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=1e-4, atol=2e-5, err_msg=name, strict=True
        )


def normalize_checked(model, **options):
    """Normalize, and assert that results and shapes are those of the untouched model."""
    before = model.SerializeToString()
    network = normalize(model, ModelOptions(**options))
    assert model.SerializeToString() == before
    feeds = draw_inputs(network)
    constants = {name: np.asarray(value) for name, value in options.get("constants", {}).items()}
    actual = run_network(network, feeds)
    assert_close(actual, run(model, feeds | constants))
    for value in network.model.graph.outputs:
        assert value.shape == actual[value.name].shape
    return network


def operators(network):
    return [node.op_type for node in network.model.graph]
