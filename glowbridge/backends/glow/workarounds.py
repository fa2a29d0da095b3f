"""Passes that rewrite the patterns which Glow's optimizer gets wrong into equivalent ones."""

import numpy as np
import onnx_ir as ir

from glowbridge.backends.glow.tensor import BOOL, FLOAT
from glowbridge.graph.editor import derived_node, insert_before, redirect
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.values import constant, dtype_of, integers, required

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
# The operators that never write over an operand. Glow may run any other in place.
_OUT_OF_PLACE = frozenset(
    {"ArgMax", "ArgMin", "AveragePool", "Concat", "Conv", "ConvTranspose", "Gather", "MatMul"}
    | {"Identity", "GlobalAveragePool", "MaxPool", "Slice", "Tile"}
    | {"ReduceMax", "ReduceMin", "ReduceSum"}
)


def copy_aliased_reshapes(graph: ir.Graph) -> None:
    """Copies a Reshape's output where Glow could overwrite the memory that it aliases.

    Glow can update a tensor in place while a Reshape of it is still to be read. It also sinks a
    Reshape below a unary operator, which makes that operator's output an alias as well.
    """
    # For each alias, whether something else reads the tensor behind it.
    views: dict[ir.Value, bool] = {}
    for node in list(graph):
        operands, [result] = _computed_operands(node), node.outputs
        if len(operands) != 1 or node.op_type in _OUT_OF_PLACE:
            continue
        [source] = operands
        # An int64 value is a graph input or output, which only a Cast touches.
        if dtype_of(result) == np.int64:
            continue
        is_reshape = node.op_type == "Reshape" and not source.is_graph_input()
        if not is_reshape and source not in views:
            continue
        views[result] = views.get(source, False) or (is_reshape and _is_shared(source))
        readers = result.consumers()
        if _is_shared(result):
            in_danger = views[result] or any(n.op_type not in _OUT_OF_PLACE for n in readers)
        else:
            in_danger = views[result] and any(len(_computed_operands(n)) > 1 for n in readers)
        if in_danger:
            _copy_for_readers(node)


def prevent_bias_folding(graph: ir.Graph) -> None:
    """Reshapes 4-D arithmetic with a non-scalar constant to five axes.

    Glow takes any 4-D constant after a convolution to be one number for each channel, and folds it.
    """
    for node in list(graph):
        [result], tables = node.outputs, [constant_of(value) for value in node.inputs]
        shape = static_shape(result)
        if node.op_type not in _ARITHMETIC or len(shape) != 4 or dtype_of(result) != FLOAT:
            continue
        if all(table is None or table.size == 1 for table in tables):
            continue
        index = next((index for index, table in enumerate(tables) if table is None), 0)
        x = required(node.inputs[index])
        raised = (1,) * (5 - len(static_shape(x))) + static_shape(x)
        before = derived_node(node, "Reshape", [x, integers(raised)], shape=raised)
        node.replace_input_with(index, insert_before(node, before))
        after = derived_node(node, "Reshape", [None, integers(shape)], shape=shape)
        result.shape = ir.Shape((1, *shape))
        _insert_on_output(node, after, operand_count=1)


def _computed_operands(node: ir.Node) -> set[ir.Value]:
    return {value for value in node.inputs if value is not None and value.const_value is None}


def _is_shared(value: ir.Value) -> bool:
    return len(value.consumers()) > 1


def _copy_for_readers(node: ir.Node) -> None:
    """Copies the node's output with a binary operator, which Glow neither removes nor reorders."""
    dtype = dtype_of(node.outputs[0])
    if op_type := {FLOAT: "Max", BOOL: "And"}.get(dtype):
        _insert_on_output(node, derived_node(node, op_type, [None, None]), operand_count=2)
    else:
        copy = derived_node(node, "Mul", [None, constant(np.ones(1, dtype))])
        _insert_on_output(node, copy, operand_count=1)


def _insert_on_output(node: ir.Node, new: ir.Node, operand_count: int) -> None:
    """Puts `new` between a node and its consumers, with the node's output as its first inputs."""
    redirect(node.outputs[0], new.outputs[0])
    for index in range(operand_count):
        new.replace_input_with(index, node.outputs[0])
    node.append(new)
