"""Loads an ONNX model into whatever runs a subject's references."""

from collections.abc import Callable
from contextlib import suppress

import onnx

from glowbridge.graph.loaded_model import Engine
from glowbridge.graph.network import SHAPE_AS_DECLARED, Network, static_shape
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.verify.references.onnx_reference import CrossCheckEvaluator, Evaluator

ONNX_RUNTIME, ONNX_REFERENCE = "ONNX Runtime", "onnx.reference"  # as reports name them
EngineSession = Session | Evaluator | CrossCheckEvaluator


def load(model: onnx.ModelProto, engine: Engine, network: Network) -> EngineSession:
    if engine == "onnxruntime":
        return Session(model)
    sizes = {
        str(node.name): static_shape(node.outputs[0])[2:]
        for node in network.model.graph.all_nodes()
        if SHAPE_AS_DECLARED in node.metadata_props
    }
    return (Evaluator if engine == "onnx.reference" else CrossCheckEvaluator)(model, sizes)


def name_of_engine(engine: Engine) -> str:
    return ONNX_RUNTIME if engine == "onnxruntime" else ONNX_REFERENCE


def open_normalized(network: Network, engine: Engine) -> EngineSession:
    """The normalized model shares its passes with the bundle, so it is never the only reference."""
    with suppress(RunError):
        if engine == "onnxruntime":
            return open_network(network)
        return load(to_onnx(network), engine, network)
    return load(to_onnx(network), "onnx.reference", network)


def open_network(
    network: Network,
    export: Callable[[Network], onnx.ModelProto] = to_onnx,
    *,
    optimize: bool = False,
) -> Session:
    try:
        return Session(export(network), optimize=optimize)
    except RunError:  # ONNX Runtime lacks some forms of the recurrent layers.
        return Session(export(unroll(network)), optimize=optimize)
