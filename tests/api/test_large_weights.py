"""Large weights live in a scratch file during a compile, which must not show in any result."""

import gc
import tracemalloc

import numpy as np
import onnx
import pytest
from support.backend import Net

import glowbridge
from glowbridge.graph import weight_store as storage
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.wire_format import serialize_with_weights
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

WIDTH = 256


@pytest.fixture(autouse=True)
def every_store_is_large(monkeypatch):
    monkeypatch.setattr(storage, "_LARGE_STORE_BYTES", 1)


def dense_layers(count):
    net = Net()
    x = net.input(1, WIDTH)
    for _ in range(count):
        weights = net.node("Transpose", net.noise(WIDTH, WIDTH) / 16)
        x = net.node("Tanh", net.node("Add", net.node("MatMul", x, weights), net.noise(WIDTH)))
    return net


def test_a_stored_model_serializes_to_the_same_bytes():
    model = dense_layers(3).model()
    model.graph.doc_string = model.doc_string = "This field comes after the spliced one."
    expected = model.SerializeToString(deterministic=True)
    with storage.weight_store():
        stored = storage.with_weights_stored(model)
        assert stored.ByteSize() < len(expected) / 100
        assert serialize_with_weights(stored) == expected
    assert model.SerializeToString(deterministic=True) == expected


def test_a_normalized_network_holds_no_weights():
    net = dense_layers(16)
    expected = Session(net.model()).run(net.feeds)
    with storage.weight_store():
        stored = storage.with_weights_stored(net.model())
        tracemalloc.start()
        network = normalize(stored, ModelOptions())
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        actual = Session(to_onnx(network)).run(net.feeds)
    assert held < 16 * 4 * WIDTH**2 / 4
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=1e-5)


def test_the_bundle_keeps_a_whole_reference(tmp_path):
    model = dense_layers(2).model()
    glowbridge.compile(model, output=tmp_path, name="net", quantize="weights")
    assert onnx.load(tmp_path / "net.reference.onnx", load_external_data=False) == model
    onnx.checker.check_model(tmp_path / "net.quantized.onnx")


def test_weights_of_the_wrong_length_are_named(tmp_path):
    model = dense_layers(1).model()
    model.graph.initializer[0].raw_data += b"four"
    with pytest.raises(glowbridge.GlowbridgeError, match=r"(?s)'w0'.*doesn't match its shape"):
        glowbridge.compile(model, output=tmp_path)
