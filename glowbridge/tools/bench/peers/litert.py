"""Sets up LiteRT (TensorFlow Lite) as a peer for `bench`, with its default XNNPACK delegate."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from glowbridge.core.arrays import Arrays
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.tools.bench.peers.peer import BenchCase, Peer
from glowbridge.tools.bench.timers import timer_of

_SCHEMA_VERSION = 3


def prepare(case: BenchCase) -> Peer:
    assert case.tflite is not None
    model = _interpreter(case.tflite.read_bytes(), case.threads)
    empty = _interpreter(_empty_model())
    feeds = case.feeds
    for name, port in _paired(feeds, model.get_input_details(), "inputs").items():
        model.set_tensor(port["index"], feeds[name].reshape(port["shape"]))
    model.invoke()
    expected = case.opened.session.run(feeds)
    outputs = {
        name: model.get_tensor(port["index"]).reshape(expected[name].shape)
        for name, port in _paired(expected, model.get_output_details(), "outputs").items()
    }
    name = f"LiteRT {version('ai-edge-litert')}"
    return Peer(name, timer_of(model.invoke), timer_of(empty.invoke), outputs)


def _interpreter(contents: bytes, threads: int = 1) -> Any:
    litert = import_module("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(model_content=contents, num_threads=threads)
    interpreter.allocate_tensors()
    return interpreter


def _paired(arrays: Arrays, ports: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    """Match arrays to LiteRT's tensors: by name if the names agree, and otherwise in order."""
    if len(ports) != len(arrays):
        raise RunError(f"its file has {len(ports)} {what}, and the model has {len(arrays)}")
    named = {port["name"]: port for port in ports}
    return named if named.keys() == arrays.keys() else dict(zip(arrays, ports, strict=True))


def _empty_model() -> bytes:
    """Build a model whose one input is its output, to measure the cost of a call."""
    schema = import_module("ai_edge_litert.schema_py_generated")
    graph = schema.SubGraphT(tensors=[schema.TensorT(shape=[1])], inputs=[0], outputs=[0])
    model = schema.ModelT(_SCHEMA_VERSION, [], [graph], buffers=[schema.BufferT()])
    builder = import_module("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
