"""Runs one layer on behalf of `onnx.reference`, as accurately as possible.

The layer is computed in float64, and its result is rounded to the model's type. So it has the least
rounding error that the model allows, and overflows where the model does. ONNX Runtime runs the
layers for which `onnx.reference` is slow, is known to be wrong, or has no implementation.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from glowbridge.core.arrays import Array
from glowbridge.graph.onnx_runtime.session import RunError, Session, guarded
from glowbridge.graph.protos import layer_name
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.verify.comparison.perturbed_model import INEXACT_OPERATORS
from glowbridge.verify.references.model_edits import with_oldest_versions
from glowbridge.verify.references.onnx_reference.windows import (
    POOLS,
    WINDOWED,
    Run,
    Sizes,
    run_windows,
)

_SECONDS = 300  # The limit on CPU time for all the calls of one model.
# The most elements in a layer's operands for which `onnx.reference` is the first choice.
_MOST_ELEMENTS, _MOST_IN_PYTHON = 1 << 22, 1 << 12
_LAST_RESORT = 64  # The limits are this many times higher where ONNX Runtime can't run the layer.
# `onnx.reference` loops over the elements of these operators in Python.
_IN_PYTHON = {
    *("ConvTranspose", "Col2Im", "DeformConv", "GridSample", "RoiAlign", "MaxUnpool", "GatherND"),
    *("ScatterElements", "ScatterND", "Scatter", "TensorScatter", "NonMaxSuppression", *POOLS),
}
# `onnx.reference` gets some forms of these wrong, so it runs them only where ONNX Runtime can't.
_UNRELIABLE = {*WINDOWED, *RECURRENT_OPERATORS, "LRN", "BatchNormalization", "Upsample"}
# `onnx.reference` implements these only as they are defined from this opset on.
_FIRST_OPSET = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "Resize": 11}
_IGNORED_IN_RECURRENT = ("clip", "activations", "input_forget")
_LENGTHS, _INITIAL_STATE = 4, (5, 6)  # These are indices of a recurrent layer's inputs.

Operands = Sequence[Any]  # Each is an array, a list of arrays, or None if it is omitted.


class EvaluatorError(Exception):
    """`onnx.reference` can't give a result to compare with. The message says why."""


@dataclass
class Context:
    """The time spent and the cached sessions, which all the layers of one model share."""

    sizes: Sizes
    spent: float = 0  # seconds
    sessions: dict[bytes, Session | RunError] = field(default_factory=dict)

    def check_time(self) -> None:
        if self.spent > _SECONDS:
            raise EvaluatorError(f"onnx.reference was stopped after {_SECONDS} seconds")


