"""Finds the bodies of operators that are defined as functions, by the model or by ONNX."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx_ir as ir

from glowbridge.errors import ModelError
from glowbridge.normalize.schemas import (
    Refusal,
    anonymous_proto,
    default_attributes,
    infer_outputs,
    schema_of,
    type_proto,
)

MAX_NODES = 200_000
MAX_NESTING = 64

# Back ends know these, and Reduce*, better than their definitions. Range's is a run-time loop.
_KEPT_WHOLE = frozenset(
    {"Softmax", "LogSoftmax", "LayerNormalization", "Gemm", "Clip", "Range"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Softplus"}
    | {"HardSigmoid", "HardSwish", "GreaterOrEqual", "LessOrEqual", "DepthToSpace", "SpaceToDepth"}
)


def standard_function(node: ir.Node) -> ir.Function | None:
    """ONNX's definition of the node in other operators, unless it is to be kept whole."""
    if node.op_type in _KEPT_WHOLE or node.op_type.startswith("Reduce"):
        return None
    schema = schema_of(node)
    versions = schema.all_function_opset_versions  # type: ignore[attr-defined]
    if not versions:
        return None
    version = max((v for v in versions if v <= (node.version or 0)), default=min(versions))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        call = anonymous_proto(node).SerializeToString()
        types = [type_proto(value).SerializeToString() for value in node.inputs]
        infer_outputs(node)  # the builder of the body trusts the node to be valid
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call, types
        )
    if not body:
        raise Refusal("ONNX doesn't define it for these operands")
    function = ir.serde.deserialize_function(onnx.FunctionProto.FromString(body))
    function.attributes.update(default_attributes(schema))
    return function


def check_inlined_size(model: ir.Model) -> None:
    """Refuse, without inlining them, local functions that recurse or expand past the limits."""
    calls = {key: _operators(function.graph) for key, function in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    depths: dict[ir.OperatorIdentifier, int] = {}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ModelError(f"the model's function {error.args[1][0][1]!r} calls itself") from error
    for key in filter(calls.__contains__, order):
        sizes[key] = _total(calls[key], sizes)
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
        if depths[key] > MAX_NESTING:
            raise ModelError(f"the model's functions nest deeper than the limit of {MAX_NESTING}")
    if _total(_operators(model.graph), sizes) > MAX_NODES:
        raise ModelError(f"the model has more than the limit of {MAX_NODES:,} layers")


def _operators(graph: ir.Graph) -> list[ir.OperatorIdentifier]:
    return [node.op_identifier() for node in graph.all_nodes()]


def _total(
    operators: list[ir.OperatorIdentifier], sizes: Mapping[ir.OperatorIdentifier, int]
) -> int:
    return sum(1 + sizes.get(key, 0) for key in operators)
