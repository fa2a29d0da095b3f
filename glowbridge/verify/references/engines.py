"""Loads an ONNX model into the engine that runs the references.

The engine is ONNX Runtime by default. It is `onnx.reference` where ONNX Runtime can't run the
model, and both when a failure is cross-checked.
"""

from collections.abc import Callable
from contextlib import suppress

import onnx

from glowbridge.graph.loaded_model import Engine
from glowbridge.graph.network import SHAPE_AS_DECLARED, Network, shape_of
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.verify.references.onnx_reference.evaluator import CrossCheckEvaluator, Evaluator
from glowbridge.verify.references.seeded import SeededSession, random_layers

ONNX_RUNTIME, ONNX_REFERENCE = "ONNX Runtime", "onnx.reference"  # Reports use these names.
EngineSession = Session | Evaluator | CrossCheckEvaluator | SeededSession


def load(model: onnx.ModelProto, engine: Engine, network: Network) -> EngineSession:
    if network.noise and random_layers(model, network.noise):
        return SeededSession(model, network.noise, lambda edited: load(edited, engine, network))
    if engine == "onnxruntime":
        return Session(model)
    sizes = {
        str(node.name): shape_of(node.outputs[0])[2:]
        for node in network.model.graph.all_nodes()
        if SHAPE_AS_DECLARED in node.metadata_props
    }
    return (Evaluator if engine == "onnx.reference" else CrossCheckEvaluator)(model, sizes)


def engine_name(engine: Engine) -> str:
    return ONNX_RUNTIME if engine == "onnxruntime" else ONNX_REFERENCE


def open_normalized(network: Network, engine: Engine) -> EngineSession:
    """Load the normalized model, falling back to `onnx.reference` if `engine` can't.

    This model went through the same passes as the bundle, so it is never the only reference.
    """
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
    threads: int = 1,
) -> Session:
    """Load a network into ONNX Runtime, with its recurrent layers unrolled if necessary."""
    try:
        return Session(export(network), optimize=optimize, threads=threads)
    except RunError:  # ONNX Runtime lacks some forms of the recurrent layers.
        return Session(export(unroll(network)), optimize=optimize, threads=threads)
