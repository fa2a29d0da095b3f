"""Min-max calibration: runs the float model on samples, and records each tensor's range."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.quantization.quant_utils import compute_scale_zp

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.network import Network
from glowbridge.graph.protos import expose
from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.values import name_of
from glowbridge.quantize.execution import open_model, run_samples

_LOWEST, _HIGHEST = np.array(-128, np.int8), np.array(127, np.int8)
_MAX_RANGE = 2.0**60


@dataclass(frozen=True)
class Range:
    """The least and the greatest value of a tensor.

    It always includes zero, which has to be represented exactly for padding.
    """

    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, array: Array) -> Self:
        """Returns the array's range, which is unbounded if it holds a NaN."""
        low, high = float(array.min(initial=0)), float(array.max(initial=0))
        return cls(-math.inf, math.inf) if math.isnan(low) else cls(low, high)

    def __or__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    @property
    def is_bounded(self) -> bool:
        return self.high - self.low < _MAX_RANGE

    @property
    def params(self) -> QuantizationParameters:
        """The asymmetric int8 parameters with the smallest scale that covers the range."""
        low, high = (np.array(end, np.float32) for end in (self.low, self.high))
        zero, scale = compute_scale_zp(low, high, _LOWEST, _HIGHEST, min_real_range=1 / _MAX_RANGE)
        return QuantizationParameters(scale if high > low else 1.0, zero)


def calibrate(network: Network, samples: Iterable[Arrays]) -> dict[str, Range]:
    """Returns the range of each float32 input and activation, by name."""
    graph = network.model.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    ranges = {name_of(v): Range() for v in values if v.name and v.dtype == ir.DataType.FLOAT}

    def with_all_outputs(network: Network) -> onnx.ModelProto:
        model = to_onnx(network)
        inputs = {value.name for value in model.graph.input}
        expose(model.graph, (name for name in ranges if name not in inputs))
        return model

    for inputs, outputs in run_samples(network, open_model(network, with_all_outputs), samples):
        tensors = {**inputs, **outputs}
        for name in ranges:
            ranges[name] |= Range.of(tensors[name])
    return ranges
