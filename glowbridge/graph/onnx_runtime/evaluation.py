"""Evaluates one node on constant inputs with ONNX Runtime. The builder folds constants with it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from glowbridge.core.arrays import Array
from glowbridge.graph.network import static_shape
from glowbridge.graph.onnx_runtime.session import session_options
from glowbridge.graph.schemas import BASE_OPSET, Refusal, anonymous_proto
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import constant

_LOAD_ERRORS = (runtime_errors.NotImplemented, runtime_errors.InvalidGraph, runtime_errors.Fail)
_RUN_ERRORS = (runtime_errors.InvalidArgument, runtime_errors.RuntimeException, runtime_errors.Fail)


def evaluate(node: ir.Node, operands: Sequence[Array | None]) -> list[Array] | None:
    """Returns the node's outputs, or None if ONNX Runtime has no kernel for these types."""
    # These are NumPy views, so that rearranging weights copies nothing.
    if operands and (data := operands[0]) is not None:
        if node.op_type in RESHAPES:
            return [data.reshape(static_shape(node.outputs[0]))]
        if node.op_type == "Transpose":
            return [data.transpose(node.attributes.get_ints("perm"))]

    proto = anonymous_proto(node)
    feeds = {
        name: np.asarray(array, order="C")
        for name, array in zip(proto.input, operands, strict=True)
        if array is not None
    }
    session = _session(_model(node, proto, feeds).SerializeToString())
    if session is None:
        return None
    try:
        return list(session.run(None, feeds))
    except _RUN_ERRORS as error:
        detail = str(error).rpartition("Status Message: ")[2].strip().rstrip(".")
        raise Refusal(f"it fails on its constant operands: {detail}") from error
    except RuntimeError:  # The runtime can't exchange this type with NumPy.
        return None


def _model(node: ir.Node, proto: onnx.NodeProto, feeds: dict[str, Array]) -> onnx.ModelProto:
    """Wraps the node in a model that has no shapes, so that similar nodes share one session."""
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    opsets = [helper.make_opsetid(node.domain, node.version or 0)]
    graph = helper.make_graph([proto], "constant", inputs, outputs)
    return helper.make_model_gen_version(graph, opset_imports=opsets)


@functools.lru_cache(maxsize=256)
def _session(model: bytes) -> onnxruntime.InferenceSession | None:
    options = session_options()
    options.enable_cpu_mem_arena = False
    try:
        return onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except _LOAD_ERRORS:
        return None


def evaluate_operator(
    operator: str, operands: Sequence[Array | None], attributes: Mapping[str, Any]
) -> list[Array] | None:
    """Like `evaluate`, for an operator with one output that is not a node of any graph."""
    values = [None if array is None else constant(array) for array in operands]
    return evaluate(ir.node(operator, values, attributes, version=BASE_OPSET), operands)
