"""The model that a bundle claims to compute."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.network import Network, static_shape
from glowbridge.graph.source import Source
from glowbridge.graph.values import dtype_of, name_of
from glowbridge.options import ModelOptions

Layout = tuple[np.dtype[Any], tuple[int, ...]]
# What runs ONNX models: ONNX Runtime, `onnx.reference`, or that as a check on ONNX Runtime.
Engine = Literal["onnxruntime", "onnx.reference", "cross-check"]


@dataclass(frozen=True)
class LoadedModel:
    """Results come from `source`. The network tells what its inputs and state look like."""

    source: Source
    options: ModelOptions
    network: Network
    engine: Engine = "onnxruntime"

    @property
    def inputs(self) -> dict[str, Layout]:
        return _layouts(self.network.model.graph.inputs)

    @property
    def outputs(self) -> dict[str, Layout]:
        return _layouts(self.network.model.graph.outputs)

    @property
    def resets(self) -> dict[str, Array]:
        return {state.input: state.reset for state in self.network.states}

    @property
    def lifted(self) -> set[str]:
        """The state inputs that the model as given doesn't have."""
        return {state.input for state in self.network.states if state.lifted_from is not None}

    def carry(self, outputs: Arrays) -> dict[str, Array]:
        """The state inputs of the step that follows the one that gave `outputs`."""
        return {state.input: outputs[state.output] for state in self.network.states}

    def to_model_layout(self, arrays: Arrays) -> dict[str, Array]:
        """The bundle's arrays as the model as given takes them."""
        return self._with_channels_moved(arrays, -1, 1)

    def to_bundle_layout(self, arrays: Arrays) -> dict[str, Array]:
        return self._with_channels_moved(arrays, 1, -1)

    def _with_channels_moved(self, arrays: Arrays, start: int, end: int) -> dict[str, Array]:
        """This doesn't use the compiler's permutations, and so checks them."""
        images = self.network.channels_last
        return {
            name: np.moveaxis(array, start, end) if name in images and array.ndim == 4 else array
            for name, array in arrays.items()
        }


def _layouts(values: Iterable[ir.Value]) -> dict[str, Layout]:
    return {name_of(value): (dtype_of(value), static_shape(value)) for value in values}
