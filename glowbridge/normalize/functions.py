"""Supports the inlining of operators that are defined as functions, by the model or by ONNX.

Flattening expands a standard function into its body, so the back ends need no rule for it.
"""

from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
import onnx_ir as ir

from glowbridge.core.errors import ModelError
from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import (
    Refusal,
    anonymous_proto,
    default_attributes,
    infer_outputs,
    schema_of,
    type_proto,
)
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.values import required

MAX_NODES = 200_000
MAX_NESTING = 64

# These and the reductions aren't expanded, since the back ends' own rules for them are better.
# Range's definition is a run-time loop.
_KEPT_WHOLE = frozenset(
    {"Softmax", "LogSoftmax", "LayerNormalization", "Clip", "Range"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Softplus"}
    | {"HardSigmoid", "HardSwish", "GreaterOrEqual", "LessOrEqual", "DepthToSpace", "SpaceToDepth"}
)


def standard_function(node: ir.Node) -> ir.Function | None:
    """Returns ONNX's definition of the node, or None if it has none or is to be kept whole."""
    schema: Any = schema_of(node)  # Its type stubs lack the members for functions.
    versions = schema.all_function_opset_versions
    if not versions or _is_kept_whole(node):
        return None
    infer_outputs(node)  # ONNX's code that builds the body assumes that the node is valid.
    version = max((v for v in versions if v <= (node.version or 0)), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        call = anonymous_proto(node)
        for index, output in enumerate(node.outputs):
            if output.name == "":
                call.output[index] = ""
        types = [type_proto(value).SerializeToString() for value in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    if not body:
        raise Refusal("ONNX doesn't define it for these operands")
    proto = onnx.FunctionProto.FromString(body)
    # The body leaves out the optional outputs that the node doesn't ask for.
    defined = {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name if name in defined else proto.output[0] for name in proto.output]
    function = ir.serde.deserialize_function(proto)
    function.attributes.update(default_attributes(schema))
    return function


def _is_kept_whole(node: ir.Node) -> bool:
    if node.op_type == "Gemm":  # From opset 29 on, it takes other ranks too.
        return all(len(shape_of(required(matrix))) == 2 for matrix in node.inputs[:2])
    return node.op_type in _KEPT_WHOLE or has_trait(node, Trait.REDUCTION)


def check_inlined_size(model: ir.Model) -> None:
    """Refuses local functions that recurse or expand past the limits, without inlining them."""
    calls = {key: _operators(function.graph) for key, function in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    depths: dict[ir.OperatorIdentifier, int] = {}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ModelError(f"the model's function {error.args[1][0][1]!r} calls itself") from error
    for key in filter(calls.__contains__, order):
        sizes[key] = sum(1 + sizes.get(callee, 0) for callee in calls[key])
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
        if depths[key] > MAX_NESTING:
            raise ModelError(f"the model's functions nest deeper than the limit of {MAX_NESTING}")
    if sum(1 + sizes.get(callee, 0) for callee in _operators(model.graph)) > MAX_NODES:
        raise ModelError(f"the model has more than the limit of {MAX_NODES:,} layers")


def _operators(graph: ir.Graph) -> list[ir.OperatorIdentifier]:
    return [node.op_identifier() for node in graph.all_nodes()]
