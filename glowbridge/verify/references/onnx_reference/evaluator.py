"""Wraps `onnx.reference` in the interface of an ONNX Runtime `Session`.

`Evaluator` replaces ONNX Runtime, and `CrossCheckEvaluator` runs beside it to check it. Both run
each layer through `layers.py`.
"""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from glowbridge.core.arrays import Array
from glowbridge.graph.onnx_runtime.session import RunError, Session, guarded
from glowbridge.graph.wire_format import serialize_with_weights
from glowbridge.verify.references.onnx_reference.layers import Context, EvaluatorError, Layer
from glowbridge.verify.references.onnx_reference.windows import Sizes


class Evaluator:
    """Runs a model in `onnx.reference`.

    `sizes` lists the layers for which the file declares another output shape than the specification
    gives.
    """

    def __init__(self, model: onnx.ModelProto, sizes: Sizes) -> None:
        context = self._context = Context(sizes)

        # A subclass is needed, since the evaluator instantiates its own class for subgraphs and
        # functions.
        class Nested(ReferenceEvaluator):
            def _load_impl(self, node: onnx.NodeProto, input_types: Any = None) -> Any:
                load = super()._load_impl
                is_call = (node.domain, node.op_type) in self.functions_
                if is_call or any(a.HasField("g") or a.ref_attr_name for a in node.attribute):
                    return load(node, input_types)
                return partial(Layer, load=load, context=context)

        self._evaluator = guarded(lambda: Nested(serialize_with_weights(model)))
        self._inputs = {value.name for value in model.graph.input}
        self.outputs = [value.name for value in model.graph.output]

    def select(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: np.asarray(array) for name, array in arrays.items() if name in self._inputs}

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results = guarded(self._evaluator.run, self.outputs, self.select(arrays))
        finally:
            self._context.check_time()  # A timeout must not be mistaken for a rejected input.
        return dict(zip(self.outputs, results, strict=True))


class CrossCheckEvaluator:
    """Gives the results of `onnx.reference` on exactly the inputs that ONNX Runtime accepts.

    It may not reject such an input or answer it with a NaN, since either would excuse the call that
    failed.
    """

    def __init__(self, model: onnx.ModelProto, sizes: Sizes) -> None:
        self._first = Session(model)
        self.outputs, self.select = self._first.outputs, self._first.select
        try:
            self._second = Evaluator(model, sizes)
        except RunError as refusal:
            raise EvaluatorError(f"onnx.reference can't load the model: {refusal}") from refusal

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        first = self._first.run(arrays)
        try:
            second = self._second.run(arrays)
        except RunError as refusal:
            raise EvaluatorError(f"onnx.reference can't run the model: {refusal}") from refusal
        return {name: _where_finite(array, first[name]) for name, array in second.items()}


def _where_finite(second: Array, first: Array) -> Array:
    """Take `second` where it is finite, and ONNX Runtime's result, `first`, elsewhere."""
    if (
        not isinstance(second, np.ndarray)
        or second.dtype.kind != "f"
        or second.shape != first.shape
    ):
        return second
    # ONNX Runtime masks with the lowest float where the specification has minus infinity.
    is_mask = np.isneginf(second) & (first == np.finfo(first.dtype).min)
    return np.where(np.isfinite(second) | is_mask, second, first)
