"""The interface of a peer runtime: its `prepare` takes a `BenchCase` and returns a `Peer`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from glowbridge.bundle.manifest import Memory
from glowbridge.core.arrays import Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.tools.bench.timers import Timer
from glowbridge.verify.references.loading import ReferenceSession

EMPTY_INPUTS = {"x": np.zeros(1, np.float32)}


@dataclass(frozen=True)
class BenchCase:
    """The model and the inputs that every peer is timed on."""

    loaded: LoadedModel
    opened: ReferenceSession  # The model as given, or the nearest form that ONNX Runtime loads.
    inputs: Arrays  # The bundle's inputs, including its state.
    tflite: Path | None  # The same model, for LiteRT.
    threads: int = 1

    @property
    def session(self) -> Session:
        assert isinstance(self.opened.session, Session)  # Only ONNX Runtime is timed.
        return self.opened.session

    @property
    def feeds(self) -> Arrays:
        """The inputs of the opened model."""
        return self.session.select(self.opened.feeds(self.loaded, self.inputs))


@dataclass(frozen=True)
class Peer:
    """A runtime that is ready to be timed."""

    name: str
    model: Timer
    empty: Timer | None = None  # It times an empty model, which is the overhead of a Python call.
    outputs: Arrays | None = None  # Its results by the model's names, if they still need checking.
    memory: Memory | None = None  # It is set for a peer that is a bundle too.


def empty_model() -> ModelProto:
    """Build a model of one Identity node, to measure the cost of a call."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "empty", [x], [y])
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
