"""Sets up OpenVINO as a peer for `bench`, in float32 and with every shape fixed."""

import sys
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

from onnx import ModelProto

from glowbridge.core.arrays import Arrays
from glowbridge.graph.serialization import to_onnx
from glowbridge.tools.bench.peers.peer import EMPTY_INPUTS, BenchCase, Peer, empty_model
from glowbridge.tools.bench.timers import Timer, timer_of

_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",
    "ENABLE_CPU_PINNING": False,
}
# Importing OpenVINO's model converter reports the import to Intel. The runtime works without it.
_NEVER_IMPORTED = ("openvino.tools.ovc", "openvino_telemetry")


def prepare(case: BenchCase) -> Peer:
    proto = case.opened.model or to_onnx(case.loaded.network)
    model, outputs = compiled_timer(proto, case.feeds, case.threads)
    empty, _ = compiled_timer(empty_model(), EMPTY_INPUTS)
    return Peer(f"OpenVINO {version('openvino')}", model, empty, outputs)


def _import_runtime() -> Any:
    for name in _NEVER_IMPORTED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    return import_module("openvino")


def compiled_timer(proto: ModelProto, inputs: Arrays, threads: int = 1) -> tuple[Timer, Arrays]:
    core = _import_runtime().Core()
    model = core.read_model(proto.SerializeToString())
    taken = {name: inputs[name] for port in model.inputs for name in port.names & inputs.keys()}
    model.reshape({name: list(array.shape) for name, array in taken.items()})
    settings = _SETTINGS | {"INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    results = request.infer(taken).to_tuple()
    names = (value.name for value in proto.graph.output)
    timer = timer_of(partial(request.infer, share_outputs=True))
    return timer, dict(zip(names, results, strict=True))
