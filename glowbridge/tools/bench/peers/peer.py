"""What every peer is given, and what it gives."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from glowbridge.bundle.manifest import Memory
from glowbridge.core.arrays import Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.tools.bench.timers import Timer
from glowbridge.verify.references.loading import ReferenceSession

EMPTY_INPUTS = {"x": np.zeros(1, np.float32)}


@dataclass(frozen=True)
class BenchCase:
    loaded: LoadedModel
    opened: ReferenceSession  # the model as given, or the nearest to it that ONNX Runtime loads
    inputs: Arrays  # the bundle's, with its state
    tflite: Path | None  # the same model for LiteRT

    @property
    def feeds(self) -> Arrays:
        """The inputs of the opened model."""
        return self.opened.session.select(self.opened.feeds(self.loaded, self.inputs))


@dataclass(frozen=True)
class Peer:
    name: str
    model: Timer
    empty: Timer | None = None  # a model that does nothing: the cost of calling it from Python
    outputs: Arrays | None = None  # named as the model's, where they have yet to be checked
    memory: Memory | None = None  # of a peer that is a bundle too


def empty_model() -> ModelProto:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "empty", [x], [y])
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