class Layer:
    """Takes the place of an operator implementation in `onnx.reference`'s evaluator."""

    # The evaluator requires this and `need_context` of every operator.
    has_linked_attribute = False

    def __init__(
        self,
        node: onnx.NodeProto,
        parameters: Mapping[str, Any],
        *,
        load: Callable[..., Any],
        context: Context,
    ) -> None:
        self.op_type, self.input, self.output = node.op_type, node.input, node.output
        self._node, self._parameters, self._load, self._context = node, parameters, load, context
        self._opsets: Mapping[str, int] = parameters["opsets"]
        self._operators: dict[bytes, Callable[..., Operands]] = {}

    def need_context(self) -> bool:
        return False

    def run(self, *operands: Any) -> Operands:
        self._context.check_time()
        start, node = time.thread_time(), self._node
        try:
            if node.op_type in WINDOWED and not node.domain:
                return run_windows(node, operands, self._context.sizes, self._run)
            if node.op_type in RECURRENT_OPERATORS and _attribute(node, "layout"):
                return self._run_batch_first(operands)
            return self._run(node, operands)
        finally:
            self._context.spent += time.thread_time() - start

    def _run(self, node: onnx.NodeProto, operands: Operands) -> Operands:
        causes = []
        for runner in self._runners(node, operands):
            try:
                return runner(node, operands)
            except RunError as refusal:
                causes.append(refusal)
        raise RunError(f"layer {layer_name(node)!r} ({node.op_type}) can't be run: {causes[0]}")

    def _runners(self, node: onnx.NodeProto, operands: Operands) -> Iterator[Run]:
        """Yield the ways to run a layer, in order of preference."""
        size = sum(x.size for x in operands if isinstance(x, np.ndarray))
        most = _MOST_IN_PYTHON if node.op_type in _IN_PYTHON else _MOST_ELEMENTS
        is_able = not self._is_partly_ignored(node) and size <= _LAST_RESORT * most
        runtime_first = not is_able or size > most or node.op_type in _UNRELIABLE
        if runtime_first:
            yield self._in_runtime
        if is_able:
            yield partial(guarded, self._in_float64)
        if not runtime_first:
            yield self._in_runtime

    def _is_partly_ignored(self, node: onnx.NodeProto) -> bool:
        """Whether `onnx.reference` ignores a part of the layer, as a wrong bundle might too."""
        if node.op_type in RECURRENT_OPERATORS:
            has_lengths = any(node.input[_LENGTHS : _LENGTHS + 1])
            return has_lengths or any(_attribute(node, name) for name in _IGNORED_IN_RECURRENT)
        return self._opsets.get(node.domain, 0) < _FIRST_OPSET.get(node.op_type, 0)

    def _in_float64(self, node: onnx.NodeProto, operands: Operands) -> Operands:
        narrow = getattr(operands[0], "dtype", None) if operands else None
        is_widened = node.op_type in INEXACT_OPERATORS and narrow in (np.float32, np.float16)
        if is_widened:
            # A Resize's scales decide a shape, so they keep their own rounding.
            count = 1 if node.op_type == "Resize" else len(operands)
            wide = [x.astype(np.float64) if _is_of(x, narrow) else x for x in operands[:count]]
            operands = [*wide, *operands[count:]]
        results = self._operator(node, operands)(*operands)
        return [x.astype(narrow) if is_widened and _is_of(x, np.float64) else x for x in results]

    def _operator(self, node: onnx.NodeProto, operands: Operands) -> Callable[..., Operands]:
        # The Erf of `onnx.reference` has only float32's precision, whatever the type.
        if node.op_type == "Erf":
            return lambda x: [np.vectorize(math.erf, otypes=[x.dtype])(x)]
        key = node.SerializeToString() if node is not self._node else b""
        if key not in self._operators:
            types = [_type_of(x) for x in operands]
            self._operators[key] = self._load(node, types)(node, self._parameters).run
        return self._operators[key]

    def _in_runtime(self, node: onnx.NodeProto, operands: Operands) -> Operands:
        feeds = {name: x for name, x in zip(node.input, operands, strict=True) if name}
        graph = helper.make_graph(
            [node],
            "layer",
            [helper.make_value_info(name, _type_of(x)) for name, x in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        imports = [helper.make_opsetid(*item) for item in self._opsets.items()]
        model = helper.make_model(graph, opset_imports=imports)
        key, sessions = model.SerializeToString(), self._context.sessions
        if key not in sessions:
            try:
                sessions[key] = Session(with_oldest_versions(model))
            except RunError as refusal:
                sessions[key] = refusal
        if isinstance(session := sessions[key], RunError):
            raise RunError(str(session))
        results = guarded(session.runtime.run, session.outputs, feeds)
        named = dict(zip(session.outputs, results, strict=True))
        return [named.get(name) for name in node.output]

    def _run_batch_first(self, operands: Operands) -> Operands:
        """Run a batch-first recurrent layer by swapping axes: ONNX Runtime lacks that layout."""
        node = onnx.NodeProto()
        node.CopyFrom(self._node)
        next(item for item in node.attribute if item.name == "layout").i = 0
        swapped = [
            x.swapaxes(0, 1) if x is not None and index in (0, *_INITIAL_STATE) else x
            for index, x in enumerate(operands)
        ]
        # The batch is the last axis but one of each result.
        return [x if x is None else np.moveaxis(x, -2, 0) for x in self._run(node, swapped)]


def _attribute(node: onnx.NodeProto, name: str) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), None)


def _is_of(operand: Any, dtype: Any) -> bool:
    return isinstance(operand, np.ndarray) and operand.dtype == dtype


def _type_of(operand: Array | list[Array] | None) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    if isinstance(operand, list):
        return helper.make_sequence_type_proto(_type_of(operand[0] if operand else None))
    element = helper.np_dtype_to_tensor_dtype(operand.dtype)
    return helper.make_tensor_type_proto(element, operand.shape)
