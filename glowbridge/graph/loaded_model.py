"""Defines `LoadedModel`, which pairs the user's model with its normalized network.

The pipeline compiles the network, and verification compares the bundle with the user's model.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.network import Network, shape_of
from glowbridge.graph.source import Source
from glowbridge.graph.values import dtype_of, name_of
from glowbridge.options import ModelOptions

Layout = tuple[np.dtype[Any], tuple[int, ...]]  # An open axis has an `Extent` for its size.
# The engine that runs an ONNX model as the reference. "cross-check" runs `onnx.reference` as a
# check on ONNX Runtime.
Engine = Literal["onnxruntime", "onnx.reference", "cross-check"]


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to compile and to verify.

    Reference results come from `source`. The network gives the types and shapes of the inputs, the
    outputs and the state.
    """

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
        """Maps each state input to its value after a reset."""
        return {state.input: state.reset for state in self.network.states}

    @property
    def lifted(self) -> set[str]:
        """Names the state inputs that normalize added, and that the user's model doesn't have."""
        return {state.input for state in self.network.states if state.lifted_from is not None}

    def carry(self, outputs: Arrays) -> dict[str, Array]:
        """Returns the state inputs for the step after the one that gave `outputs`."""
        return {state.input: outputs[state.output] for state in self.network.states}

    def to_model_layout(self, arrays: Arrays) -> dict[str, Array]:
        """Undoes `--layout nhwc`, so that the user's model can take the bundle's arrays."""
        return self._with_channels_moved(arrays, -1, 1)

    def to_bundle_layout(self, arrays: Arrays) -> dict[str, Array]:
        """Applies `--layout nhwc` to arrays that are in the layout of the user's model."""
        return self._with_channels_moved(arrays, 1, -1)

    def _with_channels_moved(self, arrays: Arrays, start: int, end: int) -> dict[str, Array]:
        """Avoids the compiler's own permutations, so that verification can catch a wrong one."""
        images = self.network.channels_last
        return {
            name: np.moveaxis(array, start, end) if name in images and array.ndim == 4 else array
            for name, array in arrays.items()
        }


def _layouts(values: Iterable[ir.Value]) -> dict[str, Layout]:
    return {name_of(value): (dtype_of(value), shape_of(value)) for value in values}
